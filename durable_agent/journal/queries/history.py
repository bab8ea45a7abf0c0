"""What a run starts from: its own entries, its thread's, and the calls that its model has not seen finish."""

from collections.abc import Sequence
from decimal import Decimal
from operator import attrgetter
from typing import NamedTuple

from durable_agent import transcript
from durable_agent.entries import CallEntry, Entry, Unseen, usage
from durable_agent.journal.queries.lookups import TREE
from durable_agent.journal.schema import codec
from durable_agent.journal.schema.rows import (
    CALLS,
    EFFECTS,
    ENTRIES,
    IS_HISTORY,
    NOTES,
    PROMPTS,
    QUESTIONS,
    REPLIES,
    RUNS,
    QuestionRow,
    Run,
)
from durable_agent.journal.storage.db import Db, among, in_parts
from durable_agent.records import Usage

_POSITION = "(SELECT id FROM runs WHERE run_id = :run_id)"
_UNDONE = {
    "undone": "has since been undone, so it no longer holds",
    "unknown": "may since have been undone; nobody can tell",
}
_ENDED_CALLS = CALLS.only(
    *("seq", "tool", "args", "proposed", "secrets", "call_id", "effect", "child", "attempts"),
    *("category", "content", "format", "result_at", "data", "original_run_id", "original_seq"),
    kind="tool",
)
"""The columns of an ended call that the model's history, its digest, the budget and the run's result need."""
_ARGUMENTS = CALLS.only("run_id", "seq", "tool", "args", "proposed", "undo", kind="tool")
_NOT_CALLS = codec.one_of(
    {"prompt": PROMPTS, "model": REPLIES}, NOTES, without=("run_id", "started_at", "duration_ms", "origin")
)
_UNSEEN = codec.joined(
    CALLS.only("run_id", "seq", "tool", "category", "content", "waiting"),
    RUNS.only("run_id", "root_run_id", "status", "owner"),
    codec.values("top.kind", f"top.id <= {_POSITION}"),
)


class Spent(NamedTuple):
    """What some runs have used of their root's limits. `steps` counts model replies."""

    steps: int = 0
    calls: int = 0
    usage: Usage = Usage(cost=Decimal(0))
    estimated_tokens: int = 0
    """An estimate of the tokens that the model providers did not count."""


def entries(db: Db, run_id: str) -> list[Entry]:
    return db.rows(ENTRIES, f"FROM entries e WHERE e.run_id = :run_id AND {IS_HISTORY} ORDER BY e.seq", run_id=run_id)


def for_model(db: Db, run: Run) -> list[Entry]:
    """Return the entries that an agent's loop continues from. Only the calls of the last reply are read whole.

    No other call can be open, and reading a long run costs time for each column of each row, even an empty one.
    """
    of_run = "FROM entries e WHERE e.run_id = :run_id"
    queries = [
        (_NOT_CALLS, f"{of_run} AND e.kind <> 'tool' AND {IS_HISTORY}"),
        (_ENDED_CALLS, f"{of_run} AND e.kind = 'tool' AND e.seq < :reply_seq"),
        (CALLS, f"{of_run} AND e.kind = 'tool' AND e.seq >= :reply_seq"),
    ]
    return sorted(db.rows_of_all(queries, run_id=run.run_id, reply_seq=run.reply_seq), key=attrgetter("seq"))


def prompts_and_calls(db: Db, run_ids: Sequence[str]) -> dict[str, list[Entry]]:
    found: dict[str, list[Entry]] = {run_id: [] for run_id in run_ids}
    for listed, ids in (among("run", part) for part in in_parts(run_ids)):
        rest = f"FROM entries e WHERE e.run_id IN {listed} AND e.kind IN ('prompt', 'tool') ORDER BY e.run_id, e.seq"
        for entry in db.rows(ENTRIES, rest, **ids):
            found[entry.run_id].append(entry)
    return found


