"""A folder of the cell's, for the file tools. `src/runtime/remote/disk.rs` asks, and has checked each path.

The cell can rearrange it at any moment, so no link is followed.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_MAX_LISTING = 60 << 20
#: No number of Linux's, so that the text stands alone.
OTHER = 255


class Disk:
    def __init__(self, path: str, forbidden: list[str]) -> None:
        self.root = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self.forbidden = tuple(os.fsencode(os.path.relpath(whole, path)) + b"/" for whole in forbidden)

    def parent(self, path: bytes, made: list[bytes] | None = None) -> tuple[int, bytes]:
        """An open folder, and the name in it. With `made`, folders that are missing are made and listed there."""
        *names, last = path.split(b"/")
        folder = os.dup(self.root)
        for name in names:
            try:
                if made is not None and not os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False):
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                    made.append(name)
                inner = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            finally:
                os.close(folder)
            folder = inner
        return folder, last or b"."

    @contextlib.contextmanager
    def _beside(self, path: bytes) -> Iterator[tuple[int, bytes]]:
        folder, name = self.parent(path)
        try:
            yield folder, name
        finally:
            os.close(folder)

    @contextlib.contextmanager
    def opened(self, path: bytes, flags: int = os.O_RDONLY) -> Iterator[tuple[int, os.stat_result]]:
        with self._beside(path) as (folder, name):
            fd = os.open(name, flags | _SAFELY, dir_fd=folder)
        try:
            found = os.fstat(fd)
            if not flags & os.O_DIRECTORY and not stat.S_ISREG(found.st_mode):
                is_folder = stat.S_ISDIR(found.st_mode)
                raise OSError(*(errno.EISDIR, "it is a folder") if is_folder else (OTHER, "it is not a regular file"))
            yield fd, found
        finally:
            os.close(fd)

    def link(self, path: bytes) -> bytes:
        with contextlib.suppress(OSError, ValueError), self._beside(path) as (folder, name):
            return os.readlink(name, dir_fd=folder)
        return b""

    def get(self, path: bytes, offset: int, length: int) -> bytes:
        with self.opened(path) as (fd, found):
            content = b""
            while len(content) < length and (part := os.pread(fd, length - len(content), offset + len(content))):
                content += part
            return struct.pack("<QQ", found.st_ino, found.st_size) + content

    def list(self, path: bytes) -> bytes:
        listing = bytearray()
        with self.opened(path, os.O_DIRECTORY) as (fd, _), os.scandir(fd) as entries:
            for entry in entries:
                is_file, is_folder = entry.is_file(follow_symlinks=False), entry.is_dir(follow_symlinks=False)
                listing += b"%b%b\0" % (b"f" if is_file else b"d" if is_folder else b"?", os.fsencode(entry.name))
                if len(listing) > _MAX_LISTING:
                    raise OSError(OTHER, "it has too many entries")
        return bytes(listing)

    def remove(self, path: bytes) -> None:
        with self._beside(path) as (folder, name):
            try:
                os.unlink(name, dir_fd=folder)
            except IsADirectoryError:
                os.rmdir(name, dir_fd=folder)

    def date(self, path: bytes) -> bytes:
        with self._beside(path) as (folder, name):
            return struct.pack("<Q", os.stat(name, dir_fd=folder, follow_symlinks=False).st_mtime_ns % (1 << 64))

    def set_date(self, path: bytes, nanoseconds: int) -> None:
        with self.opened(path) as (fd, _):
            os.utime(fd, ns=(nanoseconds, nanoseconds))

    def set_mode(self, path: bytes, mode: int) -> None:
        with self.opened(path, os.O_DIRECTORY) as (fd, _):
            os.fchmod(fd, mode)


class Draft:
    """A file under a temporary name. Nobody waits for its writes, so it keeps its first failure for later."""

    def __init__(self, disk: Disk, path: bytes, like: bytes) -> None:
        self._name, self._made = b".toolcell-%b" % os.urandom(8).hex().encode(), list[bytes]()
        self._fds: list[int] = []
        self._failure: Exception | None = None
        self._before: os.stat_result | None = None
        try:
            if (path + b"/").startswith(disk.forbidden):
                raise ValueError("it is read-only to scripts, since the host runs or trusts it")
            # Renaming over a file would otherwise ignore that it is read-only.
            with contextlib.suppress(FileNotFoundError), disk.opened(like), disk.opened(like, os.O_WRONLY) as opened:
                self._before = opened[1]
            self._folder, self._final = disk.parent(path, self._made)
            self._fds.append(self._folder)
            mode = 0o600 if self._before else 0o666
            self._file = os.open(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=self._folder)
            self._fds.append(self._file)
        except (OSError, ValueError) as failure:
            self._failure = failure

    def write(self, content: bytes) -> None:
        try:
            while content and not self._failure:
                content = content[os.write(self._file, content) :]
        except OSError as failure:
            self._failure = failure

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def commit(self) -> bytes:
        self.check()
        if self._before:
            # Only a group that the user is in can be kept.
            with contextlib.suppress(OSError):
                os.fchown(self._file, -1, self._before.st_gid)
            os.fchmod(self._file, stat.S_IMODE(self._before.st_mode))
        os.rename(self._name, self._final, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        return b"1" * bool(self._made)

    def close(self) -> None:
        if self._fds:
            with contextlib.suppress(OSError):
                os.unlink(self._name, dir_fd=self._folder)
        while self._fds:
            os.close(self._fds.pop())
