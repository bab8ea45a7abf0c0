"""A model that re-plans, and a customer who writes again: only certainty is acted on without a person."""

import json
from datetime import timedelta
from decimal import Decimal

import pytest
from world import BY_ORDER, REFUND, Gate, Gateway, Listener, args_of, asked, blocked, categories, held_at, run

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    Done,
    LimitExceededError,
    Limits,
    ModelError,
    NotDone,
    PermanentError,
    Retry,
    SideEffectRetryBlockedError,
    Tool,
    ToolContext,
    TransientError,
    run_tool_sync,
    tool,
)
from durable_agent.testing import ScriptedModel, call

DAMAGED = call("refund", order_id="A1", amount=80, note="damaged item")
REWORDED = call("refund", order_id="a1", amount="80.00", note="Item arrived damaged.")
UNRELATED = call("refund", order_id="B2", amount=5, note="came late")
NEXT = {"run_id": "next", "thread_id": "chat"}
TRUSTING_NO_MODEL = pytest.mark.parametrize("options", [{}, {"idempotency": "args"}], ids=["default", "args"])


def in_doubt(journal, gateway, **options):
    """The refund of A1 has posted and timed out. Returns the tools and the question."""
    tools = [gateway.refund_tool(after=[TimeoutError()], **options)]
    return tools, blocked(journal, tools, DAMAGED, thread_id="chat")


@TRUSTING_NO_MODEL
@pytest.mark.parametrize("later", [REWORDED, UNRELATED], ids=["reworded", "unrelated"])
def test_any_call_asks_while_the_model_sees_an_earlier_one_in_doubt(journal, options, later):
    gateway = Gateway()
    tools, _ = in_doubt(journal, gateway, **options)
    question = asked(journal, tools, later, **NEXT)
    assert (question.reason, gateway.total) == ("repeat", 80)
    assert all(part in question.detail for part in ("'damaged item'", 'note was "damaged item" and is "'))
    assert journal.evidence(question.id).earlier.args == args_of(DAMAGED)


@pytest.mark.parametrize("options", [BY_ORDER, {"idempotency": "call"}], ids=["key", "call"])
def test_tool_that_says_which_calls_are_the_same_is_believed(journal, options):
    gateway = Gateway()
    tools, _ = in_doubt(journal, gateway, **options)
    assert (categories(run(journal, tools, UNRELATED, **NEXT)), gateway.total) == (["ok"], 85)


def test_doubt_concerns_only_its_own_tool_thread_and_tenant(journal):
    gateway = Gateway()
    tools, _ = in_doubt(journal, gateway)
    run(journal, tools, REWORDED, run_id="other thread", thread_id="other")
    run(journal, tools, REWORDED, run_id="other tenant", thread_id="chat", tenant="acme")
    run(journal, [*tools, gateway.refund_tool(name="credit")], call("credit", **args_of(REWORDED)), **NEXT)
    assert len(gateway.ledger) == 4


@pytest.mark.parametrize(("decision", "asks"), [("done", True), ("retry", True), ("abandon", True), ("skip", False)])
def test_reply_is_judged_by_what_the_model_saw_when_it_wrote_it(journal, decision, asks):
    gateway = Gateway()
    tools, doubt = in_doubt(journal, gateway)
    with pytest.raises(LimitExceededError):
        run(journal, tools, REWORDED, limits=Limits(max_tool_calls=0), **NEXT)
    journal.resolve(doubt.id, decision)
    (asked if asks else run)(journal, tools, REWORDED, **NEXT)
    assert len(gateway.ledger) == 2 - asks


def test_model_that_has_seen_the_earlier_call_finish_is_trusted(journal):
    gateway = Gateway()
    tools, doubt = in_doubt(journal, gateway)
    journal.resolve(doubt.id, "done")
    assert (categories(run(journal, tools, REWORDED, **NEXT)), gateway.total) == (["ok"], 160)


