"""Converts the values that a program, and not a model, exchanges with a tool, as in `run_tool` or a workflow's step.

Arguments go from Python values to JSON, and a recorded result goes from JSON back to its declared type.
"""

import functools
import json
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_json

from durable_agent import credentials
from durable_agent.checks import require
from durable_agent.entries import Result
from durable_agent.errors import InvalidInputError
from durable_agent.tools import decimals, unusable
from durable_agent.tools.arguments import read_arguments
from durable_agent.tools.definition import Tool
from durable_agent.tools.parameters import complaint, return_annotation
from durable_agent.tools.plain_data import declared_fields
from durable_agent.tools.reading import SCALARS, parts_of
from durable_agent.tools.spelling import plain_spelling
from durable_agent.tools.waits import WAITS
from durable_agent.transcript import shown


def as_json(value: Any, what: str) -> str:
    """Return the value as JSON text. If it has no JSON form, raise an `InvalidInputError` that calls it `what`."""
    try:
        return _json(value).decode()
    except ValueError as error:
        raise InvalidInputError(f"{what} must have a JSON form ({error}). {unusable.REMEDY}") from None


def as_sent(args: Mapping[str, Any]) -> str:
    """Return arguments as JSON text without validating them, for a caller that does not have the tool."""
    require(isinstance(args, Mapping), "args", "a dict of all the call's arguments", args)
    text, problem = read_arguments(as_json(dict(args), "args"))
    if problem:
        raise InvalidInputError(f"args cannot be used. {problem}")
    _check_survives("args", args, None, typed=False)
    return text


def arguments(tool: Tool[..., Any], args: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the arguments as JSON text, and the values that the tool's validation makes of that text.

    Every attempt gets its values from the text. Raise `InvalidInputError` if they do not fit the tool.
    """
    require(isinstance(args, Mapping), "args", "a dict of the tool's arguments", args)
    text, problem = read_arguments(as_json(dict(args), "args"))
    text = plain_spelling(tool.parameters, text)
    try:
        values = {} if problem else tool.parameters.validate(text)
    except ValidationError as error:
        problem = credentials.redact(complaint(error), *shown(text, tool.secrecy.declared(text))[1])
    if problem:
        raise InvalidInputError(f"args do not fit {tool.name}: {problem.rstrip('.')}. Nothing was run.")
    _check_survives("args", args, values, typed=False)
    return text, values


class ResultType:
    """A type that recorded results are read into, so that the first execution and every replay get the same value."""

    def __init__(self, kind: Any, name: str) -> None:
        try:
            self._adapter: TypeAdapter[Any] = _adapter(kind)
            self._adapter.rebuild()
        except (PydanticUserError, TypeError, NameError) as error:
            raise InvalidInputError(
                f"The result of {name} cannot be read back from JSON ({unusable.reason(error)}). {unusable.REMEDY}"
            ) from None
        self._is_text = kind is str
        self.unrecorded = next(_unrecorded(kind, "its value", set()), None)
        """The name of a part of the type that is never journaled, such as a secret or a hidden field, or None."""

    @classmethod
    def of(cls, function: Callable[..., Any], name: str) -> "ResultType":
        """Return the result type that a function declares.

        If the function may return a wait, the type is `Any`, since the call then ends with whatever is delivered.
        """
        kind = return_annotation(function, name)
        options = typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)
        return cls(Any if any(wait in options for wait in WAITS) else kind, name)

    def read(self, result: Result | None) -> Any:
        """Return the result as a value of this type.

        Return None if there is no result, as when a person confirmed an effect without giving one.
        """
        if result is None:
            return None
        if self._is_text and result.format == "text":
            return result.text
        text = result.text if result.format == "json" else json.dumps(result.text)
        # A recorded result uses the names of its fields, but one that a person gives may use their aliases.
        validate = functools.partial(self._adapter.validate_json, by_name=True, by_alias=True)
        value = validate(text)
        if decimals.may_be_rounded(text):
            return validate(decimals.quote_rounded(text, self._adapter.dump_python(value, warnings=False)))
        return value


def _unrecorded(kind: Any, place: str, seen: set[type]) -> Iterator[str]:
    for part in typing.get_args(kind):
        yield from _unrecorded(part, place, seen)
    if not isinstance(kind := typing.get_origin(kind) or kind, type) or kind in seen:
        return
    seen.add(kind)
    if hasattr(kind, "get_secret_value"):
        yield place
    elif (declared := declared_fields(kind)) is not None or typing.is_typeddict(kind):
        try:
            hints = typing.get_type_hints(kind)
        except NameError:  # Pydantic also finds the names that are local to a function.
            hints = {}
        for name, is_shown in (declared or dict.fromkeys(hints, True)).items():
            if name in hints and is_shown is not True:
                yield f"{kind.__name__}.{name}"
            yield from _unrecorded(hints.get(name), f"{kind.__name__}.{name}", seen)


_remembered = functools.lru_cache(maxsize=1024, typed=True)(TypeAdapter)


def _adapter(kind: Any) -> TypeAdapter[Any]:
    try:
        hash(kind)
    except TypeError:
        return TypeAdapter(kind)
    return _remembered(kind)


def _check_survives(path: str, given: Any, got: Any, typed: bool) -> None:
    """Raise `InvalidInputError` if an argument is a secret, or is changed by its trip through JSON.

    `given` is what the caller passed, and `got` is what the tool would get. A plain value may be converted to the
    parameter's type. A value inside a model or dataclass, where `typed` is True, must come back as it was.
    """
    if type(given) in SCALARS and not typed:
        return
    if hasattr(given, "get_secret_value"):
        raise InvalidInputError(f"{path} is a secret, and arguments are journaled as plain text. Pass it as deps.")
    if isinstance(given, Set):  # A set's items have no positions to compare by, but may be secrets.
        given, got = list(given), None
    if (parts := parts_of(given)) is not None:
        typed = typed or (not isinstance(given, Mapping | list | tuple) and isinstance(got, type(given)))
        arrived = parts_of(got) or {}
        for name, part in parts.items():
            _check_survives(f"{path}.{name}", part, arrived.get(name), typed and name in arrived)
    elif typed and given != got and _json(given) != _json(got):
        raise InvalidInputError(
            f"{path} would reach the tool with another value, because its model does not read back its own JSON "
            "(look for exclude, a one-way alias or a converting validator). Nothing was run. Pass a dict instead."
        )


def _json(value: Any) -> bytes:
    return to_json(value, by_alias=True, round_trip=True, fallback=_plain)


def _plain(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"a {type(value).__name__} has none")
    return dict(value)
