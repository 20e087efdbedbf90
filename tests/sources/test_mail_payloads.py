"""Mail in the shapes that programs send, through a real server."""

import base64
import json
import subprocess
import sys
from email.message import EmailMessage

import pytest
import trio

from tests.harness import until

from .helpers import collecting
from .servers import PASSWORD

pytest.importorskip("imapclient", reason="needs the extra: pip install '.[imap]'")

from trio_ambient.integrations.imap import MailSource


@pytest.fixture
def receive(dovecot):
    async def receive(message, user=None, **options):
        """The message's trigger. It also checks that the next message gets through."""
        user = user or dovecot.new_name()
        await trio.to_thread.run_sync(dovecot.append, user, message, b"Subject: next\n\n.\n")
        options |= {"port": dovecot.port, "tls": False, "existing": True}
        async with collecting(MailSource("127.0.0.1", user, PASSWORD, **options)) as got:
            await until(lambda: len(got.triggers) == 2)
        assert got.payloads[1]["subject"] == "next"
        trigger = got.triggers[0]
        json.dumps([trigger.payload, trigger.headers], ensure_ascii=False).encode()
        return trigger

    return receive


def multipart(kind, *parts, boundary=b"b"):
    body = b"".join(b"--%s\n%s\n" % (boundary, part) for part in parts)
    head = b"Content-Type: multipart/%s; boundary=%s" % (kind, boundary)
    return b"%s\n\n%s--%s--\n" % (head, body, boundary)


async def test_a_reply_with_text_html_and_an_attachment(receive):
    message = EmailMessage()
    message["From"] = '"Müller, Zoë" <zoe@example.com>'
    message["To"] = "a@example.com, B <b@example.com>"
    message["Cc"] = "undisclosed-recipients:;"
    message["Reply-To"] = "list@example.com"
    message["Subject"] = subject = "Re: Überweisung für März 🎉 " + "und so weiter " * 8 + "Ende"
    message["Date"] = "Tue, 14 Nov 2023 23:13:20 +0100"
    message["Message-ID"] = "<3@example.com>"
    message["In-Reply-To"] = "<2@example.com>"
    message["References"] = "<1@example.com> <2@example.com>"
    message["Auto-Submitted"] = "no"
    message.set_content("Grüße,\nZoë")
    message.add_alternative("<p>Hallo</p>", subtype="html")
    message.add_attachment(b"%PDF\xff", "application", "pdf", filename="März.pdf")
    trigger = await receive(message.as_bytes())
    assert trigger.payload == {
        "uid": 1,
        "from": "zoe@example.com",
        "from_name": "Müller, Zoë",
        "to": ["a@example.com", "b@example.com"],
        "cc": [],
        "reply_to": ["list@example.com"],
        "subject": subject,
        "date": "2023-11-14T23:13:20+01:00",
        "message_id": "<3@example.com>",
        "in_reply_to": "<2@example.com>",
        "references": ["<1@example.com>", "<2@example.com>"],
        "automatic": False,
        "text": "Grüße,\nZoë",
        "html": "<p>Hallo</p>",
        "attachments": [
            {
                "filename": "März.pdf",
                "content_type": "application/pdf",
                "size": 5,
                "base64": "JVBERv8=",
            }
        ],
        "problems": [],
    }
    assert trigger.headers["auto-submitted"] == "no"


NEWSLETTER = b"""Content-Type: text/html; charset=utf-8

<html><head><title>t</title><style>p {color: red}</style></head><body><h1>Sale</h1>
<p>Fish &amp;
chips<br><a href="https://example.com/x">Order</a></p><script>track()</script>
<table><tr><td>Cod</td><td>&euro;9</td></tr></table>"""
NEWSLETTER_TEXT = "Sale\nFish & chips\nOrder <https://example.com/x>\nCod €9"
IMAGE = b"Content-Type: image/png\nContent-Transfer-Encoding: base64\n\niVBORw=="


def in_charset(text, charset, codec=None):
    body = base64.encodebytes(text.encode(codec or charset))
    head = f"Subject: =?{charset}?B?{body.decode().strip()}?=\n"
    head += f"Content-Type: text/plain; charset={charset}\nContent-Transfer-Encoding: base64\n\n"
    return head.encode() + body, {"subject": text, "text": text, "problems": []}


def html(markup, text):
    return b"Content-Type: text/html\n\n" + markup.encode(), {"text": text}


