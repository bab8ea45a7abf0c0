"""The state machine: it plays every part around the real engine and journal, and tells the oracle what happens."""

from decimal import Decimal
from functools import partial
from typing import NamedTuple

from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule
from machines import JournalMachine, mostly, picks
from world import Listener

import durable_agent as da
from durable_agent.testing import call

from .oracle import Call, Fault, Oracle
from .shop import IDENTITIES, WORDINGS, Deploy, Payment, arguments_for, pay_tool

STEPS = 8
OUTAGE = "outage"
FAILS_BEFORE = {"lost": da.TransientError, "refused": da.PermanentError, "unsent": da.NotAppliedError}
OTHER_DESK = {"hotels": "flights", "flights": "hotels"}


class Run(NamedTuple):
    """One message of a customer."""

    run_id: str
    thread_id: str
    wish: Payment


class Turn(NamedTuple):
    """What one caller of a run meets."""

    replies: tuple = ()
    """Each is an outage of the model, or a list of wordings in which it asks for the customer's wish."""
    mishaps: tuple = ()
    """One for each attempt."""


wordings = st.sampled_from(["plain", "plain", "reworded", *WORDINGS])
replies = st.builds(lambda said, count: said[:count], st.lists(wordings, min_size=2, max_size=2), mostly(1, 2))
mishaps = st.lists(
    st.sampled_from([*[None] * 4, *["unconfirmed"] * 3, *FAILS_BEFORE, "killed", "killed before"]), max_size=2
)
first_turns = st.builds(
    lambda first, is_down, more, mishaps: Turn([OUTAGE] if is_down else [first, *more], mishaps),
    replies,
    st.sampled_from([False] * 5 + [True]),
    st.lists(replies | st.just(OUTAGE), max_size=1),
    mishaps,
)
later_turns = st.builds(Turn, st.lists(replies, max_size=1), mishaps)
changes_of_mind = mostly({}, {"amount": 500}, {"currency": "EUR"}, {"desk": "flights"}, {"order": "ORD-2"})
breakages = st.sampled_from([{"breakage": "renamed"}, {"breakage": "stricter"}])
deploys = st.just({}) | st.sampled_from(
    [
        *({"currency": currency} for currency in ("EUR", "EUR", "USD")),
        *({"amount_type": kind} for kind in (str, float, Decimal)),
        *({"needs_approval": needed} for needed in (True, False, False)),
        *[{"has_channel": True}] * 3,
        {"function": "send_money"},
        {"breakage": "renamed"},
    ]
)
# The operator's answer, the deploy that follows it, and the turn in which the run is then resumed, if it is.
reactions = st.tuples(
    st.sampled_from(["go on", "go on", "does not know", "does not know", "stop"]),
    st.one_of(st.just({}), deploys, breakages),
    st.one_of(later_turns, st.just(Turn()), st.none()),
)


