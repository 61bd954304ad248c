"""The guest's entry. Its top level runs as the guest is built, and each instance starts from what that leaves."""

from __future__ import annotations

import atexit
import gc
import io
import json
import marshal
import os
import random
import sys
import types

from _toolcell_library import Library, install_zones

Library().install()

import _toolcell_gaps as gaps  # noqa: E402
import _toolcell_host  # noqa: E402
import _toolcell_runner as runner  # noqa: E402
import wit_world as host  # noqa: E402
from _toolcell_session import Session, renew_stream  # noqa: E402

_LOADED = """_toolcell_aio _toolcell_lookup _toolcell_outcome _toolcell_tools _strptime argparse base64 bisect calendar
    csv datetime decimal difflib encodings.ascii encodings.latin_1 encodings.utf_8_sig fractions glob gzip hashlib heapq
    html logging pathlib pickle pprint queue secrets shlex shutil sqlite3 statistics string tempfile textwrap tomllib
    traceback unicodedata urllib.parse uuid xml.etree.ElementTree zipfile"""
_answer: list[bytes] = []
#: Each interrupt takes a reference to its exception that nobody gave it.
_spare_references: list[object] = []


class _Run(runner.Run):
    def await_files(self, source: bytes, has_failed: bool = False) -> None:
        """They are written before the order is sent."""


class _Session(Session):
    def _account(self) -> bytes:
        seconds, memory_kb = host.usage()
        return b"null,[%d,%de-6,%d,0,0]" % (self.exit_code, (seconds - self._cpu) * 1e6, memory_kb)

    def _end(self, is_last: bool) -> None:
        _finish(self)
        sys.exit(0)


def _finish(run: runner.Run) -> None:
    """There is no shutdown to fall back on, so what is left is flushed and collected here."""
    if not _shortcut.finish(run):
        runner.flush_open_files()
        if sys.modules["__main__"] is not runner._no_main:
            run.leave_main()
        gc.collect()
        runner.flush()


def _rehearse(with_call: bool) -> None:
    stdout, sys.stdout = sys.stdout, io.TextIOWrapper(io.BufferedWriter(io.BytesIO()), "utf-8", line_buffering=True)
    runner.run_a_sample(_shortcut).report(b"null")
    sys.stdout = stdout
    if with_call:
        runner.call_a_sample(_shortcut)


class WitWorld(host.WitWorld):  # type: ignore[misc]
    def set_up(self, anchor: int, text: str) -> int:
        terms = json.loads(text)
        os.environ.clear()
        os.chdir(terms["workspace"])
        random.seed()
        for name in ("stdin", "stdout", "stderr"):
            renew_stream(name)
        _State.private, _State.place = runner.set_up(terms["private"], terms["import_path"], terms["variables"])
        sys.path += terms["packages"]
        try:
            runner.preload(terms["preload"])
        except SystemExit as failure:
            print(failure, file=sys.stderr)
            host.exit(1)
        if terms["will_wait"]:
            os.write(1, b"")
            _rehearse(terms["expects_calls"])
        gc.freeze()
        _State.run = _Run(sys.argv[0])
        return id(runner.OutOfTime)

    def obey(self, message: bytes) -> tuple[bytes, int | None]:
        order, exit_code = marshal.loads(message), None
        _spare_references.append(runner.OutOfTime)
        try:
            if _State.session:
                _State.session.obey(*order)
            elif not order:
                _State.session = _Session(_State.private)
                _State.session.greet()
            elif len(order) == 1:
                _answer.append(runner.compile_stub(order[0]))
            else:
                runner.run_once(run := _State.run, order, _State.private, _State.place)
                _finish(run)
                return run.report(b"null"), run.exit_code
        except SystemExit:
            exit_code = 0
        except runner.OutOfTime:
            exit_code = 1
        answer = b"".join(_answer)
        _answer.clear()
        return answer, exit_code


class _State:
    private: str
    place: int
    run: runner.Run
    session: Session | None = None


for _name in _LOADED.split():
    __import__(_name)
install_zones(f"{os.path.dirname(__file__)}/zones")
_toolcell_host.install()
gaps.install()
vars(runner)["say"] = _answer.append
sys.path[:] = ["/python", "/python/lib-dynload"]
sys.path_importer_cache.clear()
sys.dont_write_bytecode = True
atexit._clear()
_nothing = types.SimpleNamespace(
    fflush=bool, prctl=int, toolcell_checkpoint=bool, toolcell_hibernate=int, toolcell_written_files=int
)
_shortcut = runner.Shortcut(_nothing, _nothing, has_preloads=False, usage=int)
for _ in range(8):
    _rehearse(with_call=False)
gc.collect()
gc.freeze()
