import json
import os
import re
import runpy
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from durable_agent.testing import crash_everywhere

EXAMPLES = Path(__file__).parents[2] / "examples"
ONE_REFUND = "Ledger for ORD-7788: 1 refund (RF-1), $49.99 in all"


def run_example(folder, name, *args, code=0, **env):
    clean = {key: value for key, value in os.environ.items() if not key.startswith("OPENAI_")}
    command = [sys.executable, EXAMPLES / name, *args]
    done = subprocess.run(command, cwd=folder, env=clean | env, text=True, capture_output=True)
    output = done.stdout + done.stderr
    assert done.returncode == code, output
    assert "Traceback" not in output
    assert list(folder.iterdir()) == []
    return output


def test_refund_demo_pays_once_with_an_operator_and_once_with_a_provider_key(tmp_path):
    intro, killed, blocked, answered, finished, killed_again, healed = re.split(
        r"== \d\. ", run_example(tmp_path, "refund.py")
    )

    assert "scripted" in intro
    for crash in (killed, killed_again):
        assert "SIGKILL" in crash
        assert ONE_REFUND in crash
    assert "SideEffectRetryBlockedError: process_refund(" in blocked
    assert "is answered: done" in answered
    for ending in (finished, healed):
        assert re.search(r"Sorry about the damage.*RF-1", ending)
        assert ONE_REFUND in ending
    assert re.search(r"ok +process_refund .*\n +-> .*RF-1", finished)


def test_refund_demo_talks_to_the_named_model(tmp_path):
    asked = []

    class Provider(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked.append(request["model"])
            function = {"name": "process_refund", "arguments": '{"order_id": "ORD-7788", "amount": 49.99}'}
            if request["messages"][-1]["role"] == "tool":
                choice = {"message": {"role": "assistant", "content": "All settled."}, "finish_reason": "stop"}
            else:
                calls = [{"id": "c1", "type": "function", "function": function}]
                choice = {"message": {"role": "assistant", "tool_calls": calls}, "finish_reason": "tool_calls"}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

    with HTTPServer(("127.0.0.1", 0), Provider) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            output = run_example(tmp_path, "refund.py", "--model", "mine", OPENAI_BASE_URL=url, OPENAI_API_KEY="k")
        finally:
            server.shutdown()

    assert asked == ["mine"] * 4
    assert output.count("\nAll settled.\n") == 2
    assert output.count(ONE_REFUND) == 4


def test_failures_example_shows_each_category_and_keeps_the_refund_at_80(tmp_path):
    output = run_example(tmp_path, "failures.py")

    assert re.findall(r"^(\w+) +([\w-]+) +attempts: (\d)", output, re.MULTILINE) == [
        ("flaky_stock", "ok", "3"),
        ("slow_tracking", "transient", "3"),
        ("change_address", "permanent", "1"),
        ("search_orders", "empty-result", "1"),
        ("search_orders", "malformed", "0"),
        ("teleport_parcel", "unknown-tool", "0"),
    ]
    assert re.findall(r"Ledger for (\S+): .*\$(\S+) in all", output) == [
        ("ORD-2", "160.00"),
        ("ORD-3", "80.00"),
        ("ORD-4", "80.00"),
    ]


def test_invoice_job_mails_each_customer_once_through_three_kills(tmp_path):
    output = run_example(tmp_path, "invoices.py")

    assert re.findall(r"(SIGKILL|exit code \d+); the server has (\d+) mails for \2 customers", output) == [
        ("SIGKILL", "60"),
        ("SIGKILL", "150"),
        ("SIGKILL", "220"),
        ("exit code 0", "500"),
    ]
    assert set(re.findall(r"(\S+) is in doubt", output)) == {"invoice-150"}
    assert "499 invoices done" in output
    assert "Open questions: 0. Most mails to one customer: 1." in output


def test_payout_waits_across_a_restart_and_takes_its_webhook_once(tmp_path):
    output = run_example(tmp_path, "waits.py")

    assert "transfer waits for settled-P-1" in output
    assert output.endswith("  accepted: True\n  accepted: False\nThe bank says: settled\nTransfers: 1\n")


UNDONE = "hold, charge, refund, release; seats held: 0; charged: $0.00"


def test_trip_is_undone_through_a_kill_before_the_undo_and_one_inside_it(tmp_path):
    output = run_example(tmp_path, "trip.py")

    assert re.findall(r"(SIGKILL|exit code \d+); ledger: (.*)", output) == [
        ("SIGKILL", "hold, charge; seats held: 1; charged: $480.00"),
        ("SIGKILL", "hold, charge, refund; seats held: 1; charged: $0.00"),
        ("exit code 0", UNDONE),
    ]
    assert "Not booked: the hotel step failed." in output


def test_trip_ends_at_zero_wherever_it_is_killed(tmp_path):
    trip = runpy.run_path(str(EXAMPLES / "trip.py"))
    provider = trip["Provider"](tmp_path / "ledger.db")

    report = crash_everywhere(
        trip["book_trip"],
        args={"trip": "lisbon", "cents": 48_000},
        deps=provider,
        reset=lambda: provider.ledger.unlink(missing_ok=True),
        check=lambda point: provider.statement() == UNDONE,
    )

    assert {(point.status, point.reached) for point in report.points} == {("completed", True)}
    assert {"after tool refund", "before tool release_flight"} <= {point.name for point in report.points}


def test_payroll_pays_and_books_each_of_500_once_through_three_kills(tmp_path):
    output = run_example(tmp_path, "payroll.py")

    ends = re.findall(r"(SIGKILL|exit code 0); (\d+) transfers for \2 employees, (\d+) payments for \3 ", output)
    assert [ending for ending, _, _ in ends] == ["exit code 0", *["SIGKILL"] * 3, "exit code 0"]
    assert (ends[0][1:], ends[-1][1:]) == (("0", "0"), ("500", "500"))
    assert "paid=500 cents=150125250 unpaid=[]" in output
    assert output.endswith("Open questions: 0.\n")


def test_payroll_asks_only_for_its_approval_wherever_it_is_killed(tmp_path):
    payroll = runpy.run_path(str(EXAMPLES / "payroll.py"))

    report = crash_everywhere(
        payroll["build"](tmp_path, employees=3),
        args={"month": "2026-06"},
        answer="approve",
        reset=lambda: payroll["set_up"](tmp_path),
        check=lambda point: payroll["statement"](tmp_path) == "3 transfers for 3 employees, 3 payments for 3 employees",
    )

    asked = {(point.status, *(question.step for question in point.answered)) for point in report.points}
    assert asked == {("completed", "sign-off")}
    assert {"after tool pay #3", "after tool book #3"} <= {point.name for point in report.points if point.reached}
