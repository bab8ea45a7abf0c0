"""Questions about whether a call may run: what they say, and what an approval then covers.

A question stores what it has told the person in its `covers` column. An approval settles exactly that, so a reason that
arises later is asked about again.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from durable_agent import forms, repeats, transcript
from durable_agent.entries import CallEntry
from durable_agent.journal.schema.rows import APPROVALS, CALLS, QuestionRow
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import entries, family, lineage, precedents, questions, renames
from durable_agent.journal.transitions.precedents import Precedent
from durable_agent.records import CallRef
from durable_agent.repeats import Json
from durable_agent.text import shorten, storable, to_json
from durable_agent.transcript import arguments_of

_MOST_DESCRIBED = 3
_STORIES = {
    "same": "it repeats {}, which is done",
    "alike": "it may repeat {}, which had happened or could yet happen when this was asked",
    "open": "it may repeat {}, which had not finished when the model asked for this one",
    "abandoned": "it may repeat {}, of which nobody can tell whether it happened",
    "hidden": "it may repeat {}, whose outcome its caller was not shown",
    "edited": "it asks again for what was proposed in {}, which a person approved with other arguments",
    "proposed": "before a person changed its arguments, it asked for the same as {}",
    "forked": "it may repeat {}, which this run's history does not show because of a fork",
    "renamed": "it may be {} under a new name, since the workflow has not reached that step",
    "decided": "it may take the place of {}, about which a person was asked",
}
ERASED_DETAIL = "it may repeat an earlier call, which has been erased"


class Grounds(NamedTuple):
    """Why a person is asked whether a call may run."""

    precedents: Sequence[Precedent]
    imported: str | None
    """The arguments of a call in the imported history that this one resembles."""
    restored: int
    """How often the run has been restored from a backup, or 0 if that is not a reason to ask."""
    needs_approval: bool
    defaults_then: Json
    """The constant defaults that the call was last shown or attempted with."""
    defaults: Json
    unread: Sequence[str]
    """The paths of the arguments that were sent and that no field of the tool has."""
    concern: str | None
    replaced: Precedent | None
    """The unshared call that is most like this one. An approval clears only that, as the others may yet be repeated."""


def detail(tx: Transaction, call: CallEntry, grounds: Grounds) -> str:
    """Return the question's text, which is written to follow the words "the call has not run:"."""
    said = [_compared(tx, call, grounds, earlier) for earlier in grounds.precedents[:_MOST_DESCRIBED]]
    if (more := len(grounds.precedents) - _MOST_DESCRIBED) > 0:
        said.append(f"it may repeat {more:,} more such calls")
    if grounds.imported is not None:
        both = _both(call._replace(args=grounds.imported), call)
        said.append(f"it may repeat a call that the imported history shows as finished. {both}")
    if grounds.restored:
        said.append(
            "its run was restored from a backup, and may have done this after the backup was made. "
            "Check with the provider, and deny it if it has happened"
        )
    if grounds.concern:
        said.append(grounds.concern)
    if grounds.needs_approval:
        said.append("it also needs approval, which approving this question gives" if said else "it needs approval")
    said += map(_denied, list(lineage.denials(tx, call))[:_MOST_DESCRIBED])
    if change := repeats.changed(grounds.defaults_then, grounds.defaults):
        said.append(f"its defaults have changed: {change}")
    if shown := {name: value for name, value in grounds.defaults.items() if forms.loose(value)}:
        said.append(f"it runs with the defaults {_listed(shown, 2000)}")
    return ". ".join([said[0], *(part[0].upper() + part[1:] for part in said[1:])])


def _denied(denial: QuestionRow) -> str:
    who = repr(denial.decided_by) if denial.decided_by else "a person"
    why = f", saying {shorten(denial.message, 300)!r}" if denial.message else ""
    return f"it was denied as call {denial.seq} of run {denial.run_id!r} by {who}{why}"


def covered(tx: Transaction, call: CallEntry, grounds: Grounds) -> str:
    """Return, as JSON, what an approval of the question will settle. `approve` reads it."""
    sent = forms.exact(arguments_of(call.args))

    def is_equal(earlier: Precedent) -> bool:
        if earlier.why == "decided":
            return False  # The person is not told that its effect is done, so they approve no repeat of it.
        return earlier.why == "same" or forms.exact(arguments_of(entries.call_at(tx, earlier.ref).args)) == sent

    is_same = grounds.imported is not None or any(tx.each(grounds.precedents, is_equal))
    calls = [[*earlier.ref, 0 if earlier.why == "forked" else earlier.waiver] for earlier in grounds.precedents]
    covers = {"calls": calls, "same": is_same, "restored": grounds.restored, "unread": grounds.unread}
    if grounds.replaced:
        covers["unshared"] = [*grounds.replaced.ref, grounds.replaced.waiver]
    return storable(to_json(covers | ({"concern": forms.digest(grounds.concern)} if grounds.concern else {})))


def has_approved(asked: Sequence[QuestionRow], concern: str) -> bool:
    """Return whether a person has approved the call knowing of this very concern."""
    return any(each.decision == "approve" and each.covered.get("concern") == forms.digest(concern) for each in asked)


def repeats_what_is_done(tx: Transaction, question: QuestionRow) -> bool:
    """Return whether the question is about a possible duplicate of a call that has succeeded."""
    found = tx.each(question.earlier_calls, lambda ref: tx.get(CALLS, ref))
    return question.reason == "repeat" and any(call and call.category == "ok" for call in found)


