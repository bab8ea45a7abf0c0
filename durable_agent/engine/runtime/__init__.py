"""Tasks, threads and cancellation: what keeps a side effect from being cut off halfway. Start with `session.py`.

session.py      Hosts a run in its own task, and says where it may be interrupted.
invoke.py       Calls a user's function under a deadline.
threads.py      Runs sync functions in threads, and coroutines for blocking callers.
shared_loop.py  Keeps the event loop that all blocking callers share.
listener.py     Hands events to `on_event`.
places.py       Limits how many runs of a worker are working at once.
ancestry.py     Stops a nested run from waiting for the run that contains it.
"""
