"""What a person can do to runs and schedules.

Sending any of these forms again changes nothing more, and reports no failure. A form for a dead
letter says how many failures the person saw, so it cannot touch a run that has been retried since.
A form that makes something has a random id, from which the new thing's id follows. A signal's id
follows from the wait that it answers.
"""

import hashlib
from datetime import UTC, datetime

import attrs
import trio
from starlette.responses import Response

from ...errors import AmbientError
from ...events import TriggerEvent
from ...queue.records import RunRecord, short_id
from ...queue.signals import NO_TENANT
from ...stores import Store
from ..formats import brief, count_of, sentence
from ..page import PageContext, Problem, parse_json
from ..timeline import id_of
from .runs import cursor_of, cursor_text, filters_of, show, waits_of

_AT_ONCE = 200
_REASONS_SHOWN = 5
_ROOM_SECONDS = 10.0
_TOO_LATE = "Nothing was sent: the run no longer waits for that signal."
_DONE = {"retry": "queued again", "discard": "discarded"}


class _LeftAlone(Exception):
    """Says why a dead letter was not changed."""


async def change_run(ctx: PageContext) -> Response:
    run_id, action = ctx.request.path_params["id"], ctx.form.get("do", "")
    if action == "cancel":
        return ctx.done(await _cancel(ctx, run_id), "runs", run_id)
    if action == "signal":
        return await _signal(ctx, run_id)
    if action not in _DONE:
        raise Problem(400, "Nothing was changed", "A run can be cancelled, retried or discarded.")
    try:
        is_new = await _change_dead_letter(ctx, action, run_id, ctx.form.get("failures", ""))
    except _LeftAlone as why:
        return ctx.done(f"Nothing was changed: {why}.", "runs", run_id)
    return ctx.done(f"The run was {'' if is_new else 'already '}{_DONE[action]}.", "runs", run_id)


async def _cancel(ctx: PageContext, run_id: str) -> str:
    run, location = await ctx.catalog.run(run_id)
    if run.ending not in (None, "cancelled"):
        return f"Nothing was changed: the run was already ending as {run.ending}."
    handle = location.owner.handle(run_id)
    if await handle.cancel():
        is_over = (await handle.record()).status == "cancelled"
        return "The run is cancelled." if is_over else "The run has been told to stop."
    if (status := (await handle.record()).status) == "cancelled":
        return "The run is cancelled."
    return f"Nothing was changed: the run had already ended, and is {status}."


async def _signal(ctx: PageContext, run_id: str) -> Response:
    """A signal is kept, so one from a page that is out of date would answer the run's next wait."""
    run, location = await ctx.catalog.run(run_id)
    steps = await location.owner.handle(run_id).steps()
    wait_id, which = ctx.form.get("wait", ""), int(ctx.form.get("which", "0"))
    wait = next((s for s in steps if 0 <= which < len(s.signals) and id_of(s) == wait_id), None)
    if wait is None:
        return ctx.done(_TOO_LATE, "runs", run_id)
    name = wait.signals[which]
    owner = location.owner
    sender = owner.queue(run.queue) if isinstance(owner, Store) else owner
    try:
        payload = await parse_json(ctx.form.get("payload", "").strip() or "null", "The payload")
        if wait in waits_of(run, steps):
            signal_id = _digest([run.id, wait_id, name, payload])
            tenant = NO_TENANT if (its := location.signals_tenant(run)) is None else its
            await sender.signal(name, payload, id=signal_id, tenant=tenant)
        elif wait.value != {"name": name, "payload": payload}:
            return ctx.done(_TOO_LATE, "runs", run_id)
    except ValueError as error:
        return await show(ctx, 400, f"Nothing was sent. {sentence(str(error))}")
    return ctx.done(f"The signal {name} was sent.", "runs", run_id)


async def confirm_dead_letters(ctx: PageContext) -> Response:
    """Lists those that were ticked, or with ``all``, those that pass the filters."""
    action, filters = _bulk_action(ctx), filters_of(ctx) | {"status": "dead"}
    ticked, older = ctx.request.query_params.getlist("run")[:_AT_ONCE], None
    if ctx.query("all"):
        search = ctx.catalog.find_runs(filters, cursor_of(ctx), _AT_ONCE, at_least=_AT_ONCE)
        runs, older = await search
    else:
        runs = [_in_brief((await ctx.catalog.run(run_id))[0]) for run_id in ticked]
        runs = [run for run in runs if run.status == "dead"]
    roots = [run for run in runs if run.parent_id is None or action != "retry"]
    return await ctx.page(
        "confirm.html",
        action=action,
        runs=roots,
        children=len(runs) - len(roots),
        no_longer_dead=max(len(ticked) - len(runs), 0),
        older=cursor_text(older),
        filters=filters,
    )


