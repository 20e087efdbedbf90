"""Puts the runtime's parts together for one ``AmbientAgent.run``."""

import contextvars
from collections.abc import Sequence

import attrs
import trio

from ..agents.approver import current_approver
from ..agents.metering import current_meter, runtime_retries
from ..errors import AmbientError
from ..queue.classifier import Classifier
from ..queue.interface import Backlog, Sender
from ..queue.statistics import Counters
from ..run.outputs import Outputs
from ..run.retry import Retry
from ..run.run import Host
from ..sources.cron.schedules import ScheduleTable
from ..sources.cron.ticker import Ticker
from ..sources.source import EventSource
from ..worker.asking import OnApproval, RunApprover
from ..worker.attempt import Attempts, RunWrapper
from ..worker.dispatcher import Dispatcher, Gate
from ..worker.handlers import Work
from ..worker.intake import Intake
from ..worker.lifetime import Feed, Lifetime
from ..worker.metering import RunMeter


@attrs.frozen(kw_only=True)
class Plan:
    """What stays the same from one ``run`` to the next."""

    owner: object
    name: str
    sources: Sequence[EventSource]
    work: Work | None
    classifier: Classifier
    slots: int | trio.CapacityLimiter
    timeout: float | None
    retry: Retry | None
    intake_only: bool
    on_approval: OnApproval | None
    schedules: ScheduleTable
    wrappers: list[RunWrapper] = attrs.Factory(list)
    outputs: Outputs = attrs.Factory(Outputs)
    gate: Gate = attrs.Factory(Gate)

    def lifetime(self, backlog: Backlog, counters: Counters, queue: str) -> Lifetime:
        def intake(sender: Sender, rerun_failed: bool = False) -> Intake:
            return Intake(queue, backlog, self.classifier, counters, sender, rerun_failed)

        feeds = [
            Feed(source, intake(Sender(can_refuse=source.can_refuse), source.rerun_failed))
            for source in self.sources
        ]
        follow_ups = intake(Sender(is_own_run=True))
        host = Host(self.name, self.owner, queue, backlog, self.outputs, follow_ups)
        dispatcher = None if self.intake_only else self._dispatcher(host, counters)
        return Lifetime(
            feeds,
            Feed(Ticker(self.schedules), intake(Sender())),
            intake(Sender()),
            intake(Sender()),
            backlog,
            dispatcher,
        )

    def _dispatcher(self, host: Host, counters: Counters) -> Dispatcher:
        if self.work is None:
            raise AmbientError(
                "agent.ambient.no_handler",
                "this ambient agent would never run anything: pass "
                "`invoker=Runner(agent, app_name=...)` or `handler=an_async_function`",
            )
        attempts = Attempts(
            host=host,
            work=self.work,
            classifier=self.classifier,
            timeout=self.timeout,
            retry=self.retry,
            wrappers=self.wrappers,
            counters=counters,
        )
        context = contextvars.copy_context()
        context.run(current_meter.set, RunMeter(self.classifier.flow))
        context.run(current_approver.set, RunApprover(self.on_approval))
        context.run(runtime_retries.set, self.retry is not None and self.retry.attempts > 1)
        return Dispatcher(host.backlog, self.slots, self.gate, attempts, context)
