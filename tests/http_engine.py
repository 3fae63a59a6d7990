"""An embedded engine behind a real socket. Run as a module, it serves one on the GPU until its input ends."""

import contextlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import qrefit
from qrefit._transport import wire
from tests import refit


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        server = self.server
        coordinator = getattr(server.engine, "_qrefit", server.engine).coordinator
        body = server.damage(bytearray(self.rfile.read(int(self.headers["Content-Length"]))))
        try:
            reply = coordinator.handle(*wire.unframe(body, coordinator.max_payload))
        except qrefit.SyncError as error:
            reply = {"qrefit": wire.VERSION, "error": str(error)}
        if server.loses_reply(bytes(body)):
            self.close_connection = True
            return
        text = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def handle(self):
        with contextlib.suppress(ConnectionError):  # The trainer has given up, or died.
            super().handle()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(engine, port=0, handler=Handler):
    with ThreadingHTTPServer(("127.0.0.1", port), handler) as server:
        server.engine, server.damage, server.loses_reply = engine, lambda body: body, lambda body: False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def serve(pipe, port):
    """In a child process, until that is killed."""
    with serving(refit.engine(), port) as server:
        pipe.send(server.url)
        threading.Event().wait()


if __name__ == "__main__":
    with serving(refit.engine(device="cuda")) as server:
        print(server.url, flush=True)
        sys.stdin.read()
