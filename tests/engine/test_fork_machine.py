"""Forks of forks with models that plan anew, kills and answers. `MACHINE_EXAMPLES=1000` searches longer.

The oracle knows nothing of keys or lists. It sees which effects reach the world, which of them each run was forked
with, and when a person let a run go on.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from unittest.mock import patch

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule
from machines import EXAMPLES, JournalMachine, mostly, new_journals, picks, search

import durable_agent as da
from durable_agent import clock
from durable_agent.journal.transitions import lineage
from durable_agent.testing import ScriptedModel, call

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

OPTIONS = [
    {},
    {"idempotency": "args"},
    {"idempotency": "call"},
    {"idempotency_key": "to", "idempotency_window": "thread"},
    {"idempotency_key": "to", "idempotency_window": "cross-run"},
]
tasks = st.tuples(mostly("pay", "clerk"), st.sampled_from("ABC"), st.integers(1, 2))
mishaps = mostly("none", "refused", "lost", "unconfirmed", "killed before", "killed after")
turns = {"plan": st.lists(tasks, max_size=3), "mishap": mishaps}


@dataclass
class Ledger:
    """A call is named by its root run and the step of that run's model. Times are counts of attempts."""

    now: object = field(default_factory=clock.now)
    faults: list = field(default_factory=list)
    steps: dict = field(default_factory=dict)
    attempts: dict = field(default_factory=dict)
    posted: list = field(default_factory=list)
    inherited: dict = field(default_factory=lambda: defaultdict(set))
    earlier: dict = field(default_factory=lambda: defaultdict(list))
    """For each fork, the turns before its original."""
    allowed: dict = field(default_factory=lambda: defaultdict(int))
    """For each run, when the latest question was asked that a person answered by letting a call run."""
    turns: list = field(default_factory=lambda: ["run-0"])
    """The runs of the thread. They trust each other, and an approval in one of them serves all."""

    def party(self, run_id):
        return "thread" if run_id in self.turns else run_id

    def post(self, made):
        def is_accepted(one, other):
            is_shown = other in self.inherited[one[0]] or other[0] in self.earlier[one[0]]
            return is_shown or self.allowed[self.party(one[0])] >= self.attempts[other]

        for earlier in self.posted:
            is_other_runs = self.party(earlier[0]) != self.party(made[0])
            if earlier == made or (is_other_runs and not (is_accepted(made, earlier) or is_accepted(earlier, made))):
                self.faults.append(f"doubled: {made} after {earlier}")
        self.posted.append(made)


