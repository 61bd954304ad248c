"""Lets toolcell, another process, run a command in an environment that only Hermes's process can reach."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import tempfile
import threading
from io import FileIO

from toolcell._platform import bind_in, receive_streams
from toolcell.hermes import _connector
from toolcell.remote._polling import PolledProcess, Run
from toolcell.remote._streams import carry, one_line


class Bridge:
    def __init__(self, run: Run) -> None:
        self._run, self._folder = run, tempfile.TemporaryDirectory(prefix="toolcell-bridge-")
        self._listener = bind_in(self._folder.name)
        self._listener.listen()
        #: With a far command appended, this is a local one with its streams.
        self.command = [sys.executable, "-IS", _connector.__file__, self._folder.name]
        threading.Thread(target=self._accept, name="toolcell-bridge", daemon=True).start()

    def close(self) -> None:
        """Takes no new commands."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._folder.cleanup()

    def _accept(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), name="toolcell-bridge", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as lines, contextlib.suppress(OSError, ValueError):
            descriptors = receive_streams(connection)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            streams = [FileIO(descriptor, mode) for descriptor, mode in zip(descriptors, "rww")]
            ending: int | str
            try:
                with contextlib.ExitStack() as unused:
                    for stream in streams:
                        unused.enter_context(stream)
                    process = PolledProcess(self._run, json.loads(lines.readline()))
                    unused.pop_all()
                with contextlib.closing(process):
                    ending = carry(process, *streams)
            except Exception as error:
                ending = one_line(error)
            connection.sendall(json.dumps(ending).encode() + b"\n")
