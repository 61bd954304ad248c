"""The caller's tools, over a WebSocket and over plain HTTP."""

import asyncio
import concurrent.futures
import contextlib
import json
import socket
import threading

import pytest
from harness import Server, eventually, value_of
from test_server import ASK, EVENTS, answer, events_of, figures, load, logged, open_session, refusal, run
from test_server_access import GRADER, ONE
from toolcell import AsyncSandbox, ConnectionLostError, RefusedError, Sandbox, SessionEndedError, Tool, current_trace_id
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

SLEEP = "import time\nprint('asleep')\ntime.sleep(100)"
TRY = """
from hermes_tools import ToolError, call
def attempt(name, **arguments):
    try:
        return call(name, arguments)
    except ToolError as error:
        return type(error).__name__
"""
VALUE = {"text": "é\n\u2028\0😀", "numbers": [2**70, -0.1, 1e300], "nothing": None, "error": {"result": False}}
REFUND = {"name": "refund", "needs_approval": True}
CLICK = {"name": "click", "toolset": "desktop_ui"}


def echo(value):
    return value


class Peer:
    """A JSON-RPC client, as one in another language would be."""

    def __init__(self, socket):
        self.socket = socket

    def send(self, **message):
        self.socket.send(json.dumps({"jsonrpc": "2.0", **message}, indent=2))

    def receive(self):
        return json.loads(self.socket.recv(timeout=60))

    def ask(self, method, id=1, **params):
        """Returns the next message, which may be the server's own request."""
        self.send(id=id, method=method, params=params)
        return self.receive()

    def reply(self, request, **outcome):
        self.send(id=request["id"], **outcome)
        return self.receive()


@contextlib.contextmanager
def peer_of(server, headers=()):
    url, headers = f"ws://127.0.0.1:{server.port}/v1/ws", server.headers | dict(headers)
    with connect(url, additional_headers=headers, proxy=None, max_size=None) as socket:
        yield Peer(socket)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    (folder / "profile.toml").write_text("[tools]\nask = ['write_file']\n[limits]\nmessage_mb = 1\nmax_concurrency = 8")
    (folder / "server.toml").write_text("profile = 'profile.toml'\n[users]\ngrader = 'graders-token'")
    options = ["--config", folder / "server.toml", "--tools=read_file,write_file,search_files"]
    with Server(*options, environment={"HERMES_DESKTOP": "1", "TOOLCELL_SOURCE": "desktop"}) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture
def peer(server):
    with peer_of(server) as peer:
        yield peer


def test_a_call_goes_to_the_caller_and_its_result_comes_back_unchanged(server):
    with peer_of(server, {"X-Trace-ID": "of-the-socket"}) as peer:
        code = f"from hermes_tools import ask\nask(value={VALUE!r})"
        call = peer.ask("execute", id="run é", code=code, tools=[{"name": "ask"}])
        assert (call["jsonrpc"], call["method"]) == ("2.0", "tool.call")
        assert call["params"] == {
            "name": "ask",
            "arguments": {"value": VALUE},
            "request": "run é",
            "trace_id": "of-the-socket",
        }
        reply = peer.reply(call, result=VALUE)
        assert (reply["id"], reply["result"]["value"], reply["result"]["trace_id"]) == ("run é", VALUE, "of-the-socket")


@pytest.mark.parametrize(
    ("outcome", "hint"),
    [
        ({"error": {"code": 1, "message": "no stock"}}, "no stock"),
        ({"error": "no stock"}, "no stock"),
        ({"result": float("nan")}, "refused"),
        ({"result": "x" * (3 << 19)}, "message_mb"),
    ],
    ids=["error", "text", "not JSON", "too large"],
)
def test_a_tool_that_fails_raises_in_the_script(peer, outcome, hint):
    result = peer.reply(peer.ask("execute", **ASK), **outcome)["result"]
    assert ("ToolError" in result["error"], hint in result["error"], result["tool_calls_failed"]) == (True, True, 1)


