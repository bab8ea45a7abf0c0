"""Stories that the released commit writes into a journal, in a process of its own, for this version to continue."""

import io
import os
import pickle
import subprocess
import sys
import tarfile
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

from spellings import DIFFERENT, SAME, UNSURE, Patch
from world import BY_ORDER, REFUND, Gateway, args_of, asked, blocked, needs, run

import durable_agent
from durable_agent import Journal, Retry, Tool, ToolCall, run_tool_sync, tool
from durable_agent.testing import call

COMMIT = "1746754"
SUPPORT = Path(__file__).parent
TYPES = {f"{name} ({n})": case for n, table in enumerate([SAME, DIFFERENT, UNSURE]) for name, case in table.items()}
KINDS = {
    "args": {"idempotency": "args", "idempotency_window": "cross-run"},
    "key": {"idempotency_key": "a", "idempotency_window": "cross-run"},
    "default": {},
}
PLAIN = {"order_id": "Ä-1", "amount": "80.50", "lines": [{"sku": "x", "n": 2}], "rush": True, "note": ""}


def typed_tool(done, case, kind):
    def act(a: TYPES[case][0], b: int = 2):
        done.append(case)

    return [tool(act, **KINDS[kind])]


def typed_call(journal, done, case, kind, spelling, run_id):
    """Each case has a tenant of its own, so that all of them fit in one journal."""
    where = {"run_id": f"{case}/{kind}/{run_id}", "tenant": f"{case}/{kind}", "thread_id": "chat"}
    return run(journal, typed_tool(done, case, kind), ToolCall("act", spelling), **where)


def plain_tools(done):
    def order(order_id: str, amount: Decimal, lines: list[dict], rush: bool, note: str = "", speed: str = "slow"):
        done.append(order_id)

    schema = {"properties": {**dict.fromkeys(PLAIN, True), "speed": {"default": "slow"}}}
    keys = {"names": ("order_id", "amount"), "function": lambda args: args["order_id"]}
    return [
        tool(order, name="default"),
        tool(order, name="args", **KINDS["args"]),
        *(tool(order, name=name, idempotency_key=key, idempotency_window="cross-run") for name, key in keys.items()),
        Tool.from_schema(lambda args, ctx: done.append("schema"), schema, name="schema", **KINDS["args"]),
    ]


def unsure_tools(done, currency):
    def pay(amount: int, currency: str = currency):
        done.append(currency)

    def update(patch: Patch):
        done.append(patch)

    return [tool(function, **KINDS["args"]) for function in (pay, update)]


def write(url):
    """Returns the provider key of each doubt."""
    with Journal(url) as journal:
        for removal in ("pruned", "erased", "kept"):
            calls = [call(each.name, **PLAIN) for each in plain_tools([])]
            run(journal, plain_tools([]), *calls, run_id=removal, tenant=removal, thread_id="chat")
        journal.prune(timedelta(0), tenant="pruned")
        journal.erase("erased")
        for case, (_, spellings) in TYPES.items():
            for kind in KINDS:
                typed_call(journal, [], case, kind, spellings[0], "first")

        run(journal, unsure_tools([], "USD"), call("pay", amount=5), call("update", patch={"phone": None}), run_id="x")
        gateway, keys = Gateway(), {}
        for name, options in {"retry": {}, "resend": {"retry_safe": True}, "recover": {}, "second": BY_ORDER}.items():
            refund = gateway.refund_tool(before=[TimeoutError()], retry=Retry(attempts=1), **options)
            keys[name] = blocked(journal, [refund], REFUND, run_id=name, thread_id=name).idempotency_key
        refund = gateway.refund_tool(before=[TimeoutError()])
        abandoned = call("refund", order_id="A", amount=80, note="torn box")
        journal.resolve(blocked(journal, [refund], abandoned, run_id="abandoned", thread_id="lost").id, "abandon")
        run(journal, [refund], abandoned, run_id="abandoned", thread_id="lost")
        asked(journal, [gateway.refund_tool()], REFUND, REFUND, run_id="repeat")
        run(journal, [gateway.refund_tool(idempotency="args")], REFUND, run_id="args", thread_id="args")
        for run_id in ("made", 'reused "it"'):
            run(journal, [gateway.refund_tool(**BY_ORDER)], REFUND, run_id=run_id, tenant="reuse")
        run_tool_sync(gateway.refund_tool(), args_of(REFUND), run_id="direct", journal=journal)
    return keys


def written_by_the_release(url, folder, script="released.py"):
    root = SUPPORT.parents[1]
    archive = subprocess.run(f"git archive {COMMIT} durable_agent", shell=True, cwd=root, capture_output=True)
    needs(archive.returncode == 0, f"git or the commit {COMMIT} is missing")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    command = [sys.executable, SUPPORT / script, url, folder]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(folder)}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


if __name__ == "__main__":
    assert Path(durable_agent.__file__).is_relative_to(sys.argv[2])
    sys.stdout.buffer.write(pickle.dumps(write(sys.argv[1])))
