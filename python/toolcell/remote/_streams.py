"""Carries bytes between local streams and a process somewhere else."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from io import FileIO
from typing import Literal, Protocol

#: The most that `Process.write` is given at once.
CHUNK_BYTES = 64 << 10
# toolcell sends SIGTERM 10 s after it has closed the input, and the place must be released by then.
_GRACE_SECONDS = 5

Channel = Literal["stdout", "stderr"]


class BridgeError(Exception):
    """Its text names the cause and the fix."""


class Process(Protocol):
    """One thread writes while another reads."""

    def write(self, data: bytes) -> None: ...

    def close_input(self) -> None: ...

    def output(self) -> Iterator[tuple[Channel, bytes]]: ...

    def wait(self) -> int: ...


def carry(process: Process, stdin: FileIO, stdout: FileIO, stderr: FileIO) -> int:
    """Returns the exit code, or 0 if the process outlasts its input, for the caller to end it.

    Each stream is closed by the thread that uses it, which may be after this returns.
    """
    # The exit code, None for the end of input, or what went wrong.
    events: queue.SimpleQueue[int | Exception | None] = queue.SimpleQueue()

    def send() -> None:
        with stdin:
            while data := stdin.read(CHUNK_BYTES):
                process.write(data)
        events.put(None)
        with contextlib.suppress(Exception):
            process.close_input()

    def receive() -> None:
        with stdout, stderr:
            for channel, data in process.output():
                while data:
                    data = data[(stdout if channel == "stdout" else stderr).write(data) :]
        events.put(process.wait())

    def report_failure(job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            events.put(error)

    for job in (receive, send):
        threading.Thread(target=report_failure, args=(job,), daemon=True).start()
    event = events.get()
    if event is None:
        with contextlib.suppress(queue.Empty):
            event = events.get(timeout=_GRACE_SECONDS)
    elif isinstance(event, Exception):
        # A write fails when the process has ended, and then its last words and exit code say more.
        with contextlib.suppress(queue.Empty):
            event = code if isinstance(code := events.get(timeout=1), int) else event
    if isinstance(event, Exception):
        raise event
    return event or 0


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
