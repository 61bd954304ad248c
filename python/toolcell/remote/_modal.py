"""A command in a new Modal sandbox."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import modal
from modal.exception import AuthError

from toolcell.remote._options import IDLE_SECONDS, LABELS, Options
from toolcell.remote._streams import BridgeError, Channel, Process, one_line

if TYPE_CHECKING:
    from modal.container_process import ContainerProcess


def start(options: Options, on_created: Callable[[str, Callable[[], object]], object]) -> Process:
    try:
        app = modal.App.lookup("toolcell", create_if_missing=True)
    except AuthError as error:
        raise BridgeError(
            "Modal has no credentials that it accepts; run `modal token new`, or set MODAL_TOKEN_ID and "
            f"MODAL_TOKEN_SECRET ({one_line(error)})"
        ) from error
    # A sandbox lasts as long as its first process, so that must not be the image's own.
    sandbox = modal.Sandbox.create(
        "sleep",
        str(options.lifetime),
        app=app,
        image=modal.Image.from_registry(options.image).entrypoint([]),
        tags=LABELS,
        timeout=options.lifetime,
        idle_timeout=IDLE_SECONDS,
        block_network=not options.network,
        # A request, which is paid for in any case, and a limit. A single number sets no limit.
        memory=(min(options.memory_mb, 256), options.memory_mb),
        cpu=(options.cpu, options.cpu) if options.cpu else None,
        gpu=options.gpu,
    )
    on_created(sandbox.object_id, sandbox.terminate)
    return _Process(sandbox.exec(*options.command, text=False))


class _Process:
    def __init__(self, process: ContainerProcess[bytes]) -> None:
        self._process = process

    def write(self, data: bytes) -> None:
        self._process.stdin.write(data)
        self._process.stdin.drain()

    def close_input(self) -> None:
        self._process.stdin.write_eof()
        self._process.stdin.drain()

    def output(self) -> Iterator[tuple[Channel, bytes]]:
        # None is the end of one stream.
        chunks: queue.Queue[tuple[Channel, bytes] | Exception | None] = queue.Queue(maxsize=1)

        def follow(channel: Channel, stream: Iterable[bytes]) -> None:
            try:
                for data in stream:
                    chunks.put((channel, data))
                chunks.put(None)
            except Exception as error:
                chunks.put(error)

        streams = [("stdout", self._process.stdout), ("stderr", self._process.stderr)]
        for pair in streams:
            threading.Thread(target=follow, args=pair, daemon=True).start()
        for _ in streams:
            while chunk := chunks.get():
                if isinstance(chunk, Exception):
                    raise chunk
                yield chunk

    def wait(self) -> int:
        code: int = self._process.wait()
        return code
