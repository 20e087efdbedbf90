"""Charsets, compression and forms."""

import base64
import gzip
import json
import sys
import threading
from importlib.util import find_spec

import httpx
import pytest

from tests.http_client import post
from trio_ambient import GitHubVerifier, WebhookTrigger

from .receiver import receiving
from .test_verifiers import SECRET, github

FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data; boundary=b"
E9 = {"content_type": None, "size": 1, "data_base64": "6Q=="}  # a byte that is not UTF-8

needs_forms = pytest.mark.skipif(not find_spec("python_multipart"), reason="needs the forms extra")


async def send(engine, body, content_type, headers=(), **options):
    async with receiving(engine, **options) as (hook, triggers):
        headers = {"Content-Type": content_type, **dict(headers)}
        response = await post(hook.port, body, headers=headers)
    return response, [trigger.payload for trigger in triggers]


def part(name, value, headers=b""):
    return b'--b\r\nContent-Disposition: form-data; name="%s"\r\n%s\r\n%s\r\n' % (
        name,
        headers,
        value,
    )


@pytest.mark.parametrize(
    ("label", "codec", "text"),
    [
        ("ISO-8859-1", "latin-1", "café"),
        ('"windows-1252"', "cp1252", "5 €"),
        ("Shift_JIS", "shift_jis", "障害"),
        ("UTF-16", "utf-16", "café"),
        ("utf-16be", "utf-16-be", "café"),
        ("utf8", "utf-8-sig", "café"),
        ("gb2312", "gbk", "镕"),
    ],
)
async def test_the_declared_charset_is_honoured(engine, label, codec, text):
    plain, as_json = (f"{media}; Charset={label}" for media in ("text/plain", "application/json"))
    words, quoted = text.encode(codec), f'"{text}"'.encode(codec)
    assert (await send(engine, words, plain, accept_non_json=True))[1] == [text]
    assert (await send(engine, quoted, as_json))[1] == [text]
    for body, content_type in (words, plain), (quoted, as_json):
        _, [event] = await send(engine, body, content_type, {"ce-id": "1"}, envelope="cloudevents")
        assert event["data"] == text


async def test_a_verifier_that_reads_the_body_honours_the_charset_too(engine):
    body, label = '"café"'.encode("latin-1"), "application/json; charset=latin1"
    _, payloads = await send(engine, body, label, github(body), verifier=GitHubVerifier(SECRET))
    assert payloads == ["café"]


@pytest.mark.parametrize("charset", ["klingon", "punycode", "zlib", "unicode_escape", "\xe9"])
async def test_an_unknown_charset_refuses_text_but_not_json(engine, charset):
    label = f"text/plain; charset={charset}"
    response, payloads = await send(engine, b"words", label, accept_non_json=True)
    assert (response.status, payloads) == (415, [])
    assert charset in response.body.decode()
    assert (await send(engine, b"[1]", label))[1] == [[1]]


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        (gzip.compress(b"[1") + gzip.compress(b"") * 998 + gzip.compress(b"]"), 200, ""),
        (gzip.compress(b"[1]") + bytes(500_000), 200, ""),
        (gzip.compress(b"[1" + b" " * 900_000 + b"]", 0), 200, ""),
        (gzip.compress(b"") * 50_000, 400, "1000 gzip members"),
        (gzip.compress(b"[1]")[:-3], 400, "cut short"),
        (gzip.compress(b"[1]") + b"and more", 400, "not valid gzip"),
        (gzip.compress(bytes(600_000)) * 2, 413, "over"),
    ],
    ids=["members", "padded", "stored", "too many", "cut", "trailing", "too large together"],
)
async def test_gzip(engine, body, status, said):
    response, payloads = await send(engine, body, "application/json", {"Content-Encoding": "gzip"})
    assert (response.status, payloads) == (status, [[1]] * (status == 200))
    assert said in response.body.decode()


async def test_a_large_body_is_not_parsed_on_trios_thread(engine, monkeypatch):
    on_trios_thread, trios = [], threading.current_thread()

    def detect_encoding(data, real=json.detect_encoding):
        on_trios_thread.append(threading.current_thread() is trios)
        return real(data)

    monkeypatch.setattr(json, "detect_encoding", detect_encoding)
    for value in [0.5], [0.5] * 50_000:
        assert (await send(engine, json.dumps(value).encode(), "application/json"))[1] == [value]
    assert on_trios_thread == [True, False]


