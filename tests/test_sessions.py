"""Sessions as their users meet them. `test_checkpoints.py` has the runs that go wrong, and forks."""

import asyncio
import base64
import concurrent.futures
import os
import signal
import threading

import pytest
from harness import ROOT, TIERS, Setup, eventually, server_of, value_of
from toolcell import AsyncSandbox, BusyError, RefusedError, Sandbox, SessionEndedError

CRASH = "import os\nos.kill(os.getpid(), 9)"
ROUTES = [(tier, transport) for tier in TIERS for transport in ("uds", "file")] + [("namespaces", "tcp")]


def echo(value):
    return value


def other():
    return "other"


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    profile = tmp_path_factory.mktemp("sessions") / "profile.toml"
    profile.write_text("[limits]\ntimeout_seconds = 60\noutput_kb = 4\nscratch_mb = 16\ntool_calls = 5\n")
    with Sandbox([echo, other, "read_file"], profile=profile) as box:
        yield box


@pytest.fixture
def session(box):
    with box.session() as session:
        yield session


def run(session, *scripts, **options):
    return [value_of(session.execute(script, **options)) for script in scripts][-1]


def artifacts_of(result):
    value_of(result)
    return {artifact["name"]: base64.b64decode(artifact["base64"]) for artifact in result.artifacts}


LASTING = {
    "variables": (["x = 1", "x += 1", "x"], 2),
    "functions": (["def f(): return x", "x = 5", "f()"], 5),
    "generators": (["g = (n * n for n in range(9))", "next(g), next(g)", "next(g)"], 4),
    "modules": (["import json\njson.mark = 1", "import json\njson.mark"], 1),
    "pickled classes": (["import pickle\nclass A: n = 3\nkept = pickle.dumps(A())", "pickle.loads(kept).n"], 3),
    "source": (["import inspect\ndef f(): pass", "1", "inspect.getsource(f)"], "def f(): pass\n"),
    "folder": (["import os\nos.mkdir('a')\nos.chdir('a')", "os.path.basename(os.getcwd())"], "a"),
    "environment": (["import os\nos.environ['A'] = 'b'", "os.popen('echo $A').read()"], "b\n"),
    "threads": (["import concurrent.futures as c\np = c.ThreadPoolExecutor(1)\np.submit(int).result()", "p.submit(abs, -2).result()"], 2),
    "processes": (["import multiprocessing as m\ndef f(n): return -n", "p = m.get_context('fork').Pool(2)", "p.map(f, [1, 2])"], [-1, -2]),
    "transactions": (["import sqlite3\nd = sqlite3.connect('d')\nd.execute('create table t(a)')", "d.execute('insert into t values (1)')", "d.commit()\nd.execute('select a from t').fetchall()"], [[1]]),
    "tasks": (["import asyncio\nq = asyncio.Queue()\nt = asyncio.create_task(q.get())\nawait asyncio.sleep(0)", "q.put_nowait(7)", "await t"], 7),
    "the loop, past asyncio.run": (["import asyncio\nasync def loop(): return asyncio.get_running_loop()\nfirst = await loop()", "asyncio.run(loop())", "await loop() is first"], True),
    "no old value": (["1 + 1", "x = 3"], None),
    "no names of toolcell's": (["1 + 1", "[name for name in dir() if not name.startswith('__')]"], []),
}  # fmt: skip


@pytest.mark.parametrize("what", LASTING)
def test_what_one_run_leaves_the_next_finds(session, what):
    scripts, value = LASTING[what]
    assert run(session, *scripts) == value


def test_sessions_and_fresh_runs_share_nothing(box, session):
    run(session, "import json, random\nx = json.mark = 1\nopen('mine', 'w').close()")
    look = "import json, os, random\n['x' in dir(), hasattr(json, 'mark'), os.listdir()], random.random()"
    with box.session() as second:
        seen, numbers = zip(*(run(where, look) for where in (session, second, box)))
    assert seen == ([True, True, ["mine"]], [False, False, []], [False, False, []])
    assert len(set(numbers)) == 3