@TRUSTING_NO_MODEL
@pytest.mark.parametrize("where", ["same reply", "same run", "next run", "no thread"])
def test_reworded_call_asks_after_an_abandoned_one_and_another_call_runs(journal, options, where):
    gateway = Gateway()
    tools = [gateway.refund_tool(after=[TimeoutError()], **options)]
    script = [[DAMAGED, UNRELATED, REWORDED]] if where == "same reply" else [DAMAGED, UNRELATED, REWORDED]
    thread = {} if where == "no thread" else {"thread_id": "chat"}
    journal.resolve(blocked(journal, tools, *script, **thread).id, "abandon")
    if where == "next run":
        run(journal, tools, DAMAGED, **thread)
        script, thread = script[1:], NEXT
    question = asked(journal, tools, *script, **thread)
    assert (question.reason, question.args, gateway.total) == ("repeat", args_of(REWORDED), 85)


def test_nobody_is_asked_for_ever(journal):
    gateway = Gateway()
    tools, _ = in_doubt(journal, gateway)
    third, fourth = call("refund", order_id="C3", amount=1), call("refund", order_id="A1", amount=80, note="it broke")
    script = UNRELATED, third, REWORDED, fourth
    journal.resolve(asked(journal, tools, *script, **NEXT).id, "approve")
    # Letting another order through said nothing about a second refund of this one.
    question = asked(journal, tools, *script, **NEXT)
    assert (question.args, gateway.total) == (args_of(REWORDED), 86)
    journal.resolve(question.id, "approve")
    assert categories(run(journal, tools, *script, **NEXT)) == ["ok"] * 4


def test_denial_does_not_let_the_next_wording_through(journal):
    gateway = Gateway()
    tools, _ = in_doubt(journal, gateway)
    script = REWORDED, call("refund", order_id="A1", amount=80, note="it broke")
    journal.resolve(asked(journal, tools, *script, **NEXT).id, "deny")
    assert (asked(journal, tools, *script, **NEXT).args["note"], gateway.total) == ("it broke", 80)


@pytest.mark.parametrize("second_needs_approval", [False, True])
def test_cheaper_charge_asks_while_the_first_may_still_be_approved(journal, second_needs_approval):
    gateway, least = Gateway(), 500 if second_needs_approval else 1000
    tools = [gateway.refund_tool(needs_approval=lambda args, ctx: args["amount"] > least)]
    first = asked(journal, tools, call("refund", order_id="A", amount=2000), thread_id="chat")
    model = Listener([call("refund", order_id="A", amount=900), "done"])
    second = asked(journal, tools, model=model, **NEXT)
    assert "waits for a person's answer, and may still run" in model.heard()[0]
    assert (second.reason, "amount was 2000 and is 900" in second.detail, gateway.total) == ("repeat", True, 0)
    assert ("also needs approval" in second.detail) == second_needs_approval
    journal.resolve(first.id, "deny")
    journal.resolve(second.id, "approve")
    run(journal, tools, model=model, **NEXT)
    assert (gateway.total, journal.pending()) == (900, [])


@pytest.mark.parametrize("ending", ["denied", "cancelled"])
def test_call_that_will_never_run_asks_nothing(journal, ending):
    gateway = Gateway()
    question = asked(journal, [gateway.refund_tool(needs_approval=True)], DAMAGED, thread_id="chat")
    journal.resolve(question.id, "deny") if ending == "denied" else journal.cancel("run")
    model = Listener([REWORDED, "done"])
    run(journal, [gateway.refund_tool()], model=model, **NEXT)
    assert ("may still run" not in model.heard()[0], gateway.total) == (True, 80)


def test_call_that_its_run_has_not_started_yet_asks_too(journal):
    gateway = Gateway()
    with pytest.raises(LimitExceededError):
        run(journal, [gateway.refund_tool()], DAMAGED, thread_id="chat", limits=Limits(max_tool_calls=0))
    assert (asked(journal, [gateway.refund_tool()], REWORDED, **NEXT).reason, gateway.total) == ("repeat", 0)


def test_identical_calls_that_are_both_approved_both_run_with_no_third_question(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(needs_approval=True)]
    for where in ({"thread_id": "chat"}, NEXT):
        asked(journal, tools, REFUND, **where)
    for question in journal.pending():
        journal.resolve(question.id, "approve")
    for where in ({"thread_id": "chat"}, NEXT):
        run(journal, tools, REFUND, **where)
    assert gateway.total == 160


