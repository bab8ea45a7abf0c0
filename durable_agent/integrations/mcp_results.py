"""Converts an MCP tool's result to a value for the journal and the model."""

import json
from contextlib import suppress
from typing import Any

from mcp import types


def text_of(result: types.CallToolResult) -> str:
    return "\n".join(map(_text, result.content))


def value_of(result: types.CallToolResult) -> Any:
    """Return the result's structured content, or its text if it has none, or both if they say different things."""
    value = result.structured_content
    if value is None:
        return text_of(result)
    texts = list(map(_text, result.content))
    # The Python SDK wraps what is not an object, and repeats a list as one block for each item.
    bare = value["result"] if isinstance(value, dict) and value.keys() == {"result"} else value
    if not texts or _spell(texts, [bare]) or (isinstance(bare, list) and _spell(texts, bare)):
        return bare
    return value if _spell(texts, [value]) else {"text": text_of(result), "structured": value}


def _spell(texts: list[str], values: list[Any]) -> bool:
    """Return True if each text only repeats the corresponding value, as it is or as JSON."""
    with suppress(ValueError, RecursionError):
        return all(text == value or json.loads(text) == value for text, value in zip(texts, values, strict=True))
    return False


def _text(block: types.ContentBlock) -> str:
    """Return a block as text. Binary content gets only a label, since base64 would fill the context with noise."""
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[resource {resource.uri}]\n{resource.text}"
        case types.EmbeddedResource():
            return f"[resource {block.resource.uri}: binary, not shown]"
        case types.ResourceLink():
            return f"[link to {block.name}: {block.uri}]"
        case _:
            return f"[{block.type} ({block.mime_type}), not shown]"
