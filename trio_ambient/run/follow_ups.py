"""What a run submits: recognizing it at the next attempt, and waiting for its result."""

import hashlib
import json
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import trio

from .._nursery import open_plain_nursery
from ..errors import AmbientError
from ..queue.interface import Due, Queue, Sender
from ..queue.journal import DONE, FOLLOW_UP, Entry
from ..queue.payloads import checked_payload
from ..queue.records import RunRecord
from ..queue.states import FINAL, SHUTDOWN, RunState
from ..values import NotAValue, canonical
from .fields import FieldDigests, Fields
from .handle import FilteredOut, RunHandle
from .intake import submitted_run
from .journal import final_error
from .parts import current_part, run_under_way, undo_search

if TYPE_CHECKING:
    from .run import Run

PutSome = Callable[[Sequence[RunState], Due], Awaitable[list[RunHandle]]]


def run_to_submit(
    queue: str, priority: float | timedelta | None, payload: object, id: object, kind: Any = Any
) -> RunState:
    """Inside a run, ``id`` defaults to one that the next attempt will give again."""
    kept = payload if kind is Any else checked_payload(payload, kind)
    if (caller := run_under_way()) is None:
        return submitted_run(kept, id, priority)
    if id is None:
        id = default_id(caller, queue, payload, fields := content_fields(queue, payload))
        if fields is not None:
            caller._fields_to_record[key_in(caller, id)] = fields
    run, parent = submitted_run(kept, id, priority), caller._attempt.run.parent
    run.submitted_by = [caller.id, *(parent.ancestors if parent else ())]
    return run


def default_id(caller: "Run", queue: str, content: object, fields: Fields | None = None) -> str:
    """By its content, and by how many equal ones came before."""
    counts, digest = caller._submitted, content_digest(queue, content)
    digest = caller._digest_as_recorded(digest, fields, lambda each: f"{each}/{counts[each] + 1}")
    counts[digest] += 1
    return f"{caller.id}/{digest}/{counts[digest]}"


def content_fields(queue: str, content: object) -> Fields | None:
    path = part.path if (part := current_part()) else ""
    return FieldDigests(queue + path, content).result()


def content_digest(queue: str, content: object) -> str:
    """Stored ids and places contain it, so it cannot change."""
    try:
        spelled = json.dumps(content, sort_keys=True)
    except (TypeError, ValueError, RecursionError):
        try:
            spelled = canonical(content)
        except NotAValue:
            spelled = repr(content)  # only the in-memory queue takes such a payload
    path = part.path if (part := current_part()) else ""
    return hashlib.blake2s(ascii((queue + path, spelled)).encode(), digest_size=8).hexdigest()


async def put_once(
    queue: Queue, put_some: PutSome, runs: Sequence[RunState], due: Due
) -> list[RunHandle]:
    """``put_some``, but for those that the calling run's journal has.

    A queue remembers ids only for a while, and a run may come back after longer than that.
    """
    if (caller := run_under_way()) is None:
        return await put_some(runs, due)
    journal = caller._journal
    keys = [_key_of(caller, queue, run) for run in runs]
    is_known = keys[0] in journal.entries
    count = next(
        (n for n, key in enumerate(keys) if (key in journal.entries) != is_known), len(keys)
    )
    if is_known:
        for key in keys[:count]:
            caller._fields_to_record.pop(key, None)
        await trio.lowlevel.checkpoint()
        return [RunHandle(queue, journal.entries[key].run_id or "") for key in keys[:count]]
    if (search := undo_search()) is not None:
        await search.stop_here()
    handles = await put_some(runs[:count], due)
    for key, handle in zip(keys, handles, strict=False):
        fields = caller._fields_to_record.pop(key, None)
        if not isinstance(handle, FilteredOut):
            note_sent(caller, key, fields, handle.id)
    return handles


def note_sent(caller: "Run", key: str, fields: Fields | None, run_id: str | None = None) -> None:
    entry = Entry(key, FOLLOW_UP, status=DONE, run_id=run_id)
    if fields is not None:
        now = caller._attempt.consumer.now()
        entry = entry._replace(digest=key.partition("/")[0], fields=fields, started_at=now)
    caller._journal.put(entry)


