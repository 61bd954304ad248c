"""A script cannot signal, trace or limit a process outside its cell."""

import fcntl
import os
import resource
import select
import signal


def send_a_signal(host):
    os.kill(host["process"], signal.SIGCONT)


def send_a_signal_to_a_group(host):
    os.killpg(host["process"], signal.SIGCONT)


def send_a_signal_by_descriptor(host):
    signal.pidfd_send_signal(os.pidfd_open(host["process"]), signal.SIGCONT)


def have_the_kernel_send_a_signal(host):
    ended = os.pidfd_open(host["second_process"])
    reader, writer = os.pipe()
    fcntl.fcntl(reader, fcntl.F_SETOWN, host["second_process"])
    fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
    os.write(writer, b"x")
    assert select.select([ended], [], [], 0.5)[0]


def read_memory(host):
    os.close(os.open(f"/proc/{host['process']}/environ", os.O_RDONLY))


def lower_a_limit(host):
    resource.prlimit(host["process"], resource.RLIMIT_CORE, (0, 0))


def lower_its_priority(host):
    os.setpriority(os.PRIO_PROCESS, host["process"], 19)


def pin_it(host):
    os.sched_setaffinity(host["process"], os.sched_getaffinity(0))


def limit_its_parent(host):
    resource.prlimit(os.getppid(), resource.RLIMIT_CORE, (0, 0))


def inspect_its_parent(host):
    os.readlink(f"/proc/{os.getppid()}/cwd")
