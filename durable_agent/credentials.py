"""What counts as a secret, and how it is kept out of what leaves the process.

How much is hidden depends on what a mistake would cost:

- A person approves an *argument*, so `hide` takes only what is certainly a secret.
- A *default* is the program's own, so `is_secret` also takes what is probably one.
- An *error* may quote anything, so `redact` also goes by known values and by shapes.
- A *traceback* is for the log alone, so `redact_traceback` takes the most.
"""

import dataclasses
import functools
import json
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any
from urllib.parse import quote, quote_plus, unquote

REDACTED = "[redacted]"

Path = Sequence[str | int]
"""The names and indexes that lead to a part of a call's arguments."""

_CERTAIN = (
    r"passw(?:or)?d|passphrase|secret|cv[vc]2?|(?:api|private|secret|secret_access|signing|encryption)_?key"
    r"|(?:access|api|auth|bearer|bot|refresh|security|session)_?token"
)
_CERTAIN_NAME = re.compile(rf"(^|_)({_CERTAIN})$")
_LIKELY_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|(^|_)(pwd|pin|dsn|cookie)$"
    r"|(^|_)(api|access|private|signing|auth|license|encryption)_?key"
)
_AMBIGUOUS_NAME = re.compile(r"(^|_)(token|auth)$|^key$")
"""Names that may also stand for a currency, a column or a method, as in sell_token="USDC"."""
_POSSIBLE_NAME = re.compile(r"(^|_)(key|token|auth|pass|pat|sig|signature)$")
_SECRET_COLUMN = re.compile(r"(passw(or)?d|secret|key|token)_(hash|digest)$|(^|_)(token|credentials?|dsn|pwd)$")
_PUBLIC_VALUE = re.compile(r".{0,5}|0x[0-9a-fA-F]{40}")
"""Values that are no secret even under such a name: a currency's symbol, or the address of its contract."""
_SECRET_HEADER = re.compile("auth|key|token|secret|password", re.IGNORECASE)
_PUBLIC_HEADER = re.compile(
    "(accept|content-|x-stainless-).*|(api|anthropic)-(version|beta)|connection|host|user-agent"
)

# In each of these patterns, the group `secret` is the part to remove.
_URL_PASSWORD = re.compile(r"://[^/\s:?#\\]*:(?!\d*[?#\\])(?P<secret>[^/\s]+)@")
_URL_QUERY = re.compile(r"[?&](?P<name>[\w.-]{1,40})=(?P<secret>[^\s&#'\"<>]+)")
_SCHEME = re.compile(r"\b(?:[Bb]earer|Basic) +(?P<secret>(?![A-Za-z][a-z-]{0,19}\b(?![\w.~+/=-]*\w))[\w.~+/=-]{8,})")
_NAMED = f"(?i:{_CERTAIN.replace('_', '[-_]')})"
_ASSIGNMENTS = (
    re.compile(_NAMED + r"""(=|\\?["']: ?)b?(?P<quote>\\?["'])(?P<secret>(?!\.\.\.).{1,4096}?)(?<!\\)(?P=quote)"""),
    re.compile(_NAMED + r"""=(?!b?["']|\.)(?P<secret>[^\s&;,'"()]+)"""),
    # Only a long value with a digit, since "password: too short" is prose.
    re.compile(_NAMED + r": (?P<secret>(?=[\w-]{0,40}\d)[\w+/=-]{12,})"),
)
_ISSUED = re.compile(
    r"(?P<secret>\b(sk-[\w*-]{8,}|([rs]k_(live|test)|whsec|gh[pousr]|github_pat)_\w{8,}|xox[a-z]-[\w-]{10,}"
    r"|AKIA[A-Z0-9]{16}|AIza[\w-]{30,}|(?<!-)eyJ[\w-]{8,}\.[\w.-]{8,})"
    r"|(?<=/bot)\d+:[\w-]{20,}|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=/api/webhooks/)\d+/[\w-]{20,}"
    r"|(?<=://)[\w-]{16,}(?=@)|-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s\\+/=]*(-----END [A-Z ]*-----)?)"
)
_SECRET_TEXT = re.compile(
    r"://[^/\s@]*:[^/\s]*@|(?i:\b(password|pwd|secret|token|api_?key|sig)=|^bearer\s)"
    r"|^([rs]k[-_]|gh[pousr]_|xox[a-z]-|AKIA|AIza|eyJ)\S{12}|^-----BEGIN"
)
_HINT = re.compile("pass|secret|cv[vc]|key|token|://|bearer |basic ")

