"""Runs over SSH and in Docker, beside Hermes's stock tool on the same sshd and engine.

They need root and `tests/rigs/install-remote`. Hermes's back end is the whole process's, so it gets a process of its
own, which runs this file.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import peers
from measure import Sample, Targets, compare, printing, timed, workload
from toolcell import Sandbox

ROUND_TRIP_SECONDS = 0.05
NOOP, SLOW = "from hermes_tools import noop\n", "from hermes_tools import slow\n"
# Hermes offers only its own tools' names.
HERMES_NOOP = "from hermes_tools import read_file\ndef noop(*_): return read_file('a')\n"
FROM_THREADS = (
    "from concurrent.futures import ThreadPoolExecutor\nlist(ThreadPoolExecutor(20).map(noop, range(20)))\nprint(1)"
)
FILES = """
import os
for number in range(5000):
    os.makedirs(str(number % 50), exist_ok=True)
    with open(f"{number % 50}/{number}.py", "w") as file:
        file.write("total = add(total, 1)\\n" * 50 + f"def step_{number}(): pass\\n")
"""


@workload
def ssh(targets: Targets) -> None:
    with _rigs().Sshd() as sshd:
        _beside_hermes("over SSH", sshd, _ssh_settings(sshd, sshd.port), targets)
        _alone("over SSH", sshd)


@workload
def docker(targets: Targets) -> None:
    with _rigs().Docker() as engine:
        _beside_hermes("in Docker", engine, _docker_settings(engine), targets)
        _alone("in Docker", engine)


@workload
def ssh_delay(targets: Targets) -> None:
    with (
        _rigs().Sshd() as sshd,
        _rigs().Relay(sshd, delay=ROUND_TRIP_SECONDS / 2) as relay,
        _sandbox(relay) as box,
        _hermes(_ssh_settings(sshd, relay.port)) as with_tool,
    ):
        ours, hermes = partial(peers.output_of, box), partial(with_tool, "noop")
        title = "over SSH with a round trip of 50 ms"
        contenders = {"toolcell": printing(ours, "print(1)"), "Hermes": printing(hermes, "print(1)")}
        compare(f"{title}, print(1)", contenders, 5, warm_up=1)
        contenders = {"toolcell": _per_call(ours, NOOP, 20), "Hermes": _per_call(hermes, HERMES_NOOP, 3)}
        timings = compare(f"{title}, time per tool call", contenders, 3, warm_up=0)
    targets.at_most("round trips", timings["toolcell"].p50 / ROUND_TRIP_SECONDS, 1.3)


def _beside_hermes(where: str, rig: Any, settings: dict[str, str], targets: Targets) -> None:
    with _sandbox(rig) as box, box.session() as session, _hermes(settings) as with_tool:
        ours, hermes = partial(peers.output_of, box), partial(with_tool, "noop")
        runs = {"toolcell": ours, "toolcell, in a session": partial(peers.output_of, session), "Hermes": hermes}
        timings = compare(f"{where}, print(1)", {name: printing(run, "print(1)") for name, run in runs.items()}, 20)
        targets.faster(timings, "Hermes", 10)
        ratio = timings["Hermes"].p50 / timings["toolcell, in a session"].p50
        targets.at_least("times faster than Hermes, in a session", ratio, 10)

        contenders = {"toolcell": _per_call(ours, NOOP, 500), "Hermes": _per_call(hermes, HERMES_NOOP, 10)}
        targets.faster(compare(f"{where}, time per tool call", contenders, 5, warm_up=0), "Hermes", 20)

        contenders = {
            "toolcell, one call": printing(ours, SLOW + "slow()\nprint(1)"),
            "toolcell": printing(ours, SLOW + "slow.map([{}] * 20)\nprint(1)"),
            "toolcell, from threads": printing(ours, SLOW + "def noop(_): slow()\n" + FROM_THREADS),
            "Hermes": printing(partial(with_tool, "slow"), HERMES_NOOP + FROM_THREADS),
        }
        timings = compare(f"{where}, 20 tools of 100 ms at once", contenders, 3, warm_up=0)
        targets.at_most("times one call", timings["toolcell"].p50 / timings["toolcell, one call"].p50, 1.5)


def _alone(where: str, rig: Any) -> None:
    def cold() -> float:
        with contextlib.ExitStack() as stack:
            return timed(lambda: peers.output_of(stack.enter_context(_sandbox(rig)), "print(1)"), "1")()

    def result(megabytes: int) -> Sample:
        code = f"from hermes_tools import blob\nprint(len(blob({megabytes}_000_000)))"
        return printing(partial(peers.output_of, box), code, f"{megabytes}000000")

    compare(f"{where}, from no server to print(1)", {"toolcell": cold}, 5, warm_up=1)
    with _sandbox(rig) as box, box.session() as session:
        peers.output_of(session, FILES)
        read, search = {"path": "0/0.py"}, {"pattern": r"def step_\d*42\("}
        contenders = {
            'terminal("true")': timed(lambda: str(session.terminal("true")["exit_code"]), "0"),
            "read_file": timed(lambda: str(session.call("read_file", read)["total_lines"]), "51"),
            "search_files, 5,000 files": timed(lambda: str(len(session.call("search_files", search)["matches"])), "50"),
            "a run with a 2 MB result": result(2),
            "a run with a 20 MB result": result(20),
        }
        compare(f"{where}, toolcell's tools", contenders, 20)


def _per_call(run: peers.Run, setup: str, count: int) -> Sample:
    """Less the time of a run that makes one call, so that no start-up counts."""
    many, one = (printing(run, f"{setup}for _ in range({calls}): noop()\nprint(1)") for calls in (count + 1, 1))
    return lambda: (many() - one()) / count


def _rigs() -> Any:
    with mock.patch("sys.path", [str(Path(__file__).parent.parent / "tests"), *sys.path]):
        return importlib.import_module("remote_rig")


@contextlib.contextmanager
def _sandbox(rig: Any) -> Iterator[Sandbox]:
    tools: list[Any] = [peers.noop, peers.slow, peers.blob, "read_file", "search_files", "terminal"]
    with mock.patch.dict(os.environ, rig.variables), Sandbox(tools, env=rig.env, env_options=rig.env_options) as box:
        yield box


def _ssh_settings(sshd: Any, port: int) -> dict[str, str]:
    return {
        "PATH": f"{sshd.wrappers}:{os.environ['PATH']}",
        "TERMINAL_ENV": "ssh",
        "TERMINAL_SSH_HOST": "127.0.0.1",
        "TERMINAL_SSH_PORT": str(port),
        "TERMINAL_SSH_USER": sshd.user,
    }


def _docker_settings(engine: Any) -> dict[str, str]:
    return {
        **engine.variables,
        "TERMINAL_ENV": "docker",
        "TERMINAL_DOCKER_IMAGE": engine.env.removeprefix("docker://"),
        "TERMINAL_DOCKER_NETWORK": "false",
    }


@contextlib.contextmanager
def _hermes(settings: dict[str, str]) -> Iterator[Callable[[str, str], str]]:
    """`settings` are the variables that Hermes makes of `terminal.backend` and its other keys."""

    def run(tool: str, code: str) -> str:
        assert process.stdin and process.stdout
        print(json.dumps([tool, code]), file=process.stdin, flush=True)
        return str(json.loads(process.stdout.readline()))

    command = [sys.executable, os.path.abspath(__file__)]
    with tempfile.TemporaryDirectory() as folder:
        variables = {**os.environ, **settings, "TMPDIR": folder}
        with subprocess.Popen(
            command, cwd=folder, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as process:
            yield run


def _serve() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    peers.configure_hermes(Path(tempfile.mkdtemp()))
    for tool, code in map(json.loads, sys.stdin):
        with peers.hermes(getattr(peers, tool)) as run:
            print(json.dumps(run(code)), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
