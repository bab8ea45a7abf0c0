import pytest

from durable_agent import Journal


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def journal_url(tmp_path):
    """Where a test's journal lives, as a string that a child process can be given too."""
    return str(tmp_path / "runs.db")


@pytest.fixture
def journal(journal_url):
    with Journal(journal_url) as opened:
        yield opened
