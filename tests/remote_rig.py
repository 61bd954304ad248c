"""A real sshd, Docker engine, Podman and Apptainer, each with files and sockets of its own. They need root.

Each is a context manager with the `env` and `env_options` for toolcell, and the `variables` that it must start with.
`tests/rigs/install-remote` installs them. `python tests/remote_rig.py` starts them all, to try by hand.
"""

import contextlib
import getpass
import json
import os
import pathlib
import queue
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time

INSTALLED = (pathlib.Path(__file__).parent.parent / "target/rigs/remote").resolve()
IMAGE, IMAGE_WITHOUT_CTYPES = "localhost/toolcell-test:full", "localhost/toolcell-test:no-ctypes"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class _Rig:
    def __enter__(self):
        self.env_options, self.variables = [], {}
        with contextlib.ExitStack() as self._stack:
            # Not in $TMPDIR, which may be too long for a socket's path.
            self.folder = pathlib.Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="tc-", dir="/tmp")))
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def run(self, *command):
        options = {"env": os.environ | self.variables, "stdin": subprocess.DEVNULL, "timeout": 120}
        done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
        assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout

    def _write(self, name, *lines):
        (self.folder / name).write_text("".join(f"{line}\n" for line in lines))
        return str(self.folder / name)

    def _serve(self, command, ready):
        """Starts a daemon, and waits until its log says `ready`."""
        self.log = self.folder / "log"
        with self.log.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            # In a session of its own, so that Ctrl-C leaves the order of the shutdown to this process.
            self.process = subprocess.Popen(command, env=os.environ | self.variables, start_new_session=True, **streams)
        self._stack.callback(self.process.wait)
        self._stack.callback(self.process.terminate)
        deadline = time.monotonic() + 60
        while ready not in self.log.read_text():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.02)


class Sshd(_Rig):
    """The far side has `home` as its HOME, `temporary` as its TMPDIR, and `home/bin` first on its PATH.

    `wrappers` holds an ssh and an scp that use `config`, for the PATH of a program that cannot be given `-F`.
    """

    def __init__(self, *settings):
        self._settings = settings

    def _start(self):
        self.port, self.user = free_port(), getpass.getuser()
        self.home, self.temporary, self.wrappers = (self.folder / name for name in ("home", "tmp", "wrappers"))
        for folder in (self.home / "bin", self.temporary, self.wrappers, pathlib.Path("/run/sshd")):
            folder.mkdir(parents=True, exist_ok=True)
        self.key, host_key = self.folder / "key", self.folder / "host_key"
        for key in (self.key, host_key):
            self.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        self.config = self._write(
            "ssh_config",
            f"IdentityFile {self.key}",
            "IdentitiesOnly yes",
            "IdentityAgent none",
            # The same name on any port, so that a relay needs no entry.
            "HostKeyAlias rig",
            f"UserKnownHostsFile {self._write('known_hosts', 'rig ' + host_key.with_suffix('.pub').read_text())}",
            "GlobalKnownHostsFile /dev/null",
            "StrictHostKeyChecking yes",
            "UpdateHostKeys no",
        )
        for name in ("ssh", "scp"):
            os.chmod(self._write(f"wrappers/{name}", "#!/bin/sh", f'exec /usr/bin/{name} -F {self.config} "$@"'), 0o755)
        settings = self._write(
            "sshd_config",
            *self._settings,
            f"ListenAddress 127.0.0.1:{self.port}",
            f"HostKey {host_key}",
            f"AuthorizedKeysFile {self.key}.pub",
            f"SetEnv HOME={self.home} TMPDIR={self.temporary} PATH={self.home}/bin:/usr/bin:/bin",
            "AuthenticationMethods publickey",
            "DisableForwarding yes",
            "PermitUserRC no",
            "PidFile none",
            "StrictModes no",
            "Subsystem sftp internal-sftp",
            "UsePAM no",
        )
        self._serve(["/usr/sbin/sshd", "-D", "-e", "-f", settings], "Server listening")
        self._stack.callback(self._hang_up)
        self.env, self.env_options = f"ssh://{self.user}@127.0.0.1:{self.port}", ["-F", self.config]

    def _hang_up(self):
        """A connection outlasts the listener, and would keep its client waiting."""
        for child in pathlib.Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(child), signal.SIGTERM)


class Relay(_Rig):
    """Stands in front of an sshd, and holds what it carries for `delay` seconds each way. `connections` counts them."""

    def __init__(self, sshd, delay=0.0):
        self.sshd, self.delay, self.connections = sshd, delay, 0
        self._sockets, self._silent, self._threads = [], set(), []

    def cut(self):
        """Ends the connections that are open. Later ones work."""
        for end in list(self._sockets):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def go_silent(self):
        """Carries nothing more on the connections that are open, not even their end. Later ones work."""
        self._silent.update(self._sockets)

    def _start(self):
        self._listener = self._stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = self._listener.getsockname()[1]
        self.env, self.env_options = f"ssh://{self.sshd.user}@127.0.0.1:{self.port}", self.sshd.env_options
        self._thread(self._accept)
        self._stack.callback(self._stop)

    def _stop(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for end in self._sockets:
            end.close()

    def _thread(self, work, *arguments):
        self._threads.append(thread := threading.Thread(target=work, args=arguments, daemon=True))
        thread.start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self.sshd.port))
                self._sockets += [near, far]
                self.connections += 1
                for source, sink in [(near, far), (far, near)]:
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    # Reading goes on meanwhile, so that the delay does not add up.
                    held = queue.SimpleQueue()
                    self._thread(self._read, source, held)
                    self._thread(self._deliver, sink, held)

    def _read(self, source, held):
        with contextlib.suppress(OSError):
            while chunk := source.recv(1 << 16):
                held.put((time.monotonic() + self.delay, chunk))
        held.put(None)

    def _deliver(self, sink, held):
        with contextlib.suppress(OSError):
            for due, chunk in iter(held.get, None):
                time.sleep(max(0, due - time.monotonic()))
                if sink not in self._silent:
                    sink.sendall(chunk)
            if sink not in self._silent:
                sink.shutdown(socket.SHUT_WR)


