"""The WebAssembly runtime beside eryx, which is also CPython under wasmtime."""

from __future__ import annotations

import subprocess
import sys

import peers
import serving
from measure import Sample, Targets, compare, printing, workload

IMPORTS = "import json, re, collections\n"
NOOP = "from hermes_tools import noop\n"
CPU = """from time import perf_counter as now
started = now()
assert sum(i * i for i in range(1_000_000)) == 333332833333500000
print(now() - started)"""


@workload
def wasm(targets: Targets) -> None:
    def beside(title: str, own: Sample, theirs: Sample, target: float, runs: int, warm_up: int = 3) -> None:
        targets.faster(compare(f"wasm: {title}", {"toolcell": own, "eryx": theirs}, runs, warm_up), "eryx", target)

    def per_call(run: peers.Run, setup: str, call: str) -> Sample:
        """Less the time of a run that makes one call, so that neither's start-up counts."""
        many, one = (printing(run, f"{setup}for _ in range({count}): {call}\nprint(1)") for count in (1001, 1))
        return lambda: (many() - one()) / 1000

    # A binary from a plain cargo build has no guest, and no binary has a compiled one at first.
    subprocess.run([serving.BINARY, "build-wasm", "--python", sys.executable], check=True)
    with peers.toolcell(runtime="wasm") as ours, peers.eryx() as eryx:
        beside("fresh print(1)", printing(ours, "print(1)"), printing(eryx, "print(1)"), 2, 100)
        own, theirs = IMPORTS + NOOP + "noop()\nprint(1)", IMPORTS + "await noop()\nprint(1)"
        beside("fresh script with imports and one tool call", printing(ours, own), printing(eryx, theirs), 4, 100)
        own_calls, their_calls = per_call(ours, NOOP, "noop()"), per_call(eryx, "", "await noop()")
        beside("1,000 tool calls, time per call", own_calls, their_calls, 2, 10, warm_up=1)
        own_cpu, their_cpu = (lambda: float(ours(CPU))), (lambda: float(eryx(CPU)))
        beside("CPU-bound Python, timed inside the script", own_cpu, their_cpu, 1, 15, warm_up=1)
