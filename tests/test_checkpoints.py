"""Runs that go wrong in a session, and forks. Each hog here stops by itself."""

import concurrent.futures
import contextlib
import os
import pathlib
import random
import signal
import tempfile
import time
import uuid

import pytest
from harness import IS_ROOT, TIERS, USERS, Machine, Setup, children_of, eventually, processes_named, server_of, value_of
from toolcell import RefusedError, SessionEndedError

BOTH_TIERS = [Setup(tier) for tier in TIERS]
SETUPS = [
    *BOTH_TIERS,
    *(Setup(tier, user, abi=0 if user else 4, cgroups=False) for tier in TIERS for user in USERS),
]
everywhere = pytest.mark.parametrize("box", SETUPS, ids=str, indirect=True)
on_both_tiers = pytest.mark.parametrize("box", BOTH_TIERS, ids=str, indirect=True)

LIMITS = "[limits]\ntimeout_seconds = 60\nmemory_mb = 128\nprocesses = 24\nscratch_mb = 40\n"
START = "import asyncio, ctypes, os, random, signal, socket, sqlite3, subprocess, sys, threading, time\nx = [1]"
CRASH = "os.kill(os.getpid(), 9)"
THREAD = "threading.Thread(target=time.sleep, args=(100,), daemon=True).start()"


@pytest.fixture(scope="module")
def boxes(shared):
    """One sandbox for each setup, started when it is first needed."""
    with contextlib.ExitStack() as stack:

        class Boxes(dict):
            def __missing__(self, setup):
                folder = stack.enter_context(tempfile.TemporaryDirectory(dir=shared.folder))
                machine = Machine(setup, pathlib.Path(folder), shared)
                box = machine.sandbox(profile=machine.profile(LIMITS), preload=["asyncio", "sqlite3"])
                return self.setdefault(setup, stack.enter_context(box))

        yield Boxes()


@pytest.fixture
def box(request, boxes):
    return boxes[getattr(request, "param", BOTH_TIERS[0])]


@pytest.fixture
def session(box):
    with box.session() as session:
        run(session, START)
        yield session


@pytest.fixture(params=["restored", "forked"])
def copy_of(request):
    """Gives a session that has come from the checkpoint of another."""
    with contextlib.ExitStack() as stack:

        def restored(session):
            assert session.execute(CRASH).variables == "restored"
            return session

        yield restored if request.param == "restored" else lambda session: stack.enter_context(session.fork())


def run(session, *scripts):
    return [value_of(session.execute(script)) for script in scripts][-1]


def sleeper():
    """A command, and how to find its processes."""
    mark = f"100.{uuid.uuid4().int % 10**12}"
    return f"sleep {mark}", lambda: processes_named(f"sleep\0{mark}")


@pytest.mark.parametrize(
    "wait",
    ["while x: n = 1", "threading.Event().wait()", "await asyncio.sleep(100)", "subprocess.run(['sleep', '100'])"],
)
def test_a_timeout_interrupts_the_script_and_keeps_its_work(session, wait):
    code = f"x.append(2)\ntry:\n    {wait}\nexcept Exception:\n    x.append('caught')\nfinally:\n    print('unwound')"
    result = session.execute(code, timeout=0.4)
    assert (result.status, result.variables, result.output) == ("timeout", "kept", "unwound\n")
    assert run(session, "await asyncio.sleep(0.01, x)") == [1, 2]


def test_an_interrupt_that_comes_before_the_script_starts_is_not_missed(session):
    for _ in range(8):
        run(session, "pass")
        assert session.execute("time.sleep(100)", timeout=0.001).variables == "kept"


def test_a_script_that_stops_just_as_it_is_killed_does_not_lose_its_session(box):
    def attempt(step):
        with box.session() as session:
            run(session, START)
            session.execute(f"try: time.sleep(100)\nfinally: time.sleep({0.248 + step / 4000})", timeout=0.2)
            return run(session, "x")

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(attempt, range(16))) == [[1]] * 16


