"""``run_once``: try a handler or an agent on one payload."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import attrs
import trio

from .._nursery import open_plain_nursery, unwrap
from ..ambient import AmbientAgent
from ..errors import AmbientError, Suspend
from ..events import TriggerEvent
from ..queue.flow import Flow
from ..queue.records import result_of
from ..queue.statistics import Counters
from ..run.outputs import Outputs
from ..run.run import Run
from ..run.submission import SOURCE
from ..sources.cron.schedules import MemorySchedules
from ..worker.dispatcher import Gate


async def run_once(ambient: AmbientAgent, payload: Any) -> Any:
    """Make one attempt at ``payload`` now, and return its result or raise its own exception.

    ``payload`` may be a whole ``TriggerEvent``. The filter, the keys, the timeout and the wrappers
    apply. No source starts, no store is used, nothing is retried, and nothing waits for a batch,
    a debounce or a throttle. A follow-up runs only if the run waits for its result.
    Cancelling cancels the attempt.
    """
    trigger = payload if isinstance(payload, TriggerEvent) else TriggerEvent(SOURCE, payload)
    gate, ended = Gate(), trio.Event()
    first: list[Run] = []
    raised: list[BaseException] = []

    @contextmanager
    def watch_the_first(run: Run) -> Iterator[None]:
        if first:
            yield
            return
        first.append(run)
        gate.paused = True
        try:
            yield
        except BaseException as error:
            raised.append(unwrap(error))
            raise
        finally:
            ended.set()

    plan = attrs.evolve(
        ambient._plan,
        sources=(),
        schedules=MemorySchedules(),
        retry=None,
        intake_only=False,
        slots=4,
        wrappers=[watch_the_first, *ambient._plan.wrappers],
        outputs=Outputs(),
        gate=gate,
    )
    backlog = ambient._memory_backlog(Flow(), counters := Counters())
    lifetime = plan.lifetime(backlog, counters, ambient.name)
    async with getattr(ambient._invoker, "serving", nullcontext)(), open_plain_nursery() as nursery:
        await nursery.start(lifetime.run)
        handle = await lifetime.submissions.deliver(trigger)
        backlog.directory.before_waiting = gate.open
        if not counters.filtered:
            await ended.wait()
        record = await handle.record()
        nursery.cancel_scope.cancel()
    if raised and isinstance(raised[0], Suspend):
        raise AmbientError("run.suspended", "the run is waiting for a person")
    if raised and not isinstance(raised[0], trio.Cancelled):
        raise raised[0]
    return result_of(await handle.record() if raised else record)
