"""Runs as OpenTelemetry spans, and an ambient agent's statistics as metrics."""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial

import attrs
import trio

from .._context import Setting
from .._nursery import unwrap
from ..agents.tracing import Annotate, Attributes, current_tracer
from ..ambient import AmbientAgent
from ..causes import CAUSE_HEADER, find_causes_with
from ..errors import AmbientError, Defer, missing_extra
from ..events import TriggerEvent
from ..queue.states import SUBMITTED
from ..queue.statistics import Statistics
from ..run.run import Run
from ..sources.cron.ticks import is_tick

try:
    from opentelemetry import metrics, trace
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError as error:
    raise missing_extra("opentelemetry", "instrument") from error

__all__ = ["instrument"]

_SCOPE = "trio_ambient"
_LEVELS = ("pending", "running")  # the other statistics only grow
_REFRESH_SECONDS = 15.0
_MAX_LINKS = 128  # what the SDK keeps by default

_propagator = TraceContextTextMapPropagator()
# A provider keeps only the first callback under each name, so its agents share one.
_measured: weakref.WeakKeyDictionary[metrics.MeterProvider, weakref.WeakSet[AmbientAgent]]
_measured = weakref.WeakKeyDictionary()
_successes: weakref.WeakKeyDictionary[AmbientAgent, "_Successes"] = weakref.WeakKeyDictionary()
_measured_lock = threading.Lock()  # metrics are collected in a thread


def instrument(
    ambient: AmbientAgent,
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Trace and measure ``ambient``, through the global providers unless others are given.

    A run's parent is the first well-formed one of its trigger's ``traceparent`` header, its
    ``ce-traceparent`` header and its CloudEvent's attribute. It links to the others, and to 128
    spans at most. ``submit`` passes its span on only in a process that has called this.
    """
    tracer = trace.get_tracer(_SCOPE, tracer_provider=tracer_provider)
    ambient.wrap_runs(partial(_run_span, tracer, ambient.name))
    find_causes_with(_current_traceparent)
    provider = meter_provider or metrics.get_meter_provider()
    if provider not in _measured:
        _measured[provider] = weakref.WeakSet()
        _create_instruments(provider.get_meter(_SCOPE), _measured[provider])
    with _measured_lock:
        _measured[provider].add(ambient)
        if ambient not in _successes:
            _successes[ambient] = successes = _Successes()
            ambient.wrap_runs(successes.note)
            ambient._settings.monitors.append(partial(successes.keep_fresh, ambient))


class _Successes:
    """Unix times, or 0. The SDK collects in a thread, which cannot ask the queue for them."""

    def __init__(self) -> None:
        self.of_queue: float | None = None  # until it has been read
        self.of_schedules: dict[str, float] = {}

    @contextmanager
    def note(self, run: Run) -> Iterator[None]:
        yield
        self.of_queue = time.time()
        if is_tick(run.trigger):
            self.of_schedules[run.trigger.source] = self.of_queue

    async def keep_fresh(self, ambient: AmbientAgent) -> None:
        """Learns of other replicas' successes, and of schedules that have come or gone."""
        while True:
            with suppress(AmbientError):  # in an outage, the times stay as they are
                last = (await ambient.inspector.statistics()).last_success
                found = await ambient.last_successes()
                self.of_queue = _later(last, self.of_queue)
                self.of_schedules = {
                    source: _later(at, self.of_schedules.get(source))
                    for source, at in found.items()
                }
            await trio.sleep(_REFRESH_SECONDS)


def _later(read: datetime | None, noted: float | None) -> float:
    return max(0.0 if read is None else read.timestamp(), noted or 0.0)


@contextmanager
def _run_span(tracer: trace.Tracer, name: str, run: Run) -> Iterator[None]:
    attributes: Attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": name,
        "trio_ambient.trigger.source": run.trigger.source,
        "trio_ambient.trigger.id": run.trigger.id,
        "trio_ambient.run.id": run.id,
        "trio_ambient.attempt": run.attempt,
    }
    # Empty without a sender's span, so a run never joins the trace of its host's start-up.
    parent = Context()
    if senders := _sender_spans(run.trigger):
        parent = trace.set_span_in_context(trace.NonRecordingSpan(senders[0]), parent)
    parent_id = senders[0].span_id if senders else None
    links = [trace.Link(cause) for cause in _causes(run) if cause.span_id != parent_id]
    with (
        Setting(current_tracer, partial(_span, tracer)),
        _span(tracer, f"invoke_agent {name}", attributes, parent, links),
    ):
        yield


