"""Fills an undo's parameters with the values that the original effect really received.

A call's JSON is not enough for that: a default may have been generated, and a deploy may have changed a default or a
validator. So with each intent the journal keeps a digest of every value that the undo needs, and the value itself
unless it is secret. A value that does not match its digest is used only if a person approves. A value reaches the undo
as it is, since validating it again could convert it twice.
"""

import copy
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, cast

from durable_agent import credentials, transcript
from durable_agent.entries import CallEntry, Result
from durable_agent.text import storable, to_json
from durable_agent.tools import defaults, given, undo_pairs
from durable_agent.tools.definition import Tool
from durable_agent.tools.given import ResultType
from durable_agent.tools.parameters import Parameters, return_annotation
from durable_agent.tools.undo_pairs import RESULT


class Filled(NamedTuple):
    """An undo with its values filled in, ready to be called."""

    name: str
    tool: Tool[..., Any] | None
    """A copy of the undo tool that ignores its call's arguments and uses the effect's values.

    It is None if the current code cannot make the undo.
    """
    args: str
    """The JSON of those values without secrets, for people to read."""
    concerns: list[str]
    """The reasons to ask a person before the undo runs. It is empty if there are none."""


def received(tool: Tool[..., Any], values: dict[str, Any]) -> str:
    """Return the JSON that the journal keeps for the undo of a call that gets these values."""
    assert tool.undo
    needed = {name: values[name] for name in undo_pairs.shared(tool, tool.undo) if name in values}
    digests = {name: defaults.digest(value) for name, value in needed.items()}
    kept = {"function": tool.qualname, "undo": tool.undo.name, "digests": digests, "values": _shown(needed, tool)}
    more = {"module": tool.__module__, "takes_result": RESULT in tool.undo.parameters.names}
    return storable(to_json(kept | more))


def fill(tool: Tool[..., Any] | None, call: CallEntry) -> Filled:
    """Return the undo of a recorded call. `tool` is the current code's tool for that call, or None if it has none."""
    kept = json.loads(call.received or "{}")
    if not (tool and tool.undo):
        lost = f"no tool in this code is certainly the {call.tool} that was called"
        if tool:
            lost = f"{call.tool} no longer has an undo"
        elif call.step:
            lost = f"the replay of its workflow did not reach step {call.step!r}, and {lost}"
        return _impossible(call, kept.get("undo", "undo"), lost)
    undo, concerns = tool.undo, list[str]()
    if kept.get("function", tool.qualname) != tool.qualname:
        concerns.append(f"the effect was made by {kept['function']}, and this is the undo of {tool.qualname}")
    values = _values(tool, call, kept, concerns)
    if RESULT in undo.parameters.names:
        if call.result:
            try:
                values[RESULT] = _result_type(tool, undo).read(call.result)
            except Exception:
                return _impossible(call, undo.name, f"its result does not fit the parameter {RESULT!r} of {undo.name}")
        else:
            concerns.append(f"its result is missing, so {undo.name} gets none")
            values[RESULT] = undo.parameters.defaults.get(RESULT)
    try:
        undo.parameters.completed(values)
    except Exception:
        return _impossible(call, undo.name, f"its recorded arguments no longer give what {undo.name} needs")
    made = copy.copy(undo)
    made.parameters, made.key_names, made.undo = cast(Parameters, _Given(undo.parameters, values)), (), None
    made.options = replace(undo.options, idempotency=None, idempotency_key=None, idempotency_window=None)
    # A secret may have been sent under an alias, or be echoed by the result.
    shown = credentials.remove(_shown(values, tool, undo), transcript.shown(call.args, call.secrets)[1])
    return Filled(undo.name, made, storable(to_json(shown)), concerns)


def _impossible(call: CallEntry, name: str, why: str) -> Filled:
    """Return an undo that cannot be run. Its arguments are what a person needs to undo the call by hand."""
    kept, (sent, secrets) = json.loads(call.received or "{}"), transcript.shown(call.args, call.secrets)
    values = kept.get("values") or sent
    if call.result and kept.get("takes_result", True):
        with suppress(ValueError):  # The question must be asked even if the result cannot be shown.
            values = values | {RESULT: ResultType(Any, call.tool).read(call.result)}
    args = storable(to_json(credentials.remove(values, secrets)))
    remedy = "Approve once the code can undo it, or undo it by hand and deny"
    return Filled(name, None, args, [f"{why}, so it cannot be undone now. {remedy}"])


def _values(tool: Tool[..., Any], call: CallEntry, kept: dict[str, Any], concerns: list[str]) -> dict[str, Any]:
    """Return the effect's values for the undo's parameters, and add to `concerns` each one that is not certain."""
    assert tool.undo
    try:
        today = tool.parameters.validate(call.args)
    except Exception:
        today = {}
    values, digests, sent = {}, kept.get("digests", {}), transcript.arguments_of(call.args)
    for name in undo_pairs.shared(tool, tool.undo):
        if name in digests:
            candidates = _candidates(tool, name, today, kept["values"])
            proven = [value for value in candidates if defaults.digest(value) == digests[name]]
        else:
            # The tool had no such undo when it ran, so only a value that is just as it was sent is certain.
            is_as_sent = name in today and name in sent and _json(today[name]) == _json(sent[name])
            proven = [today[name]] if is_as_sent else []
        if proven:
            values[name] = proven[0]
        elif name in today:
            values[name] = today[name]
            concerns.append(f"nobody can tell whether {name} is now what the effect received")
        elif name in digests or name in sent:
            concerns.append(f"the {name} that the effect received cannot be made again")
    return values


def _candidates(tool: Tool[..., Any], name: str, today: dict[str, Any], kept: dict[str, Any]) -> Iterator[Any]:
    if name in today:
        yield today[name]
    if name in kept:
        with suppress(Exception):
            yield ResultType(tool.parameters.type_of(name), tool.name).read(Result(to_json(kept[name]), "json"))
        yield kept[name]


def _result_type(tool: Tool[..., Any], undo: Tool[..., Any]) -> ResultType:
    kind = undo.parameters.type_of(RESULT)
    if kind is Any and return_annotation(tool.function, tool.name) is not Any:
        return ResultType.of(tool.function, tool.name)
    return ResultType(kind, tool.name)


def _json(value: Any) -> Any:
    if not isinstance(value, Iterator):  # Reading an iterator would leave it empty for the tool.
        with suppress(Exception):
            return transcript.arguments_of(given.as_json(value, "A value"))
    return f"[a {type(value).__name__}]"


def _shown(values: dict[str, Any], *tools: Tool[..., Any]) -> dict[str, Any]:
    text = to_json({name: _json(value) for name, value in values.items()})
    paths = [path for tool in tools for path in json.loads(tool.secrecy.declared(text) or "[]")]
    return transcript.shown(text, to_json(paths) if paths else None)[0]


class _Given:
    """An undo's parameters, with the values of one effect in place of a call's arguments."""

    def __init__(self, parameters: Parameters, values: dict[str, Any]) -> None:
        self._parameters, self._values = parameters, values

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parameters, name)

    def validate(self, arguments: str) -> dict[str, Any]:
        return self._parameters.completed({name: _fresh(value) for name, value in self._values.items()})


def _fresh(value: Any) -> Any:
    """Return a copy of the value if it can be copied, so that no attempt or hook sees another's changes to it."""
    try:
        return copy.deepcopy(value)
    except Exception:
        return value
