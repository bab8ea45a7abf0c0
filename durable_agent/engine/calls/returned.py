"""What a tool has returned as the outcome of its call, with the pictures and files in it."""

import json
from typing import Any

from durable_agent.engine.model.prompts import MAX_ATTACHED_BYTES, Attachment, ImageUrl, prompt_entry
from durable_agent.errors import InvalidInputError
from durable_agent.text import storable, to_json
from durable_agent.tools import waits
from durable_agent.tools.foreign import Missing
from durable_agent.transcript import Outcome


def outcome_of(value: Any, tool: str) -> Outcome:
    """It never fails. The result has a label in the place of each attachment, and `data` has their content."""
    attached: dict[int, str | Missing] = {}
    parts: list[Any] = []

    def label(part: object) -> str | Missing | None:
        if not isinstance(part, Attachment | ImageUrl):
            return None
        if id(part) not in attached:
            attached[id(part)] = _attach(part, parts)
        return attached[id(part)]

    outcome = waits.outcome_of(value, f"Tool {tool!r}", label)
    return outcome._replace(data=storable(to_json({"parts": parts}))) if parts and outcome.format else outcome


def _attach(attachment: Attachment | ImageUrl, parts: list[Any]) -> str | Missing:
    try:
        prompt = prompt_entry([attachment], None)
    except InvalidInputError as error:
        return Missing("an attachment that a model cannot be sent", str(error))
    assert prompt and prompt.data
    if len(prompt.data) + len(to_json(parts)) > 2 * MAX_ATTACHED_BYTES:
        return Missing("an attachment beyond the size limit of one result", "Return fewer or smaller ones.")
    parts += json.loads(prompt.data)["parts"]
    name = "image" if isinstance(attachment, ImageUrl) else attachment.name or attachment.media_type
    return f"[attachment {len(parts)}: {name}]"
