"""`benches/run [NAME...]` runs all the workloads, or the named ones."""

from __future__ import annotations

import importlib
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

import peers
from measure import WORKLOADS, Targets
from toolcell import Sandbox


def main(names: list[str]) -> int:
    for kind in ("", "server_", "hermes_", "mcp_", "terminal_", "remote_", "wasm_"):
        importlib.import_module(f"{kind}workloads")
    if unknown := [name for name in names if name not in WORKLOADS]:
        sys.exit(f"there is no workload {unknown[0]}; there are {', '.join(WORKLOADS)}")
    with Sandbox() as box:
        tier = box.execute("").isolation
    print(f"CPython {platform.python_version()}, Linux {platform.release()}, {os.cpu_count()} cores, the {tier} tier")
    targets, started = Targets(), time.monotonic()
    with tempfile.TemporaryDirectory() as home:
        peers.configure_hermes(Path(home))
        for name in names or WORKLOADS:
            WORKLOADS[name](targets)
    print(f"\n{targets.missed} targets missed, in {time.monotonic() - started:.0f} s")
    return int(targets.missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
