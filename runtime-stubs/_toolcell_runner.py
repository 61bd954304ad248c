"""Runs one script in a confined interpreter, as `python script.py` would.

A cold start pays for every import here, so all but the built-in modules are imported on demand.
A warm one pays for every object that is touched between the order and the report.
"""

import _io
import _signal
import _thread
import atexit
import builtins
import gc
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine
    from types import CodeType, FrameType
    from typing import Any, NoReturn

CONTROL = 63
_ONLY_AST = 0x400
_TOP_LEVEL_AWAIT = 0x2000
_COROUTINE = 0x80
_PR_SET_NAME = 15
_LAST_VALUE = "<last value>"
FILE_TYPES = (_io.TextIOWrapper, _io.BufferedWriter, _io.BufferedRandom, _io.FileIO)
_Module = type(sys)
_modules = sys.modules

_REHEARSAL = b"""\
import collections, json, os, re
from math import floor
def row(number, label="x"):
    return {"number": number, "label": f"{label}{number}"}
rows = [row(number) for number in range(2) if number >= 0]
for item in json.loads(json.dumps(rows)):
    print(item["label"], 1)
print(1)
"""
_SAMPLE_STUB = """\
from __future__ import annotations
import _toolcell_tools as _tools
from _toolcell_tools import ToolError, call
__getattr__ = _tools.explain_missing(("sample",))
@_tools.tool("sample", {}, ("limit",))
def sample(name: str, limit: int = ...):
    return {"name": name, "limit": limit}
"""


class OutOfTime(KeyboardInterrupt):
    """Unwinds the script, past its `except Exception` clauses."""


class Shortcut:
    """What a forked cell has from its template: native calls, and a run's end without the slow shutdown."""

    def __init__(self, libc: "Any", keeper: "Any", has_preloads: bool, usage: "Callable[[int], Any]") -> None:
        import functools
        import types

        self.sample_stub = marshal.dumps(compile(_SAMPLE_STUB, "hermes_tools.py", "exec"))
        self._flush_c_streams = functools.partial(libc.fflush, None)
        self.rename: Callable[[bytes], object] = functools.partial(libc.prctl, _PR_SET_NAME)
        self.checkpoint: Callable[[bool], bool] = keeper.toolcell_checkpoint
        self.hibernate: Callable[[], None] = keeper.toolcell_hibernate
        self.written_files: Callable[[], int] = keeper.toolcell_written_files
        self._usage = usage
        self._has_preloads = has_preloads
        self._module_count = len(_modules)
        self._handlers = []
        if logging := _modules.get("logging"):
            # Called by hand instead, and only if a script has added a handler.
            atexit.unregister(logging.shutdown)
            self._handlers = logging._handlerList
        self._handler_count = len(self._handlers)
        loader = _modules["_frozen_importlib_external"].SourceFileLoader
        self._function = types.FunctionType
        self._inert = {dict, list, tuple, set, types.FunctionType, types.BuiltinFunctionType, _Module, Run, loader}
        self._resumable = {types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType}

    def session(self, private: str) -> "Any":
        return _modules["_toolcell_forks"].ForkingSession(self, private)

    def finish(self, run: "Run") -> bool:
        """Does the part of a shutdown that a script can notice. False if a full one is needed."""
        if _thread._count() and "threading" in _modules:
            _modules["threading"]._shutdown()
        if not run.is_rehearsal:
            atexit._run_exitfuncs()
        if len(self._handlers) != self._handler_count:
            _modules["logging"].shutdown()
        # A daemon thread may still be using the script's globals.
        is_finished = not _thread._count() and self._release(run) and flush()
        if is_finished:
            self.flush_c_streams(run)
        return is_finished

    def flush_c_streams(self, run: "Run") -> None:
        # Only a module that is not the template's own can have written through them.
        if self._has_preloads or len(_modules) > self._module_count + run.has_stub:
            self._flush_c_streams()

    def _release(self, run: "Run") -> bool:
        """Finalises the script's objects, such as temporary files. False if one that needs it is left."""
        # Everything older than the script is frozen, and so is not listed.
        kinds = set(map(type, gc.get_objects())) - self._inert
        if _io.FileIO in kinds and flush_open_files():
            return False
        scope = run.leave_main()
        # A script's own finalisers need its globals, so those are left to the collector.
        if not any(kind in self._resumable or type(getattr(kind, "__del__", None)) is self._function for kind in kinds):
            scope.clear()
        if not kinds:
            return True
        del scope
        _modules["_toolcell_channel"].abandon_idle()
        gc.collect()
        return not any(hasattr(kind, "__del__") for kind in set(map(type, gc.get_objects())))

    def usage(self) -> bytes:
        """CPU seconds and peak KiB as JSON. Null if the script had children, which the keeper must end."""
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            if not self._usage(-1)[2]:
                usage = self._usage(0)
                return b"[%de-6,%d]" % ((usage[0] + usage[1]) * 1e6, usage[2])
        return b"null"


