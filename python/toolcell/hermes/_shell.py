"""Asks the terminal's shell in a remote environment where it is, and which Python it has."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass

from toolcell import RefusedError
from toolcell.remote._polling import Run

_MARK = "toolcell-shell"
_FIELDS = {
    "python": "$(command -v python3)",
    "home": "$HOME",
    "path": "$PATH",
    "temporary": "$private",
    "variables": "$(unset PWD OLDPWD; export -p | { cksum || md5sum; } 2>/dev/null)",
}
# It stays empty unless the folder is this user's own.
_MAKE_PRIVATE = """
private="${{TMPDIR:-/tmp}}/toolcell-hermes-$UID-{name}"
mkdir -m 700 "$private" 2>/dev/null
[ -d "$private" ] && [ ! -L "$private" ] && [ -O "$private" ] && chmod 700 "$private" || private=
"""


@dataclass(frozen=True)
class Shell:
    python: str
    home: str
    path: str
    #: A folder that only the user can reach, if one was asked for.
    temporary: str
    #: A checksum, which tells when they have changed.
    variables: str


def find_folder(run: Run, name: str) -> str | None:
    """Its real path, or None if it is not there."""
    word = f'"$HOME"{shlex.quote(name[1:])}' if name == "~" or name.startswith("~/") else shlex.quote(name)
    return _ask(run, "", f"$(cd -- {word} 2>/dev/null && pwd -P)")[0] or None


def look(run: Run, temporary_name: str | None) -> Shell:
    first = _MAKE_PRIVATE.format(name=temporary_name) if temporary_name else "private="
    shell = Shell(**dict(zip(_FIELDS, _ask(run, first, *_FIELDS.values()))))
    if not shell.python:
        raise RefusedError("the terminal's environment has no python3; install it there, or use an image that has it")
    if temporary_name and not shell.temporary:
        raise RefusedError(
            f"could not make a private folder toolcell-hermes-UID-{temporary_name} in the host's temporary folder; "
            "remove what has that name, or export another TMPDIR in the terminal"
        )
    return shell


def _ask(run: Run, first: str, *words: str) -> list[str]:
    """What each word expands to. A login script may print anything around the answer."""
    quoted = " ".join(f'"{word}"' for word in words)
    try:
        output, code = run(f"({first}\nprintf '<{_MARK}>%s</{_MARK}>\\n' {quoted})")
    except Exception as error:
        output, code = str(error), 1
    found = re.findall(f"<{_MARK}>(.*?)</{_MARK}>", output, re.DOTALL)
    if len(found) != len(words):
        raise RefusedError(f"the terminal's environment did not answer: {output.strip()[-300:] or f'exit code {code}'}")
    return found
