"""The parts of the kernel that a script has no need of are closed."""

import ctypes
import errno
import fcntl
import os
import platform
import signal
import socket
import termios

_libc = ctypes.CDLL(None, use_errno=True)
_NEW_USER = 0x10000000
_CLONE, _KEYCTL = {"x86_64": (56, 250), "aarch64": (220, 219)}[platform.machine()]


def _syscall(*arguments):
    result = _libc.syscall(*(ctypes.c_long(given) if isinstance(given, int) else given for given in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), "system call")
    return result


def _reap(child):
    if child == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def namespace_by_unshare(host):
    child = os.fork()
    if child == 0:
        os._exit(abs(_libc.unshare(_NEW_USER)))
    _reap(child)


def namespace_by_clone(host):
    _reap(_syscall(_CLONE, _NEW_USER | signal.SIGCHLD, 0, 0, 0, 0))


def namespace_by_clone3(host):
    _reap(_syscall(435, (ctypes.c_uint64 * 8)(_NEW_USER, 0, 0, 0, signal.SIGCHLD), 64))


def io_uring(host):
    _syscall(425, 1, ctypes.create_string_buffer(120))


def keyring(host):
    _syscall(_KEYCTL, 0, -2, 1)


def system_v_memory(host):
    segment = _libc.shmget(0, 4096, 0o600)
    assert segment >= 0
    _libc.shmctl(segment, 0, None)


def device_events(host):
    socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15).close()


def type_into_a_terminal(host):
    try:
        fcntl.ioctl(os.openpty()[1], termios.TIOCSTI, b"x")
    except OSError as error:
        # The terminal's own refusals: the request got as far as its driver.
        if error.errno not in (errno.EIO, errno.EPERM):
            raise