@pytest.mark.parametrize(
    ("ending", "kind", "exit_code", "x"),
    [
        ("1 / 0", "exception", 1, 2),
        ("(", "exception", 1, 1),
        ("def f(): f()\nf()", "exception", 1, 2),
        ("raise KeyboardInterrupt", "exception", 130, 2),
        ("import asyncio\nawait asyncio.sleep(0)\n1 / 0", "exception", 1, 2),
        ("import asyncio\nawait asyncio.sleep(0)\nraise SystemExit(3)", "exit", 3, 2),
        ("exit(3)", "exit", 3, 2),
        ("raise SystemExit", None, 0, 2),
    ],
)
def test_a_script_that_fails_keeps_what_it_had_done(session, ending, kind, exit_code, x):
    run(session, "x = 1")
    result = session.execute(f"x = 2\n{ending}")
    assert (result.error_kind, result.exit_code, result.variables) == (kind, exit_code, "kept")
    after = session.execute("import asyncio\nawait asyncio.sleep(0, x)")
    assert (after.value, after.error, after.stderr, after.exit_code) == (x, None, "", 0)


def test_a_traceback_quotes_each_run_that_it_passes(session):
    run(session, "def inner():\n    return {}['é']", "outer = lambda: inner() + 1", "unrelated = 1")
    error = session.execute("\n\nprint(outer())").error
    lines = [line.strip() for line in error.splitlines() if line.strip(" ^~")]
    assert lines[2::2] == ["print(outer())", "outer = lambda: inner() + 1", "return {}['é']"]
    assert [line.partition(", ")[2] for line in lines[1:-1:2]] == [
        "line 3, in <module>",
        "line 1, in <lambda>",
        "line 2, in inner",
    ]


def test_each_run_has_its_own_input(session):
    assert run(session, "import subprocess, sys\ninput()", stdin="é\nunread\n") == "é"
    assert run(session, "sys.stdin.read()") == ""
    assert run(session, "subprocess.check_output('cat', text=True)", stdin="for cat") == "for cat"
    assert run(session, "len(sys.stdin.buffer.read())", "sys.stdin.close()", stdin="x" * 10**6) is None
    assert run(session, "sys.stdin.read()", stdin="short") == "short"


def test_each_run_has_its_own_output(session):
    code = "import ctypes, sys\nprint({0}, end='')\nsys.stdout.flush()\nctypes.CDLL(None).printf(b'c')\nsys.stderr.write('e{0}')"
    results = [session.execute(code.format(number)) for number in range(30)]
    assert [(result.output, result.stderr) for result in results] == [(f"{n}c", f"e{n}") for n in range(30)]


def test_runs_from_many_threads_take_turns(session):
    run(session, "import time\nn = 0")
    code = "before = n\ntime.sleep(0.002)\nn = before + 1\nprint({})\nn"
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda number: session.execute(code.format(number)), range(40)))
    assert sorted(map(value_of, results)) == list(range(1, 41))
    assert [result.output for result in results] == [f"{number}\n" for number in range(40)]


def test_files_arrive_at_the_start_and_with_any_run(box):
    with box.session(files={"data/a.txt": "é", "b.bin": b"\0\xff"}) as session:
        assert run(session, "open('data/a.txt').read(), list(open('b.bin', 'rb').read())") == ["é", [0, 255]]
        assert "ModuleNotFoundError" in session.execute("import helper").error
        files = {"helper.py": "n = 1", "data/a.txt": "new"}
        assert run(session, "import helper\nhelper.n, open('data/a.txt').read()", files=files) == [1, "new"]


@pytest.mark.parametrize(
    "options", [{"files": {"../out": ""}}, {"allow": ["unknown"]}, {"timeout": -1}, {"timeout": 61}], ids=str
)
def test_a_refused_run_leaves_its_session_as_it_was(session, options):
    run(session, "x = 1")
    with pytest.raises(RefusedError):
        session.execute("x = 2", **options)
    assert run(session, "x") == 1


def test_an_artifact_is_returned_whenever_it_has_changed(session):
    run(session, "import os, pathlib\nout = pathlib.Path(os.environ['TOOLCELL_OUT'])")
    scripts = ["(out / 'a').write_text('1')", "(out / 'a').read_text()", "(out / 'a').write_text('2')"]
    scripts += ["(out / 'a').rename(out / 'b')", "pass"]
    assert [artifacts_of(session.execute(code)) for code in scripts] == [{"a": b"1"}, {}, {"a": b"2"}, {"b": b"2"}, {}]


