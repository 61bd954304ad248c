"""Tool calls, sleep and asyncio, which all wait in the host. There they can be interrupted."""

from __future__ import annotations

import asyncio
import itertools
import operator
import time
import weakref
from collections.abc import Callable
from typing import Any

import _toolcell_channel as channels
import _toolcell_runner as runner
import wit_world as host

_FOR_EVER = 1e9
_numbers = itertools.count(1000)
_channels: weakref.WeakValueDictionary[int, HostChannel] = weakref.WeakValueDictionary()


def _wait(seconds: float, for_reply: bool) -> None:
    if not host.wait(min(seconds, _FOR_EVER), for_reply):
        raise runner.OutOfTime


def _sort_replies() -> None:
    for number, line in host.take():
        if channel := _channels.get(number):
            channel.arrived.append(line)


class HostChannel(channels.Channel):
    """Its `fd` is only a number, for the event loop here."""

    fd: int

    def __init__(self) -> None:
        self.fd, self.arrived, self._outgoing = next(_numbers), list[bytes](), list[bytes]()
        _channels[self.fd] = self

    def queue(self, lines: list[bytes]) -> None:
        self._outgoing[:0] = reversed(lines)

    def pump(self) -> list[Any]:
        _sort_replies()
        while self._outgoing and host.post(self.token.encode(), self.fd, self._outgoing[-1]):
            self._outgoing.pop()
        self.is_sending = bool(self._outgoing)
        arrived, self.arrived = self.arrived, []
        return [channels.decode(line.decode()) for line in arrived]

    def wait(self) -> None:
        _wait(0.01 if self.is_sending else _FOR_EVER, for_reply=True)

    def exchange(self, line: bytes) -> Any:
        if (reply := host.call(self.token.encode(), line)) is None:
            raise runner.OutOfTime
        return channels.decode(reply.decode())


class Loop(asyncio.BaseEventLoop):
    """It is its own selector, and watches only channels."""

    def __init__(self) -> None:
        super().__init__()
        self._selector = self
        self._readers: dict[int, Callable[[], object]] = {}

    def add_reader(self, fd: Any, callback: Any, *args: Any) -> None:  # type: ignore[override]
        if fd not in _channels:
            raise NotImplementedError("watching a descriptor needs --runtime native")
        self._readers[fd] = lambda: callback(*args)

    def remove_reader(self, fd: Any) -> bool:
        return self._readers.pop(fd, None) is not None

    def add_writer(self, fd: Any, callback: Any, *args: Any) -> None:  # type: ignore[override]
        """`select` sees that the channel is sending."""

    def remove_writer(self, fd: Any) -> bool:
        return False

    def select(self, timeout: float | None) -> list[int]:
        watched = [_channels[fd] for fd in self._readers]
        seconds = min(
            _FOR_EVER if timeout is None else timeout, *(0.01 for one in watched if one.is_sending), _FOR_EVER
        )
        if seconds > 0 and not any(channel.arrived for channel in watched):
            _wait(seconds, for_reply=True)
        _sort_replies()
        return [channel.fd for channel in watched if channel.arrived or channel.is_sending]

    def _process_events(self, ready: list[int]) -> None:
        for fd in ready:
            self.call_soon(self._readers[fd])

    def _write_to_self(self) -> None:
        """There is no other thread to wake it."""

    async def _make_subprocess_transport(self, *args: object, **options: object) -> None:
        raise OSError("starting a process needs --runtime native")

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        """That would take a thread."""


def sleep(seconds: float, /) -> None:
    if not (seconds if isinstance(seconds, float) else operator.index(seconds)) >= 0:
        raise ValueError("sleep length must be non-negative")
    _wait(float(seconds), for_reply=False)


def install() -> None:
    vars(channels)["open_channel"] = HostChannel
    vars(time).update(sleep=sleep, process_time=lambda: host.usage()[0])
    vars(asyncio)["EventLoop"] = vars(asyncio)["SelectorEventLoop"] = Loop
    vars(asyncio.unix_events)["_DefaultEventLoopPolicy"]._loop_factory = Loop
