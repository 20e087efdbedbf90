import json
from importlib import import_module

import pytest
import trio

from tests.agents.llm.chat import call
from tests.harness import Manual, until
from tests.http_client import post
from trio_ambient import (
    AmbientAgent,
    Batch,
    Content,
    Defer,
    Event,
    LlmAgent,
    Retry,
    Runner,
    UsageMetadata,
    WebhookTrigger,
    current_run,
    open_store,
)
from trio_ambient.testing import ScriptedModel

pytest.importorskip("opentelemetry.sdk", reason="needs the extra: pip install '.[dev]'")

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

from trio_ambient.integrations.opentelemetry import instrument

TRACE, PARENT = "ab" * 16, "cd" * 8


class Telemetry:
    def __init__(self):
        exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.spans = exporter.get_finished_spans
        self.tracers = TracerProvider(shutdown_on_exit=False)
        self.tracers.add_span_processor(SimpleSpanProcessor(exporter))
        self._meters = MeterProvider([self._reader], shutdown_on_exit=False)

    def watch(self, name, *replies, tools=(), source=None, **options):
        runner = Runner(LlmAgent(name, ScriptedModel(*replies), tools=tools), app_name="app")
        ambient = AmbientAgent(None, source or Manual(), invoker=runner, **options)
        return self.attach(ambient)

    def attach(self, ambient):
        instrument(ambient, tracer_provider=self.tracers, meter_provider=self._meters)
        return ambient

    def metric(self, name):
        [scope] = self._reader.get_metrics_data().resource_metrics[0].scope_metrics
        [metric] = [each for each in scope.metrics if each.name == f"trio_ambient.triggers.{name}"]
        return {p.attributes["gen_ai.agent.name"]: p.value for p in metric.data.data_points}


