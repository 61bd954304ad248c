"""Tool calls that the caller makes itself, with no script around them."""

from __future__ import annotations

import abc
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Generic, Literal, TypeVar

from toolcell._params import Path, params, several

_Reply = TypeVar("_Reply")


class Commands(abc.ABC, Generic[_Reply]):
    """`terminal` and `process` as methods. They must be granted, and raise `ToolError` as they do in a script."""

    @abc.abstractmethod
    def call(self, name: str, arguments: Mapping[str, Any] | None = None) -> Any:
        """Call a granted tool, through the same checks as a script's call."""

    def terminal(
        self,
        command: str,
        *,
        timeout: float | None = None,
        workdir: Path | None = None,
        background: bool = False,
        pty: bool = False,
        notify_on_complete: bool = False,
        watch_patterns: str | Iterable[str] = (),
    ) -> _Reply:
        """Run a shell command. It gives `output` and `exit_code`, or in the background a `session_id` for `process`."""
        return self._call_with(
            "terminal",
            command=command,
            timeout=timeout,
            workdir=None if workdir is None else os.fspath(workdir),
            background=background or None,
            pty=pty or None,
            notify_on_complete=notify_on_complete or None,
            watch_patterns=several(watch_patterns) or None,
        )

    def process(
        self,
        action: Literal["list", "poll", "log", "wait", "kill", "write", "submit", "close"],
        session_id: str | None = None,
        *,
        data: str | None = None,
        timeout: float | None = None,
        offset: int | None = None,
        limit: int | None = None,
    ) -> _Reply:
        """Look after a background process."""
        return self._call_with(
            "process", action=action, session_id=session_id, data=data, timeout=timeout, offset=offset, limit=limit
        )

    def _call_with(self, name: str, **given: object) -> _Reply:
        reply: _Reply = self.call(name, {key: value for key, value in given.items() if value is not None})
        return reply


def call_params(name: str, arguments: Mapping[str, Any] | None, session: str | None = None) -> bytes:
    return params(name=name, arguments=dict(arguments or {}), session=session)


def result_of_call(called: dict[str, Any]) -> Any:
    if called["discarded"]:
        warnings.warn(f"discarded {called['discarded']}; use a session or a workspace to keep files", stacklevel=3)
    return called["result"]
