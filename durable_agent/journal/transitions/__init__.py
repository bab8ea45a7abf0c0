"""The changes that runs and people make to the journal. Start with `calls.py`.

A *transition* is a function that takes a `Transaction`, reads and changes rows in memory, and is committed as a whole
or not at all. It may be run several times before it commits, so it must do nothing else. `storage/transaction.py`
explains why. A process that executes a run passes its `Tenure`, which proves that it still owns the run.

    Building blocks   entries, effects, questions, family
    A call            calls, attempts, waits
    Duplicates        precedents, renames, permissions
    A run             runs, pauses, schedule, workflows, cancellations
    What people do    answers, edits, messages, releases
    Undoing           undoing, undos
    Forks             forks, lineage
    Bookkeeping       announcements, guards
"""
