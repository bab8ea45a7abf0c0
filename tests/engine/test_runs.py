"""Starting, resuming and replaying a run."""

import dataclasses

import pytest
from world import REFUND, Gateway, Listener, blocked, categories, run

from durable_agent import (
    Agent,
    Done,
    InvalidInputError,
    LimitExceededError,
    Limits,
    ModelError,
    Reply,
    RunConflictError,
    RunNotFoundError,
    SideEffectRetryBlockedError,
    ToolContext,
    Usage,
    run_durable,
    run_durable_sync,
    tool,
)
from durable_agent.testing import call

REFUNDS = [call("refund", order_id=order, amount=1) for order in "ABCD"]


def test_replayed_result_equals_the_first_and_executes_nothing(journal, journal_url):
    gateway = Gateway()
    refund = gateway.refund_tool(idempotency="args")
    script = [Reply("On it.", [REFUND, REFUND, call("nope")], Usage(10, 2)), Reply("Refunded.", usage=Usage(20, 3))]
    first = run(journal, [refund], *script)
    assert (first.run_id, first.output, first.usage) == ("run", "Refunded.", Usage(30, 5))
    assert [message["role"] for message in first.messages] == ["user", "assistant", *["tool"] * 3, "assistant"]
    model = Listener([])
    assert run(journal, [refund], model=model) == first
    assert run_durable_sync(run_id="run", journal=journal_url, model=model) == first
    assert (model.requests, gateway.total, journal.run("run").status) == ([], 80, "completed")


@pytest.mark.parametrize("error", [ModelError("down"), RuntimeError("bug")], ids=repr)
def test_failed_run_continues_where_it_stopped(journal, error):
    gateway = Gateway()
    broken, mended = Listener([REFUND, error]), Listener([REFUND, "done"])
    with pytest.raises(type(error)):
        run(journal, [gateway.refund_tool()], model=broken)
    assert journal.run("run").status == "failed"
    assert type(error).__name__ in journal.run("run").error
    assert run(journal, [gateway.refund_tool()], model=mended, prompt=None).output == "done"
    assert [request.messages for request in mended.requests] == [broken.requests[-1].messages]
    assert (gateway.total, journal.run("run").status, journal.run("run").error) == (80, "completed", None)


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    "change", [{"prompt": "Other."}, {"thread_id": "other"}, {"tenant": "other"}, {"tenant": None}, {"name": "other"}]
)
def test_known_id_with_other_work_is_refused_and_reveals_nothing(journal, change, finished):
    def start(script, name, **settings):
        return Agent(name=name, model=Listener(script)).run_sync(run_id="run", journal=journal, **settings)

    stored = {"prompt": "secret-prompt", "thread_id": "secret-thread", "tenant": "secret-tenant", "name": "secret-name"}
    if finished:
        start(["secret-answer"], **stored)
    else:
        with pytest.raises(ModelError):
            start([], **stored)
    before = journal.run("run"), journal.timeline("run")
    with pytest.raises(RunConflictError) as raised:
        start(["done"], **stored | change)
    assert "secret" not in str(raised.value)
    assert (journal.run("run"), journal.timeline("run")) == before


def test_unknown_id_without_a_prompt_is_not_found(journal):
    with pytest.raises(RunNotFoundError, match="run"):
        run(journal, prompt=None)
    assert journal.runs() == []
    for method in (journal.run, journal.timeline, journal.cancel):
        with pytest.raises(RunNotFoundError):
            method("run")


