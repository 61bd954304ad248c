"""What Hermes calls: the handler of `execute_code`, and the hooks around it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from tools.registry import registry

from toolcell import ToolcellError
from toolcell.hermes import TOOL, _description, _results, _settings
from toolcell.hermes._calls import Calls, allowed_among
from toolcell.hermes._kernels import Kernels

# Importing the stock tool registers it. Were that to happen later, it would silently replace ours.
from tools import approval, code_execution_tool, interrupt, terminal_tool

_kernels = Kernels()
_allowed_remotely: ContextVar[frozenset[str] | None] = ContextVar("allowed_remotely", default=None)


def install(ctx: Any) -> Callable[..., str]:
    """Replaces the stock tool, and returns the handler that took its place."""
    stock = registry.get_entry(TOOL)
    ctx.register_hook("pre_tool_call", _hold_remote_script_to_its_tools)
    ctx.register_tool(
        name=TOOL,
        toolset=stock.toolset,
        schema={**stock.schema, "parameters": _description.PARAMETERS},
        handler=execute_code,
        emoji=stock.emoji,
        override=True,
    )
    # Hermes turns a plugin's toolsets on by default, even where the user has turned this one off.
    ctx._manager._plugin_tool_names.discard(TOOL)
    ctx.register_middleware("llm_request", _describe_truthfully)
    ctx.register_hook("on_session_finalize", _end_conversation)
    return execute_code


def backend() -> str:
    # Hermes's own way to it, less the rest of the terminal's settings, which are slow to gather.
    terminal_tool._ensure_terminal_env_bridged()
    return os.environ.get("TERMINAL_ENV", "local")


def execute_code(
    args: dict[str, Any],
    *,
    task_id: str | None = None,
    session_id: str | None = None,
    enabled_tools: Iterable[str] | None = None,
    **_: Any,
) -> str:
    code, allowed = args.get("code") or "", allowed_among(enabled_tools or ())
    if backend() != "local":
        return _run_remotely(code, task_id, allowed)
    try:
        reply = _run(code, args.get("reset") is True, session_id or task_id or "", task_id, allowed)
    except ToolcellError as error:
        reply = _results.failure(error)
    return json.dumps(reply, ensure_ascii=False)


def _run(code: str, reset: bool, conversation: str, task_id: str | None, allowed: frozenset[str]) -> dict[str, Any]:
    if not isinstance(code, str) or not (code.strip() or reset):
        return {"error": "No code provided."}
    verdict = approval.check_execute_code_guard(code, "local")
    if not verdict.get("approved"):
        return _results.refusal(verdict.get("message") or "The script was not approved.")
    if verdict.get("user_approved"):
        # Answering the prompt may itself have set the flag.
        interrupt.clear_current_thread_interrupt()
    settings = _settings.current()
    folder = _settings.working_folder(settings, task_id)
    with _kernels.use(conversation, settings, folder, allowed) as kernel, Calls(task_id) as calls:
        run = kernel.execute(code, settings, calls.should_stop, reset=reset)
    return _results.reply(run, settings)


def _run_remotely(code: str, task_id: str | None, allowed: frozenset[str]) -> str:
    token = _allowed_remotely.set(allowed)
    try:
        return str(code_execution_tool.execute_code(code, task_id=task_id, enabled_tools=sorted(allowed)))
    finally:
        _allowed_remotely.reset(token)


def _hold_remote_script_to_its_tools(tool_name: str = "", **_: Any) -> dict[str, str] | None:
    """Hermes's own path takes an empty list of tools to mean all of them."""
    allowed = _allowed_remotely.get()
    if allowed is None or tool_name in allowed:
        return None
    return {"action": "block", "message": f"{tool_name} is not enabled in this session."}


def _describe_truthfully(request: dict[str, Any], **_: Any) -> dict[str, Any] | None:
    """Hermes puts its own description back over the one that a plugin registers."""
    if backend() != "local":
        return None
    _description.rewrite(request)
    return {"request": request}


def _end_conversation(session_id: str | None = None, **_: Any) -> None:
    if session_id:
        _kernels.end(session_id)
