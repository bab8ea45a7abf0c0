"""An agent is asked a recorded prompt again, and its side effects are compared with the recorded ones."""

import re
import time
from datetime import timedelta
from decimal import Decimal

import pytest
from pydantic import BaseModel
from replaying import LOOK, MAIL, REFUND, Shop, record, replay, said, told

from durable_agent import (
    Agent,
    InvalidInputError,
    Limits,
    ModelError,
    Reply,
    RunCancelledError,
    RunConflictError,
    RunNotFoundError,
    ToolCall,
    Usage,
    ask_user,
    run_tool_sync,
    tool,
)
from durable_agent.testing import ScriptedModel, call

pytestmark = pytest.mark.anyio
quick = pytest.mark.only_on("sqlite")


def without_ids(heard):
    return re.sub(r"'(tool_call_)?id': '\w+'", "", str(heard))


async def test_the_same_script_is_the_same_and_the_model_sees_what_it_saw(journal):
    shop, answer = Shop(), Reply("Refunded.", usage=Usage(10, 2, 0, Decimal("0.5")))
    broken = [call("nope"), call("refund", order="A"), ToolCall("mail", "{")]
    then, now = (shop.agent([LOOK, REFUND], broken, "", answer, instructions="Be kind.") for _ in range(2))
    await then.run(run_id="run", journal=journal, prompt="Help.")
    result = await now.replay(run_id="run", journal=journal)
    assert (said(result), result.output, result.recorded_output, shop.done) == ([], *["Refunded."] * 2, ["refund"])
    assert without_ids(now.model.heard) == without_ids(then.model.heard)
    assert (result.usage.input_tokens, result.recorded_usage.input_tokens, result.unrecorded_reads) == (10, 10, 0)


def test_differences_say_what_was_added_dropped_and_altered(journal):
    shop = Shop()
    record(shop.agent(call("refund", order="A", amount=40, password="hunter2"), MAIL, "done"), journal)
    altered = call("refund", order="A", amount=400, currency="USD", password="hunter3")
    result = replay(shop.agent(call("refund", order="B", amount=1), altered, "ok"), journal)
    assert said(result) == [
        'added refund: {"order": "B", "amount": 1}',
        "altered refund: amount was 40 and is 400; a secret in password differs",
        'dropped mail: {"to": "ann"}',
    ]
    assert (result.differences[1].changed, "hunter" in repr(result)) == (["amount", "password"], False)


@quick
def test_a_change_deep_in_a_long_argument_is_shown(journal):
    def book(flights: list[dict], note: str): ...

    def booking(last):
        return Shop().agent(
            call("book", flights=[{"to": "Rome"}] * 50 + [{"to": last}], note="." * 500 + last), "ok", tools=[book]
        )

    record(booking("Oslo"), journal)
    dots = "…" + "." * 30
    assert said(replay(booking("Bern"), journal)) == [
        f'altered book: flights.50.to was "Oslo" and is "Bern"; note was "{dots}Oslo" and is "{dots}Bern"'
    ]


@quick
def test_spelling_and_order_change_nothing_but_the_order_is_reported(journal):
    shop = Shop()
    record(shop.agent(REFUND, MAIL, "done"), journal)
    respelled = ToolCall("refund", '{"currency": "USD", "amount": "40.00", "order": "A"}')
    in_order, swapped = (
        replay(shop.agent(respelled, MAIL, "ok"), journal),
        replay(shop.agent(MAIL, REFUND, "ok"), journal),
    )
    assert (said(in_order), in_order.is_reordered, said(swapped), swapped.is_reordered) == ([], False, [], True)


@quick
def test_a_changed_default_is_an_altered_effect(journal):
    def refund(order: str, amount: Decimal, currency: str = "EUR", note: str = ""): ...

    shop = Shop()
    record(shop.agent(REFUND, "done"), journal)
    assert said(replay(shop.agent(REFUND, "ok", tools=[refund]), journal)) == [
        'altered refund: currency was "USD" and is "EUR"'
    ]
    spelled_out = call("refund", order="A", amount=40, currency="USD")
    assert said(replay(shop.agent(spelled_out, "ok", tools=[refund]), journal)) == []