def test_a_timeout_spares_the_tasks_of_earlier_runs(session):
    run(session, "queue = asyncio.Queue()\nworker = asyncio.create_task(queue.get())\nawait asyncio.sleep(0)")
    assert session.execute("await asyncio.sleep(100)", timeout=0.3).variables == "kept"
    assert run(session, "queue.put_nowait(1)\nawait worker") == 1


@on_both_tiers
@pytest.mark.parametrize("start", ["subprocess.Popen({!r}.split())", "os.system({!r} + ' &')"], ids=["child", "orphan"])
def test_a_timeout_kills_only_the_processes_of_its_own_run(session, start):
    (earlier, find_earlier), (later, find_later) = sleeper(), sleeper()
    run(session, start.format(earlier))
    assert eventually(find_earlier)
    assert session.execute(start.format(later) + "\ntime.sleep(100)", timeout=0.4).variables == "kept"
    assert eventually(lambda: not find_later(), seconds=5)
    assert find_earlier()


FAILURES = {
    "catches everything": (
        "for _ in range(99):\n    try: time.sleep(1)\n    except BaseException: pass",
        0.1,
        "timeout",
    ),
    "stops itself": ("os.kill(os.getpid(), signal.SIGSTOP)", 0.1, "timeout"),
    "segfault": ("ctypes.string_at(1)", None, "signal"),
    "exits at once": ("os._exit(0)", None, "exit"),
    "memory": ("held = [bytearray(b'x') * 2**20 for _ in range(600)]\ntime.sleep(20)", None, "memory"),
    "memory at once": ("held = bytearray(2**31)", None, "memory"),
    "threads": (f"for _ in range(100): {THREAD}\ntime.sleep(20)", None, "limit"),
}


@everywhere
def test_a_session_goes_on_from_before_each_run_that_ends_its_interpreter(session):
    for name, (code, timeout, kind) in FAILURES.items():
        run(session, f"x.append({name!r})")
        result = session.execute(f"x.clear()\nnew = 1\n{code}", timeout=timeout)
        assert (name, result.error_kind, result.variables) == (name, kind, "restored")
        assert "variables that it had before this run" in result.for_model()
    assert run(session, "x, 'new' in dir()") == [[1, *FAILURES], False]


@pytest.mark.parametrize(
    "code",
    ["sum(range(10**11))", f"{THREAD}\ntime.sleep(100)", f"done.set()\nold.join()\n{THREAD}\ntime.sleep(100)"],
    ids=["in native code", "leaves a thread", "replaces a thread"],
)
def test_a_run_that_an_interrupt_cannot_wholly_stop_is_undone(session, code):
    run(session, "done = threading.Event()\nold = threading.Thread(target=done.wait, daemon=True)\nold.start()")
    assert session.execute(f"x.clear()\n{code}", timeout=0.4).variables == "restored"
    assert run(session, "x, threading.active_count()") == [[1], 1]


def test_a_restore_leaves_the_runs_output_and_files(session):
    result = session.execute(f"print('before')\nwith open('made', 'w') as file: file.write('kept')\n{CRASH}")
    assert (result.output, result.variables) == ("before\n", "restored")
    after = session.execute("print(input(), open('made').read())", stdin="still\n")
    assert (after.output, after.stderr) == ("still kept\n", "")


@on_both_tiers
@pytest.mark.parametrize("company", ["pass", THREAD], ids=["alone", "with a thread"])
def test_crash_after_crash_loses_nothing(session, company):
    for number in range(2, 16):
        run(session, f"x.append({number})\n{company}")
        for _ in range(1 + number % 2):
            assert session.execute(f"x.clear()\n{CRASH}").variables == "restored"
    assert run(session, "x") == list(range(1, 16))


