"""Warm cells are as good as new ones, whatever changed while they waited."""

import os
import pathlib
import signal
import subprocess
import sys

import pytest
from harness import TIERS, USERS, Setup, children_of, eventually, server_of, value_of
from toolcell import RefusedError

pytestmark = pytest.mark.parametrize("setup", [Setup(tier, USERS[-1]) for tier in TIERS], ids=str)


@pytest.fixture
def site(machine):
    """The packages of a new virtual environment in a private home folder."""
    machine.home.chmod(0o700)
    machine.run([machine.python, "-m", "venv", "--without-pip", machine.home / "my venv"]).check_returncode()
    machine.python = machine.home / "my venv/bin/python"
    return next(machine.home.glob("my venv/lib/*/site-packages"))


def test_a_package_installed_or_upgraded_meanwhile_is_seen(machine, site):
    (site / "old.py").write_text("VERSION = 1")
    with machine.sandbox(preload=["old"]) as box:
        assert value_of(box.execute("import sys\nsys.modules['old'].VERSION")) == 1
        (site / "old.py").unlink()
        (site / "old.py").write_text("VERSION = 2")
        (site / "new.py").write_text("VERSION = 3")
        assert value_of(box.execute("import old, new\nold.VERSION, new.VERSION")) == [2, 3]


def test_an_editable_install_is_importable_and_its_project_is_not_open(machine, site):
    project = machine.outside
    (project / "shop").mkdir()
    for name, text in {"pyproject.toml": "", ".env": "KEY=1", "shop/__init__.py": "VERSION = 1"}.items():
        (project / name).write_text(text)
    with machine.sandbox() as box:
        (site / "shop.pth").write_text(f"{project}\n")
        assert value_of(box.execute("import shop\nshop.VERSION")) == 1
        (project / "shop/__init__.py").write_text("VERSION = 2")
        assert value_of(box.execute("import shop\nshop.VERSION")) == 2
        assert box.execute(f"open('{project}/.env')").status == "error"


def test_a_template_runs_nothing_that_a_cell_can_write(machine, site):
    (site / "project.pth").write_text(f"{machine.workspace}\n")
    escape = f"import contextlib\nwith contextlib.suppress(OSError): open('{machine.outside}/escaped', 'w').close()\nVERSION = 1"
    for module in ("sitecustomize", "msvcrt", "mine"):
        (machine.workspace / f"{module}.py").write_text(
            escape if module != "msvcrt" else escape + "\nraise ModuleNotFoundError"
        )
    with machine.sandbox(workspace=machine.workspace, preload=["mine"]) as box:
        assert value_of(box.execute("import mine\nmine.VERSION")) == 1
    assert list(machine.outside.iterdir()) == []
    machine.run([machine.python, "-c", "import subprocess"])
    assert list(machine.outside.iterdir()) != []


def test_a_preload_that_starts_a_thread_or_fails(machine, site):
    (site / "busy.py").write_text(
        "import threading, time\nthreading.Thread(target=time.sleep, args=(60,), daemon=True).start()"
    )
    with machine.sandbox(preload=["busy"]) as box:
        assert value_of(box.execute("import threading\nthreading.active_count()")) == 1
    with pytest.raises(RefusedError, match="cannot preload absent: ModuleNotFoundError"):
        machine.sandbox(preload=["absent"])


@pytest.mark.parametrize("generations", [1, 3], ids=["template", "template and cells"])
def test_what_is_killed_is_replaced(machine, generations):
    with machine.sandbox() as box:
        victims = level = children_of(server_of(box))
        for _ in range(generations - 1):
            level = [child for parent in level for child in children_of(parent)]
            victims = victims + level
        for victim in reversed(victims):
            subprocess.run(["kill", "-KILL", str(victim)], check=False, capture_output=True)
        assert [value_of(box.execute(str(n))) for n in range(12)] == list(range(12))


def test_a_heavy_module_is_warm_once_a_script_has_wanted_it(machine):
    with machine.sandbox() as box:
        is_warm = "import sys\n'asyncio' in sys.modules"
        assert value_of(box.execute(is_warm)) is False
        assert eventually(lambda: value_of(box.execute(is_warm)))
        assert eventually(lambda: len(children_of(server_of(box))) == 1)


def test_cells_share_no_random_stream(machine):
    machine.python, machine.user = sys.executable, {}
    machine.setup = Setup(machine.setup.tier)
    code = """
import multiprocessing, numpy, random, ssl, tempfile, uuid
[random.random(), numpy.random.random(), str(uuid.uuid4()), ssl.RAND_bytes(8).hex(),
 tempfile.mktemp()[-8:], multiprocessing.current_process().authkey.hex()]
"""
    with machine.sandbox(preload=["numpy.random", "multiprocessing"]) as box:
        draws = [value_of(box.execute(code)) for _ in range(10)]
    assert [len(set(stream)) for stream in zip(*draws)] == [10] * 6


def test_waiting_cells_follow_the_hosts_changes(machine):
    config, attempt = machine.workspace / ".git/config", "open('.git/config', 'a').close()"
    with machine.sandbox(workspace=machine.workspace) as box:
        config.parent.mkdir()
        config.touch()
        machine.hand_over()
        assert box.execute(attempt).status == "error"
        for _ in range(3):
            config.with_suffix(".lock").touch()
            config.with_suffix(".lock").replace(config)
            machine.hand_over()
            assert box.execute(attempt).status == "error"
        (machine.workspace / ".git/hooks").mkdir()
        assert value_of(box.execute("1")) == 1
        assert sorted(os.listdir(config.parent)) == ["config", "hooks"]
        machine.workspace.rename(machine.outside / "old")
        machine.workspace.mkdir()
        assert value_of(box.execute("__import__('os').listdir()")) == []


def test_runs_leave_no_descriptor_process_or_folder_behind(machine):
    def held():
        (template,) = children_of(server)
        return len(os.listdir(f"/proc/{server}/fd")), len(children_of(template)), len(os.listdir(machine.temporary))

    awkward = "import os\nfor _ in range(300):\n    os.mkdir('d')\n    os.chdir('d')\n    os.chmod('..', 0)\nos.abort()"
    with machine.sandbox() as box:
        server = server_of(box)
        before = held()
        for code in ["1", "1 / 0", "import os\nos.fork()", awkward] * 5:
            box.execute(code)
        assert eventually(lambda: held() == before), (held(), before)
        os.kill(server, signal.SIGTERM)
    assert list(machine.temporary.iterdir()) == []
    assert not pathlib.Path(f"/proc/{server}").exists()


def test_a_script_runs_once_though_its_first_cell_was_out_of_date(machine):
    workspace = machine.workspace
    (workspace / ".git").mkdir()
    with machine.sandbox(workspace=workspace) as box:
        for _ in range(30):
            (workspace / "new").write_text("")
            (workspace / "new").rename(workspace / ".git/config")
            value_of(box.execute("open('count', 'a').write('1')"))
    assert (workspace / "count").read_text() == "1" * 30
