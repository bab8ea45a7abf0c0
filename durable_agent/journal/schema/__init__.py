"""What the journal stores: its tables, their formats, and the rows that stand for them. Start with `tables.py`."""
