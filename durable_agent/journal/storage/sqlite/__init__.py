"""A journal in a SQLite file. Start with `backend.py`."""
