"""A far cell's keeper. It answers the server, holds the limits, and ends the cell when the server is done or gone."""

from __future__ import annotations

import _socket
import contextlib
import errno
import marshal
import os
import select
import shutil
import signal
import sys
import time

import _toolcell_residue as residue
import _toolcell_tree as tree
import _toolcell_wire as wire
from _toolcell_disk import OTHER, Disk, Draft
from _toolcell_mailbox import Mailbox
from _toolcell_processes import Command, Forked, Interpreter, Process
from _toolcell_wire import Stream

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from _toolcell_place import Terms

#: Its exit codes: the server has closed the cell, or the channel, or something has failed.
CLOSED, LEFT, FAILED = 0, 3, 4
#: The seconds of silence after which the server is taken to be gone.
PATIENCE = 45
_CONNECTIONS = 2
_LATER = object()
#: The orders that concern one interpreter, command or draft.
_ORDERS = {b"interrupt", b"kill", b"settle", b"resume", b"stdin", b"checkpoint", b"write", b"check", b"commit"}


class _ClosedError(Exception):
    pass


def keep(terms: Terms, private: str, is_reusable: bool) -> NoReturn:
    """Only an interpreter leaves it, by raising `Forked`."""
    code, keeper = FAILED, None
    try:
        keeper = Keeper(terms, private)
        keeper.serve(is_reusable)
    except Forked:
        raise
    except _ClosedError:
        code = CLOSED
    except (EOFError, ConnectionError):
        code = LEFT
    except BaseException as error:
        os.write(2, f"its keeper has failed: {error}\n".encode(errors="replace"))
    try:
        if keeper:
            keeper.end(code == CLOSED)
    finally:
        os._exit(code)


