"""Receipts: what a sender is told of its runs, and how it waits for, reads or cancels one."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import trio

from ...errors import AmbientError, FailRun
from ...queue.records import RunRecord, result_of
from ...queue.states import FINAL, SIGNALLED
from ...run.handle import RunHandle
from .http import Refusal
from .request import Reply

MAX_WAIT_SECONDS = 30

_WAIT = re.compile(r'(?:^|,)\s*wait\s*=\s*"?(\d{1,100})"?\s*(?:[,;]|$)', re.ASCII | re.IGNORECASE)

STORE_SECONDS = 2.0
MAX_ERROR_LENGTH = 1000

Receipt = dict[str, Any]

_RUN_ID = re.compile(r"[\w-]{1,100}", re.ASCII)


def preferred_wait(headers: Mapping[str, str]) -> int:
    """Seconds. RFC 7240 has a server ignore a preference that it cannot read."""
    found = _WAIT.search(headers.get("prefer", ""))
    return min(int(found[1]), MAX_WAIT_SECONDS) if found else 0


class Waits:
    """The held replies of one server. They may take half of its connections."""

    def __init__(self, max_connections: int) -> None:
        self._limit = max_connections // 2
        self._scopes: set[trio.CancelScope] = set()
        self._releases = 0

    async def until_end(self, handle: RunHandle, seconds: float) -> None:
        """Return when the run ends or time is up, or at once if no more replies may be held.

        Cancelling leaves the run alone.
        """
        if self.has_room:
            # The run's record says how it ended.
            with self.holding(), trio.move_on_after(seconds), suppress(AmbientError):
                await handle._final_record()

    @property
    def has_room(self) -> bool:
        return not self._releases and len(self._scopes) < self._limit

    @contextmanager
    def holding(self) -> Iterator[trio.CancelScope]:
        """A scope that is cancelled when the webhook stops."""
        self._scopes.add(scope := trio.CancelScope())
        try:
            with scope:
                yield scope
        finally:
            self._scopes.remove(scope)

    def release_all(self) -> None:
        for scope in self._scopes:
            scope.cancel("the webhook is stopping")

    @contextmanager
    def released(self) -> Iterator[None]:
        """Release the held replies, and hold no others within the block."""
        self.release_all()
        self._releases += 1
        try:
            yield
        finally:
            self._releases -= 1


@attrs.frozen
class Runs:
    """An ambient agent's runs. With a store, ``handle`` also finds those of other queues."""

    queue: str
    handle: Callable[[str], RunHandle]


