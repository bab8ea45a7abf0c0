"""Random histories of the real engine and journal, checked against a reference ledger.

A crash is a forked process that gets SIGKILL. `MACHINE_EXAMPLES=1000` searches longer, from a random seed.
"""

import contextvars
import json
import re
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, partial
from itertools import cycle
from typing import Annotated, NamedTuple
from unittest.mock import patch

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule
from ledger import Ledger, wanted_by
from machines import EXAMPLES, JournalMachine, mostly, new_journals, picks, search
from pydantic import Field
from world import Listener

import durable_agent as da
from durable_agent.engine.runtime.session import Session
from durable_agent.testing import ScriptedModel, call

IDENTITIES = [
    *({"idempotency_key": "order", "idempotency_window": window} for window in ("cross-run", "thread", "run")),
    {"idempotency": "args", "idempotency_window": "cross-run"},
    {"idempotency": "args"},
    {"idempotency": "call"},
    {},
]
FAILS_BEFORE = {"lost": da.TransientError, "refused": da.PermanentError, "unsent": da.NotAppliedError}
FAILS_AFTER = {"unconfirmed": da.TransientError, "bug": KeyError}
WAITS = {
    "sleeps": lambda receipt: da.WaitUntil(timedelta(hours=6), receipt),
    "waits": da.WaitFor,
    "waits a while": lambda receipt: da.WaitFor(receipt, timedelta(hours=6)),
    "hears early": da.WaitFor,
}


@dataclass
class Outside(Ledger):
    callbacks: list[tuple[str, str]] = field(default_factory=list)
    """The run and the receipt of each result that the provider has promised to deliver."""
    delivered: set[tuple[str, str]] = field(default_factory=set)
    said_to_run: bool = False
    """The operator has let some call go on, so code that cannot make that call must stop its run."""
    results: dict[str, object] = field(default_factory=dict)
    """What each completed run returned to its caller."""


class Run(NamedTuple):
    run_id: str
    thread_id: str | None
    tenant: str | None


class Deploy(NamedTuple):
    """What may change between resumes."""

    retry_safe: bool = False
    recover: str | None = None
    largest_amount: int = 2
    has_tools: bool = True


class Turn(NamedTuple):
    """What one caller of a run meets. A model that is asked again after a crash has another turn's replies."""

    replies: tuple = ()
    mishaps: tuple = ()
    """One for each attempt. "killed" strikes between the effect and its record. Parking the run counts as one."""
    meanwhile: tuple | None = None
    """What somebody else does, and to which run, while the first attempt is in flight."""
    dies_at: int | None = None
    """Counts the moments before and after each commit and each effect."""


def root_of(run_id):
    return run_id.partition("~")[0]


def delegated(asked, depth):
    """The call, handed down through that many sub-agents."""
    for _ in range(depth):
        asked = call("clerk", prompt=json.dumps([asked.name, json.loads(asked.arguments)]))
    return asked


def obey(request):
    name, args = json.loads(request.messages[0]["content"])
    return "done" if request.step else call(name, **args)


@da.tool(side_effect=False)
def look(order: str, amount: int) -> str:
    return order


@cache
def effect_tool(name, identity, needs_approval, deployed):
    """Building a tool costs more than running it, so its body comes in as deps."""

    def effect(order: str, amount: Annotated[int, Field(le=deployed.largest_amount)], ctx: da.ToolContext):
        return ctx.deps.effect(name, order, amount, ctx)

    return da.tool(
        name=name,
        retry_safe=deployed.retry_safe,
        recover=deployed.recover and (lambda args, ctx: ctx.deps.recover(ctx)),
        settle=0,
        needs_approval=needs_approval,
        retry=da.Retry(attempts=2, initial=0),
        **dict(identity),
    )(effect)


@cache
def with_clerks(*tools):
    """Each clerk has the same tools, and all but the last a clerk of its own."""
    clerk = []
    for _ in range(2):
        clerk = [da.Agent(name="clerk", model=ScriptedModel(obey), tools=[*tools, *clerk]).as_tool()]
    return [*tools, *clerk]


class Bodies(NamedTuple):
    effect: object
    recover: object


