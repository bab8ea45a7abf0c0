"""Time each case small and large, in a process of its own: python -m benchmarks.wide [NAME ...]

Times are medians, in milliseconds for each unit of work; CPU is the client process's. Growth is the large size's
CPU for each unit over the small size's, so 1 is linear. MB is the peak of Python's allocations.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from benchmarks.wide import calling, postgres, provider, sdks, shapes, transactions, upkeep, workflows
from benchmarks.wide.measuring import Case, Figures, measure

CASES = [
    *calling.CASES,
    *shapes.CASES,
    *workflows.CASES,
    *transactions.CASES,
    *upkeep.CASES,
    *sdks.CASES,
    *postgres.CASES,
]
SERVERS = {"provider": provider.serving, "postgres": postgres.serving}
ROW = "{:<33} {:<22} {:<6} {:>15} {:>15} {:>6} {:>11}  {}"


def chosen() -> list[Case]:
    parser = argparse.ArgumentParser("python -m benchmarks.wide", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a case, or the start of several cases' names")
    names = parser.parse_args().names
    for name in names:
        if not any(case.name.startswith(name) for case in CASES):
            parser.error(f"no case starts with {name!r}. They are: {', '.join(case.name for case in CASES)}")
    return [case for case in CASES if case.name.startswith(tuple(names) or "")]


def row(case: Case, small: Figures, large: Figures, ours: Figures | None) -> str:
    return ROW.format(
        case.name,
        f"{case.sizes[0]:,}/{case.sizes[1]:,} {case.of}",
        case.per,
        f"{small.wall_ms:.3f}/{large.wall_ms:.3f}",
        f"{small.cpu_ms:.3f}/{large.cpu_ms:.3f}",
        f"{large.cpu_ms / small.cpu_ms:.2f}",
        f"{small.peak_mb:.1f}/{large.peak_mb:.1f}" if case.memory else "",
        f"{large.wall_ms / ours.wall_ms:.1f}x wall, {large.cpu_ms / ours.cpu_ms:.1f}x CPU" if ours else "",
    ).rstrip()


def main() -> None:
    cases, at_large = chosen(), {}
    print(ROW.format("case", "small/large", "per", "wall ms", "CPU ms", "growth", "MB", "peer over ours, large"))
    with ExitStack() as stack:
        urls = {name: stack.enter_context(SERVERS[name]()) for name in {case.server for case in cases} if name}
        for case in cases:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                small, large = process.submit(measure, case, urls.get(case.server, "")).result()
            at_large[case.name] = large
            print(row(case, small, large, at_large.get(case.peer_of)), flush=True)


if __name__ == "__main__":
    main()
