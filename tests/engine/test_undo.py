"""Undo: cancelling a run with its effects, counted in a ledger outside the journal."""

import asyncio
import uuid
from datetime import timedelta
from decimal import Decimal
from typing import Annotated

import pytest
from click.testing import CliRunner
from pydantic import AfterValidator, BaseModel, Field, SecretStr
from sqlalchemy import Connection, create_engine, text
from travel import Agency
from world import PATIENCE, QUICK, Gate, Listener, asked, blocked, crash, die, held_at, new_version_of, run

from durable_agent import (
    Agent,
    DecisionError,
    InvalidInputError,
    Journal,
    NotAppliedError,
    PermanentError,
    RunCancelledError,
    RunConflictError,
    RunWaitingError,
    Tool,
    TransientError,
    WaitFor,
    Worker,
    run_tool_sync,
    tool,
)
from durable_agent.cli import main
from durable_agent.testing import ScriptedModel, call

sqlite = pytest.mark.only_on("sqlite")
HOLD, CHARGE, EMAIL = call("hold", trip="T"), call("charge", trip="T", amount=80), call("email", trip="T")


@pytest.fixture
def agency(tmp_path):
    return Agency(tmp_path / "ledger")


def undone(journal, tools, **settings):
    """Call the run until it ends, and return what its error says."""
    with pytest.raises(RunCancelledError) as raised:
        run(journal, tools, **settings)
    return str(raised.value)


def charged_and_cancelled(journal, agency, **settings):
    run(journal, agency.tools, CHARGE, **settings)
    journal.cancel("run", undo=True)


def fates(journal, run_id="run"):
    return [(entry.tool, entry.undo) for entry in journal.timeline(run_id) if entry.undo]


def test_a_completed_run_is_undone_newest_first_and_only_once(journal, agency):
    run(journal, agency.tools, HOLD, CHARGE, EMAIL)
    journal.cancel("run", undo=True)
    journal.cancel("run")
    assert journal.run("run").is_undoing
    assert journal.prune(timedelta(0)).runs == 0
    said = undone(journal, agency.tools)
    assert "Undone: charge (call 6), hold (call 3). Left standing: email (call 9)." in said
    assert undone(journal, agency.tools) == said
    journal.cancel("run", undo=True)
    assert undone(journal, agency.tools) == said
    assert agency.done == ["hold", "charge", "email", "refund", "release"]
    assert [row["detail"] for row in agency.rows[3:]] == [80, "hold-T"]
    assert fates(journal) == [("hold", "undone"), ("charge", "undone"), ("email", "standing")]
    assert [entry.undoes for entry in journal.timeline("run") if entry.undoes] == [("run", 6), ("run", 3)]
    events = list(journal.events("run"))
    assert [event.output for event in events if event.type == "completed"] == ["done"]
    assert [event.outcome.tool for event in events if event.type == "call-finished"][3:] == ["refund", "release"]
    assert (journal.run("run").status, journal.run("run").is_undoing) == ("cancelled", False)


def test_a_running_caller_finishes_its_effect_and_then_undoes_it(journal, agency):
    agency.at["after charge"] = gate = Gate()
    with held_at(gate, journal, agency.tools, CHARGE, HOLD) as future:
        journal.cancel("run", undo=True)
    with pytest.raises(RunCancelledError, match="Undone: charge"):
        future.result()
    assert agency.done == ["charge", "refund"]


def test_an_undone_effect_is_read_as_undone_and_runs_again_under_a_new_key(journal, agency):
    charged_and_cancelled(journal, agency, thread_id="t")
    undone(journal, agency.tools)
    model = Listener([CHARGE, "done"])
    assert run(journal, agency.tools, run_id="again", thread_id="t", model=model).calls[0].duplicate_of is None
    [then, now] = model.heard()
    assert (then.startswith("[undone]"), now) == (True, "charge-T")
    journal.cancel("again", undo=True)
    undone(journal, agency.tools, run_id="again")
    assert agency.done == ["charge", "refund"] * 2
    assert journal.prune(timedelta(0)).runs == 2
    run(journal, agency.tools, CHARGE, run_id="third")
    assert len({row["key"] for row in agency.rows}) == len(agency.rows) == 5


