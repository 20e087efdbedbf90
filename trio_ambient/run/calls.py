"""What every step and wait does alike: find its entry by name, and hand back its outcome in turn.

Trio runs a part's tasks in no set order. So that a race has the same winner in a replay, outcomes
that other tasks could race stand in a line, and go back one at a time. A replay starts with the
recorded line, and nothing new begins until that is through. A task that is alone needs no line.
"""

import hashlib
import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn, Self

import trio

from ..errors import Suspend
from ..queue.approvals import attempt_has_ended
from ..queue.journal import (
    ASK,
    CALL,
    DONE,
    FAILED,
    FORGOTTEN,
    MAP,
    OWN_CALLS,
    STARTED,
    STEP,
    Entry,
)
from .fields import Fields, are_alike
from .journal import final_error
from .parts import Moment, announce, current_part

if TYPE_CHECKING:
    from .run import Run

STALL_SECONDS = 30
"""A replay that gets no further for this long has met code that differs from its journal."""

_MAX_NAME = 1000


class Line:
    """The names and the order of the outcomes of one part."""

    def __init__(self) -> None:
        self.uses: Counter[str] = Counter()
        self.users: dict[str, object] = {}  # the task that each name belongs to
        self.unreached: dict[str, Entry] = {}  # recorded entries that this attempt has not come to
        self.replayed = trio.Event()
        self.waiters: OrderedDict[trio.CancelScope, None] = OrderedDict()
        self.nurseries_to_close = 0  # between the task that had the last outcome, and its race
        self._turns: OrderedDict[str, trio.Event] = OrderedDict()
        self._recorded: dict[str, Entry] = {}  # what must pass before anything new begins
        self._passed = 0  # the latest order among those that have

    def expect(self, entries: list[Entry]) -> None:
        entries.sort(key=lambda entry: entry.order)
        # After the last of these, an outcome may have been committed and its cancel then lost.
        certain = max((e.order for e in entries if not (e.concurrent and e.has_outcome)), default=0)
        for entry in entries:
            if not (entry.optional or entry.cancelled):
                self.unreached[entry.key] = entry
            if entry.concurrent and not entry.cancelled:
                is_optional = entry.optional or entry.order > certain or not entry.has_outcome
                if entry.has_outcome or entry.kind != STEP:
                    self._recorded[entry.key] = entry._replace(optional=is_optional)
                if entry.has_outcome:
                    self.join(entry.key)

    @property
    def is_replayed(self) -> bool:
        return not self._recorded

    def join(self, key: str) -> trio.Event:
        """The event is set at its turn."""
        if (turn := self._turns.get(key)) is None:
            turn = self._turns[key] = trio.Event()
            if len(self._turns) == 1:
                turn.set()
        return turn

    def leave(self, key: str) -> None:
        if self._turns.pop(key, None) is not None and self._turns:
            next(iter(self._turns.values())).set()
        if (entry := self._recorded.pop(key, None)) is not None:
            self._passed = max(self._passed, entry.order)
            if not self._recorded:
                self.replayed.set()

    def pass_alone(self, order: int) -> None:
        """A task that is alone has outlived the others, so their earlier entries cannot come."""
        self._passed = max(self._passed, order)
        if not order:
            self.unreached.clear()
        if self._recorded:
            entries = self._recorded.values()
            for entry in [
                e for e in entries if e.order < self._passed or (e.optional and not order)
            ]:
                self.leave(entry.key)

    def skip_optional(self, reached: set[str], *, all_are: bool) -> Entry | None:
        """Give up on those in front that may never come. Gives one that must, and has not."""
        for entry in list(self._recorded.values()):
            if entry.key in reached:
                if entry.has_outcome:
                    return None
            elif entry.optional or all_are:
                self.leave(entry.key)
            else:
                return entry
        return None