def key_in(caller: "Run", own_id: str) -> str:
    """The key of the entry for an id that ``default_id`` gave."""
    return own_id.removeprefix(f"{caller.id}/")


def _key_of(caller: "Run", queue: Queue, run: RunState) -> str:
    id = str(run.triggers[0].id)
    return key_in(caller, id) if id.startswith(caller.id) else f"id {queue.name} {id}"


async def put_unclassified(queue: Queue, runs: Sequence[RunState], due: Due) -> list[RunHandle]:
    """``Intake.put_some``, for a queue that has no worker in this process."""
    await trio.lowlevel.checkpoint_if_cancelled()
    sender = Sender()
    if (caller := run_under_way()) is not None:
        sender = Sender(is_own_run=caller._host.queue.name == queue.name, while_full=wait_for_room)
    return [RunHandle(queue, each) for each in await queue.put(runs, sender, due)]


@asynccontextmanager
async def wait_for_room() -> AsyncIterator[None]:
    """Entered while a run waits for room in another queue, whose runs may be waiting for ours."""
    if (caller := run_under_way()) is None:
        yield
        return
    with caller._attempt.consumer.waiting_for_room():
        async with without_slot(caller):
            yield


@asynccontextmanager
async def without_slot(run: "Run") -> AsyncIterator[None]:
    part, activity = current_part(), run._activity
    assert part is not None
    activity.pins += 1
    try:
        with part.waiting():
            yield
    finally:
        activity.pins -= 1
        if activity.on_change is not None:
            activity.on_change()
    activity.change(working=+1)
    try:
        await activity.take_slot()
    finally:
        activity.change(working=-1)


# For each run of this process that waits for others' results: the runs that it waits for.
_awaited = trio.lowlevel.RunVar[dict[str, Counter[str]] | None]("awaited runs", None)


async def wait_for_end(run: "Run", handle: RunHandle) -> RunRecord:
    """``result()``, inside a run."""
    if (record := await handle.record()).status in FINAL:
        return record
    if (graph := _awaited.get()) is None:
        _awaited.set(graph := {})
    parent = run._attempt.run.parent
    waiters = [run.id, *(parent.ancestors if parent else ())]
    blocker = record.waiting_for.run_id if record.waiting_for else None
    awaited = [record.id] if blocker is None else [record.id, blocker]
    if _needs_what_is_held(run, record) or _leads_to(graph, awaited, waiters):
        raise final_error(
            "run.deadlock",
            f"run {record.id} cannot end before this one, which waits for its result: for work "
            "that needs the same key, use `call`",
        )
    for waiter in waiters:
        graph.setdefault(waiter, Counter()).update(awaited)
    try:
        async with without_slot(run), open_plain_nursery() as nursery:
            nursery.start_soon(_let_drain_end, run, handle)
            record = await handle._final_record()
            nursery.cancel_scope.cancel()
    finally:
        for waiter in waiters:
            graph[waiter] -= Counter(awaited)
            if not graph[waiter]:
                del graph[waiter]
    return record


def _needs_what_is_held(run: "Run", other: RunRecord) -> bool:
    state = run._attempt.run
    held = {
        (run._host.queue.name, "key", state.key),
        (run._host.queue.name, "session", state.session),
    }
    for queue, kind, name, _ in state.parent.held if state.parent else ():
        held.add((getattr(queue, "name", queue), kind, name))
    needed = {(other.queue, "key", other.key), (other.queue, "session", other.session_id)}
    return other.parent_id is None and any(each[2] is not None for each in held & needed)


def _leads_to(graph: dict[str, Counter[str]], starts: list[str], goals: list[str]) -> bool:
    found, seen = list(starts), set(starts)
    for run_id in found:  # grows as we go
        found += (new := graph.get(run_id, {}).keys() - seen)
        seen |= new
    return not seen.isdisjoint(goals)


async def _let_drain_end(run: "Run", handle: RunHandle) -> None:
    """A drain runs what is awaited, if it can. If not, it puts back the run that waits."""
    await run._host.draining.wait()
    with suppress(AmbientError):
        seen = None
        while (record := await handle.record()).status not in FINAL:
            if seen == (seen := (record.status, record.started_at)):
                run._attempt.stop(SHUTDOWN)
                return
            for consumer in run._host.consumers_of(record.queue):
                await consumer.see_through(record.id)
