"""Keeps each conversation's variables, in what Hermes calls a kernel: here, a toolcell session."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from toolcell import RefusedError, Result, Session, ToolcellError
from toolcell.hermes._settings import Settings


@dataclass(frozen=True)
class Walls:
    """The folders that a confined script can write, and those with Hermes's keys, which it cannot read."""

    folder: str
    temporary: str
    keys: list[str]


class Place(Protocol):
    """Where scripts run."""

    #: What a session raises when only a new one can run the script.
    ending: type[RefusedError]

    def folder(self, settings: Settings, task_id: str | None) -> str | None:
        """None for a throw-away one."""

    def open(
        self, settings: Settings, folder: str | None, allowed: frozenset[str], cleanup: contextlib.ExitStack
    ) -> tuple[Session, Walls | None]:
        """`cleanup` is closed after the session."""

    def keep_awake(self) -> None:
        """Is called for as long as a script runs."""


@dataclass
class Run:
    result: Result
    #: None where toolcell confines nothing.
    walls: Walls | None
    #: Its number among the runs that share its variables.
    count: int
    #: Whether earlier variables were dropped before it.
    was_reset: bool


class Kernel:
    def __init__(self, folder: str | None, allowed: frozenset[str]) -> None:
        self._folder, self._allowed = folder, allowed
        self._lock = threading.Lock()
        self._session: Session | None = None
        self._terms: tuple[Settings, Place] | None = None
        self._walls: Walls | None = None
        self._cleanup = contextlib.ExitStack()
        self._count = 0

    def execute(
        self, code: str, settings: Settings, place: Place, should_stop: Callable[[], bool], *, reset: bool
    ) -> Run:
        with self._lock:
            was_reset = reset or self._terms not in (None, (settings, place))
            if self._session and not was_reset:
                # It may have expired, or crashed beyond repair. Then the script has not started.
                with contextlib.suppress(place.ending):
                    return self._run(self._session, code, should_stop, was_reset=False)
                was_reset = True
            self.close()
            self._session, self._walls = place.open(settings, self._folder, self._allowed, self._cleanup)
            self._terms, self._count = (settings, place), 0
            return self._run(self._session, code, should_stop, was_reset=was_reset)

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            with contextlib.suppress(ToolcellError):
                session.close()
        with contextlib.suppress(OSError):
            self._cleanup.close()

    def _run(self, session: Session, code: str, should_stop: Callable[[], bool], *, was_reset: bool) -> Run:
        result = session.execute(code, should_stop=should_stop)
        self._count += 1
        return Run(result, self._walls, self._count, was_reset)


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
