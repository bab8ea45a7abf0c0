"""Reading a stream of server-sent events into the answer that an unstreamed request would have got."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, Protocol

import anyio

from durable_agent.models import faults

Say = Callable[[str], None]
"""A function that takes each piece of a reply's text as it arrives."""

# A connection is reused only when read to its end, but a server may hold it open after its last event.
_DRAIN_SECONDS = 0.25


class Assembly(Protocol):
    """A collector that puts the events of one API's stream together into an answer."""

    def add(self, event: dict[str, Any]) -> bool:
        """Take an event, and return whether it was the last."""

    def answer(self, done: bool) -> dict[str, Any] | None:
        """Return the whole answer, or None if the stream broke off. `done` is True if it had a last event."""


async def read(response: Any, assembly: Assembly) -> Any:
    """Read a response of the HTTP library to its end, and return the assembled answer.

    The SDK's own iterator is not used, since it hides [DONE] and builds a model of each event.
    """
    if "json" in response.headers.get("content-type", ""):  # This is an error, or a server that does not stream.
        return decode(await response.aread())
    done = False
    async with aclosing(response.aiter_bytes()) as chunks, aclosing(_events(chunks)) as events:
        async for name, data in events:
            if done := data == "[DONE]" or _take(name, data, assembly):
                break
        await _drain(chunks)
    if (answer := assembly.answer(done)) is None:
        raise faults.unreadable("its stream ended before the reply did")
    return answer


def decode(raw: bytes | str) -> Any:
    try:
        return json.loads(raw)
    except (ValueError, RecursionError) as error:
        text = raw if isinstance(raw, str) else raw.decode(errors="replace")
        raise faults.unreadable(f"it is not JSON: {text}") from error


def _take(name: str | None, data: str, assembly: Assembly) -> bool:
    if not data or name in ("ping", "keepalive"):
        return False
    event = decode(data)
    with faults.shape_of(event):
        if event.get("error") or "error" in (name, event.get("type"), event.get("object")):
            raise faults.reported(event.get("error") or event)
        return assembly.add(event)


async def _events(chunks: AsyncIterator[bytes]) -> AsyncGenerator[tuple[str | None, str], None]:
    """Yield the name and the data of each server-sent event.

    The libraries for this refuse a stream with the wrong content type, and drop a last event that has no blank line.
    """
    name: str | None = None
    data: list[str] = []
    async with aclosing(_lines(chunks)) as lines:
        async for line in lines:
            field, _, value = line.partition(":")
            if field == "data":
                data.append(value.removeprefix(" "))
            elif field == "event":
                name = value.removeprefix(" ")
            elif not line:
                yield name, "\n".join(data).strip()
                name, data = None, []
    yield name, "\n".join(data).strip()


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncGenerator[str, None]:
    """Yield lines that end at CR, LF or CRLF. The HTTP library also splits at U+2028, which a reply may contain."""
    line, is_after_cr = bytearray(), False
    async for chunk in chunks:
        for part in chunk.removeprefix(b"\n" if is_after_cr else b"").splitlines(keepends=True):
            line += part
            if part.endswith((b"\r", b"\n")):
                yield line.decode().rstrip("\r\n")
                line.clear()
        is_after_cr = chunk.endswith(b"\r")
    yield line.decode()


async def _drain(chunks: AsyncIterator[bytes]) -> None:
    try:
        with anyio.move_on_after(_DRAIN_SECONDS):
            async for _ in chunks:
                pass
    except Exception:
        return  # The reply is whole, whatever becomes of the connection.
