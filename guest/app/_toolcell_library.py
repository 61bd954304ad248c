"""Keeps the standard library and the time zones in the guest's memory, compiled. Unread pages cost nothing."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import io
import marshal
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from types import CodeType, ModuleType

_ROOT = "/python"
#: They need a screen, or only install things.
_LEFT_OUT = {"__pycache__", "ensurepip", "idlelib", "site-packages", "tkinter", "turtledemo", "venv"}


class Library:
    def __init__(self) -> None:
        #: Each module's path, its code, and its compressed source.
        self._modules: dict[str, tuple[str, bytes, bytes]] = {}
        for path, source in _files(_ROOT):
            if path.endswith(".py"):
                name = path[len(_ROOT) + 1 : -3].removesuffix("/__init__").replace("/", ".")
                code = compile(source, path, "exec", dont_inherit=True)
                self._modules[name] = path, marshal.dumps(code), zlib.compress(source)

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)
        for name, module in sys.modules.items():
            if name in self._modules and module.__spec__ and module.__spec__.origin != "frozen":
                module.__loader__ = module.__spec__.loader = self  # type: ignore[assignment]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._modules:
            return None
        file = self._modules[name][0]
        inner = [os.path.dirname(file)] if file.endswith("/__init__.py") else None
        return importlib.util.spec_from_file_location(name, file, loader=self, submodule_search_locations=inner)  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(self.get_code(module.__name__), vars(module))

    def get_code(self, name: str) -> CodeType:
        code: CodeType = marshal.loads(self._modules[name][1])
        return code

    def get_source(self, name: str) -> str:
        if name not in self._modules:
            raise ImportError(name)
        return importlib.util.decode_source(zlib.decompress(self._modules[name][2]))


def install_zones(folder: str) -> None:
    import zoneinfo
    import zoneinfo._common

    zones = {path[len(folder) + 1 :]: content for path, content in _files(folder) if content.startswith(b"TZif")}

    def load(key: str) -> io.BytesIO:
        if key not in zones:
            raise zoneinfo.ZoneInfoNotFoundError(f"No time zone found with key {key}")
        return io.BytesIO(zones[key])

    vars(zoneinfo._common)["load_tzdata"] = load
    vars(zoneinfo)["available_timezones"] = lambda: set(zones) - {"posixrules"}
    zoneinfo.reset_tzpath([])


def _files(top: str) -> Iterator[tuple[str, bytes]]:
    for folder, inner, names in os.walk(top):
        inner[:] = sorted(set(inner) - _LEFT_OUT)
        for name in sorted(names):
            with open(f"{folder}/{name}", "rb") as file:
                yield f"{folder}/{name}", file.read()
