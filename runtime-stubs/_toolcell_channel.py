"""Carries tool calls from a script to the broker, over a socket or through files.

A channel has one user at a time. Each thread, event loop and process takes its own, so no lock is
needed and nobody can read another's reply.
"""

from __future__ import annotations

import _socket
import errno
import json
import os
import select
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CHUNK = 1 << 16
_DO_NOT_WAIT = getattr(_socket, "MSG_DONTWAIT", 0)
_MAX_SOCKET_PATH = 107
# Enough to keep the broker busy, and well below what it accepts in the folder.
_FILES_IN_FLIGHT = 128

_address = _token = ""
_idle: list[Channel] = []


class Channel:
    """Sends request lines and returns their replies, in any order, without blocking."""

    #: A descriptor to wait on, or None if the channel has to be asked again after `pause()`.
    fd: int | None = None
    is_sending = False
    token = ""

    def queue(self, lines: list[bytes]) -> None:
        raise NotImplementedError

    def pump(self) -> list[Any]:
        raise NotImplementedError

    def pause(self) -> float:
        return 0

    def close(self) -> None:
        pass

    def abandon(self) -> None:
        pass

    def wait(self) -> None:
        if self.fd is None:
            time.sleep(self.pause())
        else:
            poll = select.poll()
            poll.register(self.fd, select.POLLIN | (select.POLLOUT if self.is_sending else 0))
            poll.poll()

    def exchange(self, line: bytes) -> Any:
        self.queue([line])
        while not (replies := self.pump()):
            self.wait()
        return replies[0]


class _SocketChannel(Channel):
    def __init__(self, family: int, address: str | tuple[str, int]) -> None:
        self._socket = _socket.socket(family)
        self._socket.settimeout(None)
        self._socket.connect(address)
        if family == _socket.AF_INET:
            self._socket.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        self._socket.sendall(_token.encode() + b"\n")
        self._outgoing = bytearray()
        self._incoming = bytearray()
        self._watch()

    def _watch(self) -> None:
        self.fd = self._socket.fileno()
        self._reply = select.poll()
        self._reply.register(self.fd, select.POLLIN)

    def queue(self, lines: list[bytes]) -> None:
        self._outgoing += b"".join(lines)
        self.is_sending = True

    def pump(self) -> list[Any]:
        if self._outgoing:
            try:  # noqa: SIM105
                del self._outgoing[: self._socket.send(self._outgoing, _DO_NOT_WAIT)]
            except BlockingIOError:
                pass
        self.is_sending = bool(self._outgoing)
        try:
            chunk = self._receive(_DO_NOT_WAIT)
        except BlockingIOError:
            return []
        complete, newline, rest = chunk.rpartition(b"\n")
        self._incoming += complete
        lines = self._incoming
        if not newline:
            self._incoming += rest
            return []
        self._incoming = bytearray(rest)
        replies: list[Any] = decode("[" + lines.decode().replace("\n", ",") + "]")
        return replies

    def exchange(self, line: bytes) -> Any:
        self._socket.sendall(line)
        # A thread that waits in `recv` is also woken, for nothing, when its request is read.
        self._reply.poll()
        chunks = [self._receive(0)]
        while not chunks[-1].endswith(b"\n"):
            chunks.append(self._receive(0))
        return decode(b"".join(chunks).decode())

    def _receive(self, flags: int) -> bytes:
        chunk = self._socket.recv(_CHUNK, flags)
        if not chunk:
            raise ConnectionError("toolcell closed the channel for tool calls")
        return chunk

    def abandon(self) -> None:
        self._socket.detach()

    def close(self) -> None:
        try:  # noqa: SIM105
            self._socket.close()
        except OSError:
            pass  # The script closed it.


class _WindowsChannel(_SocketChannel):
    """Windows has no `poll`, and its event loop watches no descriptor."""

    exchange = Channel.exchange

    def _watch(self) -> None:
        self._socket.setblocking(False)

    def pause(self) -> float:
        return 0.001

    def wait(self) -> None:
        select.select([self._socket], [self._socket] * self.is_sending, [])


class _FileChannel(Channel):
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._prefix = os.urandom(8).hex()
        self._sent = 0
        self._outgoing: list[bytes] = []
        self._awaited: set[str] = set()
        self._pause = 0.0

    def queue(self, lines: list[bytes]) -> None:
        self._outgoing[:0] = reversed(lines)

    def pump(self) -> list[Any]:
        while self._outgoing and len(self._awaited) < _FILES_IN_FLIGHT:
            self._sent += 1
            name = f"{self._prefix}-{self._sent:012d}"
            with open(f"{self._folder}/{name}.tmp", "xb") as request:
                request.write(_token.encode() + b"\n" + self._outgoing.pop())
            os.rename(f"{self._folder}/{name}.tmp", f"{self._folder}/{name}.req")
            self._awaited.add(f"{name}.res")
            self._pause = 0
        replies = []
        for name in self._awaited.intersection(os.listdir(self._folder)):
            with open(f"{self._folder}/{name}", "rb") as reply:
                line = reply.read().decode()
            os.unlink(f"{self._folder}/{name}")
            if not line:
                raise OSError(errno.ENOSPC, "the scratch space has no room for a tool's result")
            replies.append(decode(line))
            self._awaited.remove(name)
            self._pause = 0
        return replies

    def pause(self) -> float:
        self._pause = min(self._pause * 1.2 + 0.00002, 0.005)
        return self._pause


decode = json.JSONDecoder().decode


def adopt_environment() -> None:
    """Notes the cell's address, so that a script is free to change its environment."""
    global _address, _token
    _address, _token = os.environ.get("TOOLCELL_RPC", ""), os.environ.get("TOOLCELL_RPC_TOKEN", "")


def change_token(token: str) -> None:
    global _token
    if token != _token:
        os.environ["TOOLCELL_RPC_TOKEN"] = _token = token
        close_idle()


def take() -> Channel:
    try:
        return _idle.pop()
    except IndexError:
        channel = open_channel()
        channel.token = _token
        return channel


def is_current(channel: Channel) -> bool:
    return channel.token == _token


def open_channel() -> Channel:
    transport, _, place = _address.partition(":")
    if transport == "file":
        return _FileChannel(place)
    if transport == "tcp":
        return (_WindowsChannel if os.name == "nt" else _SocketChannel)(_socket.AF_INET, ("127.0.0.1", int(place)))
    if transport != "uds":
        raise RuntimeError("tools can be called only inside a toolcell run, with TOOLCELL_RPC in the environment")
    if len(os.fsencode(place)) <= _MAX_SOCKET_PATH:
        return _SocketChannel(_socket.AF_UNIX, place)
    file = os.open(place, os.O_PATH)
    try:
        return _SocketChannel(_socket.AF_UNIX, f"/proc/self/fd/{file}")
    finally:
        os.close(file)


def give_back(channel: Channel) -> None:
    """Returns a channel on which no reply is outstanding."""
    if channel.token == _token:
        _idle.append(channel)
    else:
        channel.close()


def abandon_idle() -> None:
    """Leaves no socket object to finalise at a run's end, and wakes no server by closing one."""
    while _idle:
        _idle.pop().abandon()


def close_idle() -> None:
    while _idle:
        _idle.pop().close()


adopt_environment()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=close_idle)