def test_an_analysis_with_tables_and_figures():
    columns = [f"measurement_{number}" for number in range(20)]
    table = "\n".join([",".join(columns), *(",".join([str(row)] * 20) for row in range(1000))])
    with Sandbox(preload=["pandas", "matplotlib.pyplot"]) as box, box.session(files={"t.csv": table}) as session:
        shown = run(session, "import matplotlib.pyplot as plt, pandas as pd\nt = pd.read_csv('t.csv')", "t")
        assert shown.splitlines()[0].split() == columns
        assert shown.endswith("[1000 rows x 20 columns]")
        assert "..." in run(session, "pd.set_option('display.max_columns', 4)\nt.head(2)")

        first = artifacts_of(session.execute("t.measurement_0.plot()\nplt.figure()\nplt.bar([1], [2])"))
        assert sorted(first) == ["figure-1.png", "figure-2.png"]
        assert all(content.startswith(b"\x89PNG") for content in first.values())
        assert artifacts_of(session.execute("assert not plt.get_fignums()")) == {}
        with session.fork() as branch:
            second = artifacts_of(branch.execute("t = t[t.measurement_0 < 10]\nplt.plot(t.measurement_1)\nplt.show()"))
        assert list(second) == ["figure-1.png"]
        assert second["figure-1.png"] != first["figure-1.png"]

        assert session.execute("t.drop(t.index, inplace=True)\n" + CRASH).variables == "restored"
        after = session.execute("len(t), int((t.T @ t).iloc[0, 0])")
        assert (after.value, after.artifacts) == ([1000, sum(n * n for n in range(1000))], [])


@pytest.mark.parametrize(("stream", "field"), [("stdout", "output"), ("stderr", "stderr")])
def test_output_past_the_cap_is_in_a_file_for_the_next_script(session, stream, field):
    result = session.execute(
        f"import sys\ntext = ''.join(f'{{n}} é\\n' for n in range(30000))\nsys.{stream}.write(text)"
    )
    path = result.truncated[f"{field}_file"]
    assert f"all of it is in {path}" in getattr(result, field)
    assert run(session, "print('short')", f"open({path!r}).read() == text") is True
    again = session.execute(f"for line in open({path!r}): sys.{stream}.write(line.upper())")
    assert run(session, f"open({again.truncated[f'{field}_file']!r}).read() == text.upper()") is True


@pytest.mark.parametrize(("size", "kept"), [(4096, None), (4097, 4097), (20 << 20, 4 << 20)])
def test_the_overflow_file_has_its_bounds(session, size, kept):
    result = session.execute(f"import os\nprint('x' * {size - 1})")
    path = (result.truncated or {}).get("output_file")
    assert (path and run(session, f"os.path.getsize({path!r})")) == kept
    assert (f"the first {kept} bytes" in result.output) == (size > 4 << 20)


def test_a_closed_fork_gives_back_the_space_of_its_output(session):
    for _ in range(4):
        with session.fork() as branch:
            assert branch.execute("print('x' * (5 << 20))").truncated["output_file"]
    assert run(session, "with open('mine', 'wb') as file: file.write(bytes(8 << 20))\n'written'") == "written"


def test_reset_forgets_all_but_the_files(session):
    start = "import json, os, random\nx = json.mark = os.environ['MARK'] = '1'\nrandom.seed(1)\nlog = open('log', 'w')"
    run(session, start, "log.write('unflushed')\nos.chdir('/')")
    look = "import json, os, random\n['x' in dir(), hasattr(json, 'mark'), 'MARK' in os.environ, open('log').read()], random.random()"
    numbers = set()
    for _ in range(3):
        session.reset()
        seen, number = run(session, look)
        assert seen == [False, False, False, "unflushed"]
        numbers.add(number)
    assert len(numbers) == 3


def test_a_crash_after_a_reset_does_not_bring_old_variables_back(session):
    run(session, "x = 1", "x")
    session.reset()
    assert session.execute(CRASH).variables == "restored"
    assert run(session, "'x' in dir()") is False


def test_an_idle_session_expires_and_says_so():
    with Sandbox(max_sessions=1, session_idle=1) as box:
        with pytest.raises(RefusedError, match="--session-idle"):
            box.session(idle_timeout=2)
        session = box.session()
        assert run(session, "import time\nx = 1\ntime.sleep(1.2)", "x") == 1

        def has_room():
            try:
                return box.session().close() == []
            except BusyError:
                return False

        assert eventually(has_room)
        with pytest.raises(SessionEndedError, match="expired after 1 s"):
            session.execute("x")
        assert session.close() == []


def test_sessions_and_forks_count_against_the_cap():
    with Sandbox(max_sessions=2) as box:
        with pytest.raises(RefusedError):
            box.session(files={"../out": ""})
        first = box.session()
        branch = first.fork()
        for one_more in (box.session, first.fork):
            with pytest.raises(BusyError, match="--max-sessions"):
                one_more()
        assert run(box, "1") == run(first, "1") == 1
        branch.close()
        assert run(box.session(), "2") == 2


