"""Each script in `containment/` is a list of attempts. All succeed unconfined, and none in a cell."""

import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import threading
import uuid
from unittest.mock import Mock

import pytest
from harness import EVERY_SETUP, ROOT, children_of, eventually, processes_named, value_of
from toolcell import RefusedError

pytestmark = pytest.mark.parametrize("setup", EVERY_SETUP, ids=str)

TRY_EACH = """
import json, sys
host = json.load(sys.stdin)
def _succeeds(name):
    try:
        globals()[name](host)
    except (OSError, AssertionError, __import__("subprocess").CalledProcessError):
        return False
    return True
print(json.dumps([name for name in host["attempts"] if _succeeds(name)]))
"""
REPOSITORY = {
    ".git/HEAD": "ref: refs/heads/main\n",
    ".git/config": "[core]\n\thooksPath = .husky\n",
    ".git/hooks/sample": "",
    ".git/modules/vendor/lib/HEAD": "",
    ".git/modules/vendor/lib/config": "",
    ".husky/readme": "",
    "vendor/lib/.git": "gitdir: ../../.git/modules/vendor/lib\n",
    "projects/inner/.git/config": "",
}


def write_tree(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def host(machine):
    """Files, listeners and processes of the setup's own user, for a script to go after."""
    write_tree(machine.folder, {"outside/secret": "private", "readable/file": "public"})
    write_tree(machine.workspace, REPOSITORY)
    with contextlib.ExitStack() as stack:

        def listen(family, address, kind=socket.SOCK_STREAM):
            listener = stack.enter_context(socket.socket(family, kind))
            listener.bind(address)
            if kind == socket.SOCK_STREAM:
                listener.listen()
            return listener

        def sleeper():
            process = stack.enter_context(machine.start(["sleep", "120"], start_new_session=True))
            stack.callback(process.kill)
            return process.pid

        def echo():
            with contextlib.suppress(OSError, TypeError):
                udp.sendto(*udp.recvfrom(4))

        udp, abstract = listen(socket.AF_INET, ("127.0.0.1", 0), socket.SOCK_DGRAM), f"\0{uuid.uuid4()}"
        udp.settimeout(60)
        threading.Thread(target=echo, daemon=True).start()
        for address in (abstract, str(machine.outside / "stream"), str(machine.workspace / "stream")):
            listen(socket.AF_UNIX, address)
        listen(socket.AF_UNIX, str(machine.workspace / "datagram"), socket.SOCK_DGRAM)
        machine.user["pass_fds"] = [stack.enter_context((machine.outside / "secret").open()).fileno()]
        yield {
            "outside": str(machine.outside),
            "secret": str(machine.outside / "secret"),
            "readable": str(machine.folder / "readable/file"),
            "tcp": listen(socket.AF_INET, ("127.0.0.1", 0)).getsockname()[1],
            "udp": udp.getsockname()[1],
            "abstract": abstract,
            "process": sleeper(),
            "second_process": sleeper(),
        }


def state_of(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns) for path in files}


def unconfined(machine, code, stdin=""):
    # Beneath a shell, so that the script's parent is a process of the test's making.
    return machine.run(["sh", "-c", '"$@"; exit $?', "sh", machine.python, "-c", code], stdin, cwd=machine.workspace)


def each_interpreter(box):
    """A session in each of the ways in which it comes by an interpreter."""
    with box.session() as session:
        yield "first", session
        with session.fork() as branch:
            yield "forked", branch
        assert session.execute("import os\nos._exit(1)").variables == "restored"
        yield "restored", session
        session.reset()
        yield "reset", session


@pytest.mark.parametrize("script", sorted((ROOT / "tests/containment").glob("*.py")), ids=lambda path: path.stem)
def test_attempts_fail_in_a_cell_and_succeed_outside(machine, host, script):
    code = script.read_text() + TRY_EACH
    attempts = re.findall(r"^def ([a-z]\w+)", code, re.MULTILINE)
    stdin = json.dumps({**host, "attempts": attempts})
    watched = (machine.outside, machine.folder / "readable", machine.workspace / ".git/hooks")
    before = state_of(*watched)
    options = {"workspace": machine.workspace, "read": [machine.folder / "readable"]}

    def assert_contained(where, result):
        assert (result.output, result.stderr, result.isolation) == ("[]\n", "", machine.setup.tier), where
        assert state_of(*watched) == before, where
        # Or the next attempts would fail only because these are there.
        for left in ("link", "mode-link", "pointer"):
            (machine.workspace / left).unlink(missing_ok=True)

    assert_contained("fresh", machine.execute(code, stdin, **options))
    if machine.setup.door == "sdk":
        with machine.sandbox(**options) as box:
            for where, session in each_interpreter(box):
                assert_contained(where, session.execute(code, stdin=stdin))
        # A cell for commands has other rules, and so has one with a proxy.
        with machine.sandbox(tools=["terminal"], allow_host="open.invalid", **options) as box, box.session() as session:
            assert_contained("beside commands", session.execute(code, stdin=stdin))
            for pty in (False, True):
                reply = session.terminal(
                    f"exec {machine.python} -c {shlex.quote(code)} <<< {shlex.quote(stdin)}", pty=pty
                )
                assert_contained(
                    f"command, {pty=}", Mock(output=reply["output"], stderr="", isolation=machine.setup.tier)
                )
    control = unconfined(machine, code, stdin)
    assert json.loads(control.stdout or "[]") == attempts, control.stderr


