"""One attempt, from its claim to its last output. Whatever it raises stays here."""

import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

import attrs
import trio

from .._nursery import unwrap
from ..agents.containment import run_contained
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

    async def make(self, job: Job) -> None:
        """Run a claimed job and settle it, even if cancelled. Must have a task to itself."""
        run = Run(job, self.outputs, self.name)
        active_run.set(run)
        error, finished = None, False
        try:
            if self.wrappers:
                finished = await self._run_wrapped(job, run)
            else:
                finished = await self._run(job, run)
        except* Exception as group:
            error = unwrap(group)
        except* SystemExit as group:
            error = unwrap(group)  # or a store would run it again at every start, for ever
            raise
        finally:
            ending = _COMPLETED if finished else self._unfinished(job, error)
            self.backlog.settle(job, ending)
            last = None
            if self.outputs.wanted:
                last = RunOutput(job.trigger, None, error, run.attempt, ending.outcome)
                if self.outputs.offer(last):
                    last = None
        if last is not None:
            await self._wait_to_report(job, last)

    async def _run_wrapped(self, job: Job, run: Run) -> bool:
        with ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(wrapper(run))
            return await self._run(job, run)
        return True  # a wrapper chose to suppress the error

    async def _run(self, job: Job, run: Run) -> bool:
        """False if the queue stopped the run."""
        scope = job.scope
        assert scope is not None
        if self.timeout is not None:
            scope.deadline = trio.current_time() + self.timeout
        await run_contained(scope, self._start, job, run)
        if scope.cancelled_caught and job.stopped is None:
            raise RunTimedOut(
                "agent.ambient.run_timeout", f"the run outlasted its timeout of {self.timeout} s"
            )
        return not scope.cancelled_caught

    async def _start(self, job: Job, run: Run) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        if job.unsorted:
            job = attrs.evolve(job)  # sorting again raises what intake met, now in the run
            if not self.sorter.sort(job):
                return
        await self.work(job, run)

    def _unfinished(self, job: Job, error: BaseException | None) -> Ending:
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

    async def _wait_to_report(self, job: Job, last: RunOutput) -> None:
        with trio.move_on_after(math.inf if self.timeout is None else self.timeout) as patience:
            await self.outputs.send(last)
        if patience.cancelled_caught:
            logger.warning("the outcome of %s was dropped: outputs are not read", describe(job))
