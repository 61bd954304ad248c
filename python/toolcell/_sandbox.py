"""`Sandbox` and `AsyncSandbox`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from toolcell._connection import Connection, Request, UndeliveredError
from toolcell._direct import Commands, call_params, result_of_call
from toolcell._dispatch import Approve, Dispatcher, RunCalls
from toolcell._errors import RefusedError
from toolcell._formats import Format, in_format
from toolcell._params import Files, Path, absolute, params, run_params, several
from toolcell._result import Result, result_of
from toolcell._server import Server
from toolcell._session import Opening, Session
from toolcell._tools import Tool

if TYPE_CHECKING:
    import ssl

    from toolcell._remote import Remote

#: Takes each event of a run, in order, before its result is returned.
OnEvent = Callable[[dict[str, Any]], object]
_Self = TypeVar("_Self", bound="_Base")

_CONTAINERS = ("docker://", "podman://", "apptainer://", "singularity://")

_live: weakref.WeakSet[_Link] = weakref.WeakSet()


class _Link:
    """A running server, and what answers its calls."""

    def __init__(self, server: Server | Remote, dispatcher: Dispatcher, terms: dict[str, Any]) -> None:
        self.connection, self.dispatcher = Connection(server), dispatcher
        self.is_inherited = False
        self.greeting = Request()
        specs = [tool.spec() for tool in dispatcher.tools.values()]
        asked = params(tools=specs, approvals=dispatcher.approve is not None, **terms)
        self.connection.start(b"initialize", asked, self.greeting)
        _live.add(self)

    def close(self) -> None:
        if not self.is_inherited:
            self.connection.close()
            self.dispatcher.close()


def _forget_parents_servers() -> None:
    """A forked child starts servers of its own, and must not keep its parent's alive."""
    for link in list(_live):
        link.is_inherited = True
        link.connection.server.let_go()
    _live.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_servers)


def _far_path(path: Path | None) -> str | None:
    return None if path is None else os.fspath(path)