def test_retried_run_asks_about_what_a_later_run_has_done_meanwhile(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool()]
    with pytest.raises(ModelError):
        run(journal, tools, ModelError("down"), thread_id="chat")
    run(journal, tools, DAMAGED, **NEXT)
    question = asked(journal, tools, UNRELATED, REWORDED, thread_id="chat")
    assert (question.args, gateway.total) == (args_of(REWORDED), 85)


@pytest.mark.parametrize("answered_meanwhile", [False, True])
def test_new_sub_agent_asks_about_the_doubt_of_an_earlier_one(journal, answered_meanwhile):
    gateway = Gateway()
    refund = gateway.refund_tool(after=[TimeoutError()])

    def clerk(*script):
        return [Agent(name="clerk", model=ScriptedModel(script), tools=[refund]).as_tool()]

    task = call("clerk", prompt="Refund A1.")
    doubt = blocked(journal, clerk(DAMAGED), task, thread_id="chat")
    if answered_meanwhile:
        with pytest.raises(ModelError):
            run(journal, clerk(ModelError("down")), task, **NEXT)
        journal.resolve(doubt.id, "done")
    assert (asked(journal, clerk(REWORDED), task, **NEXT).reason, gateway.total) == ("repeat", 80)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("where", ["cancelled", "next run"])
def test_new_sub_agent_asks_about_what_one_that_never_answered_has_done(journal, finished, where):
    gateway = Gateway()
    refund = gateway.refund_tool(after=[None if finished else TimeoutError()])

    def clerk(*script):
        return [Agent(name="clerk", model=ScriptedModel(script), tools=[refund]).as_tool()]

    task, thread = call("clerk", prompt="Refund A1."), {} if where == "cancelled" else {"thread_id": "chat"}
    with pytest.raises(ModelError if finished else SideEffectRetryBlockedError):
        run(journal, clerk(DAMAGED, ModelError("down")), task, **thread)
    if where == "cancelled":
        journal.cancel("run~clerk.3")
    with pytest.raises(ApprovalRequiredError):
        run(journal, clerk(REWORDED), task, task, **(thread and NEXT))
    assert gateway.total == 80


def test_program_is_asked_about_rewording_a_call_that_it_left_in_doubt(journal):
    gateway = Gateway()
    refund, where = gateway.refund_tool(after=[TimeoutError()]), {"journal": journal, "thread_id": "job"}
    with pytest.raises(SideEffectRetryBlockedError):
        run_tool_sync(refund, args_of(DAMAGED), run_id="one", **where)
    assert run_tool_sync(refund, args_of(UNRELATED), run_id="two", **where).usable
    with pytest.raises(ApprovalRequiredError):
        run_tool_sync(refund, args_of(REWORDED), run_id="three", **where)
    assert gateway.total == 85


def test_args_with_no_window_reuses_in_the_run_and_asks_in_the_thread(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(idempotency="args")]
    assert run(journal, tools, REFUND, REFUND, thread_id="chat").calls[1].duplicate_of == ("run", 3)
    journal.resolve(asked(journal, tools, REFUND, REFUND, **NEXT).id, "approve")
    assert run(journal, tools, REFUND, REFUND, **NEXT).calls[1].duplicate_of == ("next", 3)
    run(journal, tools, REFUND, run_id="elsewhere", thread_id="other")
    assert len(gateway.ledger) == len(set(gateway.keys)) == 3


def test_args_with_no_window_meets_the_doubt_of_the_threads_last_run(journal):
    gateway = Gateway()
    tools, doubt = in_doubt(journal, gateway, idempotency="args")
    assert (blocked(journal, tools, DAMAGED, **NEXT).id, gateway.total) == (doubt.id, 80)