def newly_unread(asked: Sequence[QuestionRow], unread: Sequence[str]) -> list[str]:
    """Return the arguments that the tool would now ignore, though it read them when the call was last approved."""
    approvals = [question for question in asked if question.decision == "approve"]
    then = approvals[-1].covered.get("unread") if approvals else None
    return [] if then is None else sorted(set(unread) - set(then))


def approve(tx: Transaction, question: QuestionRow) -> None:
    """Mark the call as approved, and waive the earlier calls that the question named (see `precedents.py`)."""
    call = entries.call_at(tx, question.about)
    # Format 1 stored no `covers`, and only asked about a duplicate of the very same effect.
    covers: dict[str, Any] = {"calls": [], "same": question.reason == "repeat"} | question.covered
    tx.update(call, approved="repeat" if covers.get("same") or call.approved == "repeat" else "approval")

    def waive(covered: tuple[str, int, int]) -> None:
        run_id, seq, waiver = covered
        if waiver and (earlier := tx.get(CALLS, (run_id, seq))):
            tx.update(earlier, waived=max(earlier.waived, waiver))
            _warn(tx, earlier.ref, question)

    tx.each(covers["calls"], waive)
    if unshared := covers.get("unshared"):
        lineage.waive(tx, call, earlier := CallRef(*unshared[:2]), unshared[2])
        if [*earlier, 0] in covers["calls"]:  # Otherwise `waive` has warned about this call already.
            _warn(tx, earlier, question)


def _warn(tx: Transaction, earlier: CallRef, approved: QuestionRow) -> None:
    """Add to the earlier call's open question, if it has one, that a later call may have taken its place."""
    if question := questions.open_about(tx, earlier):
        covers = question.covered | {"calls": [*question.covered.get("calls", ()), [*approved.about, 0]]}
        detail = (
            f"{question.detail}. A person has since approved call {approved.seq} of run {approved.run_id!r}, "
            "which may have taken its place"
        )
        tx.update(question, detail=detail, covers=to_json(covers))


def has_caught_up(tx: Transaction, call: CallEntry, restored: int) -> bool:
    """Return whether a person has confirmed, since the latest restore, that a call of this tool had not happened.

    That says nothing about the other tools: after a refusal, the run may have gone on to use them.
    """
    members = family.tree(tx, entries.run_of(tx, entries.run_of(tx, call.run_id).root))
    approvals = [
        question for found in tx.each(members, lambda run: tx.find(APPROVALS, run.run_id)) for question in found
    ]
    recent = [question for question in approvals if question.covered.get("restored") == restored]
    return call.tool in tx.each(recent, lambda question: entries.call_at(tx, question.about).tool)


def _compared(tx: Transaction, call: CallEntry, grounds: Grounds, earlier: Precedent) -> str:
    """Describe for a person how the call relates to one earlier call."""
    stranger = family.stranger(tx, call.run_id, earlier.ref.run_id)
    elsewhere = f" in another thread, {stranger.thread_id!r}" if stranger and stranger.thread_id else ""
    story = _STORIES[earlier.why].format(f"call {earlier.ref.seq} of run {earlier.ref.run_id!r}{elsewhere}")
    original = entries.call_at(tx, earlier.ref)
    is_inherited = any(marked.is_step and marked.ref == earlier.ref for marked in call.unseen_calls)
    if is_inherited and (decision := renames.decision(tx, original)):
        story += f". {decision}"
    if not original.category and not original.waiting:
        is_sent = precedents.may_have_happened(tx, original)
        story += ". " + (
            "When this was asked, it had been sent and never confirmed, so check with the provider"
            if is_sent
            else "When this was asked, it had not run but still could"
        )
    if original.erased:
        return f"{story}. The arguments of that call have been erased"
    then, now = arguments_of(original.args), arguments_of(call.args)
    if earlier.why == "same" and then == now:
        return story
    change = repeats.changed(original.constants, grounds.defaults)
    if forms.exact(then) != forms.exact(now) or earlier.why != "alike":
        return f"{story}. {_both(original, call)}"
    cause = f"the default of {change}" if change else "a default, a validator, a type or the tool's function differs"
    return f"{story}. {_both(original, call)}, but {cause}"


def _both(original: CallEntry, call: CallEntry) -> str:
    """Describe the original call's arguments and how this call's differ, without showing any secret."""
    # A deploy may have declared a secret between the two calls.
    declared = to_json([path for each in (original, call) for path in json.loads(each.secrets or "[]")])
    then, now = (transcript.shown(each.args, declared)[0] for each in (original, call))
    sent_then, sent_now = arguments_of(original.args), arguments_of(call.args)
    alike = (name for name in then if name in now and forms.exact(then[name]) == forms.exact(now[name]))
    unseen = [f"the secret in {name}" for name in alike if forms.exact(sent_then[name]) != forms.exact(sent_now[name])]
    difference = shorten("; ".join(filter(None, (repeats.differences(then, now), *unseen))), 1000)
    earlier = f"That call was {original.tool}({_listed(then, 300)})"
    return f"{earlier}. What differs: {difference}" if difference else f"{earlier}, with the same arguments"


def _listed(values: Json, limit: int) -> str:
    return shorten(", ".join(f"{name}={shorten(repr(value), 200)}" for name, value in values.items()), limit)
