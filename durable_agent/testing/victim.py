"""Runs and kills the child processes of one crash point.

Each is a fork, so closures and local tools need no pickling.
"""

import gc
import json
import os
import select
import signal
import sys
import threading
import time
import traceback
import uuid
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NoReturn

from durable_agent import RunPausedError, clock
from durable_agent.testing import probes
from durable_agent.testing.unit import skip_backoff

End = Literal["completed", "raised", "paused", "killed", "error", "timed out"]


class Victim:
    """The series of processes that execute one run. The one that reaches the boundary named `target` is killed.

    Each child reports what it does through the file `log`, which the parent reads once the child has ended.
    """

    def __init__(
        self, target: str | None, log: Path, timeout: float, skip_waits: bool, raises: type[Exception] | None
    ) -> None:
        self._raises = raises
        self.crossed: list[str] = []
        """The names of the boundaries that the processes have crossed, in order."""
        self.effects: list[str] = []
        """The names of the tools with a side effect whose bodies returned."""
        self.problem: str | None = None
        self._target, self._log, self._timeout, self._skip_waits = target, log, timeout, skip_waits
        self._deadline = time.monotonic() + timeout
        self._counts: Counter[str] = Counter()
        self._skipped = 0.0
        self._id = uuid.uuid4().hex

    def call(self, run: Callable[[], object]) -> End:
        """Call `run` in a new child process, and return how that process ended."""
        self._log.write_bytes(b"")
        _flush()
        hangup, held = os.pipe()
        with warnings.catch_warnings():
            # The journal makes its own threads safe to fork. If the child inherits another thread's lock and hangs, the
            # deadline reports it.
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            pid = os.fork()
        if not pid:
            self._live(run)
        os.close(held)
        code = self._wait(pid, hangup)

        end: End | None = None
        for kind, value in map(json.loads, self._log.read_bytes().split(b"\n")[:-1]):
            if kind == "crossed":
                self.crossed.append(self._count(value))
            elif kind == "effect":
                self.effects.append(value)
            elif kind == "skipped":
                self._skipped += value
            else:
                end, self.problem = kind, value
        if end:
            return end
        last = f"The last boundary it passed: {self.crossed[-1] if self.crossed else 'none'}."
        if code is None:
            self.problem = f"The run did not end within {self._timeout:g} s. {last} If it is only slow, raise timeout."
            return "timed out"
        self.problem = f"The process ended by itself, with {'signal' if code < 0 else 'status'} {abs(code)}. {last}"
        return "error"

    def pass_time(self, until: datetime) -> bool:
        """Let time pass up to `until` for the next process, by moving its clock or by sleeping.

        Return False if the sleep would take longer than the point has left.
        """
        seconds = max((until - clock.now()).total_seconds() - self._skipped, 0)
        if self._skip_waits:
            self._skipped += seconds
        elif time.monotonic() + seconds < self._deadline:
            time.sleep(seconds)
        else:
            return False
        return True

    def _count(self, boundary: str) -> str:
        """Return a unique name for this crossing of a boundary, such as "after tool refund #2".

        Crossings are counted by name and not by position, so that concurrent reads may finish in any order.
        """
        self._counts[boundary] += 1
        return boundary if self._counts[boundary] == 1 else f"{boundary} #{self._counts[boundary]}"

    def _wait(self, pid: int, hangup: int) -> int | None:
        """Return the child's exit code, or kill it and return None at the deadline.

        The pipe `hangup` closes as the child ends, unless a tool has forked a process that holds it, so this also
        polls.
        """
        code, poll = None, select.poll()
        poll.register(hangup)
        try:
            while code is None and time.monotonic() < self._deadline:
                if poll.poll(50):
                    time.sleep(0.001)
                ended, status = os.waitpid(pid, os.WNOHANG)
                code = os.waitstatus_to_exitcode(status) if ended else None
        finally:
            os.close(hangup)
            if code is None:
                os.kill(pid, signal.SIGKILL)
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)  # This ends whatever a hung tool was waiting for.
                os.waitpid(pid, 0)
        return code

    def _live(self, run: Callable[[], object]) -> NoReturn:
        """Execute the run in the child, and exit.

        The child must not go on with its parent's tests, or run its clean-up.
        """
        try:
            gc.freeze()  # A collection would touch, and so copy, every page of the parent's heap.
            os.setsid()
            # The alarm ends this process if the parent is killed first.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(int(self._timeout) + 5)
            log, turn = os.open(self._log, os.O_WRONLY | os.O_APPEND), threading.Lock()

            def tell(kind: str, value: Any = None) -> None:
                os.write(log, json.dumps([kind, value]).encode() + b"\n")

            def cross(boundary: str) -> None:
                with turn:
                    tell("crossed", boundary)
                    if self._count(boundary) == self._target:
                        tell("killed")
                        os.kill(os.getpid(), signal.SIGKILL)

            end, problem = "completed", None
            try:
                with skip_backoff() if self._skip_waits else nullcontext():
                    probes.watch_boundaries(cross, lambda tool: tell("effect", tool))
                    probes.keep_receipts_apart(self._id)
                    if self._skip_waits:
                        probes.skip_long_sleeps(self._skipped, lambda seconds: tell("skipped", seconds))
                    run()
            except RunPausedError:
                end = "paused"
            except BaseException as error:
                is_meant = self._raises and isinstance(error, self._raises)
                end, problem = ("raised", None) if is_meant else ("error", describe(error))
            turn.acquire()  # A thread that outlives the run crosses nothing more.
            tell(end, problem)
            _flush()
        finally:
            os._exit(0)


def describe(error: BaseException) -> str:
    """Return the error as text, under the innermost line of its traceback outside this package and Python's library."""
    ours = (str(Path(__file__).parent.parent) + os.sep, os.path.dirname(threading.__file__) + os.sep)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    place = [f"{frame.filename}:{frame.lineno}: {frame.line}\n" for frame in frames[-1:]]
    return "".join([*place, *traceback.format_exception_only(error)]).rstrip()


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
