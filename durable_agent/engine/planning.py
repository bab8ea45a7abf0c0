"""Before a call is attempted: find its tool, validate it, name its work, and see whether it needs approval."""

import json
import logging
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from durable_agent.engine.invoke import call_hook
from durable_agent.engine.setting import Setting
from durable_agent.errors import InvalidInputError, JournalError, RunPausedError
from durable_agent.journal.calls import Plan
from durable_agent.policy import CallState, Failure, Rules, Work
from durable_agent.records import Category, Window
from durable_agent.text import shorten
from durable_agent.tools import defaults, keys
from durable_agent.tools.definition import Tool
from durable_agent.tools.failures import classify
from durable_agent.tools.parameters import complaint
from durable_agent.transcript import Entry

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Call:
    tool: Tool[..., Any] | None
    plan: Plan
    failures: int = 0
    """In this resume."""
    args: str = ""
    unused: dict[str, Any] | None = None
    """The validated `args`, as long as no user code has seen them. `plan.defaults` is their trace."""
    used: dict[str, Any] = field(default_factory=dict)

    def values_of(self, subject: Entry, work: Work | None) -> dict[str, Any] | None:
        """None if they are no longer valid, or cannot be made as the attempt in doubt had them.

        They are validated afresh, so that no attempt or hook sees what another did to its arguments.
        """
        if not self.tool or subject.unreadable:
            return None
        values, self.unused = self.unused, None
        if values is None or subject.args != self.args:
            parameters = self.tool.parameters
            try:
                values, self.args = parameters.validate(subject.args), subject.args
            except Exception:
                return None
            self.plan = self.plan._replace(defaults=defaults.trace(values, self.args, parameters.shape))
        if work and work.doubted and work.defaults:
            values = defaults.as_traced(values, self.used, work.defaults)
        if values is None:
            log.warning("A default of %r is not what the attempt in doubt had, so a person is asked", self.tool.name)
        self.used = values or {}
        return values


class _Defect(Exception):
    def __init__(self, category: Category, message: str) -> None:
        self.failure = Failure(category, f"{message} Nothing was run.", harmless=True)


async def plan(setting: Setting, entry: Entry) -> Call:
    tool = setting.definition.tools.get(entry.tool)
    if entry.data and entry.child and not (tool and tool.delegation):
        raise InvalidInputError(
            f"Run {setting.lease.run_id!r} has handed a task to the sub-agent {entry.tool!r}, which is no longer among "
            "its tools and may have done a part of it. Put it back, or cancel the run."
        )
    state = CallState(cannot_redo=tool is None)
    rules = tool.rules if tool else Rules()
    try:
        if not tool:
            known = ", ".join(setting.definition.tools) or "none"
            raise _Defect("unknown-tool", f"There is no tool {shorten(entry.tool, 100)!r}. The tools are: {known}.")
        values = _validate(setting, tool, entry)
        work = await _name_work(setting, tool, entry, values) if tool.options.side_effect else None
    except _Defect as defect:
        state.defect = defect.failure
        return Call(tool, Plan(rules, state))
    if tool.options.needs_approval and not entry.approved:
        state.needs_approval = await _needs_approval(setting, tool, entry)
    if not work:
        return Call(tool, Plan(rules, state), 0, entry.args, values)
    trace = defaults.trace(values, entry.args, tool.parameters.shape)
    return Call(tool, Plan(rules, state, *work, trace), 0, entry.args, values)


def _validate(setting: Setting, tool: Tool[..., Any], entry: Entry) -> dict[str, Any]:
    if problem := entry.unreadable:
        raise _Defect("malformed", problem)
    try:
        return tool.parameters.validate(entry.args)
    except ValidationError as error:
        raise _Defect("malformed", f"Invalid arguments: {complaint(error)}.") from None
    except Exception as error:
        log.warning("A validator of %r in run %r failed", tool.name, setting.lease.run_id, exc_info=True)
        raise _Defect("malformed", f"The arguments could not be validated: {type(error).__name__}.") from None


async def _name_work(
    setting: Setting, tool: Tool[..., Any], entry: Entry, values: dict[str, Any]
) -> tuple[str, Window]:
    named, parameters = tool.options.idempotency_key, tool.parameters
    try:
        if parameters.shape.generates:
            values = keys.steady(values, parameters.validate(entry.args), json.loads(entry.args), parameters.shape)
        if named is None:
            identity = parameters.identity(values, entry.args)
        elif callable(named):
            given = parameters.validate(entry.args)
            with setting.session.interruptible():
                key = await call_hook(named, tool.rules.timeout, given)
            _check_key(key, "The key of this call")
            identity = "key" + keys.of_returned(key, given, json.loads(entry.args), parameters.shape)
        else:
            _check_key([values[name] for name in tool.key_names], " and ".join(tool.key_names))
            identity = "key" + keys.of_named(values, tool.key_names, json.loads(entry.args), parameters.shape)
    except (_Defect, JournalError, RunPausedError):
        raise
    except Exception as error:
        log.warning("The key of %r in run %r could not be computed", tool.name, setting.lease.run_id, exc_info=True)
        raise _Defect("permanent", f"The call's key could not be computed: {classify(error, {}).message}.") from None

    asks_in_thread = tool.rules.on_repeat == "ask" and setting.thread_id
    scope = tool.options.idempotency_window or ("thread" if asks_in_thread else "run")
    within = {"run": setting.root_run_id, "thread": setting.thread_id, "cross-run": None}[scope]
    return keys.work_key(setting.tenant, scope, within, tool.name, identity), scope


def _check_key(key: Any, what: str) -> None:
    if keys.is_blank(key):
        raise _Defect("malformed", f"{what} must not be empty: it says which work this is.")


async def _needs_approval(setting: Setting, tool: Tool[..., Any], entry: Entry) -> bool:
    hook = tool.options.needs_approval
    if isinstance(hook, bool):
        return hook
    setting.require_deps(f"needs_approval of {tool.name}")
    try:
        with setting.session.interruptible():
            values, context = tool.parameters.validate(entry.args), setting.context(entry.attempts + 1)
            return bool(await call_hook(hook, tool.rules.timeout, values, context))
    except Exception:
        words = "needs_approval of %r in run %r failed, so a person is asked"
        log.warning(words, tool.name, setting.lease.run_id, exc_info=True)
        return True
