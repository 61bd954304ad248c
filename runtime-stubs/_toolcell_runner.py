"""Runs one script in a confined interpreter, as `python script.py` would.

A cold start pays for every import here, so all but the built-in modules are imported on demand.
"""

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
    from collections.abc import Callable
    from types import CodeType, FrameType, ModuleType
    from typing import Any, NoReturn

CONTROL = 63
_ONLY_AST = 0x400
_TOP_LEVEL_AWAIT = 0x2000
_COROUTINE = 0x80
_LAST_VALUE = "<last value>"
_Module = type(sys)

_REHEARSAL = b"""\
import json, os
def row(number, label="x"):
    return {"number": number, "label": f"{label}{number}"}
rows = [row(number) for number in range(2) if number >= 0]
for item in json.loads(json.dumps(rows)):
    print(item["label"], 1)
print(1)
"""


class _OutOfTime(KeyboardInterrupt):
    """Unwinds the script, past its `except Exception` clauses."""


class _Ending:
    """How a script ended, for the server."""

    exit_code = 0
    cause = "none"
    error = b""
    value = b""
    value_is_json = False


def main() -> None:
    """The entry of an interpreter that was started for one run."""
    names = sys.argv[3:]
    prepare()
    serve(None, names)


def preload(names: "list[str]", skip: "type[Exception] | tuple[()]" = ()) -> None:
    for name in names:
        try:
            __import__(name)
        except skip:
            pass
        except Exception as error:
            sys.exit(f"cannot preload {name}: {type(error).__name__}: {error}")


def prepare() -> None:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _signal.signal(_signal.SIGXCPU, _interrupt)


def _interrupt(number: int, frame: "FrameType | None") -> None:
    _flush()
    raise _OutOfTime


def serve(flush_c_streams: "Callable[[], object] | None", names: "list[str]") -> "NoReturn":
    """Runs one script. With `flush_c_streams`, the interpreter's slow shutdown can be skipped."""
    private, import_path, environment, will_wait = _receive()
    os.set_inheritable(CONTROL, False)
    os.environb.update(environment)
    private = os.fsdecode(private)
    # The workspace follows the standard library, so that no file there can stand in for a part of it.
    after_standard_library = 1 + max(index for index, path in enumerate(sys.path) if path.endswith("lib-dynload"))
    sys.path[after_standard_library:after_standard_library] = map(os.fsdecode, import_path)
    sys.path.insert(0, private)
    preload(names)
    script_file, stub_file = (
        os.open(f"{private}/{name}.py", os.O_WRONLY | os.O_CREAT, 0o600) for name in ("script", "hermes_tools")
    )
    control = os.fstat(CONTROL).st_ino
    process = os.getpid()
    if "_toolcell_channel" in sys.modules:
        sys.modules["_toolcell_channel"].adopt_environment(connect=will_wait)
    if will_wait:
        rehearse()
        _usage()
    if flush_c_streams:
        flush_c_streams()
        gc.freeze()
    _write(CONTROL, b"ready\n")

    order = _receive()
    if len(order) == 1:
        # No user's code has run yet, so the server can trust this and hand it to later cells.
        compiled = marshal.dumps(compile(order[0], "hermes_tools.py", "exec", dont_inherit=True))
        _write(CONTROL, b"%d\n%b" % (len(compiled), compiled))
        order = _receive()
    source, path, arguments, wants_value, stub, compiled_stub = order
    for file, content in ((script_file, source), (stub_file, stub)):
        _write(file, content)
        os.close(file)
    if compiled_stub:
        tools = sys.modules["hermes_tools"] = _Module("hermes_tools")
        tools.__file__ = f"{private}/hermes_tools.py"
        exec(marshal.loads(compiled_stub), vars(tools))
    path = os.fsdecode(path)
    sys.argv = [path, *map(os.fsdecode, arguments)]
    if not path.startswith(private):
        sys.path.insert(after_standard_library + 1, os.path.dirname(path))

    ending = _run(source, path, wants_value)

    if os.getpid() != process:
        sys.exit(ending.exit_code)
    if wants_value and "matplotlib.pyplot" in sys.modules:
        import _toolcell_outcome

        _toolcell_outcome.save_figures(f"{private}/out")
    is_finished = flush_c_streams is not None and _finish(flush_c_streams)
    usage = _usage() if is_finished and ending.exit_code == 0 else None
    try:
        # The script may have closed the socket, and opened a file of its own in its place.
        if os.fstat(CONTROL).st_ino == control:
            _write(CONTROL, _report(ending, usage))
            if usage:
                os.read(CONTROL, 1)
    except OSError:
        pass
    if is_finished:
        os._exit(ending.exit_code)
    sys.exit(ending.exit_code)


