"""A typed function as a tool."""

import inspect
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from ...errors import missing_extra
from ...run.asking import WEEK
from .threads import run_in_thread
from .tools import NeedsApproval, Tool, ToolContext


class FunctionTool(Tool):
    """A function that a model can call.

    Arguments with one clear meaning are accepted: JSON that is encoded twice, fenced or repeated, a
    list or an object given as a JSON string, and an integer for a string. A result that is not an
    object goes to the model as ``{"result": value}``.

    Args:
        fn: Its signature and docstring are the schema. A sync one runs in a thread, 40 at most at
            a time, where ``ctx.state`` is safe to use. A thread cannot be interrupted, so a long
            one should call ``trio.from_thread.check_cancelled()`` now and then.
        name: What the model calls it. By default, the function's name.
        long_running: The tool only starts something. The agent then waits, and a later turn brings
            the result. The model goes on once all such calls of its reply are answered. Flow
            control never skips, merges or replaces a trigger that brings an answer.
        needs_approval: A call runs only once a person has approved it, and the run is suspended
            meanwhile. It may be a function of the dict of arguments, which have been validated and
            have their defaults.
        approval_timeout: Seconds without a decision after which the call is refused.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        name: str | None = None,
        long_running: bool = False,
        needs_approval: NeedsApproval = False,
        approval_timeout: float | timedelta = WEEK,
    ) -> None:
        try:
            from .schemas import Signature
        except ModuleNotFoundError as error:
            raise missing_extra("tools", "A function as a tool") from error
        self._fn = fn
        self._signature = signature = Signature(fn)
        super().__init__(
            name or signature.name,
            signature.description,
            signature.schema,
            long_running=long_running,
            needs_approval=needs_approval,
            approval_timeout=approval_timeout,
        )

    async def _effective_args(self, args: Mapping[str, Any]) -> dict[str, Any]:
        return self._signature.spelled_out(args)

    async def call(self, args: Mapping[str, Any], ctx: ToolContext) -> Mapping[str, Any]:
        """Cancellation interrupts an async function, and waits up to 5 s for a sync one."""
        bound = partial(self._fn, **self._signature.bind(args, ctx))
        if inspect.iscoroutinefunction(self._fn):
            result = bound()
        else:
            # A wrapper may hide an async function, and Trio refuses a bare coroutine from a thread.
            [result] = await run_in_thread(lambda: [bound()], self.name)
        if inspect.isawaitable(result):
            result = await result
        if result is None and self.long_running:
            return {"status": "pending"}
        return self._signature.as_response(result)
