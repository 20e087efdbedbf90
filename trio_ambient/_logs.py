"""Keeps every record of our loggers free of the secrets in URLs, and writable as UTF-8.

JSON lets a sender include a lone surrogate, and an exception's message may quote it. A handler
that writes UTF-8 would fail on that character and lose the whole record.
"""

import logging

from .errors import without_url_secrets

# A logger's filters do not apply to its children, so each logger is named here.
_LOGGERS = (
    *("adk", "asyncio", "console", "mcp", "models", "runtime", "stores", "tools", "usage"),
    *("triggers", "triggers.cron", "triggers.files", "triggers.webhook"),
)


def clean_logs() -> None:
    for name in _LOGGERS:
        logging.getLogger(f"trio_ambient.{name}").addFilter(_clean_record)


def _clean_record(record: logging.LogRecord) -> bool:
    """Changes only a record that needs it."""
    try:
        message = record.getMessage()
    except Exception:
        return True  # the handler meets the same error, and reports it without raising
    if (cleaned := _escape(without_url_secrets(message))) != message:
        record.msg, record.args = cleaned, ()
    if record.exc_info:
        traceback = logging.Formatter().formatException(record.exc_info)
        if (hidden := without_url_secrets(traceback)) != traceback:
            record.exc_info = None  # some handlers would send the error itself somewhere
        if (cleaned := _escape(hidden)) != traceback:
            record.exc_text = cleaned  # formatters use this instead of formatting it again
    return True


def _escape(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
