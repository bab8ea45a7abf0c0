"""The `tool` decorator and its options."""

import copy
import functools
import inspect
import re
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from types import EllipsisType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    overload,
)

from durable_agent.checks import is_number, require
from durable_agent.entries import Outcome, PromptEntry
from durable_agent.errors import InvalidInputError, PermanentError, TransientError
from durable_agent.policy import Rules
from durable_agent.records import Window
from durable_agent.tools import databases, undo_pairs, undoable
from durable_agent.tools.context import ToolContext
from durable_agent.tools.failures import Meanings
from durable_agent.tools.parameters import Parameters, is_unbound_method, parameters_of, signature_of
from durable_agent.tools.retry import Retry
from durable_agent.tools.secrecy import secrecy_of

if TYPE_CHECKING:
    from sqlalchemy import Engine
    from sqlalchemy.ext.asyncio import AsyncEngine, async_sessionmaker
    from sqlalchemy.orm import sessionmaker

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
T = TypeVar("T")
Args = Mapping[str, Any]
Hook = Callable[[Args, ToolContext], Any]
Key = str | tuple[str, ...] | Callable[[Args], Any]

# Stripe forgets a key after 24 hours, and the last retry needs time to arrive.
_PROVIDERS_REMEMBER = timedelta(hours=23)
_YEAR = timedelta(days=365)
EFFECTS_ONLY = ("idempotency", "idempotency_key", "idempotency_window", "retry_safe", "recover", "undo", "transaction")


class ToolKeywords(TypedDict, total=False):
    side_effect: bool
    idempotency: Literal["args", "call"] | None
    idempotency_key: Key | None
    idempotency_window: Window | None
    retry_safe: bool | timedelta
    recover: Hook | None
    undo: Callable[..., Any] | None
    settle: float | timedelta
    transaction: "Engine | AsyncEngine | sessionmaker[Any] | async_sessionmaker[Any] | None"
    errors: Meanings
    needs_approval: bool | Hook
    retry: Retry
    timeout: float | timedelta | None
    is_empty: Callable[[Any], Any] | None
    name: str | None
    description: str | None


@dataclass(frozen=True, slots=True)
class Options:
    side_effect: bool = True
    idempotency: Literal["args", "call"] | None = None
    idempotency_key: Key | None = None
    idempotency_window: Window | None = None
    retry_safe: bool | timedelta = False
    recover: Hook | None = None
    undo: Callable[..., Any] | None = None
    settle: float | timedelta = 30.0
    transaction: Any = None
    errors: Meanings = field(default_factory=dict)
    needs_approval: bool | Hook = False
    retry: Retry = Retry()  # noqa: RUF009 - it is frozen
    timeout: float | timedelta | EllipsisType | None = ...
    is_empty: Callable[[Any], Any] | None = None
    name: str | None = None
    description: str | None = None

    def __post_init__(self) -> None:
        self._check_each()
        self._check_together()

    def _check_each(self) -> None:
        def check(name: str, holds: object, rule: str) -> None:
            require(holds, name, rule, getattr(self, name))

        key, windows = self.idempotency_key, (None, "run", "thread", "cross-run")
        check("side_effect", isinstance(self.side_effect, bool), "True or False")
        check("idempotency", self.idempotency in (None, "args", "call"), '"args", "call" or None')
        is_names = isinstance(key, tuple | list) and key and all(isinstance(name, str) for name in key)
        is_key = key is None or isinstance(key, str) or is_names or takes(key, 1)
        check("idempotency_key", is_key, "a parameter name, a tuple of names, or fn(args)")
        check("idempotency_window", self.idempotency_window in windows, '"run", "thread" or "cross-run"')
        is_span = isinstance(self.retry_safe, timedelta) and timedelta(0) < self.retry_safe <= 1000 * _YEAR
        check("retry_safe", isinstance(self.retry_safe, bool) or is_span, "True, False or a positive timedelta")
        check("recover", self.recover is None or takes(self.recover, 2), "fn(args, ctx) that returns Done or NotDone")
        check("undo", self.undo is None or callable(self.undo), "a tool or a function")
        check("settle", _span(self.settle) is not None, "0 or more seconds")
        check("transaction", self.transaction is None or databases.is_source(self.transaction), databases.SOURCE_RULE)
        check("errors", _is_meanings(self.errors), "{ExceptionType: PermanentError, TransientError or NotAppliedError}")
        is_approval = isinstance(self.needs_approval, bool) or takes(self.needs_approval, 2)
        check("needs_approval", is_approval, "True, False or fn(args, ctx)")
        check("retry", isinstance(self.retry, Retry), "a Retry, such as Retry(attempts=5)")
        check(
            "timeout", self.timeout in (None, ...) or _span(self.timeout), "more than 0 seconds, or None for no limit"
        )
        check("is_empty", self.is_empty is None or takes(self.is_empty, 1), "fn(result)")
        check("description", isinstance(self.description, str | None), "a string")

    def _check_together(self) -> None:
        keyed, problem = self.idempotency_key is not None, None
        if not self.side_effect and (name := next((n for n in EFFECTS_ONLY if getattr(self, n)), None)):
            problem = f"{name} guards a side effect, but side_effect=False. Remove one of them."
        elif self.side_effect and self.is_empty:
            problem = "is_empty applies to reads: a side effect that returns is ok. Add side_effect=False or remove it."
        elif self.transaction is not None and (self.retry_safe or self.recover):
            problem = "transaction settles every doubt by its receipt. Remove retry_safe and recover."
        elif keyed and self.idempotency:
            problem = "idempotency and idempotency_key both say which calls are duplicates. Keep one of them."
        elif keyed and not self.idempotency_window:
            problem = 'idempotency_key needs an idempotency_window. Add "run", "thread" or "cross-run".'
        elif self.idempotency_window and not keyed and self.idempotency != "args":
            problem = 'idempotency_window needs something to compare. Add idempotency="args" or an idempotency_key.'
        if problem:
            raise InvalidInputError(problem)

    def rules(self) -> Rules:
        timeout = (600 if self.side_effect else 60) if self.timeout is ... else self.timeout
        on_repeat: Literal["reuse", "reuse-in-run", "ask", "run"] = "run" if self.idempotency == "call" else "ask"
        if self.idempotency == "args" or self.idempotency_key is not None:
            on_repeat = "reuse" if self.idempotency_window else "reuse-in-run"
        return Rules(
            on_repeat=on_repeat,
            is_keyed=self.idempotency_key is not None,
            safe_for=_PROVIDERS_REMEMBER if self.retry_safe is True else self.retry_safe or None,
            can_recover=self.recover is not None,
            settle=_span(self.settle) or timedelta(0),
            timeout=_span(timeout),
            database=None if self.transaction is None else "",
        )


