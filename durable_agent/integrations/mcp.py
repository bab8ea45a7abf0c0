"""A client that offers the tools of an MCP server as tools of this engine, with the same guarantee as any other."""

import asyncio
import hashlib
import math
import os
import re
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from itertools import pairwise
from typing import Any, Self, cast
from urllib.parse import parse_qsl, urlsplit

import anyio

try:
    import httpx2
    from mcp import ClientSession, MCPError, StdioServerParameters, stdio_client, types
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared.exceptions import ConnectionClosedError
except ImportError as error:
    raise ImportError("MCP tools need the MCP SDK: pip install 'durable-agent[mcp]'") from error

from durable_agent import credentials
from durable_agent.checks import MAX_TEXT_CHARS, is_number, require
from durable_agent.errors import InvalidInputError, NotAppliedError, PermanentError, TransientError
from durable_agent.integrations.mcp_connection import Connection, Transport, list_tools, submit
from durable_agent.integrations.mcp_results import text_of, value_of
from durable_agent.text import shorten
from durable_agent.tools.context import ToolContext
from durable_agent.tools.definition import EFFECTS_ONLY, Tool, ToolKeywords

__all__ = ["IDEMPOTENCY_KEY", "MCPClient", "MCPToolError"]

IDEMPOTENCY_KEY = "durable-agent/idempotency-key"
"""The name under which a server finds `ctx.idempotency_key` in a request's `_meta`."""

_MAX_ERROR_CHARS = 4_000
_SHORTEST_IN_RESULT = 12


class MCPToolError(TransientError):
    """An MCP server reported that a call failed.

    A server reports every exception in this way, even one that followed the effect, so a side effect is left in doubt.
    If a tool fails only before it acts, say so in its options, with `"errors": {MCPToolError: PermanentError}`.
    """


