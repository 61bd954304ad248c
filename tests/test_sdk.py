"""`Sandbox` and `AsyncSandbox`."""

import asyncio
import base64
import concurrent.futures
import contextvars
import dataclasses
import functools
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Annotated, Literal, Optional

import pytest
from harness import ROOT, eventually, server_of, value_of
from toolcell import AsyncSandbox, ConnectionLostError, RefusedError, Sandbox, Tool

USER = contextvars.ContextVar("user", default=None)


def whoami():
    """Say who started the run."""
    return USER.get()


async def whoami_later():
    await asyncio.sleep(0.01)
    return USER.get()


def odd(kind: str):
    return {"nan": float("nan"), "object": object(), "surrogate": "\udce9", "huge": "x" * (65 << 20)}[kind]


@pytest.fixture(scope="module")
def box():
    with Sandbox([whoami, whoami_later, odd]) as box:
        yield box


def test_the_result_has_every_field(box):
    result = dataclasses.asdict(box.execute("import sys\nprint(input())\nprint('e', file=sys.stderr)", stdin="é\n"))
    assert len(result.pop("trace_id")) == 32
    assert all(0 < result.pop(name) < 1000 for name in ("duration_seconds", "cpu_seconds", "peak_memory_mb"))
    assert result == {
        **{
            "status": "success",
            "output": "é\n",
            "stderr": "e\n",
            "exit_code": 0,
            "isolation": "namespaces",
            "transport": "uds",
        },
        **dict.fromkeys(["value", "error", "error_kind", "truncated", "variables"]),
        **{"tool_calls_made": 0, "tool_calls_failed": 0, "artifacts": [], "discarded": []},
    }


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("x = 2\n{'a': [x, 1.5, None, (True,)]}", {"a": [2, 1.5, None, [True]]}),
        ("-7**9000", -(7**9000)),
        ("float('nan')", "nan"),
        ("[{1: 2}]", "[{1: 2}]"),
        ("{3}", "{3}"),
        ("''", ""),
        ("x = 1", None),
        ("if True:\n    5", None),
        ("print(1) or 5", 5),
        ("import asyncio\nawait asyncio.sleep(0, 'awaited')", "awaited"),
        ("x = []\nfor _ in range(150): x = [x]\nx", "[" * 151 + "]" * 151),
    ],
    ids=lambda given: type(given).__name__,
)
def test_value(box, code, value):
    assert value_of(box.execute(code)) == value


@pytest.mark.parametrize(
    ("code", "kind", "exit_code", "error"),
    [
        (
            "import asyncio\nawait asyncio.sleep(0)\n{}['k']",
            "exception",
            1,
            'Traceback (most recent call last):\n  File "/toolcell/script.py", line 3',
        ),
        ("raise SystemExit(3)", "exit", 3, "script exited with code 3"),
        ("import ctypes\nctypes.string_at(0)", "signal", -11, "script was killed by SIGSEGV"),
        (
            "import time\ntime.sleep(30)",
            "timeout",
            124,
            'run stopped at its 1 s time limit; raise it with the request\'s timeout, up to --timeout\n  File "/toolcell/script.py", line 2',
        ),
    ],
)
def test_how_a_script_fails(box, code, kind, exit_code, error):
    result = box.execute(code, timeout=1)
    assert (result.error_kind, result.exit_code, result.error[: len(error)]) == (kind, exit_code, error)


def test_a_timeout_after_the_script_returned_shows_nothing_of_ours(box):
    result = box.execute("import threading, time\nthreading.Thread(target=time.sleep, args=(30,)).start()", timeout=0.3)
    assert (result.status, result.stderr) == ("timeout", "")


def test_files_that_a_run_leaves(box):
    code = """
import os, pathlib, matplotlib.pyplot as plt
pathlib.Path(os.environ["TOOLCELL_OUT"], "table.csv").write_text("a,b")
os.symlink("/etc/passwd", os.environ["TOOLCELL_OUT"] + "/link")
os.mkdir("folder")
pathlib.Path("folder/lost").touch()
plt.plot([1, 2])
"""
    result = box.execute(code)
    artifacts = [(found["name"], found["mime"], base64.b64decode(found["base64"])[:4]) for found in result.artifacts]
    assert artifacts == [("figure-1.png", "image/png", b"\x89PNG"), ("table.csv", "text/csv", b"a,b")]
    assert result.discarded == ["$TOOLCELL_OUT/link", "folder/lost"]


