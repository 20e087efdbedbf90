"""Counts of what became of triggers."""

import logging
from collections.abc import Sequence

import attrs

from .job import Ending, Job, Outcome, Stop

logger = logging.getLogger("trio_ambient.runtime")


@attrs.frozen(kw_only=True)
class Statistics:
    """``accepted`` always equals the sum of the six counts that follow it."""

    accepted: int = 0
    pending: int = 0
    running: int = 0
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    skipped: int = 0

    duplicates: int = 0  # never accepted
    filtered: int = 0  # never accepted
    merged: int = 0  # those of `skipped` that gave way to a newer trigger
    replaced: int = 0  # those of `cancelled` that gave way to a newer trigger
    retries: int = 0  # failed attempts that were followed by another


class Tally:
    """The live counts behind ``Statistics``. Whatever is not run is also logged here."""

    def __init__(self) -> None:
        self.accepted = self.pending = self.running = 0
        self.completed = self.failed = self.cancelled = self.skipped = 0
        self.duplicates = self.filtered = self.merged = self.replaced = self.retries = 0

    def snapshot(self) -> Statistics:
        return Statistics(**vars(self))

    def count_ending(self, job: Job, ending: Ending) -> None:
        self.running -= 1
        if ending.outcome is Outcome.COMPLETED:
            self.completed += 1
        elif ending.outcome is Outcome.FAILED:
            self.failed += 1
        else:
            self.cancelled += 1
            self.replaced += job.stopped is Stop.REPLACED

    def count_duplicate(self, job: Job) -> None:
        self.duplicates += 1
        logger.info("%s is a duplicate", describe(job))

    def count_filtered(self, job: Job) -> None:
        self.filtered += 1
        logger.info("%s was filtered out", describe(job))

    def count_skipped(self, job: Job) -> None:
        self.accepted += 1
        self.skipped += 1
        logger.info("%s was skipped: key %r is busy", describe(job), job.key)

    def count_merged(self, job: Job, dropped_ids: Sequence[str]) -> None:
        self.skipped += len(dropped_ids)
        self.merged += len(dropped_ids)
        for dropped in dropped_ids:
            logger.info("trigger %r was merged into %s, key %r", dropped, describe(job), job.key)


def describe(job: Job) -> str:
    return f"trigger {job.trigger.id!r} from {job.trigger.source!r}"
