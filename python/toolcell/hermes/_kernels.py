"""Keeps each conversation's variables, in what Hermes calls a kernel: here, a toolcell session."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from toolcell import RefusedError, Result, Sandbox, Session, SessionEndedError, ToolcellError
from toolcell.hermes import _settings
from toolcell.hermes._calls import TOOLS
from toolcell.hermes._settings import Settings

_starting = threading.Lock()


def sandbox(settings: Settings) -> Sandbox:
    with _starting:
        return _sandbox(settings, _settings.environment(settings), _claim(settings.temporary))


def _claim(folder: str) -> int:
    """Makes a folder that only this user can reach. Returns its inode, which changes if the system clears it out."""
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        found = os.lstat(folder)
    except OSError as error:
        raise RefusedError(f"could not make {folder}: {error.strerror}; set TMPDIR to a writable folder") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise RefusedError(
            f"{folder} is not a private folder of this user's; remove it, or set TMPDIR to another place"
        )
    return found.st_ino


# One that drops out of the cache closes with its last session.
@functools.lru_cache(maxsize=2)
def _sandbox(settings: Settings, environment: tuple[str, ...], temporary_inode: int) -> Sandbox:
    return Sandbox(
        TOOLS,
        profile=settings.profile or "hermes",
        python=settings.python,
        timeout=settings.timeout,
        max_tool_calls=settings.max_tool_calls,
        isolation=settings.isolation,
        session_idle=settings.idle_seconds,
        hide=_settings.folders_of_keys(settings),
        write=settings.temporary,
        setenv=environment,
    )


@dataclass
class Run:
    result: Result
    folder: str
    #: Its number among the runs that share its variables.
    count: int
    #: Whether earlier variables were dropped before it.
    was_reset: bool


class Kernel:
    def __init__(self, folder: str | None, allowed: frozenset[str]) -> None:
        self._folder, self._allowed = folder, allowed
        self._lock = threading.Lock()
        self._session: Session | None = None
        self._settings: Settings | None = None
        self._throw_away: tempfile.TemporaryDirectory[str] | None = None
        self._count = 0

    def execute(self, code: str, settings: Settings, should_stop: Callable[[], bool], *, reset: bool) -> Run:
        with self._lock:
            was_reset = reset or self._settings not in (None, settings)
            if self._session and not was_reset:
                # It may have expired, or crashed beyond repair. Then the script has not started.
                with contextlib.suppress(SessionEndedError):
                    return self._run(self._session, code, should_stop, was_reset=False)
                was_reset = True
            self.close()
            self._session = sandbox(settings).session(workspace=self._workspace(), allow=self._allowed)
            self._settings, self._count = settings, 0
            return self._run(self._session, code, should_stop, was_reset=was_reset)

    def close(self) -> None:
        session, throw_away, self._session, self._throw_away = self._session, self._throw_away, None, None
        if session:
            with contextlib.suppress(ToolcellError):
                session.close()
        if throw_away:
            with contextlib.suppress(OSError):
                throw_away.cleanup()

    def _run(self, session: Session, code: str, should_stop: Callable[[], bool], *, was_reset: bool) -> Run:
        result = session.execute(code, should_stop=should_stop)
        self._count += 1
        return Run(result, self._workspace(), self._count, was_reset)

    def _workspace(self) -> str:
        if self._folder:
            return self._folder
        # On the host, unlike toolcell's own throw-away workspace, so that Hermes's tools can reach it.
        self._throw_away = self._throw_away or tempfile.TemporaryDirectory(prefix="toolcell-hermes-")
        return self._throw_away.name


class _Key(NamedTuple):
    conversation: str
    home: str
    folder: str | None
    allowed: frozenset[str]


class Kernels:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: From the least recently used.
        self._kernels: dict[_Key, Kernel] = {}
        self._busy: list[Kernel] = []

    @contextlib.contextmanager
    def use(
        self, conversation: str, settings: Settings, folder: str | None, allowed: frozenset[str]
    ) -> Iterator[Kernel]:
        key = _Key(conversation, settings.home, folder, allowed)
        with self._lock:
            kernel = self._kernels.pop(key) if key in self._kernels else Kernel(folder, allowed)
            self._kernels[key] = kernel
            self._busy.append(kernel)
            idle = [key for key, other in self._kernels.items() if other not in self._busy]
            surplus = [self._kernels.pop(key) for key in idle[: max(len(self._kernels) - settings.max_kernels, 0)]]
        try:
            for other in surplus:
                other.close()
            yield kernel
        finally:
            with self._lock:
                self._busy.remove(kernel)

    def end(self, conversation: str) -> None:
        with self._lock:
            ended = [self._kernels.pop(key) for key in list(self._kernels) if key.conversation == conversation]
        for kernel in ended:
            kernel.close()
