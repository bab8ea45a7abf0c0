"""The example service, on real uvicorn."""

import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path

import httpx2
import pytest
from pointer import aim_at, press, stop_animations

from durable_agent import Journal

EXAMPLES = Path(__file__).parents[2] / "examples"
HELD = Path(__file__).parents[1] / "support" / "held_service.py"
CUSTOMER, NEIGHBOUR, SUPERVISOR = "north customer-1", "north customer-2", "north supervisor"
WAITING = "A supervisor is looking at your refund. The outcome will appear here."
ORDERS = "\nORD-1: $49.99\nORD-2: $899.00\nORD-3: $500.00"
HELP, WHICH = f"I can refund your orders:{ORDERS}", f"Which order shall I refund?{ORDERS}"
INTERNAL = re.compile(r"north\.|list_orders|ask_user|not-run|operator|approval|sk-123|No refund was made")


class Service:
    def __init__(self, data, stack):
        self.data, self.port, self._stack = data, 0, stack
        self.http = stack.enter_context(httpx2.Client(trust_env=False, timeout=30, headers={"Connection": "close"}))

    def start(self, gateway_seconds=0, held=False):
        env = {"SERVICE_DATA": str(self.data), "SERVICE_GATEWAY_SECONDS": str(gateway_seconds), "SERVICE_MODEL": ""}
        env |= {"SERVICE_MODEL_SECONDS": "0", "PYTHONPATH": os.pathsep.join([str(EXAMPLES), str(EXAMPLES.parent)])}
        command = [sys.executable, *([HELD] if held else ["-m", "service"]), "--port", str(self.port)]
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

    def say(self, message_id, text, who=CUSTOMER, **more):
        self.post(who, "/messages", id=message_id, text=text, **more).raise_for_status()

    @contextmanager
    def stream(self, after=None, who=CUSTOMER):
        headers = self.signed(who) | ({"Last-Event-ID": after} if after else {})
        with self.http.stream("GET", "/events/" + who.replace(" ", "/"), headers=headers) as response:
            yield journaled_lines(response.raise_for_status().iter_lines())

    def read(self, until, after=None, who=CUSTOMER):
        with self.stream(after, who) as lines:
            return take(lines, until)

    def question(self, other_than=None):
        """The next one that the supervisor is asked."""

        def asked():
            return [each for each in self.get(SUPERVISOR, "/questions").json() if each != other_than]

        return eventually(asked)[0]

    def decide(self, question, decision, who=SUPERVISOR):
        return self.post(who, f"/questions/{question['id']}", decision=decision, version=question["version"])

    @contextmanager
    def holding(self, gate):
        """Gives a function that waits until the service has reached the gate."""
        (self.data / f"hold-{gate}").touch()
        try:
            yield lambda: eventually((self.data / f"at-{gate}").exists)
        finally:
            (self.data / f"hold-{gate}").unlink()

    def journal(self):
        return Journal(self.data / "runs.db")

    def heard(self):
        """What the model has been given as the customer's messages, once every run has completed."""
        with self.journal() as journal:
            eventually(lambda: all(run.status == "completed" for run in journal.runs()))
            messages = journal.messages("customer-1", tenant="north")
        return [message["content"] for message in messages if message["role"] == "user"]

    def ledger(self, tenant="north"):
        with closing(sqlite3.connect(self.data / f"ledger-{tenant}.db")) as db:
            made = db.execute("SELECT 1 FROM sqlite_master").fetchone()
            return db.execute("SELECT order_id, amount FROM refunds").fetchall() if made else []

    def wait_until_paid(self, count):
        eventually(lambda: len(self.ledger()) >= count)


def eventually(look):
    deadline = time.monotonic() + 30
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def journaled_lines(stream):
    fields = {}
    for line in stream:
        assert not INTERNAL.search(line)
        if line:
            name, _, fields[name] = line.partition(": ")
        else:
            if "id" in fields:
                yield json.loads(fields["data"]) | {"id": fields["id"]}
            fields = {}