class Run:
    """A script's `__main__`, and then how it ended."""

    def __init__(self, path: str, is_rehearsal: bool = False) -> None:
        self.is_rehearsal, self.has_stub = is_rehearsal, False
        self.clear_outcome()
        self.begin(path)

    def begin(self, path: str) -> None:
        self.path = path
        main = _modules["__main__"] = _Module("__main__")
        if "__mp_main__" in _modules:
            _modules["__mp_main__"] = main
        self._scope: Any = vars(main)
        loader = _modules["_frozen_importlib_external"].SourceFileLoader("__main__", path)
        self._scope.update(__file__=path, __cached__=None, __builtins__=builtins, __loader__=loader)
        if sys.version_info < (3, 14):
            main.__annotations__ = {}

    def clear_outcome(self) -> None:
        self.exit_code, self.cause, self.error, self.value, self.value_is_json = 0, b"none", b"", b"", b"false"

    def await_files(self, source: bytes, has_failed: bool = False) -> None:
        """While the script was compiled, the server has been writing its files."""
        if not has_failed and not self.is_rehearsal and not os.read(CONTROL, 1):
            # It found this cell out of date, and has given the script to another.
            os._exit(0)

    def complete(self, script: "Coroutine[Any, Any, Any]") -> None:
        import asyncio

        asyncio.run(script)

    def execute(self, source: bytes, wants_value: bool, prelude: bytes = b"", flags: int = _TOP_LEVEL_AWAIT) -> None:
        try:
            try:
                code = (
                    _compile_for_value(source, self.path)
                    if wants_value
                    else compile(source, self.path, "exec", flags, True)
                )
            finally:
                self.await_files(source)
            if prelude:
                exec(prelude, self._scope)
            if code.co_flags & _COROUTINE:
                self.complete(eval(code, self._scope))
            else:
                exec(code, self._scope)
            if wants_value and (value := self._scope.pop(_LAST_VALUE, None)) is not None:
                import _toolcell_outcome

                self.value, is_json = _toolcell_outcome.encode_value(value)
                self.value_is_json = b"true" if is_json else b"false"
        except SystemExit as request:
            if isinstance(request.code, int):
                self.exit_code = request.code & 0xFF
            elif request.code is not None:
                self.exit_code, self.error = 1, _encode(str(request.code))
                print(request.code, file=sys.stderr)
        except BaseException as error:
            import _toolcell_outcome

            self.await_files(source, has_failed=True)
            self.exit_code = 130 if isinstance(error, KeyboardInterrupt) else 1
            if isinstance(error, OutOfTime):
                self.error = _encode(_toolcell_outcome.where(error, self.path))
            else:
                self.cause = _toolcell_outcome.cause_of(error).encode()
                self.error = _encode(_toolcell_outcome.print_traceback(error, self.path))

    def leave_main(self) -> "dict[str, object]":
        """Hands over the last reference of ours to the script's globals."""
        _modules["__main__"] = _no_main
        if "__mp_main__" in _modules:
            _modules["__mp_main__"] = _no_main
        scope: dict[str, object] = self._scope
        self._scope = None
        return scope

    def report(self, usage: bytes) -> bytes:
        """A line of JSON, then the error and the value. With a `usage`, it says that the run is over."""
        fields = (self.cause, len(self.error), len(self.value), self.value_is_json, usage, self.error, self.value)
        return b'["%b",%d,%d,%b,%b]\n%b%b' % fields


