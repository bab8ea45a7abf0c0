"""Two processes want the same rows at once. One is stopped at a chosen commit, and the other acts meanwhile."""

import asyncio
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from itertools import pairwise

import psycopg
import pytest
from crowds import boss_of
from processes import Child
from proxy import proxy_to
from world import (
    BY_ORDER,
    PATIENCE,
    REFUND,
    Gate,
    Gateway,
    Listener,
    asked,
    blocked,
    categories,
    context,
    crash,
    die,
    eventually,
    run,
)

from durable_agent import (
    Agent,
    Journal,
    JournalError,
    Limits,
    RunBusyError,
    RunCancelledError,
    RunConflictError,
    RunPausedError,
    WaitFor,
    Worker,
    ask_user,
    run_durable,
    tool,
    workflow,
)
from durable_agent.journal.api import store_of
from durable_agent.journal.schema.rows import RUNS, WAITERS_OF_QUESTION, Waiter
from durable_agent.journal.storage import writer
from durable_agent.journal.storage.postgres import backend, link, sessions
from durable_agent.journal.storage.postgres.pipeline import Pipeline
from durable_agent.journal.storage.sqlite.link import SQLiteLink
from durable_agent.journal.storage.transaction import Locked
from durable_agent.journal.transitions import runs
from durable_agent.testing import ScriptedModel, call

on_postgres = pytest.mark.only_on("postgres")
at_both_moments = pytest.mark.parametrize("moment", ["before", "during"])
PAY = call("pay", amount=80)


def stop_at(moment, transition, passing, reached, go, function, *args):
    """Call the function, and stop once: "before" the transition's commit, or "during" it, with all its locks held.

    `passing` is how many commits of that transition go through first.
    """
    boundaries, wanted = [], f"before commit {transition}"

    def stop(now):
        if (now, boundaries[-1]) == (moment, wanted) and boundaries.count(wanted) > passing and not reached.is_set():
            reached.set()
            assert go.wait(PATIENCE)

    def stopping(commit):
        def stop_and_commit(self):
            self.answer_queries()
            stop("during")
            commit(self)

        return stop_and_commit

    writer.on_boundary = lambda name: (boundaries.append(name), stop("before"))
    for kind in (link.PostgresLink, SQLiteLink):
        kind.commit = stopping(kind.commit)
    with suppress(RunPausedError, RunCancelledError):
        return function(*args)


@contextmanager
def stopped(moment, transition, function, *args, passing=0):
    """Yields the stopped process. Its `go` lets it continue."""
    reached, go = context.Event(), context.Event()
    with Child(stop_at, moment, transition, passing, reached, go, function, *args) as child:
        assert reached.wait(PATIENCE)
        child.go = go.set
        yield child


@pytest.fixture
def meanwhile(database, monkeypatch):
    """Calls a function, and lets the stopped process go once that has tried to commit the transition."""

    def race(child, transition, function, *args, **kwargs):
        boundaries = set()
        monkeypatch.setattr(writer, "on_boundary", boundaries.add)
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(function, *args, **kwargs)
            # In SQLite, the first write of any kind waits for the other process.
            eventually(lambda: boundaries if database == "sqlite" else f"before commit {transition}" in boundaries)
            patience = time.monotonic() + (0.05 if database == "sqlite" else 2)
            eventually(lambda: f"after commit {transition}" in boundaries or time.monotonic() > patience)
            child.go()
            return future.result()

    return race


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ledger"


def posted(ledger):
    return [entry["order_id"] for entry in Gateway(ledger).ledger]


def refund(url, ledger, options, run_id="run"):
    return run(url, [Gateway(ledger).refund_tool(**options)], REFUND, run_id=run_id).output


def pay_tools(ledger, default, across_runs=True):
    @tool(idempotency="args", **{"idempotency_window": "cross-run"} if across_runs else {})
    def pay(amount: int, currency: str = default):
        return Gateway(ledger).post(currency, amount, None)

    return [pay]


def pay_dollars(url, ledger):
    return run(url, pay_tools(ledger, "EUR"), call("pay", amount=80, currency="USD"), run_id="dollars").output


def admin(postgres_url, statement):
    url, _, schema = postgres_url.partition("?schema=")
    with psycopg.connect(url, autocommit=True, options=f"-c search_path={schema}") as connection:
        cursor = connection.execute(statement)
        return cursor.description and cursor.fetchall()


