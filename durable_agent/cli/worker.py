"""The `worker` command, which runs a `Worker` until it gets a signal to stop."""

import asyncio
import json
import logging
import signal
import sys
from contextlib import redirect_stdout
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import click

from durable_agent.cli.apps import app_option, deps_option, load, load_agents, load_deps, names_of
from durable_agent.cli.options import json_option, location_option, open_or_create
from durable_agent.logs import logger
from durable_agent.text import printable

if TYPE_CHECKING:
    from durable_agent import Worker

log = logger(__name__)

_STOPS = (signal.SIGTERM, signal.SIGINT)


@click.command()
@app_option
@deps_option
@click.option("--on-pause", metavar="MODULE:FUNCTION", help="Called with the RunPausedError of each new question.")
@click.option(
    "--concurrency", type=click.IntRange(1), metavar="N", default=100, show_default=True, help="Runs at once."
)
@click.option(
    "--grace",
    type=click.FloatRange(0),
    metavar="SECONDS",
    default=20,
    show_default=True,
    help="How long effects in flight get at shutdown.",
)
@json_option
@location_option
def worker(
    location: str, app: str, deps: str | None, on_pause: str | None, concurrency: int, grace: float, as_json: bool
) -> None:
    """Keep continuing crashed, answered and queued runs.

    SIGTERM or Ctrl-C lets the effects in flight finish. The log goes to stdout; with --json, one object a line.
    """
    from durable_agent import Worker

    agents, shared = load_agents(app), load_deps(deps)
    pager: Any = None if on_pause is None else load("--on-pause", on_pause)
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_Lines(as_json))
    package = logging.getLogger("durable_agent")
    package.addHandler(handler)
    package.setLevel(package.level or logging.INFO)
    with open_or_create(location) as journal, redirect_stdout(sys.stderr):
        made = Worker(journal, agents, deps=lambda run: shared, concurrency=concurrency, on_pause=pager, grace=grace)
        asyncio.run(_serve(made, names_of(agents), grace))


async def _serve(worker: "Worker", names: str, grace: float) -> None:
    stop = asyncio.Event()
    for number in _STOPS:
        # A second signal changes nothing: a supervisor and its terminal may each send one.
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with worker:
        log.info("The worker is ready for %s", names)
        await stop.wait()
        log.info("Stopping: effects in flight get %g s to finish", grace)
    log.info("The worker has stopped")


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        at, message = datetime.fromtimestamp(record.created, UTC), super().format(record)
        if self._as_json:
            return json.dumps({"at": at.isoformat(), "level": record.levelname.lower(), "message": message})
        return f"{at:%Y-%m-%d %H:%M:%S}Z {record.levelname:<7} " + printable(message).replace("\n", "\n    ")