@quick
def test_a_read_gets_the_answer_of_its_side_of_a_write(journal):
    shop = Shop()
    record(shop.agent(LOOK, REFUND, LOOK, "done"), journal)
    twice, only_after = shop.agent(LOOK, LOOK, REFUND, LOOK, "ok"), shop.agent(REFUND, LOOK, "ok")
    assert said(replay(twice, journal)) == said(replay(only_after, journal)) == []
    assert told(twice)[1:] == ["A has 0 changes", "A has 0 changes", "RF-1", "A has 1 changes"]
    assert told(only_after)[1:] == ["RF-1", "A has 1 changes"]


@quick
def test_a_poll_gets_its_answers_in_order(journal):
    answers = iter(["wait", "ready"])
    shop, poll = Shop(), tool(lambda: next(answers), name="poll", side_effect=False)
    record(shop.agent(call("poll"), call("poll"), "done", tools=[poll]), journal)
    replay(now := shop.agent(*[call("poll")] * 3, "ok", tools=[poll]), journal)
    assert told(now)[1:] == ["wait", "ready", "ready"]


@quick
def test_a_read_with_no_recording_is_told_so_and_counted(journal):
    shop = Shop()
    record(shop.agent(REFUND, "done"), journal)
    result = replay(now := shop.agent(LOOK, REFUND, "ok"), journal)
    assert (said(result), result.unrecorded_reads, "no result is recorded" in told(now)[1]) == ([], 1, True)


@quick
@pytest.mark.parametrize(("idempotency", "added"), [("args", 0), (None, 1), ("call", 1)])
def test_a_repeat_is_added_unless_the_engine_would_reuse_the_first(journal, idempotency, added):
    shop = Shop(idempotency=idempotency)
    record(shop.agent(REFUND, "done"), journal)
    assert [each.kind for each in replay(shop.agent(REFUND, REFUND, "ok"), journal).differences] == ["added"] * added


@quick
def test_a_recorded_duplicate_need_not_be_asked_for_and_counts_once_it_would_run(journal):
    shop = Shop(idempotency="args")
    record(shop.agent(REFUND, REFUND, "done"), journal)
    assert said(replay(shop.agent(REFUND, "ok"), journal)) == []
    [doubled] = replay(Shop(idempotency="call").agent(REFUND, REFUND, "ok"), journal).differences
    assert doubled.kind == "added"


@quick
def test_a_tool_that_is_gone_or_has_changed_its_kind(journal):
    shop = Shop()
    record(shop.agent(LOOK, MAIL, "done"), journal)
    assert said(replay(shop.agent(LOOK, MAIL, "ok", tools=[]), journal)) == ['dropped mail: {"to": "ann"}']
    swapped = [tool(shop.look.function), tool(shop.mail.function, side_effect=False)]
    assert said(replay(shop.agent(LOOK, MAIL, "ok", tools=swapped), journal)) == [
        'added look: {"order": "A"}',
        'dropped mail: {"to": "ann"}',
    ]


@quick
def test_a_call_that_was_refused_and_would_now_run_is_added(journal):
    shop = Shop()
    record(shop.agent(MAIL, "done", tools=[]), journal)
    assert said(replay(shop.agent(MAIL, "ok"), journal)) == ['added mail: {"to": "ann"}']


