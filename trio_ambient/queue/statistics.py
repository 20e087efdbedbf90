"""Counts of what became of triggers."""

import logging

import attrs

from .states import CANCELLED, COMPLETED, DEAD, MERGED, REPLACED, RunState

logger = logging.getLogger("trio_ambient.runtime")


@attrs.frozen(kw_only=True)
class Statistics:
    """Counts of triggers, by what became of them.

    Attributes:
        accepted: The sum of the next six.
        pending: Waiting for any reason, a person included.
        running: In an attempt.
        completed: Ended with success.
        failed: Their last attempt failed.
        cancelled: Ended by a cancel, a replacement or a shutdown.
        skipped: Ended by flow control.
        duplicates: Never accepted, since their ids were known.
        filtered: Never accepted, since ``accept`` refused them.
        merged: Those of ``skipped`` that gave way to a newer trigger.
        replaced: Those of ``cancelled`` that gave way to a newer trigger.
        retries: Failed attempts for which another was scheduled.
    """

    accepted: int = 0
    pending: int = 0
    running: int = 0
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    skipped: int = 0

    duplicates: int = 0
    filtered: int = 0
    merged: int = 0
    replaced: int = 0
    retries: int = 0


class Counters:
    """The live counts behind ``Statistics``. Whatever is not run is also logged here."""

    def __init__(self) -> None:
        self.accepted = self.running = 0
        self.completed = self.failed = self.cancelled = self.skipped = 0
        self.duplicates = self.filtered = self.merged = self.replaced = self.retries = 0

    def snapshot(self) -> Statistics:
        ended = self.completed + self.failed + self.cancelled + self.skipped
        return Statistics(**vars(self), pending=self.accepted - self.running - ended)

    def count_end(self, run: RunState, state: str, note: str | None) -> None:
        if state == COMPLETED:
            self.completed += run.size
        elif state == DEAD:
            self.failed += run.size
        elif state == CANCELLED:
            self.cancelled += run.size
            self.replaced += run.size * (note == REPLACED)
        elif note == MERGED:
            self.skipped += run.size
            self.merged += run.size
            logger.info("%s was merged into a newer trigger of key %r", describe(run), run.key)
        else:
            self.skipped += run.size
            logger.info("%s of key %r was skipped: %s", describe(run), run.key, note)

    def count_duplicate(self, run: RunState) -> None:
        self.duplicates += 1
        logger.info("%s is a duplicate", describe(run))

    def count_filtered(self, run: RunState) -> None:
        self.filtered += 1
        logger.info("%s was filtered out", describe(run))


def describe(run: RunState) -> str:
    if len(run.triggers) != 1:
        return f"run {run.id}"
    return f"trigger {run.triggers[0].id!r} from {run.triggers[0].source!r}"
