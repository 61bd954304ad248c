"""`Sandbox` and `AsyncSandbox`."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from json.encoder import encode_basestring
from typing import Any, Literal, TypeVar, Union

from toolcell._connection import Connection, Request, UndeliveredError, encode
from toolcell._dispatch import Dispatcher, RunCalls
from toolcell._errors import RefusedError
from toolcell._result import Result
from toolcell._server import Server
from toolcell._tools import Tool

_Path = Union[str, "os.PathLike[str]"]
_Self = TypeVar("_Self", bound="_Base")

_live: weakref.WeakSet[_Link] = weakref.WeakSet()


class _Link:
    """A running server, and what answers its calls."""

    def __init__(self, options: list[str], tools: dict[str, Tool], *, one_at_a_time: bool) -> None:
        specs = encode(
            [{"name": t.name, "description": t.description, "input_schema": t.input_schema} for t in tools.values()]
        )
        self.connection = Connection(Server(options))
        self.dispatcher = Dispatcher(tools, one_at_a_time=one_at_a_time)
        self.is_inherited = False
        self.greeting = Request()
        self.connection.start(b"initialize", b'{"tools":%b}' % specs, self.greeting)
        _live.add(self)

    def close(self) -> None:
        if not self.is_inherited:
            self.connection.close()
            self.dispatcher.close()


def _forget_parents_servers() -> None:
    """A forked child starts servers of its own, and must not keep its parent's alive."""
    for link in list(_live):
        link.is_inherited = True
        link.connection.server.input.close()
        link.connection.server.output.close()
    _live.clear()


os.register_at_fork(after_in_child=_forget_parents_servers)


class _Base:
    def __init__(
        self,
        tools: Iterable[Callable[..., Any] | Tool | str] = (),
        *,
        workspace: _Path | None = None,
        profile: _Path | None = None,
        python: _Path | None = None,
        preload: Iterable[str] = (),
        timeout: float | None = None,
        memory_mb: int | None = None,
        max_concurrency: int | None = None,
        read: _Path | Iterable[_Path] = (),
        write: _Path | Iterable[_Path] = (),
        setenv: Mapping[str, str] | Iterable[str] = (),
        transport: Literal["uds", "tcp", "file"] | None = None,
        isolation: Literal["auto", "namespaces", "landlock", "none"] | None = None,
        audit_log: _Path | None = None,
        state_dir: _Path | None = None,
    ) -> None:
        """`tools` are functions, and the names of built-in tools. The rest are `toolcell run`'s options.

        `python` defaults to the running interpreter. With `max_concurrency=1`, tools are called one
        at a time and always on the same thread.
        """
        self._tools: dict[str, Tool] = {}
        built_ins = []
        for given in _several(tools):
            if isinstance(given, str):
                built_ins.append(given)
                continue
            tool = given if isinstance(given, Tool) else Tool(given)
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"two tools are named {tool.name!r}")
        variables = (
            [f"{name}={value}" for name, value in setenv.items()] if isinstance(setenv, Mapping) else _several(setenv)
        )
        # Absolute, so that a server that is started again finds the same files.
        options: dict[str, Iterable[object]] = {
            "tools": built_ins,
            "preload": _several(preload),
            "setenv": variables,
            "read": map(_absolute, _several(read)),
            "write": map(_absolute, _several(write)),
            "workspace": [_absolute(workspace)],
            "audit-log": [_absolute(audit_log)],
            "state-dir": [_absolute(state_dir)],
            "profile": [profile if profile in ("default", "strict") else _absolute(profile)],
            "python": [_absolute(python) if os.sep in os.fspath(python or "") else python or sys.executable],
            "timeout": [timeout],
            "memory-mb": [memory_mb],
            "max-concurrency": [max_concurrency],
            "transport": [transport],
            "isolation": [isolation],
        }
        self._options = [
            f"--{name}={value}" for name, values in options.items() for value in values if value is not None
        ]
        self._one_at_a_time = max_concurrency == 1
        self._lock = threading.Lock()
        self._is_closed = False
        self._link = self._start()
        self._started()

    def _started(self) -> None:
        """What the constructor does last."""

    def _start(self) -> _Link:
        link = _Link(self._options, self._tools, one_at_a_time=self._one_at_a_time)
        self._finalizer = weakref.finalize(self, link.close)
        return link

    def _current(self, dead: _Link | None = None) -> _Link:
        """The server, which is started again if it has died."""
        link = self._link
        if self._is_closed or link is dead or link.is_inherited or not link.connection.is_open():
            with self._lock:
                if self._is_closed:
                    raise RefusedError("the sandbox is closed")
                if self._link is link:
                    self._finalizer()
                    self._link = self._start()
        return self._link

    def _close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._finalizer()


