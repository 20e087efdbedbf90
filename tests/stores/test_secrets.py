"""A key in the URL that an error quotes reaches no store, log or record."""

import logging

import httpx
import pytest

from tests.queues import result_of, serving
from trio_ambient import AmbientAgent, AmbientError

SECRET = "Zx81QpLm04Tt7RkWv3NbY2aa"
ERRORS = {
    "GET https://a.example/v1?page=2&appid={} failed": "https://a.example/v1?page=2&appid=***",
    "Max retries exceeded with url: /v1?api_key={} (refused)": "url: /v1?api_key=*** (refused)",
    "cannot reach 'redis://app:{}@db:6379/0'": "'redis://***@db:6379/0'",
    "404 for https://a.example/services/T01/{}": "https://a.example/services/T01/***",
    "404 for https://a.example/bot12:{}/send": "https://a.example/bot12:***/send",
    "sent to https://a.example/#access_token={}.": "https://a.example/#access_token=***.",
}


@pytest.mark.parametrize(("message", "shown"), ERRORS.items())
async def test_only_the_secret_is_hidden(message, shown, caplog):
    async def fail(trigger):
        raise OSError(message.format(SECRET))

    async with serving(AmbientAgent.from_handler(fail)) as ambient:
        with pytest.raises(AmbientError) as raised:
            await result_of(await ambient.submit(1))
    for text in (str(raised.value), caplog.text):
        assert shown in text and SECRET not in text


async def test_an_http_error_s_key_is_in_no_file_of_the_store(tmp_path, caplog):
    async def fail(trigger):
        request = httpx.Request("GET", "https://a.example/v1", params={"key": SECRET})
        try:
            httpx.Response(500, request=request).raise_for_status()
        except httpx.HTTPError as error:
            raise RuntimeError("the lookup failed") from error

    caplog.set_level(logging.DEBUG, "trio_ambient")
    async with serving(AmbientAgent.from_handler(fail, store=tmp_path / "a.db")) as ambient:
        with pytest.raises(AmbientError):
            await result_of(await ambient.submit(1))
        stored = b"".join(file.read_bytes() for file in tmp_path.iterdir()).decode("latin-1")
    for text in (stored, caplog.text):
        assert "v1?key=***" in text and SECRET not in text
    assert not any(record.exc_info for record in caplog.records)
