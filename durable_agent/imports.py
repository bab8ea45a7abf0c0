"""Keeping a fork from cutting through one of our imports.

Slow libraries are imported on first use, by this package and by those that it calls. A thread holds a module's lock
while it imports it. A child that is forked just then inherits the lock without the thread, and hangs when it needs
the module. Python 3.11's `functools.cached_property` holds a lock in the same way.
"""

import concurrent.futures.thread  # noqa: F401  Its fork hooks fail if it is first imported while a fork is waiting.
import functools
import sys
import time
import traceback
from types import FrameType

_POLL_SECONDS = 0.002
_MAX_POLLS = 5000
"""At least ten seconds. The limit is for an import that is itself waiting for the thread that forks."""


def wait_for_other_threads() -> None:
    """Return when no other thread is loading something on behalf of this package."""
    for poll in range(_MAX_POLLS):
        # Even a sleep of no length starts a new turn with the GIL, so that no import begins before the fork.
        time.sleep(_POLL_SECONDS if poll else 0)
        # This thread is the one that is in this function. Under gevent, its id would be a greenlet's.
        if not any(_is_loading(frame) for frame in sys._current_frames().values() if frame.f_globals is not globals()):
            return


def _is_loading(innermost: FrameType) -> bool:
    """Only what our code has called counts. A whole program may run inside the import of its main module."""
    holds_lock = False
    for frame, _ in traceback.walk_stack(innermost):
        module = str(frame.f_globals.get("__name__"))
        if holds_lock and module.partition(".")[0] == __package__:
            return True
        is_import = frame.f_code.co_filename.startswith("<frozen importlib")
        holds_lock = holds_lock or is_import or frame.f_code is functools.cached_property.__get__.__code__
    return False
