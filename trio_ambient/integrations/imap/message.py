"""A mail's bytes as a JSON payload. Anyone can send mail, so no input makes this raise."""

import base64
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from email import policy
from email.headerregistry import HeaderRegistry
from email.message import EmailMessage
from email.parser import BytesParser
from email.utils import getaddresses
from functools import cache
from html.parser import HTMLParser
from typing import Any, cast

from ...errors import describe_error

_MAX_PARTS = 500
_MAX_HEADERS = 100
_MAX_HEAD_BYTES = 1 << 20
# The header parser's time grows with the square of the length, and each part has Content- headers.
_MAX_HEADER_CHARS, _MAX_CONTENT_HEADER_CHARS = 8192, 2048
_MAX_TEXT_CHARS = 500_000

_PARSED_HEADER = HeaderRegistry()
_PLAIN_HEADER = HeaderRegistry(use_default_map=False)

_HIDDEN = {"script", "style", "title"}
_BLOCKS = {"blockquote", "br", "div", "hr", "li", "p", "pre", "table", "tr"}
_HEADINGS = {f"h{level}" for level in range(1, 7)}
_CELLS = {"td", "th"}


def read_mail(data: bytes, max_attachment_bytes: int) -> tuple[dict[str, Any], dict[str, str]]:
    """The payload, and the headers by their lower-case names."""
    reader = _MailReader(max_attachment_bytes)
    return reader.read(data), reader.headers


class _MailReader:
    def __init__(self, max_attachment_bytes: int) -> None:
        self.headers: dict[str, str] = {}
        self._attachment_bytes_left = max_attachment_bytes
        self._chars_left = {"text/plain": _MAX_TEXT_CHARS, "text/html": _MAX_TEXT_CHARS}
        self._parts = itertools.count()
        self._html: list[str] = []
        self._attachments: list[dict[str, Any]] = []
        self._problems: list[str] = []

    def read(self, data: bytes) -> dict[str, Any]:
        # Cached, because the parser asks for each part's Content-Type many times.
        rules = policy.default.clone(header_factory=cache(_header))
        text, date = "", None
        with self._noting_failure("the headers"):
            head = BytesParser(policy=rules).parsebytes(data[:_MAX_HEAD_BYTES], headersonly=True)
            for name in list(dict.fromkeys(map(str.lower, head.keys())))[:_MAX_HEADERS]:
                self.headers[name] = str(head[name])
            date = getattr(head["date"], "datetime", None)
        with self._noting_failure("the body"):
            parser = BytesParser(policy=rules.clone(message_factory=self._new_part))
            text = self._text_of(parser.parsebytes(data))
        [(sender_name, sender), *_] = self._mailboxes("from") or [("", "")]
        return {
            "from": sender,
            "from_name": sender_name,
            "to": self._addresses("to"),
            "cc": self._addresses("cc"),
            "reply_to": self._addresses("reply-to"),
            "subject": self.headers.get("subject", ""),
            "date": date.isoformat() if date else None,
            "message_id": self.headers.get("message-id"),
            "in_reply_to": self.headers.get("in-reply-to"),
            "references": self.headers.get("references", "").split(),
            "text": text,
            "html": "\n".join(self._html) or None,
            "attachments": self._attachments,
            "problems": list(dict.fromkeys(self._problems)),
        }

    def _new_part(self, policy: Any) -> EmailMessage:
        if next(self._parts) > _MAX_PARTS:
            raise ValueError(f"it has more than {_MAX_PARTS} parts")
        return EmailMessage(policy)

    def _text_of(self, part: EmailMessage) -> str:
        """The readable text of a part. Its HTML and its attachments are collected on the way."""
        text = ""
        with self._noting_failure("a part"):
            if part.get_content_maintype() == "multipart" and part.is_multipart():
                children = cast(list[EmailMessage], part.get_payload())
                texts = [found for child in children if (found := self._text_of(child))]
                # Alternatives say the same thing, and the plainest comes first.
                is_choice = part.get_content_subtype() == "alternative"
                text = "\n\n".join(texts[:1] if is_choice else texts)
            else:
                text = self._text_of_leaf(part)
        self._problems += (f"malformed: {type(defect).__name__}" for defect in part.defects)
        return text

    def _text_of_leaf(self, part: EmailMessage) -> str:
        kind = part.get_content_type()
        if kind.startswith("multipart/"):  # its boundary never came, so it is all one text
            kind = "text/plain"
        data = _bytes_of(part)
        is_file = part.get_content_disposition() == "attachment" or part.get_filename()
        if kind in self._chars_left and not is_file:
            with self._noting_failure("a text part"):  # it is then kept as an attachment
                return self._body_text(
                    kind, data.decode(part.get_content_charset() or "utf-8", "replace")
                )
        self._attach(part, data)
        return ""

    def _body_text(self, kind: str, text: str) -> str:
        if len(text) > self._chars_left[kind]:
            self._problems.append(f"the {kind} body is cut off at {_MAX_TEXT_CHARS} characters")
        text = text[: self._chars_left[kind]]
        self._chars_left[kind] -= len(text)
        text = text.replace("\r\n", "\n").strip()
        if kind == "text/plain":
            return text
        self._html.append(text)
        return html_to_text(text)

    def _attach(self, part: EmailMessage, data: bytes) -> None:
        fits = len(data) <= self._attachment_bytes_left
        if fits:
            self._attachment_bytes_left -= len(data)
        self._attachments.append(
            {
                "filename": part.get_filename(),
                "content_type": part.get_content_type(),
                "size": len(data),
                "base64": base64.b64encode(data).decode() if fits else None,
            }
        )

    def _mailboxes(self, header: str) -> list[tuple[str, str]]:
        with self._noting_failure(f"the {header} header"):
            return [pair for pair in getaddresses([self.headers.get(header, "")]) if pair[1]]
        return []

    def _addresses(self, header: str) -> list[str]:
        return [address for _, address in self._mailboxes(header)]

    @contextmanager
    def _noting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # on malformed mail, the email package raises many types
            self._problems.append(f"cannot read {what}: {describe_error(error)[:200]}")


