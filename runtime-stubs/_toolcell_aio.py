"""Tool calls from asyncio: all of an event loop's calls share one channel."""

from __future__ import annotations

import asyncio
import itertools
import os
from typing import Any

import _toolcell_channel as channels
from _toolcell_tools import failure_in, request

_numbers = itertools.count()
_open: dict[asyncio.AbstractEventLoop, _Calls] = {}


class _Calls:
    """A loop's calls in flight. It holds a channel only while there are some."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.channel = channels.take()
        self._loop = loop
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._next_turn: asyncio.Handle | None = None

    def send(self, number: int, line: bytes) -> asyncio.Future[Any]:
        reply = self._waiting[number] = self._loop.create_future()
        self.channel.queue([line])
        self._next_turn = self._next_turn or self._loop.call_soon(self._pump)
        return reply

    def _retire(self) -> None:
        if _open.get(self._loop) is self:
            del _open[self._loop]

    def _pump(self) -> None:
        channel, loop = self.channel, self._loop
        if self._next_turn:
            self._next_turn.cancel()
            self._next_turn = None
        if channel.fd is not None:
            loop.remove_reader(channel.fd)
            loop.remove_writer(channel.fd)
        try:
            for reply in channel.pump():
                waiter = self._waiting.pop(reply["id"])
                if not waiter.done():
                    waiter.set_result(reply)
        except Exception as error:
            self._retire()
            channel.close()
            for waiter in self._waiting.values():
                if not waiter.done():
                    waiter.set_exception(error)
            return
        if not self._waiting:
            self._retire()
            channels.give_back(channel)
        elif channel.fd is None:
            self._next_turn = loop.call_later(channel.pause(), self._pump)
        else:
            loop.add_reader(channel.fd, self._pump)
            if channel.is_sending:
                loop.add_writer(channel.fd, self._pump)


async def call(name: str, arguments: dict[str, Any]) -> Any:
    loop, number = asyncio.get_running_loop(), next(_numbers)
    line = request(number, name, arguments)
    if loop not in _open or not channels.is_current(_open[loop].channel):
        # A loop that ended with a cancelled call in flight never gave its channel back.
        for ended in list(_open):
            if ended.is_closed() and (calls := _open.pop(ended, None)):
                calls.channel.close()
        _open[loop] = _Calls(loop)
    reply = await _open[loop].send(number, line)
    if "error" in reply:
        raise failure_in(reply, name)
    return reply["result"]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
