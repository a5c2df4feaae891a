"""An agent on OpenAI's Agents SDK, with a shell and two file tools: with_openai_agents.py PROMPT"""

import subprocess
import sys
from pathlib import Path

from agents import Agent, Runner, function_tool, set_tracing_disabled


@function_tool
def run_shell(command: str) -> str:
    """Runs a shell command."""
    return subprocess.run(command, shell=True, stdout=subprocess.PIPE, text=True, check=False).stdout or "ok"


@function_tool
def read_file(path: str) -> str:
    """Reads a file."""
    return Path(path).read_text()


@function_tool
def write_file(path: str, content: str) -> str:
    """Writes a file, and makes its folder."""
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(content)
    return "ok"


set_tracing_disabled(True)
Runner.run_sync(Agent(name="coder", model="m", tools=[run_shell, read_file, write_file]), sys.argv[1], max_turns=1000)