class Replay:
    """How far an attempt has come through its journal."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.lines: dict[str, Line] = {}
        self.reached: set[str] = set()
        self.progress = 0
        self.returning_waits = 0  # recorded ones that have been reached, and are not waiting yet
        by_part: dict[str, list[Entry]] = {}
        for entry in entries:
            if entry.kind in OWN_CALLS and entry.status != FORGOTTEN:
                by_part.setdefault(entry.scope, []).append(entry)
        for path, its_entries in by_part.items():
            self.line(path).expect(its_entries)

    def line(self, path: str) -> Line:
        if (line := self.lines.get(path)) is None:
            line = self.lines[path] = Line()
        return line


class Call:
    """One use of ``step``, ``sleep``, ``wait_for``, ``call``, ``map`` or ``ask``::

    with Call(run, kind, name, digest) as call:
        if await call.begin():
            ...  # do it, and then `call.complete` or `call.fail`
        entry = await call.outcome()
    """

    def __init__(
        self, run: "Run", kind: str, name: str, digest: str = "", fields: Fields | None = None
    ) -> None:
        part = current_part()
        assert part is not None and part.activity is not None
        check_may_begin(run, kind, name)
        self.run, self.part, self.journal = run, part, run._journal
        self._activity, self._replay = part.activity, run._replay
        self._line = line = self._replay.line(part.path)
        self._is_alone = part.is_alone()
        self._committed: Callable[[], Awaitable[float]] | None = None
        self._is_returning = self._has_ticket = False
        if kind == ASK:
            digest = run._digest_as_recorded(
                digest, fields, lambda each: self._next_key(f"?{each}")
            )
        else:
            self._claim_name(name)
        self.key = self._next_key(counted := f"?{digest}" if kind == ASK else f"#{name}")
        line.uses[counted] += 1
        self.is_new = False
        self.entry = self._find(kind, name, digest, fields)

    def __enter__(self) -> Self:
        self._replay.reached.add(self.key)
        self._replay.progress += 1
        self._line.unreached.pop(self.key, None)
        self._activity.change(working=+1)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and (cancel := self.run._own_cancel_in(error)) is not None:
            # Another task's error, or a deadline, may not come again in a replay.
            self._note_cancel(is_certain=cancel.source == "explicit")
        self._replay.progress += 1
        self.stop_returning()
        self._line.leave(self.key)
        self._activity.change(working=-1)

    async def begin(self) -> bool:
        """False if the journal has the outcome already."""
        await trio.lowlevel.checkpoint()
        await announce(Moment.ASKS if self.entry.kind == ASK else Moment.USES_JOURNAL)
        if self.entry.cancelled:
            await self._wait_for_cancel()
        if self._is_alone:
            self._line.pass_alone(self.entry.order)
        if self.entry.has_outcome:
            return False
        self._line.leave(self.key)
        if self.run._search is not None:
            await self.run._search.stop_here()
        self._is_returning = not self.is_new and self.entry.kind != STEP
        self._replay.returning_waits += self._is_returning
        if not (self._is_alone or self._line.is_replayed):
            await self._wait_in_replay(self._line.replayed)
        if not self.entry.optional:
            self.journal.went_on_at = self.journal.order
        return True

    async def start(self, **fields: object) -> None:
        """Commit that it has begun."""
        self.update(order=self.journal.next_order(), **fields)
        self.entry = self.entry.written_at(await self.journal.commit()())
        self.journal.entries[self.key] = self.entry

    def update(self, **fields: object) -> None:
        """Change its entry, with the next commit."""
        self.is_new = False
        self.entry = self.entry._replace(**fields)  # type: ignore[arg-type]
        self.journal.put(self.entry)

    def take_ticket(self) -> None:
        """Fix its place among the outcomes."""
        if not self._has_ticket:
            self._has_ticket = True
            self.entry = self.entry._replace(order=self.journal.next_order())
            if not self._is_alone:
                self._line.join(self.key)

    def return_ticket(self) -> None:
        """It has to wait again after all."""
        self._has_ticket = False
        self._line.leave(self.key)

    def stop_returning(self) -> None:
        if self._is_returning:
            self._is_returning = False
            self._replay.returning_waits -= 1
            self.run._waits.poke()

    @contextmanager
    def not_at_work(self) -> Iterator[None]:
        self._activity.change(working=-1)
        try:
            yield
        finally:
            self._activity.change(working=+1)

    def complete(self, value: str | None) -> None:
        self._finish(status=DONE, value=value)
        self._committed = self.journal.commit()
        if not self.entry.optional:
            self.journal.went_on_at = self.journal.order

    def fail(self, kind: str, message: str, *, permanent: bool, **fields: object) -> None:
        """That is saved with the next commit, unless it ends the attempt first."""
        failure = {"error_type": kind, "error": message[:8000], "permanent": permanent}
        self._finish(status=FAILED, **failure, **fields)

    async def outcome(self) -> Entry:
        """At its turn. The caller must not await anything else before it returns."""
        if self._committed is not None:
            await self._committed()
        await announce(Moment.GOES_ON)
        await self._activity.take_slot()
        if not self._is_alone and not (turn := self._line.join(self.key)).is_set():
            await self._wait_in_replay(turn)
        if not self._is_alone:
            # The last outcome may win a race only once some nurseries have closed. Trio takes up to
            # two turns for each, and has no way to wait for that.
            for _ in range(2 * self._line.nurseries_to_close):
                await trio.lowlevel.checkpoint()
            self._line.nurseries_to_close = max(self.part.depth_of_caller() - 1, 0)
        await trio.lowlevel.checkpoint_if_cancelled()
        return self.entry

    def raising(self, error: BaseException) -> BaseException:
        """So that the failure is forgotten if ``error`` ends the attempt."""
        self.journal.note_raised(error, self.key)
        return error

    def _finish(self, **fields: object) -> None:
        self.take_ticket()
        now = self.run._attempt.consumer.now()
        self.update(finished_at=now, concurrent=not self._is_alone, **fields)

    def _claim_name(self, name: str) -> None:
        task = trio.lowlevel.current_task()
        user = None if task is self.part.task and self.part.is_in_sight else task
        if self._line.users.setdefault(name, user) is not user:
            raise final_error(
                "run.ambiguous_step",
                f"two tasks use the name {name!r}, so a replay could not tell them apart: "
                "give each a name of its own",
            )

    def _next_key(self, counted: str) -> str:
        return f"{self.part.path}{counted}#{self._line.uses[counted] + 1}"

    def _find(self, kind: str, name: str, digest: str, fields: Fields | None) -> Entry:
        old = self.journal.entries.get(self.key)
        generation = 0 if old is None else old.generation
        if old is not None and old.status != FORGOTTEN:
            if old.kind == kind and (old.digest == digest or are_alike(old.fields, fields)):
                return old
            # To replace a step that has yet to be undone would lose its undo.
            if not old.may_change or old.needs_undo:
                what = "other arguments" if old.kind == kind else f"`{old.kind}`, not `{kind}`"
                self._has_changed(f"{name!r} was recorded with {what}")
            generation += 1
            self._line.leave(self.key)
        else:
            self.journal.check_room()
        self.is_new = True
        return Entry(
            self.key,
            kind,
            name,
            digest=digest,
            fields=fields,
            started_at=self.run._attempt.consumer.now(),
            scope=self.part.path,
            concurrent=not self._is_alone,
            optional=sys.exception() is not None,  # it is clean-up, which a retry may not need
            generation=generation,
        )

    def _note_cancel(self, is_certain: bool) -> None:
        entry = self.entry
        if entry.cancelled or self.journal.entries.get(self.key, entry).cancelled:
            return
        if entry.has_outcome and not (self._has_ticket or is_certain):
            return  # an earlier attempt may have had that outcome, and gone on from it
        before = entry.forgotten() if self.is_new else entry
        self.journal.note_cancel(entry._replace(optional=entry.optional or not is_certain), before)
        if entry.kind in (CALL, MAP) and entry.status == STARTED and not self.is_new:
            self.journal.cancel_children(entry)
        elif entry.kind == ASK and entry.approval is not None:
            self.journal.commit()  # so that nobody is left to answer for nothing

    async def _wait_for_cancel(self) -> None:
        """What cancelled it before will do so again."""
        if self.run._search is not None:
            await self.run._search.stop_here()
        if self.entry.optional:
            await trio.sleep(1)
            self.update(cancelled=False)
        else:
            await self._watch_for_stall(None)

    async def _wait_in_replay(self, until: trio.Event) -> None:
        """Only the first task that waits watches for a stall, since thousands may wait."""
        waiters = self._line.waiters
        waiters[until_first := trio.CancelScope()] = None
        try:
            if len(waiters) > 1:
                with until_first:
                    return await until.wait()
            await self._watch_for_stall(until)
        finally:
            del waiters[until_first]
            if waiters:
                next(iter(waiters)).cancel()

    async def _watch_for_stall(self, until: trio.Event | None) -> None:
        quiet, seen, event = 0, self._replay.progress, trio.Event() if until is None else until
        while True:
            with trio.move_on_after(1):
                await event.wait()
                return
            quiet = quiet + 1 if seen == self._replay.progress else 0
            seen = self._replay.progress
            if quiet:
                is_undoing = self.run._search is not None
                missing = self._line.skip_optional(self._replay.reached, all_are=is_undoing)
                if quiet >= STALL_SECONDS and missing is not None:
                    self._has_changed(f"the code no longer comes to {missing.name!r}")
                if quiet >= STALL_SECONDS and until is None:
                    self._has_changed(f"{self.entry.name!r} was cancelled before, and now is not")

    def _has_changed(self, how: str) -> NoReturn:
        why = f"this run's code differs from its journal: {how}"
        raise self.run._fail_for_good(final_error("run.step_changed", why))


def check_may_begin(run: "Run", kind: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"the name of a {kind} must be text, not {type(name).__name__}")
    if not 0 < len(name) <= _MAX_NAME:
        raise ValueError(f"the name of a {kind} has 1 to {_MAX_NAME:,} characters")
    check_may_wait(run)
    if kind != ASK and -math.inf < run._own_deadline() < math.inf:
        raise ValueError(
            f"{name!r} is under a Trio deadline, which would not survive a restart: pass "
            "`timeout=` to `step` or `wait_for`, or race it with `sleep`"
        )


def check_may_wait(run: "Run") -> None:
    if run._attempt.outcome is not None:
        raise attempt_has_ended()
    if run._is_being_put_back():
        raise Suspend
    if (part := current_part()) is not None and part.step_id is not None:
        raise final_error(
            "run.inside_step", "a step or an undo may not wait, ask or hold another step"
        )


def digest_of(text: str) -> str:
    return hashlib.blake2s(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()
