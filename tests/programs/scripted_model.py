#!/usr/bin/env python3
"""A scripted LLM server on loopback, for driving real coding agents.

    scripted_model.py PORT SCRIPT.json [--dump DIR]        (PORT 0 picks a free one)

Speaks OpenAI chat completions, OpenAI Responses, Anthropic Messages and Gemini
generateContent, streaming or not. The script is a JSON list of turns:

    [{"calls": [{"name": "Bash", "args": {"command": "ls"}}], "hold": 1.0},
     {"text": "done"}]

turn: text, calls, hold (seconds of silence after each call, before the stream goes on).
call: name, and args (an object) or input (raw text: a Responses custom tool);
      namespace is passed on for Responses. "SESSION" stands for the number of Codex's latest terminal.
      Any other key is only logged.
For subagents use {"main": [turns], "MARKER": [turns]}: a conversation that holds
MARKER and none of main's call ids plays that list.

The turn is chosen from the call ids in the request, so a retry gets the same
answer. A request that offers no tools (titles, summaries) gets plain text.
Standard output is JSON lines with "t" (Unix time) and "event": listening, request,
call (id, name, args; logged just before it is sent), end, result, and made (id, file)
for a result that says `made FILE`.
"""

from __future__ import annotations

import argparse
import itertools
import json
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]
CALL_ID = re.compile(r"(?:call|toolu)_mock(\d+)x(\d+)x\d+")  # conversation, turn, index
MADE = re.compile(r"made (same\w+)")
LOCK = threading.Lock()
SERIAL = itertools.count(1)


def log(event: str, **fields: Any) -> None:
    with LOCK:
        print(json.dumps({"t": round(time.time(), 6), "event": event, **fields}), flush=True)


def creators(value: Any) -> Iterator[tuple[str, str]]:
    """Each file that a result says was made, and its call. Only that tells two identical commands apart."""
    members = value if isinstance(value, dict) else dict(enumerate(value)) if isinstance(value, list) else {}
    ids = [members.get(key) for key in ("tool_use_id", "tool_call_id", "call_id", "id")]
    if call := next((found for each in ids if (found := CALL_ID.search(str(each)))), None):
        yield from ((file, call[0]) for file in MADE.findall(json.dumps(value)))
    else:
        for member in members.values():
            yield from creators(member)


class Whole(dict[str, Any]):
    """The body of a non-streaming answer: the last thing that each dialect yields."""


@dataclass
class Reply:
    """One model answer, in no particular dialect."""

    id: str
    model: str
    text: str
    calls: list[Json]
    hold: float

    def paced(self) -> Iterator[tuple[int, Json]]:
        for index, call in enumerate(self.calls):
            log("call", **call)
            yield index, call
            time.sleep(self.hold)


