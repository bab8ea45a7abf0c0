"""A journal that the released commit really wrote, on either database, goes on keeping its promises."""

import json
from contextlib import suppress

import pytest
from released import KINDS, PLAIN, TYPES, plain_tools, typed_call, unsure_tools, written_by_the_release
from spellings import SAME
from world import BY_ORDER, REFUND, Gateway, asked, blocked, run

from durable_agent import ApprovalRequiredError, Done, Journal, new_key, run_tool_sync
from durable_agent.testing import call

pytestmark = pytest.mark.plain_journal


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def upgraded(request, tmp_path_factory):
    """One journal for all tests, each of which has runs of its own in it. With --encrypted it is converted first."""
    folder = tmp_path_factory.mktemp("released")
    on_sqlite = request.param == "sqlite"
    url = str(folder / "runs.db") if on_sqlite else f"{request.getfixturevalue('postgres').url}?schema=released"
    keys = written_by_the_release(url, folder)
    with Journal(url) as journal:
        assert journal.migrate() == ("0001", "0002")
    if key := new_key() if request.config.getoption("encrypted") else None:
        Journal.encrypt(url, key=key)
    with Journal(url, key=key) as journal:
        yield journal, keys


@pytest.mark.parametrize("kind", KINDS)
def test_every_stored_key_stops_its_repeats_whatever_its_type(upgraded, kind):
    journal, done = upgraded[0], []
    for case, (_, spellings) in TYPES.items():
        for n, spelling in enumerate(spellings if case[:-4] in SAME and case.endswith("(0)") else spellings[:1]):
            if kind == "key":
                spelling = json.dumps(json.loads(spelling) | {"b": 9})  # Only the key can find it.
            with suppress(ApprovalRequiredError):
                typed_call(journal, done, case, kind, spelling, n)
                continue
            journal.cancel(f"{case}/{kind}/{n}")  # While it is open, any later call of its thread would ask.
    assert done == []


@pytest.mark.parametrize("removal", ["kept", "pruned", "erased"])
def test_plain_keys_are_reused_also_after_pruning_and_erasing(upgraded, removal):
    journal, done = upgraded[0], []
    respelled = dict(reversed(PLAIN.items()))
    default, *declared = [call(each.name, **respelled) for each in plain_tools(done)]
    where = {"tenant": removal, "thread_id": "chat"}
    result = run(journal, plain_tools(done), *declared, run_id=f"{removal}/again", **where)
    assert [(outcome.category, outcome.duplicate_of.run_id) for outcome in result.calls] == [("ok", removal)] * 4
    assert asked(journal, plain_tools(done), default, run_id=f"{removal}/asks", **where).reason == "repeat"
    assert done == []


@pytest.mark.parametrize(
    "later", [call("pay", amount=5, currency="EUR"), call("update", patch={"email": None})], ids=["default", "patch"]
)
def test_different_call_that_format_1_gave_the_same_key_asks(upgraded, later):
    journal, done = upgraded[0], []
    journal.resolve(asked(journal, unsure_tools(done, "EUR"), later, run_id=later.name).id, "approve")
    run(journal, unsure_tools(done, "EUR"), later, run_id=later.name)
    assert len(done) == 1


@pytest.mark.parametrize("name", ["retry", "resend", "recover", "second"])
def test_open_doubt_keeps_its_provider_key(upgraded, name):
    (journal, keys), gateway = upgraded, Gateway()

    def recover(args, ctx):
        gateway.keys.append(ctx.idempotency_key)
        return Done()

    options = {"retry": {}, "resend": {"retry_safe": True}, "recover": {"recover": recover}, "second": BY_ORDER}[name]
    tools, run_id = [gateway.refund_tool(**options)], "another" if name == "second" else name
    if name in ("retry", "second"):
        question = blocked(journal, tools, REFUND, run_id=run_id, thread_id=name)
        assert (question.run_id, question.idempotency_key) == (name, keys[name])
        journal.resolve(question.id, "retry")
    run(journal, tools, REFUND, run_id=run_id, thread_id=name)
    assert gateway.keys == [keys[name]]


def test_open_repeat_keeps_its_evidence_and_takes_its_answer(upgraded):
    journal, gateway = upgraded[0], Gateway()
    [question] = journal.pending("repeat")
    assert journal.evidence(question.id).earlier.seq == 3
    journal.resolve(question.id, "approve")
    run(journal, [gateway.refund_tool()], REFUND, REFUND, run_id="repeat")
    assert gateway.total == 80


def test_undo_names_the_run_that_reused_an_old_effect(upgraded):
    journal, undone = upgraded[0], []

    def take_back(order_id: str):
        undone.append(order_id)

    journal.cancel("made", undo=True)
    question = asked(journal, [Gateway().refund_tool(undo=take_back, **BY_ORDER)], run_id="made", tenant="reuse")
    assert ("""run 'reused "it"' has been told""" in question.detail, undone) == (True, [])


def test_new_rules_apply_to_old_calls(upgraded):
    journal, gateway = upgraded[0], Gateway()
    reworded = call("refund", order_id="A", amount=80, note="The box was torn.")
    asked(journal, [gateway.refund_tool()], reworded, run_id="reworded", thread_id="lost")
    asked(journal, [gateway.refund_tool(idempotency="args")], REFUND, run_id="args again", thread_id="args")
    assert gateway.total == 0


def test_direct_call_is_replayed_in_another_spelling(upgraded):
    gateway = Gateway()
    args = {"amount": "80.00", "order_id": "A", "note": ""}
    assert run_tool_sync(gateway.refund_tool(), args, run_id="direct", journal=upgraded[0]).usable
    assert gateway.total == 0
