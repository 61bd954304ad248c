"""A script in a cell gives the output, exit code and files that the plain interpreter gives."""

import os
import re
import shutil
import subprocess
import sys
import tempfile

import pytest
from harness import ROOT, TIERS, Setup, value_of

SETUPS = [*(Setup(tier, abi=abi) for tier in TIERS for abi in (0, 4)), Setup("namespaces", door="cli")]
SCRIPTS = {path.stem: path.read_text() for path in sorted((ROOT / "tests/ordinary").glob("*.py"))}
SCRIPTS |= {
    "exit_code": "import sys\nprint('out', end='')\nsys.exit(258)",
    "exit_message": "raise SystemExit('stopped: é')",
    "syntax_error": "x = 1\ny = (1 +* 2)\n",
    "warning": "import warnings\nwarnings.warn('careful')\n'a' is 'a'",
    "own_hook": "import sys\nsys.excepthook = lambda *error: print('hook', error[1])\n1 / 0",
    "closed_descriptors": "import os\nos.closerange(3, 100)\nfiles = [open(str(n), 'w') for n in range(70)]",
    "forked": "import os\nchild = os.fork()\nif child: os.wait()\nprint(bool(child))",
    "redirected": "import sys\nsys.stdout = open('out', 'w')\nprint('into a file')",
    "signal": "import os\nprint('before', flush=True)\nos.abort()",
    "c_stream": "import ctypes\nctypes.CDLL(None).printf(b'from C')",
    "temporary_file": "import tempfile\ndef cycle(): pass\nkept = tempfile.TemporaryDirectory(dir='.')\nopen(kept.name + '/a', 'w').close()",
    "deep_expression": "print('ran')\n" + "+".join("1" * 1500),
    "neighbour": "import helper\nprint(helper.WORD)",
}
PROGRAM = 'print("é", len("""a\nb"""))\nraise ValueError("à")\n'
SAVED_AS = {
    "bom": PROGRAM.encode("utf-8-sig"),
    "crlf": PROGRAM.replace("\n", "\r\n").encode(),
    "coding_line": ("# -*- coding: latin-1 -*-\n" + PROGRAM).encode("latin-1"),
}


def files_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts]
    return {str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mode) for path in files}


def without_paths(text):
    return re.sub(r"[^\s\"']*/script\.py", "script.py", text)


def plain(machine, source):
    """The plain interpreter's outcome, in a copy of the workspace."""
    copy = shutil.copytree(machine.workspace, machine.folder / "copy")
    (machine.outside / "script.py").write_bytes(source)
    variables = ["LANG=C.UTF-8", "MPLBACKEND=Agg", "PYTHONDONTWRITEBYTECODE=1", f"PYTHONPATH={copy}"]
    done = machine.run(["env", *variables, machine.python, machine.outside / "script.py"], "typed", cwd=copy)
    return done.stdout, without_paths(done.stderr), done.returncode, files_in(copy)


def assert_ordinary(machine, name, **options):
    (machine.workspace / "helper.py").write_text("WORD = 'imported'\n")
    expected = plain(machine, SCRIPTS[name].encode())
    result = machine.execute(SCRIPTS[name], "typed", workspace=machine.workspace, **options)
    output, stderr, exit_code, files = expected
    assert (result.output, without_paths(result.stderr), result.exit_code) == (output, stderr, exit_code)
    assert files_in(machine.workspace) == files


@pytest.mark.parametrize("setup", SETUPS, ids=str)
@pytest.mark.parametrize("name", SCRIPTS)
def test_script(machine, name):
    assert_ordinary(machine, name)


@pytest.mark.parametrize("setup", [Setup(tier) for tier in TIERS], ids=str)
@pytest.mark.parametrize("name", ["files_and_attributes", "multiprocessing_methods", "subprocesses"])
def test_script_in_a_repository(machine, name):
    """In the `landlock` tier the supervisor then makes every change to the workspace."""
    (machine.workspace / ".git/hooks").mkdir(parents=True)
    assert_ordinary(machine, name)