@pytest.mark.parametrize("answer", [{"decision": "deny"}, {"decision": "approve", "args": {"order": "A", "amount": 5}}])
def test_a_persons_answer_is_replayed_for_the_call_as_it_was_proposed(journal, answer):
    shop = Shop(needs_approval=True)
    [question] = record(then := shop.agent(REFUND, "done"), journal)
    journal.resolve(question.id, **answer)
    record(then, journal)
    assert (said(replay(now := shop.agent(REFUND, "ok"), journal)), told(now)) == ([], told(then))
    edit = " (a person had edited the recorded call: amount to 5)" * ("args" in answer)
    assert said(replay(shop.agent("ok"), journal)) == ['dropped refund: {"order": "A", "amount": 40}' + edit]
    as_edited = replay(shop.agent(call("refund", order="A", amount=5), "ok"), journal)
    assert said(as_edited) == ["altered refund: amount was 40 and is 5" + edit]
    assert as_edited.differences[0].edited_args == answer.get("args")


@quick
def test_an_abandoned_call_and_a_question_get_their_recorded_answers(journal):
    def mail(to: str):
        raise TimeoutError

    shop = Shop()
    then, now = (shop.agent(MAIL, call("ask_user", question="Why?"), "ok", tools=[mail, ask_user]) for _ in range(2))
    journal.resolve(record(then, journal)[0].id, "abandon")
    journal.resolve(record(then, journal)[0].id, "answer", result="Broken.")
    record(then, journal)
    assert (said(replay(now, journal)), told(now), "Broken." in told(now)[-1]) == ([], told(then), True)


def test_a_message_comes_where_it_came_and_stops_what_it_stopped(journal):
    shop = Shop(needs_approval=True)
    then, now = (shop.agent(REFUND, MAIL, "done") for _ in range(2))
    record(then, journal)
    journal.send("run", "No, only write to me.")
    record(then, journal)
    assert (said(replay(now, journal)), told(now)) == ([], told(then))
    assert said(replay(shop.agent("Anything else?", MAIL, "ok"), journal)) == []
    assert said(replay(shop.agent(REFUND, REFUND, MAIL, "ok"), journal)) == [
        'added refund: {"order": "A", "amount": 40}'
    ]


def test_the_thread_is_as_it_was_then(journal):
    shop = Shop(needs_approval=True)
    first = shop.agent(MAIL, REFUND, "Refunded.")
    [question] = record(first, journal, "first", thread_id="chat")
    record(then := shop.agent("It waits."), journal, thread_id="chat")
    time.sleep(0.002)  # The journal's clock counts milliseconds.
    journal.resolve(question.id, "deny")
    record(first, journal, "first")
    record(shop.agent("Later."), journal, "third", thread_id="chat")
    replay(now := shop.agent("ok"), journal)
    assert (now.model.heard, "waits for a person" in str(now.model.heard)) == (then.model.heard, True)


def test_an_effect_that_was_undone_later_still_stood_then_and_its_undo_is_no_difference(journal):
    def take_back(order: str): ...

    shop = Shop(undo=take_back)
    record(first := shop.agent(REFUND, "done"), journal, "first", thread_id="chat")
    record(then := shop.agent("Yes."), journal, thread_id="chat")
    time.sleep(0.002)
    journal.cancel("first", undo=True)
    with pytest.raises(RunCancelledError):
        record(first, journal, "first")
    replay(now := shop.agent("ok"), journal)
    undone = replay(first, journal, "first")
    assert (now.model.heard, said(undone), undone.output) == (then.model.heard, [], "done")


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_replay_ends_where_an_unfinished_record_does(journal, is_cancelled):
    shop = Shop(needs_approval=True)
    record(agent := shop.agent([REFUND, MAIL, call("refund")], call("mail", to="bob"), "done"), journal)
    if is_cancelled:
        journal.cancel("run")
    result = replay(agent, journal)
    assert (said(result), result.output, "may end early" in str(result)) == ([], None, True)


