"""One attempt: its work, in a cancel scope of its own, and then its ending."""

import logging
import math
import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import attrs
import trio

from .._containment import Contained, end_abandoned_nurseries
from .._nursery import leaves, unwrap
from ..errors import (
    AmbientError,
    Defer,
    Suspend,
    describe_error,
    without_stand_in,
    without_url_secrets,
)
from ..queue.classifier import Classifier
from ..queue.interface import Attempt
from ..queue.states import BY_WRAPPER, SMALLEST, SUBMITTED, UNLOADED, Ending, Outcome
from ..queue.statistics import Counters, describe
from ..run.asking import start_new_round
from ..run.events import break_off
from ..run.host import Host
from ..run.journal import final_error
from ..run.outputs import RunOutput
from ..run.parts import active_run
from ..run.retry import Retry
from ..run.run import Run
from ..run.steering import steering_error
from ..run.undo import undo_steps
from ..sources.cron.ticks import is_tick
from ..values import NotAValue, checked_size, to_json
from .metering import BudgetSpent

logger = logging.getLogger("trio_ambient.runtime")

Work = Callable[[Run], Awaitable[object]]
"""Does one attempt, and returns its result."""

RunWrapper = Callable[[Run], AbstractContextManager[object]]

_MAX_TRACEBACK = 8000
_NO_RESULT = Ending(Outcome.COMPLETED)


class RunTimedOut(AmbientError, trio.TooSlowError):
    """The error of an attempt that was cancelled for outlasting ``timeout``."""


@attrs.frozen(kw_only=True)
class Attempts:
    host: Host
    work: Work
    classifier: Classifier
    timeout: float | None
    retry: Retry | None
    wrappers: Sequence[RunWrapper]
    counters: Counters

    async def perform(self, attempt: Attempt, task: trio.lowlevel.Task) -> bool:
        """Do a claimed attempt's work and settle it, whatever happens.

        Only a shutdown and Ctrl-C get out. Returns whether the calling task is fit for another
        attempt, which it is not if this one left a nursery open in it.
        """
        active_run.set(run := Run(attempt, self.host, task))
        is_plain = not (self.timeout or self.wrappers or attempt.run.unclassified or attempt.error)
        ending = error = None
        try:
            with Contained(attempt.scope):
                await trio.lowlevel.checkpoint_if_cancelled()
                if attempt.run.bytes > SMALLEST or self.host.payload_type is not Any:
                    run._read_payloads()
                    is_plain = is_plain and attempt.error is None
                if attempt.run.has_journal:
                    await run._load_journal()
                if self.host.generates_defaults and attempt.error is None:
                    await run._keep_generated_defaults()
                if attempt.run.ending is not None:
                    ending = await undo_steps(run, self.work)
                else:
                    result = await (self.work if is_plain else self._work_in_wrappers)(run)
                    ending = _NO_RESULT if result is None else self._completion(attempt, result)
        except BaseException as raised:
            is_task_sound = not await end_abandoned_nurseries()
            passing, error = _split(raised)
            break_off(run.id)
            last = self._settle(run, None, error)
            if passing is not None:
                raise passing from None
        else:
            is_task_sound = True
            last = self._settle(run, ending, None)
        if last is not None:
            await self._wait_to_report(last)
        return is_task_sound

    async def _work_in_wrappers(self, run: Run) -> object:
        with ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(wrapper(run))
            try:
                return await self._work_in_time(run)
            except BaseException as error:
                was_cancelled = isinstance(unwrap(error), trio.Cancelled)
                raise
        if was_cancelled:
            # A wrapper's own scope caught that. End as any other cancelled run does.
            run._attempt.stop(BY_WRAPPER)
            await trio.lowlevel.checkpoint()
        return None

    async def _work_in_time(self, run: Run) -> object:
        if run._attempt.error is not None:
            raise run._attempt.error
        if run._attempt.run.unclassified:
            self._raise_classification_error(run._attempt)
        run._timeout, run._inner_scope = (
            trio.move_on_after(self.timeout or math.inf),
            trio.CancelScope(),
        )
        with run._timeout, Contained(run._inner_scope):
            return await self.work(run)
        raise RunTimedOut(
            "agent.ambient.run_timeout", f"the run outlasted its timeout of {self.timeout} s"
        )

    def _raise_classification_error(self, attempt: Attempt) -> None:
        self.classifier.label(attrs.evolve(attempt.run))
        # The user's function raised on arrival, but not now. Fail all the same: the run was queued
        # with no key, so it could overlap another of its key.
        raise AmbientError(
            "agent.ambient.unclassified",
            f"a function of this trigger raised when it arrived: {attempt.run.note}",
        )

    def _settle(
        self, run: Run, ending: Ending | None, error: BaseException | None
    ) -> RunOutput | None:
        """Returns the attempt's last output, if the outputs had no room for it."""
        attempt, outputs = run._attempt, self.host.outputs
        if ending is None or run._fault is not None:
            error = run._fault or _checked_deferral(run, error)
            ending = self._early_ending(run, error)
        if "_journal" in vars(run):
            _close_journal(run, ending, error)
        attempt.outcome = ending.outcome
        is_undoing = attempt.run.ending is not None
        may_be_tick = not attempt.run.rerun_failed and run._triggers[0].source != SUBMITTED
        if may_be_tick and ending.outcome is Outcome.COMPLETED and not is_undoing:
            for source in {each.source for each in run._triggers if is_tick(each)}:
                attempt.consumer.note_success(source)
        attempt.consumer.settle(attempt, ending)
        if not outputs.wanted or is_undoing:
            return None
        error = error if ending.outcome is Outcome.FAILED else None
        last = RunOutput(run.trigger, None, error, attempt.number, ending.outcome, run.id)
        return None if outputs.offer(last) else last

    async def _wait_to_report(self, last: RunOutput) -> None:
        with trio.move_on_after(self.timeout or math.inf) as wait:
            await self.host.outputs.send(last)
        if wait.cancelled_caught:
            logger.warning("the outcome of %r was dropped: outputs are not read", last.trigger.id)

    def _completion(self, attempt: Attempt, result: object) -> Ending:
        """The work is done even if its result cannot be kept: to fail would repeat it."""
        try:
            return Ending(Outcome.COMPLETED, checked_size(to_json(result), "it"))
        except Exception as error:
            why = str(error) if isinstance(error, NotAValue) else describe_error(error)
        logger.error("%s completed, but its result was not kept: %s", self._name(attempt), why)
        return Ending(Outcome.COMPLETED, note=f"its result was not kept: {why}")

    def _early_ending(self, run: Run, error: BaseException | None) -> Ending:
        """For an attempt that raised ``error`` or, with no error, was cancelled."""
        attempt = run._attempt
        name, why = self._name(attempt), attempt.stopped
        if error is None and why == UNLOADED and (ending := run._waits.unloading):
            logger.info("%s was unloaded while it waits (%s)", name, ending.reason)
            return ending
        if error is None:
            logger.info("%s was cancelled: %s", name, why or "stop")
            return Ending(Outcome.CANCELLED, note=BY_WRAPPER if why == BY_WRAPPER else None)
        stop = steering_error([error])
        if isinstance(stop, Defer):
            reason = "budget" if (is_spent := isinstance(stop, BudgetSpent)) else "delay"
            logger.info("%s was deferred for %.1f s (%s)", name, stop.seconds, reason)
            return Ending(
                Outcome.DEFERRED, wait=stop.seconds, reason=reason, awaits_budget=is_spent
            )
        return self._failure(attempt, error)

    def _failure(self, attempt: Attempt, error: BaseException) -> Ending:
        name, retry_in, shown = self._name(attempt), self._retry_in(attempt, error), _repr(error)
        if retry_in is None:
            logger.error("%s failed: %s", name, shown, exc_info=error)
        else:
            self.counters.retries += 1
            logger.warning("%s failed: %s; retrying in %.1f s", name, shown, retry_in)
        summary = without_url_secrets("".join(traceback.format_exception_only(error)).strip())
        lines = without_url_secrets("".join(traceback.format_exception(error)))
        summary, lines = summary[:_MAX_TRACEBACK], lines[-_MAX_TRACEBACK:]
        return Ending(Outcome.FAILED, wait=retry_in, error=summary, traceback=lines)

    def _retry_in(self, attempt: Attempt, error: BaseException) -> float | None:
        is_stopped = attempt.stopped not in (None, UNLOADED)
        if self.retry is None or is_stopped or attempt.run.unclassified or attempt.error:
            return None
        try:
            return self.retry.delay_after(attempt.run.attempts_that_count, error)
        except KeyboardInterrupt:
            raise
        except BaseException:  # `on` never awaits, so this is not a cancellation
            logger.exception("Retry's `on` raised, so %s is not retried", describe(attempt.run))
            return None

    def _name(self, attempt: Attempt) -> str:
        run = attempt.run
        return f"{self.host.name!r}, attempt {attempt.number} at {describe(run)} (run {run.id}),"


