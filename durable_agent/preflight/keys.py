"""Checks whether new code would still find each stored key, if the call that stored it were made again."""

import asyncio
import inspect
import json
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any, Literal

from durable_agent import clock, repeats
from durable_agent.engine.budget import Budget
from durable_agent.engine.ownership import setting_for
from durable_agent.entries import CallEntry, Result
from durable_agent.journal.queries import history, lookups
from durable_agent.journal.queries.deploys import Starter, StoredKey
from durable_agent.journal.storage.rehearsal import Rehearsal
from durable_agent.journal.transitions import precedents
from durable_agent.journal.transitions.entries import Tenure
from durable_agent.journal.transitions.runs import Claim, RunSpec
from durable_agent.preflight.code import called_by
from durable_agent.preflight.report import Finding
from durable_agent.preflight.stage import REPLAY_PATIENCE, Stage
from durable_agent.repeats import Earlier, Identity, Traits
from durable_agent.runnable import driver_of
from durable_agent.text import plural, to_json
from durable_agent.tools import identity, reading
from durable_agent.tools.definition import Tool
from durable_agent.tools.given import ResultType
from durable_agent.tools.identity import Arguments, Place
from durable_agent.transcript import arguments_of

_Fate = Literal["found", "runs", "asks", "dropped", "erased", "varies", "first-key", "needs-deps"]
"""What the new code would do with a duplicate of a stored call.

It would treat it as before ("found"), execute it again ("runs"), ask a person instead of reusing the result ("asks"),
or have no such tool ("dropped"). For the last four values nobody can tell, and `_NOT_JUDGED` says why.
"""

_MOST_COUNTED = 100
"""The most lost keys that are counted for one tool. More would add nothing, and each costs a search."""
_NOT_JUDGED: dict[_Fate, str] = {
    "erased": "their arguments are erased, so only the tool's window, function and kind of key were compared",
    "varies": "the key or a default comes out differently at each call",
    "first-key": "the tool had no key then. A repeat asks a person, as it did unless the tool had idempotency='args'",
    "needs-deps": "their workflow may take the tool from its deps. Give them with --deps",
}


