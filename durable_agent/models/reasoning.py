"""Leaving out reasoning that a provider once sent and cannot read any more.

That happens after a change to another organisation's key, for example. The reasoning stays in the journal, and would
otherwise fail every later request of its thread.
"""

from dataclasses import replace

from durable_agent.models.protocol import ModelRequest
from durable_agent.records import Message

_MOST_KEPT = 100_000


class RejectedReasoning:
    """One model's record of the reasoning that its provider has rejected. Later reasoning is sent as usual."""

    def __init__(self) -> None:
        self._hashes: set[int] = set()

    def left_out_of(self, request: ModelRequest) -> ModelRequest:
        """Return the request without the reasoning that has been rejected."""
        if not self._hashes:
            return request
        # Copying a message into a plain dict drops its `native` attribute.
        return replace(request, messages=[dict(m) if _hash_of(m) in self._hashes else m for m in request.messages])

    def add(self, request: ModelRequest) -> bool:
        """Reject all reasoning in this request, since no provider says which is bad. Return whether there was any."""
        hashes = {found for message in request.messages if (found := _hash_of(message)) is not None}
        if len(self._hashes) > _MOST_KEPT:
            self._hashes = set()
        self._hashes |= hashes
        return bool(hashes)


def _hash_of(message: Message) -> int | None:
    native = getattr(message, "native", None)
    return hash(str(native)) if native else None
