import json
import re
from decimal import Decimal
from pathlib import Path

import pytest
from click.testing import CliRunner
from pydantic import SecretStr
from world import BY_ORDER, REFUND, Gateway, Listener, asked, crash, die, run

from durable_agent import (
    Agent,
    Attachment,
    ContextOverflowError,
    LimitExceededError,
    Limits,
    ModelError,
    Reply,
    Usage,
    tool,
)
from durable_agent.cli import main
from durable_agent.testing import ScriptedModel, call


@tool(side_effect=False)
def read(size: int) -> str:
    return "x" * size


def size(request):
    return len(json.dumps(request.messages))


class Window(Listener):
    """Refuses a request of more than `chars`."""

    def __init__(self, script, chars):
        super().__init__(script)
        self.chars = chars

    async def complete(self, request):
        if size(request) > self.chars:
            raise ContextOverflowError("Too long.")
        return await super().complete(request)


def errands(count):
    return [[call("refund", order_id=f"O-{n}", amount=1), call("read", size=1500)] for n in range(count)]


def told(model):
    return json.dumps(model.requests[-1].messages)


@pytest.mark.parametrize("by_budget", [True, False])
def test_long_run_fits_its_window_and_every_effect_stays_in_sight(journal, by_budget):
    gateway, model = Gateway(), Window([*errands(20), "done"], 10**9 if by_budget else 12_000)
    limits = Limits(max_context_tokens=2500 if by_budget else None)
    result = run(journal, [gateway.refund_tool(), read], model=model, limits=limits)

    assert max(map(size, model.requests)) <= 12_000
    for step, request in enumerate(model.requests):
        assert set(re.findall(r"O-\d+", str(request.messages))) == {f"O-{n}" for n in range(step)}
        assert request.messages[0]["content"] == "Help."
    assert len(gateway.ledger) == 20
    assert [outcome.result for outcome in result.calls[1::2]] == ["x" * 1500] * 20
    assert len(journal.timeline("run")) == len(result.messages) == 62


def test_effects_too_many_to_list_are_counted(journal):
    refunds = [call("refund", order_id=f"O-{n}", amount=1) for n in range(60)]
    run(journal, [Gateway().refund_tool()], model=(model := Window([refunds, "done"], 1500)))
    [counted] = re.findall(r"refund: (\d+) earlier calls, each ok", told(model))
    assert int(counted) + len(set(re.findall(r"O-\d+", told(model)))) == 60


def test_duplicates_and_denials_outlive_a_compaction(journal):
    gateway = Gateway()
    run(journal, [gateway.refund_tool(**BY_ORDER)], REFUND, run_id="elsewhere")
    tools = [gateway.refund_tool(**BY_ORDER, needs_approval=True), read]
    script = [REFUND, call("refund", order_id="B", amount=1), *[call("read", size=1500)] * 8, "done"]
    model = Window(script, 6000)
    journal.resolve(asked(journal, tools, model=model).id, "deny")
    run(journal, tools, model=model)

    assert re.search(r'"A".*: done earlier .*RF-1.*\n.*"B".*: not-run', model.heard("user")[1])


def die_once_compacted(journal, folder):
    def script(request):
        if "left out to fit" in str(request.messages):
            Path(folder, "seen.json").write_text(json.dumps(request.messages))
            die()
        return errands(20)[request.step]

    run(journal, [Gateway(Path(folder, "ledger")).refund_tool(), read], model=Window(script, 9000))


def test_resume_after_sigkill_sees_the_same_compacted_history(journal_url, tmp_path):
    crash(die_once_compacted, journal_url, tmp_path)
    model = Listener(lambda request: "done")
    run(journal_url, model=model)
    assert model.requests[0].messages == json.loads((tmp_path / "seen.json").read_text())


def test_resumed_run_tells_as_much_of_its_earlier_calls_as_a_replay_and_a_later_run_do(journal):
    @tool
    def unlock(word: SecretStr) -> dict[str, bool]:
        return {"open": True}

    @tool(side_effect=False)
    def photo() -> Attachment:
        return Attachment(b"png", "image/png")

    clerk = Agent(name="clerk", model=ScriptedModel(["Filed."])).as_tool("Files a case.")
    tools = [Gateway().refund_tool(**BY_ORDER), unlock, photo, clerk, read]
    script = [REFUND, REFUND, call("unlock", word="sesame"), call("photo"), call("clerk", prompt="File it.")]
    script += [call("read", size=1500)] * 8
    with pytest.raises(ModelError):
        run(journal, tools, model=Listener([*script, ModelError("Down.")]), thread_id="chat")
    result = run(journal, tools, model=(resumed := Window([*script, "done"], 9000)), thread_id="chat")
    run(journal, run_id="next", model=(later := Listener(["ok"])), thread_id="chat", prompt="More.")

    assert [outcome.category for outcome in result.calls] == ["ok"] * len(script)
    assert result == run(journal, tools, thread_id="chat")
    assert "left out to fit" in told(resumed)
    assert later.requests[0].messages[:-2] == resumed.requests[-1].messages


