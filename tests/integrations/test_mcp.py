"""MCP tools, against a real server process on each transport."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from world import QUICK, asked, blocked, categories, eventually, run

from durable_agent import Done, InvalidInputError, NotAppliedError, NotDone, PermanentError, Retry, run_durable
from durable_agent.integrations import mcp_connection
from durable_agent.integrations.mcp import MCPClient, MCPToolError
from durable_agent.testing import ScriptedModel, call

pytestmark = pytest.mark.only_on("sqlite")  # The database has no bearing on the MCP client.


class Server:
    def __init__(self, home, transport):
        self.home, self.process, self.port = home, None, None
        script = Path(__file__).parents[1] / "support" / "mcp_server.py"
        self.address = self.command = [sys.executable, str(script), str(home)]
        (home / "ledger").touch()
        if transport == "http":
            with socket.create_server(("127.0.0.1", 0)) as free:
                self.port = free.getsockname()[1]
            self.address = f"http://127.0.0.1:{self.port}/mcp?token=secret"

    @property
    def ledger(self):
        return list(map(json.loads, (self.home / "ledger").read_text().splitlines()))

    @property
    def pid(self):
        return int((self.home / "pid").read_text())

    def start(self):
        """On stdio the client does it."""
        if self.port and not self.process:
            self.process = subprocess.Popen([*self.command, str(self.port)])
            eventually(self._listens)

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        if self.process:
            self.process.wait()
            self.process = None

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture(scope="module", params=["stdio auto", "http auto", "http legacy"])
def shared(request, tmp_path_factory):
    """The legacy protocol has a handshake, and sessions that a restarted server has forgotten."""
    transport, mode = request.param.split()
    server = Server(tmp_path_factory.mktemp("mcp"), transport)
    with pytest.MonkeyPatch.context() as patch, MCPClient(server.address) as server.client:
        patch.setattr(mcp_connection, "Client", partial(mcp_connection.Client, mode=mode))
        yield server
    if server.process:
        server.kill()


@pytest.fixture
def server(shared):
    shared.start()
    (shared.home / "ledger").write_text("")
    return shared


def tools_of(server, **settings):
    """Over one connection, since a server takes a second or two to start."""
    client = MCPClient(server.address, **settings)
    client._connection = server.client._connection
    return client.tools()


def killed_mid_call(server, journal, tools, *replies):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(blocked, journal, tools, *replies)
        eventually(lambda: server.ledger)
        server.kill()
        return running.result()


def test_server_killed_mid_call_is_a_doubt_that_recover_settles(server, journal):
    replies = call("refund", order_id="A", then="hang"), call("refund", order_id="B")
    question = killed_mid_call(server, journal, tools_of(server), *replies)
    assert server.ledger == [{"order_id": "A", "key": question.idempotency_key}]
    assert "lost" in question.detail

    async def recover(args, ctx):
        found = await server.client.call("refunds.find", {"key": ctx.idempotency_key})
        return Done(found[0]) if found else NotDone()

    server.start()
    result = run(journal, tools_of(server, options={"refund": {"recover": recover}}), *replies)
    assert [outcome.result for outcome in result.calls] == ["RF-A", "RF-B"]
    assert [entry["order_id"] for entry in server.ledger] == ["A", "B"]


def test_server_that_died_while_idle_causes_no_doubt(server, journal):
    tools = tools_of(server, options={"refund": {"retry": Retry(attempts=1)}})
    server.kill()
    if server.port:
        [unsent] = run(journal, tools, call("refund", order_id="A"), run_id="down").calls
        assert unsent.category == "transient"
        assert "could not be reached" in unsent.observation and "secret" not in unsent.observation
        server.start()
    assert categories(run(journal, tools, call("refund", order_id="A"))) == ["ok"]
    assert len(server.ledger) == 1


@pytest.mark.parametrize("then", ["fail", "mismatch", "internal", "hang"])
def test_failure_after_the_effect_is_a_doubt_and_is_not_resent(server, journal, then):
    tools = tools_of(server, options={"refund": {"timeout": 1 if then == "hang" else 30}})
    for _ in range(2):
        blocked(journal, tools, call("refund", order_id="A", then=then))
    assert len(server.ledger) == 1


def test_errors_option_makes_a_refusal_of_the_tools_error_only(server, journal):
    tools = tools_of(server, options={"refund": {"errors": {MCPToolError: PermanentError}}})
    [refused] = run(journal, tools, call("refund", order_id="A", then="fail")).calls
    assert refused.category == "permanent" and "the receipt was not sent" in refused.observation
    blocked(journal, tools, call("refund", order_id="A", then="internal"), run_id="other")


def test_hints_count_only_when_trusted_and_options_win(server):
    def rules(**settings):
        return [(made.options.side_effect, made.options.retry_safe) for made in tools_of(server, **settings)]

    only = ["order", "receipt"]
    assert rules(only=only) == [(True, False), (True, False)]
    assert rules(only=only, trust_hints=True) == [(False, False), (True, True)]
    options = {"order": {"idempotency": "args"}, "receipt": {"retry_safe": False}}
    assert rules(only=only, trust_hints=True, options=options) == [(True, False), (True, False)]


def test_results_of_every_shape_reach_the_model(server, journal):
    tools = tools_of(server, trust_hints=True, options={"long" * 20: {"name": "summary"}})
    calls = [call("order", order_id="A"), call("order", order_id="Z"), call("refunds_find", key="none")]
    calls += [call("receipt"), call("summary"), call("refund", order_id="A", then="ramble")]
    found, missing, empty, image, both, large = run(journal, tools, calls).calls
    assert found.result == {"total": 80}
    assert (missing.category, missing.attempts) == ("permanent", 1) and "no such order" in missing.observation
    assert empty.category == "empty-result"
    assert image.result == "Your receipt:\n[image (image/png), not shown]"
    assert both.result == {"text": "Partial.", "structured": {"count": 1}}
    assert len(large.result) == 2_000_000


def test_duplicates_bad_arguments_and_unapproved_calls_are_not_sent(server, journal):
    tools = tools_of(server, options={"refund": {"idempotency": "args"}})
    refund = partial(call, "refund", order_id="A")
    result = run(journal, tools, refund(), refund(then="return"), refund(dry_run=True), refund(then=1))
    assert categories(result) == ["ok", "ok", "malformed", "malformed"]
    asked(journal, tools_of(server, options={"refund": {"needs_approval": True}}), refund(), run_id="other")
    assert len(server.ledger) == 1


def test_every_page_is_listed_under_names_that_providers_take(server):
    *names, long = (made.name for made in tools_of(server, prefix="eu_"))
    assert names == ["eu_refund", "eu_refunds_find", "eu_order", "eu_receipt"]
    assert len(long) == 64 and long.startswith("eu_longlong")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"refunds": {"needs_approval": True}}}, "no such tool.*'refund'"),
        ({"only": ["refunds_find"]}, "no such tool.*'refunds.find'"),
        ({"options": {"refund": {"approval": True}}}, "'refund'.*no option 'approval'"),
        ({"options": {"refund": {"name": "order"}}}, "would be named 'order'"),
    ],
)
def test_mistaken_settings_are_refused(server, settings, message):
    with pytest.raises(InvalidInputError, match=message):
        tools_of(server, **settings)


@pytest.mark.anyio
async def test_async_caller_lists_calls_and_closes(server, journal):
    model = ScriptedModel([call("refund", order_id="A"), "done"])
    async with server.client as client:
        await run_durable(run_id="run", journal=journal, model=model, tools=await client.tools_async(), prompt="Go.")
    assert len(server.ledger) == 1
    assert not mcp_connection._links
    if not server.port:
        with pytest.raises(ProcessLookupError):
            os.kill(server.pid, 0)


def test_deadline_that_passes_while_connecting_is_no_doubt(tmp_path, journal):
    server = Server(tmp_path, "stdio")
    with MCPClient(server.address, options={"refund": {"timeout": 0.1, "retry": QUICK}}) as client:
        tools = client.tools()
        client.close()
        assert categories(run(journal, tools, call("refund", order_id="A"))) == ["transient"]
    assert not server.ledger


def test_forked_process_makes_its_own_connection(tmp_path):
    server = Server(tmp_path, "stdio")
    program = f"""
