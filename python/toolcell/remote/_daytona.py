"""A command in a new Daytona sandbox."""

from __future__ import annotations

import base64
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypedDict

from daytona import Daytona, DaytonaAuthenticationError, DaytonaConnectionError, v2

from toolcell.remote._options import IDLE_SECONDS, LABELS, Options
from toolcell.remote._streams import BridgeError, Channel, Process, one_line

# Daytona's own default leaves a sandbox in its queue for a day.
_START_SECONDS = 300
_RECONNECTIONS = 5


class _Terms(TypedDict):
    labels: dict[str, str]
    resources: v2.Resources
    lifecycle_policy: v2.LifecyclePolicyOptions
    network_policy: v2.NetworkPolicyInput
    wait_seconds: int
    create_timeout_seconds: int


def start(options: Options, on_created: Callable[[str, Callable[[], object]], object]) -> Process:
    if options.gpu:
        raise BridgeError("--gpu works on Modal only; leave it out")
    try:
        sandbox = _create(Daytona(), options)
    except DaytonaAuthenticationError as error:
        raise BridgeError(
            f"Daytona has no credentials that it accepts; set DAYTONA_API_KEY ({one_line(error)})"
        ) from error
    on_created(sandbox.id, sandbox.delete)
    # Creation returns when its wait is over, whether or not the sandbox has started.
    sandbox.wait(timeout=_START_SECONDS)
    threading.Thread(target=_keep_awake, args=(sandbox,), daemon=True).start()
    return _Process(sandbox.process.start(argv=options.command, stdin="open"))


def _create(daytona: Daytona, options: Options) -> v2.Sandbox:
    terms: _Terms = {
        "labels": LABELS,
        "resources": v2.Resources(
            cpu=options.cpu, cpu_max=options.cpu, memory_mib=options.memory_mb, memory_max_mib=options.memory_mb
        ),
        "lifecycle_policy": {
            "timeout_seconds": options.lifetime,
            "on_timeout": "delete",
            "idle_expiry_seconds": IDLE_SECONDS,
            "on_idle_timeout": "delete",
        },
        "network_policy": {"block_all": not options.network},
        # Short, since the sandbox cannot be deleted until this call has returned it.
        "wait_seconds": 5,
        "create_timeout_seconds": _START_SECONDS,
    }
    # `create` knows only the images that the account has registered.
    if ":" in options.image or "/" in options.image:
        return daytona.v2.create_from_build(v2.ImageBuilder.from_registry(options.image), **terms)
    return daytona.v2.create(options.image, **terms)


def _keep_awake(sandbox: v2.Sandbox) -> None:
    """Daytona does not promise to count a running process as use."""
    while True:
        with contextlib.suppress(Exception):
            sandbox.reset_idle_timer()
        time.sleep(IDLE_SECONDS / 4)


class _Process:
    def __init__(self, handle: v2.ProcessHandle) -> None:
        self._handle = handle

    def write(self, data: bytes) -> None:
        # Never tried again: a write has no offset, so one whose reply was lost could arrive twice.
        self._handle.write_stdin(data)

    def close_input(self) -> None:
        self._handle.close_stdin()

    def output(self) -> Iterator[tuple[Channel, bytes]]:
        cursor, failures = None, 0
        while True:
            try:
                for event in self._handle.stream_logs(cursor=cursor, encoding="base64"):
                    if event.type == "warning":
                        raise BridgeError("Daytona dropped output before it was read; print or return less at once")
                    if event.type == "log":
                        cursor, failures = event.cursor, 0
                        channel: Channel = "stdout" if event.frame.channel == "stdout" else "stderr"
                        yield channel, base64.b64decode(event.frame.data)
                return
            except DaytonaConnectionError:
                if failures == _RECONNECTIONS:
                    raise
                time.sleep(0.2 * failures)
                failures += 1

    def wait(self) -> int:
        result = self._handle.wait()
        code: int | None = result.exit_code
        if code is None and result.signal:
            return 128 + int(getattr(signal, f"SIG{result.signal.removeprefix('SIG')}", 0))
        return 1 if code is None else code