async def test_a_run_continues_the_webhooks_trace_and_shows_no_text(nursery):
    def look(word: str):
        telemetry.tracers.get_tracer("user").start_span("own").end()
        raise ValueError(word)

    telemetry, hook = Telemetry(), WebhookTrigger(0, "/hook")
    usage = UsageMetadata(
        prompt_token_count=3, candidates_token_count=2, cached_content_token_count=1
    )
    reply = Event(content=Content.from_text("secret"), usage_metadata=usage)
    ambient = telemetry.watch("bot", call("look", word="secret"), reply, tools=[look], source=hook)
    await nursery.start(ambient.run)
    await post(hook.port, b'"secret"', headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    await ambient.drain()

    first, own, tool, second, run = spans = telemetry.spans()
    assert [span.name for span in (first, tool, run)] == [
        "chat scripted",
        "execute_tool look",
        "invoke_agent bot",
    ]
    assert {span.context.trace_id for span in spans} == {int(TRACE, 16)}
    assert run.parent.span_id == int(PARENT, 16)
    assert first.parent == tool.parent == second.parent == run.context
    assert own.parent == tool.context
    assert second.attributes["gen_ai.usage.input_tokens"] == 3
    assert second.attributes["gen_ai.usage.cache_read.input_tokens"] == 1
    assert [s.kind for s in (run, first, tool)] == [
        SpanKind.INTERNAL,
        SpanKind.CLIENT,
        SpanKind.INTERNAL,
    ]
    reasons = [span.attributes["gen_ai.response.finish_reasons"] for span in (first, second)]
    assert reasons == [("tool_call",), ("stop",)]
    assert tool.attributes["error.type"] == "ValueError" and run.status.is_ok
    assert not any("secret" in span.to_json() for span in spans)


@pytest.mark.parametrize("headers", [{}, {"traceparent": "garbage"}])
async def test_with_no_parent_each_run_starts_a_trace(nursery, headers):
    telemetry = Telemetry()
    ambient = telemetry.watch("bot", "ok")
    with telemetry.tracers.get_tracer("host").start_as_current_span("start-up"):
        await nursery.start(ambient.run)
    await ambient.sources[0].send(1, headers=headers)
    await ambient.drain()
    assert telemetry.spans()[-1].parent is None


async def test_failure_timeout_and_cancellation(nursery, autojump_clock):
    async def never(request):
        await trio.sleep_forever()

    telemetry = Telemetry()
    ambient = telemetry.watch(
        "bot", KeyError(), never, never, timeout=100, retry=Retry(attempts=3, initial_delay=0.1)
    )
    await nursery.start(ambient.run)
    await ambient.sources[0].send(1)
    await trio.sleep(150)
    assert telemetry.metric("running") == {"bot": 1}
    await ambient.drain(0)
    runs = [span for span in telemetry.spans() if span.name == "invoke_agent bot"]
    assert [
        (s.attributes["trio_ambient.attempt"], s.attributes.get("error.type")) for s in runs
    ] == [
        (1, "KeyError"),
        (2, "agent.ambient.run_timeout"),
        (3, None),
    ]
    assert [span.status.is_ok for span in runs] == [False, False, True]
    assert runs[2].attributes["trio_ambient.cancelled"]
    assert (telemetry.metric("running"), telemetry.metric("retries")) == ({"bot": 0}, {"bot": 2})


async def test_two_agents_share_a_meter(nursery):
    telemetry = Telemetry()
    agents = [telemetry.watch("one", "ok"), telemetry.watch("two", "ok", "ok")]
    for count, ambient in enumerate(agents, 1):
        await nursery.start(ambient.run)
        await ambient.sources[0].send(*range(count))
        await ambient.drain()
    assert telemetry.metric("completed") == {"one": 1, "two": 2}


async def nothing(trigger):
    pass


def traceparent(span_id):
    return f"00-{TRACE}-{span_id:016x}-01"


def linked(span):
    return [link.context.span_id for link in span.links]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("MAX_TOKENS", "length"), ("SAFETY", "content_filter"), ("RECITATION", "error")],
)
async def test_finish_reasons_and_the_provider(nursery, ours, theirs):
    telemetry = Telemetry()
    model = ScriptedModel(Event(content=Content.from_text("so"), finish_reason=ours))
    model.provider_name = "mistral_ai"
    ambient = telemetry.attach(AmbientAgent.from_agent(LlmAgent("bot", model)))
    await nursery.start(ambient.run)
    await ambient.submit(1)
    await ambient.drain()
    chat = telemetry.spans()[0].attributes
    assert chat["gen_ai.response.finish_reasons"] == (theirs,)
    assert chat["trio_ambient.finish_reason"] == ours
    assert chat["gen_ai.provider.name"] == "mistral_ai"


@pytest.mark.parametrize(
    ("sdk", "module", "model", "name"),
    [
        ("openai", "openai", "OpenAIModel", "OPENAI"),
        ("anthropic", "anthropic", "AnthropicModel", "ANTHROPIC"),
        ("google.genai", "gemini", "GeminiModel", "GCP_GEMINI"),
    ],
)
def test_our_models_have_the_conventions_provider_names(sdk, module, model, name):
    from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

    pytest.importorskip(sdk, reason=f"needs the extra: pip install '.[{module}]'")
    ours = getattr(import_module(f"trio_ambient.integrations.{module}"), model).provider_name
    assert ours == gen_ai_attributes.GenAiProviderNameValues[name].value


@pytest.mark.parametrize(
    ("headers", "event", "parent", "links"),
    [
        ({"ce-traceparent": traceparent(2)}, {}, 2, []),
        ({"ce-traceparent": traceparent(2), "traceparent": traceparent(1)}, {}, 1, [2]),
        ({"ce-traceparent": traceparent(2), "traceparent": "garbage"}, {}, 2, []),
        ({}, {"traceparent": traceparent(3), "tracestate": 7}, 3, []),
        ({"trio-ambient-cause": traceparent(4)}, {"traceparent": [5]}, None, []),
    ],
)
async def test_a_cloudevents_trace(nursery, headers, event, parent, links):
    telemetry, hook = Telemetry(), WebhookTrigger(0, "/hook", envelope="cloudevents")
    ambient = telemetry.attach(AmbientAgent.from_handler(nothing, hook))
    await nursery.start(ambient.run)
    await post(hook.port, json.dumps({"specversion": "1.0", **event}).encode(), headers=headers)
    await ambient.drain()
    [run] = telemetry.spans()
    assert (run.parent and run.parent.span_id, linked(run)) == (parent, links)


