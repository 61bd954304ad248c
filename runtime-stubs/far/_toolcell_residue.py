"""What a cell could leave for the next one in its place. A place that has any serves no more cells."""

from __future__ import annotations

import os
import re
import resource
import stat

import _toolcell_tree as tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_KERNELS_OWN = {"proc", "sysfs", "cgroup", "cgroup2", "devpts"}
_MAX_ENTRIES = 2000
_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]


class Residue:
    """It only looks. What it finds might be the user's, mounted in by an option of theirs."""

    def __init__(self, kind: str, shared: list[str], outer: str) -> None:
        self._mounts = {path for path, _ in _mounts()}
        if kind == "container":
            self._roots = writable_mounts(shared)
        else:
            # A toolcell's cell has one file system of its own, or else one folder.
            self._roots = ["/" if kind == "namespaces" else os.path.dirname(outer)]
        self._has_own_ipc = kind != "landlock"
        self._at_first = self._survey()

    def is_none(self) -> bool:
        return self._at_first is not None and self._survey() == self._at_first

    def _survey(self) -> list[object] | None:
        """None if there is too much to go through after each cell."""
        found: list[object] = [list(map(resource.getrlimit, _LIMITS)), os.sched_getaffinity(0), os.nice(0)]
        found += [tree.text_of(f"/proc/sysvipc/{kind}") for kind in ("msg", "sem", "shm") if self._has_own_ipc]
        paths = list(self._roots)
        try:
            for path in paths:
                facts = os.lstat(path)
                found.append((path, facts.st_mode, facts.st_ctime_ns if stat.S_ISREG(facts.st_mode) else 0))
                if stat.S_ISDIR(facts.st_mode) and os.access(path, os.X_OK):
                    inner = [os.path.join(path, name) for name in sorted(os.listdir(path))]
                    paths += [path for path in inner if path not in self._mounts]
                if len(paths) > _MAX_ENTRIES:
                    return None
        except OSError:
            return None
        return found


def _mounts() -> Iterator[tuple[str, bool]]:
    for line in os.fsdecode(tree.text_of("/proc/self/mountinfo")).splitlines():
        (_, _, _, _, path, options, *_), kind = line.split(" "), line.partition(" - ")[2].partition(" ")[0]
        path = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)
        yield path, options.startswith("rw") and kind not in _KERNELS_OWN


def writable_mounts(shared: list[str]) -> list[str]:
    """A container's own."""
    granted = tuple(f"{folder}/" for folder in shared)
    return [path for path, is_writable in _mounts() if is_writable and not f"{path}/".startswith(granted)]


def repositories(folders: list[str]) -> list[str]:
    """Those that a toolcell guards, if it starts now."""
    level, found = folders, []
    for depth in range(3):
        found += [folder for folder in level if os.path.lexists(f"{folder}/.git")]
        level = [inner for folder in level for inner in _folders_in(folder)] if depth < 2 else []
    return sorted(found)


def _folders_in(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def used_bytes(folders: list[str], in_container: bool) -> int:
    """Of the files beneath them, less what is mounted there."""
    total, waiting, mounts = 0, list(folders), {path for path, _ in _mounts()} if in_container else ()
    while waiting:
        try:
            with os.scandir(waiting.pop()) as entries:
                for entry in (entry for entry in entries if entry.path not in mounts):
                    total += max(entry.stat(follow_symlinks=False).st_blocks * 512, 4096)
                    waiting += [entry.path] if entry.is_dir(follow_symlinks=False) else []
        except OSError:
            continue
    return total
