"""Formats a run's origins for `show` and `export`. An origin is the model, instructions and tools behind a reply."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import pairwise

from durable_agent import diffs, wording
from durable_agent.records import Origin
from durable_agent.text import plural

_PASSAGES_SHOWN = 5


def described(origins: Sequence[Origin], *, full: bool) -> dict[int, tuple[str, list[str]]]:
    """Return the label and the lines to draw above a reply, by the reply's position.

    The first origin is described in full, and each later one by what changed.
    """
    said = {first.seq: ("setup", list(_whole(first))) for first in origins[:1]}
    for before, origin in pairwise(origins):
        if lines := list(_changes(before, origin, full)):
            said[origin.seq] = "changed", lines
    return said


def exported(origins: Sequence[Origin], texts: dict[str, object]) -> list[dict[str, object]]:
    """Return the origins for an export, with their instructions and tools replaced by ids.

    Those go into `texts` under their ids, so that a file holds each of them once.
    """
    plain = [field.name for field in fields(Origin) if field.name not in ("instructions", "tools")]
    listed = []
    for origin in origins:
        ids = {"instructions_id": origin.instructions_id, "tools_id": origin.tools_id}
        texts |= {ids["instructions_id"]: origin.instructions, ids["tools_id"]: origin.tools}
        listed.append({name: getattr(origin, name) for name in plain} | ids)
    return listed


def _whole(origin: Origin) -> Iterator[str]:
    yield f"model: {wording.model_at(origin)}"
    if origin.instructions:
        yield _instructions(origin)
    if origin.tools:
        yield f"tools: {', '.join(tool['name'] for tool in origin.tools)}"


def _instructions(origin: Origin) -> str:
    return f"instructions {origin.instructions_id}: {origin.instructions}"


def _changes(before: Origin, origin: Origin, full: bool) -> Iterator[str]:
    if origin.has_new_model:
        yield f"model: {wording.model_at(origin)}, was {wording.model_at(before)}"
    if tools := wording.tool_changes(origin):
        yield f"tools: {tools}"
    if origin.has_new_instructions:
        yield f"instructions {origin.instructions_id}, were {before.instructions_id}:"
        found = diffs.passages(before.instructions, origin.instructions)
        for passage in found if full else found[:_PASSAGES_SHOWN]:
            yield f"- {passage.before}{passage.removed}{passage.after}"
            yield f"+ {passage.before}{passage.added}{passage.after}"
        if full and origin.instructions:
            yield _instructions(origin)
        elif len(found) > _PASSAGES_SHOWN:
            yield f"and {plural(len(found) - _PASSAGES_SHOWN, 'more change')} (--full shows all)"
