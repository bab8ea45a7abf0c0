"""Only the model's answer completes a run."""

import json
from typing import Any, Literal

import pytest
from provider import Provider, says, tool_call
from pydantic import BaseModel
from world import REFUND, Gateway, Listener, run

from durable_agent import ModelError, OpenAIChat

pytestmark = pytest.mark.only_on("sqlite")  # The database has no bearing on the reading of replies.

DRAFT = '```json\n{"approve": true}\n```'
FINAL = '{"approve": false}'
CALL = '{"name": "refund", "arguments": {"order_id": "A", "amount": 80}}'


class Verdict(BaseModel):
    approve: bool


@pytest.mark.parametrize(
    "reply",
    [
        f"<think>\n{DRAFT}\nNo, it is too late.</think>\n{FINAL}",
        f"<think>\n{DRAFT}\n</think>\n```json\n{FINAL}\n```",
        f"<think></think>{FINAL}",
        f"\n<think>\n\n</think>\n\n{FINAL}",
        f'A 5" screen.\n{DRAFT}\n</think>\n{FINAL}',
        f'<Thinking>He said "no.\n{DRAFT}</Thinking><think>Again.</think>{FINAL}',
        f"[THINK]\n{DRAFT}\n[/THINK]{FINAL}",
        f"{FINAL}\n<think>\n{DRAFT}\n</think>",
    ],
)
def test_draft_in_the_thinking_is_not_the_answer(journal, reply):
    result = run(journal, model=Listener([reply]), output_type=Verdict)
    assert result.output == Verdict(approve=False)
    assert run(journal, output_type=Verdict) == result


@pytest.mark.parametrize(
    "reply", [f"<think>\n{DRAFT}", f"<think>\n{DRAFT}\n</think>", f"First:\n{DRAFT}\nBut on reflection {FINAL}"]
)
def test_draft_with_no_clear_answer_is_asked_for_again(journal, reply):
    assert run(journal, [], reply, FINAL, output_type=Verdict).output == Verdict(approve=False)


@pytest.mark.parametrize(
    ("kind", "reply", "value"),
    [
        (bool, "<think>\n```json\ntrue\n```\n</think>false", False),
        (Literal["yes", "no"], "<think>yes</think> no", "no"),
        (list[str], '["<think>a</think>", "</think>"]', ["<think>a</think>", "</think>"]),
        (list[str], '<think>Hm.</think>```json\n["\\"<think>"]\n```', ['"<think>']),
        (list[int], "As asked [1]. Count: 2\n```json\n[3, 4]\n```", [3, 4]),
    ],
)
def test_only_the_thinking_is_taken_out(journal, kind, reply, value):
    assert run(journal, model=Listener([reply]), output_type=kind).output == value


@pytest.mark.parametrize(
    "reply",
    [
        "",
        " \n",
        "<think>I should refund.</think>\n",
        "<think>I should",
        "I should refund.\n</think>",
        "[No reply yet.]",
        CALL,
        CALL[:-2],
        f"{CALL}\n{CALL}",
        f"[{CALL}]",
        f"```json\n{CALL}\n```",
        CALL.replace("arguments", "parameters").replace("refund", "functions.refund"),
        json.dumps({"tool_calls": [tool_call("refund")]}),
        f"<tool_call>\n{CALL}\n</tool_call>",
        f"<tool_call>{CALL}",
        f"<think>Yes.</think>I will refund it.\n<tool_call>{CALL}</tool_call>",
        "<tool_call><function=refund><parameter=order_id>A</parameter></function></tool_call>",
        '[TOOL_CALLS]refund[ARGS]{"order_id": "A"}',
        f"<|python_tag|>{CALL}",
        'refund(order_id="A", amount=80)',
    ],
)
def test_empty_reply_or_call_written_as_text_is_asked_for_again(journal, reply):
    gateway = Gateway()
    result = run(journal, [gateway.refund_tool()], reply, REFUND)
    assert (result.output, gateway.total) == ("done", 80)


@pytest.mark.parametrize(
    "reply",
    [
        "refund",
        "refund (see below)",
        '{"name": "Ada", "arguments": {}}',
        '{"name": "refund", "description": "Money back."}',
        f"Send {CALL} to the API.",
        f"<tool_call>{CALL}</tool_call> is how Qwen writes a call.",
        "Qwen writes </think> before its answer.",
        "<think>Hm.</think>Hello.",
        "[]",
    ],
)
def test_text_that_only_resembles_one_is_the_answer(journal, reply):
    assert run(journal, [Gateway().refund_tool()], reply).output == reply


def test_call_is_an_answer_only_to_a_type_that_describes_one(journal):
    class Plan(BaseModel):
        name: str
        arguments: dict[str, Any]

    class Person(BaseModel):
        name: str

    tools, script = [Gateway().refund_tool()], (CALL, '{"name": "Ada"}')
    assert run(journal, tools, *script, output_type=Plan).output.name == "refund"
    assert run(journal, tools, *script, run_id="other", output_type=Person).output.name == "Ada"


def test_model_that_never_answers_fails_the_run_and_a_resume_has_more_tries(journal):
    gateway = Gateway()
    with Provider(says(None), says(CALL), says(""), says(CALL), says("Sorry.")) as provider:
        settings = {"model": OpenAIChat("m", base_url=provider.url), "tools": [gateway.refund_tool()]}
        with pytest.raises(ModelError, match=r"last 3 answers.*empty"):
            run(journal, **settings)
        assert (len(provider.requests), journal.run("run").status) == (3, "failed")
        assert run(journal, **settings).output == "Sorry."
    assert "nothing was run" in provider.requests[-1].body["messages"][-1]["content"]
    assert gateway.ledger == []
