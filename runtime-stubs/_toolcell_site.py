"""`site` for an interpreter that is not yet confined: the probe and the template.

An editable install puts a project's folder on `sys.path`, and a cell may be able to write there.
So these interpreters start with `-S`, and load nothing from outside their own folders.
"""

from __future__ import annotations

import os
import site
import sys

_SYSTEM_FOLDERS = ["/etc", "/nix/store", "/usr/lib", "/usr/lib64", "/usr/share"]


class ForeignModuleError(ModuleNotFoundError):
    """The module is there, but only a cell may load it."""


class OwnModulesOnly:
    """Refuses, while it is entered, each module that is not the interpreter's own."""

    def __init__(self, user_site: str | None) -> None:
        self._folders = [*sys.path, *_SYSTEM_FOLDERS, *([user_site] if user_site else [])]
        self._real: dict[str, str] = {}
        # Every import passes through here, whichever finder found it.
        self._machinery = sys.modules["_frozen_importlib"]
        self._load = self._machinery._load_unlocked

    def __enter__(self) -> None:
        vars(self._machinery)["_load_unlocked"] = self._checked_load

    def __exit__(self, *error: object) -> None:
        vars(self._machinery)["_load_unlocked"] = self._load

    def owns(self, path: str) -> bool:
        # Asked each time, since `site` finds a virtual environment only part way through.
        for folder in [*self._folders, *site.getsitepackages()]:
            if folder not in self._real:
                self._real[folder] = os.path.realpath(folder) + os.sep
        return (os.path.realpath(path) + os.sep).startswith(tuple(self._real.values()))

    def _checked_load(self, spec: object) -> object:
        name, origin = vars(spec)["name"], vars(spec)["origin"]
        if origin and os.path.isabs(origin) and not self.owns(origin):
            raise ForeignModuleError(f"{name} is outside the interpreter's own folders", name=name)
        return self._load(spec)
