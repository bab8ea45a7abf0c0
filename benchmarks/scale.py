"""How long reading takes with 100,000 runs and a million steps. It exits with 1 if anything is over its limit.

With no argument it uses a temporary SQLite file of about 2 GB. Given a path or a PostgreSQL URL, it fills that
journal if it is empty, and keeps it.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from scale_journal import RUNS, build, live_run, run_id
from starlette.testclient import TestClient

from durable_agent import Journal
from durable_agent.inspector import Inspector, User
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.records import CallRef

Cases = dict[str, Callable[[], object]]


def queries(journal: Journal, question: int) -> Cases:
    return {
        "runs": journal.runs,
        "runs, crashed": lambda: journal.runs(status="crashed"),
        "runs, a status that none has": lambda: journal.runs(status="queued"),
        "runs, a rare tool": lambda: journal.runs(tool="rare"),
        "runs, completed with a rare tool": lambda: journal.runs(status="completed", tool="rare"),
        "runs, a search with no match": lambda: journal.runs(search="the parcel went"),
        "runs, an agent that none has": lambda: journal.runs(agent="nobody"),
        "runs, a small tenant": lambda: journal.runs(tenant="small"),
        "runs, a thread": lambda: journal.runs(thread_id="chat"),
        "runs, before all of them": lambda: journal.runs(until=datetime(2000, 1, 1, tzinfo=UTC)),
        "runs, a deep page": lambda: journal.runs(before=run_id(200)),
        "runs, an agent in another case": lambda: journal.runs(agent="Nobody", tool="RARE"),
        "count_runs": journal.count_runs,
        "names": journal.names,
        "calls": journal.calls,
        "calls, a deep page": lambda: journal.calls(before=CallRef(run_id(200), 3)),
        "calls, a rare tool": lambda: journal.calls(tool="rare"),
        "calls, a tool that none has": lambda: journal.calls(tool="nothing"),
        "calls, a category that none has": lambda: journal.calls(category="malformed"),
        "calls, with a failed attempt": lambda: journal.calls(has_failed_attempt=True),
        "calls, no duplicates to find": lambda: journal.calls(duplicate=True),
        "calls, behind a count of tool_stats": lambda: journal.calls(tool="charge", has_failed_attempt=True, runs=1000),
        "calls, open ones": lambda: journal.calls(category="open"),
        "calls, a small tenant": lambda: journal.calls(tenant="small"),
        "calls, before all of them": lambda: journal.calls(until=datetime(2000, 1, 1, tzinfo=UTC)),
        "count_calls, up to 1,000": lambda: journal.count_calls(at_most=1000),
        "pending, a tool": lambda: journal.pending(tool="pay_out", limit=100),
        "pending, a tool that none has": lambda: journal.pending(tool="charge", limit=100),
        "pending, a search with no match": lambda: journal.pending(search="the parcel went", limit=100),
        "pending, a search that all match": lambda: journal.pending(search='"n": 0', limit=100),
        "pending, a page": lambda: journal.pending(limit=100),
        "pending, a deep page": lambda: journal.pending(limit=100, after=question),
        "pending, all 10,000": journal.pending,
        "pending, of one run": lambda: journal.pending("doubt"),
        "pending, a small tenant": lambda: journal.pending(tenant="small", limit=100),
        "evidence": lambda: journal.evidence(question),
        "overview": journal.overview,
        "overview, a large tenant": lambda: journal.overview(tenant="large"),
        "overview, a small tenant": lambda: journal.overview(tenant="small"),
        "tool_stats": journal.tool_stats,
        "tool_stats, a small tenant": lambda: journal.tool_stats(tenant="small"),
        "similar_ids": lambda: journal.similar_ids(run_id(7).replace("refund", "refnud")),
        "similar_ids, a small tenant": lambda: journal.similar_ids("smal-1", tenant="small"),
        "messages": lambda: journal.messages("chat", tenant="small"),
        "timeline and notes, 1,000 steps": lambda: (journal.timeline("long"), journal.notes("long")),
    }


def searches(journal: Journal) -> bool:
    """Also times another thread's reads and steps during a search, which must not hold them up."""
    first: Cases = {"calls, a search with many hits": lambda: journal.calls(search='"n": 7')}
    none: Cases = {"calls, a search with no match": partial(_no_match, journal)}
    passed = [
        report(first | pages(journal, ..., "/calls?search=7"), 1000),
        report(none | pages(journal, ..., "/calls?search=ORD-7788"), 10_000, 3),
    ]
    with ThreadPoolExecutor(1) as pool:
        search = pool.submit(_no_match, journal)
        beside = {
            "runs, during a search": journal.runs,
            "a run of 10 steps, during a search": lambda: live_run(journal),
        }
        passed.append(report(beside, 200))
        assert not search.done()
    return all(passed) & report({"a run of 10 steps, alone": lambda: live_run(journal)}, 200)


