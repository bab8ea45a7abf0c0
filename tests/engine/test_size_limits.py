"""Each stated limit admits its own value and refuses the next."""

import pytest
from world import REFUND, Gateway, Listener, categories, run

from durable_agent import InvalidInputError, ModelError, ToolCall, tool
from durable_agent.testing import call


def nested(depth):
    value = 1
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("keyword", "make", "limit"),
    [
        ("run_id", "x".__mul__, 1000),
        ("run_id", "é".__mul__, 500),
        ("thread_id", "x".__mul__, 1000),
        ("tenant", "x".__mul__, 1000),
        ("prompt", "x".__mul__, 10_000_000),
        ("instructions", "x".__mul__, 10_000_000),
        ("metadata", lambda size: {"a": "x" * (size - 8)}, 1_000_000),
        ("metadata", nested, 100),
    ],
)
def test_input_past_a_limit_is_refused_before_anything_is_written(journal, keyword, make, limit):
    with pytest.raises(InvalidInputError, match=f"^{keyword} .*(limit is|at most) 1") as raised:
        run(journal, **{keyword: make(limit + 1)})
    assert len(str(raised.value)) < 300
    assert journal.runs() == []
    assert run(journal, **{keyword: make(limit)}).output == "done"


@pytest.mark.parametrize(
    ("make", "limit", "complaint"),
    [(lambda size: {"a": "x" * (size - 8)}, 1_000_000, "limit is 1,000,000"), (nested, 100, "100 levels")],
)
def test_arguments_past_a_limit_are_fed_back_and_nothing_runs(journal, make, limit, complaint):
    stored = []

    def store(a: dict | str) -> None:
        stored.append({"a": a})

    result = run(journal, [store], call("store", **make(limit + 1)), call("store", **make(limit)))
    assert categories(result) == ["malformed", "ok"]
    assert complaint in result.calls[0].observation
    assert stored == [make(limit)]


def test_arguments_too_deep_to_parse_get_the_same_answer(journal):
    result = run(journal, [Gateway().refund_tool()], ToolCall("refund", '{"a":' + "[" * 400_000))
    assert "100 levels" in result.calls[0].observation


def test_reply_with_too_many_calls_runs_none_and_the_run_can_continue(journal):
    gateway = Gateway()
    with pytest.raises(ModelError, match="1,001 tool calls"):
        run(journal, [gateway.refund_tool()], [REFUND] * 1001)
    assert gateway.total == 0
    assert len(run(journal, [gateway.refund_tool()], [REFUND] + [call("nope")] * 999).calls) == 1000
    assert gateway.total == 80


def test_endless_reply_is_refused(journal):
    with pytest.raises(ModelError, match="10,000,001 characters"):
        run(journal, [], "x" * 10_000_001)


@pytest.mark.parametrize("wrap", [str, lambda text: {"report": text}])
def test_oversized_result_of_a_side_effect_is_recorded_as_done(journal, wrap):
    effects = []

    @tool(idempotency="args")
    def export():
        effects.append(1)
        return wrap("start" + "x" * 11_000_000 + "end")

    model = Listener([call("export"), call("export"), "done"])
    result = run(journal, [export], model=model)
    assert (categories(result), effects, journal.pending()) == (["ok", "ok"], [1], [])
    kept = result.calls[0].result
    assert len(kept) < 10_000_100
    assert all(part in kept for part in ("start", "[excerpt: ", "end"))
    assert len(model.heard()[0]) < 21_000
    assert run(journal) == result
