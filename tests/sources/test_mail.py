import logging
import traceback
from functools import partial

import pytest
import trio

from tests.harness import until
from tests.postgres import free_port
from trio_ambient.testing import check_event_source, sweep_cancellation

from .helpers import Collector, SharedCursor, Storage, collecting, start_error
from .servers import PASSWORD, UNICODE_PASSWORD, UNICODE_USER

pytest.importorskip("imapclient", reason="needs the extra: pip install '.[imap]'")

from trio_ambient.integrations.imap import MailSource

MONDAY, TUESDAY, WEDNESDAY = (1_700_000_000 + day * 86_400 for day in range(3))


def mail(subject):
    return f"Subject: {subject}\r\n\r\nhello\r\n".encode()


def subjects(got):
    return [payload["subject"] for payload in got.payloads]


class Mailbox:
    def __init__(self, dovecot):
        self.dovecot, self.user = dovecot, dovecot.new_name()

    def source(self, host="127.0.0.1", password=PASSWORD, **options):
        options = {"port": self.dovecot.port, "tls": False} | options
        return MailSource(host, self.user, password, **options)

    async def send(self, *subjects, **options):
        append = partial(self.dovecot.append, self.user, *map(mail, subjects), **options)
        await trio.to_thread.run_sync(append)

    async def run(self, *commands):
        def run():
            with self.dovecot.client(self.user) as client:
                return [getattr(client, name)(*arguments) for name, *arguments in commands][-1]

        return await trio.to_thread.run_sync(run)


@pytest.fixture
def box(dovecot):
    return Mailbox(dovecot)


@pytest.mark.parametrize("tls", [False, True])
def test_the_source_contract(dovecot, box, tls):
    trio.run(box.send, "a", "b")
    options = {"port": dovecot.tls_port, "tls": dovecot.trusting_context()} if tls else {}
    report = check_event_source(
        lambda: box.source(existing=True, cursor=SharedCursor(), **options),
        seeds=[0],
        max_points=25,
    )
    assert report.points > 12


def test_a_cancel_at_any_step_loses_nothing(box):
    trio.run(box.send, "a", "b")

    async def scenario(cancellable):
        source, got = box.source(existing=True, cursor=SharedCursor()), Collector(room=99)

        async def read_all():
            async def deliver(trigger, *, commit):
                await got.deliver(trigger)
                if trigger.payload["subject"] == "b":
                    scope.cancel()

            with trio.CancelScope() as scope:
                await source.run(deliver)

        with cancellable:
            await read_all()
        await read_all()
        assert list(dict(zip(got.ids, subjects(got), strict=True)).values()) == ["a", "b"]

    assert sweep_cancellation(scenario, seeds=[0], max_points=25).points > 12


@pytest.mark.parametrize("tls", [False, True])
async def test_a_cancel_interrupts_a_server_that_says_nothing(tls):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    source = MailSource("127.0.0.1", "u", PASSWORD, port=listener.socket.getsockname()[1], tls=tls)
    threads = trio.to_thread.current_default_thread_limiter()
    async with listener, trio.open_nursery() as nursery:
        nursery.start_soon(source.run, None)
        connection = await listener.accept()
        await until(lambda: threads.borrowed_tokens)
        nursery.cancel_scope.cancel()
        deadline = trio.current_time() + 30  # half of the time that a reply is given
    await connection.aclose()
    assert trio.current_time() < deadline and not threads.borrowed_tokens


async def test_new_mail_wakes_it_and_stays_unread(box):
    await box.send("old")
    source = box.source()
    async with collecting(source) as got:
        await box.send("a", "a")
        await until(lambda: subjects(got) == ["a", "a"])
        await box.send("b")
        await until(lambda: subjects(got) == ["a", "a", "b"])
        await source.flush()
    assert len(set(got.ids)) == 3
    assert (got.triggers[0].source, got.triggers[0].principal) == (source.name, None)
    assert await box.run(["select"], ["search", None, "UNSEEN"]) == ("OK", [b"1 2 3 4"])
    await box.send("while stopped")
    async with collecting(source) as got:
        await until(lambda: subjects(got) == ["while stopped"])


