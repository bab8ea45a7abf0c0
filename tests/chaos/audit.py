"""The verdict: what the gateway's ledger says, against what the runs were told and what the operator approved."""

import re
import sys
from collections import Counter, defaultdict

from durable_agent import Journal

from . import customer, trips
from .model import order_in, orders_of
from .person import EDITED_CURRENCY
from .worker import runs_of


def audit(location, database, chats, ledger, diary):
    """The faults of each kind, and the figures: of answered questions by reason, of steering, and of the trips."""
    edited, sends = {tuple(deed["edited"]) for deed in diary if "edited" in deed}, defaultdict(list)
    for deed in diary:
        sends[deed.get("to")].append(deed)
    steering, of_messages = Counter(edits=len(edited)), Counter(misread_messages=0, unheeded_messages=0)
    lost = {order for chat in range(chats) for order in orders_of(chat) if str(order) not in ledger}
    readers, questions, broken_approvals = defaultdict(set), Counter(), 0
    with Journal(location) as journal:
        completed = [run for run in journal.runs(status="completed", limit=None) if run.thread_id]
        for run in completed:
            answered = _answered(journal, run.run_id)
            questions.update(each.question.reason for each in answered)
            approved = {each.question.seq: each.question for each in answered if each.decision == "approve"}
            timeline = journal.timeline(run.run_id)
            seen, found = customer.audit(journal, run.run_id, timeline, sends[run.run_id])
            steering.update(seen)
            of_messages.update(found)
            for call in timeline:
                if call.kind != "tool":
                    continue
                order = order_in(call.args)
                for receipt in re.findall(r"RF:\S+", call.content):
                    readers[receipt].add(run.thread_id)
                    if receipt not in ledger.get(str(order), ()):
                        lost.add(order)
                if call.seq in approved:
                    # An operator may have been killed between an edit and the note of it.
                    is_edited = (run.run_id, call.seq) in edited or call.args.get("currency") == EDITED_CURRENCY
                    broken_approvals += not _is_as_approved(call, approved[call.seq], is_edited)
        if doubled := [order for order, receipts in ledger.items() if order.isdigit() and len(receipts) > 1]:
            print(f"Doubled orders: {doubled[:20]}. Pass --journal to keep their runs.", file=sys.stderr)
        faults = {
            "doubled": len(doubled),
            "lost": len(lost),
            "broken_approvals": broken_approvals,
            **of_messages,
            "leaked": sum(len(threads) > 1 for threads in readers.values()),
            "unfinished_runs": sum(len(runs_of(chat)) for chat in range(chats)) - len(completed),
            "open_questions": len(journal.pending()),
        }
        figures, of_trips = trips.audit(journal, database, chats, ledger)
        for run in journal.runs(limit=None):
            if not run.thread_id:
                figures.update(f"asked: {each.question.reason}" for each in _answered(journal, run.run_id))
    return {kind: faults.get(kind, 0) + of_trips[kind] for kind in faults | of_trips}, {
        "questions": questions,
        "steering": steering,
        "trips": figures,
    }


def _answered(journal, run_id):
    return [journal.evidence(note.data["question"]) for note in journal.notes(run_id) if note.kind == "decision"]


def _is_as_approved(call, question, is_edited):
    """An approved call may be declined or prove a duplicate. It may not vanish, or be paid in another currency."""
    if not call.duplicate_of and (paid := re.search(r"(?m)^RF:.*:(\w+)$", call.content)):
        shown = question.detail.partition("with the defaults")[2]
        return paid[1] == EDITED_CURRENCY if is_edited else f"currency='{paid[1]}'" in shown
    return call.category not in ("unknown-tool", "malformed")
