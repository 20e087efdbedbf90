"""The commands that look into a store."""

import functools
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs
import click
import trio

from ..errors import AmbientError
from ..events import wire
from ..stores import RunRecord, Store, open_store
from ..stores.queue.records import STATES_BY_STATUS
from .report import describe_event
from .terminal import failure, json_line, json_option, one_line, printable

COMMANDS: list[click.Command] = []


def _store_command(fn: Callable[..., Awaitable[list[str]]]) -> click.Command:
    """Makes a command of ``fn(store, as_json, ...)``, which returns the lines to print."""

    async def with_store(location: str, options: dict[str, Any]) -> list[str]:
        async with open_store(location, create=False) as store:
            return await fn(store, **options)

    @click.command()
    @click.option(
        "--store",
        "location",
        envvar="TRIO_AMBIENT_STORE",
        default="ambient.db",
        show_default=True,
        show_envvar=True,
        help="A SQLite file or a postgresql:// URL.",
    )
    @json_option
    @functools.wraps(fn)
    def command(location: str, **options: Any) -> None:
        try:
            lines = trio.run(with_store, location, options)
        except (AmbientError, ImportError) as error:
            raise failure(error) from error
        for line in lines:
            click.echo(line)

    COMMANDS.append(command)
    return command


def _table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[one_line(str(cell)) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _row(run: RunRecord) -> list[object]:
    error = run.failures[-1].error[:60] if run.failures else ""
    accepted = f"{run.accepted_at.astimezone():%Y-%m-%d %H:%M:%S}"
    trigger = run.trigger
    return [
        run.number,
        run.queue,
        run.status,
        run.attempts,
        accepted,
        trigger.source,
        trigger.id,
        error,
    ]


@_store_command
@click.option("--status", type=click.Choice(list(STATES_BY_STATUS)))
@click.option("--queue")
@click.option("-n", "--limit", type=click.IntRange(1, 10_000), default=50, show_default=True)
async def runs(store: Store, as_json: bool, **choice: Any) -> list[str]:
    """List runs, newest first."""
    found = await store.runs(**choice)
    if as_json:
        return [json_line(attrs.asdict(run)) for run in found]
    heading = ["RUN", "QUEUE", "STATUS", "ATTEMPTS", "ACCEPTED", "SOURCE", "ID", "LAST ERROR"]
    return _table(heading, [_row(run) for run in found])


@_store_command
@click.argument("number", metavar="RUN", type=int)
async def show(store: Store, as_json: bool, number: int) -> list[str]:
    """Show a run with its trigger, attempts, errors and events."""
    run = await store.get_run(number)
    events = await store.events_of(run)
    if as_json:
        natives = [json.loads(wire.dumps(event)) for event in events]
        return [json_line(attrs.asdict(run) | {"events": natives})]
    facts = attrs.asdict(run)
    del facts["failures"]
    facts |= facts.pop("trigger")
    facts["payload"] = json.dumps(run.trigger.payload, ensure_ascii=False)
    return [
        *(one_line(f"{name}: {value}") for name, value in facts.items() if value is not None),
        *(
            printable(
                f"attempt {each.attempt} failed at {each.at}:\n{each.traceback or each.error}"
            )
            for each in run.failures
        ),
        *(printable(f"event {text}") for event in events if (text := describe_event(event))),
    ]


def _dead_letter_options(fn: Callable[..., Awaitable[list[str]]]) -> click.Command:
    fn = click.argument("numbers", metavar="[RUN]...", type=int, nargs=-1)(fn)
    fn = click.option("--all", "every", is_flag=True, help="Every dead letter.")(fn)
    return _store_command(click.option("--queue", help="With --all: only this queue's.")(fn))


async def _dead_letters(
    store: Store, numbers: Sequence[int], every: bool, queue: str | None
) -> list[int]:
    """All are checked before any is touched. Oldest first, so that keys keep their order."""
    if every == bool(numbers):
        raise click.UsageError("name some runs, or pass --all")
    if every:
        return await store.dead_letters(queue=queue)
    found = [await store.get_run(number) for number in set(numbers)]
    for run in found:
        if run.status != "dead":
            raise click.ClickException(f"run {run.number} is {run.status}, not a dead letter")
    return sorted(run.number for run in found)


@_dead_letter_options
async def retry(store: Store, as_json: bool, **choice: Any) -> list[str]:
    """Queue dead letters again, with fresh attempts."""
    lines = []
    for number in await _dead_letters(store, **choice):
        try:
            new = await store.retry(number)
        except AmbientError as error:
            if error.code != "store.already_redelivered":
                raise
            new = None
        text = f"queued again as run {new}" if new else "left: its sender has delivered it again"
        lines.append(
            json_line({"run": number, "queued_as": new}) if as_json else f"run {number} {text}"
        )
    return lines


@_dead_letter_options
async def discard(store: Store, as_json: bool, **choice: Any) -> list[str]:
    """Give up on dead letters."""
    numbers = await _dead_letters(store, **choice)
    for number in numbers:
        await store.discard(number)
    return [json_line({"discarded": n}) if as_json else f"run {n} discarded" for n in numbers]


@_store_command
async def queues(store: Store, as_json: bool) -> list[str]:
    """Show each queue's depth, totals and oldest age."""
    found = [
        {"queue": name} | attrs.asdict(stats) for name, stats in (await store.queues()).items()
    ]
    if as_json:
        return [json_line(record) for record in found]
    for record in found:
        age = record["oldest_age"]
        record["oldest_age"] = "" if age is None else f"{age:.0f} s"
    heading = [name.upper() for name in ("queue", *STATES_BY_STATUS, "oldest")]
    return _table(heading, [list(record.values()) for record in found])


@_store_command
@click.argument("session_id", metavar="SESSION")
@click.option("--app", "app_name", help="Needed only if several apps have this session.")
@click.option("--user", "user_id", help="Needed only if several users have this session.")
@click.option("--dialect", default="native", help="Or adk-python, adk-kotlin or gemini-rs.")
async def export(
    store: Store, as_json: bool, session_id: str, dialect: str, **owner: str | None
) -> list[str]:
    """Print a session's events as JSON lines."""
    found = await store.find_sessions(session_id, **owner)
    if not found:
        raise click.ClickException(one_line(f"there is no session {session_id!r}"))
    if len(found) > 1:
        owners = ", ".join(f"--app {each.app_name!r} --user {each.user_id!r}" for each in found)
        raise click.ClickException(one_line(f"choose one of: {owners}"))
    return [json_line(json.loads(wire.dumps(event, dialect))) for event in found[0].events]
