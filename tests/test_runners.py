"""Other runners' APIs, as they are on the wire."""

import base64
import concurrent.futures
import json
import platform
import sys

import pytest
from harness import Server, eventually

FUSION, DIFY, PISTON, LIBRECHAT = ROUTES = ["/run_code", "/v1/sandbox/run", "/api/v2/execute", "/exec/programmatic"]
BOTH = "import sys\nprint('é')\nprint('e', file=sys.stderr)\n"
SLEEP = "import time\ntime.sleep(100)"
KILL = "import os\nos.kill(os.getpid(), 9)"


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def stranger(server):
    with server.client(headers={}) as client:
        yield client


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    profile = tmp_path_factory.mktemp("small") / "profile.toml"
    profile.write_text("[limits]\ntimeout_seconds = 3\nmemory_mb = 200\noutput_kb = 4\nmessage_mb = 1")
    with Server(f"--profile={profile}") as server, server.client() as client:
        yield client


def body(route, code="print(1)", **fields):
    return {
        FUSION: {"language": "python", "code": code, "run_timeout": 60},
        DIFY: {"language": "python3", "code": code, "preload": "", "enable_network": True},
        PISTON: {"language": "python", "version": "*", "files": [{"content": code}], "run_timeout": 60_000},
        LIBRECHAT: {"code": code, "tools": [], "timeout": 60_000},
    }[route] | fields


def answer(response, status=200):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    return response.json()


def run(http, route, code="print(1)", **fields):
    return answer(http.post(route, json=body(route, code, **fields)))


def stage(reply):
    return reply.get("run_result") or reply.get("data") or reply.get("run") or reply


def encoded(data):
    return base64.b64encode(data).decode()


def test_fusion_has_every_field(http):
    reply = run(http, FUSION, BOTH, compile_timeout=10, memory_limit_MB=-1, stdin=None, files={}, fetch_files=[])
    assert 0 < reply["run_result"].pop("execution_time") < 100
    assert reply == {
        **{"status": "Success", "message": "", "compile_result": None, "executor_pod_name": None, "files": {}},
        "run_result": {"status": "Finished", "return_code": 0, "stdout": "é\n", "stderr": "e\n"},
    }


@pytest.mark.parametrize(
    ("code", "fields", "expected"),
    [
        ("", {}, ("Success", "Finished", 0)),
        ("exit(0)", {}, ("Success", "Finished", 0)),
        ("exit(3)", {}, ("Failed", "Finished", 3)),
        ("1 / 0", {}, ("Failed", "Finished", 1)),
        ("def", {}, ("Failed", "Finished", 1)),
        (KILL, {}, ("Failed", "Finished", -9)),
        (SLEEP, {"run_timeout": 0.2}, ("Failed", "TimeLimitExceeded", None)),
        (SLEEP, {"run_timeout": 0}, ("Failed", "TimeLimitExceeded", None)),
    ],
)
def test_fusion_reports_each_outcome(http, code, fields, expected):
    reply = run(http, FUSION, code, **fields)
    assert (reply["status"], stage(reply)["status"], stage(reply)["return_code"], reply["message"]) == (*expected, "")


def test_fusion_runs_a_script_with_its_input(http):
    code = "import sys\nprint(__name__, repr(sys.stdin.read()))\n'not shown'"
    assert stage(run(http, FUSION, code, stdin="a\né"))["stdout"] == "__main__ 'a\\né'\n"


def test_fusion_takes_and_returns_files(http):
    files = {"lib/helper.py": encoded(b"N = 2"), "in.bin": encoded(b"\0\xff"), "none": None}
    code = "from lib.helper import N\nwith open('lib/out', 'wb') as out: out.write(open('in.bin', 'rb').read() * N)"
    reply = run(http, FUSION, code, files=files, fetch_files=["lib/out", "./in.bin", "none", "missing", "lib"])
    assert reply["files"] == {"lib/out": encoded(b"\0\xff\0\xff"), "./in.bin": encoded(b"\0\xff")}


