"""The errors that this library raises on purpose."""


class AmbientError(Exception):
    """An error with a stable ``code`` for programs and a message for people."""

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


def missing_extra(extra: str, feature: str) -> ImportError:
    """The error for a feature whose optional packages are not installed."""
    return ImportError(
        f"{feature} needs the {extra!r} extra: "
        f"run `pip install '.[{extra}]'` in a clone of trio_ambient"
    )