# Duplicates


def test_same_call_from_two_processes_is_done_once(journal, journal_url, ledger, meanwhile):
    with stopped("during", "record_reply", refund, journal_url, ledger, BY_ORDER) as other:
        assert meanwhile(other, "record_reply", refund, journal, ledger, BY_ORDER, "second") == other.result() == "done"
    assert posted(ledger) == ["A"]


@pytest.mark.parametrize("most_locks", [sessions.MOST_LOCKS, 1], ids=["each-locked", "all-locked"])
def test_near_duplicate_of_a_call_that_another_process_is_committing_asks(
    journal, journal_url, ledger, meanwhile, monkeypatch, most_locks
):
    """The two calls have different keys, so only the lock on their mark keeps them apart."""
    with stopped("during", "record_reply", pay_dollars, journal_url, ledger) as other:
        monkeypatch.setattr(link, "MOST_LOCKS", most_locks)
        alike = call("pay", amount=80, currency=" usd")
        question = meanwhile(other, "record_reply", asked, journal, pay_tools(ledger, "EUR"), alike)
        assert other.result() == "done"
    assert (question.reason, posted(ledger)) == ("repeat", ["USD"])


def test_same_values_in_other_words_from_two_processes_are_done_once(journal, journal_url, ledger, meanwhile):
    with stopped("during", "record_reply", pay_dollars, journal_url, ledger) as other:
        with suppress(RunPausedError):
            meanwhile(other, "record_reply", run, journal, pay_tools(ledger, "USD"), PAY)
        assert other.result() == "done"
    assert posted(ledger) == ["USD"]


# Threads


def say(url, words):
    model = Listener([f"Heard {words}."])
    run(url, model=model, run_id=words, prompt=words, thread_id="chat")
    return [message["content"] for message in model.requests[0].messages if message["role"] != "system"]


def test_two_runs_of_a_thread_that_start_at_once_take_turns_in_order(journal, journal_url, meanwhile):
    with stopped("during", "claim", say, journal_url, "first") as other:
        assert meanwhile(other, "claim", say, journal, "second") == ["first", "Heard first.", "second"]
        assert other.result() == ["first"]
    assert [info.run_id for info in journal.runs()] == ["second", "first"]


# Wake-ups


def goes_on(journal, run_id="run"):
    info = journal.run(run_id)
    return info.status == "completed" or info.is_due


@at_both_moments
def test_answer_that_meets_a_pause_is_not_missed(journal, journal_url, ledger, meanwhile, moment):
    options = {"needs_approval": True}
    with stopped(moment, "pause", refund, journal_url, ledger, options) as other:
        meanwhile(other, "resolve", journal.resolve, journal.pending()[0].id, "approve")
        other.result()
    assert goes_on(journal)
    assert (refund(journal, ledger, options), posted(ledger)) == ("done", ["A"])


def ask_two_clerks(url):
    boss, task = boss_of(2, asks=True)
    return boss.run_sync(journal=url, run_id="run", **task).output


@at_both_moments
def test_answer_for_a_sleeping_child_that_meets_its_roots_pause_is_not_missed(journal, journal_url, meanwhile, moment):
    with pytest.raises(RunPausedError) as paused:
        ask_two_clerks(journal)
    first, second = paused.value.pending
    journal.resolve(first.id, "approve")
    with stopped(moment, "pause", ask_two_clerks, journal_url) as other:
        meanwhile(other, "resolve", journal.resolve, second.id, "approve")
        other.result()
    assert goes_on(journal)
    assert ask_two_clerks(journal) == "done"


@at_both_moments
def test_answer_about_another_runs_doubt_that_meets_a_pause_is_not_missed(
    journal, journal_url, ledger, meanwhile, moment
):
    tools = [Gateway(ledger).refund_tool(after=[TimeoutError()], **BY_ORDER)]
    question = blocked(journal, tools, REFUND, run_id="first")
    with stopped(moment, "pause", refund, journal_url, ledger, BY_ORDER) as other:
        meanwhile(other, "resolve", journal.resolve, question.id, "done")
        other.result()
    assert goes_on(journal)
    assert (refund(journal, ledger, BY_ORDER), posted(ledger)) == ("done", ["A"])