def test_text_for_a_model(box):
    text = box.execute("print('first', 'x' * 90_000, 'last')\n1 / 0").for_model()
    assert 49_000 < len(text) <= 50_000
    assert text.startswith("first")
    assert "last\n[error]\nTraceback" in text
    assert text.count("ZeroDivisionError") == 1
    assert box.execute("pass").for_model() == "[no output]"


def test_the_definition_describes_what_is_allowed(box):
    definition = box.tool_definition(allow=["whoami"])
    assert (definition["name"], definition["input_schema"]["required"]) == ("execute_code", ["code"])
    assert definition["description"].endswith("whoami()\n    Say who started the run.")
    assert "no network" in definition["description"]


def test_a_schema_comes_from_the_signature():
    def find(
        a: Annotated[str, "Who."],
        /,
        b: "Optional[list[int]]" = None,
        *,
        c: Literal["x", "y"] = "x",
        d: "Unknown" = (),  # noqa: F821
        key=None,
        **more,
    ):
        return [a, b, c, d, key]

    tool = Tool(functools.partial(find, key="bound"))
    assert tool.input_schema["properties"] == {
        "a": {"type": "string", "description": "Who."},
        "b": {"anyOf": [{"type": "array", "items": {"type": "integer"}}, {"type": "null"}], "default": None},
        "c": {"type": "string", "enum": ["x", "y"], "default": "x"},
        "d": {},
    }
    with Sandbox([tool]) as box:
        assert value_of(box.execute("from hermes_tools import find\nfind('a', [1])")) == ["a", [1], "x", [], "bound"]
        assert "takes no argument 'key'" in box.execute("from hermes_tools import find\nfind('a', key='mine')").error


@pytest.mark.parametrize(("kind", "error"), [("nan", "not JSON"), ("object", "not JSON"), ("huge", "message_mb")])
def test_a_result_that_cannot_cross_is_a_tool_error(box, kind, error):
    assert (
        error in box.execute(f"from hermes_tools import odd\nassert odd('surrogate') == '\\udce9'\nodd({kind!r})").error
    )


def test_many_threads_each_get_their_own_result_and_context(box):
    def run(n):
        USER.set(n)
        return value_of(box.execute(f"from hermes_tools import *\n[{n}, whoami(), whoami_later()] {' ' * n * 100}"))

    with concurrent.futures.ThreadPoolExecutor(24) as pool:
        assert list(pool.map(run, range(120))) == [[n] * 3 for n in range(120)]


def test_a_quick_tool_that_turns_slow_holds_nobody_up():
    together = threading.Barrier(2, timeout=30)

    def step(waits: bool):
        return waits and together.wait()

    code = "from hermes_tools import step\nimport concurrent.futures, time\nfor _ in range(200): step(False)\n"
    code += "first = concurrent.futures.ThreadPoolExecutor().submit(step, True)\ntime.sleep(0.05)\nstep(True) + first.result()"
    with Sandbox([step]) as box:
        assert value_of(box.execute(code)) == 1


def test_one_at_a_time_means_one_thread_for_all_runs():
    threads, inside = set(), threading.Lock()

    def fragile():
        assert inside.acquire(blocking=False)
        threads.add(threading.get_ident())
        time.sleep(0.002)
        inside.release()

    with Sandbox([fragile], max_concurrency=1) as box, concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(box.execute, ["from hermes_tools import fragile\nfragile.map([{}] * 10)"] * 4))
    assert ([result.error for result in results], len(threads)) == ([None] * 4, 1)


def test_a_tool_that_hangs_does_not_hold_the_result_and_may_itself_execute():
    release = threading.Event()

    def nested():
        return box.execute("from hermes_tools import hang\nhang()", timeout=0.3).status

    def hang():
        release.wait(60)

    with Sandbox([nested, hang]) as box:
        assert value_of(box.execute("from hermes_tools import nested\nnested()")) == "timeout"
        release.set()