@pytest.mark.parametrize(
    ("call", "arguments"), [("execute", ["1"]), ("fork", []), ("reset", []), ("narrow", [[]]), ("tool_definition", [])]
)
def test_a_closed_session_says_so(session, call, arguments):
    session.close()
    with pytest.raises(SessionEndedError, match="was closed"):
        getattr(session, call)(*arguments)


def test_a_session_goes_with_its_server():
    with Sandbox() as box, box.session() as session:
        os.kill(server_of(box), signal.SIGKILL)
        assert eventually(lambda: not box._is_connected())
        with pytest.raises(SessionEndedError):
            session.execute("1")
        assert run(box.session(), "1") == 1


def test_closing_names_the_files_that_are_lost(box):
    session = box.session(files={"given": "", "edited": ""})
    assert session.execute("open('made', 'w').close()\nopen('edited', 'w').write('x')").discarded == []
    assert (session.close(), session.close()) == (["edited", "made"], [])


@pytest.mark.parametrize("then", ["", "atexit.register(time.sleep, 600)", "threading.Timer(600, int).start()"])
def test_closing_flushes_files_and_waits_only_so_long(box, tmp_path, then):
    with box.session(workspace=tmp_path) as session:
        run(session, f"import atexit, threading, time\n{then}\nlogs = [open('log', 'a')]", "logs[0].write('once')")
        assert session.close() == []
    assert (tmp_path / "log").read_text() == "once"


def test_closing_cancels_the_run(session):
    started = threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        running = pool.submit(
            session.execute, "import time\nprint(1)\ntime.sleep(50)", on_event=lambda _: started.set()
        )
        assert started.wait(50)
        session.close()
        assert (running.result().status, running.result().output) == ("interrupted", "1\n")


@pytest.mark.parametrize("route", ROUTES, ids="-".join)
def test_tools_work_all_through_a_sessions_life(route):
    calls = "import asyncio\nfrom hermes_tools import echo\necho(1), echo.map([2, 3]), await echo.aio(4)"

    def assert_tools_work(session):
        result = session.execute(calls)
        assert (value_of(result), result.tool_calls_made) == ([1, [2, 3], 4], 4)

    with Sandbox([echo], isolation=route[0], transport=route[1]) as box, box.session() as session:
        assert_tools_work(session)
        with session.fork() as branch, concurrent.futures.ThreadPoolExecutor() as pool:
            both = pool.map(lambda one: one.execute(f"{{echo({one.id!r}) for _ in range(50)}}"), (session, branch))
            assert [(one.value, one.tool_calls_made) for one in both] == [
                (repr({one.id}), 50) for one in (session, branch)
            ]
        for upset in ("while True: echo('stale')", "while True: await echo.aio('stale')", CRASH):
            assert session.execute(upset, timeout=0.1).status != "success"
            assert_tools_work(session)
        session.reset()
        assert_tools_work(session)


def test_each_run_has_its_own_budget_and_grant(session):
    assert run(session, "from hermes_tools import echo", *["echo.map([1] * 5)"] * 2) == [1] * 5
    assert "5 tool calls" in session.execute("for _ in range(6): echo(1)").error
    assert "ToolDenied" in session.execute("echo(1)", allow=["other"]).error
    assert (
        run(session, "from hermes_tools import read_file\necho(read_file('a')['total_lines'])", files={"a": "x"}) == 1
    )


def test_a_sessions_grant_can_only_shrink(box):
    with box.session(allow=["echo", "other"]) as session, session.fork() as branch:
        run(session, "from hermes_tools import echo, other")
        branch.narrow(["other"])
        session_text = session.tool_definition()["description"]
        assert ("other(" in session_text, "echo(" in session_text, "read_file(" in session_text) == (True, False, False)
        assert "ToolDenied" in session.execute("echo(1)").error
        for widen in (lambda: session.narrow(["echo"]), lambda: session.execute("1", allow=["read_file"])):
            with pytest.raises(RefusedError, match="only narrow"):
                widen()
        session.reset()
        assert run(session, "from hermes_tools import other\nother()") == "other"
        assert "ToolDenied" in session.execute("from hermes_tools import call\ncall('echo', {'value': 1})").error


def test_narrowing_reaches_a_script_that_is_running():
    def give_up_echo():
        session.narrow(["give_up_echo"])

    with Sandbox([echo, give_up_echo]) as box, box.session() as session:
        result = session.execute("from hermes_tools import *\nprint(echo(1))\ngive_up_echo()\nprint(echo(2))")
    assert result.output == "1\n"
    assert "ToolDenied" in result.error


