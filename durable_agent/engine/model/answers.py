"""Tells a model's answer from the other things that it writes: its thinking, and calls that came out as text."""

import json
import re
from collections.abc import Collection, Container
from typing import Any

from durable_agent.engine.model.turns import NO_REPLY

_TAG = r"think|thinking|thought|reasoning|seed:think"
# A string is matched only to be stepped over: a tag inside a JSON value is data.
_THINKING = re.compile(
    rf"""(?P<string>(?<!\\)"(?:[^"\\\n]|\\.)*+")
    | <(?P<tag>{_TAG})> .*? (?:</(?P=tag)>|\Z)
    | \[THINK\] .*? (?:\[/THINK\]|\Z)
    | (?P<end></(?:{_TAG})>)""",
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
_WHOLE_FENCE = re.compile(r"```\w*\s(.*)```", re.DOTALL)
# How the chat templates of open models mark a call. It stays in the text when the server fails to parse it.
_CALL_MARK = re.compile(
    r"<(?:\w+:)?(?:tool_calls?|function_calls?|tool_use|toolcall)>|<function[= ]|<invoke |\[TOOL_CALLS\]"
    r"|<\W(?:python_tag|tool.calls?(?:.section)?(?:.begin|.start)?)\W>",
    re.IGNORECASE,
)
_NAME_KEYS = ("name", "tool", "tool_name", "function", "action", "recipient_name")
_ARGUMENT_KEYS = frozenset(("arguments", "parameters", "args", "input", "tool_input", "action_input"))
_CALL_START = re.compile(rf'[\[\s]*\{{\s*"name"\s*:\s*"([^"]*)"\s*,\s*"({"|".join(_ARGUMENT_KEYS)})"\s*:')
_CALL_AS_CODE = re.compile(r"\[?([\w.-]+)\s*(?:\((?:\s*\)|\s*(?:\w+\s*=|[\"'{\d]).*\))\]?|\{\s*\".*\})", re.DOTALL)


class InvalidAnswer(Exception):
    """The model's answer cannot be accepted. The message is sent to the model, so that it can try again."""


def without_thinking(text: str) -> str:
    """Remove the reasoning that some servers leave in a model's text. Unclosed reasoning takes the rest with it."""
    kept: list[str] = []
    at = 0
    for match in _THINKING.finditer(text) if "<" in text or "[" in text else ():
        if match["end"]:  # The opening tag was in the prompt's template, so all before this was reasoning.
            kept, at = [], match.end()
        elif not match["string"]:
            kept.append(text[at : match.start()])
            at = match.end()
    return "".join([*kept, text[at:]]).strip()


def check_is_answer(text: str, tools: Collection[str], fields: Container[str]) -> None:
    """Raise `InvalidAnswer` if the text is empty, or is a tool call written as text.

    `fields` are the field names of the output type, whose valid values may themselves look like a call.
    """
    said = without_thinking(text)
    if not said or said == NO_REPLY:
        raise InvalidAnswer("it is empty")
    if fenced := _WHOLE_FENCE.fullmatch(said):
        said = fenced[1].strip()
    if tools and (_is_marked_call(said, tools) or _is_bare_call(said, tools, fields)):
        raise InvalidAnswer("it is a tool call written as text, so nothing was run")


def _is_marked_call(text: str, tools: Collection[str]) -> bool:
    """Return True if the text ends with a call in a chat template's markup. One that goes on only talks about it."""
    mark = _CALL_MARK.search(text)
    if not mark or not text.endswith((">", "}", "]", ")")):
        return False
    if mark.start() == 0:
        return True
    return not text.startswith(("{", "[")) and any(word in tools for word in re.findall(r"[\w-]+", text[mark.end() :]))


def _is_bare_call(text: str, tools: Collection[str], fields: Container[str]) -> bool:
    if code := _CALL_AS_CODE.fullmatch(text):
        return _is_tool(code[1], tools)
    try:
        return text.startswith(("{", "[")) and _is_call(json.loads(text), tools, fields)
    except (ValueError, RecursionError):
        # Broken JSON, or several calls in a row, is often why the server did not take it for a call.
        return bool((start := _CALL_START.match(text)) and _is_tool(start[1], tools))


def _is_call(value: Any, tools: Collection[str], fields: Container[str]) -> bool:
    if isinstance(value, list):
        return bool(value) and all(_is_call(item, tools, fields) for item in value)
    if not isinstance(value, dict) or all(key in fields for key in value):
        return False
    if any(_is_call(value.get(key), tools, fields) for key in ("function", "function_call", "tool_call", "tool_calls")):
        return True
    is_named = any(_is_tool(value.get(key), tools) for key in _NAME_KEYS)
    return is_named and all(key in _ARGUMENT_KEYS or key in (*_NAME_KEYS, "id", "type") for key in value)


def _is_tool(name: Any, tools: Collection[str]) -> bool:
    return isinstance(name, str) and name.rpartition(".")[2] in tools
