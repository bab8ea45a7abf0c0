"""The state machine: runs of one workflow, whose code is a list of stages that any deploy may change."""

import asyncio
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest.mock import patch

import sqlalchemy as sa
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule
from machines import JournalMachine, mostly, picks

import durable_agent as da
from durable_agent.engine.runtime.session import Session
from durable_agent.engine.workflow import execution
from durable_agent.testing import ScriptedModel, call

from .oracle import Books, Fault, Item, Oracle, Posting

STEPS = 8
UNDONE = "undone"
KINDS = ("plain", "keyed", "approved", "twice", "email", "agent", "credit")
CHANGES = ("rename", "rename", "move", "add", "remove", "reorder", "roll back")
_FAILS_BEFORE = {"lost": da.TransientError, "refused": da.PermanentError, "unsent": da.NotAppliedError}
_MOST_ROUNDS = 30


class Luck(NamedTuple):
    """What one caller of a run meets."""

    mishaps: tuple = ()
    """One for each attempt. "killed" strikes between the effect and its record."""
    dies_at: int | None = None
    """Counts the moments before and after each commit."""


@dataclass
class Job:
    run_id: str
    is_guarded: bool
    """Its steps are inside `undo_on_failure`."""
    versions: list = field(default_factory=list)
    """Each is a list of stages. The items of one stage run together."""
    names: dict = field(default_factory=dict)
    """The order behind each step name that any version has had."""
    is_cancelled: bool = False
    completed_with: list | None = None

    @property
    def items(self):
        return [item for stage in self.versions[-1] for item in stage]


kinds = st.sampled_from(KINDS)
programs = st.lists(st.lists(kinds, min_size=1, max_size=3), min_size=1, max_size=3)
mishaps = st.sampled_from([None, None, None, "killed", "killed", "unconfirmed", *_FAILS_BEFORE])
lucks = st.builds(Luck, st.lists(mishaps, max_size=5).map(tuple), st.none() | st.integers(1, 16))


