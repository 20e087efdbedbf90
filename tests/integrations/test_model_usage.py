"""What each provider's requests are charged."""

import re
from contextlib import suppress

import pytest
import trio

from tests.agents.llm.chat import texts
from tests.agents.llm.meter import metered, one_request_at_a_time
from trio_ambient import AmbientError, Budget, Defer, Usage

from .formats import ANTHROPIC, GEMINI, OPENAI, RESPONSES
from .server import Refusal, Stream
from .test_model_formats import CALL
from .test_models import api, chat_with, server, weather

__all__ = ["api", "server"]

FLAT = Budget(60, usd=1, prices={"model": (1_000_000, 1_000_000)})  # a dollar a token


def openai_end(written):
    details = {"completion_tokens_details": {"reasoning_tokens": 90}}
    usage = {"prompt_tokens": 1, "completion_tokens": written, "total_tokens": 101, **details}
    return [OPENAI.chunk({}, "stop") | {"usage": usage}]


def gemini_end(**total):
    usage = {"promptTokenCount": 1, "candidatesTokenCount": 10, "thoughtsTokenCount": 90, **total}
    return [GEMINI.chunk(finishReason="STOP") | {"usageMetadata": usage}]


def anthropic_end(**usage):
    return [{"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}]


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        (OPENAI, openai_end(100)),
        (OPENAI, openai_end(10)),
        (GEMINI, gemini_end(totalTokenCount=101)),
        (GEMINI, gemini_end()),
        (ANTHROPIC, anthropic_end(input_tokens=1, output_tokens=100)),
    ],
    ids=["openai", "compatible, apart", "gemini", "gemini, no total", "anthropic"],
)
async def test_output_includes_thinking_once(api, server, reply):
    with metered(FLAT) as meter:
        await chat_with(api, server, reply).say()
    assert meter.recorded == [Usage(1, 100, 101.0)]


async def test_a_deferred_turn_and_a_cut_off_reply_are_charged_for_each_request(api, server):
    replies = api.calls(CALL) + api.end("MAX_TOKENS"), api.calls(CALL) + api.end()
    chat = chat_with(api, server, *replies, api.text("ok") + api.end(), tools=[weather])
    with metered(FLAT) as meter:
        assert texts(await one_request_at_a_time(meter, lambda: chat.say(turn="t"))) == ["ok"]
    assert meter.recorded == [Usage(11, 5, 16.0)] * 3


@pytest.mark.parametrize("how", ["reset", "stall"])
async def test_a_broken_or_cancelled_request_is_charged_what_is_known(server, how):
    chat = chat_with(ANTHROPIC, server, Stream(ANTHROPIC.text("half"), how))

    async def emit(event):
        if how == "stall":
            scope.cancel()

    with metered(FLAT) as meter, trio.CancelScope() as scope, pytest.raises(AmbientError):
        await chat.runner.invoke("user", "session", "hello", emit=emit)
    assert scope.cancelled_caught == (how == "stall")
    assert meter.recorded == [Usage(11, 1, 12.0)]


@pytest.mark.filterwarnings("ignore:The model .* is deprecated")  # some SDK versions say so
async def test_listed_prices_know_the_cache(server):
    pytest.importorskip("genai_prices", reason="needs the extra: pip install '.[prices]'")
    reply = anthropic_end(
        input_tokens=1000,
        cache_read_input_tokens=10_000,
        cache_creation_input_tokens=2000,
        output_tokens=100,
    )
    with metered() as meter:
        await chat_with(ANTHROPIC, server, reply, name="claude-sonnet-4-5").say()
        await chat_with(ANTHROPIC, server, reply, name="homemade").say()
    usd = (1000 * 3 + 10_000 * 0.3 + 2000 * 3.75 + 100 * 15) / 1e6
    assert meter.recorded == [Usage(13_000, 100, pytest.approx(usd)), Usage(13_000, 100, None)]


async def test_a_gemini_model_has_its_price_under_either_form_of_its_name(server):
    pytest.importorskip("genai_prices", reason="needs the extra: pip install '.[prices]'")
    with metered(Budget(60, usd=1)) as meter:
        for name in ("gemini-2.5-flash", "models/gemini-2.5-flash"):
            await chat_with(GEMINI, server, gemini_end(), name=name).say()
    assert meter.recorded == [Usage(1, 100, pytest.approx((0.3 + 100 * 2.5) / 1e6))] * 2


async def test_no_request_is_made_at_an_unknown_price(api, server):
    with metered(FLAT), pytest.raises(AmbientError, match=r"\[model.unknown_price"):
        await chat_with(api, server, name="homemade").say()
    assert server.bodies == []


@pytest.mark.parametrize("how", ["cancelled", "timed out", "silent"])
async def test_a_request_that_is_given_up_is_charged_an_estimate(api, server, how):
    events = [] if how == "silent" else api.text("word " * 600)
    timeout = 60 if how == "cancelled" else 0.3
    chat = chat_with(api, server, Stream(events, "stall"), timeout=timeout, max_retries=0)

    async def emit(event):
        if how == "cancelled":
            scope.cancel()

    with metered(FLAT) as meter, trio.CancelScope() as scope, pytest.raises(AmbientError):
        await chat.runner.invoke("user", "session", "word " * 300, emit=emit)
    [usage] = meter.recorded
    assert (
        usage.input_tokens == 11 if api is ANTHROPIC and events else 300 < usage.input_tokens < 600
    )
    assert 600 <= usage.output_tokens <= 1200 if events else usage.output_tokens == 0


