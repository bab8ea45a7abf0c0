"""The `tool` decorator, its options, and the `Tool` that it makes."""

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
from durable_agent.tools.parameters import Parameters, innermost, is_unbound_method, parameters_of, signature_of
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
"""The options that make sense only for a tool with a side effect."""


class ToolKeywords(TypedDict, total=False):
    """The options of `tool`, as a type for keywords and for dicts of options. The docstring of `tool` explains each."""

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
    """A tool's options, checked and with their defaults filled in. The docstring of `tool` explains each."""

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
    """The limit for an attempt. `...` stands for the default, which depends on `side_effect`."""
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
        """Return the options in the form that `policy` works with."""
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
    """The extra parts of a tool that stands for a sub-agent or a workflow, which is called its child."""

    run: Callable[..., Awaitable[Outcome]]
    """The function that executes the child's run and returns the call's outcome."""
    acts: bool
    """True if the child is a workflow, or if it or one of its own sub-agents has a tool with a side effect."""
    thread_tool: str | None
    """The name of a tool of the child that needs a `thread_id`, if there is one."""
    takes_prompt: bool
    """True if the child is an agent, and False if it is a workflow."""
    driver: Any
    """The child's `Driver`."""
    prompt_for: Callable[[str], PromptEntry | None]
    """The function that makes the child's prompt from the JSON of the call's arguments."""


class Tool(Generic[P, R]):
    """A function together with its options and the schema that a model sees.

    Make one with `tool` or `Tool.from_schema`.

    Calling a `Tool` directly just calls the function: nothing is journaled and nothing prevents a repeat. To call it
    with the guarantee, give it to an agent, make it a step of a workflow, or use `run_tool`.
    """

    delegation: Delegation | None = None
    """How to run the sub-agent or workflow that this tool stands for. It is None for an ordinary tool."""
    undo: "Tool[..., Any] | None" = None
    """The tool that takes this tool's effect back, if there is one."""
    recipe: tuple[Any, ...]
    """The callable and the arguments with which pickle makes this tool again in another process."""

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
        """The undecorated function. Pass it to `tool` to make another tool with other options."""
        self.recipe = Tool, (function, options, schema)
        self.name: str = str(name)
        """The name by which models call the tool and the journal records its calls."""
        self.qualname: str = qualname_of(function)
        """The function's qualified name.

        It tells apart two functions with one tool name, such as `Hotels.cancel` and `Flights.cancel`.
        """
        self.options = options
        self.rules = options.rules()
        self.is_async = is_async(function)
        key = options.idempotency_key
        self.key_names = () if key is None or callable(key) else (key,) if isinstance(key, str) else tuple(key)
        """The parameters that `idempotency_key` names. It is empty if there is no key or a function makes it."""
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
        """The name, description and parameters that are sent to the model."""
        for part in self.key_names:
            rule = f"among the parameters of {self.name} ({', '.join(self.parameters.names) or 'it has none'})"
            require(part in self.parameters.names, "idempotency_key", rule, part)
        if options.undo:
            self.undo = options.undo if isinstance(options.undo, Tool) else Tool(options.undo, _DEFAULTS)
            undo_pairs.declare(self, self.undo)
            undoable.note(self)

    @property
    def thread_tool(self) -> str | None:
        """The name of a tool with the "thread" window, which needs a `thread_id`: this one, its child's, or None."""
        if self.delegation:
            return self.delegation.thread_tool
        return self.name if self.options.idempotency_window == "thread" else None

    @property
    def acts(self) -> bool:
        """True if a call may have a side effect, either itself or through the sub-agent or workflow that it runs."""
        return self.delegation.acts if self.delegation else self.options.side_effect

    @staticmethod
    def from_schema(
        function: Callable[[dict[str, Any], ToolContext], T],
        schema: Mapping[str, Any],
        /,
        **options: Unpack[ToolKeywords],
    ) -> "Tool[[dict[str, Any], ToolContext], T]":
        """Make a tool whose arguments are described by a JSON schema instead of a signature.

        Args:
            function: `fn(args, ctx)`, sync or async. `args` is a dict of the arguments as the model sent them, without
                the schema's defaults.
            schema: The JSON schema of an object. Every call is validated against it.
            options: Any of the options of `tool`.

        Raises:
            InvalidInputError: The function, the schema or an option is not valid.
        """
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
        """Bind a decorated method to its instance, as Python does with any other method."""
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
        """Pickle a decorated function by its name, which refers to the tool, and any other tool by its recipe."""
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
    """Make a function or a method, sync or async, into a tool.

    Use it as `@tool`, `@tool(...)` or `tool(function, ...)`.

    The model's schema comes from the signature and the docstring. A parameter annotated `ToolContext` is hidden from
    the model. Put `@tool` above any other decorator.

    By default the tool is assumed to have a side effect, so an attempt that crashes, times out or raises leaves the
    effect in doubt, and a person is asked whether it happened. Raise `PermanentError` (the provider refused) or
    `NotAppliedError` (the request never reached it) to say that nothing happened. `retry_safe`, `recover` and
    `transaction` each let the engine settle a doubt by itself.

        @tool(idempotency_key="order_id", idempotency_window="cross-run", retry_safe=True)
        def refund(order_id: str, cents: int, ctx: ToolContext[Bank]) -> str:
            return ctx.deps.refund(order_id, cents, key=ctx.idempotency_key)

    Hooks may be sync or async, and their `args` is a mapping of the validated arguments. `settle` and `timeout` take
    seconds or a `timedelta`.

    Args:
        side_effect: False for a read, which may run any number of times. The default is True.
        idempotency: What to do with a call whose arguments equal an earlier call's. "args" reuses the earlier result,
            and "call" runs every call as a new effect. By default a person is asked about a repeat in the same run or
            thread.
        idempotency_key: What identifies the effect, in place of all the arguments: a parameter name, a tuple of names,
            or `fn(args)`. A call with the key of an earlier one is not run. It needs `idempotency_window`.
        idempotency_window: How far back to look for an earlier call: "run", "thread" or "cross-run", always within one
            tenant. Without it, `idempotency="args"` reuses within the run and asks within the thread.
        retry_safe: Says that the provider ignores a second request with the same `ctx.idempotency_key`, so that a call
            in doubt may be sent again. True holds for 23 hours from the first attempt. Give a `timedelta` for a
            provider that remembers keys for another length of time.
        recover: `fn(args, ctx)`, which asks the provider about an effect in doubt and returns `Done(result)` or
            `NotDone()`. Any other value, or an exception, leaves the doubt open.
        settle: How long after an attempt `NotDone` starts to count, since a request may arrive late. The default is 30
            seconds.
        transaction: A SQLAlchemy engine or sessionmaker. The tool takes a `Session` or `Connection` parameter, and its
            writes through that happen exactly once. It cannot be combined with `retry_safe` or `recover`.
        undo: A tool or a function that takes the effect back. Its parameters are filled by name with this tool's
            arguments, and one named `result` gets what this tool returned.
        errors: What a library's exceptions mean, such as `{CardDeclined: PermanentError}`. Each value is
            `PermanentError`, `NotAppliedError` or `TransientError`. The nearest base class wins.
        needs_approval: True, or `fn(args, ctx)` that returns True, to pause the run until a person approves the call.
            If the function raises, a person is asked.
        retry: A `Retry` that says how often to try after a transient failure. The default is three attempts. An effect
            in doubt is not tried again merely because of this option.
        timeout: The limit for each attempt and each hook, or None for no limit. The default is 60 seconds for a read
            and 600 for a side effect.
        is_empty: For a read, `fn(result)` that returns True if nothing was found. By default None, "", [] and {} are
            empty.
        name: The name that the model sees, in place of the function's. It has 1 to 64 letters, digits, _ or -.
        description: The description that the model sees, in place of the docstring.

    Raises:
        InvalidInputError: An option is wrong, two options conflict, or a parameter has a type that JSON cannot express.
    """
    checked = options_of(options)

    def decorate(function: Any) -> Any:
        if isinstance(function, Tool):
            # Wrapping it again would silently drop its guards.
            raise InvalidInputError(f"{function.name!r} is a tool already. For other options, wrap its .function.")
        return Tool(function, checked)

    return decorate if function is None else decorate(function)