import asyncio, os
from durable_agent.integrations.mcp import MCPClient
client = MCPClient({server.command})
client.tools()
if os.fork():
    os.wait()
print(asyncio.run(client.call("order", dict(order_id="A"))))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=30)
    assert done.stdout == "{'total': 80}\n" * 2, done.stderr


def test_module_level_agent_lets_its_process_and_server_end(tmp_path):
    server = Server(tmp_path, "stdio")
    program = f"""
from durable_agent import Agent
from durable_agent.integrations.mcp import MCPClient
from durable_agent.testing import ScriptedModel, call
agent = Agent(model=ScriptedModel([call("refund", order_id="A"), "done"]), tools=MCPClient({server.command}).tools())
print(agent.run_sync(run_id="run", journal="runs.db", prompt="Go.").output)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr, len(server.ledger)) == ("done\n", "", 1)
    with pytest.raises(ProcessLookupError):
        os.kill(server.pid, 0)


@pytest.mark.parametrize("command", [["/no/such/server"], [sys.executable, "-c", "pass"]])
def test_server_that_does_not_start_gives_a_clear_error(command):
    with pytest.raises(NotAppliedError, match=r"could not be reached.*Check its command"):
        MCPClient(command).tools()


def test_command_typed_as_one_string_is_refused():
    with pytest.raises(InvalidInputError, match="command as a list"):
        MCPClient("python server.py")


def test_busy_process_is_waited_for_and_never_replaced(tmp_path, journal):
    server = Server(tmp_path, "stdio")
    hasty = {"refund": {"timeout": 0.3, "retry": Retry(attempts=2, initial=0.001)}}
    with MCPClient(server.address, options=hasty) as server.client:
        tools, pid = server.client.tools(), server.pid
        os.kill(pid, signal.SIGSTOP)
        try:
            [unsent] = run(journal, tools, call("refund", order_id="A"), run_id="busy").calls
        finally:
            os.kill(pid, signal.SIGCONT)
        assert unsent.category == "transient" and "too busy" in unsent.observation
        assert categories(run(journal, tools_of(server), call("refund", order_id="A"))) == ["ok"]
    assert (server.pid, len(server.ledger)) == (pid, 1)
