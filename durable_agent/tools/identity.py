"""Computes a call's `Identity` from its arguments. `repeats.py` compares identities to find duplicates.

`forms.py` defines the terms. A *form* is a canonical text of some values, a *scope* names the calls that are compared
with each other, a *key* names an effect, and a *mark* is a hash under which the journal finds similar effects.
"""

from collections.abc import Mapping, Set
from functools import lru_cache, partial
from typing import Any, NamedTuple

from durable_agent import forms, repeats
from durable_agent.records import Window
from durable_agent.repeats import Identity, Reading, Traits
from durable_agent.tools import reading, released_keys
from durable_agent.tools.definition import Tool
from durable_agent.tools.parameters import Parameters
from durable_agent.tools.reading import ABSENT
from durable_agent.transcript import arguments_of

_NARROWER: dict[Window | None, tuple[Window, ...]] = {"cross-run": ("run", "thread"), "thread": ("run",)}


class Arguments(NamedTuple):
    """One call's arguments in three shapes: as they were sent, as the tool would receive them, and as plain data."""

    sent: dict[str, Any]
    received: Any
    reading: Reading


class Place(NamedTuple):
    """The tenant, thread and run in which a call is made. They decide which calls it is compared with."""

    tenant: str | None
    thread_id: str | None
    root_run_id: str
    """The id of the run whose "run" window this run shares."""
    has_format_1: bool
    """True if the journal holds effects that were recorded in its first format. See `released_keys.py`."""
    step: str | None = None
    """The path of names to a workflow's step, if the call is to be compared only with steps that have the same path."""

    def scope(self, window: Window, tool: str) -> str:
        within = self.root_run_id if window == "run" else self.thread_id if window == "thread" else None
        if self.step:
            return forms.scope(self.tenant, "step", forms.exact([window, within, self.step]), tool)
        return forms.scope(self.tenant, window, within, tool)


def read(parameters: Parameters, text: str, values: dict[str, Any]) -> Arguments:
    """Return a call's `Arguments`, given their JSON `text` and the `values` that `parameters` has validated it to."""
    sent = arguments_of(text)
    again = received = parameters.received(values)
    if not reading.is_plain(received, sent, parameters.defaults):
        again = parameters.received(parameters.validate(text))
    return Arguments(sent, received, reading.read(received, again, sent, parameters.defaults))


def identify(tool: Tool[..., Any], place: Place, arguments: Arguments, returned_key: Any = ABSENT) -> Identity:
    """Return the identity of a call. `returned_key` is the result of the tool's key function, if it has one."""
    sent, received, whole = arguments
    window = window_of(tool, place.thread_id)
    scope = place.scope(window, tool.name)
    loose = forms.loose(sent)
    mark = forms.mark(scope, loose)
    whole_marks = [mark]
    # A deploy may have widened the window, say by adding a cross-run key, so the narrower ones are searched too.
    for narrower in _NARROWER.get(tool.options.idempotency_window, ()):
        whole_marks.append(forms.mark(place.scope(narrower, tool.name), loose))
    key_digest, values_form = None, forms.exact(whole.data)
    if tool.rules.is_keyed:
        values, given, data = _key_parts(tool, arguments, returned_key)
        name, key_digest = "key" + forms.exact(given), forms.digest(forms.exact(data))
        marks, released = [_key_mark(scope, data)], partial(released_keys.of_key, values, given)
        mark = _key_mark(scope, given) if tool.key_names else mark
    else:
        name = forms.exact(sent)
        marks = [mark] if name == values_form and not whole.at_default else repeats.values_marks(scope, whole)
        released = partial(released_keys.of_arguments, received, sent, tool.parameters.defaults)
    # In format 1, the window of `idempotency="args"` was the run, even in a thread.
    scopes = [scope, place.scope("run", tool.name)] if tool.rules.on_repeat == "reuse-in-run" else [scope]
    key = forms.key(scope, name)
    return Identity(
        window,
        key,
        mark,
        whole_marks,
        marks,
        [forms.key(each, form) for form in released() for each in scopes] if place.has_format_1 else [],
        traits_of(tool, whole, values_form, key_digest, key[:12]),
        whole,
        by_function=returned_key is not ABSENT,
    )


def window_of(tool: Tool[..., Any], thread_id: str | None) -> Window:
    """Return the window in which the tool's calls are compared: its own, or else the default for its options."""
    asks = tool.rules.on_repeat in ("ask", "reuse-in-run")
    return tool.options.idempotency_window or ("thread" if asks and thread_id else "run")


def function_of(tool: Tool[..., Any]) -> str:
    """Return the digest by which `Traits.function` names the tool's function."""
    return _function(tool.qualname)


def traits_of(
    tool: Tool[..., Any], whole: Reading, values_form: str, key_digest: str | None = None, sent: str | None = None
) -> Traits:
    """Return what the journal keeps of a call's values. `values_form` must be `forms.exact(whole.data)`."""
    function, values = function_of(tool), forms.digest(values_form)
    return Traits(function, list(whole.data), values, list(whole.unset), key_digest, sent)


def meaning(tool: str, arguments: Arguments) -> str:
    """Return a digest that is equal for two spellings of one call, whatever values were generated for each."""
    sent, _, whole = arguments
    steady = {name: sent.get(name) if name in whole.generated else part for name, part in whole.data.items()}
    aliased = {name: part for name, part in sent.items() if name not in whole.data}
    return forms.digest(forms.exact([tool, steady, aliased]))


def is_blank(key: Any) -> bool:
    """Return True if a key, or any part of it, is None or empty. Unrelated calls would share such a key."""
    if isinstance(key, Mapping):
        key = list(key.values())
    if isinstance(key, list | tuple | Set):
        return not key or any(map(is_blank, key))
    return key is None or (isinstance(key, str | bytes) and not key.strip())


@lru_cache(maxsize=1024)
def _function(qualname: str) -> str:
    return forms.digest(qualname)[:8]


def _key_parts(tool: Tool[..., Any], arguments: Arguments, returned: Any) -> tuple[list[Any], list[Any], list[Any]]:
    """Return the parts of a call's key three times: as values, as they were sent, and as plain data.

    A parameter's name, a tuple of that name, and a function that returns that parameter all give the same key.
    """
    if returned is not ABSENT:
        values = list(returned) if isinstance(returned, tuple) else [returned]
        data = list(map(reading.plain, values))
        return values, data, data
    sent, received, whole = arguments
    parts = reading.parts_of(received) or {}
    aliased = {name: part for name, part in sent.items() if name not in parts}
    given = [sent.get(name, whole.data.get(name) if aliased else None) for name in tool.key_names]
    return [parts.get(name) for name in tool.key_names], given, [whole.data.get(name) for name in tool.key_names]


def _key_mark(scope: str, parts: list[Any]) -> int:
    """Return the mark of a key. The order of its parts counts: a transfer from A to B is not one from B to A."""
    return forms.mark(scope, "key" + forms.loose({str(n): part for n, part in enumerate(parts)}))