def test_calls_can_be_answered_in_any_order(peer):
    code = "from hermes_tools import ask\nask.map([{'n': n} for n in range(5)])"
    calls = [peer.ask("execute", code=code, tools=ASK["tools"]), *(peer.receive() for _ in range(4))]
    for call in reversed(calls):
        peer.send(id=call["id"], result=call["params"]["arguments"]["n"], error=None)
    assert peer.receive()["result"]["value"] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("message", "id", "code"),
    [
        ("{", None, -32700),
        (b"\xff", None, -32700),
        ("7", None, -32600),
        ('[{"method": "describe"}]', None, -32600),
        ('{"id": 1}', 1, -32600),
        ('{"id": 1, "method": 7}', 1, -32600),
        ('{"id": 1, "method": "nothing"}', 1, -32601),
        ('{"id": 1, "method": "execute"}', 1, -32602),
        ('{"id": 1, "method": "execute", "params": ["1"]}', 1, -32602),
        ('{"id": 1, "method": "execute", "params": {"code": "1", "workspace": "."}}', 1, -32602),
        ('{"id": 1, "method": "session.open", "params": {"workspace": "."}}', 1, -32602),
        pytest.param(
            json.dumps({"id": 1, "method": "execute", "params": {"code": " " * (3 << 19)}}), 1, -32600, id="large"
        ),
    ],
)
def test_a_bad_message_gets_an_error_and_the_connection_goes_on(peer, message, id, code):
    peer.socket.send(message)
    reply = peer.receive()
    assert (reply["id"], reply["error"]["code"]) == (id, code)
    assert peer.ask("execute", code="1")["result"]["value"] == 1


def test_notifications_and_stray_replies_get_no_answer(peer):
    peer.send(method="nothing")
    peer.send(method="cancel", params={"request": 9})
    peer.send(id=99, result=1)
    assert peer.ask("execute", id=2, code="1")["id"] == 2


# The second is more than the sockets' buffers hold, so its client is still sending when the server closes.
@pytest.mark.parametrize("mebibytes", [3, 40])
def test_a_message_far_too_large_closes_the_connection_with_its_reason(peer, mebibytes):
    peer.send(id=1, method="execute", params={"code": " " * (mebibytes << 20)})
    with pytest.raises(ConnectionClosed) as closed:
        peer.receive()
    assert closed.value.rcvd and closed.value.rcvd.code == 1009


def test_cancel_interrupts_the_run_that_it_names(peer):
    call = peer.ask("execute", id="a", **ASK)
    assert peer.ask("execute", id="a", code="1")["error"]["data"]["kind"] == "invalid"
    assert peer.ask("cancel", request="b")["result"] is False
    replies = {reply["id"]: reply["result"] for reply in (peer.ask("cancel", request="a"), peer.receive())}
    assert (replies[1], replies["a"]["status"]) == (True, "interrupted")
    peer.send(id=call["id"], result="too late")
    assert peer.ask("execute", id="a", code="1")["result"]["value"] == 1


def test_initialize_serves_the_requests_that_bring_no_tools(peer):
    assert sorted(peer.ask("initialize", tools=ASK["tools"])["result"]) == ["isolation", "python", "version"]
    assert "ask(" in peer.ask("describe")["result"]["description"]
    assert peer.reply(peer.ask("execute", code=ASK["code"]), result=1)["result"]["value"] == 1
    assert "ImportError" in peer.ask("execute", code=ASK["code"], tools=[])["result"]["error"]


def test_events_are_notifications_that_come_before_the_result(peer):
    event = peer.ask("execute", id=7, code="import os\nos.write(1, b'hi')", stream=True)
    params = {"request": 7, "type": "output", "stream": "stdout", "text": "hi"}
    assert (event, peer.receive()["result"]["output"]) == (
        {"jsonrpc": "2.0", "method": "run.event", "params": params},
        "hi",
    )


