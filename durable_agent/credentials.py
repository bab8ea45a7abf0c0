"""What counts as a secret, and so is neither shown nor stored."""

import json
import re
import threading
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, quote_plus

REDACTED = "[redacted]"

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|(^|_)(pwd|pin|dsn)$|_(token|auth)$"
    r"|(^|_)(api|access|private|signing|auth|license|encryption)_?key"
)
_SECRET_IF_LONG = ("token", "key", "auth")
"""These also name a currency, a column or a method, as in token="USDC"."""
_SECRET_TEXT = re.compile(
    r"://[^/\s@]*:[^/\s]*@|(?i:\b(password|pwd|secret|token|api_?key|sig)=|^bearer\s)"
    r"|^([rs]k[-_]|gh[pousr]_|xox[a-z]-|AKIA|AIza|eyJ)\S{12}|^-----BEGIN"
)
_SECRET_HEADER = re.compile("auth|key|token|secret|password", re.IGNORECASE)
_PUBLIC_HEADER = re.compile(
    "(accept|content-|x-stainless-).*|(api|anthropic)-(version|beta)|connection|host|user-agent"
)

_SHORTEST = 8
"""A shorter text may be an ordinary word, such as the "ollama" that stands in for a local server's key."""
_MOST_REMEMBERED = 10_000
_remembered: dict[str, None] = {}
"""The spellings of known credentials, oldest first."""
_remembering = threading.Lock()


def is_secret(name: str, value: Any) -> bool:
    """Of the value of a parameter or a field with this name."""
    if hasattr(value, "get_secret_value"):
        return True
    if value is None or isinstance(value, bool):
        return False
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", name).lower()
    is_named = _SECRET_NAME.search(words) or (words in _SECRET_IF_LONG and len(str(value)) > 5)
    return bool(is_named or _SECRET_TEXT.search(str(value)))


def remember(secret: str) -> None:
    """Have `redact` remove this credential from now on, in the whole process.

    One of under 8 characters is ignored. Pass that to `redact` itself, for the texts that may quote it.
    """
    if len(secret := secret.strip()) < _SHORTEST:
        return
    with _remembering:
        for spelling in _spellings(secret):
            _remembered.pop(spelling, None)
            _remembered[spelling] = None
        while len(_remembered) > _MOST_REMEMBERED:  # A service may fetch a new token for every request.
            del _remembered[next(iter(_remembered))]


def redact(text: str, *also: str | None) -> str:
    """Remove the remembered credentials, those in `also`, and whatever has the shape of one."""
    given = [spelling for secret in also if secret and secret.strip() for spelling in _spellings(secret.strip())]
    for secret in sorted((each for each in (*_remembered.copy(), *given) if each in text), key=len, reverse=True):
        # A stand-in such as "x" must not eat letters out of words.
        pattern = re.escape(secret) if len(secret) >= _SHORTEST else rf"(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, REDACTED, text)
    return re.sub(r"\bsk-[\w*-]{8,}", REDACTED, text)


def in_request(sent: Iterable[tuple[str, str]]) -> list[str]:
    """The credentials among the headers and query parameters of an HTTP request, as pairs of name and value."""
    return [
        value.split(maxsplit=1)[-1] if "authorization" in name.lower() and value.strip() else value
        for name, value in sent
        # A gateway may call its credential anything.
        if _SECRET_HEADER.search(name) or (len(value) >= _SHORTEST and not _PUBLIC_HEADER.fullmatch(name.lower()))
    ]


def _spellings(secret: str) -> set[str]:
    """As it is, in a URL, and in JSON."""
    in_json, raw = json.dumps(secret)[1:-1], secret.encode(errors="replace")
    return {secret, quote(raw), quote(raw, safe=""), quote_plus(raw), in_json, in_json.replace("/", r"\/")}
