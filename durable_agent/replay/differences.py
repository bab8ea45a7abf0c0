"""The side effects that a replay and its record do not share."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from durable_agent import credentials, forms, transcript
from durable_agent.entries import CallEntry
from durable_agent.repeats import Json
from durable_agent.replay.matching import AnyTool, Record, Recorded, Role, closest
from durable_agent.replay.results import Difference
from durable_agent.text import to_json


class NewEffect(NamedTuple):
    """A side effect of the replay for which the record has no equal one."""

    call: CallEntry
    tool: AnyTool
    role: Role
    path: Role
    """Like `role`, with today's names."""


def between(record: Record, new: list[NewEffect], dropped: list[Recorded], has_finished: bool) -> list[Difference]:
    """`dropped` are effects of the record that the replay has made as reads.

    A replay that has not finished may only have failed to get to an effect, so nothing counts as dropped.
    """
    left: defaultdict[tuple[Role, str, str | None], dict[Recorded, None]] = defaultdict(dict)
    unmatched = dict.fromkeys([*dropped, *_unasked(record)])
    for recorded in unmatched:
        left[_place(recorded.role, recorded.call)][recorded] = None
    found = []
    for effect in new:
        candidates = left[_place(effect.role, effect.call)]
        if recorded := closest(effect.call, candidates):
            del candidates[recorded], unmatched[recorded]
            found.append(_altered(record, effect, recorded.call))
        else:
            call = effect.call
            found.append(Difference("added", call.tool, _shown(call), None, [], _named(effect.path), _step(call)))
    for recorded in unmatched if has_finished else ():
        call = recorded.call
        found.append(Difference("dropped", call.tool, None, _shown(call), [], _named(recorded.role), _step(call)))
    return found


def _unasked(record: Record) -> Iterator[Recorded]:
    for track in record.tracks.values():
        for recorded in track.calls:
            call = recorded.call
            # A duplicate asks for nothing that its original has not, and a user has called off what a message ended.
            is_repeat = call.original_run_id in record.runs
            is_settled = recorded.is_taken or is_repeat or (call.is_overtaken and not call.attempts)
            if not is_settled and recorded.was_effect(record.tools.get((track.role, call.tool))):
                yield recorded
    yield from (undo for undo in record.undos.values() if not undo.is_taken)


def _altered(record: Record, effect: NewEffect, then: CallEntry) -> Difference:
    """What is secret in either call is hidden in both."""
    now, tool = effect.call, effect.tool
    secrets = (now.secrets, then.secrets, tool.secrecy.declared(then.as_proposed))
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
    return Difference("altered", now.tool, shown_new, shown_old, changed, _named(effect.path), _step(now))


def _differs(name: str, old: Json, new: Json) -> bool:
    return name not in old or name not in new or forms.exact(old[name]) != forms.exact(new[name])


def _place(role: Role, call: CallEntry) -> tuple[Role, str, str | None]:
    return role, call.tool, _step(call)


def _step(call: CallEntry) -> str | None:
    """An undo is named after a position, which means nothing in another run."""
    return None if call.undoes else call.step


def _shown(call: CallEntry) -> dict[str, Any]:
    return transcript.shown(call.as_proposed, call.secrets)[0]


def _named(role: Role) -> str | None:
    return "/".join(role) or None
