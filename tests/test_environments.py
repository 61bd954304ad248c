"""One suite over every back end of `--env`. `local` is among them, as what the others must match."""

import base64
import concurrent.futures
import contextlib
import os
import signal
import threading
import time
import types
import uuid

import pytest
import test_cases
import test_ordinary
from backends import EVERY_BACKEND, Backend, assert_survives_a_loss, daemon
from harness import Site, eventually, is_beneath, is_running, output_of, server_of, unique_sleep, value_of
from test_transports import Tools
from toolcell import RefusedError, Sandbox, SessionEndedError, ToolError

BUILT_IN = ["terminal", "process", "read_file", "write_file", "patch", "search_files"]
BUDGET = 300
REQUESTS = """
import os, time
from hermes_tools import number
folder, token = os.environ["TOOLCELL_RPC"].removeprefix("file:"), os.environ["TOOLCELL_RPC_TOKEN"]
os.chdir(folder)
def request(n, token=token):
    return token + '\\n{"id": 1, "tool": "number", "arguments": {"n": %d}}\\n' % n
def stage(text, name="staged"):
    with open(name, "w") as file:
        file.write(text)
    return name
"""


@pytest.fixture(scope="module", params=EVERY_BACKEND)
def served(request):
    tools = Tools()
    functions = [tools.echo, tools.number, tools.fail, tools.meet, *BUILT_IN]
    options = {"preload": ["wave"], "setenv": {"GIVEN": "a 'b' $c\né"}, "max_tool_calls": BUDGET}
    with Backend.named(request.param, request) as backend, backend.sandbox(functions, **options) as box:
        # So that no test's time limit pays for the first start.
        value_of(box.execute(""))
        yield backend, box, tools


@pytest.fixture
def backend(served):
    served[0].clear()
    return served[0]


@pytest.fixture
def box(served):
    return served[1]


@pytest.fixture
def tools(served):
    served[2].reached.clear()
    return served[2]


@pytest.fixture
def session(box):
    with box.session() as session:
        yield session


@pytest.fixture
def far(backend, box):
    """The back end's machine, for the local suites' checks, with its scripts sent to the shared sandbox."""

    def execute(code, stdin, tools=None, **options):
        backend.machine.hand_over()
        return box.execute(code, stdin=stdin, allow=tools, **options)

    return types.SimpleNamespace(**vars(backend.machine), run=backend.machine.run, execute=execute)


# Runs


@pytest.mark.parametrize(
    "case", [case for case in test_cases.CASES if "needs" not in case], ids=lambda case: case["id"]
)
def test_case(far, case):
    test_cases.test_case(far, case | ({"timeout": 1} if case["expect"]["status"] == "timeout" else {}))


@pytest.mark.parametrize("name", [name for name in test_ordinary.SCRIPTS if name != "scientific"])
def test_script_behaves_as_in_the_plain_interpreter(far, name):
    test_ordinary.assert_ordinary(far, name)


def test_the_result_says_what_ran_and_where(backend, box):
    code = "import sys\nprint(input())\nprint('careful', file=sys.stderr)\n{'a': [1, None]}"
    result = box.execute(code, stdin="é\n", trace_id="order-7")
    assert (value_of(result), result.output, result.stderr) == ({"a": [1, None]}, "é\n", "careful\n")
    assert (result.isolation, result.transport, result.trace_id) == (backend.isolation, "file", "order-7")


@pytest.mark.parametrize(
    ("code", "kind", "exit_code"),
    [("1 / 0", "exception", 1), ("raise SystemExit(3)", "exit", 3), ("import os\nos.abort()", "signal", -6)],
    ids=["exception", "exit", "signal"],
)
def test_a_failure_has_its_kind(box, code, kind, exit_code):
    result = box.execute(code)
    assert (result.status, result.error_kind, result.exit_code) == ("error", kind, exit_code)


