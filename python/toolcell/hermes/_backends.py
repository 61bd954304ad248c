"""How to reach the environment that Hermes holds, for each `terminal.backend`."""

from __future__ import annotations

import shlex
from typing import Any

from toolcell import RefusedError

_CLASSES = {
    "ssh": {"SSHEnvironment"},
    "docker": {"DockerEnvironment"},
    "singularity": {"SingularityEnvironment"},
    "modal": {"ModalEnvironment", "ManagedModalEnvironment"},
    "daytona": {"DaytonaEnvironment"},
}
#: They are objects in Hermes's process, and cannot stream.
POLLED = ("modal", "daytona")
_CALL_SECONDS = 30


def check(environment: Any, backend: str) -> None:
    """Approvals go by the back end's name, so the environment must be of that kind."""
    if backend not in _CLASSES:
        raise RefusedError(f"terminal.backend is {backend!r}; set it to one of local, {', '.join(_CLASSES)}")
    if not _is_a(environment, *_CLASSES[backend]):
        raise RefusedError(
            f"terminal.backend is {backend}, but Hermes still holds a {type(environment).__name__}; restart Hermes"
        )


def ssh_target(environment: Any) -> tuple[str, tuple[str, ...]]:
    """toolcell's `env` and `env_options`. They name Hermes's own connection, so no second one is made."""
    host = f"[{environment.host}]" if ":" in environment.host else environment.host
    # Hermes leaves port 22 unsaid, so that ssh's config can name another.
    port = "" if environment.port == 22 else f":{environment.port}"
    return f"ssh://{environment.user}@{host}{port}", tuple(environment._build_ssh_command()[1:-1])


def container_command(environment: Any, backend: str) -> list[str]:
    """With a command appended, it runs that in the container, with the terminal's variables."""
    if backend == "docker":
        enter = [environment._docker_exe, "exec", "-i", environment._container_id]
    else:
        enter = [environment.executable, "exec", f"instance://{environment.instance_id}"]
    return [*enter, "bash", "-c", f'{_with_variables(environment)}exec "$@"', "bash"]


def run(environment: Any, backend: str, command: str) -> tuple[str, int]:
    """Runs a command with the terminal's variables, and changes neither those nor its folder."""
    if _is_a(environment, "ManagedModalEnvironment"):
        result = environment.execute(command, timeout=_CALL_SECONDS)
    elif backend in POLLED:
        return _run_without_cancel(environment, _with_variables(environment) + command)
    else:
        # This way Hermes replaces a container that is gone. `exit` comes before it saves the shell's state.
        result = environment.execute(
            f"{command}\nexit", cwd="/", timeout=_CALL_SECONDS, rewrite_compound_background=False
        )
    return result["output"], result["returncode"]


def _run_without_cancel(environment: Any, command: str) -> tuple[str, int]:
    """`execute` answers an interrupt or a timeout by stopping the whole sandbox."""
    handle = environment._run_bash(command, timeout=_CALL_SECONDS)
    with handle.stdout as output:
        text = output.read()
    code = handle.wait()
    if handle._error:
        raise handle._error
    return text, code


def _with_variables(environment: Any) -> str:
    if not environment._snapshot_ready:
        return ""
    return f"source {shlex.quote(environment._snapshot_path)} >/dev/null 2>&1; "


def _is_a(environment: Any, *names: str) -> bool:
    # By name, so that no back end's module is loaded for the sake of another.
    return any(kind.__name__ in names for kind in type(environment).__mro__)
