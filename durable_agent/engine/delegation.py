"""Sub-agents and child workflows: a tool whose call is a run of its own."""

import hashlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn, ParamSpec

from durable_agent import transcript
from durable_agent.checks import MAX_ID_BYTES
from durable_agent.engine import steering
from durable_agent.engine.driver import Driver
from durable_agent.engine.model.prompts import prompt_entry
from durable_agent.engine.ownership import BUSY_TIMEOUT, Standing, execute
from durable_agent.engine.setting import Setting
from durable_agent.entries import CallEntry, Outcome, PromptEntry
from durable_agent.errors import (
    CodeChangedError,
    InvalidInputError,
    JournalError,
    RunCancelledError,
    RunConflictError,
    RunPausedError,
)
from durable_agent.journal.transitions.runs import Parent, RunSpec
from durable_agent.tools.definition import Delegation, Tool, tool
from durable_agent.tools.results import encode

P = ParamSpec("P")
_PromptFor = Callable[[str], PromptEntry | None]
"""A function from a call's JSON arguments to the child's prompt. It returns None if they ask for nothing."""
EMPTY_PROMPT = transcript.reported("malformed", "prompt must not be empty. Nothing was run.")


def tool_of(name: str, description: str | None, driver: Driver) -> Tool[[str], Any]:
    """Return a tool that hands its `prompt` to the agent with this driver."""

    def ask(prompt: str) -> None: ...

    def prompt_for(args: str) -> PromptEntry | None:
        prompt = made.parameters.validate(args)["prompt"]
        return prompt_entry(prompt, None) if prompt.strip() else None

    said = description or f"Hand a task to the {name} agent and get its answer. It sees only the prompt."
    # The call is not a side effect itself: starting it again resumes the child, whose own effects are each guarded.
    made = tool(ask, name=name, description=said, side_effect=False, timeout=None)
    return delegating(made, driver, prompt_for)


def delegating(made: Tool[P, Any], driver: Driver, prompt_for: _PromptFor) -> Tool[P, Any]:
    """Change the tool so that each of its calls starts a child run with this driver."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise InvalidInputError(f"{made.name!r} is a sub-agent, which only a run can call. Use the agent's own run().")

    # A workflow does not list its tools, so assume that it has side effects.
    acts = not driver.model or any(inner.acts for inner in driver.tools.values())
    run = partial(_run_child, made.name, driver, prompt_for)
    made.function, made.delegation = (
        refuse,
        Delegation(run, acts, driver.thread_tool, driver.model is not None, driver, prompt_for),
    )
    return made


async def _run_child(
    name: str, driver: Driver, prompt_for: _PromptFor, parent: Setting, call: CallEntry, taken: int = 0
) -> Outcome:
    """Start or resume a call's child run, and return its outcome. `taken` counts the ids that were already in use."""
    run_id, root = call.child or child_id(parent.tenure.run_id, name, call.seq, taken), parent.place.root_run_id
    if not (prompt := prompt_for(call.args)):
        return EMPTY_PROMPT
    spec = RunSpec(
        run_id,
        prompt,
        name,
        parent.thread_id,
        parent.tenant,
        "{}",
        driver.thread_tool,
        parent=Parent(parent.tenure, call.seq, root),
        unseen=[earlier for earlier in call.unseen_calls if not earlier.is_step],
        is_workflow=not driver.model,
    )
    standing = Standing(partial(nullcontext, parent.deps), BUSY_TIMEOUT, retry=None, above=parent.budget)
    try:
        with parent.session.child() as session:
            result = await session.host(execute(session, spec, driver, standing))
    except RunConflictError:
        if call.child or session.claimed:
            raise
        # Anybody, even another tenant, may have given that id to a run of their own.
        return await _run_child(name, driver, prompt_for, parent, call, taken + 1)
    except RunCancelledError:
        return await parent.session.write(steering.outcome_of_cancelled, run_id)
    except Exception as error:
        # These errors need the journal, a deploy or a person, since the child may hold an unsettled doubt.
        if isinstance(error, JournalError | RunPausedError | CodeChangedError) or not steering.may_have_message(parent):
            raise
        if not (outcome := await parent.session.write(steering.outcome_of_failed, run_id)):
            raise
        return outcome
    return transcript.returned(encode(result.output))


def child_id(parent: str, name: str, seq: int, taken: int = 0) -> str:
    """Return the run id for the child of call `seq`. It is derived from the parent's, so a resume finds the same."""
    suffix = f"~{name}.{seq}" + (f".{taken}" if taken else "")
    run_id = parent + suffix
    if len(run_id.encode()) > MAX_ID_BYTES:
        return hashlib.sha256(parent.encode()).hexdigest() + suffix
    return run_id
