"""A session in a forked interpreter, which can keep a checkpoint."""

from __future__ import annotations

import _thread
import contextlib
import gc
import posix  # Not `os`, whose functions a script may leave replaced.
import random
import resource
import stat
import sys
import warnings
import weakref

import _toolcell_runner as runner
from _toolcell_session import Session, renew_stream

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ANY_WITHOUT_REAPING = posix.WEXITED | posix.WNOHANG | posix.WNOWAIT


class ForkingSession(Session):
    def __init__(self, shortcut: runner.Shortcut, private: str) -> None:
        super().__init__(private)
        self._shortcut, self._is_woken, self._written = shortcut, False, 0
        self._files: weakref.WeakSet[Any] = weakref.WeakSet()
        #: What belongs to threads or a loop that a checkpoint left behind, and must not be finalised.
        self._abandoned: list[object] = []
        self._orders.update({b"checkpoint": self._checkpoint, b"hibernate": self._hibernate})

    def greet(self) -> None:
        self._children = resource.getrusage(resource.RUSAGE_CHILDREN)
        super().greet()

    def obey(self, name: bytes, fields: tuple[object, ...]) -> None:
        if self._is_woken:
            self._is_woken = False
            self._shortcut.rename(b"python")
        super().obey(name, fields)

    def _rest(self) -> None:
        self._threads, self._usage = _python_threads(), resource.getrusage(resource.RUSAGE_SELF)

    def _account(self) -> bytes:
        self._shortcut.flush_c_streams(self)
        own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu, threads = own[0] + own[1] - self._usage[0] - self._usage[1], _thread._count()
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
        self.greet()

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