@quick
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_replay_ends_at_the_open_call_however_it_gets_there(journal, is_cancelled):
    shop, more = Shop(needs_approval=True), call("refund", order="A", amount=80)
    record(shop.agent(LOOK, REFUND, MAIL, "done"), journal)
    if is_cancelled:
        journal.cancel("run")
    for reads in ([], [LOOK], [LOOK] * 3):
        assert said(replay(shop.agent(*reads, REFUND, MAIL, "ok"), journal)) == []
        result = replay(shop.agent(*reads, more, MAIL, "ok"), journal)
        assert (said(result), result.output) == (["altered refund: amount was 40 and is 80"], None)
    assert [each.kind for each in replay(shop.agent(MAIL, "ok"), journal).differences] == ["added", "dropped"]


@quick
def test_altering_an_earlier_call_of_the_open_calls_tool_does_not_end_the_replay(journal):
    shop = Shop(needs_approval=True)

    def paying(amount):
        return shop.agent(*(call("refund", order=order, amount=amount) for order in "AB"), MAIL, "done")

    journal.resolve(record(paying(1), journal)[0].id, "approve")
    record(paying(1), journal)
    assert said(replay(paying(2), journal)) == ["altered refund: amount was 1 and is 2"] * 2


@quick
def test_a_replay_ends_at_an_open_question_that_is_reworded(journal):
    def asking(question):
        return Shop().agent(call("ask_user", question=question), MAIL, "done", tools=[ask_user, Shop().mail])

    record(asking("Why?"), journal)
    result = replay(asking("What for?"), journal)
    assert (said(result), result.output) == ([], None)


@quick
def test_a_replay_ends_at_the_altered_open_call_of_a_sub_agent(journal):
    def billing(amount):
        child = call("refund", order="A", amount=amount), MAIL, "paid"
        return boss(Shop(needs_approval=True), call("billing", prompt="Go."), "done", child=child)

    record(billing(40), journal)
    assert said(replay(billing(80), journal)) == ["altered refund in billing: amount was 40 and is 80"]


@quick
def test_a_failed_run_shows_what_new_code_does_past_the_failure(journal):
    shop = Shop()
    with pytest.raises(ModelError):
        record(shop.agent(REFUND, ModelError("down")), journal)
    result = replay(shop.agent(REFUND, MAIL, "done"), journal)
    assert (said(result), result.recorded_status) == (['added mail: {"to": "ann"}'], "failed")


@quick
@pytest.mark.parametrize("error", [ModelError("down"), RuntimeError("down")])
def test_a_model_that_fails_is_never_the_same_even_if_it_failed_then(journal, error):
    with pytest.raises(type(error)):
        record(agent := Shop().agent(REFUND, error), journal)
    result = replay(agent, journal)
    assert (result.verdict, result.differences, result.error) == ("changed", [], f"{type(error).__name__}: down")


@quick
@pytest.mark.parametrize("limits", [Limits(), Limits(max_steps=None), Limits(max_tool_calls=3)])
def test_a_model_that_never_stops_is_stopped(journal, limits):
    shop = Shop()
    record(shop.agent(LOOK, "done"), journal)
    result = replay(Agent(model=ScriptedModel(lambda _: LOOK), tools=shop.tools, limits=limits), journal)
    assert (result.verdict, result.error.startswith("LimitExceededError")) == ("changed", True)


@quick
def test_outputs_have_todays_type(journal):
    class Answer(BaseModel):
        paid: int

    shop = Shop()
    record(shop.agent('{"paid": 1}'), journal)
    result = replay(shop.agent("oops", '{"paid": 2}', output_type=Answer), journal)
    assert (result.output, result.recorded_output) == (Answer(paid=2), Answer(paid=1))


@quick
def test_todays_instructions_function_is_called_and_gets_deps(journal):
    shop = Shop()
    record(shop.agent("done"), journal, metadata={"plan": "gold"}, deps="live")
    now = shop.agent("ok", instructions=lambda ctx: f"{ctx.metadata['plan']} {ctx.deps}")
    with pytest.raises(InvalidInputError, match="had deps"):
        replay(now, journal)
    replay(now, journal, deps="stand-in")
    assert now.model.heard[0][0] == {"role": "system", "content": "gold stand-in"}


