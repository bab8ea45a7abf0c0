"""A model that follows a script."""

import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from pydantic_core import to_json

from durable_agent import InvalidInputError, ModelError, ModelRequest, Reply, ToolCall

Line = str | ToolCall | Sequence[ToolCall] | Reply | BaseException | type[BaseException]


def call(name: str, /, **args: Any) -> ToolCall:
    """Return a tool call for the script of a `ScriptedModel`, as in `call("refund", order_id="A1", amount=80)`."""
    return ToolCall(name, to_json(args).decode())


class ScriptedModel:
    """A model for tests, which takes its replies from a script.

        ScriptedModel([call("refund", order_id="A1"), "Refunded."])

    The script is a list with one entry for each step of the run, or a function, sync or async, that gets the
    `ModelRequest` and returns an entry. An entry is the answer as a string, a call, a list of calls, a whole `Reply`,
    or an exception to raise.

    The model keeps no state, so a new one in a new process carries on where the journal ends. Under `Agent.stream` its
    text comes word by word.
    """

    _spends_tokens = False
    """Tells the engine to estimate no tokens, so that a test's limits count only the `usage` in its script."""

    def __init__(self, script: Sequence[Line] | Callable[[ModelRequest], Line | Awaitable[Line]]) -> None:
        if not (callable(script) or isinstance(script, list | tuple)):
            raise InvalidInputError(f"script must be a list of replies or a function of the request; got {script!r}.")
        self._script = script

    async def complete(self, request: ModelRequest) -> Reply:
        """Return the script's reply to the request. Raise `ModelError` if the list has no entry for this step."""
        reply = await self._reply(request)
        if request.stream and request.sink:
            for word in re.findall(r"\S+\s*|\s+", reply.text or ""):
                request.sink.text(word)
        return reply

    async def _reply(self, request: ModelRequest) -> Reply:
        if callable(self._script):
            line = self._script(request)
            return _as_reply(await line if inspect.isawaitable(line) else line)
        if request.step >= len(self._script):
            raise ModelError(f"The script has no entry for step {request.step}. End it with the answer, a string.")
        return _as_reply(self._script[request.step])


def _as_reply(line: Line) -> Reply:
    if isinstance(line, ToolCall):
        return Reply(calls=(line,))
    if isinstance(line, str):
        return Reply(line)
    if isinstance(line, Reply):
        return line
    if isinstance(line, BaseException | type):
        raise line
    if isinstance(line, list | tuple) and line and all(isinstance(item, ToolCall) for item in line):
        return Reply(calls=line)
    raise InvalidInputError(f"A script entry must be a string, a call, a list of calls or an exception; got {line!r}.")
