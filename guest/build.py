"""`python build.py FILE` builds the guest: CPython for WASI, with its standard library and toolcell's runner loaded.

The result is a compressed WebAssembly component, the same for every platform.
"""

from __future__ import annotations

import gzip
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

#: The Bytecode Alliance's build of CPython 3.14.0, and the Python project's time zone data.
PINNED = ["componentize-py==0.25.1", "tzdata==2026.6"]
_HERE = Path(__file__).resolve().parent
_COMPONENTIZE = "import sys; sys.path.insert(0, sys.argv.pop(1)); from componentize_py import script; script()"


def build(target: Path, packages: Path | None = None) -> None:
    """`packages` is a folder that has the pinned ones. Without it they are fetched."""
    with tempfile.TemporaryDirectory(prefix="toolcell-guest-") as scratch:
        work = Path(scratch)
        if packages is None:
            packages = work / "packages"
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
            os.environ["PIP_ROOT_USER_ACTION"] = "ignore"
            subprocess.run([*pip, "--only-binary=:all:", f"--target={packages}", *PINNED], check=True)
        app = shutil.copytree(_HERE / "app", work / "app")
        for module in (_HERE.parent / "runtime-stubs").glob("_toolcell_*.py"):
            shutil.copy(module, app)
        shutil.copytree(packages / "tzdata" / "zoneinfo", app / "zones")
        # It would add the active environment's packages.
        variables = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
        world = ["--quiet", "-d", str(_HERE / "cell.wit"), "-w", "cell"]
        command = [sys.executable, "-c", _COMPONENTIZE, str(packages), *world, "componentize", "-p", "app"]
        subprocess.run([*command, "_toolcell_guest", "-o", "guest.wasm"], cwd=work, env=variables, check=True)
        draft = target.with_name(f"{target.name}.{os.getpid()}")
        draft.write_bytes(gzip.compress((work / "guest.wasm").read_bytes(), 6, mtime=0))
        draft.replace(target)


if __name__ == "__main__":
    build(Path(sys.argv[1]).absolute())
