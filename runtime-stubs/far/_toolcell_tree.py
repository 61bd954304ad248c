"""What Linux tells of the processes beneath this one, and lets it do to them."""

from __future__ import annotations

import _socket
import contextlib
import json
import os
import signal
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

libc: Any
try:
    import ctypes

    libc = ctypes.PyDLL(None)
except (ImportError, OSError):
    libc = None

_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36
_PAGE = os.sysconf("SC_PAGE_SIZE")
_KILL_PATIENCE = 5


def adopt_orphans() -> bool:
    return os.getpid() == 1 or (bool(libc) and libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)


def set_private(is_private: bool) -> bool:
    """The same user's other processes can reach neither the memory nor the descriptors of one that is."""
    return bool(libc) and libc.prctl(_PR_SET_DUMPABLE, int(not is_private), 0, 0, 0) == 0


class _Census:
    """The tool by which a toolcell shows its cell what that cannot see."""

    def __init__(self) -> None:
        self._address, self._token = os.environ["TOOLCELL_RPC"].removeprefix("uds:"), os.environ["TOOLCELL_RPC_TOKEN"]
        self._user, self._fd = 0, -1

    def read(self, path: str) -> bytes:
        if self._user != os.getpid():
            connection = _socket.socket(_socket.AF_UNIX)
            connection.connect(self._address)
            self._user, self._fd = os.getpid(), connection.detach()
            os.write(self._fd, f"{self._token}\n".encode())
        os.write(self._fd, json.dumps({"id": 0, "tool": "census", "arguments": {"path": path}}).encode() + b"\n")
        reply = b""
        while not reply.endswith(b"\n") and (part := os.read(self._fd, 1 << 16)):
            reply += part
        return str(json.loads(reply)["result"]).encode()


_census: _Census | None = None


def meet_toolcell(hides_processes: bool) -> list[str]:
    """Returns the paths that it forbids making."""
    global _census
    census = _Census()
    _census = census if hides_processes else None
    return census.read("forbidden").decode().split("\0")[:-1]


def text_of(path: str) -> bytes:
    """Empty if it cannot be read."""
    if _census:
        return _census.read(path)
    try:
        with open(path, "rb", 0) as file:
            return file.read()
    except OSError:
        return b""


def threads(pid: int) -> list[str]:
    if _census:
        return _census.read(f"/proc/{pid}/task").decode().split()
    try:
        return os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []


def children(pid: int) -> list[int]:
    return [int(child) for task in threads(pid) for child in text_of(f"/proc/{pid}/task/{task}/children").split()]


def families(heads: Iterable[int]) -> list[int]:
    found = list(heads)
    for pid in found:
        found += children(pid)
    return found


def is_beneath(pid: int) -> bool:
    while pid > 1:
        pid = int((text_of(f"/proc/{pid}/stat").rpartition(b") ")[2] or b"? 0").split()[1])
        if pid == os.getpid():
            return True
    return False


def session_of(pid: int) -> int:
    try:
        return os.getsid(pid)
    except OSError:
        return 0


def resident(pid: int) -> int:
    return int((text_of(f"/proc/{pid}/statm") or b"0 0").split()[1]) * _PAGE


def share(pid: int) -> int:
    """As `resident`, but a page that processes share counts once among them. It is slower."""
    _, found, rest = text_of(f"/proc/{pid}/smaps_rollup").partition(b"\nPss:")
    return int(rest.split()[0]) << 10 if found else resident(pid)


def data_bytes() -> int:
    return int((text_of(f"/proc/{os.getpid()}/statm") or b"0 " * 6).split()[5]) * _PAGE


def send(number: int, pids: Iterable[int]) -> None:
    """A negated id is a group's."""
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def end_all(groups: Iterable[int] = ()) -> bool:
    """Kills and reaps every process beneath this one. False if one is left."""
    send(signal.SIGKILL, [-group for group in groups])
    give_up, pause = time.monotonic() + _KILL_PATIENCE, 0.0001
    while time.monotonic() < give_up:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return True
        # One that was missed is orphaned to this process, and found in the next round.
        heads = children(os.getpid())
        if not heads and pause > 0.002:
            return False
        send(signal.SIGKILL, [*(-head for head in heads), *families(heads)])
        time.sleep(pause)
        pause = min(pause * 2, 0.01)
    return False


def kills_for_memory() -> int:
    """How many processes of this container the kernel has killed for its memory limit."""
    counts = text_of("/sys/fs/cgroup/memory.events") or text_of("/sys/fs/cgroup/memory/memory.oom_control")
    return int((counts.partition(b"oom_kill ")[2] or b"0").split()[0])
