"""Builds and prints the commands that a person can paste as the next step."""

import click

from durable_agent import Journal, commands, wording
from durable_agent.cli.output import say, tell
from durable_agent.commands import app_words


def command(journal: Journal, *words: object, run_id: str | None = None) -> str:
    """Return a shell command made of these words, with the `--journal` option for this journal."""
    return commands.command(journal.flag, *words, ids=[] if run_id is None else [run_id])


def with_app(journal: Journal, *words: object, run_id: str | None = None) -> str:
    """Return a shell command like `command` does, with the `--app` and `--deps` of the command that is running."""
    given = click.get_current_context().params
    return command(journal, *words, *app_words(given.get("app"), given.get("deps")), run_id=run_id)


def suggest(purpose: str, line: str, *, indent: int = 0, err: bool = False) -> None:
    """Print a purpose and its command. The command gets a line to itself and is never folded, so it can be pasted."""
    tell(purpose, indent=indent, err=err)
    say(" " * (indent + 2) + line, err=err)


def suggest_next(journal: Journal, run_id: str) -> None:
    """Print what a stopped run waits for, and how to continue it.

    The advice is about the run's root, since only a root can be resumed.
    """
    run = journal.root(run_id)
    if run.status not in ("paused", "crashed", "failed", "queued"):
        return
    if run.status == "crashed":
        members = {branch.run.run_id for branch in journal.tree(run.run_id)}
        for effect in journal.overview(tenant=run.tenant).in_flight:
            if effect.run_id in members and effect.fate and effect.alive:
                fate = wording.EXECUTOR[effect.fate]
                tell(f"The process of {effect.tool} {fate}. Do not repeat it by hand.", bold=True)
    if run.run_id != run_id:
        tell(f"It goes on as part of run {run.run_id!r}.")
    is_stuck = run.status == "paused" and not run.is_due
    if is_stuck and journal.pending(run.run_id, limit=1):
        suggest("The run waits for an answer:", command(journal, "pending", run_id=run.run_id))
        return
    waits = journal.waits(run.run_id) if is_stuck else []
    for wait in waits:
        where = f" in run {wait.run_id!r}" * (wait.run_id != run_id)
        tell(f"{wait.tool}{where} waits {wording.awaited(wait)}.", bold=True)
        for purpose, line in commands.deliveries(wait, journal.flag):
            suggest(purpose, line, indent=2)
    if run.kind == "tool":
        tell("When the wait is over: " * bool(waits) + commands.CALL_AGAIN)
        return
    by_itself = run.agent and (waits or run.due_at or run.status == "crashed")
    then = " when the wait is over" * bool(waits)
    purpose = f"A worker continues the run{then}. If none is running:" if by_itself else f"Continue the run{then}:"
    suggest(purpose, with_app(journal, "resume", run_id=run.run_id))