def take(lines, until):
    taken = []
    for line in lines:
        taken.append(line)
        if until in line["text"]:
            return taken
    raise AssertionError(f"The stream ended before {until!r}: {taken}")


def open_page(browser, service, who=CUSTOMER):
    page = browser.new_page()
    page.goto(service.links[who])
    return page


def type_in(page, text):
    page.bring_to_front()  # A tab in the background draws once a second, and Playwright waits for that.
    page.get_by_label("Message").fill(text)
    page.get_by_role("button").click()
    page.wait_for_function("!document.querySelector('input').value")


def shown(page, until):
    """The conversation, once its last line has these words."""
    page.locator("main p:last-child", has_text=until).wait_for()
    assert not INTERNAL.search(page.inner_text("body"))
    return page.locator("main p").all_text_contents()


def is_in_sight(line):
    return line.evaluate("""line => {
        const { left, width, bottom } = line.getBoundingClientRect();
        return document.elementFromPoint(left + width / 2, bottom - 2) === line;
    }""")


@pytest.fixture
def service(tmp_path):
    log = tmp_path / "log"
    log.touch()  # A test that is skipped never starts the service.
    with ExitStack() as stack:
        yield Service(tmp_path, stack)
    assert "Traceback" not in log.read_text()


def test_refunds_are_paid_once_and_no_line_is_missed_through_disconnect_sigterm_and_sigkill(service):
    service.start(gateway_seconds=2)
    with service.stream(who=NEIGHBOUR):
        service.say("a", "Refund ORD-1")
        lines = service.read("Refunding ORD-1")  # The client hangs up in mid-refund.
        service.wait_until_paid(1)
        service.stop(signal.SIGTERM)
    assert "timeout graceful shutdown exceeded" not in (service.data / "log").read_text()
    with service.journal() as journal:
        [drained] = journal.runs()
        last = journal.timeline(drained.run_id)[-1]
        assert (last.tool, last.category, drained.status) == ("refund", "ok", "queued")

    service.start(gateway_seconds=100)
    lines += service.read("RF-1", after=lines[-1]["id"])
    service.say("b", "please refund ord 3")
    lines += service.read("Refunding ORD-3", after=lines[-1]["id"])
    service.wait_until_paid(2)
    service.stop(signal.SIGKILL)

    service.start()
    service.say("b", "please refund ord 3")
    lines += service.read("RF-2", after=lines[-1]["id"])
    service.say("c", "Refund ORD-1")
    lines += service.read("already", after=lines[-1]["id"])
    assert lines == service.read("already")
    assert [line["text"] for line in lines if line["kind"] != "status"] == [
        "Refund ORD-1",
        "Refund paid: $49.99 for ORD-1",
        "ORD-1 is refunded: $49.99, reference RF-1.",
        "please refund ord 3",
        "Refund paid: $500.00 for ORD-3",
        "ORD-3 is refunded: $500.00, reference RF-2.",
        "Refund ORD-1",
        "ORD-1 was already refunded: $49.99, reference RF-1.",
    ]
    assert service.ledger() == [("ORD-1", "49.99"), ("ORD-3", "500.00")]
    with service.journal() as journal:
        calls = [entry for run in reversed(journal.runs()) for entry in journal.timeline(run.run_id)]
    assert [call.attempts for call in calls if call.tool == "refund"] == [1, 2, 0]


