"""A person's answer from the command line, to one question or to many."""

from dataclasses import dataclass
from typing import Any

from durable_agent import Journal, Question
from durable_agent.cli.options import Tenant, user
from durable_agent.records import Decision
from durable_agent.wording import MESSAGE_CHANGES_NOTHING


@dataclass(frozen=True)
class Answer:
    """A decision, with the values of the options that go with it."""

    decision: Decision
    result: Any = None
    args: dict[str, Any] | None = None
    message: str | None = None
    note: str | None = None

    def give(self, journal: Journal, question_id: int, version: str | None, tenant: Tenant) -> Question:
        """Record this answer to a question, in the name of the operating system's user."""
        return journal.resolve(question_id, **vars(self), by=user(), version=version, tenant=tenant)

    def warning(self, question: Question) -> str | None:
        """Return a warning if this answer does something that the person may not expect."""
        if left_out := self.left_out(question):
            return f"--args replaces all the arguments, and leaves out {', '.join(map(repr, left_out))}."
        if self.decision == "approve" and self.message and self.args is None:
            return f"{MESSAGE_CHANGES_NOTHING} Only --args changes what runs."
        return None

    def left_out(self, question: Question) -> list[str]:
        """Return the call's arguments that `--args` omits. The tool would use defaults, such as another currency."""
        return [] if self.args is None else [name for name in question.args if name not in self.args]
