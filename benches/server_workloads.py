"""The workloads of the server and of sessions."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import peers
import serving
from measure import Targets, compare, printing, workload
from toolcell import Sandbox

_FRAME = """
import numpy as np, pandas as pd
rows, random = 5_000_000, np.random.default_rng(1)
frame = pd.DataFrame({name: random.random(rows) for name in "abcd"} | {"key": random.integers(1000, size=rows)})
"""


@workload
def http(targets: Targets) -> None:
    with (
        peers.toolcell() as sdk,
        serving.toolcell() as server,
        server.keep_alive() as ours,
        serving.bubblewrap() as peer,
        peer.keep_alive() as bubblewrap,
        Sandbox(url=f"http://127.0.0.1:{server.port}", token=server.token) as remote,
    ):
        runs: dict[str, peers.Run] = {
            "toolcell": ours,
            "SDK": sdk,
            "SDK over WebSocket": partial(peers.output_of, remote),
            "bubblewrap": bubblewrap,
        }
        timings = compare(
            "fresh print(1) over HTTP", {name: printing(run, "print(1)") for name, run in runs.items()}, 200
        )
    targets.at_most("ms more than the SDK", (timings["toolcell"].p50 - timings["SDK"].p50) * 1e3, 0.3)
    targets.faster(timings, "bubblewrap", 20)


@workload
def session(targets: Targets) -> None:
    with Sandbox() as box, peers.monty_session() as monty:
        runs: dict[str, peers.Run] = {
            "toolcell": partial(peers.output_of, box.session(checkpoints=False)),
            "with checkpoints": partial(peers.output_of, box.session()),
            "Monty": monty,
        }
        for run in runs.values():
            run("x = 1")
        contenders = {name: printing(run, "print(x)") for name, run in runs.items()}
        timings = compare(
            "one run in a session", {**contenders, "fresh": printing(partial(peers.output_of, box), "print(1)")}, 400
        )
    targets.at_most("with checkpoints, times a fresh run", timings["with checkpoints"].p50 / timings["fresh"].p50, 1)
    targets.faster(timings, "Monty", 1)


@workload
def fork(targets: Targets) -> None:
    def forked() -> float:
        started = time.perf_counter()
        with held.fork() as branch:
            seconds = time.perf_counter() - started
            printing(partial(peers.output_of, branch), "print(frame.memory_usage().sum() // 10**6)", "200")()
        return seconds

    pickled = "import pickle, time\nstarted = time.perf_counter()\npickle.loads(pickle.dumps(frame, protocol=5))\n"
    with Sandbox(preload=["pandas"]) as box, box.session() as held:
        peers.output_of(held, _FRAME)
        contenders = {
            "toolcell": forked,
            "pickle": lambda: float(peers.python(_FRAME + pickled + "print(time.perf_counter() - started)")),
        }
        targets.faster(compare("a copy of a 200 MB DataFrame", contenders, 20, warm_up=1), "pickle", 20)


@workload
def idle(targets: Targets) -> None:
    count = 1000
    with Sandbox() as box:
        sessions = [box.session() for _ in range(count)]
        for number, each in enumerate(sessions):
            peers.output_of(each, f"x = {number}")
        time.sleep(5)
        ours = _megabytes(_tree(peers.server_of(box)))
        for number, each in enumerate(sessions):
            printing(partial(peers.output_of, each), "print(x)", str(number))()
    with _interpreters(count) as pids:
        theirs = _megabytes(pids)
    print(f"\n{count} idle sessions\n  toolcell, with its server: {ours:.0f} MB; bare interpreters: {theirs:.0f} MB")
    targets.at_most("share of the interpreters' PSS", ours / theirs, 0.25)


@contextlib.contextmanager
def _interpreters(count: int) -> Iterator[list[int]]:
    _raise_open_files()
    with contextlib.ExitStack() as stack:
        pids = []
        for number in range(count):
            command = [sys.executable, "-c", f"x = {number}\nprint(flush=True)\nopen(0).read()"]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert process.stdout and process.stdout.readline()
            pids.append(process.pid)
        yield pids


@workload
def load(targets: Targets) -> None:
    async def rate(clients: int, runs: int) -> float:
        async def client() -> None:
            reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
            for number in numbers:
                writer.write(server.request(f"print({number})"))
                await reader.readuntil(b"\r\n\r\n")
                right.append(json.loads(await reader.readline()).get("output") == f"{number}\n")
            writer.close()

        numbers, started = iter(range(runs)), time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        return runs / (time.perf_counter() - started)

    def held() -> tuple[int, int, float]:
        time.sleep(3)
        pids = _tree(server.pid)
        return len(os.listdir(f"/proc/{server.pid}/fd")), len(pids), _megabytes(pids)

    _raise_open_files()
    right: list[bool] = []
    rates: dict[int, list[float]] = {2: [], 4: [], 8: [], 32: [], 1000: []}
    with serving.toolcell() as server:
        asyncio.run(rate(4, 100))
        before = held()
        # In turns, so that a change in the machine's mood reaches them all.
        for _ in range(5):
            for clients, measured in rates.items():
                measured.append(asyncio.run(rate(clients, 10_000 if clients == 1000 else 500)))
        after = held()
    means = {clients: len(measured) / sum(1 / each for each in measured) for clients, measured in rates.items()}
    print("\n1,000 clients at once, 50,000 runs")
    print("  runs a second, by clients: " + ", ".join(f"{clients}: {mean:.0f}" for clients, mean in means.items()))
    for when, (descriptors, processes, megabytes) in {"before": before, "after": after}.items():
        print(f"  {when}: {descriptors} descriptors, {processes} processes, {megabytes:.1f} MB")
    targets.at_most("runs lost or wrong", 100 + 5 * 12_000 - sum(right), 0)
    targets.at_least("share of the peak rate", means[1000] / max(means.values()), 0.9)
    targets.at_most("descriptors and processes gained", max(after[0] - before[0], after[1] - before[1]), 0)
    targets.at_most("times the memory", after[2] / before[2], 1.1)


def _raise_open_files() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def _tree(pid: int) -> list[int]:
    children = [child for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]
    return [pid, *(beneath for child in children for beneath in _tree(int(child)))]


def _megabytes(pids: list[int]) -> float:
    """Their proportional set size."""
    return sum(int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) for pid in pids) / 1024
