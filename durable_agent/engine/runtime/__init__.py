"""Tasks, threads and cancellation. Start with `session.py`."""