def test_later_runs_of_a_thread_inherit_the_compaction(journal):
    first, second = Window([*errands(10), "done"], 9000), Listener(["ok"])
    run(journal, [Gateway().refund_tool(), read], model=first, thread_id="chat")
    run(journal, run_id="next", model=second, thread_id="chat", prompt="More.")
    assert "left out to fit" in told(first)
    assert second.requests[0].messages[:-2] == first.requests[-1].messages


def test_prompt_that_nearly_fills_the_window_does_not_wedge_the_run(journal):
    model = Window([*[call("read", size=900)] * 8, "done"], 100_000)
    assert run(journal, [read], model=model, prompt="p" * 96_000).output == "done"


def test_prompt_above_the_budget_still_lets_the_model_read_its_results(journal):
    model = Listener([*[call("read", size=100)] * 12, "done"])
    run(journal, [read], model=model, prompt="p" * 9000, limits=Limits(max_context_tokens=2000))
    assert [request.messages[-1]["content"] for request in model.requests[1:]] == ["x" * 100] * 12


def test_prompt_that_can_never_fit_costs_the_thread_no_memory(journal):
    run(journal, [read], *[call("read", size=900)] * 4, thread_id="chat")
    before = journal.messages("chat")
    big = {"run_id": "big", "thread_id": "chat", "prompt": "p" * 20_000}
    with pytest.raises(ContextOverflowError, match="larger one"):
        run(journal, model=Window(["ok"], 10_000), **big)

    run(journal, model=(larger := Listener(["ok"])), **big)
    assert larger.requests[0].messages[:-1] == before


def test_budget_holds_across_the_runs_of_a_thread_whose_text_is_dense_in_tokens(journal):
    def script(request):
        return Reply("字" * 300, usage=Usage(sum(len(message["content"]) for message in request.messages), 300))

    settings = {"thread_id": "chat", "model": ScriptedModel(script), "limits": Limits(max_context_tokens=2000)}
    used = [run(journal, run_id=f"turn-{n}", **settings).usage.input_tokens for n in range(15)]
    assert 1000 < max(used) <= 2000


def test_huge_result_is_journaled_whole_and_sent_as_a_marked_excerpt(journal):
    model = Listener([[call("read", size=700_000), call("read", size=20_000)], "done"])
    assert run(journal, [read], model=model).calls[0].result == "x" * 700_000
    huge, whole = model.heard()
    assert len(huge) < 20_100
    assert "680000 of 700000 characters are left out" in huge
    assert whole == "x" * 20_000


def priced(*costs):
    usages = [Usage(1000, 20, 400, cost and Decimal(cost)) for cost in costs]
    return [*(Reply(None, [call("read", size=1)], usage) for usage in usages[:-1]), Reply("[1]", usage=usages[-1])]


@pytest.mark.parametrize(
    ("low", "high"), [({"max_cost": 0.2}, {"max_cost": 1}), ({"max_tokens": 2040}, {"max_tokens": 2041})]
)
def test_limit_stops_a_run_before_the_next_model_call_and_a_higher_one_continues_it(journal, low, high):
    model = Listener(priced("0.1", "0.1", "0.1"))
    for _ in range(2):
        with pytest.raises(LimitExceededError, match=next(iter(low))):
            run(journal, [read], model=model, limits=Limits(**low))
        assert len(model.requests) == 2
    result = run(journal, [read], model=model, limits=Limits(**high))
    assert result.usage == run(journal).usage == Usage(3000, 60, 1200, Decimal("0.3"))


def test_unknown_price_stays_unknown_and_cannot_slip_past_a_limit(journal):
    with pytest.raises(LimitExceededError, match="not known"):
        run(journal, [read], *priced(None, "0.1"), limits=Limits(max_cost=5))
    assert run(journal, [read], *priced(None, "0.1")).usage.cost is None
    assert [entry.usage.cost for entry in journal.timeline("run") if entry.usage] == [None, Decimal("0.1")]


@pytest.mark.parametrize(("first", "shown", "total"), [("0.0000001", "$0.25", "0.2500001"), (None, "unknown", None)])
def test_show_gives_usage_and_cost(journal_url, first, shown, total):
    run(journal_url, [read], *priced(first, "0.25"))
    command = ["show", "run", "--journal", journal_url]
    text = CliRunner().invoke(main, command).stdout
    assert f"tokens   2,000 in (800 cached), 40 out\ncost     {shown}\n" in text
    assert re.search(r"\[1\]\n.*1,020 tokens, \$0.25\n", text)
    assert json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)["usage"]["cost"] == total


typed = Agent(model=ScriptedModel([call("read", size=2), '{"a": 1.10}']), tools=[read], output_type=dict[str, Decimal])


def test_resume_prints_a_trace_apart_from_its_typed_answer(journal_url):
    with pytest.raises(LimitExceededError):
        run(journal_url, [read], call("read", size=2), limits=Limits(max_steps=1))
    command = ["resume", "run", "--app", f"{__name__}:typed", "--journal", journal_url]
    done = CliRunner().invoke(main, command)
    assert Decimal(json.loads(done.stdout)["a"]) == Decimal("1.10")
    assert "Observation  (replayed) read: xx\n" in done.stderr
    assert CliRunner().invoke(main, [*command, "--quiet"]).stderr == ""
