"""Whether a call is a duplicate of an earlier one. Start at `compare`. Nothing here does I/O.

The verdict is "same", "unsure" or "new". A call is the *same* as an earlier one if the tool would receive the values
that it received then. It is *new* if nothing suggests that it is meant as a duplicate. In between the engine is
*unsure*, and asks a person. So a type or a validator that nobody thought of ends in a question, not in a guess.

Two views of a call's arguments matter: the *JSON* that the model sent, and the *values* that the tool receives after
validation and defaults. An effect's key is a hash of the JSON. Beside the key, the journal keeps the effect's `Traits`,
which give the verdict, and two *marks*. These are hashes of the JSON and of the values in their loose form (see
`forms.loose`), and only serve to find the few effects that are worth comparing through an index.

*Format 1* is the journal format of an earlier release. Its effects have no traits, and so are compared by their keys
and marks alone.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import Any, Literal, NamedTuple

from durable_agent import forms
from durable_agent.records import Window
from durable_agent.text import shorten, to_json

Verdict = Literal["same", "unsure", "new"]
Json = Mapping[str, Any]

_JSON_DIGITS = 32
"""The number of leading digits of an effect's key that depend on nothing but the JSON."""
_MOST_ADDED = 4
"""Any combination of this many of a tool's last defaults is allowed to have been added since an earlier call."""
_ABSENT: Any = object()
_UNSPACED_WORDS = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{4}")
"""Chinese, Japanese, Thai and their neighbours are written without spaces."""


class Reading(NamedTuple):
    """The values that a tool would receive, as plain data."""

    data: dict[str, Any]
    at_default: tuple[str, ...]
    """The parameters that have their default value."""
    unset: tuple[str, ...]
    """The fields that were left out, where the tool can tell that. It matters to one that sends a PATCH request."""
    constants: Json
    """The defaults that were filled in, by their paths. Generated and secret ones are not among them."""
    generated: tuple[str, ...]
    """The parameters with a part that was not sent and may come out differently next time."""
    unread: tuple[str, ...]
    """The paths of the nested names that were sent and that no field has. A model ignores those, or takes an alias."""


class Traits(NamedTuple):
    """What the journal keeps of an effect's values. It holds none of them, since a default may be a credential."""

    function: str
    """A digest of the function's `__qualname__`."""
    names: list[str]
    values: str
    """A digest of the values."""
    unset: list[str]
    key: str | None
    """A digest of the values of the key's parts, if the tool has a key."""
    sent: str | None = None
    """A digest of the JSON. The effect's key may come from an earlier call that spelled the same values differently."""

    def encoded(self) -> str:
        return to_json(self)

    @classmethod
    def decoded(cls, text: str) -> "Traits":
        return cls(*json.loads(text))


class Earlier(NamedTuple):
    """The parts of an earlier effect that a verdict needs. An effect that format 1 recorded has no `traits`."""

    key: str
    mark: int | None
    values_mark: int | None
    traits: str | None


class Identity(NamedTuple):
    """Everything that says which effect a call asks for."""

    window: Window
    key: str
    """The effect's key, unless an effect with the same JSON and other values has taken it. See `spare_key`."""
    mark: int
    """The mark of the JSON or, if the tool has an idempotency key, of the part of the JSON that makes up that key."""
    whole_marks: list[int]
    """The marks of the whole JSON. They find an effect from before the tool had this key or this window."""
    values_marks: list[int]
    """The mark of the values, followed by the marks that they would have had before a deploy added a parameter."""
    released_keys: list[str]
    """The keys that format 1 may have given to the effect."""
    traits: Traits
    reading: Reading
    by_function: bool
    """True if a function computes the idempotency key, so that the key's parts have no JSON of their own."""

    @property
    def spare_key(self) -> str:
        """The key to use if `key` belongs to an effect with other values."""
        return self.key[:_JSON_DIGITS] + forms.key(self.key, self.traits.encoded())[_JSON_DIGITS:]

    @property
    def as_earlier(self) -> Earlier:
        return Earlier(self.key, self.mark, self.values_marks[0], self.traits.encoded())

    def with_marks(self, stored: Callable[[int], int]) -> "Identity":
        """Return a copy with each mark as an encrypted journal stores it."""
        whole, values = list(map(stored, self.whole_marks)), list(map(stored, self.values_marks))
        return Identity(self.window, self.key, stored(self.mark), whole, values, *self[5:])


def values_marks(scope: str, reading: Reading) -> list[int]:
    """Return the mark of the values, and then their marks with recently added defaults left out.

    A parameter that a deploy has added, and that is left at its default, must not hide the calls from before that
    deploy.
    """
    fields = {name: form for name, part in reading.data.items() if (form := forms.loose_field(name, part))}
    defaults = [name for name in reading.at_default if name in fields]
    last = defaults[-_MOST_ADDED:]
    omissions = [added for count in range(len(last) + 1) for added in combinations(last, count)]
    omissions += [tuple(defaults[at:]) for at in range(len(defaults) - len(last))]
    kept = ([form for name, form in fields.items() if name not in added] for added in omissions)
    return [forms.mark(scope, forms.of_fields(rest) if rest else "") for rest in kept]


