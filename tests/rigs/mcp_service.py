"""The official Python server behind a URL and a key. It listens on the socket that its first argument numbers."""

import asyncio
import os
import pathlib
import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from starlette.responses import Response

server = MCPServer("service")


@server.tool()
def add(a: int, b: int) -> dict[str, int]:
    return {"sum": a + b}


@server.tool()
async def wait(marker: str) -> None:
    try:
        await asyncio.sleep(100)
    finally:
        pathlib.Path(marker).touch()


@server.tool()
async def grow(context: Context) -> None:
    server.add_tool(add, name="grown")
    await context.session.send_tool_list_changed()


@server.tool()
def die() -> None:
    os._exit(1)


app = server.streamable_http_app()


async def guarded(scope, receive, send):
    is_known = scope["type"] != "http" or (b"authorization", f"Bearer {sys.argv[2]}".encode()) in scope["headers"]
    await (app if is_known else Response(status_code=401))(scope, receive, send)


uvicorn.Server(uvicorn.Config(guarded, log_level="error")).run([socket.socket(fileno=int(sys.argv[1]))])
