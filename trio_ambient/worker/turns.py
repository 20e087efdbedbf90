"""How a trigger becomes a call of a handler, or a turn: whose, in which session, saying what."""

import json
from collections import OrderedDict
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
)
from types import CoroutineType, NoneType
from typing import Any

import attrs
import trio

from .._callbacks import check_not_async
from ..agents import AgentInvoker, Runner
from ..agents.driver import drive
from ..agents.turn import current_batch
from ..errors import Defer
from ..events import Content, Event, TriggerEvent
from ..queue.records import session_id_of
from ..queue.states import FINAL, RUNNING, UNLOADED, RunState
from ..run.journal import final_error
from ..run.parts import new_part
from ..run.retry import Retry
from ..run.run import Run
from ..sessions import InMemorySessionService
from ..sessions.users import DEFAULT_USER, session_user
from ..values import NotAValue, as_data, classes_in, return_type
from .attempts import Work

KeyFunction = Callable[[TriggerEvent], Hashable]
Prompt = str | Callable[[Any], str | Content]

_Session = tuple[str, str]  # its user and its id

_MEMBER = "trigger"  # names the part of each member of a batch that is handled one at a time
_JSON = {str, int, float, bool, None, NoneType, list, dict, Any, object}


def _for_a_model(value: object) -> object:
    try:
        return as_data(value)
    except NotAValue:
        return str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_for_a_model)


@attrs.frozen
class TriggerSessionPolicy:
    """Which session a trigger's turn runs in. Make one with a class method.

    Args:
        session_of: Gives a trigger's session. Without it, each run has one of its own.
        keep: How many of those are kept in memory.
    """

    session_of: KeyFunction | None
    keep: int = attrs.field(default=1000, validator=attrs.validators.ge(1))

    @classmethod
    def per_trigger(cls, *, keep: int = 1000) -> "TriggerSessionPolicy":
        """A new session each time, so no history grows. Only the latest ``keep`` are kept."""
        return cls(None, keep)

    @classmethod
    def shared(cls, session_id: str) -> "TriggerSessionPolicy":
        """One session for all triggers, which therefore run one at a time."""
        return cls(lambda trigger: session_id)

    @classmethod
    def keyed(cls, fn: KeyFunction) -> "TriggerSessionPolicy":
        """The session ``str(fn(trigger))``, or a per-trigger one where ``fn`` gives ``None``."""
        return cls(fn)


def source_and_payload(trigger: TriggerEvent | tuple[TriggerEvent, ...]) -> str:
    if isinstance(trigger, tuple):
        return "\n\n".join(map(source_and_payload, trigger))
    payload = _ENCODER.encode(trigger.payload)
    # A lone surrogate stays a JSON escape, since no model API could be sent it otherwise.
    return f"Trigger from {trigger.source}:\n{payload}".encode(errors="backslashreplace").decode()


