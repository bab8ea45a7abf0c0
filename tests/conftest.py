import gc
import itertools
import os
import shutil

import freezegun
import pytest
import servers
from hypothesis.internal.conjecture import providers
from world import needs

from durable_agent import Journal
from durable_agent.journal.schema.keys import VARIABLE, new_key

_schemas = itertools.count()

# Long files start first, so that no core is left alone with one at the end. Those that fork the most lead, while
# their process is still small.
FIRST = "crash_kit state_machine processes celery chaos mcp examples service inbox pages worker_processes guards"

# Hypothesis mixes in constants from whichever modules are loaded, so that a fixed seed would give other examples in
# each process and after each edit. It has no setting for that.
providers._get_local_constants = providers.Constants

# freezegun searches every module for clocks to replace, and these have thousands that no test needs frozen.
# psycopg would take the jump in time for a connection's timeout.
freezegun.configure(
    extend_ignore_list=[
        "agents",
        "celery",
        "hypothesis",
        "kombu",
        "lang",
        "mcp",
        "openai",
        "opentelemetry",
        "playwright",
        "psycopg",
        "pydantic_ai",
    ]
)


def pytest_addoption(parser):
    parser.addoption("--encrypted", action="store_true", help=f"Set {VARIABLE}, so that every journal is encrypted.")


def pytest_configure(config):
    """In the environment, where child processes and the fixtures of a whole module find it too."""
    os.environ.pop(VARIABLE, None)
    if config.getoption("encrypted"):
        os.environ[VARIABLE] = new_key()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A fixture would come too late for those of a whole module."""
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("plain_journal"):
            patch.delenv(VARIABLE, raising=False)
        return (yield)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def postgres():
    needs(servers.postgres_programs(), "PostgreSQL is not installed")
    with servers.postgres(durable=False) as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    return f"{postgres.url}?schema=journal_{next(_schemas)}"


@pytest.fixture
def journal_url(database, request, tmp_path):
    """Where a test's journal lives, as a string that a child process can be given too."""
    return str(tmp_path / "runs.db") if database == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def journal(journal_url):
    with Journal(journal_url) as opened:
        yield opened


@pytest.fixture
def browser():
    """A fresh profile in real Chromium, which can reach only loopback."""
    chromium = shutil.which("chromium")
    needs(chromium, "chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=chromium, args=arguments).new_context()


def pytest_generate_tests(metafunc):
    """Every test with a journal runs on both databases, unless it is marked for one."""
    if "database" in metafunc.fixturenames:
        marked = metafunc.definition.get_closest_marker("only_on")
        metafunc.parametrize("database", marked.args if marked else ["sqlite", "postgres"])


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests wait for another process."""
    return (os.cpu_count() or 1) + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported libraries are never garbage, and each search through them would stall a test."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    ranks = {f"test_{name}.py": rank for rank, name in enumerate(FIRST.split())}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


@pytest.fixture
def waits(monkeypatch):
    """The backoffs, recorded instead of waited for, with no provider's account in the environment."""
    waited = []

    async def record(seconds):
        waited.append(seconds)

    monkeypatch.setattr("durable_agent.tools.retry.back_off", record)
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return waited
