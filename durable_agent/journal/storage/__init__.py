"""The layer that commits the journal's changes to SQLite or PostgreSQL, and knows which processes are alive.

The engine changes the journal through *transitions*: functions that read and change rows in memory. A transition passes
through these modules, which are best read in this order:

    store.py        The open journal, to which callers hand their transitions and queries.
    writer.py       The thread that takes transitions from a queue and commits them together.
    batch.py        One such commit: load the rows, run the transitions, save.
    transaction.py  The rows of that commit in memory, as a transition sees them.
    db.py           The interfaces that `sqlite/` and `postgres/` implement.

An *owner* is the name under which a process holds runs and attempts. See `processes.py`.
"""
