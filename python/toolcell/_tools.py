"""Describes a Python function as a tool."""

from __future__ import annotations

import collections.abc
import functools
import inspect
import math
import sys
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_SIMPLE_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_SEQUENCES = (list, collections.abc.Sequence, collections.abc.Iterable, collections.abc.Collection)
_MAPPINGS = (dict, collections.abc.Mapping)
_UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))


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
        self._positional: list[inspect.Parameter] = []
        # What a partial has bound is the caller's choice, and not the script's to override.
        bound = self._bound = self.function.keywords if isinstance(self.function, functools.partial) else {}
        if not self.input_schema:
            parameters = [
                found for found in inspect.signature(self.function).parameters.values() if found.name not in bound
            ]
            self.input_schema = _object_schema(parameters, getattr(inspect.unwrap(inner), "__globals__", {}))
            self._positional = [found for found in parameters if found.kind is found.POSITIONAL_ONLY]

    def spec(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("name", "description", "input_schema", "needs_approval", "toolset")}

    def __call__(self, arguments: dict[str, Any]) -> Any:
        if self._bound and (fixed := self._bound.keys() & arguments.keys()):
            raise TypeError(f"{self.name} takes no argument {fixed.pop()!r}")
        if not self._positional:
            return self.function(**arguments)
        return self.function(*[arguments.pop(found.name, found.default) for found in self._positional], **arguments)


def _object_schema(parameters: list[inspect.Parameter], scope: dict[str, Any]) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
    for parameter in parameters:
        described = _schema(_resolve(parameter.annotation, scope))
        default = parameter.default
        if parameter.kind is parameter.VAR_KEYWORD:
            schema["additionalProperties"] = described or True
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            schema["properties"][parameter.name] = described
            if default is parameter.empty:
                schema["required"].append(parameter.name)
            elif _is_exact_in_json(default):
                described["default"] = default
    return schema


def _is_exact_in_json(value: object) -> bool:
    if type(value) is int:
        return abs(value) <= sys.maxsize
    return math.isfinite(value) if type(value) is float else type(value) in _SIMPLE_TYPES


def _resolve(annotation: Any, scope: dict[str, Any]) -> Any:
    """One at a time, so that a name which exists only for a type checker spoils no other."""
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)["it"]
    except (NameError, TypeError, AttributeError, SyntaxError):
        return Any


def _schema(annotation: Any) -> dict[str, Any]:
    """A type that JSON has no word for admits any value."""
    origin, members = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is typing.Annotated:
        notes = [note for note in members[1:] if isinstance(note, str)]
        return {**_schema(members[0]), **({"description": " ".join(notes)} if notes else {})}
    if origin is typing.Literal and all(map(_is_exact_in_json, members)):
        kinds = {_SIMPLE_TYPES[type(member)] for member in members}
        return {**({"type": kinds.pop()} if len(kinds) == 1 else {}), "enum": list(members)}
    if origin in _UNIONS:
        schemas = [_schema(member) for member in members]
        return {"anyOf": schemas} if all(schemas) else {}
    if origin in _SEQUENCES:
        return {"type": "array", **({"items": _schema(members[0])} if members else {})}
    if origin in _MAPPINGS:
        return {"type": "object", **({"additionalProperties": _schema(members[1])} if members else {})}
    return next(({"type": name} for kind, name in _SIMPLE_TYPES.items() if origin is kind), {})
