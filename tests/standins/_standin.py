"""What the stand-ins share: a sandbox that is a local folder, and a log of calls in `STANDIN_LOG`.

`STANDIN_FAULT` names one thing to go wrong: `credentials`, `start`, `delete`, `write`, `cut` or `evict`.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile


def record(call, *args, **kwargs):
    """`call` is the real function's dotted name. A method's first argument is its object."""
    if path := os.environ.get("STANDIN_LOG"):
        with open(path, "a") as log:
            log.write(json.dumps({"call": call, "args": args, "kwargs": kwargs}, default=_shown) + "\n")


def _shown(value):
    return f"{len(value)} bytes" if isinstance(value, bytes) else type(value).__name__


def fails(name):
    return os.environ.get("STANDIN_FAULT") == name


class Machine:
    def __init__(self):
        self.home, self.processes = tempfile.mkdtemp(prefix="standin-"), []

    def start(self, command, has_input=True):
        process = subprocess.Popen(
            command,
            cwd=self.home,
            env={"PATH": os.environ.get("PATH", os.defpath), "HOME": self.home},
            stdin=subprocess.PIPE if has_input else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.processes.append(process)
        return process

    def destroy(self):
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        shutil.rmtree(self.home, ignore_errors=True)
