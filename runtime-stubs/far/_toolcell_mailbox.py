"""Passes on the tool calls that scripts leave as files. `src/rpc/relay.rs` is its other half.

A script can write anything in the folder, so nothing there is followed, awaited or trusted.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
import struct

import _toolcell_tree as tree
from _toolcell_wire import CREDIT, Stream, Wire

_CALLS = 1
_REQUEST, _REPLY = struct.Struct("<IQ"), struct.Struct("<II")
_TOKEN_LINE, _HEAD = 33, 256
#: Entries past this many are not looked at, so a script that floods its folder only stalls itself.
_MAX_ENTRIES = 65_536
_IN_MOVED_TO = 0x80


class Mailbox(Stream):
    def __init__(self, wire: Wire, folder: str, message_bytes: int) -> None:
        super().__init__(wire, _CALLS)
        self._folder, self._limit = os.open(folder, os.O_RDONLY | os.O_DIRECTORY), message_bytes
        self._numbers, self._names, self._unsent = itertools.count(), dict[int, str](), bytearray()
        #: Readable when a request has come. Without it, the folder is polled.
        self.events: int | None = None
        if tree.libc and (events := tree.libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) >= 0:
            self.events = (
                events if tree.libc.inotify_add_watch(events, os.fsencode(folder), _IN_MOVED_TO) >= 0 else None
            )

    def notice(self) -> None:
        # Its own replies are events too.
        if self.events is not None and b".req\0" in os.read(self.events, 1 << 20):
            self.collect()

    def collect(self) -> None:
        with contextlib.suppress(OSError), os.scandir(self._folder) as entries:
            names = sorted(
                entry.name for entry in itertools.islice(entries, _MAX_ENTRIES) if entry.name.endswith(".req")
            )
            for name in names:
                if self.credit <= 0:
                    return
                with contextlib.suppress(OSError):
                    self._take(name)

    def _take(self, name: str) -> None:
        with open(name, "rb", 0, opener=self._open) as file:
            found = os.fstat(file.fileno())
            # First, so that it is served at most once.
            os.unlink(name, dir_fd=self._folder)
            if not stat.S_ISREG(found.st_mode) or found.st_nlink > 1:
                return
            is_whole = found.st_size <= _TOKEN_LINE + self._limit + 1
            content = file.read(wanted := found.st_size if is_whole else _TOKEN_LINE + _HEAD)
        if len(content) == wanted:
            number = next(self._numbers) % (1 << 32)
            self._names[number] = name
            self._unsent += _REQUEST.pack(number, found.st_size) + content
            self._send_some()

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, 0o600, dir_fd=self._folder)

    def _send_some(self) -> None:
        if part := self._unsent[: max(self.credit, 0)]:
            del self._unsent[: len(part)]
            self.send(bytes(part))

    def receive(self, kind: int, payload: bytes) -> None:
        super().receive(kind, payload)
        if kind == CREDIT:
            self._send_some()
            self.collect()
            return
        self.give_credit(len(payload))
        while len(self.unwritten) >= _REPLY.size:
            number, length = _REPLY.unpack_from(self.unwritten)
            if len(self.unwritten) < (end := _REPLY.size + length):
                return
            name = self._names.pop(number).removesuffix("req") + "res"
            if length:
                with memoryview(self.unwritten) as arrived, arrived[_REPLY.size : end] as line:
                    # An empty reply says that there was no room for the real one.
                    _ = self._deliver(name, line) or self._deliver(name, b"")
            del self.unwritten[:end]

    def _deliver(self, name: str, line: bytes | memoryview) -> bool:
        draft = f".{os.urandom(8).hex()}"
        try:
            with open(draft, "xb", opener=self._open) as file:
                file.write(line)
            os.rename(draft, name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(draft, dir_fd=self._folder)
            return False
        return True
