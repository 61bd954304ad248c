"""Reaches a server that is already running, over its WebSocket."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import ssl
import urllib.parse

from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.protocol import State
from websockets.sync.client import connect

from toolcell._errors import RefusedError

_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}


class Remote:
    """As `Server`: messages go in and come out as lines."""

    def __init__(self, url: str, token: str, context: ssl.SSLContext | None) -> None:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in _SCHEMES or not parts.hostname:
            raise ValueError(f"url must start with http:// or https://, not {url!r}")
        if not token.isascii() or not token.isprintable():
            raise ValueError("the token must be ASCII letters, digits or signs")
        scheme, path = _SCHEMES[parts.scheme], parts.path.rstrip("/").removesuffix("/v1/ws")
        self._last_words = f"the connection to {url} was closed"
        self._closing = contextlib.ExitStack()
        try:
            self._socket = self._closing.enter_context(
                connect(
                    f"{scheme}://{parts.netloc}{path}/v1/ws",
                    additional_headers={"Authorization": f"Bearer {token}"},
                    ssl=context if scheme == "wss" else None,
                    proxy=None if _is_loopback(parts.hostname) else True,
                    compression=None,
                    max_size=None,
                    # Nobody reads while no request is waiting, and that must not look like a dead server.
                    max_queue=None,
                )
            )
        except InvalidStatus as error:
            raise RefusedError(f"{url} refused the connection: {_reason(error)}") from None
        except (OSError, WebSocketException) as error:
            raise RefusedError(f"could not reach {url}: {error}") from error
        assert self._socket.response
        self._limit = int(self._socket.response.headers.get("toolcell-message-bytes", 1 << 30))

    def read(self, _size: int) -> bytes:
        try:
            return self._socket.recv(decode=False)
        except ConnectionClosed as error:
            if error.rcvd and error.rcvd.reason:
                self._last_words += f": {error.rcvd.reason}"
            return b""

    def has_output(self, seconds: float) -> bool:
        """It cannot tell without reading."""
        return False

    def write(self, lines: bytes) -> bool:
        try:
            for line in lines.splitlines():
                # The start of a line that is too long gets the server's own error. The whole could end the connection.
                self._socket.send(line[: self._limit + 1], text=len(line) <= self._limit)
        except ConnectionClosed:
            return False
        return True

    def end_input(self) -> None:
        """`stop` is enough."""

    def is_running(self) -> bool:
        return self._socket.state is State.OPEN

    def stop(self) -> None:
        """The server cancels this connection's runs, and closes its sessions."""
        self._closing.close()

    def let_go(self) -> None:
        self._socket.socket.close()

    def last_words(self) -> str:
        return self._last_words


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _reason(error: InvalidStatus) -> str:
    try:
        return str(json.loads(error.response.body or b"")["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"HTTP {error.response.status_code}"
