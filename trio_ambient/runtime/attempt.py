"""One attempt: its work, and what its ending means for the queue, the log and the outputs."""

import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

import attrs
import trio

from ..errors import AmbientError
from .job import Ending, Job, Outcome
from .outputs import Outputs, RunOutput
from .queue import Backlog
from .retry import Retry
from .run import Run, active_run
from .sorter import Sorter
from .statistics import Tally, describe

logger = logging.getLogger("trio_ambient.runtime")

Work = Callable[[Job, Run], Awaitable[None]]
RunWrapper = Callable[[Run], AbstractContextManager[object]]

_COMPLETED = Ending(Outcome.COMPLETED)


class RunTimedOut(AmbientError, trio.TooSlowError):
    """The error of an attempt that was cancelled for outlasting ``timeout``."""


@attrs.frozen(kw_only=True)
class Attempts:
    name: str
    work: Work
    sorter: Sorter
    timeout: float | None
    retry: Retry | None
    wrappers: Sequence[RunWrapper]
    backlog: Backlog
    outputs: Outputs
    tally: Tally

    async def perform(self, job: Job) -> None:
        """Do a claimed job's work. Must have a task to itself."""
        await trio.lowlevel.checkpoint_if_cancelled()
        run = Run(job, self.outputs, self.name)
        active_run.set(run)
        if self.timeout is None and not self.wrappers and not job.unsorted:
            await self.work(job, run)
            return
        with ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(wrapper(run))
            # Sorting again raises what intake met, now as this run's failure.
            if not job.unsorted or self.sorter.sort(attrs.evolve(job)):
                await self._work_in_time(job, run)

    def completed(self, job: Job) -> RunOutput | None:
        """Settle the job. Returns its last output if there was no room for that."""
        return self._settle(job, _COMPLETED)

    def ended_early(self, job: Job, error: BaseException | None) -> RunOutput | None:
        """Like ``completed``, for a job that failed or, with no error, was cancelled."""
        return self._settle(job, self._judge(job, error))

    async def wait_to_report(self, last: RunOutput) -> None:
        with trio.move_on_after(self.timeout or math.inf) as patience:
            await self.outputs.send(last)
        if patience.cancelled_caught:
            logger.warning("the outcome of %r was dropped: outputs are not read", last.trigger.id)

    async def _work_in_time(self, job: Job, run: Run) -> None:
        with trio.move_on_after(self.timeout or math.inf) as limit:
            await self.work(job, run)
        if limit.cancelled_caught:
            raise RunTimedOut(
                "agent.ambient.run_timeout", f"the run outlasted its timeout of {self.timeout} s"
            )

    def _settle(self, job: Job, ending: Ending) -> RunOutput | None:
        job.scope = None
        self.backlog.settle(job, ending)
        if not self.outputs.wanted:
            return None
        last = RunOutput(job.trigger, None, ending.error, job.attempt, ending.outcome)
        return None if self.outputs.offer(last) else last

    def _judge(self, job: Job, error: BaseException | None) -> Ending:
        where = f"{self.name!r}, attempt {job.attempt} at {describe(job)},"
        if error is None:
            logger.info("%s was cancelled: %s", where, job.stopped.value if job.stopped else "stop")
            return Ending(Outcome.CANCELLED)
        retry_in = self._retry_delay(job, error)
        if retry_in is None:
            logger.error("%s failed: %r", where, error, exc_info=error)
        else:
            self.tally.retries += 1
            logger.warning("%s failed: %r; retrying in %.1f s", where, error, retry_in)
        return Ending(Outcome.FAILED, error, retry_in)

    def _retry_delay(self, job: Job, error: BaseException) -> float | None:
        if self.retry is None or job.stopped or job.unsorted:
            return None
        try:
            return self.retry.delay_after(job.attempt, error)
        except Exception:
            logger.exception("Retry's `on` raised, so %s is not retried", describe(job))
            return None
