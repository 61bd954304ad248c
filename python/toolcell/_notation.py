"""Writes JSON Schemas as short, Python-like types for a model to read."""

from __future__ import annotations

from typing import Any

Schema = dict[str, Any]

_KINDS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_ISO = "is ISO 8601 text"
_FORMATS = {
    "date": ("date", _ISO),
    "date-time": ("datetime", _ISO),
    "time": ("time", _ISO),
    "duration": ("timedelta", _ISO),
    "uuid": ("UUID", "is text"),
    "binary": ("bytes", 'is {"base64": str}'),
}
_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}


def name_of(reference: Schema) -> str:
    return str(reference["$ref"]).rpartition("/")[2]


def alternatives(schema: Schema) -> list[Schema]:
    return [*schema.get("anyOf", ()), *schema.get("oneOf", ())]


class Notation:
    """Writes one tool's types. Each named type is spelled out once, in the legend."""

    def __init__(self) -> None:
        self._definitions: dict[str, str] = {}
        self._formats: set[str] = set()

    @classmethod
    def has_bytes(cls, schema: Schema, named: dict[str, Schema]) -> bool:
        notation = cls()
        notation.write(schema, named)
        return "binary" in notation._formats

    def write(self, schema: Schema, named: dict[str, Schema]) -> str:
        met: list[str] = []
        written = self._type(schema, named, met)
        # The list grows as definitions mention more.
        for name in met:
            definition = self._type(named[name], named, met)
            # Arguments are written first. A result may hold other fields under the same name.
            if self._definitions.setdefault(name, definition).replace("?:", ":") != definition.replace("?:", ":"):
                self._definitions[f"{name} in a result"] = definition
        return written

    def legend(self) -> list[str]:
        """Lines that explain the names in what has been written."""
        forms = [" ".join(form) for format, form in _FORMATS.items() if format in self._formats]
        note = f"In a result, {', '.join(forms)}. An argument may be that, or the Python object itself."
        return [f"{name} = {definition}" for name, definition in self._definitions.items()] + [note] * bool(forms)

    def _type(self, schema: Schema, named: dict[str, Schema], met: list[str]) -> str:
        def inner(part: object) -> str:
            return self._type(part, named, met) if isinstance(part, dict) else "Any"

        def field(name: str, part: Schema) -> str:
            mark = "" if name in schema.get("required", ()) else "?"
            note = f" ({' '.join(part['description'].split())})" if "description" in part else ""
            return f"{name!r}{mark}: {inner(part)}{note}"

        if "$ref" in schema:
            name = name_of(schema)
            if "enum" in named[name]:
                return inner(named[name])
            if name not in met:
                met.append(name)
            return name
        if choices := alternatives(schema):
            return " | ".join(dict.fromkeys(map(inner, choices)))
        if "enum" in schema:
            return " | ".join(map(repr, schema["enum"]))
        if schema.get("format") in _FORMATS:
            self._formats.add(schema["format"])
            return _FORMATS[schema["format"]][0]
        if "prefixItems" in schema:
            return f"[{', '.join(map(inner, schema['prefixItems']))}]"
        kind = str(schema.get("type"))
        if kind == "array":
            return f"list[{inner(schema.get('items'))}]"
        if kind == "object" and "properties" in schema:
            return f"{{{', '.join(field(*each) for each in schema['properties'].items())}}}"
        if kind == "object":
            values = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties"))
            return f"dict[str, {inner(values)}]"
        bounds = [f" {sign} {schema[key]}" for key, sign in _BOUNDS.items() if key in schema]
        return _KINDS.get(kind, "Any") + " and".join(bounds)
