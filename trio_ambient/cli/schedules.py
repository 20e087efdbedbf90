"""``trio-ambient schedules`` and ``cron``."""

import itertools
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

import attrs
import click

from ..errors import AmbientError
from ..sources.cron import CronTrigger, MissedTickPolicy, Schedule
from ..sources.cron.schedules import schedule_not_found
from ..stores import Store
from .store_command import json_value, store_command, table
from .terminal import failure, json_line, json_option, one_line


@click.group()
def schedules() -> None:
    """See and change a queue's schedules. Its workers follow at once."""


def _subcommand(fn: Callable[..., Awaitable[list[str]]]) -> None:
    """Gives nothing back, since a command found in this module would become a top-level one."""
    schedules.add_command(store_command(fn), fn.__name__.removeprefix("_"))


@_subcommand
@click.argument("queue")
async def _list(store: Store, as_json: bool, queue: str) -> list[str]:
    """List the schedules of QUEUE."""
    found = await store.queue(queue).schedules.list()
    if as_json:
        return [json_line(_as_dict(each)) for each in found]
    rows = [
        (
            each.name,
            each.expression,
            each.timezone,
            each.missed_tick_policy.value,
            each.next_tick.isoformat() if each.next_tick else "paused",
        )
        for each in found
    ]
    return table(("name", "expression", "timezone", "missed ticks", "next tick"), rows)


@_subcommand
@click.argument("queue")
@click.argument("name")
@click.argument("expression")
@click.option("--timezone", default="UTC", show_default=True, help="Such as Europe/Madrid.")
@click.option(
    "--payload",
    default="null",
    callback=lambda _, __, text: json_value(text),
    metavar="JSON",
    help="Each tick carries it as `data`.",
)
@click.option(
    "--missed-tick-policy",
    type=click.Choice([policy.value for policy in MissedTickPolicy]),
    default=MissedTickPolicy.SKIP.value,
    show_default=True,
)
async def _add(
    store: Store, as_json: bool, queue: str, name: str, expression: str, **options: Any
) -> list[str]:
    """Add a schedule to QUEUE, or replace the one with this NAME."""
    await store.queue(queue).schedules.add(name, expression, **options)
    return _done(name, "added", as_json)


@_subcommand
@click.argument("queue")
@click.argument("name")
async def _pause(store: Store, as_json: bool, queue: str, name: str) -> list[str]:
    """Stop a schedule's ticks, and keep it."""
    await store.queue(queue).schedules.pause(name)
    return _done(name, "paused", as_json)


@_subcommand
@click.argument("queue")
@click.argument("name")
async def _resume(store: Store, as_json: bool, queue: str, name: str) -> list[str]:
    """Undo a pause. Its ticks are not made up for."""
    await store.queue(queue).schedules.resume(name)
    return _done(name, "resumed", as_json)


@_subcommand
@click.argument("queue")
@click.argument("name")
async def _remove(store: Store, as_json: bool, queue: str, name: str) -> list[str]:
    """Delete a schedule. Runs that it has queued are left alone."""
    if not await store.queue(queue).schedules.remove(name):
        raise schedule_not_found(name)
    return _done(name, "removed", as_json)


def _done(name: str, what: str, as_json: bool) -> list[str]:
    return [json_line({"schedule": name, what: True}) if as_json else one_line(f"{name} {what}")]


def _as_dict(schedule: Schedule) -> dict[str, Any]:
    return attrs.asdict(schedule) | {"missed_tick_policy": schedule.missed_tick_policy.value}


@click.command()
@click.argument("expression")
@click.option("--timezone", default="UTC", show_default=True, help="Such as Europe/Madrid.")
@click.option("-n", "--count", type=click.IntRange(1, 10_000), default=5, show_default=True)
@json_option
def cron(expression: str, timezone: str, count: int, as_json: bool) -> None:
    """Print the next ticks of a cron EXPRESSION."""
    try:
        trigger = CronTrigger(expression, timezone=timezone)
    except (AmbientError, ValueError) as error:
        raise failure(error) from error
    for tick in itertools.islice(trigger.ticks_after(datetime.now(UTC)), count):
        click.echo(json_line({"tick": tick}) if as_json else f"{tick.isoformat()} {tick:%A}")