def test_fusion_puts_the_files_beside_the_script(http):
    code = "import pathlib\nprint(pathlib.Path(__file__).with_name('a').read_text())"
    assert stage(run(http, FUSION, code, files={"a": encoded(b"A")}))["stdout"] == "A\n"


def test_fusion_returns_the_files_of_a_run_that_failed(http):
    assert run(http, FUSION, "open('a', 'w').close()\n1 / 0", fetch_files=["a"])["files"] == {"a": ""}


def test_fusion_does_not_fetch_through_a_link(http, tmp_path):
    (tmp_path / "secret").write_text("secret")
    code = f"import os\nos.symlink('{tmp_path}/secret', 'a')\nos.symlink('{tmp_path}', 'b')"
    reply = run(http, FUSION, code, fetch_files=["a", "b/secret"])
    assert (reply["status"], reply["files"]) == ("Success", {})


@pytest.mark.parametrize(
    ("sent", "field"),
    [
        ({"language": "python"}, "code"),
        ({"code": ""}, "language"),
        (body(FUSION, language="cpp"), "language"),
        (body(FUSION, run_timeout="soon"), "run_timeout"),
        (body(FUSION, files={"a": "?"}), "files"),
        (body(FUSION, files={"../a": ""}), "files"),
        (body(FUSION, fetch_files=["../a"]), "fetch_files"),
    ],
)
def test_fusion_names_the_bad_field(http, sent, field):
    (detail,) = answer(http.post(FUSION, json=sent), 422)["detail"]
    assert (set(detail), detail["loc"][:2]) == ({"loc", "msg", "type"}, ["body", field])


def test_dify_has_every_field_and_no_error_for_stderr_alone(http):
    data = {"stdout": "é\n", "stderr": "e\n", "error": "", "exit_code": 0}
    assert run(http, DIFY, BOTH, preload="1 / 0") == {"code": 0, "message": "success", "data": data}


@pytest.mark.parametrize(
    ("code", "exit_code", "words"),
    [(BOTH + "exit(3)", 3, "\ne\n"), ("1 / 0", 255, "ZeroDivisionError"), ("def", 255, "Syntax"), (KILL, -1, "KILL")],
)
def test_dify_reports_each_failure(http, code, exit_code, words):
    reply = run(http, DIFY, code)
    assert (reply["code"], stage(reply)["exit_code"]) == (0, exit_code)
    assert stage(reply)["error"].startswith(f"process exited with code {exit_code}\n")
    assert words in stage(reply)["error"]


def test_dify_gets_its_output_whole_or_an_error(small):
    assert stage(run(small, DIFY, "print('x' * 500_000)"))["stdout"] == "x" * 500_000 + "\n"
    assert "message_mb" in stage(run(small, DIFY, "print('x' * 2_000_000)"))["error"]


def test_dify_gets_no_network_by_asking(http, server):
    code = f"import socket\nsocket.create_connection(('127.0.0.1', {server.port}))"
    assert stage(run(http, DIFY, code))["exit_code"] == 255


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (body(DIFY, language="nodejs"), "unsupported language"),
        (body(DIFY, ""), "code"),
        ({"language": "python3"}, "code"),
        ({"code": "1"}, "language"),
    ],
)
def test_dify_refuses_in_its_own_form(http, sent, words):
    reply = answer(http.post(DIFY, json=sent), 400)
    assert words in reply.pop("message")
    assert reply == {"code": -400, "data": None}


def test_piston_has_every_field(http):
    reply = run(http, PISTON, BOTH)
    assert all(type(reply["run"].pop(name)) is int for name in ("cpu_time", "wall_time", "memory"))
    assert sorted(reply["run"].pop("output").split()) == ["e", "é"]
    assert reply == {
        **{"language": "python", "version": platform.python_version()},
        "run": {"stdout": "é\n", "stderr": "e\n", "code": 0, "signal": None, "message": None, "status": None},
    }