def test_each_question_is_seen_and_answered_only_by_whom_it_is_for(service):
    service.start()
    service.say("a", "Refund ORD-2")
    question, events = service.question(), "/events/north/customer-1"
    assert {line["question"] for line in service.read(WAITING)} == {None}

    assert service.http.get(events).status_code == 401
    for stranger in (NEIGHBOUR, "south customer-1", "south supervisor"):
        assert service.get(stranger, events).status_code == 403
    assert service.get("south supervisor", "/questions").json() == []
    assert service.get(CUSTOMER, "/questions").status_code == 403
    assert service.decide(question, "approve", CUSTOMER).status_code == 403
    foreign = service.decide(question, "approve", "south supervisor")
    assert foreign.status_code == 409
    assert "ORD-2" not in foreign.text
    assert service.decide(question | {"version": "older"}, "approve").status_code == 409
    cookie = {"Cookie": "token=" + service.links[SUPERVISOR].partition("#")[2]}
    answer = {"decision": "approve", "version": question["version"]}
    assert service.http.post(f"/questions/{question['id']}", json=answer, headers=cookie).status_code == 401
    assert service.post(SUPERVISOR, "/messages", id="x", text="Refund ORD-2").status_code == 403
    assert service.post("south customer-1", "/messages", id="x", text="Hello", tenant="north").status_code == 422
    assert service.post(CUSTOMER, "/messages", id="x", text=" ").status_code == 422
    assert service.http.get(events, headers=service.signed(CUSTOMER) | {"Last-Event-ID": "7"}).status_code == 422
    assert service.question() == question

    service.say("b", "approve", question=question["id"])
    question = service.question(other_than=question)
    assert service.ledger() == []
    service.decide(question, "approve").raise_for_status()
    service.read("RF-1")

    service.say("c", "I want a refund")
    asked = service.read("Waiting for your answer")[-1]["question"]
    assert service.get(SUPERVISOR, "/questions").json() == []
    assert service.decide(question | {"id": asked}, "approve").status_code == 409
    for stranger in (NEIGHBOUR, "south customer-1"):
        service.say("a", "ORD-1", stranger, question=asked)
        assert [line["kind"] for line in service.read("I can refund", who=stranger)] == ["said", "reply"]
    with service.journal() as journal:
        assert [each.id for each in journal.pending()] == [asked]
    service.say("b", "Refund ORD-1", "south customer-1")
    service.read("RF-1", who="south customer-1")
    assert (service.ledger(), service.ledger("south")) == ([("ORD-2", "899.00")], [("ORD-1", "120.00")])


def test_message_counts_once_when_it_is_retried_races_others_or_meets_the_end_of_a_run(service):
    service.start(held=True)
    with service.holding("answer") as reached:
        service.say("a", "first")
        reached()
        service.say("b", "just before the end")
    assert service.heard() == ["first", "just before the end"]

    with ThreadPoolExecutor(8) as pool:
        with ExitStack() as sending:
            with service.holding("answer"):
                service.say("c", "second")
                reached = sending.enter_context(service.holding("send"))
                late = pool.submit(service.say, "d", "just after the end")
                reached()
            assert service.heard()[2:] == ["second"]
        late.result()
        said = {"a": "first", "b": "just before the end", "c": "second", "d": "just after the end"}
        assert service.heard() == list(said.values())
        list(pool.map(service.say, said, said.values()))
        assert service.heard() == list(said.values())

        # Each of these is sent twice at once. Two have the same words, and must both count.
        for round in range(5):
            ids, texts = [f"{round}{name}" for name in "xyz"] * 2, ["hello", "hello", "anyone?"] * 2
            list(pool.map(service.say, ids, texts))
        assert sorted(service.heard()[4:]) == ["anyone?"] * 5 + ["hello"] * 10

        service.say("e", "A refund, please")
        *_, asked = service.read("Waiting for your answer")
        list(pool.map(lambda name: service.say(name, "ORD-1", question=asked["question"]), "fgfg"))
    assert service.heard()[19:] == ["A refund, please", "ORD-1"]  # The other of the two was the answer.
    service.say("h", "Refund ORD-3")
    lines = service.read("RF-2", after=asked["id"])
    assert [line["text"] for line in lines if line["kind"] == "said"] == ["ORD-1", "ORD-1", "Refund ORD-3"]


