"""A few seconds of `make chaos`, and proof that its verdict can fail."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import servers
from world import needs


def chaos(*options):
    sizes = ["--kills", "20", "--effects", "200", "--open-chats", "12", "--max-seconds", "90"]
    command = [sys.executable, "-m", "tests.chaos", *sizes, *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done, json.loads(done.stdout)


@pytest.mark.plain_journal
@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "encrypted"])
def test_random_kills_and_freezes_double_nothing_and_lose_nothing(database, encrypted):
    needs(database == "sqlite" or servers.postgres_programs(), "PostgreSQL is not installed")
    done, report = chaos(*["--postgres", "--restarts", "1"] * (database == "postgres"), *["--encrypted"] * encrypted)
    assert (report["restarts"], report["encrypted"]) == (database == "postgres", encrypted)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (report["doubled"], report["lost"], report["worker_errors"]) == (0, 0, 0)
    assert (report["undone_twice"], report["wrongly_undone"]) == (0, 0)
    assert (report["misread_messages"], report["unheeded_messages"], report["broken_approvals"]) == (0, 0, 0)
    assert report["steering"]["messages"] and report["steering"]["stopped_calls"]
    assert all(report["trips"][figure] for figure in ("effects", "undos", "rows"))
    assert report["kills"] >= 20 and report["effects"] >= 200 and report["freezes"]
    assert report["questions"].keys() == {"approval", "repeat", "unknown-outcome"}


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize(("sabotage", "fault"), [("double", "doubled"), ("lose", "lost")])
def test_verdict_fails_when_a_tool_lies(journal_url, sabotage, fault):
    done, report = chaos(
        "--journal", journal_url, "--sabotage", sabotage, "--kills", "1", "--effects", "60", "--mishaps", "40"
    )
    assert done.returncode == 1
    assert report[fault] > 0


@pytest.mark.only_on("sqlite")
def test_verdict_fails_without_the_rule_that_catches_a_respelled_key(journal_url):
    done, report = chaos("--journal", journal_url, "--without", "loose-likeness", "--kills", "1")
    assert done.returncode == 1
    assert report["doubled"] > 0
