"""The workloads of fresh runs and tool calls, and their targets."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import peers
import serving
from measure import Sample, Targets, compare, printing, timed, workload
from toolcell import Sandbox

IMPORTS = "import json, re, collections\n"
# Hermes offers only its own tools' names.
HERMES_TOOL = "from hermes_tools import read_file\ndef noop(*_): return read_file('a')\n"


@workload
def fresh(targets: Targets) -> None:
    with peers.toolcell() as ours, peers.monty() as monty, peers.eryx() as eryx, peers.hermes(peers.noop) as hermes:
        runs = {"toolcell": ours, "Monty": monty, "eryx": eryx, "bubblewrap": peers.bubblewrap, "Hermes": hermes}
        timings = compare("fresh print(1)", {name: printing(run, "print(1)") for name, run in runs.items()}, 200)
    for peer, target in [("Monty", 1), ("eryx", 5), ("Hermes", 100)]:
        targets.faster(timings, peer, target)


@workload
def imports(targets: Targets) -> None:
    with peers.toolcell() as ours, peers.monty() as monty, peers.eryx() as eryx, peers.hermes(peers.noop) as hermes:
        contenders = {
            "toolcell": printing(ours, IMPORTS + "from hermes_tools import noop\nnoop()\nprint(1)"),
            "Monty": printing(monty, IMPORTS + "noop()\nprint(1)"),
            "eryx": printing(eryx, IMPORTS + "await noop()\nprint(1)"),
            "Hermes": printing(hermes, IMPORTS + HERMES_TOOL + "noop()\nprint(1)"),
        }
        timings = compare("fresh script with imports and one tool call", contenders, 200)
    targets.faster(timings, "eryx", 5)
    targets.faster(timings, "Hermes", 20)


@workload
def pandas(targets: Targets) -> None:
    code = (
        "import pandas as pd\nframe = pd.DataFrame({'shop': ['a', 'b', 'a', 'b'], 'units': [1, 2, 3, 4]})\n"
        "print(frame.groupby('shop')['units'].sum().to_dict())"
    )
    with peers.toolcell(preload=["pandas"]) as ours:
        runs = {"toolcell": ours, "bubblewrap": peers.bubblewrap}
        timings = compare(
            "fresh pandas group-by", {name: printing(run, code, "{'a': 4, 'b': 6}") for name, run in runs.items()}, 50
        )
    targets.faster(timings, "bubblewrap", 50)


@workload
def workspace(targets: Targets) -> None:
    def in_new_workspace(run: Callable[[str], str]) -> Sample:
        def sample() -> float:
            return timed(partial(run, tempfile.mkdtemp(dir=folder)), "1")()

        return sample

    with Sandbox() as box, tempfile.TemporaryDirectory() as folder:
        contenders = {
            "toolcell": in_new_workspace(lambda path: peers.output_of(box, "print(1)", workspace=path)),
            "bubblewrap": in_new_workspace(lambda path: peers.bubblewrap("print(1)", path)),
        }
        targets.faster(compare("the first run in a workspace not seen before", contenders, 200), "bubblewrap", 2)


@workload
def rate(targets: Targets) -> None:
    def back_to_back(run: peers.Run, count: int) -> Sample:
        return timed(lambda: "".join(set(clients.map(run, ["print(1)"] * count))), "1", per=count)

    with peers.toolcell() as ours, ThreadPoolExecutor(2 * (os.cpu_count() or 1)) as clients:
        contenders = {"toolcell": back_to_back(ours, 1000), "bubblewrap": back_to_back(peers.bubblewrap, 300)}
        timings = compare("runs back to back on all cores, time per run", contenders, 5, warm_up=1)
    print(f"  that is {1 / timings['toolcell'].p50:.0f} and {1 / timings['bubblewrap'].p50:.0f} runs a second")
    targets.faster(timings, "bubblewrap", 3)


@workload
def calls(targets: Targets) -> None:
    def per_call(run: peers.Run, setup: str, loop: str) -> Sample:
        """Less the time of a run that makes one call, so that no peer's start-up counts."""
        many, one = (printing(run, f"{setup}count = {count}\n{loop}\nprint(1)") for count in (1001, 1))
        return lambda: (many() - one()) / 1000

    in_turn, gathered = "for _ in range(count): ", "await asyncio.gather(*[noop() for _ in range(count)])"
    ours_setup = "from hermes_tools import noop\n"
    with (
        peers.toolcell() as ours,
        peers.monty() as monty,
        peers.monty_async() as monty_async,
        peers.eryx() as eryx,
        peers.hermes(peers.noop) as hermes,
    ):
        contenders = {
            "toolcell": per_call(ours, ours_setup, in_turn + "noop()"),
            "toolcell .map": per_call(ours, ours_setup, "noop.map([{}] * count)"),
            "Monty": per_call(monty, "", in_turn + "noop()"),
            "Monty, gathered": per_call(monty_async, "import asyncio\n", gathered),
            "eryx": per_call(eryx, "", in_turn + "await noop()"),
            "eryx, gathered": per_call(eryx, "import asyncio\n", gathered),
            "Hermes": per_call(hermes, HERMES_TOOL, in_turn + "noop()"),
        }
        timings = compare("1,000 tool calls, time per call", contenders, 20, warm_up=1)
    targets.faster(timings, "Monty", 1)
    fastest = min(timing.p50 for name, timing in timings.items() if not name.startswith("toolcell"))
    targets.at_most(".map's share of the fastest peer's time", timings["toolcell .map"].p50 / fastest, 0.5)