async def test_a_refused_request_is_charged_nothing(api, server):
    with metered(FLAT) as meter, pytest.raises(AmbientError):
        await chat_with(api, server, Refusal(503), max_retries=0).say()
    assert meter.recorded == []


async def test_gemini_goes_on_with_a_long_reply_only_within_the_budget(server):
    def paused(text, token):
        end = GEMINI.end("CONTINUATION")
        end[0]["candidates"][0]["continuationToken"] = token
        return GEMINI.text(text) + end

    last = GEMINI.text("three") + GEMINI.end()
    chat = chat_with(GEMINI, server, paused("one ", "QQ=="), paused("two ", "Qg=="), last, last)
    with metered(FLAT, allows=1) as meter:
        with pytest.raises(Defer):
            await chat.say(turn="t")
        assert len(server.bodies) == 1
        assert texts(await one_request_at_a_time(meter, lambda: chat.say(turn="t"))) == [
            "one two three"
        ]
    assert meter.recorded == [Usage(11, 5, 16.0)] * 3
    assert [body.get("continuationToken") for body in server.bodies] == [None, "QQ==", "Qg=="]
    assert server.bodies[2]["contents"] == server.bodies[0]["contents"]
    await chat.say()
    assert server.bodies[3]["contents"][1]["parts"] == [{"text": "one two three"}]


def reported_in_full(extractor):
    """A usage with every field that genai-prices reads: totals large, and their parts small."""
    usage = {}
    for mapping in extractor.mappings:
        path = [mapping.path] if isinstance(mapping.path, str) else mapping.path
        if len(path) == 3:  # Gemini's list of counts by modality
            count = {"cache": 100, "toolU": 200}.get(path[0][:5], 1000)
            entry = {"modality": path[1].match.equals, "tokenCount": count}
            if entry not in usage.setdefault(path[0], []):
                usage[path[0]].append(entry)
        elif len(path) == 2:
            usage.setdefault(path[0], {})[path[1]] = 700
        else:
            usage[path[0]] = 3000 if re.search("ache|thoughts|toolUse", path[0]) else 50_000
    return usage


def ending_with(api, usage, tier):
    if api is OPENAI:
        return [api.chunk({}, "stop") | {"usage": usage, **tier}]
    if api is RESPONSES:
        return api.end(usage=usage, **tier)
    if api is ANTHROPIC:
        return anthropic_end(**usage, **tier)
    usage = usage | {"serviceTier": tier.get("service_tier")}
    return [api.chunk(finishReason="STOP") | {"usageMetadata": usage}]


@pytest.mark.filterwarnings("ignore:The model .* is deprecated")
@pytest.mark.parametrize(
    ("api", "provider", "flavor"),
    [
        (OPENAI, "openai", "chat"),
        (RESPONSES, "openai", "responses"),
        (ANTHROPIC, "anthropic", "default"),
        (GEMINI, "google", "default"),
    ],
    ids=["chat", "responses", "anthropic", "gemini"],
)
async def test_every_field_and_tier_costs_what_genai_prices_says(server, api, provider, flavor):
    prices = pytest.importorskip("genai_prices", reason="needs the extra: pip install '.[prices]'")
    provider = prices.data_snapshot.get_snapshot().find_provider(None, provider, None)
    [extractor] = [each for each in provider.extractors if each.api_flavor == flavor]
    usage = reported_in_full(extractor)
    _, counts = extractor.extract({extractor.root: usage})
    # One model for each set of things that have a price, and for each tier.
    cases = {}
    for model in provider.models:
        if provider.model_match.is_match(model.id) and provider.find_model(model.id) is model:
            for tier in [{}, *(each.when for each in model.price_variants or ())]:
                with suppress(ValueError):  # the counts do not suit a model of speech or images
                    price = model.calc_price(counts, provider, price_context=tier)
                    priced = frozenset(k for k, v in vars(price.model_price).items() if v)
                    cases[priced, str(tier)] = model.id, tier, float(price.total_price)
    cases = [case for case in cases.values() if "processing" not in case[1]]  # the batch APIs
    assert len(cases) > 3 and any(tier for _, tier, _ in cases)
    for name, tier, usd in cases:
        with metered() as meter:
            await chat_with(api, server, ending_with(api, usage, tier), name=name).say()
        assert (name, tier, meter.total.usd) == (name, tier, pytest.approx(usd))


async def test_searches_are_priced(server):
    prices = pytest.importorskip("genai_prices", reason="needs the extra: pip install '.[prices]'")
    searches = [
        *RESPONSES.item(type="web_search_call", action={"type": "search"}),
        *RESPONSES.item(type="web_search_call", action={"type": "open_page"}),
        *RESPONSES.item(type="file_search_call"),
    ]
    grounded = [GEMINI.chunk(groundingMetadata={"webSearchQueries": ["a", "b"]})]
    for each, reply, name, counts in [
        (RESPONSES, searches, "gpt-5", {"web_searches": 1, "storage_searches": 1}),
        (GEMINI, grounded, "gemini-3-flash-preview", {"web_searches": 2}),
    ]:
        with metered() as meter:
            await chat_with(each, server, reply + each.end(), name=name).say()
        usd = prices.calc_price(prices.Usage(input_tokens=11, output_tokens=5, **counts), name)
        assert meter.total.usd == pytest.approx(float(usd.total_price)) and meter.total.usd > 0.01