_SHORTEST = 8
"""The least length of a secret. A shorter text may be a word, such as the "ollama" that a local server takes as key."""
_SHORTEST_ARGUMENT = 4
_MOST_FIELDS = 100


class _Known:
    """The spellings of the latest secrets of one kind. It is bounded, as a service may meet a new token per request."""

    def __init__(self) -> None:
        self.spellings: dict[str, None] = {}
        self._lock = threading.Lock()
        # A fork may come while another thread holds the lock.
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    def add(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            with self._lock:
                for spelling in _spellings(secret):
                    self.spellings.pop(spelling, None)
                    self.spellings[spelling] = None
                while len(self.spellings) > 10_000:
                    del self.spellings[next(iter(self.spellings))]


# They are kept apart, so that a flood of one kind cannot push out the others.
_configured, _of_deps, _of_arguments = _Known(), _Known(), _Known()


def is_secret(name: str, value: Any) -> bool:
    """Return True if this default value of a parameter or a field with this name is probably a secret."""
    if hasattr(value, "get_secret_value"):
        return True
    if value is None or isinstance(value, bool) or not (text := str(value)):
        return False
    words = _words(name)
    if _CERTAIN_NAME.search(words) or _LIKELY_NAME.search(words):
        return True
    if _PUBLIC_VALUE.fullmatch(text):
        return False
    is_known = text in _configured.spellings or any(held_by(text, name))
    return bool(is_known or _AMBIGUOUS_NAME.search(words) or _SECRET_TEXT.search(text) or _ISSUED.search(text))


def may_be_ordinary(name: str, value: Any) -> bool:
    """Return True if a default looks secret only by a name such as `key`, which could as well name a file."""
    words = _words(name)
    return not (_CERTAIN_NAME.search(words) or _LIKELY_NAME.search(words) or is_secret("", value))


def is_secret_column(name: str, value: Any) -> bool:
    """Return True if this column of a record that a tool returns is a secret. Most "..._key" columns only name rows."""
    if not isinstance(value, str | bytes):
        return False
    is_named = is_secret_name(name) or (_SECRET_COLUMN.search(_words(name)) and not _PUBLIC_VALUE.fullmatch(str(value)))
    return bool(value and is_named) or is_secret("", value)


def is_secret_name(name: str) -> bool:
    """Return True if text that a model sends under this name is certainly a secret."""
    return bool(_CERTAIN_NAME.search(_words(name)))


def is_declared_secret(schema: dict[str, Any]) -> bool:
    """Return True if a JSON schema describes a secret, as that of a `SecretStr` does."""
    # An API may also mark an amount or a whole record as write-only, because its replies lack it.
    return schema.get("format") == "password" or (schema.get("writeOnly") is True and schema.get("type") == "string")


def remember(secret: str) -> None:
    """Have `redact` remove this credential from now on, in the whole process.

    A credential that could be an ordinary word is ignored. Pass that to `redact` itself, for the texts that may quote
    it.
    """
    _configured.add(filter(_is_distinct, [secret.strip()]))


def remember_deps(deps: object) -> None:
    """Have `redact` remove the credentials among a run's deps."""
    _of_deps.add(filter(_is_distinct, held_by(deps)))


def remember_arguments(secrets: Iterable[str]) -> None:
    """Keep a call's secret arguments out of tracebacks. A model chose them, so they change no other call's errors."""
    _of_arguments.add(secrets)


def held_by(holder: object, name: str = "", depth: int = 3) -> Iterator[str]:
    """Yield the credentials in a setting, or in an object's fields. No property is read, since it might do anything."""
    with suppress(Exception):
        if hasattr(type(holder), "get_secret_value"):
            plain = holder.get_secret_value()  # type: ignore[attr-defined]
            yield plain.decode() if isinstance(plain, bytes) else str(plain)
        elif isinstance(holder, str):
            if len(holder) <= 10_000:
                yield from _in_setting(name, holder)
                yield from _in_url(holder)
        elif depth:
            for field, value in islice(_fields(holder), _MOST_FIELDS):
                yield from held_by(value, str(field), depth - 1)


def in_environment() -> set[str]:
    """Return the credentials among this process's environment variables."""
    return {
        secret for name, value in os.environ.copy().items() for secret in held_by(value, name) if _is_distinct(secret)
    }


def in_request(sent: Iterable[tuple[str, str]]) -> list[str]:
    """Return the credentials among an HTTP request's headers and query parameters, given as names and values."""
    return [
        value.split(maxsplit=1)[-1] if "authorization" in name.lower() and value.strip() else value
        for name, value in sent
        # A gateway may call its credential anything.
        if _SECRET_HEADER.search(name) or (len(value) >= _SHORTEST and not _PUBLIC_HEADER.fullmatch(name.lower()))
    ]


def redact(text: str, *also: str | None) -> str:
    """Return an error's text without known credentials, those in `also`, and whatever has the shape of one."""
    given = [secret.strip() for secret in also if secret and secret.strip()]
    return without_lookalikes(_without(text, [*_of_program(), *_of_deps.spellings.copy(), *_all_spellings(given)]))


def without_known(text: str, deps: object) -> str:
    """Remove the credentials of the program and of these deps. Nothing is guessed, so this suits instructions."""
    return text and _without(text, [*_of_program(), *_all_spellings(filter(_is_distinct, held_by(deps)))])


def without_lookalikes(text: str) -> str:
    """Remove whatever has the shape of a credential."""
    for pattern in (_URL_PASSWORD, _SCHEME, _ISSUED, *_ASSIGNMENTS):
        text = pattern.sub(_blanked, text)
    return _URL_QUERY.sub(lambda found: _blanked(found) if _is_secret_query(found) else found[0], text)


def redact_traceback(text: str) -> str:
    """Remove what `redact` does, and also secret arguments and every value in a URL's query."""
    return _URL_QUERY.sub(_blanked, _without(redact(text), _of_arguments.spellings.copy()))


def remove(value: Any, secrets: Sequence[str]) -> Any:
    """Remove exactly these secrets from the strings of a JSON value. Nothing is guessed, so this suits a result."""
    return _removed(value, _all_spellings(secrets)) if secrets else value


def may_hold_secret(arguments: str) -> bool:
    """Check a call's JSON quickly. If this returns False, `hide` finds nothing but what was declared secret."""
    return bool(_HINT.search(arguments.lower()))


def hide(arguments: dict[str, Any], declared: Iterable[Path]) -> tuple[dict[str, Any], list[str]]:
    """Return a call's arguments as they may be shown, and the secrets that were taken out of them."""
    paths, taken = set(map(tuple, declared)), list[str]()

    def take(found: re.Match[str]) -> str:
        taken.extend((found["secret"], unquote(found["secret"])))
        return _blanked(found)

    def shown(value: Any, path: tuple[str | int, ...], is_named: bool) -> Any:
        if value is None or value == "":
            return value
        if path in paths or (is_named and type(value) in (str, int)):
            taken.extend(_texts(value))
            return REDACTED
        if isinstance(value, dict):
            return {name: shown(part, (*path, name), is_secret_name(name)) for name, part in value.items()}
        if isinstance(value, list):
            return [shown(item, (*path, n), is_named) for n, item in enumerate(value)]
        if not isinstance(value, str):
            return value
        if found := _SCHEME.fullmatch(value):
            return take(found)
        value = _URL_PASSWORD.sub(take, value)
        return _URL_QUERY.sub(lambda found: take(found) if is_secret_name(found["name"]) else found[0], value)

    hidden = {name: shown(part, (name,), is_secret_name(name)) for name, part in arguments.items()}
    return hidden, [secret for secret in taken if len(secret.strip()) >= _SHORTEST_ARGUMENT]


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[-.]", "_", name).lower()


def _of_program() -> list[str]:
    return [
        *_configured.spellings.copy(),
        *_all_spellings(secret.strip() for secret in in_environment() if secret.strip()),
    ]


def _is_distinct(secret: str) -> bool:
    """Return False for a secret that could be a word, such as the password "postgres", which other texts need."""
    return len(secret) >= _SHORTEST and not re.fullmatch("[a-z]{,9}", secret)


def _in_setting(name: str, value: str) -> Iterator[str]:
    """Yield a setting's value if its name says that it is a credential, and not the place where one is kept."""
    words = _words(name)
    if _CERTAIN_NAME.search(words):
        yield value
    elif "://" in value or value.startswith(("/", "~", "./")) or re.search("_(id|name|file|type|method)$", words):
        return
    elif _LIKELY_NAME.search(words):
        yield from {value, *(found["secret"] for found in _SCHEME.finditer(value))}
    elif _POSSIBLE_NAME.search(words) and len(value) >= 16 and not _PUBLIC_VALUE.fullmatch(value):
        yield value


def _in_url(text: str) -> Iterator[str]:
    if "://" in text:
        for found in (*_URL_PASSWORD.finditer(text), *filter(_is_secret_query, _URL_QUERY.finditer(text))):
            yield from {found["secret"], unquote(found["secret"])}


def _is_secret_query(found: re.Match[str]) -> bool:
    words = _words(found["name"])
    is_possible = _POSSIBLE_NAME.search(words) or _LIKELY_NAME.search(words)
    return bool(_CERTAIN_NAME.search(words) or (is_possible and not _PUBLIC_VALUE.fullmatch(found["secret"])))


def _fields(holder: object) -> Iterable[tuple[object, object]]:
    if type(holder) is dict:
        return holder.items()
    if isinstance(holder, tuple):
        return zip(getattr(holder, "_fields", ()), holder, strict=False)
    if dataclasses.is_dataclass(type(holder)):
        return ((field.name, getattr(holder, field.name, None)) for field in dataclasses.fields(holder))  # type: ignore[arg-type]
    return dict(object.__getattribute__(holder, "__dict__")).items()


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for part in (value.values() if isinstance(value, dict) else value) for text in _texts(part)]
    return [] if value is None or isinstance(value, bool) else [str(value)]


