"""What the guards of the released commit leave in a journal, written in a process of its own."""

import pickle
import sys
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import frameworks
from pydantic import BaseModel

import durable_agent
from durable_agent import Journal, RunPausedError
from durable_agent.integrations.guard import guarded_call

AGENTS = [frameworks.pydantic_ai, frameworks.openai_agents, frameworks.langchain]
CALLS = {
    "charge": {"order_id": "A", "amount": 80, "note": "torn box"},
    "ship": {"parcel": {"to": "Ann", "weight": 2}},
}


class Parcel(BaseModel):
    to: str
    weight: Decimal
    speed: str = "slow"


def tool_named(name, keys, fails=False):
    """`keys` gets the provider key of each attempt."""

    def act():
        keys.append(guarded_call().idempotency_key)
        if fails:
            raise ConnectionError
        return f"receipt {len(keys)}"

    def charge(order_id: str, amount: Decimal, note: str = "", currency: str = "USD") -> str:
        return act()

    def ship(parcel: Parcel) -> str:
        return act()

    return {"charge": charge, "ship": ship}[name]


def keywords(journal, agent, name, story):
    options = {name: {"needs_approval": story in ("asked", "approved")}}
    return {"journal": journal, "work_id": "ticket", "tenant": f"{agent.__name__}/{name}/{story}", "options": options}


def write(url):
    """Returns the provider keys and the history of each story, by its tenant."""
    left = {}
    with Journal(url) as journal:
        for agent in AGENTS:
            for name, args in CALLS.items():
                for story in ("done", "doubt", "asked", "approved", "pruned", "erased", "released"):
                    keys, chat, given = [], frameworks.Chat((name, args)), keywords(journal, agent, name, story)
                    with suppress(RunPausedError):
                        agent(tool_named(name, keys, fails=story == "doubt"), chat, given)
                    tenant = given["tenant"]
                    left[tenant] = keys, chat.messages
                    if story == "approved":
                        journal.resolve(journal.pending(tenant=tenant)[0].id, "approve")
                    elif story == "pruned":
                        journal.prune(timedelta(0), tenant=tenant)
                    elif story == "erased":
                        journal.erase(tenant=tenant)
                    elif story == "released":
                        run_id = journal.runs(tenant=tenant)[0].run_id
                        journal.release(run_id, journal.timeline(run_id)[-1].seq)
    return left


if __name__ == "__main__":
    assert Path(durable_agent.__file__).is_relative_to(sys.argv[2])
    sys.stdout.buffer.write(pickle.dumps(write(sys.argv[1])))