def _several(given: Any) -> list[Any]:
    """A lone name or path is not a sequence of letters."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _absolute(path: _Path | None) -> str | None:
    return None if path is None else os.path.join(os.getcwd(), os.fspath(path) or os.devnull)


def _execute_params(
    code: str, timeout: float | None, stdin: str, allow: Iterable[str] | None, workspace: _Path | None
) -> bytes:
    if timeout is None and not stdin and allow is None and workspace is None:
        return b'{"code":%b}' % encode_basestring(code).encode("utf-8", "backslashreplace")
    params: dict[str, object] = {"code": code}
    if timeout is not None:
        params["timeout"] = timeout
    if stdin:
        params["stdin"] = stdin
    if allow is not None:
        params["allow"] = _several(allow)
    if workspace is not None:
        params["workspace"] = _absolute(workspace)
    return encode(params)


def _result(fields: dict[str, Any]) -> Result:
    result = Result.__new__(Result)
    result.__dict__ = fields
    return result


def _describe_params(allow: Iterable[str] | None) -> bytes:
    return encode({} if allow is None else {"allow": _several(allow)})


class Sandbox(_Base):
    """Runs scripts, each in a new confined cell. One serves any number of threads."""

    def _started(self) -> None:
        greeting = self._link.greeting
        try:
            with greeting.done:
                greeting.outcome()
        except BaseException:
            self._close()
            raise

    def execute(
        self,
        code: str,
        *,
        timeout: float | None = None,
        stdin: str = "",
        allow: Iterable[str] | None = None,
        workspace: _Path | None = None,
    ) -> Result:
        """Run a script. `allow` narrows the tools, and `workspace` replaces the sandbox's, for this run.

        A script that fails is a result. `ToolcellError` means that toolcell could not run it.
        """
        return _result(self._request(b"execute", _execute_params(code, timeout, stdin, allow, workspace)))

    def tool_definition(self, *, allow: Iterable[str] | None = None) -> dict[str, Any]:
        """`execute_code`, described for a model: its `name`, `description` and `input_schema`."""
        return dict(self._request(b"describe", _describe_params(allow)))

    def close(self) -> None:
        """End the runs in progress, and the server."""
        self._close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._close()

    def _request(self, method: bytes, params: bytes, dead: _Link | None = None) -> Any:
        link = self._current(dead)
        calls = RunCalls(link.dispatcher, link.connection, None)
        try:
            return link.connection.call(method, params, Request(calls))
        except UndeliveredError:
            if dead:
                raise
        finally:
            calls.end()
        return self._request(method, params, link)


class AsyncSandbox(_Base):
    """`Sandbox` for asyncio. Async tools run on the loop that awaits `execute`."""

    async def execute(
        self,
        code: str,
        *,
        timeout: float | None = None,
        stdin: str = "",
        allow: Iterable[str] | None = None,
        workspace: _Path | None = None,
    ) -> Result:
        """As `Sandbox.execute`. Cancelling it ends the run."""
        return _result(await self._request(b"execute", _execute_params(code, timeout, stdin, allow, workspace)))

    async def tool_definition(self, *, allow: Iterable[str] | None = None) -> dict[str, Any]:
        """As `Sandbox.tool_definition`."""
        return dict(await self._request(b"describe", _describe_params(allow)))

    async def close(self) -> None:
        """End the runs in progress, and the server."""
        import asyncio

        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> AsyncSandbox:
        try:
            await self.tool_definition()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def _request(self, method: bytes, params: bytes) -> Any:
        import asyncio

        link, loop = self._current(), asyncio.get_running_loop()
        if not link.connection.server.is_running():
            link = self._current(dead=link)
        calls, done = RunCalls(link.dispatcher, link.connection, loop), asyncio.Event()
        request = Request(calls)

        def wake() -> None:
            # The loop may have closed since it gave up on the request.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(done.set)

        request.on_done = wake
        try:
            link.connection.start(method, params, request)
            await done.wait()
        except BaseException:
            link.connection.cancel(request)
            raise
        finally:
            calls.end()
        link.greeting.outcome()
        return request.outcome()