def named(written, filename):
    head = f"Content-Type: application/pdf\nContent-Disposition: attachment; filename{written}"
    file = {"filename": filename, "content_type": "application/pdf", "size": 1, "base64": "eA=="}
    return f"{head}\n\nx".encode(), {"attachments": [file]}


IDS = [f"<note-{n:04}-5f1c09d2e7ab4c11@lists.example.com>" for n in range(300)]


CASES = {
    "html only": (NEWSLETTER, {"text": NEWSLETTER_TEXT}),
    "html with a list's footer": (
        multipart(b"mixed", NEWSLETTER, b"\nUnsubscribe"),
        {"text": f"{NEWSLETTER_TEXT}\n\nUnsubscribe"},
    ),
    "an empty plain alternative": (
        multipart(b"alternative", b"\n ", NEWSLETTER),
        {"text": NEWSLETTER_TEXT},
    ),
    "text around a picture": (
        multipart(b"mixed", b"\nbefore", IMAGE, b"\nafter"),
        {"text": "before\n\nafter"},
    ),
    "windows-1252": (
        b"Content-Type: text/plain; charset=Windows-1252\n"
        b"Content-Transfer-Encoding: quoted-printable\n\n=93caf=E9=94 =\n=805",
        {"text": "“café” €5"},
    ),
    "japanese": in_charset("こんにちは", "iso-2022-jp"),
    "chinese": in_charset("你好", "gb2312"),
    "russian": in_charset("Привет", "koi8-r"),
    "gbk labelled gb2312": in_charset("王喆 發票", "gb2312", "gbk"),
    "windows-1252 labelled latin-1": in_charset("“40 €”", "iso-8859-1", "cp1252"),
    "korean": in_charset("똠방", "ks_c_5601-1987", "cp949"),
    "circled digits": in_charset("① 髙橋", "shift_jis", "cp932"),
    "thai": in_charset("สวัสดี", "windows-874", "cp874"),
    "hebrew": in_charset("שלום", "iso-8859-8-i", "iso-8859-8"),
    "a name split within a character": (
        b"From: =?utf-8?q?M=C3=BCller=2C_Fran=C3?=\n =?utf-8?q?=A7ois?= <f@example.com>\n\n.",
        {"from_name": "Müller, François", "from": "f@example.com"},
    ),
    "an unquoted comma in a name": (
        b"From: Doe, John <j@example.com>\nTo: Roe, Jo <r@example.com>, a@example.com\n\n.",
        {"from": "j@example.com", "to": ["r@example.com", "a@example.com"]},
    ),
    "ids with comments and no spaces": (
        b"Message-ID: <c@x> (added by relay)\nIn-Reply-To: Bo's mail <b@x>\n"
        b"References: <a@x><b@\n x>,<d@x>\n\n.",
        {"message_id": "<c@x>", "in_reply_to": "<b@x>", "references": ["<a@x>", "<b@x>", "<d@x>"]},
    ),
    "a date with no zone": (
        b"Date: Mon, 1 Jan 2024 10:00:00 -0000\n\n.",
        {"date": "2024-01-01T10:00:00+00:00"},
    ),
    "a line that is no header": (
        b"X-Filter: ok\nscanned by relay 4\nquite Bad: x\nFrom : a@b.c\nSubject: Hi\n\nbody",
        {"from": "a@b.c", "subject": "Hi", "text": "body"},
    ),
    "no empty line before the body": (b"Subject: Hi\nDear Bo,\n\nbye", {"text": "Dear Bo,\n\nbye"}),
    "an unquoted boundary": (multipart(b"mixed", b"\nhi", boundary=b"--=_P/a?t"), {"text": "hi"}),
    "base64 with no padding": (b"Content-Transfer-Encoding: base64\n\naGk", {"text": "hi"}),
    "a file name with a space": named("=May invoice.pdf", "May invoice.pdf"),
    "a file name with an apostrophe": named("=D'Arcy.pdf", "D'Arcy.pdf"),
    "a file name with a semicolon": named('="a;b.pdf"', "a;b.pdf"),
    "an encoded file name": named("==?utf-8?Q?M=C3=A4rz.pdf?=", "März.pdf"),
    "a file name in two pieces": named("*0*=utf-8''M%C3%A4; filename*1=rz.pdf", "März.pdf"),
    "a file name in raw utf-8": named('="März.pdf"', "März.pdf"),
    "a hidden preview": html(
        '<div style="DISPLAY: none !important"><div>News</div>more</div><p>Late.</p>', "Late."
    ),
    "padding": html("News" + "&#847;&zwnj;&nbsp;" * 150 + "today", "News today"),
    "other ways to hide": html(
        "<style>.pre {display:none} @media (x) {.wide {display:none}}</style><p hidden>a<p>b</p>"
        '<i class="pre">c</i><i class="wide">d</i><i style="opacity:0"><a href="x">e</a></i>'
        '<td style="font-size:0px">f<b style="font-size:14px">g</b></td>',
        "b\nd g",
    ),
    "a style sheet as editors write them": html(
        "<style><!--\n@charset 'utf-8'; /* preview */ span.a, DIV#b {display:none} --></style>"
        '<style>.c { /* never */ display:none }</style><span class="a">a</span><p class="a">b</p>'
        '<div id="b">c</div><p class="c">d</p>',
        "b",
    ),
    "a joiner within a word": html("می\u200cروم", "می\u200cروم"),
    "undeclared utf-8": (
        "From: Zoë <z@example.com>\nSubject: café\n\nnaïve".encode(),
        {"from_name": "Zoë", "subject": "café", "text": "naïve"},
    ),
    "bytes that are not its charset": (
        b"Subject: caf\xe9\n\ncaf\xe9",
        {"text": "caf\ufffd", "problems": ["some bytes are not utf-8 text"]},
    ),
    "a subject in two charsets": (
        b"Subject: =?iso-8859-1?q?caf=E9_?=\n =?koi8-r?b?8NLJ18XU?=\n\n.",
        {"subject": "café Привет"},
    ),
    "malformed headers": (
        b'From: "\nTo: a@\nCc: ' + b"(" * 3000 + b"\nDate: soon\nMessage-ID: <[x>\n"
        b"Content-Type: text/plain; charset*\nSubject: hi\n\nbody",
        {"subject": "hi", "date": None, "message_id": "<[x>", "text": "body"},
    ),
    "a space after the encoding": (b"Content-Transfer-Encoding: base64 \n\naGk=", {"text": "hi"}),
    "a line break in a name": (b"From: =?utf-8?q?a=0Ab?= <a@b.c>\n\n.", {"from": "a@b.c"}),
    "no body": (b"Subject: hi\n", {"subject": "hi", "text": "", "html": None}),
    "a boundary that never comes": (
        b"Content-Type: multipart/mixed; boundary=x\n\nstill here",
        {"text": "still here"},
    ),
    "a huge header": (b"Subject: " + b"a " * 100_000 + b"\n\nbody", {"text": "body"}),
}