def test_a_traceback_shows_only_the_script(box):
    error = box.execute("def inner():\n    return {}['key']\ninner()").error
    assert "line 2, in inner\n    return {}['key']" in error
    assert (error.count("File "), error.splitlines()[-1]) == (2, "KeyError: 'key'")


def test_files_go_in_and_artifacts_come_out(box):
    code = """
import os, shutil
shutil.copy("in/data", os.environ["TOOLCELL_OUT"] + "/copy.bin")
open("left.txt", "w").close()
open("note.txt").read()
"""
    data = bytes(range(256)) * 4000
    result = box.execute(code, files={"in/data": data, "note.txt": "é"})
    assert value_of(result) == "é"
    assert [(made["name"], base64.b64decode(made["base64"])) for made in result.artifacts] == [("copy.bin", data)]
    assert "left.txt" in result.discarded


def test_a_workspace_is_used_at_its_own_path(backend, box):
    backend.write({"in": "given"})
    result = box.execute("import os\nos.rename('in', 'out')\nos.getcwd()", workspace=backend.workspace)
    assert (value_of(result), result.discarded) == (str(backend.workspace), [])
    assert (backend.workspace / "out").read_text() == "given"


def test_a_missing_workspace_is_refused(backend, box):
    with pytest.raises(RefusedError, match="absent"):
        box.execute("", workspace=backend.outside / "absent")
    assert not (backend.outside / "absent").exists()


def test_events_come_while_the_script_runs(backend, box):
    def note(event):
        events.append(event)
        (backend.workspace / "heard").touch()

    code = """
import hermes_tools, os, time
print("first")
while not os.path.exists("heard"):
    time.sleep(0.01)
hermes_tools.echo(1)
"""
    events = []
    assert value_of(box.execute(code, workspace=backend.workspace, on_event=note, timeout=20)) == 1
    assert "".join(event["text"] for event in events if event["type"] == "output") == "first\n"
    assert [event["type"] for event in events if event["type"] != "output"] == ["tool_call", "tool_result"]


def test_long_output_keeps_its_head_and_tail(box):
    result = box.execute("print('first' + 'x' * (3 << 20) + 'last')")
    assert (result.output[:5], result.output[-5:]) == ("first", "last\n")
    assert len(result.output) < 1100_000 < result.truncated["output"]


def test_a_script_has_what_is_given_and_no_variable_of_the_hosts(box):
    code = "import os, sys\nos.environ['GIVEN'], 'wave' in sys.modules, 'HOST_SECRET' in os.environ"
    assert value_of(box.execute(code)) == ["a 'b' $c\né", True, False]
    assert os.environ["HOST_SECRET"]


def test_the_command_line_streams_both_ways(backend):
    code = "import sys\nprint(sys.argv[1:])\nprint(input().upper())\nprint(len(sys.stdin.read()), file=sys.stderr)\nsys.exit(3)"
    with backend.start("-c", code, "--", "a b", "$c", timeout=60) as process:
        assert process.stdout.readline() == "['a b', '$c']\n"
        print("typed", file=process.stdin, flush=True)
        assert process.stdout.readline() == "TYPED\n"
        assert (process.communicate("x" * 1_000_000), process.returncode) == (("", "1000000\n"), 3)


# Limits and containment


@pytest.mark.parametrize(
    "ending", ["", "import time\ntime.sleep(60)", "sum(range(10**11))"], ids=["end", "sleep", "stuck"]
)
def test_no_process_outlasts_its_run(box, ending):
    def note(event):
        seen.append(eventually(lambda: is_running(sleep), seconds=1))

    sleep, seen = unique_sleep(), []
    result = box.execute(
        f"{daemon(sleep)}print('up')\nimport time\ntime.sleep(0.3)\n{ending}", timeout=1, on_event=note
    )
    assert (result.status, result.exit_code) == (("timeout", 124) if ending else ("success", 0))
    assert (result.output, seen[0]) == ("up\n", True)
    assert eventually(lambda: not is_running(sleep), seconds=5)


