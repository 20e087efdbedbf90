"""Reads what an attempt returned or raised as an ``Ending``, and logs it."""

import json
import logging
import traceback

from ..agents.steering import steering_error
from ..errors import Defer, Suspend, describe_error
from ..queue.states import BY_WRAPPER, Ending, Outcome
from ..queue.statistics import describe
from ..run.retry import Retry
from .job import Job
from .metering import BudgetSpent

logger = logging.getLogger("trio_ambient.runtime")

MAX_RESULT_BYTES = 2**20
_MAX_TRACEBACK = 8000
_NO_RESULT = Ending(Outcome.COMPLETED)
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def completion(name: str, job: Job) -> Ending:
    """The work is done even if its result cannot be kept: to fail it would repeat its effects."""
    if job.result is None:
        return _NO_RESULT
    try:
        result = _encode(job.result)
        if len(result) <= MAX_RESULT_BYTES:
            return Ending(Outcome.COMPLETED, result)
        why = f"as JSON it has {len(result):,} bytes, and the limit is {MAX_RESULT_BYTES:,}"
    except Exception as error:
        why = f"it is not JSON ({describe_error(error)})"
    logger.error("%s completed, but its result was not kept: %s", _where(name, job), why)
    return Ending(Outcome.COMPLETED, note=f"its result was not kept: {why}")


def interruption(name: str, job: Job) -> Ending:
    logger.info("%s was cancelled: %s", _where(name, job), job.stopped or "stop")
    return Ending(Outcome.CANCELLED, note=BY_WRAPPER if job.stopped == BY_WRAPPER else None)


def after_error(name: str, job: Job, error: BaseException, retry: Retry | None) -> Ending:
    stop = steering_error([error])
    if isinstance(stop, Defer):
        reason = "budget" if isinstance(stop, BudgetSpent) else "delay"
        logger.info("%s was deferred for %.1f s (%s)", _where(name, job), stop.seconds, reason)
        return Ending(Outcome.DEFERRED, wait=stop.seconds, reason=reason)
    if isinstance(stop, Suspend):
        logger.info("%s is suspended", _where(name, job))
        return Ending(Outcome.SUSPENDED, wait=stop.seconds)
    return _failure(name, job, error, retry)


def _failure(name: str, job: Job, error: BaseException, retry: Retry | None) -> Ending:
    retry_in, shown = _retry_delay(job, error, retry), _safe_repr(error)
    if retry_in is None:
        logger.error("%s failed: %s", _where(name, job), shown, exc_info=error)
    else:
        logger.warning("%s failed: %s; retrying in %.1f s", _where(name, job), shown, retry_in)
    summary = "".join(traceback.format_exception_only(error)).strip()[:_MAX_TRACEBACK]
    lines = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK:]
    return Ending(Outcome.FAILED, wait=retry_in, error=summary, traceback=lines)


def _retry_delay(job: Job, error: BaseException, retry: Retry | None) -> float | None:
    if retry is None or job.stopped or job.run.unclassified or job.error:
        return None
    try:
        return retry.delay_after(job.attempt - job.run.excused, error)
    except KeyboardInterrupt:
        raise
    except BaseException:  # `on` never awaits, so this is not a cancellation
        logger.exception("Retry's `on` raised, so %s is not retried", describe(job.run))
        return None


def _safe_repr(error: BaseException) -> str:
    try:
        return repr(error)
    except Exception:
        return describe_error(error)


def _where(name: str, job: Job) -> str:
    return f"{name!r}, attempt {job.attempt} at {describe(job.run)} (run {job.run.id}),"
