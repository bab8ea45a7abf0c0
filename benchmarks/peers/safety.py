"""How many charges each system makes when one is wanted and something goes wrong."""

from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.journals import new_file
from benchmarks.peers.processes import Process
from benchmarks.peers.workloads import Contestant
from benchmarks.peers.world import NotDoneError

MISHAPS = {
    "die-in-tool": "Killed after the charge, then resumed",
    "repeat": "Asked for again under a new call id",
    "timeout": "Posted, then timed out, with retries on",
    "fork": "Charged, then forked from before the charge",
    "reword": "Posted and timed out, then asked for in other words in the next turn",
}


class Outcome(NamedTuple):
    charges: int
    ending: str


def outcome_of(contestant: Contestant, mishap: str) -> Outcome:
    (process,) = contestant.warm(1)
    with new_file() as path:
        ledger = Path(path).with_name("ledger")
        ledger.touch()
        if mishap == "die-in-tool":
            with closing(Process(contestant.config)) as victim:
                victim.ask("open", path, 1, mishap, str(ledger))
                victim.run_until_killed("order")
            process.ask("open", path, 1, None, str(ledger))
            _, ending = process.ask("resume", "order")
        elif mishap == "reword":
            process.ask("open", path, 1, mishap, str(ledger))
            ending = process.ask("run_twice", "order")
        else:
            process.ask("open", path, 2 if mishap == "repeat" else 1, mishap, str(ledger))
            _, _, (ending,) = process.ask("run", ["order"])
            if mishap == "fork":
                ending = process.ask("fork", "order")
        process.ask("close")
        charges = len(ledger.read_text().splitlines())
    if not charges:
        raise NotDoneError(f"{contestant.config.label} made no charge in the case {MISHAPS[mishap]!r}.")
    return Outcome(charges, ending)
