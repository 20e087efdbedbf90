"""Runs asyncio code from Trio, on a loop in a thread, with cancellation carried across."""

import asyncio
import logging
import math
import threading
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar, TypeVarTuple

import trio

from ..errors import AmbientError
from ..values import in_seconds

__all__ = ["AsyncioBridge"]

logger = logging.getLogger("trio_ambient.asyncio")

T = TypeVar("T")
Args = TypeVarTuple("Args")
_Emit = Callable[[Any], Awaitable[object]]


class AsyncioBridge:
    """All calls made inside ``serving()`` share one loop. One made outside has a loop to itself.

    ``grace`` is how long a cancelled task, or a loop that is stopping, is waited for. ``on_stop``
    is awaited in the loop before it stops, to close whatever is bound to it.
    """

    def __init__(
        self,
        *,
        grace: float | timedelta = 5.0,
        on_stop: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        self._grace = in_seconds(grace)
        self._on_stop = on_stop
        self._thread: _LoopThread | None = None
        self._users = 0

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Keep the loop running. The last to leave, cancelled or not, stops it and waits."""
        thread = self._thread = self._thread or _LoopThread(self._on_stop)
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._thread = None
                await thread.stop(self._grace)

    async def run(self, fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        """``await fn(*args)`` as an asyncio task. Cancellation cancels it and waits for it."""
        result: T = await self._call(lambda send: fn(*args), None)
        return result

    async def stream(
        self,
        fn: Callable[[*Args], AsyncIterable[T]],
        *args: *Args,
        emit: Callable[[T], Awaitable[object]],
    ) -> None:
        """Iterate ``fn(*args)`` in an asyncio task, which waits while we ``await emit(item)``.

        Cancellation, or an error from ``emit``, cancels the task and waits for it.
        """

        async def pump(send: _Emit) -> None:
            items = aiter(fn(*args))
            try:
                async for item in items:
                    await send(item)
            finally:
                if hasattr(items, "aclose"):
                    await items.aclose()

        await self._call(pump, emit)

    async def _call(self, main: Callable[[_Emit], Awaitable[Any]], emit: _Emit | None) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        async with self.serving():
            assert self._thread is not None
            task = _Task(self._thread.loop, main)
            try:
                if emit is not None:
                    await task.relay(emit)
                await task.done.wait()
            except BaseException:
                await task.cancel(self._grace)
                raise
            return task.result()


class _LoopThread:
    def __init__(self, on_stop: Callable[[], Awaitable[object]] | None) -> None:
        self.loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._on_stop = on_stop
        # A daemon, so that code which blocks the loop for ever cannot keep the process alive.
        self._thread = threading.Thread(target=self._run, name="asyncio bridge", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            serving = runner.get_loop().create_task(self._serve())
            while not serving.done():
                # asyncio stops its loop when any task raises this. The task still gets it as its
                # error, and the others must go on.
                with suppress(SystemExit):
                    self.loop.run_until_complete(serving)

    async def _serve(self) -> None:
        await self._stopping.wait()
        try:
            if self._on_stop is not None:
                await self._on_stop()
        except Exception:
            logger.exception("clean-up failed as the asyncio loop stopped")

    async def stop(self, grace: float) -> None:
        with suppress(RuntimeError):  # closed already, if a task raised KeyboardInterrupt
            self.loop.call_soon_threadsafe(self._stopping.set)
        # Shielded, with `grace` as the deadline: the thread should not outlive its scope.
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self._thread.join, grace, limiter=trio.CapacityLimiter(1))
        if self._thread.is_alive():
            logger.warning("the asyncio loop did not stop in %s s, and was left behind", grace)


class _Task:
    """An asyncio task as Trio sees it. Only ``_start`` and ``_send`` run in the loop's thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop, main: Callable[[_Emit], Awaitable[Any]]):
        self.done = trio.Event()
        self._loop = loop
        self._token = trio.lowlevel.current_trio_token()
        # It holds at most one item for each asyncio task, since a sender waits for its item.
        self._outbox, self._inbox = trio.open_memory_channel[tuple[Any, asyncio.Event]](math.inf)
        loop.call_soon_threadsafe(self._start, main)

    def _start(self, main: Callable[[_Emit], Awaitable[Any]]) -> None:
        async def call() -> Any:
            return await main(self._send)

        self._task = self._loop.create_task(call())
        self._task.add_done_callback(lambda task: self._in_trio(self._finish))

    async def _send(self, item: Any) -> None:
        taken = asyncio.Event()
        self._in_trio(self._offer, item, taken)
        await taken.wait()

    def _offer(self, item: Any, taken: asyncio.Event) -> None:
        with suppress(trio.ClosedResourceError):  # from a task that has outlived the main one
            self._outbox.send_nowait((item, taken))

    def _in_trio(self, fn: Callable[..., object], *args: object) -> None:
        with suppress(trio.RunFinishedError):  # a task that was left behind may outlive Trio
            self._token.run_sync_soon(fn, *args)

    def _finish(self) -> None:
        self._outbox.close()
        self.done.set()

    async def relay(self, emit: _Emit) -> None:
        async for item, taken in self._inbox:
            await emit(item)
            self._loop.call_soon_threadsafe(taken.set)

    async def cancel(self, grace: float) -> None:
        self._loop.call_soon_threadsafe(lambda: self._task.cancel())
        # Shielded: the task's clean-up must end before its run is said to have.
        with trio.move_on_after(grace, shield=True):
            await self.done.wait()
        if not self.done.is_set():
            logger.warning("an asyncio task outlasted its cancellation by %s s", grace)
        elif not self._task.cancelled():
            self._task.result()  # an error in its clean-up is raised, as from a `finally`

    def result(self) -> Any:
        if self._task.cancelled():
            raise AmbientError("asyncio.cancelled", "asyncio code cancelled its own task")
        return self._task.result()
