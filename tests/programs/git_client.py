"""Drives mcp-server-git through the tap with the official client. Usage: git_client.py SANDTRAIL SERVER ONE TWO"""

import asyncio
import sys

from mcp import Client, StdioServerParameters


async def main(sandtrail, server, one, two):
    # The library passes the tap only a handful of variables, and none of sandtrail's.
    async with Client(StdioServerParameters(command=sandtrail, args=["mcp", "--", server])) as client:
        for tool, arguments in [
            ("git_status", {"repo_path": one}),
            ("git_add", {"repo_path": one, "files": ["."]}),
            ("git_create_branch", {"repo_path": two, "branch_name": "topic"}),
            ("git_checkout", {"repo_path": two, "branch_name": "topic"}),
            ("git_checkout", {"repo_path": two, "branch_name": "absent"}),
        ]:
            await client.call_tool(tool, arguments)


asyncio.run(main(*sys.argv[1:]))