class Conversations(JournalMachine):
    def __init__(self, journals):
        super().__init__(journals, Oracle())
        self.deployed, self.seen_questions = Deploy(), set()

    # What can happen. Most faults take a deploy or an answer at just the right moment, so the rules include those.

    @initialize(
        # The tools with no key come up more often, since more rules apply to them.
        identity=st.sampled_from([*IDENTITIES, "no option", "args"]),
        needs_approval=mostly(False, True),
        retry_safe=mostly(False, True),
        turn=first_turns,
        reaction=st.none() | reactions,
    )
    def open_shop(self, identity, turn, needs_approval=False, retry_safe=False, reaction=None):
        self.identity, self.ledger.options = identity, IDENTITIES[identity]
        self.deployed = Deploy(needs_approval=needs_approval, retry_safe=retry_safe)
        self.customer_writes(turn, reaction=reaction)

    @rule(
        turn=first_turns,
        change=changes_of_mind,
        thread=mostly("chat-1", "chat-2"),
        deploy=deploys,
        reaction=st.none() | reactions,
    )
    def customer_writes(self, turn, change=(), thread="chat-1", deploy=(), reaction=None):
        self.deploy(deploy)
        self.runs.append(Run(f"run-{len(self.runs)}", thread, Payment(**dict(change))))
        self.take_turn(self.runs[-1], turn)
        if reaction:
            self.operator_answers(reaction, pick=-1)

    @precondition(lambda self: self.journal.pending())
    @rule(reaction=reactions, pick=picks)
    def operator_answers(self, reaction, pick=0):
        """The operator never lies about what the provider did, but may approve anything."""
        if not (pending := self.journal.pending()):
            return
        (answer, deploy, then), question, receipt = reaction, pending[pick % len(pending)], None
        if question.reason != "unknown-outcome":
            decision = "deny" if answer == "stop" else "approve"
        elif answer == "does not know":
            decision = "abandon"
        elif receipt := self.ledger.receipt_for(question.idempotency_key):
            decision = "done"
        else:
            decision = "retry" if answer == "go on" else "skip"
        self.journal.resolve(question.id, decision, result=receipt)
        self.ledger.answered(question, decision)
        self.observe()
        self.deploy(deploy)
        if then:
            self.take_turn(next(run for run in self.runs if run.run_id == question.run_id), then)

    @precondition(lambda self: self.unfinished())
    @rule(pick=picks, turn=later_turns, deploy=deploys, by_stranger=mostly(False, True))
    def resume(self, turn, pick=0, deploy=(), by_stranger=False):
        """A stranger is an agent with no name, which has the other desk's tool."""
        self.deploy(deploy)
        if unfinished := self.unfinished():
            self.take_turn(unfinished[pick % len(unfinished)], turn, by_stranger)

    def deploy(self, change):
        """A deploy that broke the tool is mended by the next."""
        if change:
            self.deployed = self.deployed._replace(**{"breakage": None, **change})

    # What must always hold

    @invariant()
    def oracle_has_found_no_fault(self):
        if self.ledger.faults:
            raise Fault(self.ledger.faults[0])

    def check_that_all_ends_and_nothing_is_lost(self):
        self.deploy({"breakage": None})
        # A run that keeps pausing after a few answers for each call would go on pausing for ever.
        for _ in range(2 * len(self.ledger.calls) + 2 * len(self.runs) + 1):
            while self.journal.pending():
                self.operator_answers(("go on", {}, None))
            for run in self.unfinished():
                has_asked = any(said.run == run.run_id for said in self.ledger.calls)
                self.take_turn(run, Turn([] if has_asked else [["reworded"]]))
            self.oracle_has_found_no_fault()
            if not self.unfinished():
                break
        self.ledger.expect(not self.unfinished(), f"needless: the questions never end: {self.journal.pending()}")
        self.ledger.expect(all(said.category for said in self.ledger.calls), "lost: a call has no outcome")
        self.oracle_has_found_no_fault()

    def unfinished(self):
        completed = {run.run_id for run in self.journal.runs(status="completed", limit=None)}
        return [run for run in self.runs if run.run_id not in completed]

    def observe(self):
        """Tell the oracle of the outcomes and questions that are new."""
        for said, entry in self.open_calls():
            if entry.category:
                self.ledger.ended(said, entry.category, entry.content, self.deployed)
        for question in self.journal.pending():
            if question.id not in self.seen_questions and question.reason != "unknown-outcome":
                self.seen_questions.add(question.id)
                self.ledger.questioned(question, self.deployed)

    def open_calls(self):
        """The calls whose outcome the oracle has not heard, each with its entry. This also gives them their `seq`."""
        found = []
        for run_id in dict.fromkeys(said.run for said in self.ledger.calls if not said.category):
            entries = [entry for entry in self.journal.timeline(run_id) if entry.kind == "tool"]
            for said, entry in zip([said for said in self.ledger.calls if said.run == run_id], entries, strict=True):
                said.seq = entry.seq
                found += [] if said.category else [(said, entry)]
        return found

    # The caller, the model and the provider

    def take_turn(self, run, turn, by_stranger=False):
        if {"killed", "killed before"} & {*turn.mishaps}:
            self.in_doomed_process(partial(self.call_run, run, turn, by_stranger))
        else:
            self.call_run(run, turn, by_stranger)
        self.observe()

    def call_run(self, run, turn, by_stranger):
        name, desk = (None, OTHER_DESK[run.wish.desk]) if by_stranger else (run.wish.desk, run.wish.desk)
        model = Listener(partial(self.reply, run, iter(turn.replies)))
        agent = da.Agent(name=name, model=model, tools=[pay_tool(desk, self.identity, self.deployed)])
        provider = partial(self.provider, iter(turn.mishaps))
        try:
            agent.run_sync(
                journal=self.journal, run_id=run.run_id, thread_id=run.thread_id, prompt="Pay.", deps=provider
            )
        except da.RunPausedError as paused:
            assert paused.pending
        except da.ModelError:
            assert OUTAGE in turn.replies
        except da.RunConflictError:
            assert by_stranger
        except da.CodeChangedError:
            assert self.deployed.breakage

    def reply(self, run, replies, request):
        if (wordings := next(replies, None)) == OUTAGE:
            raise da.TransientError
        position = {each.run_id: n - self.runs.index(run) for n, each in enumerate(self.runs)}
        in_thread = [said for said in self.ledger.calls if said.thread == run.thread_id]
        saw_open = [said for said in in_thread if position[said.run] < 0 and not said.category]
        could_not_see = [said for said in in_thread if position[said.run] > 0]
        sent = [arguments_for(run.wish, wording, self.deployed) for wording in wordings or ()]
        self.ledger.calls += [Call(run.run_id, run.thread_id, run.wish, args, saw_open, could_not_see) for args in sent]
        return [call("pay", **args) for args in sent] or "Done."

    def provider(self, mishaps, desk, values, ctx):
        oracle, key, mishap = self.ledger, ctx.idempotency_key, next(mishaps, None)
        # A run makes its calls in order. When it resends the call of another run, the context names that run.
        said = next(said for said, entry in self.open_calls() if said.run == ctx.run_id and not entry.category)
        oracle.attempted(said, desk, values, self.deployed)
        if mishap == "killed before":
            self.crash()
        if mishap in FAILS_BEFORE:
            said.was_refused |= mishap != "lost"
            raise FAILS_BEFORE[mishap](mishap)
        receipt = oracle.post(said, key, honours_key=self.deployed.retry_safe)
        if mishap == "killed":
            self.crash()
        if mishap == "unconfirmed":
            raise da.TransientError(mishap)
        return receipt
