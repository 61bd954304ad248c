"""Describes a Python function as a tool."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Tool:
    """A function as a tool. What is not given is taken from its name, docstring and annotations."""

    function: Callable[..., Any]
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] = field(default_factory=dict)
    #: Each call waits for the sandbox's `approve`, and without one is refused.
    needs_approval: bool = False
    #: The profile can limit a toolset to the sessions of one source.
    toolset: str | None = None

    def __post_init__(self) -> None:
        inner = self.function
        while isinstance(inner, functools.partial):
            inner = inner.func
        self.name = self.name or getattr(inner, "__name__", "")
        if not callable(self.function) or self.name in ("", "<lambda>"):
            raise TypeError(
                f"{self.function!r} is not a named function; for another callable, pass Tool(function, name=…)"
            )
        self.description = self.description or inspect.getdoc(inner) or ""
        # What a partial has bound is the caller's choice, and not the script's to override.
        self._bound = self.function.keywords if isinstance(self.function, functools.partial) else {}
        self._positional: list[inspect.Parameter] = []
        self._convert: Callable[[dict[str, Any]], dict[str, Any]] | None = None
        self._notes = ""
        if not self.input_schema:
            # Only now, since pydantic is slow to import.
            from toolcell._schema import Signature

            signature = Signature(self.function, self._bound, getattr(inspect.unwrap(inner), "__globals__", {}))
            self.input_schema, self._notes = signature.input_schema, signature.notes
            self._positional = signature.positional
            self._convert = None if signature.is_plain else signature.convert
        self._is_direct = not (self._bound or self._positional or self._convert)

    def spec(self) -> dict[str, Any]:
        spec = {key: getattr(self, key) for key in ("name", "input_schema", "needs_approval", "toolset")}
        return {**spec, "description": "\n\n".join(filter(None, (self.description, self._notes)))}

    def __call__(self, arguments: dict[str, Any]) -> Any:
        if self._is_direct:
            return self.function(**arguments)
        if self._bound and (fixed := self._bound.keys() & arguments.keys()):
            raise TypeError(f"{self.name} takes no argument {fixed.pop()!r}")
        if self._convert:
            arguments = self._convert(arguments)
        if not self._positional:
            return self.function(**arguments)
        return self.function(*[arguments.pop(found.name, found.default) for found in self._positional], **arguments)
