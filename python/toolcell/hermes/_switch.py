"""Turns the plugin on and off in Hermes's config file."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import Any

import yaml

from toolcell import ToolcellError
from toolcell._platform import keep_owner
from toolcell.hermes import PLUGIN, _yaml_edit

_ENABLED, _DISABLED = ("plugins", "enabled"), ("plugins", "disabled")
_GRANT = ("plugins", "entries", PLUGIN, "allow_tool_override")
_BOM = "\ufeff"


def switch(path: Path, *, on: bool) -> bool:
    """Whether the file had to change."""
    try:
        old = path.read_bytes().decode() if path.exists() else ""
        body = old.removeprefix(_BOM)
        before = yaml.safe_load(body)
        edited = _enable(body) if on else _disable(body)
        if not _is_sound(before, edited, on=on):
            command = f"enable {PLUGIN} --allow-tool-override" if on else f"disable {PLUGIN}"
            raise ToolcellError(
                f"{path} cannot be edited without changing more than it should; "
                f"`hermes plugins {command}` does the same, but rewrites the file"
            )
        if edited != body:
            _replace(path.resolve(), _BOM * old.startswith(_BOM) + edited)
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise ToolcellError(f"{path} was left as it is: {error}") from None
    return edited != body


def _enable(text: str) -> str:
    text = _yaml_edit.add(_yaml_edit.remove(text, _DISABLED, PLUGIN), _ENABLED, PLUGIN)
    return _yaml_edit.put(text, _GRANT, True)


def _disable(text: str) -> str:
    return _yaml_edit.remove(_yaml_edit.remove(text, _GRANT), _ENABLED, PLUGIN)


def _is_sound(before: Any, edited: str, *, on: bool) -> bool:
    """Anchors, merges and the like can make an edit of the text mean something else."""
    try:
        old, new = _leaves(before), _leaves(yaml.safe_load(edited))
    except yaml.YAMLError:
        return False
    ours = [(_ENABLED, PLUGIN), (_GRANT, True)]

    def others(leaves: list[tuple[tuple[str, ...], Any]]) -> list[tuple[tuple[str, ...], Any]]:
        return [leaf for leaf in leaves if leaf[0] != _GRANT and leaf not in (*ours, (_DISABLED, PLUGIN))]

    return others(old) == others(new) and all((leaf in new) == on for leaf in ours)


def _leaves(value: Any, path: tuple[str, ...] = ()) -> list[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict):
        return [leaf for key, inner in value.items() for leaf in _leaves(inner, (*path, key))]
    if isinstance(value, list):
        return [leaf for inner in value for leaf in _leaves(inner, path)]
    return [] if value is None else [(path, value)]


def _replace(path: Path, text: str) -> None:
    """In one step, since a running Hermes may read it at any time."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        new = Path(folder, path.name)
        new.touch(0o600)
        new.write_bytes(text.encode())
        if path.exists():
            shutil.copymode(path, new)
            keep_owner(new, path.stat())
        new.replace(path)
