"""The program that toolcell runs to reach a `Bridge`: `python _connector.py FOLDER COMMAND…`.

It hands its streams to Hermes's process, and ends as the far command does.
"""

import json
import os
import socket
import sys


def main(folder: str, command: list[str]) -> int:
    if sys.platform == "win32":
        sys.exit("Windows cannot hand streams over a socket")
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
        try:
            # A socket's path is limited to about 100 bytes.
            os.chdir(folder)
            connection.connect("socket")
            socket.send_fds(connection, [b"\n"], [0, 1, 2])
            connection.sendall(json.dumps(command).encode() + b"\n")
            ending = json.loads(lines.readline())
        except (OSError, ValueError):
            ending = "Hermes has released the environment"
    if isinstance(ending, int):
        return ending
    print(ending, file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
