"""Gives a trigger to an ``AgentInvoker``."""

from collections import OrderedDict

from ..agents import AgentInvoker
from ..sessions.session import PER_TRIGGER_PREFIX
from .job import Job, invocation_id
from .policy import RunnerTriggerConfig
from .retry import Retry
from .run import Run


class Invocations:
    """Also keeps per-trigger sessions to their bound, oldest out first."""

    def __init__(
        self,
        invoker: AgentInvoker,
        config: RunnerTriggerConfig,
        retry: Retry | None,
        max_pending: int,
    ) -> None:
        self._invoker = invoker
        self._config = config
        self._discard = getattr(invoker, "discard_session", None)
        self._attempts = retry.attempts if retry else 1
        self._idle_sessions: OrderedDict[str, None] = OrderedDict()
        self._busy_sessions = 0
        # Spared for a retry, which may never come here: its trigger can be merged or move away.
        self._spared_sessions: OrderedDict[str, None] = OrderedDict()
        self._max_spared = config.session_policy.keep + max_pending

    async def __call__(self, job: Job, run: Run) -> None:
        invocation = invocation_id(job.trigger)
        if job.session is not None:
            await self._invoke(run, job.session, invocation)
            return
        session, may_return = PER_TRIGGER_PREFIX + invocation, job.attempt < self._attempts
        self._idle_sessions.pop(session, None)
        self._spared_sessions.pop(session, None)
        self._busy_sessions += 1
        try:
            await self._discard_oldest()
            await self._invoke(run, session, invocation)
            may_return = False
        finally:
            self._busy_sessions -= 1
            (self._spared_sessions if may_return else self._idle_sessions)[session] = None
            if len(self._spared_sessions) > self._max_spared:
                self._idle_sessions[self._spared_sessions.popitem(last=False)[0]] = None

    async def _invoke(self, run: Run, session: str, invocation: str) -> None:
        await self._invoker.invoke(
            self._config.user_id,
            session,
            self._config.content_for(run.trigger),
            emit=run.emit,
            trigger=run.trigger,
            invocation_id=invocation,
        )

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