@pytest.mark.parametrize("case", CASES)
async def test_the_payload_is_usable(receive, case):
    message, expected = CASES[case]
    payload = (await receive(message)).payload
    assert {key: payload[key] for key in expected} == expected


async def test_a_broken_part_costs_only_itself(receive):
    unknown = b"Content-Type: text/plain; charset=x-none\n\nabc"
    payload = (await receive(multipart(b"mixed", unknown, IMAGE[:-3] + b"!", b"\ngood"))).payload
    assert payload["text"] == "good"
    assert [each["content_type"] for each in payload["attachments"]] == ["text/plain", "image/png"]
    assert base64.b64decode(payload["attachments"][0]["base64"]) == b"abc"
    assert "x-none" in payload["problems"][0] and "Base64" in payload["problems"][1]


async def test_a_long_thread_keeps_whole_ids_and_its_parent(receive):
    message = ("References: " + "\n ".join(IDS) + "\n\n.").encode()
    references = (await receive(message)).payload["references"]
    assert len(references) > 100 and references == IDS[-len(references) :]


async def test_a_forwarded_mail_gives_its_words_and_keeps_its_bytes(receive):
    inner = b"Subject:  inner\nContent-Transfer-Encoding: base64\n\naW5uZXIgdGV4dA=="
    forwarded = b"Content-Type: message/rfc822\n\n" + inner
    notes = b"Content-Disposition: attachment; filename=notes.txt\n\nnotes"
    message = multipart(b"mixed", b"\nsee below", forwarded, notes)
    payload = (await receive(message)).payload
    text = "see below\n\n---- Forwarded message ----\nSubject: inner\n\ninner text"
    contents = [base64.b64decode(each["base64"]) for each in payload["attachments"]]
    assert (payload["text"], contents) == (text, [inner.replace(b"\n", b"\r\n"), b"notes"])
    assert (await receive(message, max_attachment_bytes=0)).payload["text"] == text


