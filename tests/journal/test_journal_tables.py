"""What a person sees who opens the SQLite journal with no help from the package."""

import json
import os
import socket
import sqlite3
from contextlib import closing
from dataclasses import fields
from datetime import UTC, datetime, timedelta

import pytest
from world import REFUND, Gateway, asked, blocked, run

from durable_agent import Journal, Question
from durable_agent.testing import call


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


def connect(path):
    return closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True))


def query(path, sql):
    with connect(path) as connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(sql)]


def dump(path):
    with connect(path) as connection:
        return "\n".join(connection.iterdump())


def is_recent_utc(text):
    moment = datetime.fromisoformat(text)
    return moment.utcoffset() == timedelta(0) and abs(datetime.now(UTC) - moment) < timedelta(minutes=5)


def test_file_is_private_and_in_wal_mode(path):
    run(path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert query(path, "PRAGMA journal_mode") == [{"journal_mode": "wal"}]


@pytest.mark.plain_journal
def test_runs_table_describes_a_run(path):
    run(path, thread_id="chat", tenant="acme", metadata={"user": 7})
    [row] = query(path, "SELECT *, json_extract(metadata, '$.user') AS user FROM runs")
    expected = {"run_id": "run", "status": "completed", "agent": None, "thread_id": "chat", "tenant": "acme"}
    assert row.items() >= (expected | {"user": 7, "error": None}).items()
    assert is_recent_utc(row["created_at"])
    assert is_recent_utc(row["updated_at"])


@pytest.mark.plain_journal
def test_timeline_tells_the_run_in_order(path):
    run(path, [Gateway().refund_tool()], [REFUND, call("nope")])
    rows = query(path, "SELECT * FROM timeline WHERE run_id = 'run' ORDER BY seq")
    assert [(row["kind"], row["tool"], row["category"]) for row in rows] == [
        ("prompt", None, None),
        ("model", None, None),
        ("tool", "refund", "ok"),
        ("tool", "nope", "unknown-tool"),
        ("model", None, None),
    ]
    prompt, _, refund, _, answer = rows
    assert (prompt["content"], refund["content"], answer["content"]) == ("Help.", "RF-1", "done")
    assert (json.loads(refund["args"])["order_id"], refund["status"], refund["attempts"]) == ("A", "done", 1)
    assert is_recent_utc(refund["started_at"])
    assert refund["duration_ms"] >= 0
    with Journal(path) as journal:
        assert [(entry.seq, entry.content) for entry in journal.timeline("run")] == [
            (row["seq"], row["content"]) for row in rows
        ]


@pytest.mark.plain_journal
def test_intent_is_on_disk_before_the_effect_starts(path):
    gateway, seen = Gateway(), []

    def look():
        seen.extend(query(path, "SELECT * FROM in_flight") + query(path, "SELECT * FROM runs"))

    result = run(path, [gateway.refund_tool(before=[look])], REFUND)
    intent, running = seen
    assert (intent["run_id"], intent["seq"], intent["tool"]) == ("run", result.calls[0].seq, "refund")
    assert (json.loads(intent["args"])["order_id"], [intent["idempotency_key"]]) == ("A", gateway.keys)
    assert is_recent_utc(intent["started_at"])
    assert running["status"] == "running"
    for owner in (intent["owner"], running["owner"]):
        assert socket.gethostname() in owner
        assert str(os.getpid()) in owner
    assert query(path, "SELECT * FROM in_flight") == []


@pytest.mark.plain_journal
def test_pending_lists_open_questions_and_the_decision_is_kept(path):
    question = blocked(path, [Gateway().refund_tool(after=[TimeoutError()])], REFUND, thread_id="chat", tenant="acme")
    [row] = query(path, "SELECT * FROM pending")
    row |= {"args": json.loads(row["args"]), "asked_at": datetime.fromisoformat(row["asked_at"])}
    assert Question(**{field.name: row[field.name] for field in fields(Question) if field.compare}) == question
    with Journal(path) as journal:
        journal.resolve(question.id, "done", by="night-shift", note="seen on the dashboard")
    assert query(path, "SELECT * FROM pending") == []
    assert "night-shift" in dump(path)
    assert "seen on the dashboard" in dump(path)


def test_call_that_awaits_approval_is_not_in_flight(path):
    asked(path, [Gateway().refund_tool(needs_approval=True)], REFUND)
    assert query(path, "SELECT * FROM in_flight") == []
    assert query(path, "SELECT status FROM timeline WHERE kind = 'tool'") == [{"status": "awaiting-approval"}]


@pytest.mark.plain_journal
def test_each_message_is_stored_once_and_deps_never(path):
    for turn in range(3):
        prompt = "Only this start is copied, as the run's title. ".ljust(200, ".") + f"prompt-{turn}"
        run(path, [], call("nope"), f"answer-{turn}", run_id=str(turn), prompt=prompt, thread_id="chat")
    run(path, [Gateway().refund_tool()], REFUND, deps={"api_key": "sk-live"})
    assert [dump(path).count(text) for text in ("prompt-0", "answer-0", "sk-live")] == [1, 1, 0]
