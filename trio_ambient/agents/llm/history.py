"""Turns a session's events into the messages that one agent's model is shown."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, dropwhile, groupby
from typing import NamedTuple

import attrs

from ...events import Content, Event, FunctionCall, FunctionResponse, Part
from ..agent import Context
from ..approval_events import is_approval_event
from ..index import Id
from ..progress import Progress, Undone, in_line, is_rejected
from .model import ReplyEnding, ending_of

# The error codes of stored events that change what a model is shown.
BAD_OUTPUT = "model.bad_output"
CONTENT_REFUSED = "model.content_refused"
UNEXPLAINED_REFUSAL = "model.request_refused"

_INTERRUPTED = {"error": "the call was interrupted, and may or may not have taken effect"}
_NOT_APPROVED = {"error": "the call was not run: it was still waiting for approval"}
_UNDONE = {"error": "the call was undone, because its run did not complete: it has no effect now"}
_NOT_UNDONE = {"error": "its run did not complete, and undoing the call failed: effects remain"}
_PENDING = {"status": "pending"}
_RESULT_LEFT_OUT = {"error": "the call ran, but its result is left out: it could not be sent"}
_MESSAGE_LEFT_OUT = Part(text="[A message is left out here: it could not be sent.]")
_GO_ON = Content.from_text("Continue.")

Accepts = Callable[[Part], bool]


class Entry(NamedTuple):
    """One event as it is shown. A call and its response are one entry, so nothing parts them."""

    position: int
    event: Event
    contents: list[Content]


class Messages(NamedTuple):
    contents: tuple[Content, ...]
    ends_with_correction: bool


def as_messages(entries: list[Entry], notes: list[str], turn: str) -> Messages:
    """Providers want a user to speak first and last, and the two roles to alternate."""
    shown = [each for each in entries if each.contents]
    from_user = dropwhile(lambda each: each.contents[0].role == "model", shown)
    contents = chain(map(Content.from_text, notes), *(each.contents for each in from_user))
    messages = [
        Content(role, chain.from_iterable(content.parts for content in run))
        for role, run in groupby(contents, lambda content: content.role)
    ]
    if not (messages and shown):
        return Messages(tuple(messages) or (_GO_ON,), False)
    last = shown[-1].event
    is_this_turn = last.invocation_id == turn
    if messages[-1].role == "model" and not (is_this_turn and _is_paused(last)):
        messages.append(_GO_ON)
    return Messages(tuple(messages), is_this_turn and last.error_code == BAD_OUTPUT)


class History:
    """Reads events newest first, so that it has met a call's response before the call.

    What a provider refused is left out of other turns, or it would refuse those too. A turn that
    was refused without a reason is a *suspect*, and is left out only with ``hide_suspects``.
    """

    def __init__(
        self, ctx: Context, accepts: Accepts | None = None, *, hide_suspects: bool = False
    ) -> None:
        self.suspects: list[Event] = []  # the refusals of those that have been read
        self._ctx = ctx
        self._accepts = accepts
        self._hide_suspects = hide_suspects
        self._progress = ctx._turn.progress
        self._index = self._progress.index
        self._responses: dict[Id, FunctionResponse] = {}
        self._undone: dict[Id, bool] = {}  # whether each call was undone in full

    def recent(self, count: int, since: int) -> list[Entry]:
        """The work in hand and up to ``count`` other messages, in order, with this turn last.

        It reads no further back than it must, and not before the position ``since``.
        """
        entries = [*self._current_work()]
        positions = reversed(range(since, len(self._ctx.session.events)))
        others = self._read(
            pair for pair in self._visible(positions) if not self.is_current(pair[1])
        )
        while count and (entry := next(others, None)):
            count -= bool(entry.contents)
            entries.append(entry)
        turn = self._ctx.invocation_id
        entries.sort(key=lambda each: (each.event.invocation_id == turn, each.position))
        return [*_with_late_answers(entries, self._progress)]

    def between(self, start: int, stop: int) -> list[Entry]:
        """The entries at these positions, in order."""
        return [*self._read(self._visible(reversed(range(start, stop))))][::-1]

    def is_current(self, event: Event) -> bool:
        return self._index.work_of(event.invocation_id) == self._progress.work

    def _current_work(self) -> Iterator[Entry]:
        for position, event in self._visible(reversed(self._progress.positions())):
            if (contents := self._contents(event)) or brings_answers(event):
                yield Entry(position, event, contents)

    def _read(self, events: Iterable[tuple[int, Event]]) -> Iterator[Entry]:
        """A refusal is for whatever came between it and its piece of work's last good reply."""
        refused: dict[Id, bool] = {}
        for position, event in events:
            work = self._index.work_of(event.invocation_id)
            # If the work is known already, a later attempt got a good reply or was refused too.
            if work not in refused and _is_refusal(event):
                refused[work] = True
            elif work not in refused and event.error_code == UNEXPLAINED_REFUSAL:
                refused[work] = self._hide_suspects
                self.suspects.append(event)
            contents, left_out = self._contents(event), refused.get(work, False)
            if event.finish_reason and not is_rejected(event):
                refused[work] = False
            if left_out:
                contents = [_left_out(content) for content in contents]
            elif self._accepts:
                contents = [_sendable(content, self._accepts) for content in contents]
            if contents or (brings_answers(event) and not left_out):
                yield Entry(position, event, contents)

    def _visible(self, positions: Iterable[int]) -> Iterator[tuple[int, Event]]:
        events, branch = self._ctx.session.events, self._ctx.branch
        for position in positions:
            event = events[position]
            if in_line(event.branch, branch) and not is_approval_event(event):
                yield position, event

    def _contents(self, event: Event) -> list[Content]:
        if event.author != "user":
            self._responses.update((each.id, each) for each in event.function_responses())
        if undone := Undone.read(event):
            for call in undone.calls:
                self._undone[call] = self._undone.get(call, True) and not undone.has_failed
        is_own = event.author == self._ctx.agent.name
        parts = [part for part in event.content.parts if _is_said(part)] if event.content else []
        if all(part.thought for part in parts) and not (is_own and _is_paused(event)):
            parts = []
        if is_own and event.error_code == BAD_OUTPUT:
            fault = f"That answer is not valid: {event.error_message}. Answer again, in JSON only."
            return [*([Content("model", parts)] if parts else []), Content.from_text(fault)]
        if not parts or is_rejected(event):
            return []
        calls = event.function_calls()
        results = [*map(self._result, calls), *self._edits(calls)]
        if event.author == "user":
            return [Content("user", parts)]
        if not is_own:
            retold = list(retell(event.author, [*parts, *results]))
            return [Content("user", retold)] if retold else []
        return [Content("model", parts), *([Content("user", results)] if results else [])]

    def _result(self, call: FunctionCall) -> Part:
        found = self._index.answers.get(call.id, self._responses.pop(call.id, None))
        missing = _PENDING if call.id in self._index.awaited else _INTERRUPTED
        if self._index.approvals.was_never_approved(call.id):
            missing = _NOT_APPROVED
        response = found.response if found else missing
        if call.id in self._undone:
            response = _UNDONE if self._undone[call.id] else _NOT_UNDONE
        return Part(function_response=FunctionResponse(call.name, response, call.id))

    def _edits(self, calls: list[FunctionCall]) -> Iterator[Part]:
        """Without these, the model would report what it asked for as what was done."""
        for call in calls:
            if (args := self._index.approvals.edited_args.get(call.id)) is not None:
                yield Part(
                    text=f"[A person changed the arguments of {call.name} to {as_json(args)}]"
                )


