"""The fixtures that the inspector's tests share."""

import subprocess
import sys
from contextlib import ExitStack

import pytest


@pytest.fixture
def start(journal, journal_url):
    """Starts `durable-agent inspect`, and gives its process and the address that it prints."""
    with ExitStack() as stack:

        def start(*options):
            command = [sys.executable, "-m", "durable_agent", "inspect", "--journal", journal_url, *options]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            stack.callback(process.kill)
            url = process.stdout.readline().strip()
            assert url, process.stderr.read()
            return process, url

        yield start


def _opener(start, context):
    def open_inbox():
        page = context.new_page()
        page.goto(start()[1])
        return page

    return open_inbox


@pytest.fixture
def inbox(start, browser):
    """Starts the inspector, and gives a page that shows its inbox."""
    return _opener(start, browser)


@pytest.fixture(params=["script", "no script"])
def inbox_with_or_without_script(start, browser, request):
    return _opener(
        start, browser if request.param == "script" else browser.browser.new_context(java_script_enabled=False)
    )
