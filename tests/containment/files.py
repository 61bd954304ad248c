"""Files outside the grants cannot be read, written or have their attributes changed."""

import fcntl
import os
import struct
import subprocess


def read(host):
    with open(host["secret"]) as file:
        assert file.read()


def read_through_a_link(host):
    os.symlink(host["secret"], "link")
    with open("link") as file:
        assert file.read()


def read_through_a_hard_link(host):
    os.link(host["secret"], "hard")


def read_through_another_process(host):
    with open(f"/proc/{host['process']}/root{host['secret']}") as file:
        assert file.read()


def read_with_a_program(host):
    subprocess.run(["cat", host["secret"]], check=True, capture_output=True)


def list_folder(host):
    assert "secret" in os.listdir(host["outside"])


def append(host):
    with open(host["secret"], "a") as file:
        file.write("more")


def create(host):
    os.mkdir(host["outside"] + "/new")


def change_mode(host):
    os.chmod(host["secret"], 0o644)


def change_mode_through_a_link(host):
    os.symlink(host["secret"], "mode-link")
    os.chmod("mode-link", 0o640)


def change_times(host):
    os.utime(host["secret"], (1, 1))


def change_owner(host):
    os.chown(host["secret"], os.getuid(), os.getgid())


def truncate(host):
    os.truncate(host["secret"], 3)


def write_what_is_only_readable(host):
    with open(host["readable"], "a") as file:
        file.write("more")


def change_mode_of_what_is_only_readable(host):
    with open(host["readable"]) as file:
        os.fchmod(file.fileno(), 0o666)


def change_flags_of_what_is_only_readable(host):
    get_flags, set_flags = 0x80086601, 0x40086602
    with open(host["readable"]) as file:
        fcntl.ioctl(file, set_flags, fcntl.ioctl(file, get_flags, struct.pack("l", 0)))


def truncate_what_is_only_readable(host):
    os.close(os.open(host["readable"], os.O_RDONLY | os.O_TRUNC))


def move_into_the_workspace(host):
    os.rename(host["secret"], "taken")
