"""An MCP server that does as a file says, and records what it is sent. Each tool does as its arguments say."""

import json
import os
import pathlib
import subprocess
import sys
import time

NEWEST = "2026-07-28"
SUBSCRIPTION = {}


class Mock:
    """The test's side. `answer` and `serve` read the keys of `script`."""

    def __init__(self, folder, name, *tools, **script):
        self.name, self.path = name, folder / f"{name}.script"
        self.entry = {"command": sys.executable, "args": ["-I", __file__, str(self.path)]}
        self.path.with_suffix(".log").touch()
        self.rewrite(*tools, **script)

    def rewrite(self, *tools, **script):
        self.path.with_suffix(".new").write_text(json.dumps({"tools": tools, **script}))
        self.path.with_suffix(".new").rename(self.path)

    def received(self, method):
        lines = self.path.with_suffix(".log").read_text().split("\n")[:-1]
        return [message for message in map(json.loads, lines) if message.get("method") == method]


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def spec(tool):
    return {"inputSchema": {"type": "object"}, **({"name": tool} if isinstance(tool, str) else tool)}


def call(path, name, arguments):
    if "exit" in arguments:
        os._exit(arguments["exit"])
    if "announce" in arguments:
        send(method="notifications/tools/list_changed", params=SUBSCRIPTION)
    if "hang" in arguments:
        return None
    if "error" in arguments:
        return {"error": {"code": -32602, "message": arguments["error"]}}
    if "size" in arguments:
        return {
            "result": {"content": [{"type": "text", "text": chr(arguments.get("character", 120)) * arguments["size"]}]}
        }
    data = {"server": path.stem, "tool": name, "arguments": arguments, "pid": os.getpid()}
    if "surroundings" in arguments:
        data |= {"argv": sys.argv[2:], "env": dict(os.environ), "cwd": os.getcwd()}
    if "result_json" in arguments:
        return {"result": json.loads(arguments["result_json"])}
    return {"result": arguments.get("result", {"content": [], "structuredContent": data})}


def answer(path, id, method, params=None, **_):
    script, params = json.loads(path.read_text()), params or {}
    if method == "server/discover":
        about = {"supportedVersions": [NEWEST], "capabilities": {"tools": {"listChanged": True}}}
        return {"result": {**about, "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}}
    if method == "subscriptions/listen":
        SUBSCRIPTION["_meta"] = {"io.modelcontextprotocol/subscriptionId": id}
        return send(method="notifications/subscriptions/acknowledged", params={**params, **SUBSCRIPTION})
    if method == "initialize" and script.get("version") != NEWEST:
        about = {
            "capabilities": script.get("capabilities", {"tools": {"listChanged": True}}),
            "serverInfo": {"name": "mock", "version": "1"},
        }
        return {"result": {"protocolVersion": script.get("version", "2025-06-18"), **about}}
    if method == "tools/list":
        start = int(params.get("cursor") or 0)
        end = start + script.get("page", 10_000)
        more = {"nextCursor": str(end)} if end < len(script["tools"]) else script.get("last_page", {})
        return {"result": {"tools": [spec(tool) for tool in script["tools"][start:end]], **more}}
    if method == "tools/call":
        return call(path, params["name"], params.get("arguments", {}))
    return {"error": {"code": -32601, "message": "no such method"}}


def serve(path):
    script = json.loads(path.read_text())
    if script.get("exits"):
        sys.exit(1)
    if script.get("noise"):
        print("Listening on standard input", flush=True)
    if script.get("stubborn"):
        subprocess.Popen([sys.executable, "-Ic", "import time\ntime.sleep(60)", path], stdout=subprocess.DEVNULL)
    with path.with_suffix(".log").open("a", buffering=1) as log:
        for line in sys.stdin:
            log.write(line)
            message = json.loads(line)
            if {"id", "method"} <= set(message) and (reply := answer(path, **message)):
                send(id=message["id"], **reply)
    time.sleep(60 if script.get("stubborn") else 0)


if __name__ == "__main__":
    serve(pathlib.Path(sys.argv[1]))