own_calls = st.builds(call, mostly("pay", "ship", "look"), order=mostly("A", "B"), amount=mostly(2, 1))
calls = st.builds(delegated, own_calls, mostly(0, 1, 1, 2))
deploys = st.builds(
    Deploy, st.booleans(), st.sampled_from([None, None, "works", "broken"]), mostly(2, 1), mostly(True, True, False)
)
turns = st.builds(
    Turn,
    st.lists(st.lists(calls, min_size=1, max_size=3) | st.just(da.TransientError), max_size=2),
    st.lists(st.sampled_from(["killed", "killed", *FAILS_AFTER, *FAILS_BEFORE, *WAITS, None]), min_size=1, max_size=3),
    st.none() | st.tuples(st.sampled_from(["call", "cancel"]), picks),
    st.none() | st.integers(1, 12),
)
has_runs = precondition(lambda self: self.runs)


class Machine(JournalMachine):
    def __init__(self, journals):
        super().__init__(journals, Outside())
        self.deployed, self.pruned, self.outcomes = Deploy(), [], {}
        self.threads, self.executing, self.moments_left = ["chat-1", "chat-2"], set(), None
        self.direct = {}
        """The one call of each run that `run_tool` makes."""
        self.out_of_sight = Counter()
        """The effects of calls whose receipt no timeline will show: they missed a deadline, or never ended."""

    # What can happen

    @initialize(
        identities=st.tuples(*[st.sampled_from(IDENTITIES)] * 2),
        approval=mostly(False, True),
        deploy=deploys,
        opening=st.tuples(turns, turns),
        depths=st.sampled_from([(0,), (0,), (0, 1), (1, 0), (1, 2)]),
    )
    def define_tools(self, identities, approval, deploy, opening, depths):
        self.options = dict(zip(("pay", "ship"), identities, strict=True))
        self.needs_approval, self.deployed = approval, deploy._replace(has_tools=True, largest_amount=2)
        for turn in opening:
            # Hypothesis leaves out rules at random, and a history without runs tests nothing.
            self.start(None, 0, [delegated(call("pay", order="A", amount=2), depth) for depth in depths], turn)
            self.outcomes_are_true_and_final()

    @rule(tenant=mostly(None, "acme"), thread=mostly(0, 1, None), first=calls, turn=turns)
    def start(self, tenant, thread, first, turn):
        self.take_turn(self.new_run(tenant, thread), turn._replace(replies=[first, *turn.replies]))

    @rule(tenant=mostly(None, "acme"), thread=mostly(0, 1, None), name=mostly("pay", "ship"), turn=turns)
    def run_tool(self, tenant, thread, name, turn):
        run = self.new_run(tenant, thread)
        self.direct[run.run_id] = name
        self.take_turn(run, turn)

    def new_run(self, tenant, thread):
        if thread is None and any(options.get("idempotency_window") == "thread" for options in self.options.values()):
            thread = 0
        run = Run(f"run-{len(self.runs) + len(self.pruned)}", None if thread is None else self.threads[thread], tenant)
        self.runs.append(run)
        return run

    @has_runs
    @rule(pick=picks, turn=turns)
    def resume(self, pick, turn):
        self.take_turn(self.pick_run(pick), turn)

    @precondition(lambda self: self.journal.pending())
    @rule(pick=picks, goes_on=mostly(True, False), knows=mostly(True, False))
    def answer(self, pick, goes_on, knows):
        """The operator never lies, but may not know."""
        pending = self.journal.pending()
        question = pending[pick % len(pending)]
        wanted, key = self.wanted_by(question.tool, question, **question.args), question.idempotency_key
        self.ledger.said_to_run |= goes_on
        if question.reason != "unknown-outcome":
            self.journal.resolve(question.id, "approve" if goes_on else "deny")
            if goes_on:
                self.ledger.approved.add(wanted)
                self.ledger.repeats[wanted] += question.reason == "repeat"
        elif not knows:
            self.journal.resolve(question.id, "abandon")
            self.ledger.abandoned.add(key)
        elif receipt := self.ledger.find(key):
            self.journal.resolve(question.id, "done", result=receipt)
        else:
            self.journal.resolve(question.id, "retry" if goes_on else "skip")

    @precondition(lambda self: self.ledger.callbacks)
    @rule(pick=picks)
    def deliver(self, pick):
        self.call_back(*self.ledger.callbacks[-1 - pick % len(self.ledger.callbacks)])

    def call_back(self, run_id, receipt):
        """Twice, and only the first may count."""
        with suppress(da.RunNotFoundError):  # It has been pruned.
            taken = self.journal.deliver(run_id, receipt, receipt)
            self.ledger.expect(not taken or (run_id, receipt) not in self.ledger.delivered, f"{receipt} came twice")
            self.ledger.expect(not self.journal.deliver(run_id, receipt, "stale"), f"{receipt} was replaced")
        self.ledger.delivered.add((run_id, receipt))

    @has_runs
    @rule(deploy=deploys, hours=st.sampled_from([0, 12, 25]))
    def deploy_later(self, deploy, hours):
        self.deployed = deploy
        self.ledger.now += timedelta(hours=hours)

    @has_runs
    @rule(pick=picks)
    def cancel(self, pick):
        run = self.pick_run(pick)
        with suppress(da.RunConflictError, da.RunNotFoundError):  # It has completed, or died before it began.
            self.journal.cancel(run.run_id)
            self.ledger.cancelled.add(run.run_id)

    @has_runs
    @rule()
    def prune(self):
        before = {run.run_id: self.unended(run) for run in self.journal.runs()}
        self.ledger.now += timedelta(hours=2)
        finished = {run.run_id for run in self.journal.runs() if run.status in ("completed", "cancelled")}
        self.journal.prune(older_than=timedelta(hours=1))
        removed = before.keys() - {run.run_id for run in self.journal.runs()}
        for run_id in removed:
            assert root_of(run_id) in finished
            self.out_of_sight += before[run_id]
        for run in [run for run in self.runs if run.run_id in removed]:
            with pytest.raises(da.DurableAgentError):
                da.run_durable_sync(journal=self.journal, model=Listener(["again"]), prompt="Help.", **run._asdict())
            self.runs.remove(run)
            self.pruned.append(run)
            # A thread's window ends when the thread is pruned.
            self.threads = [name + "+" * (name == run.thread_id) for name in self.threads]

    def unended(self, run, status=None):
        return Counter(
            self.wanted_by(entry.tool, run, **entry.args)
            for entry in self.journal.timeline(run.run_id)
            if entry.tool in self.options and not entry.category
            if (entry.status == status if status else entry.attempts)
        )

    # What must always hold

    @invariant()
    def nothing_is_doubled(self):
        assert not self.ledger.faults
        assert len({effect.key for effect in self.ledger.effects}) == len(self.ledger.effects)
        for wanted, count in Counter(effect.wanted for effect in self.ledger.effects).items():
            assert count <= 1 + self.ledger.repeats[wanted] or self.options[wanted.tool].get("idempotency") == "call"

    @invariant()
    def outcomes_are_true_and_final(self):
        new = []
        for run in self.journal.runs():
            for entry in self.journal.timeline(run.run_id):
                told = (entry.category, entry.content)
                if (run.run_id, entry.seq) in self.outcomes:
                    assert self.outcomes[run.run_id, entry.seq] == told
                elif entry.category and entry.tool in self.options:
                    self.outcomes[run.run_id, entry.seq] = told
                    new.append((run, entry))
            assert run.status != "running"
            assert run.status != "completed" or not self.journal.pending(run.run_id)
        for run, entry in new:
            self.check_outcome(run, entry)

    @property
    def thread_of(self):
        return {run.run_id: run.thread_id for run in (*self.runs, *self.pruned)}

    def missed_its_deadline(self, ref):
        category, content = self.outcomes.get(ref, (None, None))
        return category == "unknown" and "deadline" in content

    def check_outcome(self, run, entry):
        if "outside this conversation" in entry.content:
            wanted = self.wanted_by(entry.tool, run, **entry.args)
            amounts = {effect.amount for effect in self.ledger.effects if effect.wanted == wanted}
            assert amounts and "receipt" not in entry.content
            assert entry.args["amount"] in amounts or entry.category == "not-run"
            assert self.thread_of[root_of(entry.duplicate_of.run_id)] != run.thread_id
        elif entry.category == "ok" and (
            entry.content.endswith("has not arrived yet.") or self.missed_its_deadline(entry.duplicate_of)
        ):
            assert "receipt" not in entry.content
            assert self.wanted_by(entry.tool, run, **entry.args) in {effect.wanted for effect in self.ledger.effects}
        elif self.missed_its_deadline((run.run_id, entry.seq)):
            self.out_of_sight[self.wanted_by(entry.tool, run, **entry.args)] += 1
        elif entry.category == "ok":
            [effect] = [effect for effect in self.ledger.effects if entry.content.endswith(effect.receipt)]
            assert effect.wanted == self.wanted_by(entry.tool, run, **entry.args)
            assert effect.amount == entry.args["amount"]
        elif entry.category == "malformed":
            assert entry.args["amount"] > self.deployed.largest_amount

    def check_that_all_ends_and_nothing_is_lost(self):
        self.deployed = self.deployed._replace(has_tools=True, largest_amount=2)
        for _ in range(40):
            while self.journal.pending():
                self.answer(0, goes_on=True, knows=True)
            for callback in sorted({*self.ledger.callbacks} - self.ledger.delivered):
                self.call_back(*callback)
            self.ledger.now += timedelta(hours=7 if self.journal.waits() else 0)
            ended = {*self.ledger.results, *self.ledger.cancelled}
            unfinished = [run for run in self.runs if run.run_id not in ended]
            if not unfinished:
                break
            for run in unfinished:
                self.take_turn(run, Turn())
        assert not unfinished
        self.nothing_is_doubled()
        self.outcomes_are_true_and_final()
        for run in self.journal.runs(status="cancelled"):
            self.out_of_sight += self.unended(run, "waiting")
        # Each effect is the result of exactly one call, so no call that had one was reported as failed or not run.
        reported = [text for _, text in self.outcomes.values() if re.fullmatch(r"receipt-\d+", text)]
        happened = [effect for effect in self.ledger.effects if effect.key not in self.ledger.abandoned]
        assert len(set(reported)) == len(reported)
        assert Counter(effect.wanted for effect in happened if effect.receipt not in reported) <= self.out_of_sight

    # Callers

    def wanted_by(self, tool, where, order, amount):
        root = Run(root_of(where.run_id), where.thread_id, where.tenant)
        return wanted_by(self.options[tool], tool, root, order, amount)

    def take_turn(self, run, turn):
        if turn.dies_at is None and "killed" not in turn.mishaps:
            self.call_run(run, turn)
        else:
            self.in_doomed_process(partial(self.call_run_and_die, run, turn))

    def call_run_and_die(self, run, turn):
        write, self.moments_left = Session.write, turn.dies_at

        async def mortal_write(*args, **keywords):
            self.moment()
            result = await write(*args, **keywords)
            self.moment()
            return result

        with patch.object(Session, "write", mortal_write):
            self.call_run(run, turn)

    def moment(self):
        if self.moments_left == 0:
            self.crash()
        if self.moments_left:
            self.moments_left -= 1

    def call_run(self, run, turn):
        replies, requests = iter(turn.replies), self.ledger.requests
        model = Listener(lambda request: next(replies, "done"))
        try:
            bodies = Bodies(partial(self.effect, run.run_id, iter(turn.mishaps), iter([turn.meanwhile])), self.recover)
            keywords = {"journal": self.journal, "busy_timeout": 0, "deps": bodies, **run._asdict()}
            if name := self.direct.get(run.run_id):
                tool = self.tool(name, self.deployed._replace(largest_amount=2))
                result = da.run_tool_sync(tool, {"order": "A", "amount": 2}, **keywords)
                if result.category == "transient":
                    return
            else:
                tools = [self.tool(name, self.deployed) for name in self.options if self.deployed.has_tools]
                result = da.run_durable_sync(model=model, tools=with_clerks(look, *tools), prompt="Help.", **keywords)
        except da.RunWaitingError as parked:
            assert parked.waits
        except da.RunPausedError as paused:
            assert paused.pending
        except da.RunCancelledError:
            assert run.run_id in self.ledger.cancelled
        except da.RunBusyError:
            assert self.executing
        except da.CodeChangedError:
            assert self.ledger.said_to_run and (not self.deployed.has_tools or self.deployed.largest_amount < 2)
        except da.ModelError:
            assert da.TransientError in turn.replies
        else:
            assert run.run_id not in self.ledger.cancelled
            if run.run_id in self.ledger.results:
                assert (result, model.requests) == (self.ledger.results[run.run_id], [])
                assert self.ledger.requests == requests
            self.ledger.results[run.run_id] = result

    def interfere(self, key, action, pick):
        # Past the deadline, so that a duplicate is told to ask a person instead of waiting for this very thread.
        self.ledger.now += timedelta(minutes=11)
        if action == "cancel":
            self.cancel(pick)
        elif action == "call":
            rival = self.pick_run(pick)
            model_calls = [[call(name, order="A", amount=2) for name in self.options]]
            self.call_run(rival, Turn(model_calls))
        for question in self.journal.pending():
            if question.idempotency_key == key:
                with pytest.raises(da.DecisionError):
                    self.journal.resolve(question.id, "retry")

    # Tools

    def tool(self, name, deployed):
        return effect_tool(name, tuple(self.options[name].items()), self.needs_approval, deployed)

    def effect(self, root, mishaps, meanwhile, name, order, amount, ctx):
        ledger = self.ledger
        wanted, key, mishap = self.wanted_by(name, ctx, order, amount), ctx.idempotency_key, next(mishaps, None)
        ledger.requests += 1
        ledger.expect(wanted in ledger.approved or not self.needs_approval, f"{wanted} ran without approval")
        ledger.expect(key not in ledger.abandoned, f"{wanted} ran after it was abandoned")
        ledger.expect(root not in ledger.cancelled, f"{wanted} began after its run was cancelled")
        ledger.expect(not {wanted, root} & self.executing, f"{wanted} or its run is executing twice at once")
        if event := next(meanwhile, None):
            self.executing = {wanted, root}
            try:
                contextvars.Context().run(self.interfere, key, *event)
            except BaseException:
                ledger.faults.append(traceback.format_exc())
            self.executing = set()
        self.moment()
        if mishap in FAILS_BEFORE:
            raise FAILS_BEFORE[mishap](mishap)
        receipt = ledger.post(wanted, amount, key, honours_key=self.deployed.retry_safe)
        if mishap in WAITS and mishap != "sleeps":
            ledger.callbacks.append((ctx.run_id, receipt))
        if mishap == "hears early":
            self.call_back(ctx.run_id, receipt)
        self.moment()
        if mishap == "killed":
            self.crash()
        if mishap in FAILS_AFTER:
            raise FAILS_AFTER[mishap](mishap)
        return WAITS[mishap](receipt) if mishap in WAITS else receipt

    def recover(self, ctx):
        if self.deployed.recover == "broken":
            return None
        receipt = self.ledger.find(ctx.idempotency_key)
        return da.Done(receipt) if receipt else da.NotDone()


