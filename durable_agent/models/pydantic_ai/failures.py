"""Turning Pydantic AI's exceptions and unfinished responses into faults."""

import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_ai import exceptions
from pydantic_ai.messages import ModelResponse

from durable_agent.models import faults
from durable_agent.models.attempts import credentials_in
from durable_agent.models.faults import Fault


def check_whole(response: ModelResponse) -> None:
    """Raise a `Fault` unless the response is a whole reply."""
    details = response.provider_details or {}
    if details.get("refusal"):
        raise faults.refused(str(details["refusal"]))
    if details.get("error"):
        raise faults.reported(details["error"])
    reason = details.get("finish_reason")
    # The provider's own finish reason tells a full context window from the limit on a reply.
    faults.check_finish(reason)
    if response.finish_reason == "error":
        raise faults.reported(f"its reply ended with {reason or 'an error'}")
    faults.check_finish(response.finish_reason)
    if response.state != "complete" or (reason and not response.finish_reason):
        raise faults.unreadable(f"it ended before the reply did{f' ({reason})' if reason else ''}")
    if response.finish_reason == "tool_call" and not response.tool_calls:
        raise faults.unreadable("it announces calls and has none")


def fault_of(error: Exception) -> Fault:
    if isinstance(error, Fault):
        return error
    if _is_about_image_url(error):
        return faults.unusable_image(str(error))
    if isinstance(error, exceptions.ContentFilterError):
        return faults.refused(error.message)
    if isinstance(error, exceptions.OutputTokenLimitExceeded):
        return faults.cut_off()
    if isinstance(error, exceptions.ModelAPIError):
        return _of_provider(error)
    if isinstance(error, exceptions.UnexpectedModelBehavior):
        return faults.unreadable(error.message)
    # The SDKs put None where a reply lacks a field, and Pydantic AI then trips over it.
    if isinstance(error, AttributeError | TypeError) and "NoneType" in str(error):
        return faults.unreadable(f"it has an unexpected shape: {error}")
    return faults.raised(error)


def credentials_behind(error: Exception) -> list[str]:
    """Return the credentials of the HTTP request that an SDK's exception holds."""
    found: list[str] = []
    for cause in _causes(error):
        for holder in (cause, getattr(cause, "response", None)):
            with suppress(AttributeError, RuntimeError):  # httpx raises the latter when there was no request.
                found += credentials_in(getattr(holder, "request", None))
    return found


def is_closed(error: Exception) -> bool:
    """Return whether the request failed because its HTTP client had been closed."""
    return any(type(cause) is RuntimeError and "client has been closed" in str(cause) for cause in _causes(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _of_provider(error: exceptions.ModelAPIError) -> Fault:
    if isinstance(error, exceptions.ModelHTTPError | exceptions.ModelConnectionError):
        fault = faults.raised(error)
    else:
        body: Any = error.body.get("error", error.body) if isinstance(error.body, dict) else None
        told = {"message": error.message, "code": error.provider_error_code, "type": error.provider_error_type}
        fault = faults.reported(body if isinstance(body, dict) and body.get("message") else told)
        fault.retry_after = error.retry_after
    # Pydantic AI knows each provider's own words for these.
    if isinstance(error, exceptions.ModelContextWindowExceededError):
        return faults.overflowed(fault.detail)
    if isinstance(error, exceptions.ModelQuotaExceededError | exceptions.ModelRequestRejectedError):
        fault.transient = False
    return fault


def _is_about_image_url(error: Exception) -> bool:
    """Return whether an image's bytes or type could not be fetched. Pydantic AI has no exception class for that."""
    functions = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return "download_item" in functions or (isinstance(error, ValueError) and "image URL" in str(error))
