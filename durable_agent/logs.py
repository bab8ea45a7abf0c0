"""The package's loggers, whose records hold no credential by the time any handler sees them."""

import logging
import traceback

from durable_agent.credentials import redact_traceback


def logger(name: str) -> logging.Logger:
    """Return a logger that redacts. Each needs its own filter: `logging` does not apply a parent's to its children."""
    found = logging.getLogger(name)
    found.addFilter(_redact)
    return found


def _redact(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(
            redact_traceback(str(arg)) if isinstance(arg, BaseException) else arg for arg in record.args
        )
    if record.exc_info and (error := record.exc_info[1]):
        text = "".join(traceback.format_exception(error)).rstrip("\n")
        if (clean := redact_traceback(text)) != text:
            # Error trackers and JSON formatters read the exception itself, so only its text may go on.
            record.exc_info, record.exc_text = None, clean
    return True
