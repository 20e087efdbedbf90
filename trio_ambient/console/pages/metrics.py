"""``/metrics``. Every label's values come from the program or a fixed list, never from a sender."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

import trio
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector
from starlette.responses import Response

from ...ambient import AmbientAgent
from ...errors import AmbientError
from ...queue.states import STATES_BY_STATUS
from ...sources.webhook import WebhookTrigger
from ...stores import StoreQueue
from ..catalog import Queue
from ..page import PageContext

_STORE_SECONDS = 3.0
_MAX_WEBHOOKS = 50
_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_FAMILIES = {
    "queues_readable": ("gauge", "1 if every queue could be read, 0 in a database outage"),
    "runs": ("gauge", "Runs that the queue holds, by status"),
    "oldest_open_run_age_seconds": ("gauge", "Since the oldest open run was accepted"),
    "last_success_timestamp_seconds": ("gauge", "When a run last completed, or 0"),
    "schedule_last_success_timestamp_seconds": ("gauge", "The same, of a schedule's runs"),
    "budget_spent_tokens": ("gauge", "Tokens that count against the budget now"),
    "budget_limit_tokens": ("gauge", "Tokens that the budget allows"),
    "budget_spent_requests": ("gauge", "Model requests that count against the budget now"),
    "budget_limit_requests": ("gauge", "Model requests that the budget allows"),
    "budget_spent_usd": ("gauge", "US dollars that count against the budget now"),
    "budget_limit_usd": ("gauge", "US dollars that the budget allows"),
    "triggers": ("counter", "Triggers of this process, by what became of them"),
    "retries": ("counter", "Failed attempts of this process that were followed by another"),
    "webhook_refusals": ("counter", "Requests that a webhook refused, by reason"),
}
_MEASURES = ("tokens", "usd", "requests")
_OUTCOMES = ("accepted", "completed", "failed", "cancelled", "skipped", "duplicates", "filtered")


class _Samples(Collector):
    def __init__(self) -> None:
        self._families = {
            name: Metric(f"trio_ambient_{name}", text, kind)
            for name, (kind, text) in _FAMILIES.items()
        }

    def add(self, name: str, value: float, **labels: str) -> None:
        family = self._families[name]
        family.add_sample(family.name + "_total" * (family.type == "counter"), labels, value)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


async def show(ctx: PageContext) -> Response:
    samples, is_readable = _Samples(), False
    for queue in ctx.catalog.labelled():
        if queue.ambient is not None:
            _add_process(samples, queue.label, queue.ambient)
    # In an outage, the counts of this process are still worth having.
    with trio.move_on_after(_STORE_SECONDS), suppress(AmbientError):
        for queue in await ctx.catalog.queues():
            await _add_queue(samples, queue)
        is_readable = True
    samples.add("queues_readable", is_readable)
    (registry := CollectorRegistry()).register(samples)
    text = await trio.to_thread.run_sync(generate_latest, registry, abandon_on_cancel=True)
    return Response(text, media_type=_MEDIA_TYPE)


async def _add_queue(samples: _Samples, queue: Queue) -> None:
    statistics = await queue.inspector.statistics()
    for status in STATES_BY_STATUS:
        samples.add("runs", getattr(statistics, status), queue=queue.label, status=status)
    samples.add("oldest_open_run_age_seconds", statistics.oldest_age or 0, queue=queue.label)
    samples.add("last_success_timestamp_seconds", _unix(statistics.last_success), queue=queue.label)
    for source, time in (await _last_successes(queue.owner)).items():
        labels = {"queue": queue.label, "source": source.encode(errors="replace").decode()}
        samples.add("schedule_last_success_timestamp_seconds", _unix(time), **labels)
    spending = await queue.inspector.spending()
    for measure in _MEASURES:
        samples.add(f"budget_spent_{measure}", getattr(spending, measure), queue=queue.label)


async def _last_successes(owner: AmbientAgent | StoreQueue) -> dict[str, datetime | None]:
    if isinstance(owner, AmbientAgent):
        return await owner.last_successes()
    return await owner.last_successes(await owner.schedules._sources())


def _unix(time: datetime | None) -> float:
    return 0 if time is None else time.timestamp()


def _add_process(samples: _Samples, label: str, ambient: AmbientAgent) -> None:
    counts = ambient.statistics()
    for outcome in _OUTCOMES:
        samples.add("triggers", getattr(counts, outcome), queue=label, outcome=outcome)
    samples.add("retries", counts.retries, queue=label)
    for measure in _MEASURES:
        if limit := getattr(ambient.inspector.budget, measure, None):
            samples.add(f"budget_limit_{measure}", limit, queue=label)
    refusals: Counter[tuple[str, str]] = Counter()
    webhooks = [source for source in ambient.sources if isinstance(source, WebhookTrigger)]
    for source in webhooks[:_MAX_WEBHOOKS]:
        refusals.update({(source.name, why): n for why, n in source.refusals().items()})
    for (name, reason), count in refusals.items():
        samples.add("webhook_refusals", count, queue=label, source=name, reason=reason)
