import pytest
import trio

from tests.agents.llm.chat import call
from tests.harness import Manual
from tests.http_client import post
from trio_ambient import (
    AmbientAgent,
    Content,
    Event,
    LlmAgent,
    Retry,
    Runner,
    UsageMetadata,
    WebhookTrigger,
)
from trio_ambient.testing import ScriptedModel

pytest.importorskip("opentelemetry.sdk", reason="needs the extra: pip install '.[dev]'")

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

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
    usage = UsageMetadata(prompt_token_count=3, candidates_token_count=2)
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
