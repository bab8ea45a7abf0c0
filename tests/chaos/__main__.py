"""Kill and freeze four workers at random, let them finish, then hold the journal against the gateway's ledger."""

import argparse
import asyncio
import ctypes
import faulthandler
import json
import mmap
import os
import random
import signal
import socket
import sqlite3
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from unittest.mock import patch

from durable_agent import Journal, JournalError, new_key, run_durable_sync
from durable_agent.engine.workflow import execution
from durable_agent.testing import ScriptedModel, call

from ..mutations.rules import RULES, without
from ..support import delay, servers
from . import gateway, trips, versions, worker
from .audit import audit

WORKERS = 4
MOST_KILLS_AHEAD = 10
DEFAULTS = {"restarts": 0, "effects": 10000, "max_seconds": 1200}
DEFAULTS_ON_POSTGRES = {"restarts": 10, "effects": 4000, "max_seconds": 2400}
"""Work is slower at a distance, so the same number of kills is spread over fewer effects."""


class Children:
    """Forked from this process, which has imported everything, so that a kill costs milliseconds."""

    def __init__(self):
        self._pids = set()
        self._lifeline, self._held_end = os.pipe()
        self.failures = 0
        """How many ended by themselves. Any error that a worker meets ends it, "database is locked" included."""

    def start(self, main):
        if pid := os.fork():
            self._pids.add(pid)
            return pid
        try:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            os.close(self._held_end)
            threading.Thread(target=lambda: (os.read(self._lifeline, 1), os._exit(1)), daemon=True).start()
            asyncio.new_event_loop().run_until_complete(main())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def kill(self, pid):
        os.kill(pid, signal.SIGKILL)
        self._pids.remove(pid)
        if (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) != -signal.SIGKILL:
            print(f"Process {pid} had ended by itself, with code {code}.", file=sys.stderr)
            self.failures += 1

    def close(self):
        for pid in list(self._pids):
            self.kill(pid)