async def test_a_form_is_refused_with_the_option_to_set(engine):
    response, _ = await send(engine, b"a=1", FORM)
    assert (response.status, b"accept_forms=True" in response.body) == (400, True)


@needs_forms
@pytest.mark.parametrize(
    ("body", "label", "payload"),
    [
        (
            b"Status=sent&To=%2B1555+01",
            FORM + "; charset=utf-8",
            {"Status": "sent", "To": "+1555 01"},
        ),
        (b"a=1&b=&a=2&c", FORM, {"a": ["1", "2"], "b": "", "c": ""}),
        (b"\xef\xbb\xbf_a[0]=caf\xc3\xa9\r\n", FORM.upper(), {"_a[0]": "café"}),
        (b"caf%E9=%80", FORM + "; charset=windows-1252", {"café": "€"}),
        (b"a=caf%E9&_charset_=iso-8859-1", FORM, {"a": "café", "_charset_": "iso-8859-1"}),
        (b"a=%E9&b=1", FORM, {"a": E9, "b": "1"}),
        (part(b"a", b"\xe9") + part(b"b", b"1") + b"--b--", MULTIPART, {"a": E9, "b": "1"}),
        (
            part(b"_charset_", b"latin1") + part(b"a", b"Ren\xe9") + b"--b--",
            MULTIPART,
            {"_charset_": "latin1", "a": "René"},
        ),
        (b'{"a": "b=c"}', FORM, {"a": "b=c"}),
        (b'{"a": 1}', "application/json", {"a": 1}),
        (part(b"a", b"1") + part(b"a", b"") + b"--b--", MULTIPART, {"a": ["1", ""]}),
        (
            part(b"a", b"caf\xe9", b"Content-Type: text/plain; charset=latin1\r\n") + b"--b--\r\n",
            'Multipart/Form-Data; boundary="b"',
            {"a": "café"},
        ),
        (
            part(b"a", b"1").replace(b"--b", b"--*****") + b"--*****--\r\n",
            "multipart/form-data;boundary=*****",
            {"a": "1"},
        ),
    ],
)
async def test_forms(engine, body, label, payload):
    assert (await send(engine, body, label, accept_forms=True))[1] == [payload]


@needs_forms
async def test_files_as_a_real_client_uploads_them(engine):
    picture = bytes(range(256)) * 1000
    files = [("f", ("é.png", picture, "image/png")), ("f", ("a.txt", b"hi\r\n", "text/plain"))]
    sent = httpx.Request("POST", "http://test", data={"note": "é"}, files=files)
    _, [payload] = await send(engine, sent.read(), sent.headers["content-type"], accept_forms=True)
    image, text = payload.pop("f")
    assert payload == {"note": "é"}
    assert base64.b64decode(image.pop("data_base64")) == picture
    assert image == {"filename": "é.png", "content_type": "image/png", "size": 256_000}
    assert text == {"filename": "a.txt", "content_type": "text/plain", "size": 4, "data": "hi\r\n"}


@needs_forms
@pytest.mark.parametrize(
    ("body", "label", "said"),
    [
        (b"a=1&" * 1001, FORM, "over 1000 fields"),
        (b'{"a": "b=', FORM, "JSON"),
        (b'// a note\n{"a": "b=c"}', FORM, "JSON"),
        (part(b"a", b"1") * 1001 + b"--b--", MULTIPART, "over 1000 fields"),
        (part(b"a", b"1"), MULTIPART, "no closing boundary"),
        (part(b"a", b"1") + b"--b--", "multipart/form-data", "no boundary"),
        (b"--b\r\n\r\n1\r\n--b--", MULTIPART, "not a valid multipart form"),
    ],
    ids=range(7),
)
async def test_a_bad_form_gets_400_with_the_cause(engine, body, label, said):
    response, payloads = await send(engine, body, label, accept_forms=True)
    assert (response.status, payloads) == (400, [])
    assert said in response.body.decode()


def test_forms_name_their_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "python_multipart", None)
    with pytest.raises(ImportError, match="'forms' extra"):
        WebhookTrigger(0, "/hook", accept_forms=True)


@pytest.mark.parametrize("options", [{"envelope": "pubsub"}, {"verifier": GitHubVerifier("k")}])
def test_forms_cannot_be_combined_with_another_reader(options):
    with pytest.raises(ValueError, match="accept_forms has no effect"):
        WebhookTrigger(0, "/hook", accept_forms=True, **options)