def _no_match(journal: Journal) -> None:
    assert journal.calls(search="ORD-7788") == []


def pages(journal: Journal, tenant: Tenant, *paths: str) -> Cases:
    client = TestClient(Inspector(journal, authorize=lambda request: User("benchmark", tenant=tenant)))
    whose = "" if tenant is ... else f" as tenant {tenant}"
    return {f"GET {path}{whose}": lambda path=path: client.get(path).raise_for_status() for path in paths}


def commands(location: str, *lines: str) -> Cases:
    def command(line: str) -> None:
        words = [sys.executable, "-m", "durable_agent", *line.split(), "--journal", location]
        done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        # `status` exits with an error when something needs a person.
        assert done.stdout if line.startswith("status") else done.returncode == 0, (line, done.stderr)

    return {f"durable-agent {line}": partial(command, line) for line in lines}


def report(cases: Cases, limit_ms: int, repeats: int = 5) -> bool:
    """The CPU time is that of this process, and so leaves out a server's and a command's."""
    medians = []
    for name, case in cases.items():
        times, cpu_began = [], time.process_time()
        for _ in range(repeats):
            began = time.perf_counter()
            case()
            times.append((time.perf_counter() - began) * 1000)
        medians.append(median := statistics.median(times))
        cpu = (time.process_time() - cpu_began) * 1000 / repeats
        print(f"{median:7.1f} ms ({cpu:6.1f} CPU)  {name}{f'  OVER {limit_ms} ms' * (median >= limit_ms)}", flush=True)
    return max(medians) < limit_ms


def main(location: str) -> bool:
    with Journal(location) as journal:
        is_empty = not journal.runs()
    if is_empty:
        build(location)
    with Journal(location) as journal:
        overview = journal.overview()
        assert sum(overview.counts.values()) >= RUNS and overview.questions >= 10_000, overview.counts
        print(overview.counts, f"{overview.questions} questions, {len(overview.in_flight)} effects in flight")
        question = journal.pending()[-200].id
        lists = ["/", f"/?after={question}", "/runs", "/runs?tool=rare", "/runs?search=nothing", "/tools"]
        lists += ["/?tool=pay_out", "/?reason=approval", "/?search=nothing"]
        lists += ["/calls", "/calls?tool=rare", "/calls?outcome=open", "/calls?outcome=malformed"]
        lists += ["/calls?only=duplicates", "/calls?tool=time_out&only=with-failed-attempts&runs=1000"]
        passed = [
            report(queries(journal, question), 200),
            report(pages(journal, ..., *lists, f"/runs?before={run_id(200)}", f"/question?id={question}"), 200),
            report(pages(journal, "large", "/") | pages(journal, "small", "/", "/runs", "/calls", "/tools"), 200),
            report(pages(journal, ..., "/run?id=long"), 1000),
            searches(journal),
        ]
    reads = ["status", "status --json", "runs", "runs --tool rare", "runs --search nothing", "runs --tenant small"]
    reads += ["calls", "calls --search 7", "pending", "pending --json", "show doubt", "export doubt"]
    passed += [report(commands(location, *reads), 700), report(commands(location, "show long", "export long"), 1000)]
    return all(passed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not main(sys.argv[1] if sys.argv[1:] else str(Path(folder, "runs.db"))))
