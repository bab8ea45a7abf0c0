"""`Ask` and `ask_user`: a tool's question, which a person answers."""

import asyncio
import pickle
from datetime import UTC, datetime, timedelta

import pytest
from freezegun import freeze_time
from world import PATIENCE, REFUND, Gateway, Listener, categories, run

from durable_agent import (
    Agent,
    Ask,
    DecisionError,
    InvalidInputError,
    RunPausedError,
    StepFailedError,
    Worker,
    ask_user,
    tool,
    workflow,
)
from durable_agent.testing import ScriptedModel, call, crash_everywhere

WHICH = call("ask_user", question="Which order?")


def question_of(journal, tools=(ask_user,), *replies):
    with pytest.raises(RunPausedError) as raised:
        run(journal, tools, *replies or [WHICH])
    assert type(raised.value) is RunPausedError
    [question] = raised.value.pending
    return question


def test_model_reads_the_answer_to_its_question(journal):
    question, model = question_of(journal), Listener([WHICH, "done"])
    assert (question.reason, question.detail, journal.waits()) == ("input", "Which order?", [])
    assert question_of(journal) == question
    assert journal.timeline("run")[-1].status == "waiting"

    journal.resolve(question.id, "answer", result="The blue one.")

    assert journal.run("run").is_due
    assert (run(journal, [ask_user], model=model).calls[0].result, model.heard()) == (
        "The blue one.",
        ["The blue one."],
    )


def test_effect_in_the_same_reply_does_not_run_whatever_the_answer(journal):
    gateway = Gateway()
    script = [ask_user, gateway.refund_tool()], [WHICH, REFUND]
    journal.resolve(question_of(journal, *script).id, "answer", result="None of them. STOP.")

    assert (categories(run(journal, *script)), gateway.ledger) == (["ok", "not-run"], [])


def test_two_questions_in_one_reply_are_both_asked(journal):
    with pytest.raises(RunPausedError) as raised:
        run(journal, [ask_user], [WHICH, call("ask_user", question="Why?")])

    assert sorted(question.detail for question in raised.value.pending) == ["Which order?", "Why?"]


def test_same_question_twice_gets_two_answers(journal):
    for answer in ("one", "two"):
        journal.resolve(question_of(journal, [ask_user], WHICH, WHICH).id, "answer", result=answer)

    assert [outcome.result for outcome in run(journal, [ask_user], WHICH, WHICH).calls] == ["one", "two"]


def test_tool_with_an_effect_asks_without_running_again(journal):
    sent = []

    @tool
    def send_code():
        sent.append("sms")
        return Ask("Which code did you get?")

    script = [send_code], call("send_code")
    question_of(journal, *script)
    journal.resolve(question_of(journal, *script).id, "answer", result={"code": 0})

    assert (run(journal, *script).calls[0].result, sent) == ({"code": 0}, ["sms"])


def test_question_takes_only_an_answer_and_only_one(journal):
    question = question_of(journal)

    with pytest.raises(DecisionError, match="takes answer; not approve"):
        journal.resolve(question.id, "approve")
    for blank in (None, " "):
        with pytest.raises(InvalidInputError, match="the answer to the question"):
            journal.resolve(question.id, "answer", result=blank)
    journal.resolve(question.id, "answer", result=False)
    journal.resolve(question.id, "answer", result=False)
    with pytest.raises(DecisionError, match="with another result"):
        journal.resolve(question.id, "answer", result=True)


def test_run_goes_on_without_an_answer_after_the_deadline(journal):
    @tool(side_effect=False)
    def confirm():
        return Ask("Sure?", deadline=timedelta(hours=1))

    question = question_of(journal, [confirm], call("confirm"))
    assert journal.run("run").due_at

    with freeze_time(datetime.now(UTC) + timedelta(hours=2), tick=True):
        with pytest.raises(DecisionError, match="took answers until"):
            journal.resolve(question.id, "answer", result="yes")
        [outcome] = run(journal, [confirm], call("confirm")).calls

    assert (outcome.category, "nobody had answered" in outcome.observation, journal.pending()) == (
        "empty-result",
        True,
        [],
    )


def test_message_ends_the_question(journal):
    question_of(journal)
    model = Listener([WHICH, "done"])

    journal.send("run", "Never mind.")

    assert (journal.pending(), categories(run(journal, [ask_user], model=model))) == ([], ["not-run"])
    assert model.heard("user")[-1] == "Never mind."


def test_tool_that_asks_while_a_message_is_unread_opens_no_question(journal):
    @tool(side_effect=False)
    def confirm():
        journal.send("run", "Never mind.")
        return Ask("Sure?")

    assert (categories(run(journal, [confirm], call("confirm"))), journal.pending()) == (["not-run"], [])


@pytest.mark.parametrize("undo", [False, True])
def test_cancel_ends_the_question(journal, undo):
    question_of(journal)

    journal.cancel("run", undo=undo)

    assert journal.pending() == []


def test_blank_question_asks_nobody(journal):
    result = run(journal, [ask_user], call("ask_user", question=" "))

    assert (categories(result), journal.pending()) == (["permanent"], [])


def test_workflow_gets_the_answer_or_a_failed_step(journal):
    @tool(side_effect=False)
    def hurry() -> Ask:
        return Ask("Now?", deadline=0)

    @workflow
    async def job(flow):
        with pytest.raises(StepFailedError):
            await flow.call("hurry", hurry)
        return await flow.call("which", ask_user, "Which order?")

    with pytest.raises(RunPausedError) as raised:
        job.run_sync(run_id="run", journal=journal)
    [question] = pickle.loads(pickle.dumps(raised.value)).pending
    journal.resolve(question.id, "answer", result=["A"])

    assert job.run_sync(run_id="run", journal=journal).output == ["A"]


@pytest.mark.anyio
async def test_worker_continues_a_run_whose_sub_agent_is_answered(journal):
    clerk = Agent(name="clerk", model=ScriptedModel([WHICH, "asked"]), tools=[ask_user])
    agent = Agent(name="desk", model=ScriptedModel([call("clerk", prompt="Ask."), "done"]), tools=[clerk.as_tool()])
    async with asyncio.timeout(PATIENCE), Worker(journal, [agent]) as worker:
        await worker.start(run_id="run", prompt="Help.")
        with pytest.raises(RunPausedError) as raised:
            await worker.result("run")
        await worker.resolve(raised.value.pending[0].id, "answer", result="A")

        assert (await worker.result("run")).output == "done"


def test_question_is_answered_once_wherever_the_run_is_killed():
    agent = Agent(model=ScriptedModel([WHICH, "done"]), tools=[ask_user])

    def check(point):
        return point.completed and len(point.answered) == 1 and point.result.calls[0].result == "A"

    answer = {"decision": "answer", "result": "A"}
    report = crash_everywhere(agent, prompt="Help.", reset=lambda: None, check=check, answer=lambda question: answer)

    assert len(report.points) > 5