class _Base:
    def __init__(
        self,
        tools: Iterable[Callable[..., Any] | Tool | str] = (),
        *,
        workspace: Path | None = None,
        mcp_config: Path | None = None,
        profile: Path | None = None,
        python: Path | None = None,
        preload: Iterable[str] = (),
        timeout: float | None = None,
        memory_mb: int | None = None,
        max_concurrency: int | None = None,
        max_tool_calls: int | None = None,
        read: Path | Iterable[Path] = (),
        write: Path | Iterable[Path] = (),
        hide: Path | Iterable[Path] = (),
        setenv: Mapping[str, str] | Iterable[str] = (),
        allow_host: str | Iterable[str] = (),
        transport: Literal["uds", "tcp", "file"] | None = None,
        runtime: Literal["native", "wasm"] | None = None,
        isolation: Literal["auto", "namespaces", "landlock", "remote", "none"] | None = None,
        env: str | None = None,
        env_options: str | Iterable[str] = (),
        env_idle: float | None = None,
        audit_log: Path | None = None,
        state_dir: Path | None = None,
        max_sessions: int | None = None,
        session_idle: float | None = None,
        approve: Approve | None = None,
        source: str | None = None,
        url: str | None = None,
        token: str | None = None,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        """`tools` are functions, and the names of built-in tools. The rest are `toolcell serve`'s options.

        `python` defaults to the running interpreter, or with `env` to the `python3` there.
        With `max_concurrency=1`, tools are called one
        at a time and always on the same thread. `approve(name, arguments)` decides the calls that need approval.

        With `url` the scripts run on that server, whose own options hold. `token` defaults to `TOOLCELL_TOKEN`.
        """
        self._tools: dict[str, Tool] = {}
        built_ins = []
        for given in several(tools):
            if isinstance(given, str):
                built_ins.append(given)
                continue
            tool = given if isinstance(given, Tool) else Tool(given)
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"two tools are named {tool.name!r}")
        variables = (
            [f"{name}={value}" for name, value in setenv.items()] if isinstance(setenv, Mapping) else several(setenv)
        )
        is_local = env is None or env.strip() == "local"
        shares_files = is_local or str(env).strip().lower().startswith(_CONTAINERS)
        # Absolute, so that a server that is started again finds the same files.
        place = self._place = absolute if shares_files else _far_path
        options: dict[str, Iterable[object]] = {
            "tools": built_ins,
            "preload": several(preload),
            "setenv": variables,
            "read": map(place, several(read)),
            "write": map(place, several(write)),
            "hide": map(place, several(hide)),
            "allow-host": several(allow_host),
            "max-tool-calls": [max_tool_calls],
            "workspace": [place(workspace)],
            "mcp-config": [absolute(mcp_config)],
            "audit-log": [absolute(audit_log)],
            "state-dir": [absolute(state_dir)],
            "profile": [profile if profile in ("default", "strict", "hermes") else absolute(profile)],
            "python": [absolute(python) if is_local and os.path.dirname(python or "") else python],
            "timeout": [timeout],
            "memory-mb": [memory_mb],
            "max-concurrency": [max_concurrency],
            "transport": [transport],
            "runtime": [runtime],
            "isolation": [isolation],
            "env": [env],
            "env-option": several(env_options),
            "env-idle": [env_idle],
            "max-sessions": [max_sessions],
            "session-idle": [session_idle],
        }
        flags = [(name, value) for name, values in options.items() for value in values if value is not None]
        self._reach: Callable[[], Server | Remote]
        self._terms: dict[str, Any] = {"source": source}
        if url is None:
            flags += [] if python and is_local else [("python" if is_local else "host-python", sys.executable)]
            self._reach = functools.partial(Server, [f"--{name}={value}" for name, value in flags])
        else:
            from toolcell._remote import Remote

            own = [("max-concurrency", 1), ("timeout", timeout), *(("tools", name) for name in built_ins)]
            if theirs := [name for name, value in flags if (name, value) not in own]:
                raise ValueError(f"{theirs[0].replace('-', '_')} is the server's to choose, and cannot go with url")
            self._reach = functools.partial(Remote, url, token or os.environ.get("TOOLCELL_TOKEN", ""), ssl_context)
            self._terms.update(timeout=timeout, built_ins=built_ins or None)
        self._approve, self._one_at_a_time = approve, max_concurrency == 1
        self._lock = threading.Lock()
        self._is_closed = False
        self._link = self._start()
        self._started()

    def _started(self) -> None:
        """What the constructor does last."""

    def _start(self) -> _Link:
        link = _Link(
            self._reach(), Dispatcher(self._tools, self._approve, one_at_a_time=self._one_at_a_time), self._terms
        )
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

    def _is_connected(self) -> bool:
        link = self._link
        return not (self._is_closed or link.is_inherited) and link.connection.server.is_running()

    def _close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._finalizer()


