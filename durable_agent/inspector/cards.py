"""The data for a *card*, the box that shows one question: its evidence, its conversation and its answer."""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property, partial
from itertools import takewhile
from operator import eq
from types import EllipsisType
from typing import Any, NamedTuple

from durable_agent import Journal, commands, forms
from durable_agent.inspector import display
from durable_agent.records import DECISIONS, Decision, Evidence, RunInfo

_LATER_RUNS = 5
_FITS = 5000
"""The most characters of arguments that a list shows for one question."""
_TOKEN = re.compile(r"\w+|.", re.DOTALL)


class Said(NamedTuple):
    """A user's prompt, or a message that was sent to a run."""

    run_id: str
    at: datetime
    text: str


class Marked(NamedTuple):
    """A value as JSON text, split around the part in which it differs from another value."""

    before: str
    differing: str
    after: str


class Cards:
    """Makes the cards of one page. It caches its reads, since many of the cards may be about the same run."""

    def __init__(self, journal: Journal, tenant: str | EllipsisType | None) -> None:
        self._journal, self._tenant = journal, tenant
        self.run = cache(partial(journal.run, tenant=tenant))
        self.notes = cache(partial(journal.notes, tenant=tenant))
        self.timeline = cache(partial(journal.timeline, tenant=tenant))
        self.root = cache(partial(journal.root, tenant=tenant))
        self.newest_runs = cache(partial(journal.runs, kind="agent", limit=_LATER_RUNS + 1))

    def of(self, evidence: Evidence) -> "Card":
        return Card(self, evidence)

    def read(self, question_id: int) -> "Card":
        return self.of(self._journal.evidence(question_id, tenant=self._tenant))


@dataclass(frozen=True)
class Card:
    """One question's evidence, and the values that the templates derive from it."""

    _source: Cards
    evidence: Evidence

    @property
    def root(self) -> RunInfo:
        return self._source.root(self.evidence.question.run_id)

    @cached_property
    def fits(self) -> bool:
        """True if the question is short enough for a list.

        Nobody may answer without seeing all of the arguments, so a longer question needs a page of its own.
        """
        question, earlier = self.evidence.question, self.evidence.earlier
        asked = question.detail if question.reason == "input" else ""
        return len(display.inline(question.args) + display.inline(earlier.args if earlier else None) + asked) <= _FITS

    @cached_property
    def others_waiting(self) -> list[str]:
        """The ids of the other runs that wait for this question's answer."""
        own = self.evidence.question.run_id, self.root.run_id
        return [run_id for run_id in self.evidence.waiting_runs if run_id not in own]

    @cached_property
    def is_stopped(self) -> bool:
        """True if no answer can make the call in doubt run again.

        Its run was cancelled, and no other run waits for its effect.
        """
        question = self.evidence.question
        if question.reason != "unknown-outcome" or self.others_waiting:
            return False
        if self.root.is_undoing and self.evidence.call.undoes:
            return False
        return self.root.is_undoing or self._source.run(question.run_id).status == "cancelled"

    @property
    def decisions(self) -> list[Decision]:
        offered = DECISIONS[self.evidence.question.reason]
        return [decision for decision in offered if not (decision == "retry" and self.is_stopped)]

    @property
    def is_editable(self) -> bool:
        """True if the person may change the arguments.

        An undo's are fixed, since they come from the effect it undoes.
        """
        return commands.is_editable(self.evidence.question) and not self.evidence.call.undoes

    @property
    def editable_args(self) -> str:
        """The arguments for the text box. Invisible characters become JSON escapes, since a box cannot mark them."""
        text = display.as_json(self.evidence.question.args)
        return "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)

    @property
    def args_digest(self) -> str:
        return digest(self.evidence.question.args)

    @property
    def decision_note(self) -> dict[str, Any]:
        """The message and the note that came with the answer."""
        question = self.evidence.question
        decided = (note.data for note in self._source.notes(question.run_id) if note.kind == "decision")
        return next((data for data in decided if data["question"] == question.id), {})

    @property
    def prompt(self) -> str:
        return self._prompt(self.root) if self.root.kind == "agent" else ""

    @cached_property
    def home(self) -> RunInfo:
        """The run in whose thread the user writes.

        That is the root, or for a fork, which has no thread, its original.
        """
        run = self.root
        while run.forked_from:
            run = self._source.root(run.forked_from)
        return run

    @cached_property
    def later(self) -> list[Said]:
        """The user's messages since the prompt, oldest first. They may take back what the prompt asked for."""
        if self.root.kind != "agent" and not self.home.thread_id:
            return []
        runs = self._later_runs[:_LATER_RUNS]
        said = [Said(run.run_id, run.created_at, self._prompt(run)) for run in runs]
        for run in [self.root, *runs]:
            sent = [note for note in self._source.notes(run.run_id) if note.kind == "message"]
            said += [Said(run.run_id, note.at, note.data.get("text") or "") for note in sent]
        return sorted(said, key=lambda one: one.at)

    @property
    def version(self) -> str:
        return self.evidence.question.version

    @property
    def has_more_later(self) -> bool:
        return len(self._later_runs) > _LATER_RUNS

    @property
    def comparison(self) -> list[tuple[str, Marked | None, Marked | None]]:
        """Each argument's name, with its value in the earlier call and in this one. None means that it is absent."""
        assert self.evidence.earlier
        sides = [self.evidence.earlier.args or {}, self.evidence.question.args]
        rows = []
        for name in sides[1] | sides[0]:
            old, new = (display.as_json(side[name]) if name in side else "" for side in sides)
            rows.append((name, _marked(old, new), _marked(new, old)))
        return rows

    @cached_property
    def _later_runs(self) -> list[RunInfo]:
        """The thread's later runs, newest first. There may be one more than is shown, to tell that there are more."""
        root = self.home
        if not root.thread_id:
            return []
        found = self._source.newest_runs(thread_id=root.thread_id, tenant=root.tenant)
        ids = [run.run_id for run in found]
        if root.run_id in ids:
            return found[: ids.index(root.run_id)]
        return [run for run in found if run.created_at >= root.created_at]

    def _prompt(self, run: RunInfo) -> str:
        # A run may have thousands of entries, so they are read only if its title has cut the prompt short.
        if not run.title.endswith("…"):
            return run.title
        entries = self._source.timeline(run.run_id)
        return next((entry.content or "" for entry in entries if entry.kind == "prompt"), run.title)


def digest(args: dict[str, Any]) -> str:
    """Return a hash of the arguments, which tells whether a person changed their values or only their layout."""
    return forms.digest(forms.exact(args))


def _marked(own: str, other: str) -> Marked | None:
    """Split `own` around the part that differs from `other`.

    Whole words are marked, since the 5 alone in 1500 is easy to miss.
    """
    if not own:
        return None
    mine, theirs = _TOKEN.findall(own), _TOKEN.findall(other)
    start = _shared(mine, theirs)
    end = len(mine) - _shared(mine[start:][::-1], theirs[start:][::-1])
    return Marked("".join(mine[:start]), "".join(mine[start:end]), "".join(mine[end:]))


def _shared(first: list[str], second: list[str]) -> int:
    """Return the number of leading tokens that the two lists share."""
    return sum(takewhile(bool, map(eq, first, second)))
