"""JSON text in a PostgreSQL database that is not UTF-8, which may lack most characters.

Names are ASCII already, so all other text in a store is JSON. It is written with JSON's own escapes
and a leading tab. So it is still the same JSON to anyone who reads the table, and the tab tells us
to give it back as it came.
"""

import json
import re
from typing import Any

_MARK = "\t"
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
# An escaped backslash, a surrogate pair, or any other character past ASCII. A lone surrogate was
# an escape to begin with, and stays one.
_ESCAPE = re.compile(
    r"\\\\|(\\ud[89ab]\w\w\\ud[c-f]\w\w|\\u(?!00[0-7]|d[89a-f])\w{4})", flags=re.ASCII
)


def escape(value: Any) -> Any:
    if type(value) is not str or value.isascii():
        return value
    return _MARK + _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], value)


def unescape(value: Any) -> Any:
    if type(value) is not str or not value.startswith(_MARK):
        return value
    return _ESCAPE.sub(
        lambda found: json.loads(f'"{found[1]}"') if found[1] else found[0], value[1:]
    )
