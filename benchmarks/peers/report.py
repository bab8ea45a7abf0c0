"""Samples as medians and ratios, and those as text."""

import os
import platform
import sqlite3
import statistics
from importlib import metadata
from typing import Any

from benchmarks.peers.processes import CONFIGS
from benchmarks.peers.safety import MISHAPS
from benchmarks.peers.workloads import Workload

Summary = dict[str, Any]
_ROW = "  {:<33}{:<7}{:<19}{:>7}{:>12}{:>6}  {}"


def setting() -> dict[str, object]:
    wanted = ("langgraph", "langgraph-checkpoint-sqlite", "dbos", "psycopg", "restate-sdk")
    machine = {"system": f"{platform.system()} {platform.machine()}", "cores": os.cpu_count()}
    runtime = {"python": platform.python_version(), "sqlite": sqlite3.sqlite_version}
    return machine | runtime | {name: metadata.version(name) for name in wanted}


def print_setting(setting: dict[str, object]) -> None:
    print(", ".join(f"{name} {value}" for name, value in setting.items()), flush=True)


def summarise(workload: Workload, samples: dict[str, list[float]]) -> Summary:
    """Restate needs a server of its own where the others are libraries, so the lead over it is kept apart."""
    medians = {name: statistics.median(values) for name, values in samples.items()}
    ours = [name for name in medians if not CONFIGS[name].is_peer]
    libraries = [name for name in medians if name not in (*ours, "restate")]
    best = max(libraries, key=lambda name: workload.lead(medians[name], 1), default=None)

    def leads_over(peer: str | None) -> dict[str, float]:
        return {name: workload.lead(medians[name], medians[peer]) for name in ours if peer in medians}

    about = {"title": workload.title, "unit": workload.unit, "database": workload.database}
    figures = {"samples": samples, "medians": medians, "targets": [target._asdict() for target in workload.targets]}
    return about | figures | {"best_peer": best, "ratios": leads_over(best), "restate_ratios": leads_over("restate")}


def print_workload(summary: Summary) -> None:
    print(f"\n{summary['title']} ({summary['unit']})")
    for name, values in summary["samples"].items():
        spread = f"{_figure(min(values))} to {_figure(max(values))}, {len(values)} rounds"
        median = _figure(summary["medians"][name])
        print(f"  {CONFIGS[name].label:<26}{median:>9}   {spread if values[1:] else '1 round only'}", flush=True)


def print_ratios(summaries: list[Summary]) -> None:
    on_sqlite = [summary for summary in summaries if summary["database"] == "sqlite"]
    on_postgres = [summary for summary in summaries if summary["database"] == "postgres"]
    _print_leads("the better of LangGraph and DBOS, on SQLite", on_sqlite)
    _print_leads("Restate, with this engine on SQLite", on_sqlite, over_restate=True)
    _print_leads("DBOS, on PostgreSQL", on_postgres)


def _print_leads(rival: str, summaries: list[Summary], *, over_restate: bool = False) -> None:
    rows = []
    for summary in summaries:
        targets = {target["tool"]: target for target in summary["targets"] if target["over_restate"] == over_restate}
        for tool, lead in summary["restate_ratios" if over_restate else "ratios"].items():
            peer = CONFIGS["restate" if over_restate else summary["best_peer"]].label
            rows.append(_ROW.format(summary["title"], tool, peer, f"{lead:.2f}x", *_verdict(lead, targets.get(tool))))
    if rows:
        print(f"\nLead over {rival}")
        for row in [_ROW.format("workload", "tool", "peer", "lead", "must reach", "aim", ""), *rows]:
            print(row.rstrip())


def _verdict(lead: float, target: Summary | None) -> tuple[str, str, str]:
    if not target:
        return "", "", ""
    word = "MISSED" if lead < target["must_reach"] else "met" if lead < target["aim"] else "aim met"
    return f"{target['must_reach']:g}x", f"{target['aim']:g}x", word


def print_safety(outcomes: dict[str, dict[str, Summary]]) -> None:
    print("\nCharges made when one is wanted")
    for mishap, by_config in outcomes.items():
        print(MISHAPS[mishap])
        for name, outcome in by_config.items():
            print(f"  {CONFIGS[name].label:<26}{outcome['charges']:>9}   {outcome['ending']}")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
