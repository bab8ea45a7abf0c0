"""The key of an encrypted journal, as people give it."""

import json
import os
import re
import secrets
from dataclasses import dataclass, field

from durable_agent import credentials
from durable_agent.errors import InvalidInputError, JournalError

VARIABLE = "DURABLE_AGENT_KEY"
_PREFIX = "dak_"
_AROUND = "\"'`\u2018\u2019\u201c\u201d\ufeff"
"""Quotes and a byte order mark, which come along when a key is pasted or saved."""


class MalformedKeyError(InvalidInputError, JournalError):
    """As a `JournalError` it never reaches a model, and Celery keeps the message until the key is mended."""


def new_key() -> str:
    """A random key for `Journal(key=)` or DURABLE_AGENT_KEY. Without it, a journal's content is lost for good."""
    return _PREFIX + secrets.token_hex(32)


@dataclass(frozen=True)
class Key:
    material: bytes = field(repr=False)

    @classmethod
    def given(cls, key: object) -> "Key | None":
        """The key that was passed, or else the environment's."""
        if key is not None:
            return cls.parse(key)
        return cls.parse(os.environ[VARIABLE], VARIABLE) if VARIABLE in os.environ else None

    @classmethod
    def parse(cls, key: object, origin: str = "key") -> "Key":
        """The errors quote nothing, since a malformed key may be most of the right one."""
        if hasattr(key, "get_secret_value"):
            key = key.get_secret_value()
        if isinstance(key, bytes):
            key = key.decode(json.detect_encoding(key), errors="replace")
        if not isinstance(key, str):
            raise MalformedKeyError(
                f"{origin} must be the text that `durable-agent new-key` prints, and not a {type(key).__name__}."
            )
        text = "".join(key.split()).strip(_AROUND)
        if not text:
            raise MalformedKeyError(
                f"{origin} is empty. Give the journal's key, or for a journal with no encryption do not set it at all."
            )
        if not (found := re.fullmatch(f"{_PREFIX}([0-9a-f]{{64}})", text, re.IGNORECASE | re.ASCII)):
            raise MalformedKeyError(
                f"{origin} is not a key. A key is {_PREFIX} and 64 hex digits, as `durable-agent new-key` prints it, "
                f"and this has {len(text)} characters in all. Check that the whole key was copied."
            )
        credentials.remember(found[1])
        return cls(bytes.fromhex(found[1]))