def _with_late_answers(entries: list[Entry], progress: Progress) -> Iterator[Entry]:
    """An answer must be shown beside its call. If others spoke first, say when it really came."""
    index = progress.index
    asked: dict[Id, tuple[str, int]] = {}
    for number, entry in enumerate(entries):
        event, notes = entry.event, []
        asked.update((call.id, (call.name, number)) for call in event.function_calls())
        if brings_answers(event) and event.invocation_id not in index.bad_answers:
            work = index.work_of(event.invocation_id)
            for answer in event.function_responses():
                name, since = asked.get(answer.id, ("", number))
                between = (each.event for each in entries[since:number] if each.contents)
                if any(index.work_of(each.invocation_id) != work for each in between):
                    note = f"[The result of {name} came only now: {as_json(answer.response)}]"
                    notes.append(Content.from_text(note))
        yield entry._replace(contents=[*notes, *entry.contents]) if notes else entry


def brings_answers(event: Event) -> bool:
    return event.author == "user" and bool(event.function_responses())


def _is_paused(event: Event) -> bool:
    return ending_of(event.finish_reason) is ReplyEnding.PAUSED


def _is_refusal(event: Event) -> bool:
    if event.error_code is None:
        return False
    return (
        event.error_code == CONTENT_REFUSED or ending_of(event.finish_reason) is ReplyEnding.REFUSED
    )


def _is_said(part: Part) -> bool:
    """Responses are placed by their calls, and providers refuse empty parts."""
    if part.text:
        return True
    return part.function_response is None and attrs.evolve(part, text=None) != Part()


def _left_out(content: Content) -> Content:
    if content.role == "model":
        return content
    results = [
        Part(function_response=attrs.evolve(part.function_response, response=_RESULT_LEFT_OUT))
        for part in content.parts
        if part.function_response
    ]
    return Content("user", results or [_MESSAGE_LEFT_OUT])


def _sendable(content: Content, accepts: Accepts) -> Content:
    def note(part: Part) -> Part:
        media = part.inline_data or part.file_data
        kind = f" of type {media.mime_type}" if media else ""
        return Part(text=f"[An attachment{kind} is left out here: it could not be sent.]")

    return Content(content.role, [part if accepts(part) else note(part) for part in content.parts])


def retell(author: str, parts: Iterable[Part]) -> Iterator[Part]:
    """Another agent's message, as context: the model must not take its calls for its own."""
    for part in parts:
        if part.thought:
            continue
        if part.text:
            yield Part(text=f"[{author}] said: {part.text}")
        elif call := part.function_call:
            yield Part(text=f"[{author}] called {call.name} with {as_json(call.args)}")
        elif result := part.function_response:
            yield Part(text=f"[{author}] got from {result.name}: {as_json(result.response)}")
        elif part.inline_data or part.file_data:
            yield Part(text=f"[{author}] sent:")
            yield Part(inline_data=part.inline_data, file_data=part.file_data)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
