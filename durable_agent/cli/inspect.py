"""The `inspect` command, which serves the web inspector on loopback."""

import json
import os
import socket
from contextlib import suppress

import click

from durable_agent import InvalidInputError, Journal
from durable_agent.cli.options import Tenant, journal_option, json_option, tenant_option, user


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="A port of 127.0.0.1. By default, a free one.")
@click.option("--read-only", is_flag=True, help="Show everything, and refuse every change.")
@tenant_option
@json_option
@journal_option
def inspect(journal: Journal, port: int, read_only: bool, tenant: Tenant, as_json: bool) -> None:
    """Serve a web page for reading runs and answering questions."""
    try:
        from durable_agent.inspector import User, local
    except ImportError as error:
        raise InvalidInputError("The inspector needs its extra: pip install 'durable-agent[inspector]'") from error

    def announce(url: str) -> None:
        click.echo(json.dumps({"url": url}) if as_json else url)
        power = "read this journal" if read_only else "read this journal, answer its questions and act on its runs"
        click.echo(f"Whoever has this address can {power}. Ctrl-C stops the inspector.", err=True)

    operator = User(user(), tenant=tenant, read_only=read_only)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InvalidInputError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Leave out --port to get a free one."
        ) from error
    with listener, suppress(KeyboardInterrupt):
        local.serve(journal, operator, listener, announce)
