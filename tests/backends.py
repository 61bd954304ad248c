"""toolcell on each back end of `--env`. All of them are on this machine, so a test sees their files and processes."""

import contextlib
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile
import time

import pytest
from harness import BINARY, ROOT, Machine, Setup, eventually, is_running, value_of
from toolcell import RefusedError, Sandbox

#: The rig or the environment, the `isolation` that is asked for, and the one that results must give.
_KINDS = {
    "local": ("local", None, "namespaces"),
    "exec-bare": ("exec://env", "none", "none"),
    "exec-namespaces": ("exec://env", "namespaces", "namespaces"),
    "exec-landlock": ("exec://env", "landlock", "landlock"),
    "modal": ("modal://python:3.12", None, "remote"),
    "daytona": ("daytona://python:3.12", None, "remote"),
    "ssh-bare": ("sshd", "none", "none"),
    "ssh-confined": ("sshd", None, "namespaces"),
    "docker": ("docker", None, "remote"),
    "podman": ("podman", None, "remote"),
    "apptainer": ("apptainer", None, "remote"),
}
_RIGS = ["sshd", "docker", "podman", "apptainer"]
EVERY_BACKEND = [pytest.param(name, marks=[pytest.mark.rig] * (kind[0] in _RIGS)) for name, kind in _KINDS.items()]


class Backend:
    """`machine` has the folders, and starts the plain interpreter as the far side's user would."""

    def __init__(self, name, request, folder):
        place, asked, self.isolation = _KINDS[name]
        self.name, self.rig = name, request.getfixturevalue(place) if place in _RIGS else None
        # The clouds' stand-ins run a plain subprocess.
        self.confines = self.isolation != "none" and name not in ("modal", "daytona")
        # A container that root starts runs as the workspace's owner.
        setup = Setup(self.isolation, as_nobody=name in ("docker", "podman"))
        self.machine = Machine(setup, folder, request.getfixturevalue("shared"))
        self.workspace, self.outside = self.machine.workspace, self.machine.outside
        self.variables = {"HOME": str(self.machine.home), "HOST_SECRET": "hunter2"}
        if self.rig:
            self.options = {"env": self.rig.env, "env_options": self.rig.env_options}
            self.variables |= self.rig.variables
            self.machine.python = "/usr/bin/python3"
        else:
            self.options = {"env": place, "transport": "file" if name == "local" else None}
            (folder / "bin").mkdir()
            (folder / "bin/toolcell").symlink_to(os.path.abspath(BINARY))
            self.variables["PATH"] = f"{os.path.dirname(sys.executable)}:{folder}/bin:{os.defpath}"
            self.variables["PYTHONPATH"] = f"{ROOT}/tests/standins:{ROOT}/python"
        self.options["isolation"] = asked
        self.machine.hand_over()

    @classmethod
    @contextlib.contextmanager
    def named(cls, name, request):
        with tempfile.TemporaryDirectory(dir=request.getfixturevalue("shared").folder) as folder:
            yield cls(name, request, pathlib.Path(folder))

    def clear(self):
        """Keeps the workspace itself, which a warm container has mounted."""
        shutil.rmtree(self.machine.folder / "copy", ignore_errors=True)
        for path in [*self.workspace.iterdir(), *self.outside.iterdir()]:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def write(self, files):
        """Names start at the workspace."""
        for name, text in files.items():
            (self.workspace / name).parent.mkdir(parents=True, exist_ok=True)
            (self.workspace / name).write_text(text)
        self.machine.hand_over()

    @contextlib.contextmanager
    def sandbox(self, tools=(), **options):
        # For the sandbox's whole life: a server that is started again must not look for another engine.
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.variables.items():
                patch.setenv(name, value)
            with Sandbox(tools, **{"timeout": 120, **self.options, **options}) as box:
                yield box

    def execute(self, code, **options):
        with self.sandbox(**options) as box:
            return box.execute(code)

    def start(self, *arguments, **options):
        """`toolcell run`, with pipes."""
        options = {**self.options, **options}
        flags = [f"--env-option={option}" for option in options.pop("env_options", [])]
        flags += [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(
            [BINARY, "run", *flags, *arguments], env=os.environ | self.variables, text=True, **pipes
        )

    def assert_refused(self, cause, **options):
        """Through both doors."""
        with pytest.raises(RefusedError, match=cause):
            self.execute("print('ran')", **options)
        with self.start("-c", "print('ran')", **options) as process:
            output, errors = process.communicate(timeout=120)
        assert (process.returncode, output) == (125, ""), errors
        assert re.search(cause, errors), errors


def daemon(sleep):
    """Lines that start `sleep` with no parent, group or stream in common with the script."""
    return f"import os\nos.system('setsid {sleep} </dev/null >/dev/null 2>&1 &')\n"


def assert_survives_a_loss(backend, lose, sleep, *, in_session, seconds=15, **options):
    """`lose` takes the connection away in the middle of a tool call, which must not be served again."""
    lost_at = []

    def charge():
        assert eventually(lambda: is_running(sleep))
        lost_at.append(time.monotonic())
        lose(box)

    with backend.sandbox([charge], **options) as box, contextlib.ExitStack() as stack:
        runner = stack.enter_context(box.session()) if in_session else box
        result = runner.execute(daemon(sleep) + "import hermes_tools, time\nhermes_tools.charge()\ntime.sleep(90)")
        assert time.monotonic() - lost_at[0] < seconds
        assert (result.status, result.error_kind) == ("error", "internal")
        assert "may have run" in result.error
        assert result.variables == ("lost" if in_session else None)
        assert eventually(lambda: not is_running(sleep), seconds=4 * seconds)
        assert value_of(box.execute("import time\ntime.sleep(0.2)\n'again'")) == "again"
    assert len(lost_at) == 1