def order_and_wait(url, ledger, delegates):
    @tool
    def order():
        Gateway(ledger).post("A", 1, None)
        return WaitFor("parcel")

    if not delegates:
        return run(url, [order], call("order")).output
    clerk = Agent(name="clerk", model=ScriptedModel([call("order"), "arrived"]), tools=[order])
    return run(url, [clerk.as_tool()], call("clerk", prompt="Order it.")).output


@at_both_moments
@pytest.mark.parametrize("delegates", [False, True], ids=["own", "sub-agent"])
def test_delivery_that_meets_a_pause_is_not_missed(journal, journal_url, ledger, meanwhile, moment, delegates):
    with stopped(moment, "pause", order_and_wait, journal_url, ledger, delegates) as other:
        assert meanwhile(other, "deliver", journal.deliver, "run", "parcel", "here")
        other.result()
    assert goes_on(journal)
    assert (order_and_wait(journal, ledger, delegates), posted(ledger)) == ("done", ["A"])


@on_postgres
def test_question_whose_id_was_drawn_before_that_of_an_earlier_one_is_still_the_open_one(journal, journal_url):
    """A commit draws its ids for the whole batch, perhaps before it has locked the run that gets one of them."""
    gateway = Gateway()
    tools = [gateway.refund_tool(after=[TimeoutError()], needs_approval=True)]
    draw_from = "SELECT setval(pg_get_serial_sequence('questions', 'id'), {})".format
    admin(journal_url, draw_from(100))
    journal.resolve(asked(journal, tools, REFUND).id, "approve")
    admin(journal_url, draw_from(1))
    assert blocked(journal, tools, REFUND).id == blocked(journal, tools, REFUND).id
    assert len(gateway.ledger) == 1


# Messages and edits


def heed(request):
    """A model that gives up once it has read a message."""
    is_told = any(message["content"] == "STOP" for message in request.messages)
    return "stopped" if is_told else "done" if request.step else REFUND


def refund_unless_told(url, ledger):
    return run(url, [Gateway(ledger).refund_tool()], model=ScriptedModel(heed)).output


def test_message_just_before_an_intent_stops_the_call(journal, journal_url, ledger):
    """Its process remembers the run as having no message."""
    with stopped("before", "record_reply", refund_unless_told, journal_url, ledger) as other:
        assert journal.send("run", "STOP")
        other.go()
        assert other.result() == "stopped"
    assert posted(ledger) == []


def refund_twice_unless_told(url, ledger, may_post):
    tools = [Gateway(ledger).refund_tool(before=[may_post.wait])]
    both = [REFUND, call("refund", order_id="B", amount=5)]
    return run(url, tools, model=ScriptedModel(lambda request: heed(request) if request.step else both)).output


def test_message_that_meets_an_intent_lets_only_that_call_finish(journal, journal_url, ledger, meanwhile):
    may_post = context.Event()
    with stopped("during", "record_reply", refund_twice_unless_told, journal_url, ledger, may_post) as other:
        assert meanwhile(other, "send", journal.send, "run", "STOP")
        may_post.set()
        assert other.result() == "stopped"
    calls = [entry.category for entry in journal.timeline("run") if entry.tool]
    assert (calls, posted(ledger)) == (["ok", "not-run"], ["A"])


def send_stop(url):
    with Journal(url) as journal:
        return journal.send("run", "STOP")


def test_intent_that_meets_the_commit_of_a_message_is_not_made(journal, journal_url, ledger, meanwhile):
    with ThreadPoolExecutor(1) as pool:
        gate = Gate()
        model = ScriptedModel(lambda request: (request.step or gate(), heed(request))[1])
        running = pool.submit(run, journal, [Gateway(ledger).refund_tool()], model=model)
        gate.wait_until_reached()
        with stopped("during", "send", send_stop, journal_url) as other:
            meanwhile(other, "record_reply", gate.open)
            assert other.result()
        assert (running.result().output, posted(ledger)) == ("stopped", [])


def stop_for(url, ledger, cause, delegates):
    tools = [Gateway(ledger).refund_tool(needs_approval=True), ask_user, tool(name="wait")(lambda: WaitFor("parcel"))]
    asked = {"approval": REFUND, "input": call("ask_user", question="Which?"), "wait": call("wait")}[cause]
    if delegates:
        tools = [Agent(name="clerk", model=ScriptedModel([asked]), tools=tools).as_tool()]
        asked = call("clerk", prompt="Act.")
    return run(url, tools, model=ScriptedModel(lambda request: heed(request) if request.step else asked)).output