def storm(options, children, start_worker, board, server):
    """Returns when the targets are met and every run has finished, or when the time is up."""
    dice, tally, frozen = random.Random(options.seed), Counter(kills=0, freezes=0, restarts=0), {}
    pids = [start_worker() for _ in range(WORKERS)]
    began = reported = time.monotonic()
    while (now := time.monotonic()) < began + options.max_seconds and not children.failures:
        while board.first_open < board.chats and board.finished[board.first_open]:
            board.first_open += 1
        for pid in [pid for pid, until in frozen.items() if until < now]:
            os.kill(pid, signal.SIGCONT)
            del frozen[pid]
        if tally["restarts"] < min(options.restarts, (options.restarts + 1) * board.effects // options.effects):
            server.restart()
            tally["restarts"] += 1
        if tally["kills"] < options.kills or board.effects < options.effects:
            finished = sum(board.finished[board.first_open : board.chats])
            board.chats = min(board.first_open + finished + options.open_chats, worker.MAX_CHATS)
            victim = dice.randrange(WORKERS)
            # The faults wait for the work. Otherwise, on a slow machine or with a distant server, no worker would
            # live long enough to do any.
            kills_ahead = tally["kills"] - options.kills * board.effects / options.effects
            may_strike = kills_ahead < MOST_KILLS_AHEAD
            if may_strike and dice.random() < (0.1 if kills_ahead > 0 else 0.8):
                frozen.pop(pids[victim], None)
                children.kill(pids[victim])
                pids[victim] = start_worker()
                tally["kills"] += 1
            elif may_strike and not frozen and (dice.random() < 0.1 or not tally["freezes"]):
                os.kill(pids[victim], signal.SIGSTOP)
                frozen[pids[victim]] = now + dice.uniform(0, gateway.EXPIRY)
                tally["freezes"] += 1
        elif board.first_open == board.chats:
            break
        if now > reported + 10:
            reported = now
            print(f"{now - began:.0f} s: {tally['kills']} kills, {board.effects} effects", file=sys.stderr)
        time.sleep(dice.uniform(0, 0.05))
    for pid in pids:
        children.kill(pid)
    return {**tally, "seconds": round(time.monotonic() - began)}


def integrity(location):
    if "://" in location and not location.startswith("sqlite"):
        return None
    with closing(sqlite3.connect(location.rpartition(":///")[2])) as db:
        return db.execute("PRAGMA integrity_check").fetchone()[0]


def needs_a_key(location):
    with patch.dict(os.environ):
        os.environ.pop("DURABLE_AGENT_KEY", None)
        try:
            with Journal(location) as journal:
                journal.runs(limit=1)
        except JournalError as error:
            return "is encrypted" in str(error)
    return False


def chaos(options, scratch, location, server):
    with Journal(location) as journal:
        if journal.runs(limit=1):
            sys.exit("That journal has runs in it. Give --journal a new one.")
    # One run here loads whatever is imported on first use, so that no worker has to.
    with Journal(os.path.join(scratch, "warm.db")) as journal:
        model = ScriptedModel([call("getpid"), "Warm."])
        run_durable_sync(journal=journal, run_id="warm", prompt="Warm up.", model=model, tools=[getpid])
    board = worker.Board.from_buffer(mmap.mmap(-1, ctypes.sizeof(worker.Board)))
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener, closing(Children()) as children:
        address = listener.getsockname()
        children.start(partial(gateway.Gateway(board, options.seed, options.mishaps / 100).serve, listener))
        agents = {version: versions.agent_for(version, address, options.sabotage) for version in versions.VERSIONS}
        url = location.replace("postgresql:", "postgresql+psycopg:") if server else f"sqlite:///{scratch}/app.db"
        database = trips.open_table(url)
        trip = trips.workflow_for(address, database, board.version_of_trip)
        work = partial(worker.work, agents, trip, location, address, board, outages=options.restarts > 0)
        figures = storm(options, children, partial(children.start, work), board, server)
        time.sleep(gateway.EXPIRY)  # A second refund may still be on its way.
        books = gateway.ask(address, verb="ledger")
    # The audit makes several reads for each run, one after another, so it goes around the proxy.
    faults, audited = audit(server.url if server else location, database, board.chats, books["ledger"], books["diary"])
    faults["worker_errors"] = children.failures
    figures["encrypted"] = needs_a_key(location)
    figures |= {"effects": board.effects, "chats": board.chats, "deploys": board.effects // worker.EFFECTS_PER_DEPLOY}
    report = {**figures, "mishaps": books["mishaps"], **audited, **faults}
    report["integrity_check"] = integrity(location)
    enough = figures["kills"] >= options.kills and board.effects >= options.effects
    return report | {"passed": enough and not any(faults.values()) and report["integrity_check"] in ("ok", None)}


def getpid() -> int:
    return os.getpid()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def default_of(option):
    return f"(default: {DEFAULTS[option]}, or {DEFAULTS_ON_POSTGRES[option]} with --postgres)"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--postgres", action="store_true", help="start a PostgreSQL server, a round trip of 1 ms away")
    where.add_argument("--journal", help="a new journal's path or URL (default: a temporary file)")
    parser.add_argument("--restarts", type=int, help=f"crash that server this many times {default_of('restarts')}")
    parser.add_argument("--kills", type=positive, default=2000, help="at least this many (default: %(default)s)")
    parser.add_argument("--effects", type=positive, help=f"at least this many {default_of('effects')}")
    parser.add_argument("--open-chats", type=positive, default=64, help="on offer at once (default: %(default)s)")
    parser.add_argument("--max-seconds", type=positive, help=f"then give up {default_of('max_seconds')}")
    parser.add_argument("--mishaps", type=int, choices=range(91), default=7, metavar="PERCENT", help="of requests")
    parser.add_argument("--seed", type=int, default=0, help="for the faults; the scheduler adds its own chance")
    parser.add_argument("--encrypted", action="store_true", help="with a new key, unless DURABLE_AGENT_KEY has one")
    parser.add_argument("--sabotage", choices=["double", "lose"], help="make a tool lie, to see the verdict fail")
    parser.add_argument("--without", choices=RULES, metavar="RULE", help="take a rule out, as make mutations does")
    options = parser.parse_args()
    if options.restarts and not options.postgres:
        parser.error("--restarts needs --postgres")
    for option, value in (DEFAULTS_ON_POSTGRES if options.postgres else DEFAULTS).items():
        if getattr(options, option) is None:
            setattr(options, option, value)
    if options.postgres and not servers.postgres_programs():
        parser.error("PostgreSQL is not installed")
    if options.encrypted and "DURABLE_AGENT_KEY" not in os.environ:
        if options.journal:
            parser.error("set DURABLE_AGENT_KEY, or nobody could read the journal that --journal keeps")
        os.environ["DURABLE_AGENT_KEY"] = new_key()
    faulthandler.enable()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # A frozen worker cannot end itself.
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        if options.postgres:
            server = stack.enter_context(servers.postgres())
            location = server.url_through(stack.enter_context(delay.delayed(server.port)))
        else:
            server, location = None, options.journal or os.path.join(scratch, "runs.db")
        # A worker lives for tenths of a second here, and a trip has no branch that waits for anything but a step.
        stack.enter_context(patch.multiple(execution, _BRANCH_PATIENCE=0.01, _RECALL_PATIENCE=0.01))
        if options.without:
            stack.enter_context(without(options.without))
        report = chaos(options, scratch, location, server)
    print(json.dumps(report, indent=2))
    sys.exit(not report["passed"])


if __name__ == "__main__":
    main()
