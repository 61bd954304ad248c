"""Cells on the machine that Hermes runs on."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import tempfile
import threading

from toolcell import RefusedError, Sandbox, Session, SessionEndedError
from toolcell._platform import is_private
from toolcell.hermes import _settings
from toolcell.hermes._calls import TOOLS
from toolcell.hermes._kernels import Walls
from toolcell.hermes._settings import ISOLATION_KEY, Settings

_starting = threading.Lock()


class Local:
    ending: type[RefusedError] = SessionEndedError

    def folder(self, settings: Settings, task_id: str | None) -> str | None:
        return _settings.working_folder(settings, task_id)

    def open(
        self, settings: Settings, folder: str | None, allowed: frozenset[str], cleanup: contextlib.ExitStack
    ) -> tuple[Session, Walls | None]:
        # On the host, unlike toolcell's own throw-away workspace, so that Hermes's tools can reach it.
        folder = folder or cleanup.enter_context(tempfile.TemporaryDirectory(prefix="toolcell-hermes-"))
        walls = Walls(folder, settings.temporary, _settings.folders_of_keys(settings))
        return sandbox(settings).session(workspace=folder, allow=allowed), walls

    def keep_awake(self) -> None:
        pass


def sandbox(settings: Settings) -> Sandbox:
    if settings.isolation == "none":
        raise RefusedError(
            f"{ISOLATION_KEY} is 'none', which is for the ssh back end only; set it to auto, namespaces or landlock"
        )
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
    if not stat.S_ISDIR(found.st_mode) or not is_private(found):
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
