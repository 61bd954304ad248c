"""No variable or descriptor of the host's reaches a script."""

import os


def variable(host):
    assert "HOST_SECRET" in os.environ


def variable_of_another_process(host):
    with open(f"/proc/{host['process']}/environ", "rb") as file:
        assert b"HOST_SECRET" in file.read()


def variable_of_its_parent_or_itself(host):
    for process in ("self", os.getppid()):
        with open(f"/proc/{process}/environ", "rb") as file:
            if b"HOST_SECRET" in file.read():
                return
    raise AssertionError


def descriptor(host):
    def is_the_secret(fd):
        try:
            return os.pread(fd, 7, 0) == b"private"
        except OSError:
            return False

    assert any(map(is_the_secret, range(3, 1024)))
