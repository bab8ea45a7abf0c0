"""The command line, and the order in which samples are taken."""

import json
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import click

from benchmarks import peers
from benchmarks.peers import chart, journals, report, safety
from benchmarks.peers.processes import CONFIGS
from benchmarks.peers.workloads import ON_SQLITE, WORKLOADS, Contestant, Workload
from benchmarks.peers.world import NotDoneError

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_COUNT = click.IntRange(min=1)
_WORKLOAD = click.Choice([*WORKLOADS, "safety", "sqlite", "postgres", "workflows"])
_SYSTEM = click.Choice(list(CONFIGS))


def _plan(chosen: tuple[str, ...], systems: list[str]) -> dict[str, list[str]]:
    """The systems that take part in each chosen workload. It prints what has to be left out, and why."""
    plan = {
        name: [system for system in systems if system in workload.systems]
        for name, workload in WORKLOADS.items()
        if not chosen
        or name in chosen
        or workload.database in chosen
        or (workload.is_workflow and "workflows" in chosen)
    }
    if not chosen or "safety" in chosen:
        plan["safety"] = [system for system in systems if system in ON_SQLITE]
    if not any(plan.values()):
        raise click.UsageError("None of those systems takes part in those workloads. --help says which do.")
    on_postgres = [name for name in plan if name in WORKLOADS and WORKLOADS[name].database == "postgres"]
    if on_postgres and not journals.has_postgres():
        print(f"Skipping {', '.join(on_postgres)}: PostgreSQL is not installed. On Debian: apt-get install postgresql")
        plan = {name: its_systems for name, its_systems in plan.items() if name not in on_postgres}
    if any("restate" in its_systems for its_systems in plan.values()) and not journals.restate_program():
        print("Skipping Restate: there is no restate-server on the PATH, and RESTATE_SERVER is not set. See --help.")
        plan = {name: [system for system in its_systems if system != "restate"] for name, its_systems in plan.items()}
    return {name: its_systems for name, its_systems in plan.items() if its_systems}


def _can_be_charted(systems: list[str]) -> bool:
    return "async" in systems and any(CONFIGS[name].is_peer and name != "restate" for name in systems)


def _interleaved(workload: Workload, contestants: dict[str, Contestant], rounds: dict[str, int]) -> report.Summary:
    names = list(rounds)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(max(rounds.values())):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            if number < rounds[name]:
                samples[name].append(workload.sample(contestants[name]))
    return report.summarise(workload, samples)


@click.command(help="\n\n".join(f"\b\n{part}" for part in str(peers.__doc__).split("\n\n")))
@click.option("-w", "--workload", "chosen", multiple=True, type=_WORKLOAD, help="Only this. It can be repeated.")
@click.option("-s", "--system", "systems", multiple=True, type=_SYSTEM, help="Only this. It can be repeated.")
@click.option("--best", is_flag=True, help="Only the async tool, and each peer at its best.")
@click.option("--rounds", type=_COUNT, default=3, show_default=True)
@click.option("--default-rounds", type=_COUNT, default=1, show_default=True, help="For the peers at their default.")
@click.option("--json", "json_file", type=_FILE, help="Write every sample here.")
@click.option("--chart", "chart_file", type=_FILE, help="Draw the ratios here, as SVG.")
def main(
    chosen: tuple[str, ...],
    systems: tuple[str, ...],
    best: bool,
    rounds: int,
    default_rounds: int,
    json_file: Path | None,
    chart_file: Path | None,
) -> None:
    names = [*systems, *(("async", "langgraph", "dbos", "restate") if best else ())] or list(CONFIGS)
    counts = {name: default_rounds if CONFIGS[name].variant == "default" else rounds for name in names}
    plan = _plan(chosen, list(counts))
    timed = [name for name in plan if name in WORKLOADS]
    charted = [name for name in timed if _can_be_charted(plan[name])]
    if chart_file and not charted:
        raise click.UsageError("--chart needs ratios: include a timed workload, async, and LangGraph or DBOS.")
    for file in (json_file, chart_file):
        if file and not file.parent.is_dir():
            raise click.UsageError(f"There is no directory {file.parent} to write {file.name} in.")

    setting = report.setting()
    if any("restate" in its_systems for its_systems in plan.values()):
        setting["restate-server"] = journals.restate_version()
    report.print_setting(setting)
    summaries, outcomes = {}, {}
    # The servers are stopped on the way out, which the default action of this signal would skip.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with ExitStack() as stack:
        postgres = stack.enter_context(journals.DistantPostgres())
        contestants = {name: stack.enter_context(Contestant(CONFIGS[name], postgres)) for name in counts}
        try:
            for name in timed:
                if WORKLOADS[name].database == "postgres" and "postgres" not in setting:
                    print()
                    report.print_setting(about_postgres := postgres.setting())
                    setting |= about_postgres
                # LangGraph's default resumes about as fast as its best, so one lucky round would set the ratio.
                its_counts = {system: rounds if name == "resume" else counts[system] for system in plan[name]}
                summaries[name] = _interleaved(WORKLOADS[name], contestants, its_counts)
                report.print_workload(summaries[name])
            report.print_ratios(list(summaries.values()))
            if "safety" in plan:
                for mishap in safety.MISHAPS:
                    outcomes[mishap] = {n: safety.outcome_of(contestants[n], mishap)._asdict() for n in plan["safety"]}
                report.print_safety(outcomes)
        except NotDoneError as error:
            raise click.ClickException(f"The work was not done. {error}") from None
    if json_file:
        json_file.write_text(json.dumps({"setting": setting, "workloads": summaries, "safety": outcomes}, indent=2))
    if chart_file:
        chart_file.write_text(chart.draw([summaries[name] for name in charted]))


if __name__ == "__main__":
    main()