def test_conversation_goes_on_after_an_operator_cancels_prunes_or_erases_its_runs(service):
    service.start()
    service.say("a", "Refund ORD-2")
    with service.journal() as journal:
        journal.cancel(service.question()["run_id"])
        service.say("b", "Hello")
        texts = [line["text"] for line in service.read(HELP)]
        assert texts[2:] == [
            "We have stopped working on this request.",
            "Hello",
            f"{HELP}\nORD-2 has not been refunded.",
        ]
        for name, remove in (("c", lambda: journal.prune(timedelta(0))), ("d", lambda: journal.erase(tenant="north"))):
            assert remove().runs
            service.say(name, name)
            assert [line["text"] for line in service.read(HELP)] == [name, HELP]


def test_page_shows_each_line_once_through_a_question_an_approval_and_a_kill(service, browser):
    service.start(gateway_seconds=100)
    customer, supervisor = open_page(browser, service), open_page(browser, service, SUPERVISOR)
    neighbour = open_page(browser, service, NEIGHBOUR)
    type_in(customer, "<b>Refund</b> please")
    customer.get_by_text("Waiting for your answer").wait_for()
    customer.reload()
    customer.get_by_text("Waiting for your answer").wait_for()
    type_in(customer, "ord 2")
    customer.get_by_text(WAITING).wait_for()
    supervisor.bring_to_front()
    supervisor.get_by_role("button", name="approve").click()
    customer.get_by_text("Refunding ORD-2").wait_for()
    service.wait_until_paid(1)
    neighbour.reload()  # Its cookie is now the newest, and must not be the one with which the other page reconnects.
    type_in(neighbour, "Hello")
    shown(neighbour, "I can refund")
    service.stop(signal.SIGKILL)
    customer.get_by_text("Reconnecting").wait_for()
    customer.get_by_label("Message").fill("Thanks")
    customer.get_by_role("button").click()
    customer.get_by_text("may not have reached us").wait_for()
    service.start()

    shown(customer, "RF-1")
    customer.get_by_role("button").click()
    assert shown(customer, HELP) == [
        "<b>Refund</b> please",
        WHICH,
        "ord 2",
        "Refund paid: $899.00 for ORD-2",
        "ORD-2 is refunded: $899.00, reference RF-1.",
        "Thanks",
        HELP,
    ]
    assert shown(neighbour, "I can refund") == ["Hello", "I can refund your orders:\nORD-4: $15.00\nORD-5: $720.00"]
    assert service.ledger() == [("ORD-2", "899.00")]
    assert service.heard() == ["<b>Refund</b> please", "Thanks"]


def test_stop_holds_back_a_refund_that_has_not_started_and_owns_up_to_one_that_has(service, browser):
    service.start(held=True, gateway_seconds=100)
    customer, supervisor = open_page(browser, service), open_page(browser, service, SUPERVISOR)
    type_in(customer, "Refund ORD-2")
    supervisor.get_by_role("button", name="approve").wait_for()
    question = service.question()
    type_in(customer, "STOP, wrong dates")
    stopped = "I have stopped.\nORD-2 has not been refunded."
    assert shown(customer, stopped) == ["Refund ORD-2", "STOP, wrong dates", stopped]
    supervisor.get_by_text("Nothing waits").wait_for()
    assert service.decide(question, "approve").status_code == 409

    with service.holding("refund") as is_thinking:
        type_in(customer, "Refund ORD-1")
        is_thinking()
        type_in(customer, "STOP, wrong dates")
    shown(customer, "I have stopped.\nORD-1 has not been refunded.")

    (service.data / "hasty").touch()  # The model asks its question and for a refund in one reply.
    type_in(customer, "A refund, please")
    customer.get_by_text("Waiting for your answer").wait_for()
    type_in(customer, "STOP, wrong dates")
    shown(customer, "I have stopped.")
    assert service.ledger() == []

    type_in(customer, "Refund ORD-3")
    service.wait_until_paid(1)
    type_in(customer, "STOP, wrong dates")
    service.stop(signal.SIGKILL)
    service.start()
    assert shown(customer, "RF-1")[-4:] == [
        "Refund ORD-3",
        "STOP, wrong dates",
        "Refund paid: $500.00 for ORD-3",
        "I have stopped.\nORD-3 is refunded: $500.00, reference RF-1.",
    ]
    assert service.ledger() == [("ORD-3", "500.00")]


