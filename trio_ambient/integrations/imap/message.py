"""A mail's bytes as a JSON payload. Anyone can send mail, so no input makes this raise.

The standard library takes the message apart, and webencodings reads charsets as browsers and mail
programs do. The library's older ``compat32`` rules are used because they take a file name or a
boundary as it was sent, where the newer ones stop at the first character that needed quotes.

fast-mail-parser cannot take its place: it has no limits, and deep nesting ends the whole process.
"""

import base64
import email.utils
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC
from email.errors import HeaderParseError
from email.header import decode_header
from email.message import Message
from email.parser import BytesParser
from email.policy import Compat32
from typing import Any, cast

import webencodings  # type: ignore[import-untyped]

from ...errors import describe_error
from .text import html_to_text, without_padding

_MAX_PARTS = 500
_MAX_DEPTH = 20  # the parser tests each line against the boundary of every level
_MAX_FORWARDS = 3  # one inside another; each level is another copy in memory
_MAX_LINES = 500_000  # 37 MB of base64. The parser makes an object of each line
_MAX_HEADERS = 100
# The parsers' time grows with the square of a header's length, and each part has Content- headers.
_MAX_HEADER_CHARS, _MAX_CONTENT_HEADER_CHARS = 8192, 2048
_MAX_TEXT_CHARS = 500_000

_WORD = r"=\?[^?\s]+\?[bqBQ]\?[^?]*\?="
_ENCODED_WORDS = re.compile(rf"{_WORD}(?:\s*{_WORD})*")
_HEADER_LINE = re.compile(rb"([!-9;-~]+)[ \t]*:")
_ROBOTS = re.compile(r"(mailer-daemon|postmaster|(do[-_.]?)?not?[-_.]?reply)\b")
_MARKS_AUTOMATIC = (
    *("list-id", "list-unsubscribe", "x-autoreply", "x-autorespond", "x-failed-recipients"),
)
# Newer versions of Python otherwise drop every address of a header that has one odd address.
_LENIENT: dict[str, Any] = (
    {"strict": False} if hasattr(email.utils, "supports_strict_parsing") else {}
)


def read_mail(
    data: bytes, max_attachment_bytes: int, user: str = ""
) -> tuple[dict[str, Any], dict[str, str]]:
    """The payload, and the headers by their lower-case names. ``user`` is the mailbox's."""
    return _MailReader(max_attachment_bytes).read(data, user)


class _HeaderRules(Compat32):
    """Headers are unfolded, cut to their limits and read as UTF-8. Encoded words stay encoded."""

    def header_source_parse(self, sourcelines: list[str]) -> tuple[str, str]:
        name, _, value = "".join(sourcelines).partition(":")
        name, value = name.lower(), value.replace("\r", "").replace("\n", "").strip()
        limit = _MAX_CONTENT_HEADER_CHARS if name.startswith("content-") else _MAX_HEADER_CHARS
        value = value[-limit:] if name == "references" else value[:limit]  # the parent is last
        return name, value.encode("ascii", "surrogateescape").decode(errors="replace")


class _Part(Message):
    depth = 0

    def attach(self, payload: Any) -> None:
        if self.depth >= _MAX_DEPTH:
            raise ValueError(f"its parts are nested more than {_MAX_DEPTH} deep")
        payload.depth = self.depth + 1
        super().attach(payload)

    def get_content_type(self) -> str:
        # The parser would take an attached message apart, and its bytes would be lost.
        kind = self.declared_type()
        return "application/octet-stream" if kind.startswith("message/") else kind

    def declared_type(self) -> str:
        return super().get_content_type()


