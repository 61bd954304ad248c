"""toolcell and its peers, each behind the same small interface."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from toolcell import Sandbox, Session

#: Runs a script in a fresh sandbox, and returns what it printed.
Run = Callable[[str], str]


def noop() -> None:
    """Do nothing."""


def slow() -> None:
    """Take 100 ms."""
    time.sleep(0.1)


async def slow_async() -> None:
    await asyncio.sleep(0.1)


def blob(size: int) -> str:
    """Return text of that size."""
    return "x" * size


def server_of(box: Sandbox) -> int:
    return int(vars(box._link.connection.server)["pid"])


def output_of(box: Sandbox | Session, code: str, **options: Any) -> str:
    result = box.execute(code, **options)
    if result.status != "success" or result.isolation == "none":
        raise RuntimeError(f"toolcell: {result}")
    return result.output


@contextlib.contextmanager
def toolcell(**options: Any) -> Iterator[Run]:
    with Sandbox(tools=[noop, slow, blob, "read_file"], **options) as box:
        yield lambda code: output_of(box, code)


@contextlib.contextmanager
def monty() -> Iterator[Run]:
    import pydantic_monty

    def run(code: str) -> str:
        printed = pydantic_monty.CollectString()
        with pool.checkout(limits={"max_suspensions": 100_000}) as session:
            session.feed_run(code, external_lookup={"noop": noop}, print_callback=printed)
        return str(printed.output)

    with pydantic_monty.Monty() as pool:
        yield run


@contextlib.contextmanager
def monty_session() -> Iterator[Run]:
    import pydantic_monty

    def run(code: str) -> str:
        printed = pydantic_monty.CollectString()
        session.feed_run(code, print_callback=printed)
        return str(printed.output)

    with pydantic_monty.Monty() as pool, pool.checkout() as session:
        yield run


@contextlib.contextmanager
def monty_async() -> Iterator[Run]:
    import pydantic_monty

    async def noop_async() -> None:
        pass

    async def run(code: str) -> str:
        printed = pydantic_monty.CollectString()
        async with pool.checkout(limits={"max_suspensions": 100_000}) as session:
            await session.feed_run(
                code, external_lookup={"noop": noop_async, "slow": slow_async}, print_callback=printed
            )
        return str(printed.output)

    async def start() -> Any:
        return await pydantic_monty.AsyncMonty().__aenter__()

    async def stop() -> None:
        await pool.__aexit__(None, None, None)

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        pool = loop.run_until_complete(start())
        yield lambda code: loop.run_until_complete(run(code))
        loop.run_until_complete(stop())


@contextlib.contextmanager
def eryx() -> Iterator[Run]:
    import eryx

    callbacks = [{"name": name, "fn": tool, "description": ""} for name, tool in [("noop", noop), ("slow", slow)]]
    limits = eryx.ResourceLimits(max_callback_invocations=100_000)
    sandbox = eryx.Sandbox(callbacks=callbacks, resource_limits=limits)
    yield lambda code: str(sandbox.execute(code).stdout_text)


@contextlib.contextmanager
def hermes(tool: Callable[[], None] | None) -> Iterator[Run]:
    """`execute_code`, with `tool` in place of its dispatcher, or with its real tools."""
    import model_tools

    from tools import code_execution_tool

    def run(code: str) -> str:
        dispatcher = model_tools.handle_function_call
        if tool:
            model_tools.handle_function_call = lambda *args, **kwargs: json.dumps({"result": tool()})
        try:
            result = json.loads(code_execution_tool.execute_code(code, task_id="bench"))
        finally:
            model_tools.handle_function_call = dispatcher
        if result["status"] != "success":
            raise RuntimeError(f"Hermes: {result}")
        return str(result["output"])

    yield run


def configure_hermes(home: Path) -> None:
    """Keeps it offline and out of the user's own Hermes folder, and lifts its limit of 50 calls."""
    config = {
        "code_execution": {"max_tool_calls": 100_000, "timeout": 1200},
        "security": {"tirith_enabled": False, "allow_lazy_installs": False},
    }
    (home / "config.yaml").write_text(json.dumps(config))
    os.environ["HERMES_HOME"] = str(home)


def command_output(command: list[str]) -> str:
    environment = {"PATH": os.defpath, "HOME": os.path.expanduser("~"), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment, check=True, text=True
    ).stdout


def python(code: str) -> str:
    return command_output([sys.executable, "-c", code])


def bubblewrap(code: str, workspace: str | None = None) -> str:
    command = ["bwrap", "--unshare-all", "--die-with-parent", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    for folder in dict.fromkeys(["/usr", "/lib", "/lib64", "/etc/ld.so.cache", sys.base_prefix, sys.prefix]):
        command += ["--ro-bind-try", folder, folder]
    command += ["--bind", workspace, workspace, "--chdir", workspace] if workspace else []
    return command_output([*command, sys.executable, "-c", code])
