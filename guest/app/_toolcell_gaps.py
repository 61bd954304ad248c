"""Where WASI lacks something, the error says which runtime has it."""

from __future__ import annotations

import _thread
import concurrent.futures
import errno
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import wit_world as host

_WAY = "needs --runtime native"
_SIGABRT = 6


def _refusal(what: str, kind: type[Exception] = OSError) -> Callable[..., NoReturn]:
    def refuse(*args: object, **options: object) -> NoReturn:
        raise OSError(errno.ENOTSUP, f"{what} {_WAY}") if kind is OSError else kind(f"{what} {_WAY}")

    return refuse


def _explain_missing_modules() -> None:
    machinery = vars(sys.modules["_frozen_importlib"])
    find_and_load = machinery["_find_and_load_unlocked"]

    def explaining(name: str, importer: object) -> object:
        try:
            return find_and_load(name, importer)
        except ModuleNotFoundError as error:
            if _WAY not in error.msg:
                error.msg += f"; the wasm runtime has only pure-Python packages, and a native one {_WAY}"
            raise
        except ImportError as error:
            # As when a package's Python half cannot import a name from its native half.
            if "." not in name and _WAY not in str(error.msg) and _has_native_code(name):
                error.msg = f"{error.msg}\n{name} has native code, which {_WAY}"
            raise

    machinery["_find_and_load_unlocked"] = explaining


def _has_native_code(package: str) -> bool:
    found = (name for top in sys.path for _, _, names in os.walk(f"{top}/{package}") for name in names)
    return any(name.endswith((".so", ".pyd")) for name in found)


def _submit_at_once(self: object, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    try:
        future.set_result(function(*args, **options))
    except Exception as error:
        future.set_exception(error)
    return future


def install() -> None:
    _explain_missing_modules()
    process = _refusal("starting a process")
    vars(os).update(dict.fromkeys(["fork", "system", "execv", "execve", "posix_spawn"], process))
    vars(os).update(_exit=host.exit, abort=lambda: host.exit(-_SIGABRT))
    type.__setattr__(subprocess.Popen, "__init__", process)
    thread = _refusal("starting a thread", RuntimeError)
    vars(_thread)["start_new_thread"] = vars(threading)["_start_joinable_thread"] = thread
    type.__setattr__(concurrent.futures.ThreadPoolExecutor, "submit", _submit_at_once)
    network = _refusal("the network")
    vars(socket).update(dict.fromkeys(["getaddrinfo", "gethostbyname", "socketpair"], network))
    type.__setattr__(socket.socket, "__init__", network)