def test_outcome_is_in_sight_after_many_messages_and_a_reload_and_the_page_has_one_stream(service, browser):
    service.start()
    page, streams = browser.new_page(), []
    page.set_viewport_size({"width": 375, "height": 600})
    page.on("request", lambda request: request.resource_type == "eventsource" and streams.append(request))
    page.goto(service.links[CUSTOMER])
    said = ["Refund ORD-2"] * 7 + [f"Any news of my refund? {number}" for number in range(21)] + ["Refund ORD-1"]
    for text in said[:7]:
        type_in(page, text)
    for number, text in enumerate(said[7:]):
        service.say(str(number), text)
    shown(page, "Refund paid: $49.99")
    page.get_by_text(WAITING).wait_for()
    page.get_by_text(said[0]).first.scroll_into_view_if_needed()
    service.decide(service.question(), "approve").raise_for_status()

    lines = shown(page, "ORD-2 is refunded: $899.00")
    assert is_in_sight(page.locator("main p").last)
    assert page.locator(".said").all_text_contents() == said
    assert len(streams) == 1
    page.reload()
    assert shown(page, "ORD-2 is refunded: $899.00") == lines
    assert is_in_sight(page.locator("main p").last)
    assert service.ledger() == [("ORD-1", "49.99"), ("ORD-2", "899.00")]


def test_page_tells_the_truth_about_a_denial_a_denied_repeat_a_failure_and_a_lost_response(service, browser):
    service.start(held=True)
    page = open_page(browser, service)
    type_in(page, "Refund ORD-2")
    service.decide(service.question(), "deny").raise_for_status()
    shown(page, "Sorry, a supervisor has declined the refund. ORD-2 has not been refunded.")

    type_in(page, "Refund ORD-2")
    with service.journal() as journal:
        journal.resolve(service.question()["id"], "approve", args={"order_id": "ORD-2", "amount": "600.00"})
    assert shown(page, "RF-1")[-2] == "Refund paid: $600.00 for ORD-2"
    type_in(page, "Refund ORD-2")
    shown(page, "ORD-2 was already refunded: $600.00, reference RF-1.")
    with service.journal() as journal:  # With its key released, a repeat is no duplicate and goes to the supervisor.
        paid = journal.runs()[1].run_id
        journal.release(paid, next(entry.seq for entry in journal.timeline(paid) if entry.tool == "refund"))
    type_in(page, "Refund ORD-2")
    page.get_by_text(WAITING).wait_for()
    service.decide(service.question(), "deny").raise_for_status()
    assert shown(page, "RF-1")[-2:] == ["Refund ORD-2", "ORD-2 was already refunded: $600.00, reference RF-1."]

    (service.data / "broken").touch()
    type_in(page, "Refund ORD-1")
    page.get_by_text("Something went wrong on our side").wait_for()
    shown(page, "Refund ORD-1")
    (service.data / "broken").unlink()
    page.route("**/messages", lambda route: (route.fetch(), route.abort()), times=1)
    page.get_by_label("Message").fill("Hello?")
    page.get_by_role("button").click()
    page.get_by_text("may not have reached us").wait_for()
    shown(page, "RF-2")
    page.get_by_role("button").click()
    page.get_by_text("may not have reached us").wait_for(state="detached")
    assert service.heard() == ["Refund ORD-2"] * 4 + ["Refund ORD-1", "Hello?"]
    assert service.ledger() == [("ORD-2", "600.00"), ("ORD-1", "49.99")]


@pytest.mark.parametrize("second", ["quick", "slow"])
def test_double_click_does_not_approve_the_refund_that_moves_under_the_pointer(service, browser, second):
    service.start()
    service.say("a", "Refund ORD-2")
    first = service.question()
    service.say("a", "Refund ORD-5", NEIGHBOUR)
    ids = [first["id"], service.question(other_than=first)["id"]]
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
    with service.journal() as journal:
        assert [journal.evidence(number).decision for number in ids] == ["approve", "deny"]
