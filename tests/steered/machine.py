"""The state machine: users, the operator and kills come between any two things that the engine does."""

import re
import traceback
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule
from machines import JournalMachine, mostly, picks
from world import Listener

import durable_agent as da
from durable_agent.engine.runtime.session import Session

from .office import IDENTITIES, NEEDS_APPROVAL_FROM, call_for, tools_for
from .oracle import Fault, Oracle, root_of

STEPS = 4
FAILS_BEFORE = {"lost": da.TransientError, "refused": da.PermanentError, "unsent": da.NotAppliedError}
HOUR = timedelta(hours=1)
WAITS = {"asks": da.Ask, "asks for an hour": partial(da.Ask, deadline=HOUR), "sleeps": partial(da.WaitUntil, HOUR)}
EDITS = {
    "less": {"amount": 1},
    "more": {"amount": 3},
    "usual": {"order": "A", "amount": 2},
    "other order": {"order": "B"},
    "unchanged": {},
    "negative": {"amount": -1},
    "no number": {"amount": "lots"},
}


class Turn(NamedTuple):
    """What one caller of a run meets."""

    replies: tuple = ()
    """Each is a list of tasks."""
    mishaps: tuple = ()
    """One for each attempt."""
    events: tuple = ()
    """Each is "send", "kill" or one of the operator's ways, after so many moments more than the event before it.

    There is a moment before and after each commit, during each attempt, and while the root's model replies.
    """


class Bodies(NamedTuple):
    pay: object
    recover: object
    step_failed: object
    take_back: object


def _handed_down(tasks):
    # A workflow that makes one payment in two steps means to, and is not asked about that.
    distinct = st.lists(tasks, min_size=1, max_size=3, unique_by=lambda task: str(task[:2]).upper().replace(" ", ""))
    return st.builds(lambda kind, below: [kind, *below], st.sampled_from(["clerk", "job", "jobs", "deal"]), distinct)


payments = st.builds(lambda *args: ["pay", *args], mostly("A", "B", "a "), st.sampled_from([2, 2, 1, 1, 3]))
own_tasks = st.one_of(payments, payments.map(list), payments.map(list), st.just(["ask"]))
tasks = st.one_of(payments, own_tasks, _handed_down(own_tasks), _handed_down(own_tasks | _handed_down(own_tasks)))
replies = st.lists(tasks, min_size=1, max_size=3)
ways = st.sampled_from([*EDITS, *["go on"] * 3, "stop", "does not know"])
deeds = st.just("send") | ways
mishaps = st.lists(st.sampled_from([*[None] * 4, "unconfirmed", "unconfirmed", *FAILS_BEFORE, *WAITS]), max_size=3)
events = st.lists(st.tuples(st.integers(0, 9), st.just("kill") | deeds), max_size=3)
first_turns = st.builds(Turn, st.lists(replies, min_size=1, max_size=2), mishaps, events)
later_turns = st.builds(Turn, st.lists(replies, max_size=2), mishaps, events)
# What people do while the run is stopped, and the turn in which it then goes on.
reactions = st.lists(st.tuples(st.lists(deeds, max_size=2), later_turns), max_size=3)
# Most messages end the approvals before anybody has changed one, so some runs have none.
quiet_turns = st.builds(
    Turn,
    st.lists(st.lists(payments | _handed_down(payments), min_size=1, max_size=2), min_size=1, max_size=3),
    mishaps,
    st.lists(st.tuples(st.integers(0, 9), mostly("kill", *EDITS) | ways), max_size=2),
)
# An answer may also come when the run has been resumed, and has already planned the call.
late_edits = st.builds(lambda moment, edit: ([], Turn(events=[(moment, edit)])), st.integers(1, 4), ways)
edits = st.lists(st.tuples(st.lists(ways, min_size=1, max_size=2), quiet_turns) | late_edits, min_size=2, max_size=4)


