"""The commands for a store's runs: submitting, signalling, listing, cancelling and retrying."""

import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from datetime import datetime
from typing import Any

import attrs
import click
import trio

from ..errors import AmbientError
from ..events import wire
from ..queue.flow import Tenants
from ..queue.records import RunRecord, Step
from ..queue.states import STATES_BY_STATUS
from ..stores import Store
from ..usage import Usage
from .report import describe_event
from .store_command import json_value, run_reference, store_command, table
from .terminal import json_line, one_line, printable

_LEFT = {
    "store.already_redelivered": "its sender has delivered it again",
    "store.is_child": "it is a child, which its root's retry runs again",
}
_CHILDREN_SHOWN = 50
_VALUE_WIDTH = 100


def _table_of(runs: Sequence[RunRecord]) -> list[str]:
    heading = ["RUN", "QUEUE", "STATUS", "ATTEMPTS", "ACCEPTED", "SOURCE", "ID"]
    heading += ["RUN ID", "WAITING", "LAST ERROR"]
    return table(heading, [_row(run) for run in runs])


def _local(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def _row(run: RunRecord) -> list[object]:
    error = run.failures[-1].error if run.failures else ""
    if run.status == "completed" and run.note:  # its result was not kept
        error = run.note
    sources = dict.fromkeys(trigger.source for trigger in run.triggers)
    return [
        run.number,
        run.queue,
        run.status,
        run.attempts,
        _local(run.accepted_at),
        ",".join(sources),
        run.trigger.id,
        run.id,
        run.waiting_for or "",
        error[:60],
    ]


@store_command
@click.option("--status", type=click.Choice(list(STATES_BY_STATUS)))
@click.option("--queue")
@click.option("--parent", type=run_reference, metavar="RUN", help="Only this run's children.")
@click.option("-n", "--limit", type=click.IntRange(1, 10_000), default=50, show_default=True)
async def runs(
    store: Store, as_json: bool, parent: int | str | None, limit: int, **choice: Any
) -> list[str]:
    """List runs, newest first."""
    choice["parent_id"] = None if parent is None else (await store.get_run(parent)).id
    found: list[RunRecord] = []
    before = None
    while len(found) < limit:  # with several filters, a page may be short
        page = await store.find_runs(
            **choice, before=before, limit=limit - len(found), brief=not as_json
        )
        found += page.runs
        if (before := page.older) is None:
            break
    return [json_line(attrs.asdict(run)) for run in found] if as_json else _table_of(found)


@store_command
@click.argument("number", metavar="RUN", type=run_reference)
async def show(store: Store, as_json: bool, number: int | str) -> list[str]:
    """Show a run, by its id or number, with its trigger, errors, events, steps and children."""
    run = await store.get_run(number)
    events, steps = await store.events_of(run), await store.handle(run.id).steps()
    children = await store.find_runs(parent_id=run.id, limit=_CHILDREN_SHOWN, brief=not as_json)
    if as_json:
        more = {
            "events": [json.loads(wire.dumps(event)) for event in events],
            "steps": [attrs.asdict(step) for step in steps],
            "children": [attrs.asdict(child) for child in children.runs],
        }
        return [json_line(attrs.asdict(run) | more)]
    heading = ["STEP", "KIND", "STATUS", "STARTED", "TOOK", "DETAIL"]
    rest = f"These are the newest {_CHILDREN_SHOWN}. For more: runs --parent {run.number} -n 10000"
    return [
        *(
            one_line(f"{name}: {value}")
            for name, value in _facts(run, bool(events))
            if value is not None
        ),
        *(
            printable(
                f"attempt {each.attempt} failed at {each.at}:\n{each.traceback or each.error}"
            )
            for each in run.failures
        ),
        *(printable(f"event {text}") for event in events if (text := describe_event(event))),
        *(["", *table(heading, [_step_row(step) for step in steps])] if steps else []),
        *(["", "children:", *_table_of(children.runs)] if children.runs else []),
        *([rest] if children.older else []),
    ]


def _step_row(step: Step) -> list[object]:
    took = step.finished_at and f"{(step.finished_at - step.started_at).total_seconds():.3f} s"
    name = f"{step.name} (in {step.scope})" if step.scope else step.name
    return [name, step.kind, step.status, _local(step.started_at), took or "", _detail(step)]


def _detail(step: Step) -> str:
    if step.error:
        return step.error
    if step.status == "waiting":
        details = [
            step.signals and f"for {' or '.join(map(repr, step.signals))}",
            step.child_ids and f"for its children ({len(step.child_ids):,} started)",
            step.until and f"until {_local(step.until)}",
        ]
        return " ".join(each for each in details if isinstance(each, str))
    if step.value is None:
        return "timed out" if (step.kind, step.status) == ("signal", "completed") else ""
    value = json.dumps(step.value, ensure_ascii=False)
    return value if len(value) <= _VALUE_WIDTH else f"{value[:_VALUE_WIDTH]}..."


def _facts(run: RunRecord, has_session: bool) -> Iterator[tuple[str, object]]:
    facts = attrs.asdict(run, recurse=False)
    del facts["failures"], facts["trigger"], facts["triggers"], facts["not_undone"]
    yield "run", facts.pop("id")
    yield from (
        facts
        | {
            "session_id": run.session_id if has_session else None,  # a handler has none
            "result": None if run.result is None else json.dumps(run.result, ensure_ascii=False),
            "usage": None if run.usage == Usage() else attrs.asdict(run.usage),
        }
    ).items()
    yield from (("not_undone", why) for why in run.not_undone)
    for trigger in run.triggers:
        payload = json.dumps(trigger.payload, ensure_ascii=False)
        yield from (attrs.asdict(trigger, recurse=False) | {"payload": payload}).items()


def _dead_letter_options(fn: Callable[..., Awaitable[list[str]]]) -> click.Command:
    fn = click.argument("numbers", metavar="[RUN]...", type=run_reference, nargs=-1)(fn)
    fn = click.option("--all", "every", is_flag=True, help="Every dead letter.")(fn)
    return store_command(click.option("--queue", help="With --all: only this queue's.")(fn))


async def _dead_letters(
    store: Store, numbers: Sequence[int | str], every: bool, queue: str | None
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
    return sorted({run.number for run in found})


@_dead_letter_options
async def retry(store: Store, as_json: bool, **choice: Any) -> list[str]:
    """Queue dead letters again, with fresh attempts."""
    lines = []
    for number in await _dead_letters(store, **choice):
        try:
            new, text = await store.retry(number), "queued again"
        except AmbientError as error:
            if error.code not in _LEFT or (error.code == "store.is_child" and not choice["every"]):
                raise
            new, text = None, f"left: {_LEFT[error.code]}"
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


@store_command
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
    columns = ["queue", *(status for status in STATES_BY_STATUS if status != "suspended")]
    columns += ["oldest_age", "suspended"]
    heading = [name.removesuffix("_age").upper() for name in columns]
    return table(heading, [[record[name] for name in columns] for record in found])


@store_command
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


async def _note_if_unknown(store: Store, queue: str) -> None:
    if queue not in (known := await store.queues()):
        note = f"note: queue {queue!r} has no runs so far. Those that have: {list(known)!r}"
        await trio.to_thread.run_sync(lambda: click.echo(note, err=True))


def _moment(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone()


@store_command
@click.argument("queue")
@click.argument("payload", default="null", callback=lambda _, __, text: json_value(text))
@click.option("--id", help="A repeated id gives the first run.")
@click.option("--delay", type=float, help="Seconds until it is due.")
@click.option("--at", type=_moment, metavar="TIME", help="When it is due, in ISO 8601.")
@click.option("--priority", type=float, help="Seconds of head start.")
@click.option("--wait", is_flag=True, help="Wait for the run, and print its result as JSON.")
async def submit(
    store: Store, as_json: bool, queue: str, payload: Any, wait: bool, **options: Any
) -> list[str]:
    """Queue a run on QUEUE, and print its id. PAYLOAD is JSON, or - to read that from stdin."""
    await _note_if_unknown(store, queue)
    handle = await store.queue(queue).submit(payload, **options)
    if not wait:
        return [json_line({"run": handle.id}) if as_json else handle.id]
    result = await handle.result()
    return [json_line({"run": handle.id, "result": result} if as_json else result)]


@store_command
@click.argument("queue")
@click.argument("name")
@click.argument("payload", default="null", callback=lambda _, __, text: json_value(text))
@click.option("--id", help="A repeated id is one signal.")
@click.option("--tenant", help="Whose runs it is for. A queue with tenants needs it.")
@click.option("--no-tenant", is_flag=True, help="In such a queue, it is for runs that have none.")
@click.option("--owner", help="The user, session or key by which `erase` finds it.")
async def signal(
    store: Store, as_json: bool, queue: str, name: str, payload: Any, **options: Any
) -> list[str]:
    """Send a signal to the runs of QUEUE that wait for NAME, now or later.

    PAYLOAD is JSON, or - to read that from stdin.
    """
    if options.pop("no_tenant"):
        if options["tenant"] is not None:
            raise click.UsageError("pass --tenant or --no-tenant, not both")
        options["tenant"] = Tenants.NONE
    await _note_if_unknown(store, queue)
    await store.queue(queue).signal(name, payload, **options)
    text = one_line(f"signal {name!r} sent to queue {queue!r}")
    return [json_line({"queue": queue, "signal": name}) if as_json else text]


@store_command
@click.argument("runs", metavar="RUN...", type=run_reference, nargs=-1, required=True)
async def cancel(store: Store, as_json: bool, runs: Sequence[int | str]) -> list[str]:
    """Cancel runs, by id or number. One that is running stops within 2 s."""
    lines = []
    for run in [await store.get_run(each) for each in runs]:  # all are found before any is touched
        cancelled = await store.handle(run.id).cancel()
        text = f"run {run.id} {'cancelled' if cancelled else 'had already ended'}"
        lines.append(json_line({"run": run.id, "cancelled": cancelled}) if as_json else text)
    return lines
