"""A far place's first process. It imports what scripts will need, then only forks one keeper after another.

It never reads the channel or runs a user's code, so no cell finds another's data in the memory that it inherits.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import pwd
import random
import resource
import shutil
import signal
import site
import sys
import tempfile

import _toolcell_copy as copy
import _toolcell_forks as forks
import _toolcell_keeper as keeper
import _toolcell_residue as residue
import _toolcell_runner as runner
import _toolcell_session as session
import _toolcell_tree as tree
import _toolcell_warm as warm
import _toolcell_wire as wire
from _toolcell_processes import MOST_DESCRIPTORS, Forked

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


class Terms:
    """What the server has said of this place, in `src/runtime/remote/boot.rs`."""

    #: None for a throw-away one.
    workspace: str | None
    is_writable: bool
    #: The host's folders that are mounted here, or those that a toolcell here lets scripts write to.
    shared: list[str]
    #: Whether it serves another cell: "never", "always", or else the kind of wall within which nothing may be left.
    reuse: str
    is_container: bool
    has_own_home: bool
    #: The tier of the toolcell that confines the place, if one does.
    tier: str | None
    #: Those that the profile sets.
    named_variables: list[str]
    #: Those that scripts get of what the place has, unless they get all.
    kept_variables: list[str] | None
    #: The modules that a script's subprocesses need as files.
    library: list[str]
    git_config: tuple[str, str]
    warm: str
    preload: list[str]
    proxy_port: int | None
    watches_scratch: bool
    limits: dict[str, int]

    def __init__(self, text: bytes, sources: dict[bytes, bytes]) -> None:
        vars(self).update(json.loads(text))
        self.files = {f"{name}.py": sources[name.encode()] for name in self.library}
        self.files[self.git_config[0]] = self.git_config[1].encode()
        self.adopts_orphans = tree.adopt_orphans()
        #: The paths that the toolcell here forbids making.
        self.forbidden = tree.meet_toolcell(hides_processes=self.tier == "landlock") if self.tier else []
        self.scratch_roots = residue.writable_mounts(self.shared) if self.is_container else []
        self.data_bytes = 0
        if self.workspace is not None:
            self._named = os.path.abspath(os.path.expanduser(self.workspace))
            self.workspace = os.path.realpath(self._named)
            if not os.path.isdir(self.workspace) or not os.access(self.workspace, os.R_OK | os.X_OK):
                sys.exit(f"workspace {self.workspace} is not a folder that can be entered there")
        self._at_first = self._survey()

    def _survey(self) -> object:
        found = self.workspace and os.stat(self._named)
        folders = [*filter(None, [self.workspace]), *map(os.path.expanduser, self.shared)]
        return found and (found.st_dev, found.st_ino), self.tier and residue.repositories(folders)

    def are_current(self, workspace: int) -> bool:
        """Whether the workspace is still the folder that a keeper has open, with the repositories that are guarded."""
        is_open = not self.workspace or os.path.samestat(os.fstat(workspace), os.stat(self._named))
        return is_open and self._survey() == self._at_first

    def set_folders(self, private: str) -> None:
        folders = {"TMPDIR": f"{private}/tmp", "TOOLCELL_OUT": f"{private}/out"}
        folders |= {"HOME": f"{private}/home"} if self.has_own_home else {}
        os.environ.update({name: path for name, path in folders.items() if name not in self.named_variables})


def main(text: bytes, sources: dict[bytes, bytes]) -> None:
    terms = Terms(text, sources)
    os.chdir("/")
    _complete_variables(terms)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, MOST_DESCRIPTORS), most_files))
    temporary = "/tmp" if "TMPDIR" in terms.named_variables else tempfile.gettempdir()
    is_walled = terms.reuse not in ("never", "always")
    # Before a cell's folders take the place of the wall's own.
    outer = os.environ.get("TOOLCELL_OUT", "")
    _warm_up(terms, temporary)
    generators, shortcut = warm.random_generators(), copy.Shortcut()
    left = residue.Residue(terms.reuse, terms.shared, outer) if is_walled else None
    # Any other process that holds the channel could be made to stand in for this one.
    is_sealed = bool(tree.libc) and (os.getpid() == 1 if terms.reuse == "container" else terms.adopts_orphans)
    is_reusable = terms.reuse == "always" or bool(left and is_sealed and left.is_none())
    terms.data_bytes = tree.data_bytes()
    gc.collect()
    gc.freeze()
    os.write(wire.OUTPUT, b"toolcell-says:\n")
    with contextlib.suppress(Forked):
        _keep_cells(terms, temporary, left, is_reusable)
    for name in ("stdin", "stdout", "stderr"):
        session.renew_stream(name)
    random.seed()
    warm.make_unique(generators)
    runner.prepare()
    runner.serve(shortcut, [])


def _complete_variables(terms: Terms) -> None:
    for name in set(os.environ) - set(terms.kept_variables or os.environ):
        del os.environ[name]
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = "user"
    for name, value in [("USER", user), ("LOGNAME", user), ("PATH", os.defpath)]:
        os.environ.setdefault(name, value)
    if site.ENABLE_USER_SITE and os.path.isdir(site.getusersitepackages()):
        os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    if os.path.dirname(sys.executable) not in os.get_exec_path():
        os.environ["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    for name in list(os.environ):
        # A toolcell's own, or what an engine was told to pass on as nothing.
        if name.startswith(("TOOLCELL_RPC", "TOOLCELL_PYTHON")) or (
            name.lower().endswith("_proxy") and not os.environ[name]
        ):
            del os.environ[name]


def _warm_up(terms: Terms, temporary: str) -> None:
    """Libraries write their caches to a folder that no cell gets, and what they print does not reach the channel."""
    channel = os.dup(wire.OUTPUT)
    os.dup2(2, wire.OUTPUT)
    private = tempfile.mkdtemp(prefix="toolcell-", dir=temporary)
    try:
        for name in ("home", "tmp"):
            os.mkdir(f"{private}/{name}")
        terms.set_folders(private)
        for name in terms.warm.split():
            with contextlib.suppress(ImportError):
                __import__(name)
        runner.preload(terms.preload)
        warm.exercise_libraries()
    finally:
        shutil.rmtree(private, ignore_errors=True)
    runner.flush()
    os.dup2(channel, wire.OUTPUT)
    os.close(channel)


def _keep_cells(terms: Terms, temporary: str, left: residue.Residue | None, is_reusable: bool) -> NoReturn:
    """Only an interpreter leaves it, by raising `Forked`."""
    for fd in (wire.INPUT, wire.OUTPUT):
        os.set_blocking(fd, False)
    while True:
        private = os.path.realpath(tempfile.mkdtemp(prefix="toolcell-", dir=temporary))
        if os.getpid() == 1 and not tree.libc:
            # Only this process could adopt a checkpoint, and the container goes with it.
            keeper.keep(terms, private, False)
        is_private = tree.set_private(True)
        if not (pid := forks.fork()):
            # The landlock tier's supervisor must read its memory, and no script there can.
            tree.set_private(terms.tier != "landlock")
            keeper.keep(terms, private, is_reusable)
        status = _wait_for(pid)
        is_clean = tree.end_all() and (is_private or left is None)
        tree.set_private(not is_clean or terms.tier != "landlock")
        shutil.rmtree(private, ignore_errors=True)
        if status != keeper.CLOSED:
            os._exit(status != keeper.LEFT)
        if not (is_reusable and is_clean and (left is None or left.is_none())):
            wire.write_all(wire.note("Retired"), keeper.PATIENCE)
            os._exit(0)


def _wait_for(keeper_pid: int) -> int | None:
    """Its exit code, or None if it was killed or stopped, or this process was told to end."""
    ending = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, *ending})
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
        if pid == keeper_pid and os.WIFEXITED(status):
            return os.WEXITSTATUS(status)
        # With a time limit, since a preloaded library's thread may take the signal.
        heard = None if pid else signal.sigtimedwait({signal.SIGCHLD, *ending}, 1)
        if pid == keeper_pid or (heard and heard.si_signo in ending):
            os.write(2, b"its keeper was killed\n")
            return None
