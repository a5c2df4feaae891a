"""An OTLP receiver of logs on the reference gRPC library, which wants `own.pem` from its clients.

It first asks for a pause, with a delay and then without. It takes nothing over 64 KB, and writes the ids of the records that it accepts to `received`.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

RETRY_TYPE = b"type.googleapis.com/google.rpc.RetryInfo"
calls: list[int] = []


def field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2, len(content)]) + content


def export(request: bytes, context: grpc.ServicerContext) -> bytes:
    calls.append(len(request))
    if len(calls) == 1:
        one_second = field(1, b"\x08\x01")
        context.set_trailing_metadata([("grpc-status-details-bin", field(3, field(1, RETRY_TYPE) + field(2, one_second)))])
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "slow down")
    if len(calls) < 5:
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the back end answered 429")
    with open("received", "ab") as kept:
        for found in re.finditer(rb"log\.record\.uid\x12.\n(.)", request, re.DOTALL):
            kept.write(request[found.end() : found.end() + found[1][0]] + b"\n")
    return b""


service = "opentelemetry.proto.collector.logs.v1.LogsService"
handler = grpc.method_handlers_generic_handler(service, {"Export": grpc.unary_unary_rpc_method_handler(export)})
server = grpc.server(ThreadPoolExecutor(1), [handler], options=[("grpc.max_receive_message_length", 64 * 1024)])
certificate, key = Path("own.pem").read_bytes(), Path("own.key").read_bytes()
port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)], certificate, True))
server.start()
print(f"https://127.0.0.1:{port}", flush=True)
server.wait_for_termination()
