"""A marker in each kind of content is found in a plain journal, and nowhere in what an encrypted one leaves."""

import re
from datetime import timedelta

import psycopg
import pytest
from markers import forget_receipts, found_in, plant, stored
from plain_sql import select

from durable_agent import Journal, new_key
from durable_agent.journal.schema import tables

pytestmark = pytest.mark.plain_journal


@pytest.fixture(autouse=True)
def _own_receipts(journal_url):
    yield
    if "://" in journal_url:
        forget_receipts(journal_url)


def copies(url, key, backup):
    """What is on disk while the journal is open, and then in its backup."""
    with Journal(url, key=key) as journal:
        live = stored(url)
        journal.backup(backup)
    return [live, stored(str(backup))]


def hashes(url):
    """Whatever looks like one, in any column. The names of processes are random, and no hashes of content."""
    values = (
        value for table in tables.metadata.tables for row in select(url, f"SELECT * FROM {table}") for value in row
    )
    return {
        value
        for value in values
        if (isinstance(value, int) and abs(value) > 2**40) or re.search(r"[0-9a-f]{32}|^[\w-]{16}$", str(value))
    } - {value for (value,) in select(url, "SELECT DISTINCT owner FROM runs")}


def test_journal_that_is_encrypted_from_the_start_has_no_marker(journal_url, tmp_path):
    plain, key = str(tmp_path / "plain.db"), new_key()
    with Journal(plain) as journal:
        marks = plant(journal, plain)
        assert found_in(stored(plain), marks) == set(marks)
    with Journal(journal_url, key=key) as journal:
        assert plant(journal, journal_url) == marks  # So the provider keys are the same, too.
        assert not found_in(stored(journal_url), marks)
    assert not any(found_in(copy, marks) for copy in copies(journal_url, key, tmp_path / "backup.db"))
    assert len(hashes(plain)) > 30
    assert not hashes(plain) & hashes(journal_url)


def test_converted_journal_has_no_marker_and_nothing_that_an_old_key_opens(journal_url, tmp_path):
    with Journal(journal_url) as journal:
        marks = plant(journal, journal_url)
    on_disk, backed_up = (found_in(copy, marks) for copy in copies(journal_url, None, tmp_path / "plain.db"))
    assert on_disk == set(marks)
    assert backed_up == set(marks)
    plain_hashes, first, second = hashes(journal_url), new_key(), new_key()

    done = Journal.encrypt(journal_url, key=first)
    assert (done.before, done.receipts, done.guard_ids) == ("plain", 1, 1)
    assert not any(found_in(copy, marks) for copy in copies(journal_url, first, tmp_path / "first.db"))
    [guards_id] = plain_hashes & hashes(journal_url)
    assert guards_id.startswith("ship-")

    sealed = select(
        journal_url, "SELECT content FROM entries WHERE content IS NOT NULL UNION SELECT secret FROM encryption"
    )
    old = {value: value[:60] for (value,) in sealed}
    assert found_in(stored(journal_url), old) == set(old)
    assert Journal.encrypt(journal_url, key=second, old_key=first).before == "old key"
    assert not any(found_in(copy, marks | old) for copy in copies(journal_url, second, tmp_path / "second.db"))


@pytest.mark.only_on("postgres")
def test_postgres_keeps_no_marker_in_the_tables_files_or_statistics(journal_url, postgres):
    with Journal(journal_url) as journal:
        marks = plant(journal, journal_url)
        for name in ("one", "two"):
            journal.deliver("waiting", name, marks["delivery"])
        psql(journal_url, f"ANALYZE {', '.join(tables.metadata.tables)}")
        journal.cancel("waiting")
        journal.prune(timedelta(0))  # That empties `deliveries`, which keeps its statistics.

    def left():
        psql(journal_url, "CHECKPOINT")
        own = "relnamespace = CAST(current_schema() AS regnamespace)"
        paths = select(
            journal_url,
            f"""SELECT pg_relation_filepath(oid) FROM pg_class WHERE relkind IN ('r', 'i', 't')
            AND ({own} OR oid IN (SELECT reltoastrelid FROM pg_class WHERE {own}))""",
        )
        files = b"".join((postgres.folder / "data" / path).read_bytes() for (path,) in paths)
        quoted = select(journal_url, "SELECT CAST(s AS text) FROM pg_stats s WHERE schemaname = current_schema()")
        return found_in(files, marks), found_in(str(quoted).encode(), marks)

    in_files, in_statistics = left()
    assert "run's error" in in_files and {"delivery", "argument"} <= in_statistics
    Journal.encrypt(journal_url, key=new_key())
    assert left() == (set(), set())


def psql(url, statement):
    server, _, schema = url.partition("?schema=")
    with psycopg.connect(server, options=f"-c search_path={schema}", autocommit=True) as db:
        db.execute(statement)