@pytest.fixture
def journals(journal_url):
    return new_journals(journal_url)


def test_effect_that_waits_is_shared_with_sub_agents_under_every_identity(journals):
    """The short search favours a few identities, so this history is played for each."""
    for identity, wait in zip(IDENTITIES, cycle(WAITS), strict=False):
        machine = Machine(journals)
        try:
            machine.define_tools((identity, identity), False, Deploy(), [Turn(mishaps=[wait])], (1, 0, 2))
            assert machine.ledger.effects
        finally:
            machine.teardown()


def test_result_reaches_the_waiting_call_when_another_run_resent_it(journals):
    machine, opening = Machine(journals), [Turn(mishaps=["unconfirmed"] * 2), Turn(mishaps=["waits"])]
    try:
        machine.define_tools(IDENTITIES[:2], False, Deploy(retry_safe=True), opening, (0,))
    finally:
        machine.teardown()
    assert machine.ledger.results["run-0"].calls[0].result == "receipt-0"


def test_duplicate_of_a_call_that_missed_its_deadline_is_done_and_has_no_result(journals):
    machine = Machine(journals)
    try:
        machine.define_tools(IDENTITIES[:2], False, Deploy(), [Turn(mishaps=["waits a while"])], (1, 2))
        machine.deploy_later(Deploy(), hours=12)
    finally:
        machine.teardown()
    assert machine.missed_its_deadline(("run-0~clerk.3", 3))
    assert machine.outcomes["run-0~clerk.4~clerk.3", 3] == (
        "ok",
        "This was already done earlier, so it was not run again.",
    )
    assert len(machine.ledger.effects) == 1


@pytest.mark.timeout(120 + 5 * EXAMPLES)
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_no_history_doubles_or_loses_an_effect(journals, database):
    search(lambda: Machine(journals), examples=40 if database == "sqlite" else 10, steps=8)
