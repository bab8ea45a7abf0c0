"""Why an attempt gave no usable reply, and whether another could."""

from typing import Any

from durable_agent.tools.failures import classify

# These arrive as 429, but waiting does not pay a bill.
_LASTING = {"insufficient_quota", "billing_hard_limit_reached", "billing_not_active"}
# These arrive as 400, but the fault is in what the model wrote, and it may do better.
_MODEL_SLIPS = {"tool_use_failed", "output_parse_failed"}
_REJECTIONS = {
    "invalid_request_error",
    "authentication_error",
    "permission_error",
    "invalid_api_key",
    "model_not_found",
    "context_length_exceeded",
    "content_filter",
}
_REMEDIES = {
    401: "Check api_key or OPENAI_API_KEY.",
    404: "Check the model's name, and base_url, which usually ends in /v1.",
}


class Fault(Exception):
    """A failed attempt. `detail` is the provider's text, which may quote a credential."""

    def __init__(
        self, what: str, detail: str = "", *, remedy: str = "", transient: bool, retry_after: float | None = None
    ) -> None:
        super().__init__(what)
        self.what, self.detail, self.remedy = what, detail, remedy
        self.transient, self.retry_after = transient, retry_after


def cut_off() -> Fault:
    remedy = "None of it was used. Raise max_completion_tokens (or max_tokens), or the server's context size."
    return Fault("was cut off by the length limit", remedy=remedy, transient=False)


def refused(reason: str) -> Fault:
    return Fault("refused to answer", reason, transient=False)


def unreadable(detail: str) -> Fault:
    return Fault("sent no usable reply", detail, transient=True)


def reported(error: Any) -> Fault:
    """An error inside an HTTP 200. The request was accepted, so it passes unless it says otherwise."""
    status = next((int(label) for label in _labels(error) if label.isdecimal() and len(label) == 3), None)
    transient = status in (408, 429) or status >= 500 if status else not _labels(error) & _REJECTIONS
    return Fault("reported an error", _words(error), transient=_may_pass(error, transient))


def raised(error: Exception) -> Fault:
    """An exception of the SDK or of the network under it."""
    failure = classify(error, {})
    body = getattr(error, "body", None)
    if isinstance(body, list) and body:  # Gemini wraps its error in a list.
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    return Fault(
        f"failed with {failure.message}",
        _words(body) if body else str(error.__cause__ or "") or str(error),
        remedy=_REMEDIES.get(getattr(error, "status_code", 0), ""),
        transient=_may_pass(body, failure.category == "transient"),
        retry_after=failure.retry_after,
    )


def _may_pass(error: Any, by_status: bool) -> bool:
    labels = _labels(error)
    return bool(labels & _MODEL_SLIPS) or (by_status and not labels & _LASTING)


def _labels(error: Any) -> set[str]:
    return {str(error[key]) for key in ("code", "type") if error.get(key)} if isinstance(error, dict) else set()


def _words(error: Any) -> str:
    if isinstance(error, dict) and error.get("message"):
        return f"{error['message']} [{error['code']}]" if error.get("code") else str(error["message"])
    return str(error)
