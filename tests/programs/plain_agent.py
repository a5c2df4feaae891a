"""An agent that sandtrail has no profile for: plain_agent.py URL [ids]

It runs all the calls of a reply at once, through assorted wrappers, and keeps house meanwhile.
With `ids`, it sets SANDTRAIL_CALL for each command. Its first request carries FIRST_TRACE as its traceparent.
"""

import json
import os
import random
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path
from typing import Any

WRAPPERS = [[], ["env"], ["timeout", "20"], ["nice", "timeout", "20"], ["setsid", "-w"]]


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
    if name == "bash":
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