class Delegation(NamedTuple):
    """How a tool that stands for a sub-agent or a workflow is run."""

    run: Callable[..., Awaitable[Outcome]]
    acts: bool
    """It, or a sub-agent of its own, has a tool with a side effect."""
    thread_tool: str | None
    takes_prompt: bool
    """It is an agent's, and not a workflow's."""
    driver: Any
    """The child's `Driver`."""
    prompt_for: Callable[[str], PromptEntry | None]
    """Makes the child's prompt from the JSON of the call's arguments."""


class Tool(Generic[P, R]):
    """A function with its options and schema. Calling it calls the function, with no guard."""

    delegation: Delegation | None = None
    undo: "Tool[..., Any] | None" = None
    recipe: tuple[Any, ...]
    """The call that makes it again in another process."""

    def __init__(self, function: Callable[P, R], options: Options, schema: Mapping[str, Any] | None = None) -> None:
        require(callable(function) and not isinstance(function, type), "A tool", "a function or a method", function)
        target = function.func if isinstance(function, functools.partial) else function
        name = getattr(target, "__name__", None) if options.name is None else options.name
        is_name = isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)
        require(is_name, "A tool's name", "1 to 64 letters, digits, _ or - (set it with name=)", name)
        inner = inspect.unwrap(target)
        if guarded := _tool_inside(function):
            raise InvalidInputError(
                f"{name!r} wraps the tool {guarded.name!r}, whose guards would be lost. "
                "Put @tool above every other decorator, or wrap the tool's .function and give its options again."
            )
        forms = (target,) if inner is target and inspect.isfunction(target) else (target, inner, type(target).__call__)
        if any(inspect.isgeneratorfunction(form) or inspect.isasyncgenfunction(form) for form in forms):
            raise InvalidInputError(f"Tool {name!r} is a generator, so calling it would run nothing. Return a list.")

        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.recipe = Tool, (function, options, schema)
        self.name: str = str(name)
        self.qualname: str = qualname_of(function)
        """Tells apart two functions that are given one name, such as `Hotels.cancel` and `Flights.cancel`."""
        self.options = options
        self.rules = options.rules()
        self.is_async = is_async(function)
        key = options.idempotency_key
        self.key_names = () if key is None or callable(key) else (key,) if isinstance(key, str) else tuple(key)
        self.parameters: Parameters
        if schema is None:
            self.parameters = parameters_of(function, self.name)
        else:
            from durable_agent.tools.json_schema import SchemaParameters  # jsonschema is slow to import.

            self.parameters = SchemaParameters(schema, self.name, self.key_names)
        handles = self.parameters.handles if schema is None else None
        self.database = databases.database_of(options.transaction, self.name, self.is_async, handles)
        self.description = self.parameters.description if options.description is None else options.description
        self.secrecy = secrecy_of(function, self.parameters.schema, self.parameters.defaults)
        self.schema = {"name": self.name, "description": self.description, "parameters": self.secrecy.schema}
        for part in self.key_names:
            rule = f"among the parameters of {self.name} ({', '.join(self.parameters.names) or 'it has none'})"
            require(part in self.parameters.names, "idempotency_key", rule, part)
        if options.undo:
            self.undo = options.undo if isinstance(options.undo, Tool) else Tool(options.undo, _DEFAULTS)
            undo_pairs.declare(self, self.undo)
            undoable.note(self)

    @property
    def thread_tool(self) -> str | None:
        if self.delegation:
            return self.delegation.thread_tool
        return self.name if self.options.idempotency_window == "thread" else None

    @property
    def acts(self) -> bool:
        return self.delegation.acts if self.delegation else self.options.side_effect

    @staticmethod
    def from_schema(
        function: Callable[[dict[str, Any], ToolContext], T],
        schema: Mapping[str, Any],
        /,
        **options: Unpack[ToolKeywords],
    ) -> "Tool[[dict[str, Any], ToolContext], T]":
        """A tool whose arguments a JSON schema describes. `function(args, ctx)` gets them as the model sent them."""
        require(takes(function, 2) and not isinstance(function, Tool), "function", "a plain fn(args, ctx)", function)
        require(isinstance(schema, Mapping), "schema", "a JSON schema as a dict", schema)
        return Tool(function, options_of(options), schema)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self: "Tool[Concatenate[Any, Q], R]", instance: object, owner: type) -> "Tool[Q, R]": ...
    def __get__(self, instance: object, owner: type) -> Any:
        """A decorated method binds like any other."""
        if instance is None or not inspect.isfunction(self.function):
            return self
        bound = copy.copy(self)
        bound.function = self.function.__get__(instance, owner)
        if self.undo and is_unbound_method(self.undo.function):
            bound.undo = cast(Any, self.undo).__get__(instance, owner)
        bound.recipe = Tool.__get__, (self, instance, owner)
        return bound

    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function has lost its name to the tool, so the tool is pickled by that name."""
        name: str = getattr(self, "__qualname__", "")
        found: object = functools.reduce(
            lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(self.__module__)
        )
        return name if found is self else self.recipe

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Tool[P, R]: ...


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolKeywords]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolKeywords]) -> _Decorator: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Make a function a tool. Unless it says `side_effect=False`, it is taken to change the world."""
    checked = options_of(options)

    def decorate(function: Any) -> Any:
        if isinstance(function, Tool):
            # Wrapping it again would silently drop its guards.
            raise InvalidInputError(f"{function.name!r} is a tool already. For other options, wrap its .function.")
        return Tool(function, checked)

    return decorate if function is None else decorate(function)


