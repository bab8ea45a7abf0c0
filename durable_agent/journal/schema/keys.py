"""Making the key of an encrypted journal, and parsing it as users give it."""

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
"""The characters that are stripped from a key: quotes and a byte order mark, which come with pasting or saving."""


class MalformedKeyError(InvalidInputError, JournalError):
    """The text that was given is not a key.

    It is a `JournalError` so that it never reaches a model, and so that Celery keeps the message until the key is
    fixed.
    """


def new_key() -> str:
    """Return a new random key for an encrypted journal, to pass as `Journal(key=...)` or in DURABLE_AGENT_KEY.

    Keep the key safe. Without it, the journal's content is lost for good.
    """
    return _PREFIX + secrets.token_hex(32)


@dataclass(frozen=True)
class Key:
    """A parsed key, which never shows its bytes."""

    material: bytes = field(repr=False)

    @classmethod
    def given(cls, key: object, origin: str = "key", variable: str = VARIABLE) -> "Key | None":
        """Return the key that was passed, or else the one in the environment variable, or else None."""
        if key is not None:
            return cls.parse(key, origin)
        return cls.parse(os.environ[variable], variable) if variable in os.environ else None

    @classmethod
    def parse(cls, key: object, origin: str = "key") -> "Key":
        """Parse a key or raise `MalformedKeyError`, whose message names the key's `origin`.

        The errors quote nothing, since a malformed key may be most of the right one.
        """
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
