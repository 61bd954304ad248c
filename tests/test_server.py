"""`toolcell serve` over HTTP: routes, errors, files, events, batches, traces, logs and metrics."""

import base64
import concurrent.futures
import json
import re

import pytest
from harness import Server, eventually

TRACE = "0af7651916cd43dd8448eb211c80319c"
TRACEPARENT = f"00-{TRACE}-b7ad6b7169203331-01"
EVENTS = {"Accept": "text/event-stream"}
ASK = {"code": "from hermes_tools import ask\nask()", "tools": [{"name": "ask"}]}


def run(client, code, route="/v1/execute", **fields):
    response = client.post(route, json={"code": code, **fields})
    assert response.status_code == 200, response.text
    return response.json()


def answer(pause, result=None):
    results = [{"call_id": call["id"], "result": result} for call in pause["tool_calls"] + pause.get("approvals", [])]
    return {"continuation_token": pause["continuation_token"], "tool_results": results}


def open_session(client, **fields):
    return "/v1/sessions/" + client.post("/v1/sessions", json=fields).raise_for_status().json()["id"]


def refusal(response):
    assert (response.headers["content-type"], list(response.json())) == ("application/json", ["error"]), response.text
    assert sorted(response.json()["error"]) == ["kind", "message"]
    return response.status_code, response.json()["error"]["kind"]


def events_of(response):
    assert response.headers["content-type"] == "text/event-stream"
    name = None
    # Not `iter_lines`, which also ends a line at U+2028.
    unread = b""
    for part in response.iter_bytes():
        *lines, unread = (unread + part).split(b"\n")
        for field, _, text in (line.decode().partition(": ") for line in lines):
            name = text if field == "event" else name
            if field == "data":
                yield name, json.loads(text)


