"""The journal: the database that records every run, and all the code that reads and writes it.

    api.py         `Journal`, the public class. Its read-only methods are in `reading.py`.
    transitions/   Every change that a run or a person makes, each as one atomic function.
    queries/       Every read, as SQL that works on both SQLite and PostgreSQL.
    schema/        The tables, and how their rows are encoded, encrypted and migrated.
    storage/       Connections, locks, and the thread that commits transitions in batches.
    retention/     Pruning, erasing, backups, and encrypting an existing journal.

Start with `api.py` to see what users can do, and with `transitions/calls.py` to see how a side effect is recorded.
"""
