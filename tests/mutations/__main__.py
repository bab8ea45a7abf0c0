"""Search random histories with each rule taken out in turn. It fails unless an oracle notices every one."""

import argparse
import decimal
import logging
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

# The state machine imports its neighbours by the names that pytest gives them.
sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import servers
from conversations import machine as conversations
from conversations.oracle import Fault
from flows import machine as flows
from flows.oracle import Fault as FlowFault
from machines import new_journals, search
from steered import machine as steered
from steered.oracle import Fault as SteeringFault

from .rules import CONVERSATION_RULES, RULES, STEERING_RULES, WORKFLOW_RULES, without

MACHINES = {
    **dict.fromkeys(CONVERSATION_RULES, (conversations, "Conversations")),
    **dict.fromkeys(WORKFLOW_RULES, (flows, "Flows")),
    **dict.fromkeys(STEERING_RULES, (steered, "Steering")),
}


def verdict_on(rule, journals, examples):
    """Whether the oracle notices, how many histories that took, and what it says. Any other error is no verdict."""
    tried = []
    module, kind = MACHINES[rule]

    def new_machine():
        tried.append(None)
        return getattr(module, kind)(journals)

    try:
        with without(rule):
            search(new_machine, examples, module.STEPS, is_long=False)
    except (Fault, FlowFault, SteeringFault) as fault:
        # The same history must pass with the rule in place, or the fault would say nothing about the rule.
        # Hypothesis attaches the history to the error as Python code.
        history = "\n".join(fault.__notes__)
        exec(history[history.index("state = ") :], vars(module) | {kind: new_machine, "decimal": decimal})
        return True, len(tried) - 2, str(fault)  # The last history was played three times.
    return False, len(tried), "NOT NOTICED"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.mutations", description=__doc__)
    parser.add_argument("rules", nargs="*", metavar="RULE", help=f"of: {', '.join(RULES)} (default: all)")
    parser.add_argument("--postgres", action="store_true", help="start a PostgreSQL server for the journals")
    parser.add_argument("--examples", type=int, default=1000, help="histories for each rule (default: %(default)s)")
    options = parser.parse_args()
    if unknown := set(options.rules) - RULES.keys():
        parser.error(f"there is no rule {unknown.pop()!r}")
    logging.disable()
    passed = True
    database = servers.postgres(durable=False) if options.postgres else nullcontext()
    with tempfile.TemporaryDirectory() as scratch, database as server:
        journals = new_journals(f"{server.url}?schema=journal" if server else f"{scratch}/runs.db")
        for rule in options.rules or RULES:
            is_noticed, tried, said = verdict_on(rule, journals, options.examples)
            print(f"{rule:27}{tried:5} histories  {said:.200}", flush=True)
            passed &= is_noticed
    sys.exit(not passed)


if __name__ == "__main__":
    main()