def test_a_cancel_ends_the_processes(box):
    def cancel(event):
        assert eventually(lambda: is_running(sleep))
        raise InterruptedError

    sleep = unique_sleep()
    with pytest.raises(InterruptedError):
        box.execute(daemon(sleep) + "import time\nprint('up')\ntime.sleep(60)", on_event=cancel)
    assert eventually(lambda: not is_running(sleep), seconds=5)


def test_no_process_outlasts_toolcell(backend):
    sleep = unique_sleep()
    backend.write({"../outside/script.py": daemon(sleep) + "import time\ntime.sleep(60)"})
    with backend.start(backend.outside / "script.py") as process:
        was_running = eventually(lambda: is_running(sleep))
        process.kill()
    assert was_running
    assert eventually(lambda: not is_running(sleep))


def test_memory_is_limited(box):
    hog = "import time\nkept = b'x' * (200 << 20)\n"
    result = box.execute(hog + "time.sleep(10)", memory_mb=96)
    assert (result.status, result.error_kind) == ("error", "memory")
    assert value_of(box.execute(hog + "len(kept) >> 20")) == 200


def test_what_confines_a_script_keeps_it_from_the_host(backend, box):
    backend.write({"../outside/secret": "private"})
    with Site({}) as site:
        code = f"""
import socket
path = {str(backend.outside / "secret")!r}
for attempt in lambda: open(path), lambda: open(path, "a"), lambda: socket.create_connection(("127.0.0.1", {site.port}), 5):
    try:
        attempt().close()
        print("reached")
    except OSError:
        print("kept out")
"""
        assert backend.machine.run([backend.machine.python, "-c", code]).stdout == "reached\n" * 3
        output = box.execute(code, workspace=backend.workspace).output
    assert output == ("kept out\n" if backend.confines else "reached\n") * 3


def test_a_run_finds_nothing_of_an_earlier_one(backend, box):
    # Where nothing confines a script, these are the host's own.
    common = ["/tmp", "/var/tmp", "/dev/shm", "/run", "/dev", "/dev/mqueue"] if backend.confines else []
    start = f"""
import builtins, json, os
folders = [".", *map(os.environ.get, ["HOME", "TMPDIR", "TOOLCELL_OUT"]), *{common}]
paths = [folder + "/left-{uuid.uuid4().hex}" for folder in folders]
def found():
    marks = ["LEFT" in os.environ, hasattr(json, "left"), hasattr(builtins, "left")]
    return marks + [os.path.exists(path) for path in paths]
"""
    leave = """
os.environ["LEFT"] = json.left = builtins.left = "1"
for path in paths:
    try:
        open(path, "w").close()
    except OSError:
        pass
found()
"""
    assert all(value_of(box.execute(start + leave))[:7])
    # More than one place may be waiting.
    for _ in range(4):
        assert not any(value_of(box.execute(start + "found()")))


def test_runs_overlap_and_keep_apart(box):
    def run(n):
        code = f"import os\nfrom hermes_tools import meet\nopen('{n}', 'w').close()\nmeet.map([{n}] * 5), os.listdir()"
        return value_of(box.execute(code))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(4))) == [[[n] * 5, [str(n)]] for n in range(4)]


# Tool calls


def test_values_cross_unchanged(box):
    code = r"""
from hermes_tools import echo
values = [None, 2**70, -0.1, "a\nb\r\u2028\0\"'\\é😀", {"b": [], "a": {"error": None}}, "x" * 7_000_000]
[repr(echo(value)) == repr(value) for value in values]
"""
    assert value_of(box.execute(code)) == [True] * 6


