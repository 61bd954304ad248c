"""Sessions in an environment that Hermes holds. They last no longer than Hermes keeps it."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from typing import Any

from toolcell import RefusedError, Sandbox, Session
from toolcell.hermes import _backends, _shell
from toolcell.hermes._bridge import Bridge
from toolcell.hermes._calls import TOOLS
from toolcell.hermes._kernels import Walls
from toolcell.hermes._settings import Settings
from toolcell.remote._streams import BridgeError, one_line
from tools import code_execution_tool, terminal_tool

_RELEASED = "Hermes has released the environment"
_WATCH_SECONDS = 1

_lock = threading.Lock()
_remotes: weakref.WeakKeyDictionary[Any, Remote] = weakref.WeakKeyDictionary()


def held_for(task_id: str | None, backend: str) -> Remote:
    """Hermes creates the environment if it has none for the task."""
    try:
        environment, _ = code_execution_tool._get_or_create_env(task_id or "default")
        _backends.check(environment, backend)
        # As before each command: Hermes wakes a sandbox that has stopped, and copies its skills over.
        environment._before_execute()
    except RefusedError:
        raise
    except Exception as error:
        raise RefusedError(f"Hermes could not start its {backend} environment: {one_line(error)}") from error
    with _lock:
        if environment not in _remotes:
            _remotes[environment] = Remote(terminal_tool._resolve_container_task_id(task_id), environment, backend)
        return _remotes[environment]


class Remote:
    # Whatever was lost, a new session starts by having Hermes mend it.
    ending = RefusedError

    def __init__(self, key: str, environment: Any, backend: str) -> None:
        # Weakly: when it is collected it cleans up once more, which later on would cut off its successor.
        self._key, self._environment, self._backend = key, weakref.ref(environment), backend
        self._lock = threading.Lock()
        self._real_paths: dict[str, str] = {}
        self._bridge: Bridge | None = None
        self._latest: tuple[object, Sandbox] | None = None
        #: An earlier one closes with its last session.
        self._sandboxes: weakref.WeakSet[Sandbox] = weakref.WeakSet()
        threading.Thread(target=self._close_when_released, name="toolcell-remote", daemon=True).start()

    def folder(self, settings: Settings, task_id: str | None) -> str | None:
        return self._existing(terminal_tool.get_session_cwd(task_id)) if settings.mode == "project" else None

    def open(
        self, settings: Settings, folder: str | None, allowed: frozenset[str], cleanup: contextlib.ExitStack
    ) -> tuple[Session, Walls | None]:
        confines = self._backend == "ssh" and settings.isolation != "none"
        shell = _shell.look(self._run, settings.temporary.rpartition("-")[2] if confines else None)
        # A new container lacks the folders that were made in the last.
        if folder and not _shell.find_folder(self._run, folder):
            self._real_paths.clear()
            folder = self._existing(None)
        # Hermes copies its credential files there, and copies changes back to its own machine.
        walls = Walls(folder or "", shell.temporary, [f"{shell.home}/.hermes"]) if confines else None
        return self._sandbox(settings, shell, walls).session(workspace=folder, allow=allowed), walls

    def keep_awake(self) -> None:
        """Hermes counts only the start of a call as use, and would release the environment under a long script."""
        with terminal_tool._env_lock:
            if self._held():
                terminal_tool._last_activity[self._key] = time.time()

    def _existing(self, folder: str | None) -> str:
        """By its real path, since the first command turns Hermes's `~` into that, and variables go by the folder."""
        for name in filter(None, [folder, terminal_tool._get_env_config()["cwd"], "~"]):
            if path := self._real_paths.get(name) or _shell.find_folder(self._run, name):
                self._real_paths[name] = self._real_paths[path] = path
                return path
        return "/"

    def _sandbox(self, settings: Settings, shell: _shell.Shell, walls: Walls | None) -> Sandbox:
        with self._lock:
            env, options = self._target()
            terms = (settings, shell, env, options)
            if self._latest is None or self._latest[0] != terms:
                box = Sandbox(
                    TOOLS,
                    env=env,
                    env_options=options,
                    isolation=settings.isolation if self._backend == "ssh" else "remote",
                    profile=settings.profile or "hermes",
                    python=shell.python,
                    timeout=settings.timeout,
                    max_tool_calls=settings.max_tool_calls,
                    session_idle=settings.idle_seconds,
                    hide=walls.keys if walls else (),
                    write=walls.temporary if walls else (),
                    setenv=_variables(shell),
                )
                self._latest = terms, box
                self._sandboxes.add(box)
            return self._latest[1]

    def _target(self) -> tuple[str, tuple[str, ...]]:
        if (environment := self._held()) is None:
            raise RefusedError(_RELEASED)
        if self._backend == "ssh":
            return _backends.ssh_target(environment)
        if self._backend in _backends.POLLED:
            self._bridge = self._bridge or Bridge(self._run)
            program, *arguments = self._bridge.command
        else:
            program, *arguments = _backends.container_command(environment, self._backend)
        return f"exec://{program}", tuple(arguments)

    def _run(self, command: str) -> tuple[str, int]:
        if (environment := self._held()) is None:
            raise BridgeError(_RELEASED)
        return _backends.run(environment, self._backend, command)

    def _held(self) -> Any:
        environment = self._environment()
        return environment if terminal_tool._active_environments.get(self._key) is environment else None

    def _close_when_released(self) -> None:
        """Hermes has no hook for that, and may leave a container running, with the sessions in it."""
        while self._held() is not None:
            time.sleep(_WATCH_SECONDS)
        with self._lock:
            self._latest, sandboxes = None, list(self._sandboxes)
        for box in sandboxes:
            box.close()
        if self._bridge:
            self._bridge.close()


def _variables(shell: _shell.Shell) -> dict[str, str]:
    variables = {"HOME": shell.home, "PATH": shell.path, "TZ": os.environ.get("HERMES_TIMEZONE", "").strip()}
    if temporary := shell.temporary:
        variables.update(dict.fromkeys(["TMPDIR", "TMP", "TEMP"], temporary))
        variables.update(XDG_CACHE_HOME=f"{temporary}/.cache", XDG_CONFIG_HOME=f"{temporary}/.config")
    return {name: value for name, value in variables.items() if value}
