"""Reward servers on loopback: the real one, and one that replies as it is told."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def start(source, *options, port=0, command="serve"):
    words = [sys.executable, "-m", "burnish", command, source, "--port", str(port), *options]
    process = subprocess.Popen(words, stdout=subprocess.PIPE, text=True)
    process.url = process.stdout.readline().strip()
    assert process.url.startswith("http://127.0.0.1:")
    return process


def stop(process):
    process.kill()
    process.communicate()


@contextmanager
def serving(source, *options, command="serve"):
    process = start(source, *options, command=command)
    try:
        yield process.url
    finally:
        stop(process)


@contextmanager
def scripted(reply):
    """`reply` takes the request's JSON and returns a status and a body: JSON values, bytes, or pieces of bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, body = reply(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            pieces = [json.dumps(body).encode()] if isinstance(body, dict | list) else body
            with suppress(OSError):  # the client may have given up
                self.send_response(status)
                self.end_headers()
                self.wfile.writelines([pieces] if isinstance(pieces, bytes) else pieces)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