def _header(name: str, value: str) -> Any:
    is_content = name.lower().startswith("content-")
    value = value[: _MAX_CONTENT_HEADER_CHARS if is_content else _MAX_HEADER_CHARS].strip()
    # The parser of message ids drops whatever follows a character that it does not expect.
    registry = _PLAIN_HEADER if name.lower() in ("message-id", "references") else _PARSED_HEADER
    try:
        return registry(name, value)
    except Exception:  # one malformed header must not cost the others, or the body
        # Breaking up "=?" keeps the parser from trying the encoded words again.
        return _PLAIN_HEADER(name, value.replace("=?", "= ?"))


def _bytes_of(part: EmailMessage) -> bytes:
    if part.is_multipart():  # a forwarded mail or a delivery report, which the parser took apart
        as_it_came = policy.default.clone(refold_source="none")
        inner = cast(list[EmailMessage], part.get_payload())
        return b"".join(message.as_bytes(policy=as_it_came) for message in inner)
    return cast(bytes, part.get_payload(decode=True))


class _TextCollector(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._hidden = False
        self._link: str | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._hidden = tag in _HIDDEN
        if tag == "a":
            self._link = dict(attrs).get("href")
        self._separate(tag)

    def handle_endtag(self, tag: str) -> None:
        self._hidden = False
        if tag == "a" and self._link:
            self.pieces.append(f" <{self._link}>")
            self._link = None
        self._separate(tag)

    def handle_data(self, data: str) -> None:
        if not self._hidden:
            self.pieces.append(re.sub(r"\s+", " ", data))

    def _separate(self, tag: str) -> None:
        if tag in _BLOCKS or tag in _HEADINGS:
            self.pieces.append("\n")
        elif tag in _CELLS:
            self.pieces.append(" ")


def html_to_text(html: str) -> str:
    """A line for each block, with each link's address after its text."""
    collector = _TextCollector()
    # The parser raises on a `<![` that it does not know, where a browser sees a comment. It is not
    # closed, because that takes quadratic time on unfinished tags; the newline flushes its text.
    collector.feed(html.replace("<![", "<!") + "\n")
    lines = (" ".join(line.split()) for line in "".join(collector.pieces).split("\n"))
    return "\n".join(filter(None, lines))
