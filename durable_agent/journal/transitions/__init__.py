"""The changes that runs and people make to the journal. Start with `calls.py`."""