def figures(client):
    lines = client.get("/metrics").raise_for_status().text.splitlines()
    pairs = (line.removeprefix("toolcell_").rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return {name: float(value) for name, value in pairs}


def load(client):
    now = figures(client)
    return now["queue_depth"], now["runs_in_progress"]


def logged(server, trace_id):
    lines = map(json.loads, server.log_file.read_text().split("\n")[:-1])
    return {line["target"].removeprefix("toolcell::"): line for line in lines if line.get("trace_id") == trace_id}


@pytest.fixture(scope="module")
def server():
    with Server("--tools=read_file,write_file", "--timeout=60", "--memory-mb=512") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module", params=["HTTP/1.1", "HTTP/2"])
def either(server, request):
    with server.client(http1=request.param == "HTTP/1.1", http2=request.param == "HTTP/2") as client:
        assert client.get("/health").http_version == request.param
        yield client


def test_the_result_has_every_field(either):
    result = run(either, "import sys\nprint(input())\nprint('e', file=sys.stderr)\n2**70", stdin="é\n")
    assert re.fullmatch("[0-9a-f]{32}", result.pop("trace_id"))
    assert all(0 < result.pop(name) < 1000 for name in ("duration_seconds", "cpu_seconds", "peak_memory_mb"))
    assert result == {
        **{"status": "success", "output": "é\n", "stderr": "e\n", "value": 2**70, "exit_code": 0},
        **dict.fromkeys(["error", "error_kind", "truncated"]),
        **{"tool_calls_made": 0, "tool_calls_failed": 0, "artifacts": [], "discarded": []},
        **{"isolation": "namespaces", "transport": "uds"},
    }


@pytest.mark.parametrize(
    ("code", "limits", "kind"),
    [
        ("1 / 0", {}, "exception"),
        ("def", {}, "exception"),
        ("\0", {}, "exception"),
        ("raise SystemExit(3)", {}, "exit"),
        ("import ctypes\nctypes.string_at(0)", {}, "signal"),
        ("import time\ntime.sleep(30)", {"timeout": 0.1}, "timeout"),
        ("import time\nx = b'x' * (200 << 20)\ntime.sleep(30)", {"memory_mb": 64}, "memory"),
    ],
)
def test_a_script_that_fails_is_a_result(client, code, limits, kind):
    assert run(client, code, **limits)["error_kind"] == kind


@pytest.mark.parametrize(
    "body",
    [
        b'\xef\xbb\xbf\r\n{\r\n"code": "x = 6\\r\\nx * 7"\r\n}\r\n',
        b'{"code": "\\ufeff42"}',
        b'{"code": "42", "stdin": null, "timeout": null, "files": null, "tools": null, "allow": null}',
        b'{"code": "42", "stream": null, "approvals": null}',
        b'{"code": "42", "timeout": 60, "memory_mb": 512, "files": {}, "tools": [], "allow": []}',
    ],
)
def test_bodies_as_clients_write_them(client, body):
    response = client.post("/v1/execute", content=body, headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert response.json().get("value") == 42, response.text


@pytest.mark.parametrize(
    ("body", "hint"),
    [
        (b"", "code"),
        (b"print(1)", "JSON"),
        (b'["1"]', "object"),
        (b'{"code": "1"', "EOF"),
        (b'{"code": "1"} {}', "trailing"),
        (b'{"code": "\xff"}', "code"),
        (b'{"code": "1", "timeout": 1e999}', "timeout"),
        pytest.param(b'{"code": "1", "tools": ' + b"[" * 50_000 + b"]" * 50_000 + b"}", "tools", id="deep"),
        ({"code": 1}, "code"),
        ({"timout": 1}, "timout"),
        ({"timeout": "1"}, "timeout"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": -1}, "timeout"),
        ({"timeout": 61}, "--timeout"),
        ({"memory_mb": 0}, "memory"),
        ({"memory_mb": 513}, "--memory-mb"),
        ({"allow": "read_file"}, "allow"),
        ({"allow": ["patch"]}, "patch"),
        ({"tools": [{}]}, "name"),
        ({"tools": [{"name": "twice"}] * 2}, "twice"),
        ({"tools": [{"name": "odd", "input_schema": {"type": 7}}]}, "odd"),
        ({"workspace": "."}, "files"),
        ({"session": "0"}, "/v1/sessions/"),
        ({"trace_id": "two words"}, "trace id"),
        ({"files": {"a": 1}}, "base64"),
        ({"files": {"a": {"base64": "!"}}}, "base64"),
        ({"continuation_token": "0"}, "tool_results"),
    ],
    ids=str,
)
def test_a_bad_request_is_told_what_is_wrong(client, body, hint):
    response = client.post("/v1/execute", content=body if isinstance(body, bytes) else json.dumps({"code": "1"} | body))
    assert refusal(response) == (400, "invalid")
    assert hint in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("method", "route", "status", "kind"),
    [
        ("GET", "/v1/nothing", 404, "not_found"),
        ("GET", "/v1/execute", 405, "invalid"),
        ("POST", "/health", 405, "invalid"),
        ("GET", "/v1/ws", 400, "invalid"),
        ("POST", "/v1/sessions/0/fork", 404, "not_found"),
        ("DELETE", "/v1/sessions/0", 404, "not_found"),
        ("DELETE", "/v1/sessions/%ff", 400, "invalid"),
    ],
)
def test_every_error_has_one_shape(either, method, route, status, kind):
    response = either.request(method, route)
    assert refusal(response) == (status, kind)
    assert ("allow" in response.headers, len(response.headers["x-trace-id"])) == (status == 405, 32)


def test_the_openapi_document_has_every_route_and_schema(client):
    document = client.get("/openapi.json").json()
    sessions = {f"/v1/sessions/{{id}}{rest}" for rest in ("", "/execute", "/fork", "/reset", "/narrow")}
    assert {"/health", "/metrics", "/v1/execute", "/v1/batch", "/v1/sessions", "/v1/ws", *sessions} <= {
        *document["paths"]
    }
    schemas = document["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document))) <= set(schemas)
    assert set(schemas["RunResult"]["required"]) <= set(run(client, "1")) <= set(schemas["RunResult"]["properties"])
    names = [operation["operationId"] for path in document["paths"].values() for operation in path.values()]
    assert len(names) == len(set(names))


def test_a_session_from_open_to_close(client):
    session = open_session(client, files={"n": "41"})
    assert (
        run(client, "x = int(open('n').read())\nopen('left', 'w').close()", f"{session}/execute")["variables"] == "kept"
    )
    fork = "/v1/sessions/" + client.post(f"{session}/fork").json()["id"]
    assert client.post(f"{session}/reset").status_code == 200
    assert "NameError" in run(client, "x", f"{session}/execute")["error"]
    assert run(client, "x + 1", f"{fork}/execute")["value"] == 42
    assert [client.delete(route).json() for route in (session, fork)] == [{"discarded": []}, {"discarded": ["left"]}]
    assert refusal(client.post(f"{session}/execute", json={"code": "1"})) == (410, "gone")


@pytest.mark.parametrize(
    "fields", [{"idle_timeout": 3601}, {"idle_timeout": 0}, {"workspace": "."}, {"code": "1"}], ids=str
)
def test_a_session_cannot_ask_for_more_than_the_server_has(client, fields):
    assert refusal(client.post("/v1/sessions", json=fields)) == (400, "invalid")


def test_files_arrive_byte_for_byte_and_only_for_their_run(client):
    data = bytes(range(256))
    files = {
        "é d/e/t.txt": "\ufeffa\r\n",
        "./data": {"base64": base64.encodebytes(data).decode()},
        "m.py": "n = 1",
        "0": "",
    }
    result = run(
        client, "import m\n[open(name, 'rb').read().hex() for name in ('é d/e/t.txt', 'data', '0')]", files=files
    )
    assert (result["value"], result["discarded"]) == (["efbbbf610d0a", data.hex(), ""], [])
    assert run(client, "import os\nos.listdir()")["value"] == []


@pytest.mark.parametrize(
    "names",
    [
        ["../a"],
        ["a/../../b"],
        ["{outside}/a"],
        [""],
        ["."],
        ["a\0"],
        ["a" * 300],
        ["a", "a/b"],
        [*map(str, range(10_001))],
    ],
    ids=lambda names: ascii(names)[:20],
)
@pytest.mark.parametrize("route", ["/v1/execute", "/v1/sessions"])
def test_names_that_cannot_be_files_of_the_workspace_are_refused(client, tmp_path, route, names):
    body = {"files": {name.format(outside=tmp_path): "" for name in names}} | ({"code": "1"} if "exec" in route else {})
    assert refusal(client.post(route, json=body)) == (400, "invalid")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["folder/new", "folder/kept", "file"])
def test_files_do_not_follow_a_link_out_of_the_workspace(client, tmp_path, name):
    (tmp_path / "kept").write_text("kept")
    route = open_session(client) + "/execute"
    links = f"import os\nos.symlink('{tmp_path}', 'folder')\nos.symlink('{tmp_path}/kept', 'file')"
    assert run(client, links, route)["status"] == "success"
    assert refusal(client.post(route, json={"code": "1", "files": {name: "changed"}})) == (400, "invalid")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"kept": "kept"}
    assert run(client, "1", route)["value"] == 1


@pytest.mark.parametrize(("headers", "fields"), [(EVENTS, {}), ({}, {"stream": True})], ids=["accept", "stream"])
def test_events_tell_of_output_and_calls_and_end_with_the_result(either, headers, fields):
    text = "é\r\n\nevent: result\ndata: {}\n\n\u2028"
    code = f"import sys\nfrom hermes_tools import *\nprint({text!r})\nprint('e', file=sys.stderr)\nwrite_file('a', '')\nread_file('b')"
    *events, (last, result) = events_of(either.post("/v1/execute", json={"code": code, **fields}, headers=headers))
    assert (last, result["output"], result["tool_calls_failed"]) == ("result", text + "\n", 1)
    for stream, field in [("stdout", "output"), ("stderr", "stderr")]:
        assert "".join(event["text"] for _, event in events if event.get("stream") == stream) == result[field]
    assert [
        (name, event["call"], event["name"], event.get("outcome")) for name, event in events if name != "output"
    ] == [
        ("tool_call", 1, "write_file", None),
        ("tool_result", 1, "write_file", "ok"),
        ("tool_call", 2, "read_file", None),
        ("tool_result", 2, "read_file", "failed"),
    ]


def test_output_comes_while_the_script_runs(either):
    session = open_session(either)
    body = {"code": "import time\nprint('early')\ntime.sleep(50)", "stream": True}
    with either.stream("POST", f"{session}/execute", json=body) as response:
        events = events_of(response)
        assert next(events)[1]["text"].startswith("early")
        either.delete(session)
        assert [*events][-1][1]["status"] == "interrupted"


def test_events_hold_all_the_output_with_no_character_split(either):
    *events, (_, result) = events_of(either.post("/v1/execute", json={"code": "print('€' * 700_000)", "stream": True}))
    assert "".join(event["text"] for _, event in events).count("€") == 700_000
    assert result["truncated"]["output"] > 0


def test_a_run_that_is_refused_once_its_stream_has_begun_ends_with_an_error(client):
    response = client.post("/v1/execute", json={"code": "1", "files": {"a": "", "a/b": ""}, "stream": True})
    assert [(name, event["error"]["kind"]) for name, event in events_of(response)] == [("error", "invalid")]


def test_a_batch_runs_one_script_on_many_inputs(either):
    body = {"code": "int(input()) * int(open('k').read())", "inputs": [*map(str, range(150))], "files": {"k": "3"}}
    response = either.post("/v1/batch", json=body)
    assert response.headers["content-type"] == "application/x-ndjson"
    lines = map(json.loads, response.iter_lines())
    assert sorted((line["index"], line["result"]["value"]) for line in lines) == [(n, 3 * n) for n in range(150)]


def test_each_run_of_a_batch_fails_alone(client):
    requests = [
        {"code": "1"},
        {"code": "1 / 0"},
        {"code": "1", "timeout": 61},
        ASK,
        {"code": "while 1: 1", "timeout": 0.1},
    ]
    lines = [line for _, line in events_of(client.post("/v1/batch", json={"requests": requests}, headers=EVENTS))]
    outcomes = {line["index"]: line["error"]["kind"] if "error" in line else line["result"]["status"] for line in lines}
    assert outcomes == dict(enumerate(["success", "error", "invalid", "invalid", "timeout"]))


def test_a_batch_gives_each_result_as_its_run_ends(client):
    with client.stream(
        "POST", "/v1/batch", json={"code": "import time\ntime.sleep(int(input()))", "inputs": ["50", "0"]}
    ) as response:
        assert json.loads(next(response.iter_lines()))["index"] == 1


@pytest.mark.parametrize("body", [{"requests": []}, {"code": "1", "inputs": []}], ids=str)
def test_an_empty_batch_has_no_lines(client, body):
    assert client.post("/v1/batch", json=body).raise_for_status().text == ""


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"code": "1"},
        {"requests": [], "code": "1"},
        {"code": "1", "inputs": [""], "timeout": 61},
        {"code": "1", "inputs": [""] * 100_001},
    ],
)
def test_a_bad_batch_is_refused_whole(client, body):
    assert refusal(client.post("/v1/batch", json=body)) == (400, "invalid")


