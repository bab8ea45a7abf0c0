"""Before a call is attempted: find its tool, validate it, name its effect, and see whether it needs approval."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from durable_agent import credentials, repeats
from durable_agent.actions import CallState
from durable_agent.engine.calls.receipts import with_database
from durable_agent.engine.runtime.invoke import call_hook
from durable_agent.engine.setting import Setting
from durable_agent.entries import CallEntry, Unseen
from durable_agent.errors import CodeChangedError, JournalError, RunPausedError
from durable_agent.journal.transitions.calls import Plan, Ruling
from durable_agent.journal.transitions.undos import Trail
from durable_agent.logs import logger
from durable_agent.policy import Failure, Rules
from durable_agent.records import Category
from durable_agent.repeats import Identity
from durable_agent.text import shorten, storable, to_json
from durable_agent.tools import defaults, identity, undo, undo_pairs
from durable_agent.tools.definition import Tool
from durable_agent.tools.failures import classify
from durable_agent.tools.identity import Arguments
from durable_agent.tools.parameters import complaint
from durable_agent.tools.spelling import plain_spelling
from durable_agent.transcript import arguments_of, shown

log = logger(__name__)

BLANK_KEY = "must not be empty: it says which effect this is."


@dataclass(slots=True)
class Call:
    """A call that is being carried out: its tool, its plan, and what this process remembers between its attempts."""

    tool: Tool[..., Any] | None
    plan: Plan
    failures: int = 0
    """The number of failed attempts since the run was last resumed."""
    args: str = ""
    unused: dict[str, Any] | None = None
    """The validated values of `args`, until user code has seen them. `plan.defaults` records their defaults."""
    used: dict[str, Any] = field(default_factory=dict)
    """The values that were last handed to the tool or to `recover`."""

    def differs_from_intent(self, ruling: Ruling) -> bool:
        """Return True if the latest values differ from what the intent recorded, as a generated default makes them."""
        assert ruling.effect
        trail = self.plan.trail if ruling.effect.call == ruling.call.ref else None
        is_untrue = trail and trail.received and trail.received != ruling.call.received
        return ruling.effect.defaults != self.plan.defaults or bool(is_untrue)

    def values_of(self, ruling: Ruling) -> dict[str, Any] | None:
        """Return the argument values of the ruling's subject, which may be an earlier call for the same effect.

        Return None if they are no longer valid, or cannot be made as they were. They are validated afresh each time, so
        that no attempt or hook sees what another did to its arguments.
        """
        subject, effect = ruling.subject, ruling.effect
        if not self.tool or not subject or subject.unreadable:
            return None
        values, self.unused = self.unused, None
        if values is None or subject.args != self.args:
            parameters = self.tool.parameters
            try:
                values, self.args = parameters.validate(subject.args), subject.args
            except Exception:
                return None
            self.plan = self.plan._replace(defaults=defaults.trace(values, arguments_of(self.args)))
            if self.plan.trail and self.tool.undo:
                self.plan = self.plan._replace(
                    trail=self.plan.trail._replace(received=undo.received(self.tool, values))
                )
        if subject.ref != ruling.call.ref and subject.constants:
            constants = identity.read(self.tool.parameters, subject.args, values).reading.constants
            if repeats.changed(subject.constants, constants):
                return None
        if effect and effect.doubted and effect.defaults:
            values = defaults.as_traced(values, self.used, effect.defaults)
        if values is None:
            log.warning("A default of %r is not what the attempt in doubt had, so a person is asked", self.tool.name)
        self.used = values or {}
        return values


class _Defect(Exception):
    """A reason why a call cannot run as it was asked for, such as an unknown tool or invalid arguments."""

    def __init__(self, category: Category, message: str) -> None:
        self.failure = Failure(category, f"{message} Nothing was run.", harmless=True)


async def plan(setting: Setting, entry: CallEntry) -> Call:
    """Work out what the journal needs to know to rule on a call. This runs the tool's validators and hooks.

    A call that cannot run raises nothing: its plan names the defect, and the ruling decides what follows from it.
    """
    tool = setting.tools.get(entry.tool)
    if entry.child and not (tool and tool.delegation):
        raise CodeChangedError(
            f"Run {setting.tenure.run_id!r} has handed a task to the sub-agent {entry.tool!r}, which is no longer "
            "among its tools and may have done a part of it. Put it back, or cancel the run."
        )
    state = CallState(cannot_redo=tool is None, planned_for=entry.args)
    if tool and entry.proposed:
        state.secrets = tool.secrecy.declared(entry.args)
    rules = tool.rules if tool else Rules()
    try:
        if not tool:
            raise _unknown_tool(setting, entry)
        values = _validate(setting, tool, entry)
        if not (tool.options.side_effect or tool.options.needs_approval or entry.approved):
            return Call(tool, Plan(rules, state), 0, entry.args, values)
        # A workflow may make equal steps on purpose, but that says nothing about arguments which a person gave.
        where = replace(setting, place=setting.place._replace(step=None)) if entry.proposed else setting
        arguments, named = await _identify(where, tool, entry.args, values)
    except _Defect as defect:
        state.defect = defect.failure
        return Call(tool, Plan(rules, state))
    if tool.options.needs_approval:
        state.needs_approval = bool(entry.approved) or await _needs_approval(setting, tool, entry)
    if not named:
        return Call(tool, Plan(rules, state, None, arguments.reading.constants), 0, entry.args, values)
    unseen = _unseen(setting, tool, entry) if entry.unseen or setting.unseen else ()
    imported = await _imported_original(setting, tool, named) if setting.imported else None
    trace = defaults.trace(values, arguments.sent)
    constants = arguments.reading.constants
    planned = Plan(rules, state, named, constants, trace, unseen, imported, setting.restored, setting.tools)
    if entry.proposed:
        planned = planned._replace(proposal=await _identity_of(setting, tool, entry.proposed))
    if tool.database:
        planned = await with_database(setting, tool, planned)
    if tool.undo or (tool.name in undo_pairs.MATCHED_BY and not entry.undoes):
        planned = planned._replace(trail=_trail(setting, tool, arguments, values))
    if cipher := setting.session.store.backend.vault.cipher:
        # Stored marks (hashes for finding duplicates) are keyed and cannot be decoded, so key the plan's marks too.
        planned = planned._replace(
            identity=named.with_marks(cipher.mark),
            proposal=planned.proposal and planned.proposal.with_marks(cipher.mark),
            trail=planned.trail and planned.trail.with_marks(cipher.mark),
        )
    return Call(tool, planned, 0, entry.args, values)


def defect_of(setting: Setting, entry: CallEntry) -> Failure | None:
    """Return why `plan` would refuse the call, as far as that can be told without calling the tool's hooks."""
    if not (tool := setting.tools.get(entry.tool)):
        return _unknown_tool(setting, entry).failure
    try:
        _check_named_key(tool, _validate(setting, tool, entry))
    except _Defect as defect:
        return defect.failure
    return None