@pytest.mark.parametrize(("decision", "refunds"), [("approve", 1), ("deny", 0)])
def test_an_effect_that_another_run_has_reused_is_asked_about(journal, agency, decision, refunds):
    run(journal, agency.tools, CHARGE)
    run(journal, agency.tools, CHARGE, run_id="other")
    journal.cancel("other", undo=True)
    said = undone(journal, agency.tools, run_id="other")
    assert "Undone: nothing. Left to the runs that made them: charge (call 3 of run 'run')." in said
    journal.cancel("run", undo=True)
    question = asked(journal, agency.tools)
    assert (question.reason, question.tool, question.args) == ("undo", "refund", {"trip": "T", "amount": 80})
    assert "run 'other' has been told that the effect is done" in question.detail
    journal.resolve(question.id, decision)
    assert ("Left standing: charge" in undone(journal, agency.tools)) == (not refunds)
    assert agency.counts["refund"] == refunds


def test_a_duplicate_with_other_arguments_may_rely_on_the_effect_too(journal, agency):
    run(journal, agency.tools, CHARGE)
    [refused] = run(journal, agency.tools, call("charge", trip="T", amount=5), run_id="other").calls
    assert (refused.category, "already done" in refused.observation) == ("not-run", True)
    journal.cancel("run", undo=True)
    assert "run 'other' has been told" in asked(journal, agency.tools).detail
    assert agency.done == ["charge"]


def test_a_question_names_a_few_of_the_runs_that_have_reused_the_effect(journal, agency):
    for run_id in ("run", *"abcde"):
        run(journal, agency.tools, CHARGE, CHARGE, run_id=run_id)
    journal.cancel("run", undo=True)
    question = asked(journal, agency.tools)
    assert "runs 'a', 'b', 'c' and others have been told" in question.detail
    journal.resolve(question.id, "approve")
    assert "Undone: charge (call 3). Use" in undone(journal, agency.tools)


def test_an_effect_with_no_undo_keeps_its_key(journal, agency):
    email = tool(agency.email, idempotency_key="trip", idempotency_window="cross-run")
    run(journal, [email], EMAIL)
    journal.cancel("run", undo=True)
    assert "Left standing: email" in undone(journal, [email])
    assert run(journal, [email], EMAIL, run_id="again").calls[0].duplicate_of == ("run", 3)
    assert agency.done == ["email"]


def test_undoing_a_fork_says_that_its_shared_history_stands(journal, agency):
    run(journal, agency.tools, CHARGE)
    journal.fork("run", 3, "fork")
    journal.cancel("fork", undo=True)
    assert "up to entry 3 comes from run 'run', and was not undone" in undone(journal, agency.tools, run_id="fork")
    journal.cancel("run", undo=True)
    assert "run 'fork' has been told" in asked(journal, agency.tools).detail
    assert agency.done == ["charge"]


def test_a_refused_undo_is_asked_about_and_tried_under_a_new_key(journal, agency):
    agency.at["after refund"] = PermanentError("Too early.")  # Its row shows the key that was refused.
    charged_and_cancelled(journal, agency)
    question = asked(journal, agency.tools)
    assert (question.reason, "Too early" in question.detail) == ("undo", True)
    assert asked(journal, agency.tools).id == question.id
    journal.resolve(question.id, "approve")
    assert "Undone: charge" in undone(journal, agency.tools)
    assert len({row["key"] for row in agency.rows}) == len(agency.rows) == 3


@sqlite
def test_an_undo_that_fails_for_a_passing_reason_is_tried_at_the_next_call(journal):
    ledger, outage = [], [True]

    def refund(trip: str):
        if outage:
            raise NotAppliedError("Down.", retry_after=0.001)
        ledger.remove(trip)

    @tool(undo=tool(refund, retry=QUICK))
    def charge(trip: str, amount: int):
        ledger.append(trip)

    run(journal, [charge], CHARGE)
    journal.cancel("run", undo=True)
    with pytest.raises(TransientError):
        run(journal, [charge])
    outage.clear()
    assert "Undone: charge" in undone(journal, [charge])
    assert ledger == []