@attrs.frozen
class Receipts:
    """Answers one principal at one path. Cancelling a method leaves the runs alone."""

    _runs: Runs | None  # None under `subscribe()`
    _source: str
    _principal: str | None
    _waits: Waits

    async def for_delivery(self, handle: RunHandle | None, wait: float) -> Reply:
        with trio.move_on_after(STORE_SECONDS) as scope:
            receipt = await self._accepted(handle)
        if scope.cancelled_caught:
            receipt = _accepted_only(handle)
        if wait and handle is not None and receipt["run"] is not None:
            receipt = await self._after_waiting(handle, wait) or receipt
        return _reply(receipt)

    async def for_deliveries(self, handles: Sequence[RunHandle | None]) -> Reply:
        """For a request with many events. It gives no results, which could add up to gigabytes."""
        receipts = [_accepted_only(handle) for handle in handles]
        with trio.move_on_after(STORE_SECONDS):
            for place, handle in enumerate(handles):
                receipts[place] = await self._accepted(handle)
        return _reply({"runs": receipts})

    async def get(self, run_id: str, wait: float) -> Reply:
        handle = self._handle(run_id)
        receipt = await self.outcome(handle)
        if wait and receipt["status"] not in FINAL:
            receipt = await self._after_waiting(handle, wait) or receipt
        return _reply(receipt)

    async def cancel(self, run_id: str, wait: float) -> Reply:
        """If this is itself cancelled, the run has been cancelled or is untouched."""
        handle = self._handle(run_id)
        self._check_cancel(await self._own_record(handle))
        with trio.move_on_after(STORE_SECONDS) as scope:
            await handle.cancel()
        if scope.cancelled_caught:
            raise Refusal("store_unavailable")
        return await self.get(run_id, wait)

    async def own_handle(self, run_id: str) -> RunHandle:
        await self._own_record(handle := self._handle(run_id))
        return handle

    async def outcome(self, handle: RunHandle) -> Receipt:
        return self._with_outcome(await self._own_record(handle))

    def _handle(self, run_id: str) -> RunHandle:
        if self._runs is None or not _RUN_ID.fullmatch(run_id):
            raise no_such_run()
        return self._runs.handle(run_id)

    async def _own_record(self, handle: RunHandle) -> RunRecord:
        with trio.move_on_after(STORE_SECONDS):
            if not self._own_triggers(record := await handle.record()):
                raise no_such_run()
            return record
        raise Refusal("store_unavailable")

    async def _accepted(self, handle: RunHandle | None) -> Receipt:
        """Never refuses: the trigger is accepted, and a refusal would have it sent again."""
        if handle is None:
            return _accepted_only(handle)
        try:
            record = await handle.record()
        except AmbientError as error:
            if error.code != "run.not_found":
                return _accepted_only(handle)
        else:
            if record.note == SIGNALLED:
                return {"run": None, "status": "signalled"}
            if self._own_triggers(record):
                return {"run": record.id, "status": record.status}
        # All principals of a path share its ids, so a repeat can lead to someone else's run.
        return {"run": None, "status": "duplicate"}

    async def _after_waiting(self, handle: RunHandle, wait: float) -> Receipt | None:
        await self._waits.until_end(handle, wait)
        try:
            return await self.outcome(handle)
        except (AmbientError, Refusal):
            return None

    def _own_triggers(self, record: RunRecord) -> int:
        if self._runs is None or record.queue != self._runs.queue:
            return 0
        sender = (self._source, self._principal)
        return sum((trigger.source, trigger.principal) == sender for trigger in record.triggers)

    def _is_shared(self, record: RunRecord) -> bool:
        return self._own_triggers(record) < len(record.triggers)

    def _with_outcome(self, record: RunRecord) -> Receipt:
        receipt: Receipt = {"run": record.id, "status": record.status}
        if self._is_shared(record):  # its result or error may quote another sender's trigger
            return receipt | {"shared": True}
        if record.status not in FINAL:
            return receipt
        try:
            return receipt | {"result": result_of(record)}
        except AmbientError as error:
            return receipt | {"error": _why_no_result(record, error.code)[:MAX_ERROR_LENGTH]}

    def _check_cancel(self, record: RunRecord) -> None:
        if self._is_shared(record):
            raise Refusal("shared_run", "this run is a batch that also has others' triggers")
        # Another sender's trigger could join between this check and the cancel, and be lost.
        if record.waiting_for is not None and record.waiting_for.reason == "batch":
            raise Refusal("shared_run", "this batch is still gathering; cancel it once it closes")


def _why_no_result(record: RunRecord, code: str) -> str:
    """Only a ``FailRun`` is written for the sender. Any other error may quote a secret."""
    if code == "run.bad_result":
        return "the run completed, but its result was not kept"
    if code in ("run.cancelled", "run.skipped"):
        return f"the run was {record.status}"
    kind, _, said = (record.failures[-1].error if record.failures else "").partition(": ")
    if kind not in _names_of(FailRun):
        return "the run failed"
    return said.partition(" [run.failed]")[0]  # notes may follow the code


def _names_of(kind: type[FailRun]) -> Iterator[str]:
    """Of a class and its subclasses, as a stored failure spells them."""
    yield f"{kind.__module__}.{kind.__qualname__}".removeprefix("__main__.")
    for subclass in kind.__subclasses__():
        yield from _names_of(subclass)


def no_such_run() -> Refusal:
    """The same for an unknown run and for someone else's."""
    return Refusal("not_found", "there is no such run, or it has expired")


def _accepted_only(handle: RunHandle | None) -> Receipt:
    return {"run": None if handle is None else handle.id, "status": "accepted"}


def _reply(receipt: Receipt) -> Reply:
    headers = {"cache-control": "no-store"}
    return Reply(200, json.dumps(receipt), content_type="application/json", headers=headers)
