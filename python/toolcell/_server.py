"""Starts the bundled binary as a server."""

from __future__ import annotations

import functools
import os
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Sequence

from toolcell import _platform
from toolcell._errors import RefusedError

_STOP_PATIENCE_SECONDS = 15


class Server:
    """A `toolcell serve --stdio` process. It exits by itself when this one does."""

    def __init__(self, options: Sequence[str]) -> None:
        # A file, since nobody reads it until the server has failed.
        self._errors = None if "TOOLCELL_LOG" in os.environ else tempfile.TemporaryFile()  # noqa: SIM115
        command = [_find_binary(), "serve", "--stdio", *options]
        try:
            # Apart, so that Ctrl-C cancels a run and leaves the sandbox usable.
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                **_platform.apart(keeps_console=self._errors is None),
            )
        except OSError as error:
            raise RefusedError(f"could not start {command[0]}: {error}") from error
        assert self._process.stdin and self._process.stdout
        self._input, self._output, self.pid = self._process.stdin, self._process.stdout, self._process.pid
        self._poll = _platform.watch(self._output)
        #: Up to so many bytes of lines, or none at the end.
        self.read: Callable[[int], bytes] = functools.partial(os.read, self._output.fileno())

    def has_output(self, seconds: float) -> bool:
        return bool(self._poll(seconds * 1000))

    def write(self, lines: bytes) -> bool:
        if self._input.closed:
            return False
        try:
            written = os.write(self._input.fileno(), lines)
            while written < len(lines):
                written += os.write(self._input.fileno(), memoryview(lines)[written:])
        except OSError as error:
            if error.errno not in _platform.READER_IS_GONE:
                raise
            return False
        return True

    def end_input(self) -> None:
        """It exits once its runs have finished."""
        self._input.close()

    def let_go(self) -> None:
        """Closes this process's ends, and tells the server nothing."""
        self._input.close()
        self._output.close()

    def is_running(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        """Cancels its runs, and waits until it and its cells are gone. Without signals, `end_input` must come first."""
        if _platform.HAS_SIGNALS:
            self._process.terminate()
        try:
            self._process.wait(_STOP_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def last_words(self) -> str:
        """Why it ended. This closes the file that it wrote them to."""
        said = ""
        if self._errors:
            with self._errors as errors:
                errors.seek(0)
                said = errors.read(1 << 16).decode(errors="replace").strip().removeprefix("toolcell: ")
        return said or f"the toolcell server exited with code {self._process.returncode}"


def _find_binary() -> str:
    if named := os.environ.get("TOOLCELL_BIN"):
        return named
    name, packages = _platform.BINARY, os.path.dirname(os.path.dirname(__file__))
    usual = os.path.join(sysconfig.get_path("scripts"), name)
    if os.path.normcase(packages) == os.path.normcase(sysconfig.get_path("platlib")) and os.path.exists(usual):
        return usual
    # Installed with --user or --target. Never from PATH, which could be another version.
    import importlib.metadata

    beside = os.path.join(packages, "bin", name)
    installed = [file for found in importlib.metadata.distributions(name="toolcell") for file in found.files or ()]
    for path in [*(str(file.locate()) for file in installed if file.name == name), beside]:
        if os.path.isfile(path):
            return path
    raise RefusedError("the toolcell binary is not installed with this package; reinstall it, or set TOOLCELL_BIN")
