"""What the generated `hermes_tools` module is made of."""

from __future__ import annotations

import functools
import json
import os
import sys
import time

import _toolcell_channel as channels

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import Any, NoReturn


class ToolError(Exception):
    """A tool was called, and failed."""

    __module__ = "hermes_tools"
    #: The tool's name.
    tool = ""
    #: "failed" or "size"; for a refusal, "not_allowed", "budget", "arguments", "not_approved" and so on.
    reason = "failed"


class ToolDenied(ToolError):  # noqa: N818
    """A call was refused, and reached no tool."""

    __module__ = "hermes_tools"


def _json_form(value: Any) -> object:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, (bytes, bytearray, memoryview)):
        import binascii

        # Not bare text, which a tool that takes text would accept and misread.
        return {"base64": binascii.b2a_base64(bytes(value), newline=False).decode()}

    def is_a(module: str, *names: str) -> bool:
        # A script that has such a value has imported its module, so none need be imported here.
        return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)

    if is_a("datetime", "date", "time"):
        return value.isoformat()
    if is_a("datetime", "timedelta"):
        span = abs(value)
        return f"{'' if span == value else '-'}P{span.days}DT{span.seconds}.{span.microseconds:06}S"
    if is_a("enum", "Enum"):
        return value.value
    if is_a("uuid", "UUID") or is_a("decimal", "Decimal"):
        return str(value)
    if is_a("pydantic.main", "BaseModel"):
        return value.model_dump(by_alias=True)
    if hasattr(type(value), "__dataclass_fields__"):
        import dataclasses

        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"{type(value).__name__} has no JSON form")


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_json_form).encode


def _error(kind: type[ToolError], name: str, reason: str, message: str) -> ToolError:
    error = kind(message)
    error.tool, error.reason = name, reason
    return error


def request(number: int, name: str, arguments: object) -> bytes:
    try:
        return (_encode({"id": number, "tool": name, "arguments": arguments}) + "\n").encode()
    except (TypeError, ValueError) as cause:
        raise _error(ToolDenied, name, "arguments", f"{name}: the arguments are not JSON: {cause}") from None


def failure_in(reply: dict[str, Any], name: str) -> ToolError:
    error = reply["error"]
    return _error(ToolDenied if error["denied"] else ToolError, name, error["reason"], error["message"])


def call(name: str, arguments: Mapping[str, Any] | None = None) -> Any:
    """Call a tool by its name, with its arguments as a dict."""
    line = request(0, name, {} if arguments is None else arguments)
    channel = channels.take()
    try:
        reply = channel.exchange(line)
    except BaseException:
        # Its reply may still come, and must not be taken for the next call's.
        channel.close()
        raise
    channels.give_back(channel)
    if "error" in reply:
        raise failure_in(reply, name)
    return reply["result"]


def _call_many(name: str, calls: list[dict[str, Any]], return_exceptions: bool) -> list[Any]:
    lines = [request(number, name, arguments) for number, arguments in enumerate(calls)]
    replies: list[Any] = []
    channel = channels.take()
    try:
        channel.queue(lines)
        while len(replies) < len(lines):
            arrived = channel.pump()
            replies += arrived
            if not arrived:
                channel.wait()
    except BaseException:
        channel.close()
        raise
    channels.give_back(channel)
    results: list[Any] = [None] * len(lines)
    failed = []
    for reply in replies:
        if "error" in reply:
            failed.append(reply["id"])
        results[reply["id"]] = failure_in(reply, name) if "error" in reply else reply["result"]
    if failed and not return_exceptions:
        raise results[min(failed)]
    return results


def tool(
    name: str, renamed: dict[str, str], not_null: tuple[str, ...], toolset: str = ""
) -> Callable[[Callable[..., Any]], Any]:
    """Turns a generated function, which returns a call's arguments, into the tool itself.

    `renamed` maps argument names that are not Python's to those that are. None for an argument in
    `not_null` means that it is left out, as `...` does for any.
    """

    def decorate(collect: Callable[..., dict[str, Any]]) -> Any:
        def arguments_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
            if renamed:
                kwargs = {renamed.get(key, key): value for key, value in kwargs.items()}
            # Only what was passed. A default is the tool's to apply.
            return {
                key: value
                for place, (key, value) in enumerate(collect(*args, **kwargs).items())
                if (place < len(args) or renamed.get(key, key) in kwargs)
                and value is not ...
                and (value is not None or key not in not_null)
            }

        @functools.wraps(collect)
        def function(*args: Any, **kwargs: Any) -> Any:
            return call(name, arguments_of(args, kwargs))

        def map(calls: Iterable[Any], *, return_exceptions: bool = False) -> list[Any]:
            """Make many calls at once, and return their results in order.

            Each item is a dict of arguments, a tuple of them, or the first argument alone. If a
            call fails, the first error is raised once all have ended, or with `return_exceptions`
            takes its place in the list.
            """
            each = [
                arguments_of((), item)
                if isinstance(item, dict)
                else arguments_of(item if isinstance(item, tuple) else (item,), {})
                for item in calls
            ]
            return _call_many(name, each, return_exceptions)

        async def aio(*args: Any, **kwargs: Any) -> Any:
            """The same call, to await."""
            import _toolcell_aio

            return await _toolcell_aio.call(name, arguments_of(args, kwargs))

        vars(function).update(map=map, aio=aio, toolset=toolset)
        return function

    return decorate


def explain_missing(allowed: tuple[str, ...]) -> Callable[[str], NoReturn]:
    """The `__getattr__` of a module whose tools are `allowed`."""

    def missing(name: str) -> NoReturn:
        import opcode

        message = f"{name!r} is not a tool that this run may call. Allowed: {', '.join(allowed) or 'none'}"
        # `from … import` would replace an AttributeError's text, and `hasattr` needs one.
        asker = sys._getframe(1)
        if not name.startswith("__") and asker.f_code.co_code[asker.f_lasti] == opcode.opmap["IMPORT_FROM"]:
            raise ImportError(message, name="hermes_tools")
        raise AttributeError(message)

    return missing


def search_tools(query: str = "", limit: int = 10) -> list[dict[str, str]]:
    """The tools that best match some words, each with its `name`, `signature` and `description`."""
    import _toolcell_lookup

    return _toolcell_lookup.search(query, limit)


def help(tool: object) -> None:
    """Print the signature and description of a tool, or of the one with this name."""
    import _toolcell_lookup

    print(_toolcell_lookup.explain(tool))


def json_parse(text: str) -> Any:
    """Parse JSON that may start with a BOM, or have raw control characters in its strings."""
    return json.loads(text.removeprefix("\ufeff"), strict=False)


def shell_quote(s: str) -> str:
    """Quote text as one word for a shell."""
    import shlex

    return shlex.quote(s)


def retry(fn: Callable[[], Any], max_attempts: int = 3, delay: float = 2) -> Any:
    """Call `fn()` until it does not raise, waiting `delay` seconds and then twice as long each time."""
    for attempt in range(max_attempts - 1):
        try:
            return fn()
        except Exception:
            time.sleep(delay * 2**attempt)
    return fn()
