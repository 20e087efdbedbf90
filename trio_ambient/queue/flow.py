"""Flow control: what users ask for, and what that means for a trigger that arrives."""

import enum
import json
import math
from collections.abc import Callable, Hashable
from typing import ClassVar, NamedTuple

import attrs
from attrs.validators import ge, gt, instance_of, lt, optional

from ..events import TriggerEvent
from ..usage import Budget
from ..values import in_seconds, in_seconds_if_any
from .signals import NO_TENANT
from .states import IN_PROGRESS, KEY_BUSY, MERGED, RunState

_COUNT = attrs.validators.and_(instance_of(int), ge(1))


class WhenBusy(enum.StrEnum):
    """What to do with a trigger whose key already has one running or waiting."""

    QUEUE = "queue"  # wait in line
    SKIP = "skip"  # drop the newcomer
    KEEP_LATEST = "keep_latest"  # drop those that wait
    REPLACE = "replace"  # drop those that wait, and cancel the one that runs


@attrs.frozen
class Throttle:
    """At most ``runs`` attempts start in any ``per`` seconds, over all keys. The rest wait."""

    runs: int = attrs.field(validator=_COUNT)
    per: float = attrs.field(converter=in_seconds, validator=gt(0))


@attrs.frozen
class Batch:
    """Gathers one key's triggers into one run, whose handler gets them as a tuple.

    A batch closes at ``max_size`` triggers, after ``quiet`` seconds with no arrival, ``max_wait``
    seconds after its first, or when the next trigger would take it past ``max_bytes``.
    """

    max_size: int = attrs.field(default=100, validator=_COUNT)
    quiet: float | None = attrs.field(
        default=None, converter=in_seconds_if_any, kw_only=True, validator=optional(gt(0))
    )
    max_wait: float = attrs.field(
        default=60.0, converter=in_seconds, kw_only=True, validator=[gt(0.0), lt(math.inf)]
    )
    max_bytes: int = attrs.field(default=16 * 2**20, kw_only=True, validator=_COUNT)


@attrs.frozen
class Tenants:
    """Makes tenants take turns at the slots. ``str(fn(trigger))`` is a trigger's tenant.

    Each tenant has at most ``max_running`` runs under way and ``max_pending`` waiting, and its own
    ``throttle`` and ``budget``. Triggers for which ``fn`` gives ``None`` take turns as one more
    tenant, which has no limits. A signal reaches their runs with ``tenant=Tenants.NONE``.
    """

    NONE: ClassVar[object] = NO_TENANT

    fn: Callable[[TriggerEvent], Hashable]
    max_running: int | None = attrs.field(default=None, kw_only=True, validator=optional(_COUNT))
    max_pending: int | None = attrs.field(default=None, kw_only=True, validator=optional(_COUNT))
    throttle: Throttle | None = attrs.field(
        default=None, kw_only=True, validator=optional(instance_of(Throttle))
    )
    budget: Budget | None = attrs.field(
        default=None, kw_only=True, validator=optional(instance_of(Budget))
    )


class Admission(NamedTuple):
    """What becomes of a newcomer, and of the others of its key."""

    skip: str | None = None  # why the newcomer is dropped
    join: bool = False  # it joins the batch at the end of the line
    drop_last: bool = False
    drop_waiting: bool = False
    cancel_first: bool = False
    gather_since: float | None = None  # it waits for more, in a burst or batch that began then

    @property
    def lengthens_line(self) -> bool:
        return not (self.skip or self.join or self.drop_last or self.drop_waiting)


WAIT_IN_LINE = Admission()