def options_of(options: Mapping[str, Any]) -> Options:
    """Check the keywords of `tool`, and return them as `Options`."""
    if not options:
        return _DEFAULTS
    if unknown := options.keys() - ToolKeywords.__annotations__.keys():
        known = ", ".join(option.name for option in fields(Options))
        raise InvalidInputError(f"tool() has no option {min(unknown)!r}. Its options are: {known}.")
    return Options(**options)


def _tool_inside(function: object) -> Tool[..., Any] | None:
    """Return the tool that is hidden under the function's wrappers and partials, if there is one."""
    while True:
        function = inspect.unwrap(function, stop=lambda layer: isinstance(layer, Tool))  # type: ignore[arg-type]
        if not isinstance(function, functools.partial):
            return function if isinstance(function, Tool) else None
        function = function.func


def qualname_of(function: Callable[..., Any]) -> str:
    inner = innermost(function)
    return getattr(inner, "__qualname__", type(inner).__qualname__)


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _span(value: object) -> timedelta | None:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, int | float) and is_number(seconds):
        return timedelta(seconds=min(seconds, (1000 * _YEAR).total_seconds()))
    return None


def takes(hook: Any, count: int) -> bool:
    """Return True if `hook` can be called with `count` positional arguments.

    Without this check, a hook with the wrong signature would be found only after a crash, when it is needed.
    """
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
"""The default options. They are checked only once, since plain functions become tools anew with every run."""
