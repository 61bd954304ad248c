"""One suite over all three transports: calls, concurrency, and the broker behind them."""

import concurrent.futures
import json
import socket
import subprocess
import sys
import threading

import pytest
from harness import value_of
from toolcell import RefusedError, Sandbox, Tool

ROUTES = [
    ("namespaces", "uds"),
    ("namespaces", "tcp"),
    ("namespaces", "file"),
    ("landlock", "uds"),
    ("landlock", "file"),
]
PROFILE = "[tools]\nallow = ['e*', 'fail', 'meet', 'number']\n[limits]\ntool_calls = 1200\nmessage_mb = 8\nmax_concurrency = 20\n"
RAW = """
import json, _toolcell_channel
def raw(line):
    reply = _toolcell_channel.take().exchange(line + b"\\n")
    return reply["error"]["reason"] if "error" in reply else reply["result"]
"""


class Tools:
    def __init__(self):
        self.reached = []
        self.barrier = threading.Barrier(20, timeout=30)
        self.inside = self.most_inside = 0
        self.lock = threading.Lock()

    def echo(self, value):
        return value

    def number(self, n: int):
        self.reached.append(n)
        return n

    def fail(self):
        raise KeyError("no such order")

    def meet(self, n: int):
        with self.lock:
            self.inside += 1
            self.most_inside = max(self.most_inside, self.inside)
        self.barrier.wait()
        with self.lock:
            self.inside -= 1
        return n

    def forbidden(self):
        self.reached.append("forbidden")


@pytest.fixture(scope="module", params=ROUTES, ids="-".join)
def served(request, tmp_path_factory, cell_python):
    folder, tools = tmp_path_factory.mktemp("transport"), Tools()
    (folder / "profile.toml").write_text(PROFILE)
    isolation, transport = request.param
    functions = [tools.echo, tools.number, tools.fail, tools.meet, tools.forbidden]
    options = {"profile": folder / "profile.toml", "audit_log": folder / "audit", "python": cell_python, "timeout": 60}
    with Sandbox(functions, isolation=isolation, transport=transport, **options) as box:
        assert box.execute("").transport == transport
        yield box, tools, folder / "audit"


@pytest.fixture
def box(served):
    return served[0]


@pytest.fixture
def tools(served):
    served[1].reached.clear()
    return served[1]


def test_values_cross_unchanged(box):
    code = r"""
from hermes_tools import call, echo
values = [None, True, 2**70, -0.1, 1e300, "", "a\nb\r\u2028\0\"'\\é😀", [[], {}], {"b": 1, "a": {"error": None}}, "x" * 7_000_000]
[repr(echo(value)) == repr(value) for value in values] + [echo.map([(v,) for v in values]) == values, call("echo", {"value": 1}) == 1]
"""
    assert value_of(box.execute(code)) == [True] * 12


@pytest.mark.parametrize(
    "calls",
    [
        "meet.map([{'n': n} for n in range(60)])",
        "await asyncio.gather(*[meet.aio(n) for n in range(60)])",
        "list(concurrent.futures.ThreadPoolExecutor(30).map(meet, range(60)))[:60]",
    ],
    ids=["map", "asyncio", "threads"],
)
def test_calls_overlap_up_to_the_limit(box, tools, calls):
    result = box.execute(f"import asyncio, concurrent.futures\nfrom hermes_tools import meet\n{calls}")
    assert (value_of(result), result.tool_calls_made, tools.most_inside) == (list(range(60)), 60, 20)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_process_gets_its_own_replies(box, method):
    code = f"""
import multiprocessing
from hermes_tools import echo
if __name__ == "__main__":
    echo(0)
    with multiprocessing.get_context("{method}").Pool(4) as pool:
        pending = pool.map_async(echo, range(200), 1)
        print([echo(-n) for n in range(50)] == [-n for n in range(50)], pending.get() == list(range(200)))
"""
    assert box.execute(code).output == "True True\n"