@pytest.mark.parametrize(
    "calls",
    [
        "meet.map(range(40))",
        "await asyncio.gather(*[meet.aio(n) for n in range(40)])",
        "list(concurrent.futures.ThreadPoolExecutor(20).map(meet, range(40)))",
    ],
    ids=["map", "asyncio", "threads"],
)
def test_calls_overlap(box, calls):
    """`meet` returns only when 20 calls are in it."""
    result = box.execute(f"import asyncio, concurrent.futures\nfrom hermes_tools import meet\n{calls}")
    assert (value_of(result), result.tool_calls_made) == (list(range(40)), 40)


def test_other_processes_call_tools(box):
    code = """
import multiprocessing, subprocess, sys
from hermes_tools import echo
if __name__ == "__main__":
    for method in "fork", "spawn":
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(pool.map(echo, range(30), 1) == list(range(30)))
    subprocess.run([sys.executable, "-c", "import hermes_tools; print(hermes_tools.echo('child'))"])
"""
    assert box.execute(code).output == "True\nTrue\nchild\n"


def test_a_failing_tool_raises_in_the_script(box):
    result = box.execute("from hermes_tools import fail\nfail()")
    assert result.error.endswith("hermes_tools.ToolError: KeyError: 'no such order'")
    assert (result.tool_calls_made, result.tool_calls_failed) == (1, 1)


def test_a_denied_call_reaches_no_tool(box, tools):
    code = """
from hermes_tools import ToolDenied, call
for name, arguments in ("number", {"n": 1}), ("read_file", {"path": "a"}), ("terminal", {"command": "true"}), ("echo", {}):
    try:
        call(name, arguments)
    except ToolDenied as denial:
        print(denial.reason)
"""
    assert (box.execute(code, allow=["echo"]).output, tools.reached) == ("not_allowed\n" * 3 + "arguments\n", [])


def test_calls_cannot_overdraw_the_budget(box, tools):
    code = f"from hermes_tools import *\nsum(type(r) is ToolDenied for r in number.map(range({BUDGET + 20}), return_exceptions=True))"
    assert (value_of(box.execute(code)), len(tools.reached)) == (20, BUDGET)


def test_a_request_written_by_hand_is_served_once(box, tools):
    code = """
os.rename(stage(request(7)), "a.req")
while not os.path.exists("a.res"):
    time.sleep(0.01)
number(8)
time.sleep(0.1)
import json
json.load(open("a.res")), os.path.exists("a.req")
"""
    assert value_of(box.execute(REQUESTS + code, timeout=20)) == [{"id": 1, "result": 7}, False]
    assert tools.reached == [7, 8]


