"""`run_tool`: the at-most-once guarantee for a single call, with no model."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Unpack

from durable_agent.engine import direct
from durable_agent.engine.runtime.threads import block_on
from durable_agent.entries import Unseen
from durable_agent.keywords import CallKeywords, call_spec, tools_by_name
from durable_agent.launch import launch
from durable_agent.records import ToolOutcome
from durable_agent.tools import given, identity, released_keys
from durable_agent.tools.definition import Tool


async def run_tool(tool: Callable[..., Any], args: Mapping[str, Any], **keywords: Unpack[CallKeywords]) -> ToolOutcome:
    """Call `tool` with `args` as the run named `run_id`, or return that run's recorded outcome.

    `run_id` and `journal` are required. The call shares idempotency keys and questions with every other run in the
    journal.

    A failure that is certain is returned as an outcome, so look at `usable`. After a `transient` one, calling again
    tries again. A doubt raises `SideEffectRetryBlockedError`, a call that needs approval raises
    `ApprovalRequiredError`, and a `run_id` that was used for another call raises `RunConflictError`.
    """
    (made,) = tools_by_name([tool]).values()
    text, values = given.arguments(made, args)
    return await launch_call(made, text, identity.read(made.parameters, text, values), keywords)


async def launch_call(
    tool: Tool[..., Any],
    text: str,
    arguments: identity.Arguments,
    keywords: CallKeywords,
    *,
    is_guarded: bool = False,
    unseen: Sequence[Unseen] = (),
    beside: Container[str] = (),
) -> ToolOutcome:
    """Run one call whose arguments have been checked. `text` is their JSON.

    A guard, which wraps a tool of another framework, also passes the earlier calls that its model has not seen finish
    (`unseen`) and the runs that the model asked for in the same reply (`beside`).
    """
    driver = direct.OneCall(tool)
    spec = call_spec(keywords, direct.prompt_for(tool.name, text, identity.meaning(tool.name, arguments)), driver)
    released = released_keys.meanings(tool.name, arguments.received, arguments.sent, tool.parameters.defaults)
    spec = spec._replace(is_guarded=is_guarded, unseen=unseen, beside=beside, released_meanings=released)
    # A framework may raise one call's pause without waiting for the others, and the program may then end.
    result = await launch(spec, driver, keywords, retry=None, may_be_dropped=is_guarded)
    return result.calls[-1]


def run_tool_sync(tool: Callable[..., Any], args: Mapping[str, Any], **keywords: Unpack[CallKeywords]) -> ToolOutcome:
    """Do what `run_tool` does, from blocking code."""
    return block_on(run_tool(tool, args, **keywords))
