"""How hard the database works for a journal's reads, as a count that does not depend on the machine's speed."""

from functools import partial

from durable_agent.journal.storage.store import Store

_ROWS_READ = """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
    WHERE relnamespace = CAST(current_schema() AS regnamespace)"""


class Effort:
    """Counts tens of instructions on SQLite, and rows and index entries on PostgreSQL."""

    def __init__(self, monkeypatch, database):
        self.spent = 0
        read, counted = Store.read, self._on_sqlite if database == "sqlite" else self._on_postgres
        monkeypatch.setattr(Store, "read", lambda store, *args: read(store, counted, *args))

    def counting(self, query):
        """The same query, counted also when a commit makes it. That works only on SQLite."""
        return lambda db, *args, **keywords: self._on_sqlite(db, partial(query, **keywords), *args)

    def _on_sqlite(self, db, query, *args):
        def tick():
            self.spent += 1

        db.cursor.connection.set_progress_handler(tick, 10)
        try:
            return query(db, *args)
        finally:
            db.cursor.connection.set_progress_handler(None, 0)

    def _on_postgres(self, db, query, *args):
        (before,) = db.one(_ROWS_READ)
        result = query(db, *args)
        self.spent += int(db.one(_ROWS_READ)[0] - before)
        return result