class Keeper:
    def __init__(self, terms: Terms, private: str) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        self.terms, self.private, self.wire = terms, private, wire.Wire()
        self.workspace = terms.workspace or f"{private}/workspace"
        for name in ("home", "lib", "out", "rpc", "tmp"):
            os.mkdir(f"{private}/{name}", 0o700)
        if not terms.workspace:
            os.mkdir(self.workspace, 0o700 if terms.is_writable else 0o500)
        for name, content in terms.files.items():
            self._create(f"lib/{name}".encode(), content)
        terms.set_folders(private)
        self.adopts_orphans = tree.adopt_orphans()
        self._disks = {b"private": Disk(private, []), b"workspace": Disk(self.workspace, terms.forbidden)}
        self._mailbox = Mailbox(self.wire, f"{private}/rpc", terms.limits["message_mb"] << 20)
        self._held: dict[int, Any] = {}
        self._processes: list[Process] = []
        self._used: list[str] = []
        self._memory, self._scratch = terms.limits["memory_mb"] << 20, terms.limits["scratch_mb"] << 20
        self._memory_kills = tree.kills_for_memory()
        self._accepted: list[int] = []
        self._readers: dict[int, Callable[[], object]] = {wire.INPUT: self._hear}
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._readers[self._signals] = self._reap
        if self._mailbox.events is not None:
            self._readers[self._mailbox.events] = self._mailbox.notice
        if terms.proxy_port:
            self._listen(terms.proxy_port)
        self._heard_at = self._busy_at = time.monotonic()

    def serve(self, is_reusable: bool) -> NoReturn:
        facts = {"private": self.private, "workspace": self.workspace, "python": sys.executable}
        facts |= {"version": sys.version.split()[0]}
        abilities = {"has_checkpoints": self.adopts_orphans, "is_reusable": is_reusable}
        self.wire.unsent += wire.note({"Ready": {**facts, **abilities, "python_path": os.environ.get("PYTHONPATH")}})
        chores = [self._beat, self._hold_limits, self._hold_scratch, self._poll_mailbox]
        due = [self._heard_at + 0.02] * len(chores)
        while True:
            self.wire.flush()
            self._wait(min(due) - time.monotonic())
            for place, chore in enumerate(chores):
                if (now := time.monotonic()) >= due[place]:
                    pause = chore(now)
                    # None takes more than a tenth of its time.
                    due[place] = now + max(pause, 10 * (time.monotonic() - now))
                elif chore == self._poll_mailbox and self._busy_at + 0.1 > now:
                    due[place] = min(due[place], now + self._mailbox_pause(now))

    def _wait(self, seconds: float) -> None:
        poll, handlers = select.poll(), dict(self._readers)
        for stream in self.wire.streams.values():
            if stream.source is not None and stream.credit > 0:
                handlers[stream.source] = stream.read
        for fd in handlers:
            poll.register(fd, select.POLLIN)
        for stream in self.wire.streams.values():
            if stream.sink is not None and stream.unwritten:
                handlers[stream.sink] = stream.write
                poll.register(stream.sink, select.POLLOUT)
        if self.wire.unsent:
            handlers[wire.OUTPUT] = self.wire.flush
            poll.register(wire.OUTPUT, select.POLLOUT)
        for fd, _ in poll.poll(max(seconds, 0) * 1000):
            handlers[fd]()

    def _hear(self) -> None:
        self._heard_at = time.monotonic()
        for call, payload in self.wire.calls():
            self._busy_at = self._heard_at
            name, *fields = marshal.loads(payload)
            self._call = call
            try:
                if name in _ORDERS:
                    held = self._held.get(fields[0])
                    answer = held and getattr(held, name.decode())(*fields[1:])
                else:
                    answer = getattr(self, f"_{name.decode()}")(*fields)
            except (OSError, ValueError) as error:
                if not call:
                    raise RuntimeError(f"{name.decode()}: {error}") from None
                self._fail(call, error)
            else:
                if call and answer is not _LATER:
                    self.wire.send(wire.CALL, call, b"\0" + (answer or b""))

    def _fail(self, call: int, error: Exception) -> None:
        number, text = getattr(error, "errno", None) or OTHER, getattr(error, "strerror", None) or str(error)
        text += f" (os error {number})" if text == os.strerror(number) else ""
        self.wire.send(wire.CALL, call, bytes([number]) + text.encode(errors="replace"))

    def _add(self, process: Process) -> None:
        self._held[process.number] = process
        self._processes.append(process)

    def _spawn(self, number: int, has_pipe: bool, merges_output: bool) -> None:
        self._add(interpreter := Interpreter(self, number, has_pipe, merges_output))
        interpreter.spawn()

    def _wake(self, source: int, number: int) -> object:
        if not self.adopts_orphans:
            raise OSError(OTHER, "the Python there lacks ctypes")
        self._check_room(4)
        self._add(interpreter := Interpreter(self, number))
        interpreter.wake(self._held[source], self._call)
        return _LATER

    def follow(self, interpreter: Interpreter, pid: int, call: int) -> None:
        """A script may have named any process."""
        if not tree.is_beneath(pid) or any(process.pid == pid for process in self._processes):
            return self._fail(call, ProcessLookupError("its interpreter has ended"))
        for process in self._processes:
            process.orphans.discard(pid)
        interpreter.pid, interpreter.orphans = pid, set()
        self.wire.send(wire.CALL, call, b"\0")

    def _start(self, number: int, *fields: Any) -> bytes:
        self._check_room(1)
        self._add(command := Command(self, number))
        command.start(*fields)
        return command.pid.to_bytes(4, "little")

    def _check_room(self, tasks: int) -> None:
        most = self.terms.limits["processes"]
        if sum(len(tree.threads(pid)) for pid in tree.families(self.children())) + tasks > most:
            raise OSError(
                OTHER, f"the cell is at its limit of {most} processes; end one, or raise processes in the profile"
            )

    def _drop(self, number: int) -> None:
        held = self._held.pop(number, None)
        if isinstance(held, Process):
            held.is_dropped = True
            held.kill()
            self._conclude()
        elif held:
            held.write() if isinstance(held, Stream) else None
            held.close()

    def _disk(self, disk: bytes, question: bytes, *fields: Any) -> Any:
        return getattr(self._disks[disk], question.decode())(*fields)

    def _put(self, number: int, disk: bytes, path: bytes, like: bytes) -> None:
        self._held[number] = Draft(self._disks[disk], path, like)

    def _create(self, name: bytes, content: bytes) -> None:
        """Only before a script runs."""
        with open(f"{self.private}/{name.decode()}", "xb") as file:
            file.write(content)

    def _lower_memory(self, most: int) -> None:
        self._memory = most

    def _check_guards(self) -> None:
        if not self.terms.are_current(self._disks[b"workspace"].root):
            raise OSError(errno.ESTALE, "the workspace has been replaced, or has other repositories now")

    def _close(self) -> None:
        raise _ClosedError

    def _listen(self, port: int) -> None:
        listener = _socket.socket()
        listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.listen(128)
        fd, arrivals = listener.detach(), Stream(self.wire, _CONNECTIONS)
        os.set_blocking(fd, False)

        def accept() -> None:
            with contextlib.suppress(OSError), _as_socket(fd) as listener:
                self._accepted.append(listener._accept()[0])
                arrivals.send(b"+")

        self._readers[fd] = accept

    def _accept(self, number: int) -> None:
        def end_input(fd: int) -> None:
            with _as_socket(fd) as connection:
                connection.shutdown(_socket.SHUT_WR)

        fd = self._accepted.pop(0)
        stream = self._held[number] = Stream(self.wire, number, fd, os.dup(fd))
        stream.at_end = end_input

    def bash(self) -> str:
        if found := shutil.which("bash", path="/bin:/usr/bin") or shutil.which("bash"):
            return found
        raise OSError(OTHER, "the environment has no bash")

    def children(self) -> list[int]:
        return tree.children(os.getpid())

    def is_claimed(self, child: int, asker: Process) -> bool:
        """Whether it is a checkpoint, or plainly another's."""
        checkpoints = [process.checkpoint_pid() for process in self._processes if isinstance(process, Interpreter)]
        others = [process for process in self._processes if process is not asker]
        return child in checkpoints or any(Process.owns(process, child) for process in others)

    def is_stray_of(self, interpreter: Interpreter, child: int) -> bool:
        others = [other for other in self._processes if isinstance(other, Interpreter) and other is not interpreter]
        is_alone = not interpreter.is_reported and all(other.is_reported for other in others)
        return is_alone and bool(interpreter.pid) and not self.is_claimed(child, interpreter)

    def has_hit_memory_limit(self, peak_kb: int) -> bool:
        """Whether that is why a process was killed. Only a container shows what the kernel has done."""
        before, self._memory_kills = self._memory_kills, tree.kills_for_memory()
        return self._memory_kills > before or peak_kb << 10 > self._memory

    def note_used(self) -> None:
        """Spares the server asking about folders that are empty."""
        with contextlib.suppress(OSError):
            names = [name for name in os.listdir(self.private) if name.startswith(("out", "workspace"))]
            used = [path for name in sorted(names) if _has_entries(path := f"{self.private}/{name}")][:1000]
            if used != self._used:
                self._used = used
                self.wire.unsent += wire.note({"Used": [path for path in used if path.isprintable()]})

    def _reap(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._signals, 4096)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                for process in self._processes:
                    if process.pid == ended[0] and not process.ending:
                        process.reaped(*ended[1:])
        self._conclude()

    def _conclude(self) -> None:
        for process in [process for process in self._processes if process.conclude()]:
            process.close()
            self._processes.remove(process)
            self._held.pop(process.number, None)

    def _beat(self, now: float) -> float:
        if now - self._heard_at > PATIENCE:
            raise EOFError
        self.wire.unsent += wire.BEAT
        return 1

    def _mailbox_pause(self, now: float) -> float:
        return 0.25 if self._mailbox.events is not None else 0.001 if now - self._busy_at < 5 else 0.01

    def _poll_mailbox(self, now: float) -> float:
        self._mailbox.collect()
        return self._mailbox_pause(now)

    def _hold_limits(self, now: float) -> float:
        """A limit ends the interpreter or command that takes the most."""
        self._conclude()
        everyone = tree.families(self.children())
        if sum(map(tree.resident, everyone)) > self._memory and sum(map(tree.share, everyone)) > self._memory:
            self._kill_heaviest("Memory", tree.resident)
        elif sum(len(tree.threads(pid)) for pid in everyone) > self.terms.limits["processes"]:
            self._kill_heaviest("Tasks", lambda pid: len(tree.threads(pid)))
        return 0.02 if now - self._busy_at < 5 else 0.1

    def _kill_heaviest(self, limit: str, weigh: Callable[[int], int]) -> None:
        weighed = [(sum(map(weigh, process.members())), place) for place, process in enumerate(self._processes)]
        if weighed:
            heaviest = self._processes[max(weighed)[1]]
            heaviest.killed_for = limit
            heaviest.kill()

    def _hold_scratch(self, now: float) -> float:
        if not self.terms.watches_scratch:
            return 3600
        # What has been punished once is let stand, so that a session can go on to remove it.
        if (
            used := residue.used_bytes(self.terms.scratch_roots or [self.private], self.terms.is_container)
        ) > self._scratch:
            for process in self._processes:
                process.killed_for = "Scratch"
                process.kill()
            self._scratch = used + (1 << 20)
        else:
            self._scratch = min(self._scratch, max(used + (1 << 20), self.terms.limits["scratch_mb"] << 20))
        return 0.1

    def end(self, is_heard: bool) -> None:
        tree.end_all(process.pid for process in self._processes if process.pid and process.has_members())
        for held in self._held.values():
            if isinstance(held, Draft):
                held.close()
        _remove_tree(self.private)
        if is_heard:
            # The next keeper starts at a frame's start.
            wire.write_all(self.wire.unsent, PATIENCE)


@contextlib.contextmanager
def _as_socket(fd: int) -> Any:
    """The keeper holds bare descriptors, since a forked interpreter would close an object's again."""
    wrapped = _socket.socket(fileno=fd)
    try:
        yield wrapped
    finally:
        wrapped.detach()


def _has_entries(folder: str) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(entries)
    except OSError:
        return os.path.isdir(folder)


def _remove_tree(path: str) -> None:
    with contextlib.suppress(OSError, RecursionError):
        return shutil.rmtree(path)
    # A script has made it very deep, or taken its owner's rights away.
    import subprocess

    script, quiet = 'chmod -R u+rwx -- "$1"; rm -rf -- "$1"', subprocess.DEVNULL
    subprocess.run(["/bin/sh", "-c", script, "sh", path], env={}, stdin=quiet, stdout=quiet, stderr=quiet, check=False)
