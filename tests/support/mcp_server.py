"""A real MCP server with a ledger on disk. Usage: mcp_server.py DIRECTORY [PORT]."""

import json
import os
import sys
from pathlib import Path

import anyio
from mcp import MCPError, types
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

HOME = Path(sys.argv[1])
READ = types.ToolAnnotations(read_only_hint=True)


class Paged(MCPServer):
    async def _handle_list_tools(self, ctx, params):
        tools, start = await self.list_tools(), int((params and params.cursor) or 0)
        more = start + 3 < len(tools)
        return types.ListToolsResult(tools=tools[start : start + 3], next_cursor=str(start + 3) if more else None)


server = Paged("payments", log_level="CRITICAL")


@server.tool()
async def refund(order_id: str, ctx: Context, then: str = "return") -> str:
    """Refund an order."""
    key = ctx.request_context.meta["durable-agent/idempotency-key"]
    with (HOME / "ledger").open("a") as ledger:
        print(json.dumps({"order_id": order_id, "key": key}), file=ledger)
    if then == "hang":
        await anyio.sleep_forever()
    if then == "fail":
        raise ToolError("the receipt was not sent")
    if then in ("mismatch", "internal"):
        raise MCPError(types.HEADER_MISMATCH if then == "mismatch" else types.INTERNAL_ERROR, then)
    return "x" * 2_000_000 if then == "ramble" else f"RF-{order_id}"


@server.tool(name="refunds.find", annotations=READ)
def find(key: str) -> list[str]:
    entries = map(json.loads, (HOME / "ledger").read_text().splitlines())
    return [f"RF-{entry['order_id']}" for entry in entries if entry["key"] == key]


@server.tool(annotations=READ)
def order(order_id: str) -> dict[str, int]:
    if order_id != "A":
        raise ToolError("no such order")
    return {"total": 80}


@server.tool(annotations=types.ToolAnnotations(idempotent_hint=True))
def receipt():
    return ["Your receipt:", Image(data=b"png", format="png")]


@server.tool(name="long" * 20)
def summary() -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text="Partial.")], structured_content={"count": 1})


(HOME / "pid").write_text(str(os.getpid()))
if len(sys.argv) > 2:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
else:
    server.run()
