"""Makes a request fit a model's context window, and learns how large that window is.

Sizes are estimates, since every model has a tokenizer of its own. They need not be exact: a request
that is still too long is refused, and the refusal corrects the limit.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

import attrs

from ...events import Content, Part
from .history import Entry, as_json, brings_answers
from .model import ContextOverflow, ModelRequest

LEFT_OUT = "[Earlier messages are left out here: they did not fit.]"

_BYTES_PER_TOKEN = 3  # English has about 4, and code and JSON fewer
_TOKENS_PER_PART = 4
_TOKENS_PER_ATTACHMENT = 1500
_SHORTEST_CUT = 64  # tokens
# A history this short is not worth caching, so it is never shortened for the cache's sake.
FEW_MESSAGES = 16
_MAX_SESSIONS = 10_000


def text_tokens(text: str) -> int:
    return len(text.encode(errors="replace")) // _BYTES_PER_TOKEN


def part_tokens(part: Part) -> int:
    if call := part.function_call:
        return _TOKENS_PER_PART + text_tokens(call.name + as_json(call.args))
    if result := part.function_response:
        return _TOKENS_PER_PART + text_tokens(as_json(result.response))
    if part.inline_data or part.file_data:
        return _TOKENS_PER_ATTACHMENT
    return _TOKENS_PER_PART + text_tokens(part.text or "")


def content_tokens(contents: Iterable[Content]) -> int:
    return sum(part_tokens(part) for content in contents for part in content.parts)


def fixed_tokens(request: ModelRequest) -> int:
    """Those of the instruction and the tools, which cannot be shortened."""
    tools = [[tool.name, tool.description, tool.parameters] for tool in request.tools]
    return text_tokens(request.instruction + as_json(tools))


def request_tokens(request: ModelRequest) -> int:
    return fixed_tokens(request) + content_tokens(request.contents)


def entry_tokens(entries: Iterable[Entry]) -> int:
    return sum(content_tokens(entry.contents) for entry in entries)


class LearnedLimits:
    """The largest request that each model takes, as far as its refusals have shown.

    A window that a provider states holds for every session. A limit that was found by trying holds
    for one, because how far the estimates are off depends on a session's language and data.
    """

    def __init__(self) -> None:
        self._windows: dict[str, int] = {}
        self._found: OrderedDict[Hashable, int] = OrderedDict()

    def get(self, model: str, session: Hashable) -> int | None:
        if (model, session) in self._found:
            self._found.move_to_end((model, session))
        return self._found.get((model, session), self._windows.get(model))

    def remember(self, model: str, session: Hashable, limit: int) -> None:
        self._found[model, session] = limit
        if len(self._found) > _MAX_SESSIONS:
            self._found.popitem(last=False)

    def after_refusal(
        self, model: str, request: ModelRequest, error: BaseException | None, refusals: int
    ) -> int:
        """The limit to try next. It leaves some of the window for the reply."""
        fixed, contents = fixed_tokens(request), content_tokens(request.contents)
        room: float = contents
        if isinstance(error, ContextOverflow) and error.window:
            self._windows[model] = error.window
            fits = (fixed + contents) * error.window / max(error.tokens or 0, error.window)
            room = fits - fixed if fits > fixed else contents / 2
        return fixed + int(room * (0.75 if refusals == 1 else 0.5))


def shorten(text: str, tokens: int) -> str:
    """The start and the end of ``text``, with a note in place of its middle."""
    if (size := text_tokens(text)) <= tokens:
        return text
    kept = max(0, len(text) * (tokens - 20) // size)  # the note takes the rest
    head, tail = text[: kept - kept // 4], text[len(text) - kept // 4 :]
    return f"{head} [{len(text) - kept} characters are cut here: they did not fit.] {tail}"


def shorten_entry(entry: Entry, tokens: int, *, texts: bool) -> Entry:
    """With each tool result cut to ``tokens``, and with ``texts``, each text too."""

    def shortened(part: Part) -> Part:
        if part.thought or part_tokens(part) <= tokens:
            return part
        if result := part.function_response:
            response = {"truncated_result": shorten(as_json(result.response), tokens - 12)}
            return attrs.evolve(part, function_response=attrs.evolve(result, response=response))
        return attrs.evolve(part, text=shorten(part.text, tokens)) if texts and part.text else part

    contents = [Content(each.role, map(shortened, each.parts)) for each in entry.contents]
    return entry._replace(contents=contents)


def cut_results(
    current: list[Entry], earlier: list[Entry], room: int, agent: str
) -> tuple[list[Entry], list[Entry]]:
    """If not everything fits in ``room``, cut what is large, so that less must be left out.

    The user's message in hand is never cut. Its work gets up to three quarters of the rest.
    """
    if entry_tokens(current) + entry_tokens(earlier) <= room:
        return current, earlier

    def holds_results_as_text(entry: Entry) -> bool:
        return entry.event.author not in ("user", agent) or brings_answers(entry.event)

    said = entry_tokens(
        e for e in current if e.event.author == "user" and not brings_answers(e.event)
    )
    share = max(room - said, 0) * 3 // 4
    cut, longest = current, max(share * 7 // 8, _SHORTEST_CUT)
    # Halving keeps a result the same through most of a turn's requests, and so keeps it cached.
    while entry_tokens(cut) > said + share and longest >= _SHORTEST_CUT:
        cut = [shorten_entry(each, longest, texts=holds_results_as_text(each)) for each in current]
        longest //= 2
    longest = max(room // 4, _SHORTEST_CUT)
    return cut, [shorten_entry(each, longest, texts=True) for each in earlier]


def last_beyond(earlier: list[Entry], messages: int, tokens: int | None) -> int | None:
    """The position of the newest entry that these bounds have no room for, if there is one."""
    for entry in reversed(earlier):
        messages -= bool(entry.contents)
        if tokens is not None:
            tokens -= content_tokens(entry.contents)
        if messages < 0 or (tokens is not None and tokens < 0):
            return entry.position
    return None


def newest_that_fit(earlier: list[Entry], messages: int, tokens: int | None) -> list[Entry]:
    """Leave out the oldest turns, many at a time, and keep about half of what fits at least.

    A provider caches a prompt by its start, so the start should seldom move. Of the positions
    where the history may start, this takes the roundest binary number. That stays the same for many
    turns, in every process, with nothing stored.
    """
    if (too_old := last_beyond(earlier, messages, tokens)) is None:
        return earlier
    fewest = max(messages // 2, min(messages, FEW_MESSAGES))
    enough = last_beyond(earlier, fewest - 1, None if tokens is None else tokens // 2) or 0
    starts = [
        entry.position
        for entry in earlier
        if entry.position > too_old and entry.contents and entry.contents[0].role == "user"
    ]
    if not starts:
        return []
    latest = max((position for position in starts if position <= enough), default=starts[0])
    low_bits = (too_old ^ latest).bit_length() - 1
    roundest = latest >> low_bits << low_bits
    start = next(position for position in starts if position >= roundest)
    return [entry for entry in earlier if entry.position >= start]
