"""The `resolve` command: its arguments, and the dialogue about a single question. `batches.py` answers several."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, get_args

import click

from durable_agent import InvalidInputError, Journal, JournalError, Question, commands
from durable_agent.cli import batches
from durable_agent.cli.advice import command, suggest, suggest_next
from durable_agent.cli.answering import Answer
from durable_agent.cli.confirming import confirm, dry_run_option, yes_option
from durable_agent.cli.exits import NEEDS_A_PERSON
from durable_agent.cli.filters import question_filters, read_filters, refuse_blank, say_period
from durable_agent.cli.options import (
    Tenant,
    as_text,
    can_ask,
    completer,
    decode_typed,
    journal_option,
    json_option,
    parse_args,
    parse_result,
    run_option,
    tenant_option,
    tenant_words,
)
from durable_agent.cli.output import print_facts, print_json, say, tell
from durable_agent.cli.questions import QUESTION_ID, print_answers, print_evidence
from durable_agent.cli.timeline import call_text
from durable_agent.records import Decision
from durable_agent.text import to_json

T = TypeVar("T")

_DECISIONS: tuple[Decision, ...] = get_args(Decision)
_complete = completer(lambda journal, _: [str(question.id) for question in journal.pending(limit=100)], _DECISIONS)


@click.command()
@click.argument("words", metavar="[ID]... [DECISION]", nargs=-1, shell_complete=_complete)
@click.option(
    "--result",
    metavar="TEXT_OR_JSON",
    callback=as_text,
    help="With done: what the tool would have returned. With answer: the answer.",
)
@click.option("--args", metavar="JSON", callback=as_text, help="With approve: all the arguments to run it with.")
@click.option("--message", callback=as_text, help="Words for the model. They do not change the call; --args does.")
@click.option("--note", callback=as_text, help="Words for the journal alone.")
@click.option("--all", "every", is_flag=True, help="In place of ids: every question that matches the filters below.")
@question_filters
@run_option("Of this run and its sub-agents.")
@yes_option
@dry_run_option
@tenant_option
@json_option
@journal_option
def resolve(
    journal: Journal,
    words: tuple[str, ...],
    result: str | None,
    args: str | None,
    message: str | None,
    note: str | None,
    every: bool,
    yes: bool,
    dry_run: bool,
    tenant: Tenant,
    as_json: bool,
    **typed: Any,
) -> None:
    """Answer questions, or see one's evidence and be asked.

    \b
    When nobody can tell whether a side effect happened:
      done     it happened
      retry    it did not; run it once more
      skip     it did not; go on without it
      abandon  nobody will ever know; never try it again
    When a call needs approval, or repeats an earlier one:
      approve  run it as it is, or with --args instead
      deny     go on without it
    When a tool asks for input:
      answer   give it --result

    \b
    Several ids, or those that match a filter, are listed before you confirm:
      durable-agent resolve 7 8 9 deny
      durable-agent resolve --all retry --tool refund --since 2h
    """
    versions, decision = _read(journal, words, tenant)
    filters = read_filters(typed)
    refuse_blank(filters)
    if bool(versions) == bool(every or filters):
        raise InvalidInputError("Name the questions either by their ids, or with --all and filters such as --tool.")
    if len(versions) != 1 and (decision == "answer" or result is not None or args is not None):
        raise InvalidInputError(
            "--args, --result and the decision answer are for one question, named by its id: the same amount, receipt "
            "or answer would be wrong for the others. Nothing was changed."
        )
    given: dict[str, Any] = {
        "result": None if result is None else parse_result(result),
        "args": None if args is None else parse_args(args),
        "message": message,
        "note": note,
    }
    if len(versions) == 1 and not (yes or dry_run):
        [(question_id, version)] = versions.items()
        _resolve_one(journal, question_id, version, decision, given, tenant, as_json)
        return
    if decision is None:
        raise InvalidInputError(f"Give a DECISION: {', '.join(_DECISIONS)}. To look first, use `pending`.")
    answer = _checked(Answer(decision, **given))
    if not as_json:
        say_period("Asked", filters)
    if versions:
        items = batches.named(journal, versions, answer, tenant)
    else:
        items = batches.matching(journal, filters, answer, tenant)
    batches.answer_all(journal, items, answer, tenant, yes=yes, dry_run=dry_run, as_json=as_json)


def _read(journal: Journal, words: Sequence[str], tenant: Tenant) -> tuple[dict[int, str | None], Decision | None]:
    """Parse the words into the question ids and the decision.

    Each id maps to its version if it was typed as ID@VERSION.

    The decision may stand anywhere, since `xargs` puts the ids last.
    """
    versions: dict[int, str | None] = {}
    decision: Decision | None = None
    for word in words:
        if meant := next((each for each in _DECISIONS if each == word.lower()), None):
            if decision:
                raise InvalidInputError(f"One command takes one decision; got {decision} and {meant}.")
            decision = meant
        elif found := re.fullmatch(r"(\d{1,30})(?:@(\w+))?,?", word.strip()):
            question_id = QUESTION_ID.convert(int(found[1]), None, click.get_current_context())
            versions[question_id] = found[2] or versions.get(question_id)
        elif re.fullmatch(r"[\d\s,-]+", word):
            # 1,200 could be two questions or one, and 1-200 would take in those that nobody has seen.
            raise InvalidInputError(f"Give each ID by itself, with spaces between them and no quotes; got {word!r}.")
        elif decision == "answer":
            raise InvalidInputError(f"The answer goes after --result, in quotes; got {word!r} by itself.")
        elif versions and not decision:
            raise InvalidInputError(f"DECISION must be one of {', '.join(_DECISIONS)}; got {word!r}.")
        else:
            line = command(journal, "pending", *tenant_words(tenant), run_id=word)
            raise InvalidInputError(
                f"ID must be a question's number; got {word!r}. If that is a run, this lists its questions:\n  {line}"
            )
    return versions, decision


def _checked(answer: Answer) -> Answer:
    """Return the answer, or refuse it if its options do not fit its decision.

    The journal would refuse most such answers too, but not in a dry run, and not in the words of the command line.
    """
    if answer.args is not None and answer.decision != "approve":
        raise InvalidInputError(f"--args goes with approve, not with {answer.decision}. Nothing was changed.")
    if answer.result is not None and answer.decision not in ("done", "answer"):
        raise InvalidInputError(f"--result goes with done or answer, not with {answer.decision}. Nothing was changed.")
    if answer.decision == "answer" and answer.result in (None, commands.ANY_ANSWER):
        raise InvalidInputError("Give your own answer after --result, as in --result 'The blue one'.")
    return answer


def _resolve_one(
    journal: Journal,
    question_id: int,
    version: str | None,
    decision: Decision | None,
    given: dict[str, Any],
    tenant: Tenant,
    as_json: bool,
) -> None:
    """Answer one question. If no decision was given, show the evidence, and ask for one on a terminal."""
    try:
        evidence = journal.evidence(question_id, tenant=tenant)
    except JournalError:
        if decision != "abandon":
            raise
        # A doubt whose evidence is damaged must still be closed before its run can be erased.
        question = _checked(Answer(decision, **given)).give(journal, question_id, version, tenant)
        if as_json:
            print_json({"question": question, "decision": decision})
        else:
            say(f"Question {question.id} about {question.tool} is answered: {decision}.")
        return
    question = evidence.question
    if decision:
        answer = _checked(Answer(decision, **given))
    else:
        if as_json:
            print_json(evidence)
        else:
            print_evidence(journal, evidence)
        if evidence.decision:
            return
        if as_json or evidence.executing or not can_ask():
            if not as_json and not evidence.executing:
                print_answers(journal, question)
            click.get_current_context().exit(NEEDS_A_PERSON)
        answer, version = _checked(_ask(question, given)), question.version
    warning = answer.warning(question)
    # Scripts approve with a message, so that needs confirming only in a dialogue. Otherwise its warning is printed
    # after the answer.
    if warning and not evidence.decision and (answer.left_out(question) or not decision):
        tell(warning, err=True, bold=True)
        confirm({"question": question, "args": answer.args, "warning": warning}, as_json)
        warning = None
    answer.give(journal, question_id, version, tenant)
    after = journal.evidence(question_id)
    if as_json:
        print_json(after)
    else:
        said = to_json(answer.result) if answer.decision == "answer" else answer.decision
        say(f"Question {question.id} about {question.tool} is answered: {said}.")
        if answer.decision == "approve" and (answer.message or answer.args is not None):
            asked = after.call.proposed_args
            was = None if asked is None else call_text(question.tool, asked)
            print_facts({"approved": call_text(question.tool, after.call.args), "was": was}, indent=2)
    if warning:
        tell(warning, err=True, bold=True)
    if as_json:
        return
    if others := journal.pending(journal.root(question.run_id).run_id, limit=1):
        suggest("The run has another question:", command(journal, "resolve", others[0].id))
    else:
        suggest_next(journal, question.run_id)


def _ask(question: Question, given: dict[str, Any]) -> Answer:
    """Prompt for a decision. There is no default and no abbreviation, so that a stray key decides nothing."""
    if question.reason == "input":
        typed = _prompt("Your answer (Ctrl-C leaves it open)", parse_result, offered=given["result"])
        return replace(Answer("answer", **given), result=typed)
    choices: dict[Any, str] = dict(commands.meanings(question))
    if given["args"] is not None and "approve" in choices:
        choices["approve"] = f"run it with {to_json(given['args'])}"
    elif commands.is_editable(question):
        choices["edit"] = "run it with other arguments"
    for name, meaning in choices.items():
        say(f"  {name:<8} {meaning}")
    kind = click.Choice(list(choices), case_sensitive=False)
    choice = click.prompt("Your decision (Ctrl-C leaves it open)", type=kind, show_choices=False)
    if choice == "edit":
        say(f"They are now: {to_json(question.args)}")
        return replace(Answer("approve", **given), args=_prompt("All the arguments, as JSON", parse_args))
    if choice == "done" and given["result"] is None:
        typed = _prompt("What it returned, if you know", parse_result, is_optional=True)
        return replace(Answer("done", **given), result=typed)
    return Answer(choice, **given)


def _prompt(text: str, parse: Callable[[str], T], *, is_optional: bool = False, offered: object = None) -> T | None:
    """Prompt until `parse` accepts the line. Enter alone takes the `offered` value."""
    default = to_json(offered) if offered is not None else "" if is_optional else None
    while True:
        typed = click.prompt(text, default=default, show_default=bool(default))
        try:
            if typed.strip():
                return parse(decode_typed("That line", typed))
        except InvalidInputError as error:
            tell(str(error), err=True)
        else:
            if is_optional:
                return None