@pytest.mark.parametrize("earlier", [[], ["old"]])
async def test_mail_that_comes_just_before_the_wait_does_not_sit_it_out(box, earlier, monkeypatch):
    monkeypatch.setattr("trio_ambient.integrations.imap.folder._LONGEST_WAIT", 3600)

    class SendsOnRead(SharedCursor):
        to_send = ()

        async def read(self):  # by now the folder has been examined
            if subjects := self.to_send:
                self.to_send = ()
                await box.send(*subjects)
            return await super().read()

    await box.send(*earlier)
    async with collecting(box.source(cursor=(cursor := SendsOnRead()))) as got:
        cursor.to_send = ["a"]
        await until(lambda: subjects(got) == ["a"])


async def test_the_starting_point_is_stored_before_it_has_started(box):
    await box.send("old")
    storage = Storage()
    (first := box.source(name="inbox")).use_store(storage)
    async with collecting(first):
        assert storage.cursor("inbox").value["uid"] == 1
    await box.send("new")
    (second := box.source(name="inbox")).use_store(storage)
    async with collecting(second) as got:
        await until(lambda: subjects(got) == ["new"])


async def test_a_message_that_is_deleted_while_it_waits_is_logged(box, caplog):
    await box.send("a", "deleted", "c")
    async with collecting(box.source(existing=True), room=0) as got:
        await until(lambda: got.waiting)
        await box.run(["select"], ["store", "2", "+FLAGS", r"\Deleted"], ["expunge"])
        got.room = 9
        await until(lambda: subjects(got) == ["a", "c"])
    assert "message 2 was deleted" in caplog.text


async def test_a_backlog_longer_than_one_search_comes_in_order(box, monkeypatch):
    monkeypatch.setattr("trio_ambient.integrations.imap.folder._UIDS_PER_SEARCH", 3)
    await box.send(*"abcdefgh")
    async with collecting(box.source(existing=True)) as got:
        await until(lambda: subjects(got) == list("abcdefgh"))


@pytest.mark.parametrize(
    ("rebuilt", "expected"),
    [
        ([("a", MONDAY), ("b", TUESDAY), ("c", TUESDAY), ("d", TUESDAY)], ["d"]),
        ([("a", MONDAY), ("d", WEDNESDAY)], ["d"]),
        ([("d", TUESDAY)], ["d"]),
        ([("d", WEDNESDAY), ("c", TUESDAY)], ["d", "c"]),
        ([("a", MONDAY)], []),
        ([], []),
    ],
)
async def test_a_changed_uidvalidity_loses_no_new_mail(box, rebuilt, expected, caplog):
    folder, cursor = '"Entw&APw-rfe 1"', SharedCursor()
    await box.run(["create", folder])
    await box.send("a", folder=folder, received=MONDAY)
    await box.send("b", "c", folder=folder, received=TUESDAY)
    source = box.source(folder="Entwürfe 1", existing=True, cursor=cursor)
    async with collecting(source) as before:
        await until(lambda: cursor.value["uid"] == 3)
    old = cursor.value["uidvalidity"]
    await box.run(["delete", folder], ["create", folder])
    for subject, received in rebuilt:
        await box.send(subject, folder=folder, received=received)
    async with collecting(source) as got:
        await until(lambda: cursor.value["uidvalidity"] != old)
        await box.send("last", folder=folder)
        await until(lambda: "last" in subjects(got))
    assert subjects(got) == [*expected, "last"]
    assert not set(got.ids) & set(before.ids)
    assert "UIDVALIDITY changed" in caplog.text


async def test_one_replica_reads_and_another_carries_on_from_its_cursor(box):
    cursor = SharedCursor()
    async with collecting(box.source(cursor=cursor)) as first:
        async with collecting(box.source(cursor=cursor)) as second:
            await box.send("a")
            await until(lambda: cursor.value["uid"] == 1)
            cursor.lose_hold()
            await box.send("b")
            await until(lambda: cursor.value["uid"] == 2)
    assert (subjects(first), subjects(second)) == (["a"], ["b"])