_no_main = _Module("__main__")


def main() -> None:
    """The entry of an interpreter that was started for one run."""
    prepare()
    serve(None, sys.argv[3:])


def preload(names: "list[str]", skip: "type[Exception] | tuple[()]" = ()) -> None:
    for name in names:
        try:
            __import__(name)
        except skip:
            pass
        except Exception as error:
            sys.exit(f"cannot preload {name}: {type(error).__name__}: {error}")


def prepare() -> None:
    sys.stdout.reconfigure(line_buffering=True, newline="\n")  # type: ignore[union-attr]
    sys.stderr.reconfigure(newline="\n")  # type: ignore[union-attr]
    on_interrupt(_interrupt)


def on_interrupt(handler: "Callable[[int, FrameType | None], None]") -> None:
    # Windows has none, so there a script is killed with no warning.
    if hasattr(_signal, "SIGXCPU"):
        _signal.signal(_signal.SIGXCPU, handler)


def is_in_script(frame: "FrameType | None") -> bool:
    while frame and frame.f_code is not Run.execute.__code__:
        frame = frame.f_back
    return frame is not None


def _interrupt(number: int, frame: "FrameType | None") -> None:
    flush()
    if not is_in_script(frame):
        # The script has returned, and only its threads or its exit handlers are left.
        os._exit(1)
    raise OutOfTime


def set_up(private: bytes, import_path: "list[bytes]", environment: "list[tuple[bytes, bytes]]") -> "tuple[str, int]":
    """Returns the private folder, and the place on `sys.path` for the script's own."""
    for name, value in environment:
        os.environ[os.fsdecode(name)] = os.fsdecode(value)
    # The workspace follows the standard library, so that no file there can stand in for a part of it.
    place = 1 + max(index for index, path in enumerate(sys.path) if path.lower().endswith(("lib-dynload", "\\lib")))
    sys.path[place:place] = map(os.fsdecode, import_path)
    folder = os.fsdecode(private)
    sys.path.insert(0, f"{folder}/lib")
    sys.argv = [f"{folder}/script.py"]
    return folder, place + 1


def compile_stub(source: bytes) -> bytes:
    """No user's code has run yet, so the server can trust this and hand it to later cells."""
    compiled = marshal.dumps(compile(source, "hermes_tools.py", "exec", dont_inherit=True))
    return b"%d\n%b" % (len(compiled), compiled)


def run_once(run: Run, order: "Any", private: str, place: int) -> None:
    source, path, arguments, wants_value, wants_figures, compiled_stub, refuses_await, prelude = order
    if path:
        run.begin(os.fsdecode(path))
        sys.argv[0] = run.path
        sys.path.insert(place, os.path.dirname(run.path))
    if arguments:
        sys.argv += map(os.fsdecode, arguments)
    if compiled_stub:
        load_stub(marshal.loads(compiled_stub), private)
        run.has_stub = True
    process = os.getpid()
    run.execute(source, wants_value, prelude, 0 if refuses_await else _TOP_LEVEL_AWAIT)
    if os.getpid() != process:
        sys.exit(run.exit_code)
    if wants_figures and "matplotlib.pyplot" in _modules:
        import _toolcell_outcome

        _toolcell_outcome.save_figures(f"{private}/out")


