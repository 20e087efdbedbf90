"""What all the runs of one running ambient agent share."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any

import attrs
import trio

from ..queue.interface import Consumer, Queue
from .approval import Approval
from .handle import HandleTerms
from .intake import Intake
from .outputs import Outputs

_running = trio.lowlevel.RunVar[tuple["Host", ...]]("hosts", ())


@attrs.define(eq=False, kw_only=True)
class Host:
    name: str
    owner: object  # the ambient agent
    queue: Queue
    consumer: Consumer
    outputs: Outputs
    follow_ups: Intake
    on_approval: Callable[[Approval], Awaitable[object]] | None
    payload_type: Any
    generates_defaults: bool  # that type does
    handle_terms: HandleTerms
    draining: trio.Event = attrs.Factory(trio.Event)
    is_stopping: bool = False  # its runs have been cancelled from outside

    _nursery: trio.Nursery = attrs.field(init=False)
    _at_drain: set[Callable[[], object]] = attrs.Factory(set)
    _shields: set[trio.CancelScope] = attrs.Factory(set)

    async def serve(self, nursery: trio.Nursery) -> None:
        """Lend ``nursery`` to the runs, until it is cancelled.

        A run must tell a shutdown from a cancel of its own making. Trio calls ``abort`` before any
        task sees ``Cancelled``, which an ``except`` here could not promise.
        """

        def abort(_: object) -> trio.lowlevel.Abort:
            self.is_stopping = True
            return trio.lowlevel.Abort.SUCCEEDED

        self._nursery = nursery
        _running.set((*_running.get(), self))
        try:
            await trio.lowlevel.wait_task_rescheduled(abort)
        finally:
            _running.set(tuple(each for each in _running.get() if each is not self))
            for shield in self._shields:
                shield.cancel()

    def start_soon(self, fn: Callable[[Any], Awaitable[None]], argument: object) -> None:
        Context().run(lambda: self._nursery.start_soon(fn, argument, name="ambient waits"))

    def start_draining(self) -> None:
        self.draining.set()
        for poke in self._at_drain:
            poke()

    def consumers_of(self, queue: str) -> list[Consumer]:
        """Those in this process."""
        return [host.consumer for host in _running.get() if host.queue.name == queue]

    @contextmanager
    def poked_at_drain(self, poke: Callable[[], object]) -> Iterator[None]:
        self._at_drain.add(poke)
        try:
            yield
        finally:
            self._at_drain.discard(poke)

    @contextmanager
    def cancelled_at_shutdown(self, shield: trio.CancelScope) -> Iterator[None]:
        self._shields.add(shield)
        try:
            yield
        finally:
            self._shields.remove(shield)