async def test_it_reconnects_and_logs_no_password(dovecot, box, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("SSL_CERT_FILE", str(dovecot.ca_file))
    source = box.source(port=dovecot.tls_port, tls=True, cursor=SharedCursor())
    async with collecting(source) as got:
        await until(lambda: "idling" in caplog.text)
        await trio.to_thread.run_sync(dovecot.kill)
        try:
            await until(lambda: "imap.unavailable" in caplog.text)
        finally:
            await trio.to_thread.run_sync(dovecot.start)
        await box.send("a")
        await until(lambda: subjects(got) == ["a"])
    assert PASSWORD not in f"{caplog.text} {source!r} {vars(source)} {source.cursor.value}"


async def test_a_message_that_the_server_cannot_send_blocks_nothing(dovecot, box, monkeypatch):
    monkeypatch.setattr("trio_ambient.integrations.imap._FETCH_ATTEMPTS", 2)
    await box.send("unreadable")
    [file] = (dovecot.folder / "mail" / box.user).glob("[nc][eu][wr]/*")
    file.chmod(0)
    await box.send("b")
    async with collecting(box.source(existing=True)) as got:
        await until(lambda: subjects(got) == ["", "b"])
    assert got.payloads[0]["problems"] == ["the server could not send this message"]
    assert got.payloads[0]["uid"] == 1


async def test_starttls(dovecot, box):
    await box.send("a")
    source = box.source(starttls=True, tls=dovecot.trusting_context(), existing=True)
    async with collecting(source) as got:
        await until(lambda: subjects(got) == ["a"])
    error = await start_error(box.source(starttls=True, tls=True))
    assert "certificate verify failed" in error.message


async def test_each_connection_gets_a_fresh_token(box, caplog):
    caplog.set_level(logging.DEBUG)
    tokens = [PASSWORD, "an expired token", PASSWORD]

    async def token():
        return tokens.pop(0)

    await box.send("a")
    async with collecting(box.source(password=None, token=token, existing=True)) as got:
        await until(lambda: subjects(got) == ["a"])
    assert not tokens and "imap.refused" in caplog.text
    assert "an expired token" not in caplog.text and "dXNlcj" not in caplog.text  # "user="


@pytest.mark.parametrize("user", ["Support Desk", 'say"hi"', "CORP\\ana"])
async def test_a_users_name_is_quoted(dovecot, user):
    cursor = SharedCursor()
    options = {"port": dovecot.port, "tls": False, "cursor": cursor}
    async with collecting(MailSource("127.0.0.1", user, PASSWORD, **options)):
        assert (dovecot.folder / "mail" / user.lower()).is_dir()


async def test_a_password_need_not_be_ascii(dovecot, caplog):
    caplog.set_level(logging.DEBUG)
    cursor = SharedCursor()
    options = {"port": dovecot.port, "tls": False, "cursor": cursor}
    async with collecting(MailSource("127.0.0.1", UNICODE_USER, UNICODE_PASSWORD, **options)):
        assert cursor.value["uid"] == 0
    assert "AHVuaWNvZGUA" not in caplog.text  # how the credentials begin in base64


async def test_set_up_errors_name_the_cause_and_not_the_password(dovecot, box):
    tls = {"port": dovecot.tls_port, "tls": dovecot.trusting_context()}
    await (foreign := SharedCursor()).write(17)
    for options, code, cause in [
        ({"password": f"wrong {PASSWORD}"}, "imap.refused", "Authentication failed"),
        ({"folder": "Nowhere"}, "imap.refused", "Mailbox doesn't exist"),
        ({"port": free_port()}, "imap.unavailable", "refused"),
        (tls | {"tls": True}, "imap.unavailable", "certificate verify failed"),
        (tls | {"host": "localhost"}, "imap.unavailable", "Hostname mismatch"),
        ({"cursor": foreign}, "imap.bad_cursor", "other than a mail position"),
    ]:
        error = await start_error(box.source(**options))
        assert error.code == code and cause in error.message
        assert PASSWORD not in "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    "mistake",
    [{"password": None}, {"port": "993"}, {"tls": None}, {"token": "t"}, {"max_message_bytes": 0}],
    ids=str,
)
def test_a_bad_argument_is_named(mistake):
    with pytest.raises((TypeError, ValueError), match=next(iter(mistake))):
        MailSource(**{"host": "127.0.0.1", "user": "u", "password": "p"} | mistake)
