import errno
import os
import shutil

import pytest
import trio

from trio_ambient import AmbientAgent, AmbientError, FileWatchTrigger
from trio_ambient.sources.files import notifications

from .helpers import watching, write

both_ways = pytest.mark.parametrize("polling", [False, True], ids=["notified", "polling"])


@both_ways
async def test_a_files_life(tmp_path, polling):
    path = tmp_path / "a.md"
    async with watching(tmp_path, polling=polling) as watch:
        write(path, "12345")
        os.utime(path, (0, 1_893_456_000.25))
        trigger = await watch.next()
        assert (trigger.source, trigger.principal) == (f"files:{tmp_path}", None)
        assert trigger.payload == {
            "event": "created",
            "path": str(path),
            "size": 5,
            "modified_at": "2030-01-01T00:00:00.250000+00:00",
        }
        write(path, "54321")
        os.utime(path, (0, 1_893_456_000.25))  # as `cp -p` would: same size, same time
        assert (await watch.next()).payload["event"] == "modified"
        path.unlink()
        gone = {"event": "deleted", "path": str(path), "size": None, "modified_at": None}
        assert (await watch.next()).payload == gone


@both_ways
async def test_a_slow_write_is_one_trigger_once_it_is_whole(tmp_path, polling, mock_clock):
    mock_clock.rate = 3
    async with watching(tmp_path, settle=1, polling=polling) as watch:
        with (tmp_path / "big").open("wb", buffering=0) as file:
            for _ in range(10):
                file.write(bytes(1024))
                await trio.sleep(0.2)
        assert (await watch.next()).payload["size"] == 10_240
        assert await watch.changes() == []


@both_ways
async def test_saving_by_rename_is_a_modification(tmp_path, polling):
    target = write(tmp_path / "a.md")
    async with watching(tmp_path, polling=polling) as watch:
        for text in ("one", "two"):
            write(tmp_path / "tmpk3x9", text).replace(target)
            assert await watch.changes() == [("modified", "a.md")]


async def test_saving_by_moving_the_old_file_aside_is_a_modification(tmp_path):
    target = write(tmp_path / "a.md")
    async with watching(tmp_path, settle=0.3) as watch:
        target.rename(tmp_path / "a.md~")
        await trio.sleep(0.08)
        write(target, "new")
        assert await watch.changes() == [("modified", "a.md")]


async def test_a_download_is_one_creation(tmp_path):
    async with watching(tmp_path) as watch:
        partial = write(tmp_path / "report.pdf.crdownload")
        assert await watch.changes() == []
        partial.rename(tmp_path / "report.pdf")
        assert await watch.changes() == [("created", "report.pdf")]


async def test_reading_a_file_or_a_short_lived_one_is_no_change(tmp_path):
    old = write(tmp_path / "old")
    async with watching(tmp_path, settle=0.3) as watch:
        old.read_text()
        brief = write(tmp_path / "4913")
        await trio.sleep(0.08)
        brief.unlink()
        assert await watch.changes() == []


