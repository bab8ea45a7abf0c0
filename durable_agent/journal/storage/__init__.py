"""How changes reach a database, and who is alive. Start with `store.py`."""
