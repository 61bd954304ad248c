"""JSON-RPC with one server, for many threads at once.

Handing a message from one thread to another costs as much as a whole run, so there is no fixed
reader. A thread that waits for a reply reads for itself if nobody else is reading. Tool calls go to
workers, and a worker that takes up a task first makes sure that another is awake for what is left:
so slow tools overlap, while one worker runs a whole burst of quick ones.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from toolcell._errors import (
    BusyError,
    ConnectionLostError,
    RefusedError,
    SessionEndedError,
    ToolcellError,
    ToolDenied,
    ToolError,
)
from toolcell._platform import HAS_SIGNALS, WHOLE_WRITE_BYTES

if TYPE_CHECKING:
    from toolcell._remote import Remote
    from toolcell._server import Server

_CHUNK_BYTES = 1 << 16
# A tool whose last call took less than this is run without waking another worker to read meanwhile.
_QUICK_SECONDS = 0.0002
# If it is slow after all, other messages wait this long.
_STANDBY_SECONDS = 0.005
# After this many reads a run is making call after call, and workers had better read for themselves.
_READS_BY_CALLER = 4
# How often a caller is asked whether its run should stop.
_WATCH_SECONDS = 0.02
# A write that takes longer than this is to a server that has hung.
_WRITE_PATIENCE_SECONDS = 5
_CANCEL = b'{"jsonrpc":"2.0","method":"cancel","params":{"request":%d}}\n'
_TYPICAL_REPLY = '{"id":1,"result":{"output":"1\\n","value":null,"duration_seconds":0.1,"artifacts":[]}}'
_REFUSALS = {
    "busy": BusyError,
    "gone": SessionEndedError,
    "not_found": SessionEndedError,
    "denied": ToolDenied,
    "tool_failed": ToolError,
}
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_decode = json.JSONDecoder().raw_decode


def encode(value: object) -> bytes:
    # A lone surrogate can only be inside a string, where this writes its JSON escape.
    return _encode(value).encode("utf-8", "backslashreplace")


class UndeliveredError(RefusedError):
    """The server had ended before the request was sent."""


class Request:
    """A request that awaits its reply."""

    __slots__ = ("done", "error", "id", "on_call", "on_done", "on_event", "result", "was_delivered")

    def __init__(self, on_call: Callable[[dict[str, Any]], None] | None = None) -> None:
        self.id = 0
        #: Called on a worker with each `tool.call` and `tool.approve` that the request causes.
        self.on_call = on_call
        #: Called on any thread, once it has a result or an error.
        self.on_done: Callable[[], object] | None = None
        #: Called by whoever is reading, so it must not wait.
        self.on_event: Callable[[dict[str, Any]], object] | None = None
        self.was_delivered = True
        self.result: Any = None
        self.error: ToolcellError | None = None
        self.done = threading.Lock()
        self.done.acquire()

    def outcome(self) -> Any:
        if self.error:
            raise self.error if self.was_delivered else UndeliveredError(str(self.error))
        return self.result


class Connection:
    def __init__(self, server: Server | Remote) -> None:
        self.server = server
        self._ids = itertools.count(1)
        self._write_lock = threading.Lock()
        self._is_closing = False
        # Only the reader uses these three.
        self._chunks: list[bytes] = []
        self._replies: deque[dict[str, Any]] = deque()
        self._has_answered = False
        # The lock guards all that follows.
        self._lock = threading.Lock()
        self._pending: dict[int, Request] = {}
        self._calls: deque[dict[str, Any]] = deque()
        self._outbox: list[bytes] = []
        self._parked: list[threading.Lock] = []
        self._reader: object = None
        self._standby: object = None
        self._quick_tools: set[str] = set()
        self._is_flushing = self._is_waking = self._wants_standby = False
        self._lost: ToolcellError | None = None

    def is_open(self) -> bool:
        return self._lost is None

    def call(self, method: bytes, params: bytes, request: Request) -> Any:
        """Sends a request and waits for its result. An exception such as Ctrl-C's cancels it."""
        # Without signals Ctrl-C is noticed only between waits, so they must be short.
        if not HAS_SIGNALS and not self._is_closing and threading.current_thread() is threading.main_thread():
            return self.call_watched(method, params, request, None, lambda: False)
        try:
            self._send(method, params, request, will_read=True)
            # After a pause the parser has left the processor's caches. This fetches it back while the script runs.
            _parse(_TYPICAL_REPLY)
            for _ in range(_READS_BY_CALLER):
                if self._reader is not request or request.id not in self._pending:
                    break
                self._read()
            self._stop_reading(request)
            request.done.acquire()
        except BaseException:
            self._stop_reading(request)
            self.cancel(request)
            raise
        return request.outcome()

    def call_watched(
        self,
        method: bytes,
        params: bytes,
        request: Request,
        on_event: Callable[[dict[str, Any]], object] | None,
        should_stop: Callable[[], bool] | None,
    ) -> Any:
        """As `call`. Both functions are called on the caller's own thread, where one that raises cancels the run."""
        events: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        request.on_event, request.on_done = events.put, functools.partial(events.put, None)
        try:
            self._send(method, params, request, will_read=True)
            # A short run's reply is read here, which spares handing it from one thread to another.
            _parse(_TYPICAL_REPLY)
            if self._reader is request and self.server.has_output(_WATCH_SECONDS):
                self._read()
            self._stop_reading(request)
            while True:
                try:
                    event = events.get(timeout=_WATCH_SECONDS if should_stop else None)
                except queue.Empty:
                    event = {}
                if event is None:
                    break
                if event and on_event:
                    on_event(event)
                if should_stop and should_stop():
                    should_stop = None
                    self._interrupt(request)
        except BaseException:
            self._stop_reading(request)
            self.cancel(request)
            raise
        return request.outcome()

    def start(self, method: bytes, params: bytes, request: Request) -> None:
        """Sends a request without waiting for anything."""
        self._send(method, params, request, will_read=False)

    def cancel(self, request: Request) -> None:
        request.on_call = request.on_event = None
        self._interrupt(request)

    def _interrupt(self, request: Request) -> None:
        if request.id in self._pending:
            self.post(_CANCEL % request.id)

    def post(self, line: bytes, *, from_worker: bool = False) -> None:
        """Queues a line. A worker will come to it by itself, so it wakes no other."""
        with self._lock:
            self._outbox.append(line)
            if not from_worker:
                self._wake_if_needed()

    def close(self) -> None:
        # From here a caller reads for itself, since no worker can start while the interpreter exits.
        self._is_closing = True
        if not HAS_SIGNALS:
            self._hang_up()
        self.server.stop()
        # Someone has to read the last replies and the end, even if no request is waiting.
        with contextlib.suppress(ToolcellError):
            self.call(b"describe", b"{}", Request())

    def _hang_up(self) -> None:
        """The end of its input alone would have the server finish its runs."""
        if self._write_lock.acquire(timeout=_WRITE_PATIENCE_SECONDS):
            try:
                if pending := list(self._pending):
                    self.server.write(b"".join(_CANCEL % number for number in pending))
                self.server.end_input()
            finally:
                self._write_lock.release()

    def _send(self, method: bytes, params: bytes, request: Request, *, will_read: bool) -> None:
        request.id = next(self._ids)
        line = b'{"jsonrpc":"2.0","id":%d,"method":"%b","params":%b}\n' % (request.id, method, params)
        # A short line is written whole or not at all, so Ctrl-C cannot leave half of one.
        writes_itself = will_read and len(line) <= WHOLE_WRITE_BYTES
        request.was_delivered = writes_itself or self.server.is_running()
        with self._lock:
            if self._lost:
                raise UndeliveredError(str(self._lost))
            self._pending[request.id] = request
            if will_read and self._reader is None:
                self._reader = request
            if not writes_itself:
                self._outbox.append(line)
            self._wake_if_needed()
        if writes_itself and not self._write(line):
            request.was_delivered = False

    def _write(self, data: bytes) -> bool:
        with self._write_lock:
            # If it fails, the reader finds the end too, and says why.
            return not self._lost and self.server.write(data)

    def _stop_reading(self, reader: object) -> None:
        with self._lock:
            if self._reader is reader:
                self._reader = None
                self._wake_if_needed()

    def _read(self) -> None:
        """Reads once, and hands on each message that is then complete."""
        chunks = self._chunks
        # Ctrl-C may have left the last reader's work half done.
        if not self._replies and (not chunks or (chunks[-1] and b"\n" not in chunks[-1])):
            # In one step, so that Ctrl-C cannot come between reading the bytes and keeping them.
            chunks.extend(map(self.server.read, (_CHUNK_BYTES,)))
        if chunks and not chunks[-1]:
            self._end()
        elif chunks and b"\n" in chunks[-1]:
            last, end, rest = chunks[-1].rpartition(b"\n")
            messages = _parse(b"".join((*chunks[:-1], last, end)).decode())
            with self._lock:
                self._calls.extend([message for message in messages if "method" in message and "id" in message])
                self._replies.extend([message for message in messages if not ("method" in message and "id" in message)])
                chunks[:] = [rest] if rest else []
                if self._calls and isinstance(self._reader, Request):
                    self._wake_if_needed()
        while self._replies:
            self._resolve(self._replies[0])
            self._replies.popleft()

    def _resolve(self, reply: dict[str, Any]) -> None:
        self._has_answered = True
        if "id" not in reply:
            request = self._pending.get(reply["params"].pop("request", 0))
            if request and (on_event := request.on_event):
                on_event(reply["params"])
        elif request := self._pending.pop(reply["id"], None):
            request.result, error = reply.get("result"), reply.get("error")
            _finish(request, error and _REFUSALS.get(error["data"]["kind"], RefusedError)(error["message"]))

    def _end(self) -> None:
        self.server.stop()
        lost = (ConnectionLostError if self._has_answered else RefusedError)(self.server.last_words())
        with self._lock:
            self._lost, pending, self._pending = lost, self._pending, {}
            self._calls.clear()
            while self._parked:
                self._parked.pop().release()
        with self._write_lock:
            self.server.let_go()
        for request in pending.values():
            _finish(request, type(lost)(str(lost)))

    def _wake_if_needed(self, *, back_soon: bool = False) -> None:
        """A worker that will be `back_soon` leaves the reading undone, if one stands by in case it is not."""
        needs_reader = self._pending and self._reader is None and not (back_soon and self._standby)
        has_work = self._calls or (self._outbox and not self._is_flushing) or needs_reader
        if has_work and not self._is_waking and not self._lost:
            if self._parked:
                self._parked.pop().release()
            else:
                threading.Thread(target=self._work, name="toolcell", daemon=True).start()
            self._is_waking = True

    def _work(self) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        was_woken = True
        while True:
            call, outgoing, parks = None, None, False
            with self._lock:
                if self._lost:
                    return
                if was_woken:
                    self._is_waking = was_woken = False
                if self._reader is alarm:
                    self._reader = None
                if self._standby is alarm:
                    self._standby = None
                back_soon = False
                if self._calls:
                    call = self._calls.popleft()
                    back_soon = self._wants_standby = call["params"]["name"] in self._quick_tools
                elif self._outbox and not self._is_flushing:
                    outgoing, self._outbox, self._is_flushing, back_soon = self._outbox, [], True, True
                elif self._pending and self._reader is None:
                    self._reader = alarm
                else:
                    parks = True
                    self._parked.append(alarm)
                    if self._wants_standby and not self._standby:
                        self._standby, self._wants_standby = alarm, False
                self._wake_if_needed(back_soon=back_soon)
            if call:
                self._serve(call)
            elif outgoing:
                self._write(b"".join(outgoing))
                self._is_flushing = False
            elif parks:
                was_woken = self._park(alarm)
            else:
                self._read()

    def _park(self, alarm: threading.Lock) -> bool:
        """Whether it was woken, as opposed to a standby's time running out."""
        if alarm.acquire(timeout=_STANDBY_SECONDS if self._standby is alarm else -1):
            return True
        with self._lock:
            if alarm in self._parked:
                self._parked.remove(alarm)
                return False
        return alarm.acquire()

    def _serve(self, call: dict[str, Any]) -> None:
        params = call["params"]
        request = self._pending.get(params["request"])
        # Otherwise its run is over, and the server has forgotten the call.
        if request and (on_call := request.on_call):
            started = time.perf_counter()
            on_call(call)
            is_quick = call["method"] == "tool.call" and time.perf_counter() - started < _QUICK_SECONDS
            (self._quick_tools.add if is_quick else self._quick_tools.discard)(params["name"])


def _finish(request: Request, error: ToolcellError | None) -> None:
    request.error = error
    request.done.release()
    if request.on_done:
        request.on_done()


def _parse(lines: str) -> list[dict[str, Any]]:
    messages, start = [], 0
    while start < len(lines):
        try:
            message, end = _decode(lines, start)
        except ValueError:
            # Python refuses to read an integer of several thousand digits at once.
            message, end = json.JSONDecoder(parse_int=_long_integer).raw_decode(lines, start)
        messages.append(message)
        start = end + 1
    return messages


def _long_integer(digits: str) -> int:
    if len(digits) < 600:
        return int(digits)
    if digits.startswith("-"):
        return -_long_integer(digits[1:])
    half = len(digits) // 2
    return _long_integer(digits[:-half]) * int(10**half) + _long_integer(digits[-half:])
