"""The official MCP library at both ends of a bridge: `serve` is a stdio server, and a URL makes this a client."""

import asyncio
import sys

from mcp import Client
from mcp.server import MCPServer
from mcp.server.mcpserver import Context


def serve() -> None:
    server = MCPServer("sums")

    @server.tool()
    async def add(a: int, b: int, context: Context) -> int:
        await context.report_progress(1, 2)
        await asyncio.sleep(0.05)
        return a + b

    @server.tool()
    def wipe() -> str:
        return "wiped"

    server.run()


async def use(url: str, mode: str) -> None:
    progress: list[float] = []

    async def on_progress(done: float, total: float | None, message: str | None) -> None:
        progress.append(done)

    async with Client(url, mode=mode) as client:
        tools = [tool.name for tool in (await client.list_tools()).tools]
        calls = [client.call_tool("add", {"a": n, "b": 1}, progress_callback=on_progress) for n in range(8)]
        sums = [result.content[0].text for result in await asyncio.gather(*calls)]
        print(client.protocol_version, *tools, *sums, len(progress))


if sys.argv[1] == "serve":
    serve()
else:
    asyncio.run(use(sys.argv[1], sys.argv[2]))
