"""Tells the server about this interpreter, and compiles the other modules for it.

Reads `{module: source}` as JSON. Writes its findings as one line of JSON, then the bundle.
"""

import sys

if sys.version_info < (3, 9) or sys.implementation.name != "cpython":
    sys.exit("toolcell needs CPython 3.9 or newer, and this is " + sys.version.split()[0])

import json
import marshal
import os
import site
import types


def editable_targets() -> "list[str]":
    """The places that the import hooks of setuptools and of `editables` lead to."""
    found: list[str] = []
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            for path in getattr(module, "MAPPING", {}).values():
                found += [path, path + ".py"]
    for finder in sys.meta_path:
        for path in getattr(finder, "_redirections", {}).values():
            found.append(os.path.dirname(path) if path.endswith("__init__.py") else path)
    return found


def loaded_libraries() -> "list[str]":
    if sys.platform != "linux":
        return []
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line.split(None, 5)[-1].rstrip("\n") for line in maps}
    return sorted(path for path in paths if path.startswith("/") and ".so" in os.path.basename(path))


def main() -> None:
    sources = json.load(sys.stdin.buffer)
    code = {name: compile(source, f"<{name}>", "exec", dont_inherit=True) for name, source in sources.items()}
    guard = types.ModuleType("_toolcell_site")
    exec(code[guard.__name__], vars(guard))
    # Whatever a `.pth` file prints must not end up in the findings.
    findings = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    standard_library = list(sys.path)
    user_site = site.getusersitepackages()
    own = guard.OwnModulesOnly(user_site)
    with own:
        site.main()
        has_user_site = sys.base_prefix in site.PREFIXES
        if has_user_site and os.path.isdir(user_site):
            site.addsitedir(user_site)
    site_folders = site.getsitepackages() + ([user_site] if has_user_site else [])
    links = [
        entry.path
        for folder in filter(os.path.isdir, site_folders)
        for entry in os.scandir(folder)
        if entry.is_symlink()
    ]
    elsewhere = sys.path + editable_targets() + [os.path.realpath(link) for link in links]
    facts = {
        "executable": sys.executable,
        "base_executable": getattr(sys, "_base_executable", sys.executable),
        "version": sys.version.split()[0],
        "prefixes": sorted({sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix}),
        "standard_library": standard_library,
        "site_folders": site_folders,
        "user_base": site.getuserbase() if has_user_site and os.path.isdir(user_site) else None,
        "libraries": loaded_libraries(),
        "editable": [path for path in elsewhere if os.path.isabs(path) and os.path.exists(path) and not own.owns(path)],
    }
    bundle = marshal.dumps({name: marshal.dumps(module) for name, module in code.items()})
    findings.write(json.dumps(facts).encode() + b"\n" + bundle)
    findings.flush()
    os._exit(0)


main()