class Keys:
    """Judges one key after another, and keeps only counts and one example for each tool."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._code = stage, stage.code
        self._fates: defaultdict[str, Counter[_Fate]] = defaultdict(Counter)
        self._examples: dict[str, tuple[StoredKey, Tool[..., Any] | None]] = {}
        self._lost: Counter[str] = Counter()
        self._shared: dict[str, Starter] = {}
        """The tools whose keys this code would not find, where another app or `run_tool` stored those keys."""
        self._replayed: set[Starter] = set()
        self.of_others: Counter[Starter] = Counter()

    async def judge(self, key: StoredKey) -> None:
        """Work out what a duplicate of this key's call would do, and count the answer for its tool."""
        name = key.call.tool
        if self._stage.accepted.has_key(name, key.call.started_at or ""):
            return
        if not self._code.owns(key.starter):
            await self._judge_of_other(key)
            return
        self._stage.report.keys_checked += 1
        if self._lost[name] >= _MOST_COUNTED:
            return
        if key.starter.kind == "workflow" and key.starter not in self._replayed:
            await self._learn_tools(key.starter)
        tools = self._code.tools.named(name, key.agent)
        fate = await self._fate_among(tools, key)
        self._fates[name][fate] += 1
        if fate in ("runs", "asks", "dropped"):
            self._lost[name] += 1
            if name not in self._examples or (fate == "runs" and self._fates[name][fate] == 1):
                self._examples[name] = key, tools[0] if tools else None

    async def _judge_of_other(self, key: StoredKey) -> None:
        """Judge a key that another app or `run_tool` stored.

        That caller may import the very same tool, or may have a different one with the same name.
        """
        self.of_others[key.starter] += 1
        name = key.call.tool
        tools = [] if name in self._shared else self._code.tools.named(name, None)
        same = [tool for tool in tools if not (then := _traits(key)) or then.function == identity.function_of(tool)]
        if same and await self._fate_among(same, key) in ("runs", "asks"):
            self._shared[name] = key.starter

    async def _learn_tools(self, starter: Starter) -> None:
        """Replay a run for each tool that the workflow has called, since its code may make or look up its tools."""
        self._replayed.add(starter)
        stage, db = self._stage, self._stage.snapshot.db
        if not (workflow := self._code.successor(starter)):
            return
        for run_id in dict.fromkeys(self._code.called[starter].values()):
            run, driver, entries = lookups.run_row(db, run_id), driver_of(workflow), history.entries(db, run_id)
            claim = Claim(Tenure(run_id, -1), entries, run.thread_id, json.loads(run.metadata))
            spec = RunSpec(run_id, None, run.agent, run.thread_id, run.tenant, run.metadata, None)
            budget = Budget(run_id, driver.limits, claim, None, None)
            setting = setting_for(stage.session(), spec, driver, claim, budget, stage.deps)
            with suppress(TimeoutError):
                async with asyncio.timeout(REPLAY_PATIENCE):
                    for made in set((await driver.recall(setting, entries)).values()):
                        self._code.tools.add(starter.name, made)

    async def _fate_among(self, tools: list[Tool[..., Any]], key: StoredKey) -> _Fate:
        """Return "found" if any of these tools finds the key, and otherwise the fate with the first of them."""
        is_hidden = key.starter.kind == "workflow" and key.had_deps and self._stage.deps is None
        fate: _Fate = "needs-deps" if is_hidden else "dropped"
        for tool in reversed(tools):
            if (fate := await self._fate(tool, key)) == "found":
                break
        return fate

    async def _fate(self, tool: Tool[..., Any], key: StoredKey) -> _Fate:
        rules, then = tool.rules, _traits(key)
        if not tool.options.side_effect or rules.on_repeat == "run":
            return "runs"
        # A tool with no idempotency option also stores keys for its thread. A duplicate of those asked a person under
        # the old code too.
        may_have_asked = key.effect.scope == "thread" and then is not None and not then.key
        asks_as_before = may_have_asked and rules.on_repeat != "reuse"
        if asks_as_before and key.call.step and rules.on_repeat == "ask":
            return "found"  # A workflow's equal steps are told apart by their names.
        fate = _fate_of_erased(tool, key) if key.call.erased else await self._fate_of_repeat(tool, key)
        if fate != "asks" or not may_have_asked:
            return fate
        return "found" if asks_as_before else "first-key" if rules.is_keyed else "asks"

    async def _fate_of_repeat(self, tool: Tool[..., Any], key: StoredKey) -> _Fate:
        effect, rules, snapshot = key.effect, tool.rules, self._stage.snapshot
        place = Place(key.tenant, key.thread_id, "", has_format_1=not effect.traits)
        if not (repeat := await _identity_of(tool, place, key)):
            return "runs"
        if effect.key == repeat.key or effect.key in repeat.released_keys:
            verdict = repeats.compare(repeat, Earlier(effect.key, None, None, effect.traits), True)
        else:
            call, cipher = CallEntry(tool.name, key.call.args), snapshot.backend.vault.cipher
            sought = repeat.with_marks(cipher.mark) if cipher else repeat
            found, alike = Rehearsal(snapshot).play(precedents.find, call, rules, sought)
            verdict = "same" if found.holder else "unsure" if alike else "new"
        if verdict == "same":
            # If the tool asks and the key is the thread's, the match shows that the old tool had no idempotency key
            # either, and so asked too.
            return "found" if rules.on_repeat == "reuse" or effect.scope == "thread" else "asks"
        again = await _identity_of(tool, place, key)
        if again and repeats.compare(again, repeat.as_earlier, True) != "same":
            return "varies"
        return "runs" if verdict == "new" else "asks"

    def report(self) -> None:
        """Add to the report a finding for each tool that lost keys, and notes on the keys that could not be judged."""
        report = self._stage.report
        report.findings += (self._finding(name, *example) for name, example in sorted(self._examples.items()))
        for name, fates in sorted(self._fates.items()):
            unsure = (fate for fate in _NOT_JUDGED if fates[fate])
            report.not_judged += (f"{plural(fates[fate], 'key')} of {name}: {_NOT_JUDGED[fate]}." for fate in unsure)
        report.not_judged += (
            f"This code would not reuse the keys that {called_by(starter)} has stored for {name}. "
            "If that is the same tool, a repeat of those calls is no longer stopped."
            for name, starter in sorted(self._shared.items())
            if name not in self._examples
        )

    def _finding(self, name: str, key: StoredKey, tool: Tool[..., Any] | None) -> Finding:
        lost, which = self._lost[name], f"call {key.call.seq} of run {key.call.run_id!r}"
        if lost > 1:
            which += f" and of {'at least ' * (lost >= _MOST_COUNTED)}{lost - 1} more"
        if not tool:
            detail = (
                f"This code has no such tool, so under another name a repeat of {which} would be executed again. "
                f"To rename only the function, write tool(name={name!r})."
            )
            return Finding("tool", name, detail, f"tool:{name}")
        fate = "be executed again" if self._fates[name]["runs"] else "ask a person instead of being reused"
        detail = f"A repeat of {which} would {fate}: {_change(tool, key)}. Put that back as it was."
        return Finding("tool", name, detail, f"tool:{name}@{clock.stamp()[:10]}")


