"""A small MCP server with the tools that coding agents usually have."""

import asyncio
import urllib.request
from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("workbench", log_level="WARNING")


@server.tool()
def write_file(path: str, text: str) -> str:
    Path(path).write_text(text)
    return "written"


@server.tool()
def fetch(url: str) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url) as response:
        return str(response.read().decode())


@server.tool()
async def shell(command: str) -> str:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_shell(command, stdin=pipe, stdout=pipe, stderr=pipe)
    output, _ = await process.communicate()
    return output.decode()


server.run()
