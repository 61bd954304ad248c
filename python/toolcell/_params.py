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


def params(**given: Any) -> bytes:
    """What is None is left out."""
    return b"{%b}" % _fields(given)[1:]


def run_params(code: str, timeout: float | None, stdin: str, on_event: object, **given: Any) -> bytes:
    if timeout is not None or stdin or on_event:
        given.update(timeout=timeout, stdin=stdin or None, stream=True if on_event else None)
    return b'{"code":%b%b}' % (encode_basestring(code).encode("utf-8", "backslashreplace"), _fields(given))


def _fields(given: dict[str, Any]) -> bytes:
    fields = b""
    for name, value in given.items():
        if value is not None:
            fields += b',"%b":%b' % (name.encode(), encode(_FORMS[name](value) if name in _FORMS else value))
    return fields


def _files(files: Files) -> dict[str, object]:
    return {
        os.fspath(name): content
        if isinstance(content, str)
        else {"base64": binascii.b2a_base64(content, newline=False).decode()}
        for name, content in files.items()
    }


_FORMS: dict[str, Any] = {"allow": several, "files": _files}
