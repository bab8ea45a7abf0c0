"""Each kind of entry that format 2 types, written by the released commit in a process of its own."""

import pickle
import sys
from contextlib import suppress
from pathlib import Path

from world import BY_ORDER, REFUND, Gateway, run

import durable_agent
from durable_agent import (
    Agent,
    Journal,
    PermanentError,
    Reply,
    RunPausedError,
    ToolCall,
    TransientError,
    WaitFor,
    tool,
)
from durable_agent.testing import ScriptedModel, call


def stories(done):
    """By run id, the tools and the replies. `done` is the gateway of all effects."""

    @tool
    def order():
        done.post("parcel", 1, None)
        return WaitFor("parcel")

    def clerk(tool, *script):
        return [Agent(name="clerk", model=ScriptedModel([*script, "finished"]), tools=[tool]).as_tool()]

    ask, keyed, of_b = (
        call("clerk", prompt="Do it."),
        [done.refund_tool(**BY_ORDER)],
        call("refund", order_id="B", amount=1),
    )
    costly = Reply(calls=[call("order")], estimated_tokens=700)
    return {
        "original": (keyed, REFUND),
        "duplicate": (keyed, REFUND),
        "erased": (keyed, of_b),
        "waiting": ([order], call("order")),
        "delegated": (clerk(done.refund_tool(), REFUND), ask),
        "delegated-waiting": (clerk(order, call("order")), ask),
        "retried": ([done.refund_tool(before=[TransientError("busy")] * 2, retry_safe=True)], REFUND),
        "refused": ([done.refund_tool(before=[PermanentError("no")])], REFUND),
        "doubt": ([done.refund_tool(after=[TimeoutError()])], REFUND),
        "unreadable": ([order, *keyed], [call("order"), ToolCall("refund", '{"order_id": ')]),
        "estimated": ([order], costly),
        "estimated-below": (clerk(order, costly), ask),
    }


def write(url):
    with Journal(url) as journal:
        for run_id, story in stories(Gateway()).items():
            with suppress(RunPausedError):
                run(journal, *story, run_id=run_id)
        journal.erase("erased")


if __name__ == "__main__":
    assert Path(durable_agent.__file__).is_relative_to(sys.argv[2])
    sys.stdout.buffer.write(pickle.dumps(write(sys.argv[1])))