def test_a_connection_has_its_own_sessions_calls_and_runs(server, client, peer):
    session = peer.ask("session.open", tools=ASK["tools"])["result"]["id"]
    call = peer.ask("execute", code=ASK["code"], session=session)
    with peer_of(server) as other:
        other.send(id=call["id"], result="from another connection")
        assert other.ask("cancel", request=1)["result"] is False
        asked = {"execute": ONE, "describe": {}, "session.narrow": {"allow": []}}
        for method in [*asked, "session.fork", "session.reset", "session.close"]:
            assert other.ask(method, session=session, **asked.get(method, {}))["error"]["data"]["kind"] == "not_found"
    assert refusal(client.delete(f"/v1/sessions/{session}")) == (404, "not_found")
    assert peer.reply(call, result="mine")["result"]["value"] == "mine"


def test_a_user_has_their_own_sessions_and_pauses(server, client):
    session = open_session(client)
    fork = "/v1/sessions/" + client.post(f"{session}/fork").json()["id"]
    pause = run(client, route=f"{session}/execute", **ASK)
    for route in (session, fork):
        for action, body in [
            ("execute", ONE),
            ("execute", answer(pause)),
            ("fork", {}),
            ("reset", {}),
            ("narrow", {"allow": []}),
        ]:
            assert refusal(client.post(f"{route}/{action}", json=body, headers=GRADER)) == (404, "not_found")
        assert refusal(client.delete(route, headers=GRADER)) == (404, "not_found")
    with peer_of(server, GRADER) as other:
        assert other.ask("execute", code="1", session=session.split("/")[-1])["error"]["data"]["kind"] == "not_found"
    with server.client() as reconnected:
        assert reconnected.post(f"{session}/execute", json=answer(pause, 1)).json()["value"] == 1
    assert [client.delete(route).status_code for route in (session, fork)] == [200, 200]
    assert [client.delete(session, headers=headers).status_code for headers in ({}, GRADER)] == [410, 404]


@pytest.mark.parametrize("is_abrupt", [False, True])
def test_a_dropped_connection_ends_its_calls_runs_and_sessions(server, client, is_abrupt):
    assert eventually(lambda: load(client) == (0, 0) and figures(client)["sessions"] == 0)
    trace_id = f"dropped-{is_abrupt}"
    with peer_of(server) as peer:
        session = peer.ask("session.open")["result"]["id"]
        peer.ask("session.fork", session=session)
        assert peer.ask("execute", session=session, trace_id=trace_id, **ASK)["method"] == "tool.call"
        assert peer.ask("execute", id=2, code=SLEEP, stream=True)["method"] == "run.event"
        if is_abrupt:
            peer.socket.socket.shutdown(socket.SHUT_RDWR)
    assert peer.socket.close_code == (1006 if is_abrupt else 1000)
    assert eventually(lambda: load(client) == (0, 0) and figures(client)["sessions"] == 0)
    assert eventually(lambda: logged(server, trace_id).get("audit"))["outcome"] in ("failed", "cancelled")


def test_a_run_pauses_over_http_and_goes_on_with_its_results(client):
    pause = run(
        client, f"from hermes_tools import ask\nprint('once')\n[ask(value={VALUE!r}), ask()]", tools=ASK["tools"]
    )
    assert (pause["status"], pause["tool_calls"]) == (
        "tool_call_required",
        [{"id": "call_1", "name": "ask", "input": {"value": VALUE}}],
    )
    second = client.post("/v1/execute", content=json.dumps(answer(pause, VALUE), indent=2).replace("\n", "\r\n")).json()
    assert refusal(client.post("/v1/execute", json=answer(pause))) == (404, "not_found")
    result = client.post("/v1/execute", json=answer(second)).json()
    assert (result["value"], result["output"], result["tool_calls_made"]) == ([VALUE, None], "once\n", 2)


def test_more_calls_than_may_be_in_flight_come_in_several_pauses(client):
    step, sizes = (
        run(client, "from hermes_tools import ask\nask.map([{'n': n} for n in range(30)])", tools=ASK["tools"]),
        [],
    )
    while calls := step.get("tool_calls"):
        sizes.append(len(calls))
        results = [{"call_id": call["id"], "result": call["input"]["n"]} for call in reversed(calls)]
        step = client.post("/v1/execute", json=answer(step) | {"tool_results": results}).json()
    assert (step["value"], 1 < max(sizes) <= 8) == ([*range(30)], True)


