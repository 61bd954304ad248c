"""The official Python client. It connects as its argument says, and answers each line of input with one of output."""

import asyncio
import contextlib
import json
import os
import sys

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client


async def main(protocol, command=None, url=None, token=None):
    changes = []

    async def note(message):
        changes.extend([message] if "ToolListChanged" in type(message).__name__ else [])

    async def follow(subscription):
        async for event in subscription:
            changes.append(event)

    async def answer(ask, arguments=None, cancel_at=None):
        if ask == "state":
            return {"version": client.protocol_version, "changes": len(changes)}
        call = asyncio.create_task(
            client.list_tools() if ask == "list" else client.call_tool("execute_code", arguments)
        )
        while cancel_at and not call.done():
            await asyncio.sleep(0.01)
            if os.path.exists(cancel_at):
                call.cancel()
                await asyncio.wait([call])
                return {"cancelled": call.cancelled()}
        return (await call).model_dump(mode="json", by_alias=True, exclude_none=True)

    async with contextlib.AsyncExitStack() as stack:
        if url:
            http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=120)
            server = streamable_http_client(url, http_client=await stack.enter_async_context(http))
        else:
            server = StdioServerParameters(command=command[0], args=command[1:], env=dict(os.environ))
        client = await stack.enter_async_context(Client(server, mode=protocol, message_handler=note))
        if protocol != "legacy":
            subscription = await stack.enter_async_context(client.listen(tools_list_changed=True))
            stack.callback(asyncio.create_task(follow(subscription)).cancel)
        while line := await asyncio.to_thread(sys.stdin.readline):
            try:
                outcome = await answer(**json.loads(line))
            except Exception as error:
                outcome = {"raised": repr(error)}
            print(json.dumps(outcome), flush=True)


asyncio.run(main(**json.loads(sys.argv[1])))
