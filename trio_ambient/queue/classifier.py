"""The user's functions that are asked about each trigger as it arrives."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

import attrs

from .._callbacks import check_not_async, plain_result
from ..errors import describe_error
from ..events import TriggerEvent
from .flow import Flow
from .payloads import BadPayload, Unreadable, as_kind
from .signals import checked_signal
from .states import RunState
from .statistics import describe

logger = logging.getLogger("trio_ambient.runtime")

_MAX_HEAD_START = 10**9

OfTrigger = Callable[[TriggerEvent], Any]


def _plain_function(_: object, field: "attrs.Attribute[Any]", fn: Any) -> None:
    if fn is not None and not callable(fn):
        raise TypeError(f"{field.name} must be a plain function of the trigger, not {fn!r}")
    check_not_async(fn, field.name)


@attrs.frozen(kw_only=True)
class Classifier:
    """Decides whether a trigger runs, and under which key, session, tenant and priority."""

    flow: Flow = attrs.Factory(Flow)
    payload: Any = Any  # the class that those functions, and the handler, are given
    accept: OfTrigger | None = attrs.field(default=None, validator=_plain_function)
    key: OfTrigger | None = attrs.field(default=None, validator=_plain_function)
    session: OfTrigger | None = attrs.field(default=None, validator=_plain_function)
    tenant: OfTrigger | None = attrs.field(default=None, validator=_plain_function)
    user_id: OfTrigger | None = attrs.field(default=None, validator=_plain_function)
    priority: OfTrigger | None = attrs.field(default=None, validator=_plain_function)
    version: OfTrigger | None = attrs.field(default=None, validator=_plain_function)
    signal: OfTrigger | None = attrs.field(default=None, validator=_plain_function)
    is_answer: Callable[[TriggerEvent], bool] | None = None
    has_sessions: bool = False
    has_users: bool = False  # `user_id` is the user's own function, and not a constant

    @property
    def is_needed(self) -> bool:
        functions = (self.accept, self.key, self.session, self.tenant, self.priority, self.signal)
        return (
            self.payload is not Any
            or self.flow.compares_triggers
            or any(fn is not None for fn in (*functions, self.user_id))
        )

    @property
    def digest(self) -> str:
        """Of the options that place a run. It is empty if there are none."""
        flow, tenants = self.flow, self.flow.tenants
        functions = (self.key, self.session, self.tenant, self.user_id, self.priority, self.version)
        limits = tenants and (tenants.max_running, tenants.throttle)
        parts = [*map(_code_of, functions), limits, flow.throttle, flow.batch, flow.debounce]
        if not (flow.compares_triggers or any(parts)):
            return ""
        return _digest_of([*parts, flow.compares_triggers])

    def relabelled(self, run: RunState) -> RunState:
        """A copy of an accepted run, with the labels that these options give it. None is dropped.

        A batch keeps its labels, and a run that has begun keeps its session.
        """
        head_start = None if run.has_computed_priority else run.head_start
        like = attrs.evolve(run, head_start=head_start, signal_tenants=())
        if run.size == 1:
            self._without_filters.classify(like)
        if run.size > 1 or (like.unclassified and run.started_at is not None):
            return run
        if run.started_at is None:
            return like
        tenant = (run if self.has_sessions else like).tenant
        return attrs.evolve(run, key=like.key, tenant=tenant, signal_tenants=like.heard_tenants)

    @cached_property
    def _without_filters(self) -> "Classifier":
        return attrs.evolve(self, accept=None, signal=None)

    def tenant_of(self, trigger: TriggerEvent) -> tuple[str, str] | None:
        """For a source that remembers ids by itself: a digest of the function, and the tenant."""
        if self.tenant is not None and self.payload is not Any:
            with suppress(BadPayload):
                trigger = as_kind(trigger, self.payload)
        tenant = _name_if_any(self.tenant, trigger)
        return None if tenant is None else (self._tenant_function, tenant)

    @cached_property
    def _tenant_function(self) -> str:
        return _digest_of(_code_of(self.tenant))

    def classify(self, run: RunState, refuses: bool = False) -> bool:
        """Label the run, or return false if it is filtered out or is a ``signal``.

        If a function raises, the run is marked to fail, so that one odd payload ends no source.
        So is one whose payload does not fit, unless the caller ``refuses`` with ``BadPayload``.
        """
        try:
            return self.label(run)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # these functions never await, so it is not a cancellation
            if refuses and isinstance(error, BadPayload):
                raise
            run.unclassified, run.note = True, describe_error(error)
            logger.debug("%s could not be classified", describe(run), exc_info=error)
            return True

    def label(self, run: RunState) -> bool:
        """Like ``classify``, but raises what the user's function raised, and changes nothing."""
        trigger = run.triggers[0]
        if type(trigger) is Unreadable:
            raise trigger.error()
        if self.payload is not Any:
            trigger = as_kind(trigger, self.payload)
        if self.accept is not None and not plain_result(self.accept(trigger), "accept"):
            return False
        if run.parent is not None:
            tenant = _name_if_any(self.tenant, trigger) if run.tenant is None else run.tenant
        else:
            tenant = None if self.tenant is None else _name(self.tenant(trigger))
        name_of = self.signal if run.parent is None else None
        name = None if name_of is None else plain_result(name_of(trigger), "signal")
        if name is not None:
            its_id, as_sent = f"{trigger.source} {trigger.id}", run.triggers[0].payload
            signal = checked_signal(name, as_sent, its_id, tenant, needs_tenant=False)
            labels = [_name_if_any(fn, trigger) for fn in (self.user_id, self.session, self.key)]
            run.signal = signal._replace(principal=trigger.principal, labels=labels)
            return False
        session = None if self.session is None else _name(self.session(trigger))
        user = None if self.user_id is None else _name(self.user_id(trigger))
        key = session if self.key is None else _name(self.key(trigger))
        has_no_key_function = self.key is None and self.session is None
        needs_key = self.flow.batch or (has_no_key_function and self.flow.compares_triggers)
        if key is None and needs_key and run.parent is None:
            # With the tenant, so that no tenant waits in line behind another.
            key = trigger.source if tenant is None else f"{trigger.source} for {tenant}"
        if self.key is None and self.has_users and self.flow.compares_triggers and key and user:
            key = f"{key} of {user}"  # so that no user's trigger displaces another's
        head_start = run.head_start
        if head_start is None and self.priority is not None:
            head_start = checked_priority(self.priority(trigger))
        version = None if self.version is None else _comparable(self.version(trigger))
        run.is_answer = self.is_answer is not None and self.is_answer(trigger)
        run.key, run.session, run.tenant, run.user = key, session, tenant, user
        run.has_computed_priority = run.head_start is None and head_start is not None
        run.head_start, run.version = head_start, version
        run.unclassified, run.note = False, None
        return True


