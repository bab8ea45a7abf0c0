"""The outside world of the behaviour tests: a payment gateway, processes that die, and calls held in flight."""

import json
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

import pytest

from durable_agent import (
    ApprovalRequiredError,
    Retry,
    SideEffectRetryBlockedError,
    ToolContext,
    run_durable_sync,
    tool,
)
from durable_agent.testing import ScriptedModel, call

QUICK = Retry(initial=0.001)
PATIENCE = 30
"""Seconds to wait for something that should happen at once. Only a failing test spends them."""

REFUND = call("refund", order_id="A", amount=80)
BY_ORDER = {"idempotency_key": "order_id", "idempotency_window": "cross-run"}

context = multiprocessing.get_context("forkserver")
# Imported once, and not by each of hundreds of children.
context.set_forkserver_preload(
    [
        "alembic.command",
        "anyio._backends._asyncio",
        "durable_agent.journal.storage.postgres.backend",
        "durable_agent.testing",
        "durable_agent.worker",
        "freezegun",
        "pytest",
        "sqlalchemy.dialects.postgresql",
    ]
)


class Process(context.Process):
    """A child with this test's key. The fork server keeps the environment of whichever test started it."""

    def start(self):
        self.key = os.environ.get("DURABLE_AGENT_KEY")
        super().start()

    def run(self):
        os.environ.pop("DURABLE_AGENT_KEY", None)
        if self.key:
            os.environ["DURABLE_AGENT_KEY"] = self.key
        super().run()


class Gateway:
    """A provider with its own ledger. With a path, the ledger outlives the process."""

    def __init__(self, path=None, *, honours_keys=False):
        self.path = path and Path(path)
        self.honours_keys = honours_keys
        self.ledger = list(map(json.loads, self.path.read_text().splitlines())) if path and self.path.exists() else []
        self.keys = []
        """The key of every attempt that this process made, whether or not it posted."""

    @property
    def total(self):
        return sum(Decimal(entry["amount"]) for entry in self.ledger)

    def find(self, key):
        return next((entry["id"] for entry in self.ledger if entry["key"] == key), None)

    def post(self, order_id, amount, key):
        if self.honours_keys and (known := self.find(key)):
            return known
        entry = {"id": f"RF-{len(self.ledger) + 1}", "order_id": order_id, "amount": str(amount), "key": key}
        self.ledger.append(entry)
        if self.path:
            with self.path.open("a") as file:
                print(json.dumps(entry), file=file)
        return entry["id"]

    def refund_tool(self, *, before=(), after=(), **options):
        """A `refund` tool. Each attempt meets the next mishap of `before`, posts, then meets the next of `after`.

        A mishap is an exception to raise, a function to call, or None.
        """
        before, after = iter(before), iter(after)

        @tool(**{"retry": QUICK, **options})
        def refund(order_id: str, amount: Decimal, ctx: ToolContext, note: str = "") -> str:
            """Refund an order."""
            self.keys.append(ctx.idempotency_key)
            _meet(next(before, None))
            receipt = self.post(order_id, amount, ctx.idempotency_key)
            _meet(next(after, None))
            return receipt

        return refund


def new_version_of(old):
    """Give a function the name that it would have if a deploy had edited `old` in place."""

    def rename(function):
        function.__name__, function.__qualname__ = old.__name__, old.__qualname__
        return function

    return rename


def _meet(mishap):
    if isinstance(mishap, BaseException):
        raise mishap
    if mishap:
        mishap()


class Gate:
    """Holds whoever calls it until the test opens it."""

    def __init__(self):
        self._reached, self._opened = threading.Event(), threading.Event()

    def __call__(self):
        self._reached.set()
        assert self._opened.wait(PATIENCE)

    def wait_until_reached(self):
        assert self._reached.wait(PATIENCE)

    def open(self):
        self._opened.set()


class Listener(ScriptedModel):
    """A scripted model that keeps its requests, and checks that each call in them has exactly one answer."""

    def __init__(self, script):
        super().__init__(script)
        self.requests = []

    async def complete(self, request):
        unanswered = []
        for message in request.messages:
            if message["role"] == "tool":
                assert message["tool_call_id"] == unanswered.pop(0)
            else:
                assert not unanswered
                unanswered = [asked["id"] for asked in message.get("tool_calls") or ()]
        assert not unanswered
        self.requests.append(request)
        return await super().complete(request)

    def heard(self, role="tool"):
        """What this role said, in the latest request."""
        return [message["content"] for message in self.requests[-1].messages if message["role"] == role]


def run(journal, tools=(), *replies, **settings):
    """Start or resume a run whose model gives these replies and then answers "done"."""
    defaults = {"run_id": "run", "prompt": "Help.", "model": Listener([*replies, "done"])}
    return run_durable_sync(journal=journal, tools=tools, **defaults | settings)


def blocked(*args, **settings):
    """Run into a doubt, and return its question."""
    with pytest.raises(SideEffectRetryBlockedError) as raised:
        run(*args, **settings)
    [question] = raised.value.pending
    assert question.reason == "unknown-outcome"
    return question


def asked(*args, **settings):
    """Run into a call that needs approval, and return its question."""
    with pytest.raises(ApprovalRequiredError) as raised:
        run(*args, **settings)
    [question] = raised.value.pending
    return question


def needs(present, absence):
    """Skip a test whose program or server is absent. In CI, where a skip would go unnoticed, fail it."""
    if not present:
        if os.environ.get("CI", "").lower() in ("true", "1"):
            pytest.fail(f"{absence}, and CI must run every test. Set it up in .ci/run.", pytrace=False)
        pytest.skip(absence)


def args_of(asked):
    return json.loads(asked.arguments)


def categories(result):
    return [outcome.category for outcome in result.calls]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@contextmanager
def held_at(gate, *args, **settings):
    """Run in another thread as far as the gate. Yields the run's future, which is finished after the block."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run, *args, **settings)
        try:
            gate.wait_until_reached()
            yield future
        finally:
            gate.open()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def crash(function, *args, seconds=2 * PATIENCE):
    """Call a module's function with string arguments in a new process, which must end by `die`."""
    child = Process(target=function, args=[str(arg) for arg in args])
    child.start()
    child.join(seconds)
    ending = child.exitcode
    child.kill()
    assert ending == -signal.SIGKILL
