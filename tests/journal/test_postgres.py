"""What only a PostgreSQL journal has: a schema among others, a password, and a pool in front of it."""

import logging
import traceback
from datetime import timedelta
from urllib.parse import quote

import psycopg
import pytest
import servers
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from servers import PASSWORD
from sqlalchemy import NullPool, create_engine
from world import BY_ORDER, REFUND, Gateway, blocked, needs, run

from durable_agent import DurableAgentError, Journal, JournalError, RunConflictError, tool
from durable_agent.journal.schema import formats, tables
from durable_agent.journal.storage import versions
from durable_agent.testing import call


@pytest.fixture
def sql(postgres):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        yield connection.execute


@pytest.fixture
def every_row(sql, postgres_url):
    name = postgres_url.rpartition("=")[2]
    return lambda: str([sql(f"SELECT * FROM {name}.{table}").fetchall() for table in tables.metadata.tables])


def test_application_keeps_its_own_runs_and_alembic_version(postgres, sql):
    sql("CREATE TABLE runs AS SELECT 'marathon' AS name; CREATE TABLE alembic_version AS SELECT 'abc' AS version_num")
    with pytest.raises(JournalError, match="another program's"):
        Journal(f"{postgres.url}?schema=public")
    # The application's own URL, with its own driver.
    with Journal(postgres.url.replace("postgresql:", "postgresql+asyncpg:")) as journal:
        run(journal, [Gateway().refund_tool()], REFUND)
        assert sql("SELECT run_id, status FROM durable_agent.runs").fetchall() == [("run", "completed")]
        journal.prune(timedelta(0))
    assert sql("SELECT * FROM runs, alembic_version").fetchall() == [("marathon", "abc")]
    assert sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'").fetchone() == (2,)
    sql("DROP TABLE runs, alembic_version; DROP SCHEMA durable_agent CASCADE")


@pytest.mark.parametrize("encoding", ["WIN1252", "LATIN1"])
def test_database_that_is_not_utf8_is_refused_before_any_effect(postgres, sql, encoding):
    gateway, name = Gateway(), encoding.lower()
    sql(f"CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    for use in (Journal, lambda url: run(url, [gateway.refund_tool()], REFUND)):
        with pytest.raises(JournalError, match=f"{encoding}.*createdb --encoding UTF8"):
            use(postgres.url.removesuffix("postgres") + name)
    assert gateway.ledger == []


def test_database_with_no_encoding_keeps_any_text(postgres, sql):
    def greet():
        return "Łukasz 🙂"

    sql("CREATE DATABASE no_encoding ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    for _ in range(2):
        result = run(postgres.url.removesuffix("postgres") + "no_encoding", [greet], call("greet"))
        assert result.calls[0].result == "Łukasz 🙂"


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://{user}@127.0.0.1:{port}/postgres?client_encoding=win1252",
        "postgresql+asyncpg://{user}@127.0.0.1:{port}/postgres?ssl=prefer&prepared_statement_cache_size=0&timeout=5",
        "postgresql+asyncpg://{user}@127.0.0.1:{port}?ssl=false&database=postgres",
        "postgresql+pg8000://{user}@/postgres?unix_sock={folder}/.s.PGSQL.{port}&tcp_keepalive=true",
        "postgresql://{user}@{quoted_folder}:{port}/postgres?sslmode=disable",
        "postgres://{user}@127.0.0.1:{closed},127.0.0.1:{port}/postgres?target_session_attrs=read-write",
        "postgresql://{user}@[::1]:{closed},127.0.0.1:{port}/postgres?sslmode=disable",
        "postgresql://{user}@/postgres?host={folder}/absent,127.0.0.1&port={port}",
        "postgresql://{user}@/postgres?host=127.0.0.1:{closed}&host=127.0.0.1:{port}",
    ],
)
def test_urls_of_other_drivers_lead_to_the_same_journal(postgres, postgres_url, url):
    places = {"port": postgres.port, "closed": servers.free_port(), "folder": postgres.folder}
    url = url.format(user=f"tests:{PASSWORD}", quoted_folder=quote(str(postgres.folder), safe=""), **places)
    payee = tool(lambda: "Żaneta", name="payee", description="Name the payee.")
    with Journal(f"{url}&{postgres_url.partition('?')[2]}") as journal:
        run(journal, [payee], call("payee"))
        assert PASSWORD not in journal.flag
    with Journal(postgres_url) as journal:
        assert "Żaneta" in [entry.content for entry in journal.timeline("run")]


