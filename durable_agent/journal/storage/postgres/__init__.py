"""A journal in a PostgreSQL schema. Start with `backend.py`."""
