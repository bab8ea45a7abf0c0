"""The cryptography of an encrypted journal. Only a process that has a key imports this module.

The user's key encrypts the content. It also *wraps* (encrypts) the journal's *secret*, which survives a change of key.
The secret hides the hashes by which rows are found, so that nobody can check a guess against them. Its first half is
random. Its second half comes from the journal's first key, and serves only to name receipts.

All encryption is AES-256-SIV (RFC 5297), an AEAD that needs no nonce, so no number of writes wears a key out. Each text
is bound to a *place*, such as its column and row. Equal texts have equal ciphertexts only in the same place.
"""

import binascii
import functools
import hmac
import os
import zlib
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from durable_agent.journal.schema.keys import Key

Fault = Literal["changed", "foreign", "plain"]
"""Why a value cannot be decrypted: it was altered, it belongs to another place or key, or it was never encrypted."""
_PREFIX = b"enc:"
_BODY_AT = len(_PREFIX) + 8
_REMEMBERED = 1024
"""The size of the caches of hidden hashes. A step uses its hashes several times, and concurrent runs take turns."""


class Unopened(Exception):
    """A value cannot be decrypted, for the reason in `fault`."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Box:
    """Encrypts (*seals*) and decrypts (*opens*) text under one key.

    A sealed value is a prefix, a checksum and the ciphertext in base64. The checksum adds no security. It lets an error
    say whether a value was damaged or moved.
    """

    def __init__(self, key: bytes) -> None:
        aead = AESSIV(key)
        self._encrypt, self._decrypt = aead.encrypt, aead.decrypt

    def seal(self, text: str, place: str) -> str:
        # The dot is there because before OpenSSL 3.5, this cipher refuses an empty text.
        body = binascii.b2a_base64(self._encrypt(b"." + text.encode(), [place.encode()]), newline=False)
        return (b"%b%08x%b" % (_PREFIX, zlib.crc32(body), body)).decode()

    def open(self, stored: str | bytes, place: str) -> str:
        raw = stored.encode() if isinstance(stored, str) else stored  # SQLite lets any column hold a BLOB.
        body = raw[_BODY_AT:]
        head = b"%b%08x" % (_PREFIX, zlib.crc32(body))
        if not raw.startswith(head):
            was_sealed = raw.startswith(_PREFIX) or raw.startswith(head[len(_PREFIX) :], len(_PREFIX))
            raise Unopened("changed" if was_sealed else "plain")
        try:
            return self._decrypt(binascii.a2b_base64(body), [place.encode()])[1:].decode()
        except (InvalidTag, ValueError):
            raise Unopened("foreign") from None


class Cipher:
    """The keys of one journal, which are derived from the user's key and the journal's secret."""

    def __init__(self, key: Key, secret: bytes) -> None:
        self._secret = secret
        self.wrapped = _wrapper(key).seal(secret.hex(), "secret")
        """The secret as the journal stores it."""
        self.content = Box(_derive(key.material, b"content " + secret))
        self.lasting = Box(_derive(secret, b"lasting"))
        """The box for values that a change of key does not rewrite."""
        self._blinding = _derive(secret, b"blinding")
        self.hide = functools.lru_cache(_REMEMBERED)(functools.partial(self.lasting.seal, place="hash"))
        """A function that gives the stored form of a hash. That is the same in every column, so joins work."""
        self.reveal = functools.lru_cache(_REMEMBERED)(functools.partial(self.lasting.open, place="hash"))
        """The inverse of `hide`."""
        self.mark = functools.lru_cache(_REMEMBERED)(functools.partial(_mark, _derive(secret, b"marks")))
        """A function that gives the stored form of a mark, a 64-bit hash. Unlike `hide`, it cannot be reversed.

        An integer column has no room for the authentication tag that encryption would add.
        """

    @classmethod
    def new(cls, key: Key) -> "Cipher":
        """Return the cipher for a journal that is about to be encrypted, with a new secret."""
        return cls(key, os.urandom(32) + _derive(key.material, b"receipts")[:32])

    @classmethod
    def unwrap(cls, key: Key, wrapped: str) -> "Cipher":
        """Return the cipher of a journal from its stored secret. Raise `Unopened` if the key does not fit."""
        return cls(key, bytes.fromhex(_wrapper(key).open(wrapped, "secret")))

    def under(self, key: Key) -> "Cipher":
        """Return this journal's cipher for a new key. The secret stays the same."""
        return Cipher(key, self._secret)

    def blind(self, text: str) -> str:
        """Return an HMAC of the text in hex, for use in an id that is derived from content."""
        return hmac.digest(self._blinding, text.encode(errors="surrogatepass"), "sha256").hex()

    def blind_receipt(self, key: str) -> str:
        """Return the hidden form of a receipt's key.

        It is equal in all journals that began with the same user's key, so a receipt stops a duplicate even if its
        journal is lost.
        """
        return hmac.digest(self._secret[32:], key.encode(), "sha256").hex()


def _wrapper(key: Key) -> Box:
    return Box(_derive(key.material, b"wrapping"))


def _derive(key: bytes, purpose: bytes) -> bytes:
    """Derive a key for one purpose. The inputs are random, so this needs only HKDF's second step, a single HMAC."""
    return hmac.digest(key, purpose + b"\1", "sha512")


def _mark(key: bytes, mark: int) -> int:
    return int.from_bytes(hmac.digest(key, mark.to_bytes(8, signed=True), "sha256")[:8], signed=True)