async def test_folders_made_moved_in_and_moved_out(tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    write(tmp_path / "batch/deep/b")
    async with watching(root) as watch:
        write(root / "x/y/z/a")
        assert (await watch.next()).payload["path"] == str(root / "x/y/z/a")
        (tmp_path / "batch").rename(root / "batch")
        assert (await watch.next()).payload["path"] == str(root / "batch/deep/b")
        write(root / "batch/deep/b", "longer text")
        assert await watch.changes() == [("modified", "batch/deep/b")]
        (root / "x").rename(tmp_path / "x")
        assert (await watch.next()).payload["event"] == "deleted"


async def test_5000_files_at_once_while_runs_are_slow(tmp_path, nursery):
    seen, written = [], trio.Event()

    async def handler(trigger, agent):
        await written.wait()
        seen.append(trigger.payload["path"])
        if len(seen) == 5000:
            ambient.request_drain()

    def drop_files():
        for n in range(5000):
            (tmp_path / str(n)).write_bytes(b"x")

    source = FileWatchTrigger(tmp_path, settle=0.2)
    ambient = AmbientAgent(None, source, handler=handler, max_pending=8)
    outputs = ambient.take_output(8192)
    await nursery.start(ambient.run)
    await trio.to_thread.run_sync(drop_files)
    written.set()
    with trio.fail_after(60):
        assert len([output async for output in outputs]) == len(set(seen)) == 5000


async def test_a_file_that_changes_while_the_queue_is_full_settles_again(tmp_path, nursery):
    sizes, blocked, done = [], trio.Event(), trio.Event()

    async def deliver(trigger):
        sizes.append(trigger.payload["size"])
        if len(sizes) == 1:
            blocked.set()
            await trio.sleep(0.1)
        else:
            done.set()

    write(tmp_path / "a", "1")
    write(tmp_path / "b", "22")
    await nursery.start(FileWatchTrigger(tmp_path, settle=0, existing=True).run, deliver)
    await blocked.wait()
    write(tmp_path / "b", "333")
    await done.wait()
    assert sizes == [1, 3]


@both_ways
@pytest.mark.parametrize("how", ["deleted", "moved"])
async def test_losing_the_folder_is_an_error_that_names_it(tmp_path, polling, how):
    root = write(tmp_path / "inbox/a").parent
    with pytest.raises(AmbientError, match="inbox") as caught:
        async with watching(root, polling=polling) as watch:
            shutil.rmtree(root) if how == "deleted" else root.rename(tmp_path / "elsewhere")
            await watch.next()
    assert caught.value.code == "agent.ambient.watch_lost"


async def test_a_folder_deleted_and_made_again_does_not_go_silent(tmp_path):
    root = tmp_path / "inbox"
    root.mkdir()
    with pytest.raises(AmbientError, match="inbox"):
        async with watching(root) as watch:
            root.rmdir()
            root.mkdir()
            await watch.next()


@pytest.mark.parametrize(("name", "message"), [("missing", "No such"), ("file", "its folder")])
async def test_only_a_folder_can_be_watched(tmp_path, name, message):
    write(tmp_path / "file")
    with pytest.raises(AmbientError, match=f"{name}.*{message}") as caught:
        async with watching(tmp_path / name):
            pytest.fail("subscribed")
    assert caught.value.code == "agent.ambient.watch_failed"


async def test_an_unreadable_folder_is_logged_and_its_files_are_not_deleted(
    tmp_path, monkeypatch, caplog
):
    def scandir(path, real=os.scandir):
        if os.fspath(path).endswith("private"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path)

    write(tmp_path / "private/a")
    async with watching(tmp_path, polling=True) as watch:
        monkeypatch.setattr(os, "scandir", scandir)  # permissions do not bind a test run as root
        assert await watch.changes() == await watch.changes() == []
    assert caplog.text.count("private") == 1


async def test_it_polls_when_the_system_has_no_watches_left(tmp_path, monkeypatch, caplog):
    def refuse(*arguments):
        raise OSError("OS file watch limit reached")

    monkeypatch.setattr(notifications, "RustNotify", refuse)
    async with watching(tmp_path) as watch:
        write(tmp_path / "a")
        assert await watch.changes() == [("created", "a")]
    assert "watch limit reached" in caplog.text


async def test_a_change_with_no_notification_is_found_by_a_scan(tmp_path, mock_clock):
    mock_clock.rate = 1
    target = write(tmp_path / "outside")
    (tmp_path / "root").mkdir()
    (tmp_path / "root/link").symlink_to(target)
    async with watching(tmp_path / "root") as watch:
        write(target, "longer text")
        mock_clock.jump(30)
        assert (await watch.next()).payload["event"] == "modified"


async def test_awkward_names(tmp_path):
    names = ["caf\u00e9 [1].md", "line\nbreak", "back\\slash", os.fsdecode(b"latin\xe9")]
    async with watching(tmp_path) as watch:
        for name in names:
            write(tmp_path / name)
        assert sorted(await watch.changes()) == sorted(("created", name) for name in names)


async def test_only_regular_files_count_and_links_to_folders_are_not_followed(tmp_path):
    write(tmp_path / "outside/a")
    (tmp_path / "real").mkdir()
    root = tmp_path / "root"
    root.symlink_to("real")
    (root / "folder").symlink_to(tmp_path / "outside")
    async with watching(root, existing=True) as watch:
        os.mkfifo(root / "pipe")
        (root / "loop").symlink_to("loop")
        (root / "link").symlink_to(tmp_path / "outside/a")
        write(tmp_path / "outside/b")
        assert await watch.changes() == [("created", "link")]


async def test_watches_leave_the_shared_threads_free(tmp_path, nursery):
    trio.to_thread.current_default_thread_limiter().total_tokens = 2
    send, receive = trio.open_memory_channel(0)
    with trio.fail_after(10):
        for n in range(6):
            await nursery.start(FileWatchTrigger(tmp_path, settle=0, name=str(n)).run, send.send)
        await trio.to_thread.run_sync(write, tmp_path / "a")
        assert len({(await receive.receive()).source for _ in range(6)}) == 6