@pytest.mark.parametrize("order", ["ord-7788 ", "ORD\u20117788"])
def test_key_in_another_spelling_asks_and_then_is_its_own_key(journal, order):
    gateway = Gateway()
    tools, again = [gateway.refund_tool(**BY_ORDER)], call("refund", order_id=order, amount=5)
    run(journal, tools, call("refund", order_id="ORD-7788", amount=80))
    journal.resolve(asked(journal, tools, again, again, run_id="next").id, "approve")
    assert gateway.total == 80
    assert run(journal, tools, again, again, run_id="next").calls[1].duplicate_of == ("next", 3)
    assert gateway.total == 85


def test_spellings_that_race_for_one_key_pay_once(journal):
    gateway, gate = Gateway(), Gate()
    tools = [gateway.refund_tool(before=[gate], **BY_ORDER)]
    with held_at(gate, journal, tools, REFUND):
        assert asked(journal, tools, call("refund", order_id="a", amount=80), run_id="second").reason == "repeat"
    assert gateway.total == 80


def test_refused_call_does_not_count_as_an_earlier_one(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(before=[PermanentError("No such order.")], **BY_ORDER)]
    result = run(journal, tools, call("refund", order_id="a", amount=80), REFUND)
    assert (categories(result), gateway.total) == (["permanent", "ok"], 80)


def test_swapped_parts_of_a_key_are_another_key(journal):
    moved = []

    @tool(idempotency_key=("source", "target"), idempotency_window="run")
    def move(source: str, target: str):
        moved.append(source)

    run(journal, [move], call("move", source="A", target="B"), call("move", source="B", target="A"))
    assert moved == ["A", "B"]


@pytest.mark.parametrize("first", [{"phone": None}, {}], ids=["another null", "none"])
def test_patch_of_a_schema_tool_that_clears_a_field_is_not_taken_for_done(journal, first):
    patches, field = [], {"type": ["string", "null"], "default": None}
    schema = {"properties": {"id": {"type": "integer"}, "phone": field, "email": field}}
    update = Tool.from_schema(lambda args, ctx: patches.append(args), schema, name="update", idempotency="args")
    script = call("update", id=1, **first), call("update", id=1, email=None)
    journal.resolve(asked(journal, [update], *script).id, "approve")
    run(journal, [update], *script)
    assert patches == [args_of(each) for each in script]


def test_two_functions_under_one_name_and_key_are_not_taken_for_each_other(journal):
    cancelled, keyed = [], {"idempotency_key": "booking", "idempotency_window": "cross-run"}

    class Hotels:
        @tool(**keyed)
        def cancel(self, booking: str):
            cancelled.append("hotel")

    class Flights:
        @tool(**keyed)
        def cancel(self, booking: str):
            cancelled.append("flight")

    cancel = call("cancel", booking="B7")
    run(journal, [Hotels().cancel], cancel)
    journal.resolve(asked(journal, [Flights().cancel], cancel, run_id="flight").id, "approve")
    for run_id, desk in [("flight", Flights()), ("hotel again", Hotels()), ("flight again", Flights())]:
        run(journal, [desk.cancel], cancel, run_id=run_id)
    assert cancelled == ["hotel", "flight"]


@pytest.mark.parametrize("removal", [None, "prune", "erase"])
def test_keyed_duplicate_with_another_amount_is_not_usable(journal, removal):
    gateway = Gateway()
    refund = gateway.refund_tool(**BY_ORDER)

    def pay(run_id, amount):
        return run_tool_sync(refund, {"order_id": "A", "amount": amount}, run_id=run_id, journal=journal)

    first = pay("first", 5)
    if removal:
        journal.erase("first") if removal == "erase" else journal.prune(timedelta(0))
    more, same = pay("more", 500), pay("same", Decimal("5.00"))
    assert (more.category, more.usable, more.duplicate_of, same.usable) == (
        "not-run",
        False,
        ("first", first.seq),
        True,
    )
    assert more.result == (None if removal == "erase" else "RF-1")
    assert (more.observation.startswith("This was already done"), gateway.total) == (True, 5)


PRIVATE = call("refund", order_id="A", amount=80, note="zq-private")