class Forking(JournalMachine):
    def __init__(self, journals):
        super().__init__(journals, Ledger())
        self.asked_at = {}

    def agent(self, run_id, plan, mishap):
        plan, ahead = list(plan), [mishap]

        @da.tool(**self.options)
        def pay(to: str, amount: int, ctx: da.ToolContext) -> str:
            root, mishap = ctx.run_id.partition("~")[0], ahead.pop() if ahead else "none"
            made = root, self.ledger.steps[root]
            self.ledger.attempts.setdefault(made, len(self.ledger.attempts) + 1)
            if mishap in ("none", "unconfirmed", "killed after"):
                self.ledger.post(made)
            if mishap.startswith("killed"):
                self.crash()
            if mishap != "none":
                raise da.PermanentError("No.") if mishap == "refused" else TimeoutError()
            return "paid"

        def as_told(request):
            to, amount = request.messages[0]["content"].split()
            return "done" if request.step else call("pay", to=to, amount=int(amount))

        def planner(request):
            self.ledger.steps[run_id] = request.step
            if not plan:
                raise da.ModelError("It will think of something else next time.")
            name, to, amount = plan.pop(0)
            return call("pay", to=to, amount=amount) if name == "pay" else call("clerk", prompt=f"{to} {amount}")

        clerk = da.Agent(name="clerk", model=ScriptedModel(as_told), tools=[pay])
        return da.Agent(model=ScriptedModel(planner), tools=[pay, clerk.as_tool()], limits=da.Limits(None))

    def execute(self, run_id, plan, mishap, **start):
        def go():
            with suppress(da.RunPausedError, da.ModelError):
                self.agent(run_id, plan, mishap).run_sync(run_id=run_id, journal=self.journal, **start)

        self.in_doomed_process(go) if mishap.startswith("killed") else go()
        for question in self.journal.pending():
            self.asked_at.setdefault(question.id, len(self.ledger.attempts))

    @initialize(options=st.sampled_from(OPTIONS), **turns)
    def start(self, options, plan, mishap):
        self.options, self.runs = options, ["run-0"]
        self.execute("run-0", plan, mishap, prompt="Pay.", thread_id="chat")

    @rule(pick=picks, point=picks, **turns)
    def fork(self, pick, point, plan, mishap):
        source, name = self.pick_run(pick), f"run-{len(self.runs)}"
        timeline = self.journal.timeline(source)
        points = [entry.seq for entry in timeline if entry.kind != "model" and entry.status == "done"]
        self.journal.fork(source, seq := points[point % len(points)], name)
        steps = sum(entry.kind == "model" and entry.seq <= seq for entry in timeline)
        known = self.ledger.inherited[source] | {made for made in self.ledger.attempts if made[0] == source}
        self.ledger.inherited[name] = {made for made in known if made[1] < steps}
        before = self.ledger.turns[: self.ledger.turns.index(source)] if source in self.ledger.turns else []
        self.ledger.earlier[name] = before or self.ledger.earlier[source]
        self.runs.append(name)
        self.execute(name, plan, mishap)

    @rule(**turns)
    def write_again(self, plan, mishap):
        self.runs.append(name := f"run-{len(self.runs)}")
        self.ledger.turns.append(name)
        self.execute(name, plan, mishap, prompt="Pay.", thread_id="chat")

    @rule(pick=picks, **turns)
    def resume(self, pick, plan, mishap):
        self.execute(self.pick_run(pick), plan, mishap)

    @rule(pick=picks, way=picks, **turns)
    def answer(self, pick, way, plan, mishap):
        if not (pending := self.journal.pending()):
            return
        question = pending[pick % len(pending)]
        root = question.run_id.partition("~")[0]
        if question.reason != "unknown-outcome":
            ways = ["approve", "deny"]
        else:
            has_happened = (root, self.ledger.steps[root]) in self.ledger.posted
            ways = ["done", "abandon"] if has_happened else ["retry", "skip", "abandon"]
        self.journal.resolve(question.id, decision := ways[way % len(ways)])
        if decision == "approve":
            party = self.ledger.party(root)
            self.ledger.allowed[party] = max(self.ledger.allowed[party], self.asked_at[question.id])
        self.execute(root, plan, mishap)

    @invariant()
    def no_effect_is_doubled_unasked(self):
        assert not self.ledger.faults

    def check_that_all_ends_and_nothing_is_lost(self):
        for _ in range(10 * len(self.runs)):
            for run_id in self.runs:
                self.execute(run_id, [], "none")
            if not (pending := self.journal.pending()):
                break
            for _ in pending:
                self.answer(0, 0, [], "none")
        assert not (self.journal.pending() or self.ledger.faults)


@pytest.mark.timeout(120 + 5 * EXAMPLES)
def test_no_history_of_forks_doubles_an_effect_unasked_or_asks_for_ever(journal_url, database):
    journals = new_journals(journal_url)
    search(lambda: Forking(journals), examples=40 if database == "sqlite" else 6, steps=10)


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("rule", ["announce", "unshared"])
def test_oracle_finds_a_double_once_a_rule_is_taken_out(journal_url, rule):
    journals = new_journals(journal_url)
    with patch.object(lineage, rule, lambda *args: []), pytest.raises(AssertionError, match="doubled"):
        search(lambda: Forking(journals), examples=40, steps=10, is_long=False)
