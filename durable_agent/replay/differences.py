"""Lists the side effects in which a replay differs from its record."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

from durable_agent import credentials, forms, transcript
from durable_agent.entries import CallEntry
from durable_agent.journal.transitions.workflows import was_dropped
from durable_agent.repeats import Json
from durable_agent.replay.matching import MOST_COMPARED, AnyTool, Record, Recorded, Role, likeness
from durable_agent.replay.results import Difference
from durable_agent.text import to_json


class NewEffect(NamedTuple):
    """A side effect of the replay for which the record has no equal one."""

    call: CallEntry
    tool: AnyTool
    role: Role
    path: Role
    """The sub-agents that lead to the call, under their current names. `role` has their recorded names."""


def between(record: Record, new: list[NewEffect], dropped: list[Recorded], has_finished: bool) -> list[Difference]:
    """Return the side effects that the replay added, altered or dropped.

    `dropped` has the recorded effects that the replay made as reads. If the replay did not finish, nothing is reported
    as dropped, since it may only have stopped before it got to the effect.
    """
    unmatched = dict.fromkeys([*dropped, *_unasked(record)])
    partners, found = _partners(new, unmatched), []
    for n, effect in enumerate(new):
        if n in partners:
            del unmatched[partners[n]]
            found.append(_altered(record, effect, partners[n].call))
        else:
            call = effect.call
            found.append(Difference("added", call.tool, _shown(call), None, [], _named(effect.path), _step(call)))
    for recorded in unmatched if has_finished else ():
        call = recorded.call
        where, edited = (_named(recorded.role), _step(call)), _edited(call, json.loads(call.secrets or "[]"))
        found.append(Difference("dropped", call.tool, None, _shown(call), [], *where, edited))
    return found


def _partners(new: list[NewEffect], unmatched: Iterable[Recorded]) -> dict[int, Recorded]:
    """Map the index of each new effect to the recorded effect that it seems to alter, if there is one.

    The most similar calls are paired first.
    """
    places: defaultdict[object, tuple[list[int], list[Recorded]]] = defaultdict(lambda: ([], []))
    for n, effect in enumerate(new):
        places[effect.role, effect.call.tool, _step(effect.call)][0].append(n)
    for recorded in unmatched:
        places[recorded.role, recorded.call.tool, _step(recorded.call)][1].append(recorded)
    partners: dict[int, Recorded] = {}
    taken = set()
    for asked, left in places.values():
        for at in range(0, len(asked), MOST_COMPARED):
            pairs = product(asked[at : at + MOST_COMPARED], left[at : at + MOST_COMPARED])
            for n, recorded in sorted(pairs, key=lambda pair: -likeness(new[pair[0]].call, pair[1])):
                if n not in partners and recorded not in taken:
                    partners[n] = recorded
                    taken.add(recorded)
    return partners


def _unasked(record: Record) -> Iterator[Recorded]:
    """Yield the recorded side effects and undos that the replay did not ask for."""
    for track in record.tracks.values():
        for recorded in track.calls:
            call = recorded.call
            is_repeat = call.original_run_id in record.runs  # A duplicate asks for nothing beyond its original.
            was_called_off = was_dropped(call) or (call.is_overtaken and not call.attempts)
            if not (recorded.is_taken or is_repeat or was_called_off) and recorded.was_effect(
                record.tools.get((track.role, call.tool))
            ):
                yield recorded
    yield from (undo for undo in record.undos.values() if not undo.is_taken)


def _altered(record: Record, effect: NewEffect, then: CallEntry) -> Difference:
    """Describe how a new effect differs from the recorded call `then`. A secret of either call is hidden in both."""
    now, tool = effect.call, effect.tool
    secrets = (now.secrets, then.secrets, *map(tool.secrecy.declared, (then.as_proposed, then.args)))
    paths = [path for each in secrets for path in json.loads(each or "[]")]
    old_defaults = record.old_defaults(tool, then)
    meant = record.meaning(tool, now.args)
    old = transcript.arguments_of(then.as_proposed) | old_defaults
    new = {name: meant.constants[name] for name in old_defaults if name in meant.constants}
    new |= transcript.arguments_of(now.args)
    shown_old, shown_new = (credentials.hide(args, paths)[0] for args in (old, new))
    sent = (shown_old, shown_new) if record.hides_secrets else (old, new)
    received = record.meaning(tool, to_json(old)).values, meant.values
    changed = [name for name in old | new if _differs(name, *sent) and _differs(name, *received)]
    where = _named(effect.path), _step(now)
    return Difference("altered", now.tool, shown_new, shown_old, changed, *where, _edited(then, paths, old_defaults))


def _edited(call: CallEntry, secrets: list[Any], defaults: Json | None = None) -> dict[str, Any] | None:
    """Return the arguments that a person gave the call, without secrets, or None if nobody edited it."""
    if not call.proposed:
        return None
    args = transcript.arguments_of(call.args)
    args |= {name: value for name, value in (defaults or {}).items() if name not in args}
    shown: dict[str, Any] = credentials.hide(args, secrets)[0]
    return shown


def _differs(name: str, old: Json, new: Json) -> bool:
    return name not in old or name not in new or forms.exact(old[name]) != forms.exact(new[name])


def _step(call: CallEntry) -> str | None:
    """Return the call's step name. An undo gets None: its name is a position, which means nothing in another run."""
    return None if call.undoes else call.step


def _shown(call: CallEntry) -> dict[str, Any]:
    return transcript.shown(call.as_proposed, call.secrets)[0]


def _named(role: Role) -> str | None:
    return "/".join(role) or None
