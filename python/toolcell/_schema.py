"""A function's annotations as a JSON Schema, as notes for a model, and as the conversion of its arguments."""

from __future__ import annotations

import enum
import inspect
import math
import sys
from collections.abc import Callable, Container
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from toolcell._annotations import Mode, Rewriter, Scope, signature_of
from toolcell._notation import Notation, Schema, alternatives, name_of
from toolcell._values import with_bytes

_PROBLEMS_SHOWN = 5


class Signature:
    """What a function takes, less the parameters in `bound`, and what it returns."""

    def __init__(self, function: Callable[..., Any], bound: Container[str], scope: Scope) -> None:
        signature = signature_of(function)
        parameters = [
            found
            for found in signature.parameters.values()
            if found.name not in bound and found.kind is not found.VAR_POSITIONAL
        ]
        self.positional = [found for found in parameters if found.kind is found.POSITIONAL_ONLY]
        taken = _Types({found.name: found.annotation for found in parameters}, scope, "validation")
        returned = _Types({"return": signature.return_annotation}, scope, "serialization")
        self._adapters = taken.converted
        self._rest = next((found.name for found in parameters if found.kind is found.VAR_KEYWORD), "")

        notation = Notation()
        self.input_schema = _input_schema(parameters, taken, notation)
        self._take_bytes = {name for name in taken.converted if notation.has_bytes(taken.schemas[name], taken.named)}
        notes = []
        if self._rest in taken.converted:
            notes.append(f"Other arguments: {notation.write(taken.schemas[self._rest], taken.named)}.")
        result = notation.write(returned.schemas["return"], returned.named)
        # A bare `str` or `dict` says too little to be worth its line.
        if returned.converted or ("[" in result and "Any" not in result):
            notes.append(f"Returns {result}.")
        #: What a model needs to know, and the server would not show it from `input_schema`.
        self.notes = "\n".join(notes + notation.legend())

    @property
    def is_plain(self) -> bool:
        """Whether the broker's check against the schema is all that its arguments need."""
        return not self._adapters

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A call's JSON as the values that the annotations ask for."""
        converted, problems = dict(arguments), []
        for name, value in arguments.items():
            parameter = name if name in self.input_schema["properties"] else self._rest
            if parameter not in self._adapters:
                continue
            given = with_bytes(value, name) if parameter in self._take_bytes else value
            try:
                # A strict type would refuse a date as text, which is the only way that one can come.
                converted[name] = self._adapters[parameter].validate_python(given, strict=False)
            except ValidationError as error:
                problems += [
                    f"argument {'/'.join(map(str, (name, *found['loc'])))}: {found['msg']}" for found in error.errors()
                ]
        if problems:
            more = len(problems) - _PROBLEMS_SHOWN
            raise ValueError("; ".join(problems[:_PROBLEMS_SHOWN] + [f"and {more} more"] * (more > 0)))
        return converted


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def handle_invalid_for_json_schema(self, schema: object, error_info: str) -> Schema:
        return {}

    def emit_warning(self, kind: object, detail: str) -> None:
        """They are about defaults that JSON cannot hold, which a schema can do without."""

    def literal_schema(self, schema: Any) -> Schema:
        found = super().literal_schema(schema)
        # The server lists the choices of an `enum`, and not a `const`.
        return {**found, "enum": [found["const"]]} if "const" in found else found

    def bytes_schema(self, schema: object) -> Schema:
        encoded = {"properties": {"base64": {"type": "string"}}, "required": ["base64"], "additionalProperties": False}
        return {"type": ["string", "object"], "format": "binary", **encoded}


class _Types:
    """Several annotations, whose schemas refer to one set of named types."""

    def __init__(self, annotations: dict[str, Any], scope: Scope, mode: Mode) -> None:
        rewrite = Rewriter(mode)
        adapters: dict[str, TypeAdapter[Any]] = {}
        #: Those that are not plain JSON.
        self.converted: dict[str, TypeAdapter[Any]] = {}
        for name, annotation in annotations.items():
            rewritten, is_plain = rewrite(annotation, scope)
            adapters[name] = TypeAdapter(rewritten)
            if not is_plain:
                self.converted[name] = adapters[name]
        inputs = [(name, mode, adapter) for name, adapter in adapters.items()]
        schemas, shared = TypeAdapter.json_schemas(inputs, schema_generator=_Generator)
        self.schemas = {name: schema for (name, _), schema in schemas.items()}
        self.named: dict[str, Schema] = shared.get("$defs", {})


def _input_schema(parameters: list[inspect.Parameter], taken: _Types, notation: Notation) -> Schema:
    schema: Schema = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
    for parameter in parameters:
        full = taken.schemas[parameter.name]
        described = _for_broker(full, taken.named)
        if parameter.name in taken.converted:
            written = notation.write(full, taken.named)
            described["description"] = f"{written}. {full.get('description', '')}".rstrip()
        default = parameter.default.value if isinstance(parameter.default, enum.Enum) else parameter.default
        if parameter.kind is parameter.VAR_KEYWORD:
            schema["additionalProperties"] = described or True
            continue
        schema["properties"][parameter.name] = described
        if default is parameter.empty:
            schema["required"].append(parameter.name)
        elif _is_exact_in_json(default):
            described["default"] = default
    if taken.named:
        schema["$defs"] = {name: _for_broker(named, taken.named) for name, named in taken.named.items()}
    return schema


def _is_exact_in_json(value: object) -> bool:
    if type(value) is int:
        return abs(value) <= sys.maxsize
    return math.isfinite(value) if type(value) is float else value is None or type(value) in (str, bool)


def _for_broker(schema: Schema, named: dict[str, Schema]) -> Schema:
    """The same schema, in the form that gives the clearest signature and the clearest refusal."""
    schema = dict(schema)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = _for_broker(schema[key], named)
    if "properties" in schema:
        schema["properties"] = {name: _for_broker(field, named) for name, field in schema["properties"].items()}
    if "$ref" in schema and "type" in (target := named[name_of(schema)]):
        # The server follows no reference when it writes a signature.
        schema["type"] = target["type"]
    if not _has_reference(alternatives(schema)):
        return schema
    # A refusal by `anyOf` names no field. So the broker checks a lone type directly, and pydantic chooses among more.
    choices = [_for_broker(choice, named) for choice in alternatives(schema)]
    schema = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf", "discriminator")}
    if all(isinstance(choice.get("type"), str) for choice in choices):
        schema["type"] = list(dict.fromkeys(choice["type"] for choice in choices))
    not_null = [choice for choice in choices if choice.get("type") != "null"]
    return {**schema, "if": {"type": "null"}, "else": not_null[0]} if len(not_null) == 1 else schema


def _has_reference(part: object) -> bool:
    if isinstance(part, dict):
        return "$ref" in part or _has_reference(list(part.values()))
    return isinstance(part, list) and any(map(_has_reference, part))
