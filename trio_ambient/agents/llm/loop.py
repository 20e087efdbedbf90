"""The model loop: ask, run the reply's tools, and ask again, from where the session stands."""

from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import attrs
import trio

from ...errors import AmbientError, Defer, FailRun, advise_retry
from ...events import Content, Event, EventActions, FunctionCall, FunctionResponse, Part
from ...run.parts import Moment, listening, new_part
from ...run.steering import steering_error
from ...run.undo import UndoSearch
from ..agent import Context
from ..checkpoint import Checkpoint
from ..teams.steps import as_output, path_of
from .gate import ApprovalGate
from .history import BAD_OUTPUT
from .model import ReplyEnding, ending_of
from .request import RequestSettings, ask_model
from .tools import NOT_AN_OBJECT, UNPARSED, ToolResult, Tools, for_each_call, run_tool

if TYPE_CHECKING:
    from .schemas import OutputType

_MAX_REASKS = 2  # after an answer that is not valid, or calls that were cut off
_STORE_SECONDS = 1.0
_CUT_OFF = "the call was not run, because your reply reached its token limit: write less"


class AgentSettings(RequestSettings, Protocol):
    """What the loop reads of its ``LlmAgent``."""

    name: str
    output_key: str | None
    max_model_calls: int


class ModelLoop:
    """One attempt at one step. Its methods that return a bool say whether the step has ended."""

    def __init__(
        self,
        agent: AgentSettings,
        ctx: Context,
        tools: Tools,
        output_type: "OutputType | None",
    ) -> None:
        self._agent = agent
        self._ctx = ctx
        self._tools = tools
        self._output_type = output_type
        self._progress = ctx._turn.progress
        self._path = path_of(ctx)
        stored = self._progress.step(self._path).checkpoint
        self._state = deepcopy(stored) if stored else Checkpoint()
        # Calls whose responses were stored early, before the rest of their reply's calls ended.
        self._responded: set[str] = set()
        self._results: list[ToolResult] = []  # of the reply whose calls are under way

    async def run(self) -> None:
        """Go on until an answer, a transfer or a wait. Cancellation ends it where it is."""
        step, state = self._progress.step(self._path), self._state
        if step.open_calls or state.escalate or state.skip_summarization or state.transfer_to:
            if await self._run_tools(step.open_calls):
                return
        elif step.transfer_to or self._progress.is_waiting(self._path):
            return
        while self._state.model_calls < self._agent.max_model_calls:
            reply = await self._ask()
            self._state.model_calls += 1
            if await self._act_on(reply):
                return
        raise AmbientError(
            "agent.too_many_model_calls",
            f"agent {self._agent.name!r} had no answer after "
            f"max_model_calls={self._agent.max_model_calls}",
        )

    async def find_undos(self, search: UndoSearch) -> None:
        """Replay the tools that have steps to undo, and no others."""

        async def replay(call: FunctionCall) -> None:
            args = self._progress.approvals().edited_args.get(call.id)
            if args is None and (gated := step.gated.get(call.id or "")):
                args = gated["args"]  # as they were approved, with any generated defaults
            await run_tool(self._ctx, self._tools, ToolResult(call, args=args))

        step = self._progress.step(self._path)
        calls = {call.id: call for call in step.all_calls if call.id}
        await search.replay_parts(
            {id: partial(replay, call) for id, call in calls.items() if search.wants_any_in(id)}
        )

    async def _ask(self) -> Event:
        try:
            with new_part(), listening(self._before_budget_wait):
                return await ask_model(self._agent, self._ctx, self._tools, self._output_type)
        except Defer:
            await self._save_before_stopping(Event())
            raise

    async def _before_budget_wait(self, moment: Moment) -> None:
        if moment is Moment.WAITS:
            await self._save_before_stopping(Event())

    async def _act_on(self, reply: Event) -> bool:
        ending, calls = ending_of(reply.finish_reason), reply.function_calls()
        if reply.error_code:
            raise await self._reject(
                reply, ReplyEnding.BROKEN if ending is ReplyEnding.WHOLE else ending
            )
        if ending is ReplyEnding.WHOLE and calls:
            await self._ctx.emit(self._announcing_long_runs(reply))
            return await self._run_tools(calls)
        if ending is ReplyEnding.WHOLE:
            return await self._answer(reply)
        if ending is ReplyEnding.PAUSED and not calls:
            await self._ctx.emit(reply)
            return False
        if ending is ReplyEnding.CUT_OFF and calls and self._may_reask():
            await self._ctx.emit(reply)
            return await self._respond([_not_run(call) for call in calls])
        raise await self._reject(reply, ending)

    async def _answer(self, reply: Event) -> bool:
        if reply.actions.transfer_to_agent or not reply.is_final_response:
            await self._ctx.emit(reply)
            return bool(reply.actions.transfer_to_agent)
        text = reply.content_text()
        try:
            output = self._output_type.parse(text) if self._output_type else text
        except ValueError as error:
            fault = str(error)
        else:
            await self._ctx.emit(self._completing(reply, output))
            return True
        await self._ctx.emit(attrs.evolve(reply, error_code=BAD_OUTPUT, error_message=fault))
        if not self._may_reask():
            name = self._agent.model.name
            raise AmbientError(BAD_OUTPUT, f"{name!r} gave no valid answer: {fault}")
        return False

    def _may_reask(self) -> bool:
        self._state.reasks += 1
        return self._state.reasks <= _MAX_REASKS

    async def _reject(self, reply: Event, ending: ReplyEnding) -> AmbientError:
        """Store a reply that is not whole as an error, and return the error to raise."""
        name, code = self._agent.model.name, reply.error_code or str(reply.finish_reason)
        reason = reply.error_message or code
        if reply.content_text() or reply.function_calls():
            message = f"the reply of {name!r} {ending.value}: {reason}"
            error = AmbientError("model.incomplete_reply", message)
        else:
            error = AmbientError("model.no_reply", f"{name!r} gave no reply: {reason}")
        # The reply is stored without its calls. A reader would take them for calls that had begun.
        parts = [p for p in reply.content.parts if not p.function_call] if reply.content else []
        content = Content("model", parts) if parts else None
        await self._ctx.emit(attrs.evolve(reply, content=content, error_code=code))
        return advise_retry(error, permanent=ending is ReplyEnding.REFUSED)

    def _announcing_long_runs(self, reply: Event) -> Event:
        names = {name for name, tool in self._tools.items() if tool.long_running}
        ids = {call.id for call in reply.function_calls() if call.id and call.name in names}
        return attrs.evolve(reply, long_running_tool_ids=ids)

    async def _run_tools(self, calls: list[FunctionCall]) -> bool:
        """A call is in the stored ``open_calls`` only while it is safe to run from its start."""
        state, results = self._state, [ToolResult(call) for call in calls]
        gate = ApprovalGate(self._ctx, self._tools, state.gated)
        if await gate.screen(results):
            state.open_calls = [result.call_id for result in results]
            await self._save_in_case_of_crash()
        await gate.consult(results)
        to_run = [result for result in results if not result.is_settled]
        self._results = results
        for result in to_run:
            result.is_waiting = gate.is_undecided(result)
        starting = {r.call_id for r in to_run if not r.is_waiting} - set(state.journaled)
        if starting and state.open_calls:
            state.open_calls = [r.call_id for r in results if r.call_id not in starting]
            await self._save_in_case_of_crash()
        await for_each_call(to_run, partial(self._run_call, gate), self._keep_early_result)
        return await self._respond(results)

    async def _run_call(self, gate: ApprovalGate, result: ToolResult) -> None:
        if result.is_waiting:
            await self._save_if_all_wait()
            await gate.wait(result)
            result.is_waiting = False
            if result.is_settled:
                return
            await self._set_open(result, False)
        with listening(partial(self._hear, result)):
            await run_tool(self._ctx, self._tools, result)

    async def _hear(self, result: ToolResult, moment: Moment) -> None:
        """After a crash, an open call is run again and any other is given up as interrupted."""
        if result.is_settled:  # a task that the tool left behind must not reopen its call
            return
        state = self._state
        if moment is Moment.USES_JOURNAL and result.call_id not in state.journaled:
            state.journaled.append(result.call_id)
            state.open_calls = list(dict.fromkeys([*state.open_calls, result.call_id]))
            await self._save_in_case_of_crash()
        if moment is Moment.GOES_ON:
            result.is_waiting = False
        await self._set_open(
            result, moment is not Moment.GOES_ON or result.call_id in state.journaled
        )
        if moment is Moment.WAITS:
            result.is_waiting = True
            await self._save_if_all_wait()

    async def _keep_early_result(self, result: ToolResult) -> None:
        """Store what involves a person, in case the attempt ends before the other calls do."""
        if result.pending:
            note = self._ctx._stamped(Event(long_running_tool_ids={result.call_id}))
            # Shielded: the tool has already asked someone, whose answer would otherwise be refused.
            with trio.move_on_after(_STORE_SECONDS, shield=True):
                await self._ctx._turn.store(note)
        elif result.was_approved and not result.stopped_by:
            await self._save_in_case_of_crash(self._respond_early([result]))
        await self._save_if_all_wait()

    async def _save_if_all_wait(self) -> None:
        """The run may now be unloaded, so store what the finished calls gave."""
        results = [result for result in self._results if result.call_id not in self._responded]
        unsettled = [result for result in results if not result.is_settled]
        if unsettled and all(result.is_waiting for result in unsettled):
            finished = [result for result in results if result.is_settled and not result.stopped_by]
            self._state.open_calls = [result.call_id for result in results]
            await self._save_before_stopping(self._respond_early(finished))

    def _respond_early(self, results: list[ToolResult]) -> Event:
        for result in results:
            self._responded.add(result.call_id)
            self._note_requests(result)
        self._keep_open([id for id in self._state.open_calls if id not in self._responded])
        return _responses(results)

    def _keep_open(self, call_ids: list[str]) -> None:
        state = self._state
        state.open_calls = call_ids
        state.journaled = [id for id in state.journaled if id in call_ids]
        for id in [id for id in state.gated if id in self._responded]:
            del state.gated[id]

    async def _set_open(self, result: ToolResult, is_open: bool) -> None:
        calls = self._state.open_calls
        if (result.call_id in calls) != is_open:
            (calls.append if is_open else calls.remove)(result.call_id)
            await self._save_in_case_of_crash()

    async def _save_in_case_of_crash(self, event: Event | None = None) -> None:
        # The counts are saved as zero. This checkpoint is read after a crash or a timeout, which
        # begins a new attempt, and `max_model_calls` is a limit for each attempt.
        state = attrs.evolve(self._state, model_calls=0, reasks=0)
        await self._ctx.emit(state.stored_on(event or Event()))

    async def _save_before_stopping(self, event: Event) -> None:
        """A run may wake many times only to wait again, which must not fill its session."""
        stored = self._progress.step(self._path).checkpoint or Checkpoint()
        if event.content or self._state != stored:
            await self._ctx.emit(self._state.stored_on(event))

    def _note_requests(self, result: ToolResult) -> None:
        state = self._state
        state.escalate |= result.escalate
        state.transfer_to = state.transfer_to or result.transfer_to
        if result.skip_summarization and not state.skip_summarization:
            state.skip_summarization, state.output = True, result.response

    async def _respond(self, results: list[ToolResult]) -> bool:
        """Store the responses. If a call stopped the attempt, the next one goes on with it."""
        results = [result for result in results if result.call_id not in self._responded]
        state, event = self._state, _responses([r for r in results if not r.stopped_by])
        for result in results:
            self._note_requests(result)
        self._keep_open([result.call_id for result in results if result.stopped_by])
        state.gated = {id: call for id, call in state.gated.items() if id in state.open_calls}
        if stop := steering_error(r.stopped_by for r in results if r.stopped_by):
            # FailRun uses up the attempt, so the next one starts its counts afresh.
            if isinstance(stop, FailRun):
                state.model_calls = state.reasks = 0
            await self._save_before_stopping(event)
            raise stop
        if event.content is None:
            # A response usually clears the stored checkpoint. With none left, an empty one must.
            event = Checkpoint().stored_on(event)
        ends_turn = state.escalate or state.skip_summarization
        actions = EventActions(
            escalate=state.escalate,
            skip_summarization=ends_turn,
            transfer_to_agent=state.transfer_to,
        )
        event = attrs.evolve(event, actions=actions)
        waits = event.long_running_tool_ids or self._progress.is_waiting(self._path)
        if ends_turn and not (waits or state.transfer_to):
            event = self._completing(event, state.output)
        await self._ctx.emit(event)
        return bool(ends_turn or waits or state.transfer_to)

    def _completing(self, event: Event, output: Any) -> Event:
        actions, key = event.actions, self._agent.output_key
        if key and output is not None:
            actions = attrs.evolve(actions, state_delta={**actions.state_delta, key: output})
        event = attrs.evolve(event, actions=actions, turn_complete=True)
        if self._ctx.path:
            return as_output(event, self._ctx.path, output)
        return event if output == event.content_text() else attrs.evolve(event, output=output)


def _not_run(call: FunctionCall) -> ToolResult:
    return ToolResult(call, {"error": NOT_AN_OBJECT if UNPARSED in call.args else _CUT_OFF})


def _responses(results: list[ToolResult]) -> Event:
    responses = (FunctionResponse(r.call.name, r.response, r.call.id) for r in results)
    parts = [Part(function_response=each) for each in responses]
    return Event(
        content=Content("user", parts) if parts else None,
        long_running_tool_ids={result.call_id for result in results if result.pending},
    )
