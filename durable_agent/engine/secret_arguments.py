"""Noting which of a call's arguments are secret, for the readers of the journal, who have no tool to ask."""

from collections.abc import Iterable

from durable_agent import credentials, transcript
from durable_agent.engine.setting import Setting
from durable_agent.journal.calls import Turn
from durable_agent.transcript import Entry


def with_secrets(setting: Setting, turn: Turn) -> Turn:
    for at, call in enumerate(turn.calls):
        tool = setting.definition.tools.get(call.tool)
        if tool and tool.secrecy.has_secrets:
            if call.unreadable:  # The complaint quotes the broken text, in which nobody can tell where the secret is.
                call = call.with_data(unreadable="The arguments are not one valid JSON object within the limits.")
            call = call._replace(secrets=tool.secrecy.declared(call.args))
            turn = turn._replace(calls=[*turn.calls[:at], call, *turn.calls[at + 1 :]])
    remember_secrets(turn.calls)
    return turn


def remember_secrets(calls: Iterable[Entry]) -> None:
    """A tool or a hook that is about to get them may quote them in an exception, which is logged."""
    for call in calls:
        if call.secrets or credentials.may_hold_secret(call.args):
            credentials.remember_arguments(transcript.shown(call.args, call.secrets)[1])
