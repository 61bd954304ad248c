"""Finds tools that the description of `execute_code` had no room to explain."""

from __future__ import annotations

import inspect
import math
import re
import sys
from typing import Any


def _tools() -> dict[str, Any]:
    members = vars(sys.modules["hermes_tools"]).items()
    return {name: tool for name, tool in members if inspect.isfunction(tool) and hasattr(tool, "map")}


def _words(text: str) -> set[str]:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    return {word.removesuffix("s") for word in words}


def _signature(name: str, tool: Any) -> str:
    # The stub's annotations are text, and `...` stands for no default.
    return name + re.sub(r": '([^']*)'", r": \1", str(inspect.signature(tool))).replace("Ellipsis", "...")


def search(query: str, limit: int) -> list[dict[str, str]]:
    tools, wanted = _tools(), _words(query)
    named = {name: _words(name) & wanted for name in tools}
    told = {name: named[name] | _words(f"{tool.toolset} {tool.__doc__}") & wanted for name, tool in tools.items()}
    # A rare word says more than a common one, and a word in the name more than one in the text.
    weights = {
        word: math.log(1 + len(tools) / sum(word in words for words in told.values()))
        for word in set().union(*told.values())
    }

    def rank(name: str) -> tuple[bool, float, int]:
        return name != query, -sum(weights[word] for word in [*told[name], *named[name]]), len(name)

    found = sorted((name for name in tools if told[name] or not wanted), key=rank)[:limit]
    return [
        {"name": name, "signature": _signature(name, tools[name]), "description": inspect.getdoc(tools[name]) or ""}
        for name in found
    ]


def explain(tool: Any) -> str:
    tool = getattr(sys.modules["hermes_tools"], tool) if isinstance(tool, str) else tool
    return f"{_signature(tool.__name__, tool)}\n{inspect.getdoc(tool) or ''}".rstrip()