def test_an_interpreter_that_dies_between_runs_is_restored(box, tmp_path):
    command, find = sleeper()
    with box.session(workspace=tmp_path) as session:
        run(session, START, "subprocess.Popen('while ! [ -e go ]; do sleep 0.01; done; kill -9 $PPID', shell=True)")
        run(session, f"x.append(2)\nsubprocess.Popen({command!r}.split())")
        assert eventually(find)
        # Nothing tells when the checkpoint has been taken, or when the server has heard of the death.
        time.sleep(0.5)
        (tmp_path / "go").touch()
        assert eventually(lambda: not find())
        time.sleep(0.5)
        result = session.execute("x")
    assert (result.value, "restored from its checkpoint" in result.stderr) == ([1, 2], True)


@everywhere
def test_memory_that_grows_run_by_run_does_not_lose_the_session(session):
    for _ in range(20):
        if session.execute("x.append(b'x' * (10 << 20))").status != "success":
            break
    time.sleep(0.25)
    assert 5 < run(session, "count = len(x)\nx.clear()\ncount") < 20


@on_both_tiers
def test_a_session_that_fills_its_scratch_space_can_empty_it(session):
    result = session.execute("for n in range(8): open(f'{n}', 'wb').write(bytes(8 << 20))\ntime.sleep(20)")
    assert "scratch space limit" in result.error
    time.sleep(0.25)
    assert run(session, "for name in os.listdir(): os.unlink(name)", "x") == [1]


@on_both_tiers
def test_a_copy_has_open_files_at_their_offsets(session, copy_of):
    run(session, "log = open('log', 'w')\nlog.write('one two')", "reader = open('log', 'rb', 0)\nreader.read(4)")
    code = "log.write(' three')\nlog.close()\nreader.read().decode(), open('log').read()"
    assert run(copy_of(session), code) == ["two three", "one two three"]


def test_reading_a_file_in_a_run_that_is_undone_does_not_move_it(session):
    run(session, "open('data', 'w').write('abc')\nreader = open('data', 'rb', 0)\nreader.read(1)")
    assert session.execute(f"reader.read()\n{CRASH}").variables == "restored"
    assert run(session, "reader.read().decode()") == "bc"


@pytest.mark.parametrize("file", ["log", "logs['a']"])
def test_a_fork_does_not_write_its_sessions_buffers_again(session, file):
    run(session, f"logs = {{}}\n{file} = open('log', 'a')\n{file}.write('once')")
    session.fork().close()
    assert run(session, f"{file}.close()\nopen('log').read()") == "once"


@on_both_tiers
def test_a_copy_has_no_threads_pipes_or_sockets_and_can_make_new_ones(session, copy_of):
    start = f"{THREAD}\ncat = subprocess.Popen('cat', stdin=-1, stdout=-1, bufsize=0)\nnear, far = socket.socketpair()"
    run(session, start, "await asyncio.sleep(0)")
    copy = copy_of(session)
    assert run(copy, "threading.active_count()") == 1
    for use in ("cat.stdin.write(b'x')", "cat.stdout.read(1)", "near.send(b'x')", "far.recv(1)"):
        assert run(copy, f"failed = False\ntry: {use}\nexcept OSError: failed = True\nfailed") is True
    assert run(copy, start, "cat.communicate(b'new')[0].decode(), await asyncio.to_thread(int)") == ["new", 0]


@on_both_tiers
def test_a_copy_can_open_its_database_again(session, copy_of):
    fill = "for one in disk, memory: one.executescript('create table t(a); insert into t values (1)')"
    run(session, "disk, memory = sqlite3.connect('db'), sqlite3.connect(':memory:')", fill)
    code = "disk = sqlite3.connect('db')\nwith disk: disk.execute('insert into t values (2)')\n[one.execute('select sum(a) from t').fetchone()[0] for one in (disk, memory)]"
    assert run(copy_of(session), code) == [3, 1]


@pytest.mark.parametrize("company", ["pass", THREAD], ids=["alone", "with a thread"])
def test_random_goes_on_from_the_same_state_in_a_copy(session, copy_of, company):
    expected = random.Random(7)
    assert run(session, company, "random.seed(7)", "random.random()") == expected.random()
    assert run(copy_of(session), "random.random()") == expected.random()


