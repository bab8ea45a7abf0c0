"""`check`, by agreement: it complains about a change of code exactly where the engine then stumbles over it."""

import asyncio
import json
import os
import sqlite3
import subprocess
import sys
import time
import types
from contextlib import closing, suppress
from datetime import timedelta
from decimal import Decimal

import pytest
import released
from click.testing import CliRunner
from sqlalchemy import Connection, NullPool, create_engine, event, make_url
from world import BY_ORDER, REFUND, Gate, Gateway, args_of, held_at

from durable_agent import (
    Agent,
    DurableAgentError,
    Journal,
    Limits,
    PermanentError,
    Retry,
    RunCancelledError,
    RunPausedError,
    RunWaitingError,
    Worker,
    run_tool_sync,
    tool,
    workflow,
)
from durable_agent.cli import main
from durable_agent.testing import ScriptedModel, call

DONE = []
IN_THREAD = {"idempotency_key": "order_id", "idempotency_window": "thread"}
BY_ARGS = {"idempotency": "args", "idempotency_window": "cross-run"}
USUAL = "order_id: str, amount: int, currency: str = 'EUR'"
ARGS = {"order_id": "7", "amount": 80}


@pytest.fixture
def check(journal_url, monkeypatch):
    """Runs the command with these objects as a module's `app`, and returns its JSON."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    DONE.clear()

    def check(app, *options, url=journal_url, code=None, text=False, **names):
        module = types.ModuleType("deployed")
        vars(module).update(app=app, **names)
        monkeypatch.setitem(sys.modules, "deployed", module)
        before, given = list(DONE), [] if "--app" in options else ["--app", "deployed:app"]
        result = CliRunner().invoke(main, ["check", "--journal", url, *given, *options, *["--json"] * (not text)])
        assert before == DONE
        report = result.output if text else json.loads(result.stdout)
        assert result.exit_code == (3 * bool(report["findings"]) if code is None else code), result.output
        return report

    return check


def named(report):
    return [finding["accept"].partition("@")[0] for finding in report["findings"]]


def refund(parameters=USUAL, function="refund", raises=None, **options):
    """One version of a tool, as a deploy would have it after its source was edited."""
    names = {"DONE": DONE, "Decimal": Decimal, "raises": raises, "__name__": "shop"}
    exec(f"def {function}({parameters}) -> str:\n DONE.append(1)\n if raises: raise raises\n return 'ok'", names)
    return tool(names[function], retry=Retry(attempts=1), **options)


def agent(*tools, name="support", asks=None, **settings):
    asks = call(tools[0].name, **ARGS) if asks is None and tools else asks
    script = [asks or call("refund", **ARGS), "done"]
    return Agent(name=name, model=ScriptedModel(script), tools=tools, **settings)


def with_sub_agent(*tools, asks=None, name="clerk"):
    return agent(agent(*tools, name=name, asks=asks).as_tool(), asks=call("clerk", prompt="Refund it."))


def with_workflow(*tools, asks=None):
    async def support(flow):
        for made in tools:
            await flow.call("refund", made, **(args_of(asks) if asks else ARGS))

    return workflow(support)


def start(app, journal, run_id="first", **keywords):
    prompt = {"prompt": "Help."} if isinstance(app, Agent) else {}
    return app.run_sync(run_id=run_id, journal=journal, **prompt | keywords)


# Stored keys: the options before, the tool after, the arguments of the repeat, and whether it is still reused.

BOTH = BY_ORDER | {"idempotency_key": ("order_id", "amount")}
BY_FUNCTION = BY_ORDER | {"idempotency_key": lambda args: args["order_id"]}
KEY_CHANGES = {
    "nothing": (BY_ORDER, refund(**BY_ORDER), ARGS, True),
    "needs approval": (BY_ORDER, refund(**BY_ORDER, needs_approval=True, description="New."), ARGS, True),
    "a key as a function": (BY_ORDER, refund(**BY_FUNCTION), ARGS, True),
    "a parameter with a default": (BY_ARGS, refund(USUAL + ", note: str = 'x'", **BY_ARGS), ARGS, True),
    "a required parameter": (BY_ORDER, refund("why: str, " + USUAL, **BY_ORDER), ARGS | {"why": "torn"}, True),
    "a type outside the key": (
        BY_ORDER,
        refund("order_id: str, amount: list[int]", **BY_ORDER),
        {"order_id": "7", "amount": [80]},
        True,
    ),
    "the key's parameter renamed": (
        BY_ORDER,
        refund(USUAL.replace("order_id", "order"), **BY_ORDER | {"idempotency_key": "order"}),
        {"order": "7", "amount": 80},
        True,
    ),
    "a wider window for args": (BY_ARGS | {"idempotency_window": "thread"}, refund(**BY_ARGS), ARGS, True),
    "int to Decimal": (BY_ARGS, refund(USUAL.replace("int", "Decimal"), **BY_ARGS), ARGS, True),
    "renamed": (BY_ORDER, refund(**BY_ORDER, name="pay_back"), ARGS, False),
    "function renamed": (BY_ORDER, refund(function="pay_back", name="refund", **BY_ORDER), ARGS, False),
    "narrowed to the thread": (BY_ORDER, refund(**IN_THREAD), ARGS, False),
    "narrowed to the run": (IN_THREAD, refund(**BY_ORDER | {"idempotency_window": "run"}), ARGS, False),
    "a wider window for a key": (IN_THREAD, refund(**BY_ORDER), ARGS, False),
    "a part added": (BY_ORDER, refund(**BOTH), ARGS, False),
    "parts reordered": (BOTH, refund(**BOTH | {"idempotency_key": ("amount", "order_id")}), ARGS, False),
    "another function": (
        BY_FUNCTION,
        refund(**BY_ORDER | {"idempotency_key": lambda args: f"o{args['order_id']}"}),
        ARGS,
        False,
    ),
    "the key's type": (BY_ORDER, refund("order_id: int, amount: int", **BY_ORDER), ARGS, False),
    "a parameter renamed": (
        BY_ARGS,
        refund(USUAL.replace("amount", "sum"), **BY_ARGS),
        {"order_id": "7", "sum": 80},
        False,
    ),
    "a default": (BY_ARGS, refund(USUAL.replace("EUR", "USD"), **BY_ARGS), ARGS, False),
    "a first key": (BY_ARGS, refund(**BY_ORDER), ARGS, False),
    "key dropped": (BY_ORDER, refund(), ARGS, False),
    "key to args": (BY_ORDER, refund(**BY_ARGS), ARGS, False),
    "every call": (BY_ORDER, refund(idempotency="call"), ARGS, False),
    "a read": (BY_ORDER, refund(side_effect=False), ARGS, False),
}


def is_reused(app, journal):
    before = len(DONE)
    try:
        start(app, journal, "repeat", thread_id="chat", tenant="acme")
    except RunPausedError:
        return False
    except DurableAgentError as error:  # A duplicate whose other arguments differ fails its step.
        assert error.outcome.duplicate_of
    return len(DONE) == before


@pytest.mark.parametrize("change", KEY_CHANGES)
@pytest.mark.parametrize("shape", [agent, with_sub_agent, with_workflow])
def test_key_is_reported_exactly_when_its_repeat_is_no_longer_reused(journal, check, change, shape):
    options, after, args, expected = KEY_CHANGES[change]
    start(shape(refund(**options)), journal, thread_id="chat", tenant="acme")
    new = shape(after, asks=call(after.name, **args))
    report = check(new)
    journal.prune(timedelta(0))
    assert named(check(new)) == named(report)

    reused = is_reused(new, journal)
    assert named(report) == ([] if reused else ["tool:refund"])
    assert reused == expected
    assert (report["not_judged"], report["keys_checked"]) == ([], 1)


@pytest.mark.parametrize("change", KEY_CHANGES)
def test_erased_key_is_reported_only_if_it_is_lost_and_is_never_passed_in_silence(journal, check, change):
    options, after, args, _ = KEY_CHANGES[change]
    start(agent(refund(**options)), journal, thread_id="chat", tenant="acme")
    journal.erase("first")
    report = check(new := agent(after, asks=call(after.name, **args)))
    if report["findings"]:
        assert not is_reused(new, journal)
    else:
        assert "1 key of refund: their arguments are erased" in report["not_judged"][0]
        assert change not in ("renamed", "narrowed to the thread", "key dropped", "a read", "a parameter renamed")


def test_change_that_one_key_among_many_shows_is_found(journal, check):
    calls = [call("refund", order_id="odd" if n == 150 else f"A{n}", amount=1) for n in range(300)]
    start(agent(refund(**BY_ORDER), asks=calls), journal)
    upper = refund(**BY_ORDER | {"idempotency_key": lambda args: args["order_id"].replace("odd", "even")})
    [finding] = check(agent(upper))["findings"]
    assert finding["detail"].startswith("A repeat of call 153 of run 'first' would ")
    assert "of at least 99 more would be executed again" in check(agent(refund(**IN_THREAD)))["findings"][0]["detail"]


def test_tool_with_no_options_in_a_thread_is_reported_only_if_its_repeat_would_no_longer_ask(journal, check):
    @workflow
    async def twice(flow):
        for name in "ab":
            await flow.call(name, refund().function, **ARGS)

    start(agent(refund()), journal, thread_id="chat")
    start(twice, journal, "steps", thread_id="other")
    assert not named(check([agent(refund(USUAL.replace("EUR", "USD"))), twice]))
    assert named(check(agent(refund(name="pay_back")))) == ["tool:refund"]


def test_released_refused_and_run_keys_do_not_count(journal, check):
    start(agent(refund(**BY_ORDER)), journal)
    journal.release("first", 3)
    start(agent(refund(**BY_ORDER, raises=PermanentError("No."))), journal, "refused")
    start(agent(refund()), journal, "no-thread")
    assert check(agent()) == {"findings": [], "not_judged": [], "accepted": [], "runs_checked": 0, "keys_checked": 0}


def test_key_that_differs_at_each_call_is_not_blamed_on_the_deploy(journal, check):
    numbers = iter(range(100))
    app = agent(refund(**BY_ORDER | {"idempotency_key": lambda args: next(numbers)}))
    start(app, journal)
    report = check(app)
    assert not named(report)
    assert "differently at each call" in report["not_judged"][0]


def test_workflow_that_makes_its_tool_or_takes_it_from_deps_is_replayed(journal, check):
    plain = refund().function

    def app(**options):
        @workflow
        async def support(flow):
            await flow.call("a", tool(plain, **options), **ARGS)
            await flow.call("b", flow.deps["pay"], **ARGS)

        return support

    deps = {"pay": refund(name="pay", **BY_ORDER)}
    start(app(**BY_ORDER), journal, deps=deps)
    assert check(app(**BY_ORDER), "--deps", "deployed:deps", deps=deps)["not_judged"] == []
    assert named(check(app(**BOTH), "--deps", "deployed:deps", deps=deps)) == ["tool:refund"]
    without = check(app(**BY_ORDER))
    assert not named(without)
    assert "1 key of pay: their workflow may take the tool from its deps" in without["not_judged"][0]


def test_tools_of_a_pruned_workflow_are_found_through_its_helpers(journal, check):
    class Unready:
        @property
        def __class__(self):
            raise RuntimeError("Working outside of a request.")

    class Payments:
        def __init__(self):
            self.tools, self.request = {"refund": refund(**BY_ORDER)}, Unready()

        async def pay(self, flow):
            return await flow.call("pay", self.tools["refund"], **ARGS), self.request

    payments = Payments()

    @workflow
    async def support(flow):
        await payments.pay(flow)

    start(support, journal)
    journal.prune(timedelta(0))
    assert not named(check(support))
    payments.tools["refund"] = refund(**BOTH)
    assert named(check(support)) == ["tool:refund"]


def test_keys_of_a_fork_count_in_its_originals_thread(journal, check):
    start(agent(refund(**IN_THREAD)), journal, thread_id="chat")
    journal.fork("first", 1, "fork")
    other = agent(refund(**IN_THREAD), asks=call("refund", order_id="8", amount=1))
    assert not named(check(other))
    with pytest.raises(RunPausedError):
        other.run_sync(run_id="fork", journal=journal)
    assert goes_on(other, journal, "fork")
    report = check(other)
    assert (named(report), report["keys_checked"]) == ([], 2)


# Unfinished runs

APPROVAL = {"needs_approval": True}
STATES = {
    "asked": (APPROVAL, None),
    "approved": (APPROVAL, "approve"),
    "in doubt": ({"raises": TimeoutError()}, None),
    "to retry": ({"raises": TimeoutError()}, "retry"),
}
TOOL_CHANGES = {
    "nothing": ([refund(**APPROVAL)], True),
    "no approval": ([refund()], True),
    "a parameter with a default": ([refund(USUAL + ", note: str = 'x'")], True),
    "a key": ([refund(**BY_ORDER)], True),
    "removed": ([], False),
    "renamed": ([refund(name="pay_back")], False),
    "a required parameter": ([refund("why: str, " + USUAL)], False),
    "a type": ([refund("order_id: str, amount: list[int]")], False),
    "a default": ([refund(USUAL.replace("EUR", "USD"))], False),
    "a thread is needed": ([refund(**IN_THREAD)], False),
}


def goes_on(app, journal, run_id="first", **keywords):
    """Answer what is open now, so that its call may run, and resume with this code."""
    for question in journal.pending(run_id):
        journal.resolve(question.id, "retry" if question.reason == "unknown-outcome" else "approve")
    for wait in journal.waits(run_id):
        journal.deliver(run_id, wait.name)
    try:
        app.run_sync(run_id=run_id, journal=journal, **keywords)
    except RunCancelledError:
        return True
    except Exception:
        return False
    return True


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("shape", [agent, with_sub_agent, with_workflow])
def test_run_is_reported_exactly_when_its_resume_fails(journal, check, state, shape):
    options, answer = STATES[state]
    for change, (tools, expected) in TOOL_CHANGES.items():
        with pytest.raises(RunPausedError) as paused:
            start(shape(refund(**options)), journal, change, tenant=change)
        if answer:
            journal.resolve(paused.value.pending[0].id, answer)
        report = check(new := shape(*tools, asks=call("refund", **ARGS)), "--tenant", change)
        went_on = goes_on(new, journal, change, tenant=change)
        assert named(report) == ([] if went_on else [f"run:{change}"]), change
        assert went_on == expected, change


def test_crashed_call_needs_its_tool_before_anybody_has_been_asked(journal_url, check):
    source = f"""if True:
        import os, world
        world.run({journal_url!r}, [world.Gateway().refund_tool(after=[lambda: os._exit(9)])], world.REFUND)"""
    support = os.path.dirname(released.__file__)
    assert subprocess.run([sys.executable, "-c", f"import sys; sys.path.append({support!r})\n{source}"]).returncode == 9
    assert not named(check(agent(Gateway().refund_tool(), name=None)))
    [finding] = check(agent(name=None))["findings"]
    assert finding["detail"].startswith("If a person answers 'retry', it would fail with CodeChangedError")
    with Journal(journal_url) as journal:
        assert journal.pending() == []


def test_call_that_nobody_was_asked_about_may_lose_its_tool(journal, check):
    calls = [call("refund", **ARGS), call("mail", **ARGS)]
    with pytest.raises(RunPausedError):
        start(agent(refund(**APPROVAL), refund(name="mail"), asks=calls), journal)
    assert not named(check(new := agent(refund(), asks=calls)))
    assert goes_on(new, journal)


@pytest.mark.parametrize(
    ("new", "said"),
    [
        (with_sub_agent(refund(), name="teller"), "no longer among its tools"),
        (with_workflow(refund()), "the name of another kind"),
        (agent(with_sub_agent(refund()).tools[0], limits=Limits(max_steps=1)), "max_steps=1"),
    ],
)
def test_run_that_has_lost_its_sub_agent_its_kind_or_its_limit(journal, check, new, said):
    with pytest.raises(RunPausedError):
        start(with_sub_agent(refund(**APPROVAL)), journal)
    [finding] = check(new)["findings"]
    assert said in finding["detail"]
    assert not goes_on(new, journal)


def read(order_id: str) -> int:
    return 80


def read_text(order_id: str) -> list[str]:
    return []


def payroll(*steps, wait="go", signature="month: str"):
    """A workflow with these steps, each a name, a tool and arguments, and then a wait."""

    async def body(flow):
        for name, made, args in steps:
            await flow.call(name, made, **args() if callable(args) else args)
        await flow.wait_for(wait)

    names = {"body": body}
    exec(f"async def payroll(flow, {signature}): await body(flow)", names)
    return workflow(names["payroll"])


LOAD, PAY = ("load", tool(read, side_effect=False), {"order_id": "7"}), ("pay", refund(), ARGS)
FLOW_CHANGES = {
    "nothing": (payroll(LOAD, PAY), True),
    "reordered": (payroll(PAY, LOAD), True),
    "a read removed": (payroll(PAY), True),
    "a step added": (payroll(LOAD, ("more", *LOAD[1:]), PAY), True),
    "another tool": (payroll(LOAD, ("pay", refund(name="wire"), ARGS)), False),
    "other arguments": (payroll(LOAD, ("pay", refund(), ARGS | {"amount": 81})), False),
    "a read's arguments": (payroll(("load", LOAD[1], {"order_id": "8"}), PAY), False),
    "a return type": (payroll(("load", tool(read_text, side_effect=False, name="read"), LOAD[2]), PAY), False),
    "a step renamed": (payroll(LOAD, ("wire", *PAY[1:])), False),
    "an effect removed": (payroll(LOAD), False),
    "a name twice": (payroll(LOAD, LOAD, PAY), False),
    "its parameters": (payroll(LOAD, PAY, signature="year: int"), False),
    "a bug": (payroll(LOAD, ("pay", refund(), lambda: {}["amount"])), False),
}


@pytest.mark.parametrize("change", FLOW_CHANGES)
def test_workflow_is_reported_exactly_when_its_resume_fails(journal, check, change):
    new, expected = FLOW_CHANGES[change]
    with pytest.raises(RunWaitingError):
        start(payroll(LOAD, PAY), journal, args={"month": "June"})
    journal.deliver("first", "go")
    report = check(new)
    assert goes_on(new, journal) == expected
    # Nobody can see past a new step, so one ahead of a recorded effect is reported even where it does no harm.
    assert named(report) == ([] if expected and change != "a step added" else ["run:first"])
    assert report["not_judged"] == []


def ordering(layout, name="charge", made=PAY[1], amount=80):
    """A workflow that charges, unless that step has no `name`, and waits."""

    async def charge(flow):
        if name:
            await flow.call(name, made, order_id="7", amount=amount)

    async def order(flow):
        if layout == "gather":
            await asyncio.gather(flow.wait_for("go"), charge(flow))
        elif layout == "group":
            async with asyncio.TaskGroup() as group:
                group.create_task(flow.wait_for("go"))
                group.create_task(charge(flow))
        else:
            async with asyncio.timeout(600):
                await charge(flow)
                await flow.wait_for("go")

    async def outer(flow):
        await flow.run("inner", workflow(order))

    return workflow(outer if layout == "child" else order)


@pytest.mark.parametrize("layout", ["sequence", "gather", "group", "child"])
@pytest.mark.parametrize("name", ["charge2", None])
def test_effect_that_the_replay_stops_short_of_is_reported(journal, check, layout, name):
    with pytest.raises(RunWaitingError):
        start(ordering(layout), journal)
    unchanged = check(ordering(layout))
    assert unchanged["findings"] == unchanged["not_judged"] == []
    [finding] = check(new := ordering(layout, name, amount=81))["findings"]
    assert finding["accept"] == "run:first"
    assert "with a side effect: 'charge' (refund)" in finding["detail"]
    assert ("again: 'charge2' (refund)" in finding["detail"]) == bool(name)
    assert not goes_on(new, journal)
    assert len(DONE) == (2 if name else 1)


def test_renamed_step_whose_key_finds_the_effect_is_no_finding(journal, check):
    with pytest.raises(RunWaitingError):
        start(ordering("sequence", made=refund(**BY_ORDER)), journal)
    report = check(new := ordering("sequence", "charge2", refund(**BY_ORDER)))
    assert report["findings"] == report["not_judged"] == []
    assert goes_on(new, journal)
    assert len(DONE) == 1


def deciding(journal, app, decision):
    """Run until a step asks for approval, and answer as the decision says."""
    with pytest.raises(RunPausedError) as paused:
        start(app, journal, args={"month": "June"})
    if decision != "open":
        edit = {"args": ARGS | {"amount": 1}} if decision == "edit" else {}
        journal.resolve(paused.value.pending[0].id, "deny" if decision == "deny" else "approve", **edit)


@pytest.mark.parametrize("options", [{}, BY_ORDER], ids=["default", "key"])
@pytest.mark.parametrize("decision", ["deny", "edit", "approve", "open"])
@pytest.mark.parametrize("ahead", [[], [LOAD]], ids=["renamed", "and a step ahead"])
def test_renamed_step_that_would_go_back_to_a_person_is_reported(journal, check, options, decision, ahead):
    deciding(journal, payroll(("charge", refund(**APPROVAL, **options), ARGS)), decision)
    unchanged = check(payroll(("charge", refund(**options), ARGS)))
    assert unchanged["findings"] == unchanged["not_judged"] == []
    [finding] = check(new := payroll(*ahead, ("deposit", refund(**options), ARGS)))["findings"]
    assert "'charge'" in finding["detail"]
    assert ("Step 'charge' was" in finding["detail"]) != bool(ahead)
    assert not goes_on(new, journal)
    assert not DONE
    # Once the person has answered for the new name, the same code is no finding at the next deploy.
    journal.resolve(journal.pending()[-1].id, "approve")
    assert not named(check(new))
    journal.deliver("first", "go")
    assert (goes_on(new, journal), len(DONE)) == (True, 1)


def test_denied_step_that_has_left_its_child_workflow_is_named(journal, check):
    def version(inside, outside):
        async def child(flow):
            if inside:
                await flow.call("charge", inside, **ARGS)

        async def parent(flow, month: str):
            await flow.run("child", workflow(child))
            if outside:
                await flow.call("charge", outside, **ARGS)

        return workflow(parent)

    deciding(journal, version(refund(**APPROVAL), None), "deny")
    [line] = check(version(None, refund()))["not_judged"]
    assert "no longer reaches 'charge' (refund)" in line


@pytest.mark.parametrize("obstacle", ["lock", "sleep", "thread", "timeout"])
def test_unchanged_code_that_stops_short_of_an_effect_is_named_but_no_finding(journal, check, obstacle):
    """The first execution is quick where its replay is slow, as happens with real services."""
    charged = []

    @workflow
    async def order(flow):
        lock, is_replay = asyncio.Lock(), bool(charged)

        async def wait():
            while not charged:
                await asyncio.sleep(0.01)
            async with lock:
                await flow.wait_for("go")

        async def charge():
            if obstacle == "sleep":
                await asyncio.sleep(30 * is_replay)
            if obstacle == "thread":
                await asyncio.get_running_loop().run_in_executor(None, time.sleep, 4 * is_replay)
            async with lock if obstacle == "lock" else asyncio.Lock():
                charged.append(await flow.call("charge", PAY[1], **ARGS))

        if obstacle == "timeout":
            with suppress(TimeoutError):
                async with asyncio.timeout(30 if is_replay else 0.5):
                    await flow.call("slow", tool(slow, side_effect=False))
            await charge()
            raise ConnectionError
        await asyncio.gather(wait(), charge())

    async def slow() -> None:
        while not charged:
            await asyncio.sleep(0.01)
        raise ConnectionError

    with pytest.raises((DurableAgentError, ConnectionError)):
        start(order, journal)
    report = check(order)
    assert not named(report)
    [line] = report["not_judged"]
    assert "'charge' (refund)" in line
    assert "may repeat the effect" in line


def test_workflow_that_fails_as_it_did_before_or_by_a_refusal_is_no_finding(journal, check):
    buggy = payroll(LOAD, ("pay", refund(), lambda: {}["amount"]))
    with pytest.raises(KeyError):
        start(buggy, journal, args={"month": "June"})
    denied = with_workflow(refund(**APPROVAL))
    with pytest.raises(RunPausedError) as paused:
        start(denied, journal, "denied")
    journal.resolve(paused.value.pending[0].id, "deny")
    report = check([buggy, denied])
    assert not named(report)
    assert report["not_judged"] == ["Run 'first': it has already failed with KeyError, as it would with this code."]


def take_back(order_id: str) -> None:
    DONE.append("undone")


@pytest.mark.parametrize("shape", [agent, with_sub_agent, with_workflow])
@pytest.mark.parametrize("tools", [[refund(undo=take_back)], [refund()]], ids=["kept", "gone"])
def test_run_that_is_being_undone_needs_its_undos(journal, check, shape, tools):
    start(shape(refund(undo=take_back)), journal)
    journal.cancel("first", undo=True)
    report = check(new := shape(*tools))
    assert named(report) == ([] if tools[0].undo else ["run:first"])
    assert goes_on(new, journal) == bool(tools[0].undo)


def booking(undo, block=True):
    async def steps(flow):
        await flow.call("charge", refund(undo=undo), **ARGS)
        await flow.call("book", refund(name="book", raises=PermanentError("Full.")), **ARGS)

    @workflow
    async def trip(flow):
        with suppress(DurableAgentError):
            if block:
                async with flow.undo_on_failure("booking"):
                    await steps(flow)
            else:
                await steps(flow)
        await flow.wait_for("go")

    return trip


def test_block_needs_its_unfinished_undos_and_keeps_its_undone_steps(journal, check):
    careful = tool(take_back, needs_approval=True)
    with pytest.raises(RunPausedError) as paused:
        start(booking(careful), journal)
    assert not named(check(booking(careful)))
    assert "no longer has an undo" in check(booking(None))["findings"][0]["detail"]

    journal.resolve(paused.value.pending[0].id, "approve")
    with pytest.raises(RunWaitingError):
        start(booking(careful), journal)
    assert not named(check(booking(None)))
    assert "no longer inside the undo_on_failure block" in check(booking(careful, False))["findings"][0]["detail"]
    assert not goes_on(booking(careful, False), journal)


@pytest.mark.parametrize("place", ["step", "agent", "workflow", "left"])
@pytest.mark.parametrize("change", ["nothing", "no undo", "another function"])
def test_block_that_may_yet_fail_needs_its_undos(journal, check, place, change):
    def trip(made):
        @workflow
        async def trip(flow):
            with suppress(PermanentError):
                async with flow.undo_on_failure("booking"):
                    if place == "agent":
                        await flow.run("charge", agent(made), prompt="Charge.")
                    elif place == "workflow":
                        await flow.run("charge", with_workflow(made))
                    else:
                        await flow.call("charge", made, **ARGS)
                    if place != "left":
                        await flow.wait_for("go")
                        raise PermanentError("Full.")
                await flow.wait_for("go")

        return trip

    with pytest.raises(RunWaitingError):
        start(trip(refund(undo=take_back)), journal)
    function = "pay_back" if change == "another function" else "refund"
    report = check(
        new := trip(refund(function=function, name="refund", undo=take_back if change != "no undo" else None))
    )
    went_on = goes_on(new, journal)
    assert went_on == (change == "nothing" or place == "left")
    assert ("undone" in DONE) == (went_on and place != "left")
    assert (named(report), report["not_judged"]) == ([] if went_on else ["run:first"], [])
    assert all("If its block 'booking' fails" in finding["detail"] for finding in report["findings"])


def test_lost_tool_is_reported_with_the_tools_that_the_agent_has(journal, check):
    with pytest.raises(RunPausedError):
        start(agent(refund(**APPROVAL)), journal)
    [finding] = check(agent(refund(name="pay_back"), refund(name="mail")))["findings"]
    assert "The tools are: pay_back, mail." in finding["detail"]


def test_transactional_tool_is_judged_without_connecting_to_its_database(journal, check, tmp_path):
    engine, connections = create_engine(f"sqlite:///{tmp_path / 'shop.db'}", poolclass=NullPool), []
    event.listen(engine, "connect", lambda *_: connections.append(1))

    def credit(order_id: str, amount: int, db: Connection) -> None:
        DONE.append(order_id)

    def app(**options):
        made = tool(credit, transaction=engine, **options)
        return agent(made, asks=call("credit", order_id="8" if "needs_approval" in options else "7", amount=80))

    start(app(**BY_ORDER), journal, "done")
    with pytest.raises(RunPausedError):
        start(app(**BY_ORDER, **APPROVAL), journal)
    assert connections
    connections.clear()
    report = check(app(**BY_ORDER))
    assert (named(report), report["runs_checked"], report["keys_checked"]) == ([], 1, 1)
    assert named(check(app(**BOTH))) == ["tool:credit"]
    assert not connections
    assert goes_on(app(**BY_ORDER), journal)
    assert DONE == ["7", "8"]


def test_runs_of_a_guard_are_left_alone(journal, check):
    import pydantic_ai
    from pydantic_ai.models.test import TestModel

    from durable_agent.integrations.pydantic_ai import GuardCapability

    def wire(order_id: str) -> str:
        DONE.append(order_id)
        return "ok"

    def guarded(work_id, **options):
        guard = GuardCapability(journal=journal, work_id=work_id, options={"wire": options})
        asyncio.run(pydantic_ai.Agent(TestModel(), tools=[wire], capabilities=[guard]).run("Pay."))

    guarded("done", **BY_ORDER)
    with pytest.raises(RunPausedError) as paused:
        guarded("open", idempotency="call", **APPROVAL)
    report = check(agent(tool(wire, **IN_THREAD)), "--exclusive")
    assert (named(report), report["runs_checked"], report["keys_checked"]) == ([], 0, 0)
    assert "the keys that run_tool or a guard has stored for wire" in report["not_judged"][0]
    journal.resolve(paused.value.pending[0].id, "approve")
    guarded("open", idempotency="call", **APPROVAL)
    assert len(DONE) == 2


# Whose runs they are


@pytest.fixture
def shared(journal):
    """A journal with the runs and keys of two apps, and of run_tool."""
    for name, tool_name in (("support", "refund"), ("billing", "charge")):
        start(agent(refund(name=tool_name, **BY_ORDER), name=name), journal, f"{name}-done")
        waiting = agent(
            refund(name=tool_name, **BY_ORDER, **APPROVAL), name=name, asks=call(tool_name, order_id="8", amount=1)
        )
        with pytest.raises(RunPausedError):
            start(waiting, journal, f"{name}-open")
    run_tool_sync(Gateway().refund_tool(name="wire", **BY_ORDER), args_of(REFUND), run_id="wire", journal=journal)
    with pytest.raises(RunPausedError):
        run_tool_sync(refund(name="mail", **APPROVAL), ARGS, run_id="mail", journal=journal)


@pytest.mark.usefixtures("shared")
def test_other_apps_are_left_alone_unless_there_are_none(check):
    app = agent(refund(**BY_ORDER))
    report = check(app)
    assert not named(report)
    [left] = report["not_judged"]
    assert left.startswith("1 unfinished run and 1 stored key of the agent 'billing', which is not in this code")
    assert named(check(app, "--exclusive")) == ["tool:charge", "agent:billing"]
    assert not named(check(app, "--exclusive", "--accept", "agent:billing"))
    assert not named(check([app, agent(refund(name="new"), name="new")]))


@pytest.mark.usefixtures("shared")
def test_renamed_agent_is_told_from_another_app(check):
    [finding] = check(agent(refund(**BY_ORDER), name="help"))["findings"]
    assert finding["accept"] == "agent:support"
    assert "nothing would continue run 'support-open'. It seems to have been renamed 'help'" in finding["detail"]
    assert named(check(agent(refund(**BOTH), name="help"))) == ["tool:refund", "agent:support"]


@pytest.mark.usefixtures("shared")
def test_tool_that_run_tool_shares_is_mentioned(check):
    report = check(agent(refund(**BY_ORDER), Gateway().refund_tool(name="wire", **BOTH)))
    assert not named(report)
    assert "the keys that run_tool or a guard has stored for wire" in report["not_judged"][0]


@pytest.mark.usefixtures("shared")
def test_app_may_be_a_module_a_worker_or_several(check, journal):
    support, billing = agent(refund(**BY_ORDER)), agent(refund(name="charge", **BY_ORDER), name="billing")
    names = {"billing": billing, "worker": Worker(journal, [support, billing])}
    for apps in (["deployed"], ["deployed:worker"], ["deployed:app", "deployed:billing"]):
        report = check(support, *(word for app in apps for word in ("--app", app)), **names)
        assert (report["runs_checked"], report["keys_checked"], report["not_judged"]) == (2, 2, [])
    assert "has no Agent, workflow or Worker" in check(None, "--app", "deployed", code=2)["error"]["message"]


@pytest.mark.usefixtures("shared")
def test_finding_can_be_accepted_as_it_is_printed(check):
    printed = check(agent(), code=3, text=True)
    assert "tool refund: This code has no such tool" in printed
    assert "run support-open: If a person answers 'approve', it would fail with CodeChangedError" in printed
    assert printed.endswith("2 findings in 1 unfinished run and 1 stored key.\n")
    options = [word for line in printed.splitlines() if "intended" in line for word in line.split()[-2:]]
    assert check(agent(), *options)["accepted"] == ["run:support-open", "tool:refund"]
    assert "--accept must be run:ID" in check(agent(), "--accept", "refund", code=2)["error"]["message"]


def test_acceptance_up_to_a_day_leaves_later_keys_protected(journal, check):
    start(agent(refund(**BY_ORDER)), journal)
    [finding] = check(new := agent(refund(**BOTH)))["findings"]
    assert not named(check(new, "--accept", finding["accept"]))
    assert named(check(new, "--accept", "tool:refund@2020-01-01")) == ["tool:refund"]


def test_tenant_confines_the_check_and_must_exist(journal, check):
    start(agent(refund(**BY_ORDER)), journal, tenant="acme")
    start(agent(refund()), journal, "other", tenant="globex")
    assert named(check(agent(), "--tenant", "acme")) == ["tool:refund"]
    assert not named(check(agent(), "--tenant", "globex"))
    assert "has no runs" in check(agent(), "--tenant", "acne", code=4)["error"]["message"]


# It is harmless


def test_missing_or_unused_journal_does_not_pass_in_silence(journal, check, tmp_path):
    assert "There is no journal" in check(agent(), url=str(tmp_path / "typo.db"), code=7)["error"]["message"]
    assert not (tmp_path / "typo.db").exists()
    assert "has ever run in this journal" in check(agent())["not_judged"][0]


@pytest.mark.only_on("sqlite")
def test_it_changes_no_row_and_calls_no_hook_or_model(journal_url, check):
    def forbidden(*args):
        DONE.append("hook")

    with Journal(journal_url) as journal:
        for state, (options, _) in STATES.items():
            with pytest.raises(RunPausedError):
                start(with_sub_agent(refund(**options)), journal, state)

    def dump():
        with closing(sqlite3.connect(journal_url)) as db:
            return list(db.iterdump())

    before = dump()
    clerk = Agent(
        name="clerk",
        model=ScriptedModel([forbidden]),
        tools=[refund(needs_approval=forbidden, recover=forbidden)],
        instructions=forbidden,
    )
    assert check(agent(clerk.as_tool()))["runs_checked"] == 4
    assert dump() == before


@pytest.mark.only_on("postgres")
def test_read_only_role_is_enough(journal, journal_url, check):
    import psycopg

    start(agent(refund(**BY_ORDER)), journal)
    with pytest.raises(RunPausedError):
        start(agent(refund(name="mail", raises=TimeoutError())), journal, "doubt")
    url = make_url(journal_url)
    schema = url.query["schema"]
    plain = url.difference_update_query(["schema"]).set(drivername="postgresql")
    with psycopg.connect(plain.render_as_string(hide_password=False), autocommit=True) as db:
        db.execute(f"CREATE ROLE reader_{schema} LOGIN PASSWORD 'x'; GRANT USAGE ON SCHEMA {schema} TO reader_{schema}")
        db.execute(f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO reader_{schema}")
    as_reader = url.set(username=f"reader_{schema}", password="x").render_as_string(hide_password=False)
    assert named(check(agent(refund(**BOTH)), url=as_reader)) == ["tool:refund", "run:doubt"]


def test_run_that_is_executing_is_not_disturbed(journal, check):
    gate, gateway = Gate(), Gateway()
    with held_at(gate, journal, [gateway.refund_tool(before=[gate], **BY_ORDER)], REFUND):
        report = check(agent(gateway.refund_tool(**BY_ORDER), name=None))
    assert (named(report), report["runs_checked"], report["keys_checked"]) == ([], 1, 1)
    assert (journal.run("run").status, len(gateway.ledger)) == ("completed", 1)


@pytest.mark.plain_journal
def test_released_journal_is_refused_unmigrated_and_judged_once_migrated(journal_url, check, tmp_path):
    released.written_by_the_release(journal_url, tmp_path / "release")
    tools = released.plain_tools([])
    assert "check never migrates" in check(agent(*tools, name=None), code=7)["error"]["message"]
    with Journal(journal_url) as journal:
        assert journal.migrate() == ("0001", "0002")
    for tenant in ("kept", "pruned", "erased"):
        assert not named(check(agent(*tools, name=None), "--tenant", tenant))
        narrowed = tool(tools[2].function, name="names", **IN_THREAD)
        changed = agent(*tools[:2], narrowed, tools[3], name=None)
        assert named(check(changed, "--tenant", tenant)) == ["tool:names", "tool:schema"]
