"""Notifications take real time, so these tests use the real clock and a short ``settle``."""

from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path

import trio

from trio_ambient import FileWatchTrigger


class Watching:
    def __init__(self, root, triggers):
        self.root, self.triggers, self._markers = root, triggers, count()

    async def next(self):
        with trio.fail_after(10):
            return await self.triggers.receive()

    async def changes(self):
        """Everything reported so far: a marker file written now settles after all of it."""
        await trio.sleep(0.02)  # so that the marker has the latest modification time
        marker = self.root / f"marker{next(self._markers)}.md"
        marker.touch()
        found = []
        while (payload := (await self.next()).payload)["path"] != str(marker):
            found.append(
                (payload["event"], Path(payload["path"]).relative_to(self.root).as_posix())
            )
        return found


@asynccontextmanager
async def watching(root, pattern="*", *, settle=0.05, **options):
    async with FileWatchTrigger(root, pattern, settle=settle, **options).subscribe() as triggers:
        yield Watching(root, triggers)


def write(path, text="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path
