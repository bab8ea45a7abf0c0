"""What the model is told: the words for each outcome of a call, and journal entries as Chat Completions messages.

It also turns entries into the `ToolOutcome` and `RunResult` that a caller gets.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any, Literal

from durable_agent import credentials
from durable_agent.entries import CallEntry, Entry, Outcome, Parking, PromptEntry, Result
from durable_agent.records import Category, Message, RunResult, ToolOutcome, Usage
from durable_agent.text import storable, to_json

DONE_AND_ERASED = "This was already done earlier, so it was not run again. Its arguments and result have been erased."
DONE_ELSEWHERE = (
    "This was already done earlier, outside this conversation, so it was not run again. "
    "Its arguments and result are not shown here."
)
_LEFT_OUT = "[An attachment is left out here: it could not be shown to you.]"
_CHILD_CANCELLED = "This task was cancelled before it finished. A part of it may be done."
_CHILD_UNFINISHED = (
    "This task has started and has not finished. It may be waiting for a person's answer, and may still go on. "
    "A part of it may be done. Do not ask for it again."
)
RunFate = Literal["cancelled", "asked", "unfinished"]


class AssistantMessage(dict[str, Any]):
    """A message that also carries the provider's own `native` fields. To all other code it is a plain dict."""

    native: dict[str, Any] | None = None


def _exact(number: str) -> float | str:
    value = float(number)
    with suppress(InvalidOperation):  # An exponent too long even for a Decimal.
        if repr(value) == number or Decimal(repr(value)) == Decimal(number):
            return value
    return number


arguments_of: Callable[[str], dict[str, Any]] = json.JSONDecoder(parse_float=_exact).decode
"""Parses a call's JSON arguments. A number that a float would round becomes a string, with every digit."""


def shown(args: str, secrets: str | None) -> tuple[dict[str, Any], list[str]]:
    """Return a call's arguments as anyone but its tool may see them, and the secrets that were taken out of them."""
    if secrets or credentials.may_hold_secret(args):
        return credentials.hide(arguments_of(args), json.loads(secrets or "[]"))
    return arguments_of(args), []


def proposed(call: CallEntry) -> dict[str, Any] | None:
    """Return the arguments that a person has replaced, without their secrets, or None if nobody has."""
    return shown(call.proposed, call.secrets)[0] if call.proposed else None


def quoted(args: str, secrets: str | None) -> str:
    """Return a call's arguments as JSON text to quote. They keep their spelling, unless a secret is among them."""
    values, _ = shown(args, secrets)
    return args if values == arguments_of(args) else storable(to_json(values))


def workflow_arguments(prompt: Entry) -> tuple[dict[str, Any] | None, list[str]]:
    """Return what `shown` does for the arguments of a workflow's run. For any other run, return `(None, [])`."""
    data = json.loads(prompt.data or "{}")
    return shown(data["args"], data["secrets"]) if "workflow" in data else (None, [])


def shown_output(data: dict[str, str]) -> str:
    """Return a workflow's output from its "output" note, as anyone but the run's caller may see it."""
    return data.get("shown", data["output"])


def total_usage(entries: Iterable[Entry]) -> Usage:
    """Add up the usage of the model's replies. The cost is None unless every reply has one."""
    replies = [entry for entry in entries if entry.kind == "model"]
    costs = [Decimal(reply.cost) for reply in replies if reply.cost is not None]
    return Usage(
        sum(reply.input_tokens for reply in replies),
        sum(reply.output_tokens for reply in replies),
        sum(reply.cached_tokens for reply in replies),
        sum(costs, Decimal(0)) if len(costs) == len(replies) else None,
    )


def returned(result: Result | None, preface: str = "", category: Category = "ok") -> Outcome:
    """Return the outcome of a call that has this result. The model reads `preface` before the result."""
    if result is None:
        return Outcome(category, storable(preface.strip()))
    preface = storable(preface)
    return Outcome(category, preface + result.text, result.format, len(preface))


def edited(call: CallEntry) -> str:
    """Return the sentence that goes before the outcome of a call whose arguments a person has changed."""
    return f"An operator replaced this call's arguments with {quoted(call.args, call.secrets)}."


def parked(parking: Parking) -> Outcome:
    return Outcome("ok", "", parking=parking)


def found_nothing(result: Result) -> Outcome:
    return returned(result, "[empty-result] The tool found nothing. ", "empty-result")


def reported(category: Category, message: str) -> Outcome:
    """Return an outcome that has no result, only a message that starts with its category."""
    return Outcome(category, storable(f"[{category}] {message}"))


def duplicate(call: CallEntry, original: CallEntry, may_show: bool, did_as_asked: bool) -> Outcome:
    """Return the outcome of a duplicate. `may_show` is False if the `original` may be another customer's."""
    result, preface = _told_of(call, original) if may_show else (None, DONE_ELSEWHERE)
    return returned(result, preface, "ok" if did_as_asked else "not-run")._replace(duplicate_of=original.ref)


def _told_of(call: CallEntry, original: CallEntry) -> tuple[Result | None, str]:
    if original.erased:
        return None, DONE_AND_ERASED
    same = arguments_of(call.args) == arguments_of(original.args)
    ran = quoted(original.args, original.secrets or call.secrets)
    ran_with = "" if same else f" The arguments that ran were {ran}."
    preface = f"This was already done earlier, so it was not run again.{ran_with}"
    if original.waiting:
        return None, f"{preface} Its result has not arrived yet."
    return original.result, preface + " Result: " * bool(original.result)


