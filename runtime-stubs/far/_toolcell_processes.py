"""The interpreters and commands that a far keeper starts, and how each is followed to its end."""

from __future__ import annotations

import _socket
import contextlib
import fcntl
import json
import os
import resource
import signal
import struct
import tempfile
import termios

import _toolcell_copy as copy
import _toolcell_forks as forks
import _toolcell_runner as runner
import _toolcell_tree as tree
from _toolcell_wire import Stream

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from _toolcell_keeper import Keeper

#: The keeper opens no more, which spares a child closing all that it could have.
MOST_DESCRIPTORS = 4096
_THREAD_STACK = 8 << 20
_MAX_ADDED_NOTES = 4 << 20
_WINDOW = struct.pack("4H", 30, 120, 0, 0)
_ENDING: dict[str, Any] = {
    "exit_code": 0,
    "cpu_seconds": 0,
    "peak_memory_kb": 0,
    "killed_for": None,
    "reached": [],
    "quarantined": [],
    "was_stopped": False,
    "has_tried_to_listen": False,
}


class Forked(BaseException):
    """Takes a new interpreter out of its keeper's frames."""


class Process:
    """It leads a process session. Its streams have the numbers after its own."""

    def __init__(self, keeper: Keeper, number: int) -> None:
        self.keeper, self.number, self.pid = keeper, number, 0
        self.reports = Stream(keeper.wire, number)
        self.streams = [self.reports]
        self.outputs: list[Stream] = []
        #: Once it is reaped.
        self.ending: dict[str, Any] | None = None
        self.is_reported = self.is_dropped = False
        self.killed_for: str | None = None
        #: The last signal that it was told to stop with.
        self.stopping = 0
        #: The keeper's children that are known to be its own.
        self.orphans: set[int] = set()

    def add_stream(self, place: int, source: int | None, sink: int | None = None) -> Stream:
        self.streams.append(Stream(self.keeper.wire, self.number + place, source, sink))
        return self.streams[-1]

    def owns(self, child: int) -> bool:
        if child in self.orphans or (child == self.pid and not self.ending):
            return True
        return bool(self.pid) and tree.session_of(child) in (self.pid, *self.orphans)

    def members(self) -> list[int]:
        return tree.families(filter(self.owns, self.keeper.children()))

    def has_members(self) -> bool:
        if self.keeper.adopts_orphans:
            return bool(self.members())
        try:
            os.killpg(self.pid, 0)
        except OSError:
            return False
        return True

    def stop(self, number: int) -> None:
        if self.pid:
            members = self.members()
            # Its id may be a stranger's by now, unless one of its own still has it.
            has_group = (
                not self.is_reported or not self.keeper.adopts_orphans or self.pid in map(tree.session_of, members)
            )
            tree.send(number, [-self.pid] * has_group + members + [self.pid] * (not self.ending))
            self.orphans.update(members)
        self.stopping = number

    def kill(self) -> None:
        self.stop(signal.SIGKILL)

    def reaped(self, status: int, usage: resource.struct_rusage) -> None:
        used = {"cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_memory_kb": usage.ru_maxrss}
        self.ending = {"exit_code": os.waitstatus_to_exitcode(status), **used}

    def report(self, kind: str, **ending: Any) -> None:
        self.catch_up()
        self.reports.send(json.dumps({kind: _ENDING | ending}).encode() + b"\n")

    def catch_up(self) -> None:
        for output in self.outputs:
            output.drain()

    def conclude(self) -> bool:
        """Reports its end, if that has come. True once nothing of it is left."""
        if not self.ending:
            return not self.pid and self.is_dropped
        if self.stopping == signal.SIGKILL:
            self.kill()
        has_members = self.has_members()
        if not self.is_reported and not (has_members and self.stopping):
            is_killed = self.ending["exit_code"] in (-signal.SIGKILL, 128 + signal.SIGKILL)
            reached = (
                ["Memory"] if is_killed and self.keeper.has_hit_memory_limit(self.ending["peak_memory_kb"]) else []
            )
            self.is_reported = True
            self.report(
                "Ended", **self.ending, killed_for=self.killed_for, reached=reached, was_stopped=bool(self.stopping)
            )
        return not has_members

    def close(self) -> None:
        self.reports.end()
        for stream in self.streams:
            stream.drain()
            stream.close()

    def _enter(self, fds: list[int]) -> None:
        """In a new child. `fds` become the standard three and descriptor 63."""
        keeper, limits = self.keeper, self.keeper.terms.limits
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        moved = [fcntl.fcntl(fd, fcntl.F_DUPFD, runner.CONTROL + 1) for fd in fds]
        for fd, number in zip(moved, (0, 1, 2, runner.CONTROL)):
            os.dup2(fd, number)
        os.closerange(3, runner.CONTROL)
        os.closerange(runner.CONTROL + 1, MOST_DESCRIPTORS + len(moved))
        tree.set_private(False)
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", 0) as score:
            score.write(b"1000")
        # It counts the stacks that threads reserve and barely use. As a backstop it allows for them.
        data = keeper.terms.data_bytes + (limits["memory_mb"] << 20) + limits["processes"] * _THREAD_STACK
        for kind, most in [
            (resource.RLIMIT_CORE, 0),
            (resource.RLIMIT_DATA, data),
            (resource.RLIMIT_FSIZE, limits["file_mb"] << 20),
            (resource.RLIMIT_NOFILE, limits["open_files"]),
        ]:
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)
        os.chdir(keeper.workspace)

    def _fork(self, fds: list[int], then: Callable[[], NoReturn]) -> None:
        try:
            self.pid = forks.fork()
            if not self.pid:
                try:
                    self._enter(fds)
                    then()
                except Exception as error:
                    os.write(2, f"toolcell: {error}\n".encode(errors="replace"))
                    os._exit(127)
        except OSError:
            _close(*set(fds))
            raise
        _close(*set(fds))


