"""The manual's code and SQL run, and print what the manual says."""

import ast
import dataclasses
import importlib.util
import inspect
import os
import re
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
from state_diagram import diagram

from durable_agent import SideEffectRetryBlockedError, records, run_durable_sync
from durable_agent.testing import ScriptedModel, call

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A block that needs a provider or a server says so in a comment above it, and is only compiled.
PYTHON = re.compile(r"(<!-- not run.*?-->\n+)?```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
SQL = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/reference/journal.md").read_text(), re.DOTALL)
API = (ROOT / "docs/reference/api.md").read_text()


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
    section = (ROOT / "docs/reference/journal.md").read_text().partition("## From `sqlite3`")[2]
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


def test_diagram_of_states_is_that_of_the_table():
    assert f"```mermaid\n{diagram()}```" in (ROOT / "docs/concepts.md").read_text()


def test_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


def rows_under(heading):
    """The cells of each row in a section of the API reference, without the tables' heads."""
    level = heading.count("#")
    section = re.split(f"\n#{{1,{level}}} ", API.partition(f"\n{heading}\n")[2])[0]
    return [line[1:-1].split("|") for line in section.splitlines() if line.startswith(("| `", "| ["))]


def quoted(cell):
    return re.findall(r"`(.*?)`", cell)


@pytest.mark.parametrize("name", ["durable_agent", "durable_agent.testing"])
def test_reference_has_every_public_name_with_its_arguments(name):
    module = importlib.import_module(name)
    entries = [entry.partition("(") for row in rows_under(f"## `{name}`") for entry in quoted(row[0])]
    assert sorted(public for public, _, _ in entries) == sorted(module.__all__)
    for public, called, arguments in entries:
        if called:
            parameters = inspect.signature(getattr(module, public)).parameters.values()
            actual = [each.name + "=" * (each.default is not each.empty) for each in parameters]
            assert re.findall(r"\w+=?", arguments) == actual, public


@pytest.mark.parametrize("name", ["durable_agent", "durable_agent.testing"])
def test_every_public_class_function_and_method_has_a_docstring(name):
    module = importlib.import_module(name)
    named = {public: getattr(module, public) for public in module.__all__}
    classes = {public: value for public, value in named.items() if inspect.isclass(value)}
    members = {f"{public}.{key}": getattr(kind, key) for public, kind in classes.items() for key in vars(kind)}
    functions = {
        public: value
        for public, value in (named | members).items()
        if "._" not in public and (inspect.isroutine(value) or isinstance(value, property))
    }
    assert classes and functions
    # A dataclass or a named tuple with no docstring is given its signature as one.
    assert [public for public, kind in classes.items() if (kind.__doc__ or f"{public}(").startswith(f"{public}(")] == []
    assert [public for public, value in functions.items() if not inspect.getdoc(value)] == []


def test_reference_has_every_field_of_a_record():
    rows = rows_under("### Records") + rows_under("## `durable_agent.records`")
    assert rows
    for name, _, fields in rows:
        record = getattr(records, *quoted(name))
        stored = getattr(record, "_fields", None) or [field.name for field in dataclasses.fields(record)]
        computed = [key for key, value in vars(record).items() if isinstance(value, property)]
        assert set(quoted(fields)) == {*stored, *computed}, name


def test_reference_has_every_extra_with_its_names():
    rows = rows_under("## Extras")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert sorted(quoted(row[0])[0] for row in rows) == sorted(extras)
    for _, modules, names in rows:
        for module in quoted(modules):
            # Read, not imported: the frameworks take seconds to load.
            source = Path(importlib.util.find_spec(module).origin).read_text()
            public = ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", source, re.MULTILINE | re.DOTALL)[1])
            assert sorted(quoted(names)) == sorted(public)
