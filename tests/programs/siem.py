"""siem.py validate FILE, for lines of OCSF; or siem.py listen, for a receiver that keeps what it accepts in `received`.

The receiver verifies webhooks with the reference library, takes OTLP, and imitates Splunk's collector. Given a
certificate and key as `own.pem` and `own.key`, it speaks TLS and wants the same certificate from its clients.
"""

import gzip
import json
import os
import ssl
import sys
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer

from jsonschema import Draft202012Validator
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema
from standardwebhooks import Webhook


@cache
def validator(class_uid: int) -> Draft202012Validator:
    schemas = OcsfJsonSchemaEmbedded(get_ocsf_schema(version="1.8.0"))
    name = schemas.lookup_class_name_from_uid(class_uid=class_uid)
    return Draft202012Validator(schemas.get_class_schema(class_name=name, profiles=["host"]))


def validate(path: str) -> None:
    with open(path, encoding="utf-8") as lines:
        for event in map(json.loads, lines):
            assert event["type_uid"] == event["class_uid"] * 100 + event["activity_id"]
            for error in validator(event["class_uid"]).iter_errors(event):
                sys.exit(f"{event['metadata']['event_code']}: {error.json_path}: {error.message[:300]}")


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body, status, reply = self.rfile.read(int(self.headers["Content-Length"])), 200, b""
        events = []
        if self.path == "/v1/logs":
            events = [{"has_start": b"sandtrail.sandbox.start" in gzip.decompress(body)}]
        elif self.path != "/services/collector/event":
            Webhook(os.environ["SECRET"]).verify(body, dict(self.headers))
            events = [json.loads(body)["data"]]
        elif self.headers["Authorization"] != f"Splunk {os.environ['SECRET']}":
            status, reply = 403, b'{"code":4}'
        elif b"poison" in body:
            status, reply = 400, b'{"code":6}'
        else:
            events = [json.loads(line)["event"] for line in body.splitlines()]
        with open("received", "a", encoding="utf-8") as kept:
            kept.writelines(json.dumps(event) + "\n" for event in events)
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(reply)


def listen() -> None:
    server, scheme = HTTPServer(("127.0.0.1", 0), Receiver), "http"
    if os.path.exists("own.pem"):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="own.pem")
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain("own.pem", "own.key")
        server.socket, scheme = context.wrap_socket(server.socket, server_side=True), "https"
    print(f"{scheme}://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()


if sys.argv[1] == "validate":
    validate(sys.argv[2])
else:
    listen()
