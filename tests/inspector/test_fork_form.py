"""Forking a run from its page."""

import pytest
from inspecting import ODD_ID, OWN_PAGE, SCRIPT, mounted, sqlite
from test_controls import open_run, post
from world import REFUND, Gateway, asked, run

from durable_agent.inspector import User
from durable_agent.testing import call

OTHER = call("refund", order_id=SCRIPT, amount=5)


@sqlite
@pytest.mark.parametrize("width", [1280, 375])
def test_fork_from_an_entry_is_made_once_and_asks_about_what_came_after(journal, start, browser, width):
    gateway = Gateway()
    tools = [gateway.refund_tool()]
    run(journal, tools, REFUND, OTHER)
    page = open_run(browser, start)
    page.set_viewport_size({"width": width, "height": 800})
    page.locator("#seq-3 > summary").click()
    page.locator("#seq-3").get_by_role("link", name="Fork from here").click()
    assert page.get_by_label("Share the history up to").input_value() == "3"
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.get_by_role("button", name="Fork the run").dblclick()
    page.get_by_text("Up to here, the history is that of").wait_for()
    [fork] = journal.forks("run")
    assert fork.forked_at == 3
    asked(journal, tools, REFUND, call("refund", order_id="B", amount=5), run_id=fork.run_id)
    page.get_by_text("because of a fork").wait_for()
    page.locator("#summary").get_by_role("link", name="run", exact=True).click()
    page.locator("#forks").get_by_role("link", name=fork.run_id).wait_for()
    assert gateway.total == 85


def test_only_a_user_who_may_act_on_the_run_forks_it(journal):
    run(journal, tenant="acme")
    for user, headers, status in (
        (User("ops"), {"Origin": "https://elsewhere.example"}, 403),
        (User("ops", read_only=True), OWN_PAGE, 403),
        (User("ops", tenant="other"), OWN_PAGE, 404),
    ):
        assert post(mounted(journal, user), "fork?id=run", headers, seq=1, new="fork").status_code == status
    assert "/fork" not in mounted(journal, User("ops", read_only=True)).get("run?id=run").text
    assert not journal.forks("run")
    assert "Forked from" in post(mounted(journal, User("ops", tenant="acme")), "fork?id=run", seq=1, new=ODD_ID).text
    assert [fork.run_id for fork in journal.forks("run")] == [ODD_ID]


def test_refusal_says_why_and_keeps_the_form(journal):
    run(journal, [Gateway().refund_tool()], REFUND)
    client = mounted(journal)
    for seq, new, status, why in (
        (2, "mine", 400, "positions that work: 1, 3"),
        ("x", "mine", 400, "whole number"),
        (1, "run", 409, "already names other work"),
    ):
        page = post(client, "fork?id=run", seq=seq, new=new)
        assert (page.status_code, why in page.text, f'value="{new}"' in page.text) == (status, True, True)
    journal.erase("run")
    assert "has been erased" in post(client, "fork?id=run", seq=1, new="mine").text
    assert "has been erased" in client.get("fork?id=run").text