def test_runs_that_share_an_http2_connection_get_their_own_answers(server):
    with server.client(http1=False, http2=True) as client, concurrent.futures.ThreadPoolExecutor(8) as pool:
        # httpx can number streams wrongly if threads open them at once, so they only read at once.
        bodies = ({"code": f"import time\ntime.sleep({8 - n} / 50)\n{n}", "stream": True} for n in range(8))
        responses = [
            client.send(client.build_request("POST", "/v1/execute", json=body), stream=True) for body in bodies
        ]
        assert [*pool.map(lambda response: [*events_of(response)][-1][1]["value"], responses)] == [*range(8)]


@pytest.mark.parametrize(
    ("headers", "fields", "trace_id"),
    [
        ({"X-Trace-ID": 'order-"7"'}, {}, 'order-"7"'),
        ({"traceparent": TRACEPARENT}, {}, TRACE),
        ({"X-Trace-ID": "x" * 128, "traceparent": TRACEPARENT}, {}, "x" * 128),
        ({"traceparent": "nonsense"}, {}, None),
        ({}, {"trace_id": "in-the-body"}, "in-the-body"),
    ],
    ids=["x-trace-id", "traceparent", "both", "made", "body"],
)
def test_a_trace_id_reaches_the_answer_and_each_line_of_the_log(server, client, headers, fields, trace_id):
    body = {"code": "from hermes_tools import write_file\nwrite_file('a', '')", **fields}
    response = client.post("/v1/execute", json=body, headers=headers)
    trace_id = trace_id or response.headers["x-trace-id"]
    assert (response.json()["trace_id"], response.headers["x-trace-id"]) == (trace_id, trace_id)
    trace = TRACE if TRACEPARENT in headers.values() else "[0-9a-f]{32}"
    assert re.fullmatch(f"00-{trace}-[0-9a-f]{{16}}-01", response.headers["traceparent"])
    assert eventually(lambda: set(logged(server, trace_id)) == {"http", "run", "audit"})


