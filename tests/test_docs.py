"""The manual's code and SQL run, and print what the manual says."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from durable_agent import SideEffectRetryBlockedError, run_durable_sync
from durable_agent.testing import ScriptedModel, call

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A block that needs a provider or a server says so in a comment above it, and is only compiled.
PYTHON = re.compile(r"(<!-- not run.*?-->\n+)?```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
SQL = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/journal.md").read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_code_prints_what_the_page_says(page, tmp_path):
    script, expected = "", ""
    for not_run, code, output in PYTHON.findall(page.read_text()):
        compile(code, page.name, "exec", flags=0x2000)  # Top-level await is allowed.
        if not not_run:
            script, expected = script + code, expected + output
    (tmp_path / "page.py").write_text(script)
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI")}
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, expected), done.stderr


@pytest.fixture(scope="module")
def blocked_journal(tmp_path_factory):
    def refund(order_id: str):
        raise TimeoutError

    path = tmp_path_factory.mktemp("docs") / "runs.db"
    model = ScriptedModel([call("refund", order_id="ORD-7788")])
    with pytest.raises(SideEffectRetryBlockedError):
        run_durable_sync(run_id="refund-ORD-7788", journal=path, model=model, tools=[refund], prompt="Refund it.")
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as connection:
        yield connection


@pytest.mark.parametrize("query", SQL, ids=range(len(SQL)))
def test_query_finds_the_refund(query, blocked_journal):
    assert any("refund" in row for row in blocked_journal.execute(query))


def test_listed_columns_exist(blocked_journal):
    section = (ROOT / "docs/journal.md").read_text().partition("## From `sqlite3`")[2]
    listed = re.findall(r"^\| `(\w+)` \| (`.*`) \|$", section, re.MULTILINE)
    assert {name for name, _ in listed} >= {"runs", "timeline", "pending", "in_flight"}
    for name, columns in listed:
        actual = {row[1] for row in blocked_journal.execute(f"PRAGMA table_info({name})")}
        assert set(re.findall(r"\w+", columns)) <= actual


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