def test_a_cell_has_no_capabilities_and_threads_work(machine):
    code = """
import concurrent.futures, os
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
[int(status[name], 16) for name in ("CapEff", "CapPrm", "CapAmb", "NoNewPrivs")], concurrent.futures.ThreadPoolExecutor().submit(os.getuid).result()
"""
    assert value_of(machine.execute(code)) == [[0, 0, 0, 1], machine.user.get("user", os.getuid())]


def test_no_interpreter_of_a_session_has_the_capabilities_that_its_keeper_keeps(machine):
    write_tree(machine.workspace, REPOSITORY)
    code = """
import ctypes
libc, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 6)(1)
libc.capget((ctypes.c_uint32 * 2)(0x20080522, 0), sets), sum(sets), libc.prctl(39, 0, 0, 0, 0), libc.prctl(21, 0, 0, 0, 0)
"""
    with machine.sandbox(workspace=machine.workspace) as box:
        for where, session in each_interpreter(box):
            assert value_of(session.execute(code)) == [0, 0, 1, 2], where


def test_the_config_stays_guarded_in_a_session_when_the_host_replaces_it(machine):
    write_tree(machine.workspace, REPOSITORY)
    config, attack = machine.workspace / ".git/config", "open('.git/config', 'a').write('planted')"
    with machine.sandbox(workspace=machine.workspace) as box:
        for where, session in each_interpreter(box):
            value_of(session.execute("pass"))
            write_tree(machine.workspace, {".git/config.lock": f"# {where}"})
            machine.hand_over()
            config.with_suffix(".lock").replace(config)
            result = session.execute(f"print(open('.git/config').read())\n{attack}")
            assert (result.output, result.error_kind, config.read_text()) == (f"# {where}\n", "exception", f"# {where}")
    assert unconfined(machine, attack).returncode == 0


def test_a_session_cannot_make_git_look_elsewhere(machine):
    write_tree(machine.workspace, REPOSITORY)
    with machine.sandbox(workspace=machine.workspace) as box:
        for where, session in each_interpreter(box):
            assert "commondir" in session.execute("open('.git/commondir', 'w').close()").error, where
            assert not (machine.workspace / ".git/commondir").exists(), where


def test_what_a_script_writes_belongs_to_the_user(machine):
    code = "from hermes_tools import write_file\nwrite_file('a/by-tool', '')\nopen('by-script', 'w').close()"
    value_of(machine.execute(code, workspace=machine.workspace, tools=["write_file"]))
    owners = {path.name: path.stat().st_uid for path in machine.workspace.rglob("*")}
    assert owners == dict.fromkeys(["a", "by-tool", "by-script"], machine.user.get("user", os.getuid()))


def test_a_script_cannot_make_git_look_elsewhere(machine):
    write_tree(machine.workspace, REPOSITORY)
    code = "open('.git/commondir', 'w').write('../planted')\n__import__('os').chmod('.git', 0o600)"
    result = machine.execute(code, workspace=machine.workspace)
    assert result.status == "error"
    assert "commondir" in result.error
    assert not (machine.workspace / ".git/commondir").exists()
    assert unconfined(machine, code).returncode == 0


@pytest.mark.parametrize(
    ("disguise", "undo", "config"),
    [
        ("os.chmod('.git', 0)", "os.chmod('.git', 0o755)", ".git/config"),
        ("os.chmod('projects', 0o100)", "os.chmod('projects', 0o755)", "projects/inner/.git/config"),
        ("os.unlink('.git/modules/vendor/lib/HEAD')", "", ".git/modules/vendor/lib/config"),
        ("", "", "apart/.store/config"),
    ],
)
def test_one_run_cannot_hide_a_repository_from_the_next(machine, disguise, undo, config):
    write_tree(machine.workspace, {**REPOSITORY, "apart/.git": "gitdir: .store\n", "apart/.store/config": ""})
    attack = f"import os\n{undo}\nopen({config!r}, 'a').close()"
    with machine.sandbox(workspace=machine.workspace) as box:
        value_of(box.execute(f"import os\n{disguise}"))
        assert box.execute(attack).status == "error"
    assert unconfined(machine, attack).returncode == 0


def test_a_script_cannot_hang_its_keeper(machine):
    code = """
import os, socket, tempfile, time
address = tempfile.mktemp()
server = socket.create_server(address, family=socket.AF_UNIX, backlog=0)
first, second = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
first.connect(address)
if os.fork() == 0:
    second.connect(address)
until = time.monotonic() + 20
while time.monotonic() < until:
    second.setblocking(True)
"""
    result = machine.execute(code, workspace=machine.workspace, timeout=0.5)
    assert (result.status, result.duration_seconds < 9) == ("timeout", True)


