"""The console is an admin page: who it answers, what it lets through, and how it stops."""

import logging
import socket
from functools import partial

import httpx
import pytest
import trio

import trio_ambient as ta
from trio_ambient.console import Console

from .scene import MARKUP, TOKEN, client_of, mounted, open_scene


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"host": "console.example"}, 403),
        ({"host": "127.0.0.1.example"}, 403),
        ({"host": "[broken"}, 403),
        ({"x-forwarded-for": "192.0.2.1"}, 403),
    ],
)
async def test_without_a_token_only_this_machine_is_answered(headers, status):
    async with trio.open_nursery() as nursery:
        async with client_of(await nursery.start(Console().serve, 0)) as client:
            for path in ("/", "/metrics"):
                assert (await client.get(path, headers=headers)).status_code == status
        nursery.cancel_scope.cancel()


async def test_a_remote_client_of_a_mounted_console_cannot_pose_as_local():
    transport = httpx.ASGITransport(Console(), client=("192.0.2.1", 5))
    async with client_of("http://localhost", transport=transport) as client:
        assert (await client.get("/")).status_code == 403


async def test_another_host_needs_a_token():
    with pytest.raises(ta.AmbientError, match=r"console\.needs_token"):
        await Console().serve(0, host="0.0.0.0")
    with pytest.raises(ValueError, match="at least 16 characters"):
        Console(token="7")


async def test_a_token_is_needed_everywhere_and_is_never_shown(caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "trio_ambient")
    async with open_scene(token=TOKEN) as scene:
        client, dead = scene.client, await scene.job("dead", fail="no")
        for wrong in ({}, {"authorization": "Bearer x"}, {"cookie": "trio_ambient_console=9.0"}):
            for path in ("/", "/metrics", "/tasks?token=sesame", f"/runs/{dead}"):
                assert (await client.get(path, headers=wrong)).status_code == 401
            assert (await client.post(f"/runs/{dead}", headers=wrong)).status_code == 401
        right = {"authorization": f"Bearer {TOKEN}", "host": "console.example"}
        assert (await client.get("/metrics", headers=right)).status_code == 200

        form, odd_path = {"token": TOKEN}, f"{scene.url}//console.example/%5Cx?a=1"
        reply = await client.post(odd_path, data=form, follow_redirects=False)
        assert reply.headers["location"] == "/console.example/%5Cx?a=1"
        assert "HttpOnly" in reply.headers["set-cookie"]
        assert (await client.get("/")).status_code == 200
        monkeypatch.setattr("trio_ambient.console.access.SIGNED_IN_SECONDS", -1)
        assert (await client.post("/", data=form)).status_code == 401
    assert "sesame" not in caplog.text + repr(vars(scene.console))


async def test_wrong_tokens_are_logged_and_then_refused_for_a_minute(caplog, mock_clock):
    mock_clock.rate = 1
    right = {"authorization": f"Bearer {TOKEN}"}
    async with mounted(console := Console(token=TOKEN)) as guesser, mounted(console) as signed_in:
        await signed_in.post("/", data={"token": TOKEN})
        replies = [await guesser.post("/", data={"token": f"guess {n}"}) for n in range(12)]
        assert [reply.status_code for reply in replies] == [401] * 10 + [429] * 2
        assert caplog.text.count("a wrong console token came from 127.0.0.1") == 10
        assert "guess" not in caplog.text
        assert (await guesser.get("/", headers=right)).headers["retry-after"] == "60"
        assert (await signed_in.get("/")).status_code == 200
        mock_clock.jump(61)
        assert (await guesser.get("/", headers=right)).status_code == 200


async def test_a_link_cannot_make_up_a_notice():
    async with mounted(Console()) as client:
        page = await client.get("/", params={"notice": "All is well", "proof": "\xe9"})
        assert (page.status_code, "All is well" in page.text) == (200, False)