class MCPClient:
    """A client for one MCP server. `tools()` returns the server's tools, to give to an agent.

    The client connects when it is needed, and may be used from any thread or event loop. Close it with `close`, `with`
    or `async with`. Every tool is assumed to have a side effect unless `options` or a trusted hint says otherwise.

    Args:
        server: An http(s) URL, or a command as a list, such as `["python", "server.py"]`.
        options: The options of `tool()` for each tool, by the server's name for it.
        only: The server's names of the tools to take. By default all are taken.
        prefix: A text to put before each tool's name, to tell two servers' tools apart.
        trust_hints: True to read the server's `readOnlyHint` as `side_effect=False`, and its `idempotentHint` as
            `retry_safe=True`. `options` win over hints.
        env: Environment variables for a command, which inherits only basic ones such as `PATH` and `HOME`.
        cwd: The working directory for a command.
        headers: HTTP headers for a URL.
        auth: The authentication for a URL.
        connect_timeout: The seconds that the server has to start and answer.

    Raises:
        InvalidInputError: An argument is not valid, or does not apply to this kind of server.
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        options: Mapping[str, ToolKeywords] | None = None,
        only: Sequence[str] | None = None,
        prefix: str = "",
        trust_hints: bool = False,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        auth: httpx2.Auth | None = None,
        connect_timeout: float = 30.0,
    ) -> None:
        options = {} if options is None else options
        is_options = isinstance(options, Mapping) and all(isinstance(each, Mapping) for each in options.values())
        require(is_options, "options", 'a dict for each tool, such as {"search": {"side_effect": False}}', options)
        require(isinstance(only, list | tuple | None), "only", "a list of the server's tool names", only)
        is_prefix = isinstance(prefix, str) and re.fullmatch(r"[A-Za-z0-9_-]{0,32}", prefix)
        require(is_prefix, "prefix", "at most 32 letters, digits, _ or -", prefix)
        require(isinstance(trust_hints, bool), "trust_hints", "True or False", trust_hints)
        require(is_number(connect_timeout) and connect_timeout, "connect_timeout", "more than 0", connect_timeout)
        self._options, self._only, self._prefix, self._trust_hints = options, only, prefix, trust_hints

        transport: Transport
        if isinstance(server, str):
            url = urlsplit(server.strip())
            if url.scheme not in ("http", "https") or not url.hostname:
                raise InvalidInputError('server must be an http(s) URL, or a command as a list: ["python", "app.py"].')
            if env or cwd:
                raise InvalidInputError("env and cwd are for a command, but server is a URL. Use headers or auth.")
            transport, label = partial(_http, server.strip(), headers, auth), url.netloc.rpartition("@")[2]
            settings = [("url", server.strip()), *parse_qsl(url.query), *(headers or {}).items()]
            self._private = credentials.in_request(settings)
        else:
            require(isinstance(server, list | tuple) and server, "server", "a URL, or a command as a list", server)
            if headers or auth:
                raise InvalidInputError("headers and auth are for a URL, but server is a command. Use env.")
            command, *args = map(str, server)
            is_env = all(isinstance(part, str) for pair in dict(env or {}).items() for part in pair)
            if not is_env:
                raise InvalidInputError("The names and values of env must be strings. Use str() or get_secret_value().")
            settings = [*(env or {}).items(), *_flags(args)]
            self._private = credentials.in_request((env or {}).items())
            process = StdioServerParameters(
                command=command, args=args, env=dict(env or {}), cwd=str(cwd) if cwd else None
            )
            # A notebook's sys.stderr has no file descriptor for a child to inherit.
            transport, label = partial(stdio_client, process, sys.__stderr__ or sys.stderr), os.path.basename(command)
        secrets = [secret for name, value in settings for secret in credentials.held_by(value, name)]
        for secret in secrets:
            credentials.remember(secret)
        # Errors are cleared of every value that may be private, and results only of what must be a credential.
        self._private += secrets
        self._credentials = [secret for secret in secrets if len(secret) >= _SHORTEST_IN_RESULT]
        self._connection = Connection(transport, repr(label), connect_timeout, is_process=not isinstance(server, str))

    def tools(self) -> list[Tool[..., Any]]:
        """Ask the server for its tools and return them. This blocks, so it can be called at the top of a module.

        Raises:
            NotAppliedError: The server could not be reached, or did not list its tools.
            InvalidInputError: `options` or `only` names a tool that the server lacks, a tool's schema or options are
                not valid, or two tools would have the same name.
        """
        return submit(self._tools()).result()

    async def tools_async(self) -> list[Tool[..., Any]]:
        """Do the same as `tools` without blocking the event loop."""
        return await asyncio.wrap_future(submit(self._tools()))

    async def call(self, name: str, args: Mapping[str, Any] | None = None) -> Any:
        """Call a tool by the server's name for it, and return its result. Nothing is journaled or deduplicated.

        This is meant for hooks such as `recover`.

        Raises:
            NotAppliedError: The server could not be reached, so the call was not sent.
            MCPToolError: The server reported that the call failed.
            TransientError: The connection was lost, or the answer was not usable.
        """
        return await self._call(name, dict(args or {}), "")

    def close(self) -> None:
        """Wait for calls in flight, then disconnect and end the server's process. A later call connects again."""
        self._close().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.wrap_future(self._close())

    def _close(self) -> Future[None]:
        return submit(self._connection.close())

    async def _tools(self) -> list[Tool[..., Any]]:
        label = self._connection.label
        try:
            # The time is allowed once to connect and once to list.
            with anyio.fail_after(2 * self._connection.timeout):
                offered = {listed.name: listed for listed in await self._connection.use(list_tools, math.inf)}
        except NotAppliedError as error:
            raise NotAppliedError(f"{error} Check its command or URL, its credentials and connect_timeout.") from None
        except (MCPError, TimeoutError) as error:
            why = self._quoted(str(error) or "it took too long")
            raise NotAppliedError(f"The MCP server {label} did not list its tools ({why}). Try again.") from None
        # A misspelt name would silently leave a tool without its approval or its key.
        for field, names in (("options", self._options), ("only", self._only or ())):
            for name in names:
                if name not in offered:
                    raise InvalidInputError(
                        f"{field} names {name!r}, but the MCP server {label} has no such tool. "
                        f"Use the server's own names: {shorten(', '.join(map(repr, offered)), 2000) or 'it has none'}."
                    )
        tools: dict[str, Tool[..., Any]] = {}
        for name in offered if self._only is None else dict.fromkeys(self._only):
            try:
                made = self._tool(offered[name])
            except InvalidInputError as error:
                raise InvalidInputError(f"MCP tool {name!r}: {error} To do without it, use only=[...].") from None
            if tools.setdefault(made.name, made) is not made:
                raise InvalidInputError(
                    f"Two tools of the MCP server {label} would be named {made.name!r}. "
                    f"Rename one with options={{{name!r}: {{'name': ...}}}}."
                )
        return list(tools.values())

    def _tool(self, listed: types.Tool) -> Tool[..., Any]:
        async def call(args: dict[str, Any], ctx: ToolContext) -> Any:
            return await self._call(listed.name, args, ctx.idempotency_key)

        options: dict[str, Any] = dict(self._options.get(listed.name, {}))
        is_remote = options.get("transaction") is None
        require(is_remote, f"The options of {listed.name!r}", "without transaction, which no server can join", options)
        options.setdefault("name", _acceptable(self._prefix + listed.name))
        options.setdefault("description", listed.description or listed.title or "")
        if self._trust_hints and (hints := listed.annotations):
            if hints.read_only_hint and not any(options.get(guard) for guard in EFFECTS_ONLY):
                options.setdefault("side_effect", False)
            if hints.idempotent_hint and options.get("side_effect", True):
                options.setdefault("retry_safe", True)
        if options.get("side_effect") is False and isinstance(errors := options.get("errors", {}), Mapping):
            options["errors"] = {MCPToolError: PermanentError, **errors}
        made = Tool.from_schema(call, listed.input_schema, **options)
        made.parameters.takes_context = False  # The tool needs no deps, so a resume may leave them out.
        return made

    async def _call(self, name: str, args: dict[str, Any], key: str) -> Any:
        async def request(session: ClientSession) -> Any:
            # Client.call_tool is avoided, because it sends the call again after some answers.
            meta = cast(types.RequestParamsMeta, {IDEMPOTENCY_KEY: key}) if key else None
            return await session.call_tool(name, args, meta=meta, allow_input_required=True)

        # Connecting gives up before the attempt's deadline, which would make a doubt of a call that was never sent.
        patience = 0.8 * (anyio.current_effective_deadline() - anyio.current_time())
        try:
            result = await asyncio.wrap_future(submit(self._connection.use(request, patience)))
        except MCPError as error:
            raise self._meaning(error) from None  # The SDK's exception is not redacted.
        if not isinstance(result, types.CallToolResult):
            raise TransientError("The MCP server asked for more input, which this client cannot give.")
        if result.is_error:
            text = text_of(result) or str(result.structured_content or "The tool failed and gave no reason.")
            raise MCPToolError(self._quoted(text))
        # Many servers report a failure as an ordinary result.
        return credentials.remove(value_of(result), self._credentials)

    def _quoted(self, error: str) -> str:
        """Redact and shorten an error. It is redacted first, since a credential cut in two could not be found."""
        return shorten(credentials.redact(error, *self._private), _MAX_ERROR_CHARS)

    def _meaning(self, error: MCPError) -> TransientError:
        """Return the exception to raise for an error of the SDK.

        None of them proves that nothing happened. Even a refused connection may come from resuming the stream of a call
        that was sent.
        """
        if isinstance(error, ConnectionClosedError):
            return TransientError(f"The connection to the MCP server {self._connection.label} was lost.")
        if error.code == types.INVALID_REQUEST:  # The SDK's message can hold a URL.
            return TransientError(f"The MCP server {self._connection.label} gave no usable answer.")
        # The SDK reports a proxy's HTTP 502 as an internal error, which `errors` must not take for the tool's refusal.
        kind = MCPToolError if error.code == types.INVALID_PARAMS else TransientError
        return kind(self._quoted(error.message))


@asynccontextmanager
async def _http(url: str, headers: Mapping[str, str] | None, auth: httpx2.Auth | None) -> AsyncIterator[Any]:
    # The SDK's own limits, 300 s of silence and 1 MiB, would make doubts of slow calls and of large results.
    async with (
        httpx2.AsyncClient(headers=headers, auth=auth, timeout=httpx2.Timeout(30, read=None)) as client,
        streamable_http_client(
            url, http_client=client, max_sse_event_size=10 * MAX_TEXT_CHARS, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


def _flags(args: list[str]) -> list[tuple[str, str]]:
    """Return a command's arguments as pairs of a name and a value, from `--api-key=value` or `--api-key value`."""
    named = []
    for before, arg in pairwise(["", *args]):
        name, equals, value = arg.partition("=")
        named.append((name, value) if equals and arg.startswith("-") else (before * before.startswith("-"), arg))
    return named


def _acceptable(name: str) -> str:
    """Return a form of the name that model providers accept.

    Idempotency keys are made from it, so it must not depend on any other tool, and this formula cannot change.
    """
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if len(plain) <= 64 and name.isascii():
        return plain
    return f"{plain[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
