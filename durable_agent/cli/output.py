"""Everything that reaches the terminal. Stored text is shown, never obeyed as markup or escape sequences."""

import dataclasses
import json
import shlex
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

import click

from durable_agent import Journal
from durable_agent.text import printable

RESUMABLE = ("paused", "crashed", "failed")

_STYLES = {
    **dict.fromkeys(["completed", "ok"], "green"),
    **dict.fromkeys(["running", "started", "in-flight"], "cyan"),
    **dict.fromkeys(["paused", "in-doubt", "awaiting-approval", "unknown"], "bold yellow"),
    **dict.fromkeys(["crashed", "failed", "transient", "permanent", "malformed", "unknown-tool"], "red"),
}


def say(text: str, *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def one_line(text: str) -> str:
    """A line feed in stored text could otherwise pass for another row."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}Z"


def resume_command(run_id: str, journal: Journal) -> str:
    flags = f"--app MODULE:AGENT {journal.flag}"
    run = shlex.quote(run_id)
    return "durable-agent resume " + (f"{flags} -- {run}" if run_id.startswith("-") else f"{run} {flags}")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=_jsonable))


def _jsonable(value: Any) -> object:
    if isinstance(value, Decimal):
        return format(value, "f")
    return value.isoformat() if isinstance(value, datetime) else dataclasses.asdict(value)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Imported here so that --json and the commands that act do not pay for it.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    # Ids get copied into other commands, so a cell folds on a narrow terminal and stays whole in a pipe.
    table = Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)
    for row in rows:
        cells = ("" if cell is None else one_line(str(cell)) for cell in row)
        styled = zip(headers, cells, strict=True)
        table.add_row(*(Text(cell, _STYLES.get(cell, "") if header == "STATUS" else "") for header, cell in styled))
    console = Console(width=None if sys.stdout.isatty() else 1_000_000)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip(" ") for line in captured.get().split("\n")), nl=False)
