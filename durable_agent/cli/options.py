"""The options that several commands share, and the parsing of their values."""

import io
import os
import pwd
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial, wraps
from operator import attrgetter
from types import EllipsisType
from typing import Any

import click

from durable_agent import DurableAgentError, InvalidInputError, Journal, JournalError, RunNotFoundError
from durable_agent.cli.output import say
from durable_agent.journal.storage.locations import parse_url
from durable_agent.text import from_json, to_json
from durable_agent.wording import json_fault

Tenant = str | EllipsisType

_JOURNAL_VARIABLE = "DURABLE_AGENT_JOURNAL"

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, with nothing shortened.")
tenant_option = click.option(
    "--tenant",
    metavar="NAME",
    callback=lambda ctx, param, name: ... if name is None else name,
    help="See and touch this tenant only.",
)


def _with_password(ctx: click.Context, param: click.Parameter, location: str | None) -> str | None:
    """Add the password from DURABLE_AGENT_JOURNAL to a URL that names the same account and has none.

    Suggested commands leave the password out, and this lets them work when they are pasted.
    """
    if "://" not in (location or ""):
        return location
    with suppress(InvalidInputError):
        given, known = parse_url(location or ""), parse_url(os.environ.get(_JOURNAL_VARIABLE, ""))
        account = attrgetter("username", "host", "port", "database")
        elsewhere = any(
            given.query.get(name) != known.query.get(name) for name in ("host", "hostaddr", "port", "service")
        )
        if known.password and not given.password and account(given) == account(known) and not elsewhere:
            return given.set(password=known.password).render_as_string(hide_password=False)
    return location


_location_option = partial(
    click.option,
    "--journal",
    "location",
    metavar="PATH_OR_URL",
    envvar=_JOURNAL_VARIABLE,
    callback=_with_password,
    show_envvar=True,
    help="The journal's file or SQLAlchemy URL.",
)
location_option, optional_location_option = _location_option(required=True), _location_option()


