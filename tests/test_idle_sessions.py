"""What happens to a session between its runs."""

import contextlib
import pathlib
import subprocess
import time

import pytest
from harness import IS_ROOT, TIERS, Setup, children_of, eventually, server_of, value_of
from toolcell import RefusedError, SessionEndedError

on_both_tiers = pytest.mark.parametrize("setup", [Setup(tier) for tier in TIERS], ids=str)

CAN_WRITE = "def can_write(path):\n    try:\n        open(path, 'a').close()\n    except OSError:\n        return False\n    return True"


def git(machine, *arguments):
    subprocess.run(["git", *arguments], cwd=machine.workspace, check=True, capture_output=True)


def private_kb(pid):
    lines = pathlib.Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty"))


@on_both_tiers
def test_in_a_crowd_it_hibernates_and_wakes_whole(machine):
    code = "import decimal, random\nrandom.seed({0})\nwords = [str(n) * 20 for n in range(20_000)]\nfile = open('f', 'w')\nfile.write('{0}')"
    check = "file.close()\nwords == [str(n) * 20 for n in range(20_000)], random.random() == random.Random({}).random(), open('f').read()"
    with machine.sandbox(preload=["decimal"]) as box:
        sessions = [box.session() for _ in range(36)]
        for number, session in enumerate(sessions):
            value_of(session.execute(code.format(number)))
        (template,) = children_of(server_of(box))

        def asleep():
            members = [children_of(keeper) for keeper in children_of(template)]
            return [private_kb(pids[0]) for pids in members if len(pids) == 1]

        # Awake, each has 4 MB of its own, and no checkpoint is left. The rest are the pool's cells.
        assert eventually(lambda: len(asleep()) == len(children_of(template)) and max(asleep()) < 2500), asleep()
        for number, session in enumerate(sessions):
            assert session.execute("words.clear()\nimport os\nos.abort()").variables == "restored"
            assert value_of(session.execute(check.format(number))) == [True, True, str(number)]


def test_a_repository_that_the_host_makes_is_guarded_from_the_next_run(machine):
    with machine.sandbox(workspace=machine.workspace, tools=["write_file"]) as box, box.session() as session:
        value_of(session.execute(CAN_WRITE))
        git(machine, "init")
        assert value_of(session.execute("[*map(can_write, ['.git/HEAD', '.git/config', '.git/hooks/a'])]")) == [
            True,
            False,
            False,
        ]
        assert "read-only" in session.execute("import hermes_tools\nhermes_tools.write_file('.git/config', '')").error


@pytest.mark.parametrize("setup", [Setup("landlock")], ids=str)
def test_a_session_that_cannot_guard_a_new_repository_ends(machine):
    with machine.sandbox(workspace=machine.workspace) as box, box.session() as session:
        git(machine, "init")
        with pytest.raises(SessionEndedError, match="now holds a repository"):
            session.execute("open('.git/config', 'a')")


@on_both_tiers
def test_what_the_host_makes_meanwhile_is_left_alone_and_guarded(machine):
    git(machine, "init")
    with machine.sandbox(workspace=machine.workspace) as box, box.session() as session:
        value_of(session.execute(CAN_WRITE))
        # Until its checkpoint is taken, the session could have made it.
        time.sleep(1.5)
        (machine.workspace / ".git/config.worktree").write_text("")
        assert value_of(session.execute("can_write('.git/config.worktree')")) is False
    assert (machine.workspace / ".git/config.worktree").exists()


def test_what_a_thread_plants_between_runs_is_moved_aside_and_reported(machine):
    git(machine, "init")
    code = "import os, threading, time\ndef plant():\n    while not os.path.exists('go'): time.sleep(0.01)\n    open('.git/commondir', 'w').close()\n"
    with machine.sandbox(workspace=machine.workspace) as box, box.session() as session:
        value_of(session.execute(code + "threading.Thread(target=plant).start()"))
        (machine.workspace / "go").touch()
        assert eventually((machine.workspace / ".git/commondir.blocked-1").exists)
        assert "commondir.blocked-1" in session.execute("1").error


def test_a_thread_that_keeps_planting_is_never_taken_for_the_host(machine):
    git(machine, "init")
    code = "import os, threading\ndef plant():\n    while not os.path.exists('stop'):\n        try: open('.git/commondir', 'x').close()\n        except OSError: pass\n"
    with machine.sandbox(workspace=machine.workspace) as box, box.session() as session:
        session.execute(code + "threading.Thread(target=plant).start()")
        wait = "while not os.path.exists('.git/commondir'): pass"
        assert all("blocked" in session.execute(wait).error for _ in range(30))
        (machine.workspace / "stop").touch()
    assert not (machine.workspace / ".git/commondir").exists()


def test_a_new_repository_is_guarded_from_a_script_that_is_inside_it(machine):
    (machine.workspace / "sub").mkdir()
    with machine.sandbox(workspace=machine.workspace) as box, box.session() as session:
        value_of(session.execute(CAN_WRITE + "\n__import__('os').chdir('sub')"))
        git(machine, "init", "sub")
        assert value_of(session.execute("can_write('.git/HEAD'), can_write('.git/config')")) == [True, False]


@pytest.mark.parametrize("setup", [Setup("namespaces", as_nobody=IS_ROOT)], ids=str)
@pytest.mark.parametrize("folder", ["projects", "."])
def test_a_folder_that_cannot_be_listed_hides_no_repository(machine, folder):
    git(machine, "init", "projects/inner")
    with machine.sandbox(workspace=machine.workspace) as box, box.session() as session:
        assert value_of(session.execute(f"{CAN_WRITE}\n__import__('os').chmod({folder!r}, 0o300)\ncan_write('a')"))
        for target in (session, box):
            with contextlib.suppress(RefusedError):
                target.execute("open('projects/inner/.git/commondir', 'w')")
    (machine.workspace / folder).chmod(0o700)
    assert not (machine.workspace / "projects/inner/.git/commondir").exists()