@pytest.mark.parametrize(
    ("decision", "category", "charges"), [("done", "ok", 2), ("skip", "ok", 1), ("abandon", "unknown", 1)]
)
def test_an_equal_call_waits_for_an_undo_in_doubt(journal, agency, decision, category, charges):
    agency.at["after refund" if decision == "done" else "before refund"] = TimeoutError()
    charged_and_cancelled(journal, agency)
    question = blocked(journal, agency.tools)
    assert blocked(journal, agency.tools, CHARGE, run_id="other").id == question.id
    with pytest.raises(DecisionError, match="being undone"):
        journal.release("run", 3)
    with pytest.raises(DecisionError, match="cannot be erased"):
        journal.erase("run")
    journal.resolve(question.id, decision)
    assert run(journal, agency.tools, CHARGE, run_id="other").calls[0].category == category
    undone(journal, agency.tools)
    assert (agency.counts["charge"], agency.counts["refund"]) == (charges, decision == "done")
    assert fates(journal) == [("charge", {"done": "undone", "skip": "standing", "abandon": "unknown"}[decision])]


def test_an_equal_call_waits_for_an_undo_in_flight(journal, agency):
    agency.at["before refund"] = gate = Gate()
    charged_and_cancelled(journal, agency)
    with held_at(gate, journal, agency.tools), held_at(Opened(), journal, agency.tools, CHARGE, run_id="o") as other:
        with pytest.raises(TimeoutError):
            other.result(0.3)
        gate.open()
    assert agency.done == ["charge", "refund", "charge"]


class Opened(Gate):
    def wait_until_reached(self):
        pass


@pytest.mark.parametrize(("decision", "expected"), [("done", ["charge", "refund"]), ("retry", [])])
def test_a_doubt_is_settled_first_and_nothing_is_started(journal, agency, decision, expected):
    agency.at["after charge" if expected else "before charge"] = TimeoutError()
    question = blocked(journal, agency.tools, [CHARGE, HOLD])
    journal.cancel("run")
    journal.cancel("run", undo=True)
    assert blocked(journal, agency.tools).id == question.id
    journal.resolve(question.id, decision)
    undone(journal, agency.tools)
    assert (agency.done, journal.pending()) == (expected, [])


@sqlite
def test_an_unknown_outcome_makes_each_undo_ask(journal, agency):
    agency.at["after charge"] = TimeoutError()
    journal.resolve(blocked(journal, agency.tools, HOLD, CHARGE).id, "abandon")
    journal.cancel("run", undo=True)
    for name, decision in [("refund", "approve"), ("release", "deny")]:
        question = asked(journal, agency.tools)
        assert (question.tool, "is unknown" in question.detail) == (name, True)
        journal.resolve(question.id, decision)
    undone(journal, agency.tools)
    run(journal, agency.tools, CHARGE, run_id="again")
    assert agency.done == ["hold", "charge", "refund", "charge"]


@sqlite
def test_a_missing_result_is_asked_about(journal):
    released = []

    def release(result: str | None):
        released.append(result)

    @tool(undo=release)
    def hold(trip: str):
        return WaitFor("confirmed")

    with pytest.raises(RunWaitingError):
        run(journal, [hold], HOLD)
    journal.cancel("run", undo=True)
    question = asked(journal, [hold])
    assert ("result is missing" in question.detail, released) == (True, [])
    journal.resolve(question.id, "approve")
    undone(journal, [hold])
    assert released == [None]


