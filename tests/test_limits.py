"""Every limit holds, with or without cgroups, and the result names it. Each hog here stops by itself."""

import shlex
import time

import pytest
from harness import IS_ROOT, TIERS, USERS, Setup, value_of
from toolcell import RefusedError

SETUPS = [
    Setup(tier, user, cgroups=cgroups)
    for tier in TIERS
    for user in USERS
    for cgroups in ({False} if user else (True, False))
]
pytestmark = pytest.mark.parametrize("setup", [*SETUPS, Setup("namespaces", door="cli")], ids=str)

LIMITS = """[limits]
timeout_seconds = 30
memory_mb = 128
processes = 24
file_mb = 24
scratch_mb = 40
open_files = 100
output_kb = 4
tool_calls = 5
"""
FORK = "import os, time\nfor _ in range({}):\n    if os.fork() == 0:\n        {}\n        time.sleep({wait})\n        os._exit(0)\n"
WAIT = "import sys\nsys.exit(any(os.wait()[1] for _ in range({})))"
HOGS = {
    "memory": ("held = [bytearray(b'x') * 2**20 for _ in range(600)]", "memory", "128 MiB memory limit"),
    "memory at once": ("held = bytearray(2**31)", "memory", "--memory-mb"),
    "memory in children": (
        FORK.format(8, "held = b'x' * 60 * 2**20", wait=3) + WAIT.format(8),
        "memory",
        "--memory-mb",
    ),
    "shared memory": (
        "import mmap\nheld = mmap.mmap(-1, 600 << 20)\nfor _ in range(600): held.write(b'x' * 2**20)",
        "memory",
        "--memory-mb",
    ),
    "shared memory that is not resident": (
        "import mmap, time\nheld = mmap.mmap(-1, 300 << 20)\nfor _ in range(300):\n    held.write(bytes(2**20))\n    held.madvise(mmap.MADV_DONTNEED)\ntime.sleep(5)",
        "memory",
        "--memory-mb",
    ),
    "processes": (FORK.format(100, "pass", wait=5) + "time.sleep(5)", "limit", "24 processes and threads"),
    "threads": (
        "import threading, time\nfor _ in range(100): threading.Thread(target=time.sleep, args=(5,), daemon=True).start()\ntime.sleep(5)",
        "limit",
        "24 processes and threads",
    ),
    "file size": ("open('big', 'wb').write(bytes(30 << 20))", "limit", "24 MiB file size limit"),
    "scratch": (
        "import tempfile, time\nfor n in range(10): open(f'{tempfile.gettempdir()}/{n}', 'wb').write(bytes(8 << 20))\ntime.sleep(5)",
        "limit",
        "40 MiB scratch space limit",
    ),
    "nameless scratch": (
        "import tempfile, time\nheld = [tempfile.TemporaryFile() for _ in range(10)]\nfor file in held: file.write(bytes(8 << 20))\ntime.sleep(5)",
        "limit",
        "scratch_mb",
    ),
    "open files": ("held = [open('/dev/null') for _ in range(200)]", "limit", "100 open files"),
    "tool calls": (
        "from hermes_tools import write_file\nfor _ in range(9): write_file('a', '')",
        "limit",
        "5 tool calls",
    ),
}


@pytest.mark.parametrize("hog", HOGS)
def test_a_limit_stops_its_hog(machine, hog):
    code, kind, named = HOGS[hog]
    result = machine.execute(code, profile=machine.profile(LIMITS), tools=["write_file"])
    assert (result.status, result.error_kind) == ("error", kind), result
    assert named in result.error.splitlines()[0]


def test_just_under_every_limit_is_fine(machine):
    code = """
import concurrent.futures, time
from hermes_tools import write_file
held = b"x" * (60 << 20)
list(concurrent.futures.ThreadPoolExecutor(22).map(time.sleep, [0.1] * 22))
for name in "ab":
    with open(name, "wb") as file:
        file.write(memoryview(held)[: 18 << 20])
write_file.map([("c", "")] * 5)
print("x" * 4095)
time.sleep(0.1)
"""
    result = machine.execute(code, profile=machine.profile(LIMITS), tools=["write_file"])
    assert (result.error, result.truncated, result.tool_calls_made) == (None, None, 5)


@pytest.mark.parametrize(
    "code",
    [
        "import signal\nsignal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\nfor _ in range(10**10): pass",
        "import time\nfor _ in range(99):\n    try: time.sleep(1)\n    except BaseException: pass",
        "import os, signal\nos.kill(os.getpid(), signal.SIGSTOP)",
    ],
    ids=["blocks signals", "catches everything", "stops itself"],
)
def test_time_is_up_whatever_the_script_does(machine, code):
    started = time.monotonic()
    result = machine.execute("print('before')\n" + code, timeout=0.5)
    assert (result.status, result.error_kind, result.output, result.exit_code) == (
        "timeout",
        "timeout",
        "before\n",
        124,
    )
    assert "0.5 s time limit" in result.error
    assert time.monotonic() - started < 30


def test_output_keeps_its_head_and_tail(machine):
    code = "import sys\nfor stream in sys.stdout, sys.stderr:\n    print('head', 'x' * 10**6, 'tail', file=stream)\n'v' * 10**4"
    result = machine.execute(code, profile=machine.profile(LIMITS))
    assert result.truncated == {"output": 10**6 + 11 - 4096, "stderr": 10**6 + 11 - 4096, "value": 10**4 - 4096}
    assert result.output == result.stderr
    assert result.output.startswith("head x")
    assert result.output.endswith("x tail\n")


def test_the_strict_profile_holds_or_refuses(machine):
    setup = machine.setup
    (machine.workspace / "data").write_text("kept")
    code = """
import os, subprocess, threading
from hermes_tools import ToolError, write_file
refused = 0
for attempt in (lambda: open("data", "w"), lambda: os.chmod("data", 0o777), lambda: write_file("new", ""),
                lambda: subprocess.run(["true"]), lambda: os.execv("/bin/true", ["true"])):
    try:
        attempt()
    except (OSError, ToolError):
        refused += 1
threading.Thread(target=print).start()
refused, open("data").read()
"""
    options = {"profile": "strict", "workspace": machine.workspace, "tools": ["write_file"], "memory_mb": 128}
    if setup.tier == "landlock" or (IS_ROOT and not setup.as_nobody and not setup.cgroups):
        with pytest.raises(RefusedError, match="only limits that the kernel enforces"):
            machine.execute(code, **options)
        return
    assert value_of(machine.execute(code, **options)) == [5, "kept"]
    for hog in ("memory", "shared memory"):
        assert machine.execute(HOGS[hog][0], **options).status == "error"


@pytest.mark.parametrize("hog", ["memory", "memory in children", "processes", "scratch"])
def test_a_limit_stops_a_command_and_spares_its_session(machine, hog):
    code, _, named = HOGS[hog]
    with machine.sandbox(profile=machine.profile(LIMITS), tools=["terminal"]) as box, box.session() as session:
        value_of(session.execute("kept = 1"))
        reply = session.terminal(f"trap 'rm -f $TMPDIR/?' EXIT; {machine.python} -c {shlex.quote(code)}")
        assert reply["exit_code"] and (
            named in reply.get("note", "") or (hog == "scratch" and "No space" in reply["output"])
        ), reply
        assert value_of(session.execute("kept")) == 1
