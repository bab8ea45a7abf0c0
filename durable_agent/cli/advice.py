"""The commands that are printed for a person to paste."""

import os
import shlex

from durable_agent import Journal, RunInfo
from durable_agent.cli.output import say, tell

APP_VARIABLE = "DURABLE_AGENT_APP"


def command(journal: Journal, *words: object, run_id: str | None = None) -> str:
    name, *rest = (_quote(str(word)) for word in words)
    rest.append(journal.flag)
    if run_id is not None:
        rest = [*rest, "--", _quote(run_id)] if run_id.startswith("-") else [_quote(run_id), *rest]
    return " ".join(["durable-agent", name, *rest])


def with_app(journal: Journal, *words: object, run_id: str | None = None, app: str | None = None) -> str:
    """The journal knows an agent's name, but not where its code is."""
    return command(journal, *words, "--app", app or os.environ.get(APP_VARIABLE) or "MODULE:AGENT", run_id=run_id)


def suggest(purpose: str, line: str, *, indent: int = 0, err: bool = False) -> None:
    """The command has a line to itself, unfolded and without a comment, which zsh would take for arguments."""
    tell(purpose, indent=indent, err=err)
    say(" " * (indent + 2) + line, err=err)


def suggest_resume(journal: Journal, run: RunInfo) -> None:
    if run.status in ("paused", "crashed", "failed", "queued"):
        by_itself = run.agent and (run.due_at or run.status == "crashed")
        purpose = "A worker continues the run. If none is running:" if by_itself else "Continue the run:"
        suggest(purpose, with_app(journal, "resume", run_id=run.run_id))


def _quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # The terminal is never sent such characters, so the shell has to make them.
    return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode(errors="surrogateescape")) + "'"
