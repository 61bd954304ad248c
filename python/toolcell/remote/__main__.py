"""`python -m toolcell.remote SERVICE --image=IMAGE --memory-mb=N -- COMMAND` runs a command in a new sandbox."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import signal
import sys
from collections.abc import Callable
from io import FileIO

from toolcell.remote._options import IDLE_SECONDS, Options, parse
from toolcell.remote._streams import BridgeError, Process, carry, one_line

_ENDINGS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    stdin, stdout, stderr = FileIO(os.dup(0)), FileIO(os.dup(1), "w"), FileIO(os.dup(2), "w")
    # Whatever an SDK prints must stay out of the stream.
    os.dup2(2, 1)
    for number in _ENDINGS:
        signal.signal(number, _end)
    with contextlib.ExitStack() as cleanup:
        try:
            process = _start(options, lambda name, delete: cleanup.callback(_release, name, delete))
            return carry(process, stdin, stdout, stderr)
        except BridgeError:
            raise
        except Exception as error:
            raise BridgeError(f"{options.service.capitalize()} failed: {one_line(error)}") from error
        finally:
            _ignore_endings()


def _start(options: Options, on_created: Callable[[str, Callable[[], object]], object]) -> Process:
    if importlib.util.find_spec(options.service) is None:
        raise BridgeError(
            f"{options.service.capitalize()}'s SDK is not installed for {sys.executable}; "
            f"run `pip install 'toolcell[{options.service}]'` there"
        )
    if options.service == "modal":
        from toolcell.remote import _modal

        return _modal.start(options, on_created)
    from toolcell.remote import _daytona

    return _daytona.start(options, on_created)


def _release(name: str, delete: Callable[[], object]) -> None:
    try:
        delete()
    except Exception as error:
        _say(f"could not delete sandbox {name}, which goes once it is idle for {IDLE_SECONDS} s: {one_line(error)}")


def _end(number: int, _: object) -> None:
    _ignore_endings()
    sys.exit(128 + number)


def _ignore_endings() -> None:
    """So that nothing cuts the sandbox's deletion short."""
    for number in _ENDINGS:
        signal.signal(number, signal.SIG_IGN)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


if __name__ == "__main__":
    try:
        status = main(sys.argv[1:])
    except BridgeError as error:
        _say(str(error))
        status = 1
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else 1
    # An SDK's own shutdown would wait for the calls that threads are still in.
    os._exit(status)
