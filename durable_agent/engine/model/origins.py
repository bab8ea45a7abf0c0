"""Marks replies with what produced them: the model, the instructions and the tools' schemas."""

import base64
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from durable_agent import credentials
from durable_agent.journal.schema.rows import OriginRow, TextRow
from durable_agent.journal.transitions.calls import Turn
from durable_agent.models.protocol import Model, Reply, name_of
from durable_agent.text import shorten, storable, to_json

_LONGEST_NAME = 200
_DIGEST_BYTES = 12


class Origins:
    """Marks the replies of one execution. Only the model can change in it, so the texts are hashed just once."""

    def __init__(self, model: Model, schemas: Sequence[dict[str, Any]], deps: object) -> None:
        self._model, self._schemas, self._deps = model, schemas, deps
        self._texts: tuple[TextRow, TextRow] | None = None
        self._last: tuple[str | None, str | None] | None = None

    def marked(self, turn: Turn, reply: Reply, instructions: str) -> Turn:
        """Return the turn with its origin, or unchanged if the previous reply had the same origin."""
        if (reply.model, reply.host) == self._last:
            return turn
        assert turn.reply
        self._last = reply.model, reply.host
        if not self._texts:
            # A schema that is given as a dict may hold values that JSON lacks, which a custom model can still take.
            schemas = json.dumps(self._schemas, ensure_ascii=False, separators=(",", ":"), default=str)
            self._texts = _text(credentials.without_known(instructions, self._deps)), _text(storable(schemas))
        model, host = _name(reply.model or name_of(self._model)), reply.host and _name(reply.host)
        parts = model, host, self._texts[0].digest, self._texts[1].digest
        origin = OriginRow(_digest("origin", to_json(parts)), *parts)
        return Turn(turn.reply._replace(origin=origin.digest), turn.calls, (origin, *self._texts))


def _name(given: object) -> str:
    return storable(shorten(credentials.without_lookalikes(str(given)), _LONGEST_NAME))


def _text(content: str) -> TextRow:
    return TextRow(_digest("text", content), content)


def _digest(kind: str, content: str) -> str:
    """Return a short hash, since every run stores one."""
    return base64.urlsafe_b64encode(hashlib.sha256(f"{kind} {content}".encode()).digest()[:_DIGEST_BYTES]).decode()
