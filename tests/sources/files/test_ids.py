import hashlib
import os

from .helpers import watching, write


async def id_after_restart(root):
    async with watching(root, existing=True) as watch:
        return (await watch.next()).id


async def test_existing_files_are_reported_only_if_asked_oldest_first(tmp_path):
    for age, name in enumerate(["b", "sub/c", "a"]):
        os.utime(write(tmp_path / name), (0, 1000 - age))
    async with watching(tmp_path, existing=True) as watch:
        assert await watch.changes() == [("created", "a"), ("created", "sub/c"), ("created", "b")]
    (tmp_path / "marker0.md").unlink()
    async with watching(tmp_path) as watch:
        assert await watch.changes() == []


async def test_a_handled_file_has_the_same_id_after_a_restart(tmp_path):
    for text, event in [("first", "created"), ("second", "modified")]:
        async with watching(tmp_path) as watch:
            write(tmp_path / "a", text)
            trigger = await watch.next()
        assert trigger.payload["event"] == event
        assert await id_after_restart(tmp_path) == trigger.id


async def test_every_real_change_has_a_new_id(tmp_path):
    root, away = tmp_path / "root", tmp_path / "away"
    root.mkdir()
    path = root / "sub/a"

    def create():
        os.utime(write(path), (0, 0))

    steps = [
        *(create, create, path.unlink, create),
        *(lambda: path.rename(away), lambda: away.rename(path)),
        *(lambda: path.parent.rename(away), lambda: away.rename(path.parent)) * 2,
    ]
    ids = set()
    async with watching(root) as watch:
        for step in steps:
            step()
            ids.add((await watch.next()).id)
    assert len(ids) == len(steps)
    assert await id_after_restart(root) in ids


async def test_a_file_moved_away_and_back_while_stopped_has_a_new_id(tmp_path):
    path = write(tmp_path / "root/a")
    before = await id_after_restart(path.parent)
    path.rename(tmp_path / "away").rename(path)
    assert await id_after_restart(path.parent) != before


async def test_two_names_for_one_file_have_different_ids(tmp_path):
    (tmp_path / "b").hardlink_to(write(tmp_path / "a"))
    async with watching(tmp_path, existing=True) as watch:
        assert (await watch.next()).id != (await watch.next()).id


async def test_the_recipe_for_ids_is_kept(tmp_path):
    """Stores remember ids, so a new recipe would make an upgrade handle every file again."""
    status = write(tmp_path / "sub/a").stat()
    facts = ["sub/a", status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino]
    digest = hashlib.sha256("\0".join(map(str, facts)).encode()).hexdigest()
    assert await id_after_restart(tmp_path) == digest[:32]
