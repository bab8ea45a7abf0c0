"""Noting which of a call's arguments are secret, for the readers of the journal, who have no tool to ask."""

import json
from collections.abc import Iterable

from durable_agent import credentials, transcript
from durable_agent.engine.setting import Setting
from durable_agent.journal.transitions.calls import Turn
from durable_agent.text import storable, to_json
from durable_agent.transcript import Entry


def with_secrets(setting: Setting, turn: Turn) -> Turn:
    for at, call in enumerate(turn.calls):
        tools = setting.definition.tools
        # A call under a name that no tool has may have been meant for any of them.
        meant = [tools[call.tool]] if call.tool in tools else tools.values()
        if secrecies := [tool.secrecy for tool in meant if tool.secrecy.has_secrets]:
            if call.unreadable:  # The complaint quotes the broken text, in which nobody can tell where the secret is.
                call = call.with_data(unreadable="The arguments are not one valid JSON object within the limits.")
            paths = [path for secrecy in secrecies for path in json.loads(secrecy.declared(call.args) or "[]")]
            call = call._replace(secrets=storable(to_json(paths)) if paths else None)
            turn = turn._replace(calls=[*turn.calls[:at], call, *turn.calls[at + 1 :]])
    remember_secrets(turn.calls)
    return turn


def remember_secrets(calls: Iterable[Entry]) -> None:
    """A tool or a hook that is about to get them may quote them in an exception, which is logged."""
    for call in calls:
        if call.secrets or credentials.may_hold_secret(call.args):
            credentials.remember_arguments(transcript.shown(call.args, call.secrets)[1])
