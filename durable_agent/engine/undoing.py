"""Undoes calls of a run and of its child runs: stops them, settles their doubts, and undoes the newest first.

Each undo is a step of the engine's own, so an `Execution` runs it and pauses for it, even in an agent's run. All that
has been decided is in the journal, so after a crash the whole procedure simply runs again. An effect that is not undone
is left *standing*.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NoReturn

from durable_agent import transcript
from durable_agent.engine.calls.planning import remember_secrets
from durable_agent.engine.driver import Driver
from durable_agent.engine.setting import Setting
from durable_agent.engine.workflow.execution import Execution
from durable_agent.engine.workflow.steps import Block, Step, Steps
from durable_agent.entries import CallEntry, Entry
from durable_agent.journal.transitions import entries, undoing, undos
from durable_agent.journal.transitions.calls import Plan
from durable_agent.journal.transitions.entries import Tenure
from durable_agent.journal.transitions.runs import Claim
from durable_agent.records import CallRef
from durable_agent.text import to_json
from durable_agent.tools import undo, undoable
from durable_agent.tools.definition import Tool

_MOST_NAMED = 20


async def undo_run(setting: Setting, driver: Driver, claim: Claim) -> NoReturn:
    """Undo a run that was cancelled with `undo=True`, end it, and raise `RunCancelledError`."""
    run_id = setting.tenure.run_id
    tools = await driver.recall(setting, claim.entries)
    _, secrets = transcript.workflow_arguments(claim.entries[0])
    execution = Execution(setting, Steps(run_id, claim.entries, is_nested=False), secrets)
    try:
        summary = await execution.run(Undoing(execution, set(execution.steps.calls), tools).run)
    finally:
        await execution.close()
    if claim.forked_from:
        summary += (
            f" Its history up to entry {claim.forked_at} comes from run {claim.forked_from!r}, and was not undone."
        )
    await setting.session.finish(None, undoing.finish, setting.tenure, summary)
    raise entries.cancelled(run_id, summary)


class Undoing:
    """The procedure that undoes a whole run, or one `block` of a workflow.

    `positions` names the run's own calls to undo, and `tools` has the tools that this code has for them. A block's
    undoing is replayed at each resume of its workflow, while that of a whole run ends the run.
    """

    def __init__(
        self,
        execution: Execution,
        positions: Collection[int],
        tools: Mapping[int, Tool[..., Any]],
        block: Block | None = None,
    ) -> None:
        self._execution, self._setting, self._block = execution, execution.setting, block
        self._run_id, self._positions = execution.setting.tenure.run_id, sorted(positions)
        self._tools = {self._run_id: tools}
        self._entries: dict[str, list[Entry]] = {}
        self._calls: dict[CallRef, CallEntry] = {}
        self._parents: dict[str, CallEntry] = {}
        """The call that started each child run, by the child's id."""
        self._unreached: set[str] = set()
        """The child runs whose agent or workflow could not be found in this code."""

    async def run(self) -> str:
        """Undo the calls, and return a summary of what was undone and what was left standing."""
        while doubts := await self._stop():
            for call in doubts:
                await self._settle(call)
        targets = self._newest_first()
        unknown = next((call for call in targets if call.category == "unknown"), None)
        fates, standing = {}, []
        for target in targets:
            fates[target.ref] = target.undo
            # An effect that had no undo gets another chance when a person cancels with undo again.
            if target.undo and (self._block or target.undo != "standing"):
                continue
            tool = await self._tool_of(target)
            if target.received or (tool and tool.undo):
                fates[target.ref] = await self._undo(target, tool, unknown)
            else:
                fates[target.ref] = "standing"
                standing.append(target.ref)
        if standing:
            await self._write(undoing.mark, standing, "standing")
        return _summary(targets, fates, self._reused(), self._run_id)

    async def _write(self, transition: Any, *args: Any) -> Any:
        write = partial(self._setting.session.write, transition, self._setting.tenure, *args)
        return await self._execution.aside(write, self._block)

    async def _stop(self) -> list[CallEntry]:
        """Stop the calls and read them afresh. Return those whose attempts have yet to be settled."""
        self._entries = await self._write(undoing.stop_calls, self._positions)
        self._calls = {call.ref: call for found in self._entries.values() for call in found if call.kind == "tool"}
        self._parents = {call.child: call for call in self._calls.values() if call.child}
        self._execution.steps.calls |= {
            ref.seq: call for ref, call in self._calls.items() if ref.run_id == self._run_id
        }
        remember_secrets(self._calls.values())
        return [call for call in self._calls.values() if not (call.category or call.undoes or call.undo)]

    async def _tool_of(self, call: CallEntry) -> Tool[..., Any] | None:
        """Find the tool of a recorded call. For a call in a child run, ask the child's driver."""
        if call.run_id not in self._tools:
            parent, self._tools[call.run_id] = await self._tool_of(self._parents[call.run_id]), {}
            if parent and parent.delegation:
                # No claim has this epoch, so nothing could be written under it.
                setting = replace(self._setting, tenure=Tenure(call.run_id, -1))
                recall = partial(parent.delegation.driver.recall, setting, self._entries[call.run_id])
                self._tools[call.run_id] = await self._execution.aside(recall, self._block)
            else:
                self._unreached.add(call.run_id)
        shown = self._tools[call.run_id].get(call.seq)
        # An agent lists its tools, so one that it lacks was taken away. A replay may only have stopped short.
        if shown or not (call.step or call.run_id in self._unreached):
            return shown
        return undoable.find(call.tool, json.loads(call.received or "{}"))

    async def _settle(self, call: CallEntry) -> None:
        """Have `recover`, a resend under the same key, or a person end a doubt."""
        tool = await self._tool_of(call)
        if call.run_id != self._run_id:
            # Nothing executes a cancelled run, so an equal call of this run meets the doubt in its place.
            name = self._name("settle", call)
            new = CallEntry(call.tool, call.args, step=name, secrets=call.secrets, effect=call.effect, undo="stand-in")
            recorded = self._execution.steps.own(name)
            call = recorded if recorded and not recorded.category else new

        def unwanted(plan: Plan) -> Plan:
            plan.state.is_unwanted = True
            return plan._replace(identity=None, unseen=())

        await self._execution.run_own(Step(tool, call, block=self._block, amend=unwanted))

    async def _undo(self, target: CallEntry, tool: Tool[..., Any] | None, unknown: CallEntry | None) -> Any:
        """Undo one call, trying again until the undo has a final outcome. Return the call's new `undo` state."""
        filled, name, identity = undo.fill(tool, target), self._name("undo", target), undos.identity_for(target)
        if cipher := self._setting.session.store.backend.vault.cipher:
            identity = identity.with_marks(cipher.mark)
        concerns = filled.concerns
        if unknown:
            which = "it" if unknown is target else f"{unknown.tool}, call {unknown.seq} of run {unknown.run_id!r},"
            concerns.append(f"the outcome of {which} is unknown")
        steps = self._execution.steps
        while not (call := steps.own(name)) or call.category not in ("ok", "unknown", "not-run"):
            if not call or call.category:
                call = CallEntry(filled.name, filled.args, step=name, undoes=to_json(target.ref))
            said = list(concerns)
            # If a person approved the undo while this code could not make it, it has not really been tried.
            if (failed := steps.failure_of(name)) and (failed.attempts or not failed.questioned):
                said.append(f"the last try, call {failed.seq}, ended with: {str(failed.content).rstrip('.')}")

            def as_undo(plan: Plan, said: list[str] = said) -> Plan:
                rules = plan.rules._replace(on_repeat="reuse", is_keyed=True)
                known = undos.Undo(said, self._calls)
                restored = self._setting.restored
                return plan._replace(
                    rules=rules, identity=identity, unseen=(), imported=None, restored=restored, undo=known
                )

            # A recorded undo is made as it was shown, or not at all.
            made = filled.tool if (call.tool, call.args) == (filled.name, filled.args) else None
            await self._execution.run_own(Step(made, call, block=self._block, amend=as_undo))
        if call.category == "not-run":
            await self._write(undoing.mark, [target.ref], "kept")
        fate: Any = {"ok": "undone", "unknown": "unknown", "not-run": "kept"}[call.category]
        if target.run_id == self._run_id:
            steps.calls[target.seq] = target._replace(undo=fate)
        return fate

    def _name(self, verb: str, call: CallEntry) -> str:
        return f"({verb} {call.seq})" if call.run_id == self._run_id else f"({verb} {call.seq} of {call.run_id})"

    def _reused(self) -> dict[CallRef, str]:
        """Return the calls made elsewhere whose effects these calls have only reused, each with its tool."""
        asked = (call for call in self._calls.values() if not call.is_engines)
        return {ref: call.tool for call in asked if (ref := call.duplicate_of) and ref not in self._calls}

    def _newest_first(self) -> list[CallEntry]:
        """Return the calls that have had an effect of their own, newest first.

        Within one run the journal's order decides, so a clock that was set back makes no difference.
        """
        places: dict[CallRef, tuple[str, tuple[int, ...]]] = {}
        for run_id in self._entries:  # Parents come first.
            latest, above = places[self._parents[run_id].ref] if run_id in self._parents else ("", ())
            calls = (call for call in self._entries[run_id] if call.kind == "tool")
            for call in sorted(calls, key=lambda call: call.start_seq or call.seq):
                latest = max(latest, call.started_at or "")
                places[call.ref] = latest, (*above, call.start_seq or call.seq)
        # A call that only shared another's doubt ends as abandoned too, but the question was not about it.
        acted = (call for call in self._calls.values() if call.has_acted and call.attempts)
        own = (call for call in acted if call.questioned or not call.is_abandoned)
        return sorted(own, key=lambda call: places[call.ref], reverse=True)


def _summary(
    targets: list[CallEntry], fates: Mapping[CallRef, str | None], reused: Mapping[CallRef, str], run_id: str
) -> str:
    def listed(tools: Mapping[CallRef, str]) -> str:
        names = [
            f"{tool} (call {ref.seq}{'' if ref.run_id == run_id else f' of run {ref.run_id!r}'})"
            for ref, tool in islice(tools.items(), _MOST_NAMED)
        ]
        return ", ".join(names) + (f" and {len(tools) - len(names):,} more" if len(tools) > len(names) else "")

    def with_fate(*wanted: str) -> str:
        return listed({call.ref: call.tool for call in targets if fates[call.ref] in wanted})

    said = f"{entries.UNDO_SUMMARY}{with_fate('undone') or 'nothing'}."
    if standing := with_fate("standing", "kept"):
        said += f" Left standing: {standing}."
    if reused:
        said += f" Left to the runs that made them: {listed(reused)}."
    if unknown := with_fate("unknown"):
        said += f" Nobody can tell whether these were undone: {unknown}."
    return said
