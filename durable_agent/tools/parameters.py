"""Turns a function's signature and docstring into a schema for the model and a validator for its arguments."""

import functools
import inspect
import re
import types
import typing
import warnings
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, NotRequired, Protocol

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from durable_agent.errors import InvalidInputError
from durable_agent.text import shorten
from durable_agent.tools import unusable
from durable_agent.tools.context import MakeContext, ToolContext
from durable_agent.tools.databases import handle_of
from durable_agent.tools.decimals import may_be_rounded, quote_rounded
from durable_agent.tools.notes import SchemaWithNotes
from durable_agent.tools.reading import ABSENT
from durable_agent.tools.schemas import for_providers

_Parameter = inspect.Parameter
_Compiled = tuple[TypeAdapter[dict[str, Any]], dict[str, Any], dict[str, Any]]
_PLAIN = (type(None), bool, int, float, str)


class Parameters(Protocol):
    """What the engine needs to know of a tool's arguments, whether a signature or a JSON schema describes them."""

    description: str
    names: tuple[str, ...]
    schema: dict[str, Any]
    """The JSON schema of the arguments, in the form that model providers accept."""
    defaults: dict[str, Any]
    """The default of each parameter whose default is a constant."""
    takes_context: bool
    """True if the user's function gets a `ToolContext`."""
    handles: dict[str, str]
    """The parameters that take a database session or connection, each with the name of its class."""
    has_validators: bool
    """True if `validate` converts values, and so may accept more than the schema does."""

    def validate(self, arguments: str) -> dict[str, Any]:
        """Return fresh values for the JSON text, or raise `ValidationError`."""

    def received(self, values: dict[str, Any]) -> Any:
        """Return what the function gets, as a mapping or a record, when `validate` has returned these values."""

    def type_of(self, name: str) -> Any:
        """Return the annotation of a parameter."""

    def completed(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return values that are validated already, with defaults added for the parameters that they lack."""

    def bind(self, function: Callable[..., Any], values: dict[str, Any], context: MakeContext) -> Callable[[], Any]:
        """Return a callable that calls the function with the values that `validate` returned."""


_known: weakref.WeakKeyDictionary[Any, dict[bool, Parameters]] = weakref.WeakKeyDictionary()


class _Field(NamedTuple):
    name: str
    annotation: Any
    note: str | None
    default: Any

    def for_pydantic(self) -> Any:
        annotation = Annotated[self.annotation, Field(description=self.note)] if self.note else self.annotation
        if self.default is _Parameter.empty:
            return annotation
        field = self.default if isinstance(self.default, FieldInfo) else Field(default=self.default)
        annotation = Annotated[annotation, field]
        return annotation if field.is_required() else NotRequired[annotation]


class _Signature:
    """The implementation of `Parameters` for a Python function.

    It holds no reference to the function, so that the weak cache `_known` lets the function go.
    """

    has_validators = True

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        function = _as_called(function)
        target = innermost(function)
        self.description, notes = _read_docstring(inspect.getdoc(target) or "")
        self._contexts: list[str] = []
        self._positional: list[str] = []
        self.handles: dict[str, str] = {}
        fields: list[_Field] = []
        for parameter in _open_parameters(function, name):
            if parameter.kind is _Parameter.POSITIONAL_ONLY:
                self._positional.append(parameter.name)
            annotation = _annotation(parameter, target, name)
            if _is_context(annotation):
                self._contexts.append(parameter.name)
                continue
            if handle := handle_of(annotation):
                self.handles[parameter.name] = handle
                continue
            fields.append(_Field(parameter.name, annotation, notes.get(parameter.name), parameter.default))
        self._fields, self._name = fields, name
        self.takes_context = bool(self._contexts)
        self.names: tuple[str, ...] = tuple(field.name for field in fields)
        self._adapter, self.schema, self.defaults = _compiled(tuple(fields), name)
        self._validate_json: Callable[[str], dict[str, Any]] = self._adapter.validator.validate_json

    def validate(self, arguments: str) -> dict[str, Any]:
        if may_be_rounded(arguments):
            values = self._adapter.dump_python(self._validate_json(arguments), warnings=False)
            arguments = quote_rounded(arguments, values)
        return self._validate_json(arguments)

    def received(self, values: dict[str, Any]) -> Any:
        return values

    def type_of(self, name: str) -> Any:
        return next(field.annotation for field in self._fields if field.name == name)

    def completed(self, values: dict[str, Any]) -> dict[str, Any]:
        rest = tuple(field for field in self._fields if field.name not in values)
        return _compiled(rest, self._name)[0].validate_python({}) | values

    def bind(self, function: Callable[..., Any], values: dict[str, Any], context: MakeContext) -> Callable[[], Any]:
        if not (self._contexts or self._positional):
            return functools.partial(function, **values)
        keywords = values | dict.fromkeys(self._contexts, context())
        return functools.partial(function, *[keywords.pop(name) for name in self._positional], **keywords)


def parameters_of(function: Callable[..., Any], name: str) -> Parameters:
    """Return the parameters of a function, from a cache where possible.

    Building a schema costs more than a step of a run, and plain functions become tools anew with every run.
    """
    bound = inspect.ismethod(function)
    underlying = getattr(function, "__func__", function)
    if not inspect.isfunction(underlying):
        return _Signature(function, name)
    forms = _known.setdefault(underlying, {})
    if bound not in forms:
        forms[bound] = _Signature(function, name)
    return forms[bound]


def complaint(error: ValidationError) -> str:
    """Return a short description of a validation error, in words for the model."""
    problems = error.errors(include_url=False, include_input=False)[:10]
    return shorten("; ".join(f"{'.'.join(map(str, p['loc'])) or 'value'}: {p['msg']}" for p in problems), 2000)


def return_annotation(function: Callable[..., Any], name: str) -> Any:
    """Return the type of the function's result once it has been awaited, or `Any` if it declares none."""
    function = _as_called(function)
    target = innermost(function)
    returned = _Parameter("result", _Parameter.KEYWORD_ONLY, annotation=signature_of(function).return_annotation)
    annotation = _annotation(returned, target, name)
    origin = typing.get_origin(annotation)
    if isinstance(origin, type) and issubclass(origin, Awaitable):
        return typing.get_args(annotation)[-1]
    if isinstance(origin, type) and issubclass(origin, Iterator | AsyncIterator):  # An iterator is recorded as a list.
        return types.GenericAlias(list, typing.get_args(annotation)[0])
    return annotation


def innermost(function: Callable[..., Any]) -> Any:
    """Return the function that is inside a partial and any decorators."""
    return inspect.unwrap(function.func if isinstance(function, functools.partial) else function)


def is_unbound_method(function: Callable[..., Any]) -> bool:
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    if not inspect.isfunction(function) or not owner or owner.endswith("<locals>"):
        return False
    return next(iter(inspect.signature(function).parameters), None) in ("self", "cls")


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return the function's signature. Unlike `inspect.signature`, leave out the parameters that a wrapper fills in."""
    function = _as_called(function)
    return inspect.signature(function, follow_wrapped=not _fills_in(function))


def _as_called(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the layer of a wrapped function whose parameters a caller must give.

    `inspect` alone can get this wrong, because `update_wrapper` makes a layer claim the parameters of the one inside.
    """
    layer = inspect.unwrap(
        function, stop=lambda at: isinstance(at, functools.partial) or hasattr(at, "__signature__") or _fills_in(at)
    )
    if inspect.ismethod(function) or hasattr(layer, "__signature__"):
        return function
    if isinstance(layer, functools.partial):
        # Only partials without attributes merge into one, which then has all the fixed keywords.
        inner = _as_called(layer.func)
        return functools.partial(inner, *layer.args, **layer.keywords)
    return layer if _fills_in(layer) else function


def _fills_in(wrapper: Callable[..., Any]) -> bool:
    """Return True if a wrapper names its own parameters, and lacks one of those of the function that it wraps."""
    if not (inspect.isfunction(wrapper) and hasattr(wrapper, "__wrapped__")):
        return False
    own = inspect.signature(wrapper, follow_wrapped=False).parameters
    is_open = any(p.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD) for p in own.values())
    return not is_open and own.keys() < inspect.signature(wrapper).parameters.keys()


def _open_parameters(function: Callable[..., Any], name: str) -> list[_Parameter]:
    """Return the parameters that neither a partial, a wrapper nor `self` fills in."""
    # What a partial fixes, such as an API key, is not the model's to see or to change.
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    parameters = [p for p in signature_of(function).parameters.values() if p.name not in fixed]
    for parameter in parameters:
        if parameter.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD):
            raise InvalidInputError(
                f"Tool {name!r} takes {parameter}, which a model cannot be told about. Name each parameter."
            )
    return parameters[is_unbound_method(function) :]


def _annotation(parameter: _Parameter, target: Any, name: str) -> Any:
    annotation = parameter.annotation
    if annotation is _Parameter.empty:
        return Any
    if isinstance(annotation, str) and re.match(r"['\"]?(\w+\.)?ToolContext\b", annotation):
        return ToolContext  # Its type argument is often imported for type checkers only.
    namespace = getattr(target if inspect.isroutine(target) else type(target).__call__, "__globals__", {})
    try:
        holder = SimpleNamespace(__annotations__={"value": annotation})
        return typing.get_type_hints(holder, namespace, include_extras=True)["value"]
    except NameError as error:
        raise InvalidInputError(
            f"Tool {name!r}: the annotation of {parameter.name!r} cannot be resolved ({error}). "
            "Import or define that type at the top level of the module."
        ) from None


def _is_context(annotation: Any) -> bool:
    origin = typing.get_origin(annotation) or annotation
    return origin is ToolContext or any(map(_is_context, typing.get_args(annotation)))


def _compiled(fields: tuple[_Field, ...], name: str) -> _Compiled:
    """Return the validator, the schema and the constant defaults for these fields.

    They are cached by the fields, which stay the same although a closure or a partial is a new function in every run.
    """
    try:
        hash(fields)
        is_plain = all(field.default is _Parameter.empty or type(field.default) in _PLAIN for field in fields)
    except TypeError:
        is_plain = False
    return _remembered(fields, name, repr(fields)) if is_plain else _remembered.__wrapped__(fields, name, "")


@functools.lru_cache(maxsize=1024)
def _remembered(fields: tuple[_Field, ...], name: str, spelling: str) -> _Compiled:
    """Compile the fields.

    `spelling` is only a part of the cache key. It tells apart fields that compare equal but validate differently, such
    as the defaults 1 and True, or a union in another order.
    """
    return _compile({field.name: field.for_pydantic() for field in fields}, name)


def _compile(fields: dict[str, Any], name: str) -> _Compiled:
    # A TypedDict, unlike a model, reserves no names.
    arguments = typing.cast(Any, TypedDict)("Arguments", fields)
    # An argument that the tool would ignore, such as dry_run, could make the model believe something untrue.
    arguments.__pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)
    try:
        adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(arguments)
        with warnings.catch_warnings(action="ignore"):  # A default that is not JSON is just left out.
            schema = for_providers(adapter.json_schema(schema_generator=SchemaWithNotes))
    except (PydanticUserError, TypeError, NameError) as error:
        if len(fields) > 1:  # pydantic names the type but not the parameter, so try each alone.
            for field, annotation in fields.items():
                _compile({field: annotation}, name)
        if list(fields) == ["result"]:
            raise InvalidInputError(
                f"Tool {name!r}: 'result' cannot be read from JSON ({unusable.reason(error)}). An undo gets its result "
                "from the journal, perhaps in another process. Have the tool that it undoes return an id, a dataclass "
                "or a pydantic model, give 'result' that type, and load the live object in the undo. "
                f"If {name} is no undo: {unusable.REMEDY}"
            ) from None
        raise InvalidInputError(
            f"Tool {name!r}: a model cannot write {', '.join(map(repr, fields))} as JSON "
            f"({unusable.reason(error)}). {unusable.REMEDY}"
        ) from None
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)
    defaults = {field: _constant_default(annotation) for field, annotation in fields.items()}
    return adapter, schema, {field: default for field, default in defaults.items() if default is not ABSENT}


def _constant_default(annotation: Any) -> Any:
    if typing.get_origin(annotation) is NotRequired:
        (annotation,) = typing.get_args(annotation)
    return FieldInfo.from_annotation(annotation).default


@functools.lru_cache(maxsize=1024)
def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Return the description in a docstring, and the description of each parameter that it lists."""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    notes = {parameter.arg_name: parameter.description or "" for parameter in parsed.params}
    return ((parsed.description or "").strip(), notes) if notes else (text, {})
