"""What an operator can ask of a journal."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone

import pytest
from freezegun import freeze_time
from world import BY_ORDER, REFUND, Gate, Gateway, asked, blocked, crash, die, held_at, run

from durable_agent import (
    DecisionError,
    Done,
    InvalidInputError,
    NotAppliedError,
    PermanentError,
    RunNotFoundError,
    TransientError,
)
from durable_agent.testing import call


def ids(journal, **filters):
    return [info.run_id for info in journal.runs(**filters)]


def die_in_refund(url):
    run(url, [Gateway().refund_tool(after=[die])], REFUND, run_id="dead")


def test_runs_are_found_by_tool_and_by_any_literal_part(journal):
    run(journal, [Gateway().refund_tool()], call("look"), REFUND, run_id="a_1", prompt="\n Die  STRASSE,\nÉté 100%!")
    run(journal, [], [call("Refund"), call('x"refund'), call("refunds")], run_id="ab1", thread_id="Chat-9")
    run(journal, run_id="c", metadata={"who": "Иван"}, tenant="t")
    assert journal.run("a_1").title == "Die STRASSE, Été 100%!"
    assert [ids(journal, tool=name) for name in ("refund", "look", "ref")] == [["a_1"], ["a_1"], []]
    for search in ("A_1", " straße, éTÉ ", "%", "!"):
        assert ids(journal, search=search) == ["a_1"]
    assert [ids(journal, search=search) for search in ("chat-9", "иВАН", "\0", "\\")] == [["ab1"], ["c"], [], []]
    assert ids(journal, search="иван", tenant=None) == []
    journal.prune(timedelta(0))
    assert (journal.run("a_1").title, ids(journal, search="été")) == ("", [])


def test_runs_come_in_pages_and_between_times_of_any_zone(journal):
    for hour in range(4):
        with freeze_time(datetime(2027, 1, 2, hour, tzinfo=UTC), real_asyncio=True):
            run(journal, run_id=f"run-{hour}")
    assert ids(journal, limit=2) + ids(journal, limit=2, before="run-2") == ["run-3", "run-2", "run-1", "run-0"]
    one = datetime(2027, 1, 2, 6, tzinfo=timezone(timedelta(hours=5)))
    assert ids(journal, since=one, until=one + timedelta(hours=2)) == ["run-2", "run-1"]
    assert len(ids(journal, since=datetime.min.replace(tzinfo=one.tzinfo), limit=10**30)) == 4
    with pytest.raises(InvalidInputError, match="time zone"):
        journal.runs(since=one.replace(tzinfo=None))
    with pytest.raises(RunNotFoundError):
        journal.runs(before="run-2", tenant="other")


def test_mistyped_id_gets_suggestions_from_its_own_tenant(journal):
    for run_id in ("refund-ORD-7788", "refund-ORD-1234", "5f0c1d2e-90ab-4cde-8f01-23456789abcd"):
        run(journal, run_id=run_id)
    for typed in ("refund-ORD-778", "refnud-ord-7788", "ORD-7788"):
        assert journal.similar_ids(typed)[0] == "refund-ORD-7788"
    assert journal.similar_ids("5f0c1d") == ["5f0c1d2e-90ab-4cde-8f01-23456789abcd"]
    assert journal.similar_ids("zebra") == journal.similar_ids("refund-ORD-778", tenant="other") == []


def test_overview_tells_a_live_effect_from_a_dead_one(journal, journal_url):
    crash(die_in_refund, journal_url)
    gate, gateway = Gate(), Gateway()
    run(journal, run_id="over")
    blocked(journal, [gateway.refund_tool(after=[TransientError("?")])], call("look"), REFUND, tenant="t")
    with held_at(gate, journal, [gateway.refund_tool(after=[gate])], REFUND, run_id="live"):
        seen = journal.overview()
        assert [ids(journal, status=status) for status in ("running", "crashed", "queued")] == [["live"], ["dead"], []]
    assert seen.counts == {
        "queued": 0,
        "running": 1,
        "crashed": 1,
        "paused": 1,
        "failed": 0,
        "completed": 1,
        "cancelled": 0,
    }
    effects = [(effect.run_id, effect.state, effect.alive) for effect in seen.in_flight]
    assert effects == [("dead", "executing", False), ("live", "executing", True)]
    assert [effect.idempotency_key for effect in seen.in_flight[1:]] == gateway.keys[1:]
    own, other = journal.overview(tenant="t"), journal.overview(tenant="other")
    assert (seen.questions, own.questions, sum(own.counts.values()), own.in_flight) == (1, 1, 1, [])
    assert (other.questions, sum(other.counts.values()), other.in_flight) == (0, 0, [])


def test_overview_has_a_doubt_that_its_run_is_still_settling(journal):
    gate = Gate()
    tools = [Gateway().refund_tool(after=[TransientError("?")], recover=lambda args, ctx: gate() or Done("RF-1"))]
    with held_at(gate, journal, tools, REFUND):
        assert [(effect.state, effect.alive) for effect in journal.overview().in_flight] == [("doubt", False)]
    assert journal.overview().in_flight == []


def test_evidence_of_a_doubt_outlives_pruning_and_records_the_answer(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(before=[NotAppliedError("down")], after=[TransientError("slow")], **BY_ORDER)]
    question = blocked(journal, tools, REFUND)
    blocked(journal, tools, REFUND, run_id="second")
    seen = journal.evidence(question.id)
    assert [(note.data["attempt"], note.data["in_doubt"]) for note in seen.attempts] == [(1, False), (2, True)]
    assert (seen.decision, seen.executing, seen.waiting_runs) == (None, False, ["run", "second"])
    assert (seen.call.status, seen.call.idempotency_key) == ("in-doubt", gateway.keys[-1])
    with pytest.raises(DecisionError, match="no question"):
        journal.evidence(question.id, tenant="other")
    journal.cancel("run")
    assert journal.prune(timedelta(0)).runs == 1
    assert journal.evidence(question.id).call == seen.call
    assert journal.overview().questions == 1
    journal.resolve(question.id, "done", by="ops")
    seen = journal.evidence(question.id)
    assert (seen.decision, seen.decided_by, seen.waiting_runs) == ("done", "ops", [])
    assert seen.decided_at >= question.asked_at


def test_evidence_says_while_an_answer_would_be_refused(journal):
    gate = Gate()
    with held_at(gate, journal, [Gateway().refund_tool(after=[gate])], REFUND):
        journal.cancel("run")
        [question] = journal.pending()
        assert journal.evidence(question.id).executing
        assert [(effect.run_id, effect.alive) for effect in journal.overview().in_flight] == [("run", True)]
        with pytest.raises(DecisionError, match="still running"):
            journal.resolve(question.id, "retry")
    assert not journal.evidence(question.id).executing


def test_each_call_shows_the_key_that_it_sent_and_a_repeat_its_original(journal):
    gateway = Gateway()
    script = journal, [gateway.refund_tool(before=[PermanentError("no")])], REFUND, REFUND, REFUND
    question = asked(*script)
    earlier = journal.evidence(question.id).earlier
    assert (earlier.content, earlier.idempotency_key) == ("RF-1", gateway.keys[1])
    journal.resolve(question.id, "approve", by="ops", message="Go on.", note="Asked twice.")
    run(*script)
    assert [entry.idempotency_key for entry in journal.timeline("run") if entry.tool] == gateway.keys
    assert len(set(gateway.keys)) == 3
    notes = journal.notes("run")
    assert [note.kind for note in notes] == ["attempt-failed", "paused", "decision", "resumed", "completed"]
    assert notes[2].data.items() >= {"by": "ops", "message": "Go on.", "note": "Asked twice."}.items()
    with pytest.raises(RunNotFoundError):
        journal.notes("run", tenant="other")


def test_questions_come_in_pages(journal):
    tools = [Gateway().refund_tool(needs_approval=True)]
    questions = [asked(journal, tools, REFUND, run_id=name) for name in "abc"]
    assert journal.pending(limit=2) == questions[:2]
    assert journal.pending(limit=2, after=questions[1].id) == questions[2:]


def test_tool_stats_count_failures_and_prevented_duplicates(journal):
    tools = [Gateway().refund_tool(before=[NotAppliedError("down")], **BY_ORDER)]
    first = run(journal, tools, REFUND, call("nope"))
    run(journal, tools, REFUND, run_id="again")
    assert journal.timeline("again")[2].duplicate_of == ("run", first.calls[0].seq)
    refund, nope = journal.tool_stats().tools
    assert (refund.calls, refund.categories, refund.failed_attempts, refund.duplicates) == (2, {"ok": 2}, 1, 1)
    assert refund.median_ms == refund.p95_ms == journal.timeline("run")[2].duration_ms
    assert (nope.tool, nope.categories, nope.median_ms) == ("nope", {"unknown-tool": 1}, None)
    newest = journal.tool_stats(runs=1)
    assert (newest.runs, [stats.calls for stats in newest.tools]) == (1, [1])
    assert journal.tool_stats(tenant="other").tools == []


def test_reading_imports_no_engine_and_every_public_name_is_there(tmp_path):
    run(tmp_path / "runs.db")
    program = """import sys, durable_agent
durable_agent.Journal("runs.db").overview()
assert not {"pydantic", "sqlalchemy", "durable_agent.engine"} & set(sys.modules)
from durable_agent import *"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
