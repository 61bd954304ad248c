"""Small changes to YAML text that leave every other byte alone, which no round trip through a library does."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

import yaml


def put(text: str, path: Sequence[str], value: Any) -> str:
    """Sets a key, and makes the mappings that lead to it."""
    entries = _walk(text, path)
    key, node = entries[-1]
    for name in reversed(path[len(entries) - 1 :]):
        value = {name: value}
    if key is None and not _is_flow(node):
        newline = _newline(text)
        ending = newline if text and not text.endswith("\n") else ""
        return text + ending + _block(value, node.start_mark.column if node else 0, newline)
    if isinstance(node, yaml.MappingNode) and len(entries) <= len(path):
        return _insert(text, key, node, value)
    start, end = int(node.start_mark.index), int(node.end_mark.index)
    if start == end and isinstance(value, (dict, list)) and not _is_flow(entries[-2][1]):
        return _below(text, key, _block(value, key.start_mark.column + 2, _newline(text)))
    return text[:start] + " " * (start == end) + json.dumps(value) + text[end:]


def add(text: str, path: Sequence[str], item: str) -> str:
    """Puts an item in a list, unless it is there."""
    entries = _walk(text, path)
    key, node = entries[-1]
    if len(entries) <= len(path) or not isinstance(node, yaml.SequenceNode):
        return put(text, path, [item])
    return text if any(found.value == item for found in node.value) else _insert(text, key, node, [item])


def remove(text: str, path: Sequence[str], item: str | None = None) -> str:
    """Takes out a key, or an item of its list, and then the keys above it that are left with nothing."""
    entries = _walk(text, path)
    if len(entries) <= len(path):
        return text
    key, node = entries[-1]
    if item is None:
        return _prune(_cut(text, entries[-2][1], key, node), path[:-1])
    items = node.value if isinstance(node, yaml.SequenceNode) else []
    if found := next((found for found in items if found.value == item), None):
        return _prune(remove(_cut(text, node, found, found), path, item), path)
    return text


def _prune(text: str, path: Sequence[str]) -> str:
    entries = _walk(text, path)
    node = entries[-1][1]
    is_bare = path and len(entries) > len(path) and node.start_mark.index == node.end_mark.index
    return remove(text, path) if is_bare else text


def _walk(text: str, path: Sequence[str]) -> list[tuple[Any, Any]]:
    """The root, and then the key and the value of each step that exists."""
    entries: list[tuple[Any, Any]] = [(None, yaml.compose(text, yaml.SafeLoader))]
    for name in path:
        node = entries[-1][1]
        found = [entry for entry in node.value if entry[0].value == name] if isinstance(node, yaml.MappingNode) else []
        if not found:
            break
        entries.append(found[-1])
    return entries


def _insert(text: str, key: Any, node: Any, value: Any) -> str:
    """As the first of a collection, the one place that needs no search for where another ends."""
    if not _is_flow(node):
        return _below(text, key, _block(value, node.start_mark.column, _newline(text)))
    at = node.start_mark.index + 1
    return text[:at] + json.dumps(value)[1:-1] + ", " * bool(node.value) + text[at:]


def _cut(text: str, parent: Any, first: Any, last: Any) -> str:
    start, end = first.start_mark.index, last.end_mark.index
    if _is_flow(parent):
        before, after = text[:start], text[end:]
        if comma := re.match(r"\s*, ?", after):
            return before + after[comma.end() :]
        return re.sub(r",\s*\Z", "", before) + after
    line = text.rfind("\n", 0, start) + 1
    rest, _, below = text[end:].partition("\n")
    if not rest.strip():
        return text[:line] + below
    # A comment stays, on a line of its own.
    return text[:line] + text[line:start].replace("- ", "") + text[end:].lstrip(" ")


def _below(text: str, key: Any, lines: str) -> str:
    at = text.find("\n", key.end_mark.index) + 1
    return text[:at] + lines + text[at:] if at else text + _newline(text) + lines


def _block(value: Any, indent: int, newline: str) -> str:
    return "".join(" " * indent + line + newline for line in yaml.safe_dump(value).splitlines())


def _is_flow(node: Any) -> bool:
    return bool(getattr(node, "flow_style", False))


def _newline(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"
