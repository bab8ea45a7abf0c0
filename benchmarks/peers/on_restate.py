"""Restate: an async workflow under Hypercorn, in which each reply and each effect is one `ctx.run_typed`.

Its journal is a server, which journals.py starts. This process is both the service that the server calls and the
client that asks it for runs. The actions are async, which spares them a thread, and are given their serialiser, which
spares the SDK from reading a signature at each step.
"""

import asyncio
import json
import re
import socket
import threading
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from http.client import HTTPConnection, HTTPMessage
from typing import Any

import hypercorn.asyncio
import restate
from restate.serde import JsonSerde

from benchmarks.peers.world import PATIENCE, NotDoneError, World, expect, in_threads

_LOG_SYNCS = re.compile(rb'^restate_rocksdb_wal_synced_total\{.*db="log-server".*\} (\d+)$', re.MULTILINE)


def _request(port: int, method: str, path: str, body: object = None) -> tuple[bytes, HTTPMessage]:
    headers = {"content-type": "application/json", "accept": "application/json"} if body else {}
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request(method, path, json.dumps(body) if body else None, headers)
        response = connection.getresponse()
        content = response.read()
    if response.status >= 300:
        raise NotDoneError(f"Restate answered {method} {path} with {response.status}: {content!r:.300}")
    return content, response.headers


class System:
    def __init__(self, variant: str, world: World) -> None:
        self._world = world
        self._invocations: dict[str, str] = {}
        self._syncs_needed = 0
        workflow = restate.Workflow("agent")
        as_json = restate.RunOptions(serde=JsonSerde())

        async def model(messages: list[Any]) -> dict[str, Any]:
            return world.reply(messages[0]["content"], len(messages) // 2)

        async def tool(call: dict[str, Any]) -> dict[str, Any]:
            return world.observe(call)

        @workflow.main()
        async def run(ctx: restate.WorkflowContext) -> str:
            messages = [{"role": "user", "content": ctx.key()}]
            while "tool_calls" in (reply := await ctx.run_typed("model", model, as_json, messages)):
                messages += [reply, await ctx.run_typed("tool", tool, as_json, reply["tool_calls"][0])]
            return reply["content"]

        self._app = restate.app([workflow])

    def open(self, location: str) -> None:
        self._ingress, self._admin, self._node = map(int, location.split())
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        config = hypercorn.Config()
        config.bind, config.loglevel = [f"fd://{listener.detach()}"], "ERROR"
        # Hypercorn's own limits would make runs queue for a stream, and close the connection between batches.
        config.h2_max_concurrent_streams, config.keep_alive_max_requests = 1000, 10**9
        config.keep_alive_timeout = PATIENCE
        self._closing: Future[None] = Future()
        serving = hypercorn.asyncio.serve(
            self._app, config, shutdown_trigger=partial(asyncio.wrap_future, self._closing)
        )
        # It is a daemon so that a failed check ends this process, which is how the parent learns of the failure.
        self._service = threading.Thread(target=asyncio.run, args=(serving,), daemon=True)
        self._service.start()
        _request(self._admin, "POST", "/deployments", {"uri": f"http://127.0.0.1:{port}"})
        self._syncs_before = self._syncs()

    def run(self, orders: list[str]) -> list[str]:
        # Runs that go at once can share a sync, but each reply and each effect of one run needs its own.
        self._syncs_needed += 2 * self._world.steps
        return in_threads(self._run, orders)

    def _run(self, order: str) -> str:
        answer, headers = _request(self._ingress, "POST", f"/agent/{order}/run")
        self._invocations[order] = headers["x-restate-id"]
        return json.loads(answer)

    def recorded(self, order: str) -> list[str]:
        query = f"""SELECT entry_json FROM sys_journal
            WHERE id = '{self._invocations[order]}' AND entry_type = 'Notification: Run' ORDER BY index"""
        rows = json.loads(_request(self._admin, "POST", "/query", {"query": query})[0])["rows"]
        results = [json.loads(row["entry_json"])["Notification"]["Completion"]["Run"]["result"] for row in rows]
        messages = [json.loads(bytes(result["Success"])) for result in results]
        return [message["content"] for message in messages if message["role"] == "tool"]

    def check_syncs(self) -> None:
        if (made := self._syncs() - self._syncs_before) < self._syncs_needed:
            raise NotDoneError(f"syncs of Restate's log: expected at least {self._syncs_needed}, found {made}")

    def _syncs(self) -> int:
        counts = _LOG_SYNCS.findall(_request(self._node, "GET", "/metrics")[0])
        expect("counters of syncs among Restate's metrics", len(counts), 1)
        return int(counts[0])

    def close(self) -> None:
        self._closing.set_result(None)
        self._service.join()