def spent_below(db: Db, run_id: str, own: Sequence[Entry]) -> Spent:
    """Return what a run's sub-agents have spent. `own` is the run's entries, which show whether it has any."""
    if not any(entry.kind == "tool" and entry.child for entry in own):
        return Spent()
    found = db.all(
        f"""SELECT kind, estimated_tokens, input_tokens, output_tokens, cached_tokens, cost FROM entries
        WHERE run_id IN ({TREE}) AND run_id <> :run_id AND (kind = 'model' OR category IS NOT NULL OR attempts > 0)""",
        run_id=run_id,
    )
    replies = [usage(*used) for kind, _, *used in found if kind == "model"]
    return Spent(len(replies), len(found) - len(replies), sum(replies, Spent().usage), sum(row[1] for row in found))


def children_with_effects(db: Db, run_id: str) -> set[str]:
    """Return the ids of the run's children in whose trees a side effect has happened, or may have."""
    found = db.all(
        """WITH RECURSIVE below (child, run_id) AS (
            SELECT run_id, run_id FROM runs WHERE parent_run_id = :run_id
            UNION ALL SELECT below.child, r.run_id FROM runs r JOIN below ON r.parent_run_id = below.run_id)
        SELECT child FROM below WHERE (
            SELECT 1 FROM entries e WHERE e.run_id = below.run_id AND e.work IS NOT NULL AND e.attempts > 0
                AND e.undo IS NULL AND e.undoes IS NULL
                AND coalesce(e.category, 'unknown') IN ('ok', 'unknown') LIMIT 1) IS NOT NULL""",
        run_id=run_id,
    )
    return {child for (child,) in found}


def calls_below(db: Db, run_ids: Sequence[str]) -> list[list[CallEntry]]:
    """Return, for each of the runs, the calls of its whole tree."""
    source = f"FROM entries e WHERE e.run_id IN ({TREE}) AND e.kind = 'tool' ORDER BY e.run_id, e.seq"
    return [db.rows(CALLS, source, run_id=run_id) for run_id in run_ids]


def precedents_below(db: Db, run_id: str) -> list[tuple[str | None, Unseen, CallEntry]]:
    """Return the calls below a run that an equal step of another workflow must take into account.

    Those are the steps that have had a side effect, with only their arguments, and the calls about which a person may
    have had a say. Each comes after the name of its run's agent or workflow, and the form in which a step lists it.
    """
    below = f"FROM entries e WHERE e.run_id IN ({TREE}) AND e.run_id <> :run_id AND e.kind = 'tool'"
    order = "ORDER BY e.run_id, e.seq"
    has_acted = "e.step IS NOT NULL AND e.work IS NOT NULL AND e.category IN ('ok', 'unknown') AND e.undoes IS NULL"
    acted = db.rows(_ARGUMENTS, f"{below} AND {has_acted} {order}", run_id=run_id)
    asked = db.rows(CALLS, f"{below} AND (e.questioned = 1 OR e.category = 'not-run') {order}", run_id=run_id)
    found = [(Unseen(*call.ref, call.tool, "renamed"), call) for call in acted if not call.is_engines]
    found += [
        (Unseen(*call.ref, call.tool, "decided"), call)
        for call in asked
        if (call.questioned or call.decision) and not call.is_engines
    ]
    agents = dict(db.all(f"SELECT run_id, agent FROM runs WHERE run_id IN ({TREE})", run_id=run_id) if found else ())
    return [(agents.get(call.run_id), marked, call) for marked, call in found]


def questions_below(db: Db, run_id: str) -> list[QuestionRow]:
    """Return the questions of a run's whole tree that may name earlier calls, whether they are open or not."""
    return db.rows(QUESTIONS, f"FROM questions q WHERE q.run_id IN ({TREE}) AND q.covers IS NOT NULL", run_id=run_id)


