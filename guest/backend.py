"""Builds a wheel as maturin does, with the guest inside its binary."""

from __future__ import annotations

import importlib.util
import os
import runpy
import tempfile
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]
_GUEST = runpy.run_path(str(Path(__file__).with_name("build.py")))


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*maturin.get_requires_for_build_wheel(config_settings), *_GUEST["PINNED"]]


def build_wheel(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    installed = importlib.util.find_spec("componentize_py")
    with tempfile.TemporaryDirectory() as folder:
        guest = Path(folder, "guest.wasm.gz")
        _GUEST["build"](guest, Path(installed.origin).parent.parent if installed and installed.origin else None)
        os.environ.update(TOOLCELL_GUEST=str(guest), MATURIN_NO_MISSING_BUILD_BACKEND_WARNING="1")
        return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))