def journal_option(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--journal` to a command, and pass it the open journal.

    The journal must exist, so that a mistyped path cannot create an empty one. If the command's run is not found, the
    error suggests similar ids.
    """

    @location_option
    @wraps(command)
    def with_journal(location: str, **arguments: Any) -> None:
        with Journal(location, create=False) as journal:
            try:
                command(journal=journal, **arguments)
            except RunNotFoundError:
                typed = arguments.get("run_id")
                if typed and (similar := journal.similar_ids(typed, tenant=arguments.get("tenant", ...))):
                    guesses = " or ".join(map(repr, similar[:3]))
                    raise RunNotFoundError(f"There is no run {typed!r}. Did you mean {guesses}?") from None
                raise

    return with_journal


def open_or_create(location: str) -> Journal:
    """Open the journal, or create it and say so.

    A new journal knows of no earlier effect, so a person who mistyped the path must be told.
    """
    try:
        return Journal(location, create=False)
    except JournalError:
        journal = Journal(location)
    say(f"Created a new journal: {journal.flag}", err=True)
    return journal


def run_argument(*, required: bool = True) -> Callable[[Callable[..., None]], Callable[..., None]]:
    metavar = "RUN" if required else "[RUN]"
    return click.argument("run_id", metavar=metavar, required=required, shell_complete=_complete_run)


def run_option(help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option("--run", "run_id", metavar="RUN", shell_complete=_complete_run, help=help)


def completer(
    find: Callable[[Journal, str], Iterable[str]], fixed: Iterable[str] = ()
) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Return a Tab completion callback. It offers the `fixed` words, and those that `find(journal, typed)` returns."""

    def complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
        words = list(fixed)
        with suppress(DurableAgentError), Journal(ctx.params.get("location") or "", create=False) as journal:
            words += find(journal, typed)
        return [word for word in words if word.startswith(typed) and word.isprintable()]

    return complete


_complete_run = completer(lambda journal, typed: [run.run_id for run in journal.runs(search=typed or None)])


def tenant_words(tenant: Tenant) -> list[str]:
    return [] if tenant is ... else ["--tenant", tenant]


def unknown_tenant(journal: Journal, tenant: Tenant) -> str | None:
    """Return a warning if the tenant has no runs at all.

    Callers print it in place of "nothing found", which would look like an all-clear when the name is mistyped.
    """
    if tenant is ... or journal.runs(limit=1, tenant=tenant):
        return None
    return f"Tenant {tenant!r} has no runs. Check the name."


def _decode(source: str, data: bytes) -> str:
    """Read UTF-8, with or without a byte order mark. Another encoding cannot be guessed safely, so it is refused."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        fault = f"line {line} has the byte 0x{error.object[error.start]:02X}"
    else:
        if "\0" not in text:
            return text
        fault = "it has NUL bytes, as UTF-16 does"
    raise InvalidInputError(
        f"{source} is not UTF-8 text: {fault}. Nothing was changed. Save it as UTF-8, or convert it from its "
        "encoding, as in `iconv -f WINDOWS-1252 -t UTF-8 FILE` or `iconv -f UTF-16 -t UTF-8 FILE`."
    )


def as_text(ctx: click.Context, param: click.Parameter, typed: str | None) -> str | None:
    """Check that a value which will be journaled is UTF-8.

    This is a click callback. A value from "$(cat FILE)" can be in any encoding, just as stdin can.
    """
    return typed and decode_typed(param.get_error_hint(ctx).strip("'[]"), typed)


def decode_typed(source: str, typed: str) -> str:
    return _decode(source, typed.encode(errors="surrogateescape"))


def read_stdin(noun: str) -> str:
    """Read stdin as UTF-8 with Unix line ends. `noun` names the text in error messages."""
    if sys.stdin is None:
        raise InvalidInputError(f"A {noun} of - is read from stdin, which is closed. Pipe the {noun} in.")
    # The same file must give the same prompt whichever system saved it, or its run id would be refused as a conflict.
    return io.StringIO(_decode(f"The {noun} on stdin", sys.stdin.buffer.read()), newline=None).read()


def parse_json(option: str, text: str) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        raise InvalidInputError(
            f"{option} must be JSON here, and {text!r} is not: {json_fault(error)}. "
            f"""Put double quotes inside the shell's single ones, as in '{{"id": "RF-1"}}' or '"[draft] RF-1"'."""
        ) from error


def parse_args(text: str) -> dict[str, Any]:
    if not text.strip():
        raise InvalidInputError(
            "--args is empty, as it is when a shell variable is not set. Nothing was changed. "
            "Give the arguments, or leave --args out."
        )
    if not isinstance(args := parse_json("--args", text), dict):
        raise InvalidInputError("""--args must be a JSON object that names each argument, as in '{"month": "June"}'.""")
    return args


def parse_result(text: str) -> Any:
    """Parse the value of `--result` as JSON if it looks like JSON, and otherwise return it as text."""
    text = text.strip()
    if not text:
        raise InvalidInputError(
            "--result is empty, as it is when a shell variable is not set. A result cannot be changed later, so "
            """nothing was recorded. Give the result, leave --result out, or write '""' for an empty text."""
        )
    if text.startswith(("{", "[", '"')):
        return parse_json("--result", text)
    try:
        value = parse_json("--result", text)
    except InvalidInputError:
        return text
    # As numbers, the receipt 12e45 and the amount 49.90 would reach the model in another spelling.
    return value if to_json(value) == text else text


def can_ask() -> bool:
    """Return whether a person is at a terminal, where they have seen the output and can answer a prompt."""
    return bool(sys.stdin and sys.stdin.isatty() and sys.stdout.isatty())


def user() -> str:
    """Return the name of the operating system's user, under which decisions are journaled."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # Containers often run under an id that has no account.
        return f"uid {os.getuid()}"
