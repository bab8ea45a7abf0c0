"""The ways to start or resume a run."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Required, TypedDict, Unpack

from durable_agent.engine.limits import Limits
from durable_agent.engine.ownership import execute
from durable_agent.engine.session import Session
from durable_agent.engine.threads import block_on
from durable_agent.errors import InvalidInputError
from durable_agent.journal.api import Journal, hold
from durable_agent.journal.runs import RunSpec, check_thread
from durable_agent.journal.store import Location
from durable_agent.models.named import model_named
from durable_agent.models.protocol import Model
from durable_agent.records import RunResult
from durable_agent.text import storable, to_json
from durable_agent.tools.definition import Tool, tool
from durable_agent.tools.options import (
    MAX_DEPTH,
    MAX_JSON_CHARS,
    MAX_TEXT_CHARS,
    check_id,
    check_size,
    is_number,
    is_too_deep,
    require,
)
from durable_agent.tools.parameters import is_unbound_method


class RunKeywords(TypedDict, total=False):
    run_id: Required[str]
    """Names one piece of work, never a conversation."""
    journal: Required[Journal | Location]
    prompt: str | None
    """Not needed to resume."""
    thread_id: str | None
    """Makes a conversation: earlier runs of the tenant's thread are the history."""
    tenant: str | None
    metadata: Mapping[str, Any] | None
    """JSON, stored when the run starts."""
    deps: Any
    """Live objects for the tools, never stored."""
    busy_timeout: float | None
    """How long to wait, by default 60 s, while another caller executes this run or its thread."""


@dataclass(frozen=True, kw_only=True)
class Agent:
    """A model with its tools. Only the name is journaled: the rest may change between resumes."""

    name: str | None = None
    model: Model | str
    tools: Sequence[Callable[..., Any]] = ()
    instructions: str | None = None
    limits: Limits = Limits()  # noqa: RUF009 - it is frozen
    _model: Model = field(init=False, repr=False, compare=False)
    _tools: dict[str, Tool[..., Any]] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.name is not None:
            check_id("name", self.name)
        is_model = isinstance(self.model, str) or callable(getattr(self.model, "complete", None))
        require(is_model and self.model, "model", 'a name such as "gpt-5", or a Model such as OpenAIChat', self.model)
        require(isinstance(self.tools, list | tuple), "tools", "a list of functions or tools", self.tools)
        require(isinstance(self.instructions, str | None), "instructions", "a string", self.instructions)
        check_size("instructions", self.instructions, MAX_TEXT_CHARS)
        require(isinstance(self.limits, Limits), "limits", "a Limits, such as Limits(max_steps=100)", self.limits)
        object.__setattr__(self, "tools", tuple(self.tools))
        object.__setattr__(self, "_tools", _by_name(self.tools))
        object.__setattr__(self, "_model", model_named(self.model) if isinstance(self.model, str) else self.model)

    async def run(self, **keywords: Unpack[RunKeywords]) -> RunResult:
        """Start a run, resume it, or return its recorded result. Anything but a completed run raises."""
        spec = self._spec(keywords)
        busy_timeout = keywords.get("busy_timeout", 60.0)
        is_timeout = busy_timeout is None or is_number(busy_timeout)
        require(is_timeout, "busy_timeout", "0 or more seconds, or None to wait for ever", busy_timeout)
        session = Session(hold(keywords["journal"]))
        try:
            deps = keywords.get("deps")
            return await session.host(
                execute(session, spec, self._model, self._tools, self.instructions, self.limits, deps, busy_timeout)
            )
        finally:
            session.store.release()

    def run_sync(self, **keywords: Unpack[RunKeywords]) -> RunResult:
        """`run` for blocking code."""
        return block_on(self.run(**keywords))

    def _spec(self, keywords: RunKeywords) -> RunSpec:
        if unknown := keywords.keys() - RunKeywords.__annotations__.keys():
            known = ", ".join(RunKeywords.__annotations__)
            raise InvalidInputError(f"A run has no keyword {min(unknown)!r}. Besides the agent's, they are: {known}.")
        require("journal" in keywords, "journal", 'given, as in journal="runs.db"', None)
        check_id("run_id", keywords.get("run_id"))
        prompt, thread_id, tenant = keywords.get("prompt"), keywords.get("thread_id"), keywords.get("tenant")
        for name, value in (("thread_id", thread_id), ("tenant", tenant)):
            if value is not None:
                check_id(name, value)
        is_prompt = prompt is None or (isinstance(prompt, str) and prompt.strip())
        require(is_prompt, "prompt", "text that is not blank, or left out to resume", prompt)
        check_size("prompt", prompt, MAX_TEXT_CHARS)
        thread_tool = next((t.name for t in self._tools.values() if t.options.idempotency_window == "thread"), None)
        metadata = _metadata(keywords.get("metadata"))
        spec = RunSpec(
            keywords["run_id"], prompt and storable(prompt), self.name, thread_id, tenant, metadata, thread_tool
        )
        if prompt:
            check_thread(spec)
        return spec


async def run_durable(
    *,
    model: Model | str,
    tools: Sequence[Callable[..., Any]] = (),
    instructions: str | None = None,
    limits: Limits = Agent.limits,
    **keywords: Unpack[RunKeywords],
) -> RunResult:
    """Start a run, resume it, or return its recorded result. Anything but a completed run raises."""
    return await Agent(model=model, tools=tools, instructions=instructions, limits=limits).run(**keywords)


def run_durable_sync(
    *,
    model: Model | str,
    tools: Sequence[Callable[..., Any]] = (),
    instructions: str | None = None,
    limits: Limits = Agent.limits,
    **keywords: Unpack[RunKeywords],
) -> RunResult:
    """`run_durable` for blocking code."""
    return block_on(run_durable(model=model, tools=tools, instructions=instructions, limits=limits, **keywords))


def _by_name(functions: Sequence[Callable[..., Any]]) -> dict[str, Tool[..., Any]]:
    tools: dict[str, Tool[..., Any]] = {}
    for function in functions:
        require(callable(function), "Each of tools", "a function or a tool", function)
        made = function if isinstance(function, Tool) else tool(function)
        if made.name in tools:
            raise InvalidInputError(f"Two tools are named {made.name!r}. Rename one with tool(name=...).")
        if is_unbound_method(made.function):
            raise InvalidInputError(f"Tool {made.name!r} is a method. Take it from an instance, not from the class.")
        tools[made.name] = made
    return tools


def _metadata(metadata: Mapping[str, Any] | None) -> str:
    require(isinstance(metadata, Mapping | None), "metadata", "a dict of JSON values", metadata)
    try:
        text = to_json(dict(metadata or {}))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"metadata must be JSON ({error}). Pass live objects as deps.") from None
    check_size("metadata", text, MAX_JSON_CHARS)
    require(not (metadata and is_too_deep(json.loads(text))), "metadata", f"at most {MAX_DEPTH} levels deep", metadata)
    return storable(text)
