"""Gives a trigger to an ``AgentInvoker``."""

from collections import OrderedDict

from ..agents import AgentInvoker, FunctionAgent
from ..agents.turn import current_batch
from ..errors import Defer, Suspend
from ..queue.records import session_id_of
from ..queue.states import FINAL, RUNNING, RunState
from ..run.retry import Retry
from ..run.run import Run
from .job import Job
from .turns import RunnerTriggerConfig


class Invocations:
    """Also keeps per-trigger sessions to their bound, oldest out first."""

    def __init__(
        self,
        invoker: AgentInvoker,
        config: RunnerTriggerConfig,
        retry: Retry | None,
        max_pending: int,
        batched: bool,
    ) -> None:
        self._invoker = invoker
        self._config = config
        self._batched = batched
        self._starts_over = isinstance(getattr(invoker, "agent", None), FunctionAgent)
        self._discard = getattr(invoker, "discard_session", None)
        self._attempts = retry.attempts if retry else 1
        self._idle_sessions: OrderedDict[str, None] = OrderedDict()
        self._busy_sessions = 0
        # Kept for another attempt, which may never come: the run can be merged or move away.
        self._spared_sessions: OrderedDict[str, RunState] = OrderedDict()
        self._max_spared = config.session_policy.keep + max_pending

    async def __call__(self, job: Job, run: Run) -> object:
        run._starts_over = self._starts_over
        if self._batched:
            current_batch.set(job.run.triggers)
        session = session_id_of(job.run)
        if job.run.session is not None:
            return await self._invoke(run, session)
        may_return = job.attempt - job.run.excused < self._attempts
        self._idle_sessions.pop(session, None)
        self._spared_sessions.pop(session, None)
        self._busy_sessions += 1
        try:
            await self._discard_oldest()
            result = await self._invoke(run, session)
            may_return = False
            return result
        except (Defer, Suspend, BaseExceptionGroup):
            may_return = True
            raise
        finally:
            self._busy_sessions -= 1
            if may_return:
                self._spare(session, job.run)
            else:
                self._idle_sessions[session] = None

    async def _invoke(self, run: Run, session: str) -> object:
        await self._invoker.invoke(
            self._config.user_id,
            session,
            self._config.content_for(run.triggers if self._batched else run.trigger),
            emit=run.emit,
            trigger=run.trigger,
            invocation_id=run.id,
        )
        return run._final_answer()

    def _spare(self, session: str, run: RunState) -> None:
        spared = self._spared_sessions
        for _ in range(2):  # two for each one added, so that an oversized dict shrinks
            if len(spared) >= self._max_spared:
                oldest, its_run = spared.popitem(last=False)
                # In memory, a run that still waits keeps its session. A store's run is a stale
                # copy that stays RUNNING, so its session may go.
                if its_run.state == RUNNING or its_run.state in FINAL:
                    self._idle_sessions[oldest] = None
                else:
                    spared[oldest] = its_run
        spared[session] = run

    async def _discard_oldest(self) -> None:
        idle, keep = self._idle_sessions, self._config.session_policy.keep
        while idle and len(idle) + self._busy_sessions > keep:
            session, _ = idle.popitem(last=False)
            try:
                if self._discard is not None:
                    await self._discard(self._config.user_id, session)
            except BaseException:
                idle[session] = None  # a later run tries again
                raise
