"""Both engines give the same replies and triggers, however the bytes are cut up."""

import gzip
import json

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from trio.testing import wait_all_tasks_blocked

from tests.http_client import connect, request_bytes

from .receiver import receiving

JSON = st.recursive(st.none() | st.integers() | st.text(max_size=8), st.lists, max_leaves=4)
VALUE = st.text(
    st.characters(min_codepoint=0x21, max_codepoint=0xFF, exclude_characters="\x7f") | st.just(" "),
    max_size=8,
)
EXTRA_HEADERS = st.dictionaries(
    st.sampled_from(["X-A", "x-a", "X_b", "Cookie", "Content-Type"]), VALUE
)


@st.composite
def requests(draw):
    body = draw(JSON.map(lambda value: json.dumps(value).encode()) | st.binary(max_size=70))
    headers = draw(EXTRA_HEADERS)
    quirks = draw(st.sets(st.sampled_from(["gzip", "chunked", "expect", "upgrade", "close"])))
    if "gzip" in quirks:
        body, headers["Content-Encoding"] = gzip.compress(body, mtime=0), "gzip"
    if "chunked" in quirks:
        size, headers["Transfer-Encoding"] = draw(st.integers(1, 40)), "chunked"
        chunks = [body[n : n + size] for n in range(0, len(body), size)]
        body = b"".join(b"%x;ext=1\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
        body += draw(st.sampled_from([b"0\r\n\r\n", b"0\r\nX-Trailer: 1\r\n\r\n"]))
    if "expect" in quirks:
        headers["Expect"] = "100-continue"
    if "upgrade" in quirks:
        headers |= {"Connection": "Upgrade", "Upgrade": "h2c"}
    if "close" in quirks:
        headers["Connection"] = "close"
    path = draw(st.sampled_from(["/hook"] * 5 + ["/hook?a=%ff", "/h%6fok", "/hook/", "/"]))
    method = draw(st.sampled_from(["POST"] * 6 + ["PUT", "GET"]))
    return request_bytes(body, path=path, method=method, headers=headers)


async def observe(engine, data, piece):
    async with (
        receiving(engine, max_body_bytes=60) as (hook, triggers),
        connect(hook.port) as client,
    ):
        for start in range(0, len(data), piece):
            await client.send(data[start : start + piece])
            await wait_all_tasks_blocked()
        with trio.fail_after(10):
            response = await client.response()
    return response.status, response.body, [(t.payload, t.headers) for t in triggers]


@settings(derandomize=True, deadline=None, max_examples=120)
@given(requests())
def test_generated_requests(data):
    expected = trio.run(observe, "hypercorn", data, len(data))
    assert trio.run(observe, "httptools", data, len(data)) == expected
    assert trio.run(observe, "httptools", data, 1) == expected
    assert trio.run(observe, "hypercorn", data, 7) == expected


@pytest.mark.parametrize("piece", [1, 1000])
async def test_http_1_0(engine, piece):
    data = b"POST /hook HTTP/1.0\r\nContent-Length: 1\r\n\r\n7"
    assert await observe(engine, data, piece) == (200, b"", [(7, {"content-length": "1"})])
