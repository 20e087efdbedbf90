"""What a watch remembers in a store."""

import sqlite3
import sys
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path

import pytest
import trio

from tests.harness import until
from tests.queues import serving
from trio_ambient import AmbientAgent, FileWatchTrigger, open_store

from .helpers import watching, write

MARKERS = count()


@asynccontextmanager
async def running(root, location, **options):
    """Gives a function that gives the changes since its last call."""
    seen = []

    async def note(trigger):
        path = Path(trigger.payload["path"]).relative_to(root)
        seen.append((trigger.payload["event"], path.as_posix()))
        if path.name == "fails":
            raise ValueError

    async def changes():
        await trio.sleep(0.02)  # so that the marker has the latest modification time
        (marker := root / f"marker{next(MARKERS)}").touch()
        await until(lambda: ("created", marker.name) in seen)
        found, seen[:] = sorted(each for each in seen if each[1] != marker.name), []
        return found

    root.mkdir(exist_ok=True)
    source = FileWatchTrigger(root, **{"settle": 0.05} | options)
    ambient = AmbientAgent.from_handler(note, source, store=location, max_concurrent_triggers=1)
    async with serving(ambient):
        yield changes
        await ambient.drain()


async def test_what_changed_during_a_stop_is_reported_once(location, tmp_path):
    root, odd = tmp_path / "inbox", "long/" * 60 + "caf\udce9"
    for name in "same", "edited", "removed":
        write(root / name)
    async with running(root, location, polling=True) as changes:
        assert await changes() == []  # a first start, as after an upgrade, reports nothing old
        write(root / "fails"), write(root / odd)
        assert await changes() == [("created", "fails"), ("created", odd)]
    async with running(root, location, polling=True, settle=3600):
        write(root / "settling")
    write(root / "new"), write(root / "edited", "other"), (root / "removed").unlink()
    async with running(root, location, polling=True, existing=True) as changes:
        assert await changes() == [
            *(("created", "new"), ("created", "settling")),
            *(("deleted", "removed"), ("modified", "edited")),
        ]
    async with running(root, location, polling=True) as changes:
        assert await changes() == []


@pytest.mark.parametrize("existing", [False, True])
async def test_a_watch_with_a_new_pattern_goes_on_where_it_was(location, tmp_path, existing):
    root = tmp_path / "inbox"
    async with running(root, location, pattern="{*.csv,marker*}") as changes:
        write(root / "monday.csv"), write(root / "old.xlsx")
        assert await changes() == [("created", "monday.csv")]
    write(root / "meanwhile.csv")
    async with running(root, location, existing=existing) as changes:
        assert (
            await changes()
            == [("created", "meanwhile.csv"), ("created", "old.xlsx")][: 1 + existing]
        )


async def test_an_upgrade_repeats_no_file_whose_run_has_expired(location, tmp_path, caplog):
    root, ahead = tmp_path / "inbox", timedelta()
    write(root / "old")
    await trio.sleep(0.02)  # file times move in steps
    async with open_store(location, clock=lambda: datetime.now(UTC) + ahead) as store:
        async with running(root, store, existing=True, name="w") as changes:
            assert await changes() == [("created", "old")]
        # What release 0.2 leaves: no record of files, and runs only for those of the last week.
        await store._database.run(lambda tx: tx.run("DELETE FROM ambient_seen"))
        expire = "UPDATE ambient_run_triggers SET id = 'expired' WHERE run = 1"
        await store._database.run(lambda tx: tx.run(expire))
        await trio.sleep(0.02)
        write(root / "new")
        ahead = timedelta(days=8)
        async with running(root, store, existing=True, name="w") as changes:
            assert await changes() == [("created", "new")]
    assert "files that last changed before" in caplog.text


async def test_a_folder_that_leaves_and_returns_across_restarts(tmp_path):
    root, store = tmp_path / "inbox", tmp_path / "ambient.db"
    here, away = write(root / "sub/a").parent, tmp_path / "away"
    for event in "created", "deleted", "created", "deleted":
        async with running(root, store, existing=True) as changes:
            assert await changes() == [(event, "sub/a")]
        here, away = here.rename(away), here


async def test_a_change_of_what_is_ignored_is_no_change_of_files(tmp_path):
    root, store = tmp_path / "inbox", tmp_path / "ambient.db"
    write(root / "first/a"), write(root / "second/b")
    async with running(root, store, ignore="first"):
        pass
    write(root / "new")
    async with running(root, store, ignore="second") as changes:
        assert await changes() == [("created", "new")]


async def test_the_stores_own_files_are_not_reported(tmp_path):
    async with running(tmp_path, tmp_path / "ambient.db", existing=True) as changes:
        write(tmp_path / "note")
        assert await changes() == [("created", "note")]
    async with running(tmp_path, tmp_path / "ambient.db") as changes:
        (tmp_path / "note").unlink()
        assert await changes() == [("deleted", "note")]
    with closing(sqlite3.connect(tmp_path / "ambient.db")) as database:
        assert not database.execute("SELECT * FROM ambient_seen WHERE key LIKE '%.db%'").fetchall()


async def test_a_restart_and_a_change_write_only_the_rows_of_that_change(tmp_path):
    root, store = tmp_path / "inbox", tmp_path / "ambient.db"
    for number in range(2500):  # more than one page of rows
        write(root / str(number))
    async with running(root, store):
        pass
    with closing(sqlite3.connect(store)) as database:
        database.execute("CREATE TABLE writes (key)")
        for verb, row in ("INSERT", "new"), ("UPDATE", "new"), ("DELETE", "old"):
            note = f"INSERT INTO writes VALUES ({row}.key)"
            when = f"AFTER {verb} ON ambient_seen"
            database.execute(f"CREATE TRIGGER on_{verb} {when} BEGIN {note}; END")
        async with running(root, store) as changes:
            write(root / "7", "other")
            assert await changes() == [("modified", "7")]
        # The file's version, the id of the version before, and the marker.
        assert database.execute("SELECT count(*) FROM writes").fetchone() == (3,)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who has a file open")
async def test_a_file_is_held_back_while_its_writer_has_it_open(tmp_path, monkeypatch):
    async with watching(tmp_path) as watch:
        with (tmp_path / "pay.csv").open("w", buffering=1) as writer:
            writer.write("ana,10\n")
            with write(tmp_path / "read").open():
                assert await watch.changes() == [("created", "read")]
            writer.write("bo,20\n")
        assert (await watch.next()).payload["size"] == 13
        monkeypatch.setattr("trio_ambient.sources.files.tracker.WRITER_WAIT_SECONDS", 0.1)
        with (tmp_path / "never closed").open("w"):
            assert (await watch.next()).payload["path"].endswith("never closed")
