"""Backing up a journal, removing data from it, and encrypting it.

    prune.py       Removing old finished runs. Start here.
    erase.py       Removing the content of chosen runs, from the tables and from the disk.
    backup.py      Copying the journal.
    encryption.py  Encrypting a journal or changing its key.

A pruned or erased run leaves a *tombstone*: its row without content, which keeps its id from being used again.
The other modules are steps of these operations.
"""
