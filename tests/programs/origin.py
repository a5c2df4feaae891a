"""A web server for any host name: origin.py CERTIFICATE KEY

It prints its HTTP port and its HTTPS port, and then the Host header of each request. The path /forbidden gets a 403.
"""

import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# pip takes this for an index, and git for a repository that has no branches.
PAGES = {"/simple/demo/": b'<a href="demo-1.0.tar.gz">demo-1.0.tar.gz</a>'}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        sys.stdout.write(f"{self.headers['Host']}\n")
        sys.stdout.flush()
        page = PAGES.get(self.path, b"")
        self.send_response(403 if self.path == "/forbidden" else 200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)

    do_POST = do_GET

    def log_message(self, *_: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


def main() -> None:
    plain, secure = Server(("127.0.0.2", 0), Handler), Server(("127.0.0.2", 0), Handler)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[1], sys.argv[2])
    secure.socket = context.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
    print(plain.server_port, secure.server_port, flush=True)
    threading.Thread(target=plain.serve_forever).start()
    secure.serve_forever()


main()
