"""The Hermes plugin, which runs its `execute_code` in toolcell. `docs/hermes.md` is the manual.

Hermes runs its own unconfined tool if this module fails to import, so all that can fail waits for `register`.
"""

from __future__ import annotations

from typing import Any

#: The plugin's name in Hermes's config, and that of the tool that it replaces.
PLUGIN, TOOL = "toolcell", "execute_code"


class Override:
    """Whether `execute_code` is ours, and if not, why."""

    def __init__(self) -> None:
        self.handler: object = None
        self.failure = "Hermes has not loaded the plugin"

    def fault(self) -> str | None:
        from tools.registry import registry

        if self.handler is None:
            return self.failure
        entry = registry.get_entry(TOOL)
        return None if entry and entry.handler is self.handler else f"another plugin has replaced {TOOL}"

    def refuse_unless_live(self, tool_name: str = "", **_: Any) -> dict[str, str] | None:
        if tool_name != TOOL:
            return None
        try:
            fault = self.fault()
        except Exception as error:
            # Hermes takes a hook that raises for one that agrees.
            fault = repr(error)
        if fault is None:
            return None
        return {
            "action": "block",
            "message": f"The script was not run, since toolcell would not have confined it: {fault}. "
            "The user can run `toolcell hermes enable` and restart Hermes.",
        }


override = Override()


def register(ctx: Any) -> None:
    # First, since a hook outlives a failure in what follows.
    ctx.register_hook("pre_tool_call", override.refuse_unless_live)
    override.handler = None
    try:
        from toolcell.hermes._plugin import install

        override.handler = install(ctx)
    except Exception as error:
        override.failure = f"the plugin failed to load ({type(error).__name__}: {error})"
        raise
