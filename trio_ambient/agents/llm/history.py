"""Turns a session's events into the messages that one agent's model is shown."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile, groupby, islice

import attrs

from ...events import Content, Event, FunctionCall, FunctionResponse, Part
from ..context import Context
from ..teams.progress import Progress

_INTERRUPTED = {"error": "the call was interrupted, and may or may not have taken effect"}
_GO_ON = Content.from_text("Continue.")

_Responses = dict[str | None, FunctionResponse]


def history(ctx: Context, max_earlier: int) -> tuple[Content, ...]:
    """Up to ``max_earlier`` messages from other turns, then the whole of the work in hand.

    A call and its response count as one message, and are never parted.
    """
    progress = Progress.of(ctx)
    visible = [event for event in ctx.session.events if _in_line(event.branch, ctx.branch)]
    earlier = _newest_first([e for e in visible if not progress.includes(e)], ctx, progress)
    current = _newest_first([e for e in visible if progress.includes(e)], ctx, progress)
    exchanges = reversed([*current, *islice(earlier, max_earlier)])
    # Providers want a user to speak first and last, and the two roles to alternate.
    from_user = dropwhile(lambda exchange: exchange[0].role == "model", exchanges)
    messages = [
        Content(role, chain.from_iterable(content.parts for content in run))
        for role, run in groupby(chain.from_iterable(from_user), lambda content: content.role)
    ]
    if not messages or messages[-1].role == "model":
        messages.append(_GO_ON)
    return tuple(messages)


def _in_line(one: str | None, other: str | None) -> bool:
    """A branch sees those above and below it, and none beside it."""
    if not one or not other:
        return True
    return all(a == b for a, b in zip(one.split("."), other.split("."), strict=False))


def _newest_first(events: list[Event], ctx: Context, progress: Progress) -> Iterator[list[Content]]:
    responses: _Responses = {}
    for event in reversed(events):
        if event.content is None:
            continue
        if event.author != "user":
            responses.update((response.id, response) for response in event.function_responses())
        parts = [part for part in event.content.parts if _is_said(part)]
        if all(part.thought for part in parts):
            continue
        calls = event.function_calls()
        results = [_result(call, progress.answers, responses) for call in calls]
        if event.author == "user":
            yield [Content("user", parts)]
        elif event.author != ctx.agent.name:
            yield [Content("user", _retold(event.author, [*parts, *results]))]
        else:
            yield [Content("model", parts), *([Content("user", results)] if results else [])]


def _is_said(part: Part) -> bool:
    """Responses are placed by their calls, and providers refuse empty parts."""
    if part.text:
        return True
    return part.function_response is None and attrs.evolve(part, text=None) != Part()


def _result(call: FunctionCall, answers: _Responses, responses: _Responses) -> Part:
    stored = responses.pop(call.id, None)
    found = answers.get(call.id, stored)
    response = found.response if found else _INTERRUPTED
    return Part(function_response=FunctionResponse(call.name, response, call.id))


def _retold(author: str, parts: Iterable[Part]) -> Iterator[Part]:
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
