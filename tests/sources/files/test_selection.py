import os
from pathlib import Path

import pytest

from trio_ambient import FileWatchTrigger

from .helpers import watching, write

FILES = ["a.md", "a.txt", "docs/b.md", "docs/old/c.md", "src/docs/d.md", ".git/e.md"]
TEMPORARY = [
    *("a.md~", ".#a.md", "#a.md#", ".a.md.swp", "~$report.docx", ".~lock.report.odt#", "a.tmp"),
    *("a.pdf.part", "a.pdf.crdownload", "a.pdf.download/a.pdf", ".DS_Store", "a.py___jb_tmp___"),
]


async def reported(root, names, expected_count, *arguments, **options):
    for name in names:
        write(root / name)
    async with watching(root, *arguments, existing=True, settle=0, **options) as watch:
        paths = [(await watch.next()).payload["path"] for _ in range(expected_count)]
    return sorted(Path(path).relative_to(root).as_posix() for path in paths)


@pytest.mark.parametrize(
    ("pattern", "ignore", "expected"),
    [
        ("*", (), FILES),
        ("*.txt", (), ["a.txt"]),
        ("[bc].md", (), ["docs/b.md", "docs/old/c.md"]),
        ("docs/*.md", (), ["docs/b.md"]),
        ("docs/**/*.md", (), ["docs/b.md", "docs/old/c.md"]),
        ("**/docs/*", (), ["docs/b.md", "src/docs/d.md"]),
        ("**/a.*", (), ["a.md", "a.txt"]),
        ("/*.md", (), ["a.md"]),
        ("./*.md", (), ["a.md"]),
        ("*.md", ["docs", ".*/"], ["a.md"]),
        ("*.md", ["/docs", ".git/**"], ["a.md", "src/docs/d.md"]),
        ("*", "*.md", ["a.txt"]),
    ],
)
async def test_patterns_and_ignores(tmp_path, pattern, ignore, expected):
    for name in set(FILES) - set(expected):
        os.utime(write(tmp_path / name), (0, 0))  # older, so it would be reported first
    found = await reported(tmp_path, expected, len(expected), pattern, ignore=ignore)
    assert found == sorted(expected)


async def test_temporary_names_are_ignored_by_default(tmp_path):
    async with watching(tmp_path, ignore=["*.log", "build"]) as watch:
        for name in [*TEMPORARY, "run.log", "build/a", "kept"]:
            write(tmp_path / name)
        assert await watch.changes() == [("created", "kept")]


async def test_temporary_names_can_be_asked_for(tmp_path):
    found = await reported(tmp_path, TEMPORARY, len(TEMPORARY), ignore_temporary=False)
    assert found == sorted(TEMPORARY)
    assert await reported(tmp_path, [], 1, "*.tmp") == ["a.tmp"]


def test_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert FileWatchTrigger("inbox").name == f"files:{tmp_path}/inbox"
    assert FileWatchTrigger("inbox", "*.md").name == f"files:{tmp_path}/inbox/*.md"
    assert FileWatchTrigger("inbox", name="drop").name == "drop"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": ""}, "path is empty"),
        ({"pattern": ""}, "non-empty"),
        ({"pattern": ["*.md"]}, "one str"),
        ({"ignore": [None]}, "non-empty"),
        ({"settle": -1}, "settle"),
        ({"settle": float("nan")}, "settle"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FileWatchTrigger(**{"path": ".", **arguments})


PICTURES = ["a.jpg", "b.png", "C.JPG", "raw/d.jpeg", "Raw/e.png", "{f}.gif", "cafe\u0301.gif"]


@pytest.mark.parametrize(
    ("pattern", "options", "expected"),
    [
        ("*.{jpg,png}", {}, ["a.jpg", "b.png", "Raw/e.png"]),
        ("*.{jp{e,}g,bmp}", {}, ["a.jpg", "raw/d.jpeg"]),
        ("{raw/*,a.*}", {}, ["a.jpg", "raw/d.jpeg"]),
        ("{f}.*", {}, ["{f}.gif"]),
        ("[{,]*", {}, ["{f}.gif"]),
        ("caf\u00e9.*", {}, ["cafe\u0301.gif"]),
        ("*", {"ignore": "*.{png,gif,jpeg}"}, ["a.jpg", "C.JPG"]),
        ("*.jpg", {"case_sensitive": False}, ["a.jpg", "C.JPG"]),
        ("RAW/*", {"case_sensitive": False}, ["raw/d.jpeg", "Raw/e.png"]),
        ("*.png", {"case_sensitive": False, "ignore": "raw"}, ["b.png"]),
    ],
)
async def test_braces_case_and_accents(tmp_path, pattern, options, expected):
    for name in set(PICTURES) - set(expected):
        os.utime(write(tmp_path / name), (0, 0))  # older, so it would be reported first
    assert await reported(tmp_path, expected, len(expected), pattern, **options) == sorted(expected)


@pytest.mark.parametrize("pattern", ["*.{jpg,png", "*.{jpg, png}", "*.{jpg}"])
def test_braces_that_would_miss_files_are_refused(pattern):
    with pytest.raises(ValueError, match="malformed list"):
        FileWatchTrigger(".", pattern)


async def test_a_temporary_name_can_be_asked_for_in_braces_or_as_a_folder(tmp_path):
    names = ["a.md", "a.tmp", "@eaDir/b.jpg"]
    assert await reported(tmp_path, names, 3, "{*.md,*.tmp,@eaDir/*}") == sorted(names)
