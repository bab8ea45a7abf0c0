"""The core of the guards, which put the tool calls of another agent framework under the guarantee.

The framework keeps its own loop. Its adapter describes each tool call as a `ForeignCall` and passes it to `Guard.run`,
which executes it as a run of a single tool, as `run_tool` does. The runs of one `work_id` form a thread.

    guard_arguments    Validates the arguments with the framework's own validator.
    guard_history      Records which calls and results the framework's model has seen.
    guard_replay       Chooses between replaying a recorded run and starting a new one.
"""

import asyncio
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Required, TypedDict, TypeVar, cast

from pydantic import ValidationError

from durable_agent import forms
from durable_agent.checks import check_id, require
from durable_agent.direct import launch_call
from durable_agent.engine.runtime.threads import in_thread
from durable_agent.errors import DurableAgentError, InvalidInputError, NotAppliedError
from durable_agent.integrations.guard_arguments import ForeignParameters, Json
from durable_agent.integrations.guard_history import History
from durable_agent.integrations.guard_replay import Choice, Execution, Request
from durable_agent.journal.api import Journal, hold
from durable_agent.journal.queries import guarded
from durable_agent.journal.storage.locations import Location
from durable_agent.journal.storage.store import Store
from durable_agent.journal.transitions import guards
from durable_agent.keywords import CallKeywords
from durable_agent.records import ToolOutcome
from durable_agent.tools import identity
from durable_agent.tools.arguments import read_arguments
from durable_agent.tools.context import ToolContext
from durable_agent.tools.definition import Tool, ToolKeywords, is_async, options_of, qualname_of, takes
from durable_agent.tools.failures import classify
from durable_agent.tools.identity import Arguments
from durable_agent.tools.parameters import complaint
from durable_agent.tools.secrecy import secrecy_of
from durable_agent.tools.waits import WAITS
from durable_agent.transcript import quoted

__all__ = ["guarded_call"]

T = TypeVar("T")
_current: ContextVar[ToolContext] = ContextVar("guarded_call")
# This wait is longer than any `Retry` accepts, so the engine makes no further attempt.
_NOT_SOON = 1e18
_prepared: weakref.WeakSet[Store] = weakref.WeakSet()


def guarded_call() -> ToolContext:
    """Return the `ToolContext` of the guarded tool call that is executing.

    Call it inside a tool to get the `idempotency_key` to pass to the provider, or `db` under `transaction=`.

    Raises:
        InvalidInputError: The caller is not inside a guarded tool that has a side effect.
    """
    try:
        return _current.get()
    except LookupError:
        raise InvalidInputError("guarded_call() works only inside a guarded tool that has a side effect.") from None


class GuardKeywords(TypedDict, total=False):
    """The keywords that every guard takes."""

    journal: Required[Journal | Location]
    """The journal, or its path or URL."""
    work_id: str | Callable[[Any], str]
    """The id of one request, such as a ticket, which must be the same after a crash.

    A function gets the framework's context and returns the id.
    """
    tenant: str | Callable[[Any], str | None] | None
    """The tenant, or a function that gets the framework's context and returns it."""
    options: Mapping[str, ToolKeywords]
    """The options of `tool()`, by the tool's name."""


@dataclass(slots=True)
class ForeignCall:
    """One tool call of another framework, as its adapter describes it."""

    tool: str
    function: Callable[..., Any] | None
    """The user's own function, if the tool has one."""
    parameters: ForeignParameters
    args: Any
    """The arguments as the model sent them."""
    id: str
    execution: Execution
    history: History
    context: Any
    """The framework's context. Functions given as `work_id` and `tenant` get it, and hooks see it as `ctx.deps`."""
    invoke: Callable[[Json | None], Any]
    """The function, sync or async, that runs the tool.

    It gets None to use this call's arguments, or the arguments to use if a recorded call has other JSON.
    """
    record: Callable[[Any], Any] = lambda value: value
    """The function that turns the tool's value into what the journal keeps. It raises if the value means a failure."""
    signals: tuple[type[Exception], ...] = ()
    """The exceptions that a tool raises to steer its framework, such as a request for a retry."""
    defaults: ToolKeywords = field(default_factory=ToolKeywords)
    """The options of `tool()` that the adapter sets unless the user does."""
    changed: Callable[[str], Collection[str]] = lambda arguments: ()
    """The function that, given the JSON, names the arguments that a hook has changed since they were validated."""


class Reply(NamedTuple):
    """The guard's answer to a call, for the adapter to hand to its framework."""

    value: Any
    """The tool's own value if `fresh`, a message for the model if `failed`, and otherwise what the journal recorded."""
    fresh: bool = False
    failed: bool = False


