"""What a ``Content-Type`` header says of a body."""

import re
from email.message import Message
from email.utils import collapse_rfc2231_value
from encodings import normalize_encoding
from encodings.aliases import aliases
from functools import lru_cache
from typing import NamedTuple

MAX_LENGTH = 512  # the header's parser is quadratic, and a multipart boundary is 70 at most

# A charset is looked up here and not in `codecs`, which remembers every name it is asked
# for and has codecs that are no charsets, such as `punycode`, whose cost is quadratic.
_CODECS = {
    name: codec
    for alias, codec in (aliases | {"koi8_u": "koi8_u", "windows_874": "cp874"}).items()
    for name in (alias, codec)
    if not codec.endswith("_codec") and codec not in ("rot_13", "mbcs")
}


class UnknownCharset(ValueError):
    def __init__(self, charset: str) -> None:
        super().__init__(f"the charset {charset!r:.40} is not known; send UTF-8")


class ContentType(NamedTuple):
    media: str = ""  # in lower case, such as "text/plain"
    charset: str = ""
    boundary: str = ""

    @property
    def codec(self) -> str | None:
        """Python's name for the charset, or ``None`` if it is unknown. The default is UTF-8."""
        if not self.charset.isascii():  # Python 3.15 warns when asked to normalize such a name
            return None
        codec = _CODECS.get(normalize_encoding(self.charset)) if self.charset else "utf_8"
        return "utf_8_sig" if codec in ("utf_8", "ascii") else codec

    def decode(self, data: bytes, errors: str = "strict") -> str:
        """``data`` as text in this charset. Raises ``ValueError`` if it is not."""
        if (codec := self.codec) is None:
            raise UnknownCharset(self.charset)
        return data.decode(codec, errors)


def parse_content_type(header: str | None) -> ContentType:
    return _parse(header[:MAX_LENGTH]) if header else _NONE


@lru_cache(maxsize=64)
def _parse(header: str) -> ContentType:
    message = Message()
    # In mail, `name*=` lets a parameter choose its own codec. HTTP has no such form here.
    message["content-type"] = re.sub(r"(;\s*\w+)\*[\d*]*", r"\1", header)
    return ContentType(
        media=header.partition(";")[0].strip().lower(),
        charset=collapse_rfc2231_value(message.get_param("charset", "")).lower(),
        boundary=message.get_boundary(""),
    )


_NONE = ContentType()
