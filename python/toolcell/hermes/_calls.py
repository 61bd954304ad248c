"""Hermes's seven tools as a script sees them, and the way of a call to Hermes's dispatcher."""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from agent.thread_scoped_output import thread_scoped_silence
from tools.environments.base import touch_activity_if_due
from tools.thread_context import propagate_context_to_thread

from toolcell import Tool
from tools import interrupt

_current: ContextVar[Calls] = ContextVar("calls")
# Hermes's own stub accepts any value and leaves the judging to the tool, so the schemas name no types.
_ANY: dict[str, Any] = {}


def _tool(name: str, description: str, required: list[str], /, **defaults: Any) -> Tool:
    def call(**given: Any) -> Any:
        # Hermes's stub sends every parameter. Nothing else may pass, such as the terminal's `background`.
        arguments = {key: given.get(key, defaults.get(key)) for key in properties}
        return _parse(_current.get().dispatch(name, arguments))

    properties = {**dict.fromkeys(required, _ANY), **{key: {"default": value} for key, value in defaults.items()}}
    return Tool(call, name, description, {"type": "object", "properties": properties, "required": required})


TOOLS = [
    _tool("web_search", 'Returns {"data": {"web": [{"title", "url", "description"}]}}.', ["query"], limit=5),
    _tool(
        "web_extract",
        'Reads up to five pages as Markdown. Returns {"results": [{"url", "title", "content", "error"}]}.',
        ["urls"],
        char_limit=None,
    ),
    _tool(
        "read_file",
        'Returns {"content", "total_lines", "truncated"}, each line prefixed "N|". Reading the same lines of an '
        "unchanged file again returns no content.",
        ["path"],
        offset=1,
        limit=500,
    ),
    _tool("write_file", 'Replaces the file. Returns {"bytes_written"}.', ["path", "content"], cross_profile=False),
    _tool(
        "search_files",
        'Returns {"total_count"} with "matches" (path, line, content), or from five matches on with "matches_text". '
        'With target="files" the pattern is a glob, and it returns "files".',
        ["pattern"],
        target="content",
        path=".",
        file_glob=None,
        limit=50,
        offset=0,
        output_mode="content",
        context=0,
    ),
    _tool(
        "patch",
        'Replaces old_string in a file, or with mode="patch" applies a V4A patch. Returns {"success", "diff"}.',
        [],
        path=None,
        old_string=None,
        new_string=None,
        replace_all=False,
        mode="replace",
        patch=None,
        cross_profile=False,
    ),
    _tool(
        "terminal",
        'Runs a shell command and waits for it. Returns {"output", "exit_code"}.',
        ["command"],
        timeout=None,
        workdir=None,
    ),
]


def allowed_among(enabled: Iterable[str]) -> frozenset[str]:
    return frozenset(tool.name for tool in TOOLS).intersection(enabled)


class Calls:
    """One run's calls. It is made and entered on the handler's thread, where Hermes keeps approvals and interrupts."""

    def __init__(self, task_id: str | None) -> None:
        self._task_id = task_id
        self._as_handler = propagate_context_to_thread(propagate_context_to_thread)
        self._activity = dict.fromkeys(["start", "last_touch"], time.monotonic())
        # The lock guards `_as_handler` too, which only one thread at a time can be in.
        self._lock = threading.Lock()
        self._workers: set[int] = set()
        self._has_ended = False

    def __enter__(self) -> Calls:
        self._token = _current.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        """Interrupts the calls that are left, so that no command outlives its script."""
        _current.reset(self._token)
        with self._lock:
            self._has_ended = True
            for worker in self._workers:
                interrupt.set_interrupt(True, worker)

    def should_stop(self) -> bool:
        # Or a gateway would take a long script for a hung agent.
        touch_activity_if_due(self._activity, "execute_code running")
        return bool(interrupt.is_interrupted())

    def dispatch(self, name: str, arguments: dict[str, Any]) -> str:
        # Not at the top: it loads the plugins while it is being imported.
        import model_tools

        # What tools print would garble Hermes's display.
        with self._on_worker(model_tools.handle_function_call) as handle, thread_scoped_silence():
            return handle(name, arguments, task_id=self._task_id)

    @contextlib.contextmanager
    def _on_worker(self, function: Callable[..., str]) -> Iterator[Callable[..., str]]:
        """Gives a function the handler's approvals, without which it would ask nobody, and the run's interrupt."""
        worker = threading.get_ident()
        with self._lock:
            if self._has_ended:
                raise RuntimeError("the script has ended")
            wrapped = self._as_handler(function)
            self._workers.add(worker)
        try:
            yield wrapped
        finally:
            with self._lock:
                self._workers.remove(worker)
                interrupt.set_interrupt(False, worker)


def _parse(text: str) -> Any:
    """A search that was cut short has a hint after its JSON, and some tools encode their result twice."""
    try:
        value, end = json.JSONDecoder().raw_decode(text.strip())
    except ValueError:
        return text
    if rest := text.strip()[end:].strip():
        return {"hint": rest, **value} if isinstance(value, dict) else text
    return _parse(value) if isinstance(value, str) else value
