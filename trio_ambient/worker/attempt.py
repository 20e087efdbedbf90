"""One attempt: its work, then its ending for the queue and the outputs."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

import attrs
import trio

from .._nursery import unwrap
from ..errors import AmbientError
from ..queue.classifier import Classifier
from ..queue.states import BY_WRAPPER, Ending, Outcome
from ..queue.statistics import Counters
from ..run.outputs import RunOutput
from ..run.retry import Retry
from ..run.run import Host, Run, active_run
from . import endings
from .handlers import Work
from .job import Job

logger = logging.getLogger("trio_ambient.runtime")

RunWrapper = Callable[[Run], AbstractContextManager[object]]


class RunTimedOut(AmbientError, trio.TooSlowError):
    """The error of an attempt that was cancelled for outlasting ``timeout``."""


@attrs.frozen(kw_only=True)
class Attempts:
    host: Host
    work: Work
    classifier: Classifier
    timeout: float | None
    retry: Retry | None
    wrappers: Sequence[RunWrapper]
    counters: Counters

    async def perform(self, job: Job) -> None:
        """Do a claimed job's work. Must have a task to itself."""
        await trio.lowlevel.checkpoint_if_cancelled()
        run = Run(job, self.host)
        active_run.set(run)
        if self.timeout or self.wrappers or job.run.unclassified or job.error:
            await self._work_in_wrappers(job, run)
        else:
            job.result = await self.work(job, run)

    def completed(self, job: Job) -> RunOutput | None:
        """Settle the job. Returns its last output if there was no room for that."""
        return self._settle(job, endings.completion(self.host.name, job), None)

    def ended_early(self, job: Job, error: BaseException | None) -> RunOutput | None:
        """Like ``completed``, for a job that raised or, with no error, was cancelled."""
        if error is None:
            return self._settle(job, endings.interruption(self.host.name, job), None)
        ending = endings.after_error(self.host.name, job, error, self.retry)
        if ending.outcome is Outcome.DEFERRED and job.follow_up_ids is not None:
            ending = attrs.evolve(ending, follow_ups=job.follow_up_ids.by_payload)
        if ending.outcome is not Outcome.FAILED:
            return self._settle(job, ending, None)
        self.counters.retries += ending.wait is not None
        return self._settle(job, ending, error)

    async def wait_to_report(self, last: RunOutput) -> None:
        with trio.move_on_after(self.timeout or math.inf) as patience:
            await self.host.outputs.send(last)
        if patience.cancelled_caught:
            logger.warning("the outcome of %r was dropped: outputs are not read", last.trigger.id)

    async def _work_in_wrappers(self, job: Job, run: Run) -> None:
        was_cancelled = False
        with ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(wrapper(run))
            try:
                await self._work_in_time(job, run)
            except BaseException as error:
                was_cancelled = isinstance(unwrap(error), trio.Cancelled)
                raise
        if was_cancelled:
            # A wrapper's own scope caught that. End as any other cancelled run does.
            job.stop(BY_WRAPPER)
            await trio.lowlevel.checkpoint()

    async def _work_in_time(self, job: Job, run: Run) -> None:
        if job.error is not None:
            raise job.error
        if job.run.unclassified:
            self._raise_what_intake_met(job)
        with trio.move_on_after(self.timeout or math.inf) as limit:
            job.result = await self.work(job, run)
        if limit.cancelled_caught:
            raise RunTimedOut(
                "agent.ambient.run_timeout", f"the run outlasted its timeout of {self.timeout} s"
            )

    def _raise_what_intake_met(self, job: Job) -> None:
        self.classifier.label(attrs.evolve(job.run))
        # The user's function raised on arrival, but not now. Fail all the same: the run was queued
        # with no key, so it could overlap another of its key.
        raise AmbientError(
            "agent.ambient.unclassified",
            f"a function of this trigger raised when it arrived: {job.run.note}",
        )

    def _settle(self, job: Job, ending: Ending, error: BaseException | None) -> RunOutput | None:
        # The task refers to the job, and a cycle would have to wait for the garbage collector.
        job.scope = job.task = job.follow_up_ids = None
        self.host.backlog.settle(job, ending)
        if not self.host.outputs.wanted:
            return None
        last = RunOutput(job.run.triggers[-1], None, error, job.attempt, ending.outcome, job.run.id)
        return None if self.host.outputs.offer(last) else last
