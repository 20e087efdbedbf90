"""Makes console.png from the running example: ``python -m docs.screenshot``. Needs Chromium."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.console.chromium import open_chromium

DOCS = Path(__file__).resolve().parent


def main():
    command = [sys.executable, "-m", "trio_ambient", "run", DOCS / "examples/alerts.py", "--json"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([*command, "--console-port=0"], cwd=folder, stdout=subprocess.PIPE) as app,
    ):
        try:
            lines = (line for line in map(json.loads, app.stdout) if "url" in line)
            _, console = next(lines), next(lines)["url"]
            with open_chromium() as browser:
                size = {"width": 1100, "height": 830}
                page = browser.new_page(viewport=size, device_scale_factor=1.5)
                page.goto(f"{console}/runs?key=payments&status=suspended")
                page.locator("tr", has_text="Waiting for a person").locator(".id").click()
                page.screenshot(path=DOCS / "console.png")
        finally:
            app.kill()


if __name__ == "__main__":
    main()