class Steering(JournalMachine):
    def __init__(self, journals):
        super().__init__(journals, Oracle())
        self.ended = set()

    # What can happen

    @initialize(
        identity=st.sampled_from(list(IDENTITIES)),
        settled_by=mostly("person", "resend", "recover"),
        turn=first_turns,
        reactions=reactions,
    )
    def open_office(self, identity, turn, settled_by="person", reactions=()):
        self.ledger.identity, self.ledger.settled_by = identity, settled_by
        self.start(turn, reactions)

    @rule(turn=first_turns, reactions=reactions)
    def start(self, turn, reactions=()):
        self.runs.append(root := f"run-{len(self.runs)}")
        self.take_turn(root, turn)
        self.go_on(reactions)

    @rule(turn=quiet_turns, reactions=edits)
    def start_and_edit(self, turn, reactions):
        self.start(turn, reactions)

    @precondition(lambda self: self.unfinished())
    @rule(pick=picks, reactions=reactions)
    def go_on(self, reactions, pick=0):
        for deeds, turn in reactions:
            if not (unfinished := self.unfinished()):
                return
            root = unfinished[-1 - pick % len(unfinished)]
            for deed in deeds:
                self.act(root, deed)
            self.nothing_is_amiss()
            self.take_turn(root, turn)

    @rule(pick=picks, deed=deeds, hours=mostly(0, 2))
    def somebody_acts(self, deed, pick=0, hours=0):
        self.ledger.now += timedelta(hours=hours)
        self.act(self.pick_run(pick), deed, pick)

    @precondition(lambda self: len(self.unfinished()) > 1)
    @rule(pick=picks)
    def cancel(self, pick):
        with suppress(da.RunConflictError, da.RunNotFoundError):  # It has completed, or died before it began.
            self.journal.cancel(root := self.pick_run(pick))
            self.ledger.cancelled.add(root)

    def act(self, root, deed, pick=0):
        if deed == "send":
            self.send(root)
        elif pending := [each for each in self.journal.pending() if root_of(each.run_id) == root]:
            self.answer(pending[pick % len(pending)], deed)

    def send(self, root):
        """Twice under one id, as a request that is retried does."""
        oracle, text = self.ledger, f"{root} says {len(self.ledger.sent[root])}"
        with suppress(da.RunNotFoundError):  # It has not begun.
            answers = [self.journal.send(root, text, id=text) for _ in range(2)]
            is_open = self.journal.run(root).status not in ("completed", "cancelled")
            oracle.expect(answers == [is_open] * 2, f"misread: {text!r} got {answers}")
            if answers[0]:
                calls = self.calls_of(root)
                in_flight = {entry.idempotency_key for entry in calls if entry.status == "in-flight"}
                oracle.accepted(root, text, {(entry.run_id, entry.seq) for entry in calls}, in_flight - {self.paying})

    def answer(self, question, way):
        """The operator never lies about what the provider did, but may approve anything."""
        args = result = None
        if question.reason == "input":
            decision, result = "answer", f"The answer to {question.detail}"
        elif question.reason == "unknown-outcome" and question.tool == "take_back":
            decision = "abandon"
        elif question.reason != "unknown-outcome":
            decision = "deny" if way in ("stop", "does not know") else "approve"
            args = question.args | EDITS[way] if way in EDITS and question.tool == "pay" else None
        elif way == "does not know":
            decision = "abandon"
        elif result := self.ledger.receipt_for(question.idempotency_key):
            decision = "done"
        else:
            decision = "skip" if way == "stop" else "retry"
        try:
            self.journal.resolve(question.id, decision, args=args, result=result, version=question.version)
        except da.DecisionError as error:
            # A branch of a workflow commits in its own time, and so may have changed the question since it was read.
            is_fair = any(words in str(error) for words in ("took answers until", "is still running"))
            assert is_fair or question not in self.journal.pending(), error
        else:
            self.ledger.answered(question, decision, args, result)

    # What must always hold

    @invariant()
    def nothing_is_amiss(self):
        oracle, pending = self.ledger, self.journal.pending()
        for question in pending:
            is_due = question.reason in ("unknown-outcome", "undo") or not oracle.has_unread(root_of(question.run_id))
            oracle.expect(is_due, f"unheeded: {question} is open after a message")
        for run in self.journal.runs(status="paused"):
            is_awaited = run.is_due if oracle.has_unread(run.run_id) else run.due_at
            can_go_on = run.parent_run_id or is_awaited or self.journal.pending(run.run_id)
            oracle.expect(can_go_on, f"stuck: {run.run_id} has nothing to answer or wait for")
        if oracle.faults:
            raise Fault(oracle.faults[0])

    def check_that_all_ends_and_nothing_is_lost(self):
        """As a worker would, this continues a paused run only when it is due."""
        for _ in range(60):
            for question in self.journal.pending():
                self.answer(question, "go on")
            if not (unfinished := self.unfinished()):
                break
            self.ledger.now += HOUR if self.journal.waits() else timedelta(0)
            asleep = {run.run_id for run in self.journal.runs(status="paused") if not run.is_due}
            for root in unfinished:
                if root not in asleep:
                    self.take_turn(root, Turn())
        self.ledger.expect(not unfinished, f"stuck: {unfinished} never ended")
        self.ledger.expect(not self.journal.pending(), f"stuck: {self.journal.pending()} outlived their runs")
        for root in self.runs:
            for entry in self.calls_of(root):
                if entry.category:
                    self.ledger.ended(entry)
                self.ledger.expect(entry.category or root in self.ledger.cancelled, f"lost: {entry} never ended")
        self.nothing_is_amiss()

    def unfinished(self):
        return [root for root in self.runs if root not in self.ended | self.ledger.cancelled]

    def calls_of(self, root):
        members = [run.run_id for run in self.journal.runs(limit=None) if root_of(run.run_id) == root]
        return [entry for run_id in members for entry in self.journal.timeline(run_id) if entry.kind == "tool"]

    # The caller, the model and the provider

    paying = None
    """The key of the attempt that is with the provider."""

    def take_turn(self, root, turn):
        if any(event == "kill" for _, event in turn.events):
            self.in_doomed_process(partial(self.call_run, root, turn))
            cut_off = [entry for entry in self.calls_of(root) if entry.status in ("in-flight", "in-doubt")]
            self.ledger.doubts |= {entry.idempotency_key for entry in cut_off}
        else:
            self.call_run(root, turn)
        self.ledger.head_starts.clear()
        self.nothing_is_amiss()

    def call_run(self, root, turn):
        schedule, moments, at, write = {}, count(), 0, Session.write
        for gap, event in turn.events:
            schedule.setdefault(at := at + gap, []).append(event)

        def moment():
            for event in schedule.get(next(moments), ()):
                try:
                    self.crash() if event == "kill" else self.act(root, event)
                except Exception:
                    self.ledger.faults.append(traceback.format_exc())

        async def eventful_write(*args, **keywords):
            moment()
            result = await write(*args, **keywords)
            moment()
            return result

        model = Listener(partial(self.reply, root, iter(turn.replies), moment))
        pay = partial(self.pay, root, iter(turn.mishaps), moment)
        bodies = Bodies(pay, self.recover, self.step_failed, self.ledger.taken_back)
        agent = da.Agent(model=model, tools=tools_for(self.ledger.identity, self.ledger.settled_by))
        try:
            with patch.object(Session, "write", eventful_write):
                result = agent.run_sync(journal=self.journal, run_id=root, thread_id="chat", prompt="Pay.", deps=bodies)
        except da.RunPausedError:
            pass
        except da.TransientError:
            assert {"lost", "unsent"} & {*turn.mishaps}  # A step has used up its attempts.
        except da.CodeChangedError as error:
            self.ledger.faults.append(f"stuck: no code has changed, but: {error}")
        else:
            self.ended.add(root)
            told = " ".join(call.observation for call in result.calls)
            self.ledger.completed(root, _messages_to(root, result.messages), told)

    def reply(self, root, replies, moment, request):
        self.ledger.model_read(root, _messages_to(root, request.messages))
        moment()
        return list(map(call_for, next(replies, ()))) or "Done."

    def pay(self, caller, mishaps, moment, args, ctx):
        oracle, key, mishap = self.ledger, ctx.idempotency_key, next(mishaps, None)
        sharing = [each for each in self.journal.timeline(ctx.run_id) if each.idempotency_key == key and each.attempts]
        call = ctx.run_id, next((each.seq for each in sharing if not each.category), None)
        oracle.attempted(caller, call, args, key, args["amount"] >= NEEDS_APPROVAL_FROM)
        receipt = None if mishap in FAILS_BEFORE else oracle.post(call, args, key)
        self.paying = key
        moment()
        self.paying = None
        if mishap in ("lost", "unconfirmed"):
            oracle.doubts.add(key)
            raise da.TransientError(mishap)
        if mishap in FAILS_BEFORE:
            raise FAILS_BEFORE[mishap](mishap)
        if mishap in WAITS:
            oracle.unreported.add(receipt)
            return WAITS[mishap](f"Is {receipt} right?")
        return receipt

    def recover(self, ctx):
        receipt = self.ledger.receipt_for(ctx.idempotency_key)
        return da.Done(receipt) if receipt else da.NotDone()

    def step_failed(self, error, is_in_deal):
        """A deal that a message has stopped can never finish, so there alone a message counts as a failure."""
        self.ledger.has_failed_step |= is_in_deal
        is_fair = is_in_deal or not re.search(r"has failed: (\[not-run\] )?A new message", error)
        self.ledger.expect(is_fair, f"unheeded: a workflow took a message for a failure: {error}")


def _messages_to(root, messages):
    """The history also has those of the thread's earlier runs."""
    return [each["content"] for each in messages if each["role"] == "user" and each["content"].startswith(f"{root} ")]