def _checked_deferral(run: Run, error: BaseException | None) -> BaseException | None:
    """A ``Defer`` from a part's own code starts that over, which its entries would not allow."""
    if error is None or "_replay" not in vars(run):
        return error
    if isinstance(steering_error([error]), Defer):
        for path in {each._origin or "" for each in leaves(error) if isinstance(each, Defer)}:
            if run._replay.line(path).users:
                why = "after a step or a wait, `Defer` would only replay them: use `run.sleep`"
                refusal = final_error("run.defer_after_step", why)
                refusal.__cause__ = error
                return refusal
            start_new_round(run, path)
    return error


def _close_journal(run: Run, ending: Ending, error: BaseException | None) -> None:
    if "_waits" in vars(run):
        run._waits.close()
    journal = run._journal
    if ending.outcome is Outcome.FAILED and ending.wait is not None and error is not None:
        journal.prepare_retry(error)
    elif ending.outcome is Outcome.DEFERRED and error is not None:
        journal.prepare_retry(None)
    elif journal.has_unsaved and (
        ending.outcome is not Outcome.COMPLETED or "_replay" in vars(run)
    ):
        journal.commit()


def _split(raised: BaseException) -> tuple[BaseException | None, BaseException | None]:
    """What must get past the attempt, a shutdown or Ctrl-C; and the attempt's own error."""
    kinds = (trio.Cancelled, KeyboardInterrupt)
    passing = [leaf for leaf in leaves(raised) if isinstance(leaf, kinds)]
    if isinstance(raised, BaseExceptionGroup):
        own: BaseException | None = raised.split((*kinds, Suspend))[1]
    else:
        own = None if passing or isinstance(raised, Suspend) else raised
    first = min(passing, key=lambda leaf: isinstance(leaf, trio.Cancelled), default=None)
    return first, None if own is None else unwrap(without_stand_in(unwrap(own)))


def _repr(error: BaseException) -> str:
    try:
        return repr(error)
    except Exception:
        return describe_error(error)
