"""Runs the caller's tools for a script, and sends their results back."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Union

from toolcell._connection import Connection, encode
from toolcell._tools import Tool

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

#: Takes a tool's name and arguments, and `reasons` if it has such a parameter.
#: True or "once" lets the call through, and "session" also later ones with the same reasons.
Approve = Callable[..., Union[bool, str, Awaitable[Union[bool, str]]]]

_NEVER_AWAITABLE = {type(None), bool, int, float, str, list, dict}


_trace_id: contextvars.ContextVar[str | None] = contextvars.ContextVar("trace_id", default=None)


def current_trace_id() -> str | None:
    """Inside a tool, the trace id of the run that called it."""
    return _trace_id.get()


class Dispatcher:
    """What a sandbox's runs share: its tools, and the threads that some of them need."""

    def __init__(self, tools: dict[str, Tool], approve: Approve | None, *, one_at_a_time: bool) -> None:
        self.tools, self.approve = tools, approve
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        #: If set, calls from all runs take turns on one thread, as a SQLite connection needs.
        self.turns: queue.SimpleQueue[Callable[[], None] | None] | None = None
        if one_at_a_time:
            self.turns = queue.SimpleQueue()
            threading.Thread(target=_take_turns, args=(self.turns,), name="toolcell-tools", daemon=True).start()

    def loop(self) -> asyncio.AbstractEventLoop:
        """Where async tools run when the caller has no event loop."""
        import asyncio

        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run_then_close, args=(self._loop,), name="toolcell-loop", daemon=True).start()
            return self._loop

    def close(self) -> None:
        if self.turns:
            self.turns.put(None)
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)


def _take_turns(turns: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while turn := turns.get():
        turn()


def _run_then_close(loop: asyncio.AbstractEventLoop) -> None:
    import asyncio

    asyncio.set_event_loop(loop)
    loop.run_forever()
    left = asyncio.all_tasks(loop)
    for task in left:
        task.cancel()
    loop.run_until_complete(asyncio.gather(*left, return_exceptions=True))
    loop.close()


class RunCalls:
    """Answers one run's calls. Tools see the context variables of the code that started the run."""

    __slots__ = ("_awaited", "_connection", "_context", "_dispatcher", "_has_ended", "_loop")

    def __init__(self, dispatcher: Dispatcher, connection: Connection, loop: asyncio.AbstractEventLoop | None) -> None:
        self._dispatcher, self._connection, self._loop = dispatcher, connection, loop
        self._context = contextvars.copy_context()
        self._awaited: set[Future[None]] = set()
        self._has_ended = False

    def __call__(self, call: dict[str, Any]) -> None:
        if self._dispatcher.turns:
            self._dispatcher.turns.put(functools.partial(self._context.copy().run, self._answer, call))
        else:
            self._context.copy().run(self._answer, call)

    def end(self) -> None:
        """Cancels the async calls that are left. A plain function cannot be stopped, and runs on."""
        self._has_ended = True
        for future in list(self._awaited):
            future.cancel()

    def _answer(self, call: dict[str, Any]) -> None:
        if self._has_ended:
            return
        number, params = call["id"], call["params"]
        _trace_id.set(params["trace_id"])
        try:
            if call["method"] == "tool.call":
                result = self._dispatcher.tools[params["name"]](params["arguments"])
            else:
                result = self._dispatcher.approve and _ask(self._dispatcher.approve, params)
            if type(result) not in _NEVER_AWAITABLE and inspect.isawaitable(result):
                self._answer_when_ready(number, result)
                return
            line = _success(number, result)
        except BaseException as error:
            line = _failure(number, error)
        self._connection.post(line, from_worker=not self._dispatcher.turns)

    def _answer_when_ready(self, number: int, result: Awaitable[Any]) -> None:
        import asyncio
        from concurrent.futures import CancelledError

        async def answer() -> None:
            try:
                line = _success(number, await result)
            except BaseException as error:
                line = _failure(number, error)
            self._connection.post(line)

        future = asyncio.run_coroutine_threadsafe(answer(), self._loop or self._dispatcher.loop())
        self._awaited.add(future)
        future.add_done_callback(self._awaited.discard)
        if self._has_ended:
            future.cancel()
        if self._dispatcher.turns:
            with contextlib.suppress(CancelledError):
                future.result()


def _ask(approve: Approve, params: dict[str, Any]) -> object:
    wants_reasons = "reasons" in inspect.signature(approve).parameters
    return approve(params["name"], params["arguments"], **({"reasons": params["reasons"]} if wants_reasons else {}))


def _success(number: int, result: object) -> bytes:
    try:
        try:
            encoded = encode(result)
        except TypeError:
            # Only now, so that plain JSON pays nothing for the other types.
            from toolcell._values import json_form

            encoded = encode(json_form(result))
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"the tool's result is not JSON: {error}") from None
    return b'{"jsonrpc":"2.0","id":%d,"result":%b}\n' % (number, encoded)


def _failure(number: int, error: BaseException) -> bytes:
    try:
        message = f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()
    except Exception:
        message = type(error).__name__
    return b'{"jsonrpc":"2.0","id":%d,"error":{"code":-32000,"message":%b}}\n' % (number, encode(message))