def halves(call: Json) -> tuple[str, str]:
    """The arguments in two pieces, as a real stream splits them."""
    text = json.dumps(call.get("args", {}))
    return text[: len(text) // 2], text[len(text) // 2 :]


def chat(r: Reply) -> Iterator[Json]:
    head = {"id": f"chatcmpl-{r.id}", "created": int(time.time()), "model": r.model}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    finish = "tool_calls" if r.calls else "stop"

    def chunk(delta: Json, reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return {**head, "object": "chat.completion.chunk", "choices": [choice]}

    yield chunk({"role": "assistant", "content": r.text})
    whole = []
    for i, call in r.paced():
        a, b = halves(call)
        start = {"id": call["id"], "type": "function"}
        yield chunk({"tool_calls": [{"index": i, **start, "function": {"name": call["name"], "arguments": a}}]})
        yield chunk({"tool_calls": [{"index": i, "function": {"arguments": b}}]})
        whole.append({**start, "function": {"name": call["name"], "arguments": a + b}})
    yield {**chunk({}, finish), "usage": usage}
    message = {"role": "assistant", "content": r.text, **({"tool_calls": whole} if whole else {})}
    choice = {"index": 0, "message": message, "finish_reason": finish}
    yield Whole(head, object="chat.completion", choices=[choice], usage=usage)


def responses(r: Reply) -> Iterator[Json]:
    output: list[Json] = []
    head = {"id": f"resp_{r.id}", "object": "response", "created_at": int(time.time()), "model": r.model}

    def item(done: Json, blank: Json, delta: str, pieces: tuple[str, ...]) -> Iterator[Json]:
        at = {"output_index": len(output)}
        yield {"type": "response.output_item.added", **at, "item": {**done, **blank, "status": "in_progress"}}
        for piece in pieces:
            yield {"type": f"response.{delta}.delta", **at, "item_id": done["id"], "content_index": 0, "delta": piece}
        output.append({**done, "status": "completed"})
        yield {"type": "response.output_item.done", **at, "item": output[-1]}

    yield {"type": "response.created", "response": {**head, "status": "in_progress", "output": []}}
    if r.text:
        content = [{"type": "output_text", "text": r.text, "annotations": []}]
        message = {"type": "message", "id": f"msg_{r.id}", "role": "assistant", "content": content}
        yield from item(message, {"content": []}, "output_text", (r.text,))
    for i, call in r.paced():
        base: Json = {"id": f"fc_{r.id}_{i}", "call_id": call["id"]}
        base |= {key: call[key] for key in ("name", "namespace") if key in call}
        if "input" in call:
            custom = {"type": "custom_tool_call", **base, "input": call["input"]}
            yield from item(custom, {"input": ""}, "custom_tool_call_input", (call["input"],))
        else:
            function = {"type": "function_call", **base, "arguments": "".join(halves(call))}
            yield from item(function, {"arguments": ""}, "function_call_arguments", halves(call))
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    whole = {**head, "status": "completed", "output": output, "usage": usage}
    yield {"type": "response.completed", "response": whole}
    yield Whole(whole)


def anthropic(r: Reply) -> Iterator[Json]:
    content: list[Json] = []
    usage = {"input_tokens": 10, "output_tokens": 5}
    head = {"id": f"msg_{r.id}", "type": "message", "role": "assistant", "model": r.model, "usage": usage}
    stop = {"stop_reason": "tool_use" if r.calls else "end_turn", "stop_sequence": None}

    def block(done: Json, blank: Json, deltas: list[Json]) -> Iterator[Json]:
        at = {"index": len(content)}
        content.append(done)
        yield {"type": "content_block_start", **at, "content_block": {**done, **blank}}
        yield from ({"type": "content_block_delta", **at, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", **at}

    yield {"type": "message_start", "message": {**head, "content": [], "stop_reason": None}}
    if r.text:
        yield from block({"type": "text", "text": r.text}, {"text": ""}, [{"type": "text_delta", "text": r.text}])
    for _, call in r.paced():
        use = {"type": "tool_use", "id": call["id"], "name": call["name"], "input": call.get("args", {})}
        yield from block(use, {"input": {}}, [{"type": "input_json_delta", "partial_json": p} for p in halves(call)])
    yield {"type": "message_delta", "delta": stop, "usage": usage}
    yield {"type": "message_stop"}
    yield Whole(head, content=content, **stop)


def gemini(r: Reply) -> Iterator[Json]:
    def chunk(parts: list[Json], **more: Any) -> Json:
        usage = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
        candidate = {"index": 0, "content": {"role": "model", "parts": parts}, **more}
        return {"responseId": r.id, "candidates": [candidate], "usageMetadata": usage}

    whole: list[Json] = []
    if r.text:
        whole.append({"text": r.text})
        yield chunk(whole[-1:])
    for _, call in r.paced():
        whole.append({"functionCall": {"id": call["id"], "name": call["name"], "args": call.get("args", {})}})
        yield chunk(whole[-1:])
    yield chunk([{"text": ""}], finishReason="STOP")
    yield Whole(chunk(whole, finishReason="STOP"))


DIALECTS = {"/chat/completions": chat, "/responses": responses, "/messages": anthropic, "enerateContent": gemini}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    script: dict[str, list[Json]]  # "main" first
    dump: Path | None
    answered: set[str] = set()
    made: set[str] = set()
    last_calls: list[Json] = []

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def send_json(self, status: int, body: Json) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def send_chunk(self, text: str) -> None:
        data = text.encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_created_files(self, body: Json, text: str) -> None:
        files = [file for file in dict.fromkeys(MADE.findall(text)) if file not in self.made]
        if not files:
            return
        self.made.update(files)
        # smolagents sends a turn's results as one text, in the order of their ids.
        by_order = zip(files, sorted(call["id"] for call in self.last_calls if "mktemp" in json.dumps(call)))
        for file, call in (dict(creators(body)) or dict(by_order)).items():
            if file in files:
                log("made", id=call, file=file)

    def choose(self, body: Json, prefix: str, serial: int) -> Reply:
        text = json.dumps(body)
        ids = list(CALL_ID.finditer(text))
        for match in ids:
            if match[0] not in self.answered:
                self.answered.add(match[0])
                log("result", id=match[0])
        self.log_created_files(body, text)
        names = list(self.script)
        marked = next((i for i, name in enumerate(names) if i and name in text), 0)
        conversation = min((int(m[1]) for m in ids), default=marked)
        step = max((int(m[2]) + 1 for m in ids if int(m[1]) == conversation), default=0)
        turns = self.script[names[conversation]]
        has_tools = '"tools"' in text and body.get("tools") != []  # Codex may nest them in "input"
        turn = turns[step] if has_tools and step < len(turns) else {}
        if terminals := re.findall(r"running with session ID (\d+)", text):
            turn = json.loads(json.dumps(turn).replace('"SESSION"', terminals[-1]))
        calls = [{"id": f"{prefix}_mock{conversation}x{step}x{i}", **c} for i, c in enumerate(turn.get("calls", []))]
        Handler.last_calls = calls or self.last_calls
        words = turn.get("text", "" if calls else "done")
        return Reply(f"mock{serial}", body.get("model", "mock"), words, calls, turn.get("hold", 0))

    def do_POST(self) -> None:
        raw, serial, path = self.read_body(), next(SERIAL), self.path.split("?")[0]
        log("request", n=serial, method=self.command, path=self.path, bytes=len(raw))
        if self.dump:  # the headers hold the API key: use a dummy one
            (self.dump / f"{serial:03}.head").write_text(f"{self.requestline}\n{self.headers}")
            (self.dump / f"{serial:03}.body").write_bytes(raw)
        if path.endswith(("/count_tokens", ":countTokens")):
            return self.send_json(200, {"input_tokens": 10, "totalTokens": 10})
        dialect = next((d for end, d in DIALECTS.items() if path.endswith(end)), None)
        if dialect is None or self.command != "POST":  # 426 sends a WebSocket client back to HTTP
            return self.send_json(426 if "Upgrade" in self.headers else 404, {"error": {"message": "not scripted"}})
        try:
            body = json.loads(raw)
        except ValueError:
            return self.send_json(400, {"error": {"message": "the body is not plain JSON"}})
        events = dialect(self.choose(body, "toolu" if dialect is anthropic else "call", serial))
        if not (body.get("stream") or ":stream" in path):
            whole = list(events)[-1]
            log("end", n=serial)
            return self.send_json(200, whole)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            if isinstance(event, Whole):
                break
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.send_chunk(f"{name}data: {json.dumps(event)}\n\n")
        if dialect is chat:
            self.send_chunk("data: [DONE]\n\n")
        log("end", n=serial)
        self.send_chunk("")

    do_GET = do_HEAD = do_POST


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("port", type=int)
    parser.add_argument("script", type=Path)
    parser.add_argument("--dump", type=Path, help="save every request's headers and body in this folder")
    options = parser.parse_args()
    script = json.loads(options.script.read_text())
    Handler.script = {"main": script} if isinstance(script, list) else {"main": script["main"], **script}
    Handler.dump = options.dump
    if options.dump:
        options.dump.mkdir(parents=True, exist_ok=True)
    server = ThreadingHTTPServer(("127.0.0.1", options.port), Handler)
    log("listening", port=server.server_address[1])
    server.serve_forever()


if __name__ == "__main__":
    main()
