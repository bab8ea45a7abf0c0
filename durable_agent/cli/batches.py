"""Answers many questions at once: choose them, list them, get consent, answer exactly those, and report on each."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import click

from durable_agent import DecisionError, Journal, Question
from durable_agent.cli.advice import command, suggest
from durable_agent.cli.answering import Answer
from durable_agent.cli.confirming import confirm
from durable_agent.cli.exits import exit_code
from durable_agent.cli.options import Tenant, can_ask, tenant_words, unknown_tenant
from durable_agent.cli.output import one_line, print_json, say, state, tell
from durable_agent.cli.timeline import call_text
from durable_agent.commands import meanings
from durable_agent.records import DECISIONS, is_completion
from durable_agent.text import plural, to_json
from durable_agent.wording import asks


@dataclass
class Item:
    """One question of a batch, and what becomes of it.

    The outcome "left" means that the question matches the filters, but was asked for another reason than the one being
    answered.
    """

    id: int
    question: Question | None
    outcome: Literal["planned", "answered", "unchanged", "refused", "left"] = "planned"
    why: str | None = None


def named(journal: Journal, versions: Mapping[int, str | None], answer: Answer, tenant: Tenant) -> list[Item]:
    """Return an item for each question id in `versions`.

    The journal makes the final decision on each answer. The checks here keep the listing from promising an answer that
    would be refused.
    """

    def item(question_id: int, version: str | None) -> Item:
        try:
            evidence = journal.evidence(question_id, tenant=tenant)
        except DecisionError as error:
            return Item(question_id, None, "refused", str(error))
        question, by = evidence.question, f" by {evidence.decided_by}" if evidence.decided_by else ""
        if evidence.decision:
            is_same = evidence.decision == answer.decision and answer.args is None and answer.result is None
            why = f"It needs no answer any more: {evidence.decision}{by}."
            return Item(question_id, question, "unchanged" if is_same else "refused", why)
        if answer.decision not in (choices := DECISIONS[question.reason]):
            return Item(question_id, question, "refused", f"It takes {', '.join(choices)}; not {answer.decision}.")
        if version not in (None, question.version):
            return Item(question_id, question, "refused", "It has changed since it was shown. Read it again.")
        return Item(question_id, question)

    return [item(*each) for each in versions.items()]


def matching(journal: Journal, filters: Mapping[str, Any], answer: Answer, tenant: Tenant) -> list[Item]:
    """Return an item for each open question that matches the filters. Only those of one reason are to be answered.

    "approve" also answers a question about a duplicate, which would pay twice, and one about an undo. Such questions
    are answered only if `--reason` names them.
    """
    fitting = [reason for reason, choices in DECISIONS.items() if answer.decision in choices]
    meant = filters["reason"] if filters.get("reason") in fitting else fitting[0]

    def item(question: Question) -> Item:
        if question.reason == meant:
            return Item(question.id, question)
        choices = ", ".join(DECISIONS[question.reason])
        why = f"needs --reason {question.reason}" if question.reason in fitting else f"takes {choices}"
        return Item(question.id, question, "left", f"Its reason is {question.reason}, which {why}.")

    return list(map(item, journal.pending(**filters, tenant=tenant)))


def answer_all(
    journal: Journal, items: list[Item], answer: Answer, tenant: Tenant, *, yes: bool, dry_run: bool, as_json: bool
) -> None:
    """List the planned answers, ask for consent unless `yes` or `dry_run` is set, give them, and print a summary."""
    planned = [item.question for item in items if item.question and item.outcome == "planned"]
    if not as_json:
        _print_plan(planned, items, answer)
    if planned and (warning := answer.warning(planned[0])):
        tell(warning, err=True, bold=True)
    if planned and (dry_run or not yes):
        line = _command_for(journal, planned, answer, tenant)
        if not as_json and (dry_run or not can_ask()):
            suggest("To answer exactly these, and none that is asked or changes meanwhile:", line)
        plan = {"done": False, **_report(items, answer), "command": line}
        if not dry_run:
            confirm(plan, as_json)
        elif as_json:
            print_json(plan)
    if not dry_run:
        _give_each(journal, items, answer, tenant, as_json)
    if not (dry_run and planned):
        if as_json:
            print_json({"done": not dry_run, **_report(items, answer)})
        else:
            _print_summary(journal, items, tenant)
    if any(item.outcome == "refused" for item in items):
        click.get_current_context().exit(exit_code(DecisionError()))


def _give_each(journal: Journal, items: list[Item], answer: Answer, tenant: Tenant, as_json: bool) -> None:
    """Give the planned answers. Each is committed and printed by itself, so an interruption leaves a true record."""
    for item in items:
        if item.question and item.outcome == "planned":
            try:
                answer.give(journal, item.id, item.question.version, tenant)
                item.outcome = "answered"
            except DecisionError as error:
                item.outcome, item.why = "refused", str(error)
            if not as_json:
                _print_outcome(item)


def _report(items: list[Item], answer: Answer) -> dict[str, object]:
    return {"decision": answer.decision, "counts": Counter(item.outcome for item in items), "questions": items}


def _command_for(journal: Journal, planned: list[Question], answer: Answer, tenant: Tenant) -> str:
    """Return the command that answers exactly these questions, in the versions that were listed."""
    as_json = {"--result": answer.result, "--args": answer.args}
    given = {"--message": answer.message, "--note": answer.note}
    given |= {flag: to_json(value) for flag, value in as_json.items() if value is not None}
    words = [word for flag, value in given.items() if value for word in (flag, value)]
    ids = [f"{question.id}@{question.version}" for question in planned]
    return command(journal, "resolve", *ids, answer.decision, *words, *tenant_words(tenant), "--yes")


def _print_plan(planned: list[Question], items: list[Item], answer: Answer) -> None:
    """List what would be answered. Arguments are printed whole, since nobody should approve what they cannot read."""
    alike: dict[tuple[str, str], list[Question]] = defaultdict(list)
    for question in planned:
        alike[asks(question), question.detail].append(question)
    for (heading, detail), questions in alike.items():
        tell(f"{heading} ({detail})", bold=True)
        for question in questions:
            whose = f", tenant {question.tenant!r}" if question.tenant else ""
            call = "completing" if is_completion(question) else call_text(question.tool, question.args, question.step)
            tell(f"{question.id}  {call}  (run {question.run_id!r}{whose})", indent=2)
            if answer.args is not None:
                tell(f"changed to {call_text(question.tool, answer.args)}", indent=4)
    for item in items:
        if item.outcome != "planned":
            _print_outcome(item)
    for (reason, meaning), number in Counter((one.reason, meanings(one)[answer.decision]) for one in planned).items():
        tell(f"This would answer {plural(number, f'{reason} question')} with {answer.decision}: {meaning}.", bold=True)


def _print_outcome(item: Item) -> None:
    about = f" about {item.question.tool}" if item.question else ""
    why = f": {item.why}" if item.why else ""
    click.echo(state(item.outcome.ljust(11)) + one_line(f"question {item.id}{about}{why}"))


def _print_summary(journal: Journal, items: list[Item], tenant: Tenant) -> None:
    counts = Counter(item.outcome for item in items)
    summary = ", ".join(f"{number:,} {outcome}" for outcome, number in counts.items())
    say(summary or unknown_tenant(journal, tenant) or "No question matches.")
    if counts["answered"]:
        suggest("A worker continues their runs. See what is left:", command(journal, "status", *tenant_words(tenant)))
