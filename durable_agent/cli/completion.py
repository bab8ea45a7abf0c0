"""The `completion` command, which sets up a shell to complete commands, options, ids and names."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from durable_agent.cli.options import json_option
from durable_agent.cli.output import as_json_text

_SHELLS = {shell.name: shell for shell in (BashComplete, ZshComplete, FishComplete)}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@json_option
@click.pass_context
def completion(ctx: click.Context, shell: str, as_json: bool) -> None:
    """Print the script that sets up Tab completion.

    \b
    bash  eval "$(durable-agent completion bash)"
    zsh   eval "$(durable-agent completion zsh)"
    fish  durable-agent completion fish | source
    """
    script = _SHELLS[shell](ctx.find_root().command, {}, "durable-agent", "_DURABLE_AGENT_COMPLETE").source()
    click.echo(as_json_text({"shell": shell, "script": script}) if as_json else script)
