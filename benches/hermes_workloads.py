"""Inside real Hermes and through its dispatcher, the plugin beside the stock tool.

Plugins are the whole process's, so each contender is a process of its own, which runs this file.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import peers
from measure import Sample, Targets, compare, workload

TWENTY_CALLS = """
from concurrent.futures import ThreadPoolExecutor
from hermes_tools import web_search
with ThreadPoolExecutor(20) as pool:
    print(sum(reply["success"] for reply in pool.map(web_search, map(str, range(20)))))
"""


@workload
def hermes(targets: Targets) -> None:
    with _hermes("toolcell") as ours, _hermes("stock") as stock:
        for title, code, expected, runs, target in [
            ("inside Hermes, print(1)", "print(1)", "1", 100, 20),
            ("inside Hermes, 20 calls of 100 ms at once", TWENTY_CALLS, "20", 5, 10),
        ]:
            contenders = {"toolcell": ours(code, expected), "Hermes": stock(code, expected)}
            targets.faster(compare(title, contenders, runs, warm_up=2), "Hermes", target)


@contextlib.contextmanager
def _hermes(kind: str) -> Iterator[Callable[[str, str], Sample]]:
    def sampler(code: str, expected: str) -> Sample:
        def sample() -> float:
            assert process.stdin and process.stdout
            print(json.dumps(code), file=process.stdin, flush=True)
            seconds, reply = json.loads(process.stdout.readline())
            if reply.get("output") != f"{expected}\n" or ("kernel" in reply) != (kind == "toolcell"):
                raise RuntimeError(f"{kind}: {reply}")
            return float(seconds)

        return sample

    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, os.path.abspath(__file__), kind]
        with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            yield sampler


def _serve(kind: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    home, temporary, work = (Path(tempfile.mkdtemp(dir=os.getcwd())) for _ in range(3))
    os.chdir(work)
    tempfile.tempdir = str(temporary)
    peers.configure_hermes(home)
    if kind == "toolcell":
        from toolcell.hermes._switch import switch

        switch(home / "config.yaml", on=True)
    import model_tools

    def search(*args: object, **kwargs: object) -> str:
        peers.slow()
        return '{"success": true}'

    model_tools.registry.get_entry("web_search").handler = search
    for line in sys.stdin:
        arguments, started = {"code": json.loads(line)}, time.perf_counter()
        reply = model_tools.handle_function_call("execute_code", arguments, "bench", enabled_tools=["web_search"])
        print(json.dumps([time.perf_counter() - started, json.loads(reply)]), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