def test_a_direct_call_of_the_undo_tool_makes_a_duplicate_and_an_undo_ask(journal, agency):
    run(journal, agency.tools, CHARGE, call("charge", trip="U", amount=5))
    run(journal, [agency.refund], call("refund", trip="T", amount=30), run_id="support")
    again = asked(journal, agency.tools, CHARGE, run_id="again")
    assert (again.reason, "undo tool directly" in again.detail) == ("repeat", True)
    journal.cancel("run", undo=True)
    question = asked(journal, agency.tools)
    assert (question.reason, question.args["trip"], "undo tool directly" in question.detail) == ("undo", "T", True)
    journal.resolve(question.id, "deny")
    undone(journal, agency.tools)
    journal.resolve(again.id, "approve")
    run(journal, agency.tools, CHARGE, run_id="again")
    assert [row["what"] + row["trip"] for row in agency.rows] == ["chargeT", "chargeU", "refundT", "refundU", "chargeT"]


@sqlite
def test_undoing_a_repeat_leaves_the_first_effect_done(journal, agency):
    run(journal, agency.tools, HOLD, run_id="first", thread_id="t")
    journal.resolve(asked(journal, agency.tools, HOLD, thread_id="t").id, "approve")
    run(journal, agency.tools, HOLD)
    journal.cancel("run", undo=True)
    undone(journal, agency.tools)
    assert "run 'first'" in asked(journal, agency.tools, HOLD, run_id="third", thread_id="t").detail
    assert agency.done == ["hold", "hold", "release"]


@sqlite
@pytest.mark.parametrize("loss", ["tool", "undo"])
def test_code_that_has_lost_the_undo_asks_until_it_is_back(journal, agency, loss):
    charged_and_cancelled(journal, agency)
    tools = [] if loss == "tool" else [agency.charge.function]
    journal.resolve(asked(journal, tools).id, "approve")
    question = asked(journal, tools)
    assert (question.reason, "cannot be undone now" in question.detail) == ("undo", True)
    journal.resolve(question.id, "approve")
    undone(journal, agency.tools)
    assert agency.done == ["charge", "refund"]


class Receipt(BaseModel):
    total: Decimal


Cents = Annotated[int, AfterValidator(lambda amount: amount * 100)]


def test_an_undo_gets_the_values_that_its_effect_received(journal, tmp_path):
    got = []

    def refund(amount: Cents, who: str, ref: uuid.UUID, card: SecretStr, api_key: str, rate: float, result: Receipt):
        got.append((amount, who, ref, card.get_secret_value(), api_key, rate, result))

    def charging(usual_rate):
        @tool(undo=refund)
        def charge(
            amount: Cents,
            who: Annotated[str, Field(alias="customer")],
            card: SecretStr,
            ref: uuid.UUID = Field(default_factory=uuid.uuid4),  # noqa: B008
            api_key: str = "sk-live-0123456789abcdef",
            rate: float = usual_rate,
        ):
            got.append((amount, who, ref, card.get_secret_value(), api_key, rate, Receipt(total="1.10")))
            return got[0][-1]

        return [charge]

    run(journal, charging(0.2), call("charge", amount=8, customer="Ann", card="4242424242424242"))
    journal.cancel("run", undo=True)
    undone(journal, charging(0.3))
    assert got == [got[0]] * 2
    assert "4242" not in repr(journal.timeline("run")).replace(str(got[0][2]), "")
    journal.backup(tmp_path / "copy.db")
    assert b"sk-live" not in (tmp_path / "copy.db").read_bytes()
    journal.erase("run")
    journal.backup(tmp_path / "erased.db")
    assert b"Ann" not in (tmp_path / "erased.db").read_bytes()


@sqlite
def test_an_undo_that_quotes_a_secret_of_its_effect_does_not_show_it(journal):
    def refund(card: SecretStr):
        raise PermanentError(f"Card {card.get_secret_value()} is closed.")

    @tool(undo=refund)
    def charge(card: SecretStr): ...

    run(journal, [charge], call("charge", card="card-4242-4242"))
    journal.cancel("run", undo=True)
    assert "is closed" in (question := asked(journal, [charge])).detail
    assert "card-4242" not in repr([question, journal.timeline("run"), journal.notes("run")])


