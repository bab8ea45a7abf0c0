"""What the journal stores: its tables, the Python rows that stand for them, and their encryption.

    tables.py   The tables and views in SQL, with the meaning of their columns. Start here.
    rows.py     A Python type for each kind of row, and the lookups by which transitions find rows.
    codec.py    The classes with which `rows.py` maps those types to columns.
    formats.py  The list of formats, and the bits of the schema that are needed without SQLAlchemy.
    labels.py   The title, search text and tool list in a run's row.

The rest serve encrypted journals. `keys.py` parses the user's key, `cipher.py` has the cryptography, `sealing.py`
applies it to rows, and `damage.py` deals with values that cannot be decrypted.
"""
