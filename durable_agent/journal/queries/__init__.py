"""Reading the journal, in SQL that works on both SQLite and PostgreSQL. Start with `lookups.py`.

A query is a function that takes a `Db` and changes nothing. Callers run it with `Store.read`.

    Single records    lookups, details, origins, feed
    Filtered lists    lists (runs), calls, inbox (questions), with filters and search
    Figures           summaries
    For the engine    history, guarded
    For workers       schedule, announcements
    For new code      deploys, recordings
"""
