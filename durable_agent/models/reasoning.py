"""Reasoning that a provider once sent and can no longer read, as after a change to another organisation's key.

It stays in the journal, and would otherwise fail every later request of its thread.
"""

from dataclasses import replace

from durable_agent.models.protocol import ModelRequest
from durable_agent.records import Message

_MOST_KEPT = 100_000


class RejectedReasoning:
    """One model's memory of it. Reasoning that comes later is sent as usual."""

    def __init__(self) -> None:
        self._hashes: set[int] = set()

    def left_out_of(self, request: ModelRequest) -> ModelRequest:
        if not self._hashes:
            return request
        # A plain dict has no `native`.
        return replace(request, messages=[dict(m) if _hash_of(m) in self._hashes else m for m in request.messages])

    def add(self, request: ModelRequest) -> bool:
        """Reject all the reasoning of this request, since no provider says which. Tell whether it had any."""
        hashes = {found for message in request.messages if (found := _hash_of(message)) is not None}
        if len(self._hashes) > _MOST_KEPT:
            self._hashes = set()
        self._hashes |= hashes
        return bool(hashes)


def _hash_of(message: Message) -> int | None:
    native = getattr(message, "native", None)
    return hash(str(native)) if native else None
