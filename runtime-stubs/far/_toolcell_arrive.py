"""The far side's first code. It takes toolcell's modules from standard input, so that none is installed there."""

import marshal
import sys

del sys.path[0]
if sys.version_info < (3, 9) or sys.implementation.name != "cpython" or sys.platform != "linux":
    sys.exit("toolcell needs CPython 3.9 or newer on Linux, and this is " + sys.version + " on " + sys.platform)

print("toolcell-says:", flush=True)
modules, terms = marshal.loads(sys.stdin.buffer.read(int.from_bytes(sys.stdin.buffer.read(4), "little")))
sources = dict(modules)


class Bundle:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        return type(sys.__spec__)(name, self) if name.encode() in sources else None  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        name = vars(module)["__name__"]
        exec(compile(sources[name.encode()], "<" + name + ">", "exec"), vars(module))


sys.meta_path.insert(0, Bundle())  # type: ignore[arg-type]
__import__("_toolcell_place").main(terms, sources)
