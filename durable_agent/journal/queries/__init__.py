"""Reading the journal, in SQL that both databases take. Start with `lookups.py`."""