@pytest.mark.parametrize("ssl", ["require", "true", "verify_full"])
def test_url_that_asks_for_tls_never_connects_without_it(postgres_url, ssl):
    with pytest.raises(JournalError, match="server does not support SSL"):
        Journal(f"{postgres_url}&ssl={ssl}")


def test_host_that_takes_no_writes_is_passed_over(postgres, postgres_url):
    with servers.postgres(durable=False) as standby:
        (standby.folder / "data/standby.signal").touch()
        standby.restart()
        both = postgres_url.replace("@", f"@127.0.0.1:{standby.port},")
        assert run(both, [Gateway().refund_tool()], REFUND).output == "done"


def test_role_needs_no_right_beyond_a_schema_of_its_own(postgres, sql):
    sql(f"CREATE ROLE modest LOGIN PASSWORD '{PASSWORD}'; CREATE SCHEMA modest AUTHORIZATION modest")
    with Journal(postgres.url.replace("tests:", "modest:") + "?schema=modest") as journal:
        assert run(journal, [Gateway().refund_tool()], REFUND).output == "done"
        journal.erase("run")


@pytest.mark.plain_journal
def test_migrations_produce_the_declared_schema(postgres, sql):
    def layout(name):
        columns = """SELECT table_name, column_name, data_type, is_nullable, column_default
            FROM information_schema.columns WHERE table_schema = %(name)s AND table_name <> 'journal_version'"""
        indexes = "SELECT indexdef FROM pg_indexes WHERE schemaname = %(name)s AND tablename <> 'journal_version'"
        views = "SELECT viewname, definition FROM pg_views WHERE schemaname = %(name)s"
        found = [row for query in (columns, indexes, views) for row in sql(query, {"name": name})]
        return sorted(str(row).replace(f"{name}.", "") for row in found)

    sql("CREATE SCHEMA migrated")
    url = postgres.url.replace("postgresql:", "postgresql+psycopg:")
    with create_engine(url, poolclass=NullPool, connect_args={"options": "-c search_path=migrated"}).begin() as db:
        versions.migrate(db)
        context = MigrationContext.configure(db, opts={"version_table": formats.VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []
    Journal(f"{postgres.url}?schema=declared").close()
    assert layout("migrated") == layout("declared") != []
    with Journal(f"{postgres.url}?schema=migrated") as journal:
        assert run(journal, [Gateway().refund_tool()], REFUND).output == "done"


def test_backup_is_a_sqlite_journal_that_blocks_repeats_and_keeps_doubts(postgres_url, tmp_path):
    gateway, other = Gateway(), call("refund", order_id="B", amount=1)
    tools = [gateway.refund_tool(after=[None, TimeoutError()], **BY_ORDER)]
    with Journal(postgres_url) as journal:
        first = run(journal, tools, REFUND, tenant="a")
        question = blocked(journal, tools, other, run_id="doubt", tenant="b")
        journal.backup(tmp_path / "all.db")
        journal.backup(tmp_path / "a.db", tenant="a")
    with Journal(tmp_path / "all.db") as copy, Journal(tmp_path / "a.db") as part:
        assert run(copy, tools, REFUND, tenant="a") == first
        assert run(copy, tools, REFUND, run_id="again", tenant="a").calls[0].duplicate_of
        assert blocked(copy, tools, other, run_id="doubt", tenant="b").id == question.id
        assert [info.run_id for info in part.runs()] == ["run"]
    assert len(gateway.ledger) == 2


@pytest.mark.plain_journal
def test_erased_content_is_in_no_row_and_its_effect_is_not_repeated(postgres_url, every_row):
    gateway = Gateway()
    tools = [gateway.refund_tool(**BY_ORDER)]
    with Journal(postgres_url) as journal:
        run(journal, tools, call("refund", order_id="A", amount=80, note="private"), prompt="A private matter.")
        assert "private" in every_row()
        journal.erase("run")
        assert "private" not in every_row()
        with pytest.raises(RunConflictError):
            run(journal, tools, REFUND)
        run(journal, tools, REFUND, run_id="again")
    assert len(gateway.ledger) == 1


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tests:{password}-wrong@127.0.0.1:{port}/postgres",
        "postgresql://tests:{password}@127.0.0.1:{port}/missing",
        "postgresql://tests@127.0.0.1:{port}/missing?password={password}",
        "postgresql://tests:{password}@127.0.0.1:{port}/postgres?no_such_option=1",
        "postgresql://tests:{password}@127.0.0.1:{port}/postgres?schema=Bad-Name",
        "postgresql://tests:{password}@127.0.0.1:port/postgres",
        "postgresql://tests:at@{password}@127.0.0.1:{port}/postgres",
        "postgresql://tests:at@x,{password}@127.0.0.1:{port}/postgres",
        "postgresql://tests:{password}@127.0.0.1:{port},127.0.0.1:port/postgres",
        "postgresql://tests:{password}@/postgres?host=127.0.0.1,127.0.0.1&port=1,2,3",
        "postgresql://tests:{password}@/postgres?unix_sock=/nowhere",
        "postgresql://tests:{password}@127.0.0.1:{port}/postgres?ssl=require&sslmode=disable",
        "postgresql:/tests:{password}@127.0.0.1:{port}/postgres",
        "host=127.0.0.1 port={port} password={password}",
    ],
)
def test_password_is_in_no_error_about_a_url(postgres, url, caplog):
    caplog.set_level(logging.DEBUG)
    for use in (Journal, run):
        with pytest.raises(DurableAgentError) as raised:
            use(url.format(password=PASSWORD, port=postgres.port))
        assert PASSWORD not in "".join(traceback.format_exception(raised.value)) + caplog.text