def checked_priority(seconds: object) -> float | None:
    if seconds is None:
        return None
    if isinstance(seconds, timedelta):
        seconds = seconds.total_seconds()
    if not isinstance(seconds, int | float) or not -math.inf < seconds < math.inf:
        raise ValueError(f"a priority is a finite number of seconds, not {seconds!r}")
    # Clamped, since a huge priority would round away the differences between arrival times.
    return float(max(-_MAX_HEAD_START, min(seconds, _MAX_HEAD_START)))


def _digest_of(options: object) -> str:
    return hashlib.blake2s(ascii(options).encode(), digest_size=8).hexdigest()


def _code_of(fn: OfTrigger | None) -> object:
    """What shows of it without calling it."""
    if (code := getattr(fn, "__code__", None)) is None:
        return fn and type(fn).__name__
    constants = [each for each in code.co_consts if isinstance(each, str | int | float)]
    return code.co_code, code.co_names, constants


def _name(key: Hashable) -> str | None:
    return None if key is None else str(plain_result(key, "key, session, tenant or user_id"))


def _name_if_any(fn: OfTrigger | None, trigger: TriggerEvent) -> str | None:
    """For a signal or a child, which may not fit a function that was written for others."""
    with suppress(Exception):
        return None if fn is None else _name(fn(trigger))
    return None


def _comparable(version: object) -> str | None:
    """As JSON, since a store compares it where the user's function cannot be called."""
    return None if version is None else json.dumps(version, default=_timestamp, allow_nan=False)


def _timestamp(value: object) -> float:
    if not isinstance(value, datetime):
        raise TypeError(f"a version is a number, text or datetime, or a tuple of them: {value!r}")
    return value.timestamp()
