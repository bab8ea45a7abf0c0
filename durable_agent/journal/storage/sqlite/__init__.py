"""The backend that keeps a journal in a SQLite file. Start with `backend.py`.

backend.py  The connections to one journal, and creating or migrating it.
link.py     The statements that load and save the rows of a commit.
locks.py    The lock files that show who is alive and who is writing.
files.py    Checks that the file is safe to use, and is still the same file.
upkeep.py   Shrinking and wiping the file.
"""