def test_an_abandoned_call_is_not_taken_for_the_next(box):
    code = """
import asyncio
from hermes_tools import echo
async def abandon():
    task = asyncio.ensure_future(echo.aio("old"))
    await asyncio.sleep(0)
    task.cancel()
asyncio.run(abandon())
echo("new"), asyncio.run(echo.aio("newer"))
"""
    assert value_of(box.execute(code)) == ["new", "newer"]


def test_a_failing_tool_raises_in_the_script(box):
    result = box.execute("from hermes_tools import fail\nprint(fail.map([{}], return_exceptions=True))\nfail()")
    assert result.output == "[ToolError(\"KeyError: 'no such order'\")]\n"
    assert result.error.endswith("hermes_tools.ToolError: KeyError: 'no such order'")
    assert result.error.count("File ") == 1
    assert (result.tool_calls_made, result.tool_calls_failed) == (2, 2)


def test_the_broker_checks_raw_messages_and_records_each(served, box, tools):
    lines = {
        rb'{"id": 1, "tool": "number", "arguments": {"n": 7}}': 7,
        rb'{"id": 1, "tool": "forbidden", "arguments": {}}': "not_allowed",
        rb'{"id": 1, "tool": "read_file", "arguments": {"path": "a"}}': "not_allowed",
        rb'{"id": 1, "tool": "number", "tool": "forbidden", "arguments": {}}': "malformed",
        rb'{"id": 1, "tool": "number", "arguments": {"n": "7"}}': "arguments",
        rb'{"id": 1, "tool": "number", "arguments": {"n": "7", "\u006e": 7}}': "arguments",
        rb'{"id": 1, "tool": "number", "arguments": {"n": 7, "other": 1}}': "arguments",
        rb'{"id": 1, "tool": "number", "arguments": [7]}': "arguments",
        b'{"id": 1, "tool": "echo", "arguments": {"value": ' + b"[" * 9000 + b"]" * 9000 + b"}}": "arguments",
        b"\xff\xfe not JSON": "malformed",
    }
    result = box.execute(f"{RAW}[raw(line) for line in {list(lines)!r}] + [raw(b' ' * (9 << 20))]")
    assert value_of(result) == [*lines.values(), "size"]
    assert (tools.reached, result.tool_calls_made) == ([7], 1)
    records = [json.loads(line) for line in served[2].read_text().splitlines()]
    records = [record for record in records if record["trace_id"] == result.trace_id]
    assert [record["reason"] for record in records] == [None, *result.value[1:]]
    assert [(record["tool"], record["outcome"]) for record in records[:2]] == [
        ("number", "ok"),
        ("forbidden", "denied"),
    ]


def test_concurrent_calls_cannot_overdraw_the_budget(box, tools):
    code = "from hermes_tools import *\nsum(type(r) is ToolDenied for r in number.map(range(1300), return_exceptions=True))"
    assert (value_of(box.execute(code)), len(tools.reached)) == (100, 1200)


def test_an_oversized_call_fails_alone(box):
    code = "from hermes_tools import echo\n[getattr(r, 'reason', r) for r in echo.map([1, 'x' * (9 << 20), 3], return_exceptions=True)]"
    assert value_of(box.execute(code)) == [1, "size", 3]


def test_a_wrong_token_gets_no_answer(box, tools):
    code = """
import time, _toolcell_channel as channels
channels.close_idle()
channels._token = "0" * len(channels._token)
channel = channels.take()
channel.queue([b'{"id": 1, "tool": "number", "arguments": {"n": 7}}\\n'])
replies = []
try:
    for _ in range(20):
        replies += channel.pump()
        time.sleep(0.01)
except ConnectionError:
    pass
replies
"""
    assert (value_of(box.execute(code)), tools.reached) == ([], [])