@pytest.mark.parametrize("ids", [[], ["call_2"], ["call_1", "call_1"], ["call_1", "call_2"]], ids=str)
def test_wrong_results_are_refused_and_the_run_still_waits(client, ids):
    pause = run(client, **ASK)
    wrong = answer(pause) | {"tool_results": [{"call_id": id, "result": 0} for id in ids]}
    assert refusal(client.post("/v1/execute", json=wrong)) == (400, "invalid")
    assert client.post("/v1/execute", json=answer(pause, 1)).json()["value"] == 1


def test_a_failure_that_is_posted_raises_in_the_script(client):
    failure = {"call_id": "call_1", "is_error": True, "error_message": "no stock"}
    result = client.post("/v1/execute", json=answer(run(client, **ASK)) | {"tool_results": [failure]}).json()
    assert ("ToolError" in result["error"], "no stock" in result["error"], result["tool_calls_failed"]) == (
        True,
        True,
        1,
    )


def test_a_misspelt_result_does_not_pass_for_null(client):
    pause = run(client, **ASK)
    response = client.post(
        "/v1/execute", json=answer(pause) | {"tool_results": [{"call_id": "call_1", "error": "no stock"}]}
    )
    client.post("/v1/execute", json=answer(pause))
    assert response.json().get("status") != "success"


def test_the_time_limit_goes_on_during_a_pause(client):
    pause = run(client, timeout=1, **ASK)
    assert eventually(lambda: load(client) == (0, 0))
    assert client.post("/v1/execute", json=answer(pause)).json()["status"] == "timeout"


def test_closing_a_session_ends_its_paused_run(client):
    session = open_session(client, tools=ASK["tools"])
    pause = run(client, ASK["code"], f"{session}/execute")
    assert client.delete(session).status_code == 200
    assert client.post(f"{session}/execute", json=answer(pause)).json()["status"] == "interrupted"


def test_a_stream_ends_at_a_pause_and_goes_on_after_it(client):
    first = [*events_of(client.post("/v1/execute", json=ASK, headers=EVENTS))]
    second = [*events_of(client.post("/v1/execute", json=answer(first[-1][1], 1), headers=EVENTS))]
    assert ([name for name, _ in first + second], second[-1][1]["value"]) == (
        ["tool_call", "pause", "tool_result", "result"],
        1,
    )


def test_a_call_with_bad_arguments_never_reaches_the_caller(client):
    tool = {
        "name": "ask",
        "input_schema": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]},
    }
    result = run(client, TRY + "attempt('ask', n='1'), attempt('ask'), attempt('other')", tools=[tool])
    assert (result["value"], result["tool_calls_made"]) == (["ToolDenied"] * 3, 0)


def test_with_nobody_to_ask_the_answer_is_no(server, client, peer):
    code = TRY + "attempt('refund'), attempt('write_file', path='a', content='')"
    with server.sandbox(tools=[Tool(lambda: 1, "refund", needs_approval=True)]) as box:
        values = [
            box.execute(code).value,
            run(client, code, tools=[REFUND])["value"],
            peer.ask("execute", code=code, tools=[REFUND])["result"]["value"],
        ]
    assert values == [["ToolDenied"] * 2] * 3


@pytest.mark.parametrize("verdict", [True, False, None, 1, "true", {"approved": True}], ids=repr)
def test_only_true_approves(client, peer, verdict):
    body = {"code": TRY + "attempt('refund', amount=5)", "tools": [REFUND], "approvals": True}
    pause, question = run(client, **body), peer.ask("execute", **body)
    reasons = [{"rule": "tool:refund", "reason": "Every call of this tool needs it."}]
    assert (pause["tool_calls"], pause["approvals"]) == (
        [],
        [{"id": "call_1", "name": "refund", "input": {"amount": 5}, "reasons": reasons}],
    )
    assert (question["method"], question["params"]["arguments"]) == ("tool.approve", {"amount": 5})
    by_http, by_socket = (
        client.post("/v1/execute", json=answer(pause, verdict)).json(),
        peer.reply(question, result=verdict),
    )
    if verdict is True:
        by_http, by_socket = (
            client.post("/v1/execute", json=answer(by_http, "paid")).json(),
            peer.reply(by_socket, result="paid"),
        )
    assert [by_http["value"], by_socket["result"]["value"]] == ["paid" if verdict is True else "ToolDenied"] * 2


