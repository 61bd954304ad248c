"""Runs in Hermes's environment. Gives its Modal and Daytona classes a local shell in place of their services."""

import asyncio
import glob
import os
import subprocess
import threading
from types import SimpleNamespace
from unittest import mock

from tools.environments import base, daytona, managed_modal, modal

from tools import terminal_tool


class Service:
    """`stops` counts the times that Hermes stopped a sandbox."""

    def __init__(self, kind, home):
        self.stops = 0
        self._kind, self._home = kind, home
        terminal_tool._create_environment = self._create

    def _create(self, cwd, timeout, **_):
        kind = {"modal": modal.ModalEnvironment, "daytona": daytona.DaytonaEnvironment}.get(
            self._kind, managed_modal.ManagedModalEnvironment
        )
        # Their own constructors are what would call the service.
        environment = kind.__new__(kind)
        with mock.patch.object(kind, "get_temp_dir", lambda _: self._home):
            base.BaseEnvironment.__init__(environment, cwd, timeout)
        environment._persistent, environment._sync_manager = True, mock.Mock()
        getattr(self, f"_as_{self._kind}")(environment)
        return environment

    def _as_modal(self, environment):
        def asynchronous(function):
            return SimpleNamespace(aio=lambda *args, **_: asyncio.to_thread(function, *args))

        def execute(*command):
            output, code = self._run(command)
            stdout, stderr = (SimpleNamespace(read=asynchronous(lambda text=text: text)) for text in (output, ""))
            return SimpleNamespace(stdout=stdout, stderr=stderr, wait=asynchronous(lambda: code))

        environment._sandbox = SimpleNamespace(exec=asynchronous(execute), terminate=asynchronous(self._stop))
        environment._worker = modal._AsyncWorker()
        environment._worker.start()
        environment.init_session()

    def _as_daytona(self, environment):
        def execute(command, timeout):
            output, code = self._run(["sh", "-c", command])
            return SimpleNamespace(result=output, exit_code=code)

        process = SimpleNamespace(exec=execute)
        environment._sandbox = SimpleNamespace(id="x", state="", process=process, stop=self._stop, refresh_data=list)
        environment._lock, environment._SandboxState = threading.Lock(), mock.Mock()
        environment.init_session()

    def _as_managed(self, environment):
        def request(method, path, json, timeout):
            output, code = self._run(["bash", "-c", json["command"]], json["cwd"]) if "execs" in path else ("", 0)
            if path.endswith("/terminate"):
                self._stop()
            body = {"status": "completed", "output": output, "returncode": code}
            return SimpleNamespace(status_code=200, json=lambda: body)

        environment._request, environment._sandbox_id = request, "x"

    def _run(self, command, cwd=None):
        variables = {"PATH": os.defpath, "HOME": self._home, "TMPDIR": self._home}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, cwd=cwd or self._home, env=variables, text=True, **streams)
        return done.stdout, done.returncode

    def _stop(self):
        self.stops += 1
        # A real sandbox would take its processes with it.
        for relay in glob.glob(f"{self._home}/toolcell-relay-*/relay.py"):
            self._run(["python3", relay, '{"do": "stop"}'])
