"""A run's result in Hermes's shape."""

from __future__ import annotations

import re
from typing import Any

from agent.redact import redact_sensitive_text
from tools.ansi_strip import strip_ansi

from toolcell import RefusedError, Result, ToolcellError
from toolcell.hermes._hints import hint, in_hermess_words
from toolcell.hermes._kernels import Run
from toolcell.hermes._settings import ISOLATION_KEY, Settings
from tools import code_execution_tool

# Hermes's own figures. Of stderr it keeps only the head, and so loses the traceback.
_HEAD_BYTES, _TAIL_BYTES = 20_000, 30_000
_STDERR_HEAD, _STDERR_TAIL = 3_000, 7_000
_EXIT_CODES = {"timeout": -15, "interrupted": -1}


def reply(run: Run, settings: Settings) -> dict[str, Any]:
    result = run.result
    output, counts = _output(result)
    error = None
    if result.status == "timeout":
        error = f"Script timed out after {settings.timeout}s and was killed.{_fate_of_variables(result)}"
        output = f"{output}\n\n⏰ {error}" if output else f"⏰ {error}"
    elif result.status == "interrupted":
        output += f"\n[execution interrupted — user sent a new message]{_fate_of_variables(result)}"
    elif result.status == "error":
        stderr = _stderr(result)
        error = stderr or f"Script exited with code {result.exit_code}"
        output += f"\n--- stderr ---\n{stderr}" if stderr else ""
    # A script often catches the error and prints it, so its output is searched too.
    advice = hint(output, run.walls, settings) if run.walls else None
    return {
        "status": result.status,
        "output": output,
        "exit_code": _EXIT_CODES.get(result.status, result.exit_code),
        "tool_calls_made": result.tool_calls_made,
        "duration_seconds": round(result.duration_seconds, 2),
        **counts,
        **({"error": f"{error.rstrip()}\n{advice}" if advice else error} if error else {}),
        **({"hint": advice} if advice and not error else {}),
        "kernel": {
            "mode": "session",
            "reused": run.count > 1,
            "execution_count": run.count,
            "state_reset": run.was_reset,
        },
    }


def refusal(reason: str) -> dict[str, Any]:
    return {"status": "error", "error": reason, "tool_calls_made": 0, "duration_seconds": 0}


def failure(error: ToolcellError) -> dict[str, Any]:
    if not isinstance(error, RefusedError):
        return refusal(f"toolcell stopped while the script ran, and its variables are gone: {error}")
    reason = str(error).replace("`--isolation none`", f"`{ISOLATION_KEY}: none` in Hermes's config")
    return refusal(
        f"toolcell did not run the script: {reason}. If the working folder is the cause, `cd` to a project's folder "
        "in the terminal, or set terminal.cwd in Hermes's config. `toolcell hermes status` checks the rest."
    )


def _output(result: Result) -> tuple[str, dict[str, Any]]:
    parts, left_out = [result.output], result.truncated["output"] if result.truncated else 0
    if left_out:
        parts = re.split(rf"\n?\[… {left_out} bytes left out[^\n]*…\]\n?", result.output, maxsplit=1)
    kept = [part.encode(errors="replace") for part in parts]
    head = kept[0][:_HEAD_BYTES]
    tail = (kept[1] if len(kept) > 1 else kept[0][_HEAD_BYTES:])[-_TAIL_BYTES:]
    text, counts = code_execution_tool._assemble_stdout_result(head, tail, total_bytes=sum(map(len, kept)) + left_out)
    return _clean(text), counts


def _stderr(result: Result) -> str:
    """With what only toolcell knows: the limit that was hit, or a traceback that the script sent elsewhere."""
    text, written = result.stderr, set(result.stderr.splitlines())
    more = [line for line in (result.error or "").splitlines() if line not in written]
    if more and (result.error_kind != "exit" or result.variables != "kept"):
        text = "\n".join([*text.splitlines(), *more, ""])
    text = in_hermess_words(_clean(text))
    if (left_out := len(text) - _STDERR_HEAD - _STDERR_TAIL) > 0:
        return f"{text[:_STDERR_HEAD]}\n... [{left_out:,} characters omitted] ...\n{text[-_STDERR_TAIL:]}"
    return text


def _fate_of_variables(result: Result) -> str:
    notes = {"restored": " The variables are as they were before this script.", "lost": " The variables are gone."}
    return notes.get(result.variables or "", "")


def _clean(text: str) -> str:
    return str(redact_sensitive_text(strip_ansi(text), code_file=True))
