"""``call`` and ``map``, as the parent's code sees them. The queue's side is ``queue/trees.py``."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import trio

from ..errors import AmbientError, advise_retry
from ..queue.interface import Queue
from ..queue.journal import CALL, DONE, MAP, Changes, Entry, NewChild, News, child_key
from ..queue.payloads import checked_payload
from ..queue.records import typed_result
from ..queue.states import Parent, RunState
from ..values import canonical, to_json
from .calls import Call, check_may_begin
from .fields import FieldDigests, Fields
from .intake import child_run
from .journal import AT_ONCE, Children, final_error
from .waits import Wait

if TYPE_CHECKING:
    from .run import Run

MAX_DEPTH = 20
MAX_CHILDREN = 100_000
"""Of one ``map``."""
_TOO_DEEP = "run.too_deep"


class Target(NamedTuple):
    queue: Queue
    payload_type: Any = Any
    result_type: Any = Any


async def call(run: "Run", name: str, payload: object, to: object) -> Any:
    return (await _call_all(run, CALL, name, [payload], to))[0]


async def map_(run: "Run", name: str, payloads: Iterable[object], to: object) -> list[Any]:
    if isinstance(payloads, str | bytes | Mapping):
        raise TypeError(f"payloads is a list of payloads, not one {type(payloads).__name__}")
    if len(payloads := list(payloads)) > MAX_CHILDREN:
        raise ValueError(f"a map has at most {MAX_CHILDREN:,} payloads, not {len(payloads):,}")
    return await _call_all(run, MAP, name, payloads, to)


async def _call_all(run: "Run", kind: str, name: str, payloads: list[Any], to: object) -> list[Any]:
    check_may_begin(run, kind, name)
    target = _target_of(run, to)
    texts, digest, fields = await _spelled(payloads, target)
    by_index = {-1: texts[0]} if kind == CALL else dict(enumerate(texts))
    with Call(run, kind, name, digest, fields) as call:
        children = call.journal.children.setdefault(call.key, Children())
        if await call.begin():
            await _see_through(call, target.queue, by_index, children)
        entry = await call.outcome()
    if entry.status != DONE:
        error = AmbientError(entry.error_type or "", entry.error or "")
        raise call.raising(advise_retry(error, permanent=entry.permanent))
    ended, result_type = (children.by_index[n] for n in by_index), target.result_type
    return [typed_result(c.run_id, json.loads(c.value or "null"), result_type) for c in ended]


async def _see_through(
    call: Call, queue: Queue, payloads: Mapping[int, str], children: Children
) -> None:
    """Start each child that has not run, or was cancelled, and wait until all have ended."""
    run = call.run

    def has_failed_or_ended(_: News) -> float | None:
        if children.failed:
            return min(child.finished_at or 0.0 for child in children.failed.values())
        return None if children.open else children.last_end

    def has_ended(_: News) -> float | None:
        return None if children.open else children.last_end

    if call.is_new:
        await _check_may_start(run, queue)
        call.update(size=len(payloads), order=call.journal.next_order())
    while True:
        # Until the news comes, `children` does not show those that were just started.
        if not (children.failed or _is_cancelling(children, call.entry.digest)):
            await _start(call, queue, payloads, children)
        await run._waits.wait(
            Wait("children", came_at=has_failed_or_ended, children_of=call.key, call=call)
        )
        if failed := [
            each for each in children.failed.values() if each.digest == call.entry.digest
        ]:
            break
        if children.failed:  # of other payloads, before a retry
            call.journal.cancel_children(call.entry, list(children.failed))
            children.failed.clear()
        elif all(_stands(children.by_index.get(n), call.entry.digest) for n in payloads):
            call.complete(None)
            return
    if children.open:
        call.journal.cancel_children(call.entry, sorted(children.open))
        await run._waits.wait(Wait("children", came_at=has_ended, children_of=call.key, call=call))
    first = min(failed, key=lambda child: child.revision)
    # If each ancestor retried a tree that is too deep, the work would grow exponentially.
    is_too_deep = f"[{_TOO_DEEP}]" in (first.error or "")
    call.fail(first.error_type or "", first.error or "", permanent=is_too_deep)


def _is_cancelling(children: Children, digest: str) -> bool:
    """Children that are on their way out must be gone before others take their places."""
    open_ones = (children.by_index[index] for index in children.open)
    return any(child.cancelled or child.digest != digest for child in open_ones)


def _stands(child: Entry | None, digest: str) -> bool:
    """Whether its result, now or to come, is the one that the call wants."""
    if child is None or child.undone or child.digest != digest:
        return False
    return child.status == DONE or not child.cancelled


async def _start(call: Call, queue: Queue, payloads: Mapping[int, str], children: Children) -> None:
    digest, state = call.entry.digest, call.run._attempt.run
    missing = [n for n in payloads if not _stands(children.by_index.get(n), digest)]
    parent = _as_parent(state, call.run._host.queue, queue)
    for first in range(0, len(missing), AT_ONCE):
        new = []
        for index in missing[first : first + AT_ONCE]:
            child = child_run(json.loads(payloads[index]))
            child.parent = parent._replace(key=child_key(call.key, index))
            child.tenant, child.signals_since = state.tenant, state.first_signal_time
            body = queue.text_of(child.triggers[0])
            new.append(NewChild(child.parent.key, queue.address, child, body, digest))
        await call.journal.commit(Changes(start=new))()


def _as_parent(run: RunState, own_queue: Queue, queue: Queue) -> Parent:
    above = run.parent or Parent(None, "", "")
    own = (("key", run.key), ("session", run.session))
    held = [
        *above.held,
        *((own_queue.address, kind, name, run.id) for kind, name in own if name is not None),
    ]
    lent = {f"{kind}:{name}": by for address, kind, name, by in held if address == queue.address}
    return Parent(own_queue.address, run.id, "", [*above.ancestors, run.id], held, lent or None)


async def _check_may_start(run: "Run", queue: Queue) -> None:
    parent, own_queue = run._attempt.run.parent, run._host.queue
    if parent is not None and len(parent.ancestors) >= MAX_DEPTH:
        raise final_error(
            _TOO_DEEP, f"a tree of runs is at most {MAX_DEPTH} deep: does it call itself?"
        )
    if queue is not own_queue and not await own_queue.can_reach(queue):
        raise final_error(
            "run.other_store",
            f"{queue.name!r} is kept elsewhere than {own_queue.name!r}: a child and its parent "
            "need the same store, or both none. `submit` reaches any ambient agent",
        )


def _target_of(run: "Run", to: object) -> Target:
    if isinstance(to, Queue):
        return Target(to)
    if to is None or to is run._host.owner:
        return Target(run._host.queue, run._host.payload_type, run._host.handle_terms.result_type)
    if not isinstance(target := getattr(to, "_target", None), Target):
        raise TypeError(f"to must be an AmbientAgent or a StoreQueue, not {to!r}")
    return target


async def _spelled(
    payloads: Sequence[object], target: Target
) -> tuple[list[str], str, Fields | None]:
    """Each as JSON, and the digests of them all."""
    texts, digest = [], hashlib.blake2s(ascii(target.queue.name).encode(), digest_size=8)
    fields = FieldDigests(target.queue.name)
    for count, payload in enumerate(payloads, 1):
        texts.append(to_json(checked_payload(payload, target.payload_type)))
        digest.update(f"\n{canonical(payload)}".encode())
        fields.add(payload)
        if not count % AT_ONCE:
            # A cancel must wait until the call has counted its name, or a replay could miscount.
            await trio.lowlevel.cancel_shielded_checkpoint()
    return texts, digest.hexdigest(), fields.result()
