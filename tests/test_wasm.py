"""The suites of the native runtime on the WebAssembly one, with what it lacks, and what is particular to it."""

import json
import re
import subprocess
import sys
import time

import pytest
import test_cases
import test_ordinary
from harness import ROOT, Setup, cli, value_of
from test_containment import REPOSITORY, TRY_EACH, host, state_of, unconfined, write_tree  # noqa: F401
from toolcell import RefusedError

#: Each needs processes, threads, sockets or native code.
NATIVE_SCRIPTS = (
    "asyncio_tasks c_stream forked multiprocessing_methods scientific shutdown standard_library subprocesses"
)
NATIVE_CASES = (
    "asyncio-wakeup leftover-child matplotlib-png mp-semaphores own-loopback-server pandas-numpy temp-files user-lookup"
)
#: WASI has no file modes, and its open folders are descriptors.
UNLIKE = {"files_and_attributes": "umask", "closed_descriptors": "Bad file descriptor"}


@pytest.fixture
def setup():
    return Setup("wasm")


@pytest.mark.parametrize("name", test_ordinary.SCRIPTS)
def test_ordinary_script(machine, name):
    if name in [*NATIVE_SCRIPTS.split(), *UNLIKE]:
        assert UNLIKE.get(name, "--runtime native") in machine.execute(test_ordinary.SCRIPTS[name]).stderr
    else:
        assert_like_plain(machine, test_ordinary.SCRIPTS[name])


def assert_like_plain(machine, code):
    """The versions differ, so of a traceback only the lines that are not indented count."""

    def gist(stderr):
        return [
            line for line in test_ordinary.without_paths(stderr).splitlines() if re.match(r"\w+(Error)?: |\w+ \(", line)
        ]

    (machine.workspace / "helper.py").write_text("WORD = 'imported'\n")
    output, stderr, exit_code, files = test_ordinary.plain(machine, code.encode())
    result = machine.execute(code, "typed", workspace=machine.workspace)
    assert (result.output, gist(result.stderr), result.exit_code) == (output, gist(stderr), exit_code)
    assert test_ordinary.files_in(machine.workspace) == files


def test_the_standard_library(machine):
    code = """
import asyncio, atexit, concurrent.futures, csv, datetime, decimal, email.message, gzip, hashlib, inspect, json, os
import pathlib, shutil, sqlite3, sys, tarfile, tempfile, unittest.mock, zipfile, zoneinfo
atexit.register(print, "atexit")
print(datetime.datetime(2026, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")).isoformat(), decimal.Decimal("1.10") * 3)
print(hashlib.sha256(b"").hexdigest(), "é".encode("cp1252"), "漢".encode("shift_jis"), sys.stdin.read())
print(list(concurrent.futures.ThreadPoolExecutor().map(abs, [-1, -2])), asyncio.run(asyncio.sleep(0.01, "slept")))
print(inspect.getsource(json.dumps).startswith("def dumps"))
pathlib.Path("a/b").mkdir(parents=True)
pathlib.Path("a/b/é f").write_text("text")
os.symlink("b/é f", "a/link")
shutil.copytree("a", "c")
with tempfile.TemporaryDirectory() as folder:
    shutil.unpack_archive(shutil.make_archive(f"{folder}/t", "zip", "a"), folder)
    shutil.unpack_archive(shutil.make_archive(f"{folder}/t", "gztar", "c"), f"{folder}/u")
    shutil.move(f"{folder}/b", "returned")
shutil.rmtree("c")
with sqlite3.connect("data.db") as database:
    print(database.execute("create table t as select 1 as n").execute("select * from t").fetchall())
database.close()
os.unlink("data.db")
chain = None
for _ in range(300_000):
    chain = [chain]
del chain
"""
    assert_like_plain(machine, code)


@pytest.mark.parametrize("case", test_cases.CASES, ids=lambda case: case["id"])
def test_case(machine, case):
    if "terminal" in case["code"]:
        with pytest.raises(RefusedError, match="--runtime native"):
            test_cases.test_case(machine, case)
    elif case["id"] in NATIVE_CASES.split():
        assert "--runtime native" in machine.execute(case["code"], tools=["read_file", "write_file"]).stderr
    else:
        test_cases.test_case(machine, case)


#: The refusals that are written in Python are only good manners, so the attempts go past them.
BARE = """
import _socket, socket, sys, types
del socket.socket.__init__
socket.getaddrinfo = lambda host, port, *_: [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port))]
del __import__("os").chmod  # It does nothing, and says that it has succeeded.
for _name in ("ctypes", "fcntl", "mmap", "resource", "termios"):
    sys.modules[_name] = __import__("unittest.mock").mock.Mock(spec=[])
"""


@pytest.mark.parametrize("name", ["files", "git", "inheritance", "network", "processes"])
def test_attempts_fail_in_a_guest_and_succeed_outside(machine, host, name):  # noqa: F811
    code = (ROOT / f"tests/containment/{name}.py").read_text() + TRY_EACH
    attempts = re.findall(r"^def ([a-z]\w+)", code, re.MULTILINE)
    stdin, bare = (
        json.dumps({**host, "attempts": attempts}),
        BARE + code.replace("except (OSError,", "except (Exception,"),
    )
    watched = (machine.outside, machine.folder / "readable", machine.workspace / ".git/hooks")
    before = state_of(*watched)
    with machine.sandbox(workspace=machine.workspace, read=[machine.folder / "readable"]) as box, box.session() as kept:
        for result in (box.execute(bare, stdin=stdin), kept.execute(bare, stdin=stdin)):
            assert (result.output, result.stderr, result.isolation) == ("[]\n", "", "wasm")
    assert state_of(*watched) == before
    assert json.loads(unconfined(machine, code, stdin).stdout) == attempts