def test_the_sdk_is_asked_about_each_call_and_an_approver_that_raises_says_no(server):
    with server.sandbox(approve=lambda name, arguments: {"yes": True, "no": False}[arguments["path"]]) as box:
        result = box.execute(
            TRY + "[attempt('write_file', path=path, content='') == 'ToolDenied' for path in ('yes', 'no', '?')]"
        )
    assert (result.value, result.discarded) == ([False, True, True], ["yes"])


@pytest.mark.parametrize("source", ["desktop", "cli", None])
def test_a_toolset_is_granted_only_to_its_source(server, client, source):
    code, is_granted = "import hermes_tools\nhasattr(hermes_tools, 'click')", source == "desktop"
    session = open_session(client, source=source)
    found = [
        run(client, code, tools=[CLICK], source=source)["value"],
        run(client, code, f"{session}/execute", tools=[CLICK])["value"],
    ]
    assert refusal(client.post(f"{session}/execute", json=ONE | {"source": "desktop"})) == (400, "invalid")
    client.delete(session)
    with server.sandbox(tools=[Tool(lambda: 1, "click", toolset="desktop_ui")], source=source) as box:
        found += [
            box.execute(code).value,
            box.session().fork().execute(code).value,
            "click" in box.tool_definition()["description"],
        ]
        assert (found, box.execute(TRY + "attempt('click')").value) == (
            [is_granted] * 5,
            1 if is_granted else "ToolDenied",
        )


@pytest.mark.parametrize("brought_by", ["session", "run"])
def test_narrowing_holds_from_the_next_call_of_a_running_script(client, brought_by):
    tools = {brought_by: [{"name": "ask"}, {"name": "keep"}]}
    session = open_session(client, tools=tools.get("session"))
    pause = run(
        client, TRY + "attempt('ask'), attempt('ask'), attempt('keep')", f"{session}/execute", tools=tools.get("run")
    )
    try:
        narrowed = client.post(f"{session}/narrow", json={"allow": ["keep"]})
        assert narrowed.status_code == 200, narrowed.text
        pause = client.post(f"{session}/execute", json=answer(pause, 1)).json()
        assert client.post(f"{session}/execute", json=answer(pause, 2)).json()["value"] == [1, "ToolDenied", 2]
    finally:
        client.delete(session)


def test_a_narrowed_session_cannot_be_widened(peer):
    session = peer.ask("session.open", tools=ASK["tools"])["result"]["id"]
    fork = peer.ask("session.fork", session=session)["result"]["id"]
    peer.ask("session.narrow", session=session, allow=["read_file"])
    peer.ask("session.reset", session=session)
    for id in (session, fork):
        assert "error" in peer.ask("session.narrow", session=id, allow=["ask"])
        assert "error" in peer.ask("execute", session=id, code="1", allow=["ask"])
        result = peer.ask(
            "execute", session=id, code=TRY + "attempt('ask'), attempt('search_files', pattern='a')", tools=ASK["tools"]
        )
        assert result["result"]["value"] == ["ToolDenied"] * 2


def test_narrowing_stops_a_call_that_waits_for_approval(peer):
    session = peer.ask("session.open", tools=[REFUND])["result"]["id"]
    question = peer.ask("execute", session=session, code=TRY + "attempt('refund')", approvals=True)
    assert peer.ask("session.narrow", id=2, session=session, allow=[])["result"] == {}
    assert peer.reply(question, result=True).get("result", {}).get("value") == "ToolDenied"


def test_sandboxes_on_one_server_each_answer_their_own_calls(server):
    def visit(n):
        with server.sandbox(tools=[Tool(lambda: [n, current_trace_id()], "who")]) as box:
            return value_of(box.execute("from hermes_tools import who\nwho.map([{}] * 20)", trace_id=f"t{n}"))

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert [*pool.map(visit, range(6))] == [[[n, f"t{n}"]] * 20 for n in range(6)]