@attrs.frozen
class RunnerTriggerConfig:
    """How a trigger becomes an agent's turn.

    Args:
        user_id: The user who owns the sessions, or a function of the trigger that gives one.
        session_policy: Which session each trigger's turn runs in.
        prompt: The user's message: a text, or a function of the trigger (with a ``Batch``, of the
            tuple of them).
    """

    user_id: str | KeyFunction
    session_policy: TriggerSessionPolicy = attrs.field(
        default=TriggerSessionPolicy.per_trigger(), kw_only=True
    )
    prompt: Prompt = attrs.field(default=source_and_payload, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_not_async(self.prompt, "prompt")
        if not (isinstance(self.user_id, str) or callable(self.user_id)):
            raise TypeError(f"user_id must be a text or a function, not {self.user_id!r}")

    @property
    def user_of(self) -> KeyFunction | None:
        """Labels each run with its user, by which an erasure finds it. The default needs none."""
        if isinstance(user_id := self.user_id, str):
            return None if user_id == DEFAULT_USER else lambda trigger: user_id
        return user_id

    def session_user(self, tenant: str | None, user: str | None) -> str:
        """Who owns the session of a run that has these labels."""
        if isinstance(self.user_id, str):
            return session_user(tenant, self.user_id)
        return session_user(tenant, DEFAULT_USER if user is None else user)

    def content_for(self, trigger: TriggerEvent | tuple[TriggerEvent, ...]) -> Content:
        prompt = self.prompt if isinstance(self.prompt, str) else self.prompt(trigger)
        if not isinstance(prompt, str | Content):
            raise TypeError(f"prompt must give a str or Content, not {type(prompt).__name__}")
        return Content.from_text(prompt) if isinstance(prompt, str) else prompt

    def has_unused_parts(self) -> bool:
        """Whether anything but the session's function was set, which is all that a handler uses."""
        default = RunnerTriggerConfig(DEFAULT_USER)
        if self.session_policy.session_of is None:
            return self != default
        return self.prompt is not default.prompt or callable(self.user_id)

    def answer_test(self, batched: bool) -> Callable[[TriggerEvent], bool] | None:
        """Tells whether a trigger answers a long-running call. Only a custom prompt makes one."""
        if isinstance(self.prompt, str) or self.prompt is source_and_payload:
            return None

        def is_answer(trigger: TriggerEvent) -> bool:
            try:
                content = self.content_for((trigger,) if batched else trigger)
            except Exception:
                return False  # its run will raise this again
            return any(part.function_response for part in content.parts)

        return is_answer


class Invocations:
    """Gives each run to an invoker as a turn, and keeps per-trigger sessions to their bound."""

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
        self._runner = invoker if type(invoker) is Runner else None
        self._discard = getattr(invoker, "_discard" if self._runner else "discard_session", None)
        self._attempts = retry.attempts if retry else 1
        self._idle_sessions: OrderedDict[_Session, None] = OrderedDict()
        self._busy_sessions = 0
        # Kept for another attempt, which may never come: the run can be merged or move away.
        self._spared_sessions: OrderedDict[_Session, RunState] = OrderedDict()
        self._max_spared = config.session_policy.keep + max_pending

    async def __call__(self, run: Run) -> object:
        state = run._attempt.run
        if self._batched:
            current_batch.set(run._triggers)
        user = state.user
        if user is None and callable(user_of := self._config.user_id):
            # The run may have been queued before the program had this function.
            user = None if (found := user_of(run.trigger)) is None else str(found)
        session = (self._config.session_user(state.tenant, user), session_id_of(state))
        if state.session is not None:
            return await self._invoke(run, session)
        may_return, has_completed = state.attempts_that_count < self._attempts, False
        self._idle_sessions.pop(session, None)
        self._spared_sessions.pop(session, None)
        self._busy_sessions += 1
        try:
            await self._discard_oldest()
            result = await self._invoke(run, session)
            may_return, has_completed = False, True
            return result
        except (Defer, trio.Cancelled, BaseExceptionGroup):
            may_return = may_return or run._attempt.stopped in (None, UNLOADED)
            raise
        finally:
            self._busy_sessions -= 1
            may_be_undone = state.has_undo and (state.parent is not None or not has_completed)
            if may_return or (may_be_undone and state.ending is None):
                self._spare(session, state)
            else:
                self._idle_sessions[session] = None

    async def _invoke(self, run: Run, session: _Session) -> object:
        # Its `append` is a checkpoint already. Another would cost a turn of Trio's scheduler.
        is_in_memory = self._runner and type(self._runner.sessions) is InMemorySessionService
        await self._invoker.invoke(
            *session,
            self._message_of(run.triggers),
            emit=run._pass_on if is_in_memory else run.emit,
            trigger=run.trigger,
            invocation_id=run.id,
        )
        return run._final_answer()

    def _message_of(self, triggers: tuple[TriggerEvent, ...]) -> Content:
        if self._batched or len(triggers) == 1:
            return self._config.content_for(triggers if self._batched else triggers[0])
        # A batch that was gathered under other options.
        return Content("user", [p for t in triggers for p in self._config.content_for(t).parts])

    def _spare(self, session: _Session, run: RunState) -> None:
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
                    await self._discard(*session)
            except BaseException:
                idle[session] = None  # a later run tries again
                raise


def result_type_of(handler: Callable[..., Any]) -> Any:
    """Its return annotation, if that names a class. An event is emitted, and is not the result."""
    classes = classes_in(kind := return_type(handler))
    emits = not classes.isdisjoint({Event, AsyncIterator, AsyncIterable, AsyncGenerator})
    return Any if emits or classes <= _JSON else kind


def handler_work(handler: Callable[[Any, Any], Any], agent: object, batched: bool) -> Work:
    """Calls ``handler(trigger, agent)``, or gives it all the triggers of a batch."""

    async def work(run: Run) -> object:
        if len(triggers := run._triggers) > 1:
            _check_same_batching(run, batched)
            if not batched:
                return await work_on_each(run)
        called = handler(triggers if batched else triggers[0], agent)
        if not isinstance(called, (CoroutineType, Awaitable)):  # the first is only a faster test
            await drive(called, run.emit)
            return run._final_answer()
        value = await called
        if value is None or not isinstance(value, (str, Event)):
            return value
        await run.emit(value)
        if isinstance(value, str):
            return value
        return value.content_text() or None if value.output is None else value.output

    async def work_on_each(run: Run) -> list[object]:
        """For a batch that was gathered under other options."""
        results = []
        for number, trigger in enumerate(run._triggers):
            run._triggers = (trigger,)
            with new_part(f"{_MEMBER} {number}"):
                results.append(await work(run))
        return results

    return work


def _check_same_batching(run: Run, batched: bool) -> None:
    """The members of a batch that are handled one at a time each have steps of their own."""
    for key, _ in run._journal.work_that_stands() if run._attempt.run.has_entries else ():
        if key.startswith(f">{_MEMBER} ") == batched:
            raise final_error(
                "run.step_changed",
                f"this batch did some work {'without' if batched else 'with'} `batch`, which it "
                "would now repeat: restore the option and retry this run",
            )
