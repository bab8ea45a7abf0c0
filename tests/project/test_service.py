"""The example service, on real uvicorn."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx2
import pytest
from pointer import aim_at, press, stop_animations

from durable_agent import Journal

EXAMPLES = Path(__file__).parents[2] / "examples"
CUSTOMER, SUPERVISOR = "north customer-1", "north supervisor"


class Service:
    def __init__(self, data, stack):
        self.data, self.port, self._stack = data, 0, stack
        self.http = stack.enter_context(httpx2.Client(trust_env=False, timeout=30, headers={"Connection": "close"}))

    def start(self, gateway_seconds=0):
        env = {"SERVICE_DATA": str(self.data), "SERVICE_GATEWAY_SECONDS": str(gateway_seconds), "SERVICE_MODEL": ""}
        command = [sys.executable, "-m", "service", "--port", str(self.port)]
        with (self.data / "log").open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=EXAMPLES, env=os.environ | env, stdout=subprocess.PIPE, stderr=log, text=True
            )
        self._stack.enter_context(self.process)
        self._stack.callback(self.process.kill)
        self.links = dict(self.process.stdout.readline().strip().split("  ") for _ in range(5))
        self.port = httpx2.URL(self.links[CUSTOMER]).port
        self.http.base_url = f"http://127.0.0.1:{self.port}"

    def stop(self, how):
        self.process.send_signal(how)
        self.process.wait(15)

    def signed(self, who):
        return {"Authorization": "Bearer " + self.links[who].partition("#")[2]}

    def get(self, who, path):
        return self.http.get(path, headers=self.signed(who))

    def post(self, who, path, **body):
        return self.http.post(path, json=body, headers=self.signed(who))

    def say(self, message_id, text, who=CUSTOMER):
        return self.post(who, "/runs", id=message_id, text=text).raise_for_status().json()["run_id"]

    @contextmanager
    def stream(self, run_id, after=None, who=CUSTOMER):
        headers = self.signed(who) | ({"Last-Event-ID": after} if after else {})
        with self.http.stream("GET", f"/runs/{run_id}/events", headers=headers) as response:
            yield journaled_events(response.raise_for_status().iter_lines())

    def read(self, run_id, after=None, who=CUSTOMER, until=lambda event: False):
        with self.stream(run_id, after, who) as events:
            return take(events, until)

    def ledger(self, tenant="north"):
        with closing(sqlite3.connect(self.data / f"ledger-{tenant}.db")) as db:
            made = db.execute("SELECT 1 FROM sqlite_master").fetchone()
            return db.execute("SELECT order_id, amount FROM refunds").fetchall() if made else []

    def wait_until_paid(self, count):
        deadline = time.monotonic() + 30
        while len(self.ledger()) < count:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def journaled_events(lines):
    fields = {}
    for line in lines:
        if line:
            name, _, fields[name] = line.partition(": ")
        else:
            if "id" in fields:
                yield json.loads(fields["data"]) | {"id": fields["id"]}
            fields = {}


def take(events, until):
    taken = []
    for event in events:
        taken.append(event)
        if until(event):
            break
    return taken


def refund_starts(event):
    return event["type"] == "call-started" and event["tool"] == "refund"


def pauses(event):
    return event["type"] == "paused"


@pytest.fixture
def service(tmp_path):
    log = tmp_path / "log"
    log.touch()  # A test that is skipped never starts the service.
    with ExitStack() as stack:
        yield Service(tmp_path, stack)
    assert "Traceback" not in log.read_text()


def test_refunds_are_paid_once_and_no_event_is_missed_through_disconnect_sigterm_and_sigkill(service):
    service.start(gateway_seconds=2)
    waiting = service.say("big", "Refund ORD-2")
    with service.stream(waiting) as still_open:
        take(still_open, pauses)
        drained = service.say("a", "Refund ORD-1")
        before_drain = service.read(drained, until=refund_starts)  # The client hangs up in mid-refund.
        service.wait_until_paid(1)
        service.stop(signal.SIGTERM)
    assert "timeout graceful shutdown exceeded" not in (service.data / "log").read_text()
    with Journal(service.data / "runs.db") as journal:
        last = journal.timeline(drained)[-1]
        assert (last.tool, last.category, journal.run(drained).status) == ("refund", "ok", "queued")

    service.start(gateway_seconds=100)
    killed = service.say("b", "please refund ord 3")
    before_kill = service.read(killed, until=refund_starts)
    service.wait_until_paid(2)
    service.stop(signal.SIGKILL)

    service.start()
    assert service.say("b", "please refund ord 3") == killed
    for run_id, before, attempts in ((drained, before_drain, 1), (killed, before_kill, 2)):
        after = service.read(run_id, after=before[-1]["id"])
        with Journal(service.data / "runs.db") as journal:
            whole = [(str(event.seq), event.type) for event in journal.events(run_id)]
        assert [(event["id"], event["type"]) for event in before + after] == whole
        assert [event["outcome"]["attempts"] for event in after if event["type"] == "call-finished"] == [attempts]
        assert "is refunded as RF-" in after[-1]["output"]
    assert "already done" in service.read(service.say("c", "Refund ORD-1"))[-1]["output"]
    assert service.ledger() == [("ORD-1", "49.99"), ("ORD-3", "500.00")]


def test_only_a_supervisor_of_the_same_shop_approves_and_nobody_reads_anothers_run(service):
    service.start()
    run_id = service.say("a", "Refund ORD-2")
    [question] = service.read(run_id, until=pauses)[-1]["questions"]
    events, answer = f"/runs/{run_id}/events", f"/questions/{question}"

    assert service.http.get(events).status_code == 401
    unknown = service.get(CUSTOMER, "/runs/unknown/events")
    for stranger in ("north customer-2", "south customer-1", "south supervisor"):
        refused = service.get(stranger, events + "?tenant=north")
        assert (refused.status_code, refused.text) == (404, unknown.text)
        assert service.get(stranger, "/runs").json() == []
    assert service.get("south supervisor", "/questions").json() == []
    assert service.get(CUSTOMER, "/questions").status_code == 403
    assert service.post(CUSTOMER, answer, decision="approve").status_code == 403
    foreign = service.post("south supervisor", answer, decision="approve")
    assert foreign.status_code == 409
    assert "ORD-2" not in foreign.text
    cookie = {"Cookie": "token=" + service.links[SUPERVISOR].partition("#")[2]}
    assert service.http.post(answer, json={"decision": "approve"}, headers=cookie).status_code == 401
    assert service.post(SUPERVISOR, "/runs", id="x", text="Refund ORD-2").status_code == 403
    assert service.post("south customer-1", "/runs", id="x", text="Hello", tenant="north").status_code == 422
    assert service.post(CUSTOMER, "/runs", id="a", text="Other words").status_code == 409
    assert [asked["id"] for asked in service.get(SUPERVISOR, "/questions").json()] == [question]
    assert service.ledger() == []

    service.post(SUPERVISOR, answer, decision="approve").raise_for_status()
    assert "RF-1" in service.read(run_id)[-1]["output"]
    service.read(service.say("a", "Refund ORD-1", "south customer-1"), who="south customer-1")
    assert (service.ledger(), service.ledger("south")) == ([("ORD-2", "899.00")], [("ORD-1", "120.00")])


def test_page_shows_each_line_once_through_an_approval_and_a_kill(service, browser):
    service.start(gateway_seconds=100)
    customer, supervisor = browser.new_page(), browser.new_page()
    customer.goto(service.links[CUSTOMER])
    supervisor.goto(service.links[SUPERVISOR])
    customer.get_by_label("Message").fill("<b>Refund</b> ORD-2")
    customer.get_by_role("button").click()
    supervisor.get_by_role("button", name="approve").click()
    customer.get_by_text("Refunding").wait_for()
    service.wait_until_paid(1)
    service.stop(signal.SIGKILL)
    service.start()

    customer.locator("div > .reply").wait_for()
    assert customer.locator("main p:visible").all_text_contents() == [
        "<b>Refund</b> ORD-2",
        "Waiting for a supervisor.",
        "Refunding ORD-2…",
        "$899.00 is refunded as RF-1.",
    ]
    assert service.ledger() == [("ORD-2", "899.00")]


@pytest.mark.parametrize("second", ["quick", "slow"])
def test_double_click_does_not_approve_the_refund_that_moves_under_the_pointer(service, browser, second):
    service.start()
    first, other = (service.say(name, "Refund ORD-2") for name in "ab")
    ids = sorted(service.read(run_id, until=pauses)[-1]["questions"][0] for run_id in (first, other))
    page = browser.new_page()
    page.goto(service.links[SUPERVISOR])
    approve = page.get_by_role("button", name="approve")
    aim_at(approve.first)
    place, go_on = approve.first.bounding_box(), stop_animations(page)
    press(page)
    approve.nth(1).wait_for(state="detached")
    assert approve.bounding_box() == place
    if second == "quick":
        press(page)
        go_on()
    else:
        go_on()
        aim_at(approve)
        press(page, count=2)

    page.get_by_role("button", name="deny").click()
    page.get_by_text("Nothing waits").wait_for()
    with Journal(service.data / "runs.db") as journal:
        assert [journal.evidence(number).decision for number in ids] == ["approve", "deny"]
