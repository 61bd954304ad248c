"""What a forked interpreter has from toolcell's native library on the host, in Python alone."""

from __future__ import annotations

import _socket
import contextlib
import fcntl
import os
import select
import stat
import struct
import types

import _toolcell_forks as forks
import _toolcell_runner as runner
import _toolcell_tree as tree

_RIGHTS = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS)
#: Descriptors are searched this many at a time, until the second half of them is closed.
_STEP = 256


class Shortcut(runner.Shortcut):
    def __init__(self) -> None:
        libc = tree.libc or types.SimpleNamespace(fflush=bool, prctl=lambda *_: 0)
        keeper = types.SimpleNamespace(
            toolcell_checkpoint=_checkpoint, toolcell_hibernate=int, toolcell_written_files=_written_files
        )
        super().__init__(libc, keeper, has_preloads=True, usage=int)

    def usage(self) -> bytes:
        """The interpreter exits, since its keeper's account takes no longer to arrive than its own would."""
        return b"null"


def send_descriptors(fd: int, data: bytes, fds: list[int]) -> None:
    channel = _socket.socket(fileno=fd)
    try:
        channel.sendmsg([data], [(*_RIGHTS, struct.pack(f"{len(fds)}i", *fds))])
    finally:
        channel.detach()


def _receive_descriptors(fd: int, count: int) -> list[int]:
    """Empty if the sender has gone. None is in the place of a standard stream that a script has closed."""
    channel = _socket.socket(fileno=fd)
    try:
        channel.setblocking(True)
        # A peer that closes with unread input reports a reset first, then what it had sent.
        channel.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR)
        rights = channel.recvmsg(1, _socket.CMSG_SPACE(4 * count))[1]
    finally:
        channel.detach()
    arrived = [number for _, _, data in rights for (number,) in struct.iter_unpack("i", data)]
    moved = [fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, 3) for number in arrived]
    for number in arrived:
        os.close(number)
    return moved


def _checkpoint(as_sibling: bool) -> bool:
    """As `keeper/src/checkpoint.rs`: false in the caller, and true in a copy that has been woken."""
    ours: list[int] = []
    caller = os.getpid()
    try:
        keeper, settled, settling = ours = [*_receive_descriptors(runner.CONTROL, 1), *os.pipe()]
        if not (child := forks.fork()):
            # The keeper adopts it, so that a script cannot wait for it.
            if as_sibling and forks.fork():
                os._exit(0)
            os.close(settled)
            _sleep(keeper, settling)
            return True
        os.close(ours.pop())
        os.read(settled, 1)
        if as_sibling:
            os.waitpid(child, 0)
    except (OSError, ValueError):
        if os.getpid() != caller:
            os._exit(0)
    for fd in ours:
        os.close(fd)
    return False


def _sleep(keeper: int, settling: int) -> None:
    os.setsid()
    dead = _socket.socket(_socket.AF_UNIX).detach()
    for fd in set(_open_descriptors()) - {keeper, settling, dead}:
        _detach(fd, dead)
    # The keeper may have woken it already, and let go.
    with contextlib.suppress(OSError):
        os.write(keeper, b"%d" % os.getpid())
    os.close(settling)
    os.close(dead)
    control, stdin, stdout, stderr = _receive_descriptors(keeper, 4)
    for fd, number in [(control, runner.CONTROL), (stdin, 0), (stdout, 1), (stderr, 2)]:
        os.dup2(fd, number, inheritable=number < 3)
        os.close(fd)
    os.close(keeper)


def _detach(fd: int, dead: int) -> None:
    """Gives a file an offset and locks of its own. Anything with a far end is cut off."""
    mode, is_inherited = os.fstat(fd).st_mode, os.get_inheritable(fd)
    if fd > 2 and (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        with contextlib.suppress(OSError):
            reopened = os.open(f"/proc/self/fd/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND))
            os.lseek(reopened, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(reopened, fd, is_inherited)
            os.close(reopened)
    elif fd < 3 or not stat.S_ISCHR(mode) or os.isatty(fd):
        os.dup2(dead, fd, is_inherited)


def _written_files() -> int:
    """A number that changes with the regular files that are open for writing, and is 0 without any."""
    writable = [fd for fd in _open_descriptors() if fd > 2 and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE]
    return sum(found.st_ino * (2 * fd + 1) for fd in writable if stat.S_ISREG((found := os.fstat(fd)).st_mode))


def _open_descriptors() -> list[int]:
    """By `poll`, since the landlock tier has no `/proc/self/fd` to list."""
    found: list[int] = []
    end = 0
    while end == 0 or (found and found[-1] >= end - _STEP // 2):
        # It takes no more at once than may be open, and that is at least 64.
        for first in range(end, end := end + _STEP, 64):
            poll = select.poll()
            for fd in range(first, first + 64):
                poll.register(fd, 0)
            closed = {fd for fd, events in poll.poll(0) if events & select.POLLNVAL}
            found += [fd for fd in range(first, first + 64) if fd not in closed]
    return found
