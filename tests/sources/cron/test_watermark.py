import os
from datetime import datetime, timedelta

import pytest
import trio

from trio_ambient import AmbientError, CronTrigger, FileTickWatermark, MissedTickPolicy
from trio_ambient.testing import MockWallClock

from .helpers import at


def nightly(path, now):
    return CronTrigger(
        "0 3 * * *",
        missed_tick_policy=MissedTickPolicy.COALESCE_ONE,
        watermark=FileTickWatermark(path),
        clock=MockWallClock(now),
    )


async def test_the_file_is_one_rfc_3339_time(tmp_path):
    watermark = FileTickWatermark(tmp_path / "new" / "sweep.tick")
    assert await watermark.read() is None
    await watermark.write(at("2030-01-01T03:00+01:00"))
    assert watermark.path.read_text() == "2030-01-01T02:00:00+00:00\n"
    assert await watermark.read() == at("2030-01-01T02:00Z")
    assert list(watermark.path.parent.iterdir()) == [watermark.path]


@pytest.mark.parametrize(
    "content",
    [b"2030-01-01T02:00:00.000000000Z", b"\xef\xbb\xbf2030-01-01 03:00:00+01:00\r\n"],
)
async def test_it_reads_times_as_other_programs_write_them(tmp_path, content):
    (tmp_path / "tick").write_bytes(content)
    assert await FileTickWatermark(tmp_path / "tick").read() == at("2030-01-01T02:00Z")


@pytest.mark.parametrize("content", [b"", b"soon", b"2030-01-01T02:00:00", b"\xff\x00", None])
async def test_an_unreadable_file_fails_on_subscribing_and_is_left_alone(tmp_path, content):
    path = tmp_path / "sweep.tick"
    path.mkdir() if content is None else path.write_bytes(content)
    with pytest.raises(AmbientError, match=r"sweep\.tick") as caught:
        async with nightly(path, "2030-01-01T18:00Z").subscribe():
            pytest.fail("subscribed")
    assert caught.value.code == "agent.ambient.watermark_unreadable"
    assert content is None or path.read_bytes() == content


async def test_started_at_18_stopped_and_started_at_8(tmp_path):
    async with nightly(tmp_path / "tick", "2030-01-01T18:00Z").subscribe():
        assert (tmp_path / "tick").read_text().startswith("2030-01-01T18:00")
    async with nightly(tmp_path / "tick", "2030-01-02T08:00Z").subscribe() as triggers:
        assert (await triggers.receive()).payload["scheduled_for"] == "2030-01-02T03:00:00+00:00"


async def test_the_new_cursor_is_synced_before_it_replaces_the_old(tmp_path, monkeypatch):
    watermark, seen = FileTickWatermark(tmp_path / "tick"), []
    await watermark.write(at("2030-01-01T00:00Z"))
    monkeypatch.setattr(
        os, "fsync", lambda _: seen.append([p.read_text()[:4] for p in sorted(tmp_path.iterdir())])
    )
    await watermark.write(at("2031-01-01T00:00Z"))
    assert seen == [["2031", "2030"], ["2031"]]


async def test_a_failed_write_keeps_the_old_cursor_and_leaves_no_litter(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    watermark = FileTickWatermark(tmp_path / "tick")
    await watermark.write(at("2030-01-01T00:00Z"))
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(AmbientError, match=r"tick.*No space") as caught:
        await watermark.write(at("2031-01-01T00:00Z"))
    assert caught.value.code == "agent.ambient.watermark_write_failed"
    assert await watermark.read() == at("2030-01-01T00:00Z")
    assert list(tmp_path.iterdir()) == [watermark.path]


async def test_writers_at_once_never_show_a_reader_half_a_file(tmp_path):
    cursors = [at("2030-01-01T00:00Z") + timedelta(days=n) for n in range(20)]

    async def write_and_read(cursor):
        watermark = FileTickWatermark(tmp_path / "tick")
        await watermark.write(cursor)
        assert await watermark.read() in cursors

    async with trio.open_nursery() as nursery:
        for cursor in cursors:
            nursery.start_soon(write_and_read, cursor)


async def test_a_cursor_needs_a_zone(tmp_path):
    with pytest.raises(ValueError, match="time zone"):
        await FileTickWatermark(tmp_path / "tick").write(datetime(2030, 1, 1))
