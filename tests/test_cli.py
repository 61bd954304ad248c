"""`toolcell run`, `serve --stdio` and `doctor`."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile

import pytest
from harness import BINARY, ROOT, cli

RUN = ["run", "--python", sys.executable]


def test_a_script_from_a_file_from_the_command_line_or_piped(tmp_path):
    code = "import sys\nprint(sys.argv[1:], sys.stdin.read())\n'not shown'\nsys.exit(3)"
    (tmp_path / "my é.py").write_text(code)
    for source, stdin, read in [([tmp_path / "my é.py"], "in", "in"), (["-c", code], "in", "in"), (["-"], code, "")]:
        done = cli(*RUN, *source, "--", "-a", "b c", input=stdin.encode())
        assert (done.stdout.decode(), done.stderr, done.returncode) == (f"['-a', 'b c'] {read}\n", b"", 3)


def test_a_script_in_the_workspace_keeps_its_path_and_neighbours(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/main.py").write_text("import helper\nprint(__file__)")
    (tmp_path / "jobs/helper.py").touch()
    assert cli(*RUN, "--workspace", ".", "jobs/main.py", cwd=tmp_path).stdout.decode() == f"{tmp_path}/jobs/main.py\n"
    assert sorted(os.listdir(tmp_path / "jobs")) == ["helper.py", "main.py"]


def test_output_streams_in_order_and_ctrl_c_interrupts():
    code = "import sys, time\nfor n in range(200): print(n, file=[sys.stdout, sys.stderr][n % 2])\ntime.sleep(60)"
    with subprocess.Popen(
        [BINARY, *RUN, "-c", code], stdin=subprocess.DEVNULL, stdout=-1, stderr=subprocess.STDOUT
    ) as process:
        assert [int(process.stdout.readline()) for _ in range(200)] == list(range(200))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130


def test_a_reader_that_leaves_ends_the_run():
    with subprocess.Popen(
        [BINARY, *RUN, "-c", "for n in range(10**9): print(n)"], stdin=subprocess.DEVNULL, stdout=-1
    ) as process:
        assert process.stdout.readline() == b"0\n"
        process.stdout.close()
        assert process.wait(30) == 130


def test_a_file_as_standard_input_is_only_read(tmp_path):
    (tmp_path / "input").write_text("data")
    code = "import os\nprint(os.read(0, os.fstat(0).st_size))\nos.fchmod(0, 0o777)\nos.write(0, b'x')"
    before = (tmp_path / "input").stat()
    with (tmp_path / "input").open("r+") as file:
        assert cli(*RUN, "-c", code, stdin=file, input=None).stdout == b"b'data'\n"
    assert ((tmp_path / "input").read_text(), (tmp_path / "input").stat().st_mode) == ("data", before.st_mode)


def test_a_terminal_as_standard_input():
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"typed\n")
    assert cli(*RUN, "-c", "print(input())", stdin=terminal, input=None).stdout == b"typed\n"
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize("isolation", ["namespaces", "landlock", "none"])
def test_options_open_folders_and_variables(tmp_path, isolation):
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("in")
    (tmp_path / "in/data").write_text("read")
    code = f"""
