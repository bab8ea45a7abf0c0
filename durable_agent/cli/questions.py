"""Commands for the questions that only a person can answer."""

from typing import get_args

import click

from durable_agent import InvalidInputError, Journal, Question, commands
from durable_agent.cli.advice import command, suggest, suggest_next
from durable_agent.cli.exits import NEEDS_A_PERSON
from durable_agent.cli.options import (
    Tenant,
    as_text,
    can_ask,
    journal_option,
    json_option,
    parse_result,
    run_argument,
    tenant_option,
    tenant_words,
    unknown_tenant,
    user,
)
from durable_agent.cli.output import print_facts, print_json, say, tell
from durable_agent.cli.timeline import call_text
from durable_agent.records import DECISIONS, Decision, Evidence, TimelineEntry
from durable_agent.wording import ASKS, ago, moment, story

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
_ID = click.IntRange(0, 2**63 - 1)


@click.command()
@run_argument(required=False)
@click.option(
    "--limit", type=click.IntRange(1, 10**9), metavar="N", default=100, show_default=True, help="Questions on a page."
)
@click.option("--after", type=_ID, metavar="ID", help="The page after this question.")
@tenant_option
@json_option
@journal_option
def pending(journal: Journal, run_id: str | None, limit: int, after: int | None, tenant: Tenant, as_json: bool) -> None:
    """List open questions, with the commands that answer them."""
    found = journal.pending(run_id, limit=limit + 1, after=after, tenant=tenant)
    if as_json:
        print_json(found[:limit])
    elif not found:
        say(unknown_tenant(journal, tenant) or "No question is waiting.")
    else:
        for question in found[:limit]:
            print_question(journal, question)
            say("")
    if len(found) > limit:
        page = ["--limit", limit, "--after", found[limit - 1].id, *tenant_words(tenant), *["--json"] * as_json]
        suggest("The next page:", command(journal, "pending", *page, run_id=run_id), err=True)


@click.command()
@click.argument("typed_id", metavar="ID")
@click.argument(
    "decision", metavar="[DECISION]", required=False, type=click.Choice(get_args(Decision), case_sensitive=False)
)
@click.option(
    "--result", metavar="TEXT_OR_JSON", callback=as_text, help="With done: what the tool would have returned."
)
@click.option("--message", callback=as_text, help="Words for the model.")
@click.option("--note", callback=as_text, help="Words for the journal alone.")
@tenant_option
@json_option
@journal_option
def resolve(
    journal: Journal,
    typed_id: str,
    decision: Decision | None,
    result: str | None,
    message: str | None,
    note: str | None,
    tenant: Tenant,
    as_json: bool,
) -> None:
    """Answer a question, or see its evidence and be asked.

    \b
    When nobody can tell whether a side effect happened:
      done     it happened
      retry    it did not; run it once more
      skip     it did not; go on without it
      abandon  nobody will ever know; never try it again
    When a call needs approval, or repeats an earlier one:
      approve  run it
      deny     go on without it
    """
    question_id = _question_id(journal, typed_id, tenant)
    value = None if result is None else parse_result(result)
    if decision is None:
        evidence = journal.evidence(question_id, tenant=tenant)
        if as_json:
            print_json(evidence)
        else:
            _print_evidence(journal, evidence)
        if evidence.decision:
            return
        if as_json or evidence.executing or not can_ask():
            if not as_json and not evidence.executing:
                _print_answers(journal, evidence.question)
            click.get_current_context().exit(NEEDS_A_PERSON)
        decision = _ask(evidence.question)
        if decision == "done" and result is None:
            value = click.prompt("What it returned, if you know", default="", show_default=False, value_proc=_result)[0]
    question = journal.resolve(
        question_id, decision, result=value, message=message, by=user(), note=note, tenant=tenant
    )
    if as_json:
        print_json(journal.evidence(question_id))
        return
    say(f"Question {question.id} about {question.tool} is answered: {decision}.")
    if others := journal.pending(journal.root(question.run_id).run_id, limit=1):
        suggest("The run has another question:", command(journal, "resolve", others[0].id))
    else:
        suggest_next(journal, question.run_id)


def _question_id(journal: Journal, typed: str, tenant: Tenant) -> int:
    if not typed.strip().isdecimal():
        line = command(journal, "pending", *tenant_words(tenant), run_id=typed)
        raise InvalidInputError(
            f"ID must be a question's number; got {typed!r}. If that is a run, this lists its questions:\n  {line}"
        )
    return _ID.convert(int(typed), None, click.get_current_context())


def print_question(journal: Journal, question: Question) -> None:
    _print_call(journal, question)
    _print_answers(journal, question)


def _print_call(journal: Journal, question: Question) -> None:
    root = journal.root(question.run_id).run_id
    tell(f"Question {question.id}: {ASKS[question.reason].format(tool=question.tool)}", bold=True)
    facts = {
        "step": question.step,
        "call": call_text(question.tool, question.args),  # Whole: nobody should approve what they cannot read.
        "why": question.detail,
        "key": question.idempotency_key,
        "run": question.run_id,
        "root": root if root != question.run_id else None,
        "tenant": question.tenant,
        "asked": f"{moment(question.asked_at)} ({ago(question.asked_at)})",
    }
    print_facts(facts, indent=2)


def _print_answers(journal: Journal, question: Question) -> None:
    for purpose, line in commands.answers(question, journal.flag):
        suggest(purpose, line, indent=2)


def _print_evidence(journal: Journal, evidence: Evidence) -> None:
    question, call, earlier = evidence.question, evidence.call, evidence.earlier
    _print_call(journal, question)
    facts = [("started", moment(call.started_at) if call.attempts and call.started_at else None)]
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
    elif evidence.executing:
        tell("An attempt may still be running, and records its own outcome. Wait for it, or end its process.")
    elif question.reason == "unknown-outcome":
        tell("It was not run again. Look for it at the provider before you answer.")


def _present_state(call: TimelineEntry) -> str:
    if not call.category:
        return f"that call {_OPEN[call.status]}"
    words = _ENDED.get(call.category, "has failed")
    return f"that call {words}" + (f": {call.content}" if call.content else "")


def _ask(question: Question) -> Decision:
    """There is no default and no abbreviation, so that a stray key decides nothing."""
    choices = DECISIONS[question.reason]
    for name, meaning in choices.items():
        say(f"  {name:<8} {meaning}")
    kind = click.Choice(list(choices), case_sensitive=False)
    decision: Decision = click.prompt("Your decision (Ctrl-C leaves it open)", type=kind, show_choices=False)
    return decision


def _result(typed: str) -> tuple[object]:
    try:
        return (parse_result(typed) if typed.strip() else None,)
    except InvalidInputError as error:
        raise click.UsageError(str(error)) from error  # Click then asks again.