@pytest.mark.parametrize(
    ("code", "fields", "expected"),
    [
        ("exit(3)", {}, ("RE", 3, None)),
        ("1 / 0", {}, ("RE", 1, None)),
        (KILL, {}, ("SG", None, "SIGKILL")),
        (SLEEP, {"run_timeout": 200}, ("TO", None, "SIGKILL")),
        (SLEEP, {"run_timeout": None}, ("TO", None, "SIGKILL")),
        ("print('x' * 2_000_000)", {}, ("OL", 0, None)),
        ("import sys\nsys.stderr.write('x' * 2_000_000)", {}, ("EL", 0, None)),
    ],
)
def test_piston_reports_each_failure(http, code, fields, expected):
    ran = stage(run(http, PISTON, code, **fields))
    assert (ran["status"], ran["code"], ran["signal"]) == expected
    assert ran["message"]


def test_piston_joins_both_streams_in_their_order(http):
    code = "import os, time\nfor stream in (2, 1, 2):\n  os.write(stream, b'%d' % stream)\n  time.sleep(1)"
    assert stage(run(http, PISTON, code))["output"] == "212"


def test_piston_lists_the_names_that_it_answers_to(http):
    version, aliases = platform.python_version(), ["py", "py3", "python3", "python{}.{}".format(*sys.version_info)]
    assert answer(http.get("/api/v2/runtimes/")) == [{"language": "python", "version": version, "aliases": aliases}]
    assert {run(http, PISTON, language=alias, version=version)["language"] for alias in aliases} == {"python"}


@pytest.mark.parametrize("stdin", ["a", "a\n"])
def test_piston_passes_arguments_and_ends_the_input_with_a_newline(http, stdin):
    ran = run(http, PISTON, "import sys\nprint([*sys.argv[1:], sys.stdin.read()])", stdin=stdin, args=["-c", "b c", ""])
    assert stage(ran)["stdout"] == "['-c', 'b c', '', 'a\\n']\n"


def test_piston_runs_the_first_file_of_text_among_the_others(http):
    code = (
        "import os, helper\nprint(os.path.basename(__file__), helper.N, open('file0.code').read(), open('d/h').read())"
    )
    files = [
        {"content": encoded(b"sixty-four"), "encoding": "base64"},
        {"content": code, "name": "main.py"},
        {"content": "N = 2", "name": "helper.py", "encoding": "utf8"},
        {"content": b"hex".hex(), "name": "d/h", "encoding": "hex"},
    ]
    assert stage(run(http, PISTON, files=files))["output"] == "main.py 2 sixty-four hex\n"


def test_piston_imports_from_beside_a_script_in_a_folder(http):
    files = [{"content": "import helper", "name": "src/main.py"}, {"content": "print(2)", "name": "src/helper.py"}]
    assert stage(run(http, PISTON, files=files))["output"] == "2\n"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"language": None}, "language is required as a string"),
        ({"version": 3}, "version is required as a string"),
        ({"files": "a"}, "files is required as an array"),
        ({"files": [{"name": "a"}]}, "files[0].content is required as a string"),
        ({"files": []}, "files must include at least one utf8 encoded file"),
        ({"language": "rust"}, "rust-* runtime is unknown"),
        ({"version": "2.7.18"}, "python-2.7.18 runtime is unknown"),
    ],
)
def test_piston_refuses_in_its_own_words(http, fields, message):
    assert answer(http.post(PISTON, json=body(PISTON, **fields)), 400) == {"message": message}


@pytest.mark.parametrize(
    "fields",
    [{"files": [{"content": "", "name": name}]} for name in ("../a", "/a", "a\0", "a" * 300)] + [{"args": [1]}],
)
def test_piston_refuses_what_it_cannot_run(http, fields):
    assert set(answer(http.post(PISTON, json=body(PISTON, **fields)), 400)) == {"message"}


def test_piston_answers_in_json_whatever_is_wrong(http):
    assert set(answer(http.post(PISTON, content=json.dumps(body(PISTON))), 415)) == {"message"}
    assert answer(http.get("/api/v2/packages"), 404) == {"message": "Not Found"}