BAD_REQUESTS = {
    "not_renamed": "stage(request(7), 'a.tmp')",
    "empty": "os.rename(stage(''), 'a.req')",
    "half_a_token": "os.rename(stage(token[:9]), 'a.req')",
    "half_a_call": "os.rename(stage(request(7)[:-3]), 'a.req')",
    "oversized": "os.rename(stage(request(7)[:-1] + ' ' * (64 << 20) + '\\n'), 'a.req')",
    "forged": "os.rename(stage(request(7, '0' * len(token))), 'a.req')",
    "link": "os.symlink(os.path.abspath(stage(request(7))), 'a.req')",
    "fifo": "os.mkfifo('a.req')",
    "folder": "os.mkdir('a.req')",
    "name_that_is_not_text": "os.rename(stage('x'), b'\\xff\\n.req')",
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_a_bad_request_reaches_no_tool_and_stops_no_other(box, tools, name):
    code = f"{REQUESTS}{BAD_REQUESTS[name]}\nnumber(1)\ntime.sleep(0.06)\nnumber(2)"
    assert (value_of(box.execute(code, timeout=20)), tools.reached) == (2, [1, 2])


def test_a_reply_is_not_written_through_a_link(backend, box):
    backend.write({"target": "kept"})
    code = f"""
os.symlink({str(backend.workspace / "target")!r}, "a.res")
os.rename(stage(request(7)), "a.req")
while os.path.islink("a.res"):
    time.sleep(0.01)
"""
    value_of(box.execute(REQUESTS + code, workspace=backend.workspace, timeout=20))
    assert (backend.workspace / "target").read_text() == "kept"


def test_the_folder_for_calls_is_private_and_goes(backend, box):
    marker = uuid.uuid4().hex
    code = f"{REQUESTS}stage('', {marker!r})\nfolder, [os.stat(path).st_mode & 0o777 for path in ('.', '..')]"
    folder, modes = value_of(box.execute(code))
    assert 0o700 in modes
    look = f"import os\nos.path.exists('{folder}/{marker}')"
    assert eventually(lambda: not value_of(box.execute(look)) and not os.path.exists(folder))


# Sessions


def test_a_session_keeps_variables_files_and_processes(session):
    sleep = unique_sleep()
    value_of(session.execute(daemon(sleep) + "x = [1]\nopen('a', 'w').close()"))
    assert session.execute("x.append(2)\n1 / 0").variables == "kept"
    assert value_of(session.execute("from hermes_tools import echo\necho(x), os.listdir()")) == [[1, 2], ["a"]]
    assert eventually(lambda: is_running(sleep))
    assert session.close() == ["a"]
    assert eventually(lambda: not is_running(sleep), seconds=5)
    with pytest.raises(SessionEndedError):
        session.execute("x")


@pytest.mark.parametrize(
    ("ending", "status", "variables", "left"),
    [
        ("time.sleep(60)", "timeout", "kept", [1, 2]),
        ("sum(range(10**11))", "timeout", "restored", [1]),
        ("os.abort()", "error", "restored", [1]),
    ],
    ids=["timeout", "stuck", "crash"],
)
def test_a_session_outlives_a_run_that_goes_wrong(session, ending, status, variables, left):
    value_of(session.execute("import os, time\nfrom hermes_tools import echo\nx = [1]"))
    result = session.execute(f"x.append(2)\n{ending}", timeout=0.5)
    assert (result.status, result.variables) == (status, variables)
    assert value_of(session.execute("echo(x)")) == left


def test_an_interrupt_ends_only_that_runs_processes(session):
    earlier, later, stop = unique_sleep(), unique_sleep(), threading.Event()
    start = "import subprocess, time\nx = subprocess.Popen({!r}.split())\n"
    value_of(session.execute(start.format(earlier)))
    code = start.format(later) + "print('up')\ntime.sleep(60)"
    result = session.execute(code, on_event=lambda _: stop.set(), should_stop=stop.is_set)
    assert (result.status, result.exit_code, result.variables) == ("interrupted", 130, "kept")
    assert eventually(lambda: not is_running(later), seconds=5)
    assert is_running(earlier)


def test_a_fork_has_its_own_future(session):
    value_of(session.execute("from hermes_tools import echo\nx = [1]"))
    with session.fork() as branch:
        assert value_of(branch.execute("x.append(2)\necho(x)")) == [1, 2]
        assert value_of(session.execute("echo(x)")) == [1]
        session.close()
        assert value_of(branch.execute("echo(x)")) == [1, 2]


def test_a_reset_keeps_only_the_files(session):
    value_of(session.execute("x = open('a', 'w').close()"))
    session.reset()
    code = "import hermes_tools, os\nhermes_tools.echo(['x' in dir(), os.listdir()])"
    assert value_of(session.execute(code)) == [False, ["a"]]


def test_sessions_keep_apart(box, session):
    look = "import os\n'x' in dir(), os.listdir()"
    value_of(session.execute("x = open('a', 'w').close()"))
    with box.session() as other:
        assert [value_of(runner.execute(look)) for runner in (session, other)] == [[True, ["a"]], [False, []]]


def test_a_session_keeps_overflow_where_its_scripts_read_it(session):
    path = session.execute("print('x' * (2 << 20))").truncated["output_file"]
    assert value_of(session.execute(f"len(open({path!r}).read())")) == (2 << 20) + 1


# The terminal and the file tools


def test_the_shell_keeps_its_state_and_shares_the_scripts_files(session):
    value_of(session.execute("import os\nos.mkdir('src')\nopen('src/a', 'w').write('text')"))
    output_of(session.terminal("cd src && export MODE=test && greet() { echo hello $1; }"))
    reply = session.terminal("greet $MODE; cat a; echo ${HOST_SECRET-} >&2; exit 3")
    assert (reply["output"], reply["exit_code"]) == ("hello test\ntext\n", 3)


def test_a_commands_timeout_ends_its_processes(session):
    sleep = unique_sleep()
    reply = session.terminal(f"setsid {sleep} & echo started; wait", timeout=1)
    assert (reply["output"].splitlines()[0], reply["exit_code"]) == ("started", 124)
    assert eventually(lambda: not is_running(sleep), seconds=5)


def test_a_command_can_have_a_terminal(backend, session):
    if backend.name == "exec-landlock":
        with pytest.raises(ToolError, match="leave pty out"):
            session.terminal("true", pty=True)
    else:
        assert output_of(session.terminal("test -t 0 && stty size", pty=True)).split() == ["30", "120"]
    assert session.terminal("test -t 0")["exit_code"] == 1


def test_a_background_process_takes_input_and_sends_events(session):
    options = {"background": True, "notify_on_complete": True}
    started = session.terminal("read name; echo hello $name; exit 4", **options)
    assert session.process("poll", started["session_id"])["status"] == "running"
    session.process("submit", started["session_id"], data="you")
    (event,) = session.events(wait=20)
    assert (event["type"], event["exit_code"], event["output"]) == ("process_exited", 4, "hello you\n")


def test_a_background_process_is_watched_and_killed(session):
    sleep = unique_sleep()
    started = session.terminal(f"echo ready; {sleep}", background=True, watch_patterns=["ready"])
    assert [event["type"] for event in session.events(wait=20)] == ["watch_matched"]
    assert eventually(lambda: is_running(sleep))
    assert session.process("kill", started["session_id"])["status"] == "killed"
    assert eventually(lambda: not is_running(sleep), seconds=5)


def test_the_file_tools_work_on_the_scripts_files(session):
    written = session.call("write_file", {"path": "src/é.txt", "content": "one\r\ntwo\n"})
    assert (written["bytes_written"], written["dirs_created"]) == (9, True)
    output_of(session.terminal("chmod 751 src/*; echo two > .hidden; echo two > other.md"))
    assert session.call("patch", {"path": "src/é.txt", "old_string": "one", "new_string": "1"})["success"]
    several = "*** Begin Patch\n*** Add File: new\n+made\n*** Delete File: other.md\n*** End Patch"
    assert session.call("patch", {"mode": "patch", "patch": several})["success"]
    page = session.call("read_file", {"path": "src/é.txt", "limit": 1})
    assert (page["content"], page["total_lines"], page["truncated"]) == ("1\r\n", 2, True)
    matches = session.call("search_files", {"pattern": r"t\w+o"})["matches"]
    assert [(match["path"], match["line"], match["content"]) for match in matches] == [("src/é.txt", 2, "two")]
    code = "import os\nsorted(os.listdir()), open('new').read(), os.stat('src/é.txt').st_mode & 0o777"
    assert value_of(session.execute(code)) == [[".hidden", "new", "src"], "made\n", 0o751]


def test_no_path_leads_the_file_tools_out_or_stalls_them(backend, box):
    backend.write({"../outside/secret": "private"})
    # /etc/passwd is in the containers too, where the host's files are not.
    for name, target in {
        "file": "../outside/secret",
        "folder": backend.outside,
        "system": "/etc",
        "loop": "loop",
    }.items():
        (backend.workspace / name).symlink_to(target)
    os.mkfifo(backend.workspace / "fifo")
    assert (backend.workspace / "file").read_text() == (backend.workspace / "folder/secret").read_text() == "private"
    calls = {
        "read_file": {},
        "write_file": {"content": "x"},
        "patch": {"old_string": "private", "new_string": "x"},
        "search_files": {"pattern": "private"},
    }
    with box.session(workspace=backend.workspace) as session:
        for path in ["../outside/secret", str(backend.outside / "secret"), "file", "folder/secret", "loop", "fifo"]:
            for name, arguments in calls.items():
                with pytest.raises(ToolError):
                    session.call(name, {"path": path, **arguments})
        with pytest.raises(ToolError):
            session.call("read_file", {"path": "system/passwd"})
        assert session.call("search_files", {"pattern": "private|root", "all_files": True})["matches"] == []
    assert (backend.outside / "secret").read_text() == "private"


def test_direct_calls_need_no_session(box):
    assert box.call("echo", {"value": [1]}) == [1]
    with pytest.warns(UserWarning, match="discarded"):
        assert output_of(box.terminal("export LEFT=1; touch a; ls")) == "a\n"
    assert output_of(box.terminal("echo ${LEFT-none}; ls")) == "none\n"
    with pytest.raises(ToolError, match="No such file"):
        box.call("read_file", {"path": "a"})


# What needs only one back end


@pytest.fixture
def here(request):
    with Backend.named("exec-bare", request) as backend:
        yield backend


class Wire:
    """A program for `exec://` that carries each stream through a `cat`, which a test can end."""

    def __init__(self, folder):
        self.record, program = folder / "cats", folder / "wire"
        self.record.touch()
        program.write_text(
            f"#!/bin/sh\ncarry() {{ sh -c 'echo $$ >>{self.record}; exec cat'; }}\ncarry | \"$@\" | carry\n"
        )
        program.chmod(0o755)
        self.env = f"exec://{program}"

    def cats(self, box):
        return [pid for pid in map(int, self.record.read_text().split()) if is_beneath(pid, server_of(box))]

    def cut(self, box):
        for pid in self.cats(box):
            # One may end because another has.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("in_session", [False, True], ids=["run", "session"])
@pytest.mark.parametrize("isolation", ["none", "namespaces"])
def test_a_cut_connection_is_an_error_and_the_next_run_connects_again(here, isolation, in_session):
    wire = Wire(here.outside)
    assert_survives_a_loss(here, wire.cut, unique_sleep(), in_session=in_session, env=wire.env, isolation=isolation)


def test_a_place_that_is_lost_between_runs_costs_no_run(here):
    wire = Wire(here.outside)
    with here.sandbox(env=wire.env) as box:
        value_of(box.execute(""))
        wire.cut(box)
        time.sleep(0.5)
        assert value_of(box.execute("1")) == 1


def test_an_idle_place_is_released_unless_a_session_has_it(here):
    wire = Wire(here.outside)
    with here.sandbox(env=wire.env, env_idle=0.5) as box:
        with box.session() as session:
            value_of(session.execute("x = 1"))
            time.sleep(1.5)
            assert wire.cats(box)
            assert value_of(session.execute("x")) == 1
        assert eventually(lambda: not wire.cats(box))
        assert value_of(box.execute("2")) == 2


def test_options_reach_the_program_as_they_are(here):
    record = here.outside / "a 'b' $c"
    options = ["-c", 'touch "$0"; exec "$@"', str(record)]
    assert value_of(here.execute("1", env="exec://sh", env_options=options)) == 1
    assert record.exists()


def test_the_user_can_vouch_for_a_place(here):
    result = here.execute("1", isolation="remote")
    assert (value_of(result), result.isolation) == (1, "remote")


def test_the_binary_is_copied_to_a_place_that_lacks_it(here):
    home = here.machine.home
    (here.machine.folder / "bin/toolcell").unlink()
    result = here.execute("1", isolation="auto", env_options=["-u", "XDG_STATE_HOME"])
    assert (value_of(result), result.isolation) == (1, "namespaces")
    assert [path for path in (home / ".local/state/toolcell").rglob("toolcell*") if os.access(path, os.X_OK)]


def test_a_place_that_cannot_confine_is_refused(here):
    (here.machine.folder / "bin/toolcell").unlink()
    (here.outside / "file").touch()
    # No copy can be kept beneath a file.
    unusable = [f"{name}={here.outside}/file" for name in ("HOME", "XDG_STATE_HOME")]
    here.assert_refused("--isolation none", isolation="auto", env_options=unusable)


def test_a_profile_without_programs_is_refused(here):
    here.assert_refused("programs", profile=here.machine.profile("[process]\nprograms = false\n"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"env": "telnet://127.0.0.1"}, "telnet"),
        ({"env": "elsewhere"}, "elsewhere"),
        ({"env": "ssh://"}, "(?i)host"),
        ({"env": "ssh://-V"}, "-V"),
        ({"env": "ssh://-V@127.0.0.1"}, "-V"),
        ({"env": "ssh://127.0.0.1:port"}, "port"),
        ({"env": "docker://", "isolation": None}, "(?i)image"),
        ({"env": "docker://--help", "isolation": None}, "--help"),
        ({"env": "apptainer://--help", "isolation": None}, "--help"),
        ({"env": "exec://no-such-program"}, "no-such-program"),
        ({"env": "exec://sh", "env_options": ["-c", "echo out of order >&2; exit 1"]}, "out of order"),
        ({"python": "no-such-python"}, "no-such-python"),
    ],
    ids=lambda given: given if isinstance(given, str) else given.get("env", "python"),
)
def test_a_bad_environment_is_refused_with_the_cause(here, options, cause):
    # In front of the real ones, so that an address that slips through reaches nothing.
    for name in ("ssh", "docker", "apptainer"):
        (here.machine.folder / "bin" / name).write_text(f"#!/bin/sh\ntouch {here.outside}/started\nexit 1\n")
        (here.machine.folder / "bin" / name).chmod(0o755)
    here.assert_refused(cause, **options)
    assert not (here.outside / "started").exists()