def _current_traceparent() -> str | None:
    headers: dict[str, str] = {}
    _propagator.inject(headers)
    return headers.get("traceparent")


def _sender_spans(trigger: TriggerEvent) -> list[trace.SpanContext]:
    """The request's span, then that of the CloudEvent's producer, which may be hops away."""
    found = [_read_span(trigger.headers), _read_span(trigger.headers, "ce-")]
    if isinstance(trigger.payload, dict) and "specversion" in trigger.payload:
        found.append(_read_span(trigger.payload))
    return [span for span in found if span.is_valid]


def _causes(run: Run) -> list[trace.SpanContext]:
    """The spans of the decisions that resumed the run, and of whoever sent its triggers."""
    found = [_read_span({"traceparent": cause}) for cause in run._attempt.run.causes]
    for trigger in run.triggers[-_MAX_LINKS:]:
        if trigger.source == SUBMITTED:
            found.append(_read_span({"traceparent": trigger.headers.get(CAUSE_HEADER)}))
        else:
            found += _sender_spans(trigger)
    distinct = {(span.trace_id, span.span_id): span for span in found if span.is_valid}
    return list(distinct.values())[:_MAX_LINKS]


def _read_span(fields: Mapping[str, object], prefix: str = "") -> trace.SpanContext:
    """An invalid one unless ``fields`` has a well-formed traceparent."""
    carrier = {
        name: value
        for name in ("traceparent", "tracestate")
        if isinstance(value := fields.get(prefix + name), str)
    }
    return trace.get_current_span(_propagator.extract(carrier, Context())).get_span_context()


@contextmanager
def _span(
    tracer: trace.Tracer,
    name: str,
    attributes: Attributes,
    parent: Context | None = None,
    links: Sequence[trace.Link] = (),
) -> Iterator[Annotate]:
    # In the GenAI conventions, an agent or a tool that runs in this process is internal.
    is_remote = attributes.get("gen_ai.operation.name") == "chat"
    kind = trace.SpanKind.CLIENT if is_remote else trace.SpanKind.INTERNAL
    # An exception's message may quote a payload or a prompt, so only its kind is recorded.
    with tracer.start_as_current_span(
        name, parent, kind, attributes, links, record_exception=False, set_status_on_exception=False
    ) as span:
        try:
            yield span.set_attributes
        except BaseException as raised:
            error = unwrap(raised)
            if isinstance(error, trio.Cancelled):
                span.set_attribute("trio_ambient.cancelled", True)
            elif isinstance(error, Defer):
                span.set_attribute("trio_ambient.put_off", True)
            else:
                code = error.code if isinstance(error, AmbientError) else type(error).__name__
                span.set_attribute("error.type", code)
                span.set_status(trace.StatusCode.ERROR)
            raise


def _create_instruments(meter: metrics.Meter, agents: weakref.WeakSet[AmbientAgent]) -> None:
    def observe(statistic: str, options: metrics.CallbackOptions) -> list[metrics.Observation]:
        totals = Counter[str]()
        with _measured_lock:
            for agent in agents:
                count = getattr(agent.statistics(), statistic)
                # With a store, this process's own statistics know nothing of what waits.
                totals[agent.name] += (
                    max(count, agent.queue_depth) if statistic == "pending" else count
                )
        return [metrics.Observation(n, {"gen_ai.agent.name": name}) for name, n in totals.items()]

    def observe_successes(of_schedules: bool, options: object) -> list[metrics.Observation]:
        with _measured_lock:
            known = [(agent.name, _successes[agent]) for agent in agents]
        found = []
        for name, successes in known:
            labels = {"gen_ai.agent.name": name}
            if of_schedules:
                for source, at in successes.of_schedules.copy().items():
                    found.append((at, labels | {"trio_ambient.trigger.source": source}))
            elif successes.of_queue is not None:
                found.append((successes.of_queue, labels))
        return [metrics.Observation(*each) for each in found]

    for scope in ("queue", "schedule"):
        callback = partial(observe_successes, scope == "schedule")
        meter.create_observable_gauge(f"trio_ambient.{scope}.last_success", [callback], "s")
    for statistic in attrs.fields_dict(Statistics):
        create = (
            meter.create_observable_up_down_counter
            if statistic in _LEVELS
            else meter.create_observable_counter
        )
        create(f"trio_ambient.triggers.{statistic}", [partial(observe, statistic)], "{trigger}")