class Guard:
    """The part of a guard that is the same for every framework."""

    def __init__(self, keywords: GuardKeywords) -> None:
        if unknown := keywords.keys() - GuardKeywords.__annotations__.keys():
            known = ", ".join(GuardKeywords.__annotations__)
            raise InvalidInputError(f"A guard has no keyword {min(unknown)!r}. They are: {known}.")
        require("journal" in keywords, "journal", 'given, as in journal="runs.db"', None)
        work_id, tenant, options = keywords.get("work_id"), keywords.get("tenant"), keywords.get("options", {})
        require(isinstance(work_id, str) or takes(work_id, 1), "work_id", "a string or fn(context)", work_id)
        require(isinstance(tenant, str | None) or takes(tenant, 1), "tenant", "a string or fn(context)", tenant)
        require(isinstance(options, Mapping), "options", "a dict from a tool's name to its options", options)
        self._journal, self._work_id, self._tenant = keywords["journal"], work_id, tenant
        self._options = {name: _options(name, given) for name, given in options.items()}

    def covers(self, tool: str) -> bool:
        """Return True if the tool is guarded, as every tool is unless its options say `side_effect=False`."""
        return self._options.get(tool, {}).get("side_effect", True)

    def check_names(self, tools: Collection[str], *, reads: bool = True) -> None:
        """Raise `InvalidInputError` if `options` names a tool that is not among `tools`.

        A misspelt name would silently drop an approval or a key. With `reads=False`, the names of reads are not
        checked.
        """
        if unknown := {name for name in self._options if reads or self.covers(name)} - set(tools):
            raise InvalidInputError(f"options names {min(unknown)!r}, but the tools are: {', '.join(sorted(tools))}.")

    async def run(self, call: ForeignCall) -> Reply:
        """Execute or replay one call, and return the reply. Raise `RunPausedError` if it has to wait."""
        work_id, tenant = (part(call.context) if callable(part) else part for part in (self._work_id, self._tenant))
        check_id("work_id", work_id)
        if tenant is not None:
            check_id("tenant", tenant)
        text, problem = read_arguments(call.history.as_recorded(call.args))
        if not problem:
            try:
                arguments = identity.read(call.parameters, text, call.parameters.validate(text))
            except ValueError as error:
                problem = f"Invalid arguments: {complaint(error) if isinstance(error, ValidationError) else error}."
        if problem:
            return Reply(f"[malformed] {problem} Nothing was run.", failed=True)
        if changed := call.changed(text):
            raise InvalidInputError(
                f"A hook has changed {min(changed)!r} in a call of {call.tool}, so the guard would judge other "
                "arguments than the tool gets. Nothing was run. Make that change in a validator or in the tool."
            )

        options = cast(ToolKeywords, {**call.defaults, **self._options.get(call.tool, {})})
        options["errors"] = {**call.defaults.get("errors", {}), **options.get("errors", {})}
        if options.get("recover") and not call.parameters.is_repeatable(text):
            options["recover"] = None  # The hook would ask about a value that the tool never had, and find it not done.
        attempts = _Attempts(call, arguments, options)
        mark = call.history.mark(call.id, call.tool, call.args)
        where = tenant, cast(str, work_id)
        request = Request(call.execution, where, call.history, mark, call.tool, attempts.tool, text, arguments)
        keywords = CallKeywords(run_id="", journal=self._journal, thread_id=work_id, tenant=tenant, deps=call.context)
        outcome = None
        try:
            await request.wait_for_turn()
            choice = await self._in_journal(lambda store: _take(store, request))
            if overrides := _overrides(attempts.tool, request, choice):
                attempts = _Attempts(call, arguments, options | overrides)
            keywords |= {"run_id": choice.run_id, "metadata": {guarded.NOTES: request.first_notes}}
            outcome = await launch_call(
                attempts.tool,
                choice.args,
                arguments,
                keywords,
                is_guarded=True,
                unseen=choice.unseen,
                beside=request.beside,
            )
        finally:
            request.end(outcome)
        if not (choice.exists or attempts.returned):
            # Another process may have started the same run first, with notes of its own.
            await self._in_journal(lambda store: _note(store, request, choice))
        reply = attempts.reply(outcome)
        if choice.is_reworded and not reply.failed:
            approved = quoted(choice.args, attempts.tool.secrecy.declared(choice.args))
            said = f"A person had approved this call with the arguments {approved}, so those were used."
            return Reply(f"{said} Result: {outcome.observation}")
        return reply

    async def end_turn(self, execution: Execution) -> None:
        """Record that the agent has answered its user, so that an equal call from now on counts as a new request."""
        if run_ids := [run_id for progress in list(execution.works.values()) for run_id in list(progress.taken)]:
            await self._in_journal(lambda store: store.write(guards.note, run_ids, {"is_over": True}))

    async def _in_journal(self, act: Callable[[Store], T]) -> T:
        def held() -> T:
            store = hold(self._journal)
            try:
                # The journal may be new, or in an older format, and only a write brings it up to date.
                if store not in _prepared:
                    store.prepare()
                    _prepared.add(store)
                return act(store)
            finally:
                store.release()

        return await asyncio.wrap_future(in_thread(held))


def _take(store: Store, request: Request) -> Choice:
    choice = store.read(request.choose)
    if choice.exists:
        _note(store, request, choice)
    return choice


def _note(store: Store, request: Request, choice: Choice) -> None:
    store.write(guards.note, [choice.run_id], request.notes, request.mark)


