"""Tool calls with no script around them, and a session's events, through each door."""

import asyncio
import json

import pytest
from harness import Server, eventually, is_running, unique_sleep
from test_gateway import peer_of
from test_mcp import Host
from test_server import EVENTS, answer, events_of, open_session, refusal
from test_server_access import GRADER
from toolcell import AsyncSandbox, Sandbox, ToolDenied, ToolError

TOOLS = "--tools=terminal,process,write_file"


def terminal(command, **arguments):
    return {"name": "terminal", "arguments": {"command": command, **arguments}}


def notifying(command):
    return terminal(command, background=True, notify_on_complete=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = tmp_path_factory.mktemp("direct") / "server.toml"
    config.write_text("[users]\ngrader = 'graders-token'")
    with Server(TOOLS, "--config", config) as server:
        yield server


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


def test_http_calls_a_tool_in_a_new_cell(client):
    body = json.dumps(terminal("echo é; touch left"), indent=2)
    assert client.post("/v1/call", content=body, headers={"X-Trace-ID": "t"}).json() == {
        "result": {"output": "é\n", "exit_code": 0, "error": None},
        "discarded": ["left"],
        "trace_id": "t",
    }
    for call, expected in [
        ({"name": "read_file", "arguments": {"path": "a"}}, (403, "denied")),
        ({"name": "terminal"}, (403, "denied")),
        (terminal("rm -r a"), (403, "denied")),
        (terminal("true", workdir="missing"), (422, "tool_failed")),
        (terminal("true") | {"workspace": "/"}, (400, "invalid")),
    ]:
        assert refusal(client.post("/v1/call", json=call)) == expected


def test_http_pauses_for_an_approval(client):
    route, call = open_session(client) + "/call", terminal("mkdir a; rm -r a; echo ran") | {"approvals": True}
    pause = client.post(route, json=call).json()
    assert [reason["rule"] for reason in pause["approvals"][0]["reasons"]] == ["recursive-delete"]
    assert refusal(client.post(route, json=answer(pause, False))) == (403, "denied")
    assert (
        client.post(route, json=answer(client.post(route, json=call).json(), "session")).json()["result"]["output"]
        == "ran\n"
    )
    assert client.post(route, json=call).json()["result"]["output"] == "ran\n"


def test_http_polls_and_streams_events(client):
    session = open_session(client)
    assert client.get(f"{session}/events").json() == {"events": []}
    client.post(f"{session}/call", json=notifying("sleep 0.2; exit 1"))
    assert [event["exit_code"] for event in client.get(f"{session}/events?wait=30").json()["events"]] == [1]
    assert client.get(f"{session}/events?after=1&wait=0.01").json() == {"events": []}
    assert refusal(client.get(f"{session}/events?wait=-1")) == (400, "invalid")
    assert refusal(client.get(f"{session}/events", headers=GRADER)) == (404, "not_found")
    with client.stream("GET", f"{session}/events", headers=EVENTS | {"Last-Event-ID": "1"}) as response:
        client.post(f"{session}/call", json=notifying("sleep 100"))
        client.delete(session)
        heard = [(name, event["number"], event["completion_reason"]) for name, event in events_of(response)]
    assert heard == [("process_exited", 2, "killed")]


def test_a_client_that_hangs_up_ends_its_command(client):
    import httpx

    sleep = unique_sleep()
    with pytest.raises(httpx.ReadTimeout):
        client.post(f"{open_session(client)}/call", json=terminal(sleep), timeout=0.5)
    assert eventually(lambda: not is_running(sleep))


def test_a_listener_does_not_keep_the_server_from_stopping():
    with Server(TOOLS) as server, server.client() as client, peer_of(server) as peer:
        session = peer.ask("session.open")["result"]["id"]
        peer.send(id=2, method="session.events", params={"session": session, "wait": 1000})
        with client.stream("GET", f"{open_session(client)}/events", headers=EVENTS) as response:
            server.process.terminate()
            assert list(events_of(response)) == []
        assert server.process.wait(30) == 0


def test_json_rpc_streams_events_and_cancels_a_call(server):
    sleep = unique_sleep()
    with peer_of(server) as peer:
        session = peer.ask("session.open")["result"]["id"]
        peer.send(id="listen", method="session.events", params={"session": session, "stream": True})
        messages = [peer.ask("call", session=session, **notifying("echo done")), peer.receive()]
        (event,) = [message["params"] for message in messages if message.get("method") == "run.event"]
        assert (event["request"], event["type"], event["output"]) == ("listen", "process_exited", "done\n")

        peer.send(id=3, method="call", params={"session": session, **terminal(f"echo so far; {sleep}")})
        assert eventually(lambda: is_running(sleep))
        peer.send(method="cancel", params={"request": 3})
        reply = peer.receive()["result"]["result"]
        assert (reply["output"], reply["exit_code"]) == ("so far\n\n[Command interrupted]", 130)

        peer.ask("call", session=session, **terminal(sleep, background=True))
        assert eventually(lambda: is_running(sleep))
    assert eventually(lambda: not is_running(sleep))


def test_the_sdk_calls_over_a_url_and_during_a_run(server):
    def release():
        return session.terminal("touch released")

    with server.sandbox(tools=[release, "terminal"]) as box, box.session() as session:
        result = session.execute("import os, hermes_tools\nhermes_tools.release()\nos.listdir()")
        assert result.value == ["released"]
        with pytest.raises(ToolDenied):
            session.process("list")


def test_the_sdk_warns_of_files_that_vanish():
    with Sandbox(tools=["write_file"]) as box, pytest.warns(UserWarning, match="a.txt"):
        assert box.call("write_file", {"path": "a.txt", "content": "é"})["bytes_written"] == 2


def test_the_async_sdk():
    async def approve(name, arguments):
        return "once"

    async def main():
        async with AsyncSandbox(tools=["terminal", "process"], approve=approve) as box, box.session() as session:
            assert (await box.terminal("mkdir a; rm -r a; echo ran"))["output"] == "ran\n"
            started = await session.terminal("cat", background=True, notify_on_complete=True)
            both = asyncio.gather(
                session.events(30), session.events(30), session.process("close", started["session_id"])
            )
            first, second, _ = await both
            assert [event["session_id"] for event in first + second] == [started["session_id"]]
            with pytest.raises(ToolError, match="has no process"):
                await session.process("poll", "other")

    asyncio.run(main())


def test_mcp_offers_the_terminal_only_when_it_is_granted():
    def names(host):
        return [tool["name"] for tool in host.ask("tools/list")["result"]["tools"]]

    with Host("--tools=write_file") as host:
        assert names(host) == ["execute_code"]
        assert "error" in host.ask("tools/call", **terminal("true"))
    with Host(TOOLS) as host:

        def texts(**call):
            return [block["text"] for block in host.ask("tools/call", **call)["result"]["content"]]

        assert names(host) == ["execute_code", "terminal", "process"]
        said, handle = texts(**terminal("export A=1; echo hi", session="new"))
        session = handle.removeprefix("[session]\n")
        assert said == '{"exit_code": 0}\n[output]\nhi\n'
        assert (
            host.text("from hermes_tools import terminal\nterminal('echo $A')['output']", session=session)
            == "[value]\n1"
        )
        (long,) = texts(**terminal("seq 100000", session=session))
        assert len(long) <= 50_000 and long.endswith("100000\n")
        (started,) = texts(**terminal("read", session=session, background=True, notify_on_complete=True))
        named = {"session": session, "session_id": json.loads(started.split("\n")[0])["session_id"]}
        heard = [
            text
            for action in ("submit", "wait", "poll")
            for text in texts(name="process", arguments={"action": action, **named})
        ]
        assert sum(text.startswith('[event]\n{"type":"process_exited"') for text in heard) == 1
        assert host.ask("tools/call", **terminal("rm -r a"))["result"]["isError"]