def _traits(key: StoredKey) -> Traits | None:
    """Return what the journal recorded about the key's tool, or None for a key of format 1, which recorded nothing."""
    return Traits.decoded(key.effect.traits) if key.effect.traits else None


def _fate_of_erased(tool: Tool[..., Any], key: StoredKey) -> _Fate:
    """Judge a key whose arguments were erased, by comparing the tool with what was recorded about it."""
    then, is_keyed = _traits(key), tool.rules.is_keyed
    window = identity.window_of(tool, key.thread_id)
    is_widened = window == "cross-run" and then is not None and not then.key
    if window != key.effect.scope and not is_widened:
        return "runs"
    if not then:
        return "erased"
    if (then.key and not is_keyed) or (not is_keyed and _other_parameters(tool, then)):
        return "runs"
    is_alike = is_keyed == bool(then.key) and then.function == identity.function_of(tool)
    return "erased" if is_alike and tool.rules.on_repeat == "reuse" else "asks"


def _other_parameters(tool: Tool[..., Any], then: Traits) -> list[str]:
    """Return the parameters that the tool has lost, and the new ones that it requires."""
    required = tool.parameters.schema.get("required", ())
    lost = [name for name in then.names if name not in tool.parameters.names]
    return lost + [name for name in tool.parameters.names if name in required and name not in then.names]


def _change(tool: Tool[..., Any], key: StoredKey) -> str:
    """Describe the change to the tool that most likely lost the key."""
    then, window = _traits(key), identity.window_of(tool, key.thread_id)
    if not tool.options.side_effect:
        return "the tool is no longer declared as a side effect"
    if then and then.key and not tool.rules.is_keyed:
        return "the tool has lost its idempotency_key"
    if window != key.effect.scope:
        return f"its window was {key.effect.scope!r} and is {window!r}"
    if then and not then.key and tool.rules.is_keyed:
        return "the tool has been given an idempotency_key"
    if then and then.function != identity.function_of(tool):
        return f"its function had another name than {tool.qualname}"
    if tool.rules.is_keyed:
        return "its key comes out differently, by its parts, their order, their types or its function"
    if then and (names := _other_parameters(tool, then)):
        return f"its parameters have changed ({', '.join(names)})"
    return "its arguments come out differently, by a default, a type or a validator"


async def _identity_of(tool: Tool[..., Any], place: Place, key: StoredKey) -> Identity | None:
    """Return the identity of the stored call if it were made again, or None if this code cannot make that call."""
    function = tool.options.idempotency_key
    try:
        try:
            values = tool.parameters.validate(key.call.args)
            arguments = identity.read(tool.parameters, key.call.args, values)
        except Exception:
            if not tool.rules.is_keyed:
                return None
            values, arguments = _what_still_fits(tool, key)
        if not callable(function):
            return identity.identify(tool, place, arguments)
        returned = function(values)
        return identity.identify(tool, place, arguments, await returned if inspect.isawaitable(returned) else returned)
    except Exception:
        return None


def _what_still_fits(tool: Tool[..., Any], key: StoredKey) -> tuple[dict[str, Any], Arguments]:
    """Fit stored arguments that the tool refuses to its current parameters, as far as possible.

    A caller would write the duplicate for the current parameters, and only the values in the key have to match.
    """
    parameters, sent, then = tool.parameters, arguments_of(key.call.args), _traits(key)
    before = then.names if then else list(sent)
    lost = [name for name in before if name not in parameters.names]
    added = [name for name in parameters.names if name not in before]
    renamed = dict(zip(lost, added, strict=True)) if len(lost) == len(added) else {}
    sent = {renamed.get(name, name): part for name, part in sent.items()}
    values = dict(parameters.defaults)
    for name in sent.keys() & parameters.names:
        values.pop(name, None)
        with suppress(ValueError):
            values[name] = ResultType(parameters.type_of(name), tool.name).read(Result(to_json(sent[name]), "json"))
    return values, Arguments(sent, values, reading.read(values, values, sent, parameters.defaults))