class Flows(JournalMachine):
    def __init__(self, journals):
        super().__init__(journals, Books())
        self.oracle, self.serial = Oracle(), 0
        self.mishaps, self.moments_left = iter(()), None
        # A transaction runs in a thread, and may be killed while another step is posting.
        self.posting = threading.RLock()
        # These workflows wait for nothing but their steps, so there is no straggler to wait for.
        self.exits.enter_context(patch.multiple(execution, _BRANCH_PATIENCE=0.001, _RECALL_PATIENCE=0.001))
        self.database = sa.create_engine(f"sqlite:///{self.handover.parent}/app.db", poolclass=sa.NullPool)
        sa.event.listen(self.database, "connect", lambda driver, _: driver.execute("PRAGMA synchronous = OFF"))
        with self.database.begin() as db:
            db.exec_driver_sql("CREATE TABLE points (is_reversal, order_id, receipt, key)")
        self.workflow = self.define(self.tools())

    # The application

    def tools(self):
        async def charge(order: str, ctx: da.ToolContext) -> str:
            return self.post(self.ledger.effects, order, None, ctx)

        async def refund(order: str, result: str, ctx: da.ToolContext) -> str:
            return self.post(self.ledger.reversals, order, result, ctx)

        async def recover(args, ctx):
            found = self.find(ctx.idempotency_key)
            return da.Done(found) if found else da.NotDone()

        def credit(order: str, db: sa.Connection, ctx: da.ToolContext) -> str:
            return self.insert(db, False, order, None, ctx)

        def debit(order: str, result: str, db: sa.Connection, ctx: da.ToolContext) -> str:
            return self.insert(db, True, order, result, ctx)

        def made(function, name, **options):
            return da.tool(function, name=name, retry=da.Retry(attempts=2, initial=0), **options)

        undo, recovers = made(refund, "refund"), {"recover": recover, "settle": 0}
        local = {"transaction": self.database}
        plain = made(charge, "plain", undo=undo)
        model = ScriptedModel(lambda request: self.clerk_says(request.messages))
        return {
            "plain": plain,
            "twice": plain,
            "keyed": made(
                charge,
                "keyed",
                idempotency_key="order",
                idempotency_window="run",
                undo=made(refund, "void", **recovers),
                **recovers,
            ),
            "approved": made(charge, "approved", needs_approval=True, undo=undo),
            "email": made(charge, "email"),
            "credit": made(credit, "credit", undo=made(debit, "debit", **local), **local),
            "agent": da.Agent(name="clerk", model=model, tools=[plain]),
        }

    @staticmethod
    def clerk_says(messages):
        told = messages[-1]["content"]
        return call("plain", order=messages[0]["content"]) if len(messages) == 1 or "[transient]" in told else told

    def define(self, tools):
        async def steps_of(flow, order: str, kind: str, name: str) -> list[str]:
            if kind == "agent":
                said = await flow.run(name, tools[kind], prompt=order)
                return [said] if said.startswith("RC:") else []
            if kind == "twice":
                outcomes = await flow.map(name, tools[kind], {n: {"order": order} for n in range(2)})
                return [outcome.result for outcome in outcomes.values() if outcome.usable]
            return [await flow.call(name, tools[kind], order=order)]

        @da.workflow
        async def part(flow, order: str, kind: str, name: str) -> list[str]:
            with suppress(da.StepFailedError):
                return await steps_of(flow, order, kind, name)
            return []

        async def do(flow, item, is_guarded):
            args = {"order": item.order, "kind": item.kind, "name": item.name}
            try:
                return await (flow.run(item.name, part, args=args) if item.is_wrapped else steps_of(flow, **args))
            except da.StepFailedError as error:
                # A step that a person has denied was done already, under its earlier name.
                if is_guarded and error.outcome.category == "permanent":
                    raise
                return []

        async def stages(flow, job):
            output = {}
            for stage in job.versions[-1]:
                receipts = await asyncio.gather(*(do(flow, item, job.is_guarded) for item in stage))
                output |= zip([item.order for item in stage], receipts, strict=True)
            return output

        @da.workflow
        async def job(flow):
            [job] = [job for job in self.runs if job.run_id == flow.run_id]
            if not job.is_guarded:
                return await stages(flow, job)
            with suppress(da.StepFailedError):
                async with flow.undo_on_failure("all"):
                    return await stages(flow, job)
            return UNDONE

        return job

    # The world outside

    def begin_attempt(self, order):
        mishap = next(self.mishaps, None)
        if mishap == "refused":
            self.ledger.refused.add(order)
        if mishap in _FAILS_BEFORE:
            raise _FAILS_BEFORE[mishap](mishap)
        return mishap

    def post(self, book, order, receipt, ctx):
        """The provider acts as often as it is asked, whatever the key."""
        with self.posting:
            mishap = self.begin_attempt(order)
            book.append(Posting(order, receipt or f"RC:{order}:{len(book)}", ctx.idempotency_key))
        if mishap == "killed":
            self.crash()
        if mishap == "unconfirmed":
            raise da.TransientError(mishap)
        return book[-1].receipt

    def insert(self, db, is_reversal, order, receipt, ctx):
        receipt = receipt or f"RC:{order}:row-{db.exec_driver_sql('SELECT count(*) FROM points').scalar()}"
        db.exec_driver_sql("INSERT INTO points VALUES (?, ?, ?, ?)", (is_reversal, order, receipt, ctx.idempotency_key))
        with self.posting:
            mishap = self.begin_attempt(order)
        if mishap == "killed":
            self.moments_left = 1  # That is after this transaction's commit, unless another step's record comes first.
        if mishap == "unconfirmed":
            raise da.TransientError(mishap)
        return receipt

    def postings(self, run_id=""):
        """The effects and the reversals, in the ledger and in the app's table together."""
        books = [*self.ledger.effects], [*self.ledger.reversals]
        with self.database.connect() as db:
            for is_reversal, *row in db.exec_driver_sql("SELECT * FROM points"):
                books[is_reversal].append(Posting(*row))
        return [[each for each in book if each.order.startswith(run_id)] for book in books]

    def find(self, key):
        return next((each.receipt for each in self.ledger.effects + self.ledger.reversals if each.key == key), None)

    def crash(self):
        with self.posting:
            super().crash()

    # Calling

    def drive(self, job, luck=Luck()):  # noqa: B008
        self.mishaps = iter(luck.mishaps)
        if "killed" in luck.mishaps or luck.dies_at:
            self.in_doomed_process(lambda: self.call_until_killed(job, luck.dies_at))
        else:
            self.call(job)
        if job.completed_with is None and self.status(job) == "completed":
            job.completed_with = job.items
            self.call(job)
            self.check_completed(job)

    def call(self, job):
        stops = (da.RunPausedError, da.TransientError, da.RunCancelledError, da.CodeChangedError)
        with suppress(*stops):
            self.ledger.outputs[job.run_id] = self.workflow.run_sync(run_id=job.run_id, journal=self.journal).output

    def call_until_killed(self, job, dies_at):
        self.moments_left, write = dies_at, Session.write

        def moment():
            if self.moments_left:
                self.moments_left -= 1
                if not self.moments_left:
                    self.crash()

        async def risky_write(*args, **keywords):
            moment()
            result = await write(*args, **keywords)
            moment()
            return result

        with patch.object(Session, "write", risky_write):
            self.call(job)

    def status(self, job):
        with suppress(da.RunNotFoundError):
            return self.journal.run(job.run_id).status

    def new_item(self, job, kind, order=None, is_wrapped=False):
        self.serial += 1
        item = Item(order or f"{job.run_id}#{self.serial}", kind, f"step-{self.serial}", is_wrapped)
        self.oracle.items[item.order], job.names[item.name] = item, item.order
        return item

    # What people do. No rule has a precondition, since concurrent steps can end differently each time.

    @initialize(program=programs, is_guarded=st.booleans(), luck=lucks)
    def first_run(self, program, is_guarded, luck):
        self.start(program, is_guarded, luck)

    @rule(program=programs, is_guarded=st.booleans(), luck=lucks)
    def start(self, program, is_guarded, luck):
        if self.runs:
            self.check_that_all_ends_and_nothing_is_lost()
        self.runs.append(job := Job(f"run-{len(self.runs)}.", is_guarded))
        job.versions.append([[self.new_item(job, kind) for kind in stage] for stage in program])
        self.drive(job, luck)

    @rule(luck=lucks, answers=mostly(9, 0, 1))
    def resume(self, luck, answers=9):
        job = self.runs[-1]
        for question in self.journal.pending()[:answers]:
            self.answer(question)
        self.drive(job, luck)

    @rule(change=st.sampled_from(CHANGES), pick=picks, kind=kinds, luck=lucks)
    def deploy(self, change, pick, kind, luck):
        job = self.runs[-1]
        stages = [[*stage] for stage in job.versions[-1]]
        stage = stages[pick % len(stages)]
        if change == "roll back":
            stages = job.versions[-2:][0]
        elif change == "reorder":
            stages = [each[::-1] for each in stages[::-1]]
        elif change == "add" or not stage:
            stage.insert(0, self.new_item(job, kind))
        else:
            old = stage.pop(pick % len(stage))
            if change != "remove":
                stage.append(self.new_item(job, old.kind, old.order, old.is_wrapped ^ (change == "move")))
        job.versions.append(stages)
        self.drive(job, luck)

    @rule(luck=lucks)
    def cancel_and_undo(self, luck):
        job = self.runs[-1]
        if self.status(job) and not job.is_cancelled:
            self.journal.cancel(job.run_id, undo=True)
            job.is_cancelled = True
        self.drive(job, luck)

    def answer(self, question):
        """The operator is careful, and looks in the provider's books."""
        [job] = [job for job in self.runs if question.run_id.startswith(job.run_id)]
        if question not in self.journal.pending():
            return
        decision, keywords = "approve", {}
        if question.reason == "unknown-outcome":
            if question.tool in ("credit", "debit") and self.reaches(job, question):
                raise Fault(f"needless: a receipt could have answered {question}")
            found = self.find(question.idempotency_key) or self.find_row(question.idempotency_key)
            decision, keywords = ("done", {"result": found}) if found else ("retry", {})
        elif question.reason == "undo" and "cannot be undone now" in question.detail:
            if len(job.versions) == 1:
                raise Fault(f"needless: the code has not changed, and yet {question}")
            seq, run_id = re.search(r"call (\d+) of run '(.+?)'", question.detail).groups()
            [target] = [entry for entry in self.journal.timeline(run_id) if entry.seq == int(seq)]
            self.oracle.kept.add(target.idempotency_key)
            decision = "deny"
        elif "unreached" in question.args:
            self.oracle.told_of |= {job.names[name.partition("/")[0]] for name in question.args["unreached"]}
        elif question.reason == "repeat":
            order = question.args.get("order") or question.args["prompt"]
            done = sum(each.order == order for each in self.postings()[0])
            if done >= self.oracle.items[order].copies:
                decision = "deny"
            else:
                self.oracle.allowed_again[order] += 1
        self.journal.resolve(question.id, decision, **keywords)

    def find_row(self, key):
        return next((each.receipt for book in self.postings() for each in book if each.key == key), None)

    @staticmethod
    def reaches(job, question):
        """Only code that still has the step has the database in which to look for its receipt."""
        return not job.is_cancelled and question.step in {item.name for item in job.items}

    # What must hold

    @invariant()
    def nothing_is_doubled_or_undone_twice(self):
        assert not self.ledger.faults
        self.oracle.check_always(*self.postings())

    def check_completed(self, job):
        effects, reversals = self.postings(job.run_id)
        self.oracle.check_always(effects, reversals)
        output = self.ledger.outputs[job.run_id]
        if output == UNDONE:
            self.oracle.check_undone(effects, reversals)
        else:
            self.oracle.check_done(job.completed_with, output, effects, reversals, self.ledger.refused)

    def check_that_all_ends_and_nothing_is_lost(self):
        job = self.runs[-1]
        for _ in range(_MOST_ROUNDS):
            self.resume(Luck())
            self.nothing_is_doubled_or_undone_twice()
            if self.status(job) == ("cancelled" if job.is_cancelled else "completed"):
                break
            if self.status(job) == "failed":
                self.clear_the_way(job)
        else:
            raise Fault(f"stuck: {self.journal.run(job.run_id)}")
        for job in self.runs:
            if job.is_cancelled:
                self.oracle.check_undone(*self.postings(job.run_id))
        assert not self.journal.pending()

    def clear_the_way(self, job):
        """A child whose step is gone stops its parent until somebody cancels it."""
        names = {item.name for item in job.items}
        for entry in self.journal.timeline(job.run_id):
            if entry.child_run_id and not entry.category and entry.step not in names:
                with suppress(da.RunConflictError):  # It has completed.
                    self.journal.cancel(entry.child_run_id)