@pytest.mark.parametrize("url", ["http://127.0.0.1:{}/", "ws://localhost:{}/v1/ws"])
def test_the_sdk_takes_either_url_and_the_token_from_the_environment(server, monkeypatch, url):
    monkeypatch.setenv("TOOLCELL_TOKEN", server.token)
    with Sandbox([echo], url=url.format(server.port)) as box:
        assert value_of(box.execute(f"from hermes_tools import echo\necho({VALUE!r})")) == VALUE


def test_the_sdk_says_why_it_cannot_use_a_server(server):
    with pytest.raises(RefusedError, match="token"):
        Sandbox(url=server.url, token="wrong")
    with pytest.raises(ValueError, match="workspace"):
        server.sandbox(workspace=".")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(RefusedError, match="could not reach"):
            Sandbox(url=f"http://127.0.0.1:{deaf.getsockname()[1]}", token="any")


@pytest.mark.parametrize("more", [{"allow": ["search_files"]}, {"timeout": 60}], ids=str)
def test_a_run_cannot_ask_for_more_than_its_remote_sandbox_has(server, more):
    with server.sandbox(tools=["read_file"], timeout=30) as box:
        assert value_of(box.execute(TRY + "attempt('search_files', pattern='a')")) == "ToolDenied"
        with pytest.raises(RefusedError):
            box.execute("1", **more)


@pytest.mark.parametrize("size", [3 << 19, 3 << 20])
def test_a_result_that_is_too_large_fails_only_its_call(server, size):
    with server.sandbox(tools=[Tool(lambda: "x" * size, "large")]) as box, box.session() as session:
        assert value_of(session.execute(TRY + "attempt('large')")) == "ToolError"


def test_on_event_hears_of_a_run_on_the_callers_thread_and_can_cancel_it(server, client):
    heard = []
    with server.sandbox(tools=[echo]) as box:
        box.execute(
            "from hermes_tools import echo\nprint(echo('hi'))",
            on_event=lambda event: heard.append(event | {"on": threading.get_ident()}),
        )
        assert [event["type"] for event in heard[:3]] == ["tool_call", "tool_result", "output"]
        assert ("".join(event["text"] for event in heard[2:]), {event["on"] for event in heard}) == (
            "hi\n",
            {threading.get_ident()},
        )
        with pytest.raises(ZeroDivisionError):
            box.execute(SLEEP, on_event=lambda event: 1 / 0)
        assert eventually(lambda: load(client) == (0, 0))
        assert value_of(box.execute("1")) == 1


def test_the_async_sandbox_runs_tools_events_and_sessions_on_its_loop_and_can_be_cancelled(server, client):
    async def main():
        loop, started = asyncio.get_running_loop(), asyncio.Event()

        async def here(*_):
            started.set()
            return asyncio.get_running_loop() is loop

        tools = [Tool(lambda: here(), "here", needs_approval=True)]
        async with (
            AsyncSandbox(tools, url=server.url, token=server.token, approve=here) as box,
            box.session() as session,
        ):
            results = await asyncio.gather(
                *(door.execute("from hermes_tools import here\nhere()") for door in (box, box, session))
            )
            started.clear()
            sleeping = asyncio.create_task(session.execute(SLEEP, on_event=here))
            await started.wait()
            sleeping.cancel()
            return [*map(value_of, results), value_of(await session.execute("callable(here)"))]

    assert asyncio.run(main()) == [True] * 4


def test_the_sdk_says_when_its_server_has_gone():
    with Server() as server, server.sandbox() as box:
        session = box.session()
        with pytest.raises(ConnectionLostError):
            box.execute(SLEEP, on_event=lambda event: server.process.kill())
        with Server(f"--port={server.port}", environment={"TOOLCELL_TOKEN": server.token}):
            with pytest.raises(SessionEndedError):
                session.execute("1")
            assert value_of(box.execute("1")) == 1