@on_postgres
@at_both_moments
@pytest.mark.parametrize(("cause", "delegates"), [("approval", False), ("wait", False), ("input", True)])
def test_message_that_meets_a_pause_is_not_missed(journal, journal_url, ledger, meanwhile, moment, cause, delegates):
    with stopped(moment, "pause", stop_for, journal_url, ledger, cause, delegates) as other:
        assert meanwhile(other, "send", journal.send, "run", "STOP")
        other.result()
    assert (goes_on(journal), journal.pending()) == (True, [])
    assert (stop_for(journal, ledger, cause, delegates), posted(ledger)) == ("stopped", [])


@pytest.mark.parametrize(("moment", "is_taken", "output"), [("before", True, "stopped"), ("during", False, "done")])
def test_message_that_meets_the_last_commit_of_a_run_is_read_or_refused(
    journal, journal_url, ledger, meanwhile, moment, is_taken, output
):
    with stopped(moment, "complete", refund_unless_told, journal_url, ledger) as other:
        if moment == "before":
            assert journal.send("run", "STOP") is is_taken
            other.go()
        else:
            assert meanwhile(other, "send", journal.send, "run", "STOP") is is_taken
        assert other.result() == output
    assert [note.kind for note in journal.notes("run")].count("message") == is_taken


def delegate_unless_told(url, ledger, may_reply):
    model = ScriptedModel(lambda request: may_reply.wait(PATIENCE) and heed(request))
    clerk = Agent(name="clerk", model=model, tools=[Gateway(ledger).refund_tool()])
    task = call("clerk", prompt="Refund.")
    return run(url, [clerk.as_tool()], model=ScriptedModel(lambda request: heed(request) if request.step else task))


@at_both_moments
def test_message_that_meets_the_creation_of_a_sub_agent_stops_it(journal, journal_url, ledger, meanwhile, moment):
    may_reply = context.Event()
    with stopped(moment, "claim", delegate_unless_told, journal_url, ledger, may_reply, passing=1) as other:
        assert [entry.tool for entry in journal.timeline("run")][-1] == "clerk"
        assert meanwhile(other, "send", journal.send, "run", "STOP")
        may_reply.set()
        result = other.result()
    assert (result.output, categories(result), posted(ledger)) == ("stopped", ["not-run"], [])


def refund_in_full_and_in_part(url, ledger):
    @tool(needs_approval=lambda args, ctx: args["amount"] > 50)
    def pay(amount: int):
        return Gateway(ledger).post(str(amount), amount, None)

    return run(url, [pay], call("pay", amount=50), PAY).output


@on_postgres
@pytest.mark.parametrize(("amount", "paid", "reasons"), [(60, ["50", "60"], []), (50, ["50"], ["repeat"])])
@pytest.mark.parametrize(("moment", "transition"), [("before", "advance"), ("during", "advance"), ("during", "pause")])
def test_edit_that_meets_an_owner_who_has_planned_the_old_arguments_is_judged_anew(
    journal, journal_url, ledger, meanwhile, moment, transition, amount, paid, reasons
):
    with pytest.raises(RunPausedError) as paused:
        refund_in_full_and_in_part(journal, ledger)
    with stopped(moment, transition, refund_in_full_and_in_part, journal_url, ledger) as other:
        meanwhile(other, "resolve", journal.resolve, paused.value.pending[0].id, "approve", args={"amount": amount})
        other.result()
    assert goes_on(journal) or journal.pending()
    with suppress(RunPausedError):
        refund_in_full_and_in_part(journal, ledger)
    assert (posted(ledger), [question.reason for question in journal.pending()]) == (paid, reasons)


# Cancelling, pruning and erasing


def test_run_that_is_cancelled_just_before_its_intent_does_nothing(journal, journal_url, ledger):
    """Its process remembers the run as running."""
    with stopped("before", "record_reply", refund, journal_url, ledger, {}) as other:
        journal.cancel("run")
        other.go()
        assert other.result() is None
    assert (journal.run("run").status, posted(ledger)) == ("cancelled", [])


def test_cancel_that_meets_the_last_commit_of_a_run_is_refused(journal, journal_url, ledger, meanwhile):
    with stopped("during", "complete", refund, journal_url, ledger, {}) as other:
        with pytest.raises(RunConflictError, match="has completed"):
            meanwhile(other, "cancel", journal.cancel, "run")
        assert other.result() == "done"
    assert (journal.run("run").status, posted(ledger)) == ("completed", ["A"])


