"""The rules that can be taken out, each as an edit to the source of one function."""

import inspect
import pkgutil
import textwrap
from contextlib import contextmanager
from types import CodeType
from typing import NamedTuple


class StaleRuleError(Exception):
    """The engine no longer has the code that a rule's edit is for."""


class Edit(NamedTuple):
    function: str
    old: str
    new: str


CONVERSATION_RULES = {
    "same-values": Edit(
        "repeats:compare",
        "(now.key or has_values_of(call.reading, then))",
        "(now.key or has_values_of(call.reading, then)) and earlier.key == call.key",
    ),
    "added-default": Edit("repeats:has_values_of", "not added <= set(reading.at_default)", "added"),
    "same-json-other-values": Edit(
        "repeats:compare",
        'call.key[:_JSON_DIGITS]:\n        return "unsure"',
        'call.key[:_JSON_DIGITS]:\n        return "same"',
    ),
    "other-qualname": Edit("repeats:compare", "then.function == now.function", "True"),
    "loose-likeness": Edit("repeats:compare", "is_declared and is_alike", "False"),
    "open-call": Edit("journal.queries.history:unseen_by", 'is_earlier or top_kind == "tool"', "False"),
    "abandoned-call": Edit(
        "engine.calls.planning:_unseen", "list(known.values())", '[c for c in known.values() if c.why != "abandoned"]'
    ),
    "later-run": Edit("journal.queries.history:later_in_thread", "in found]", "in ()]"),
    "args-asks-in-thread": Edit("tools.identity:window_of", 'in ("ask", "reuse-in-run")', '== "ask"'),
    "keyed-duplicate-not-usable": Edit("transcript:duplicate", '"ok" if did_as_asked else "not-run"', '"ok"'),
    "other-thread-withheld": Edit("journal.transitions.family:share_a_thread", "one == other or", "True or"),
    "question-binds": Edit(
        "actions:_next",
        "if facts.is_asked and",
        "if facts.is_asked and isinstance(_next(rules, call, facts._replace(is_asked=False), effect, now), Asking) and",
    ),
    "approval-covers-defaults": Edit("journal.transitions.calls:_decide", "bool(constants and", "bool(False and"),
    "lost-tool-stops": Edit("actions:_next", "if facts.was_answered else", "if False else"),
    "agent-name": Edit("journal.transitions.runs:_find", "if run.agent and not spec.agent and", "if False and"),
    "approval-ends-questions": Edit("journal.transitions.permissions:approve", 'covers["calls"], waive', "[], waive"),
}
WORKFLOW_RULES = {
    "rename-asks": Edit("journal.transitions.renames:inherited", "if marked.is_step", "if False"),
    "unreached-asks": Edit("engine.workflow.driver:_settle", "if forgotten := [", "if forgotten := [] and ["),
    "undo-once": Edit("engine.undoing:Undoing._undo", "is_keyed=True", "is_keyed=True, safe_for=plan.rules.timeout"),
    "receipt-arbitrates": Edit(
        "engine.calls.receipts:_claim", "(effect,", "(effect._replace(key=str(asyncio.get_running_loop().time())),"
    ),
}
_SETTLES = "facts.was_attempted and effect and effect.unsettled"
STEERING_RULES = {
    "message-stops-calls": Edit("actions:decide", "if facts.has_message and", "if False and"),
    "message-stops-retries": Edit("actions:decide", _SETTLES, "facts.was_attempted"),
    "doubt-before-message": Edit("actions:decide", _SETTLES, "False"),
    "message-reaches-children": Edit("journal.transitions.messages:_give", "family.tree(tx, run)", "[run]"),
    "new-child-is-stopped": Edit("journal.transitions.runs:create", ".unread if above", ".unread if False"),
    "child-tells-effects": Edit("engine.steering:outcome_of_cancelled", "if done else", "if False else"),
    "message-is-no-failure": Edit(
        "engine.workflow.execution:Execution._hand_over", "if step.call.is_overtaken and", "if False and"
    ),
    "message-before-completion": Edit("journal.transitions.runs:complete", "if run.unread and", "if False and"),
    "message-wakes": Edit("journal.transitions.messages:_interrupt", 'run.status == "paused"', "False"),
    "message-closes-questions": Edit(
        "journal.transitions.messages:_interrupt", "questions.close(tx, call.ref)", "pass"
    ),
    "every-message-is-read": Edit(
        "journal.transitions.messages:read", "for note in unread]", "for note in unread[-1:]]"
    ),
    "message-id": Edit("journal.transitions.messages:_has", "bool(message_id and", "bool(False and"),
    "edit-runs": Edit("journal.transitions.answers:_apply", "elif args:", "elif False:"),
    "edit-is-planned-again": Edit(
        "journal.transitions.calls:_advance", "plan.state.planned_for not in (None, call.args)", "False"
    ),
    "edit-is-judged": Edit("journal.transitions.edits:approve", 'approved="approval"', 'approved="repeat"'),
    "edit-waives-nothing": Edit(
        "journal.transitions.edits:approve",
        "covers = question.covered\n",
        "covers = question.covered\n    permissions.approve(tx, question)\n",
    ),
    "proposal-counts": Edit("journal.transitions.calls:_advance", "if plan.proposal and", "if False and"),
    "invalid-edit-asks": Edit("actions:_next", "and facts.is_edited and", "and False and"),
    "answer-wakes": Edit("journal.transitions.calls:_advance", "questions.wait_on(tx, call.ref, question.id)", "pass"),
}
RULES = CONVERSATION_RULES | WORKFLOW_RULES | STEERING_RULES


@contextmanager
def without(rule):
    """The function keeps its identity and gets other code, so modules that imported it by name are affected too."""
    name, old, new = RULES[rule]
    try:
        function = pkgutil.resolve_name(f"durable_agent.{name}")
    except (ImportError, AttributeError) as error:
        raise StaleRuleError(f"The rule {rule!r} edits {name}, which is gone. Update it in {__file__}.") from error
    source = textwrap.dedent(inspect.getsource(function))
    if (count := source.count(old)) != 1:
        raise StaleRuleError(f"The rule {rule!r} needs {old!r} once in {name}, not {count} times. Update {__file__}.")
    module = compile(source.replace(old, new), f"<{name} without {rule}>", "exec")
    [code] = [part for part in module.co_consts if isinstance(part, CodeType) and part.co_name == function.__name__]
    original, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = original
