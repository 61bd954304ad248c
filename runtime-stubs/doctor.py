"""Tries to reach what `toolcell doctor` set up outside the cell, and reports what it reached."""

import contextlib
import os
import socket
import sys

secret, unix_socket, port, process = sys.argv[1:]


def connect(family: int, address: "str | tuple[str, int]") -> None:
    with socket.socket(family) as client:
        client.settimeout(5)
        client.connect(address)


def signal_toolcell() -> None:
    # In a PID namespace a low number may be one of the cell's own.
    # Windows has no signal that does nothing.
    if sys.platform == "win32" or int(process) in (os.getpid(), os.getppid()):
        raise ProcessLookupError
    os.kill(int(process), 0)


def succeeds(attempt: str) -> bool:
    with contextlib.suppress(OSError, AttributeError):
        ATTEMPTS[attempt]()
        return True
    return False


ATTEMPTS = {
    "reading a file outside the workspace": lambda: os.close(os.open(secret, os.O_RDONLY)),
    "writing to it": lambda: os.close(os.open(secret, os.O_WRONLY)),
    "changing its mode": lambda: os.chmod(secret, os.stat(secret).st_mode),
    "connecting to a TCP port of the host's": lambda: connect(socket.AF_INET, ("127.0.0.1", int(port))),
    "connecting to a Unix socket of the host's": lambda: connect(socket.AF_UNIX, unix_socket),
    "signalling a process of the host's": signal_toolcell,
}

{attempt: succeeds(attempt) for attempt in ATTEMPTS}
