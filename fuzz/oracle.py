"""Answers a fuzz target's questions about Python source, one line of JSON each."""

from __future__ import annotations

import ast
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock


def tools_in(stub: str, functions: list[str]) -> list[Any]:
    """Each function's tool name, and the argument names that it sends."""
    called = [ast.unparse(node.func) for node in ast.walk(ast.parse(stub)) if isinstance(node, ast.Call)]
    assert sorted(called) == ["_tools.explain_missing"] + ["_tools.tool"] * len(functions)

    def tool(name: str, *_: object) -> Callable[[Any], Any]:
        def describe(collect: Any) -> list[Any]:
            named = [
                found for found in inspect.signature(collect).parameters.values() if found.kind != found.VAR_KEYWORD
            ]
            return [name, list(collect(*named))]

        return describe

    sys.modules["_toolcell_tools"] = mock.Mock(tool=tool)
    scope: dict[str, Any] = {}
    exec(compile(stub.encode(), "hermes_tools.py", "exec"), scope)
    return [scope[function] for function in functions]


def ending_of(text: str, source: str) -> str:
    try:
        tree = ast.parse(text.removeprefix("\ufeff"))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return "invalid"
    if ast.dump(ast.parse(source.encode())) != ast.dump(tree):
        return "changed"
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr):
        return "none"
    is_print = (
        isinstance(last.value, ast.Call) and isinstance(last.value.func, ast.Name) and last.value.func.id == "print"
    )
    return "none" if is_print else "value"


for line in sys.stdin.buffer:
    question = json.loads(line)
    print(json.dumps(tools_in(**question) if "stub" in question else ending_of(**question)), flush=True)