def of_thread(db: Db, thread_key: str, before: str | None = None) -> list[Entry]:
    """Return the runs of a thread, or those `before` one of them, as a history in which every call has ended."""
    return as_history(db, entries_of_thread(db, thread_key, before))


def entries_of_thread(db: Db, thread_key: str, before: str | None) -> list[Entry]:
    return db.rows(
        ENTRIES,
        f"""FROM runs r JOIN entries e ON e.run_id = r.run_id
        WHERE r.thread_key = :key {f"AND r.id < {_POSITION}" if before else ""}
            AND r.removed IS NULL AND r.kind = 'agent' AND {IS_HISTORY} ORDER BY r.id, e.seq""",
        key=thread_key,
        run_id=before,
    )


def as_history(db: Db, found: list[Entry]) -> list[Entry]:
    """Return the entries of earlier runs as a later run's model reads them."""
    found = _after_undos(db, found)
    for at, entry in enumerate(found):
        if entry.kind == "tool" and not entry.category:
            found[at] = _left_open(db, entry)
        elif entry.data and entry.kind in ("prompt", "tool") and not _has_reply(found, at):
            # An attachment may be why there was no reply, and the model provider would then refuse every later run too.
            found[at] = transcript.without_attachments(entry)
    return found


def _after_undos(db: Db, found: list[Entry]) -> list[Entry]:
    """Drop the calls that an undoing made, since no reply asked for them, and mark the calls that it undid."""
    if not any(entry.kind == "tool" and entry.step for entry in found):
        return found
    undone = {entry.ref: entry.undo for entry in found if entry.kind == "tool" and entry.undo in _UNDONE}
    undoing = {entry.run_id for entry in found if entry.kind == "tool" and entry.step}
    sql = f"""SELECT tool, undo FROM entries WHERE run_id IN ({TREE}) AND undo IN ('undone', 'unknown')
        ORDER BY run_id, seq"""

    def told(call: CallEntry) -> CallEntry:
        if fate := undone.get(call.duplicate_of or call.ref):
            return transcript.undone(call, f"This {_UNDONE[fate]}.")
        below = db.all(sql, run_id=call.child) if call.child and call.run_id in undoing else ()
        said = dict.fromkeys(f"Its call of {tool} {_UNDONE[fate]}." for tool, fate in below)
        return transcript.undone(call, " ".join(said)) if said and call.category else call

    return [told(entry) if entry.kind == "tool" else entry for entry in found if entry.kind != "tool" or not entry.step]


def _has_reply(found: list[Entry], at: int) -> bool:
    kinds = (found[n].kind for n in range(at + 1, len(found)))
    return next((kind for kind in kinds if kind in ("prompt", "model")), None) == "model"


def _left_open(db: Db, call: CallEntry) -> CallEntry:
    """Return an open call of an earlier run with a stand-in outcome, which tells the model where the call stands."""
    status, is_asked = db.one(
        """SELECT CASE undoing WHEN 1 THEN 'cancelled' ELSE status END,
            EXISTS (SELECT 1 FROM questions WHERE run_id = :run_id AND decision IS NULL)
        FROM runs WHERE run_id = :run_id""",
        run_id=call.run_id,
    )
    fate: transcript.RunFate = "cancelled" if status == "cancelled" else "asked" if is_asked else "unfinished"
    found = db.rows(EFFECTS, "FROM work w WHERE key = :key", key=db.stored(call.effect)) if call.effect else ()
    return transcript.left_open(call, any(row.effect.may_have_happened for row in found), fate)