class Interpreter(Process):
    def __init__(self, keeper: Keeper, number: int, has_pipe: bool = False, merges_output: bool = False) -> None:
        super().__init__(keeper, number)
        (control, their_control), (stdout, their_stdout), (stderr, their_stderr) = _socket_pair(), os.pipe(), os.pipe()
        self._control = self.add_stream(1, control, os.dup(control))
        self._control.inspect = self._hear
        self.outputs = [self.add_stream(2, stdout), self.add_stream(3, stderr)]
        self._stdin = _nameless_file(keeper.private)
        their_stdin = os.dup(self._stdin)
        if has_pipe:
            os.close(their_stdin)
            their_stdin, stdin = os.pipe()
            self.add_stream(4, None, stdin)
        if merges_output:
            os.dup2(their_stdout, their_stderr)
        self._theirs = [their_stdin, their_stdout, their_stderr, their_control]
        #: Its first line, until that has come, and who waits for it.
        self._greeting: bytes | None = b""
        self._waker = 0
        self._checkpoint: int | None = None
        self._checkpoint_pid = 0
        self._earlier: set[int] = set()
        self._was_interrupted = False

    def spawn(self) -> None:
        def become_interpreter() -> NoReturn:
            raise Forked

        self._fork(self._theirs, become_interpreter)

    def wake(self, source: Interpreter, call: int) -> None:
        """The call is answered once the copy has said who it is."""
        stdin, stdout, stderr, control = self._theirs
        try:
            if source._checkpoint is None:
                raise ProcessLookupError("it has no checkpoint")
            self.orphans.add(source.checkpoint_pid())
            copy.send_descriptors(source._checkpoint, b"\1", [control, stdin, stdout, stderr])
        finally:
            source.drop_checkpoint()
            _close(*self._theirs)
        self._waker = call

    def _hear(self, data: bytes) -> bytes:
        if self._greeting is None:
            self.catch_up()
            return data
        line, is_whole, rest = (self._greeting + data).partition(b"\n")
        self._greeting = None if is_whole or not data or len(line) > 32 else line
        if self._greeting is None and self._waker:
            self.keeper.follow(self, int(line) if is_whole and line.isdigit() else 0, self._waker)
        return rest

    def catch_up(self) -> None:
        super().catch_up()
        self.keeper.note_used()

    def stdin(self, content: bytes) -> None:
        os.ftruncate(self._stdin, 0)
        with open(self._stdin, "wb", closefd=False) as file:
            file.seek(0)
            file.write(content)
            file.seek(0)

    def checkpoint(self, order: bytes) -> None:
        self.drop_checkpoint()
        if self._control.sink is not None and not self._control.unwritten:
            self._checkpoint, theirs = _socket_pair()
            os.set_blocking(self._checkpoint, False)
            # It has read all earlier orders, so there is room for this one.
            with contextlib.suppress(OSError):
                os.write(self._control.sink, order)
                copy.send_descriptors(self._control.sink, b"\1", [theirs])
            os.close(theirs)

    def checkpoint_pid(self) -> int:
        if self._checkpoint is not None and not self._checkpoint_pid:
            with contextlib.suppress(OSError, ValueError):
                self._checkpoint_pid = int(os.read(self._checkpoint, 16))
        return self._checkpoint_pid

    def drop_checkpoint(self) -> None:
        if self._checkpoint is not None:
            os.close(self._checkpoint)
        self._checkpoint, self._checkpoint_pid = None, 0

    def resume(self) -> None:
        self._earlier = set(self.members())

    def interrupt(self) -> None:
        """The second also kills what the run has started."""
        if not self.ending:
            tree.send(signal.SIGXCPU, [self.pid])
            if self._was_interrupted:
                self._kill_started()
        self._was_interrupted = True

    def settle(self) -> None:
        self._was_interrupted = False
        if not self.ending:
            self._kill_started()
            self.report("Settled")

    def _kill_started(self) -> None:
        tree.send(signal.SIGKILL, set(self.members()) - self._earlier - {self.pid})

    def owns(self, child: int) -> bool:
        """A daemon has left its process session, and is known to be its own only if it has no forks."""
        return super().owns(child) or self.keeper.is_stray_of(self, child)

    def reaped(self, status: int, usage: resource.struct_rusage) -> None:
        super().reaped(status, usage)
        self.stopping = signal.SIGKILL
        self._control.drain()

    def conclude(self) -> bool:
        # Its checkpoint outlasts it.
        return super().conclude() and self.is_dropped

    def close(self) -> None:
        super().close()
        self.drop_checkpoint()
        os.close(self._stdin)