class Sandbox(_Base, Commands[dict[str, Any]]):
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
        workspace: Path | None = None,
        files: Files | None = None,
        memory_mb: int | None = None,
        on_event: OnEvent | None = None,
        trace_id: str | None = None,
    ) -> Result:
        """Run a script. `allow` narrows the tools, and `workspace` replaces the sandbox's, for this run.

        `files` are written to the workspace first. `on_event` gets its output and tool calls as they happen.
        A script that fails is a result. `ToolcellError` means that toolcell could not run it.
        """
        asked = run_params(
            code,
            timeout,
            stdin,
            on_event,
            allow=allow,
            workspace=self._place(workspace),
            files=files,
            memory_mb=memory_mb,
            trace_id=trace_id,
        )
        return result_of(self._request(b"execute", asked, on_event))

    def call(self, name: str, arguments: Mapping[str, Any] | None = None) -> Any:
        """Call a granted tool in a new cell. Shell state and background processes need a session."""
        return result_of_call(self._request(b"call", call_params(name, arguments)))

    def session(
        self,
        *,
        allow: Iterable[str] | None = None,
        workspace: Path | None = None,
        files: Files | None = None,
        checkpoints: bool = True,
        idle_timeout: float | None = None,
    ) -> Session:
        """Open a session, whose variables last from one run to the next."""
        asked = params(
            allow=allow,
            workspace=self._place(workspace),
            files=files,
            checkpoints=checkpoints,
            idle_timeout=idle_timeout,
        )
        return Session(self, self._request(b"session.open", asked)["id"])

    def tool_definition(self, *, format: Format = "anthropic", allow: Iterable[str] | None = None) -> dict[str, Any]:
        """`execute_code`, described for a model, as an item for the `tools` of the API that `format` names.

        "anthropic" is `name`, `description` and `input_schema`. "openai" is for chat completions.
        """
        return in_format(format, self._request(b"describe", params(allow=allow)))

    def close(self) -> None:
        """End the runs in progress, and the server."""
        self._close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._close()

    def _request(
        self,
        method: bytes,
        asked: bytes,
        on_event: OnEvent | None = None,
        should_stop: Callable[[], bool] | None = None,
        dead: _Link | None = None,
    ) -> Any:
        link = self._current(dead)
        calls = RunCalls(link.dispatcher, link.connection, None)
        try:
            if on_event or should_stop:
                return link.connection.call_watched(method, asked, Request(calls), on_event, should_stop)
            return link.connection.call(method, asked, Request(calls))
        except UndeliveredError:
            if dead:
                raise
        finally:
            calls.end()
        return self._request(method, asked, on_event, should_stop, link)


class AsyncSandbox(_Base, Commands[Awaitable[dict[str, Any]]]):
    """`Sandbox` for asyncio. Async tools run on the loop that awaits `execute`."""

    async def execute(
        self,
        code: str,
        *,
        timeout: float | None = None,
        stdin: str = "",
        allow: Iterable[str] | None = None,
        workspace: Path | None = None,
        files: Files | None = None,
        memory_mb: int | None = None,
        on_event: OnEvent | None = None,
        trace_id: str | None = None,
    ) -> Result:
        """As `Sandbox.execute`. Cancelling it ends the run."""
        asked = run_params(
            code,
            timeout,
            stdin,
            on_event,
            allow=allow,
            workspace=self._place(workspace),
            files=files,
            memory_mb=memory_mb,
            trace_id=trace_id,
        )
        return result_of(await self._request(b"execute", asked, on_event))

    async def call(self, name: str, arguments: Mapping[str, Any] | None = None) -> Any:
        """As `Sandbox.call`."""
        return result_of_call(await self._request(b"call", call_params(name, arguments)))

    def session(
        self,
        *,
        allow: Iterable[str] | None = None,
        workspace: Path | None = None,
        files: Files | None = None,
        checkpoints: bool = True,
        idle_timeout: float | None = None,
    ) -> Opening:
        """As `Sandbox.session`. Await it, or use it in `async with`."""
        asked = params(
            allow=allow,
            workspace=self._place(workspace),
            files=files,
            checkpoints=checkpoints,
            idle_timeout=idle_timeout,
        )
        return Opening(self, b"session.open", asked)

    async def tool_definition(
        self, *, format: Format = "anthropic", allow: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """As `Sandbox.tool_definition`."""
        return in_format(format, await self._request(b"describe", params(allow=allow)))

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

    async def _request(self, method: bytes, asked: bytes, on_event: OnEvent | None = None) -> Any:
        import asyncio
        import inspect

        link, loop = self._current(), asyncio.get_running_loop()
        if not link.connection.server.is_running():
            link = self._current(dead=link)
        calls = RunCalls(link.dispatcher, link.connection, loop)
        request = Request(calls)
        events: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()

        def hand_over(event: dict[str, Any] | None = None) -> None:
            # The loop may have closed since it gave up on the request.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(events.put_nowait, event)

        request.on_event = request.on_done = hand_over
        try:
            link.connection.start(method, asked, request)
            while event := await events.get():
                if on_event and inspect.isawaitable(handled := on_event(event)):
                    await handled
        except BaseException:
            link.connection.cancel(request)
            raise
        finally:
            calls.end()
        link.greeting.outcome()
        return request.outcome()
