"""`show`, `export` and the inspector give what produced each reply, and mark where that changed."""

import html
import json

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from inspecting import SCRIPT, crawl, mounted, sqlite
from journal.test_origins import DOWN, LOOK, named, reader
from world import run

from durable_agent import Agent, FallbackModel, ModelError, diffs
from durable_agent.cli import main
from durable_agent.testing import call

OLD = "".join(f"Follow rule {n}. " for n in range(300)) + "Refund up to 100 dollars. The end."
NEW = OLD.replace("100 dollars", f"900 {SCRIPT}\x1b[2J dollars")
pytestmark = sqlite


@pytest.fixture
def cli(journal_url):
    return lambda *words: CliRunner().invoke(main, [*words, "--journal", journal_url], catch_exceptions=False)


@pytest.fixture
def deployed(journal):
    """A run whose instructions and tools change at its second reply, and whose model changes at its third."""
    with pytest.raises(ModelError):
        run(journal, [reader("look")], model=named("large", LOOK, DOWN), instructions=OLD)
    model = FallbackModel(named("large", LOOK, LOOK, DOWN), named("small", LOOK, LOOK, "done"))
    run(journal, [reader("look", "Looks."), reader("mail")], model=model, instructions=NEW)


def test_show_is_short_and_marks_each_change_above_its_reply(deployed, cli):
    shown = cli("show", "run").stdout
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert "setup model: large" in lines and len(shown) < 2000 and "\x1b" not in shown
    at = lines.index("changed tools: added mail; altered look")
    assert lines[at + 2] == "- Follow rule 299. Refund up to 100 dollars. The end."
    assert lines[at + 3].startswith("+ Follow rule 299. Refund up to 900 <script>")
    assert lines[lines.index("changed model: small, was large") + 1].endswith("model done")
    assert OLD in cli("show", "run", "--full").stdout
    assert cli("show", "run", "--follow").stdout.count("changed") == 2


def test_export_has_each_text_once_also_across_sub_agents(deployed, cli, journal):
    record = json.loads(cli("export", "run").stdout)
    origins = [(origin["model"], record["texts"][origin["instructions_id"]]) for origin in record["origins"]]
    assert origins == [("large", OLD), ("large", NEW), ("small", NEW)]
    assert [tool["name"] for tool in record["texts"][record["origins"][1]["tools_id"]]] == ["look", "mail"]
    assert [entry["model"] for entry in record["timeline"] if entry["kind"] == "model"] == ["large", "large", "small"]

    helper = Agent(name="helper", model=named("small", "found"), instructions="Search well.").as_tool("Searches.")
    run(journal, [helper], call("helper", prompt="One."), call("helper", prompt="Two."), run_id="tree")
    text = cli("export", "tree").stdout
    assert [len(below["origins"]) for below in json.loads(text)["sub_agents"]] == [1, 1]
    assert text.count("Search well.") == 1


def test_inspector_keeps_the_whole_text_for_a_page_of_its_own_and_runs_none_of_it(deployed, journal):
    pages = crawl(mounted(journal))
    assert "Follow rule 150." not in pages["/admin/agents/run?id=run"].text
    assert OLD in html.unescape(pages["/admin/agents/entry?id=run&seq=2"].text)
    assert not any("<script>document" in page.text for page in pages.values())


def test_inspector_marks_the_words_that_changed(deployed, journal, start, browser):
    page = browser.new_page()
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(start()[1])
    page.goto(page.url + "run?id=run")
    assert page.locator(".changed summary .badge").all_inner_texts() == ["instructions", "tools", "model"]
    change = page.locator(".changed").first
    change.locator("summary").click()
    assert change.locator("del").inner_text() == "100"
    assert change.locator("ins").inner_text().startswith(f"900 {SCRIPT}")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    change.get_by_text("in full").click()
    assert page.locator(".schema .badge").all_inner_texts() == ["altered", "added"]


@given(*[st.text("ab. \n", max_size=40)] * 2)
def test_passages_account_for_every_difference(old, new):
    found = diffs.passages(old, new)
    assert bool(found) == (old != new)
    assert sum(len(part.added) - len(part.removed) for part in found) == len(new) - len(old)
    assert all(part.before + part.removed + part.after in old and part.added in new for part in found)
