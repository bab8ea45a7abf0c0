"""Finding calls and questions across runs."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from freezegun import freeze_time
from pydantic import SecretStr
from world import BY_ORDER, REFUND, Gateway, asked, blocked, run

from durable_agent import Agent, ApprovalRequiredError, InvalidInputError, NotAppliedError, RunNotFoundError, tool
from durable_agent.records import Names
from durable_agent.testing import ScriptedModel, call


@tool(side_effect=False)
def look(text: str = "") -> str:
    return "seen"


def found(journal, **filters):
    calls = journal.calls(**filters)
    assert journal.count_calls(**filters) == len(calls)
    return [entry.run_id for entry in calls]


def on_day(day):
    return datetime(2027, 1, day, tzinfo=UTC)


def test_search_is_literal_text_in_any_case_and_any_script(journal):
    texts = {
        "german": ("Große  Straße\n5", "GROSSE strasse 5"),
        "greek": ("ΟΔΥΣΣΕΑΣ", "οδυσσεας"),
        "turkish": ("İSTANBUL IŞIK", "istanbul \u0131ş\u0131k"),
        "accents": ("Cafe\u0301", " CAFÉ "),
        "wildcards": ("100%_.*", "%_.*"),
        "quotes": ('say "hi" in C:\\new', '"HI" in c:\\new'),
        "nul": ("a\0b", "A\0B"),
    }
    for name, (text, _) in texts.items():
        run(journal, [look], call("look", text=text), run_id=name)
    assert {name: found(journal, search=typed) for name, (_, typed) in texts.items()} == {n: [n] for n in texts}
    assert [found(journal, search=typed) for typed in ("g%e", "s_y", "s.y", "Help")] == [[]] * 4
    assert found(journal, search='"text": "100') == ["wildcards"]
    assert len(found(journal, search=" ")) == len(found(journal, search="SEEN")) == len(texts)


def test_search_finds_a_value_however_json_has_escaped_it(journal):
    value = 'Müller/"Söhne" 🎁'

    @tool(side_effect=False)
    def fetch(depth: int) -> object:
        body = json.dumps({"name": value}).replace("/", "\\/")
        return {"body": body} if depth else body

    run(journal, [fetch], call("fetch", depth=0), call("fetch", depth=1))
    assert found(journal, search=value.upper()) == ["run", "run"]


def test_search_finds_both_versions_of_an_edited_call_but_never_a_secret(journal):
    @tool(needs_approval=True)
    def sign_in(user: str, pin: SecretStr, password: str) -> str:
        return f"{user} used {pin.get_secret_value()} and {password}"

    asking = call("sign_in", user="proposed", pin="exact-4711", password="hünter/22")
    question = asked(journal, [sign_in], asking)
    secrets = ("exact-4711", "4711", "HÜNTER/22", "act", "unter")
    assert [journal.pending(search=typed) for typed in secrets[:3]] == [[]] * 3
    journal.resolve(question.id, "approve", args=question.args | {"user": "edited"})
    assert "4711" in run(journal, [sign_in], asking).calls[0].result
    assert [found(journal, search=typed) for typed in secrets] == [[]] * len(secrets)
    assert found(journal, search="PROPOSED") == found(journal, search="edited used") == ["run"]
    assert "4711" not in repr(journal.calls())


def test_calls_come_newest_first_in_pages_and_within_a_tenant(journal, monkeypatch):
    monkeypatch.setattr("durable_agent.journal.queries.calls._RUNS_AT_ONCE", 2)
    for name in "bca":
        run(journal, [look], [call("look"), call("look", text="x")], run_id=name, tenant="acme")
    run(journal, [look], call("look"), run_id="foreign")
    seen, before = [], None
    while page := journal.calls(search="seen", before=before, limit=3, tenant="acme"):
        seen += page
        before = page[-1].run_id, page[-1].seq
    assert seen == [entry for name in "acb" for entry in journal.timeline(name)[::-1] if entry.tool]
    assert (found(journal, tenant=None), found(journal, run_id="c")) == (["foreign"], ["c", "c"])
    assert [journal.count_calls(at_most=2), journal.count_runs(at_most=2), journal.count_runs(tenant="acme")] == [
        2,
        2,
        3,
    ]
    for foreign in ({"run_id": "foreign"}, {"before": ("foreign", 3)}):
        with pytest.raises(RunNotFoundError):
            journal.calls(tenant="acme", **foreign)


def test_call_is_dated_by_its_start_or_else_by_its_reply(journal):
    tools, replies = [Gateway().refund_tool(needs_approval=True)], (call("nope"), REFUND)
    with freeze_time(on_day(1), real_asyncio=True):
        question = asked(journal, tools, *replies)
    with freeze_time(on_day(3), real_asyncio=True):
        journal.resolve(question.id, "approve")
        run(journal, tools, *replies)
    days = [journal.calls(since=on_day(day), until=on_day(day + 1)) for day in (1, 2, 3)]
    assert [[entry.tool for entry in calls] for calls in days] == [["nope"], [], ["refund"]]


def test_every_count_of_tool_stats_leads_to_its_calls(journal):
    tools = [look, Gateway().refund_tool(before=[NotAppliedError("down")], **BY_ORDER)]
    run(journal, tools, call("look"), call("nope"), run_id="too-old")
    run(journal, tools, REFUND, call("look", text=[]), call("look", text={}), call("Refund"), run_id="first")
    run(journal, tools, REFUND, run_id="again")
    blocked(journal, [Gateway().refund_tool(after=[TimeoutError()])], call("refund", order_id="B", amount=1))
    stats = journal.tool_stats(runs=3).tools
    assert {each.tool: each.failed_attempts for each in stats} == {"refund": 2, "look": 2, "Refund": 1}
    assert found(journal, category="open") == found(journal, category="open", has_failed_attempt=True) == ["run"]
    for each in stats:
        own = {"tool": each.tool, "runs": 3}
        assert len(found(journal, **own)) == each.calls
        assert len(found(journal, **own, has_failed_attempt=True)) == each.failed_attempts
        assert len(found(journal, **own, duplicate=True)) == each.duplicates
        assert len(found(journal, **own, duplicate=False)) == each.calls - each.duplicates
        assert {name: len(found(journal, **own, category=name)) for name in each.categories} == each.categories


def test_calls_that_prune_keeps_are_found_and_erased_ones_are_not(journal):
    tools = [look, Gateway().refund_tool(**BY_ORDER)]
    run(journal, tools, call("look", text="RF-1"), REFUND)
    run(journal, tools, REFUND, run_id="duplicate")
    journal.prune(timedelta(0))
    assert found(journal, search="rf-1") == found(journal, tool="refund") == ["run"]
    journal.erase("run")
    assert found(journal) == []


def test_agents_and_tools_are_suggested_and_found_in_any_case(journal):
    tools = [look, Gateway().refund_tool(needs_approval=True)]
    billing = Agent(name="billing", model=ScriptedModel([REFUND]), tools=tools)
    with pytest.raises(ApprovalRequiredError) as raised:
        billing.run_sync(run_id="run", journal=journal, prompt="Help.", tenant="acme", thread_id="chat")
    [question] = raised.value.pending
    travel = Agent(name="travel", model=ScriptedModel([call("look"), "done"]), tools=tools)
    travel.run_sync(run_id="other", journal=journal, prompt="Help.")
    assert journal.names() == Names(["billing", "travel"], ["look", "refund"])
    assert journal.names(tenant="acme") == Names(["billing"], ["refund"])
    for typed in ({"agent": "Billing"}, {"tool": "REFUND"}, {"thread_id": "chat"}):
        assert [info.run_id for info in journal.runs(**typed)] == found(journal, **typed) == ["run"]
        assert journal.pending(**typed) == [question]
        assert journal.pending(**typed, tenant=None) == found(journal, **typed, tenant=None) == []
    assert [info.run_id for info in journal.runs(search="Billing")] == ["run"]


def test_questions_are_filtered_before_they_are_paged(journal):
    with freeze_time(on_day(1), real_asyncio=True):
        doubt = blocked(journal, [Gateway().refund_tool(after=[TimeoutError()])], REFUND)
    tools = [Gateway().refund_tool(needs_approval=True)]
    with freeze_time(on_day(2), real_asyncio=True):
        first, second = (asked(journal, tools, call("refund", order_id="Ü-1", amount=1), run_id=n) for n in "ab")
    assert journal.pending(reason="approval") == journal.pending(since=on_day(2)) == [first, second]
    assert journal.pending(search="TIMEOUT") == journal.pending(until=on_day(2)) == [doubt]
    assert journal.pending(search="ü-1", limit=1) == [first]
    assert journal.pending(search="ü-1", after=first.id) == journal.pending("b", search="ü-1") == [second]


def test_imported_history_is_shown_without_its_secrets(journal):
    def history(password):
        function = {"name": "sign_in", "arguments": f'{{"password":"{password}"}}'}
        return [
            {"role": "user", "content": "Let me in."},
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "1", "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": "1", "content": f"Used {password}."},
        ]

    run(journal, history=history("hunter22"))
    run(journal, run_id="plain")
    assert (journal.history("run"), journal.history("plain")) == (history("[redacted]"), [])
    with pytest.raises(RunNotFoundError):
        journal.history("run", tenant="other")


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize(
    "bad",
    [{"search": 7}, {"category": "failed"}, {"since": "today"}, {"before": "run"}, {"runs": 0}, {"duplicate": "no"}],
    ids=lambda bad: next(iter(bad)),
)
def test_bad_filter_is_refused_by_name(journal, bad):
    with pytest.raises(InvalidInputError, match=next(iter(bad))):
        journal.calls(**bad)