@sqlite
def test_an_undo_gets_the_value_of_the_attempt_that_had_the_effect(journal):
    sent, refunded = [], []

    def refund(ref: str):
        refunded.append(ref)

    @tool(undo=refund, retry=QUICK)
    def charge(ref: Annotated[str, AfterValidator(lambda ref: f"{ref}-{uuid.uuid4()}")]):
        sent.append(ref)
        if len(sent) == 1:
            raise NotAppliedError("Down.")

    run(journal, [charge], call("charge", ref="A"))
    journal.cancel("run", undo=True)
    undone(journal, [charge])
    assert refunded == sent[1:] != sent[:1]


@sqlite
def test_a_secret_default_that_has_changed_is_asked_about(journal):
    def refund(api_key: str): ...

    def charging(key):
        @tool(undo=refund)
        def charge(api_key: str = key): ...

        return [charge]

    run(journal, charging("sk-live-0123456789abcdef"), call("charge"))
    journal.cancel("run", undo=True)
    question = asked(journal, charging("sk-live-fedcba9876543210"))
    assert ("whether api_key is now" in question.detail, "sk-live" in repr(question)) == (True, False)


@sqlite
def test_an_undo_that_a_deploy_has_added_is_used(journal, agency):
    @new_version_of(agency.hold)
    def hold(trip: str):
        return "H-1"

    run(journal, [hold], HOLD)
    journal.cancel("run", undo=True)
    assert "Left standing: hold" in undone(journal, [hold])
    journal.cancel("run", undo=True)
    assert "Undone: hold" in undone(journal, agency.tools)
    assert [row["detail"] for row in agency.rows] == ["H-1"]


@sqlite
def test_methods_schema_tools_and_lone_calls_can_be_undone(journal):
    class Hotel:
        def __init__(self):
            self.rooms = []

        def cancel(self, room: int):
            self.rooms.remove(room)

        @tool(undo=cancel)
        def book(self, room: int):
            self.rooms.append(room)

    hotel = Hotel()
    schema = {"type": "object", "properties": {"room": {"type": "integer"}}, "required": ["room"]}
    cancel = Tool.from_schema(lambda args, ctx: hotel.cancel(**args), schema, name="cancel")
    by_schema = Tool.from_schema(lambda args, ctx: hotel.book(**args), schema, name="book", undo=cancel)
    for run_id, book in [("method", hotel.book), ("schema", by_schema)]:
        run_tool_sync(book, {"room": 7}, run_id=run_id, journal=journal)
        assert hotel.rooms == [7]
        journal.cancel(run_id, undo=True)
        with pytest.raises(RunCancelledError, match="Undone: book"):
            run_tool_sync(book, {"room": 7}, run_id=run_id, journal=journal)
        assert hotel.rooms == []


def test_an_undo_that_cannot_work_is_refused_at_definition():
    def charge(trip: str): ...

    def refund(trip: str, amount: int, note: str = ""): ...

    for options, words in [
        ({"undo": refund}, "nothing fills its 'amount'"),
        ({"undo": tool(charge, side_effect=False)}, "it is a read"),
        ({"undo": charge, "side_effect": False}, "undo guards a side effect"),
        ({"undo": "refund"}, "a tool or a function"),
    ]:
        with pytest.raises(InvalidInputError, match=words):
            tool(charge, **options)


def delegating(agency):
    booker = Agent(model=ScriptedModel([HOLD, CHARGE, "booked"]), name="booker", tools=agency.tools)
    return [booker.as_tool(), agency.email], call("booker", prompt="Book T.")


def test_a_sub_agents_doubt_is_recovered_and_its_effects_are_undone(journal, journal_url, tmp_path):
    crash(_delegate_and_die, journal_url, tmp_path / "ledger")
    agency = Agency.that_recovers(tmp_path / "ledger")
    tools, _ = delegating(agency)
    with pytest.raises(RunConflictError, match="Cancel 'run' with undo"):
        journal.cancel("run~booker.3", undo=True)
    journal.cancel("run", undo=True)
    assert "charge (call 6 of run 'run~booker.3')" in undone(journal, tools)
    assert (agency.done, journal.pending()) == (["hold", "charge", "refund", "release"], [])
    model = Listener(["done"])
    run(journal, tools, run_id="next", thread_id="t", model=model)
    [heard] = model.heard()
    assert "Its call of charge has since been undone" in heard