def rehearse() -> None:
    """Goes through a run's motions, so that a real one finds its memory already mapped."""
    output, null = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 1)
    ending = _run(_REHEARSAL, "rehearsal.py", wants_value=True)
    _release_script()
    _flush()
    _write(null, _report(ending, (0.0, 0)))
    os.dup2(output, 1)
    os.close(output)
    os.close(null)


def _receive() -> "Any":
    data = os.read(CONTROL, 16384)
    while len(data) < 4:
        data += os.read(CONTROL, 4) or os._exit(0)
    missing = int.from_bytes(data[:4], "little") + 4 - len(data)
    parts = [data[4:]]
    while missing:
        parts.append(os.read(CONTROL, min(missing, 1 << 20)) or os._exit(0))
        missing -= len(parts[-1])
    return marshal.loads(b"".join(parts))


def _write(fd: int, data: bytes) -> None:
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


def _new_main(path: str) -> "ModuleType":
    module = sys.modules["__main__"] = _Module("__main__")
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __cached__=None, __builtins__=builtins, __loader__=loader)
    if sys.version_info < (3, 14):
        module.__annotations__ = {}
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = module
    return module


def _compile(source: bytes, path: str, wants_value: bool) -> "CodeType":
    tree: Any = source
    if wants_value:
        import _ast

        tree = compile(source, path, "exec", _TOP_LEVEL_AWAIT | _ONLY_AST, True)
        last = tree.body[-1] if tree.body else None
        if type(last) is _ast.Expr:
            place = vars(last).copy()
            expression = place.pop("value")
            tree.body[-1] = _ast.Assign([_ast.Name(_LAST_VALUE, _ast.Store(), **place)], expression, **place)
    code: CodeType = compile(tree, path, "exec", _TOP_LEVEL_AWAIT, True)
    return code


def _run(source: bytes, path: str, wants_value: bool) -> _Ending:
    ending = _Ending()
    scope = vars(_new_main(path))
    try:
        code = _compile(source, path, wants_value)
        if code.co_flags & _COROUTINE:
            import asyncio

            asyncio.run(eval(code, scope))
        else:
            exec(code, scope)
        value = scope.pop(_LAST_VALUE, None)
        if value is not None:
            import _toolcell_outcome

            ending.value, ending.value_is_json = _toolcell_outcome.encode_value(value)
    except SystemExit as request:
        if isinstance(request.code, int):
            ending.exit_code = request.code & 0xFF
        elif request.code is not None:
            ending.exit_code, ending.error = 1, _encode(str(request.code))
            print(request.code, file=sys.stderr)
    except BaseException as error:
        import _toolcell_outcome

        ending.exit_code = 130 if isinstance(error, KeyboardInterrupt) else 1
        if isinstance(error, _OutOfTime):
            ending.error = _encode(_toolcell_outcome.where(error, path))
        else:
            ending.cause = _toolcell_outcome.cause_of(error)
            ending.error = _encode(_toolcell_outcome.print_traceback(error, path))
    return ending


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def _flush() -> bool:
    flushed = True
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
        except Exception:
            flushed = False
    return flushed


def _finish(flush_c_streams: "Callable[[], object]") -> bool:
    """Does the part of a shutdown that a script can notice. False if a full one is needed."""
    if _thread._count() and "threading" in sys.modules:
        sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    sys.modules["_toolcell_channel"].close_idle()
    # A daemon thread may still be using the script's globals.
    is_finished = _flush() and not _thread._count() and _release_script() and _flush()
    flush_c_streams()
    return is_finished


def _release_script() -> bool:
    """Finalises the script's objects, such as unclosed files. False if one that needs it is left."""
    sys.modules["__main__"] = _Module("__main__")
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = sys.modules["__main__"]
    gc.collect()
    # Everything older than the script is frozen, and so is not listed.
    return not any(hasattr(kind, "__del__") for kind in set(map(type, gc.get_objects())))


def _usage() -> "tuple[float, int] | None":
    """CPU seconds and peak KiB. None if the script had children, which only the keeper can end."""
    import resource

    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        if not resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss:
            usage = resource.getrusage(resource.RUSAGE_SELF)
            return usage.ru_utime + usage.ru_stime, usage.ru_maxrss
    return None


def _report(ending: _Ending, usage: "tuple[float, int] | None") -> bytes:
    """A line of JSON, then the error and the value. With `usage`, it says that the run is over."""
    return b'{"cause":"%b","error_bytes":%d,"value_bytes":%d,"value_is_json":%b,"usage":%b}\n%b%b' % (
        ending.cause.encode(),
        len(ending.error),
        len(ending.value),
        b"true" if ending.value_is_json else b"false",
        b"[%f,%d]" % usage if usage else b"null",
        ending.error,
        ending.value,
    )
