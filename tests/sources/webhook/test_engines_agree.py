"""Both engines give the same replies and triggers, however the bytes are cut up."""

import gzip
import json
import re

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


HEAD = b"POST /hook HTTP/1.1\r\nHost: t\r\n"
ONE = b"Content-Length: 1\r\n\r\n1"
GOOD = HEAD + ONE
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
CHUNKS = b"1\r\n1\r\n0\r\n\r\n"
GET = b"GET /hook HTTP/1.1\r\nHost: t\r\n"

# Each is followed by a good request, so a final 200 shows that the connection was kept.
ODD = {
    "data after close": (HEAD + b"Connection: close\r\n" + ONE + b"\r\n", [200]),
    "a proxy's close": (HEAD + b"Proxy-Connection: close\r\n" + ONE, [200, 200]),
    "HTTP/1.0 keep-alive": (b"POST /hook HTTP/1.0\r\nConnection: keep-alive\r\n" + ONE, [200]),
    "a length and chunks": (HEAD + b"Content-Length: 3\r\n" + CHUNKED + CHUNKS, [400]),
    "a length twice": (HEAD + b"Content-Length: 1\r\n" + ONE, [400]),
    "a list of lengths": (HEAD + b"Content-Length: 1, 1\r\n\r\n1", [400]),
    "a signed length": (HEAD + b"Content-Length: +1\r\n\r\n1", [400]),
    "another coding": (HEAD + b"Transfer-Encoding: gzip, chunked\r\n\r\n" + CHUNKS, [400]),
    "a padded chunk size": (HEAD + CHUNKED + b"1  \r\n1\r\n0\r\n\r\n", [200, 200]),
    "a bad chunk": (HEAD + CHUNKED + b"zz\r\n", [400]),
    "a bad chunk elsewhere": (HEAD.replace(b"hook", b"no") + CHUNKED + b"zz\r\n", [404]),
    "no host": (b"POST /hook HTTP/1.1\r\n" + ONE, [400]),
    "two hosts": (HEAD + b"Host: u\r\n" + ONE, [400]),
    "bare line feeds": (GOOD.replace(b"\r\n", b"\n"), [400]),
    "a folded header": (HEAD + b"X: a\r\n b\r\n" + ONE, [400]),
    "a control character": (HEAD + b"X: a\x01b\r\n" + ONE, [400]),
    "a lower-case method": (GOOD.replace(b"POST", b"post"), [400]),
    "an unknown method": (GOOD.replace(b"POST", b"BREW"), [400]),
    "another version": (GOOD.replace(b"1.1", b"2.0"), [400]),
    "a target with no slash": (GOOD.replace(b"/hook", b"hook"), [400]),
    "a long target": (GOOD.replace(b"/hook", b"/hook?" + b"x" * 40_000), [431]),
    "an unread body": (GOOD.replace(b"/hook", b"/no"), [404]),
    "no body to read": (GET + b"\r\n", [405, 200]),
    "expecting, too large": (HEAD + b"Expect: 100-continue\r\nContent-Length: 99\r\n\r\n", [413]),
    "an offer of h2c": (GET + b"Connection: Upgrade\r\nUpgrade: h2c\r\n\r\n", [405, 200]),
    "a WebSocket": (GET + b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n", [405, 200]),
}


async def converse(engine, *pieces):
    async with receiving(engine, max_body_bytes=60) as (hook, got), connect(hook.port) as client:
        for piece in pieces:
            await client.send(piece)
            await wait_all_tasks_blocked()
        await client.stream.send_eof()
        with trio.fail_after(10):
            replies = b"".join([data async for data in client.stream])
    statuses = [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", replies)]
    return statuses, len(got), hook.refusals()


@pytest.mark.parametrize("case", ODD)
async def test_odd_requests(case):
    data, statuses = ODD[case]
    expected = await converse("hypercorn", data + GOOD)
    assert expected[:2] == (statuses, statuses.count(200))
    assert sum(expected[2].values()) == len(statuses) - statuses.count(200)
    assert await converse("httptools", data + GOOD) == expected
    for engine in "hypercorn", "httptools":
        assert await converse(engine, data[:25], data[25:-1], data[-1:], GOOD) == expected
