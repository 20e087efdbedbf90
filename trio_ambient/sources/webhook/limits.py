"""How much of the listener one client may hold, and for how long."""

import attrs
from attrs.validators import gt


@attrs.frozen(kw_only=True)
class Limits:
    # Half of the usual limit of 1,024 descriptors. At that limit every open() in the process fails.
    max_connections: int = attrs.field(default=512, validator=gt(0))
    header_timeout: float = attrs.field(default=10.0, validator=gt(0))  # idle time included
    body_timeout: float = attrs.field(default=30.0, validator=gt(0))
    reply_timeout: float = attrs.field(default=10.0, validator=gt(0))
