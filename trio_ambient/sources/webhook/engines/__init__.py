"""HTTP servers for one connection. Each is imported only when chosen."""

from ....errors import missing_extra
from ..listener import Engine


def load_engine(name: str) -> Engine:
    if name == "hypercorn":
        from . import hypercorn

        return hypercorn.serve
    if name == "httptools":
        try:
            from . import httptools
        except ModuleNotFoundError as error:
            raise missing_extra("fast", "engine='httptools'") from error
        return httptools.serve
    raise ValueError(f"engine must be 'hypercorn' or 'httptools', not {name!r}")
