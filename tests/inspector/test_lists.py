"""Finding runs and calls in the inspector, and following the figures of the Tools page."""

import html
import re

import pytest
from freezegun import freeze_time
from inspecting import SCRIPT, approval, links, mounted, sqlite
from world import BY_ORDER, Gateway, asked, run

from durable_agent import NotAppliedError, RunCancelledError, tool
from durable_agent.inspector import User, lists
from durable_agent.testing import call

look_up = tool(lambda text: text, name="look_up", description="Look up.", side_effect=False)


def refund(order_id, amount=80):
    return call("refund", order_id=order_id, amount=amount)


def counted(page):
    found = re.search(r'id="count".*?<b>(.*?)</b>', page.raise_for_status().text)
    return found and found[1]


def follow(client, page, part):
    [path] = {path for path in links(page) if part in path}
    return client.get(f"http://testserver{path}")


@sqlite
def test_search_of_runs_leads_to_calls_that_show_how_often_an_order_was_refunded(journal, start, browser):
    def take_back(order_id: str) -> None: ...

    gateway = Gateway()
    keyed, plain = [gateway.refund_tool(**BY_ORDER)], [gateway.refund_tool(needs_approval=True, undo=take_back)]
    for name in ("first", "again"):
        run(journal, keyed, refund("ПИЦЦЫ-7"), run_id=name)
    for name, amount in (("edited", 15), ("undone", 9)):
        story = (journal, plain, refund("ПИЦЦЫ-7", amount + 5))
        journal.resolve(asked(*story, run_id=name).id, "approve", args={"order_id": "ПИЦЦЫ-7", "amount": amount})
        run(*story, run_id=name)
    journal.cancel("undone", undo=True)
    with pytest.raises(RunCancelledError):
        run(*story, run_id="undone")
    run(journal, keyed, refund(SCRIPT), run_id="other")

    page = browser.new_page()
    page.goto(start()[1])
    page.get_by_role("link", name="Runs", exact=True).click()
    page.get_by_role("searchbox").fill(" пиццы-7 ")
    page.get_by_role("searchbox").press("Enter")
    page.get_by_role("link", name="See those calls").click()
    summary = " ".join(page.locator("#effects p", has_text="refund").inner_text().split())
    assert summary == "refund took effect twice · other calls: 1 undone 1 duplicate prevented"
    rows = page.locator("tbody tr").all()
    assert [row.locator(".badge").all_inner_texts() for row in rows] == [
        ["took effect", "undo"],
        ["undone", "edited"],
        ["took effect", "edited"],
        ["duplicate"],
        ["took effect"],
    ]
    assert "amount=15" in rows[2].inner_text() and "amount=20" in rows[2].inner_text()
    assert page.locator("#tool-suggestions option").evaluate_all("all => all.map(o => o.value)") == [
        "refund",
        "take_back",
    ]

    page.get_by_label("From").fill("03/04/2026")
    page.get_by_role("button", name="Filter").click()
    assert "day or the month" in page.get_by_role("alert").inner_text()
    assert page.get_by_label("From").input_value() == "03/04/2026"
    page.get_by_label("From").fill("1h")
    page.get_by_role("searchbox").fill("<script>")
    page.get_by_role("button", name="Filter").click()
    assert (page.locator(".hit").inner_text(), page.locator("main script, main img").count()) == ("<script>", 0)

    page.get_by_role("link", name="Tools", exact=True).click()
    page.get_by_role("link", name="duplicates prevented").click()
    assert page.locator(".where a").all_inner_texts() == ["again"]


def test_every_count_of_the_tools_page_leads_to_exactly_its_calls(journal, monkeypatch):
    monkeypatch.setattr(lists, "_NEWEST_RUNS", 3)
    malformed = call("refund", order_id="M")
    for name in ("too-old", "recent"):
        tools = [Gateway().refund_tool(before=[NotAppliedError("busy")], **BY_ORDER), look_up]
        run(
            journal, tools, refund(name), refund(name), malformed, call("Refund"), call("look_up", text=""), run_id=name
        )
    approval(journal, run_id="open")
    approval(journal, run_id="open too")

    client = mounted(journal)
    counts = re.findall(r'href="([^"]*runs=3[^"]*)"[^>]*>(?:<b>)?(\d+)', client.get("tools").text)
    assert len(counts) == 14
    for path, number in counts:
        page = client.get(f"http://testserver{html.unescape(path)}")
        assert (counted(page).split()[0], page.text.count('class="first"')) == (number, int(number)), path
        assert "too-old" not in page.text


def test_lists_are_limited_to_a_day_and_take_names_and_text_as_people_type_them(journal):
    for day, text in ((1, "100% Straße"), (2, "100 x"), (3, "a_b")):
        with freeze_time(f"2026-03-0{day} 23:30"):
            run(journal, [look_up], call("look_up", text=text), run_id=f"day-{day}", tenant="north")
    run(journal, [look_up], call("look_up", text="100% theirs"), tenant="south")
    client = mounted(journal, User("ops", tenant="north"))
    for path, noun in (("runs", "run"), ("calls", "call")):
        page = client.get(path, params={"since": "2 March 2026", "until": "2026-03-02", "tool": "Look_Up "})
        assert (counted(page), set(re.findall(r"day-\d", page.text))) == (f"1 {noun}", {"day-2"})
        swapped = client.get(path, params={"since": "2026-03-03", "until": "2026-03-01"})
        assert (swapped.status_code, "Swap them" in swapped.text) == (400, True)
    for search, found in (("100%", "1 call"), ("STRASSE", "1 call"), ("1_0", None), ("100", "2 calls")):
        assert counted(client.get("calls", params={"search": search})) == found
    assert "but calls do" not in client.get("runs?search=theirs").text


@sqlite
def test_calls_come_in_pages_and_one_page_of_several_claims_no_total(journal):
    run(journal, [Gateway().refund_tool()], [refund(f"ORD-{n}") for n in range(53)], run_id="a:b")
    client = mounted(journal)
    first = client.get("calls?search=ord-")
    second = follow(client, first, "before=")
    orders = [number for page in (first, second) for number in re.findall(r"ORD-</b>(\d+)", page.text)]
    assert orders == [str(n) for n in reversed(range(53))]
    assert 'id="effects"' not in first.text + second.text
    assert [counted(page) for page in (first, follow(client, first, "count="), client.get("calls"))] == [
        "More than 50 calls",
        "53 calls",
        "53 calls",
    ]
    for query in ("before=x", "before=1:gone", "only=x", "outcome=x", "runs=x", "runs=0", "run=gone"):
        assert client.get(f"calls?{query}").status_code in (400, 404)