def test_a_workspace_that_was_replaced_is_found_again(tmp_path):
    (tmp_path / "work").mkdir()
    with Sandbox(env="exec://env", isolation="none", workspace=tmp_path / "work", setenv={"p": "mine"}) as box:
        for name in "abc":
            assert value_of(box.execute(f"import os\nopen('{name}', 'w').close()\nos.listdir(), os.environ['p']")) == [
                [name],
                "mine",
            ]
            (tmp_path / "work").rename(tmp_path / name)
            (tmp_path / "work").mkdir()


def test_a_place_that_is_vouched_for_takes_no_guard_that_it_cannot_hold(tmp_path):
    with pytest.raises(RefusedError, match="cannot hide"):
        Sandbox(env="exec://env", isolation="remote", hide=tmp_path)


@pytest.mark.parametrize("name", ["exec-namespaces", "exec-landlock"])
def test_a_session_in_a_far_sandbox_outlives_its_guards_and_limits(name, request):
    with Backend.named(name, request) as backend:
        backend.write({".git/config": "", ".git/hooks/a": "", "../profile.toml": "[limits]\nscratch_mb = 16"})
        options = {"workspace": backend.workspace, "profile": backend.workspace / "../profile.toml"}
        with backend.sandbox(["write_file"], **options) as box, box.session() as session:
            session.execute("import os, time\nkept = 1")
            with pytest.raises(ToolError, match="read-only to scripts"):
                session.call("write_file", {"path": ".git/commondir", "content": ""})
            flood = "path = os.environ['TMPDIR'] + '/big'\nopen(path, 'wb').write(bytes(24 << 20))\ntime.sleep(30)"
            assert "scratch space limit" in session.execute(flood).error
            assert value_of(session.execute("kept")) == 1
