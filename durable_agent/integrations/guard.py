"""What the guards for other frameworks share: each of their tool calls becomes a `run_tool` run."""

import asyncio
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Required, TypedDict, TypeVar, cast

from pydantic import ValidationError

from durable_agent import forms
from durable_agent.checks import check_id, require
from durable_agent.direct import launch_call
from durable_agent.engine.threads import in_thread
from durable_agent.errors import DurableAgentError, InvalidInputError, NotAppliedError, RunConflictError
from durable_agent.integrations.guard_arguments import ForeignParameters, Json
from durable_agent.journal.api import Journal, store_of
from durable_agent.journal.locations import Location
from durable_agent.journal.releasing import is_released
from durable_agent.keywords import CallKeywords
from durable_agent.records import CallRef, ToolOutcome
from durable_agent.tools.arguments import read_arguments
from durable_agent.tools.context import ToolContext
from durable_agent.tools.definition import Tool, ToolKeywords, is_async, options_of, takes
from durable_agent.tools.failures import classify
from durable_agent.tools.parameters import complaint
from durable_agent.tools.waits import WaitFor, WaitUntil

__all__ = ["guarded_call"]

T = TypeVar("T")
_current: ContextVar[ToolContext] = ContextVar("guarded_call")
# Longer than any `Retry` waits, so the engine makes no further attempt.
_NOT_SOON = 1e18


def guarded_call() -> ToolContext:
    """Inside a guarded tool: its attempt, with the `idempotency_key` to pass to the provider."""
    try:
        return _current.get()
    except LookupError:
        raise InvalidInputError("guarded_call() works only inside a guarded tool that has a side effect.") from None


class GuardKeywords(TypedDict, total=False):
    journal: Required[Journal | Location]
    work_id: str | Callable[[Any], str]
    """Names the piece of work, and must be the same after a crash. A function gets the framework's context."""
    tenant: str | Callable[[Any], str | None] | None
    options: Mapping[str, ToolKeywords]
    """The options of `tool()`, by the tool's name."""


@dataclass(slots=True)
class ForeignCall:
    """One call, as an adapter describes it."""

    tool: str
    parameters: ForeignParameters
    args: Any
    """As the model sent them."""
    context: Any
    invoke: Callable[[Json | None], Any]
    """Runs the tool, sync or async. It is given arguments only to redo an earlier call that had other ones."""
    record: Callable[[Any], Any] = lambda value: value
    """What the journal keeps of the tool's value. It raises if that value stands for a failure."""
    signals: tuple[type[Exception], ...] = ()
    """What a tool raises to steer its framework."""
    defaults: ToolKeywords = field(default_factory=ToolKeywords)
    changed: Callable[[str], Collection[str]] = lambda arguments: ()
    """The values that `invoke` passes which are not what the arguments validated to."""


class Reply(NamedTuple):
    value: Any
    """The tool's own value if it is `fresh`, the recorded one if not, and words for the model if it `failed`."""
    fresh: bool = False
    failed: bool = False


class Guard:
    """With `turn`, a piece of work is a conversation: `turn(context)` names the user's request within it."""

    def __init__(self, keywords: GuardKeywords, turn: Callable[[Any], str] | None = None) -> None:
        if unknown := keywords.keys() - GuardKeywords.__annotations__.keys():
            known = ", ".join(GuardKeywords.__annotations__)
            raise InvalidInputError(f"A guard has no keyword {min(unknown)!r}. They are: {known}.")
        require("journal" in keywords, "journal", 'given, as in journal="runs.db"', None)
        work_id, tenant, options = keywords.get("work_id"), keywords.get("tenant"), keywords.get("options", {})
        require(isinstance(work_id, str) or takes(work_id, 1), "work_id", "a string or fn(context)", work_id)
        require(isinstance(tenant, str | None) or takes(tenant, 1), "tenant", "a string or fn(context)", tenant)
        require(isinstance(options, Mapping), "options", "a dict from a tool's name to its options", options)
        self._journal, self._work_id, self._tenant = keywords["journal"], work_id, tenant
        self._turn = turn
        self._options = {name: _options(name, given, has_turns=bool(turn)) for name, given in options.items()}
        self._by_default = _options("", {}, has_turns=bool(turn))

    def covers(self, tool: str) -> bool:
        return self._options.get(tool, {}).get("side_effect", True)

    def check_names(self, tools: Collection[str]) -> None:
        """A misspelt name would silently drop an approval or a key."""
        if unknown := self._options.keys() - set(tools):
            raise InvalidInputError(f"options names {min(unknown)!r}, but the tools are: {', '.join(sorted(tools))}.")

    async def run(self, call: ForeignCall) -> Reply:
        work_id, tenant = (part(call.context) if callable(part) else part for part in (self._work_id, self._tenant))
        check_id("work_id", work_id)
        if tenant is not None:
            check_id("tenant", tenant)
        text, problem = read_arguments(call.args)
        try:
            identity = "" if problem else call.parameters.identity_of(json.loads(text))
        except ValueError as error:
            problem = f"Invalid arguments: {complaint(error) if isinstance(error, ValidationError) else error}."
        if problem:
            return Reply(f"[malformed] {problem} Nothing was run.", failed=True)
        if changed := call.changed(text):
            raise InvalidInputError(
                f"A hook has changed {min(changed)!r} in a call of {call.tool}, so the guard would judge other "
                "arguments than the tool gets. Nothing was run. Make that change in a validator or in the tool."
            )

        options = cast(ToolKeywords, {**call.defaults, **self._options.get(call.tool, self._by_default)})
        options["errors"] = {**call.defaults.get("errors", {}), **options.get("errors", {})}
        if options.get("recover") and not call.parameters.is_repeatable(text):
            options["recover"] = None  # It would ask about a value that the tool never had, and find it not done.
        attempts = _Attempts(call, identity, options)
        # A call that is planned again replays its run. In another turn it is another run, which meets the same work.
        request = identity + (self._turn(call.context) if self._turn else "")
        run_id = f"{attempts.tool.name}-{forms.key(forms.scope(tenant, 'thread', work_id, call.tool), request)[:32]}"
        keywords = CallKeywords(
            run_id=run_id, journal=self._journal, thread_id=work_id, tenant=tenant, deps=call.context
        )
        again = 0
        while True:
            outcome = await self._launch(attempts.tool, json.loads(text), keywords)
            if outcome and (attempts.returned or not await self._was_released(outcome, keywords["run_id"])):
                return attempts.reply(outcome)
            # That run is over for good. Its successor meets the same key, which decides whether the tool executes.
            again += 1
            keywords["run_id"] = f"{run_id}-{again}"

    async def _launch(self, tool: Tool[..., Any], args: Json, keywords: CallKeywords) -> ToolOutcome | None:
        """None if the run has been pruned or erased."""
        try:
            # A framework may raise one call's pause without waiting for the others, and the program may then end.
            return await launch_call(tool, args, keywords, may_be_dropped=True)
        except RunConflictError:
            if await self._look_up(lambda journal: journal.run(keywords["run_id"]).removed):
                return None
            raise

    async def _was_released(self, outcome: ToolOutcome, run_id: str) -> bool:
        holder = outcome.duplicate_of or CallRef(run_id, outcome.seq)
        return await self._look_up(lambda journal: store_of(journal).read(is_released, holder))

    async def _look_up(self, read: Callable[[Journal], T]) -> T:
        def opened() -> T:
            with (
                nullcontext(self._journal) if isinstance(self._journal, Journal) else Journal(self._journal) as journal
            ):
                return read(journal)

        return await asyncio.wrap_future(in_thread(opened))