def compare(call: Identity, earlier: Earlier, is_declared: bool) -> Verdict:
    """Return whether the call asks for the earlier effect. `is_declared` means `idempotency="args"` or a key."""
    if not earlier.traits:
        return _compare_with_released(call, earlier, is_declared)
    then, now = Traits.decoded(earlier.traits), call.traits
    if then.key == now.key and (now.key or has_values_of(call.reading, then)):
        return "same" if then.function == now.function else "unsure"
    if then.sent == now.sent or earlier.key[:_JSON_DIGITS] == call.key[:_JSON_DIGITS]:
        return "unsure"
    # A key function may well tell equal arguments apart, as one that adds the date does.
    is_deliberate = call.by_function and then.key and has_values_of(call.reading, then)
    json_is_alike = earlier.mark in (call.mark, *call.whole_marks) and not is_deliberate
    is_alike = json_is_alike or (earlier.values_mark or earlier.mark) in call.values_marks
    return "unsure" if is_declared and is_alike else "new"


def _compare_with_released(call: Identity, earlier: Earlier, is_declared: bool) -> Verdict:
    """Compare the call with an effect that format 1 recorded."""
    if earlier.key in call.released_keys:
        # Format 1 left generated values out of a key, so nobody knows what they were.
        return "unsure" if call.reading.generated and not call.traits.key else "same"
    marks = {call.mark, *call.whole_marks, *(call.values_marks if is_declared else ())}
    return "unsure" if earlier.key == call.key or marks & {earlier.mark, earlier.values_mark} else "new"


def has_values_of(reading: Reading, then: Traits) -> bool:
    """Return whether the tool would receive the same values as it did for the effect with the traits `then`."""
    added = reading.data.keys() - then.names
    if len(reading.data) - len(added) != len(then.names) or not added <= set(reading.at_default):
        return False
    # Spelling out a default changes nothing, but two calls that each set another field may be two changes.
    unset, unset_then = set(reading.unset), set(then.unset)
    if not (unset <= unset_then or unset >= unset_then):
        return False
    return forms.digest(forms.exact({name: reading.data[name] for name in then.names})) == then.values


def names_in(sent: Any) -> Any:
    """Return the structure of the JSON without its values."""
    if isinstance(sent, dict):
        return {name: names_in(part) for name, part in sent.items()}
    return sorted({forms.exact(names_in(item)) for item in sent}) if isinstance(sent, list) else None


def is_reworded(earlier: Any, later: Any) -> bool:
    """Return whether two calls' arguments differ only loosely or in free text, which a model seldom repeats exactly."""
    if forms.loose(earlier) == forms.loose(later):
        return True
    if isinstance(earlier, dict) and isinstance(later, dict):
        return all(is_reworded(earlier.get(name), later.get(name)) for name in earlier.keys() | later.keys())
    if isinstance(earlier, list) and isinstance(later, list) and len(earlier) == len(later):
        pairs = zip(sorted(earlier, key=_without_prose), sorted(later, key=_without_prose), strict=True)
        return all(map(is_reworded, earlier, later)) or all(is_reworded(*pair) for pair in pairs)
    if is_prose(earlier) or is_prose(later):
        return True
    return _without_prose(earlier) == _without_prose(later)


def is_prose(value: Any) -> bool:
    """Return whether the value is free text, meaning a string of more than one word."""
    return isinstance(value, str) and (len(value.split(maxsplit=1)) > 1 or bool(_UNSPACED_WORDS.search(value)))


def _without_prose(value: Any) -> str:
    if isinstance(value, dict):
        return forms.loose({name: _without_prose(part) for name, part in value.items()})
    if isinstance(value, list):
        return forms.loose(list(map(_without_prose, value)))
    return "" if is_prose(value) else forms.loose(value)


def differences(earlier: Json, later: Json) -> str:
    """Describe for a person how two sets of arguments differ. The text is empty if they do not."""
    return "; ".join(_differences(earlier, later))


def changed(then: Json, now: Json) -> str:
    """Describe how the recorded defaults differ from the current ones. A default that was added since is no change."""
    return differences(then, {name: now[name] for name in then if name in now})


def _differences(earlier: Json, later: Json) -> Iterator[str]:
    for name in dict.fromkeys([*earlier, *later]):
        then, now = earlier.get(name, _ABSENT), later.get(name, _ABSENT)
        if then is _ABSENT or now is _ABSENT or forms.exact(then) != forms.exact(now):
            yield f"{name} was {_shown(then)} and is {_shown(now)}"


def _shown(value: Any) -> str:
    return "left out" if value is _ABSENT else shorten(to_json(value), 200)