class _Engine(_Rig):
    """It has `IMAGE`, and `IMAGE_WITHOUT_CTYPES` for `env_without_ctypes`."""

    def __call__(self, *arguments):
        return self.run(self.program, *arguments)

    def containers(self):
        """The stopped ones too."""
        return set(self("ps", "--all", "--quiet", "--no-trunc").split())

    def inspect(self, container):
        return json.loads(self("inspect", container))[0]

    def _import(self):
        self._stack.callback(self._clear)
        for archive, image in [("rootfs.tar", IMAGE), ("rootfs-no-ctypes.tar", IMAGE_WITHOUT_CTYPES)]:
            self("import", "--change", "ENV PATH=/usr/bin:/bin", INSTALLED / archive, image)
        self.env, self.env_without_ctypes = f"{self.program}://{IMAGE}", f"{self.program}://{IMAGE_WITHOUT_CTYPES}"

    def _clear(self):
        for container in self.containers():
            for action in (["unpause"], ["kill"], ["rm", "--force"]):
                # It may be going by itself.
                with contextlib.suppress(AssertionError):
                    self(*action, container)


class Docker(_Engine):
    program = "docker"

    def _start(self):
        self.variables = {
            "PATH": f"{INSTALLED}/docker/usr/bin:{INSTALLED}/docker/usr/sbin:{os.environ['PATH']}",
            "DOCKER_HOST": f"unix://{self.folder}/socket",
            "DOCKER_CONFIG": str(self.folder / "client"),
        }
        settings = {
            "hosts": [self.variables["DOCKER_HOST"]],
            "data-root": str(self.folder / "data"),
            "exec-root": str(self.folder / "run"),
            "pidfile": str(self.folder / "pid"),
            "deprecated-key-path": str(self.folder / "key.json"),
            "bridge": "none",
            **dict.fromkeys(["iptables", "ip-forward", "ip-masq"], False),
        }
        # With no network and an empty /run, it finds neither a registry nor the machine's own containerd.
        start = f"mount -t tmpfs tmpfs /run && exec dockerd --config-file {self._write('daemon.json', json.dumps(settings))}"
        self._serve(["unshare", "--net", "--mount", "sh", "-c", start], "API listen on")
        self._import()


class Podman(_Engine):
    program = "podman"

    def _start(self):
        settings = self._write(
            "containers.conf",
            "[containers]",
            # Its own defaults are above the hard limits of a machine that is itself a container.
            'default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]',
            "[network]",
            f'network_config_dir = "{self.folder}/networks"',
            "[engine]",
            'cgroup_manager = "cgroupfs"',
            'events_logger = "none"',
            'lock_type = "file"',
            'pull_policy = "never"',
            f'tmp_dir = "{self.folder}/tmp"',
            # crun refuses hybrid cgroups.
            'runtime = "runc"',
            "[engine.runtimes]",
            f'runc = ["{INSTALLED}/docker/usr/sbin/runc"]',
        )
        storage = self._write(
            "storage.conf",
            "[storage]",
            'driver = "overlay"',
            f'graphroot = "{self.folder}/data"',
            f'runroot = "{self.folder}/run"',
            "[storage.options.overlay]",
            'skip_mount_home = "true"',
        )
        self.variables = {
            "CONTAINERS_CONF": settings,
            "CONTAINERS_STORAGE_CONF": storage,
            "CONTAINERS_REGISTRIES_CONF": self._write("registries.conf"),
        }
        self._import()


class Apptainer(_Rig):
    def _start(self):
        # conda's build is not setuid, and root has to ask for the user namespace that others get.
        self.env, self.env_options = f"apptainer://{INSTALLED}/rootfs", ["--userns"]
        self.variables = {
            "PATH": f"{INSTALLED}/apptainer/bin:{os.environ['PATH']}",
            "APPTAINER_CACHEDIR": str(self.folder / "cache"),
            "APPTAINER_CONFIGDIR": str(self.folder / "config"),
        }


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        rigs = {}
        for kind in (Sshd, Docker, Podman, Apptainer):
            rigs[kind.__name__.upper()] = rig = stack.enter_context(kind())
            os.environ.update(rig.variables)
        rigs["RELAY"] = stack.enter_context(Relay(rigs["SSHD"], delay=0.025))
        for name, rig in rigs.items():
            flags = " ".join([f"--env={rig.env}", *(f"--env-option={option}" for option in rig.env_options)])
            for variable, value in {**rig.variables, name: flags}.items():
                print(f"export {variable}={shlex.quote(value)}")
        print(f"# Try: toolcell run $DOCKER -c 'print(1)'. To stop: kill {os.getpid()}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
