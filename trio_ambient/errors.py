"""The errors that this library raises on purpose, and those that steer a run."""

import math
import re
from datetime import timedelta
from typing import NamedTuple, TypeVar

Error = TypeVar("Error", bound=BaseException)


class AmbientError(Exception):
    """The base of the errors that this library raises on purpose.

    Args:
        code: Stable across releases, for programs: such as ``run.not_found``.
        message: What went wrong, for people.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"


class IntakeClosed(AmbientError):
    """Raised by ``deliver`` once nobody will take the trigger: a drain began or the reader left."""

    def __init__(
        self, code: str = "agent.ambient.intake_closed", message: str = "intake is closed"
    ) -> None:
        super().__init__(code, message)


class Defer(Exception):
    """Raise it anywhere in a run to put the run back in its queue for ``seconds``.

    That costs no attempt, and the run keeps its place at the head of its key's line.
    """

    _origin: str | None = None  # the path of the part that it starts over, once that is known

    def __init__(self, seconds: float | timedelta) -> None:
        if isinstance(seconds, timedelta):
            seconds = seconds.total_seconds()
        if not 0 <= seconds < math.inf:
            raise ValueError(f"a run is deferred for 0 or more seconds, not {seconds!r}")
        super().__init__(seconds)
        self.seconds = seconds


class Suspend(BaseException):
    """Raised by a step or a wait behind a shield, in an attempt that is being unloaded.

    Like ``trio.Cancelled``, it is no ``Exception``, so that a user's ``except`` lets it pass.
    """


class StepFailed(AmbientError):
    """Raised by a step whose function raised, or outlasted its timeout.

    Args:
        step: The step's name.
        error_type: The name of the class of that error, which is this one's ``__cause__``.
        message: What that error said.
    """

    def __init__(self, step: str, error_type: str, message: str) -> None:
        super().__init__("run.step_failed", message)
        self.args = (step, error_type, message)
        self.step = step
        self.error_type = error_type

    def __str__(self) -> str:
        why = f"{self.error_type}: {self.message}".removesuffix(": ")
        return f"step {self.step!r} failed with {why} [{self.code}]"


class TenantFull(AmbientError):
    """Raised by ``deliver``, to a source that can refuse, for a tenant at its ``max_pending``."""

    retry_after = 5.0

    def __init__(self) -> None:
        super().__init__("agent.ambient.tenant_full", "this tenant has too many triggers waiting")


class FailRun(AmbientError):
    """Raise it to fail the attempt, even from a tool.

    Args:
        message: Why it failed. It is logged, and stored with the run.
        retry: With ``False``, this attempt is the last.
    """

    def __init__(self, message: str, retry: bool = True) -> None:
        super().__init__("run.failed", message)
        self.args = (message, retry)
        self.retry = retry
        advise_retry(self, permanent=not retry)


class RetryAdvice(NamedTuple):
    """What the code that raised an error knows about trying again."""

    permanent: bool = False  # no retry can work
    after: float = 0.0  # the least wait, in seconds


def advise_retry(error: Error, *, permanent: bool = False, after: float = 0.0) -> Error:
    """Attach advice for ``Retry``. An attribute, so that an SDK's error can keep its type."""
    vars(error)["trio_ambient_retry"] = RetryAdvice(permanent, after)
    return error


def retry_advice(error: BaseException) -> RetryAdvice:
    advice: RetryAdvice = vars(error).get("trio_ambient_retry", RetryAdvice())
    return advice


def describe_error(error: BaseException) -> str:
    """``Type: message``, even for an error whose own ``__str__`` raises."""
    try:
        return without_url_secrets(f"{type(error).__name__}: {error}".removesuffix(": "))
    except Exception:
        return f"{type(error).__name__}: <its message cannot be printed>"


_URL = re.compile(r"""/[^\s"<>]*""")  # from its first slash, since some errors quote only the path
_USER_INFO = re.compile(r"(?<=//)[^/?#]*@")
_PARAMETER = re.compile(r"([?&#;][^?&#;=]*=)([^&#]*?)(?=[&#]|[',;:.)\]}]{0,4}$)")
_SECRET_NAME = re.compile(r"key|token|secret|pass|pw|sig|auth|code", re.IGNORECASE)
_LONG_WORD = re.compile(r"[\w-]{20,}")


def without_url_secrets(text: str) -> str:
    """HTTP clients quote the URL in their errors, and many APIs take their key in it."""
    return _URL.sub(_hide_secrets, text)


def _hide_secrets(found: re.Match[str]) -> str:
    def parameter(pair: re.Match[str]) -> str:
        may_be_secret = len(pair[2]) >= 8 or _SECRET_NAME.search(pair[1])
        return f"{pair[1]}***" if may_be_secret else pair[0]

    def word(long: re.Match[str]) -> str:
        """A token in a path, as a chat's webhook has. Names and hex ids do not mix cases."""
        return "***" if long[0].lower() != long[0] != long[0].upper() else long[0]

    url = _PARAMETER.sub(parameter, _USER_INFO.sub("***@", found[0]))
    return _LONG_WORD.sub(word, url) if url.startswith("//") else url


class UnprintableError(Exception):
    """Stands in for its ``__cause__``, an error whose ``repr`` raises."""


def fit_for_nursery(error: BaseException) -> BaseException:
    """Trio takes the ``repr`` of an error that ends a task, and crashes if that raises."""
    try:
        repr(error)
    except Exception:
        stand_in = UnprintableError(describe_error(error))
        stand_in.__cause__ = error
        return stand_in
    return error


def without_stand_in(error: BaseException) -> BaseException:
    """Undo ``fit_for_nursery``."""
    return error.__cause__ or error if isinstance(error, UnprintableError) else error


def missing_extra(extra: str, feature: str) -> ImportError:
    """The error for a feature whose optional packages are not installed."""
    return ImportError(
        f"{feature} needs the {extra!r} extra: "
        f"run `pip install '.[{extra}]'` in a clone of trio_ambient"
    )
