"""The built-in tools, called from a script or directly, beside Hermes's own and ripgrep."""

from __future__ import annotations

import contextlib
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import peers
from measure import Sample, Targets, compare, printing, timed, workload
from toolcell import Sandbox, Session

TOOLS = ["terminal", "process", "patch", "search_files"]
SLEEPS = """
from hermes_tools import terminal
print(sum(not reply["exit_code"] for reply in terminal.map(["sleep 0.5"] * {})))
"""
PATCHES = """
from hermes_tools import patch
print(sum(patch(PATH, f"item {n};", f"ITEM {n};")["success"] for n in range(200)))
"""


@contextlib.contextmanager
def _session(**options: Any) -> Iterator[Session]:
    with Sandbox(tools=TOOLS, **options) as box, box.session() as session:
        yield session


def _hermes_terminal(command: str, **options: Any) -> dict[str, Any]:
    from tools.terminal_tool import terminal_tool

    return dict(json.loads(terminal_tool(command, task_id="bench", **options)))


@workload
def terminal(targets: Targets) -> None:
    with _session() as session:
        runs = {"toolcell": session.terminal, "Hermes": _hermes_terminal}

        def true(run: Callable[[str], dict[str, Any]]) -> Sample:
            return timed(lambda: str(run("true")["exit_code"]), "0")

        targets.faster(compare('terminal("true")', {name: true(run) for name, run in runs.items()}, 200), "Hermes", 5)

        def sleeps(count: int) -> Sample:
            return printing(partial(peers.output_of, session), SLEEPS.format(count), str(count))

        with ThreadPoolExecutor(20) as pool:
            theirs = timed(
                lambda: str(sum(not r["exit_code"] for r in pool.map(_hermes_terminal, ["sleep 0.5"] * 20))), "20"
            )
            timings = compare(
                "commands of 0.5 s at once", {"one": sleeps(1), "20": sleeps(20), "20, Hermes": theirs}, 5, 1
            )
        targets.at_most("20 over one", timings["20"].p50 / timings["one"].p50, 1.2)


@workload
def terminal_output(targets: Targets) -> None:
    def command(megabytes: int) -> str:
        return f"yes 'a line of a build log, of about the usual length' | head -c {megabytes}000000"

    with tempfile.NamedTemporaryFile("w", suffix=".toml") as profile:
        print("[limits]\nmessage_mb = 256", file=profile, flush=True)
        with _session(profile=profile.name) as session:

            def ours(megabytes: int) -> Sample:
                return timed(lambda: str(len(session.terminal(command(megabytes))["output"])), f"{megabytes}000000")

            theirs = timed(lambda: str(_hermes_terminal(command(100))["exit_code"]), "0")
            contenders = {f"{size} MB": ours(size) for size in (10, 50, 100, 200)} | {
                "100 MB, Hermes keeps 50 KB": theirs
            }
            timings = compare("a command's output", contenders, 10, warm_up=1)
    # Up to 32 MB the allocators reuse their memory, which spares the page faults.
    targets.at_most("200 MB over 50 MB", timings["200 MB"].p50 / timings["50 MB"].p50, 4.8)


@workload
def exit_event(targets: Targets) -> None:
    """The process's last act is to print the time."""
    from tools.process_registry import process_registry

    command = "sleep 0.1; echo $EPOCHREALTIME"

    def ours() -> float:
        session.terminal(command, background=True, notify_on_complete=True)
        (event,) = session.events(wait=10)
        return time.time() - float(event["output"])

    def theirs() -> float:
        _hermes_terminal(command, background=True, notify_on_complete=True)
        event = process_registry.completion_queue.get(timeout=10)
        return time.time() - float(event["output"].split()[-1])

    def floor() -> float:
        with subprocess.Popen(["bash", "-c", command], stdout=subprocess.PIPE) as process:
            process.wait()
            return time.time() - float(process.communicate()[0])

    with _session() as session:
        contenders = {"toolcell": ours, "Hermes": theirs, "a bare waitpid": floor}
        timings = compare("a background process's exit to its event", contenders, 50)
    targets.faster(timings, "Hermes", 10)


@workload
def patches(targets: Targets) -> None:
    def patching(run: peers.Run) -> Sample:
        def sample() -> float:
            path.write_text("".join(f"item {n};\n" for n in range(1000)))
            return printing(run, PATCHES.replace("PATH", repr(str(path))), "200")()

        return sample

    with (
        tempfile.TemporaryDirectory() as folder,
        Sandbox(tools=TOOLS, workspace=folder) as box,
        peers.hermes(None) as hermes,
    ):
        path = Path(folder, "items.txt")
        contenders = {"toolcell": patching(partial(peers.output_of, box)), "Hermes": patching(hermes)}
        targets.faster(compare("200 patch calls", contenders, 3, warm_up=1), "Hermes", 50)


@workload
def search(targets: Targets) -> None:
    def lines(folder: str, pattern: str) -> str:
        found = subprocess.run([ripgrep, "-n", pattern, "."], cwd=folder, stdout=subprocess.PIPE, check=True)
        return str(found.stdout.count(b"\n"))

    def matches(pattern: str) -> str:
        return str(len(session.call("search_files", {"pattern": pattern})["matches"]))

    ripgrep, chance = shutil.which("rg") or "rg", random.Random(1)
    words = [chance.randbytes(chance.randint(1, 5)).hex() for _ in range(5000)]
    with tempfile.TemporaryDirectory() as folder:
        for number in range(50_000):
            path = Path(folder, str(number % 40), str(number % 1999), f"{number}.py")
            os.makedirs(path.parent, exist_ok=True)
            text = [" ".join(chance.choices(words, k=8)) for _ in range(chance.randint(5, 150))]
            path.write_text("\n".join([*text, f"def step_{number}(): pass\n"]))
        with _session(workspace=folder) as session:
            for pattern in ["step_4242", r"def \w+0\(", "def step"]:
                expected = lines(folder, pattern)
                contenders = {
                    "toolcell": timed(partial(matches, pattern), expected),
                    "rg": timed(partial(lines, folder, pattern), expected),
                }
                timings = compare(f"search 50,000 files for {expected} matches", contenders, 10, warm_up=1)
                targets.at_most("over rg", timings["toolcell"].p50 / timings["rg"].p50, 1.5)
