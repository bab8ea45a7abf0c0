"""What the state machines share: a new journal for each history, real kills, and the settings of the search."""

import gc
import itertools
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, run_state_machine_as_test
from world import PATIENCE, die

import durable_agent as da
from durable_agent import clock

EXAMPLES = int(os.environ.get("MACHINE_EXAMPLES", 0))
"""If it is set, the search tries that many histories from a random seed, and shrinks one that fails."""

picks = st.integers(0, 5)


def mostly(usual, *others):
    return st.sampled_from([usual] * 2 * len(others) + list(others))


def new_journals(url):
    """Yields the locations of empty journals beside the one at `url`."""
    if "://" not in url:
        da.Journal(url).close()
    for n in itertools.count():
        # Copying an empty file is quicker than making its tables.
        yield f"{url}_{n}" if "://" in url else shutil.copy(url, f"{url}.{n}")


def search(new_machine, examples, steps, *, is_long=bool(EXAMPLES)):
    profile = settings(
        max_examples=EXAMPLES if is_long else examples,
        stateful_step_count=20 if is_long else steps,
        derandomize=not is_long,
        database=None,
        # Shrinking takes minutes, so only the long search does it.
        phases=[Phase.generate, Phase.shrink] if is_long else [Phase.generate],
        report_multiple_bugs=False,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(new_machine, settings=profile)


class JournalMachine(RuleBasedStateMachine):
    """`ledger` is all that outlives a process besides the journal. It has the time as `now`, and a list of `faults`."""

    def __init__(self, journals, ledger):
        super().__init__()
        self.ledger, self.runs, self.exits = ledger, [], ExitStack()
        self.handover = Path(self.exits.enter_context(tempfile.TemporaryDirectory()), "ledger")
        self.exits.enter_context(patch.object(clock, "now", lambda: self.ledger.now))
        self.journal = self.exits.enter_context(da.Journal(next(journals)))

    def check_that_all_ends_and_nothing_is_lost(self):
        raise NotImplementedError

    def teardown(self):
        with self.exits:
            if self.runs and not sys.exception():
                self.check_that_all_ends_and_nothing_is_lost()

    def pick_run(self, pick):
        return self.runs[-1 - pick % len(self.runs)]

    def in_doomed_process(self, function):
        """Call the function in a fork, which is killed when it calls `crash`, or else when it has returned."""
        if not (pid := os.fork()):
            gc.freeze()  # A collection would copy the parent's whole heap.
            try:
                function()
            except BaseException:
                self.ledger.faults.append(traceback.format_exc())
            finally:
                self.crash()
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
        self.ledger = pickle.loads(self.handover.read_bytes())
        # PostgreSQL takes a moment to notice that its client has gone.
        deadline = time.monotonic() + PATIENCE
        while self.journal.runs(status="running"):
            assert time.monotonic() < deadline
            time.sleep(0.001)

    def crash(self):
        try:
            self.handover.write_bytes(pickle.dumps(self.ledger))
        finally:
            die()
