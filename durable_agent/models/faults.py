"""Classifying why a request to a model gave no usable reply, and whether another attempt could."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from durable_agent.checks import is_number
from durable_agent.errors import ContextOverflowError, ModelError, ModelRefusedError
from durable_agent.tools.failures import classify

# These codes arrive as 429 or inside a stream, but are not retried, since waiting does not pay a bill.
_LASTING = re.compile(
    r"insufficient_quota|billing_.*|credit_balance_exhausted|.*(spend|usage|budget)_(limit_)?(exceeded|reached)"
    r"|data_residency_mismatch"
)
# These codes arrive as 400, but are retried: the fault is in what the model wrote, and it may do better.
_MODEL_SLIPS = {"tool_use_failed", "output_parse_failed"}
_REJECTIONS = {
    "invalid_request_error",
    "authentication_error",
    "permission_error",
    "invalid_api_key",
    "model_not_found",
    "invalid_prompt",
    "not_found_error",
}
# These are raised while a body is read, where the SDK does not turn them into its connection error.
_GARBLED = {"DecodingError", "SSLError"}
# These match content_policy_violation, misalignment_policy_violation, bio_policy and the like. They count as refusals,
# so that no other model is asked instead.
_FILTERS = re.compile(r"content_filter|.*_policy(_violation)?")
_IMAGE_CODES = re.compile(r"(.*_)?image(_.*)?")
_REASONING_WORDS = re.compile(
    r"invalid_encrypted_content|encrypted.content.{0,200}(could not be|did not match)"  # OpenAI
    r"|invalid .?(signature|data).? in .?(redacted_)?thinking"  # Anthropic
    r"|(corrupted|invalid) thought.signature|thought.signature is not valid",  # Gemini
    re.IGNORECASE,
)
# OpenAI sends this 429 when one request alone exceeds the limit for a minute, so waiting never helps.
_TOO_LARGE = re.compile("request too large", re.IGNORECASE)
_OVERFLOWS = {"context_length_exceeded", "exceed_context_size_error", "model_context_window_exceeded"}
# Most servers have no code for a history that is too long, so their messages are matched.
_OVERFLOW_WORDS = re.compile(
    "|".join(
        (
            r"maximum (context|prompt|model) length",  # OpenAI, Azure, vLLM, Mistral, OpenRouter, DeepSeek, xAI
            r"(exceed|longer than|greater than).{0,40}context (window|size|length|limit)",  # llama.cpp, LM Studio
            r"context (window|size|length).{0,20}exceed",  # LiteLLM, MiniMax
            r"reduce the length of the messages",  # Groq, Cerebras
            r"(prompt|input) (is )?too long",  # Anthropic, Bedrock, Ollama
            r"(input|prompt) (token count|tokens|length).{0,30}exceed",  # Gemini, Copilot
            r"exceeded model token limit",  # Moonshot
        )
    ),
    re.IGNORECASE,
)
_REMEDIES = {
    401: "Check api_key, or the provider's variable for it, such as OPENAI_API_KEY or ANTHROPIC_API_KEY.",
    404: "Check the model's name, and base_url, which for OpenAI's APIs usually ends in /v1.",
}


class Fault(Exception):
    """A failed attempt, which the retry loop either retries or turns into an error of the class `kind`.

    `what` completes the sentence "Model X at Y ...". `detail` is the provider's text, which may quote a credential.
    `transient` is True if another attempt may succeed.
    """

    def __init__(
        self,
        what: str,
        detail: str = "",
        *,
        remedy: str = "",
        transient: bool,
        retry_after: float | None = None,
        kind: type[ModelError] = ModelError,
        objection: str = "",
        is_about_reasoning: bool = False,
    ) -> None:
        super().__init__(what)
        self.what, self.detail, self.remedy = what, detail, remedy
        self.transient, self.retry_after, self.kind = transient, retry_after, kind
        self.objection = objection
        """Everything that the provider said, if it found the request invalid."""
        self.is_about_reasoning = is_about_reasoning
        self.secrets: list[str | None] = []
        """The credentials that were sent, which must be redacted from `detail`."""
        self.heeded: set[str] = set()
        """The fields that the provider had already complained about when the request was built."""

    def objects_to(self, field: str) -> bool:
        """Return whether the provider found the request invalid and named this field of it."""
        return bool(re.search(rf"(['\"`]|: ){field}\b", self.objection))


def cut_off() -> Fault:
    remedy = "None of it was used. Raise max_completion_tokens (or max_tokens), or the server's context size."
    return Fault("was cut off by the length limit", remedy=remedy, transient=False)


def refused(reason: str) -> Fault:
    return Fault("refused to answer", reason, transient=False, kind=ModelRefusedError)


def filtered() -> Fault:
    return refused("the provider's content filter stopped the reply")


def overflowed(detail: str) -> Fault:
    return Fault("has no room for the history", detail, transient=False, kind=ContextOverflowError)


def unusable_image(detail: str) -> Fault:
    """Return the fault for a bad image. The engine recognises its wording, and asks again without the attachment."""
    return Fault("cannot load an image", detail, transient=False)


def unreadable(detail: str) -> Fault:
    return Fault("sent no usable reply", detail, transient=True)


@contextmanager
def shape_of(sent: Any) -> Iterator[None]:
    """Turn the errors of a block that trusts the shape of a provider's JSON into a fault that quotes `sent`."""
    try:
        yield
    except (AttributeError, LookupError, TypeError) as error:
        raise unreadable(f"it has an unexpected shape: {sent}") from error


