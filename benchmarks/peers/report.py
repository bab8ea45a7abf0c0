"""Samples as medians and ratios, and those as text."""

import os
import platform
import sqlite3
import statistics
from importlib import metadata
from typing import Any

from benchmarks.peers.processes import CONFIGS
from benchmarks.peers.safety import MISHAPS
from benchmarks.peers.workloads import WORKLOADS, Workload

Summary = dict[str, Any]


def setting() -> dict[str, object]:
    wanted = ("langgraph", "langgraph-checkpoint-sqlite", "dbos")
    machine = {"system": f"{platform.system()} {platform.machine()}", "cores": os.cpu_count()}
    runtime = {"python": platform.python_version(), "sqlite": sqlite3.sqlite_version}
    return machine | runtime | {name: metadata.version(name) for name in wanted}


def summarise(workload: Workload, samples: dict[str, list[float]]) -> Summary:
    medians = {name: statistics.median(values) for name, values in samples.items()}
    peers = [name for name in medians if CONFIGS[name].is_peer]
    best = max(peers, key=lambda name: workload.lead(medians[name], 1), default=None)
    ratios = {name: workload.lead(medians[name], medians[best]) for name in medians if best and name not in peers}
    about = {"title": workload.title, "unit": workload.unit, "target": workload.target}
    return about | {"samples": samples, "medians": medians, "best_peer": best, "ratios": ratios}


def print_workload(summary: Summary) -> None:
    print(f"\n{summary['title']} ({summary['unit']})")
    for name, values in summary["samples"].items():
        spread = f"{_figure(min(values))} to {_figure(max(values))}, {len(values)} rounds"
        median = _figure(summary["medians"][name])
        print(f"  {CONFIGS[name].label:<26}{median:>9}   {spread if values[1:] else '1 round only'}", flush=True)


def print_ratios(summaries: dict[str, Summary]) -> None:
    compared = {name: summary for name, summary in summaries.items() if summary["ratios"]}
    if compared:
        print(f"\n{'Lead over the best peer':<31}{'best peer':<20}{'sync tool':>10}{'async tool':>12}  must reach")
    for name, summary in compared.items():
        ratios, target = summary["ratios"], WORKLOADS[name].target
        sync, ours = (f"{ratios[tool]:.2f}x" if tool in ratios else "-" for tool in ("sync", "async"))
        verdict = "" if "async" not in ratios else "met" if ratios["async"] >= target else "MISSED"
        peer = CONFIGS[summary["best_peer"]].label
        print(f"{summary['title']:<31}{peer:<20}{sync:>10}{ours:>12}  {target:>4g}x {verdict}")


def print_safety(outcomes: dict[str, dict[str, Summary]]) -> None:
    print("\nCharges made when one is wanted")
    for mishap, by_config in outcomes.items():
        print(MISHAPS[mishap])
        for name, outcome in by_config.items():
            print(f"  {CONFIGS[name].label:<26}{outcome['charges']:>9}   {outcome['ending']}")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
