"""Completing a workflow, whose function may have left steps open. Its steps themselves go through `calls.py`."""

from collections.abc import Sequence
from typing import NamedTuple

from durable_agent import policy, transcript
from durable_agent.entries import CallEntry, NoteEntry
from durable_agent.journal.queries import history
from durable_agent.journal.storage.batch import afterwards
from durable_agent.journal.storage.db import Db
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import effects, entries, questions, runs
from durable_agent.journal.transitions.entries import Tenure
from durable_agent.records import CallRef
from durable_agent.text import to_json

_NEVER_STARTED = transcript.reported("not-run", "The workflow completed without this step.")
_NEVER_HEARD = transcript.reported("unknown", "This was started, and the workflow completed without its result.")


class Leftovers(NamedTuple):
    """The steps that were left over when a workflow's function returned.

    A step is *unreached* if an earlier execution journaled it and this one never called it.
    """

    calls: list[CallEntry]
    """The steps that were examined, as they now stand."""
    started: list[int]
    """The unreached steps that have been started, and must be settled."""
    effects: list[int]
    """The unreached steps that have had an effect, or that a person has said are to have one.

    A step that never ran is left out if a person has answered for a renamed copy of it, since nothing is lost then.
    """


def was_dropped(call: CallEntry) -> bool:
    """Return whether the step was ended only because an earlier execution had returned without starting it."""
    return call.category == _NEVER_STARTED.category and call.content == _NEVER_STARTED.content


def drop_unstarted(
    tx: Transaction, tenure: Tenure, stuck: Sequence[int], unreached: Sequence[int], is_confirmed: bool
) -> Leftovers:
    """End those of the `stuck` and `unreached` steps that have nothing under way, and report on the rest.

    Unless `is_confirmed` is True, this spares the steps that a person has said are to run, and those that wait or have
    a sub-agent.
    """
    entries.fence(tx, tenure)
    started, is_unreached = [], set(unreached).__contains__
    wanted: dict[CallRef, str] = {}  # When a person was last heard about each step that they have said is to run.

    def drop(seq: int) -> CallEntry:
        call = entries.call_at(tx, CallRef(tenure.run_id, seq))
        if call.category or (call.waiting and not is_unreached(seq)):
            return call
        effect = effects.current(tx, call.effect) if call.effect else None
        child = entries.run_of(tx, call.child) if call.child else None
        if (child and not child.is_over) or (effect and effect.unsettled and call.attempts):
            started.append(seq)
            return call
        if not is_confirmed and (child or call.waiting):
            return call  # The run may not complete after all, and code that is rolled back will want the result.
        if child or (effect and call.waiting):
            return (is_unreached(seq) and entries.end_call(tx, call.ref, _NEVER_HEARD)) or call
        if not is_confirmed and questions.has_order_to_run(asked := questions.about(tx, call)):
            wanted[call.ref] = max(question.decided_at or "" for question in asked)
            return call
        if effect:
            effects.apply(tx, effect, policy.CallDropped(call.ref))
        return questions.close_and_end(tx, call, _NEVER_STARTED)

    looked_at = tx.each([*stuck, *unreached], drop)

    def leftovers(db: Db) -> Leftovers:
        acting = history.children_with_effects(db, tenure.run_id) if any(call.child for call in looked_at) else ()
        had_effect = [
            call.seq
            for call in looked_at
            if call.child in acting
            or (call.has_acted and not call.undo)
            or (call.effect and call.waiting and not call.category)
        ]
        replaced = {
            ref
            for question in (history.questions_below(db, tenure.run_id) if wanted else ())
            for ref in question.earlier_calls
            # A denial overrules only an approval that its question has told of.
            if question.decision == "approve"
            or (question.decision == "deny" and question.asked_at >= wanted.get(ref, ""))
        }
        at_stake = {*had_effect, *(ref.seq for ref in wanted.keys() - replaced)}
        return Leftovers(looked_at, list(filter(is_unreached, started)), sorted(filter(is_unreached, at_stake)))

    return afterwards(leftovers)


def complete(tx: Transaction, tenure: Tenure, output: str, shown: str) -> None:
    """Complete a workflow. `output` is JSON, and `shown` is the same without the secrets among its arguments."""
    run = entries.fence(tx, tenure)
    data = {"output": output} | ({"shown": shown} if shown != output else {})
    entries.append(tx, run.run_id, NoteEntry("output", to_json(data)))
    questions.stop_waiting(tx, run.run_id)
    runs.let_go(tx, run, "completed", None)
