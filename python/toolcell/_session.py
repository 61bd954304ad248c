"""`Session` and `AsyncSession`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from toolcell._direct import Commands, call_params, result_of_call
from toolcell._errors import SessionEndedError
from toolcell._formats import Format, in_format
from toolcell._params import Files, params, run_params
from toolcell._result import Result, result_of

if TYPE_CHECKING:
    from toolcell._sandbox import AsyncSandbox, OnEvent, Sandbox


class _Heard:
    """Gives each event once, even to threads that wait together."""

    def __init__(self) -> None:
        self.number, self._lock = 0, threading.Lock()

    def news_in(self, reply: dict[str, Any]) -> list[dict[str, Any]]:
        with self._lock:
            news = [event for event in reply["events"] if event["number"] > self.number]
            self.number = news[-1]["number"] if news else self.number
        return news


class Session(Commands[dict[str, Any]]):
    """Runs scripts one after another, with variables that last. `Sandbox.session` makes one."""

    def __init__(self, box: Sandbox, id: str) -> None:
        self._box, self.id, self._heard = box, id, _Heard()

    def execute(
        self,
        code: str,
        *,
        timeout: float | None = None,
        stdin: str = "",
        allow: Iterable[str] | None = None,
        files: Files | None = None,
        on_event: OnEvent | None = None,
        trace_id: str | None = None,
        should_stop: Callable[[], bool] | None = None,
    ) -> Result:
        """As `Sandbox.execute`. The result's `variables` says what became of them.

        `should_stop` is asked on this thread while the script runs. True interrupts it, and its result still comes.
        """
        asked = run_params(code, timeout, stdin, on_event, session=self.id, allow=allow, files=files, trace_id=trace_id)
        return result_of(self._box._request(b"execute", asked, on_event, should_stop))

    def call(self, name: str, arguments: Mapping[str, Any] | None = None) -> Any:
        """Call a granted tool. It does not wait for the session's runs."""
        return result_of_call(self._box._request(b"call", call_params(name, arguments, self.id)))

    def events(self, wait: float = 0) -> list[dict[str, Any]]:
        """The events of its background processes that it has not given yet. It waits up to `wait` seconds for one."""
        return self._heard.news_in(self._ask(b"session.events", after=self._heard.number, wait=wait))

    def fork(self) -> Session:
        """A second session with the same variables and its own future. It shares the files, limits and grant."""
        return Session(self._box, self._ask(b"session.fork")["id"])

    def reset(self) -> None:
        """Start again in a new interpreter. The files stay."""
        self._ask(b"session.reset")

    def narrow(self, allow: Iterable[str]) -> None:
        """Take away every tool but these, from the very next call, in its forks too."""
        self._ask(b"session.narrow", allow=allow)

    def tool_definition(self, *, format: Format = "anthropic", allow: Iterable[str] | None = None) -> dict[str, Any]:
        """As `Sandbox.tool_definition`, for this session."""
        return in_format(format, self._ask(b"describe", allow=allow))

    def close(self) -> list[str]:
        """End it, if it has not ended. Returns the names of the files that go with a throw-away workspace."""
        with contextlib.suppress(SessionEndedError):
            if self._box._is_connected():
                return list(self._ask(b"session.close")["discarded"])
        return []

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _ask(self, method: bytes, **given: Any) -> Any:
        return self._box._request(method, params(session=self.id, **given))


class AsyncSession(Commands[Awaitable[dict[str, Any]]]):
    """`Session` for asyncio."""

    def __init__(self, box: AsyncSandbox, id: str) -> None:
        self._box, self.id, self._heard = box, id, _Heard()

    async def execute(
        self,
        code: str,
        *,
        timeout: float | None = None,
        stdin: str = "",
        allow: Iterable[str] | None = None,
        files: Files | None = None,
        on_event: OnEvent | None = None,
        trace_id: str | None = None,
    ) -> Result:
        asked = run_params(code, timeout, stdin, on_event, session=self.id, allow=allow, files=files, trace_id=trace_id)
        return result_of(await self._box._request(b"execute", asked, on_event))

    async def call(self, name: str, arguments: Mapping[str, Any] | None = None) -> Any:
        return result_of_call(await self._box._request(b"call", call_params(name, arguments, self.id)))

    async def events(self, wait: float = 0) -> list[dict[str, Any]]:
        return self._heard.news_in(await self._ask(b"session.events", after=self._heard.number, wait=wait))

    def fork(self) -> Opening:
        return Opening(self._box, b"session.fork", params(session=self.id))

    async def reset(self) -> None:
        await self._ask(b"session.reset")

    async def narrow(self, allow: Iterable[str]) -> None:
        await self._ask(b"session.narrow", allow=allow)

    async def tool_definition(
        self, *, format: Format = "anthropic", allow: Iterable[str] | None = None
    ) -> dict[str, Any]:
        return in_format(format, await self._ask(b"describe", allow=allow))

    async def close(self) -> list[str]:
        with contextlib.suppress(SessionEndedError):
            if self._box._is_connected():
                return list((await self._ask(b"session.close"))["discarded"])
        return []

    async def __aenter__(self) -> AsyncSession:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def _ask(self, method: bytes, **given: Any) -> Awaitable[Any]:
        return self._box._request(method, params(session=self.id, **given))


class Opening:
    """An `AsyncSession` to come. Await it, or use it in `async with`."""

    def __init__(self, box: AsyncSandbox, method: bytes, asked: bytes) -> None:
        self._box, self._method, self._asked = box, method, asked

    def __await__(self) -> Generator[Any, None, AsyncSession]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncSession:
        self._session = AsyncSession(self._box, (await self._box._request(self._method, self._asked))["id"])
        return self._session

    async def __aexit__(self, *error: object) -> None:
        await self._session.close()