def test_librechat_pauses_for_a_call_and_takes_its_token_once(http):
    pause = run(http, LIBRECHAT, "print(await get_order(id='A'))", tools=[{"name": "get-order"}], session_id="s")
    (call,) = pause["tool_calls"]
    assert (pause["status"], call["name"], call["input"]) == ("tool_call_required", "get-order", {"id": "A"})
    sent = {"continuation_token": pause["continuation_token"], "tool_results": []}
    assert http.post(LIBRECHAT, json=sent).status_code == 400
    sent["tool_results"] = [{"call_id": call["id"], "result": {"n": None}, "is_error": False}]
    assert answer(http.post(LIBRECHAT, json=sent)) == {"status": "completed", "stdout": "{'n': None}\n", "stderr": ""}
    assert http.post(LIBRECHAT, json=sent).status_code == 404


@pytest.mark.parametrize(
    ("code", "fields", "words"),
    [("1 / 0", {}, "ZeroDivisionError"), ("exit(3)", {}, "3"), (KILL, {}, "KILL"), (SLEEP, {"timeout": 200}, "time")],
)
def test_librechat_reports_each_failure(http, code, fields, words):
    reply = run(http, LIBRECHAT, code, **fields)
    assert reply["status"] == "error"
    assert words in reply["error"]


def test_librechat_keeps_no_variables(http):
    assert run(http, LIBRECHAT, "x = 1", session_id="s")["status"] == "completed"
    assert "NameError" in run(http, LIBRECHAT, "x", session_id="s")["error"]


