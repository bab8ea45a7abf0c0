"""The `pending` command, and the printing of a question, which other commands use too."""

from itertools import takewhile
from typing import Any

import click

from durable_agent import Journal, Question, RunInfo, commands
from durable_agent.cli.advice import command, suggest
from durable_agent.cli.filters import filter_words, limit_option, question_filters, read_filters, say_period
from durable_agent.cli.options import (
    Tenant,
    journal_option,
    json_option,
    run_argument,
    tenant_option,
    tenant_words,
    unknown_tenant,
)
from durable_agent.cli.output import print_facts, print_json, say, tell
from durable_agent.cli.timeline import call_text
from durable_agent.records import Evidence, TimelineEntry, is_completion
from durable_agent.text import plural, shorten
from durable_agent.wording import ago, asks, moment, story

_OPEN = {
    "not-started": "has not run, and still may",
    "awaiting-approval": "waits for a person's answer, and may still run",
    "started": "has been attempted, and may be attempted again",
    "in-flight": "has been sent, and has no outcome yet",
    "in-doubt": "has been sent, and may or may not have happened",
    "waiting": "has been carried out, and waits for its result",
}
_ENDED = {
    "ok": "is done",
    "empty-result": "has run, and gave no result",
    "unknown": "has ended, and may have happened",
    "not-run": "was not run",
}
QUESTION_ID = click.IntRange(0, 2**63 - 1)
_LONGEST_PROMPT = 1000
_LATER_SHOWN = 5


@click.command()
@run_argument(required=False)
@question_filters
@limit_option("Questions")
@click.option("--after", type=QUESTION_ID, metavar="ID", help="The page after this question.")
@tenant_option
@json_option
@journal_option
def pending(
    journal: Journal, run_id: str | None, limit: int, after: int | None, tenant: Tenant, as_json: bool, **typed: Any
) -> None:
    """List open questions, with the commands that answer them."""
    filters = read_filters(typed)
    found = journal.pending(run_id, **filters, limit=limit + 1, after=after, tenant=tenant)
    if as_json:
        print_json(found[:limit])
    else:
        say_period("Asked", filters)
        if not found:
            say(unknown_tenant(journal, tenant) or ("No question matches." if filters else "No question is waiting."))
        for question in found[:limit]:
            print_question(journal, question)
            say("")
    if len(found) > limit:
        page = ["--limit", limit, "--after", found[limit - 1].id, *tenant_words(tenant), *["--json"] * as_json]
        suggest("The next page:", command(journal, "pending", *filter_words(filters), *page, run_id=run_id), err=True)


def print_question(journal: Journal, question: Question) -> None:
    root = journal.root(question.run_id)
    if damage := question.damage or root.damage:
        tell(f"Question {question.id} about {question.tool} in run {question.run_id!r} is damaged", bold=True)
        tell(damage, indent=2)
        return
    _print_call(journal, question, root, root.title)
    print_answers(journal, question)


def _print_call(journal: Journal, question: Question, root: RunInfo, prompt: str | None) -> None:
    tell(f"Question {question.id}: {asks(question)}", bold=True)
    is_input = question.reason == "input"
    is_call = not is_completion(question)
    facts = {
        "asks": question.detail if is_input else None,
        "step": question.step if is_call else None,
        # The call is not shortened, since nobody should approve what they cannot read.
        "call": call_text(question.tool, question.args) if is_call else None,
        "why": None if is_input else question.detail,
        "key": question.idempotency_key,
        "run": question.run_id,
        "root": root.run_id if root.run_id != question.run_id else None,
        "tenant": question.tenant,
        "prompt": prompt if root.kind == "agent" else None,
        "asked": f"{moment(question.asked_at)} ({ago(question.asked_at)})",
    }
    print_facts(facts, indent=2)
    for run in (later := _later_in_thread(journal, root)):
        print_facts({"later": f"{run.title} (run {run.run_id!r}, {run.status})"}, indent=2)
    if (more := question.later_messages - len(later)) > 0:
        print_facts(
            {"later": f"{plural(more, 'other message')} from the user, which `show` has for each run"}, indent=2
        )


def _later_in_thread(journal: Journal, root: RunInfo) -> list[RunInfo]:
    """Return the newest runs of the thread that came after `root`, oldest first.

    What the user has written since, such as "Stop, wrong dates", is queued behind the run that asks.
    """
    while root.forked_from:  # A fork is in no thread, and its user writes in the original's.
        root = journal.run(root.forked_from)
    if root.thread_id is None:
        return []
    newest = journal.runs(
        thread_id=root.thread_id, kind="agent", since=root.created_at, tenant=root.tenant, limit=_LATER_SHOWN
    )
    return list(takewhile(lambda run: run.run_id != root.run_id, newest))[::-1]


def print_answers(journal: Journal, question: Question) -> None:
    """Print the command for each way of answering the question."""
    for purpose, line in commands.answers(question, journal.flag):
        suggest(purpose, line, indent=2)


def print_evidence(journal: Journal, evidence: Evidence) -> None:
    """Print a question with all that is known about its call, and its answer if it has one."""
    question, call, earlier = evidence.question, evidence.call, evidence.earlier
    root = journal.root(question.run_id)
    prompt = next((entry.content for entry in journal.timeline(root.run_id) if entry.kind == "prompt"), None)
    _print_call(journal, question, root, prompt and shorten(prompt, _LONGEST_PROMPT))
    facts = [("was", None if call.proposed_args is None else call_text(call.tool, call.proposed_args))]
    sent = [story(note)[0] for note in journal.notes(root.run_id) if note.kind == "message"]
    facts += [("message", shorten(text, _LONGEST_PROMPT)) for text in sent[-_LATER_SHOWN:]]
    facts.append(("started", moment(call.started_at) if call.attempts and call.started_at else None))
    facts += [("attempt", f"{story(note)[0]} ({moment(note.at)})") for note in evidence.attempts]
    if earlier:
        when = f" at {moment(earlier.started_at)}" if earlier.started_at else ""
        facts.append(("earlier", f"call {earlier.seq} of run {earlier.run_id!r}{when}"))
        facts.append(("by now", _present_state(earlier)))
    facts.append(("waiting", ", ".join(run_id for run_id in evidence.waiting_runs if run_id != question.run_id)))
    for name, value in facts:
        print_facts({name: value}, indent=2)
    say("")
    if evidence.decision:
        by = f" by {evidence.decided_by}" if evidence.decided_by else ""
        when = f" at {moment(evidence.decided_at)}" if evidence.decided_at else ""
        tell(f"It needs no answer any more: {evidence.decision}{by}{when}.")
        for note in journal.notes(question.run_id):
            if note.kind == "decision" and note.data.get("question") == question.id:
                for line in story(note, {call.seq: call})[1:]:
                    tell(line, indent=2)
    elif evidence.executing:
        tell("An attempt may still be running, and records its own outcome. Wait for it, or end its process.")
    elif question.reason == "unknown-outcome":
        tell("It was not run again. Look for it at the provider before you answer.")


def _present_state(call: TimelineEntry) -> str:
    if not call.category:
        return f"that call {_OPEN[call.status]}"
    words = _ENDED.get(call.category, "has failed")
    return f"that call {words}" + (f": {call.content}" if call.content else "")
