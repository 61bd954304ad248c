"""HTTP servers to time, and clients that add as little as they can."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peers

BINARY = os.environ.get("TOOLCELL_BIN", f"{sysconfig.get_path('scripts')}/toolcell")


@dataclass
class Server:
    port: int
    token: str
    pid: int

    def request(self, code: str) -> bytes:
        body = json.dumps({"code": code})
        head = f"POST /v1/execute HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.token}\r\n"
        return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()

    @contextlib.contextmanager
    def keep_alive(self) -> Iterator[peers.Run]:
        """A bare socket, since Python's HTTP clients take about as long as the run does."""

        def run(code: str) -> str:
            connection.sendall(self.request(code))
            response = connection.recv(1 << 16)
            while not response.endswith(b"}\n"):
                response += connection.recv(1 << 16) or sys.exit("the server hung up")
            return str(json.loads(response.partition(b"\r\n\r\n")[2])["output"])

        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield run


@contextlib.contextmanager
def _started(command: list[str]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "wb") as log:
        ready = Path(folder, "ready.json")
        process = subprocess.Popen([*command, str(ready)], stderr=log)
        try:
            while not ready.exists():
                time.sleep(0.01)
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
            yield Server(**json.loads(ready.read_text()))
        finally:
            process.terminate()
            process.wait()


def toolcell() -> contextlib.AbstractContextManager[Server]:
    """With its log on, as by default."""
    return _started([BINARY, "serve", "--python", sys.executable, "--client-timeout=600", "--port=0", "--ready-file"])


def bubblewrap() -> contextlib.AbstractContextManager[Server]:
    """A server that starts bubblewrap for each request."""
    return _started([sys.executable, __file__])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        code = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["code"]
        body = json.dumps({"output": peers.bubblewrap(code)}) + "\n"
        self.wfile.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        staged = Path(sys.argv[1] + ".new")
        staged.write_text(json.dumps({"port": server.server_port, "token": "", "pid": os.getpid()}))
        staged.rename(sys.argv[1])
        server.serve_forever()