def refund_without_end(url, ledger):

    model = ScriptedModel(lambda request: call("refund", order_id=str(request.step), amount=1))
    run(url, [Gateway(ledger).refund_tool()], model=model, limits=Limits(max_steps=10**6, max_tool_calls=10**6))


def test_cancel_is_not_starved_by_a_fast_run(journal, journal_url, ledger):
    with Child(refund_without_end, journal_url, ledger) as other:
        eventually(ledger.exists)
        before = ledger.read_text().count("\n")
        journal.cancel("run")
        with pytest.raises(RunCancelledError):
            other.result()
    done = [entry for entry in journal.timeline("run") if entry.category == "ok"]
    assert len(done) == len(posted(ledger)) < before + 1000
    assert journal.pending() == []


@on_postgres
def test_thread_is_not_pruned_while_its_next_run_is_being_started(journal, journal_url):
    say(journal, "first")
    with stopped("during", "claim", say, journal_url, "second") as other:
        assert journal.prune(timedelta(0)).runs == 0
        other.go()
        other.result()
    assert len(journal.messages("chat")) == 4


def refund_slowly(url, ledger, may_post):
    return run(url, [Gateway(ledger).refund_tool(needs_approval=True, before=[may_post.wait])], REFUND).output


@on_postgres
def test_run_is_not_erased_while_it_is_being_resumed(journal, journal_url, ledger, meanwhile):
    journal.resolve(asked(journal, [Gateway().refund_tool(needs_approval=True)], REFUND).id, "approve")
    may_post = context.Event()
    with stopped("during", "claim", refund_slowly, journal_url, ledger, may_post) as other:
        with pytest.raises(RunBusyError):
            meanwhile(other, "end_trees", journal.erase, "run")
        may_post.set()
        assert other.result() == "done"
    assert posted(ledger) == ["A"]


def pay_and_stop_with_only_the_earlier_effect_loaded(url, ledger, reached, go):
    load = link.PostgresLink.load

    def stop_and_load(self, locks, *rest):
        if ("runs", "first") in (locks := list(locks)) and not reached.is_set():
            reached.set()
            assert go.wait(PATIENCE)
        return load(self, locks, *rest)

    link.PostgresLink.load = stop_and_load
    with suppress(RunPausedError):
        run(url, pay_tools(ledger, "USD", across_runs=False), PAY, thread_id="chat")


@on_postgres
def test_erasing_an_earlier_run_does_not_break_the_run_that_is_comparing_a_call_with_it(journal, journal_url, ledger):
    run(journal, pay_tools(ledger, "USD", across_runs=False), PAY, run_id="first", thread_id="chat")
    admin(journal_url, "UPDATE work SET scope = 'run'")  # In format 1, such an effect went when its run did.
    reached, go = context.Event(), context.Event()
    with Child(pay_and_stop_with_only_the_earlier_effect_loaded, journal_url, ledger, reached, go) as other:
        assert reached.wait(PATIENCE)
        with ThreadPoolExecutor(1) as pool:
            erasure = pool.submit(journal.erase, "first")
            with suppress(TimeoutError):
                erasure.result(0.5)
            go.set()
        other.result()
    assert (erasure.result().runs, posted(ledger)) == (1, ["USD"])
    assert [question.reason for question in journal.pending()] == ["repeat"]


# Trouble in a commit


@on_postgres
def test_process_that_is_stuck_in_a_commit_holds_up_only_what_it_touched(journal, journal_url, ledger, monkeypatch):
    tries, elsewhere = Counter(), Gateway()
    monkeypatch.setattr(writer, "on_boundary", lambda name: tries.update([name]))
    with (
        ThreadPoolExecutor(1) as pool,
        stopped("during", "record_reply", refund, journal_url, ledger, BY_ORDER) as other,
    ):
        same = pool.submit(refund, journal, ledger, BY_ORDER, "same")
        eventually(lambda: tries["after commit record_reply"] > 1)
        tools = [elsewhere.refund_tool(**BY_ORDER)]
        assert categories(run(journal, tools, call("refund", order_id="B", amount=1), run_id="unrelated")) == ["ok"]
        assert (same.done(), posted(ledger), len(elsewhere.ledger)) == (False, [], 1)
        other.go()
        assert same.result() == other.result() == "done"
    assert posted(ledger) == ["A"]


