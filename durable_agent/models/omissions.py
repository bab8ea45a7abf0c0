"""Parts of a history that a provider once took and now refuses, and that would otherwise block a thread for good.

An image's URL expires, and reasoning is encrypted for one organisation's keys. The journal keeps both.
"""

import re
from dataclasses import replace
from typing import Any

from durable_agent.models.faults import Fault
from durable_agent.models.protocol import ModelRequest
from durable_agent.records import Message

_NO_IMAGE = {"type": "text", "text": "[An image was here. It can no longer be loaded.]"}
_MOST_KEPT = 10_000


class Omissions:
    """What one request leaves out. `known` is its model's memory of earlier omissions, as hashes."""

    def __init__(self, known: set[int], request: ModelRequest) -> None:
        self._known, self._request = known, request
        self._tried: set[int] = set()

    def request(self) -> ModelRequest:
        if not self._known and not self._tried:
            return self._request
        return replace(self._request, messages=[self._without(message) for message in self._request.messages])

    def widen(self, fault: Fault) -> bool:
        """Leave out what the provider objects to, and tell whether there was any such thing."""
        if not fault.unusable:
            return False
        messages = self.request().messages
        if fault.unusable == "reasoning":
            suspects = [str(native) for message in messages if (native := getattr(message, "native", None))]
        else:
            urls = [url for message in messages for url in image_urls(message)]
            named = [url for url in urls if re.search(re.escape(url[:2000]) + r"(?![\w/?&=%-]|\.\w)", fault.detail)]
            old = [url for url in named or urls if not self._is_new(url)]
            # When the provider does not say which image it is, the oldest address is the likeliest to have expired.
            old.sort(key=lambda url: url.startswith("data:"))
            suspects = old if named else old[: len(self._tried) + 1]
        self._tried.update(map(hash, suspects))
        return bool(suspects)

    def keep(self) -> None:
        """The provider has answered, so later steps leave out the same without asking first."""
        if self._known:  # An address that has just been loaded works again.
            self._known.difference_update(map(hash, image_urls(self._request.prompt or {})))
        if len(self._known) > _MOST_KEPT:
            self._known.clear()
        self._known.update(self._tried)

    def _is_new(self, url: str) -> bool:
        """A run must not start without an image of its own prompt: its caller gets the error instead."""
        return url in image_urls(self._request.prompt or {})

    def _is_omitted(self, text: str) -> bool:
        return hash(text) in self._known or hash(text) in self._tried

    def _without(self, message: Message) -> Message:
        if (native := getattr(message, "native", None)) and self._is_omitted(str(native)):
            return dict(message)
        if gone := {url for url in image_urls(message) if self._is_omitted(url) and not self._is_new(url)}:
            return message | {"content": [_NO_IMAGE if url_of(part) in gone else part for part in message["content"]]}
        return message


def image_urls(message: Message) -> list[str]:
    content = message.get("content")
    return [url for part in content if (url := url_of(part))] if isinstance(content, list) else []


def url_of(part: dict[str, Any]) -> str | None:
    """The address in a content part that is an image."""
    image = part.get("image_url")
    return image.get("url") if isinstance(image, dict) else image
