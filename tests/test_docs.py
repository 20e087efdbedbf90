"""The docs' code runs, their links lead somewhere, and the API reference is complete."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import trio_ambient

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.mark.parametrize("page", [page for page in PAGES if code_in(page)], ids=lambda p: p.name)
def test_the_code_of_each_page_runs(page, tmp_path):
    (script := tmp_path / "page.py").write_text(code_in(page))
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    if missing := re.search(r"needs the '\w+' extra", done.stderr):
        pytest.skip(missing[0])
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    assert [n for n in trio_ambient.__all__ if not re.search(rf"\b{n}\b", reference)] == []
