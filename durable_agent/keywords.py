"""The keywords that a caller passes to `run`, and the checks that are made on them before anything is written."""

import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Required, TypedDict

from durable_agent.checks import MAX_DEPTH, MAX_JSON_CHARS, check_id, check_size, is_number, is_too_deep, require
from durable_agent.engine.driver import Driver
from durable_agent.engine.model.prompts import Prompt, prompt_entry
from durable_agent.entries import PromptEntry
from durable_agent.errors import InvalidInputError
from durable_agent.events import Event
from durable_agent.journal.api import Journal
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.storage.locations import Location
from durable_agent.journal.transitions.runs import RunSpec, check_thread
from durable_agent.records import Message
from durable_agent.text import storable, to_json
from durable_agent.tools.definition import Tool, takes, tool
from durable_agent.tools.parameters import is_unbound_method


class CallKeywords(TypedDict, total=False):
    """The keywords that every kind of run takes."""

    run_id: Required[str]
    """The id of one piece of work, never of a conversation. Passing it again resumes that work."""
    journal: Required[Journal | Location]
    """Where the run is recorded: a `Journal`, the path of a SQLite file, or a PostgreSQL URL."""
    thread_id: str | None
    """The conversation that the run is part of. The earlier runs of the tenant's thread are its history."""
    tenant: str | None
    """The customer that the run belongs to. Tenants share no threads and no effects."""
    metadata: Mapping[str, Any] | None
    """JSON values that are stored when the run starts. Tools read them from their context."""
    deps: Any
    """Live objects for the tools, such as clients. They are never stored, so pass them at every resume."""
    on_event: Callable[[Event], Any] | None
    """A function that gets each event in order, the past ones first. A sync function is called in a thread."""
    busy_timeout: float | None
    """The seconds to wait while another caller executes this run or its thread: 60 by default, None for ever."""


class RunKeywords(CallKeywords, total=False):
    """The keywords of an agent's run."""

    prompt: Prompt | None
    """Text, or a list of text and attachments. A resume does not need it."""
    history: Sequence[Message] | None
    """Chat Completions messages that came before the prompt, to start a thread from."""


class WorkflowKeywords(CallKeywords, total=False):
    """The keywords of a workflow's run."""

    args: Mapping[str, Any] | None
    """The arguments of the function, after its flow. A resume does not need them."""


class ReplayKeywords(TypedDict, total=False):
    """The keywords of `replay`."""

    run_id: str
    journal: Journal | Location
    tenant: Tenant
    """If given, the run is found only if it belongs to this tenant."""
    file: str | os.PathLike[str]
    """A file that `durable-agent export` wrote, in place of `run_id`, `journal` and `tenant`."""
    deps: Any
    """The deps for an instructions function or a workflow's function. No tool gets them."""


def spec_of(keywords: RunKeywords, agent: str | None, driver: Driver) -> RunSpec:
    _refuse_unknown(keywords, RunKeywords)
    return _spec(keywords, prompt_entry(keywords.get("prompt"), keywords.get("history")), agent, driver)


def call_spec(keywords: CallKeywords, prompt: PromptEntry, driver: Driver) -> RunSpec:
    _refuse_unknown(keywords, CallKeywords)
    return _spec(keywords, prompt, None, driver)._replace(direct=True)


def workflow_spec(keywords: WorkflowKeywords, prompt: PromptEntry | None, name: str, driver: Driver) -> RunSpec:
    _refuse_unknown(keywords, WorkflowKeywords)
    spec = _spec(keywords, prompt, name, driver)
    return spec._replace(is_workflow=True, is_prompt_implied=keywords.get("args") is None)


def tools_by_name(functions: Sequence[Callable[..., Any]]) -> dict[str, Tool[..., Any]]:
    """Return the tools by name, making a tool of each plain function."""
    tools: dict[str, Tool[..., Any]] = {}
    for function in functions:
        require(callable(function), "Each of tools", "a function or a tool", function)
        made = function if isinstance(function, Tool) else tool(function)
        if made.name in tools:
            raise InvalidInputError(f"Two tools are named {made.name!r}. Rename one with tool(name=...) or a prefix.")
        if is_unbound_method(made.function):
            raise InvalidInputError(f"Tool {made.name!r} is a method. Take it from an instance, not from the class.")
        tools[made.name] = made
    return tools


def check_callback(name: str, shape: str, callback: object) -> None:
    """Raise unless the callback takes one argument. A class or a generator function would only make an object."""
    if isinstance(callback, type):
        raise InvalidInputError(f"{name} must be {shape}, not a class. Pass an instance: {callback.__name__}().")
    require(takes(callback, 1), name, shape, callback)
    is_lazy = inspect.isgeneratorfunction(callback) or inspect.isasyncgenfunction(callback)
    require(not is_lazy, name, f"{shape}, without yield", callback)


def _refuse_unknown(keywords: Mapping[str, object], known: type) -> None:
    if unknown := keywords.keys() - known.__annotations__.keys():
        names = ", ".join(known.__annotations__)
        raise InvalidInputError(f"A run has no keyword {min(unknown)!r}. Besides the agent's, they are: {names}.")


def _spec(keywords: CallKeywords, prompt: PromptEntry | None, agent: str | None, driver: Driver) -> RunSpec:
    require("journal" in keywords, "journal", 'given, as in journal="runs.db"', None)
    check_id("run_id", keywords.get("run_id"))
    thread_id, tenant = keywords.get("thread_id"), keywords.get("tenant")
    for name, value in (("thread_id", thread_id), ("tenant", tenant)):
        if value is not None:
            check_id(name, value)
    busy_timeout, on_event = keywords.get("busy_timeout"), keywords.get("on_event")
    is_timeout = busy_timeout is None or is_number(busy_timeout)
    require(is_timeout, "busy_timeout", "0 or more seconds, or None to wait for ever", busy_timeout)
    if on_event is not None:
        check_callback("on_event", "fn(event)", on_event)

    spec = RunSpec(
        keywords["run_id"],
        prompt,
        agent,
        thread_id,
        tenant,
        _metadata(keywords.get("metadata")),
        driver.thread_tool,
        has_deps=keywords.get("deps") is not None,
    )
    if prompt:
        check_thread(spec)
    return spec


def _metadata(metadata: Mapping[str, Any] | None) -> str:
    require(isinstance(metadata, Mapping | None), "metadata", "a dict of JSON values", metadata)
    try:
        text = to_json(dict(metadata or {}))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"metadata must be JSON ({error}). Pass live objects as deps.") from None
    check_size("metadata", text, MAX_JSON_CHARS)
    require(not (metadata and is_too_deep(json.loads(text))), "metadata", f"at most {MAX_DEPTH} levels deep", metadata)
    return storable(text)