def boss(shop, *script, child, name="billing"):
    return shop.agent(*script, tools=[shop.agent(*child, name=name).as_tool()])


def test_a_sub_agent_is_replayed_also_when_it_is_reworded_or_renamed(journal):
    shop, child = Shop(), (LOOK, REFUND, Reply("paid", usage=Usage(7)))
    record(boss(shop, call("billing", prompt="Refund A."), "done", child=child), journal)
    reworded = replay(boss(shop, call("billing", prompt="Pay A back."), "ok", child=child), journal)
    assert (said(reworded), reworded.unrecorded_reads, reworded.usage.input_tokens) == ([], 0, 7)
    assert said(replay(boss(shop, call("money", prompt="Go."), "ok", child=child, name="money"), journal)) == []
    more = call("refund", order="A", amount=41), "paid"
    assert said(replay(boss(shop, call("billing", prompt="Go."), "ok", child=more), journal)) == [
        "altered refund in billing: amount was 40 and is 41"
    ]
    assert said(replay(boss(shop, "ok", child=child), journal)) == [
        'dropped refund in billing: {"order": "A", "amount": 40}'
    ]
    assert said(replay(shop.agent(*child), journal, journal.tree("run")[1].run.run_id)) == []


@quick
def test_work_may_be_shared_out_otherwise_among_the_runs_of_a_sub_agent(journal):
    shop = Shop()

    def mail_each(request):
        return "sent" if request.step else [call("mail", to=to) for to in request.messages[0]["content"].split()]

    tools = [Agent(name="mailer", model=ScriptedModel(mail_each), tools=shop.tools).as_tool()]
    record(shop.agent(call("mailer", prompt="ann"), call("mailer", prompt="bob"), "done", tools=tools), journal)
    assert said(replay(shop.agent(call("mailer", prompt="bob ann"), "ok", tools=tools), journal)) == []


@quick
def test_a_sub_agent_that_a_message_stopped_stops_there_again(journal):
    shop = Shop(needs_approval=True)
    then, now = (boss(shop, call("billing", prompt="Go."), "done", child=(REFUND, MAIL, "paid")) for _ in range(2))
    record(then, journal)
    assert said(replay(now, journal)) == []
    journal.send("run", "Stop.")
    record(then, journal)
    assert (said(replay(now, journal)), told(now)) == ([], told(then))


def test_a_fork_is_replayed_with_the_thread_of_its_original(journal):
    shop = Shop()
    record(shop.agent("Hello."), journal, "first", thread_id="chat")
    record(shop.agent(REFUND, "done"), journal, thread_id="chat")
    journal.fork("run", 3, "fork")
    record(then := shop.agent(REFUND, MAIL, "done"), journal, "fork")
    assert (said(replay(now := shop.agent(REFUND, MAIL, "ok"), journal, "fork")), told(now)) == ([], told(then))


def test_what_cannot_be_replayed_is_refused_with_the_reason(journal):
    shop = Shop()
    agent = shop.agent("done")
    for run_id in ("pruned", "erased", "after"):
        record(agent, journal, run_id, thread_id="chat", tenant="acme")
        if run_id == "pruned":
            journal.prune(older_than=timedelta(0))
    assert said(replay(agent, journal, "after", tenant="acme")) == []  # It never saw the pruned run.
    journal.erase(run_id="erased")
    run_tool_sync(shop.mail, {"to": "ann"}, run_id="call", journal=journal)
    reasons = {"pruned": "it has been pruned", "erased": "it has been erased", "after": "'erased', which it needs"}
    for run_id, reason in (reasons | {"call": "single call"}).items():
        with pytest.raises(RunConflictError, match=reason):
            replay(agent, journal, run_id)
    with pytest.raises(RunNotFoundError):
        replay(agent, journal, "after", tenant="other")
    with pytest.raises(InvalidInputError, match="no keyword 'prompt'"):
        replay(agent, journal, prompt="Help.")