@pytest.mark.parametrize(
    ("options", "headers"),
    [
        ({"read_only": True}, {}),
        ({}, {"sec-fetch-site": "cross-site"}),
        ({}, {"sec-fetch-site": "same-site"}),
        ({}, {"origin": "http://127.0.0.1:1"}),
        ({}, {"origin": "null"}),
    ],
)
async def test_no_change_is_made_from_another_site_or_when_read_only(options, headers):
    async with open_scene(**options) as scene:
        dead, approval = await scene.job("dead", fail="no"), await scene.refund()
        await scene.jobs.schedules.add("nightly", "0 0 1 1 *")
        form = {"run": f"{dead} 1", "decision": "approve", "queue": "jobs", "payload": "{}"}
        form |= {"do": "cancel"}
        for path in (
            f"/runs/{dead}",
            f"/runs/{approval.run_id}",
            "/dead-letters/discard",
            f"/approvals/{approval.id}",
            "/schedules?of=jobs&name=nightly",
            "/submit",
        ):
            assert (await scene.client.post(path, data=form, headers=headers)).status_code == 403
            page = await scene.client.get(path)
            assert not options or 'method="post"' not in page.text
        assert [run.status for run in (await scene.jobs.inspector.find_runs()).runs] == ["dead"]
        assert await scene.support.approvals() == [approval]
        assert not (await scene.jobs.schedules.list())[0].paused


async def test_what_senders_wrote_stays_text_and_is_cut(location_or_none):
    odd = MARKUP + "\u202e\ud800\0"
    async with open_scene(location_or_none) as scene:
        dead = await scene.job("dead", fail=odd, key=odd, tenant=odd, long="x" * 9000 + "THE END")
        await scene.job("suspended", ask=odd)
        await scene.jobs.schedules.add(MARKUP, "0 0 1 1 *")
        approvals = [*await scene.jobs.approvals(), await scene.refund(odd)]
        paths = ["/", "/runs", f"/runs/{dead}", "/approvals", "/schedules"]
        paths += ["/dead-letters/retry?all=1", *(f"/approvals/{each.id}" for each in approvals)]
        for path in paths:
            page = await scene.client.get(path)
            assert page.status_code == 200, path
            assert "&lt;script&gt;" in page.text, path
            assert not any(raw in page.text for raw in ("<script>", "\u202e", "\0", "THE END"))
            assert "default-src 'none'" in page.headers["content-security-policy"]
        assert f'"/runs/{dead}?full=1"' in (await scene.client.get(f"/runs/{dead}")).text
        assert "THE END" in (await scene.client.get(f"/runs/{dead}?full=1")).text


async def test_the_tree_shows_what_holds_a_drain_and_no_variables():
    async with open_scene() as scene:
        held = await scene.job("running", hold="a secret")
        scene.jobs.request_drain()
        page = (await scene.client.get("/tasks")).text
        holding = page.partition('id="runs"')[2].partition("</section>")[0]
        assert held in holding
        assert "Scene.hold" in holding
        assert "a secret" not in page


async def test_clients_that_do_not_read_hold_up_no_run_and_no_stop():
    async with open_scene() as scene, trio.open_nursery() as nursery:
        large = await scene.job("completed", give="x" * 4_000_000)
        url = await nursery.start(scene.console.serve, 0)
        port = int(url.rpartition(":")[2])
        with pytest.raises(ta.AmbientError, match=r"cannot listen .*console\.bind_failed"):
            await nursery.start(partial(scene.console.serve, port))
        clients = [await trio.open_tcp_stream("127.0.0.1", port) for _ in range(2)]
        ask = f"GET /runs/{large}?full=1 HTTP/1.1\r\nhost: localhost\r\n\r\n"
        await clients[0].send_all(ask.encode())
        assert await clients[0].receive_some(12) == b"HTTP/1.1 200"
        await clients[1].send_all(b"GET / HT")
        await scene.job("completed")
        assert (await scene.client.get("/runs")).status_code == 200
        nursery.cancel_scope.cancel()
        socket.create_server(("127.0.0.1", port)).close()  # free before any task has unwound
        for client in clients:
            client.socket.close()