def test_async_sandbox():
    async def main():
        loop, started, cancelled = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

        async def on_my_loop():
            return asyncio.get_running_loop() is loop

        async def forever():
            started.set()
            try:
                await asyncio.sleep(60)
            finally:
                cancelled.set()

        async def run(n):
            USER.set(n)
            return value_of(await box.execute("from hermes_tools import *\nwhoami(), whoami_later(), on_my_loop()"))

        async with AsyncSandbox([whoami, whoami_later, on_my_loop, forever]) as box:
            assert await asyncio.gather(*map(run, range(20))) == [[n, n, True] for n in range(20)]
            task = asyncio.create_task(box.execute("from hermes_tools import forever\nforever()"))
            await started.wait()
            task.cancel()
            await asyncio.wait_for(cancelled.wait(), 30)
            assert (await box.tool_definition())["name"] == "execute_code"
        with pytest.raises(RefusedError, match="no built-in tool"):
            async with AsyncSandbox(["nothing"]):
                pass

    asyncio.run(main())


def test_ctrl_c_cancels_the_run_and_leaves_the_sandbox_usable(tmp_path):
    def press():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    code = "import time, hermes_tools\ntry:\n    hermes_tools.press()\n    time.sleep(60)\nfinally:\n    open('unwound', 'w').close()"
    program = f"""
import signal, threading, toolcell
{__import__("inspect").getsource(press).strip().replace(chr(10) + "    ", chr(10))}
with toolcell.Sandbox([press], workspace={str(tmp_path)!r}) as box:
    try:
        box.execute({code!r})
    except KeyboardInterrupt:
        print(box.execute("import os, time\\nwhile not os.listdir(): time.sleep(0.01)\\nos.listdir()", timeout=20).value)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT / "python") == b"['unwound']\n"


def test_a_server_that_dies_is_an_error_and_is_replaced():
    def kill_server():
        os.kill(server_of(box), signal.SIGKILL)

    with Sandbox([kill_server]) as box:
        with pytest.raises(ConnectionLostError):
            box.execute("from hermes_tools import kill_server\nkill_server()")
        for code in ("1", "1" + " " * 9000):
            assert value_of(box.execute(code)) == 1
            kill_server()
            os.waitid(os.P_PID, server_of(box), os.WEXITED | os.WNOWAIT)
        assert value_of(box.execute("1")) == 1
    with pytest.raises(RefusedError, match="closed"):
        box.execute("1")


def test_closing_interrupts_a_run_and_forgetting_to_ends_the_server():
    started = threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as pool, Sandbox([Tool(started.set, "start")]) as box:
        running = pool.submit(box.execute, "import hermes_tools, time\nhermes_tools.start()\ntime.sleep(60)")
        assert started.wait(30)
    assert running.result().status == "interrupted"
    server = server_of(Sandbox())
    gc.collect()
    assert eventually(lambda: not os.path.exists(f"/proc/{server}"))


def test_a_forked_child_gets_a_server_of_its_own():
    program = """
import os, toolcell
with toolcell.Sandbox() as box:
    if child := os.fork():
        os.waitpid(child, 0)
    print(box.execute(str(bool(child))).value, flush=True)
"""
    assert (
        subprocess.check_output([sys.executable, "-W", "ignore", "-c", program], cwd=ROOT / "python")
        == b"False\nTrue\n"
    )


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"timeout": 301}, "above this sandbox's 300 s"),
        ({"timeout": 0}, "above 0"),
        ({"workspace": "/no/such"}, "workspace /no/such: No such file"),
        ({"stdin": "x" * (65 << 20)}, "message_mb"),
        ({"stdin": "\udce9"}, "stdin: lone"),
    ],
    ids=["long", "zero", "workspace", "large", "surrogate"],
)
def test_a_bad_request_is_refused(box, options, named):
    with pytest.raises(RefusedError, match=named):
        box.execute("", **options)
