"""Power loss, which SIGKILL cannot show: the page cache survives a process.

A run is traced with strace. Its system calls are played onto a model of a disk, which keeps for certain only
what was synced. Each state that this disk could be left in is then resumed against the effects made so far.
"""

import random
import re
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import pytest
from processes import environment_for
from world import Gateway, needs, run

from durable_agent import SideEffectRetryBlockedError
from durable_agent.testing import call

ORDERS = "ABC"
# An intent that shares its reply's commit, one with a commit of its own, and one in a later step.
SCRIPT = [[call("refund", order_id=order, amount=80) for order in part] for part in ("AB", "C")]
FILES = ("runs.db", "runs.db-wal", "runs.db-journal")
HEX = r"((?:\\x[0-9a-f]{2})*)"


def traced_run(folder, synchronous=None):
    connect = sqlite3.connect

    def careless(*args, **kwargs):
        connection = connect(*args, **kwargs)
        connection.execute(f"PRAGMA synchronous = {synchronous}")
        connection.set_authorizer(lambda _, name, *rest: sqlite3.SQLITE_IGNORE if name == "synchronous" else 0)
        return connection

    if synchronous:
        sqlite3.connect = careless
    run(f"{folder}/runs.db", [Gateway(f"{folder}/ledger").refund_tool()], *SCRIPT)


def trace(folder, *args):
    """The calls that succeeded in `folder`, in the order they ended, as (call, file name, data, last argument)."""
    needs(shutil.which("strace"), "strace is not installed")
    calls = "trace=openat,write,pwrite64,ftruncate,fsync,fdatasync,?unlink,unlinkat"
    strace = ["strace", "-f", "--seccomp-bpf", "-z", "-y", "-xx", "-s", "70000", "-e", calls, "-o", folder / "trace"]
    program = "import sys, test_power_loss; test_power_loss.traced_run(*sys.argv[1:])"
    subprocess.run([*strace, sys.executable, "-c", program, folder, *args], env=environment_for(traced_run), check=True)
    events = []
    for name, arguments in re.findall(r"^\d+ +(\w+)\((.*)\) += ", (folder / "trace").read_text(), re.MULTILINE):
        by_name = name in ("openat", "unlink", "unlinkat")
        quoted = unhex(re.search(f'"{HEX}"', arguments))
        path = Path((quoted if by_name else unhex(re.search(f"<{HEX}>", arguments))).decode())
        if folder in (path, path.parent):
            events.append((name, "." if path == folder else path.name, quoted, arguments.rpartition(", ")[2]))
    return events


def unhex(match):
    return bytes.fromhex(match[1].replace("\\x", "")) if match else b""


class Disk:
    """Content lasts once its file is synced. A file's creation or removal lasts once the folder is."""

    def __init__(self):
        self.names, self.synced_names = {}, {}
        self.ledger = b""

    def play(self, name, file, data, last):
        if file == "ledger" and name == "write":
            self.ledger += data
        elif file == "." and name.endswith("sync"):
            self.synced_names = dict(self.names)
        elif file not in FILES:
            pass
        elif name == "openat":
            self.names.setdefault(file, {"synced": b"", "cached": []})
        elif name.startswith("unlink"):
            del self.names[file]
        elif name.endswith("sync"):
            self.names[file].update(synced=written(self.names[file], lambda: True), cached=[])
        else:
            assert name in ("pwrite64", "ftruncate")
            self.names[file]["cached"].append((int(last), data if name == "pwrite64" else None))

    def after_power_loss(self, survives=lambda: False):
        return tuple((name, written(file, survives)) for name, file in self.synced_names.items())


def written(file, survives):
    content = bytearray(file["synced"])
    for offset, data in file["cached"]:
        if survives():
            content = content.ljust(offset, b"\0")
            content[offset : None if data is None else offset + len(data)] = data or b""
    return bytes(content)


def restore(folder, files):
    folder.mkdir()
    for name, content in files:
        (folder / name).write_bytes(content)
    return folder / "runs.db"


def intents_on_disk_at_each_effect(events, folder):
    disk, found = Disk(), []
    for n, event in enumerate(events):
        # The tool opens the ledger before it writes, so this is the first that the world sees of it.
        if event[:2] == ("openat", "ledger"):
            with closing(sqlite3.connect(restore(folder / f"intent{n}", disk.after_power_loss()))) as db:
                has_schema = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'in_flight'").fetchone()
                rows = db.execute("SELECT json_extract(args, '$.order_id') FROM in_flight") if has_schema else []
                found.append([order for (order,) in rows])
        disk.play(*event)
    return found


def resume_every_state(events, folder):
    """Counts the endings. The power fails before each sync and at the end, with none or some of the cache written."""
    disk, states, chance = Disk(), {}, random.Random(0)
    for event in [*events, ("fsync", ".", b"", "")]:
        if event[0].endswith("sync"):
            for share in (0, 0.5, 0.9, 1):
                states[disk.after_power_loss(lambda share=share: chance.random() < share), disk.ledger] = None
        disk.play(*event)

    endings = Counter()
    for n, (files, ledger) in enumerate(states):
        journal = restore(folder / f"state{n}", [*files, ("ledger", ledger)])
        gateway, ending = Gateway(journal.with_name("ledger")), "blocked"
        with suppress(SideEffectRetryBlockedError):
            run(journal, [gateway.refund_tool()], *SCRIPT)
            ending = "completed"
        orders = "".join(entry["order_id"] for entry in gateway.ledger)
        if len(set(orders)) < len(orders):
            ending = "doubled"
        elif ending == "completed" and orders != ORDERS:
            ending = "lost"
        with closing(sqlite3.connect(journal)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        endings[ending] += 1
    return endings


@pytest.fixture
def events(tmp_path_factory):
    return trace(tmp_path_factory.mktemp("traced").resolve())


@pytest.mark.plain_journal
def test_intent_is_synced_before_its_effect_starts(events, tmp_path):
    assert intents_on_disk_at_each_effect(events, tmp_path) == [["A"], ["B"], ["C"]]


def test_journal_resumes_from_any_power_loss_without_a_second_effect(events, tmp_path):
    endings = resume_every_state(events, tmp_path)
    assert endings.keys() == {"completed", "blocked"}


def test_journal_that_does_not_sync_its_commits_is_caught(tmp_path):
    events = trace(tmp_path.resolve(), "NORMAL")
    assert intents_on_disk_at_each_effect(events, tmp_path) == [[], [], []]
    assert resume_every_state(events, tmp_path)["doubled"]
