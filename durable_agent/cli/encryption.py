"""The `new-key` and `encrypt` commands. A key is never an argument, since `ps` shows arguments to every user."""

import os
import sys

import click

import durable_agent
from durable_agent import InvalidInputError, Journal
from durable_agent.cli.confirming import confirm, yes_option
from durable_agent.cli.options import can_ask, json_option, location_option
from durable_agent.cli.output import print_json, say, tell
from durable_agent.cli.upkeep import receipts_option
from durable_agent.records import Encryption
from durable_agent.text import plural

_VARIABLE, _OLD_VARIABLE = "DURABLE_AGENT_KEY", "DURABLE_AGENT_OLD_KEY"
_LONGEST_KEY_FILE = 4096


@click.command("new-key")
def new_key() -> None:
    """Print a new key for an encrypted journal.

    Keep it where your other secrets are. Without it, the journal's content is lost for good.
    """
    say(durable_agent.new_key())


def _key_in(context: click.Context, option: click.Parameter, path: str | None) -> bytes | None:
    if path is None:
        return None
    try:
        # Stdin is not accepted: a key piped straight from `new-key` would be lost, and the journal with it.
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(_LONGEST_KEY_FILE)
    except OSError as error:
        # The path is not quoted, since it may be the key itself.
        raise click.BadParameter(f"It takes the name of a file that holds the key: {error.strerror}.") from None


@click.command()
@click.option("--key-file", "key", metavar="PATH", callback=_key_in, help=f"The key to use, in place of {_VARIABLE}.")
@click.option(
    "--old-key-file",
    "old_key",
    metavar="PATH",
    callback=_key_in,
    help=f"The key to replace, in place of {_OLD_VARIABLE}.",
)
@receipts_option
@yes_option
@json_option
@location_option
def encrypt(
    location: str, key: bytes | str | None, old_key: bytes | None, receipts: object, yes: bool, as_json: bool
) -> None:
    """Encrypt a journal, or change its key.

    Stop whatever uses the journal first. DURABLE_AGENT_KEY has the key that it is to have from now on, and
    DURABLE_AGENT_OLD_KEY any that it has had so far. If the command is cut short, run it again.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    if key is None and _VARIABLE not in os.environ:
        if as_json or not can_ask():
            raise InvalidInputError(
                f"No key was given. Make one with `durable-agent new-key`, keep it, and set {_VARIABLE} or --key-file."
            )
        key = click.prompt("The key, from `durable-agent new-key`", hide_input=True, confirmation_prompt=True)
    if not yes:
        if not as_json:
            tell("This would encrypt the journal. Keep a copy of the key: without it, the content is lost for good.")
        confirm(None, as_json)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Encrypting", total=None)

        def show(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total, description="Encrypting" if done < total else "Wiping")

        done = Journal.encrypt(location, key=key, old_key=old_key, receipts=receipts, progress=show)
    if as_json:
        print_json(done)
    else:
        tell(_words(done, names_receipts=receipts is not None))


def _words(done: Encryption, names_receipts: bool) -> str:
    rows = plural(done.rows, "row")
    words = {
        "plain": f"Encrypted {rows}. Earlier backups are still plain.",
        "old key": f"Changed the key of {rows}. Earlier backups still need the old key.",
        "same key": "The journal has this key already. Any old bytes have been wiped.",
    }[done.before]
    if done.receipts:
        words += f" Encrypted {plural(done.receipts, 'receipt')}."
    if done.before == "plain" and not names_receipts:
        # A settled effect keeps no trace of its receipt, so the journal cannot tell whether there are any.
        words += (
            " If a tool with transaction= has left receipts in another database, they stay plain "
            "until you run this again with --receipts URL."
        )
    if done.guard_ids:
        words += (
            f" The ids of {plural(done.guard_ids, 'guarded call')} stay as they are, "
            "and a guess at such a call's arguments can be checked against its id."
        )
    return words
