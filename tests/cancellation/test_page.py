import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_every_test_that_the_page_names_exists():
    page = (ROOT / "docs/cancellation.md").read_text()
    code = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", page))
    assert len(named) > 25
    assert named - set(re.findall(r"def (test_\w+)\(", code)) == set()


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("generator", ["the reader was cancelled", "a short answer\nas a handler: completed"]),
        ("half_done", ["money vanished", "at_step=0", "in a session: sound at"]),
        ("sources", ["leaky: leaked descriptor", "deaf: swallowed Cancelled", "sound: passed"]),
    ],
)
def test_each_mistake_is_shown(example, expected, capsys):
    runpy.run_path(str(ROOT / f"docs/examples/mistakes_{example}.py"))
    printed = capsys.readouterr().out
    assert [text for text in expected if text not in printed] == []