def start_and_die(url, run_id):
    Agent(name="shop", model=ScriptedModel(lambda request: die())).run_sync(journal=url, run_id=run_id, prompt="Act.")


def cancel(url, run_id):
    with Journal(url) as journal:
        journal.cancel(run_id)


@on_postgres
@pytest.mark.anyio
async def test_crashed_run_that_a_stuck_process_has_locked_does_not_keep_a_worker_from_the_others(journal, journal_url):
    for run_id in ("locked", "free"):
        crash(start_and_die, journal_url, run_id)
    with stopped("during", "cancel", cancel, journal_url, "locked") as other:
        async with Worker(journal, [Agent(name="shop", model=ScriptedModel(["done"]))]) as worker:
            try:
                assert (await asyncio.wait_for(worker.result("free"), PATIENCE / 3)).output == "done"
            finally:
                other.go()
        other.result()
    assert journal.run("locked").status == "cancelled"


@on_postgres
@pytest.mark.anyio
async def test_run_is_known_to_have_deps_before_it_acts_even_if_that_write_has_to_wait(
    journal, journal_url, monkeypatch
):
    """After a crash, this is what keeps another customer's run from sending the call again with its own deps."""
    note_deps, free_at, seen = runs.note_deps, time.monotonic() + 0.3, []

    def note_when_free(tx, run_id):
        if time.monotonic() < free_at:
            raise Locked
        note_deps(tx, run_id)

    @tool
    def act():
        seen.extend(admin(journal_url, "SELECT had_deps FROM runs"))

    monkeypatch.setattr(runs, "note_deps", note_when_free)
    agent = Agent(name="shop", model=ScriptedModel([call("act"), "done"]), tools=[act])
    async with Worker(journal, [agent], deps=lambda run: "account") as worker:
        await worker.start(agent, run_id="run", prompt="Act.")
        await worker.result("run")
    assert seen == [(1,)]


def test_search_finds_a_new_row_that_a_failed_transition_of_the_same_commit_had_deleted(journal):
    run(journal)
    waiter = Waiter("run", 1, 7)

    def delete_and_fail(tx):
        tx.delete(waiter)
        tx.find(WAITERS_OF_QUESTION, 7)
        raise Locked

    def add_and_search(tx):
        tx.each([partial(tx.get, RUNS, "run"), partial(tx.find, WAITERS_OF_QUESTION, 7)], lambda load: load())
        tx.put(waiter)
        with suppress(Locked):
            tx.run(delete_and_fail, ())
        return tx.find(WAITERS_OF_QUESTION, 7)

    assert store_of(journal).write(add_and_search) == [waiter]


@on_postgres
@pytest.mark.parametrize("conflict", ["deadlock_detected", "serialization_failure"])
def test_conflict_that_the_server_reports_is_retried_unseen(journal, journal_url, ledger, conflict, caplog):
    """Each write of the effect fails three times, which is more than a commit tries by itself."""
    admin(
        journal_url,
        f"""CREATE SEQUENCE tries;
        CREATE FUNCTION conflict() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN IF nextval('tries') % 4 <> 0 THEN RAISE {conflict}; END IF; RETURN NEW; END $$;
        CREATE TRIGGER conflict BEFORE INSERT OR UPDATE ON work FOR EACH ROW EXECUTE FUNCTION conflict()""",
    )
    assert (refund(journal, ledger, {}), posted(ledger), caplog.text) == ("done", ["A"], "")
    assert admin(journal_url, "SELECT last_value FROM tries") == [(8,)]


def test_commit_that_arrives_after_its_process_gave_up_on_it_does_nothing(postgres, postgres_url, ledger, monkeypatch):

    # A role may lack the right to end its old session, and then only the commit's own check stops it.
    monkeypatch.setattr(backend.Postgres, "_end_abandoned_session", lambda self, db: None)
    has_committed = backend.Postgres._has_committed
    with proxy_to(postgres.port) as proxy, Journal(postgres_url.replace(str(postgres.port), str(proxy.port))) as far:

        def give_up_and_let_it_arrive(*args):
            verdict = has_committed(*args)
            proxy.deliver_late()
            return verdict

        monkeypatch.setattr(backend.Postgres, "_has_committed", give_up_and_let_it_arrive)
        tools = [Gateway(ledger).refund_tool()]
        model = ScriptedModel(lambda request: (proxy.keep_next_commit(), REFUND)[1])
        with pytest.raises(JournalError, match="was lost"):
            run(far, tools, model=model)
        assert (proxy.cuts, admin(postgres_url, "SELECT key FROM work")) == (1, [])
        assert (categories(run(far, tools, REFUND)), posted(ledger), far.pending()) == (["ok"], ["A"], [])


