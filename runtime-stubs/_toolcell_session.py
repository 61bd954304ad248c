"""Runs a session's scripts, one after another in the same `__main__`."""

from __future__ import annotations

import _thread
import contextlib
import linecache
import os
import re
import sys
import time
from os import getpid, mkdir, replace  # A script may leave those in `os` replaced.

import _toolcell_channel as channels
import _toolcell_outcome as outcome
import _toolcell_runner as runner

TYPE_CHECKING = False
if TYPE_CHECKING:
    import asyncio
    from collections.abc import Callable, Coroutine
    from types import FrameType
    from typing import Any, NoReturn

_STREAMS = {"stdin": (0, "r"), "stdout": (1, "w"), "stderr": (2, "w")}
_MAY_NEED_ITS_FILE = re.compile(rb"def|class|lambda|import|__file__").search


class Session(runner.Run):
    def __init__(self, private: str) -> None:
        super().__init__(f"{private}/script.py")
        self._private, self._stub, self._out, self._token = private, b"", b"", b""
        self._had_stdin = self._was_interrupted = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._orders: dict[bytes, Callable[..., None]] = {b"run": self._run, b"place": self._adopt, b"end": self._end}

    def serve(self) -> NoReturn:
        runner.on_interrupt(self._interrupt)
        self.greet()
        while True:
            self.obey(*runner.receive())

    def obey(self, name: bytes, fields: tuple[object, ...]) -> None:
        self._orders[name](*fields)
        self._was_interrupted = False
        self._rest()

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        """It is sent twice, in case the first comes before the script has begun."""
        if not self._was_interrupted and runner.is_in_script(frame):
            self._was_interrupted = True
            runner.flush()
            raise runner.OutOfTime

    def greet(self) -> None:
        self._process = getpid()
        self._rest()
        runner.say(b"%d\n" % self._process)

    def _rest(self) -> None:
        self._cpu = time.process_time()

    def _account(self) -> bytes:
        return b"null,[%d,%de-6,0,%d,0]" % (
            self.exit_code,
            (time.process_time() - self._cpu) * 1e6,
            _thread._count() > 0,
        )

    def _end(self, is_last: bool) -> None:
        runner.flush_open_files()
        sys.exit(0)

    def _run(self, source: bytes, number: bytes, wants_value: bool, has_stdin: bool, mentions_tools: bool) -> None:
        """Each object that this touches is a cache miss for a run that comes after a pause."""
        if mentions_tools and "hermes_tools" not in sys.modules:
            runner.load_stub(compile(self._stub, "hermes_tools.py", "exec", dont_inherit=True), self._private)
        if has_stdin or self._had_stdin:
            renew_stream("stdin")
            self._had_stdin = has_stdin
        self.path = self._scope["__file__"] = f"{self._private}/script-{number.decode()}.py"
        sys.argv = [self.path]
        try:  # noqa: SIM105
            self.execute(source, wants_value)
        except runner.OutOfTime:
            pass  # It came while the script's end was being described.

        if getpid() != self._process:
            sys.exit(self.exit_code)
        if "matplotlib.pyplot" in sys.modules:
            outcome.save_figures(f"{self._private}/{self._out.decode()}", replace=True)
        runner.flush()
        runner.say(self.report(self._account()))
        self.clear_outcome()
        linecache.cache.pop(self.path, None)
        # `exit()` closes it.
        self._had_stdin |= getattr(sys.__stdin__, "closed", True)
        for name in ("stdout", "stderr"):
            if getattr(getattr(sys, f"__{name}__"), "closed", True):
                renew_stream(name)

    def await_files(self, source: bytes, has_failed: bool = False) -> None:
        """Tracebacks, `inspect` and multiprocessing read the script's file. A few plain statements are spared it."""
        if has_failed or _MAY_NEED_ITS_FILE(source):
            with contextlib.suppress(OSError), open(self.path, "xb", 0) as file:
                file.write(source)
        else:
            # For a warning that quotes it.
            linecache.cache[self.path] = (source.decode,)

    def _adopt(self, out: bytes, token: bytes, stub: bytes) -> None:
        """Takes on what differs from the last run: in a fork, after a timeout, or with another grant."""
        if out != self._out:
            self._out = out
            os.environ["TOOLCELL_OUT"] = folder = f"{self._private}/{out.decode()}"
            with contextlib.suppress(OSError):
                mkdir(folder)
        if token != self._token:
            self._token = token
            channels.change_token(token.decode())
        if stub != self._stub:
            self._stub = stub
            sys.modules.pop("hermes_tools", None)
            # Forks share the file, so it is replaced whole.
            with contextlib.suppress(OSError):
                with open(staged := f"{self._private}/lib/.{getpid()}", "wb") as file:
                    file.write(stub)
                replace(staged, f"{self._private}/lib/hermes_tools.py")

    def complete(self, script: Coroutine[Any, Any, Any]) -> None:
        """One loop serves every run, so that tasks and clients last too."""
        import asyncio

        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        loop = self._loop
        asyncio.set_event_loop(loop)
        earlier = asyncio.all_tasks(loop)
        try:
            loop.run_until_complete(script)
        except runner.OutOfTime:
            tasks = asyncio.all_tasks(loop) - earlier
            for task in tasks:
                task.cancel()
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks))
            raise


def renew_stream(name: str) -> None:
    """Replaces a standard stream whose buffer holds old input, or is locked by a thread that is gone."""
    number, mode = _STREAMS[name]
    old = getattr(sys, f"__{name}__")
    with contextlib.suppress(OSError):
        errors = "backslashreplace" if name == "stderr" else "surrogateescape"
        new = open(number, mode, 1, "utf-8", errors, "\n", closefd=False)  # noqa: SIM115
        setattr(sys, f"__{name}__", new)
        if name == "stdin" or getattr(sys, name) is old:
            setattr(sys, name, new)
