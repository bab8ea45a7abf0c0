"""What a run starts from: text, attachments, and the messages of a conversation that began elsewhere."""

import base64
import json
import mimetypes
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from durable_agent.checks import MAX_TEXT_CHARS, check_size, require
from durable_agent.entries import PromptEntry
from durable_agent.errors import InvalidInputError
from durable_agent.records import Message
from durable_agent.text import storable, to_json

MAX_ATTACHED_BYTES = 50_000_000


@dataclass(frozen=True, slots=True)
class Attachment:
    """An image or a file, for a prompt or a tool's result. Its bytes are journaled, so a resume needs no file.

    Raises `InvalidInputError` if `data` is empty or over 50 MB. A text file is sent to the model as text.
    """

    data: bytes = field(repr=False)
    media_type: str
    """The media type, such as "image/png" or "application/pdf"."""
    name: str | None = None
    """The file name that the model is shown."""

    def __post_init__(self) -> None:
        require(isinstance(self.data, bytes), "Attachment.data", "bytes", self.data)
        if not self.data:
            raise InvalidInputError(f"The attachment {self.name or self.media_type!r} is empty. Leave it out.")
        _check_attached(len(self.data))
        is_type = isinstance(self.media_type, str) and self.media_type.count("/") == 1
        require(is_type, "Attachment.media_type", 'a media type such as "image/png"', self.media_type)
        require(isinstance(self.name, str | None), "Attachment.name", "a string", self.name)
        object.__setattr__(self, "media_type", self.media_type.partition(";")[0].strip().lower())

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], media_type: str | None = None) -> Self:
        """Read a file as an attachment. Without a `media_type`, the file's name decides the type.

        Raises `InvalidInputError` if the file cannot be read, is empty or too large, or its type cannot be told.
        """
        path = Path(path).expanduser()
        media_type = media_type or _TYPES.get((path.suffix or path.name).lower()) or mimetypes.guess_type(path.name)[0]
        if not media_type:
            raise InvalidInputError(
                f"The name {path.name!r} does not tell its type. "
                'Pass media_type to Attachment.from_path, such as "text/plain".'
            )
        try:
            _check_attached(path.stat().st_size)
            return cls(path.read_bytes(), media_type, path.name)
        except OSError as error:
            raise InvalidInputError(f"The attachment {path} cannot be read: {error.strerror}.") from None


@dataclass(frozen=True, slots=True)
class ImageUrl:
    """An image that the model provider fetches from an http(s) or data URL. Only the URL is journaled."""

    url: str

    def __post_init__(self) -> None:
        is_url = isinstance(self.url, str) and self.url.lower().startswith(("http://", "https://", "data:"))
        require(is_url, "ImageUrl.url", "an http(s) or data URL; for a file use Attachment.from_path", self.url)


Part = str | Attachment | ImageUrl | os.PathLike[str] | Mapping[str, Any]
Prompt = str | Sequence[Part]

_PLAIN_TEXT = """
    .bash .bat .c .cc .cfg .cjs .clj .conf .cpp .cs .dart .diff .ex .exs .go .gql .gradle .graphql .h .hcl .hpp .hs
    .ini .ipynb .java .js .json5 .jsonc .jsonl .jsx .kt .kts .less .log .lua .mdx .mjs .ndjson .patch .php .pl
    .properties .proto .ps1 .pyi .r .rb .rs .rst .scala .scss .sh .sql .srt .svelte .swift .tex .tf .toml .ts .tsx
    .vue .zsh dockerfile makefile
"""
# Python leaves these to the system, which may not know them, or may take TypeScript for video.
_TYPES = {
    **dict.fromkeys(_PLAIN_TEXT.split(), "text/plain"),
    ".webp": "image/webp",
    ".md": "text/markdown",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}
_TEXT_TYPE = re.compile(
    r"text/.*|.*[/+](x-)?(json|xml|yaml)|message/rfc822"
    r"|application/(x-)?(graphql|httpd-php|javascript|jsonl|latex|ndjson|ruby|sh|shellscript|sql|tex|toml|typescript)"
)


