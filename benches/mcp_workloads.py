"""The workloads of MCP, through its official client."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

import serving
from mcp import Client, StdioServerParameters  # type: ignore[import-not-found, unused-ignore]
from measure import Targets, compare, printing, timed, workload

_TOOLCELL = [serving.BINARY, "mcp", "--python", sys.executable]
_GIT = [sys.executable, "-m", "mcp_server_git"]
_COMMITS = 10
_QUESTION = f"which three files did the last {_COMMITS} commits change most often?"
_SCRIPT = r"""
import collections, re
from hermes_tools import git_log, git_show
commits = re.findall(r"^Commit: (\w+)", git_log({repository!r}, {commits}), re.M)
patches = git_show.map([({repository!r}, commit) for commit in commits])
counts = collections.Counter(re.findall(r"^\+\+\+ b/(.+)", "\n".join(patches), re.M))
print(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:3])
"""


class _Host:
    """It keeps what a model would have been given to read."""

    def __init__(self, client: Any, wait: Callable[[Coroutine[Any, Any, Any]], Any]) -> None:
        self._client, self._wait = client, wait
        self.results: list[str] = []

    def definitions(self) -> str:
        tools = self._wait(self._client.list_tools()).tools
        specs = [
            {"name": each.name, "description": each.description, "input_schema": each.input_schema} for each in tools
        ]
        return json.dumps(specs, separators=(",", ":"), ensure_ascii=False)

    def call(self, tool: str, **arguments: object) -> str:
        result = self._wait(self._client.call_tool(tool, arguments))
        self.results.append("\n".join(part.text for part in result.content))
        if result.is_error:
            raise RuntimeError(self.results[-1])
        return self.results[-1]

    def execute(self, code: str) -> str:
        return self.call("execute_code", code=code)

    def ping(self) -> str:
        self._wait(self._client.session.send_ping())
        return ""


@contextlib.contextmanager
def _host(command: list[str]) -> Iterator[_Host]:
    """In the older protocol, since the newest has no ping."""

    async def hold() -> None:
        async with Client(StdioServerParameters(command=command[0], args=command[1:]), mode="legacy") as client:
            connected.set_result(client)
            await done.wait()

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        connected, done = loop.create_future(), asyncio.Event()
        holding = loop.create_task(hold())
        loop.run_until_complete(asyncio.wait([connected, holding], return_when=asyncio.FIRST_COMPLETED))
        try:
            yield _Host(connected.result(), loop.run_until_complete)
        finally:
            done.set()
            loop.run_until_complete(holding)


@workload
def mcp(targets: Targets) -> None:
    with _host(_TOOLCELL) as host:
        contenders = {"toolcell": printing(host.execute, "print(1)"), "ping": timed(host.ping, "")}
        timings = compare("fresh print(1) over MCP", contenders, 200)
    targets.at_most("ms more than the client's ping", (timings["toolcell"].p50 - timings["ping"].p50) * 1e3, 1)


@workload
def mcp_task(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # A copy, which no commit can change between the two.
        repository, config = f"{folder}/repository", Path(folder, "servers.json")
        subprocess.run(["git", "clone", "--quiet", "--shared", Path(__file__).parent.parent, repository], check=True)
        config.write_text(json.dumps({"mcpServers": {"git": {"command": _GIT[0], "args": _GIT[1:]}}}))
        with _host(_GIT) as direct, _host([*_TOOLCELL, "--mcp-config", str(config)]) as ours:
            expected = _tool_by_tool(direct, repository)
            script = _SCRIPT.format(repository=repository, commits=_COMMITS)
            if (answer := ours.execute(script)) != expected:
                raise RuntimeError(f"expected {expected!r}, got {answer[:200]!r}")
            print(f"\nthrough mcp-server-git: {_QUESTION}\n  both ways: {answer}")
            _report("execute_code", ours, f"2 turns, writing a script of {len(script.encode())} bytes")
            _report("tool by tool", direct, f"{len(direct.results) + 1} turns, or 3 with parallel calls")


def _tool_by_tool(host: _Host, repository: str) -> str:
    """The fewest calls that answer it, with the counting that a model would do as it read."""
    counts: Counter[str] = Counter()
    for commit in re.findall(r"^Commit: (\w+)", host.call("git_log", repo_path=repository, max_count=_COMMITS), re.M):
        lines = host.call("git_show", repo_path=repository, revision=commit).split("\n")
        counts.update(line.removeprefix("+++ b/") for line in lines if line.startswith("+++ b/"))
    return str(sorted(sorted(counts.items()), key=lambda item: -item[1])[:3])


def _report(name: str, host: _Host, turns: str) -> None:
    """Each byte counts once, though a model is sent it again at every later turn."""
    definitions, results = len(host.definitions().encode()), len("".join(host.results).encode())
    print(f"  {name:<14}{definitions + results:>10,} bytes to read ({definitions:,} of definitions), {turns}")
