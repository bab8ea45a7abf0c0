"""Prints text, tables and JSON. Stored text is only displayed, and never interpreted as markup or escape sequences."""

import dataclasses
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

import click

from durable_agent.text import printable, shorten
from durable_agent.wording import unix_lines

_COLOURS = {
    **dict.fromkeys(["completed", "ok", "answered"], "green"),
    **dict.fromkeys(["running", "started", "in-flight", "queued", "resumed", "waiting"], "cyan"),
    **dict.fromkeys(["paused", "in-doubt", "to-approve", "unknown", "attempt", "left"], "yellow"),
    **dict.fromkeys(["decision", "duplicate", "recovered", "released", "undone", "message", "changed"], "magenta"),
    **dict.fromkeys(["crashed", "failed", "transient", "permanent", "malformed", "unknown-tool"], "red"),
    **dict.fromkeys(["cut-off", "refused"], "red"),
}


def say(text: str, *, err: bool = False) -> None:
    """Print text without folding it, and with its control characters made harmless."""
    click.echo(printable(unix_lines(text)), err=err)


def tell(text: str, *, indent: int = 0, err: bool = False, **style: Any) -> None:
    """Print one paragraph, folded to the terminal's width. Do not use it for a command, which folding would break."""
    click.echo("\n".join(" " * indent + paint(line, **style) for line in fold(text, indent)), err=err)


def one_line(text: str) -> str:
    """Escape line feeds and tabs, with which stored text could otherwise pass for another row."""
    return printable(unix_lines(text)).replace("\n", "\\n").replace("\t", "\\t")


def paint(text: str, **style: Any) -> str:
    """Style text, unless the environment asks for no colour. Click strips the style if the output is not a terminal."""
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return click.style(text, **style) if any(style.values()) and not plain else text


def state(word: str) -> str:
    """Colour a word that names a status or an outcome."""
    return paint(word, fg=_COLOURS.get(word.strip()))


def width() -> int | None:
    """Return the terminal's width, or None in a pipe, where nothing is folded or cut."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def fold(text: str, margin: int) -> list[str]:
    """Split text into lines that fit the terminal beside a left margin."""
    text, columns = one_line(text), width()
    if columns is None:
        return [text]
    room = max(columns - margin, 20)
    lines = textwrap.wrap(text, room, break_on_hyphens=False) or [""]
    if text.isascii():
        return lines
    from rich.cells import chop_cells

    return [part for line in lines for part in chop_cells(line, room)]


def print_facts(facts: Mapping[str, str | None], indent: int = 0) -> None:
    """Print each name and value on a line, leaving out the empty values."""
    margin = indent + 9
    for name, value in facts.items():
        if value:
            shown = state(value) if name == "status" else ("\n" + " " * margin).join(fold(value, margin))
            click.echo(" " * indent + paint(name.ljust(9), dim=True) + shown)


def print_json(value: object) -> None:
    click.echo(as_json_text(value))


def as_json_text(value: object) -> str:
    return json.dumps(value, indent=2, default=_jsonable)


def _jsonable(value: Any) -> object:
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, datetime):
        return value.isoformat()
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def print_table(columns: Mapping[str, Sequence[str | None]]) -> None:
    """Print a table without its empty columns.

    On a terminal, the columns that do not fit are left out too, and the last is cut short. The first two always stay
    whole, since ids get copied into other commands.
    """
    from rich.cells import cell_len, set_cell_size

    room, laid = width() or sys.maxsize, list[list[str]]()
    for header, values in columns.items():
        cells = [header, *(one_line(value or "-") for value in values)]
        size = max(map(cell_len, cells))
        if header == list(columns)[-1] and size > room >= 12:
            cells, size = [shorten(cell, room) for cell in cells], room
        if any(values) and (size <= room or len(laid) < 2):
            padded = [set_cell_size(cell, size) for cell in cells]
            laid.append(list(map(state, padded)) if header == "STATUS" else padded)
            room -= size + 2
    heading, *rows = ("  ".join(row).rstrip(" ") for row in zip(*laid, strict=True))
    click.echo("\n".join([paint(heading, dim=True), *rows]))
