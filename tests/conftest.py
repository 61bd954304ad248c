import functools
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

import pytest
from harness import BINARY, NOBODY, Machine, Setup
from remote_rig import Apptainer, Docker, Podman, Relay, Sshd

collect_ignore = ["containment", "ordinary"]


class Shared:
    """What another user needs, in a place that they can reach."""

    def __init__(self, folder):
        self.folder = folder

    @functools.cached_property
    def binary(self):
        return shutil.copy(BINARY, self.folder)

    @staticmethod
    @functools.cache
    def python_for_nobody():
        for python in filter(os.path.exists, [sys.executable, "/usr/local/bin/python3", "/usr/bin/python3"]):
            try:
                subprocess.run([python, "-Ic", "import ctypes"], user=NOBODY, cwd="/", check=True, capture_output=True)
            except (OSError, subprocess.CalledProcessError):
                continue
            return python
        pytest.fail("no interpreter here can be run by an ordinary user")


@pytest.fixture(scope="session")
def shared():
    with tempfile.TemporaryDirectory(prefix="tc-") as folder:
        os.chmod(folder, 0o755)
        yield Shared(pathlib.Path(folder))


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(shared):
    os.environ["XDG_STATE_HOME"] = str(shared.folder / "state")


@pytest.fixture
def setup():
    """Tests parametrise this to run in more setups."""
    return Setup("namespaces")


@pytest.fixture
def machine(setup, shared):
    with tempfile.TemporaryDirectory(dir=shared.folder) as folder:
        yield Machine(setup, pathlib.Path(folder), shared)


def pytest_addoption(parser):
    parser.addoption(
        "--cell-python", default=sys.executable, help="the interpreter for the stub's and the transports' tests"
    )


@pytest.fixture(scope="session")
def cell_python(request):
    return request.config.getoption("--cell-python")


@pytest.fixture
def shell(machine):
    """A session that is granted the terminal."""
    with machine.sandbox(tools=["terminal", "process"], workspace=machine.workspace) as box, box.session() as session:
        yield session


@pytest.fixture(scope="session")
def sshd():
    with Sshd() as rig:
        yield rig


@pytest.fixture(scope="session")
def docker():
    with Docker() as rig:
        yield rig


@pytest.fixture(scope="session")
def podman():
    with Podman() as rig:
        yield rig


@pytest.fixture(scope="session")
def apptainer():
    with Apptainer() as rig:
        yield rig


@pytest.fixture
def relay(sshd):
    with Relay(sshd) as rig:
        yield rig