import os, shutil, sys
shutil.copy("{tmp_path}/link/data", "{tmp_path}/out")
os.environ["A"], os.environ["PASSED"], "UNSET" in os.environ, "this" in sys.modules
"""
    options = [
        "--read",
        "link",
        "--write",
        "out",
        "--setenv",
        "A=b=c",
        "--setenv",
        "PASSED",
        "--setenv",
        "UNSET",
        "--preload",
        "this",
    ]
    done = cli(
        *RUN, *options, "--isolation", isolation, "--json", "-c", code, cwd=tmp_path, env={**os.environ, "PASSED": "on"}
    )
    result = json.loads(done.stdout)
    assert (result["value"], result["isolation"]) == (["b=c", "on", False, True], isolation)
    assert (tmp_path / "out/data").read_text() == "read"


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["--timeout", "0.2", "-c", "import time\ntime.sleep(30)"], 124, "0.2 s time limit"),
        (["-c", "import os\nos.abort()"], 134, "killed by SIGABRT"),
        (["-c", "open('kept', 'w').close()"], 0, 'discarded ["kept"]; name a --workspace'),
        (["absent.py"], 125, "absent.py: No such file"),
        ([], 125, "required"),
        (["--tools", "read_file, reed", "-c", ""], 125, 'no built-in tool "reed"; there are read_file'),
        (["--profile", "lax", "-c", ""], 125, "neither `default`, `strict`, `hermes` nor a readable file"),
        (["--memory-mb", "1", "-c", ""], 125, "memory_mb must be from 16"),
        (["--workspace", __file__, "-c", ""], 125, "is not a folder"),
        (["--workspace", "/", "-c", ""], 125, "cannot be opened to scripts"),
        (["--write", os.path.dirname(os.__file__), "-c", ""], 125, "the host runs or trusts"),
        (["--isolation", "landlock", "--workspace", tempfile.gettempdir(), "-c", ""], 125, "set TMPDIR"),
        (["--read", "/no/such", "-c", ""], 125, "cannot let scripts read /no/such"),
        (["--preload", "absent", "-c", ""], 125, "cannot preload absent"),
    ],
)
def test_exit_codes_and_messages(arguments, code, said):
    done = cli(*RUN, *arguments)
    assert (done.returncode, said in done.stderr.decode()) == (code, True), done.stderr


def test_choosing_the_interpreter(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (tmp_path / "python3").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (tmp_path / "python3").chmod(0o755)
    code = "import sys\nprint(sys.prefix)"
    for environment, prefix in [({}, sys.prefix), ({"VIRTUAL_ENV": str(tmp_path / "venv")}, tmp_path / "venv")]:
        assert (
            cli("run", "-c", code, env={"PATH": str(tmp_path), "HOME": str(tmp_path), **environment}).stdout.decode()
            == f"{prefix}\n"
        )
    assert b"did not answer as CPython" in cli("run", "--python", "/bin/true", "-c", "").stderr
    assert b"no Python interpreter" in cli("run", "--python", "python1", "-c", "").stderr


def test_without_a_tier_nothing_runs(tmp_path):
    environment = {**os.environ, "TOOLCELL_LANDLOCK_ABI": "0"}
    done = cli(*RUN, "-c", f"open('{tmp_path}/ran', 'w')", env=environment)
    assert (done.returncode, os.listdir(tmp_path)) == (125, [])
    assert b"toolcell doctor" in done.stderr
    doctor = cli("doctor", "--python", sys.executable, env=environment)
    assert (doctor.returncode, b"lsm=" in doctor.stdout) == (1, True)


def test_without_namespaces_the_other_tier_is_taken():
    no_namespaces = [
        "unshare",
        "-Ur",
        "sh",
        "-c",
        'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"',
        "sh",
        BINARY,
    ]
    result = json.loads(subprocess.check_output([*no_namespaces, *RUN, "--json", "-c", "1"], stdin=subprocess.DEVNULL))
    assert (result["value"], result["isolation"]) == (1, "landlock")
    served = subprocess.check_output(
        [*no_namespaces, "serve", "--stdio", *RUN[1:]], input=b'{"id": 1, "method": "initialize"}'
    )
    assert json.loads(served)["result"]["isolation"] == "landlock"
    assert b"sysctl user.max_user_namespaces" in subprocess.check_output([*no_namespaces, "doctor", *RUN[1:]])


def test_doctor_proves_both_tiers():
    findings = json.loads(cli("doctor", "--json", "--python", sys.executable).stdout)
    assert findings["isolation"] == "namespaces"
    assert [(tier["works"], len(tier["stopped"])) for tier in findings["tiers"]] == [(True, 6), (True, 6)]


def test_json_rpc_from_any_language():
    tool = {"name": "add", "description": "Add.", "input_schema": {"type": "object", "properties": {"a": {}, "b": {}}}}
    with subprocess.Popen([BINARY, "serve", "--stdio", *RUN[1:]], stdin=-1, stdout=-1, bufsize=0) as server:

        def exchange(message):
            server.stdin.write(
                (message if isinstance(message, bytes) else json.dumps({"jsonrpc": "2.0", **message}).encode())
                + b"\r\n"
            )
            return json.loads(server.stdout.readline())

        code = "from hermes_tools import add\nprint(add(1, 2))\nadd(3, 4)"
        call = exchange({"id": "run", "method": "execute", "params": {"code": code, "tools": [tool], "trace_id": "t"}})
        assert (call["method"], call["params"]) == (
            "tool.call",
            {"name": "add", "request": "run", "trace_id": "t", "arguments": {"a": 1, "b": 2}},
        )
        call = exchange({"id": call["id"], "result": None})
        reply = exchange({"id": call["id"], "error": {"code": 1, "message": "too big"}})
        assert (reply["id"], reply["result"]["output"]) == ("run", "None\n")
        assert reply["result"]["error"].endswith("ToolError: too big")
        mistakes = [b"{", b"[]", {"id": 1, "method": "nothing"}, {"id": 1, "method": "execute", "params": {"cod": ""}}]
        assert [exchange(mistake)["error"]["code"] for mistake in mistakes] == [-32700, -32600, -32601, -32602]


def test_the_readmes_first_command():
    command = shlex.split(re.search(r"^cargo run .*? -- (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)[1])
    done = cli(*command, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, b"")
    assert re.search(rb"keeper/src/sys\.rs +\d+", done.stdout)


@pytest.mark.rig
def test_the_wheel_works_on_the_oldest_python(tmp_path):
    (wheel,) = (ROOT / "target/rigs/wheel").glob("*.whl")
    subprocess.run([ROOT / "target/rigs/python-3.9/bin/python", "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "--quiet", wheel], check=True)
    output = subprocess.check_output(
        [tmp_path / "venv/bin/python", ROOT / "examples/orders.py"], env={"HOME": str(tmp_path)}
    )
    assert output == b"3 late orders: A-2, A-5, A-8\n"
    in_the_guest = [tmp_path / "venv/bin/toolcell", "run", "--runtime=wasm", "-c", "import sys\nprint(sys.platform)"]
    assert subprocess.check_output(in_the_guest, env={"HOME": str(tmp_path)}, stdin=subprocess.DEVNULL) == b"wasi\n"
