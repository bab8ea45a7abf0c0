"""A journal that the released guards really wrote goes on keeping its promises."""

import pytest
from frameworks import Chat
from released import written_by_the_release
from released_guards import AGENTS, CALLS, keywords, tool_named
from test_guard_repeats import asks
from test_guards import question_of

from durable_agent import Journal

pytestmark = [
    pytest.mark.plain_journal,
    pytest.mark.parametrize("agent", AGENTS),
    pytest.mark.parametrize("name", CALLS),
]
RESPELLED = {"charge": CALLS["charge"] | {"amount": "80.00"}, "ship": {"parcel": {"to": "Ann", "weight": "2.0"}}}


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    left = written_by_the_release(str(folder / "runs.db"), folder, "released_guards.py")
    return folder / "runs.db", left  # The first guarded call finds it in the old format.


@pytest.fixture
def story(upgraded, agent, name):
    def told(which):
        given = keywords(upgraded[0], agent, name, which)
        keys, messages = upgraded[1][given["tenant"]]
        return tool_named(name, keys), given, keys, messages

    return told


def answer(given, question, decision):
    with Journal(given["journal"]) as journal:
        journal.resolve(question.id, decision)


def test_a_finished_call_is_replayed_unless_the_history_shows_it(agent, name, story):
    tool, given, keys, messages = story("done")
    assert [agent(tool, args, given) for args in (CALLS[name], RESPELLED[name])] == ["receipt 1"] * 2
    chat = Chat((name, CALLS[name]))
    chat.messages = messages
    answer(given, asks(agent, tool, chat, given), "deny")
    if name == "charge":
        assert asks(agent, tool, CALLS[name] | {"note": "The box was torn."}, given).reason == "repeat"
    assert len(keys) == 1


def test_a_doubt_keeps_its_question_and_its_provider_key(agent, name, story):
    tool, given, keys, _ = story("doubt")
    question = question_of(agent, tool, RESPELLED[name], given)
    assert [question.idempotency_key] == keys
    answer(given, question, "retry")
    assert [agent(tool, CALLS[name], given) for _ in range(2)] == ["receipt 2"] * 2
    assert keys == [question.idempotency_key] * 2


@pytest.mark.parametrize("which", ["asked", "approved"])
def test_an_approval_is_asked_for_once(agent, name, story, which):
    tool, given, keys, _ = story(which)
    if which == "asked":
        with Journal(given["journal"]) as journal:
            [question] = journal.pending(tenant=given["tenant"])
        assert asks(agent, tool, CALLS[name], given).id == question.id
        answer(given, question, "approve")
    assert ([agent(tool, CALLS[name], given) for _ in range(2)], len(keys)) == (["receipt 1"] * 2, 1)


@pytest.mark.parametrize("which", ["pruned", "erased"])
def test_a_call_whose_run_is_gone_still_stops_its_repeat(agent, name, story, which):
    tool, given, keys, _ = story(which)
    assert (asks(agent, tool, CALLS[name], given).reason, len(keys)) == ("repeat", 1)


def test_a_released_call_runs_once_more_under_a_new_key(agent, name, story):
    tool, given, keys, _ = story("released")
    assert ([agent(tool, CALLS[name], given) for _ in range(2)], len(set(keys))) == (["receipt 2"] * 2, 2)
