"""An agent that sandtrail has no profile for: plain_agent.py URL [ids | pipe | pty]

It runs all the calls of a reply at once, through assorted wrappers, and keeps house meanwhile.
With `ids`, it sets SANDTRAIL_CALL for each command. Its first request carries FIRST_TRACE as its traceparent.
With `pipe` or `pty`, it keeps one shell, which it starts for the first command, and types each command into it.
"""

import json
import os
import pty
import random
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path
from typing import Any

WRAPPERS = [[], ["env"], ["timeout", "200"], ["nice", "timeout", "200"], ["setsid", "-w"]]


class KeptShell:
    """One bash for all commands. Its prompt forks a program, as many users' prompts do."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        argv = ["bash", "--norc", "--noprofile"]
        if "pty" in sys.argv:
            ours, theirs = pty.openpty()
            variables = os.environ | {"PS1": "$(uname)> ", "HISTFILE": ""}
            argv = ["setsid", "--ctty", *argv, "--noediting", "-i"]
            self.process = subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs, env=variables)
            self.input = self.output = ours
        else:
            their_input, self.input = os.pipe()
            self.output, their_output = os.pipe()
            self.process = subprocess.Popen(argv, stdin=their_input, stdout=their_output)

    def run(self, command: str) -> str:
        with self.lock:
            if self.process is None:
                self.start()
            # The quotes keep a terminal's echo of this line from looking like its output.
            os.write(self.input, f"{command}\necho 'end' of the command\n".encode())
            output = b""
            while b"end of the command" not in output:
                output += os.read(self.output, 4096)
            return output.decode()


SHELL = KeptShell()


def ask(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    body = json.dumps({"model": "m", "tools": [{}], "messages": messages}).encode()
    headers = {"Content-Type": "application/json"}
    if not messages and "FIRST_TRACE" in os.environ:
        headers["traceparent"] = os.environ["FIRST_TRACE"]
    request = urllib.request.Request(f"{sys.argv[1]}/v1/chat/completions", body, headers)
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"][0]["message"].get("tool_calls") or []


def run_call(call: dict[str, Any], results: list[dict[str, Any]]) -> None:
    name, arguments, output = call["function"]["name"], json.loads(call["function"]["arguments"]), ""
    if name == "bash" and {"pipe", "pty"} & set(sys.argv):
        output = SHELL.run(arguments["command"])
    elif name == "bash":
        dice = random.Random(call["id"])
        argv = [*dice.choice(WRAPPERS), dice.choice(["sh", "bash"]), "-c", arguments["command"]]
        ids = {"SANDTRAIL_CALL": call["id"]} if "ids" in sys.argv else {}
        output = subprocess.run(argv, env=os.environ | ids, stdout=subprocess.PIPE, text=True, check=False).stdout
    elif name == "read":
        output = Path(arguments["path"]).read_text()
    else:
        path = Path(arguments["path"])
        path.parent.mkdir(exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        draft.write_text("new")
        draft.rename(path)
    results.append({"role": "tool", "tool_call_id": call["id"], "content": output})


def do_housekeeping() -> None:
    subprocess.run(["sh", "-c", "ls > ../listing; cat base.txt >> ../listing"], check=False)
    Path("../notes").write_text("notes")


def main() -> None:
    messages: list[dict[str, Any]] = []
    while calls := ask(messages):
        messages = [{"role": "assistant", "tool_calls": calls}]
        threads = [threading.Thread(target=run_call, args=(call, messages)) for call in calls]
        threads.append(threading.Thread(target=do_housekeeping))
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


main()
