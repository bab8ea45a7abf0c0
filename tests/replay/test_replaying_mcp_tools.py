"""An agent with the tools of a real MCP server is replayed, and the server is asked nothing."""

import sys
from pathlib import Path

import pytest
from mcp import ClientSession
from replaying import Shop, record, replay, said, told

from durable_agent.integrations.mcp import MCPClient
from durable_agent.testing import call


@pytest.mark.only_on("sqlite")
def test_no_tool_of_the_server_is_called(journal, tmp_path, monkeypatch):
    sent, send = [], ClientSession.send_request

    async def counted(self, request, *args, **keywords):
        sent.append(request)
        return await send(self, request, *args, **keywords)

    monkeypatch.setattr(ClientSession, "send_request", counted)
    command = [sys.executable, str(Path(__file__).parents[1] / "support/mcp_server.py"), str(tmp_path)]
    with MCPClient(command, trust_hints=True) as client:
        tools = client.tools()

        def agent(order):
            calls = call("order", order_id=order), call("refund", order_id=order), call("receipt")
            return Shop().agent(*calls, "done", tools=tools)

        sent.clear()
        record(then := agent("A"), journal)
        assert [request.method for request in sent].count("tools/call") == 3
        sent.clear()
        same, other = replay(now := agent("A"), journal), replay(agent("B"), journal)
    assert (said(same), same.unrecorded_reads, told(now)) == ([], 0, told(then))
    assert (said(other), other.unrecorded_reads) == (['altered refund: order_id was "A" and is "B"'], 1)
    assert (sent, len((tmp_path / "ledger").read_text().splitlines())) == ([], 1)