def unseen_by(db: Db, root: Run, has_model: bool) -> list[Unseen]:
    """Return the calls that a run's model is not shown as finished, in this root's thread or else in its tree."""
    candidates = _open_in_thread(root) if root.thread_key else TREE
    # Nobody has heard what a sub-agent that never answered has done, so its finished effects count too.
    is_unheard = "r.kind = 'sub-agent' AND r.status <> 'completed'"
    found = db.rows(
        _UNSEEN,
        f"""FROM runs r JOIN runs top ON top.run_id = coalesce(r.root_run_id, r.run_id)
        JOIN entries e ON e.run_id = r.run_id
            AND e.seq > CASE WHEN r.has_unknown = 1 OR {is_unheard} THEN 0 ELSE r.reply_seq END
        WHERE r.run_id IN ({candidates}) AND (r.status <> 'completed' OR r.has_unknown = 1) AND e.kind = 'tool'
            AND (top.run_id <> :run_id OR r.status = 'cancelled' OR r.has_unknown = 1)
            AND (e.category IS NULL OR e.category = 'unknown' OR e.work IS NOT NULL AND {is_unheard})
        ORDER BY r.id, e.seq""",
        key=root.thread_key,
        run_id=root.run_id,
    )
    unseen = []
    for call, run, (top_kind, is_earlier) in found:
        if call.category == "unknown":
            if call.is_abandoned:
                unseen.append(Unseen(call.run_id, call.seq, call.tool, "abandoned"))
        elif (run.root == root.run_id and run.status != "cancelled") or call.waiting:
            continue  # The runs of one tree take turns to act, and each hears what those before it have done.
        elif not has_model:
            # A program makes its calls on purpose, even concurrent ones. Only one that was left behind is suspect.
            if not (call.category or (run.owner and db.backend.is_alive(db, run.owner))):
                unseen.append(Unseen(call.run_id, call.seq, call.tool, "hidden"))
        elif is_earlier or top_kind == "tool":
            unseen.append(Unseen(call.run_id, call.seq, call.tool, "hidden" if call.category else "open"))
    return unseen


def _open_in_thread(root: Run) -> str:
    """Return the SQL for the runs of the thread that may have an unseen call.

    Every sub-agent runs this query, so each part is a range of the index that leaves out its thousands of siblings.
    """
    own = "root_run_id = :run_id" + ("" if root.has_unknown else " AND status = 'cancelled'")
    return " UNION ALL ".join(
        f"SELECT run_id FROM runs WHERE thread_key = :key AND (status <> 'completed' OR has_unknown = 1) AND {part}"
        for part in ("root_run_id IS NULL", "root_run_id < :run_id", "root_run_id > :run_id", own)
    )


def later_in_thread(db: Db, root: Run) -> list[Unseen]:
    """Return the open calls and the side effects of the thread's later runs, which a resumed run does not see."""
    found = db.all(
        f"""WITH RECURSIVE later (run_id) AS (
            SELECT run_id FROM runs WHERE thread_key = :key AND root_run_id IS NULL AND id > {_POSITION}
            UNION ALL SELECT r.run_id FROM runs r JOIN later ON r.parent_run_id = later.run_id)
        SELECT e.run_id, e.seq, e.tool FROM runs r JOIN entries e ON e.run_id = r.run_id
        WHERE r.run_id IN (SELECT run_id FROM later) AND r.kind <> 'tool' AND e.kind = 'tool'
            AND (e.work IS NOT NULL OR e.category IS NULL) ORDER BY r.id, e.seq""",
        key=root.thread_key,
        run_id=root.run_id,
    )
    return [Unseen(run_id, seq, tool, "hidden") for run_id, seq, tool in found]


def behind(db: Db, root: Run) -> set[str]:
    """Return the earlier runs of the thread that this run's history shows, or that had completed before it began."""
    found = db.all(
        f"""SELECT run_id FROM runs WHERE thread_key = :key AND root_run_id IS NULL AND id < {_POSITION}
            AND (kind = 'agent' AND :reads = 1 OR status = 'completed' AND updated_at <= :began)""",
        key=root.thread_key,
        run_id=root.run_id,
        reads=int(root.kind == "agent"),
        began=root.created_at,
    )
    return {run_id for (run_id,) in found}
