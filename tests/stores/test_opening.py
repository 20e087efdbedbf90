import os
import sqlite3
import traceback
from contextlib import closing
from pathlib import Path

import pytest
import trio

from tests.postgres import PASSWORD, free_port
from trio_ambient import AmbientError, open_store


async def refusal(location, **options):
    with pytest.raises(AmbientError) as raised:
        async with open_store(location, **options):
            pass
    return raised.value


def execute(path, sql):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()


@pytest.mark.parametrize("kind", ["text", "another program's", "newer"])
async def test_a_foreign_or_newer_file_is_refused_by_name_and_left_untouched(tmp_path, kind):
    path = tmp_path / "mine.db"
    if kind == "text":
        path.write_text("shopping list\n" * 100)
    elif kind == "newer":
        async with open_store(path):
            assert execute(path, "PRAGMA journal_mode") == [("wal",)]
        execute(path, "PRAGMA user_version = 999")
    else:
        execute(path, "CREATE TABLE notes (text)")
    before = path.read_bytes()
    error = await refusal(path)
    assert error.code == ("store.newer_schema" if kind == "newer" else "store.foreign")
    assert str(path) in str(error)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


async def test_a_newer_postgres_schema_is_refused(cluster):
    import psycopg

    async with open_store(url := cluster.new_database()):
        with psycopg.connect(url) as connection:
            connection.execute("UPDATE ambient_schema SET version = 999")
    assert (await refusal(url)).code == "store.newer_schema"


async def test_a_missing_store_or_folder_is_named(location, tmp_path):
    assert (await refusal(location, create=False)).code == "store.not_found"
    assert not list(tmp_path.iterdir())
    assert "nowhere" in str(await refusal(tmp_path / "nowhere" / "a.db"))


async def test_many_may_create_a_store_at_once(location):
    async def first_start(number):
        async with open_store(location) as store:
            await store.sessions.create("app", "u", str(number))

    async with trio.open_nursery() as nursery:
        for number in range(6):
            nursery.start_soon(first_start, number)
    async with open_store(location) as store:
        assert len(await store.sessions.list("app", "u")) == 6


async def test_the_body_s_error_leaves_unwrapped_and_the_store_is_then_closed(location):
    with pytest.raises(KeyError):
        async with open_store(location) as store:
            raise KeyError
    with pytest.raises(AmbientError, match="closed"):
        await store.runs()


async def test_no_password_reaches_an_error_or_a_repr(cluster):
    here, closed = f"127.0.0.1:{cluster.port}", f"127.0.0.1:{free_port()}"
    for url in [
        f"postgresql://ambient:wrong-{PASSWORD}@{here}/postgres",
        f"postgresql://ambient:{PASSWORD}@{closed}/postgres",
        f"postgresql://ambient:a@{PASSWORD}@{here}/postgres",
        f"postgresql://127.0.0.1:{PASSWORD}/a@{here}/postgres",
        f"postgresql://ambient:{PASSWORD}%zz@{here}/postgres",
        f"mysql://ambient:{PASSWORD}@{here}/postgres",
        Path(cluster.url()),
    ]:
        assert PASSWORD not in "".join(traceback.format_exception(await refusal(url)))
    async with open_store(cluster.new_database()) as store:
        assert PASSWORD not in repr((store, store.queue("q"), store.sessions))


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions")
async def test_a_new_sqlite_store_is_private_and_fully_synced(tmp_path):
    path, umask = tmp_path / "new.db", os.umask(0o022)
    try:
        async with open_store(path) as store:
            assert [each.stat().st_mode & 0o777 for each in tmp_path.iterdir()] == [0o600] * 3
            assert await store._database.read(lambda tx: tx.value("PRAGMA fullfsync")) == 1
    finally:
        os.umask(umask)
    path.chmod(0o660)  # its owner shares it with a group
    async with open_store(path):
        assert path.stat().st_mode & 0o777 == 0o660