@pytest.mark.parametrize(
    ("head", "automatic"),
    [
        ("From: ana@example.com\nAuto-Submitted: No (a person)", False),
        ("From: noreen@example.com\nPrecedence: first-class", False),
        ("Auto-Submitted: auto-replied", True),
        ("Precedence: bulk", True),
        ("List-Unsubscribe: <https://example.com/u>", True),
        ("X-Auto-Response-Suppress: All", True),
        ("Return-Path: <>", True),
        ("From: MAILER-DAEMON (Mail Delivery System)", True),
        ("Content-Type: multipart/report; boundary=b", True),
        ("From: Desk@example.com\nDelivered-To: desk@example.com", True),
    ],
)
async def test_automatic(receive, head, automatic):
    assert (await receive(f"{head}\n\n.".encode())).payload["automatic"] is automatic


async def test_the_mailboxs_own_mail_is_automatic(receive):
    own = await receive(b"From: own@example.com\n\n.", user="own@example.com")
    assert own.payload["automatic"]


async def test_attachments_beyond_the_limit_are_listed_without_content(receive):
    message = multipart(b"mixed", IMAGE, IMAGE, IMAGE)
    attachments = (await receive(message, max_attachment_bytes=9)).payload["attachments"]
    assert [each["base64"] for each in attachments] == ["iVBORw==", "iVBORw==", None]
    assert attachments[2]["size"] == 4


async def test_a_long_message_is_cut_off_and_says_so(receive):
    message = b"Subject: long\r\n\r\n" + b"0123456789\r\n" * 60_000
    payload = (await receive(message, max_message_bytes=27)).payload
    assert payload["text"] == "0123456789"
    assert payload["problems"] == [f"only the first 27 of its {len(message)} bytes were read"]
    payload = (await receive(message)).payload
    assert len(payload["text"]) <= 500_000 and "cut off" in payload["problems"][0]


async def test_too_many_parts_leave_those_that_came_first(receive):
    nested = b"\ndeep"
    for level in range(600):
        nested = multipart(b"mixed", nested, boundary=b"b%d." % level)
    for body in (nested, multipart(b"mixed", *[b"\nx"] * 5000)):
        payload = (await receive(b"Subject: parts\n" + body)).payload
        assert payload["subject"] == "parts"
        assert "cannot read the body" in payload["problems"][0]
    assert payload["text"].count("x") == 500


UNDER_A_CAP = """
import resource, sys
from trio_ambient.integrations.imap.message import read_mail

SIZE = 25 * 2**20
MIXED = b"Content-Type: multipart/mixed; boundary=b%d.\\n\\n--b%d.\\n"
LONG_LINES = (b"x" * 998 + b"\\n") * (SIZE // 1000)
start, rest = {
    "parts": (MIXED % (0, 0), lambda: b"\\nx\\n--b0.\\n" * (SIZE // 9)),
    "depth": (b"", lambda: b"".join(MIXED % (n, n) for n in range(5000)) + LONG_LINES),
    "forwards": (b"Content-Type: message/rfc822\\n\\n" * 5000, lambda: LONG_LINES),
    "lines": (b"\\n", lambda: b"x\\r" * (SIZE // 2)),
    "headers": (b"", lambda: b"a:b\\n" * (SIZE // 4)),
    "words": (b"X: ", lambda: b"=?a " * (SIZE // 4) + b"\\nDate: ?"),
}[sys.argv[1]]
message = b"Subject: big\\n" + start + rest()
resource.setrlimit(resource.RLIMIT_DATA, (500 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30,) * 2)
payload, _ = read_mail(message, 0)
assert payload["subject"] == "big" and payload["problems"], payload["problems"]
assert "MemoryError" not in str(payload["problems"])
"""


@pytest.mark.parametrize("excess", ["parts", "depth", "forwards", "lines", "headers", "words"])
def test_mail_past_the_limits_is_read_under_a_cap_on_memory_and_processor_time(excess):
    subprocess.run([sys.executable, "-c", UNDER_A_CAP, excess], check=True)


@pytest.mark.parametrize("markup", [b"<a ", b"<!--", b"<![x", b"&#9"])
async def test_unfinished_html_blocks_nothing(receive, markup):
    message = b"Content-Type: text/html\n\n<p>hello</p>" + markup * 120_000
    assert (await receive(message)).payload["text"].startswith("hello")
