"""The check before a deploy, on a journal that is made by multiplying the rows of two real runs."""

import sqlite3
from contextlib import closing, suppress

from benchmarks.wide.measuring import Case, Trial, expect
from benchmarks.wide.workload import charge
from durable_agent import Agent, Journal, RunPausedError, tool
from durable_agent.preflight.check import check
from durable_agent.testing import ScriptedModel, call
from durable_agent.tools import identity

_STEPS = 10
_REFUND = tool(charge, name="refund", idempotency_key="n", idempotency_window="cross-run")
_PAY_OUT = tool(charge, name="pay_out", needs_approval=True)


def _agent(last: str) -> Agent[str]:
    script = [call("refund", n=0), *(call("charge", n=n) for n in range(_STEPS - 2)), call(last, n=-1), "done"]
    return Agent(name="support", model=ScriptedModel(script), tools=[_REFUND, charge, _PAY_OUT])


def before_a_deploy(trial: Trial) -> None:
    """Each run of ten steps has stored one cross-run key, and one run in a hundred waits for an approval."""
    runs = trial.size // _STEPS
    with Journal(trial.path) as journal:
        for run_id, last in (("completed", "charge"), ("paused", "pay_out")):
            with suppress(RunPausedError):
                _agent(last).run_sync(run_id=run_id, journal=journal, prompt="Go.", tenant=run_id)
    _multiply(trial.path, runs)
    with Journal(trial.path) as journal, trial.timed(trial.size):
        report = check(journal, [_agent("pay_out")])
    expect((report.findings, report.keys_checked, report.runs_checked), ([], runs + 2, runs // 100 + 1))


def _multiply(path: str, runs: int) -> None:
    """Each copy has a tenant of its own, which makes its key a real one that no other has."""
    arguments = identity.read(_REFUND.parameters, '{"n":0}', {"n": 0})

    def key(copy: str, original: str | None, is_kept: bool) -> str | None:
        if is_kept:
            return identity.identify(_REFUND, identity.Place(copy, None, copy, False), arguments).key
        return original and copy + original[len(copy) :]

    changed = {
        **dict.fromkeys(["run_id", "tenant", "done_run_id"], "copy"),
        "key": "key_of(copy, t.key, t.scope = 'cross-run')",
        "work": "key_of(copy, t.work, {is_refund})",
        "mark": "random()",
    }
    with closing(sqlite3.connect(path)) as db, db:
        db.create_function("key_of", 3, key)
        db.execute("CREATE TEMPORARY TABLE copies (copy, original)")
        copies = ((f"{n:08}", "completed" if n % 100 else "paused") for n in range(runs))
        db.executemany("INSERT INTO copies VALUES (?, ?)", copies)
        for table in ("runs", "entries", "work", "questions"):
            columns = [name for (name,) in db.execute(f"SELECT name FROM pragma_table_info('{table}')") if name != "id"]
            values = ", ".join(changed.get(name, f"t.{name}") for name in columns)
            db.execute(f"CREATE TEMPORARY TABLE originals AS SELECT * FROM {table}")
            db.execute(
                f"""INSERT INTO {table} ({", ".join(columns)})
                SELECT {values.format(is_refund="t.tool = 'refund'" if table == "entries" else "0")}
                FROM copies CROSS JOIN originals t WHERE t.run_id = original"""
            )
            db.execute("DROP TABLE originals")


CASES = [Case("check", before_a_deploy, (100_000, 1_000_000), "steps", "step", memory=True)]