def test_librechat_is_told_that_its_files_are_out_of_reach(http):
    assert "files" in answer(http.post(LIBRECHAT, json=body(LIBRECHAT, files=[{"id": "a"}])), 400)["error"]["message"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_traceback_has_the_scripts_own_lines(http, route):
    stderr = stage(run(http, route, "json = asyncio = 0\n1 / json"))["stderr"]
    assert (stderr.count('File "'), ", line 2," in stderr, "1 / json" in stderr) == (1, True, True)


@pytest.mark.parametrize("route", ROUTES)
def test_output_that_is_not_text_is_replaced(http, route):
    assert stage(run(http, route, "import os\nos.write(1, b'a\\xff\\0')"))["stdout"] == "a\ufffd\0"


@pytest.mark.parametrize(
    ("route", "status", "key"),
    [(FUSION, 422, "detail"), (DIFY, 400, "code"), (PISTON, 400, "message"), (LIBRECHAT, 400, "error")],
)
def test_a_bad_body_or_method_is_refused_in_that_apis_form(small, route, status, key):
    assert key in answer(small.post(route, content="{", headers={"Content-Type": "application/json"}), status)
    assert key in answer(small.get(route), 405)
    assert key in answer(small.post(route, json=body(route, "#" * 1_200_000)), 413)


@pytest.mark.parametrize(
    ("route", "header", "form"),
    [(DIFY, "X-Api-Key", "{}"), (PISTON, "Authorization", "{}"), (LIBRECHAT, "Authorization", "Bearer {}")],
)
def test_each_api_takes_the_token_in_its_own_header(server, stranger, route, header, form):
    for token, status in [(server.token, 200), (server.token[:-1], 401), ("dify-sandbox", 401)]:
        assert stranger.post(route, json=body(route), headers={header: form.format(token)}).status_code == status


@pytest.mark.parametrize("route", ROUTES)
def test_each_api_takes_the_token_in_the_path(server, stranger, route):
    for end in ("", "/", "?a=1"):
        assert stage(answer(stranger.post(f"/t/{server.token}{route}{end}", json=body(route))))["stdout"] == "1\n"
    for start in ("", "/t/", "/t/wrong", f"/t/{server.token}x"):
        assert stranger.post(start + route, json=body(route)).status_code == 401


def test_a_stranger_is_refused_in_each_apis_form(stranger):
    assert stranger.post(DIFY, json=body(DIFY)).content == b""
    assert set(answer(stranger.get("/api/v2/runtimes"), 401)) == {"message"}
    assert set(answer(stranger.get("/v1/ping"), 401)) == {"detail"}


def test_the_checks_of_health_answer(server, stranger):
    paths = [f"/t/{server.token}/v1/ping", f"/t/{server.token}/health", "/health"]
    assert [answer(stranger.get(path)) for path in paths] == ["pong", "ok", "ok"]


def test_the_servers_own_routes_take_only_a_bearer_token(server, stranger):
    token = server.token
    for start, headers in [(f"/t/{token}", {}), ("", {"X-Api-Key": token}), ("", {"Authorization": token})]:
        assert stranger.post(f"{start}/v1/execute", json={"code": "1"}, headers=headers).status_code == 401


def test_a_token_in_the_path_stays_out_of_the_log_and_the_metrics(server, http):
    for path in [*ROUTES, "/v1/execute", "/api/v2/nothing", "/nothing", ""]:
        for method in ("POST", "GET"):
            response = http.request(method, f"/t/{server.token}{path}", json=body(path if path in ROUTES else FUSION))
            assert server.token not in response.text
    assert eventually(lambda: response.headers["x-trace-id"] in server.log_file.read_text())
    assert server.token not in server.log_file.read_text() + http.get("/metrics").text


@pytest.mark.parametrize(
    ("route", "fields", "key", "words"),
    [
        (FUSION, {"run_timeout": 1e300}, "status", "TimeLimitExceeded"),
        (DIFY, {}, "error", "process exited with code -1\nerror: timeout\n"),
        (PISTON, {"run_timeout": 1e300}, "status", "TO"),
        (LIBRECHAT, {"timeout": 1e300}, "error", "time"),
    ],
)
def test_a_time_limit_above_the_servers_is_lowered(small, route, fields, key, words):
    assert words in stage(run(small, route, SLEEP, **fields))[key]


@pytest.mark.parametrize(
    ("route", "field", "unit"), [(FUSION, "memory_limit_MB", 1), (PISTON, "run_memory_limit", 1 << 20)]
)
def test_a_memory_limit_holds_and_is_lowered_to_the_servers(http, small, route, field, unit):
    def output(client, code, megabytes):
        return stage(run(client, route, code, **{field: megabytes * unit}))["stdout"]

    hog = "import time\nx = b'x' * (400 << 20)\ntime.sleep(1)\nprint('fits')"
    assert [output(http, hog, -1), output(http, hog, 100), output(small, hog, 10**6)] == ["fits\n", "", ""]
    assert [output(small, "print(1)", megabytes) for megabytes in (1, 10**6)] == ["1\n", "1\n"]


def test_a_request_with_files_stays_out_of_the_shared_workspace(tmp_path):
    (tmp_path / "shared").touch()
    code = "import os\nprint(*sorted(os.listdir()))"
    with Server(f"--workspace={tmp_path}") as server, server.client() as http:
        assert stage(run(http, FUSION, code))["stdout"] == "shared\n"
        assert stage(run(http, FUSION, code, files={"a": ""}))["stdout"].startswith("a script-")
        assert run(http, FUSION, fetch_files=["shared"])["files"] == {}
        assert stage(run(http, PISTON, files=[{"name": "b.py", "content": code}]))["stdout"] == "b.py\n"
    assert [path.name for path in tmp_path.iterdir()] == ["shared"]


def test_they_wait_in_a_queue_that_is_full(tmp_path):
    block = "import os, time\nopen('started', 'w').close()\nwhile not os.path.exists('go'): time.sleep(0.01)"
    with (
        concurrent.futures.ThreadPoolExecutor(32) as pool,
        Server("--max-runs=1", "--max-queue=1", f"--workspace={tmp_path}") as server,
        server.client() as http,
    ):
        first = pool.submit(run, http, FUSION, block)
        assert eventually((tmp_path / "started").exists)
        waiting = [pool.submit(run, http, route, f"print({index})") for index, route in enumerate(ROUTES * 6)]
        assert eventually(lambda: "toolcell_queue_depth 24\n" in http.get("/metrics").text)
        assert http.post("/v1/execute", json={"code": "1"}).status_code == 429
        (tmp_path / "go").touch()
        assert first.result()["status"] == "Success"
        assert [stage(future.result())["stdout"] for future in waiting] == [f"{index}\n" for index in range(24)]
