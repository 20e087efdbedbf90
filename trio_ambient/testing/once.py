"""``run_once``: try a handler or an agent on one payload."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import attrs
import trio

from .._nursery import open_plain_nursery, unwrap
from ..ambient import AmbientAgent
from ..errors import AmbientError
from ..events import TriggerEvent
from ..options import MAX_PENDING, MAX_PENDING_BYTES, MAX_REMEMBERED
from ..queue.admission import PendingLimits
from ..queue.flow import Flow
from ..queue.interface import RunRef
from ..queue.memory.queue import MemoryQueue
from ..queue.records import RunRecord, result_of
from ..queue.states import SUBMITTED, UNLOADED
from ..queue.statistics import Counters
from ..run.outputs import Outputs
from ..run.run import Run
from ..sources.cron.schedules import MemorySchedules
from ..sources.cron.ticker import Ticker
from ..worker.dispatcher import Gate
from ..worker.worker import Worker


class _GatedQueue(MemoryQueue):
    """Opens its gate, and so lets other runs start, once a run's result is awaited."""

    def __init__(self, name: str) -> None:
        super().__init__(name, PendingLimits(MAX_PENDING, MAX_PENDING_BYTES), MAX_REMEMBERED)
        self.gate = Gate()

    async def wait_for_end(self, run: RunRef) -> RunRecord:
        self.gate.open()
        return await super().wait_for_end(run)


async def run_once(ambient: AmbientAgent, payload: Any) -> Any:
    """Make one attempt at ``payload`` now, and return its result or raise its own exception.

    ``payload`` may be a whole ``TriggerEvent``. The filter, the keys, the timeout and the wrappers
    apply. No source starts, no store is used, nothing is retried, and nothing waits for a batch,
    a debounce or a throttle. A follow-up runs only if the run waits for its result.
    Cancelling cancels the attempt.
    """
    trigger = payload if isinstance(payload, TriggerEvent) else TriggerEvent(SUBMITTED, payload)
    queue, ended = _GatedQueue(ambient._queue.name), trio.Event()
    first: list[Run] = []
    raised: list[BaseException] = []

    @contextmanager
    def watch_the_first(run: Run) -> Iterator[None]:
        if first:
            yield
            return
        first.append(run)
        queue.gate.paused = True
        try:
            yield
        except BaseException as error:
            raised.append(unwrap(error))
            raise
        finally:
            ended.set()

    settings = attrs.evolve(
        ambient._settings,
        sources=(),
        ticker=Ticker(MemorySchedules()),
        classifier=attrs.evolve(ambient._settings.classifier, flow=Flow()),
        retry=None,
        on_dead=None,
        intake_only=False,
        slots=4,
        wrappers=[watch_the_first, *ambient._settings.wrappers],
        outputs=Outputs(),
        gate=queue.gate,
    )
    terms = settings.terms(counters := Counters())
    serving = getattr(ambient._invoker, "serving", nullcontext)
    async with serving(), queue.consume(terms) as consumer, open_plain_nursery() as nursery:
        worker = Worker(settings, queue, consumer, terms)
        await nursery.start(worker.run)
        handle = await worker.submissions(trigger)
        if not counters.filtered:
            await ended.wait()
        record = await handle.record()
        nursery.cancel_scope.cancel()
    if first and first[0]._attempt.stopped == UNLOADED:
        raise AmbientError("run.suspended", "the run is waiting for a person")
    if raised and not isinstance(raised[0], trio.Cancelled):
        raise raised[0]
    return result_of(await handle.record() if raised else record)
