"""Runs a session's scripts, one after another in the same `__main__`, and keeps its checkpoint."""

from __future__ import annotations

import _thread
import contextlib
import gc
import linecache
import os
import posix  # Not `os`, whose functions a script may leave replaced.
import random
import re
import resource
import stat
import sys
import warnings
import weakref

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
_ANY_WITHOUT_REAPING = posix.WEXITED | posix.WNOHANG | posix.WNOWAIT
_MAY_NEED_ITS_FILE = re.compile(rb"def|class|lambda|import|__file__").search


class Session(runner.Run):
    def __init__(self, shortcut: runner.Shortcut, private: str) -> None:
        super().__init__(f"{private}/script.py")
        self._shortcut, self._private = shortcut, private
        self._stub = self._out = self._token = b""
        self._had_stdin = self._is_woken = False
        self._written = 0
        self._files: weakref.WeakSet[Any] = weakref.WeakSet()
        self._loop: asyncio.AbstractEventLoop | None = None
        #: What belongs to threads or a loop that a checkpoint left behind, and must not be finalised.
        self._abandoned: list[object] = []

    def serve(self) -> NoReturn:
        runner.on_interrupt(self._interrupt)
        self._greet()
        orders: dict[bytes, Callable[..., None]] = {
            b"run": self._run,
            b"place": self._adopt,
            b"checkpoint": self._checkpoint,
            b"hibernate": self._hibernate,
            b"end": self._end,
        }
        while True:
            self._threads, self._cpu = _python_threads(), resource.getrusage(resource.RUSAGE_SELF)
            self._was_interrupted = False
            name, fields = runner.receive()
            if self._is_woken:
                self._is_woken = False
                self._shortcut.rename(b"python")
            orders[name](*fields)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        """It is sent twice, in case the first comes before the script has begun."""
        if not self._was_interrupted and runner.is_in_script(frame):
            self._was_interrupted = True
            runner.flush()
            raise runner.OutOfTime

    def _greet(self) -> None:
        self._process, self._children = posix.getpid(), resource.getrusage(resource.RUSAGE_CHILDREN)
        posix.write(runner.CONTROL, b"%d\n" % self._process)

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

        if posix.getpid() != self._process:
            sys.exit(self.exit_code)
        if "matplotlib.pyplot" in sys.modules:
            outcome.save_figures(f"{self._private}/{self._out.decode()}", replace=True)
        runner.flush()
        self._shortcut.flush_c_streams(self)
        runner.write(runner.CONTROL, self.report(self._account()))
        self.clear_outcome()
        linecache.cache.pop(self.path, None)
        # `exit()` closes it.
        self._had_stdin |= getattr(sys.__stdin__, "closed", True)
        for name in ("stdout", "stderr"):
            if getattr(getattr(sys, f"__{name}__"), "closed", True):
                renew_stream(name)

    def _account(self) -> bytes:
        own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu, threads = own[0] + own[1] - self._cpu[0] - self._cpu[1], _thread._count()
        cpu += children[0] + children[1] - self._children[0] - self._children[1]
        has_reaped, self._children = children != self._children, children
        try:
            posix.waitid(posix.P_ALL, 0, _ANY_WITHOUT_REAPING)
            has_company = True
        except ChildProcessError:
            has_company = threads > 0 or has_reaped
        left_threads = threads > len(self._threads) or (threads > 0 and not _python_threads() <= self._threads)
        account = (self.exit_code, cpu * 1e6, max(own[2], children[2]), has_company, left_threads)
        return b"null,[%d,%de-6,%d,%d,%d]" % account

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
                posix.mkdir(folder)
        if token != self._token:
            self._token = token
            channels.change_token(token.decode())
        if stub != self._stub:
            self._stub = stub
            sys.modules.pop("hermes_tools", None)
            # Forks share the file, so it is replaced whole.
            with contextlib.suppress(OSError):
                with open(staged := f"{self._private}/lib/.{posix.getpid()}", "wb") as file:
                    file.write(stub)
                posix.replace(staged, f"{self._private}/lib/hermes_tools.py")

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

    def _checkpoint(self) -> None:
        """Returns in this process, and later also in a copy that the server has woken."""
        # Or each copy would write what is in their buffers again.
        self._flush_files()
        has_threads = _has_threads()
        if has_threads:
            # Only a real fork leaves the locks that other threads hold in order.
            try:
                if child := fork():
                    with contextlib.suppress(ChildProcessError):
                        posix.waitpid(child, 0)
                    return
            except OSError:
                posix.read(runner.CONTROL, 1)
                return
        if not self._shortcut.checkpoint(not has_threads):
            if has_threads:
                posix._exit(0)
            return
        # libc and Python have not been told of the copy, and this tells them.
        try:
            if fork():
                posix._exit(0)
        except OSError:
            posix._exit(1)
        posix.setsid()
        self._abandoned += [self._loop, sys.__stdout__, sys.__stderr__]
        if self._loop:
            sys.modules["asyncio"].set_event_loop(None)
        self._loop, self._is_woken, self._had_stdin = None, True, True
        if has_threads:
            renew_stream("stdout")
            renew_stream("stderr")
        self._greet()

    def _flush_files(self) -> None:
        """Finding them means a look at every object, so that is done only when other files are open."""
        if (written := self._shortcut.written_files()) != self._written:
            self._written, self._files = written, weakref.WeakSet()
            for file in [found for found in gc.get_objects() if type(found) in runner.FILE_TYPES] if written else ():
                with contextlib.suppress(OSError, ValueError):
                    # A thread may be stuck in a write to anything else.
                    if stat.S_ISREG(posix.fstat(file.fileno()).st_mode):
                        self._files.add(file)
        for file in self._files:
            with contextlib.suppress(OSError, ValueError):
                file.flush()

    def _hibernate(self) -> None:
        if not _has_threads():
            self._shortcut.hibernate()

    def _end(self, is_last: bool) -> None:
        runner.flush_open_files()
        # Finalisers and exit handlers would remove temporary files that another fork still uses.
        if is_last and not self._shortcut.finish(self):
            sys.exit(0)
        posix._exit(0)


def _python_threads() -> set[object]:
    """Besides the main one."""
    if not _thread._count():
        return set()
    known = set(sys.modules["threading"].enumerate()[1:]) if "threading" in sys.modules else set()
    # Those that `_thread` itself has started can only be counted.
    return known | set(range(_thread._count() - len(known)))


def _has_threads() -> bool:
    """Of any kind, a native library's too."""
    return posix.stat("/proc/self/task").st_nlink > 3


def fork() -> int:
    """A fork that leaves `random` as it was, like any other variable."""
    state = random.getstate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        child = posix.fork()
    if not child:
        random.setstate(state)
    return child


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
