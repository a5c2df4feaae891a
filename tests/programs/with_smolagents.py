"""An agent on smolagents, whose tool runs Python in this process: with_smolagents.py PROMPT TIMEOUT_SECONDS"""

import sys

from smolagents import OpenAIServerModel, PythonInterpreterTool, ToolCallingAgent


def main(prompt: str, timeout: str) -> None:
    python = PythonInterpreterTool(authorized_imports=["pathlib", "subprocess"], timeout_seconds=int(timeout))
    ToolCallingAgent([python], OpenAIServerModel(model_id="m"), max_steps=1000, verbosity_level=0).run(prompt)


main(*sys.argv[1:])
