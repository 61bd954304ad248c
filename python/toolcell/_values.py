"""How values that JSON has no word for cross to and from a script.

Bytes are `{"base64": text}`, as in a request's `files`. Bare base64 could not be told from text.
"""

from __future__ import annotations

import base64
import dataclasses
import datetime
import enum
import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

_BYTES = (bytes, bytearray, memoryview)
_COLLECTIONS = (list, tuple, set, frozenset, deque)


def json_form(value: Any) -> Any:
    """A tool's result in JSON's types. Pydantic alone would read bytes as UTF-8, and write NaN as null."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, Mapping):
        return {json_form(key): json_form(item) for key, item in value.items()}
    if isinstance(value, _COLLECTIONS):
        return [json_form(item) for item in value]
    if isinstance(value, _BYTES):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, enum.Enum):
        return json_form(value.value)
    if isinstance(value, (datetime.datetime, datetime.time)):
        # Pydantic writes UTC as Z, which `fromisoformat` cannot read before Python 3.11.
        return value.isoformat()
    if serializer := getattr(type(value), "__pydantic_serializer__", None):
        fields = serializer.to_python(value, by_alias=True)
        return (
            json_form(fields) if _json_would_spoil(fields) else serializer.to_python(value, mode="json", by_alias=True)
        )
    if dataclasses.is_dataclass(type(value)):
        return {field.name: json_form(getattr(value, field.name)) for field in dataclasses.fields(value)}
    # Pydantic would drain an iterator, which may have no end.
    if not isinstance(value, Iterator):
        try:
            return to_jsonable_python(value)
        except PydanticSerializationError:
            pass
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _json_would_spoil(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_json_would_spoil, value.values()))
    if isinstance(value, _COLLECTIONS):
        return any(map(_json_would_spoil, value))
    return isinstance(value, _BYTES) or (isinstance(value, float) and not math.isfinite(value))


def with_bytes(value: Any, place: str) -> Any:
    """An argument with its bytes decoded. `place` names it in an error."""
    if isinstance(value, list):
        return [with_bytes(item, f"{place}/{index}") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if len(value) != 1 or not isinstance(value.get("base64"), str):
        return {key: with_bytes(item, f"{place}/{key}") for key, item in value.items()}
    try:
        return base64.b64decode(value["base64"], validate=True)
    except ValueError as error:
        raise ValueError(f"argument {place}: not valid base64: {error}") from None
