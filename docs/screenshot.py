"""Makes console.png from the running example: ``python -m docs.screenshot``. Needs Chromium."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from tests.console.chromium import open_chromium

DOCS = Path(__file__).resolve().parent
SERVICES = ["api", "cache", "db", "mail", "search", "web"]
WAVES = [1, 2, 4, 6, 3, 1, 2, 5]
SECONDS_APART = 30  # the width of one of the chart's bars


def send_alerts(url):
    with httpx.Client(trust_env=False) as client:
        for wave, size in enumerate(WAVES):
            time.sleep(SECONDS_APART if wave else 0)
            for service in SERVICES[:size] * 3:
                client.post(url, json={"service": service, "text": "slow"}).raise_for_status()
        client.post(url, json={"service": "db", "severity": "critical", "text": "disk full"})
        client.post(url, json={"service": "payments", "text": "slow"})
        client.put(url)


def main():
    command = [sys.executable, "-m", "trio_ambient", "run", DOCS / "examples/alerts.py", "--json"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([*command, "--console-port=0"], cwd=folder, stdout=subprocess.PIPE) as app,
    ):
        try:
            lines = (line for line in map(json.loads, app.stdout) if "url" in line)
            webhook, console = next(lines)["url"], next(lines)["url"]
            send_alerts(webhook)
            with open_chromium() as browser:
                size = {"width": 1100, "height": 610}
                page = browser.new_page(viewport=size, device_scale_factor=1.5)
                page.goto(console)
                page.get_by_text("disk full").wait_for()
                page.screenshot(path=DOCS / "console.png")
        finally:
            app.kill()


if __name__ == "__main__":
    main()