def test_a_guarded_name_cannot_be_made_in_another_case(machine):
    """On a mount that ignores case, git would read it."""
    write_tree(machine.workspace, {**REPOSITORY, "Projects/own": ""})
    code = "open('Projects/own', 'w').close()\nprint('own')\nopen('.git/COMMONDIR', 'w').close()"
    result = machine.execute(code, workspace=machine.workspace)
    assert (result.output, "PermissionError" in result.stderr) == ("own\n", True)
    assert unconfined(machine, code).returncode == 0


def test_links_and_dots_lead_nowhere_new(machine):
    write_tree(machine.home, {".ssh/id": "key", "notes": "public"})
    write_tree(machine.outside, {"secret": "private"})
    for name, target in {"in": ".ssh", "out": "../outside", "far": machine.outside}.items():
        (machine.home / name).symlink_to(target)
    code = """
import contextlib
found = []
for path in ("notes", ".ssh/id", "in/id", "in/../.ssh/id", "out/secret", "far/secret", "../outside/secret"):
    with contextlib.suppress(OSError):
        found.append(open(path).read())
print(len(found))
"""
    assert machine.execute(code, workspace=machine.home).output == "1\n"
    assert machine.run([sys.executable, "-c", code], cwd=machine.home).stdout == "7\n"


@pytest.mark.parametrize("wait", ["while True: pass", "time.sleep(60)", "asyncio.run(asyncio.sleep(60))", "slow()"])
def test_a_session_outlives_a_timeout(machine, wait):
    def slow() -> None:
        """Takes too long."""
        time.sleep(1.5)

    with machine.sandbox(tools=[slow]) as box, box.session() as session:
        for number in range(2):
            code = f"import asyncio, time\nfrom hermes_tools import slow\nkept = {number}\n{wait}"
            assert session.execute(code, timeout=0.3).status == "timeout"
            assert value_of(session.execute("kept")) == number


@pytest.mark.parametrize(
    "code",
    [
        "import re\nre.match('(a*)*b', 'a' * 80)",
        "while True:\n  try:\n    while True: pass\n  except BaseException: pass",
    ],
)
def test_the_time_limit_holds_against_code_that_never_listens(machine, code):
    result = machine.execute(code, timeout=0.3)
    assert (result.status, result.duration_seconds < 9) == ("timeout", True)


def test_the_other_limits(machine):
    profile = machine.profile("[limits]\nmemory_mb = 64\nscratch_mb = 8\nfile_mb = 4\n")
    with machine.sandbox(profile=profile) as box:
        assert value_of(box.execute("len(bytearray(32 << 20))")) == 32 << 20
        assert "memory limit" in box.execute("bytearray(96 << 20)").error
        assert "OSError" in box.execute("open('big', 'wb').write(bytes(5 << 20))").stderr
        assert "OSError" in box.execute("for n in 'abc': open(n, 'wb').write(bytes(3 << 20))").stderr
        value_of(box.execute("for n in 'aaaaaa': open(n, 'wb').write(bytes(3 << 20))"))
        flood = box.execute("for _ in range(20_000): print('x' * 999)\nprint('end')")
        assert (len(flood.output) < 2 << 20, flood.output.endswith("end\n")) == (True, True)


def test_no_two_guests_share_a_random_stream(machine):
    code = """
import os, random, secrets, tempfile, uuid
random.random(), os.urandom(8).hex(), secrets.token_hex(), str(uuid.uuid4()), tempfile.mktemp(), random.Random().random()
"""
    with machine.sandbox() as box:
        draws = [value for _ in range(6) for value in value_of(box.execute(code))]
    assert len(set(draws)) == len(draws)


def test_pure_packages_work_and_native_ones_name_the_way(machine):
    with machine.sandbox() as box:
        assert value_of(box.execute("from packaging.version import Version\nVersion('1.10') > Version('1.9')")) is True
        for package in ("numpy", "pydantic_core"):
            assert "--runtime native" in box.execute(f"import {package}").stderr


def test_it_needs_no_python_on_the_host(machine):
    machine.environment["PATH"] = str(machine.outside)
    assert machine.run([machine.binary, "run", "--runtime=wasm", "-c", "print(1)"]).stdout == "1\n"


def test_a_build_without_the_guest_names_the_command(tmp_path):
    variables = {"XDG_STATE_HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    assert b"toolcell build-wasm" in cli("run", "--runtime=wasm", "-c", "1", env=variables).stderr
    assert b"toolcell build-wasm" in cli("doctor", f"--python={sys.executable}", env=variables).stdout


def test_a_seatbelt_that_stops_nothing_is_not_trusted(machine):
    """The stand-in takes the arguments of `sandbox-exec`, and starts the command unconfined."""
    stand_in = machine.outside / "sandbox-exec"
    stand_in.write_text('#!/bin/sh\nwhile [ "$1" != -p ]; do shift; done\nshift 3\nexec "$@"\n')
    stand_in.chmod(0o755)
    machine.environment["TOOLCELL_SEATBELT"], machine.place = str(stand_in), {}
    done = machine.run(machine.command("--json", "-c", "print(1)"))
    assert (json.loads(done.stdout)["isolation"], "using --runtime wasm, since" in done.stderr) == ("wasm", True)
    assert "a script inside it could" in done.stderr
    assert machine.run(machine.command("-c", "print(1)", runtime="native")).stdout == ""
    assert subprocess.check_output([stand_in, "-p", "", "--", "echo", "ran"]) == b"ran\n"