HELD = {
    "a pipe": ("cat = subprocess.Popen('cat', stdin=-1, stdout=-1)", "cat.communicate(b'end')[0] == b'end'"),
    "a port": ("server = socket.create_server(('127.0.0.1', 0))\naddress = server.getsockname()", "server.close()\nbool(socket.create_server(address))"),
    "a lock": ("import fcntl\nfile = open('lock', 'w')\nfcntl.flock(file, fcntl.LOCK_EX)", "file.close()\nfcntl.flock(open('lock'), fcntl.LOCK_EX | fcntl.LOCK_NB) is None"),
    "a child to wait for": ("child = os.fork() or os._exit(0)", "assert os.wait()[0] == child\ntry: os.wait()\nexcept ChildProcessError: alone = True\nalone"),
}  # fmt: skip


@pytest.mark.parametrize("what", HELD)
@pytest.mark.parametrize("company", ["pass", THREAD], ids=["alone", "with a thread"])
def test_checkpoints_and_forks_hold_nothing_that_a_script_lets_go(session, what, company):
    take, let_go = HELD[what]
    run(session, take, company)
    with session.fork():
        assert run(session, let_go) is True


def test_a_thread_that_waits_to_print_does_not_hold_up_a_fork(box, tmp_path):
    code = "out = sys.stdout\ndef talk():\n    while not os.path.exists('go'): time.sleep(0.01)\n    os.unlink('go')\n    print('x' * 10**7)\nthreading.Thread(target=talk).start()"
    with box.session(workspace=tmp_path) as session:
        run(session, START, code)
        (tmp_path / "go").touch()
        assert eventually(lambda: not (tmp_path / "go").exists())
        time.sleep(0.2)
        with session.fork() as branch:
            assert branch.execute("print(x)").output == "[1]\n"


@on_both_tiers
@pytest.mark.parametrize("first_to_close", [0, 1], ids=["session first", "fork first"])
def test_a_fork_has_its_own_future_and_either_can_close_first(session, first_to_close):
    pair = [session, session.fork()]
    for number, one in enumerate(pair):
        run(one, f"x.append({number})\nopen('by-{number}', 'w').close()")
        assert one.execute(f"x.clear()\n{CRASH}").variables == "restored"
    assert pair.pop(first_to_close).close() == []
    assert pair[0].execute(CRASH).variables == "restored"
    assert run(pair[0], "x") == [1, 1 - first_to_close]
    assert pair[0].close() == ["by-0", "by-1"]


@on_both_tiers
def test_forks_run_at_the_same_time(session):
    def explore(number):
        with session.fork() as branch:
            code = f"x.append({number})\nopen('{number}', 'w').close()\nwhile len(os.listdir()) < 4: time.sleep(0.01)"
            run(branch, code)
            return branch.execute(CRASH).variables, branch.execute("print(x)").output

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(explore, range(4))) == [("restored", f"[1, {number}]\n") for number in range(4)]
    assert run(session, "x") == [1]


@on_both_tiers
def test_forks_of_forks_outlive_their_ancestors(session):
    for number in range(2, 16):
        with session:
            session = session.fork()
        run(session, f"x.append({number})")
    with session:
        assert run(session, "x") == list(range(1, 16))


@everywhere
def test_forks_share_memory_until_it_is_written(session):
    run(session, "big = b'x' * (40 << 20)")
    with contextlib.ExitStack() as stack:
        branches = [stack.enter_context(session.fork()) for _ in range(4)]
        assert [run(branch, "time.sleep(0.03)\nbig.count(b'x') >> 20") for branch in branches] == [40] * 4


@on_both_tiers
def test_what_befalls_a_fork_leaves_an_idle_session_alone(session):
    command, find = sleeper()
    run(session, f"child = subprocess.Popen({command!r}.split())\n{THREAD}")
    with session.fork() as branch:
        assert branch.execute(FAILURES["memory"][0]).variables == "restored"
        branch.reset()
        assert run(branch, "'x' in dir()") is False
    assert (run(session, "x, child.poll(), threading.active_count()"), len(find())) == ([[1], None, 2], 1)


