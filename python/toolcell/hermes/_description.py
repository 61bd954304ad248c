"""`execute_code` as the model is told of it."""

from __future__ import annotations

import functools
import json
import tempfile
from typing import Any

import tomllib

from toolcell import RefusedError, Sandbox, ToolcellError
from toolcell.hermes import TOOL, _local, _settings
from toolcell.hermes._calls import TOOLS, allowed_among
from toolcell.hermes._settings import PROFILE_KEY, Settings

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
_TEMPORARY_FILES = (
    "To pass a temporary file to or from a tool, make its path with `tempfile`, since the tools do not see the rest of "
    "the script's /tmp."
)


def rewrite(request: dict[str, Any]) -> None:
    """Edits a request in the layout of Chat Completions, Responses, Anthropic or Bedrock."""
    listed = request.get("tools") or (request.get("toolConfig") or {}).get("tools") or []
    specs = [tool.get("function") or tool.get("toolSpec") or tool for tool in listed]
    named = {spec.get("name", "").removeprefix(_PREFIX): spec for spec in specs}
    if (spec := named.get(TOOL)) is None:
        return
    try:
        spec["description"] = _describe(_settings.current(), _settings.backend(), allowed_among(named))
    except ToolcellError as error:
        spec["description"] = f"Runs a Python script in a sandbox, but will fail until the user mends this: {error}"
    if "inputSchema" in spec:
        spec["inputSchema"] = {"json": PARAMETERS}
    else:
        spec["input_schema" if "input_schema" in spec else "parameters"] = PARAMETERS


@functools.lru_cache(maxsize=16)
def _describe(settings: Settings, backend: str, allowed: frozenset[str]) -> str:
    """The sandbox's own account of its walls, limits and tools, around what differs in Hermes.

    It names no path that changes, since a provider's prompt cache starts with the tools.
    """
    summary, setting, *tools = _own_account(settings, backend, allowed).split("\n\n", 3)
    walls = setting.rpartition("are returned. ")[2]
    limits = walls[walls.rfind("Limits: ") :]
    folder = "the terminal's current folder" if settings.mode == "project" else "an empty folder of its own"
    if backend == "local":
        what, walls = f"{summary.partition('. ')[0]} in a sandbox", f"{walls} {_TEMPORARY_FILES}"
    elif backend == "ssh" and settings.isolation != "none":
        what = "Run a Python script in a sandbox on the terminal's SSH host"
        walls = f"{_walls_on_host(settings)} {limits} {_TEMPORARY_FILES}"
    else:
        what = f"Run a Python script in the terminal's {backend} environment"
        walls = f"It has the same files and network as the terminal. {limits}"
    text = (
        f"{what}. Use it to compute, to loop over tool calls, or to filter long results before you read them. You get "
        "back up to 50 KB of what it prints. Variables last from one call to the next, for as long as the folder "
        f"{'stays' if backend == 'local' else 'and the environment stay'} the same, and `reset` clears them.\n\n"
        f"It runs in {folder}. {walls}"
    )
    if not tools:
        return text
    example, outside = min(allowed), "They run outside the sandbox. " if walls.endswith(_TEMPORARY_FILES) else ""
    return (
        f"{text}\n\nIt can call these tools, up to {settings.max_tool_calls} times, after `from hermes_tools import "
        f"{example}` and so on. {outside}A tool that fails returns a dict whose `error` is set, "
        f"and a call past the limit raises. `{example}.map(list_of_argument_dicts)` makes many calls at once, and "
        "returns their results in order. `json_parse`, `shell_quote` and `retry` can be imported too.\n\n"
        f"{tools[-1]}"
    )


def _own_account(settings: Settings, backend: str, allowed: frozenset[str]) -> str:
    if backend == "local":
        text: str = _local.sandbox(settings).tool_definition(allow=allowed)["description"]
        return text.replace(settings.temporary, "$TMPDIR")
    # Asking the environment could make Hermes create it. So a local sandbox, which runs no script, is given the parts
    # of the profile that do not depend on the machine.
    profile = _read_profile(settings)
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
        for table, key in [("tools", "allow"), ("limits", "memory_mb")]:
            if key in profile.get(table, {}):
                print(f"{table}.{key} = {json.dumps(profile[table][key])}", file=file, flush=True)
        with Sandbox(TOOLS, profile=file.name, timeout=settings.timeout, isolation="none") as box:
            return str(box.tool_definition(allow=allowed)["description"])


def _walls_on_host(settings: Settings) -> str:
    profile = _read_profile(settings)
    files, hosts = profile.get("files", {}), profile.get("network", {}).get("allow")
    sentences = [
        f"Of the network it reaches only {', '.join(hosts)}." if hosts else "It has no network.",
        "The host's other files are closed to it.",
        *(f"It may also {verb} {path}." for verb in ("read", "write") for path in files.get(verb, ())),
    ]
    return " ".join(sentences)


def _read_profile(settings: Settings) -> dict[str, Any]:
    """Empty for a shipped one, which changes nothing that is described."""
    if not (settings.profile and settings.profile_changed):
        return {}
    try:
        with open(settings.profile, "rb") as file:
            return tomllib.load(file)
    except (OSError, ValueError) as error:
        raise RefusedError(f"{PROFILE_KEY} names {settings.profile}, which cannot be read: {error}") from None