class _MailReader:
    def __init__(self, max_attachment_bytes: int) -> None:
        self._attachment_bytes_left = max_attachment_bytes
        self._chars_left = {"text/plain": _MAX_TEXT_CHARS, "text/html": _MAX_TEXT_CHARS}
        self._parts: list[_Part] = []
        self._html: list[str] = []
        self._attachments: list[dict[str, Any]] = []
        self._problems: list[str] = []

    def read(self, data: bytes, user: str) -> tuple[dict[str, Any], dict[str, str]]:
        mail = self._parse(data)
        names = list(dict.fromkeys(mail.keys()))[:_MAX_HEADERS]
        headers = {name: self._decode_words(mail[name]) for name in names}
        [(sender_name, sender), *_] = self._mailboxes(mail, "from") or [("", "")]
        payload = {
            "from": sender,
            "from_name": self._decode_words(sender_name),
            "to": self._addresses(mail, "to"),
            "cc": self._addresses(mail, "cc"),
            "reply_to": self._addresses(mail, "reply-to"),
            "subject": self._decode_words(mail.get("subject", "")),
            "date": self._date(mail),
            "message_id": next(iter(_message_ids(mail, "message-id")), None),
            "in_reply_to": next(iter(_message_ids(mail, "in-reply-to")), None),
            "references": _message_ids(mail, "references"),
            "automatic": _is_automatic(mail, sender) or self._is_own(mail, sender, user),
            "text": self._text_of(mail, forwards=0),
            "html": "\n".join(self._html) or None,
            "attachments": self._attachments,
        }
        return payload | {"problems": list(dict.fromkeys(self._problems))}, headers

    def _parse(self, data: bytes) -> _Part:
        """Past a limit, this gives the parts that came before it."""
        if max(data.count(b"\n"), data.count(b"\r")) > _MAX_LINES:
            self._problems.append(f"only its first {_MAX_LINES} lines were read")
            lines = re.match(rb"(?:[^\r\n]*+(?:\r\n?|\n)){%d}+" % _MAX_LINES, data)
            data = lines[0] if lines else data
        root = len(self._parts)
        with self._noting_failure("the body"):
            rules = _HeaderRules(message_factory=self._new_part)
            BytesParser(policy=rules).parsebytes(self._without_stray_lines(data))
        return self._parts[root] if len(self._parts) > root else _Part()

    def _new_part(self, policy: Any) -> _Part:
        if len(self._parts) > _MAX_PARTS:
            raise ValueError(f"it has more than {_MAX_PARTS} parts")
        self._parts.append(_Part(policy))
        return self._parts[-1]

    def _without_stray_lines(self, data: bytes) -> bytes:
        """The parser would take a line that is no header for the start of the body."""
        head = re.match(rb"(?:[^\r\n]++\r?\n)*+", data)
        assert head is not None
        kept, strays = list[bytes](), list[bytes]()
        for line in head[0].splitlines(keepends=True):
            if line.startswith(b"--"):  # a boundary, with no empty line before it
                return data
            if header := _HEADER_LINE.match(line):
                if strays and not strays[0].startswith(b"From "):
                    self._problems.append("a line among the headers is no header")
                strays.clear()
                kept.append(header[1] + b":" + line[header.end() :])
            else:
                (kept if line[:1].isspace() and kept and not strays else strays).append(line)
        return b"".join([*kept, *strays, data[head.end() :]])

    def _text_of(self, part: _Part, forwards: int) -> str:
        """The readable text of a part. Its HTML and its attachments are collected on the way."""
        text = ""
        with self._noting_failure("a part"):
            if part.is_multipart():
                children = cast(list[_Part], part.get_payload())
                texts = [found for child in children if (found := self._text_of(child, forwards))]
                # Alternatives say the same thing, and the plainest comes first.
                is_choice = part.get_content_subtype() == "alternative"
                text = "\n\n".join(texts[:1] if is_choice else texts)
            else:
                text = self._text_of_leaf(part, forwards)
        self._problems += (f"malformed: {type(defect).__name__}" for defect in part.defects)
        return text

    def _text_of_leaf(self, part: _Part, forwards: int) -> str:
        kind = part.declared_type()
        if kind.startswith("multipart/"):  # its boundary never came, so it is all one text
            kind = "text/plain"
        data = cast(bytes | None, part.get_payload(decode=True)) or b""
        filename = self._parameter(part, "filename", "content-disposition")
        filename = filename or self._parameter(part, "name")
        is_file = part.get_content_disposition() == "attachment" or filename
        if kind in self._chars_left and not is_file:
            with self._noting_failure("a text part"):  # it is then kept as an attachment
                text = self._decode(data, self._parameter(part, "charset"))
                return self._body_text(kind, text, forwards)
        if not forwards:  # a forwarded mail's own attachments are among its bytes
            self._attach(filename or None, kind, data)
        if kind in ("message/rfc822", "message/global") or filename.lower().endswith(".eml"):
            return self._forwarded_text(data, forwards + 1)
        return ""

    def _forwarded_text(self, data: bytes, forwards: int) -> str:
        if forwards > _MAX_FORWARDS:
            raise ValueError(f"forwarded mails are nested more than {_MAX_FORWARDS} deep")
        mail = self._parse(data)
        names = [name for name in ("From", "Date", "Subject", "To") if name in mail]
        head = "".join(f"\n{name}: {self._decode_words(mail[name])}" for name in names)
        head = self._body_text("text/plain", f"---- Forwarded message ----{head}", forwards)
        return f"{head}\n\n{self._text_of(mail, forwards)}".strip()

    def _body_text(self, kind: str, text: str, forwards: int) -> str:
        if len(text) > self._chars_left[kind]:
            self._problems.append(f"the {kind} body is cut off at {_MAX_TEXT_CHARS} characters")
        text = text[: self._chars_left[kind]]
        self._chars_left[kind] -= len(text)
        text = text.replace("\r\n", "\n").strip()
        if kind == "text/plain":
            return without_padding(text).strip()
        if not forwards:
            self._html.append(text)
        return html_to_text(text)

    def _attach(self, filename: str | None, kind: str, data: bytes) -> None:
        fits = len(data) <= self._attachment_bytes_left
        if fits:
            self._attachment_bytes_left -= len(data)
        content = base64.b64encode(data).decode() if fits else None
        self._attachments.append(
            {"filename": filename, "content_type": kind, "size": len(data), "base64": content}
        )

    def _decode(self, data: bytes, charset: str | None) -> str:
        """Raises ``LookupError`` for an unknown charset."""
        text, encoding = webencodings.decode(data, charset or "utf-8")
        if "\ufffd" in text:
            self._problems.append(f"some bytes are not {encoding.name} text")
        return str(text)

    def _decode_words(self, header: str) -> str:
        """Undo RFC 2047's ``=?charset?q?...?=``. A word that cannot be read stays as it is."""

        def decode(words: re.Match[str]) -> str:
            try:
                pieces = decode_header(words[0])
                return "".join(self._decode(data, label.split("*")[0]) for data, label in pieces)  # type: ignore[union-attr]
            except (LookupError, HeaderParseError, ValueError, AttributeError) as error:
                self._problems.append(f"cannot read a header: {describe_error(error)[:200]}")
                return words[0]

        return _ENCODED_WORDS.sub(decode, header)

    def _parameter(self, part: _Part, name: str, header: str = "content-type") -> str:
        with self._noting_failure(f"a part's {name}"):
            match part.get_param(name, "", header):
                case str(plain):
                    return self._decode_words(plain).strip()
                case (charset, _, text):  # RFC 2231's `name*=charset''...`
                    return self._decode(text.encode("raw-unicode-escape"), charset)
        return ""

    def _date(self, mail: _Part) -> str | None:
        if "date" in mail:
            with self._noting_failure("the date"):
                date = email.utils.parsedate_to_datetime(mail["date"])
                return date.replace(tzinfo=date.tzinfo or UTC).isoformat()  # "-0000" gives no zone
        return None

    def _mailboxes(self, mail: _Part, header: str) -> list[tuple[str, str]]:
        with self._noting_failure(f"the {header} header"):
            found = email.utils.getaddresses([mail.get(header, "")], **_LENIENT)
            # In `Doe, John <j@example.com>`, "Doe" looks like an address of its own.
            return [pair for pair in found if "@" in pair[1]] or [pair for pair in found if pair[1]]
        return []

    def _addresses(self, mail: _Part, header: str) -> list[str]:
        return [address for _, address in self._mailboxes(mail, header)]

    def _is_own(self, mail: _Part, sender: str, user: str) -> bool:
        """Whether the mailbox sent this. A user's name need not be an address."""
        own = [user, *self._addresses(mail, "delivered-to")]
        for recipient in self._addresses(mail, "to"):
            own.append(f"{user}@{recipient.rpartition('@')[2]}")
        return bool(sender) and sender.lower() in map(str.lower, own)

    @contextmanager
    def _noting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # on malformed mail, the email package raises many types
            self._problems.append(f"cannot read {what}: {describe_error(error)[:200]}")


def _message_ids(mail: _Part, header: str) -> list[str]:
    """Each ``<id>``, without the comments around it or the spaces that folding put in it."""
    value = mail.get(header, "")
    return ["".join(each.split()) for each in re.findall(r"<[^<>]+>", value)] or value.split()


def _is_automatic(mail: _Part, sender: str) -> bool:
    """Whether a program sent this, by the signs of RFC 3834 and of common servers."""
    return bool(
        not re.match(r"no\b", mail.get("auto-submitted", "no").lower())
        or mail.get("precedence", "").lower() in ("bulk", "junk", "list", "auto_reply")
        or re.search("all|autoreply", mail.get("x-auto-response-suppress", "").lower())
        or any(name in mail for name in _MARKS_AUTOMATIC)
        or mail.get("return-path") == "<>"
        or mail.get_content_type() == "multipart/report"
        or _ROBOTS.match(sender.lower())
    )
