"""What differs between Linux, macOS and Windows."""

from __future__ import annotations

import errno
import os
import select
import subprocess
import sys
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any

from toolcell._errors import RefusedError

if TYPE_CHECKING:
    import socket

#: Whether a process can be asked to stop, and Ctrl-C ends a wait on a pipe or a lock.
HAS_SIGNALS = sys.platform != "win32"

if sys.platform == "win32":
    BINARY = "toolcell.exe"
    # Ctrl-C splits no write here. This is what a pipe holds.
    WHOLE_WRITE_BYTES = 4096
    READER_IS_GONE = (errno.EPIPE, errno.EINVAL)

    def apart(*, keeps_console: bool) -> dict[str, Any]:
        # A program without a console would otherwise open a window for its child.
        window = 0 if keeps_console else subprocess.CREATE_NO_WINDOW
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | window}

    def watch(pipe: IO[bytes]) -> Callable[[float], object]:
        return _cannot_tell

    def user_id() -> int:
        return 0

    def is_private(found: os.stat_result) -> bool:
        """There are no modes, and the temporary folder is the user's own."""
        return True

    def keep_owner(path: os.PathLike[str], found: os.stat_result) -> None:
        """A file takes its access from its folder."""

    def bind_in(folder: str) -> socket.socket:
        raise RefusedError("a remote environment needs Linux or macOS; on Windows, run toolcell in WSL2")

    def receive_streams(connection: socket.socket) -> list[int]:
        raise NotImplementedError

else:
    BINARY = "toolcell"
    WHOLE_WRITE_BYTES = select.PIPE_BUF
    READER_IS_GONE = (errno.EPIPE,)

    def apart(*, keeps_console: bool) -> dict[str, Any]:
        """`Popen`'s arguments for a process that Ctrl-C does not reach."""
        return {"start_new_session": True}

    def watch(pipe: IO[bytes]) -> Callable[[float], object]:
        """A function that waits up to so many milliseconds, and says whether the pipe is known to be readable."""
        # Some builds for macOS lack it.
        if not hasattr(select, "poll"):
            return _cannot_tell
        poll = select.poll()
        poll.register(pipe, select.POLLIN)
        return poll.poll

    def user_id() -> int:
        return os.geteuid()

    def is_private(found: os.stat_result) -> bool:
        return found.st_uid == os.geteuid() and not found.st_mode & 0o077

    def keep_owner(path: os.PathLike[str], found: os.stat_result) -> None:
        if os.geteuid() == 0:
            os.chown(path, found.st_uid, found.st_gid)

    def bind_in(folder: str) -> socket.socket:
        """A Unix socket named `socket` there."""
        import socket

        listener, descriptor = socket.socket(socket.AF_UNIX), os.open(folder, getattr(os, "O_PATH", os.O_RDONLY))
        try:
            # Through a descriptor where that can be done, since a socket's path is limited to about 100 bytes.
            listener.bind(f"/proc/self/fd/{descriptor}/socket" if sys.platform == "linux" else f"{folder}/socket")
        finally:
            os.close(descriptor)
        return listener

    def receive_streams(connection: socket.socket) -> list[int]:
        import socket

        return socket.recv_fds(connection, 1, 3)[1]


def _cannot_tell(_milliseconds: float) -> bool:
    return False