def test_password_is_in_no_pause_repr_log_or_row(postgres_url, every_row, caplog):
    caplog.set_level(logging.DEBUG)
    with Journal(postgres_url) as journal:
        with pytest.raises(DurableAgentError, match="--journal") as raised:
            run(journal, [Gateway().refund_tool(after=[TimeoutError()])], REFUND)
        assert PASSWORD not in f"{raised.value} {raised.value!r} {journal!r} {journal.flag} {caplog.text} {every_row()}"


@pytest.fixture
def pool(postgres):
    needs(servers.pgbouncer_program(), "PgBouncer is not installed")
    return lambda mode: servers.pgbouncer(postgres, mode)


def test_pgbouncer_in_session_mode_works(pool):
    gateway = Gateway()
    with pool("session") as url:
        for _ in range(2):
            with Journal(f"{url}?schema=pooled") as journal:
                assert run(journal, [gateway.refund_tool()], REFUND).output == "done"
                assert journal.run("run").status == "completed"
    assert len(gateway.ledger) == 1


def test_pgbouncer_in_transaction_mode_is_refused_and_its_sessions_are_left_alone(pool):
    gateway = Gateway()
    with pool("transaction") as url:
        with pytest.raises(JournalError, match="session mode"):
            run(f"{url}?schema=refused", [gateway.refund_tool()], REFUND)
        with psycopg.connect(url) as application:
            assert application.execute("SHOW search_path").fetchone() == ('"$user", public',)
    assert gateway.ledger == []
