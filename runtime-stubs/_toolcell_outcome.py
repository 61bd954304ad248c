"""Describes how a script ended: its value, its figures, or its exception."""

from __future__ import annotations

import contextlib
import errno
import io
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import TracebackType

_MAX_VALUE_DEPTH = 100
_STARTS_A_PROCESS = {"fork", "forkpty", "fork_exec", "_fork_exec", "posix_spawn", "posix_spawnp"}
_CAUSES = {errno.ENOMEM: "memory", errno.EFBIG: "file_size", errno.ENOSPC: "scratch", errno.EMFILE: "open_files"}


def encode_value(value: object) -> tuple[bytes, bool]:
    """The value as JSON if that loses nothing, else its `repr`, and whether it is JSON."""
    import json

    if type(value) is str and value:
        # As plain text, so that a long one can lose its middle and still be that text.
        return value.encode("utf-8", "backslashreplace"), False
    try:
        with _any_number_of_digits():
            encoded = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
        if _keeps_its_shape(value, _MAX_VALUE_DEPTH):
            return encoded, True
    except (TypeError, ValueError, RecursionError):
        pass
    try:
        with _any_number_of_digits(), _whole_columns():
            text = repr(value)
    except Exception as error:
        text = f"<{type(value).__name__} whose repr raised {type(error).__name__}>"
    return text.encode("utf-8", "backslashreplace"), False


@contextlib.contextmanager
def _any_number_of_digits() -> Iterator[None]:
    set_limit = getattr(sys, "set_int_max_str_digits", int)
    limit = getattr(sys, "get_int_max_str_digits", int)()
    set_limit(0)
    try:
        yield
    finally:
        set_limit(limit)


def _whole_columns() -> contextlib.AbstractContextManager[object]:
    """pandas fits a table to an 80-column terminal by leaving columns out, unless the script has told it otherwise."""
    pandas = sys.modules.get("pandas")
    if not hasattr(pandas, "option_context") or not pandas or pandas.get_option("display.max_columns") != 0:
        return contextlib.nullcontext()
    options: contextlib.AbstractContextManager[object] = pandas.option_context(
        "display.max_columns", 50, "display.expand_frame_repr", False
    )
    return options


def _keeps_its_shape(value: object, depth: int) -> bool:
    """JSON would turn a key that is not a string into one, and readers refuse deep nesting."""
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            return False
        value = list(value.values())
    if not isinstance(value, (list, tuple)):
        return True
    return depth > 0 and all(
        _keeps_its_shape(item, depth - 1) for item in value if isinstance(item, (dict, list, tuple))
    )


def save_figures(folder: str, replace: bool = False) -> None:
    """With `replace`, as in a session, each figure is returned once, and the next run starts a new one."""
    pyplot = sys.modules["matplotlib.pyplot"]
    for number in pyplot.get_fignums():
        try:
            with open(f"{folder}/figure-{number}.png", "wb" if replace else "xb") as file:
                pyplot.figure(number).savefig(file, format="png")
        except Exception as error:
            print(f"figure {number} could not be saved: {error}", file=sys.stderr)
    if replace:
        pyplot.close("all")


def cause_of(error: BaseException) -> str:
    """The limit that the exception points to, if any."""
    if isinstance(error, MemoryError):
        return "memory"
    if isinstance(error, RuntimeError) and error.args == ("can't start new thread",):
        return "tasks"
    if isinstance(error, BlockingIOError):
        *_, last = _steps(error.__traceback__)
        return "tasks" if _STARTS_A_PROCESS.intersection(last.tb_frame.f_code.co_names) else "exception"
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return _CAUSES.get(error.errno, "exception")
    tools = sys.modules.get("_toolcell_tools")
    if tools and isinstance(error, tools.ToolError):
        return {"budget": "tool_calls", "size": "message_size"}.get(error.reason, "exception")
    return "exception"


def print_traceback(error: BaseException, script: str) -> str:
    """Prints the traceback as the interpreter would, less toolcell's frames, and returns it."""
    _hide_our_frames(error, script)
    stderr, sys.stderr = sys.stderr, io.StringIO()
    try:
        sys.__excepthook__(type(error), error, error.__traceback__)
        text: str = sys.stderr.getvalue()
    finally:
        sys.stderr = stderr
    # If the script broke its hook or its stderr, the result still has the text.
    with contextlib.suppress(Exception):
        if sys.excepthook is not sys.__excepthook__:
            sys.excepthook(type(error), error, error.__traceback__)
            return text
    with contextlib.suppress(Exception):
        stderr.write(text)
    return text


def where(error: BaseException, script: str) -> str:
    """The stack at which the script was stopped."""
    import traceback

    _hide_our_frames(error, script)
    return "".join(traceback.format_tb(error.__traceback__))


def _steps(step: TracebackType | None) -> Iterator[TracebackType]:
    while step:
        yield step
        step = step.tb_next


def _hide_our_frames(error: BaseException, script: str) -> None:
    steps = list(_steps(error.__traceback__))
    # What precedes the script's first frame is the runner, and asyncio after a top-level await.
    error.__traceback__ = next((step for step in steps if step.tb_frame.f_code.co_filename == script), None)
    waiting, seen = [error], set()
    while waiting:
        linked = waiting.pop()
        if id(linked) in seen:
            continue
        seen.add(id(linked))
        following = None
        for step in reversed(list(_steps(linked.__traceback__))):
            if not str(step.tb_frame.f_globals.get("__name__")).startswith(("_toolcell_", "hermes_tools")):
                step.tb_next, following = following, step
        linked.__traceback__ = following
        members = getattr(linked, "exceptions", ())
        related = (linked.__cause__, linked.__context__, *(members if isinstance(members, tuple) else ()))
        waiting += [other for other in related if isinstance(other, BaseException)]
