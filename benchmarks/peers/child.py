"""The process that holds one system. A line of JSON on stdin calls a method of `Child`, and one on stdout answers.

Its imports count towards every system's start-up, so they are few. Times are from the monotonic clock, which all
processes share.
"""

import gc
import importlib
import json
import sys
import time

from benchmarks.peers.world import ANSWER, System, World, expect, receipt


class Child:
    def __init__(self, module: str, variant: str) -> None:
        self._module, self._variant = f"benchmarks.peers.{module}", variant

    def open(
        self, location: str, steps: int, mishap: str | None = None, ledger: str | None = None, shape: str | None = None
    ) -> float:
        """Return the time at which the agent was defined and the journal not yet touched."""
        self._world = World(steps, mishap, ledger, shape)
        kind: type[System] = importlib.import_module(self._module + ("_workflow" if shape else "")).System
        self._system = kind(self._variant, self._world)
        began = time.monotonic()
        self._system.open(location)
        return began

    def run(self, orders: list[str]) -> tuple[float, float, list[str]]:
        began = time.monotonic()
        answers = self._system.run(orders)
        return began, time.monotonic(), answers

    def resume(self, order: str) -> tuple[float | None, str]:
        answer = self._system.resume(order)
        return self._world.first_call_at, answer

    def fork(self, order: str) -> str:
        return self._system.fork(order)

    def run_twice(self, order: str) -> str:
        """The first turn of a conversation ends with a charge's timeout, and its user asks again."""
        try:  # noqa: SIM105 - contextlib would count towards the start-up
            self._system.run([order])
        except TimeoutError:
            pass
        return self._system.next_turn(order)

    def check(self, orders: list[str], answers: list[str], first_step: int = 0) -> None:
        steps = range(self._world.steps)
        expect("answers", answers, [ANSWER] * len(orders))
        expect("effects", sorted(self._world.charges), sorted((o, n) for o in orders for n in steps[first_step:]))
        for order in orders:
            expect(f"recorded results of {order}", self._system.recorded(order), [receipt(order, n) for n in steps])
        self._system.check_syncs()

    def close(self) -> None:
        self._system.close()
        del self._system
        gc.collect()


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    child = Child(*sys.argv[1:])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(child, method)(*arguments)), file=replies, flush=True)
