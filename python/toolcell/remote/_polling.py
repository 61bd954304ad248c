"""A process's streams, over a place that can only run a command and return its text."""

from __future__ import annotations

import base64
import contextlib
import json
import re
import secrets
import shlex
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from toolcell.remote import _relay
from toolcell.remote._streams import BridgeError, Channel, one_line

#: Runs a shell command, and returns its output and exit code. It may be called from several threads at once.
Run = Callable[[str], tuple[str, int]]

_LOADER = "import base64, sys, zlib; exec(zlib.decompress(base64.b64decode(sys.argv[2])))"
_ANSWER = re.compile(rf"{_relay.MARK} \d+ (\{{.*\}}) {_relay.MARK}")
_NOT_FOUND = 127


class PolledProcess:
    """A call that fails is repeated for `retry_seconds`. The far side ends after `patience` seconds with no call."""

    def __init__(self, run: Run, command: list[str], *, retry_seconds: float = 15, patience: float = 60) -> None:
        self._run, self._retry_seconds = run, retry_seconds
        self._sent, self._code, self._closed = 0, 1, threading.Event()
        source = base64.b64encode(zlib.compress(Path(_relay.__file__).read_bytes())).decode()
        request = {"name": f"{_relay.MARK}-{secrets.token_hex(12)}", "command": command, "patience": patience}
        answer = self._call(f"python3 -ISB -c {shlex.join([_LOADER, json.dumps(request), source])}", retry_seconds)
        if "error" in answer:
            raise BridgeError(f"could not start a command in the environment: {answer['error']}")
        self._python, self._relay = shlex.quote(answer["python"]), shlex.quote(answer["relay"])

    def write(self, data: bytes) -> None:
        self._send(data, is_last=False)

    def close_input(self) -> None:
        self._send(b"", is_last=True)

    def output(self) -> Iterator[tuple[Channel, bytes]]:
        received: dict[Channel, int] = {"stdout": 0, "stderr": 0}
        while True:
            answer = self._ask({"do": "poll", "stdout": received["stdout"], "stderr": received["stderr"]})
            for channel in received:
                if data := base64.b64decode(answer[channel]):
                    received[channel] += len(data)
                    yield channel, data
            if "code" in answer:
                self._code = answer["code"]
                return

    def wait(self) -> int:
        return self._code

    def close(self) -> None:
        """Ends the command and removes its folder. If that fails, the far side does so when its patience runs out."""
        self._closed.set()
        with contextlib.suppress(BridgeError):
            self._call(self._command({"do": "stop"}), min(self._retry_seconds, 2))

    def _send(self, data: bytes, *, is_last: bool) -> None:
        request = {"do": "send", "at": self._sent, "data": base64.b64encode(data).decode(), "last": is_last}
        while not self._ask(request)["taken"]:
            pass
        self._sent += len(data)

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        if self._closed.is_set() or not (answer := self._call(self._command(request), self._retry_seconds)):
            raise BridgeError("the environment was stopped or replaced, or its temporary folder was cleared")
        return answer

    def _command(self, request: dict[str, Any]) -> str:
        ask, gone = shlex.quote(json.dumps(request)), shlex.quote(_relay.framed("{}"))
        return f"if test -e {self._relay}; then {self._python} -ISB {self._relay} {ask}; else echo {gone}; fi"

    def _call(self, command: str, seconds: float) -> dict[str, Any]:
        deadline, pause = time.monotonic() + seconds, 0.02
        while True:
            try:
                output, code = self._run(command)
            except BridgeError:
                raise
            except Exception as error:
                output, code = one_line(error), 1
            for found in _ANSWER.finditer(output):
                if found[0] == _relay.framed(found[1]):
                    return dict(json.loads(found[1]))
            if code == _NOT_FOUND:
                raise BridgeError("the environment has no python3; install it there, or use an image that has it")
            if time.monotonic() >= deadline:
                said = " ".join(output[-300:].split()) or f"exit code {code}"
                raise BridgeError(f"the environment has not answered for {seconds:g} s: {said}")
            time.sleep(pause)
            pause = min(pause * 2, 0.5)