def options_of(options: Mapping[str, Any]) -> Options:
    if not options:
        return _DEFAULTS
    if unknown := options.keys() - ToolKeywords.__annotations__.keys():
        known = ", ".join(option.name for option in fields(Options))
        raise InvalidInputError(f"tool() has no option {min(unknown)!r}. Its options are: {known}.")
    return Options(**options)


def _tool_inside(function: object) -> Tool[..., Any] | None:
    while True:
        function = inspect.unwrap(function, stop=lambda layer: isinstance(layer, Tool))  # type: ignore[arg-type]
        if not isinstance(function, functools.partial):
            return function if isinstance(function, Tool) else None
        function = function.func


def qualname_of(function: Callable[..., Any]) -> str:
    inner = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    return getattr(inner, "__qualname__", type(inner).__qualname__)


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _span(value: object) -> timedelta | None:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, int | float) and is_number(seconds):
        return timedelta(seconds=min(seconds, (1000 * _YEAR).total_seconds()))
    return None


def takes(hook: Any, count: int) -> bool:
    """A hook of the wrong shape would otherwise be found only after a crash, when it is needed."""
    try:
        signature_of(hook).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # Some built-ins have no signature.
        return True
    return True


def _is_meanings(errors: object) -> bool:
    return isinstance(errors, Mapping) and all(
        isinstance(kind, type)
        and issubclass(kind, BaseException)
        and isinstance(meaning, type)
        and issubclass(meaning, PermanentError | TransientError)
        for kind, meaning in errors.items()
    )


_DEFAULTS = Options()
"""Checked once, since plain functions become tools anew with every run."""
