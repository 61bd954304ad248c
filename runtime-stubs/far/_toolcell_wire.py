"""The far side of the channel to the server. `src/runtime/remote/frames.rs` has the format."""

from __future__ import annotations

import json
import os
import select
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

CALL, DATA, END, CREDIT, SHUT, NOTE = range(1, 7)
BEAT = b"\0"
INPUT, OUTPUT = 0, 1
_HEADER = struct.Struct("<BII")
_WINDOW = 1 << 20
_CHUNK = 1 << 18


def frame(kind: int, number: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, number, len(payload)) + payload


def note(news: object) -> bytes:
    return frame(NOTE, 0, json.dumps(news).encode())


def write_all(data: bytes | bytearray, patience: float) -> None:
    """Gives up on a server that takes nothing for so many seconds."""
    left = memoryview(data)
    while left and select.select([], [OUTPUT], [], patience)[1]:
        left = left[os.write(OUTPUT, left) :]


class Wire:
    """It never blocks."""

    def __init__(self) -> None:
        self.unsent, self._arrived = bytearray(), bytearray()
        self.streams: dict[int, Stream] = {}

    def send(self, kind: int, number: int, payload: bytes = b"") -> None:
        self.unsent += frame(kind, number, payload)

    def flush(self) -> None:
        try:
            if self.unsent:
                del self.unsent[: os.write(OUTPUT, self.unsent)]
        except BlockingIOError:
            pass

    def calls(self) -> Iterator[tuple[int, bytes]]:
        """Reads once. What is for a stream goes there."""
        arrived = self._arrived
        try:
            chunk = os.read(INPUT, _CHUNK)
        except BlockingIOError:
            return
        if not chunk:
            raise EOFError
        arrived += chunk
        while True:
            while arrived[:1] == BEAT:
                del arrived[0]
            if len(arrived) < _HEADER.size:
                return
            kind, number, length = _HEADER.unpack_from(arrived)
            if len(arrived) < (end := _HEADER.size + length):
                return
            payload = bytes(memoryview(arrived)[_HEADER.size : end])
            del arrived[:end]
            if kind == CALL:
                yield number, payload
            elif stream := self.streams.get(number):
                stream.receive(kind, payload)


class Stream:
    """Joins a stream to what it is read from and written to. It owns both descriptors."""

    def __init__(self, wire: Wire, number: int, source: int | None = None, sink: int | None = None) -> None:
        self._wire, self._number, self.source, self.sink = wire, number, source, sink
        self.credit, self._owed, self.unwritten, self._has_ended = _WINDOW, 0, bytearray(), False
        #: Sees what was read before it is sent, and returns the part to send. At the end it gets nothing.
        self.inspect: Callable[[bytes], bytes] = bytes
        #: Called with the sink, before that is closed at the stream's end.
        self.at_end: Callable[[int], object] = int
        for fd in (source, sink):
            if fd is not None:
                os.set_blocking(fd, False)
        wire.streams[number] = self

    def send(self, data: bytes) -> None:
        self.credit -= len(data)
        self._wire.send(DATA, self._number, data)

    def end(self) -> None:
        self._wire.send(END, self._number)

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == CREDIT:
            self.credit += int.from_bytes(payload, "little")
            return
        self.unwritten += payload
        self._has_ended = kind == END
        self.write()

    def give_credit(self, taken: int) -> None:
        self._owed += taken
        if self._owed >= _WINDOW // 4:
            self._wire.send(CREDIT, self._number, self._owed.to_bytes(4, "little"))
            self._owed = 0

    def write(self) -> None:
        try:
            if self.sink is not None and self.unwritten:
                written = os.write(self.sink, self.unwritten)
                del self.unwritten[:written]
                self.give_credit(written)
            if self.sink is not None and self._has_ended and not self.unwritten:
                self.at_end(self.sink)
                self.shut()
        except BlockingIOError:
            pass
        except OSError:
            self.shut()

    def shut(self) -> None:
        if self.sink is not None:
            os.close(self.sink)
            self.sink, self.unwritten = None, bytearray()
            self._wire.send(SHUT, self._number)

    def read(self) -> int:
        """How many bytes there were."""
        if self.source is None:
            return 0
        try:
            data = os.read(self.source, _CHUNK)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""
        if wanted := self.inspect(data):
            self.send(wanted)
        if not data:
            os.close(self.source)
            self.source = None
            self.end()
        return len(data)

    def drain(self) -> None:
        """Sends what a pipe holds, with or without credit, so that it arrives before what is said next."""
        room = _WINDOW
        while room > 0 and self.credit > -4 * _WINDOW and (length := self.read()):
            room -= length

    def close(self) -> None:
        self.shut()
        if self.source is not None:
            os.close(self.source)
            self.source = None
        self._wire.streams.pop(self._number, None)