@workload
def overlap(targets: Targets) -> None:
    gathered = "import asyncio\nawait asyncio.gather(*[slow() for _ in range(20)])\nprint(1)"
    threaded = (
        "from concurrent.futures import ThreadPoolExecutor\nlist(ThreadPoolExecutor(20).map(noop, range(20)))\nprint(1)"
    )
    with (
        peers.toolcell() as ours,
        peers.monty_async() as monty,
        peers.eryx() as eryx,
        peers.hermes(peers.slow) as hermes,
    ):
        contenders = {
            "toolcell, one call": printing(ours, "from hermes_tools import slow\nslow()\nprint(1)"),
            "toolcell": printing(ours, "from hermes_tools import slow\nslow.map([{}] * 20)\nprint(1)"),
            "toolcell, from threads": printing(ours, "from hermes_tools import slow\ndef noop(_): slow()\n" + threaded),
            "Monty": printing(monty, gathered),
            "eryx": printing(eryx, gathered),
            "Hermes": printing(hermes, HERMES_TOOL + threaded),
        }
        timings = compare("20 tools of 100 ms at once", contenders, 5, warm_up=1)
    targets.at_most("times one call", timings["toolcell"].p50 / timings["toolcell, one call"].p50, 1.1)


@workload
def files(targets: Targets) -> None:
    def reading(run: peers.Run) -> Sample:
        def sample() -> float:
            # New files each time, since Hermes does not return one that it has read before.
            new = tempfile.mkdtemp(dir=folder)
            for number in range(1000):
                Path(new, f"{number}.txt").write_text(f"line of file {number}\n" * 100)
            code = "from hermes_tools import read_file\n"
            code += f"print(sum('line' in read_file(f'{new}/{{n}}.txt')['content'] for n in range(1000)))"
            return printing(run, code, "1000")()

        return sample

    with (
        tempfile.TemporaryDirectory() as folder,
        peers.toolcell(workspace=folder) as ours,
        peers.hermes(None) as hermes,
    ):
        timings = compare(
            "read_file over 1,000 files", {"toolcell": reading(ours), "Hermes": reading(hermes)}, 2, warm_up=0
        )
    targets.faster(timings, "Hermes", 100)


@workload
def large(targets: Targets) -> None:
    def result_of(megabytes: int) -> Sample:
        return printing(
            run, f"from hermes_tools import blob\nprint(len(blob({megabytes * 10**6})))", str(megabytes * 10**6)
        )

    def output_of(megabytes: int) -> Sample:
        code = f"line = 'x' * 999\nfor _ in range({megabytes * 1000}): print(line)\nprint('end')"
        return timed(lambda: peers.output_of(box, code)[-4:], "end")

    def server_peak_mb() -> float:
        status = Path(f"/proc/{peers.server_of(box)}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    with peers.toolcell() as run:
        timings = compare("a large tool result", {"2 MB": result_of(2), "20 MB": result_of(20)}, 20)
    targets.at_most("times the time for 10 times the size", timings["20 MB"].p50 / timings["2 MB"].p50, 12)
    with Sandbox() as box:
        output_of(20)()
        peak_before = server_peak_mb()
        timings = compare("much output", {"20 MB": output_of(20), "200 MB": output_of(200)}, 5, warm_up=1)
        targets.at_most("times the time for 10 times the size", timings["200 MB"].p50 / timings["20 MB"].p50, 12)
        targets.at_most(f"MB that the server's peak of {peak_before:.0f} MB grew by", server_peak_mb() - peak_before, 8)


@workload
def cpu(targets: Targets) -> None:
    code = "from time import perf_counter as now\nstarted = now()\n"
    code += "sum(i * i for i in range(1_000_000))\nprint(now() - started)"
    with peers.toolcell() as ours:
        contenders = {"python": lambda: float(peers.python(code)), "toolcell": lambda: float(ours(code))}
        timings = compare("CPU-bound Python, timed inside the script", contenders, 100)
    targets.at_most("times the plain interpreter", timings["toolcell"].p50 / timings["python"].p50, 1.03)


@workload
def cold(targets: Targets) -> None:
    command = [serving.BINARY, "run", "--python", sys.executable, "-c"]
    runs = {
        "python -c": peers.python,
        "toolcell": lambda code: peers.command_output([*command, code]),
        "bubblewrap": peers.bubblewrap,
    }
    timings = compare(
        "toolcell run -c 'print(1)' from cold", {name: printing(run, "print(1)") for name, run in runs.items()}, 200
    )
    targets.at_most("times python -c", timings["toolcell"].p50 / timings["python -c"].p50, 2)
