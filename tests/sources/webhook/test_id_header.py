import pytest

from tests.http_client import post
from trio_ambient import AmbientAgent, GitHubVerifier, TokenVerifier, WebhookTrigger

from .receiver import receiving
from .test_replies import verifying
from .test_verifiers import SECRET, github


async def test_a_resend_runs_once_and_a_request_with_no_id_always_runs(engine, nursery):
    hook, runs = WebhookTrigger(0, "/hook", id_header="Idempotency-Key", engine=engine), []

    async def handler(trigger, agent):
        runs.append(trigger.id)

    ambient = AmbientAgent(None, hook, handler=handler, max_concurrent_triggers=1)
    await nursery.start(ambient.run)
    for headers in [{"idempotency-KEY": "k1"}, {"Idempotency-Key": ""}, {}] * 2:
        assert (await post(hook.port, headers=headers)).status == 200
    assert (await post(hook.port, headers={"Idempotency-Key": "x" * 256})).status == 400
    await ambient.drain(5)
    assert (runs[0], len(runs), len(set(runs))) == ("k1", 5, 5)


async def test_the_header_comes_before_a_verifiers_id(engine):
    async with receiving(engine, id_header="x-id", verifier=GitHubVerifier(SECRET)) as (hook, got):
        for extra in {"X-Id": "mine"}, {}:
            await post(hook.port, b"{}", headers=github(b"{}") | extra)
    assert [trigger.id for trigger in got] == ["mine", "d-1"]


async def test_a_header_that_the_verifier_reads_can_be_the_id(engine):
    verifier = verifying(lambda _, request: request.header("x-id") and "shop")
    async with receiving(engine, id_header="x-id", verifier=verifier) as (hook, triggers):
        await post(hook.port, headers={"X-Id": "7"})
    assert [trigger.id for trigger in triggers] == ["7"]


@pytest.mark.parametrize(
    "options",
    [
        {"id_header": ""},
        {"id_header": "X-Id:"},
        {"id_header": "Authorization"},
        {"id_header": "X-Token", "verifier": TokenVerifier("t", "x-token")},
        {"id_header": "X-Id", "envelope": "cloudevents"},
    ],
)
def test_a_mistake_fails_at_construction(options):
    with pytest.raises(ValueError, match="id_header"):
        WebhookTrigger(0, "/hook", **options)