def _options(tool: str, given: ToolKeywords, *, has_turns: bool) -> ToolKeywords:
    where = f"options[{tool!r}]"
    require(isinstance(given, Mapping), where, "a dict of the options of tool()", given)
    if given.get("side_effect") is False:
        require(len(given) == 1, where, "side_effect=False alone, since a read passes straight through", given)
        return given
    require(not given.keys() & {"name", "description"}, where, "without name or description", given)
    rule = '"args" or left out, since call ids change when the model is asked again'
    require(given.get("idempotency", "args") == "args", f"idempotency in {where}", rule, given.get("idempotency"))
    options = given.copy()
    asks_about_repeats = has_turns and not (given.get("idempotency") or given.get("idempotency_window"))
    if options.get("idempotency_key") is None and not asks_about_repeats:
        options["idempotency"] = "args"
        options["idempotency_window"] = options.get("idempotency_window") or "run"
    options_of(options)
    if options.get("idempotency_window") == "run":  # Each call is a run, and the piece of work is their thread.
        options["idempotency_window"] = "thread"
    return options


class _Attempts:
    """The framework's call as a tool, and what its attempts gave that the journal cannot hold."""

    def __init__(self, call: ForeignCall, identity: str, options: ToolKeywords) -> None:
        self._call, self._identity = call, identity
        self.returned: Reply | None = None
        self._signal: Exception | None = None
        names = {"properties": dict.fromkeys(call.parameters.names, True)}
        attempt = self._attempt_async if is_async(call.invoke) else self._attempt
        # A dot joins a namespace to a name, and our names have none.
        self.tool = Tool.from_schema(attempt, names, **options | {"name": call.tool.replace(".", "--")})
        self.tool.parameters = call.parameters

    def _attempt(self, args: Json, context: ToolContext) -> Any:
        with self._inside(context):
            return self._keep(self._call.invoke(self._if_other(args)))

    async def _attempt_async(self, args: Json, context: ToolContext) -> Any:
        with self._inside(context):
            return self._keep(await self._call.invoke(self._if_other(args)))

    def _if_other(self, args: Json) -> Json | None:
        return None if self._call.parameters.identity_of(args) == self._identity else args

    @contextmanager
    def _inside(self, context: ToolContext) -> Iterator[None]:
        token = _current.set(context)
        try:
            yield
        except self._call.signals as signal:
            # A tool can raise one after its effect, so it is a doubt unless `errors` says that nothing happened.
            if not classify(signal, self.tool.options.errors).harmless:
                raise
            self._signal = signal
            raise NotAppliedError(type(signal).__name__, retry_after=_NOT_SOON) from None
        finally:
            _current.reset(token)

    def _keep(self, value: Any) -> Any:
        recorded = self._call.record(value)
        if not isinstance(value, WaitFor | WaitUntil):
            self.returned = Reply(value, fresh=True)
        return recorded

    def reply(self, outcome: ToolOutcome) -> Reply:
        if not outcome.usable:
            if self._signal:
                raise self._signal
            return Reply(outcome.observation, failed=True)
        if outcome.duplicate_of and self.tool.options.idempotency_key:
            return Reply(outcome.observation)  # It says which arguments ran, and they may not be these.
        return self.returned or Reply(outcome.observation if outcome.result is None else outcome.result)


@contextmanager
def escaping_as(base: type[Exception]) -> Iterator[None]:
    """Make our errors instances of the class that a framework neither wraps nor shows to the model."""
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
        """Pickle finds a class by its name, and the framework's additions hold live objects."""
        return ours, error.args, {name: getattr(error, name) for name in vars(ours())}

    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__, "__reduce__": as_ours})
