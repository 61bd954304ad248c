"""`execute_code` as the model is told of it."""

from __future__ import annotations

import functools
from typing import Any

from toolcell import ToolcellError
from toolcell.hermes import TOOL, _kernels, _settings
from toolcell.hermes._calls import allowed_among
from toolcell.hermes._settings import Settings

PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "The Python script. Print what you want to see."},
        "reset": {"type": "boolean", "description": "Discard the variables of earlier scripts first."},
    },
    "required": ["code"],
}
# Hermes prefixes every tool's name for one kind of Anthropic account.
_PREFIX = "mcp__"


def rewrite(request: dict[str, Any]) -> None:
    """Edits a request in the layout of Chat Completions, Responses, Anthropic or Bedrock."""
    listed = request.get("tools") or (request.get("toolConfig") or {}).get("tools") or []
    specs = [tool.get("function") or tool.get("toolSpec") or tool for tool in listed]
    named = {spec.get("name", "").removeprefix(_PREFIX): spec for spec in specs}
    if (spec := named.get(TOOL)) is None:
        return
    try:
        spec["description"] = _describe(_settings.current(), allowed_among(named))
    except ToolcellError as error:
        spec["description"] = f"Runs a Python script in a sandbox, but will fail until the user mends this: {error}"
    if "inputSchema" in spec:
        spec["inputSchema"] = {"json": PARAMETERS}
    else:
        spec["input_schema" if "input_schema" in spec else "parameters"] = PARAMETERS


@functools.lru_cache(maxsize=16)
def _describe(settings: Settings, allowed: frozenset[str]) -> str:
    """The sandbox's own account of its walls, limits and tools, around what differs in Hermes.

    It names no path that changes, since a provider's prompt cache starts with the tools.
    """
    own = _kernels.sandbox(settings).tool_definition(allow=allowed)["description"]
    summary, setting, *tools = own.replace(settings.temporary, "$TMPDIR").split("\n\n", 3)
    walls = setting.rpartition("are returned. ")[2]
    folder = "the terminal's current folder" if settings.mode == "project" else "an empty folder of its own"
    text = (
        f"{summary.partition('. ')[0]} in a sandbox. Use it to compute, to loop over tool calls, or to "
        "filter long results before you read them. You get back up to 50 KB of what it prints. Variables last from "
        "one call to the next, for as long as the folder stays the same, and `reset` clears them.\n\n"
        f"It runs in {folder}. {walls} To pass a temporary file to or from a tool, make its path with `tempfile`, "
        "since the tools do not see the rest of the script's /tmp."
    )
    if not tools:
        return text
    example = min(allowed)
    return (
        f"{text}\n\nIt can call these tools, up to {settings.max_tool_calls} times, after `from hermes_tools import "
        f"{example}` and so on. They run outside the sandbox. A tool that fails returns a dict whose `error` is set, "
        f"and a call past the limit raises. `{example}.map(list_of_argument_dicts)` makes many calls at once, and "
        "returns their results in order. `json_parse`, `shell_quote` and `retry` can be imported too.\n\n"
        f"{tools[-1]}"
    )
