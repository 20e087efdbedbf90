"""Where runs live: each in a task and a cancel scope of its own.

A slot is a nursery that holds one run at a time, so its cancel scope is that run's. After a run
that completes, the slot is used again, because replacing it costs nearly two more dispatches.
Any other ending ends the nursery too, and its supervisor records what happened. It does so from
outside, where nothing that the run did to its own stack of cancel scopes can reach it.
"""

import contextvars
from collections.abc import Callable

import attrs
import trio

from .._nursery import unwrap
from ..agents.containment import end_abandoned_nurseries, explain_misnesting, misnesting_error
from ..errors import fit_for_nursery, without_stand_in
from ..run.outputs import RunOutput
from .attempt import Attempts
from .job import Job


@attrs.define(eq=False)
class _Slot:
    nursery: trio.Nursery
    token: object = None  # borrowed from the limiter, unless idle
    job: Job | None = None  # until it is settled
    unsent: RunOutput | None = None  # an outcome that the outputs had no room for
    is_open: bool = True


class Slots:
    def __init__(
        self,
        owner: trio.Nursery,
        attempts: Attempts,
        limiter: trio.CapacityLimiter,
        successor: Callable[[], Job | None],
        context: contextvars.Context,
    ) -> None:
        self._owner = owner
        self._attempts = attempts
        self._limiter = limiter
        self._successor = successor
        self._context = context  # every run starts from a copy of this, not from the last run's
        self._idle: list[_Slot] = []
        self._closing = trio.Event()

    def start(self, job: Job, token: object) -> None:
        """Run a claimed job, settle it, and give back the token, whatever happens."""
        if self._idle and (slot := self._idle.pop()).is_open:
            slot.token = token
            self._begin(slot, job)
        else:
            self._owner.start_soon(self._supervise, job, token, name="ambient slot")

    def close(self) -> None:
        """Let each slot end when its run has."""
        self._closing.set()

    def _begin(self, slot: _Slot, job: Job) -> None:
        slot.job = job
        job.scope = slot.nursery.cancel_scope
        if job.stopped is not None:
            job.scope.cancel()
        start_soon: Callable[..., None] = slot.nursery.start_soon
        self._context.run(start_soon, self._run, slot, job, name="ambient run")

    async def _run(self, slot: _Slot, job: Job) -> None:
        task = job.task = trio.lowlevel.current_task()
        try:
            await self._attempts.perform(job)
        except BaseException as error:
            if (stand_in := fit_for_nursery(error)) is not error:
                raise stand_in from error
            raise
        finally:
            if task.child_nurseries:
                await end_abandoned_nurseries()
                raise misnesting_error()
        slot.job = None
        slot.unsent = self._attempts.completed(job)
        if slot.unsent is not None or job.stopped is not None:
            slot.nursery.cancel_scope.cancel()  # the supervisor does the rest
        elif (successor := self._successor()) is not None:
            self._begin(slot, successor)
        else:
            self._release(slot)
            self._idle.append(slot)

    async def _supervise(self, job: Job, token: object) -> None:
        """Own one slot, and settle its last run if that did not complete."""
        error: BaseException | None = None
        try:
            try:
                async with trio.open_nursery() as nursery:
                    self._begin(slot := _Slot(nursery, token), job)
                    await self._keep_open(slot)
                if slot.job is not None and slot.job.stopped is None:
                    error = misnesting_error()  # a Cancelled came out that nobody had asked for
            except* (trio.Cancelled, KeyboardInterrupt):
                raise
            except* SystemExit as group:
                # SystemExit counts as a failed attempt. Otherwise a stored trigger that calls
                # sys.exit() would stop the process again after every restart.
                error = unwrap(group)
                raise
            except* BaseException as group:
                error = explain_misnesting(unwrap(without_stand_in(unwrap(group))))
            finally:
                if slot.job is not None:
                    slot.unsent = self._attempts.ended_early(slot.job, error)
            if slot.unsent is not None:
                await self._attempts.wait_to_report(slot.unsent)
        finally:
            if slot.token is not None:
                self._release(slot)

    async def _keep_open(self, slot: _Slot) -> None:
        try:
            await self._closing.wait()
        finally:
            slot.is_open = False

    def _release(self, slot: _Slot) -> None:
        self._limiter.release_on_behalf_of(slot.token)
        slot.token = None