def _unknown_tool(setting: Setting, entry: CallEntry) -> _Defect:
    known = ", ".join(setting.tools) or "none"
    return _Defect("unknown-tool", f"There is no tool {shorten(entry.tool, 100)!r}. The tools are: {known}.")


def _trail(setting: Setting, tool: Tool[..., Any], arguments: Arguments, values: dict[str, Any]) -> Trail:
    """Return what is journaled to match an effect with its undo, even if the undo tool is called directly."""
    marks = undo_pairs.Marks(setting.tenant, setting.thread_id or setting.place.root_run_id, arguments.reading.data)
    sought = marks.sought_by(tool.name)
    if not tool.undo:
        return Trail(None, None, None, *sought)
    return Trail(undo.received(tool, values), *marks.left_by(tool, tool.undo), *sought)


def annotated(setting: Setting, call: CallEntry) -> CallEntry:
    """Return a new call as it is to be journaled, with the facts about it that could not be found out later."""
    return _with_secrets(setting, _with_unseen(setting, call))


def _with_secrets(setting: Setting, call: CallEntry) -> CallEntry:
    """Note which arguments are secret, because whoever reads the journal has no tool to ask."""
    # A call under a name that no tool has may have been meant for any of them.
    meant = [setting.tools[call.tool]] if call.tool in setting.tools else setting.tools.values()
    secrecies = [tool.secrecy for tool in meant if tool.secrecy.has_secrets]
    if not secrecies:
        return call
    if call.unreadable:  # The complaint quotes the broken text, in which nobody can tell where the secret is.
        call = call._replace(unreadable="The arguments are not one valid JSON object within the limits.")
    paths = [path for secrecy in secrecies for path in json.loads(secrecy.declared(call.args) or "[]")]
    return call._replace(secrets=storable(to_json(paths)) if paths else None)


def remember_secrets(calls: Iterable[CallEntry]) -> None:
    """Register the calls' secret arguments for redaction, since a tool or a hook may quote them in an exception."""
    for call in calls:
        if call.secrets or credentials.may_hold_secret(call.args):
            credentials.remember_arguments(shown(call.args, call.secrets)[1])


