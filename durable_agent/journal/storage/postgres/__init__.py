"""The backend that keeps a journal in a PostgreSQL schema. Start with `backend.py`.

backend.py   The sessions of one journal, and what happens when one is lost.
link.py      The statements that load and save the rows of a commit.
pipeline.py  Sending many statements in one round trip.
sessions.py  Opening and configuring a session, and advisory locks.
stalls.py    Noticing a connection that will never answer.
upkeep.py    Rewriting the tables after encrypting.
urls.py      Accepting URLs that were written for other drivers.
"""
