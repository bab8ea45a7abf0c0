"""Time each case small and large, in a process of its own with its peers: python -m benchmarks.wide [NAME ...]

Times are medians, in milliseconds for each unit of work; CPU is the client process's. Growth is the large size's
CPU for each unit over the small size's, so 1 is linear. MB is the peak of Python's allocations.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from benchmarks.wide import (
    calling,
    deploys,
    encryption,
    postgres,
    provider,
    recording,
    replays,
    sdks,
    shapes,
    steering,
    transactions,
    undos,
    upkeep,
    workflows,
)
from benchmarks.wide.measuring import Case, Figures, measure

CASES = [
    *calling.CASES,
    *shapes.CASES,
    *workflows.CASES,
    *transactions.CASES,
    *undos.CASES,
    *steering.CASES,
    *upkeep.CASES,
    *deploys.CASES,
    *replays.CASES,
    *sdks.CASES,
    *postgres.CASES,
    *encryption.CASES,
]
RECORDING = "recording"
SERVERS = {"provider": provider.serving, "postgres": postgres.serving}
ROW = "{:<33} {:<22} {:<6} {:>15} {:>15} {:>6} {:>11}  {:<20}  {}"


def chosen() -> tuple[list[Case], bool]:
    """The cases to time, and whether to measure what recording adds to a journal."""
    parser = argparse.ArgumentParser("python -m benchmarks.wide", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a case, or the start of several cases' names")
    names, own = parser.parse_args().names, [case.name for case in CASES if not case.peer_of] + [RECORDING]
    for name in names:
        if not any(known.startswith(name) for known in own):
            parser.error(f"no case starts with {name!r}. They are: {', '.join(own)}")
    starts = tuple(names) or ""
    return [case for case in CASES if not case.peer_of and case.name.startswith(starts)], RECORDING.startswith(starts)


def row(case: Case, small: Figures, large: Figures, ours: tuple[Figures, Figures]) -> str:
    return ROW.format(
        case.name,
        f"{case.sizes[0]:,}/{case.sizes[1]:,} {case.of}",
        case.per,
        f"{small.wall_ms:.3f}/{large.wall_ms:.3f}",
        f"{small.cpu_ms:.3f}/{large.cpu_ms:.3f}",
        f"{large.cpu_ms / small.cpu_ms:.2f}",
        f"{small.peak_mb:.1f}/{large.peak_mb:.1f}" if case.memory else "",
        f"{small.cpu_ms / ours[0].cpu_ms:.2f}x/{large.cpu_ms / ours[1].cpu_ms:.2f}x" if case.peer_of else "",
        f"{small.wall_ms / ours[0].wall_ms:.2f}x/{large.wall_ms / ours[1].wall_ms:.2f}x" if case.peer_of else "",
    ).rstrip()


def main() -> None:
    cases, wants_sizes = chosen()
    if wants_sizes:
        print(*recording.lines(), "", sep="\n")
    if not cases:
        return
    print(ROW.format("case", "small/large", "per", "wall ms", "CPU ms", "growth", "MB", "peer's CPU over ours", "wall"))
    with ExitStack() as stack:
        urls = {name: stack.enter_context(SERVERS[name]()) for name in {case.server for case in cases} if name}
        for case in cases:
            compared = [case, *(peer for peer in CASES if peer.peer_of == case.name)]
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(measure, compared, urls.get(case.server, "")).result()
            for each, (small, large) in zip(compared, figures, strict=True):
                print(row(each, small, large, figures[0]), flush=True)


if __name__ == "__main__":
    main()