@on_postgres
def test_commit_with_more_locks_than_the_server_should_hold_works(journal, monkeypatch):
    count, gateway, sent, send = 1000, Gateway(), set(), Pipeline.send
    monkeypatch.setattr(Pipeline, "send", lambda self, sql, values: (sent.add(sql), send(self, sql, values))[1])

    calls = [call("refund", order_id=str(n), amount=1) for n in range(count)]
    with pytest.raises(RunPausedError):
        run(journal, [gateway.refund_tool(needs_approval=True)], calls, limits=Limits(max_tool_calls=count))
    assert (len(journal.pending()), gateway.ledger, sessions.LOCK_ALL in sent) == (count, [], True)


# Round trips


@pytest.fixture
def trips(monkeypatch, journal):
    """For each commit, its transitions and how often it waited for the server.

    A proxy would count too many for a large commit, whose first answers come while the rest is still being sent.
    """
    commits, wait, commit = [], Pipeline.wait, writer.Writer._commit
    own = store_of(journal)._writer  # Runs that earlier tests left behind may still commit to their own journals.

    def count_and_wait(self):
        if commits and threading.current_thread() is own._thread:
            commits[-1][1] += 1
        wait(self)

    def note_and_commit(self, writes):
        if self is own:
            commits.append([[write.transition.__name__ for write in writes], 0])
        commit(self, writes)

    monkeypatch.setattr(Pipeline, "wait", count_and_wait)
    monkeypatch.setattr(writer.Writer, "_commit", note_and_commit)
    return commits


def test_step_of_a_lone_run_makes_two_round_trips(postgres, postgres_url):
    gateway, counts = Gateway(), []

    # A call of an undo tool also looks for the effects that it may undo, which must not cost a trip.
    @tool(undo=gateway.refund_tool())
    def charge(order_id: str, amount: int):
        return "charged"

    with proxy_to(postgres.port) as proxy, Journal(postgres_url.replace(str(postgres.port), str(proxy.port))) as far:

        def reply(request):
            counts.append(proxy.round_trips)
            return call("refund", order_id=str(request.step), amount=1) if request.step < 6 else "done"

        run(far, [gateway.refund_tool()], model=ScriptedModel(reply))
    # The first step also prepares its statements.
    assert ([after - before for before, after in pairwise(counts[1:])], len(gateway.ledger)) == ([2] * 5, 6)


def test_quick_read_of_a_workflow_makes_one_round_trip(postgres, postgres_url):
    with proxy_to(postgres.port) as proxy, Journal(postgres_url.replace(str(postgres.port), str(proxy.port))) as far:

        @tool(side_effect=False)
        async def count() -> int:
            return proxy.round_trips

        @workflow
        async def job(flow):
            return [await flow.call(f"count-{n}", count) for n in range(7)]

        counts = job.run_sync(run_id="run", journal=far).output
    assert [after - before for before, after in pairwise(counts[1:])] == [1] * 5


@on_postgres
@pytest.mark.anyio
@pytest.mark.parametrize("story", ["plain", "thread", "listener", "approval", "doubt", "wait"])
async def test_round_trips_of_a_commit_do_not_grow_with_its_batch(journal, trips, story):
    @tool(needs_approval=story == "approval")
    async def act():
        if story == "doubt":
            raise TimeoutError
        return WaitFor("parcel") if story == "wait" else "acted"

    async def one(run_id):
        more = {"thread": {"thread_id": run_id}, "listener": {"on_event": lambda event: None}}.get(story, {})
        model = ScriptedModel([call("act"), "done"])
        with suppress(RunPausedError):
            await run_durable(journal=journal, run_id=run_id, prompt="Act.", model=model, tools=[act], **more)

    most = {}
    for size in (1, 20, 100):
        trips.clear()
        await asyncio.gather(*(one(f"{size}/{n}") for n in range(size)))
        assert max(len(names) for names, _ in trips) > size / 4
        most[size] = max(count for _, count in trips)
    # A batch that mixes transitions may load for one of them and query for another.
    assert 0 < max(most.values()) <= 2 * most[1] + 1, most
