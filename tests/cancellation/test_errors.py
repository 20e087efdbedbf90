import socket
import time

import pytest
import trio
import trio.testing

from trio_ambient import AmbientAgent, AmbientError, ChannelSource, FileWatchTrigger, WebhookTrigger

from .helpers import Fuse, assert_all_accounted_for, assert_port_is_free


def ambient_with(*sources, handler=None, **options):
    async def idle(trigger, agent):
        await trio.sleep_forever()

    return AmbientAgent(None, sources, handler=handler or idle, **options)


def one_trigger():
    send, receive = trio.open_memory_channel(1)
    with send:
        send.send_nowait("job")
    return ChannelSource("host", receive)


async def test_a_lone_error_leaves_run_and_subscribe_unwrapped():
    fuse = Fuse()
    fuse.blow.set()
    with pytest.raises(RuntimeError, match="fuse blew"):
        await ambient_with(Fuse("sound"), fuse).run()
    with pytest.raises(RuntimeError, match="fuse blew"):
        async with fuse.subscribe():
            await trio.sleep_forever()
    with pytest.raises(KeyError):
        async with Fuse().subscribe():
            raise KeyError("the body's own")


async def test_a_failed_start_frees_what_had_started(tmp_path, nursery):
    ports = []

    class NotesPort(Fuse):
        async def run(self, deliver, *, task_status):
            ports.append(webhook.port)
            await super().run(deliver, task_status=task_status)

    webhook = WebhookTrigger(0, "/hook")
    ambient = ambient_with(webhook, NotesPort(), FileWatchTrigger(tmp_path / "missing"))
    with pytest.raises(AmbientError, match="missing"):
        await nursery.start(ambient.run)
    assert_port_is_free(ports[0])


async def test_leaving_subscribe_by_an_error_frees_the_port():
    webhook = WebhookTrigger(0, "/hook")
    with pytest.raises(KeyError), socket.socket() as idle_client:
        async with webhook.subscribe():
            port = webhook.port
            idle_client.connect(("127.0.0.1", port))
            await trio.testing.wait_all_tasks_blocked(0.01)
            raise KeyError
    assert_port_is_free(port)


@pytest.mark.parametrize("stop", ["cancel", "drain", "deadline"])
async def test_a_sources_error_during_shutdown_is_raised(stop, autojump_clock):
    ambient = ambient_with(Fuse(on_exit=OSError("could not close")))

    async def stop_soon(scope):
        await trio.sleep(1)
        scope.cancel() if stop == "cancel" else ambient.request_drain(30 if stop == "drain" else 0)

    async with trio.open_nursery() as nursery:
        with pytest.raises(OSError, match="could not close"), trio.CancelScope() as scope:
            nursery.start_soon(stop_soon, scope)
            await ambient.run()


async def test_several_errors_leave_together():
    def kinds(group):
        return {kind for kind in (RuntimeError, OSError, KeyError) if group.subgroup(kind)}

    fuse = Fuse()
    fuse.blow.set()
    with pytest.raises(ExceptionGroup) as caught:
        await ambient_with(Fuse("other", on_exit=OSError()), fuse).run()
    assert kinds(caught.value) == {RuntimeError, OSError}
    with pytest.raises(ExceptionGroup) as caught:
        async with Fuse(on_exit=OSError()).subscribe():
            raise KeyError
    assert kinds(caught.value) == {KeyError, OSError}


@pytest.mark.parametrize("stop", ["cancel", "timeout"])
@pytest.mark.parametrize("in_child_task", [False, True])
async def test_a_runs_error_during_shutdown_is_logged_and_counted(
    stop, in_child_task, autojump_clock, caplog
):
    async def work():
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("could not roll back")

    async def handler(trigger, agent):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work if in_child_task else trio.sleep_forever)
            await (trio.sleep_forever if in_child_task else work)()

    ambient = ambient_with(one_trigger(), handler=handler, timeout=1 if stop == "timeout" else None)
    with trio.move_on_after(2):
        await ambient.run()
    assert ambient.statistics().failed == 1
    assert_all_accounted_for(ambient.statistics())
    assert "could not roll back" in caplog.text


async def test_ctrl_c_inside_a_handler_stops_everything_and_leaves_unwrapped():
    async def handler(trigger, agent):
        ports.append(webhook.port)
        raise KeyboardInterrupt

    webhook, ports = WebhookTrigger(0, "/hook"), []
    ambient = ambient_with(webhook, one_trigger(), handler=handler)
    with pytest.raises(KeyboardInterrupt):
        await ambient.run()
    assert ambient.statistics().cancelled == 1
    assert_port_is_free(ports[0])


async def test_a_shielded_handler_outlasts_every_deadline(autojump_clock):
    async def handler(trigger, agent):
        with trio.move_on_after(60, shield=True):
            await trio.sleep_forever()

    with trio.move_on_after(2):
        await ambient_with(one_trigger(), handler=handler, timeout=1).run()
    assert trio.current_time() == 60


async def test_a_handler_that_blocks_the_thread_outlasts_its_timeout():
    async def handler(trigger, agent):
        time.sleep(0.15)  # noqa: ASYNC251 - the mistake under test

    ambient = ambient_with(one_trigger(), handler=handler, timeout=0.1)
    await ambient.run()
    assert ambient.statistics().completed == 1