@pytest.mark.parametrize(
    "wrong",
    [
        {"run_id": ""},
        {"run_id": None},
        {"run_id": "a\x00b"},
        {"prompt": 7},
        {"model": None},
        {"model": object()},
        {"tools": ["refund"]},
        {"tools": [Gateway().refund_tool(), Gateway().refund_tool()]},
        {"instructions": 7},
        {"limits": {"max_steps": 1}},
        {"thread_id": ""},
        {"tenant": ""},
        {"metadata": {"at": object()}},
        {"metadata": [1]},
        {"busy_timeout": -1},
        {"journal": None},
        {"journal": ""},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_wrong_argument_is_named_before_anything_is_written(tmp_path, wrong):
    settings = {"run_id": "run", "journal": tmp_path / "new.db", "model": Listener(["done"]), "prompt": "Help."}
    with pytest.raises(InvalidInputError, match=next(iter(wrong))):
        run_durable_sync(**settings | wrong)
    assert list(tmp_path.iterdir()) == []


def test_context_carries_the_run_and_only_metadata_outlives_the_call(journal):
    seen, first_deps, second_deps = [], object(), object()

    def look(number: int, ctx: ToolContext[object]):
        seen.append((ctx.run_id, ctx.thread_id, ctx.tenant, ctx.metadata, ctx.attempt, ctx.deps))

    one, two, names = call("look", number=1), call("look", number=2), {"thread_id": "chat", "tenant": "acme"}
    with pytest.raises(ModelError):
        run(journal, [look], one, ModelError(), metadata={"user": 7}, deps=first_deps, **names)
    run(journal, [look], one, two, deps=second_deps, **names)
    assert seen == [("run", "chat", "acme", {"user": 7}, 1, deps) for deps in (first_deps, second_deps)]
    assert journal.run("run").metadata == {"user": 7}


@pytest.mark.anyio
async def test_agent_is_frozen_and_both_entry_points_work_inside_a_running_loop(journal):
    gateway, model = Gateway(), Listener([REFUND, "done"])
    agent = Agent(name="support", model=model, tools=[gateway.refund_tool()], instructions="Be kind.")
    first = await agent.run(run_id="run", journal=journal, prompt="Help.")
    assert agent.run_sync(run_id="run", journal=journal) == first
    assert model.requests[0].messages[0] == {"role": "system", "content": "Be kind."}
    assert (journal.run("run").agent, gateway.total) == ("support", 80)
    assert run(journal, run_id="sync") == await run_durable(run_id="sync", journal=journal, model=model)
    with pytest.raises(dataclasses.FrozenInstanceError):
        agent.name = "other"


@pytest.mark.parametrize("limit", [{"max_steps": 2}, {"max_tool_calls": 2}, {"max_tokens": 200}], ids=repr)
def test_limit_counts_across_resumes_and_a_higher_one_continues_the_run(journal, limit):
    gateway = Gateway()
    script = [Reply(calls=[refund], usage=Usage(90, 10)) for refund in REFUNDS]
    for _ in range(2):
        with pytest.raises(LimitExceededError, match=next(iter(limit))):
            run(journal, [gateway.refund_tool()], *script, limits=Limits(**limit))
        assert (gateway.total, journal.run("run").status) == (2, "failed")
    assert categories(run(journal, [gateway.refund_tool()], *script)) == ["ok"] * 4
    assert gateway.total == 4


@pytest.mark.parametrize("caller", ["effect", "read", "sub-agent"])
def test_resume_that_forgets_deps_calls_nothing_and_leaves_no_doubt(journal, caller):
    sent = []

    @tool(side_effect=caller != "read")
    def send(ctx: ToolContext):
        ctx.deps.append("sent")
        return "ok"

    clerk = Agent(name="clerk", model=Listener([call("send"), "done"]), tools=[send])
    tools, reply = ([clerk.as_tool()], call("clerk", prompt="Go.")) if caller == "sub-agent" else ([send], call("send"))
    with pytest.raises(ModelError):
        run(journal, tools, ModelError("down"), deps=sent)
    for _ in range(2):
        with pytest.raises(InvalidInputError, match=r"had deps and now has none.*--deps"):
            run(journal, tools, reply)
    assert journal.pending() == []

    [outcome] = run(journal, tools, reply, deps=sent).calls
    assert (outcome.category, outcome.attempts, sent) == ("ok", 1, ["sent"])
    assert run(journal, tools, reply).output == "done"


@pytest.mark.parametrize("hook", ["recover", "needs_approval", "instructions"])
def test_resume_that_forgets_deps_asks_no_hook(journal, hook):
    gateway, seen = Gateway(), []

    def look(*args):
        seen.append(args[-1].deps)
        return {"recover": Done("RF-1"), "needs_approval": False, "instructions": "Be brief."}[hook]

    first = gateway.refund_tool(after=[TimeoutError()] * (hook == "recover"))
    with pytest.raises((ModelError, SideEffectRetryBlockedError)):
        run(journal, [first], REFUND if hook == "recover" else ModelError("down"), deps="the bank")
    settings = {hook: look} if hook == "instructions" else {}
    tools = [gateway.refund_tool(**{} if settings else {hook: look})]
    with pytest.raises(InvalidInputError, match=f"had deps.*{hook}"):
        run(journal, tools, REFUND, **settings)
    assert categories(run(journal, tools, REFUND, deps="the bank", **settings)) == ["ok"]
    assert (seen, len(gateway.ledger)) == (["the bank"], 1)


def test_resume_without_deps_still_meets_its_question(journal):
    tools = [Gateway().refund_tool(after=[TimeoutError()])]
    assert blocked(journal, tools, REFUND, deps="the bank") == blocked(journal, tools, REFUND)


def test_one_reply_cannot_pass_the_limit_on_tool_calls(journal):
    gateway = Gateway()
    with pytest.raises(LimitExceededError):
        run(journal, [gateway.refund_tool()], REFUNDS, limits=Limits(max_tool_calls=3))
    assert gateway.total <= 3
    assert categories(run(journal, [gateway.refund_tool()], REFUNDS)) == ["ok"] * 4
    assert gateway.total == 4


def test_run_that_just_fits_its_limits_completes(journal):
    assert run(journal, [Gateway().refund_tool()], REFUND, limits=Limits(2, max_tool_calls=1)).output == "done"


def test_model_that_never_answers_is_stopped_after_fifty_steps(journal):
    model = Listener(lambda request: call("again"))
    with pytest.raises(LimitExceededError):
        run(journal, model=model)
    assert len(model.requests) == 50


@pytest.mark.parametrize("wrong", [{"max_steps": 0}, {"max_tool_calls": -1}, {"max_tokens": "many"}], ids=repr)
def test_wrong_limit_is_refused(wrong):
    with pytest.raises(InvalidInputError, match=next(iter(wrong))):
        Limits(**wrong)
