"""Makes a fork wait until no other thread is loading something for this package.

Slow libraries are imported on first use, by this package and by those that it calls. A thread holds a module's lock
while it imports it. A child that is forked just then inherits the lock without the thread, and hangs when it needs the
module. OpenSSL holds locks in the same way while it loads certificates, and so does `functools.cached_property` before
Python 3.12. None of these locks can be taken from here, so a fork looks at the other threads' stacks and waits.
"""

import concurrent.futures.thread
import sys
import time
import traceback
from types import CodeType, FrameType

_POLL_SECONDS = 0.002
_MAX_POLLS = 5000
"""The most polls, which take at least ten seconds. An import may itself be waiting for the thread that forks."""
_QUIET_POLLS = 10
"""The polls that must find nothing once a fork has had to wait, since one import usually follows another."""

# The OpenAI SDK and asyncio do a part of our loading in an executor's threads. That module is imported above because
# its own fork hooks fail if it is first imported while a fork is waiting.
_OUR_CALLERS = (f"{__package__}.", concurrent.futures.thread.__name__)


def wait_for_other_threads() -> None:
    """Return when no other thread is loading something on behalf of this package."""
    # This starts a new turn with the GIL, so that another thread is unlikely to run between our look and the fork.
    time.sleep(0)
    quiet_from = 0
    for poll in range(_MAX_POLLS):
        # The current thread is recognised by being in this module. Under gevent, its id would be a greenlet's.
        if any(_is_loading(frame) for frame in sys._current_frames().values() if frame.f_globals is not globals()):
            quiet_from = poll + _QUIET_POLLS
        elif poll >= quiet_from:
            return
        time.sleep(_POLL_SECONDS)


def _is_loading(innermost: FrameType) -> bool:
    """Return True if this stack holds such a lock in code that this package has called.

    Other imports do not count, since a whole program may run inside the import of its main module.
    """
    holds_lock = False
    for frame, _ in traceback.walk_stack(innermost):
        if holds_lock and str(frame.f_globals.get("__name__")).startswith(_OUR_CALLERS):
            return True
        holds_lock = holds_lock or _takes_lock(frame.f_code)
    return False


def _takes_lock(function: CodeType) -> bool:
    return (
        function.co_filename.startswith("<frozen importlib")
        or function.co_name in ("create_default_context", "create_ssl_context")  # Those of ssl and of httpx.
        # An executor's own fork hook would wait for this one, and meanwhile the new job would start loading.
        or function.co_qualname == "ThreadPoolExecutor.submit"
        or (sys.version_info < (3, 12) and function.co_qualname == "cached_property.__get__")
    )
