"""Values as the text that pages show."""

import json
import re
import reprlib
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from urllib.parse import quote, urlencode

from ..queue.records import WaitingFor
from ..run.approval import Approval
from .schemas import with_defaults

# Characters that would hide or reorder what a person is asked to approve, or are not UTF-8.
_INVISIBLE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff"
    r"\ud800-\udfff\U000e0000-\U000e007f]"
)
_UNITS = ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def visible(text: str) -> str:
    """With JSON's escapes for invisible characters, so that JSON text keeps its meaning."""
    return _INVISIBLE.sub(lambda match: json.dumps(match[0])[1:-1].replace("\x7f", r"\u007f"), text)


def as_json(value: object, limit: int | None = None, indent: int | None = 2) -> str:
    """Past ``limit`` characters it stops early, with a text that is longer than that."""
    encoder = json.JSONEncoder(ensure_ascii=False, indent=indent, default=repr)
    pieces, size = [], 0
    try:
        for piece in encoder.iterencode(value):
            pieces.append(piece)
            size += len(piece)
            if limit is not None and size > limit:
                break
    except (TypeError, ValueError, RecursionError, RuntimeError):
        return reprlib.repr(value)  # a payload in memory need not be JSON
    return "".join(pieces)


def as_text(value: object, limit: int | None = None) -> str:
    return value if isinstance(value, str) else as_json(value, limit)


def brief(value: object, limit: int = 120) -> str:
    text = value if isinstance(value, str) else as_json(value, limit, indent=None)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def as_run(approval: Approval) -> object:
    """The arguments that the tool gets. An edit may have left out some that have a default."""
    schema = approval.parameters or {}
    edited = approval.edited_args
    return approval.args if edited is None else with_defaults(schema, schema, edited)


def in_words(waiting: WaitingFor) -> str:
    """Without its time and its run, which a page shows in its own way."""
    return str(WaitingFor(waiting.reason))


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def sentence(message: str) -> str:
    return f"{message[:1].upper()}{message[1:500]}."


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    size, unit = next(each for each in _UNITS if seconds >= 2 * each[0] or each[0] == 1)
    return f"{seconds / size:,.0f} {unit}"


def exact_duration(length: timedelta) -> str:
    seconds = length.total_seconds()
    return f"{seconds:.1f} s" if 1 <= seconds < 9.95 else duration(seconds)


def relative(moment: datetime) -> str:
    ahead = (moment - datetime.now(UTC)).total_seconds()
    if abs(ahead) < 1:
        return "now" if ahead > 0 else "just now"
    return f"in {duration(ahead)}" if ahead > 0 else f"{duration(-ahead)} ago"


def ticks(moments: Iterable[datetime]) -> str:
    """On their own zone's clock, each with as much of its date as the one before does not give."""
    texts, last = [], None
    for moment in moments:
        is_other_year = moment.year != (last or datetime.now(moment.tzinfo)).year
        date = "" if last and last.date() == moment.date() else f"{moment:%b} {moment.day} "
        year = f"{moment.year} " if is_other_year else ""
        texts.append(f"{date}{year}{moment:%H:%M:%S}".removesuffix(":00"))
        last = moment
    return ", ".join(texts)


def dollars(amount: float) -> str:
    return f"${amount:,.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def rate(count: int, seconds: float) -> str:
    size, unit = (1, "second") if count >= 2 * seconds else (60, "minute")
    return f"{count * size / seconds:,.1f}".removesuffix(".0") + f" a {unit}"


def address(prefix: str, parts: Iterable[object], query: dict[str, object]) -> str:
    """Each of ``parts`` is one segment of the path. Empty values are left out of the query."""
    path = "/".join(quote(str(part), safe="", errors="replace") for part in parts)
    given = {name: value for name, value in query.items() if value not in (None, "")}
    encoded = urlencode(given, doseq=True, errors="replace")
    return f"{quote(prefix)}/{path}" + (f"?{encoded}" if encoded else "")
