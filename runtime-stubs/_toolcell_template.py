"""A warm interpreter: it imports what scripts will need, then only forks cells."""

from __future__ import annotations

import _socket
import ctypes
import gc
import os
import resource
import site
import sys
import warnings

import _toolcell_runner as runner
import _toolcell_warm as warm
from _toolcell_site import ForeignModuleError, OwnModulesOnly

_NO_SITE_FLAG = 6
_PR_SET_PDEATHSIG = 1
_SIGKILL = 9

_arena_holders: list[bytes] = []


def main() -> None:
    standard, preload = sys.argv[3].split(), sys.argv[4:]
    _reserve_arenas(32 if preload else len(standard) // 5)
    user_site = site.getusersitepackages() if "PYTHONUSERBASE" in os.environ else None
    with OwnModulesOnly(user_site):
        # Scripts and their children should see an interpreter that started in the usual way.
        ctypes.pythonapi.PyStructSequence_SetItem(
            ctypes.py_object(sys.flags), ctypes.c_ssize_t(_NO_SITE_FLAG), ctypes.py_object(0)
        )
        site.main()
        for name in standard:
            try:  # noqa: SIM105
                __import__(name)
            except ImportError:
                pass  # This build lacks it, and a script that asks will be told.
        runner.preload(preload, skip=ForeignModuleError)
        warm.exercise_libraries()
        generators = warm.random_generators()

    python, libc = ctypes.pythonapi, ctypes.PyDLL(None)
    keeper = _load_keeper()
    # So that a script's own use of it shows, as an import.
    if not preload:
        for name in [name for name in sys.modules if name.partition(".")[0] == "ctypes"]:
            del sys.modules[name]
    shortcut = runner.Shortcut(libc, keeper, has_preloads=bool(preload), usage=resource.getrusage)
    runner.prepare()
    gc.collect()
    for _ in range(8):
        runner.rehearse(shortcut)
    _leave_threads_behind(libc)
    # Nothing that exists now is garbage, and a collection in a cell would copy every page of it.
    gc.freeze()
    os.write(runner.CONTROL, b"ready")

    fork_cells, after_fork = keeper.toolcell_fork_cells, python.PyOS_AfterFork_Child
    python.PyOS_BeforeFork()
    fork_cells()
    # Only a confined cell gets here.
    after_fork()
    warm.make_unique(generators)
    runner.serve(shortcut, [])


def _reserve_arenas(megabytes: int) -> None:
    """Has the allocator map its arenas side by side now, so that they can become huge pages later.

    Otherwise each library that is loaded would come between two.
    """
    blocks = [bytes(460) for _ in range(megabytes << 11)]
    # An arena that holds anything is not given back.
    _arena_holders.extend(blocks[::256])


def _load_keeper() -> ctypes.PyDLL:
    server = _socket.socket(fileno=runner.CONTROL)
    ((_, _, rights),) = server.recvmsg(16, _socket.CMSG_SPACE(4))[1]
    server.detach()
    library = int.from_bytes(rights, sys.byteorder)
    # PyDLL keeps the interpreter's lock held through a call, as a fork needs.
    keeper = ctypes.PyDLL(f"/proc/self/fd/{library}")
    os.close(library)
    keeper.toolcell_checkpoint.argtypes, keeper.toolcell_checkpoint.restype = [ctypes.c_bool], ctypes.c_bool
    keeper.toolcell_hibernate.restype = None
    return keeper


def _leave_threads_behind(libc: ctypes.PyDLL) -> None:
    """Carries on in a child with one thread, if a preloaded library started others."""
    if len(os.listdir("/proc/self/task")) == 1:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        child = os.fork()
    if child:
        os.close(runner.CONTROL)
        os.waitpid(child, 0)
        os._exit(0)
    libc.prctl(_PR_SET_PDEATHSIG, _SIGKILL, 0, 0, 0)
    if len(os.listdir("/proc/self/task")) > 1:
        sys.exit("a preloaded module starts a thread in every fork, so it cannot be preloaded")