def told_to_the_other_customer(journal, tools, **where):
    events, model = [], Listener([REFUND, "done"])
    result = run(journal, tools, model=model, run_id="b", thread_id="b", on_event=events.append, **where)
    return result.calls[0], repr([result, events, model.requests, journal.notes("b"), journal.timeline("b")])


@pytest.mark.parametrize("thread_id", ["a", None])
def test_duplicate_from_another_thread_learns_only_that_the_effect_is_done(journal, thread_id):
    gateway = Gateway()
    tools = [gateway.refund_tool(**BY_ORDER)]
    run(journal, tools, PRIVATE, thread_id=thread_id)
    outcome, told = told_to_the_other_customer(journal, tools)
    assert (outcome.result, "already done" in outcome.observation, gateway.total) == (None, True, 80)
    assert "zq-private" not in told
    assert "RF-1" not in told
    assert run(journal, tools, PRIVATE, run_id="same customer", thread_id=thread_id).calls[0].result == "RF-1"


def test_resend_for_another_thread_tells_it_nothing_of_that_call(journal):
    gateway, lost = Gateway(honours_keys=True), [TransientError("zq-private was lost")] * 2
    options = {"retry_safe": True, **BY_ORDER}
    blocked(journal, [gateway.refund_tool(after=lost, retry=Retry(attempts=1), **options)], PRIVATE, thread_id="a")
    _, told = told_to_the_other_customer(journal, [gateway.refund_tool(after=lost, **options)])
    assert ("zq-private" in told, "RF-1" in told, len(gateway.keys), gateway.total) == (False, False, 4, 80)


def test_operators_message_about_a_doubt_stays_in_its_thread(journal):
    tools = [Gateway().refund_tool(after=[TimeoutError()], **BY_ORDER)]
    doubt = blocked(journal, tools, PRIVATE, thread_id="a")
    blocked(journal, tools, REFUND, run_id="b", thread_id="b")
    journal.resolve(doubt.id, "abandon", message="zq-private")
    assert "zq-private" not in told_to_the_other_customer(journal, tools)[1]


def test_erasing_a_call_takes_it_out_of_the_question_that_quotes_it(journal):
    tools = [Gateway().refund_tool(**BY_ORDER)]
    run(journal, tools, PRIVATE)
    question = asked(journal, tools, call("refund", order_id="a", amount=80), run_id="next")
    assert "zq-private" in question.detail
    journal.erase("run")
    assert "zq-private" not in repr([journal.pending(), journal.evidence(question.id)])