def _delegate_and_die(url, path):
    run(url, *delegating(Agency(path, {"after charge": die})), thread_id="t")


def _undo_and_die(url, path, point):
    run(url, Agency.that_recovers(path, {point: die}).tools)


@pytest.mark.parametrize("point", ["before refund", "after refund", "before release", "after release"])
def test_an_undoing_survives_a_kill(journal, journal_url, tmp_path, point):
    agency = Agency.that_recovers(tmp_path / "ledger")
    run(journal, agency.tools, HOLD, CHARGE)
    journal.cancel("run", undo=True)
    crash(_undo_and_die, journal_url, agency.path, point)
    assert journal.run("run").status == "crashed"
    undone(journal, agency.tools)
    assert agency.done == ["hold", "charge", "refund", "release"]


@pytest.mark.anyio
async def test_a_worker_undoes_a_run_and_pages_for_its_questions(journal, agency):
    agency.at["after refund"], pages = TimeoutError(), asyncio.Queue()
    agent = Agent(model=ScriptedModel([HOLD, CHARGE, "done"]), name="agent", tools=agency.tools)
    async with asyncio.timeout(PATIENCE), Worker(journal, [agent], on_pause=pages.put) as worker:
        handle = await worker.start(run_id="run", prompt="Book.")
        await handle.result()
        await handle.cancel(undo=True)
        [question] = (await pages.get()).pending
        await worker.resolve(question.id, "done")
        with pytest.raises(RunCancelledError, match="Undone: charge"):
            await handle.result()
    assert agency.done == ["hold", "charge", "refund", "release"]


@sqlite
def test_a_backup_made_during_an_undoing_asks_before_it_undoes(journal, agency, tmp_path):
    charged_and_cancelled(journal, agency)
    journal.backup(tmp_path / "copy.db")
    undone(journal, agency.tools)
    with Journal(tmp_path / "copy.db") as restored:
        assert "restored from a backup" in asked(restored, agency.tools).detail
    assert agency.done == ["charge", "refund"]


@sqlite
def test_an_erased_run_is_not_undone(journal, agency):
    charged_and_cancelled(journal, agency)
    assert journal.erase("run").cancelled == 1
    with pytest.raises(RunConflictError, match="nothing is left to undo"):
        journal.cancel("run", undo=True)
    assert (journal.run("run").status, agency.done) == ("cancelled", ["charge"])


@sqlite
def test_the_command_line_cancels_with_undo(journal, journal_url, agency):
    run(journal, agency.tools, CHARGE)
    done = CliRunner().invoke(main, ["cancel", "run", "--undo", "--journal", journal_url])
    assert (done.exit_code, "undoes its effects" in done.output) == (0, True)
    undone(journal, agency.tools)
    exported = CliRunner().invoke(main, ["export", "run", "--journal", journal_url])
    assert (agency.done, '"undone"' in exported.output) == (["charge", "refund"], True)


def _crediting(path, mishap):
    engine = create_engine(f"sqlite:///{path}")

    @tool(transaction=engine)
    def debit(amount: int, db: Connection):
        db.execute(text("INSERT INTO moves VALUES (:amount)"), {"amount": -amount})
        mishap()

    @tool(transaction=engine, undo=debit)
    def credit(amount: int, db: Connection):
        db.execute(text("CREATE TABLE moves (amount integer)"))
        db.execute(text("INSERT INTO moves VALUES (:amount)"), {"amount": amount})

    return engine, credit


def _debit_and_die(url, path):
    run(url, [_crediting(path, die)[1]])


def test_an_undo_in_the_users_database_needs_no_person_after_a_kill(journal, journal_url, tmp_path):
    engine, credit = _crediting(tmp_path / "app.db", lambda: None)
    run(journal, [credit], call("credit", amount=5))
    journal.cancel("run", undo=True)
    crash(_debit_and_die, journal_url, tmp_path / "app.db")
    undone(journal, [credit])
    with engine.connect() as db:
        assert db.scalars(text("SELECT amount FROM moves")).all() == [5, -5]
    engine.dispose()
