"""What a run gives back."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Literal


@dataclass
class Result:
    """A run's result. `docs/reference.md` describes each field."""

    status: Literal["success", "error", "timeout", "interrupted"]
    output: str
    stderr: str
    value: Any
    error: str | None
    error_kind: Literal["exception", "exit", "signal", "timeout", "memory", "limit", "interrupted", "internal"] | None
    exit_code: int
    tool_calls_made: int
    tool_calls_failed: int
    duration_seconds: float
    cpu_seconds: float
    peak_memory_mb: int
    truncated: dict[str, Any] | None
    artifacts: list[dict[str, str]]
    discarded: list[str]
    isolation: str
    transport: str
    trace_id: str
    variables: Literal["kept", "restored", "lost"] | None = None

    def for_model(self, limit: int = 50_000) -> str:
        """The text to send back to a model, in at most `limit` characters.

        Long parts lose their middles, so that no one of them crowds out another.
        """
        stderr = self.stderr
        if self.error and (traceback := self._traceback_in_both()):
            stderr = "".join(stderr.rsplit(traceback, 1))
        parts = {
            "": self.output,
            "value": "" if self.value is None else _as_text(self.value),
            "stderr": stderr,
            "artifacts": ", ".join(artifact["name"] for artifact in self.artifacts),
            "discarded, since the workspace does not last": ", ".join(self.discarded),
            self.status: self.error or "",
        }
        sections = [f"[{label}]\n{text}" if label else text for label, text in parts.items() if text.strip()]
        sections = [section.rstrip("\n") for section in sections] or ["[no output]"]
        room = limit - (len(sections) - 1)
        shortest_first = sorted(range(len(sections)), key=lambda index: len(sections[index]))
        for done, index in enumerate(shortest_first):
            sections[index] = _shorten(sections[index], room // (len(sections) - done))
            room -= len(sections[index])
        return "\n".join(sections)[:limit]

    def _traceback_in_both(self) -> str:
        """`error` is the traceback, or a line about a limit and then the traceback. A session may add a line."""
        error = self.error or ""
        if self.variables in ("restored", "lost"):
            error = error.rpartition("\n")[0]
        return next((text for text in (error, error.partition("\n")[2]) if text and text in self.stderr), "")


def result_of(fields: dict[str, Any]) -> Result:
    result = Result.__new__(Result)
    result.__dict__ = fields
    return result


def _as_text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except ValueError:
        return "an integer with too many digits to show"


def _shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    marker = "\n[… {} characters left out …]\n"
    kept = max(limit - len(marker.format(len(text))), 0)
    head = kept * 2 // 5
    return text[:head] + marker.format(len(text) - kept) + text[len(text) - (kept - head) :]
