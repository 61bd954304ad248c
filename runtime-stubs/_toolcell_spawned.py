"""The first code of a cell's own interpreter, off Linux: `ADDRESS FILE_BYTES OPEN_FILES PRELOAD...`."""

import os
import sys

import _toolcell_runner as runner


def connect(address: str) -> int:
    if sys.platform == "win32":
        return os.open(address, os.O_RDWR | os.O_BINARY)
    import _socket
    import resource

    limits = [(resource.RLIMIT_CORE, "0"), (resource.RLIMIT_FSIZE, sys.argv[2]), (resource.RLIMIT_NOFILE, sys.argv[3])]
    for kind, most in limits:
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (int(most) if hard == resource.RLIM_INFINITY else min(int(most), hard),) * 2)
    server = _socket.socket(_socket.AF_UNIX)
    server.connect(address)
    return server.detach()


control = connect(sys.argv[1])
os.dup2(control, runner.CONTROL)
os.close(control)
del sys.path[0]
runner.prepare()
runner.serve(None, sys.argv[4:])