def test_exit_handlers_run_once_when_the_last_fork_closes(box, tmp_path):
    with box.session(workspace=tmp_path) as session:
        code = "import atexit, tempfile\nfolder = tempfile.TemporaryDirectory(dir='.')\natexit.register(os.system, 'echo ran >> log')"
        run(session, START, code)
        with session.fork() as branch:
            session.close()
            assert run(branch, "os.listdir() == [os.path.basename(folder.name)]") is True
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"log": "ran\n"}


@everywhere
def test_a_fork_too_many_is_refused_and_harms_no_other(session):
    with contextlib.ExitStack() as stack:
        with pytest.raises(RefusedError, match="limit of 24 processes"):
            for _ in range(40):
                stack.enter_context(session.fork())
        time.sleep(0.25)
        assert session.execute("1 / 0").error_kind == "exception"
    assert run(session, "x") == [1]


@on_both_tiers
def test_without_checkpoints_a_crash_ends_the_session_but_not_its_fork(box):
    with box.session(checkpoints=False) as session:
        run(session, START)
        assert session.execute("time.sleep(100)", timeout=0.3).variables == "kept"
        assert session.execute("bytearray(2**31)").variables == "kept"
        with session.fork() as branch:
            result = session.execute(CRASH)
            assert (result.variables, "has ended" in result.error) == ("lost", True)
            with pytest.raises(SessionEndedError, match="no checkpoint"):
                session.execute("x")
            assert run(branch, "x") == [1]


@pytest.mark.parametrize("setup", [Setup("namespaces", user) for user in USERS], ids=str)
@pytest.mark.parametrize("failure", ["segfault", "memory at once"])
def test_the_strict_profile_has_checkpoints_only_with_a_memory_cgroup(machine, failure):
    with machine.sandbox(profile="strict", memory_mb=128) as box, box.session() as session:
        session.reset()
        run(session, START)
        assert "PermissionError" in session.execute("subprocess.run(['true'])").error
        if IS_ROOT and not machine.setup.as_nobody:
            assert run(session.fork(), "x") == [1]
            expected = "restored"
        else:
            with pytest.raises(RefusedError):
                session.fork()
            expected = "lost" if failure == "segfault" else "kept"
        assert session.execute(FAILURES[failure][0]).variables == expected


@on_both_tiers
@pytest.mark.parametrize("end", ["restore", "reset", "close"])
def test_an_interpreter_takes_its_processes_with_it(session, end):
    command, find = sleeper()
    run(session, f"subprocess.Popen({command!r}.split())\nos.system('setsid {command} &')")
    assert eventually(lambda: len(find()) == 2)
    session.execute(CRASH) if end == "restore" else getattr(session, end)()
    assert find() == []


def descendants_of(pid):
    family = children_of(pid)
    for member in family:
        with contextlib.suppress(OSError):
            family += children_of(member)
    return family


def is_running(pid):
    with contextlib.suppress(OSError):
        return pathlib.Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
    return False


@pytest.mark.parametrize(
    ("setup", "end"), [*((setup, "killed") for setup in SETUPS), *((setup, "closed") for setup in BOTH_TIERS)], ids=str
)
def test_no_process_or_file_outlives_the_server(machine, end):
    command, find = sleeper()
    with machine.sandbox() as box:
        session = box.session()
        run(session, START)
        branch = session.fork()
        session.execute(CRASH)
        run(branch, f"os.system('setsid {command} &')")
        session.reset()
        assert eventually(find)
        family = descendants_of(server_of(box))
        assert set(find()) < set(family)
        if end == "killed":
            os.kill(server_of(box), signal.SIGKILL)
    assert eventually(lambda: not any(map(is_running, family)))
    assert eventually(lambda: list(machine.temporary.iterdir()) == [])
