"""What Hermes's config and environment say about where and how a script runs."""

from __future__ import annotations

import os
import tempfile
import zlib
from dataclasses import dataclass, field
from typing import Any, Literal

import hermes_constants
from hermes_cli.config import cfg_get, load_config_readonly

from toolcell import RefusedError
from toolcell._platform import user_id
from toolcell.hermes import PLUGIN
from tools import code_execution_tool, terminal_tool

_OURS = f"plugins.entries.{PLUGIN}"
PROFILE_KEY, ISOLATION_KEY = f"{_OURS}.profile", f"{_OURS}.isolation"


@dataclass(frozen=True)
class Settings:
    """Equal settings can share a sandbox."""

    home: str
    #: Shared with the terminal. Not all of /tmp, where the terminal keeps a file that each command sources.
    temporary: str
    mode: str
    python: str
    timeout: float
    max_tool_calls: int
    isolation: Literal["auto", "namespaces", "landlock", "none"]
    profile: str | None
    #: So that an edit to the profile holds from the next call.
    profile_changed: int
    idle_seconds: float
    max_kernels: int = field(compare=False)


def current() -> Settings:
    config, home = load_config_readonly(), str(hermes_constants.get_hermes_home())
    mode = "strict" if str(_get(config, "code_execution.mode", "")).strip().lower() == "strict" else "project"
    isolation = _get(config, ISOLATION_KEY, "auto")
    if isolation not in ("auto", "namespaces", "landlock", "none"):
        raise RefusedError(f"{ISOLATION_KEY} is {isolation!r}; set it to auto, namespaces or landlock")
    profile, changed = _profile(_get(config, PROFILE_KEY, None), home)
    return Settings(
        home=home,
        temporary=f"{tempfile.gettempdir()}/toolcell-hermes-{user_id()}-{zlib.crc32(os.fsencode(home)):08x}",
        mode=mode,
        python=code_execution_tool._resolve_child_python(mode),
        timeout=_number(config, "timeout", 300, least=0.001),
        max_tool_calls=int(_number(config, "max_tool_calls", 50, least=0)),
        isolation=isolation,
        profile=profile,
        profile_changed=changed,
        idle_seconds=_number(config, "kernel_idle_timeout", 1800, least=1),
        max_kernels=int(_number(config, "max_session_kernels", 4, least=1)),
    )


def backend() -> str:
    # Hermes's own way to it, less the rest of the terminal's settings, which are slow to gather.
    terminal_tool._ensure_terminal_env_bridged()
    return os.environ.get("TERMINAL_ENV", "local")


def working_folder(settings: Settings, task_id: str | None) -> str | None:
    """None where Hermes would use a throw-away folder."""
    folder = code_execution_tool._resolve_child_cwd(settings.mode, "", task_id=task_id or "")
    return os.path.abspath(folder) if folder else None


def folders_of_keys(settings: Settings) -> list[str]:
    """Each of Hermes's profiles has a home of its own."""
    root = hermes_constants.get_default_hermes_root()
    return sorted({settings.home, str(root), *map(str, root.glob("profiles/*"))})


def environment(settings: Settings) -> tuple[str, ...]:
    """What Hermes would give a script, as `setenv` takes it. A bare name keeps its value off the command line."""
    variables, temporary = code_execution_tool._scrub_child_env(os.environ), settings.temporary
    hermes_constants.apply_subprocess_home_env(variables)
    if zone := os.environ.get("HERMES_TIMEZONE", "").strip():
        variables["TZ"] = zone
    # Hermes lets its terminal's settings through with TERM, and they can hold a container's secrets.
    variables = {name: value for name, value in variables.items() if not name.startswith(("TERMINAL_", "XDG_"))}
    variables.update(dict.fromkeys(["TMPDIR", "TMP", "TEMP"], temporary))
    # HOME is the user's, so that `~` means what it does in the terminal. It is closed, so caches go elsewhere.
    variables.update(XDG_CACHE_HOME=f"{temporary}/.cache", XDG_CONFIG_HOME=f"{temporary}/.config")
    variables["PATH"] = os.pathsep.join([os.path.dirname(settings.python), variables.get("PATH", os.defpath)])
    return tuple(name if os.environ.get(name) == value else f"{name}={value}" for name, value in variables.items())


def _get(config: dict[str, Any], key: str, default: Any) -> Any:
    value = cfg_get(config, *key.split("."))
    return default if value is None else value


def _number(config: dict[str, Any], name: str, default: float, *, least: float) -> float:
    value: float = _get(config, f"code_execution.{name}", default)
    if type(value) not in (int, float) or not least <= value < float("inf"):
        raise RefusedError(f"code_execution.{name} is {value!r}; set it to a number, {least} or more")
    return value


def _profile(named: object, home: str) -> tuple[str | None, int]:
    if named is None or named in ("default", "strict", "hermes"):
        return None if named is None else str(named), 0
    path = os.path.join(home, os.path.expanduser(str(named)))
    try:
        return path, os.stat(path).st_mtime_ns
    except OSError as error:
        raise RefusedError(f"{PROFILE_KEY} names {path}, which cannot be read: {error.strerror}") from None
