"""Words the arguments of the SDK's methods as the server's parameters."""

from __future__ import annotations

import binascii
import os
from collections.abc import Iterable, Mapping
from json.encoder import encode_basestring
from typing import Any, Union

from toolcell._connection import encode

Path = Union[str, "os.PathLike[str]"]
Files = Mapping[str, Union[str, bytes]]


def several(given: Any) -> list[Any]:
    """A lone name or path is not a sequence of letters."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def absolute(path: Path | None) -> str | None:
    return None if path is None else os.path.join(os.getcwd(), os.fspath(path) or os.devnull)


def params(code: str | None = None, **given: Any) -> bytes:
    """What is None is left out."""
    fields = [] if code is None else [b'"code":' + encode_basestring(code).encode("utf-8", "backslashreplace")]
    for name, value in given.items():
        if value is not None:
            fields.append(b'"%b":%b' % (name.encode(), encode(_FORMS[name](value) if name in _FORMS else value)))
    return b"{%b}" % b",".join(fields)


def _files(files: Files) -> dict[str, object]:
    return {
        os.fspath(name): content
        if isinstance(content, str)
        else {"base64": binascii.b2a_base64(content, newline=False).decode()}
        for name, content in files.items()
    }


_FORMS: dict[str, Any] = {"allow": several, "workspace": absolute, "files": _files}
