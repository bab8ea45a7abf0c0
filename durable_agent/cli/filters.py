"""The options that filter and page a listing. Each option's parameter is named after the journal's keyword for it."""

from collections.abc import Callable, Mapping
from datetime import datetime
from functools import reduce
from typing import Any, get_args

import click

from durable_agent import InvalidInputError
from durable_agent.cli.options import as_text, completer
from durable_agent.cli.output import say
from durable_agent.records import Reason
from durable_agent.typed_times import parse_period
from durable_agent.wording import moment

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

_FLAGS = {"runs": "--newest-runs", "thread_id": "--thread", "run_id": "--run", "has_failed_attempt": "--failed-attempt"}
_complete_agent = completer(lambda journal, _: journal.names().agents)
_complete_tool = completer(lambda journal, _: journal.names().tools)


def one_of(flag: str, choices: object) -> Decorator:
    """Return an option whose value must be one of those in the `Literal` type `choices`."""
    values = get_args(choices)
    kind = click.Choice(values, case_sensitive=False)
    return click.option(flag, type=kind, metavar=flag[2:].upper(), help=", ".join(values) + ".")


def limit_option(nouns: str) -> Decorator:
    kind = click.IntRange(1, 10**9)
    return click.option("--limit", type=kind, metavar="N", default=100, show_default=True, help=f"{nouns} on a page.")


def filter_options(*, tool: str, search: str, began: str, more: tuple[Decorator, ...]) -> Decorator:
    """Return a decorator that adds the options in `more`, and then the filters that every listing has.

    `tool`, `search` and `began` go into the help of those filters.
    """
    options = [
        *more,
        click.option("--agent", metavar="NAME", shell_complete=_complete_agent, help="Of this agent or workflow."),
        click.option("--thread", "thread_id", metavar="ID", help="Of this conversation."),
        click.option("--tool", metavar="NAME", shell_complete=_complete_tool, help=tool),
        click.option("--search", metavar="TEXT", callback=as_text, help=search),
        click.option("--since", metavar="WHEN", help=f"{began} since: 12h, yesterday, '2027-01-02 15:00' (UTC)."),
        click.option("--until", metavar="WHEN", help=f"{began} before this time, or by the end of this day."),
    ]
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


question_filters = filter_options(
    tool="About this tool.",
    search="Any text in the question, arguments or ids, in any case.",
    began="Asked",
    more=(one_of("--reason", Reason),),
)


def read_filters(typed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the filters that were given, as keyword arguments for the journal."""
    start, end = parse_period(typed["since"], typed["until"])
    return {name: value for name, value in {**typed, "since": start, "until": end}.items() if value is not None}


def refuse_blank(filters: Mapping[str, Any]) -> None:
    """Refuse an empty filter. It could match everything, which is costly in a command that acts on what it finds."""
    for name, value in filters.items():
        if isinstance(value, str) and not value.strip():
            raise InvalidInputError(
                f"{_flag(name)} is empty, as it is when a shell variable is not set. Nothing was changed. "
                "Give it a value, or leave it out."
            )


def filter_words(filters: Mapping[str, Any]) -> list[str]:
    """Return the filters as options for a suggested command.

    Times are made absolute, since a span such as 12h would have moved on by the time that command runs.
    """
    words = []
    for name, value in filters.items():
        if isinstance(value, bool):
            words.append(_flag(name if value else f"no-{name}"))
        elif value:
            words += [_flag(name), value.isoformat() if isinstance(value, datetime) else str(value)]
    return words


def say_period(began: str, filters: Mapping[str, Any]) -> None:
    """Say how the typed times were understood."""
    ends = {"since": "since", "until": "before"}
    if period := [f"{word} {moment(filters[name])}" for name, word in ends.items() if name in filters]:
        say(f"{began} {' and '.join(period)}.", err=True)


def _flag(name: str) -> str:
    return _FLAGS.get(name, f"--{name}")
