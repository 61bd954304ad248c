"""The bridges to Modal and Daytona, through stand-ins. The real SDKs are inspected, and never called."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys

import pytest
from harness import ROOT

CLOUD = ROOT / "target/rigs/cloud/bin/python"
CREATE = {"modal": "modal.Sandbox.create", "daytona": "daytona.v2._sync.daytona.Daytona.create"}
DELETE = {"modal": "modal.Sandbox.terminate", "daytona": "daytona.v2.Sandbox.delete"}


class Bridge:
    def __init__(self, service, folder):
        self.service, self.log = service, folder / "log"
        self.variables = {
            "PATH": os.defpath,
            "PYTHONPATH": f"{ROOT}/python:{ROOT}/tests/standins",
            "STANDIN_LOG": str(self.log),
            "TMPDIR": str(folder),
            "SERVICE_KEY": "hunter2",
        }

    @contextlib.contextmanager
    def started(self, script, *options, fault=""):
        command = [sys.executable, "-m", "toolcell.remote", self.service, "--image=x", "--memory-mb=512", *options]
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        variables = self.variables | {"STANDIN_FAULT": fault}
        with subprocess.Popen([*command, "--", "sh", "-c", script], env=variables, **streams) as process:
            try:
                yield process
            finally:
                process.terminate()

    def run(self, script, *options, data=b"", fault=""):
        with self.started(script, *options, fault=fault) as process:
            return *process.communicate(data), process.returncode

    def calls(self, name):
        logged = map(json.loads, self.log.read_text().splitlines()) if self.log.exists() else []
        return [call for call in logged if call["call"] == name]

    def deletions(self):
        return len(self.calls(DELETE[self.service]))


@pytest.fixture(params=["modal", "daytona"])
def bridge(request, tmp_path):
    return Bridge(request.param, tmp_path)


def test_bytes_and_the_exit_code_cross_unchanged(bridge):
    data = random.Random(0).randbytes(20 << 20)
    assert bridge.run("cat; printf '\\377' >&2; exit 3", data=data) == (data, b"\xff", 3)
    assert bridge.deletions() == 1


def test_a_command_that_is_killed_gives_its_signal(bridge):
    assert bridge.run("kill -9 $$") == (b"", b"", 137)


def test_one_byte_crosses_at_once_and_sigterm_deletes_the_sandbox(bridge):
    with bridge.started("cat") as process:
        os.write(process.stdin.fileno(), b"\0")
        assert process.stdout.read(1) == b"\0" and bridge.deletions() == 0
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM and bridge.deletions() == 1


def test_the_end_of_input_deletes_the_sandbox_though_the_command_goes_on(bridge):
    assert bridge.run("sleep 100") == (b"", b"", 0) and bridge.deletions() == 1


def test_the_commands_end_deletes_the_sandbox_though_input_goes_on(bridge):
    with bridge.started("exit 4") as process:
        assert process.wait() == 4 and bridge.deletions() == 1


def test_modal_gets_the_limits_and_no_variables(tmp_path):
    bridge = Bridge("modal", tmp_path)
    bridge.run("true")
    bridge.run("true", "--network", "--cpu=2", "--gpu", "T4", "--lifetime=60")
    plain, opened = (call["kwargs"] for call in bridge.calls(CREATE["modal"]))
    assert plain == {
        "app": "App",
        "image": "Image",
        "tags": {"toolcell": "sandbox"},
        "timeout": 21600,
        "idle_timeout": 180,
        "block_network": True,
        "memory": [256, 512],
        "cpu": None,
        "gpu": None,
    }
    assert opened == plain | {"block_network": False, "cpu": [2, 2], "gpu": "T4", "timeout": 60}
    assert "hunter2" not in bridge.log.read_text()


def test_daytona_gets_the_limits_and_no_variables(tmp_path):
    bridge = Bridge("daytona", tmp_path)
    bridge.run("true")
    bridge.run("true", "--image=python:3.13", "--network", "--cpu=2", "--lifetime=60")
    [plain], [opened] = bridge.calls(CREATE["daytona"]), bridge.calls(CREATE["daytona"] + "_from_build")
    ends = {"on_timeout": "delete", "idle_expiry_seconds": 180, "on_idle_timeout": "delete"}
    for call, blocks, lifetime in [(plain, True, 21600), (opened, False, 60)]:
        assert call["kwargs"]["network_policy"] == {"block_all": blocks}
        assert call["kwargs"]["lifecycle_policy"] == {"timeout_seconds": lifetime, **ends}
        assert call["kwargs"]["labels"] == {"toolcell": "sandbox"}
    limits = [
        (call["kwargs"]["cpu_max"], call["kwargs"]["memory_max_mib"]) for call in bridge.calls("daytona.v2.Resources")
    ]
    assert limits == [(None, 512), (2, 512)] and "hunter2" not in bridge.log.read_text()


@pytest.mark.parametrize(
    ("options", "fault", "named", "deletions"),
    [
        ([], "credentials", "has no credentials", 0),
        ([], "start", "The image was not found. See", 1),
        ([], "write", "The connection was reset", 1),
        (["--privileged"], "", "--privileged; --env-option takes --network", 0),
        (["--lifetime=0"], "", "--lifetime is 0", 0),
        (["--image="], "", "name an image", 0),
    ],
)
def test_a_failure_is_one_line_and_leaves_no_sandbox(bridge, options, fault, named, deletions):
    output, error, code = bridge.run("cat", *options, data=b"x", fault=fault)
    assert (output, error.count(b"\n"), code, bridge.deletions()) == (b"", 1, 1, deletions) and named in error.decode()


def test_a_sandbox_that_could_not_be_deleted_is_named(bridge):
    assert b"could not delete sandbox sb-standin" in bridge.run("true", fault="delete")[1]


def test_a_missing_sdk_names_the_extra(bridge):
    # -S leaves out any real one.
    arguments = ["-S", "-m", "toolcell.remote", bridge.service, "--image=x", "--memory-mb=1", "--", "sh"]
    done = subprocess.run([sys.executable, *arguments], env={"PYTHONPATH": f"{ROOT}/python"}, capture_output=True)
    assert done.returncode == 1 and f"pip install 'toolcell[{bridge.service}]'" in done.stderr.decode()


def test_daytonas_output_resumes_where_it_was_cut_and_a_gap_is_an_error(tmp_path):
    bridge, data = Bridge("daytona", tmp_path), random.Random(0).randbytes(1 << 20)
    assert bridge.run("cat", data=data, fault="cut") == (data, b"", 0)
    output, error, code = bridge.run("echo hi", fault="evict")
    assert (output, code) == (b"", 1) and b"dropped output" in error


BIND = """
import inspect, json, pkgutil, sys
for line in sys.stdin:
    call = json.loads(line)
    inspect.signature(pkgutil.resolve_name(call["call"])).bind(*call["args"], **call["kwargs"])
    print(call["call"])
"""


@pytest.mark.rig
def test_each_call_fits_the_real_sdks_signature(bridge):
    bridge.run("cat", data=b"x")
    bridge.run("cat", "--image=python:3.13", "--network", "--cpu=2", "--lifetime=60")
    done = subprocess.run([CLOUD, "-Ic", BIND], input=bridge.log.read_text(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {CREATE[bridge.service], DELETE[bridge.service]} < set(done.stdout.split())


@pytest.mark.rig
def test_the_bridges_fit_the_real_sdks_types(tmp_path):
    # Without the project's settings, which let the SDKs be missing.
    options = ["--config-file=", "--strict", f"--cache-dir={tmp_path}", f"--python-executable={CLOUD}"]
    command = [ROOT / "target/venvs/tools/bin/mypy", *options, "--follow-imports=silent", "-p", "toolcell.remote"]
    done = subprocess.run(command, cwd=ROOT / "python", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