async def test_a_submitted_run_links_to_its_cause(nursery, location_or_none):
    async def follow_up(trigger):
        if trigger.payload == "first":
            await current_run().submit("second")

    telemetry = Telemetry()
    ambient = telemetry.attach(AmbientAgent.from_handler(follow_up, store=location_or_none))
    await nursery.start(ambient.run)
    with telemetry.tracers.get_tracer("host").start_as_current_span("request") as request:
        handle = await ambient.submit("first")
    await until(lambda: ambient.statistics().completed == 2)
    runs = [span for span in telemetry.spans() if span.name.startswith("invoke_agent")]
    first, second = sorted(runs, key=lambda s: s.attributes["trio_ambient.run.id"] != handle.id)
    assert (first.parent, linked(first)) == (None, [request.get_span_context().span_id])
    assert (second.parent, linked(second)) == (None, [first.context.span_id])
    assert (await (await ambient.submit("under no span")).record()).trigger.headers == {}
    await ambient.drain()


async def test_a_batch_links_to_its_other_triggers(nursery):
    telemetry, source = Telemetry(), Manual()
    ambient = telemetry.attach(AmbientAgent.from_handler(nothing, source, batch=Batch(3)))
    await nursery.start(ambient.run)
    for number in (1, 2, 3):
        await source.send(number, headers={"traceparent": traceparent(number)})
    await ambient.drain()
    [run] = telemetry.spans()
    assert (run.parent.span_id, linked(run)) == (3, [1, 2])


async def test_a_resumed_run_links_to_its_decision(location_or_none, nursery):
    async def asks(trigger):
        await current_run().ask("go on?")

    async def decide(trigger):
        [approval] = await asker.approvals()
        await approval.approve()

    telemetry = Telemetry()
    asker = telemetry.attach(AmbientAgent.from_handler(asks, store=location_or_none))
    decider = telemetry.attach(AmbientAgent.from_handler(decide))
    for ambient in (asker, decider):
        await nursery.start(ambient.run)
    handle = await asker.submit(1)
    while (await handle.record()).status != "suspended":  # noqa: ASYNC110
        await trio.sleep(0.005)
    await (await decider.submit(1)).result()
    await handle.result()
    await asker.drain()
    [decision] = [span for span in telemetry.spans() if span.name.endswith("decide")]
    attempts = [linked(span) for span in telemetry.spans() if span.name.endswith("asks")]
    assert attempts == [[], [decision.context.span_id]]


async def test_a_deferred_run_is_no_error(nursery, autojump_clock):
    async def later(trigger):
        if trio.current_time() < 60:
            raise Defer(60)

    telemetry = Telemetry()
    ambient = telemetry.attach(AmbientAgent.from_handler(later))
    await nursery.start(ambient.run)
    await (await ambient.submit(1)).result()
    deferred, done = telemetry.spans()
    assert deferred.status.is_ok and "error.type" not in deferred.attributes
    assert deferred.attributes["trio_ambient.put_off"]
    assert "trio_ambient.put_off" not in done.attributes


async def test_the_pending_gauge_counts_what_waits_in_a_store(location):
    telemetry = Telemetry()
    async with open_store(location) as store, trio.open_nursery() as nursery:
        ambient = telemetry.attach(AmbientAgent.from_handler(nothing, store=store, name="bot"))
        for number in range(3):
            await store.queue("bot").submit(number)
        ambient.pause()
        await nursery.start(ambient.run)
        await ambient.submit(3)
        await until(lambda: telemetry.metric("pending") == {"bot": 4})
        ambient.resume()
        await until(lambda: telemetry.metric("completed") == {"bot": 4})
        await until(lambda: telemetry.metric("pending") == {"bot": 0})
        await ambient.drain()
