"""An agent on the OpenHands SDK: with_openhands.py PROMPT tmux|subprocess"""

import os
import sys
from pathlib import Path

from openhands.sdk import LLM, Agent, Conversation, Tool
from openhands.tools.file_editor import FileEditorTool
from openhands.tools.terminal import TerminalTool


def main(prompt: str, terminal: str) -> None:
    model = LLM(model="openai/gpt-4o", base_url=os.environ["OPENAI_BASE_URL"], api_key=os.environ["OPENAI_API_KEY"])
    tools = [Tool(name=TerminalTool.name, params={"terminal_type": terminal}), Tool(name=FileEditorTool.name)]
    conversation = Conversation(
        agent=Agent(llm=model, tools=tools),
        workspace=str(Path.cwd()),
        persistence_dir=str(Path.home() / ".openhands/conversations"),
        visualizer=None,
    )
    conversation.send_message(prompt)
    conversation.run()
    conversation.close()


main(*sys.argv[1:])