def _with_unseen(setting: Setting, call: CallEntry) -> CallEntry:
    """Note which earlier calls the model had not seen finish. They may have ended by the time this one is judged."""
    tool = setting.tools.get(call.tool)
    if not (setting.unseen and tool and tool.acts):
        return call
    # A sub-agent may be asked to do the same with any of its tools.
    unseen = [earlier for earlier in setting.unseen if tool.delegation or earlier.tool == call.tool]
    if setting.has_model and not tool.delegation:
        gone = (earlier for earlier in setting.unseen if earlier.tool not in setting.tools)
        unseen += [earlier._replace(why="hidden") for earlier in gone]
    return call._replace(unseen=storable(to_json(call.unseen_calls + unseen))) if unseen else call


def _unseen(setting: Setting, tool: Tool[..., Any], call: CallEntry) -> list[Unseen]:
    """Return the earlier calls that the model had not seen finish, and that this call may therefore be repeating."""
    unseen = [earlier for earlier in call.unseen_calls if not earlier.is_step]
    if tool.rules.is_keyed or tool.rules.on_repeat == "run":
        # The tool's options tell its own calls apart, but say nothing about calls under another tool name.
        return [earlier for earlier in unseen if earlier.tool != call.tool]
    # A call of the same reply may have been abandoned since.
    abandoned = [earlier for earlier in setting.unseen if earlier.why == "abandoned" and earlier.tool == call.tool]
    known: dict[object, Unseen] = {}
    for earlier in (*unseen, *abandoned):
        if earlier.why == "open" or earlier.ref not in known:
            known[earlier.ref] = earlier
    return list(known.values())


async def _imported_original(setting: Setting, tool: Tool[..., Any], named: Identity) -> str | None:
    """Return the arguments of a finished call in the imported history that this call may be repeating."""
    if tool.rules.on_repeat == "run":
        return None
    for earlier in setting.imported.get(tool.name, ()):
        if earlier.is_own or tool.options.idempotency_window != "run":
            if not earlier.is_read:
                earlier.is_read = True
                then = await _identity_of(setting, tool, plain_spelling(tool.parameters, earlier.args))
                earlier.effect = then.as_earlier if then else None
            if earlier.effect and repeats.compare(named, earlier.effect, tool.rules.on_repeat != "ask") != "new":
                return earlier.args
    return None


async def _identity_of(setting: Setting, tool: Tool[..., Any], args: str) -> Identity | None:
    """Return the identity of the effect that these arguments ask for, or None if the tool does not take them."""
    with suppress(_Defect):
        return (await _identify(setting, tool, args, _validate(setting, tool, CallEntry(tool.name, args))))[1]
    return None


def _validate(setting: Setting, tool: Tool[..., Any], entry: CallEntry) -> dict[str, Any]:
    if problem := entry.unreadable:
        raise _Defect("malformed", problem)
    try:
        return tool.parameters.validate(entry.args)
    except ValidationError as error:
        raise _Defect("malformed", f"Invalid arguments: {complaint(error)}.") from None
    except Exception as error:
        log.warning("A validator of %r in run %r failed", tool.name, setting.tenure.run_id, exc_info=True)
        raise _Defect("malformed", f"The arguments could not be validated: {type(error).__name__}.") from None


async def _identify(
    setting: Setting, tool: Tool[..., Any], args: str, values: dict[str, Any]
) -> tuple[Arguments, Identity | None]:
    """Read a call's arguments, and work out which effect it asks for. A read has no identity."""
    key, parameters = tool.options.idempotency_key, tool.parameters
    try:
        arguments = identity.read(parameters, args, values)
        if not tool.options.side_effect:
            return arguments, None
        if not callable(key):
            _check_named_key(tool, values)
            return arguments, identity.identify(tool, setting.place, arguments)
        with setting.session.interruptible():
            returned = await call_hook(key, tool.rules.timeout, parameters.validate(args))
        _check_key(returned, "The key of this call")
        return arguments, identity.identify(tool, setting.place, arguments, returned)
    except (_Defect, JournalError, RunPausedError):
        raise
    except Exception as error:
        log.warning("The key of %r in run %r could not be computed", tool.name, setting.tenure.run_id, exc_info=True)
        raise _Defect("permanent", f"The call's key could not be computed: {classify(error, {}).message}.") from None


def _check_named_key(tool: Tool[..., Any], values: dict[str, Any]) -> None:
    if tool.key_names:
        _check_key([values[name] for name in tool.key_names], " and ".join(tool.key_names))


def _check_key(key: Any, what: str) -> None:
    if identity.is_blank(key):
        raise _Defect("malformed", f"{what} {BLANK_KEY}")


async def _needs_approval(setting: Setting, tool: Tool[..., Any], entry: CallEntry) -> bool:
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
        log.warning(words, tool.name, setting.tenure.run_id, exc_info=True)
        return True
