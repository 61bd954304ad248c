"""The far end of the polling bridge. It runs there alone, with nothing but the standard library.

`start` leaves a relay behind that holds a command's streams. Each later call takes one request to it and prints the
answer. Requests name byte offsets, so one can be repeated, or arrive late, and change nothing.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import shutil
import signal
import socket
import sys
import threading
import time
import zlib
from typing import IO, Any

MARK = "toolcell-relay"
_BUFFER_BYTES, _BATCH_BYTES = 1 << 20, 256 << 10
# The longest that a request is held while there is nothing to say.
_WAIT_SECONDS = 2
# For a command to end its own processes once its input is closed.
_GRACE_SECONDS = 3


class _Buffer:
    """The part of a stream that is not yet known to have arrived."""

    def __init__(self) -> None:
        self.start, self.data, self.has_ended = 0, bytearray(), False

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def drop_before(self, offset: int) -> None:
        count = min(max(offset - self.start, 0), len(self.data))
        del self.data[:count]
        self.start += count


class _Relay:
    def __init__(self, command: list[str]) -> None:
        # Not at the top, where each request would pay for it.
        from subprocess import PIPE, Popen

        self._process = Popen(command, bufsize=0, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True)
        self._changed, self._exited = threading.Condition(), threading.Event()
        self._input, self._outputs = _Buffer(), {"stdout": _Buffer(), "stderr": _Buffer()}
        self._is_stopping, self._last_heard = False, time.monotonic()
        _in_background(self._feed, self._process.stdin)
        _in_background(self._collect, self._process.stdout, self._outputs["stdout"])
        _in_background(self._collect, self._process.stderr, self._outputs["stderr"])
        _in_background(self._reap)

    def serve(self, listener: socket.socket, folder: str, patience: float) -> None:
        _in_background(self._accept, listener)
        with self._changed:
            while not self._is_stopping and (left := self._last_heard + patience - time.monotonic()) > 0:
                self._changed.wait(left)
            self._is_stopping = True
            self._changed.notify_all()
        self._exited.wait(_GRACE_SECONDS)
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        shutil.rmtree(folder, ignore_errors=True)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            _in_background(self._answer, listener.accept()[0])

    def _answer(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as lines, contextlib.suppress(OSError, ValueError):
            request = json.loads(lines.readline())
            with self._changed:
                self._last_heard = time.monotonic()
                self._is_stopping |= request["do"] == "stop"
                self._changed.notify_all()
                answer = {} if self._is_stopping else (self._take if request["do"] == "send" else self._give)(request)
                self._changed.notify_all()
            if not answer:
                # The connection closes when the relay exits, and that is the answer.
                threading.Event().wait()
            connection.sendall(json.dumps(answer).encode())

    def _take(self, request: dict[str, Any]) -> dict[str, Any]:
        buffer, data, offset = self._input, base64.b64decode(request["data"]), request["at"]
        has_room = self._changed.wait_for(lambda: len(buffer.data) < _BUFFER_BYTES, _WAIT_SECONDS)
        if has_room and offset <= buffer.end:
            buffer.data += data[buffer.end - offset :]
            buffer.has_ended |= request["last"]
        return {"taken": has_room}

    def _give(self, request: dict[str, Any]) -> dict[str, Any]:
        for name, buffer in self._outputs.items():
            buffer.drop_before(request[name])
        self._changed.notify_all()
        buffers = self._outputs.values()

        def is_over() -> bool:
            return self._exited.is_set() and all(buffer.has_ended for buffer in buffers)

        self._changed.wait_for(lambda: any(buffer.data for buffer in buffers) or is_over(), _WAIT_SECONDS)
        answer: dict[str, Any] = {
            name: base64.b64encode(buffer.data[:_BATCH_BYTES]).decode() for name, buffer in self._outputs.items()
        }
        if is_over() and all(len(buffer.data) <= _BATCH_BYTES for buffer in buffers):
            code = self._process.returncode
            answer["code"] = code if code >= 0 else 128 - code
        return answer

    def _feed(self, pipe: IO[bytes]) -> None:
        buffer = self._input
        with pipe:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: buffer.data or buffer.has_ended or self._is_stopping)
                    if self._is_stopping or not (data := bytes(buffer.data[: 1 << 16])):
                        return
                try:
                    count = pipe.write(data)
                except BrokenPipeError:
                    count = len(data)
                with self._changed:
                    buffer.drop_before(buffer.start + count)
                    self._changed.notify_all()

    def _collect(self, pipe: IO[bytes], buffer: _Buffer) -> None:
        while not buffer.has_ended:
            data = pipe.read(1 << 16)
            with self._changed:
                self._changed.wait_for(lambda: len(buffer.data) < _BUFFER_BYTES or self._is_stopping)
                buffer.data += b"" if self._is_stopping else data
                buffer.has_ended = not data
                self._changed.notify_all()

    def _reap(self) -> None:
        self._process.wait()
        with self._changed:
            self._exited.set()
            self._changed.notify_all()


def _in_background(job: Any, *arguments: object) -> None:
    threading.Thread(target=job, args=arguments, daemon=True).start()


def _start(source: bytes, request: dict[str, Any]) -> dict[str, Any]:
    import tempfile

    if not shutil.which(request["command"][0]):
        return {"error": f"{request['command'][0]} is not installed there"}
    folder = os.path.join(tempfile.gettempdir(), request["name"])
    started = {"python": sys.executable, "relay": os.path.join(folder, "relay.py")}
    draft, start = tempfile.mkdtemp(prefix=request["name"]), os.getcwd()
    with open(os.path.join(draft, "relay.py"), "wb") as file:
        file.write(source)
    listener = socket.socket(socket.AF_UNIX)
    # By a relative name, since a socket's path is limited to about 100 bytes.
    os.chdir(draft)
    listener.bind("socket")
    os.chdir(start)
    listener.listen()
    try:
        # Of several attempts at one start, only the first gets the name.
        os.rename(draft, folder)
    except OSError:
        shutil.rmtree(draft)
        if os.lstat(folder).st_uid != os.geteuid():
            return {"error": f"{folder} is another user's"}
        return started
    if os.fork() == 0:
        try:
            os.setsid()
            # The call that started it would not return while its output is open.
            for descriptor in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            _Relay(request["command"]).serve(listener, folder, request["patience"])
        finally:
            os._exit(0)
    return started


def _ask(request: str) -> str:
    """An empty answer means that the relay is gone."""
    folder = os.path.dirname(os.path.abspath(__file__))
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answer:
        try:
            os.chdir(folder)
            connection.connect("socket")
            connection.sendall(request.encode() + b"\n")
            return answer.read().decode() or "{}"
        except (ConnectionError, FileNotFoundError):
            shutil.rmtree(folder, ignore_errors=True)
            return "{}"


def framed(answer: str) -> str:
    """So that it can be found among a shell's other output, and known to be whole."""
    return f"{MARK} {zlib.crc32(answer.encode())} {answer} {MARK}"


if __name__ == "__main__":
    if len(sys.argv) > 2:
        print(framed(json.dumps(_start(zlib.decompress(base64.b64decode(sys.argv[2])), json.loads(sys.argv[1])))))
    else:
        print(framed(_ask(sys.argv[1])))
