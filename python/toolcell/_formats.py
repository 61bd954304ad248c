"""Puts the server's description of `execute_code` in the shape that a model's API takes."""

from __future__ import annotations

from typing import Any, Literal, get_args

Format = Literal["anthropic", "openai", "openai-responses"]


def in_format(format: Format, described: dict[str, Any]) -> dict[str, Any]:
    named = {"name": described["name"], "description": described["description"]}
    schema = described["input_schema"]
    if format == "anthropic":
        return {**named, "input_schema": schema}
    if format == "openai":
        return {"type": "function", "function": {**named, "parameters": schema}}
    if format == "openai-responses":
        # Strict is this API's default, and admits no optional argument.
        return {"type": "function", **named, "parameters": schema, "strict": False}
    raise ValueError(f"format must be one of {', '.join(map(repr, get_args(Format)))}, not {format!r}")
