"""Runs a session's scripts, one after another in the same `__main__`, and keeps its checkpoint."""

from __future__ import annotations

import _thread
import contextlib
import os
import random
import resource
import sys
import warnings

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
_WNOWAIT_ANY = os.WEXITED | os.WNOHANG | os.WNOWAIT


class Session(runner.Run):
    def __init__(self, shortcut: runner.Shortcut, private: str) -> None:
        super().__init__(f"{private}/script.py")
        self._shortcut, self._private = shortcut, private
        self._stub = self._out = self._token = b""
        self._had_stdin = self._is_woken = False
        self._loop: asyncio.AbstractEventLoop | None = None
        #: What belongs to threads or a loop that a checkpoint left behind, and must not be finalised.
        self._abandoned: list[object] = []

    def serve(self) -> NoReturn:
        runner.on_interrupt(_interrupt)
        os.write(runner.CONTROL, b"%d\n" % os.getpid())
        orders: dict[bytes, Callable[..., None]] = {
            b"run": self._run,
            b"checkpoint": self._checkpoint,
            b"end": self._end,
        }
        while True:
            name, *fields = runner.receive()
            if self._is_woken:
                self._is_woken = False
                self._shortcut.rename(b"python")
            orders[name](*fields)

    def _run(self, source: bytes, name: bytes, wants_value: bool, has_stdin: bool, *place: bytes) -> None:
        self._adopt(source, *place)
        if has_stdin or self._had_stdin or getattr(sys.__stdin__, "closed", True):
            _renew_stream("stdin")
        self._had_stdin = has_stdin
        self.clear_outcome()
        self.path = self._scope["__file__"] = f"{self._private}/{name.decode()}"
        sys.argv[:] = [self.path]
        process, threads, cpu_before = os.getpid(), _thread._count(), _usage()[0]

        # An interrupt may come while the end of the script is being described.
        with contextlib.suppress(runner.OutOfTime):
            self.execute(source, wants_value)

        if os.getpid() != process:
            sys.exit(self.exit_code)
        if "matplotlib.pyplot" in sys.modules:
            outcome.save_figures(f"{self._private}/{self._out.decode()}", replace=True)
        runner.flush()
        self._shortcut.flush_c_streams()
        cpu, peak = _usage()
        has_company = bool(_thread._count()) or _has_children()
        account = (self.exit_code, (cpu - cpu_before) * 1e6, peak, has_company, _thread._count() > threads)
        runner.write(runner.CONTROL, self.report(b"null,[%d,%de-6,%d,%d,%d]" % account))
        # A later traceback can quote only a script that has left a function or a class behind.
        if not self.defines_code:
            with contextlib.suppress(OSError):
                os.unlink(self.path)

    def _adopt(self, source: bytes, out: bytes, token: bytes, stub: bytes) -> None:
        """Takes on what differs from the last run: in a fork, after a timeout, or with another grant."""
        if out != self._out:
            self._out = out
            os.environ["TOOLCELL_OUT"] = folder = f"{self._private}/{out.decode()}"
            with contextlib.suppress(OSError):
                os.mkdir(folder)
        if token != self._token:
            self._token = token
            channels.change_token(token.decode())
        if stub and stub != self._stub:
            self._stub = stub
            sys.modules.pop("hermes_tools", None)
            # Forks share the file, so it is replaced whole.
            with contextlib.suppress(OSError):
                with open(staged := f"{self._private}/lib/.{os.getpid()}", "wb") as file:
                    file.write(stub)
                os.replace(staged, f"{self._private}/lib/hermes_tools.py")
        if "hermes_tools" not in sys.modules and b"hermes_tools" in source:
            runner.load_stub(compile(self._stub, "hermes_tools.py", "exec", dont_inherit=True), self._private)

    def await_go(self) -> None:
        pass

    def complete(self, script: Coroutine[Any, Any, Any]) -> None:
        """One loop serves every run, so that tasks and clients last too."""
        import asyncio

        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        loop = self._loop
        asyncio.set_event_loop(loop)
        try:
            loop.run_until_complete(script)
        except runner.OutOfTime:
            tasks = asyncio.all_tasks(loop)
            for task in tasks:
                task.cancel()
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks))
            loop.close()
            raise

    def _checkpoint(self) -> None:
        """Returns in this process, and later also in a copy that the server has woken."""
        # Or each copy would write what is in their buffers again.
        runner.flush_files(list(self._scope.values()))
        has_threads = os.stat("/proc/self/task").st_nlink > 3
        if has_threads:
            # Only a real fork leaves the locks that other threads hold in order.
            try:
                if child := _fork():
                    with contextlib.suppress(ChildProcessError):
                        os.waitpid(child, 0)
                    return
            except OSError:
                os.read(runner.CONTROL, 1)
                return
        if not self._shortcut.checkpoint(not has_threads):
            if has_threads:
                os._exit(0)
            return
        # libc and Python have not been told of the copy, and this tells them.
        try:
            if _fork():
                os._exit(0)
        except OSError:
            os._exit(1)
        os.setsid()
        self._abandoned += [self._loop, sys.__stdout__, sys.__stderr__]
        if self._loop:
            sys.modules["asyncio"].set_event_loop(None)
        self._loop, self._is_woken, self._had_stdin = None, True, True
        if has_threads:
            _renew_stream("stdout")
            _renew_stream("stderr")
        os.write(runner.CONTROL, b"%d\n" % os.getpid())

    def _end(self, is_last: bool) -> None:
        runner.flush_open_files()
        # Finalisers and exit handlers would remove temporary files that another fork still uses.
        if is_last and not self._shortcut.finish(self):
            sys.exit(0)
        os._exit(0)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Between runs it is late, and means nothing."""
    if runner.is_in_script(frame):
        runner.flush()
        raise runner.OutOfTime


def _fork() -> int:
    """A fork that leaves `random` as it was, like any other variable."""
    state = random.getstate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        child = os.fork()
    if not child:
        random.setstate(state)
    return child


def _renew_stream(name: str) -> None:
    """Replaces a standard stream whose buffer holds old input, or is locked by a thread that is gone."""
    number, mode = _STREAMS[name]
    old = getattr(sys, f"__{name}__")
    with contextlib.suppress(OSError):
        errors = "backslashreplace" if name == "stderr" else "surrogateescape"
        new = open(number, mode, 1, "utf-8", errors, "\n", closefd=False)  # noqa: SIM115
        setattr(sys, f"__{name}__", new)
        if name == "stdin" or getattr(sys, name) is old:
            setattr(sys, name, new)


def _usage() -> tuple[float, int]:
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    return own[0] + own[1] + children[0] + children[1], max(own[2], children[2])


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, _WNOWAIT_ANY)
    except ChildProcessError:
        return False
    return True
