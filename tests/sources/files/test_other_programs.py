"""What transfers, sync programs, operating systems and Kubernetes do to a folder."""

import os
import shutil

import pytest

from trio_ambient.sources.files import notifications

from .helpers import watching, write

both_ways = pytest.mark.parametrize("polling", [False, True], ids=["notified", "polling"])

LEFTOVERS = [
    *(".sales.csv.Ab3xYz", ".sales.csv.qwerty", ".README.x81KpA", ".~tmp~/sales.csv"),
    *("a.csv.filepart", ".pureftpd-upload.5f3a.15.1c2.9ab", ".in.a.csv.", "a.csv._COPYING_"),
    *("a.csv_.gstmp", ".azDownload-1f0e-a.csv", "a.iso.!qB", "a.mp4.part-Frag12", "a.mp4.ytdl"),
    *(".syncthing.a.csv.tmp", ".stversions/a.csv", "a.csv.!sync", ".a.csv.~5d1c09e2"),
    *(".dropbox.cache/a.csv", ".tmp.driveupload/4411", ".a.csv.icloud", "sync.ffs_lock"),
    *(
        "._scan.pdf",
        "__MACOSX/scan.pdf",
        "Icon\r",
        ".Trashes/501/a.pdf",
        "a.xlsx.sb-1a2b3c4d-Qw3rTy/a",
    ),
    *("Thumbs.db", "Desktop.ini", "a.pdf:Zone.Identifier", "$RECYCLE.BIN/a.pdf", "~WRL0001.TMP"),
    *(".nfs000000000189806400000085", ".fuse_hidden0000001a00000001", ".Trash-1000/files/a.pdf"),
    *("@eaDir/a.jpg/SYNOPHOTO_THUMB_M.jpg", "stock.laccdb"),
]
LOOKALIKES = [
    ".env",
    ".env.sample",
    ".eslintrc.json",
    "sales.Ab3xYz",
    "_scan.pdf",
    "a.log.20300101",
]


async def test_leftovers_are_ignored_and_documents_that_resemble_them_are_not(tmp_path):
    for name in LEFTOVERS + LOOKALIKES:
        write(tmp_path / name)
    async with watching(tmp_path, existing=True) as watch:
        assert sorted(await watch.changes()) == sorted(("created", name) for name in LOOKALIKES)


async def test_a_stalled_rsync_is_one_creation(tmp_path):
    async with watching(tmp_path) as watch:
        partial = write(tmp_path / ".sales.csv.Ab3xYz")
        assert await watch.changes() == []
        partial.rename(tmp_path / "sales.csv")
        assert await watch.changes() == [("created", "sales.csv")]


@both_ways
@pytest.mark.parametrize("partial", ["report.pdf.part", "report.Xk3_9a-z.pdf.part"])
async def test_firefoxs_empty_placeholder_is_not_reported(tmp_path, polling, partial):
    async with watching(tmp_path, polling=polling) as watch:
        write(tmp_path / partial)
        write(tmp_path / "report.pdf", "")
        assert await watch.changes() == []
        (tmp_path / partial).replace(tmp_path / "report.pdf")
        assert await watch.changes() == [("created", "report.pdf")]


async def test_a_whole_file_beside_an_abandoned_download_is_reported(tmp_path):
    async with watching(tmp_path) as watch:
        write(tmp_path / "report.pdf.part")
        write(tmp_path / "report.pdf")
        assert await watch.changes() == [("created", "report.pdf")]


@both_ways
async def test_a_file_that_aria2_is_filling_is_reported_when_it_ends(tmp_path, polling):
    async with watching(tmp_path, polling=polling) as watch:
        control = write(tmp_path / "disk.iso.aria2")
        write(tmp_path / "disk.iso")
        assert await watch.changes() == []
        control.unlink()
        assert await watch.changes() == [("created", "disk.iso")]


def update_volume(root, version, names):
    """The steps by which the kubelet updates a ConfigMap volume."""
    data, folder = root / "..data", f"..2030_01_02_03_04_0{version}.1234567"
    old = data.resolve() if data.exists() else None
    for name in names:
        os.utime(write(root / folder / name, f"version {version}"), (version, version))
    (root / "..data_tmp").symlink_to(folder)
    (root / "..data_tmp").replace(data)
    visible = {name.partition("/")[0] for name in names}
    for name in visible:
        if not (root / name).is_symlink():
            (root / name).symlink_to(f"..data/{name}")
    if old is not None:
        for name in {path.name for path in old.iterdir()} - visible:
            (root / name).unlink()
        shutil.rmtree(old)


@both_ways
async def test_a_configmap_update_is_one_change_for_each_file(tmp_path, polling):
    update_volume(tmp_path, 1, ["app.yaml", "rules/a.yaml", "old.yaml"])
    async with watching(tmp_path, settle=0.1, polling=polling) as watch:
        update_volume(tmp_path, 2, ["app.yaml", "rules/a.yaml", "new.yaml"])
        payloads = [(await watch.next()).payload for _ in range(4)]
        assert sorted((each["event"], each["path"]) for each in payloads) == [
            ("created", str(tmp_path / "new.yaml")),
            ("deleted", str(tmp_path / "old.yaml")),
            ("modified", str(tmp_path / "app.yaml")),
            ("modified", str(tmp_path / "rules/a.yaml")),
        ]
        assert await watch.changes() == []


async def test_without_inotify_no_native_poller_spins(tmp_path, monkeypatch, caplog):
    delays = []

    def fall_back_to_polling(paths, debug, _, delay, *rest, real=notifications.RustNotify):
        delays.append(delay)
        return real(paths, debug, True, delay, *rest)

    monkeypatch.setattr(notifications, "RustNotify", fall_back_to_polling)
    async with watching(tmp_path) as watch:
        write(tmp_path / "a")
        assert await watch.changes() == [("created", "a")]
    assert min(delays) >= 100
    assert "no file notifications" in caplog.text
