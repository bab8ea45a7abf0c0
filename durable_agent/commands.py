"""Commands for a person to paste, as errors, the command line and the inspector print them.

Each command gets a line to itself, without a comment, which an interactive zsh would take for arguments.
"""

import os
import shlex
from collections.abc import Sequence

from durable_agent.records import DECISIONS, Decision, Question, Wait, is_completion

Step = tuple[str, str]
"""What a command is for, and the command."""

APP_VARIABLE = "DURABLE_AGENT_APP"
DEPS_VARIABLE = "DURABLE_AGENT_DEPS"
ANY_APP = "MODULE:AGENT"
"""The placeholder for an unknown `--app`. The journal has an agent's name, but not where its code is."""
ANY_ANSWER = "ANSWER"
"""The placeholder for what a person will answer."""
_COMPLETING: dict[Decision, str] = {
    "approve": "complete the run without those steps",
    "deny": "do not complete it; wait for code that reaches them",
}

CALL_AGAIN = "Call it again from your program, with the same run id and arguments. No worker or command continues it."


def command(journal_flag: str, *words: object, ids: Sequence[str] = ()) -> str:
    """Return a quoted command line. `words` are the subcommand and its options, and `ids` may start with a dash."""
    name, *options = (_quote(str(word)) for word in words)
    options.append(journal_flag)
    quoted = list(map(_quote, ids))
    rest = [*options, "--", *quoted] if any(word.startswith("-") for word in ids) else [*quoted, *options]
    return " ".join(["durable-agent", name, *rest])


def app_words(app: str | None = None, deps: str | None = None) -> list[str]:
    """Return the options that name the user's code. Whatever is not given is taken from the environment."""
    deps = deps or os.environ.get(DEPS_VARIABLE)
    return ["--app", app or os.environ.get(APP_VARIABLE) or ANY_APP, *(["--deps", deps] if deps else [])]


def meanings(question: Question) -> dict[Decision, str]:
    """Return the decisions that the question can take, and what each means in words for a person."""
    return _COMPLETING if is_completion(question) else DECISIONS[question.reason]


def is_editable(question: Question) -> bool:
    """Return whether the question can be approved with other arguments."""
    return question.reason in ("approval", "repeat") and not is_completion(question)


def answers(question: Question, journal_flag: str) -> list[Step]:
    """Return a command for each decision that the question can take."""

    def line(decision: Decision) -> str:
        answer = ["--result", ANY_ANSWER] if decision == "answer" else []
        return command(journal_flag, "resolve", question.id, decision, *answer)

    hints = {"done": " (add --result to say what it returned)"}
    if is_editable(question):
        hints["approve"] = " (add --args to change its arguments)"
    choices = meanings(question).items()
    return [(f"{meaning.capitalize()}{hints.get(decision, '')}:", line(decision)) for decision, meaning in choices]


def deliveries(wait: Wait, journal_flag: str) -> list[Step]:
    """Return the command that delivers the result that a call waits for. A wait for a time has none."""
    if wait.name is None:
        return []
    purpose = "To deliver it by hand (add --result to say what it is):"
    return [(purpose, command(journal_flag, "deliver", ids=[wait.run_id, wait.name]))]


def _quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # The terminal is never sent such characters, so the shell has to make them.
    return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode(errors="surrogateescape")) + "'"
