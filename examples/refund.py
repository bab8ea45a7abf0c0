"""A support agent is killed just after it pays a refund. The customer is still paid only once.

python examples/refund.py                 a scripted model; needs no API key
python examples/refund.py --model gpt-5   a real one; reads OPENAI_API_KEY and OPENAI_BASE_URL
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import chdir
from decimal import Decimal
from pathlib import Path

from gateway import Gateway

from durable_agent import Agent, ConsolePrinter, DurableAgentError, Journal, ModelRequest, Reply, ToolContext, tool
from durable_agent.testing import ScriptedModel, call

ORDER = "ORD-7788"
RUN = f"refund-{ORDER}"
gateway = Gateway(Path("ledger.db"))


# The application


@tool(side_effect=False)
def search_policy(query: str) -> list[str]:
    """Search the refund policy."""
    return ["Damaged goods are refunded in full, up to $100."]


@tool(idempotency_key="order_id", idempotency_window="cross-run")
def process_refund(order_id: str, amount: Decimal) -> str:
    """Refund an order. An order can be refunded once."""
    refund_id = gateway.refund(order_id, amount)
    die_if_asked()
    return refund_id


@tool(name="process_refund", idempotency_key="order_id", idempotency_window="cross-run", retry_safe=True)
def process_refund_with_key(order_id: str, amount: Decimal, ctx: ToolContext) -> str:
    """Refund an order. An order can be refunded once."""
    refund_id = gateway.refund(order_id, amount, idempotency_key=ctx.idempotency_key)
    die_if_asked()
    return refund_id


def script(request: ModelRequest) -> Reply | str:
    if request.step == 0:
        return Reply("I should check the policy first.", [call("search_policy", query="damaged goods")])
    if request.step == 1:
        return Reply("The policy covers this.", [call("process_refund", order_id=ORDER, amount="49.99")])
    return f"Sorry about the damage. The gateway's answer to your refund: {request.messages[-1]['content']}"


model = os.environ.get("REFUND_DEMO_MODEL") or ScriptedModel(script)
instructions = "You are a support agent. Check the policy, refund the order if it allows, then tell the customer."
agent = Agent(name="support", model=model, instructions=instructions, tools=[search_policy, process_refund])
keyed = Agent(name="support", model=model, instructions=instructions, tools=[search_policy, process_refund_with_key])


# The demonstration. Each step is a process of its own, so only the files carry over.


def die_if_asked() -> None:
    if os.environ.get("REFUND_DEMO_KILL"):
        os.kill(os.getpid(), signal.SIGKILL)


def start(name: str) -> None:
    prompt = f"My order {ORDER} arrived damaged. Please refund the $49.99."
    chosen = {"agent": agent, "keyed": keyed}[name]
    try:
        chosen.run_sync(run_id=RUN, journal="runs.db", prompt=prompt, on_event=ConsolePrinter())
    except DurableAgentError as error:
        sys.exit(f"{type(error).__name__}: {error}")


def crash(name: str) -> None:
    child = [sys.executable, "-c", f"import refund; refund.start({name!r})"]
    process = subprocess.run(child, env={**os.environ, "REFUND_DEMO_KILL": "1"})
    if process.returncode != -signal.SIGKILL:
        sys.exit("The agent never reached the refund, so there is no crash to show.")
    say("The process was killed by SIGKILL: the money has moved, and the journal has no result.")
    say(gateway.statement(ORDER))


def cli(*args: str, expect: int = 0) -> None:
    say(f"\n$ durable-agent {shlex.join(args)}")
    code = subprocess.run([sys.executable, "-m", "durable_agent", *args], stderr=subprocess.STDOUT).returncode
    if code != expect:
        sys.exit(f"That command exited with {code}, not {expect}.")


def say(text: str) -> None:
    print(text, flush=True)  # Before a child writes to the same pipe.


def with_an_operator() -> None:
    say("\n== 1. The agent checks the policy, refunds $49.99, and is killed ==\n")
    crash("agent")
    say("\n== 2. A resume cannot know whether the refund happened, so it stops ==")
    cli("resume", RUN, "--app", "refund:agent", expect=3)

    say("\n== 3. The operator finds the refund at the gateway, and says so ==")
    with Journal("runs.db") as journal:
        [question] = journal.pending(RUN)
    [refund_id] = gateway.refunds(ORDER)
    cli("resolve", str(question.id), "done", "--result", json.dumps(refund_id))

    say("\n== 4. The run finishes without paying again ==")
    cli("resume", RUN, "--app", "refund:agent")
    say(f"\n{gateway.statement(ORDER)}")
    cli("show", RUN)


def with_a_provider_key() -> None:
    say("\n== 5. From scratch, the same crash in a tool that sends the gateway an idempotency key ==\n")
    crash("keyed")
    say("\n== 6. The resume sends the same key, the gateway recognises it, and nobody is asked ==")
    cli("resume", RUN, "--app", "refund:keyed")
    say(f"\n{gateway.statement(ORDER)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", metavar="NAME", default="", help="a real model instead of the scripted one")
    name = parser.parse_args().model
    say(f"Model: {name}" if name else "Model: scripted, so no API key is needed. --model NAME uses a real one.")
    os.environ.update(
        REFUND_DEMO_MODEL=name, DURABLE_AGENT_JOURNAL="runs.db", PYTHONPATH=str(Path(__file__).resolve().parent)
    )
    for story in (with_an_operator, with_a_provider_key):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            story()


if __name__ == "__main__":
    main()
