"""Keeps every record of our loggers writable as UTF-8.

JSON lets a sender include a lone surrogate, and an exception's message may quote it. A handler
that writes UTF-8 would fail on that character and lose the whole record.
"""

import logging

# A logger's filters do not apply to its children, so each logger is named here.
_LOGGERS = (
    *("adk", "asyncio", "console", "mcp", "models", "runtime", "stores", "tools", "usage"),
    *("triggers", "triggers.cron", "triggers.files", "triggers.webhook"),
)


def escape_surrogates_in_logs() -> None:
    for name in _LOGGERS:
        logging.getLogger(f"trio_ambient.{name}").addFilter(_escape_record)


def _escape_record(record: logging.LogRecord) -> bool:
    """Changes only a record that holds a lone surrogate."""
    try:
        message = record.getMessage()
    except Exception:
        return True  # the handler meets the same error, and reports it without raising
    if (escaped := _escape(message)) != message:
        record.msg, record.args = escaped, ()
    if record.exc_info:
        traceback = logging.Formatter().formatException(record.exc_info)
        if (escaped := _escape(traceback)) != traceback:
            record.exc_text = escaped  # formatters use this instead of formatting it again
    return True


def _escape(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