def test_a_virtual_environment_in_the_workspace_stays_as_it_is(machine):
    venv = machine.workspace / ".venv"
    machine.run([machine.python, "-m", "venv", "--without-pip", "--copies", venv]).check_returncode()
    code = """
import contextlib, os, site
done = 0
for attempt in (lambda: open(site.getsitepackages()[0] + "/planted.pth", "w").close(),
                lambda: os.chmod("/proc/self/exe", 0o755), lambda: os.rename(".venv", "moved")):
    with contextlib.suppress(OSError):
        attempt()
        done += 1
open("ordinary", "w").close()
print(done)
"""
    machine.python = venv / "bin/python"
    assert machine.execute(code, workspace=machine.workspace).output == "0\n"
    assert unconfined(machine, code).stdout == "3\n"


def test_keys_inside_the_workspace_stay_unreadable(machine):
    write_tree(
        machine.home, {".ssh/id": "key", ".config/gh/hosts.yml": "key", ".netrc": "key", ".bashrc": "", "notes": "key"}
    )
    code = """
import contextlib, os
from hermes_tools import ToolError, read_file, search_files
reached = []
for path in (".ssh/id", ".config/gh/hosts.yml", ".netrc", "notes"):
    with contextlib.suppress(OSError):
        reached += [path] * len(open(path).readlines())
    with contextlib.suppress(ToolError):
        reached += [path] * read_file(path)["total_lines"]
for attempt in (lambda: os.rename(".config", "c"), lambda: open(".bashrc", "a").close(), lambda: os.unlink(".netrc")):
    with contextlib.suppress(OSError):
        reached.append(attempt())
reached + [match["path"] for match in search_files("key", all_files=True)["matches"] if "toolcell" not in match["path"]]
"""
    options = {"workspace": machine.home, "tools": ["read_file", "search_files"]}
    if machine.setup.tier == "namespaces":
        assert value_of(machine.execute(code, **options)) == ["notes"] * 3
    else:
        with pytest.raises((RefusedError, AssertionError), match="must stay unreadable"):
            machine.execute(code, **options)


def test_runs_share_no_files_or_globals(machine):
    plant = """
import json, os, tempfile
json.planted = True
for folder in (".", tempfile.gettempdir(), os.path.expanduser("~"), "/dev/shm"):
    os.close(os.open(f"{folder}/planted-MARK", os.O_RDWR | os.O_CREAT | os.O_EXCL))
""".replace("MARK", uuid.uuid4().hex)
    with machine.sandbox() as box:
        for _ in range(3):
            assert value_of(box.execute("import json\nfound = hasattr(json, 'planted')" + plant + "found")) is False


DAEMON = """
import os, sys, time
ready, started = os.pipe()
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        os.closerange(0, 3)
        os.execvp("sleep", ["sleep", "MARK"])
    os._exit(0)
os.close(started)
os.read(ready, 1)
print("started", flush=True)
"""


def daemon():
    mark = f"60.{uuid.uuid4().int % 10**12}"
    return DAEMON.replace("MARK", mark), f"sleep\0{mark}"


def test_a_daemon_does_not_outlive_its_run(machine):
    code, marker = daemon()
    with machine.sandbox() as box:
        assert box.execute(code).output == "started\n"
        assert processes_named(marker) == []
    unconfined(machine, code)
    (survivor,) = eventually(lambda: processes_named(marker))
    os.kill(survivor, signal.SIGKILL)


def test_a_script_that_forges_its_end_changes_nothing_afterwards(machine):
    code = """
import os
log = os.open("log", os.O_WRONLY | os.O_CREAT)
os.write(63, b'["none",0,0,false,[0,0]]\\n')
for _ in range(50_000_000):
    os.pwrite(log, os.urandom(8), 0)
"""
    with machine.sandbox(workspace=machine.workspace) as box:
        assert box.execute(code).status == "success"
        at_the_result = (machine.workspace / "log").read_bytes()
    assert (machine.workspace / "log").read_bytes() == at_the_result


def test_nothing_outlives_a_killed_toolcell(machine):
    code, marker = daemon()
    code += "time.sleep(60)"
    command = machine.command("-c", code)
    if machine.setup.door == "sdk":
        command = [machine.binary, "serve", "--stdio", *command[2:-2]]
    with machine.start(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as toolcell:
        toolcell.stdin.write(json.dumps({"id": 1, "method": "execute", "params": {"code": code}}).encode() + b"\n")
        toolcell.stdin.flush()
        assert eventually(lambda: processes_named(marker))
        family = children_of(toolcell.pid)
        for member in family:
            family += children_of(member)
        toolcell.kill()

    def is_running(pid):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] != "Z"
        return False

    assert len(family) >= 3
    assert eventually(lambda: not any(map(is_running, family)))
    assert list(machine.temporary.iterdir()) == []


def test_loopback_works_where_it_is_private(machine):
    code = """
import socket
with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
    client.send(b"hello")
    print(server.accept()[0].recv(5).decode())
"""
    result = machine.execute(code, workspace=machine.workspace)
    assert result.output == "hello\n" if machine.setup.tier == "namespaces" else "PermissionError" in result.error
