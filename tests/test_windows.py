"""`test_platform.py` under wine, with the Windows build and a Windows CPython. Wine proves nothing about isolation."""

import os
import pathlib
import shutil
import subprocess

import pytest
from harness import ROOT, WASM_STATE, eventually

pytestmark = pytest.mark.rig
RIGS = (ROOT / "target").resolve() / "rigs"


def on_its_drive(path):
    return "Z:" + str(path).replace("/", "\\")


@pytest.mark.timeout(900)
def test_the_main_job(tmp_path):
    # The guest is the same on every platform, and is compiled anew for this one.
    state = RIGS / "windows-state"
    only_guests = shutil.ignore_patterns("*.compiled")
    shutil.copytree(
        pathlib.Path(WASM_STATE, "toolcell/wasm"), state / "toolcell/wasm", ignore=only_guests, dirs_exist_ok=True
    )
    variables = {
        "PATH": os.defpath,
        "HOME": str(tmp_path),
        "LANG": "C.UTF-8",
        "WINEPREFIX": str(RIGS / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml=",
        "WINEPATH": on_its_drive(RIGS / "windows-python/Library/bin"),
        "XDG_STATE_HOME": on_its_drive(state),
        "TOOLCELL_BIN": on_its_drive(RIGS / "platforms/x86_64-pc-windows-gnu/debug/toolcell.exe"),
    }
    tests = ["-m", "pytest", "--noconftest", "-pno:cacheprovider", "--tb=short", "tests/test_platform.py"]
    # Wine's Python cannot write to a file of Linux's, and one of wine's own processes can hold a pipe open for ever.
    with (tmp_path / "log").open("wb") as log, subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log) as copier:
        command = ["wine", RIGS / "windows-python/python.exe", *tests]
        streams = {"input": b"", "stdout": copier.stdin, "stderr": copier.stdin}
        code = subprocess.run(command, cwd=ROOT, env=variables, check=False, **streams).returncode
        eventually(lambda: code or b" passed" in (tmp_path / "log").read_bytes())
        copier.kill()
    said = (tmp_path / "log").read_text(errors="replace")
    assert (code, " passed" in said) == (0, True), said
