"""What an exception says about an attempt."""

from collections.abc import Mapping
from contextlib import suppress

from durable_agent import clock
from durable_agent.checks import is_number
from durable_agent.errors import NotAppliedError, PermanentError, TransientError
from durable_agent.policy import Failure

Meanings = Mapping[type[BaseException], type[PermanentError | TransientError]]

# By name, because requests, httpx, aiohttp, botocore and the SDKs share no base class and may not be installed.
_NETWORK_WORDS = ("Connect", "Disconnected", "Timeout", "NetworkError", "RemoteProtocolError", "URLError", "gaierror")


def classify(error: BaseException, meanings: Meanings) -> Failure:
    """Read an exception. `meanings` is a tool's `errors` option; the nearest base class wins."""
    status = _http_status(error)
    # The messages of other exceptions carry URLs and credentials.
    message = type(error).__name__ + (f" (HTTP {status})" if status else "")
    if isinstance(error, PermanentError | TransientError):
        with suppress(Exception):
            message = str(error) or message

    for base in type(error).__mro__:
        meaning = meanings.get(base, base)
        if base in meanings or base in (PermanentError, NotAppliedError, TransientError):
            transient = issubclass(meaning, TransientError)
            harmless = issubclass(meaning, PermanentError | NotAppliedError)
            break
    else:
        if isinstance(error, BaseExceptionGroup):  # From a task group, some of whose other tasks may have finished.
            transient = all(classify(inner, meanings).category == "transient" for inner in error.exceptions)
        else:
            transient = status in (408, 429) or status >= 500 if status else _is_network_error(error)
        harmless = False
    retry_after = None
    with suppress(Exception):  # Whatever a foreign exception holds, the attempt must be recorded.
        retry_after = _retry_after(error)
    return Failure("transient" if transient else "permanent", message, harmless, retry_after)


def _is_network_error(error: BaseException) -> bool:
    return any(word in base.__name__ for base in type(error).__mro__ for word in _NETWORK_WORDS)


def _http_status(error: BaseException) -> int | None:
    for source in (error, _attribute(error, "response")):
        for name in ("status_code", "http_status", "status", "code"):
            status = _attribute(source, name)
            if isinstance(status, int) and 300 <= status <= 599:
                return int(status)
    return None


def _retry_after(error: BaseException) -> float | None:
    seconds = _attribute(error, "retry_after")
    headers = _attribute(_attribute(error, "response"), "headers") or _attribute(error, "headers")
    if seconds is None and hasattr(headers, "get") and (header := headers.get("Retry-After")):
        try:
            seconds = float(header)
        except ValueError:
            from email.utils import parsedate_to_datetime

            seconds = (parsedate_to_datetime(header) - clock.now()).total_seconds()
    return seconds if isinstance(seconds, int | float) and is_number(seconds) else None


def _attribute(source: object, name: str) -> object:
    """A foreign exception's property may itself raise, and the attempt must still be recorded."""
    try:
        return getattr(source, name)
    except Exception:
        return None