def history(result="RF-0"):
    function = {"name": "refund", "arguments": json.dumps({"amount": "80.00", "order_id": "A"})}
    return [
        {"role": "user", "content": "Refund A."},
        {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
    ]


@pytest.mark.parametrize("options", [{}, {"idempotency": "args"}, BY_ORDER], ids=["default", "args", "key"])
@pytest.mark.parametrize("run_id", ["run", "next"])
def test_call_that_an_imported_history_shows_as_finished_asks(journal, options, run_id):
    gateway, where = Gateway(), {"run_id": run_id, "thread_id": "chat"}
    tools = [gateway.refund_tool(**options)]
    if run_id == "next":
        run(journal, tools, history=history(), thread_id="chat")
    question = asked(journal, tools, UNRELATED, REFUND, **where, **({"history": history()} if run_id == "run" else {}))
    assert (question.reason, "imported history" in question.detail, gateway.total) == ("repeat", True, 5)
    journal.resolve(question.id, "approve")
    run(journal, tools, UNRELATED, REFUND, **where)
    assert gateway.total == 85


def test_call_that_an_imported_history_shows_as_refused_runs(journal):
    gateway = Gateway()
    run(journal, [gateway.refund_tool()], REFUND, history=history("[permanent] Declined."))
    assert gateway.total == 80


@pytest.mark.parametrize("way", ["retry_safe", "recover"])
def test_another_customers_deps_are_never_used_to_settle_a_doubt(journal, way):
    used = []

    def recover(args, ctx):
        used.append(ctx.deps)
        return Done() if ctx.deps == "alice" else NotDone()

    def deploy(**options):
        def refund(order_id: str, amount: Decimal, ctx: ToolContext):
            used.append(ctx.deps)
            if ctx.attempt == 1 and ctx.deps == "alice":
                raise TimeoutError

        return [tool(refund, retry=Retry(attempts=1), settle=0, retry_safe=way == "retry_safe", **BY_ORDER, **options)]

    doubt = blocked(journal, deploy(), REFUND, thread_id="a", deps="alice")
    tools, bob = deploy(recover=recover if way == "recover" else None), {"run_id": "b", "thread_id": "b", "deps": "bob"}
    assert blocked(journal, tools, REFUND, **bob).id == doubt.id
    run(journal, tools, REFUND, thread_id="a", deps="alice")
    assert (run(journal, tools, REFUND, **bob).calls[0].duplicate_of, used) == (("run", 3), ["alice", "alice"])


def test_resend_for_another_thread_has_that_threads_context(journal):
    seen = []

    @tool(retry_safe=True, retry=Retry(attempts=1), **BY_ORDER)
    def refund(order_id: str, amount: Decimal, ctx: ToolContext):
        seen.append((ctx.run_id, ctx.thread_id, ctx.metadata))
        if len(seen) == 1:
            raise TimeoutError

    blocked(journal, [refund], REFUND, thread_id="a", metadata={"customer": "alice"})
    run(journal, [refund], REFUND, run_id="b", thread_id="b", metadata={"customer": "bob"})
    assert seen == [("run", "a", {"customer": "alice"})] * 2


def test_skipping_one_customers_call_leaves_anothers_to_run(journal):
    gateway = Gateway()
    tools, own = [gateway.refund_tool(before=[TimeoutError()], **BY_ORDER)], call("refund", order_id="A", amount=7)
    doubt = blocked(journal, tools, REFUND, thread_id="a")
    blocked(journal, tools, own, run_id="b", thread_id="b")
    journal.resolve(doubt.id, "skip")
    assert (categories(run(journal, tools, own, run_id="b", thread_id="b")), gateway.total) == (["ok"], 7)


def test_open_questions_show_the_call_that_was_paid_in_their_place(journal):
    gateway = Gateway()
    tools, calls = [gateway.refund_tool(needs_approval=True)], {"m1": DAMAGED, "m2": REWORDED, "m3": DAMAGED}
    first, second, third = (asked(journal, tools, each, run_id=name, thread_id="chat") for name, each in calls.items())
    journal.resolve(second.id, "approve")
    run(journal, tools, REWORDED, run_id="m2", thread_id="chat")
    assert "has since approved call 3 of run 'm2'" in asked(journal, tools, DAMAGED, run_id="m1").detail
    shown = [journal.evidence(question.id).earlier for question in (first, third)]
    assert [(earlier.run_id, earlier.category) for earlier in shown] == [("m2", "ok")] * 2


def test_text_in_a_script_without_spaces_can_be_reworded_too(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(after=[TimeoutError()])]
    script = [
        call("refund", order_id="A", amount=80, note=note)
        for note in ("商品が破損していました", "届いた商品が壊れていた")
    ]
    journal.resolve(blocked(journal, tools, *script).id, "abandon")
    assert (asked(journal, tools, *script).reason, gateway.total) == ("repeat", 80)


@pytest.mark.parametrize("options", [{}, BY_ORDER], ids=["default", "key"])
def test_renamed_tool_asks_about_the_doubt_of_its_old_name(journal, options):
    gateway = Gateway()
    in_doubt(journal, gateway, **options)
    script = [call("credit", **args_of(each)) for each in (UNRELATED, REWORDED)]
    question = asked(journal, [gateway.refund_tool(name="credit", **options)], *script, **NEXT)
    assert ("That call was refund(" in question.detail, gateway.total) == (True, 85)


def test_model_hears_that_the_call_whose_repeat_was_denied_is_done(journal):
    tools = [Gateway().refund_tool()]
    journal.resolve(asked(journal, tools, REFUND, REFUND).id, "deny")
    assert run(journal, tools, REFUND, REFUND).calls[1].observation.endswith("An earlier call like it was carried out.")
