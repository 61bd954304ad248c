"""An interpreter's first code: `MODULE SIZE` runs MODULE from the bundle of SIZE bytes on socket 63.

It is compiled on every cold start, so it is as small as it can be.
"""

import marshal
import posix
import sys


class Bundle:
    modules = marshal.loads(posix.read(63, int(sys.argv[2])))

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        return type(sys.__spec__)(name, self) if name in self.modules else None  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        exec(marshal.loads(self.modules[vars(module)["__name__"]]), vars(module))


del sys.path[0]
sys.meta_path.insert(0, Bundle())  # type: ignore[arg-type]
__import__(sys.argv[1]).main()