@attrs.frozen(kw_only=True)
class Flow:
    """One ambient agent's flow control."""

    when_busy: WhenBusy = attrs.field(default=WhenBusy.QUEUE, converter=WhenBusy)
    debounce: float | None = attrs.field(
        default=None, converter=in_seconds_if_any, validator=optional(ge(0))
    )
    max_debounce: float | None = attrs.field(
        default=None, converter=in_seconds_if_any, validator=optional(ge(0))
    )
    throttle: Throttle | None = attrs.field(default=None, validator=optional(instance_of(Throttle)))
    batch: Batch | None = attrs.field(default=None, validator=optional(instance_of(Batch)))
    tenants: Tenants | None = attrs.field(default=None, validator=optional(instance_of(Tenants)))
    budget: Budget | None = attrs.field(default=None, validator=optional(instance_of(Budget)))
    reports_dead: bool = False  # its workers have an `on_dead`
    options: str | None = None  # a digest, by which a store's workers tell a deploy from a restart

    compares_triggers: bool = attrs.field(init=False)
    """Whether a trigger's fate can depend on others of its key."""

    @compares_triggers.default
    def _compares_triggers(self) -> bool:
        return self.when_busy is not WhenBusy.QUEUE or bool(self.debounce or self.batch)

    @property
    def drops_older_triggers(self) -> bool:
        return bool(self.debounce) or self.when_busy in (WhenBusy.KEEP_LATEST, WhenBusy.REPLACE)

    def __attrs_post_init__(self) -> None:
        if self.batch and self.debounce:
            raise ValueError(
                "`batch` keeps every trigger of a burst and `debounce` only one: "
                "for a quiet period, pass Batch(quiet=seconds)"
            )
        if self.batch and self.when_busy is not WhenBusy.QUEUE:
            raise ValueError(
                f"`batch` keeps every trigger, and when_busy={self.when_busy.name} drops some"
            )

    def admit(
        self, run: RunState, first: RunState | None, last: RunState | None, now: float
    ) -> Admission:
        """``first`` and ``last`` are the two ends of the line of the newcomer's key and tenant."""
        if run.is_answer or run.parent is not None:
            return WAIT_IN_LINE
        if self.batch:
            if last and is_gathering(last, now) and _fits(run, last, self.batch):
                return Admission(join=True, gather_since=last.gathering_since)
            return Admission(gather_since=now)
        since = now if self.debounce else None
        # A follow-up is never skipped for the run that submitted it, and never replaces that run.
        if first is None or last is None or last.id in run.submitted_by:
            return Admission(gather_since=since)
        if self.debounce and last.gathering_since is not None:
            since = last.gathering_since
        if self.when_busy in (WhenBusy.KEEP_LATEST, WhenBusy.REPLACE):
            if _is_older(run, last):
                return Admission(skip=MERGED)
            replace = self.when_busy is WhenBusy.REPLACE and has_begun(first)
            replace &= not (first.is_answer or first.parent or first.id in run.submitted_by)
            return Admission(drop_waiting=may_drop(last), cancel_first=replace, gather_since=since)
        if is_gathering(last, now):
            if _is_older(run, last):
                return Admission(skip=MERGED)
            return Admission(drop_last=True, gather_since=since)
        if self.when_busy is WhenBusy.SKIP:
            return Admission(skip=KEY_BUSY)
        return Admission(gather_since=now if self.debounce else None)

    def gathers_until(self, run: RunState, since: float, now: float) -> float:
        """When the burst or batch that began at ``since`` closes, if nothing else arrives."""
        if batch := self.batch:
            if run.size >= batch.max_size or run.bytes >= batch.max_bytes:
                return now
            return min(now + (batch.quiet or math.inf), since + batch.max_wait)
        quiet = self.debounce or 0.0
        longest = 10 * quiet if self.max_debounce is None else self.max_debounce
        return min(now + quiet, since + longest)


NO_FLOW = Flow()


def is_gathering(run: RunState, now: float) -> bool:
    return run.gathering_since is not None and run.not_before is not None and now < run.not_before


def may_drop(run: RunState) -> bool:
    """Whether a newer trigger may take this run's place."""
    return not (has_begun(run) or run.is_answer or run.parent)


def has_begun(run: RunState) -> bool:
    """Between two attempts, a run has done nothing that counts unless it has entries."""
    return run.state in IN_PROGRESS or run.has_entries


def _fits(run: RunState, batch: RunState, limits: Batch) -> bool:
    """A batch runs in one session, and counts for one tenant."""
    same_owner = (run.session, run.tenant, run.user) == (batch.session, batch.tenant, batch.user)
    has_room = batch.size < limits.max_size and batch.bytes + run.bytes <= limits.max_bytes
    return same_owner and has_room


def _is_older(run: RunState, other: RunState) -> bool:
    if run.version is None or other.version is None:
        return False
    try:
        return bool(json.loads(run.version) < json.loads(other.version))
    except TypeError:
        return False  # such as a number and a text: the order of arrival decides
