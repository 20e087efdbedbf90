"""``trio-ambient erase``."""

from typing import Any

import attrs
import click

from ..stores import Store
from .store_command import store_command
from .terminal import json_line


@store_command
@click.option("--tenant")
@click.option("--user", "--user-id", "user_id")
@click.option("--session", "--session-id", "session_id")
@click.option("--key")
@click.option("--queue", help="Only in this queue, and in its agent's sessions.")
async def erase(store: Store, as_json: bool, **match: Any) -> list[str]:
    """Cancel and delete, for good, the runs and sessions that match every option given."""
    erased = await store.erase(**match)
    if as_json:
        return [json_line(attrs.asdict(erased))]
    left = f"runs that no worker has seen: {erased.unchecked}. The next deletes those that match"
    kept = f"signals that open runs may still need: {erased.signals_left}. Erase again later"
    unknown = f"dead letters whose owner is unknown: {erased.unlabelled}. Discard any that match"
    return [
        f"runs: {erased.runs}",
        f"sessions: {erased.sessions}",
        *[left] * bool(erased.unchecked),
        *[kept] * bool(erased.signals_left),
        *[unknown] * bool(erased.unlabelled),
    ]