class Command(Process):
    def start(self, arguments: tuple[bytes, ...], variables: Any, has_terminal: bool, notes: bytes) -> None:
        bash = self.keeper.bash()
        # Without SHELL, bash asks the user database.
        environment = {**os.environb, **dict(variables)} if variables is not False else {}
        environment[b"SHELL"] = os.fsencode(bash)
        self._notes, self._first_length = _nameless_file(self.keeper.private), len(notes)
        self._added = self.add_stream(2, None, self._notes)
        with open(self._notes, "wb", closefd=False) as file:
            file.write(notes)
            file.seek(0)
        if has_terminal and self.keeper.terms.tier == "landlock":
            raise ValueError("the landlock tier has no terminals on the far side; leave pty out")
        if has_terminal:
            output, stdin = _pseudo_terminal()
            ours, stdout = os.dup(output), stdin
        else:
            (stdin, ours), (output, stdout) = os.pipe(), os.pipe()
        self.outputs = [self.add_stream(1, output, ours)]
        self._strangers = set(self.keeper.children())

        def become_bash() -> NoReturn:
            if has_terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            # Its orphans stay beneath it, and so are known to be its own.
            tree.adopt_orphans()
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.execve(bash, [os.fsencode(bash), *arguments], environment)

        self._fork([stdin, stdout, stdout, os.dup(self._notes)], become_bash)

    def interrupt(self) -> None:
        if not self.stopping:
            self.stop(signal.SIGTERM)

    def reaped(self, status: int, usage: resource.struct_rusage) -> None:
        super().reaped(status, usage)
        # A daemon has left its process session, and is known only by having just become the keeper's child.
        arrivals = set(self.keeper.children()) - self._strangers
        self.orphans |= {child for child in arrivals if not self.keeper.is_claimed(child, self)}
        if notes := os.pread(self._notes, _MAX_ADDED_NOTES + 1, self._first_length):
            self._added.send(notes)


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)


def _socket_pair() -> tuple[int, int]:
    first, second = _socket.socketpair()
    return first.detach(), second.detach()


def _nameless_file(private: str) -> int:
    with contextlib.suppress(AttributeError, OSError):
        return os.memfd_create("toolcell")
    fd, path = tempfile.mkstemp(dir=private)
    os.unlink(path)
    return fd


def _pseudo_terminal() -> tuple[int, int]:
    ours, theirs = os.openpty()
    modes = termios.tcgetattr(theirs)
    # Lines end as they do without a terminal.
    modes[1] &= ~termios.ONLCR
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, _WINDOW)
    return ours, theirs
