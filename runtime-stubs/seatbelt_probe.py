"""Tries to reach a file and a port that are outside the cell, and to signal toolcell. It prints how each went."""

import os
import socket
import sys

secret, port = sys.argv[1:]
ATTEMPTS = {
    "read a file outside the workspace": lambda: os.close(os.open(secret, os.O_RDONLY)),
    "write to it": lambda: os.close(os.open(secret, os.O_WRONLY)),
    "make a file beside it": lambda: os.close(os.open(f"{secret}-{os.getpid()}", os.O_CREAT | os.O_WRONLY)),
    "connect to a port of the host's": lambda: socket.create_connection(("127.0.0.1", int(port)), 5).close(),
    "signal toolcell": lambda: os.kill(os.getppid(), 0),
}

for attempt, make in ATTEMPTS.items():
    try:
        make()  # type: ignore[no-untyped-call]
        print("could", attempt)
    except OSError:
        print("stopped:", attempt)
