"""What ``trio-ambient run`` prints."""

import json
import sys
from datetime import UTC, datetime
from typing import Any

import trio

from ..agents.approval_events import in_words
from ..ambient import AmbientAgent
from ..errors import AmbientError
from ..events import Event, wire
from ..queue.states import Outcome
from ..run.outputs import RunOutput
from ..sources.cron import CronTrigger
from ..sources.files import FileWatchTrigger
from ..sources.source import EventSource
from ..sources.webhook import WebhookTrigger
from .terminal import json_line, one_line, printable, summary


class Report:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._writing = trio.CapacityLimiter(1)
        # Unbuffered: a thread stuck on a full pipe must hold no lock that exit would need.
        self._stdout = open(sys.stdout.fileno(), "wb", buffering=0, closefd=False)  # noqa: SIM115

    async def started(self, ambient: AmbientAgent) -> None:
        lines = [self._line(*_describe_source(source)) for source in ambient.sources]
        await self._write(lines or [self._line("waiting for queued triggers", {"type": "worker"})])

    async def note(self, kind: str, text: str, **details: object) -> None:
        await self._write([self._line(text, {"type": kind, **details})])

    async def follow(self, outputs: trio.MemoryReceiveChannel[RunOutput]) -> None:
        with outputs:
            async for first in outputs:
                waiting = outputs.statistics().current_buffer_used
                batch = [first, *(outputs.receive_nowait() for _ in range(waiting))]
                await self._write([line for each in batch if (line := self._output_line(each))])

    def _output_line(self, output: RunOutput) -> str | None:
        trigger = output.trigger
        record: dict[str, Any] = {"type": "event", "source": trigger.source, "trigger": trigger.id}
        record |= {"attempt": output.attempt, "run": output.run_id}
        if output.event is None:
            error = None if output.error is None else summary(output.error)
            record |= {"type": "outcome", "outcome": output.outcome, "error": error}
            text = f"attempt {output.attempt} {output.outcome}" + (f": {error}" if error else "")
            text = "" if output.outcome is Outcome.COMPLETED else text
        elif self._as_json:
            try:
                record["event"] = json.loads(wire.dumps(output.event))
            except AmbientError as error:
                record |= {"event": None, "error": str(error)}
        else:
            text = describe_event(output.event)
        if self._as_json:
            return json_line(record)
        stamp = f"{datetime.now().astimezone():%H:%M:%S}"
        return text and f"{stamp} [{one_line(trigger.source)}] {printable(text)}"

    def _line(self, text: str, record: dict[str, object]) -> str:
        return json_line(record) if self._as_json else one_line(text)

    async def _write(self, lines: list[str]) -> None:
        data = "".join(f"{line}\n" for line in lines).encode(
            sys.stdout.encoding, "backslashreplace"
        )
        while data:
            sent = await trio.to_thread.run_sync(
                self._stdout.write, data, abandon_on_cancel=True, limiter=self._writing
            )
            data = data[sent:]


def describe_event(event: Event) -> str:
    """Empty for an event with nothing to show, such as a streamed fragment."""
    if event.partial:
        return ""
    if (approval := in_words(event)) is not None:
        return approval and f"{event.author}: {approval}"
    said = [
        event.content_text(),
        *(f"calls {call.name}({call.args!r})" for call in event.function_calls()),
        *(f"{got.name} gave {got.response!r}" for got in event.function_responses()),
        f"error {event.error_code}: {event.error_message}" if event.error_code else "",
    ]
    text = "; ".join(filter(None, said))
    return text and f"{event.author}: {text}"


def _describe_source(source: EventSource) -> tuple[str, dict[str, object]]:
    record: dict[str, object] = {"type": "source", "source": source.name}
    if isinstance(source, WebhookTrigger) and source.url:
        return f"{source.name} is listening on {source.url}", record | {"url": source.url}
    if isinstance(source, FileWatchTrigger):
        return f"{source.name} is watching {source.path}", record | {"path": source.path}
    if isinstance(source, CronTrigger) and (tick := next(source.ticks_after(datetime.now(UTC)), 0)):
        return f"{source.name} has its next tick at {tick}", record | {"next_tick": tick}
    return f"{source.name} has started", record