def _blanked(found: re.Match[str]) -> str:
    start, end = found.span("secret")
    return found.string[found.start() : start] + REDACTED + found.string[end : found.end()]


def _removed(value: Any, spellings: list[str]) -> Any:
    if isinstance(value, dict):
        return {name: _removed(part, spellings) for name, part in value.items()}
    if isinstance(value, list):
        return [_removed(item, spellings) for item in value]
    return _without(value, spellings) if isinstance(value, str) else value


def _without(text: str, spellings: Iterable[str]) -> str:
    for secret in sorted({each for each in spellings if each in text}, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, REDACTED)
        else:  # A stand-in such as "x" must not eat letters out of words.
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", REDACTED, text)
    return text


def _all_spellings(secrets: Iterable[str]) -> list[str]:
    return [spelling for secret in secrets for spelling in _spellings(secret)]


def _spellings(secret: str) -> set[str]:
    """Return the secret as it is, and as it is written in a URL, in JSON and by Python's `repr`."""
    if secret.isascii() and secret.isalnum():
        return {secret}
    in_json, raw = json.dumps(secret)[1:-1], secret.encode(errors="replace")
    in_urls = quote(raw), quote(raw, safe=""), quote_plus(raw)
    quoted = in_json, in_json.replace("/", r"\/"), json.dumps(secret, ensure_ascii=False)[1:-1], repr(secret)[1:-1]
    return {secret, *in_urls, *quoted}
