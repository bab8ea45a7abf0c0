"""The command line, and the order in which samples are taken."""

import json
from contextlib import ExitStack
from pathlib import Path

import click

from benchmarks import peers
from benchmarks.peers import chart, report, safety
from benchmarks.peers.processes import CONFIGS
from benchmarks.peers.workloads import WORKLOADS, Contestant, Workload
from benchmarks.peers.world import NotDoneError

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_COUNT = click.IntRange(min=1)


def _interleaved(workload: Workload, contestants: dict[str, Contestant], rounds: dict[str, int]) -> report.Summary:
    names = list(contestants)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(max(rounds.values())):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            if number < rounds[name]:
                samples[name].append(workload.sample(contestants[name]))
    return report.summarise(workload, samples)


@click.command(help="\n\n".join(f"\b\n{part}" for part in str(peers.__doc__).split("\n\n")))
@click.option("-w", "--workload", "chosen", multiple=True, type=click.Choice([*WORKLOADS, "safety"]), help="Only this.")
@click.option("-s", "--system", "systems", multiple=True, type=click.Choice(list(CONFIGS)), help="Only this.")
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
    chosen = chosen or (*WORKLOADS, "safety")
    names = [*systems, *(("async", "langgraph", "dbos") if best else ())] or list(CONFIGS)
    counts = {name: default_rounds if CONFIGS[name].variant == "default" else rounds for name in names}
    timed = [name for name in WORKLOADS if name in chosen]
    if chart_file and not (timed and "async" in names and any(CONFIGS[name].is_peer for name in names)):
        raise click.UsageError("--chart needs ratios: include a timed workload, the system async and a peer.")
    for file in (json_file, chart_file):
        if file and not file.parent.is_dir():
            raise click.UsageError(f"There is no directory {file.parent} to write {file.name} in.")

    setting = report.setting()
    print(", ".join(f"{name} {value}" for name, value in setting.items()), flush=True)
    summaries, outcomes = {}, {}
    with ExitStack() as stack:
        contestants = {name: stack.enter_context(Contestant(CONFIGS[name])) for name in counts}
        try:
            for name in timed:
                # LangGraph's default resumes about as fast as its best, so one lucky round would set the ratio.
                its_counts = dict.fromkeys(counts, rounds) if name == "resume" else counts
                summaries[name] = _interleaved(WORKLOADS[name], contestants, its_counts)
                report.print_workload(summaries[name])
            report.print_ratios(summaries)
            if "safety" in chosen:
                for mishap in safety.MISHAPS:
                    outcomes[mishap] = {n: safety.outcome_of(c, mishap)._asdict() for n, c in contestants.items()}
                report.print_safety(outcomes)
        except NotDoneError as error:
            raise click.ClickException(f"The work was not done. {error}") from None
    if json_file:
        json_file.write_text(json.dumps({"setting": setting, "workloads": summaries, "safety": outcomes}, indent=2))
    if chart_file:
        chart_file.write_text(chart.draw(list(summaries.values())))


if __name__ == "__main__":
    main()
