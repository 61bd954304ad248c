"""What Hermes calls: the handler of `execute_code`, and the hooks around it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any

from tools.registry import registry

from toolcell import ToolcellError
from toolcell.hermes import TOOL, _description, _remote, _results, _settings
from toolcell.hermes._calls import Calls, allowed_among
from toolcell.hermes._kernels import Kernels, Place
from toolcell.hermes._local import Local

# Importing the stock tool registers it. Were that to happen later, it would silently replace ours.
from tools import approval, code_execution_tool, interrupt, terminal_tool  # noqa: F401

_kernels, _local = Kernels(), Local()


def install(ctx: Any) -> Callable[..., str]:
    """Replaces the stock tool, and returns the handler that took its place."""
    stock = registry.get_entry(TOOL)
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


def execute_code(
    args: dict[str, Any],
    *,
    task_id: str | None = None,
    session_id: str | None = None,
    enabled_tools: Iterable[str] | None = None,
    **_: Any,
) -> str:
    code, allowed = args.get("code") or "", allowed_among(enabled_tools or ())
    try:
        reply = _run(code, args.get("reset") is True, session_id or task_id or "", task_id, allowed)
    except ToolcellError as error:
        reply = _results.failure(error)
    return json.dumps(reply, ensure_ascii=False)


def _run(code: str, reset: bool, conversation: str, task_id: str | None, allowed: frozenset[str]) -> dict[str, Any]:
    if not isinstance(code, str) or not (code.strip() or reset):
        return {"error": "No code provided."}
    backend = _settings.backend()
    # Hermes asks no approval for a container, unless the host's folders are mounted in it.
    has_host_access = backend == "docker" and terminal_tool._docker_has_host_access(terminal_tool._get_env_config())
    verdict = approval.check_execute_code_guard(code, backend, has_host_access=has_host_access)
    if not verdict.get("approved"):
        return _results.refusal(verdict.get("message") or "The script was not approved.")
    if verdict.get("user_approved"):
        # Answering the prompt may itself have set the flag.
        interrupt.clear_current_thread_interrupt()
    settings = _settings.current()
    place: Place = _local if backend == "local" else _remote.held_for(task_id, backend)
    folder = place.folder(settings, task_id)
    with _kernels.use(conversation, settings, folder, allowed) as kernel, Calls(task_id) as calls:

        def should_stop() -> bool:
            place.keep_awake()
            return calls.should_stop()

        run = kernel.execute(code, settings, place, should_stop, reset=reset)
    return _results.reply(run, settings)


def _describe_truthfully(request: dict[str, Any], **_: Any) -> dict[str, Any]:
    """Hermes puts its own description back over the one that a plugin registers."""
    _description.rewrite(request)
    return {"request": request}


def _end_conversation(session_id: str | None = None, **_: Any) -> None:
    if session_id:
        _kernels.end(session_id)