AS_IN_A_CONTAINER = """
import ctypes, os, struct, sys
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 438), (0x06, 0, 0, 0x50001), (0x06, 0, 0, 0x7FFF0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(program)), 0, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.parametrize("setup", [Setup("landlock", abi=4)], ids=str)
@pytest.mark.parametrize("name", ["asyncio_tasks", "multiprocessing_methods"])
def test_sockets_where_the_keeper_may_not_borrow_them(machine, name):
    """Container runtimes refuse `pidfd_getfd`, as this filter does."""
    done = machine.run([sys.executable, "-c", AS_IN_A_CONTAINER, *machine.command("-c", SCRIPTS[name])])
    assert (done.stdout, done.stderr, done.returncode) == plain(machine, SCRIPTS[name].encode())[:3]


@pytest.mark.parametrize("name", ["shutdown", "asyncio_tasks", "multiprocessing_methods"])
def test_script_with_the_heavy_modules_warm(machine, name):
    assert_ordinary(machine, name, preload=["multiprocessing"])


@pytest.mark.parametrize("setup", [Setup(tier) for tier in TIERS], ids=str)
def test_script_in_a_workspace_in_shared_memory(machine):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        code = "import os\npath = os.path.abspath('a')\nopen(path, 'x+').close()\nos.chmod(path, 0o600)"
        value_of(machine.execute(code, workspace=folder))
        assert os.stat(f"{folder}/a").st_mode & 0o777 == 0o600


def test_preloaded_libraries(machine):
    assert_ordinary(machine, "scientific", preload=["pandas", "matplotlib.pyplot"])


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_source_file_as_people_save_it(machine, saved_as):
    expected = plain(machine, SAVED_AS[saved_as])[:3]
    done = machine.run(machine.command(machine.outside / "script.py"))
    assert (done.stdout, without_paths(done.stderr), done.returncode) == expected


@pytest.mark.parametrize("start", ["\ufeff", "# coding: latin-1\n", "#!/bin/python\r\n# vim: fileencoding=cp1252\r\n"])
def test_text_is_never_decoded_twice(machine, start):
    assert value_of(machine.execute(start + "'é漢'")) == "é漢"


@pytest.mark.parametrize("setup", [Setup(tier) for tier in TIERS], ids=str)
def test_a_workspace_file_cannot_stand_in_for_toolcells_own(machine):
    for module in ("json", "select", "traceback", "hermes_tools", "script", "sitecustomize", "_toolcell_tools"):
        (machine.workspace / f"{module}.py").write_text("raise SystemExit('planted')")
    command = machine.command(
        "-c", "from hermes_tools import read_file\nread_file('none')", workspace=machine.workspace, tools="read_file"
    )
    assert machine.run(command).stderr.splitlines()[-1].startswith("hermes_tools.ToolError: none: No such file")


@pytest.mark.rig
@pytest.mark.parametrize("setup", [Setup(tier) for tier in TIERS], ids=str)
def test_git_commits(machine):
    subprocess.run(["git", "init", "-q", machine.workspace], check=True)
    (machine.workspace / "a").write_text("a")
    code = "import os\nos.system('git add a && git -c user.name=n -c user.email=e commit -qm first && git gc -q')"
    assert value_of(machine.execute(code, workspace=machine.workspace)) == 0
    assert subprocess.check_output(["git", "log", "--format=%s"], cwd=machine.workspace) == b"first\n"


@pytest.mark.rig
@pytest.mark.parametrize("setup", [Setup("namespaces"), Setup("landlock", door="cli")], ids=str)
@pytest.mark.parametrize("version", ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14"])
def test_each_python_from_conda(machine, version):
    machine.python = ROOT / f"target/rigs/python-{version}/bin/python"
    for name in sorted(set(SCRIPTS) - {"scientific"}):
        for folder in (machine.workspace, machine.folder / "copy"):
            shutil.rmtree(folder, ignore_errors=True)
        machine.workspace.mkdir()
        assert_ordinary(machine, name)
    tests = [ROOT / "tests" / name for name in ("test_transports.py", "test_stub.py")]
    if machine.setup.door == "sdk":
        pytest_command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            f"--cell-python={machine.python}",
        ]
        subprocess.run([*pytest_command, *tests], check=True)