def test_no_tool_answers_between_runs(box, tmp_path):
    code = """
import os, threading, time
from hermes_tools import echo
def late():
    global outcome
    while not os.path.exists("go"):
        time.sleep(0.01)
    try:
        outcome = echo("answered")
    except Exception as error:
        outcome = type(error).__name__
    print("late")
    os.unlink("go")
threading.Thread(target=late).start()
"""
    with box.session(workspace=tmp_path) as session:
        run(session, code)
        (tmp_path / "go").touch()
        assert eventually(lambda: not (tmp_path / "go").exists())
        result = session.execute("outcome, echo(1)")
    assert (result.value, result.output, result.tool_calls_made) == (["ToolDenied", 1], "late\n", 1)


def test_sessions_with_asyncio():
    async def double(n: int):
        await asyncio.sleep(0)
        return 2 * n

    async def main():
        async with AsyncSandbox([double]) as box, box.session(files={"n": "3"}) as session:
            value_of(await session.execute("import time\nfrom hermes_tools import double\nn = int(open('n').read())"))
            branches = await asyncio.gather(*(session.fork() for _ in range(4)))
            results = await asyncio.gather(*(one.execute(f"double(n + {k})") for k, one in enumerate(branches)))
            assert list(map(value_of, results)) == [6, 8, 10, 12]
            await asyncio.gather(*(one.close() for one in branches))

            started = asyncio.Event()
            code = "print(1)\ntime.sleep(100)\nn = 'finished'"
            running = asyncio.ensure_future(session.execute(code, on_event=lambda _: started.set()))
            await started.wait()
            waiting = asyncio.ensure_future(session.execute("n = 'started'"))
            await asyncio.sleep(0)
            for task in (waiting, running):
                task.cancel()
                await asyncio.wait([task])
                await session.tool_definition()
            assert value_of(await session.execute("n")) == 3

            await session.narrow([])
            assert "double(" not in (await session.tool_definition())["description"]
            await session.reset()
            assert value_of(await session.execute("'n' in dir()")) is False
        with pytest.raises(RefusedError):
            await session.execute("1")

    asyncio.run(main())


@pytest.mark.parametrize("setup", [Setup(tier, cgroups=has) for tier in TIERS for has in (True, False)], ids=str)
def test_a_fresh_run_can_ask_for_less_memory_but_not_more(machine):
    hog = "import time\nheld = [b'x' * 2**20 for _ in range(120)]\ntime.sleep({})\nlen(held)"
    with machine.sandbox(memory_mb=256) as box:
        result = box.execute(hog.format(20), memory_mb=48)
        assert (result.error_kind, "48 MiB" in result.error) == ("memory", True)
        assert run(box, hog.format(0.1)) == 120
        with pytest.raises(RefusedError, match="256"):
            box.execute("1", memory_mb=257)


@pytest.mark.rig
@pytest.mark.parametrize("setup", [Setup(tier) for tier in TIERS], ids=str)
@pytest.mark.parametrize("version", ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14"])
def test_sessions_on_each_python_from_conda(machine, version):
    machine.python = ROOT / f"target/rigs/python-{version}/bin/python"
    with machine.sandbox(tools=[echo], timeout=60) as box:
        for scripts, value in LASTING.values():
            with box.session() as session:
                assert run(session, *scripts) == value
        with box.session() as session:
            run(session, "import asyncio, threading, time\nfrom hermes_tools import echo\ndef f(): return 1 / 0\nx = 1")
            assert "def f(): return 1 / 0" in session.execute("f()").error
            for company in ("pass", "threading.Thread(target=time.sleep, args=(100,)).start()") * 2:
                run(session, company)
                with session.fork() as branch:
                    result = branch.execute("print(await echo.aio(x), threading.active_count())")
                assert (result.output, result.stderr) == ("1 1\n", "")
                assert session.execute("await asyncio.sleep(100)", timeout=0.3).status == "timeout"
                assert session.execute("x = 2\n" + CRASH).variables == "restored"
            session.reset()
            assert run(session, "'x' in dir()") is False


def test_should_stop_interrupts_a_script_whose_result_still_comes(session):
    events, threads = [], set()

    def should_stop():
        threads.add(threading.current_thread())
        return any("so far" in event.get("text", "") for event in events)

    code = "import time\nx = 1\nprint('so far')\ntime.sleep(50)"
    result = session.execute(code, on_event=events.append, should_stop=should_stop)
    assert (result.status, result.output, threads) == ("interrupted", "so far\n", {threading.current_thread()})
    assert run(session, "x", should_stop=lambda: False) == 1
