"""Classifies the exception of a failed attempt: may a retry succeed, and is it certain that nothing happened?"""

import errno
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from durable_agent import clock
from durable_agent.checks import is_number
from durable_agent.errors import NotAppliedError, PermanentError, TransientError
from durable_agent.policy import Failure
from durable_agent.tools.foreign import lineage

Meanings = Mapping[type[BaseException], type[PermanentError | TransientError]]
"""The type of a tool's `errors` option."""

# Exceptions are recognised by name, because requests, httpx, aiohttp, botocore and the SDKs share no base class and may
# not be installed.
_NETWORK_WORDS = ("Connect", "Disconnected", "Timeout", "NetworkError", "RemoteProtocolError", "URLError", "gaierror")
_BROKEN_TRANSFERS = {
    "aiohttp.ClientPayloadError",
    "asyncio.IncompleteReadError",
    "botocore.HTTPClientError",
    "botocore.IncompleteReadError",
    "http.BadStatusLine",
    "http.IncompleteRead",
    "requests.ChunkedEncodingError",
    "requests.RetryError",
    "ssl.SSLEOFError",
    "urllib3.MaxRetryError",
    "urllib3.ProtocolError",
}
_UNREACHABLE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_AWS_BUSY = re.compile("Throttl|^(RequestLimitExceeded|ProvisionedThroughputExceeded|TooManyRequests|RequestTimeout)")
"""The AWS error codes that mean "try again later". Many services send them with HTTP 400."""
_GRPC_PASSING = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "ABORTED")
_SQL_PASSING = ("08", "40001", "40P01", "53300", "55P03", "57")
"""The prefixes of transient SQLSTATEs.

They mean a lost connection, a conflict, a deadlock, too many clients, a held lock, and a timeout or shutdown.
"""
_MYSQL_PASSING = (1040, 1205, 1213, 2002, 2003, 2006, 2013)
"""MySQL's numbers for the same errors. Its drivers give the number as the exception's first argument."""
_LOGIN_REFUSED = re.compile("authentication failed|no password supplied|does not exist|pg_hba.conf")


def classify(error: BaseException, meanings: Meanings) -> Failure:
    """Return the `Failure` that an exception stands for.

    `meanings` is the tool's `errors` option, in which the exception's nearest base class wins.
    """
    status = _http_status(error)
    # Only our own exceptions are quoted, because the messages of others carry URLs and credentials.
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
        # A group is never harmless, since other tasks of its task group may have finished.
        if isinstance(error, BaseExceptionGroup):
            transient = all(classify(inner, meanings).category == "transient" for inner in error.exceptions)
        else:
            transient = False
            with suppress(Exception):
                transient = _may_pass(error, status)
        harmless = False
    retry_after = None
    with suppress(Exception):  # Whatever a library's exception holds, the attempt must be recorded.
        retry_after = _retry_after(error)
    return Failure("transient" if transient else "permanent", message, harmless, retry_after)


def _may_pass(error: BaseException, status: int | None) -> bool:
    """Return True if a library's exception looks transient, so that a later attempt may succeed."""
    names = lineage(error)
    if status:
        return status in (408, 429) or status >= 500 or bool(_AWS_BUSY.search(_aws(error, "Error").get("Code") or ""))
    if "grpc.RpcError" in names:
        return _attribute(error, "code")().name in _GRPC_PASSING
    if not names.isdisjoint(("sqlalchemy.DBAPIError", "django.Error")):  # They wrap the exception of a driver.
        inner = _attribute(error, "orig") or error.__cause__
        return bool(_attribute(error, "connection_invalidated") or (inner and _may_pass(inner, None)))
    if state := _attribute(error, "sqlstate") or _attribute(error, "pgcode"):
        return str(state).startswith(_SQL_PASSING) or _is_mysql_passing(error)
    if not names.isdisjoint(("psycopg.OperationalError", "psycopg2.OperationalError")):
        # A failure to connect has no SQLSTATE, so only its words tell a wrong password from a server that is down.
        return not _LOGIN_REFUSED.search(str(error))
    return (
        any(word in name.partition(".")[2] for name in names for word in _NETWORK_WORDS)
        or not names.isdisjoint(_BROKEN_TRANSFERS)
        or (isinstance(error, OSError) and error.errno in _UNREACHABLE)
        or str(_attribute(error, "sqlite_errorname")).startswith("SQLITE_BUSY")
        or _is_mysql_passing(error)
    )


def _is_mysql_passing(error: BaseException) -> bool:
    return type(error).__name__ == "OperationalError" and bool(error.args) and error.args[0] in _MYSQL_PASSING


def _aws(error: BaseException, section: str) -> Mapping[str, Any]:
    """Return a section of the response dict of a botocore exception, or an empty dict."""
    with suppress(Exception):
        return dict(_attribute(error, "response")[section])
    return {}


def _http_status(error: BaseException) -> int | None:
    sources, names = (error, _attribute(error, "response")), ("status_code", "http_status", "status", "code")
    found = [_attribute(source, name) for source in sources for name in names]
    for status in (*found, _aws(error, "ResponseMetadata").get("HTTPStatusCode")):
        if isinstance(status, int) and 300 <= status <= 599:
            return int(status)
    return None


def _retry_after(error: BaseException) -> float | None:
    seconds = _attribute(error, "retry_after")
    headers = _attribute(_attribute(error, "response"), "headers") or _attribute(error, "headers")
    headers = headers or _aws(error, "ResponseMetadata").get("HTTPHeaders") or {}
    if seconds is None and (header := headers.get("Retry-After") or headers.get("retry-after")):
        try:
            seconds = float(header)
        except ValueError:
            from email.utils import parsedate_to_datetime

            seconds = (parsedate_to_datetime(header) - clock.now()).total_seconds()
    return seconds if isinstance(seconds, int | float) and is_number(seconds) else None


def _attribute(source: object, name: str) -> Any:
    """Return an attribute, or None.

    A property of a library's exception may itself raise, and the attempt must still be recorded.
    """
    try:
        return getattr(source, name)
    except Exception:
        return None