def _in_brief(run: RunRecord) -> RunRecord:
    """So that only one run's payloads are in memory at a time."""
    triggers = tuple(TriggerEvent(each.source, None, id=each.id) for each in run.triggers)
    newest = TriggerEvent(run.trigger.source, brief(run.trigger.payload, 200), id=run.trigger.id)
    return attrs.evolve(run, trigger=newest, triggers=triggers)


async def change_dead_letters(ctx: PageContext) -> Response:
    action, changes, refusals = _bulk_action(ctx), [], []
    # Oldest first, so that a key's runs enter its line in the order in which they came.
    for each in reversed(ctx.form.getlist("run")[:_AT_ONCE]):
        run_id, _, failures = each.partition(" ")
        try:
            changes.append(await _change_dead_letter(ctx, action, run_id, failures))
        except _LeftAlone as why:
            refusals.append(f"{short_id(run_id)}: {why}")
    notice = f"{count_of(len(changes), 'dead letter')} {_DONE[action]}"
    notice += "." if all(changes) else f", {changes.count(False)} of them before this request."
    if refusals:
        notice += f" {len(refusals)} left alone ({'; '.join(refusals[:_REASONS_SHOWN])})."
    return ctx.done(notice, "runs", **filters_of(ctx))


def _bulk_action(ctx: PageContext) -> str:
    if (action := ctx.request.path_params["action"]) not in _DONE:
        raise Problem(404, "Not found", "Dead letters can be retried or discarded.")
    return str(action)


async def _change_dead_letter(ctx: PageContext, action: str, run_id: str, seen: str) -> bool:
    """False if that had been done already. ``seen`` is how many failures the person saw."""
    async with ctx.catalog.changing_dead_letters:
        try:
            run, location = await ctx.catalog.run(run_id)
            if run.status == "dead" and str(len(run.failures)) == seen:
                await (location.runs.retry if action == "retry" else location.runs.discard)(run_id)
                return True
        except AmbientError as error:
            if error.code == "store.unavailable":
                raise
            raise _LeftAlone(error.message) from None
    if not run.failures:
        raise _LeftAlone("it is not a dead letter")
    if run.status == "cancelled" and action == "retry":
        raise _LeftAlone("it has been discarded or cancelled")
    if run.status != "cancelled" and action == "discard":
        raise _LeftAlone("it has been retried since you saw it")
    return False


async def change_schedule(ctx: PageContext) -> Response:
    label, name = ctx.query("of") or "", ctx.query("name") or ""
    schedules = (await ctx.catalog.queue(label)).owner.schedules
    if (action := ctx.form.get("do")) not in ("pause", "resume"):
        raise Problem(400, "Nothing was changed", "A schedule can be paused or resumed.")
    await (schedules.pause if action == "pause" else schedules.resume)(name)
    page = {each: ctx.query(each) for each in ("queue", "after")}
    return ctx.done(f"The schedule {name} is {action}d.", "schedules", **page)


async def show_submit(ctx: PageContext) -> Response:
    return await _submit_page(ctx, 200)


async def submit(ctx: PageContext) -> Response:
    form, began = ctx.form, datetime.now(UTC)
    queue = await ctx.catalog.queue(form.get("queue", ""))
    trigger_id = form.get("id") or _id_of_form(ctx)
    try:
        payload = await parse_json(form.get("payload", ""), "The payload")
        delay = float(form.get("delay") or 0)
        with trio.fail_after(_ROOM_SECONDS):
            handle = await queue.owner.submit(payload, id=trigger_id, delay=delay)
    except ValueError as error:
        return await _submit_page(ctx, 400, str(error))
    except AmbientError as error:
        return await _submit_page(ctx, 409, f"It was not queued: {error.message}")
    except trio.TooSlowError:
        why = "The queue is full, or its database is slow. It is safe to press Submit again."
        return await _submit_page(ctx, 503, why)
    if (run := await handle.record()).number == 0:  # no queue keeps what is filtered out
        return await _submit_page(ctx, 409, f"It was not queued: {run.note}")
    for trigger in run.triggers if form.get("id") else ():
        if trigger.id == trigger_id and trigger.received_at < began:
            if trigger.payload != payload:
                why = "It was not queued: that id was used before, for another payload."
                return await _submit_page(ctx, 409, why, run)
            return ctx.done("That id and payload already have this run.", "runs", run.id)
    return ctx.done("The payload was queued.", "runs", run.id)


def _id_of_form(ctx: PageContext) -> str | None:
    """The same for as long as one page sends the same fields."""
    return _digest(ctx.form.multi_items()) if ctx.form.get("form_id") else None


def _digest(fields: object) -> str:
    return f"console-{hashlib.sha256(ascii(fields).encode()).hexdigest()[:16]}"


async def _submit_page(
    ctx: PageContext, status: int, error: str = "", earlier: RunRecord | None = None
) -> Response:
    labels = [queue.label for queue in await ctx.catalog.queues()]
    return await ctx.page("submit.html", status, labels=labels, error=error, earlier=earlier)
