"""Every duration that a source takes may be a timedelta."""

from datetime import timedelta
from functools import partial

import pytest
import trio

import trio_ambient as ta

from .helpers import collecting


def redis_source(**options):
    pytest.importorskip("coredis", reason="needs the extra: pip install '.[redis]'")
    from trio_ambient.integrations.redis import RedisStreamSource

    return RedisStreamSource("redis://127.0.0.1", "stream", group="g", **options)


@pytest.mark.parametrize(
    ("make", "option"),
    [
        (partial(ta.PollSource, "p", print), "every"),
        (partial(ta.PollSource, "p", print, every=1), "timeout"),
        (partial(ta.CronTrigger, "@daily"), "grace"),
        (partial(ta.FileWatchTrigger, "."), "settle"),
        (partial(ta.WebhookServer, 0), "header_timeout"),
        (partial(ta.WebhookServer, 0), "body_timeout"),
        (partial(ta.WebhookServer, 0), "reply_timeout"),
        (partial(ta.SlackVerifier, "secret"), "tolerance"),
        (partial(ta.StripeVerifier, "secret"), "tolerance"),
        (partial(ta.StandardWebhooksVerifier, b"secret"), "tolerance"),
        (redis_source, "reclaim_after"),
    ],
)
def test_a_timedelta_is_checked_as_seconds_are(make, option):
    make(**{option: timedelta(minutes=1)})
    with pytest.raises(ValueError, match=option):
        make(**{option: timedelta(minutes=-1)})
    with pytest.raises(TypeError, match=f"{option} must be seconds or a timedelta"):
        make(**{option: "60"})


async def test_a_poll_keeps_to_timedeltas(autojump_clock, caplog):
    times = []

    async def fetch(cursor):
        times.append(trio.current_time())
        await trio.sleep(0 if len(times) < 3 else 61)
        return [], None

    source = ta.PollSource("p", fetch, every=timedelta(hours=1), timeout=timedelta(minutes=1))
    async with collecting(source):
        await trio.sleep(7300)
    assert times == [0, 3600, 7200] and "more than 60 s" in caplog.text