def prompt_entry(prompt: Prompt | None, history: Sequence[Message] | None) -> PromptEntry | None:
    """Check a prompt and its history, and return the run's first entry. Return None if there is no prompt."""
    if prompt is None:
        require(history is None, "history", "given with a prompt, or left out to resume", history)
        return None
    data: dict[str, Any] = {}
    if isinstance(prompt, list | tuple) and prompt:
        data["parts"] = parts = [_part(part) for part in prompt if part != ""]
        text = "\n".join(part["text"] if part["type"] == "text" else _label(part) for part in parts)
    else:
        require(isinstance(prompt, str), "prompt", "text or a list of parts, or left out to resume", prompt)
        text = str(prompt)
    require(text.strip(), "prompt", "text that is not blank, or left out to resume", prompt)
    check_size("prompt", text, MAX_TEXT_CHARS)
    if history:
        data["history"] = _checked_history(history)
    try:
        stored = storable(to_json(data)) if data else None
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"prompt and history must hold only JSON values: {error}.") from None
    check_size("prompt with its attachments and history", stored, 2 * MAX_ATTACHED_BYTES)
    return PromptEntry(storable(text), stored)


def _part(part: Part) -> dict[str, Any]:
    """Return a part of a prompt as a Chat Completions content part."""
    if isinstance(part, str):
        return {"type": "text", "text": storable(part)}
    if isinstance(part, ImageUrl):
        return {"type": "image_url", "image_url": {"url": part.url}}
    if isinstance(part, Mapping):
        require(_is_part(part), "A dict in prompt", "a Chat Completions content part", part)
        return _part(part["text"]) if part["type"] == "text" else dict(part)
    if isinstance(part, os.PathLike):
        part = Attachment.from_path(part)
    require(isinstance(part, Attachment), "Each part of prompt", "text, a Path, an Attachment or an ImageUrl", part)
    if _TEXT_TYPE.fullmatch(part.media_type):
        # Providers take few file types besides PDF, and every model reads text.
        try:
            return _part(f"File {part.name or part.media_type}:\n{part.data.decode('utf-8-sig')}")
        except UnicodeDecodeError:
            raise InvalidInputError(f"The attachment {part.name!r} is not UTF-8. Save it as UTF-8.") from None
    url = f"data:{part.media_type};base64,{base64.b64encode(part.data).decode()}"
    if part.media_type.startswith("image/"):
        return _part(ImageUrl(url))
    name = part.name or f"file{mimetypes.guess_extension(part.media_type) or ''}"
    return {"type": "file", "file": {"filename": storable(name), "file_data": url}}


def _label(part: dict[str, Any]) -> str:
    return f"[file {part['file'].get('filename', '')}]" if part["type"] == "file" else "[attachment]"


def _check_attached(size: int) -> None:
    if size > MAX_ATTACHED_BYTES:
        raise InvalidInputError(f"An attachment has {size:,} bytes, and the limit is {MAX_ATTACHED_BYTES:,}.")


def _checked_history(history: Sequence[Any]) -> list[Message]:
    """Check a history before it is journaled. After that it cannot be changed, and would fail every resume."""
    require(isinstance(history, list | tuple), "history", "a list of Chat Completions messages", history)
    messages: list[Message] = []
    unanswered: list[Any] = []
    for n, given in enumerate(history):
        message = given.model_dump(exclude_none=True) if hasattr(given, "model_dump") else given
        role = message.get("role") if isinstance(message, Mapping) else None
        roles = ("system", "developer", "user", "assistant", "tool")
        require(role in roles, f"history[{n}]", "a dict whose role is one of " + ", ".join(roles), given)
        calls = message.get("tool_calls") or []
        has_content = isinstance(message.get("content"), str | list) or (calls and role == "assistant")
        require(has_content, f"history[{n}]", "a message with content", given)
        are_calls = isinstance(calls, list) and all(map(_is_call, calls))
        require(are_calls, f"history[{n}]", "calls that each have an id, a name and arguments", calls)
        parts = message["content"] if isinstance(message.get("content"), list) else []
        require(all(map(_is_part, parts)), f"history[{n}]", "text or a list of Chat Completions content parts", parts)
        if role == "tool":
            require(message.get("tool_call_id") in unanswered, f"history[{n}]", "the result of an open call", given)
            unanswered.remove(message["tool_call_id"])
        else:
            require(not unanswered, f"history[{n}]", f"the result of call {unanswered[:1]}", given)
            unanswered = [call["id"] for call in calls]
        # A dumped SDK message has empty fields that providers refuse, such as tool_calls=[].
        messages.append({"content": None, **{key: value for key, value in message.items() if value not in (None, [])}})
    require(not unanswered, "history", "whole, with a tool message for every call", unanswered)
    return messages


def _is_part(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind in ("text", "refusal"):
        return isinstance(part.get(kind), str)
    return kind in ("image_url", "file", "input_audio") and isinstance(part.get(kind), Mapping)


def _is_call(call: Any) -> bool:
    try:
        return bool(call["id"] and call["function"]["name"]) and isinstance(
            json.loads(call["function"]["arguments"]), dict
        )
    except (LookupError, TypeError, ValueError):
        return False
