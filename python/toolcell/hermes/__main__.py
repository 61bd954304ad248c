"""`toolcell hermes enable|disable|status`."""

from __future__ import annotations

import importlib
import importlib.metadata
import json
import os
import sys
import tempfile
from pathlib import Path

from toolcell import ToolcellError
from toolcell.hermes import PLUGIN, TOOL, override

_TESTED_VERSION = "0.19.0"
_PROBE = "try:\n    open({path!r}).close()\nexcept OSError:\n    print('confined')"
# Hermes makes folders in it whenever it connects.
_PROBE_OF_HOST = "import glob, os\nif not glob.glob(os.path.expanduser('~/.hermes/*')):\n    print('confined')"


def main(arguments: list[str]) -> None:
    if arguments not in (["enable"], ["disable"], ["status"]):
        raise ToolcellError("name one action: enable, disable or status")
    action, config = arguments[0], _start_hermes()
    if action != "status":
        from toolcell.hermes._switch import switch

        if action == "enable":
            _check_entry_point()
        if switch(config, on=action == "enable"):
            print(f"{action.capitalize()}d toolcell in {config}. Restart any Hermes that is running.")
    if action == "disable":
        print(f"Hermes's own {TOOL} runs scripts, with no sandbox.")
    else:
        _prove(config)


def _start_hermes() -> Path:
    """Picks its active profile and loads its .env, as its own command does. Returns the path of its config."""
    try:
        version = importlib.metadata.version("hermes-agent")
    except importlib.metadata.PackageNotFoundError:
        raise ToolcellError(
            f"Hermes is not installed for {sys.executable}; install toolcell in Hermes's environment, "
            "and run the `toolcell` that is there"
        ) from None
    if version != _TESTED_VERSION:
        print(f"This is Hermes {version}, and toolcell is tested with {_TESTED_VERSION}.")
    importlib.import_module("hermes_cli.main")
    from hermes_cli.config import get_config_path

    return Path(get_config_path())


def _check_entry_point() -> None:
    known = [point for found in importlib.metadata.distributions(name="toolcell") for point in found.entry_points]
    if not any((point.group, point.name) == ("hermes_agent.plugins", PLUGIN) for point in known):
        raise ToolcellError(f"Hermes cannot find the plugin; run `{sys.executable} -m pip install toolcell`")


def _prove(config: Path) -> None:
    """Loads the plugins as Hermes does, and has its dispatcher run a script that tries to read beside its keys."""
    importlib.import_module("model_tools")
    if fault := override.fault():
        from utils import env_var_enabled

        fix = "unset HERMES_SAFE_MODE" if env_var_enabled("HERMES_SAFE_MODE") else "run `toolcell hermes enable`"
        raise ToolcellError(f"{TOOL} does not run in toolcell: {fault}; {fix}")
    from toolcell.hermes._calls import TOOLS
    from toolcell.hermes._settings import backend, current

    if (name := backend()) == "local":
        with tempfile.NamedTemporaryFile(dir=config.parent) as bait:
            _try(_PROBE.format(path=os.path.abspath(bait.name)))
        print(f"{TOOL} runs in toolcell: a script sent through Hermes could not read {config.parent}.")
    elif name == "ssh" and current().isolation != "none":
        _try(_PROBE_OF_HOST)
        print(f"{TOOL} runs in toolcell: a script sent through Hermes could not read ~/.hermes on the SSH host.")
    else:
        print(
            f"The plugin is loaded. terminal.backend is {name}, so scripts run there, and reach all that the terminal "
            "does. No script was tried."
        )
        return
    print("Where a session has these tools, its scripts can call them. They run in Hermes, outside the sandbox:")
    print("  " + ", ".join(tool.name for tool in TOOLS))


def _try(code: str) -> None:
    import model_tools

    text = model_tools.handle_function_call(TOOL, {"code": code}, task_id="toolcell-status", enabled_tools=[])
    reply = json.loads(text)
    if reply.get("output") != "confined\n" or "kernel" not in reply:
        raise ToolcellError(f"the plugin is loaded, but its test script failed: {reply.get('error', reply)}")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except ToolcellError as error:
        sys.exit(f"toolcell: {error}")
