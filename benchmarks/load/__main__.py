"""Time each case at its size and at ten times that: python -m benchmarks.load [--postgres] [NAME ...]

CPU and peak memory are those of the worker's whole process, without the database server. Growth is the large size's CPU
over the small size's: about 1 if the timed work is the same at both sizes, and at most about 10 if it is the whole job.
"""

import argparse
import multiprocessing
import sys
import tempfile
import uuid
from contextlib import ExitStack

from benchmarks.load import outages, paging, sub_agents, tenants, threads, upkeep, waiting
from benchmarks.load.measuring import Case, Figures, Trial, measure
from tests.support import servers

CASES = [case for topic in (threads, tenants, waiting, outages, sub_agents, paging, upkeep) for case in topic.CASES]
ROW = "{:<20} {:>22} {:>9} {:>9} {:>7} {:>8}  {}"


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.load", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a case, or the start of several cases' names")
    parser.add_argument("--postgres", action="store_true", help="on a new PostgreSQL server instead of SQLite")
    parser.add_argument("--small", action="store_true", help="leave out the large size")
    parser.add_argument("--patience", type=float, default=600, metavar="SECONDS", help="for one size of one case")
    given = parser.parse_args()
    for name in given.names:
        if not any(case.name.startswith(name) for case in CASES):
            parser.error(f"no case starts with {name!r}. They are: {', '.join(case.name for case in CASES)}")
    if given.postgres and not servers.postgres_programs():
        parser.error("PostgreSQL is not installed. Install it, for example with: apt-get install postgresql")
    return given


def try_once(case: Case, size: int, server: str | None, patience: float) -> Figures | str:
    """The figures, or why there are none."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        url = f"{server}?schema=load_{uuid.uuid4().hex}" if server else f"{folder}/runs.db"
        results, report = context.Pipe(duplex=False)
        process = context.Process(target=measure, args=(case, Trial(size, url, folder), report))
        process.start()
        try:
            process.join(patience)
            if results.poll():
                return results.recv()
            return f"not done after {patience:g} s" if process.is_alive() else "failed"
        finally:
            process.kill()
            process.join()


def show(case: Case, server: str | None, given: argparse.Namespace) -> bool:
    """Print a row for each size, and tell whether all were measured."""
    small = None
    for size in (case.size,) if given.small else (case.size, 10 * case.size):
        found, what = try_once(case, size, server, given.patience), f"{size:,} {case.of}"
        if isinstance(found, str):
            print(ROW.format(case.name, what, "", "", "", "", found), flush=True)
            return False
        growth = f"{found.cpu_seconds / small.cpu_seconds:.1f}" if small else ""
        figures = f"{found.seconds:.3f}", f"{found.cpu_seconds:.3f}", growth, f"{found.peak_mb:.0f}"
        print(ROW.format(case.name, what, *figures, "; ".join(filter(None, (case.timed, found.remark)))), flush=True)
        small = found
    return True


def main() -> None:
    given = options()
    database, measured = "postgres" if given.postgres else "sqlite", []
    print(ROW.format("case", "size", "wall s", "CPU s", "growth", "peak MB", "of"))
    with ExitStack() as stack:
        server = stack.enter_context(servers.postgres()).url if given.postgres else None
        for case in CASES:
            if not case.name.startswith(tuple(given.names) or ""):
                continue
            if case.only_on in (None, database):
                measured.append(show(case, server, given))
            else:
                print(ROW.format(case.name, "", "", "", "", "", f"only on {case.only_on}"))
    sys.exit(not all(measured))


if __name__ == "__main__":
    main()
