"""The migration types the entries that the released commit really wrote, and works out their attempts."""

import pytest
from plain_sql import select
from released import written_by_the_release
from released_entries import stories
from world import Gateway, blocked, categories, run

from durable_agent import Journal, LimitExceededError, Limits, RunWaitingError

pytestmark = pytest.mark.plain_journal


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def upgraded_url(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    on_sqlite = request.param == "sqlite"
    url = str(folder / "runs.db") if on_sqlite else f"{request.getfixturevalue('postgres').url}?schema=released_entries"
    written_by_the_release(url, folder, "released_entries.py")
    with Journal(url) as journal:
        assert journal.migrate() == ("0001", "0002")
    return url


@pytest.fixture(scope="module")
def upgraded(upgraded_url):
    with Journal(upgraded_url) as journal:
        yield journal


@pytest.fixture
def tell(upgraded):
    """Runs a story again with this version. None of them may have an effect."""
    gateway = Gateway()
    yield lambda story, **settings: run(upgraded, *stories(gateway)[story], **{"run_id": story} | settings)
    assert gateway.ledger == []


def attempts(journal, run_id):
    return [(attempt.number, attempt.ending, attempt.after_backoff) for attempt in journal.attempts(run_id)]


def test_effects_that_had_happened_are_listed(upgraded_url):
    sql = "SELECT run_id, result FROM effects WHERE run_id IN ('original', 'duplicate', 'erased', 'waiting', 'refused')"
    listed = select(upgraded_url, f"{sql} AND finished_at > '2000' ORDER BY run_id")
    assert listed == [("erased", None), ("original", "RF-1"), ("waiting", None)]


def test_duplicate_still_names_its_original(upgraded, tell):
    [outcome] = tell("duplicate").calls
    assert (outcome.duplicate_of, outcome.result) == (("original", 3), "RF-1")
    assert (attempts(upgraded, "original"), attempts(upgraded, "duplicate")) == ([(1, "returned", False)], [])


def test_erased_call_still_stops_its_repeats_and_tells_them_that_it_is_erased(tell):
    [outcome] = tell("erased", run_id="again").calls
    assert (outcome.duplicate_of, outcome.result) == (("erased", 3), None)
    assert "have been erased" in outcome.observation


@pytest.mark.parametrize("story", ["waiting", "delegated-waiting"])
def test_waiting_call_waits_on_and_takes_its_result(upgraded, tell, story):
    with pytest.raises(RunWaitingError):
        tell(story)
    [wait] = upgraded.waits(story)
    assert upgraded.deliver(story, "parcel", "here")
    assert upgraded.run(story).is_due
    assert [outcome.result for outcome in tell(story).calls] == ["here" if story == "waiting" else "finished"]
    assert attempts(upgraded, wait.run_id) == attempts(upgraded, story) == [(1, "returned", False)]


def test_finished_sub_agent_is_still_its_calls(upgraded, tell):
    assert [outcome.result for outcome in tell("delegated").calls] == ["finished"]
    assert [entry.child_run_id for entry in upgraded.timeline("delegated") if entry.tool] == ["delegated~clerk.3"]


def test_failed_attempts_are_listed_in_order(upgraded):
    assert attempts(upgraded, "retried") == [(1, "in-doubt", False), (2, "in-doubt", True), (3, "returned", True)]
    assert attempts(upgraded, "refused") == [(1, "failed", False)]


def test_attempt_in_doubt_is_followed_by_the_next_number(upgraded):
    gateway = Gateway()
    (_, refund), tools = stories(gateway)["doubt"], [gateway.refund_tool()]
    upgraded.resolve(blocked(upgraded, tools, refund, run_id="doubt").id, "retry")
    assert (categories(run(upgraded, tools, refund, run_id="doubt")), len(gateway.ledger)) == (["ok"], 1)
    assert attempts(upgraded, "doubt") == [(1, "in-doubt", False), (2, "returned", False)]


def test_call_with_unreadable_arguments_is_still_malformed(upgraded, tell):
    upgraded.deliver("unreadable", "parcel")
    result = tell("unreadable")
    assert categories(result) == ["ok", "malformed"]
    assert "JSON" in result.calls[1].observation


@pytest.mark.parametrize("story", ["estimated", "estimated-below"])
def test_estimated_tokens_still_count_against_the_limit(upgraded, tell, story):
    upgraded.deliver(story, "parcel")
    with pytest.raises(LimitExceededError, match="estimate of 700"):
        tell(story, limits=Limits(max_tokens=500))
