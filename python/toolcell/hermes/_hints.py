"""Tells a script that reached past the sandbox, or a limit, which config key would let it through."""

from __future__ import annotations

import errno
import os
import re
from pathlib import PurePath

from toolcell.hermes._kernels import Walls
from toolcell.hermes._settings import PROFILE_KEY, Settings

# What is outside the view is missing in one tier, and forbidden in the other.
_CLOSED_PATH = re.compile(rf"\[Errno (?:{errno.ENOENT}|{errno.EACCES}|{errno.EROFS})\] [\w -]+: '([^'\n]+)'")
_NO_NETWORK = re.compile(
    r"Temporary failure in name resolution|Name or service not known|Network is unreachable|Connection refused"
    r"|toolcell refused|Could not resolve host|\[Errno 13\] Permission denied(?!:)"
)
# As a shell and Hermes's file tools put it.
_MISSING_IN_TMP = re.compile(r"(/tmp/[^\s:']+)'?: No such file|File not found: (/tmp/[^\s'\"]+)")
_OPTIONS = {
    "tool_calls in the profile": "code_execution.max_tool_calls in Hermes's config",
    "--memory-mb": f"limits.memory_mb in the profile that {PROFILE_KEY} names",
}


def in_hermess_words(error: str) -> str:
    """Hermes has no place for toolcell's options, and its own budget of calls overrides the profile's."""
    for option, key in _OPTIONS.items():
        error = error.replace(f"raise it with {option}", f"raise it with {key}")
    return error


def hint(output: str, walls: Walls, settings: Settings) -> str | None:
    """It goes by the text alone. Looking at the host would tell a script which files are there."""
    folder, temporary, keys = walls.folder, walls.temporary, walls.keys
    for name in reversed(_CLOSED_PATH.findall(output)):
        path = PurePath(os.path.normpath(os.path.join(folder, name)))
        # As in the sandbox, the deepest folder around it decides.
        around = [known for known in (*keys, folder, temporary) if path.is_relative_to(known)]
        if not around:
            return f"{path} is outside the working folder, so the sandbox may be why. {_opening('it', settings)}"
        if max(around, key=len) in keys:
            return f"{path} is in Hermes's home folder, which holds its keys and is closed to scripts. " + _opening(
                "a part that holds none", settings
            )
    missing = (PurePath("".join(groups)) for groups in _MISSING_IN_TMP.findall(output))
    if any(not (path.is_relative_to(folder) or path.is_relative_to(temporary)) for path in missing):
        return "A script and its tools do not share /tmp. They do share the paths that `tempfile` makes."
    if _NO_NETWORK.search(output):
        return (
            "A script reaches only the hosts that are opened to it, through the proxy in $HTTPS_PROXY. "
            f"{_opening('one', settings, 'network.allow')} The tools in hermes_tools run outside the sandbox."
        )
    return None


def _opening(what: str, settings: Settings, key: str = "files.read or files.write") -> str:
    if settings.profile_changed:
        where = f"{settings.profile}, the profile that {PROFILE_KEY} names"
    else:
        where = f"a toolcell profile, and name that file as {PROFILE_KEY}"
    return f"To open {what}, the user can add it to {key} in {where} in Hermes's config."