@pytest.mark.parametrize(("isolation", "transport"), ROUTES)
def test_another_cell_cannot_use_a_channel_even_with_its_token(isolation, transport):
    stolen, release, reached = concurrent.futures.Future(), threading.Event(), []

    def leak(address: str, token: str):
        stolen.set_result((address, token))
        release.wait(30)

    def secret():
        reached.append(True)

    leaking = "import os, hermes_tools\nhermes_tools.leak(os.environ['TOOLCELL_RPC'], os.environ['TOOLCELL_RPC_TOKEN'])"
    with (
        Sandbox([leak, secret], isolation=isolation, transport=transport) as box,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        victim = pool.submit(box.execute, leaking)
        thief = f"import _toolcell_channel as c, hermes_tools\nc.close_idle()\nc._address, c._token = {stolen.result(30)}\nhermes_tools.call('secret')"
        theft = box.execute(thief, allow=[], timeout=1)
        release.set()
        assert (victim.result().status, theft.status != "success", reached) == ("success", True, [])


def test_another_process_cannot_use_the_socket_even_with_its_token():
    def try_from_outside(address: str, token: str):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(address.removeprefix("uds:"))
            try:
                client.sendall(token.encode() + b'\n{"id": 1, "tool": "none", "arguments": {}}\n')
                return client.recv(100).decode()
            except ConnectionError:
                return ""

    code = "import os, hermes_tools\nhermes_tools.try_from_outside(os.environ['TOOLCELL_RPC'], os.environ['TOOLCELL_RPC_TOKEN'])"
    with Sandbox([try_from_outside], isolation="landlock") as box:
        assert value_of(box.execute(code)) == ""


def test_tcp_opens_no_other_network():
    with socket.create_server(("127.0.0.1", 0)) as listener, Sandbox(transport="tcp") as box:
        code = f"import socket\nsocket.create_connection({listener.getsockname()}).close()"
        assert "ConnectionRefusedError" in box.execute(code).error
        subprocess.run([sys.executable, "-c", code], check=True)
    with pytest.raises(RefusedError, match="no private loopback"):
        Sandbox(transport="tcp", isolation="landlock")


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_links_and_fifos_in_the_rpc_folder_neither_redirect_nor_stall(isolation, tmp_path):
    (tmp_path / "host").write_text("kept")
    code = f"""
import os, time
from hermes_tools import echo
folder, token = os.environ["TOOLCELL_RPC"][5:], os.environ["TOOLCELL_RPC_TOKEN"]
os.mkfifo(folder + "/a.req")
os.mkdir(folder + "/b.req")
for name in "c.req", "d.res":
    os.symlink({str(tmp_path / "host")!r}, f"{{folder}}/{{name}}")
with open(folder + "/d", "w") as file:
    file.write(token + '\\n{{"id": 1, "tool": "echo", "arguments": {{"value": 1}}}}\\n')
os.rename(folder + "/d", folder + "/d.req")
while os.path.islink(folder + "/d.res"):
    time.sleep(0.01)
echo("served")
"""
    with Sandbox([Tools().echo], isolation=isolation, transport="file", timeout=30) as box:
        assert value_of(box.execute(code)) == "served"
    assert (tmp_path / "host").read_text() == "kept"


def test_a_flood_that_reads_no_replies_is_held_back(tmp_path):
    (tmp_path / "profile.toml").write_text("[limits]\nmessage_mb = 1\n")
    code = """
import os, socket
client = socket.socket(socket.AF_UNIX)
client.connect(os.environ["TOOLCELL_RPC"][4:])
client.sendall(os.environ["TOOLCELL_RPC_TOKEN"].encode() + b"\\n")
client.settimeout(2)
for sent in range(100):
    client.sendall(b"\\n" * 65536)
"""
    with Sandbox(profile=tmp_path / "profile.toml") as box:
        assert "timed out" in box.execute(code).error
        assert value_of(box.execute("1")) == 1


def test_a_reply_with_no_room_names_the_limit(tmp_path):
    (tmp_path / "profile.toml").write_text("[limits]\nscratch_mb = 1\n")
    with Sandbox([Tool(lambda: "x" * (2 << 20), "large")], profile=tmp_path / "profile.toml", transport="file") as box:
        assert "1 MiB scratch space limit" in box.execute("from hermes_tools import large\nlarge()", timeout=30).error
