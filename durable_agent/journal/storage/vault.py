"""Tracking whether a journal is encrypted, and whether this process has its key."""

from typing import TYPE_CHECKING, TypeVar

from durable_agent.errors import JournalError
from durable_agent.journal.schema.codec import Source
from durable_agent.journal.schema.keys import VARIABLE, Key
from durable_agent.journal.schema.rows import SEALED_NAMES

if TYPE_CHECKING:
    from durable_agent.journal.schema.cipher import Cipher

T = TypeVar("T")

SECRET = "SELECT max(secret) FROM encryption"
"""The query for the journal's wrapped secret, which gives NULL for a plain journal.

Every transaction runs it, since another process may have changed the key.
"""


class Vault:
    """The state of one journal's encryption, as this process last saw it.

    Without the key, an encrypted journal can be counted and copied. Reading its content or changing it is refused.
    """

    def __init__(self, location: str, key: Key | None) -> None:
        self._location, self._key = location, key
        self.secret: str | None = None
        """The latest result of the query `SECRET`."""
        self.cipher: Cipher | None = None
        """The journal's cipher, or None if the journal is plain or this process has no key."""
        if key:
            try:
                import durable_agent.journal.schema.cipher  # noqa: F401
            except ImportError as error:
                raise JournalError(
                    "An encrypted journal needs cryptography: pip install 'durable-agent[encryption]'"
                ) from error

    def setup(self) -> str:
        """Return the SQL that makes a new journal encrypted, or "" without a key.

        It runs in the transaction that creates the journal, so that no other process finds the journal plain.
        """
        if not self._key:
            return ""
        from durable_agent.journal.schema.cipher import Cipher

        return f"INSERT INTO encryption (secret) VALUES ('{Cipher.new(self._key).wrapped}');"

    def admit(self, secret: str | None) -> None:
        """Take note of the result of `SECRET`. Raise `JournalError` if this process has a key that does not fit it."""
        if self._key and not (self.cipher and secret == self.secret):
            self.cipher = self._unwrap(self._key, secret)
        self.secret = secret

    def admit_writer(self, secret: str | None) -> None:
        """Call `admit`, and also raise if the journal is encrypted and this process has no key."""
        self.admit(secret)
        if secret is not None and not self._key:
            raise self._missing_key()

    @property
    def is_encrypted(self) -> bool:
        return self.secret is not None

    @property
    def lacks_key(self) -> bool:
        return self.is_encrypted and not self._key

    def readable(self, source: Source[T]) -> Source[T]:
        """Return a source that decrypts its rows if need be. Raise if it selects content and the key is missing."""
        if self.cipher:
            from durable_agent.journal.schema import sealing

            return sealing.opened(self.cipher, source)
        if self.lacks_key and not SEALED_NAMES.isdisjoint(source.selected):
            raise self._missing_key()
        return source

    def _missing_key(self) -> JournalError:
        return JournalError(
            f"The journal {self._location} is encrypted, and no key was given. "
            f"Set {VARIABLE} to its key, or open it with Journal(location, key=...)."
        )

    def _unwrap(self, key: Key, secret: str | None) -> "Cipher":
        from durable_agent.journal.schema.cipher import Cipher, Unopened

        if secret is None:
            raise JournalError(
                f"A key was given, but the journal {self._location} is not encrypted. Convert it with "
                f"`durable-agent encrypt`, or to use it as it is, give no key and unset {VARIABLE}."
            )
        try:
            return Cipher.unwrap(key, secret)
        except Unopened as error:
            if error.fault != "foreign":
                problem = "its encryption.secret has been changed. Put that value back from a backup."
            elif self.cipher:
                problem = "its key has been changed since it was opened. Open it again with the new key."
            else:
                problem = f"this is the wrong key. Give the one that it was encrypted with, as key= or {VARIABLE}."
            raise JournalError(f"The journal {self._location} cannot be decrypted: {problem}") from None