def test_a_run_keeps_its_trace_id_across_a_pause(client):
    pause = client.post("/v1/execute", json=ASK, headers={"X-Trace-ID": "paused"}).json()
    response = client.post("/v1/execute", json=answer(pause))
    assert [pause["trace_id"], response.json()["trace_id"], response.headers["x-trace-id"]] == ["paused"] * 3


@pytest.mark.parametrize("trace_id", [b"x" * 129, b"two words", "é".encode()])
def test_a_trace_id_that_could_spoil_a_log_is_refused(client, trace_id):
    assert refusal(client.post("/v1/execute", json={"code": "1"}, headers={"X-Trace-ID": trace_id})) == (400, "invalid")


def test_the_log_has_no_code_arguments_output_token_or_path(server, client):
    code = "from hermes_tools import *\nprint('private')\nwrite_file('private', 'private')\nread_file('private/x')"
    run(client, code, stdin="private", files={"private.txt": "private"})
    run(client, "from hermes_tools import *\nread_file(private='private')")
    client.post("/v1/execute", json={"code": "1", "files": {"private": "", "private/x": ""}})
    client.post("/v1/execute?private", json={"private": 1})
    client.get(f"/t/{server.token}/private", headers={"Authorization": "Bearer private"})
    session = open_session(client)
    client.delete(session, headers={"X-Trace-ID": "last"})
    line = eventually(lambda: logged(server, "last"))["http"]
    assert [line[name] for name in ("user", "method", "route", "status")] == [
        "admin",
        "DELETE",
        "/v1/sessions/{id}",
        200,
    ]
    assert not re.findall(f"private|{server.token}|{session}", server.log_file.read_text())


@pytest.mark.parametrize("level", ["warn", "off"])
def test_the_log_can_be_quietened(level):
    with Server(environment={"TOOLCELL_LOG": level}) as server, server.client() as client:
        run(client, "1")
        server.process.terminate()
        assert (server.process.wait(60), server.log_file.read_text()) == (0, "")


def test_metrics_count_what_has_happened():
    with Server("--tools=read_file") as server, server.client() as client:
        run(client, "1", open_session(client) + "/execute")
        run(client, "from hermes_tools import read_file\nread_file('missing')")
        run(client, **ASK)
        client.get("/a-path-of-the-caller's-choice")
        assert client.get("/metrics").text.endswith("# EOF\n")
        expected = {
            **{'runs_total{status="success"}': 1, 'runs_total{status="error"}': 1, "run_duration_seconds_count": 2},
            **{"tool_calls_total": 1, "tool_call_failures_total": 1, "queue_wait_seconds_count": 3},
            **{"sessions": 1, "runs_in_progress": 1, "queue_depth": 0},
            'http_responses_total{route="/v1/execute",code="200"}': 2,
            'http_responses_total{route="none",code="404"}': 1,
        }
        assert {name: value for name, value in figures(client).items() if name in expected} == expected
