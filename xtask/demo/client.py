"""Plays the agent: a fixed series of tool calls, two of them at once. Usage: client.py SANDTRAIL FOLDER URL"""

import asyncio
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters


async def main(sandtrail: str, folder: str, url: str) -> None:
    server = [sys.executable, str(Path(__file__).with_name("server.py"))]
    async with Client(StdioServerParameters(command=sandtrail, args=["mcp", "--", *server], cwd=folder)) as client:
        await client.call_tool("write_file", {"path": "fruit.txt", "text": "pear\napple\n"})
        await client.call_tool("fetch", {"url": f"{url}/prices"})
        await asyncio.gather(
            client.call_tool("shell", {"command": "sleep 0.1; sort fruit.txt > sorted.txt"}),
            client.call_tool("shell", {"command": f"curl -q --noproxy '*' -u bot:hunter2 -T fruit.txt {url}"}),
        )


asyncio.run(main(*sys.argv[1:]))
