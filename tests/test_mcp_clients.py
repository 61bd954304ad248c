"""The official MCP clients and the reference servers, unmodified. `tests/rigs/install` installs them."""

import base64
import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import types

import pytest
from harness import BINARY, ROOT, Server, eventually, value_of
from mcp_mock import Mock
from toolcell import Sandbox

pytestmark = pytest.mark.rig

PYTHON, NODE = ROOT / "target/rigs/mcp/bin/python", ROOT / "target/rigs/mcp-node"
CLIENTS = {
    "python": [PYTHON, "-I", ROOT / "tests/rigs/mcp_host.py"],
    "typescript": ["node", "--input-type=module", "--eval", (ROOT / "tests/rigs/mcp_host.mjs").read_text()],
}
VERSIONS = {"legacy": "2025-11-25", "auto": "2026-07-28"}
KEY = "31415926secret"


def config(folder, **servers):
    (folder / "servers.json").write_text(json.dumps({"mcpServers": servers}, default=str))
    return folder / "servers.json"


def called(box, expression):
    return value_of(box.execute(f"import hermes_tools as t\nt.{expression}", timeout=60))


@contextlib.contextmanager
def started(command, **options):
    # With no proxy from the environment.
    environment = {name: os.environ[name] for name in ("PATH", "XDG_STATE_HOME")}
    with subprocess.Popen(command, env=environment, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def connected(client, protocol, **address):
    def ask(ask, **fields):
        print(json.dumps({"ask": ask, **fields}, default=str), file=process.stdin, flush=True)
        outcome = json.loads(process.stdout.readline() or '{"raised": "the client has exited"}')
        assert "raised" not in outcome, outcome
        return outcome

    def run(code, **arguments):
        result = ask("call", arguments={"code": code, **arguments})
        return types.SimpleNamespace(
            failed=result["isError"], text=result["content"][0]["text"], rest=result["content"][1:]
        )

    def open_session(code):
        return run(code, session="new").rest[0]["text"].removeprefix("[session]\n")

    command = [*CLIENTS[client], json.dumps({"protocol": protocol, **address})]
    with started(command, cwd=NODE, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield types.SimpleNamespace(ask=ask, run=run, open=open_session, protocol=protocol)
        process.stdin.close()
        assert process.wait(60) == 0


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mcp")
    (folder / "work").mkdir()
    mock = Mock(folder, "mock", "act")
    options = [f"--mcp-config={config(folder, mock=mock.entry)}", f"--workspace={folder / 'work'}"]
    return types.SimpleNamespace(folder=folder, work=folder / "work", mock=mock, options=options)


@pytest.fixture(scope="module")
def server(place):
    (place.folder / "server.toml").write_text("[users]\ngrader = 'graders-token'")
    with Server(f"--config={place.folder / 'server.toml'}", *place.options) as server:
        yield server


@pytest.fixture(scope="module", params=list(itertools.product(CLIENTS, ["stdio", "http"], VERSIONS)), ids="-".join)
def host(request, place, server):
    client, transport, protocol = request.param
    addresses = {
        "stdio": {"command": [BINARY, "mcp", f"--python={sys.executable}", *place.options]},
        "http": {"url": f"{server.url}/mcp", "token": server.token},
    }
    with connected(client, protocol, **addresses[transport]) as host:
        host.name = "_".join(request.param)
        yield host


def test_a_client_lists_the_tool_and_runs_scripts(host):
    assert host.ask("state")["version"] == VERSIONS[host.protocol]
    assert [tool["name"] for tool in host.ask("list")["tools"]] == ["execute_code"]
    assert vars(host.run("from hermes_tools import act\nprint(act(a='é')['arguments'])")) == {
        "failed": False,
        "text": "{'a': 'é'}",
        "rest": [],
    }
    failed = host.run("1 / 0")
    assert failed.failed and "ZeroDivisionError" in failed.text


def test_a_figure_is_image_content_and_a_file_is_a_resource(host):
    code = "import os, matplotlib.pyplot as plt\nplt.plot([1, 2])\nopen(os.environ['TOOLCELL_OUT'] + '/a b.csv', 'w').write('a')"
    parts = {part["type"]: part for part in host.run(code).rest}
    assert parts["image"]["mimeType"] == "image/png" and base64.b64decode(parts["image"]["data"]).startswith(b"\x89PNG")
    assert base64.b64decode(parts["resource"]["resource"]["blob"]) == b"a"


def test_a_handle_keeps_variables(host):
    assert host.run("print(x)", session=host.open("x = 1")).text == "1"
    assert host.run("x").failed and host.run("1", session="unknown").failed


def test_cancelling_ends_the_run_and_keeps_its_session(host, place):
    handle, marker = host.open("x = 1"), place.work / host.name
    code = f"import time\nopen({host.name!r}, 'w').close()\ntime.sleep(40)\nopen({host.name!r}, 'w').write('finished')"
    assert host.ask("call", arguments={"code": code, "session": handle}, cancel_at=marker) == {"cancelled": True}
    assert (host.run("print(x)", session=handle).text, marker.read_text()) == ("1", "")


def test_a_client_hears_of_a_changed_list(host, place):
    host.ask("list")
    before = host.ask("state")["changes"]
    place.mock.rewrite("act", host.name)
    host.run("from hermes_tools import act\nact(announce=1)")
    assert eventually(lambda: host.ask("state")["changes"] > before, 10)
    assert host.name in host.ask("list")["tools"][0]["description"]


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("protocol", VERSIONS)
def test_a_handle_outlasts_its_connection_and_is_useless_to_another_user(server, client, protocol):
    url = f"{server.url}/mcp"
    with connected(client, protocol, url=url, token=server.token) as owner:
        handle = owner.open("x = 'mine'")
    with connected(client, protocol, url=url, token="graders-token") as stranger:
        refused = stranger.run("print(x)", session=handle)
    assert refused.failed and "mine" not in refused.text
    with connected("typescript", protocol, url=url, token=server.token) as owner:
        assert owner.run("print(x)", session=handle).text == "mine"


def test_the_route_needs_the_token(server):
    with server.client(headers={}) as client:
        assert client.post("/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "ping"}).status_code == 401


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    (folder / "a.txt").write_text("é\n")
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]):
        subprocess.run(
            ["git", "-c", "user.name=Zoë", "-c", "user.email=z@example.com", *arguments], cwd=folder, check=True
        )
    return str(folder)


@pytest.fixture(scope="module")
def reference(tmp_path_factory, repository):
    servers = {
        "git": {"command": PYTHON.with_name("mcp-server-git"), "args": ["--repository", repository]},
        "time": {"command": PYTHON, "args": ["-m", "mcp_server_time", "--local-timezone=UTC"]},
        "files": {
            "command": "node",
            "args": [NODE / "node_modules/@modelcontextprotocol/server-filesystem/dist/index.js", repository],
        },
    }
    with Sandbox(["read_file", *servers], mcp_config=config(tmp_path_factory.mktemp("reference"), **servers)) as box:
        assert eventually(lambda: "has no tools here" not in box.tool_definition()["description"], 60)
        yield box


def test_the_git_server_gives_text_and_errors(reference, repository):
    assert "Author: Zoë" in called(reference, f"git_log({repository!r}, max_count=1)")
    assert "+é" in called(reference, f"git_show({repository!r}, 'HEAD')")
    assert (
        "ToolError"
        in reference.execute(f"from hermes_tools import git_show\ngit_show({repository!r}, 'nothing')").error
    )


def test_the_time_server_gives_data(reference):
    converted = called(reference, "convert_time('UTC', '12:00', 'Asia/Tokyo')")
    assert (converted["time_difference"], converted["target"]["datetime"][11:16]) == ("+9.0h", "21:00")


def test_the_filesystem_server_gives_structured_content_beside_the_built_in_tool(reference, repository):
    called(reference, f"write_file({repository + '/b.txt'!r}, 'b')")
    assert called(reference, f"read_text_file.map({[f'{repository}/{name}.txt' for name in 'ab']})") == [
        {"content": "é\n"},
        {"content": "b"},
    ]
    assert called(reference, f"files_read_file({repository + '/b.txt'!r})") == {"content": "b"}


def test_a_search_finds_the_reference_servers_tools(reference):
    for query, name in {
        "commit logs": "git_log",
        "current time": "get_current_time",
        "rename a file": "move_file",
    }.items():
        assert name in [tool["name"] for tool in called(reference, f"search_tools({query!r}, limit=3)")]


@contextlib.contextmanager
def service(listener):
    command = [PYTHON, "-I", ROOT / "tests/rigs/mcp_service.py", str(listener.fileno()), KEY]
    with started(command, pass_fds=[listener.fileno()]) as process:
        yield process


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def entry(listener, key="${SERVICE_KEY}"):
    return {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", "headers": {"Authorization": f"Bearer {key}"}}


def test_a_url_server_is_called_cancelled_and_followed(tmp_path, listener, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", KEY)
    path = config(tmp_path, right=entry(listener), wrong=entry(listener, f"not{KEY}"))
    with service(listener), Sandbox(mcp_config=path) as box:
        assert eventually(lambda: "add(" in box.tool_definition()["description"], 60)
        assert called(box, "add.map([(n, 1) for n in range(20)])") == [{"sum": n + 1} for n in range(20)]
        assert (
            box.execute(f"from hermes_tools import wait\nwait({str(tmp_path / 'ended')!r})", timeout=2).status
            == "timeout"
        )
        assert eventually((tmp_path / "ended").exists, 10)
        called(box, "grow()")
        assert eventually(lambda: "grown(" in box.tool_definition()["description"], 10)
        told = box.tool_definition()["description"].splitlines()[-1]
    assert '"wrong"' in told and "401" in told and KEY not in told


def test_a_url_server_that_dies_in_a_call_fails_it_and_is_used_again(tmp_path, listener):
    with service(listener) as first, Sandbox(mcp_config=config(tmp_path, a=entry(listener, KEY))) as box:
        assert eventually(lambda: "add(" in box.tool_definition()["description"], 60)
        died = box.execute("from hermes_tools import die\ndie()", timeout=20)
        assert died.status != "timeout" and "ToolError" in died.error
        assert first.wait(20) == 1
        with service(listener):
            assert called(box, "add(1, 2)") == {"sum": 3}


def test_another_toolcell_is_a_url_server_too(tmp_path, server):
    with Sandbox(mcp_config=config(tmp_path, far={"url": f"{server.url}/mcp", "headers": server.headers})) as box:
        assert called(box, "execute_code('print(1)')") == "1"
