"""Questions about whether a call may run: what they say, and what an approval then covers."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from durable_agent import forms, repeats, transcript
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import family, precedents, rows
from durable_agent.journal.transitions.precedents import Precedent
from durable_agent.records import CallRef, Question
from durable_agent.repeats import Json
from durable_agent.text import shorten, storable, to_json
from durable_agent.transcript import Entry, arguments_of

_MOST_DESCRIBED = 3
_STORIES = {
    "same": "it repeats {}, which is done",
    "alike": "it may repeat {}, which has happened or may yet happen",
    "open": "it may repeat {}, which had not finished when the model asked for this one",
    "abandoned": "it may repeat {}, of which nobody can tell whether it happened",
    "hidden": "it may repeat {}, whose outcome its caller was not shown",
}
ERASED_DETAIL = "it may repeat an earlier call, which has been erased"


class Grounds(NamedTuple):
    """Why a person is asked whether a call may run."""

    precedents: Sequence[Precedent]
    imported: str | None
    """The arguments of a call in the imported history that this one resembles."""
    restored: int
    needs_approval: bool
    defaults_then: Json
    defaults: Json
    unread: Sequence[str]


def detail(db: Db, ref: CallRef, call: Entry, grounds: Grounds) -> str:
    """It follows "the call has not run:"."""
    said = [_compared(db, ref, call, grounds, earlier) for earlier in grounds.precedents[:_MOST_DESCRIBED]]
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
    if grounds.needs_approval:
        said.append("it also needs approval, which approving this question gives" if said else "it needs approval")
    if change := precedents.changed(grounds.defaults_then, grounds.defaults):
        said.append(f"its defaults have changed: {change}")
    if shown := {name: value for name, value in grounds.defaults.items() if forms.loose(value)}:
        said.append(f"it runs with the defaults {_listed(shown, 2000)}")
    return ". ".join([said[0], *(part[0].upper() + part[1:] for part in said[1:])])


def covered(db: Db, call: Entry, grounds: Grounds) -> str:
    """What an approval of the question will settle, for `approve` to read."""
    sent = forms.exact(arguments_of(call.args))
    is_same = grounds.imported is not None or any(
        earlier.why == "same" or forms.exact(arguments_of(rows.load_call(db, earlier.ref).args)) == sent
        for earlier in grounds.precedents
    )
    calls = [[*earlier.ref, earlier.waiver] for earlier in grounds.precedents]
    return storable(to_json({"calls": calls, "same": is_same, "restored": grounds.restored, "unread": grounds.unread}))


def earlier_calls(covers: str | None) -> list[CallRef]:
    return [CallRef(run_id, seq) for run_id, seq, _ in json.loads(covers or "{}").get("calls", ())]


def repeats_what_is_done(db: Db, question: Question) -> bool:
    (covers,) = db.one("SELECT covers FROM questions WHERE id = :id", id=question.id)
    sql = "SELECT 1 FROM entries WHERE run_id = :run_id AND seq = :seq AND category = 'ok'"
    return question.reason == "repeat" and any(db.one(sql, **ref._asdict()) for ref in earlier_calls(covers))


def unread(covers: str | None) -> Sequence[str] | None:
    names: Sequence[str] | None = json.loads(covers or "{}").get("unread")
    return names


def approve(db: Db, question: Question) -> None:
    (text,) = db.one("SELECT covers FROM questions WHERE id = :id", id=question.id)
    # A repeat that format 1 asked about was always of the same effect.
    covers: Json = json.loads(text) if text else {"calls": [], "same": question.reason == "repeat"}
    db.run(
        """UPDATE entries SET approved = CASE approved WHEN 'repeat' THEN approved ELSE :approved END
        WHERE run_id = :run_id AND seq = :seq""",
        approved="repeat" if covers.get("same") else "approval",
        run_id=question.run_id,
        seq=question.seq,
    )
    for run_id, seq, waiver in covers["calls"]:
        sql = "UPDATE entries SET waived = :waiver WHERE run_id = :run_id AND seq = :seq AND waived < :waiver"
        db.run(sql, run_id=run_id, seq=seq, waiver=waiver)
        if waiver:
            _warn(db, CallRef(run_id, seq), question)


def _warn(db: Db, earlier: CallRef, approved: Question) -> None:
    """Whoever answers the earlier call's open question must learn that a later call may have taken its place."""
    sql = "SELECT id, detail, covers FROM questions WHERE run_id = :run_id AND seq = :seq AND decision IS NULL"
    if found := db.one(sql, **earlier._asdict()):
        number, detail, text = found
        covers = json.loads(text or "{}")
        covers["calls"] = [*covers.get("calls", ()), [approved.run_id, approved.seq, 0]]
        detail += (
            f". A person has since approved call {approved.seq} of run {approved.run_id!r}, "
            "which may have taken its place"
        )
        sql = "UPDATE questions SET detail = :detail, covers = :covers WHERE id = :id"
        db.run(sql, id=number, detail=storable(detail), covers=storable(to_json(covers)))


def has_caught_up(db: Db, ref: CallRef, call: Entry, restored: int) -> bool:
    """Whether a person has found, since the latest restore, that a call of this tool had not happened.

    That says nothing about the other tools: after a refusal, the run may have gone on to use them.
    """
    found = db.all(
        f"""SELECT q.covers FROM questions q JOIN entries e ON e.run_id = q.run_id AND e.seq = q.seq
        WHERE q.run_id IN ({family.TREE}) AND q.decision = 'approve' AND e.tool = :tool""",
        run_id=family.root(db, ref.run_id),
        tool=call.tool,
    )
    return any(json.loads(covers or "{}").get("restored") == restored for (covers,) in found)


def _compared(db: Db, ref: CallRef, call: Entry, grounds: Grounds, earlier: Precedent) -> str:
    stranger = family.stranger(db, ref.run_id, earlier.ref.run_id)
    elsewhere = f" in another thread, {stranger.thread_id!r}" if stranger and stranger.thread_id else ""
    story = _STORIES[earlier.why].format(f"call {earlier.ref.seq} of run {earlier.ref.run_id!r}{elsewhere}")
    original = rows.load_call(db, earlier.ref)
    if not original.category and original.data != transcript.WAITING:
        is_sent = precedents.may_have_happened(db, original.effect)
        story += ". " + (
            "It was sent and never confirmed, so check with the provider" if is_sent else "It may still run"
        )
    if original.data == transcript.ERASED:
        return f"{story}. The arguments of that call have been erased"
    then, now = arguments_of(original.args), arguments_of(call.args)
    if earlier.why == "same" and then == now:
        return story
    change = precedents.changed(rows.load_defaults(db, earlier.ref), grounds.defaults)
    if forms.exact(then) != forms.exact(now) or earlier.why != "alike":
        return f"{story}. {_both(original, call)}"
    cause = f"the default of {change}" if change else "a default, a validator, a type or the tool's function differs"
    return f"{story}. {_both(original, call)}, but {cause}"


def _both(original: Entry, call: Entry) -> str:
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