def undone(call: CallEntry, news: str) -> CallEntry:
    """Return a call whose effect has been undone, as the later runs of its thread see it."""
    return call._replace(content=f"[undone] {news} At the time, the call gave: {call.content}")


def left_open(call: CallEntry, may_have_happened: bool, fate: RunFate) -> CallEntry:
    """Return a call that its own run has not finished, as the later runs of its thread see it."""
    if call.waiting:
        told = reported("unknown", "This was carried out, but its result has not arrived yet.")
    elif may_have_happened:
        told = reported("unknown", "This may or may not have happened; it has not been confirmed yet.")
    elif call.child:
        told = reported("unknown", _CHILD_CANCELLED if fate == "cancelled" else _CHILD_UNFINISHED)
    elif fate == "cancelled":
        told = reported("not-run", "The run was cancelled before this call ran, and it never will.")
    else:
        waits = "It waits for a person's answer" if fate == "asked" else "It waits for its run to continue"
        told = reported("not-run", f"This has not run yet. {waits}, and may still run. Do not ask for it again.")
    return call._replace(category=told.category, content=told.content)


def messages_of(entries: Iterable[Entry], abridge: Callable[[str], str] = str) -> list[Message]:
    """Return the entries as messages, with each result shortened by `abridge`. Every call must have ended.

    What a tool has attached is among the parts of its message.
    """
    messages: list[Message] = []
    reply: Message = {}
    for entry in entries:
        if entry.kind == "tool":
            function = {"name": entry.tool, "arguments": entry.as_proposed}
            asked = {"id": entry.call_id, "type": "function", "function": function}
            reply.setdefault("tool_calls", []).append(asked)
            parts = json.loads(entry.data).get("parts") if entry.data else None
            result = _with_parts(entry.content or "", parts, abridge) if parts else abridge(entry.content or "")
            messages.append({"role": "tool", "tool_call_id": entry.call_id, "content": result})
        elif entry.kind == "model":
            reply = {"role": "assistant", "content": entry.content}
            if entry.data and (native := json.loads(entry.data).get("native")):
                reply = AssistantMessage(reply)
                reply.native = native
            messages.append(reply)
        elif entry.kind == "prompt":
            given = json.loads(entry.data) if entry.data else {}
            messages += [*given.get("history", ()), {"role": "user", "content": given.get("parts", entry.content)}]
    return messages


def _with_parts(result: str, parts: list[dict[str, Any]], abridge: Callable[[str], str]) -> Any:
    """Return a result with its attachments. A text file joins the result's text, so that the same limits shorten it."""
    text = abridge("\n".join(filter(None, (result, text_of(parts)))))
    attached = list(filter(is_attachment, parts))
    return [{"type": "text", "text": text}, *attached] if attached else text


def is_attachment(part: dict[str, Any]) -> bool:
    return part["type"] not in ("text", "refusal")


def text_of(content: str | list[dict[str, Any]] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part[part["type"]] for part in content if not is_attachment(part))
    return content or ""


def without_attachments(entry: Entry, only_links: bool = False) -> Entry:
    """Return the entry with a label in place of each attachment, or with `only_links` of each that is a link."""
    if not isinstance(entry, PromptEntry | CallEntry) or not entry.data:
        return entry
    data = json.loads(entry.data)
    shown = data | {"parts": _labelled(data.get("parts"), only_links)}
    if "history" in data:
        shown["history"] = [said | {"content": _labelled(said["content"], only_links)} for said in data["history"]]
    if shown == {"parts": None} | data:
        return entry
    if not isinstance(shown["parts"], list) and (text := shown.pop("parts")):
        entry = entry._replace(content=text if entry.kind == "prompt" else f"{entry.content}\n{text}")
    return entry._replace(data=to_json(shown))


def _labelled(content: Any, only_links: bool) -> Any:
    """Replace attachments with labels. Text alone becomes a string, since a text-only model may take no parts."""
    if not isinstance(content, list):
        return content
    label = {"type": "text", "text": _LEFT_OUT}
    parts = [label if is_attachment(part) and (not only_links or _is_link(part)) else part for part in content]
    return parts if parts == content or any(map(is_attachment, parts)) else text_of(parts)


def _is_link(part: dict[str, Any]) -> bool:
    source = part[part["type"]]
    return "file_id" in source or not str(source.get("url", "data:")).lower().startswith("data:")


def outcome_of(call: CallEntry) -> ToolOutcome:
    """Return an ended call as the `ToolOutcome` that users see."""
    assert call.category
    result = call.result
    value = result and (json.loads(result.text) if result.format == "json" else result.text)
    args, original = shown(call.args, call.secrets)[0], call.duplicate_of
    told = call.content or "", call.attempts, original, call.step, proposed(call)
    return ToolOutcome(call.seq, call.tool, args, call.category, value, *told)


def result_of(run_id: str, entries: list[Entry], output: Any, usage: Usage) -> RunResult[Any]:
    """Return a run's result. It is built from the entries alone, so a recorded result equals the first one."""
    calls = [outcome_of(entry) for entry in entries if entry.kind == "tool"]
    return RunResult(run_id, output, messages_of(entries), usage, calls)