def _overrides(tool: Tool[..., Any], request: Request, choice: Choice) -> ToolKeywords:
    """Return the options to change for this one call.

    They make up for what the engine cannot know, since it sees each call as a run of its own.
    """
    if tool.rules.on_repeat == "reuse-in-run" and request.repeats_in_execution:
        return {"idempotency_window": "thread"}
    if tool.rules.on_repeat == "run" and choice.may_be_recorded:
        return {"needs_approval": True}  # The engine compares such a call with nothing, and would just run it.
    return {}


def _options(tool: str, given: ToolKeywords) -> ToolKeywords:
    """Check the options of one guarded tool, and return them as the engine is to get them."""
    where = f"options[{tool!r}]"
    require(isinstance(given, Mapping), where, "a dict of the options of tool()", given)
    if given.get("side_effect") is False:
        require(len(given) == 1, where, "side_effect=False alone, since a read passes straight through", given)
        return given
    require(not given.keys() & {"name", "description"}, where, "without name or description", given)
    require("undo" not in given, where, "without undo, since only the engine's own runs can be undone", given)
    options = given.copy()
    if options.get("idempotency_window") and options.get("idempotency_key") is None:
        options["idempotency"] = options.get("idempotency") or "args"
    options_of(options)
    if options.get("idempotency_window") == "run":  # Each call is a run, and the piece of work is their thread.
        options["idempotency_window"] = "thread"
    return options


class _Attempts:
    """A framework's call wrapped as a `Tool`. It also keeps the live value or signal that the journal cannot hold."""

    def __init__(self, call: ForeignCall, arguments: Arguments, options: ToolKeywords) -> None:
        self._call, self._form = call, forms.exact(arguments.sent)
        self.returned: Reply | None = None
        self._signal: Exception | None = None
        names = {"properties": dict.fromkeys(call.parameters.names, True)}
        attempt = self._attempt_async if is_async(call.invoke) else self._attempt
        # A framework joins a namespace to a name with a dot, which the name of a `Tool` cannot have.
        self.tool = Tool.from_schema(attempt, names, **options | {"name": call.tool.replace(".", "--")})
        self.tool.parameters = call.parameters
        self.tool.secrecy = secrecy_of(None, call.parameters.schema, call.parameters.defaults)
        self.tool.qualname = qualname_of(call.function) if call.function else call.tool

    def _attempt(self, args: Json, context: ToolContext) -> Any:
        with self._inside(context):
            return self._keep(self._call.invoke(self._if_other(args)))

    async def _attempt_async(self, args: Json, context: ToolContext) -> Any:
        with self._inside(context):
            return self._keep(await self._call.invoke(self._if_other(args)))

    def _if_other(self, args: Json) -> Json | None:
        return None if forms.exact(args) == self._form else args

    @contextmanager
    def _inside(self, context: ToolContext) -> Iterator[None]:
        token = _current.set(context)
        try:
            yield
        except self._call.signals as signal:
            # A tool can raise a signal after its effect, so that is a doubt unless `errors` says otherwise.
            # A tool with a transaction is rolled back, so there too nothing has happened.
            if not (self.tool.database or classify(signal, self.tool.options.errors).harmless):
                raise
            self._signal = signal
            raise NotAppliedError(type(signal).__name__, retry_after=_NOT_SOON) from None
        finally:
            _current.reset(token)

    def _keep(self, value: Any) -> Any:
        recorded = self._call.record(value)
        if not isinstance(value, WAITS):
            self.returned = Reply(value, fresh=True)
        return recorded

    def reply(self, outcome: ToolOutcome) -> Reply:
        if outcome.duplicate_of and (self.tool.rules.is_keyed or outcome.result is None):
            # The observation says which arguments ran, or withholds another customer's, even after a resend.
            return Reply(outcome.observation)
        if not outcome.usable:
            if self._signal:
                raise self._signal
            return Reply(outcome.observation, failed=True)
        if outcome.proposed_args is not None:
            return Reply(outcome.observation)  # A person has edited the call, and this says which arguments ran.
        if self.tool.database and outcome.duplicate_of:
            self.returned = None  # The value may come from an attempt that was rolled back.
        return self.returned or Reply(outcome.observation if outcome.result is None else outcome.result)


@contextmanager
def escaping_as(base: type[Exception]) -> Iterator[None]:
    """Re-raise this package's errors so that they are also instances of `base`.

    `base` is the exception class that a framework lets through without wrapping it or showing it to the model.
    """
    try:
        yield
    except DurableAgentError as error:
        if isinstance(error, base):
            raise
        kind = _joined(type(error), base)
        joined = kind.__new__(kind)
        base.__init__(joined, *error.args)
        vars(joined).update(vars(error))
        raise joined.with_traceback(error.__traceback__) from error.__cause__


def _joined(ours: type[Exception], theirs: type[Exception]) -> type[Exception]:
    def as_ours(error: Exception) -> tuple[Any, ...]:
        """Pickle the error as our own class.

        Pickle finds a class by its name, and the framework's additions hold live objects.
        """
        return ours, error.args, {name: getattr(error, name) for name in vars(ours())}

    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__, "__reduce__": as_ours})