def reported(error: Any) -> Fault:
    """Return the fault for an error inside an HTTP 200.

    The request was accepted, so the error counts as temporary unless it says otherwise.
    """
    status = next((int(label) for label in _labels(error) if label.isdecimal() and len(label) == 3), None)
    transient = status in (408, 429) or status >= 500 if status else not _labels(error) & _REJECTIONS
    fault = Fault("reported an error", _words(error), transient=_may_pass(error, transient))
    return _of_its_own_kind(error, status) or fault


def raised(error: Exception) -> Fault:
    """Return the fault for an exception of the SDK, or of the network under it."""
    failure = classify(error, {})
    body = getattr(error, "body", None)
    if isinstance(body, list) and body:  # Gemini wraps its error in a list.
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    status = getattr(error, "status_code", 0)
    return _of_its_own_kind(body, status) or Fault(
        f"failed with {failure.message}",
        _words(body) if body else str(error.__cause__ or "") or str(error),
        remedy=_REMEDIES.get(status, ""),
        transient=_may_pass(body, failure.category == "transient" or type(error).__name__ in _GARBLED),
        retry_after=_precise_wait(error) or failure.retry_after,
        objection=str(body) if status in (400, 422) else "",
    )


def check_finish(reason: object) -> None:
    """Raise a `Fault` if this finish reason, in any provider's words, says that the reply is not whole."""
    if reason in ("content_filter", "refusal", "sensitive"):
        raise filtered()
    if reason in ("model_length", "model_context_window_exceeded"):
        raise overflowed("the reply was cut off where the context window ends")
    if reason in ("length", "max_tokens"):
        raise cut_off()
    if reason in ("error", "abort", "network_error", "insufficient_system_resource"):
        raise reported(f"finish_reason is {reason!r}")


def _precise_wait(error: Exception) -> float | None:
    """Return the seconds to wait from `retry-after-ms`, which OpenAI and Azure send with or without Retry-After."""
    headers: Any = getattr(getattr(error, "response", error), "headers", None)
    try:
        seconds = float(headers["retry-after-ms"]) / 1000
    except (LookupError, TypeError, ValueError):
        return None
    return seconds if is_number(seconds) else None


def _of_its_own_kind(error: Any, status: int | None) -> Fault | None:
    """Return the fault for a refusal, an overflow, unreadable reasoning or a bad image, or None for any other error."""
    labels, words = _labels(error), _words(error)
    if any(map(_FILTERS.fullmatch, labels)):
        return refused(words)
    if labels & _MODEL_SLIPS:  # Such an error quotes whatever the model wrote, so its words prove nothing.
        return None
    if status == 413 or labels & _OVERFLOWS or _TOO_LARGE.search(words):
        return overflowed(words)
    if status == 429:  # A rate limit's message speaks of tokens too, and could be taken for an overflow.
        return None
    if _OVERFLOW_WORDS.search(words):
        return overflowed(words)
    if status and status >= 500:
        return None
    if _REASONING_WORDS.search(words):
        return Fault("cannot read earlier reasoning", words, transient=False, is_about_reasoning=True)
    return unusable_image(words) if any(map(_IMAGE_CODES.fullmatch, labels)) else None


def _may_pass(error: Any, by_status: bool) -> bool:
    """Return whether an error is temporary. `by_status` is the verdict of its status, which its code can overrule."""
    labels = _labels(error)
    return bool(labels & _MODEL_SLIPS) or (by_status and not any(map(_LASTING.fullmatch, labels)))


def _labels(error: Any) -> set[str]:
    return {str(error[key]) for key in ("code", "type") if error.get(key)} if isinstance(error, dict) else set()


def _words(error: Any) -> str:
    if isinstance(error, dict) and error.get("message"):
        words = f"{error['message']} [{error['code']}]" if error.get("code") else str(error["message"])
        # OpenRouter says only that its provider failed, and keeps the reason here.
        cause = error["metadata"].get("raw") if isinstance(error.get("metadata"), dict) else None
        return f"{words} {cause}" if cause else words
    return str(error)