def serve(shortcut: "Shortcut | None", names: "list[str]") -> "NoReturn":
    *setting, will_wait, expects_calls = receive()
    os.set_inheritable(CONTROL, False)
    private, place = set_up(*setting)
    preload(names)
    control = os.fstat(CONTROL)[1]
    if shortcut:
        _modules["_toolcell_channel"].adopt_environment()
        if will_wait:
            rehearse(shortcut, with_call=expects_calls)
        gc.freeze()
    run = Run(sys.argv[0])
    os.write(CONTROL, b"ready\n")

    order = receive()
    if not order:
        del run
        (shortcut.session if shortcut else __import__("_toolcell_session").Session)(private).serve()
    if len(order) == 1:
        say(compile_stub(order[0]))
        order = receive()
    run_once(run, order, private, place)
    is_finished = shortcut is not None and shortcut.finish(run)
    usage = shortcut.usage() if shortcut and is_finished and run.exit_code == 0 else b"null"
    try:
        # The script may have closed the socket, and opened a file of its own in its place.
        if os.fstat(CONTROL)[1] == control:
            say(run.report(usage))
            if usage != b"null":
                # Exiting would take the processor from the result on its way out.
                _signal.pause()
    except OSError:
        pass
    if is_finished:
        os._exit(run.exit_code)
    exit_code = run.exit_code
    del run
    sys.exit(exit_code)


def run_a_sample(shortcut: Shortcut) -> Run:
    """It prints."""
    gc.freeze()
    run = Run("rehearsal.py", is_rehearsal=True)
    run.execute(_REHEARSAL, wants_value=True)
    shortcut.finish(run)
    return run


def rehearse(shortcut: Shortcut, with_call: bool = False) -> None:
    """Goes through a run's motions, so that a real one finds its memory already mapped."""
    output, null = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 1)
    run = run_a_sample(shortcut)
    write(null, run.report(shortcut.usage()))
    os.dup2(output, 1)
    os.close(output)
    os.close(null)
    if with_call:
        call_a_sample(shortcut)


def call_a_sample(shortcut: Shortcut) -> None:
    """Until its run begins, the server answers any call with null."""
    load_stub(marshal.loads(shortcut.sample_stub), "")
    _modules.pop("hermes_tools").sample("a")


def load_stub(code: "CodeType", private: str) -> None:
    tools = _modules["hermes_tools"] = _Module("hermes_tools")
    tools.__file__ = f"{private}/lib/hermes_tools.py"
    exec(code, vars(tools))


def receive() -> "Any":
    """One message, and not a byte of the next."""
    missing = int.from_bytes(os.read(CONTROL, 4) or os._exit(0), "little")
    parts = []
    while missing:
        parts.append(os.read(CONTROL, min(missing, 1 << 20)) or os._exit(0))
        missing -= len(parts[-1])
    return marshal.loads(b"".join(parts))


def say(data: bytes) -> None:
    write(CONTROL, data)


def write(fd: int, data: bytes) -> None:
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


def _compile_for_value(source: bytes, path: str) -> "CodeType":
    """Compiles the script so that it stores its last expression's value."""
    import _ast

    # A large tree would set off collection after collection, and holds no garbage.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        tree: Any = compile(source, path, "exec", _TOP_LEVEL_AWAIT | _ONLY_AST, True)
    finally:
        if was_collecting:
            gc.enable()
    if tree.body and type(tree.body[-1]) is _ast.Expr:
        place = vars(tree.body[-1]).copy()
        expression = place.pop("value")
        tree.body[-1] = _ast.Assign([_ast.Name(_LAST_VALUE, _ast.Store(), **place)], expression, **place)
    try:
        code: CodeType = compile(tree, path, "exec", _TOP_LEVEL_AWAIT, True)
    except RecursionError:
        # A tree of objects may not nest as deeply as source can. The script runs, with no value.
        code = compile(source, path, "exec", _TOP_LEVEL_AWAIT, True)
    return code


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def flush_open_files() -> bool:
    """Whether a file is still open for writing. The collector may close one before its buffer."""
    files = [found for found in gc.get_objects() if type(found) in FILE_TYPES]
    is_any_open = False
    for file in files:
        try:
            is_any_open |= type(file) is _io.FileIO and file.writable()
            file.flush()
        except (OSError, ValueError):
            pass  # It is closed already, or will fail again when it is closed.
    return is_any_open


def flush() -> bool:
    flushed = True
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:
            if stream is not None:
                stream.flush()
        except Exception:
            flushed = flushed and getattr(stream, "closed", False)
    return flushed
