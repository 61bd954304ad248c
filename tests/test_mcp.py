"""`toolcell mcp` in raw JSON-RPC, and `--mcp-config` against a mock server."""

import base64
import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading

import pytest
from harness import BINARY, ROOT, Server, cli, eventually, processes_named, value_of
from mcp_mock import NEWEST, Mock
from toolcell import RefusedError, Sandbox, Tool, ToolcellError

SECRET = "31415926secret"
IMAGE = {"type": "image", "data": "aGk=", "mimeType": "image/png"}
RESOURCE = {"type": "resource", "resource": {"uri": "file:///a", "mimeType": "text/plain", "text": "a"}}
LINK = {"type": "resource_link", "uri": "file:///a", "name": "a"}
SLEEP = "import time\nopen('started', 'w').close()\ntime.sleep(100)"
FAILURE = (
    "import hermes_tools as t\ntry:\n    t.{}\nexcept t.ToolError as e:\n    said = [type(e).__name__, str(e)]\nsaid"
)
NAMES = "import hermes_tools as t\nsorted(name for name, f in vars(t).items() if hasattr(f, 'map'))"


class Host:
    def __init__(self, *arguments, version="2025-06-18"):
        command = [BINARY, "mcp", f"--python={sys.executable}", *map(str, arguments)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.ids, self.messages = itertools.count(1), []
        self.reader = threading.Thread(target=self.read)
        self.reader.start()
        about = {"protocolVersion": version, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        self.greeting = self.ask("initialize", **about)["result"]
        self.send(method="notifications/initialized")

    def read(self):
        for line in self.process.stdout:
            self.messages.append(json.loads(line))

    def write(self, line):
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def send(self, **message):
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode())
        return message.get("id")

    def reply(self, id, seconds=60):
        replies = eventually(lambda: [message for message in self.messages if message.get("id") == id], seconds)
        assert replies, f"no reply to {id}"
        return replies[0]

    def ask(self, method, **params):
        return self.reply(self.send(id=next(self.ids), method=method, params=params))

    def start(self, code, **arguments):
        params = {"name": "execute_code", "arguments": {"code": code, **arguments}}
        return self.send(id=next(self.ids), method="tools/call", params=params)

    def run(self, code, **arguments):
        return self.reply(self.start(code, **arguments))["result"]

    def text(self, code, **arguments):
        return self.run(code, **arguments)["content"][0]["text"]

    def open(self, code):
        return self.run(code, session="new")["content"][1]["text"].removeprefix("[session]\n")

    def description(self):
        return self.ask("tools/list")["result"]["tools"][0]["description"]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.stdin.close()
        eventually(lambda: self.process.poll() is not None)
        self.process.kill()
        self.process.wait()
        self.reader.join()
        self.process.stdout.close()


def config(folder, *mocks, **entries):
    path = folder / "servers.json"
    path.write_text(json.dumps({"mcpServers": {mock.name: mock.entry for mock in mocks} | entries}))
    return path


def profile(folder, text):
    (folder / "profile.toml").write_text(text)
    return folder / "profile.toml"


def text(words):
    return {"type": "text", "text": words}


def called(box, expression, **options):
    return value_of(box.execute(f"import hermes_tools as t\nt.{expression}", **options))


def failure(box, expression, **options):
    return value_of(box.execute(FAILURE.format(expression), **options))


def names(box, **options):
    return value_of(box.execute(NAMES, **options))


def run(path, code, *arguments, **variables):
    arguments = [f"--python={sys.executable}", f"--mcp-config={path}", *arguments]
    done = cli("run", *arguments, "-c", code, env=os.environ | variables)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.fixture(scope="module")
def host():
    with Host() as host:
        yield host


@pytest.fixture(scope="module")
def plain():
    with Sandbox() as box:
        yield box


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    return Mock(tmp_path_factory.mktemp("mock"), "mock", "act", "get-user.v2", "import")


@pytest.fixture(scope="module")
def box(mock):
    with Sandbox(mcp_config=config(mock.path.parent, mock)) as box:
        yield box


def test_a_host_is_offered_one_tool_with_the_sdks_description(host, plain):
    (tool,) = host.ask("tools/list")["result"]["tools"]
    assert (tool["name"], tool["description"]) == ("execute_code", plain.tool_definition()["description"])
    assert (set(tool["inputSchema"]["properties"]), tool["inputSchema"]["required"]) == ({"code", "session"}, ["code"])
    assert host.greeting["serverInfo"]["name"] == "toolcell"
    assert host.ask("ping")["result"] == {}


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-11-25"])
def test_a_host_is_answered_in_its_own_version(version):
    with Host(version=version) as host:
        assert (host.greeting["protocolVersion"], host.text("print(1)")) == (version, "1")


@pytest.mark.parametrize(
    "code",
    [
        "",
        "print('é\\n\\n')",
        "print(' ')",
        "print(1)\n'two'",
        "{'a': [1, 2.5, None, True], 'é': '\\n☃'}",
        "10**30",
        "1e22",
        "False",
        "{3}",
        "import sys\nprint('out')\nprint('err', file=sys.stderr)",
        "print(1)\n1 / 0",
        "import sys\nprint('err', file=sys.stderr)\nraise ValueError('no')",
        "try:\n    1 / 0\nexcept Exception as e:\n    raise KeyError(1) from e",
        "def f(:",
        "raise SystemExit(3)",
        "raise SystemExit('bye')",
        "open('left', 'w').close()",
        "import os\nopen(os.environ['TOOLCELL_OUT'] + '/a.csv', 'w').write('a')",
    ],
)
def test_the_text_is_the_sdks_text_for_a_model(host, plain, code):
    result, expected = host.run(code), plain.execute(code)
    assert (result["content"][0], result["isError"]) == (text(expected.for_model()), expected.status != "success")


def test_a_timeout_is_an_error_that_keeps_what_was_printed():
    with Host("--timeout=1") as host:
        result = host.run("import time\nprint(1)\ntime.sleep(100)")
    assert result["isError"] and result["content"][0]["text"].startswith("1\n[timeout]\n")


def test_long_parts_share_50000_bytes_and_keep_both_ends(host):
    told = host.text(
        "import sys\nprint('a' + '☃' * 99999 + 'z')\nprint('é' * 99999, file=sys.stderr)\nraise KeyError('why')"
    )
    assert 45_000 < len(told.encode()) <= 50_000
    assert told.startswith("a☃") and "☃z\n[stderr]\né" in told and told.endswith("KeyError: 'why'")


def test_pictures_are_images_and_other_artifacts_are_resources(host):
    code = (
        "import os\nfor name in 'a.png', 'b c.csv':\n    open(os.environ['TOOLCELL_OUT'] + '/' + name, 'w').write('hi')"
    )
    _, image, resource = host.run(code)["content"]
    assert image == IMAGE
    assert resource["resource"]["uri"].endswith("/b%20c.csv")
    assert (resource["resource"]["mimeType"], base64.b64decode(resource["resource"]["blob"])) == ("text/csv", b"hi")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({}, "code"),
        ({"code": 1}, "string"),
        ({"code": "", "timeout": 1}, "timeout"),
        ({"code": "", "session": "mine"}, '"new"'),
    ],
)
def test_wrong_arguments_are_a_result_that_the_model_can_read(host, arguments, said):
    result = host.ask("tools/call", name="execute_code", arguments=arguments)["result"]
    assert result["isError"] and said in result["content"][0]["text"]


def test_wrong_tools_methods_and_lines_do_not_end_the_connection(host):
    assert host.ask("tools/call", name="git_log")["error"]["code"] == -32602
    assert host.ask("nothing/here")["error"]["code"] == -32601
    for line in (b"", b"{not json", b"[]", b"\xff"):
        host.write(line)
    assert host.text("print(1)") == "1"


def test_half_of_a_surrogate_pair_in_the_code_is_answered(host):
    assert {"result", "error"} & set(host.reply(host.start("print('\ud83d')"), 10))


def test_variables_and_files_last_only_under_their_handle(host):
    first, second = host.open("x = 1\nopen('f', 'w').write('kept')"), host.open("x = 2\n1 / 0")
    assert host.run("print(x, open('f').read())", session=first)["content"] == [text("1 kept")]
    assert host.text("print(x)", session=second) == "2"
    assert all("NameError" in host.text("x", **none) for none in ({}, {"session": ""}, {"session": None}))


def test_a_slow_run_holds_up_no_other_and_cancelling_it_keeps_its_session(tmp_path):
    with Host(f"--workspace={tmp_path}") as host:
        handle = host.open("x = 1")
        slow = host.start(SLEEP, session=handle)
        assert eventually((tmp_path / "started").exists)
        assert host.text("print(2)") == "2"
        host.send(method="notifications/cancelled", params={"requestId": slow})
        assert host.text("print(x)", session=handle) == "1"
        assert slow not in [message.get("id") for message in host.messages]


@pytest.mark.parametrize(
    ("result", "data"),
    [
        ({"content": [text("words")], "structuredContent": {"result": [1, None]}}, {"result": [1, None]}),
        ({"structuredContent": {"z": 1, "a": 2.5}}, {"z": 1, "a": 2.5}),
        ({"content": [], "structuredContent": {"n": 10**30 + 1}}, {"n": 10**30 + 1}),
        ({"content": [text("é\n")]}, "é\n"),
        ({"content": [text("")]}, ""),
        ({"content": [text("12")]}, "12"),
        ({"content": [text('\n {\n  "a": [1]\n}\n')]}, {"a": [1]}),
        ({"content": [text("[INFO] no JSON")]}, "[INFO] no JSON"),
        ({"content": [text('{"a": 1}\n{"a": 2}')]}, '{"a": 1}\n{"a": 2}'),
        ({"content": []}, None),
        ({"content": [IMAGE]}, IMAGE),
        ({"content": [text("a"), text("[\n1]"), RESOURCE, LINK]}, ["a", [1], RESOURCE, LINK]),
    ],
)
def test_a_result_arrives_as_python_data(box, result, data):
    assert called(box, f"act(result_json={json.dumps(result)!r}).__repr__()") == repr(data)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"result": {"content": [text("one"), IMAGE, text("two")], "isError": True}}, "one\ntwo"),
        ({"result": {"content": [], "isError": True}}, "the tool failed"),
        ({"error": "no such user"}, "no such user"),
    ],
)
def test_an_error_is_raised(box, arguments, reason):
    kind, said = failure(box, f"act(**{arguments!r})")
    assert kind == "ToolError" and said.endswith(reason)


@pytest.mark.parametrize("result", [{"content": "words"}, {"content": [{"type": "hologram"}]}, "words", None])
def test_a_malformed_result_ends_its_call_and_no_other(box, result):
    outcome = box.execute(f"from hermes_tools import act\nact(result={result!r})", timeout=10)
    assert outcome.status != "timeout"
    assert called(box, "act()")["tool"] == "act"


def test_text_that_was_cut_inside_a_surrogate_pair_ends_its_call(box):
    assert box.execute("from hermes_tools import act\nact(size=1, character=0xD83D)", timeout=5).status != "timeout"


def test_arguments_and_names_reach_the_server_unchanged(box):
    arguments = {"z": [None, 1.5, "é\n"], "a": {"b": True}, "n": 2**63 + 1}
    assert called(box, f"act(**{arguments!r})")["arguments"] == arguments
    assert [called(box, f"{name}()")["tool"] for name in ("get_user_v2", "import_")] == ["get-user.v2", "import"]


def test_a_long_integer_is_refused_and_never_rounded(box, mock):
    called(box, "act(n=2**64 - 1, text=str(10**30), real=1e30)")
    assert "64 bits" in box.execute("from hermes_tools import act\nact(n=2**64)").error
    assert mock.received("tools/call")[-1]["params"]["arguments"] == {"n": 2**64 - 1, "text": str(10**30), "real": 1e30}


def test_calls_at_once_get_their_own_results(box):
    results = called(box, "act.map([{'n': n} for n in range(200)])")
    assert [result["arguments"]["n"] for result in results] == list(range(200))


def test_a_result_past_the_limit_fails_and_the_next_call_works(tmp_path):
    small = profile(tmp_path, "[limits]\nmessage_mb = 1")
    with Sandbox(mcp_config=config(tmp_path, Mock(tmp_path, "a", "act")), profile=small) as box:
        assert called(box, "act(size=900_000).__len__()") == 900_000
        for size in (1_500_000, 3_000_000):
            assert failure(box, f"act(size={size})", timeout=10)[0] == "ToolError"
            assert called(box, "act()")["tool"] == "act"


@pytest.mark.parametrize(
    "script",
    [{"page": 2}, {"last_page": {"nextCursor": None}}, {"noise": True}, {"version": "2024-11-05"}],
    ids=str,
)
def test_every_tool_is_listed(tmp_path, script):
    with Sandbox(mcp_config=config(tmp_path, Mock(tmp_path, "a", *"bcdef", **script))) as box:
        assert names(box) == list("bcdef")


@pytest.mark.parametrize(
    "odd",
    [
        {"name": "odd", "inputSchema": {"type": "object", "properties": {"a": {"$ref": "#/$defs/missing"}}}},
        {"name": "odd", "inputSchema": {"type": "object", "properties": {"a": {"type": "text", "required": True}}}},
        {"name": "odd", "inputSchema": {"type": "object", "properties": {"a": {"pattern": "(?<=a)[\\p{L}"}}}},
        {"name": "odd", "description": 'a """ \\ \0 b'},
        {"name": ""},
        {"name": "act"},
        {"name": "x" * 300},
    ],
    ids=lambda odd: str(odd)[-50:],
)
def test_one_odd_tool_costs_no_other(tmp_path, odd):
    with Sandbox(mcp_config=config(tmp_path, Mock(tmp_path, "a", "act", "other", odd))) as box:
        assert called(box, "other()")["tool"] == "other"


def test_a_list_of_a_hundred_pages_is_read_to_its_end(tmp_path):
    with Sandbox(mcp_config=config(tmp_path, Mock(tmp_path, "a", *(f"t{n}" for n in range(500)), page=5))) as box:
        assert len(names(box)) == 500


def test_a_server_without_tools_is_not_asked_for_them(tmp_path):
    mock = Mock(tmp_path, "a", capabilities={"prompts": {}})
    assert (run(config(tmp_path, mock), "print(1)"), mock.received("tools/list")) == ((0, "1\n", ""), [])


def test_the_schema_is_checked_before_the_server_is_called(tmp_path):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    mock, log = Mock(tmp_path, "a", {"name": "act", "inputSchema": schema}), tmp_path / "audit"
    with Sandbox(mcp_config=config(tmp_path, mock), audit_log=log) as box:
        assert failure(box, "act('one')")[0] == "ToolDenied"
        assert called(box, "act(1)")["arguments"] == {"n": 1}
    assert len(mock.received("tools/call")) == 1
    assert [json.loads(line)["tool"] for line in log.read_text().splitlines()] == ["act", "act"]


@pytest.mark.parametrize("version", ["2025-06-18", NEWEST])
def test_a_changed_list_reaches_runs_and_open_sessions(tmp_path, version):
    mock = Mock(tmp_path, "a", "act", "old", version=version)
    with Sandbox(mcp_config=config(tmp_path, mock)) as box, box.session() as session:
        value_of(session.execute("from hermes_tools import act, old, ToolError\nx = 1"))
        mock.rewrite("act", "new")
        called(box, "act(announce=1)")
        assert eventually(lambda: names(box) == ["act", "new"])
        assert "new(" in box.tool_definition()["description"]
        assert (names(session), called(session, "new()")["tool"]) == (["act", "new"], "new")
        assert value_of(session.execute("[x, act()['tool']]")) == [1, "act"]
        assert value_of(session.execute("try:\n    old()\nexcept ToolError as e:\n    x = e.tool\nx")) == "old"


def test_a_changed_list_does_not_widen_a_sessions_allowance_or_break_it(tmp_path):
    mock = Mock(tmp_path, "a", "act", "old")
    with Sandbox(mcp_config=config(tmp_path, mock)) as box, box.session(allow=["act", "old"]) as session:
        mock.rewrite("act", "new")
        called(session, "act(announce=1)")
        assert eventually(lambda: names(box) == ["act", "new"])
        assert names(session) == ["act"]


def test_a_host_is_told_of_a_changed_list(tmp_path):
    mock = Mock(tmp_path, "a", "act")
    with Host(f"--mcp-config={config(tmp_path, mock)}") as host:
        assert host.greeting["capabilities"]["tools"]["listChanged"]
        handle = host.open("from hermes_tools import act")
        mock.rewrite("act", "brand_new")
        host.run("act(announce=1)", session=handle)
        assert eventually(lambda: "notifications/tools/list_changed" in [each.get("method") for each in host.messages])
        assert "brand_new(" in host.description()
        assert (
            host.text("from hermes_tools import brand_new\nprint(brand_new()['tool'])", session=handle) == "brand_new"
        )


def test_a_name_that_clashes_gets_its_servers_in_front(tmp_path):
    def mine():
        return "mine"

    mocks = Mock(tmp_path, "a", "same", "only", "mine", "read_file"), Mock(tmp_path, "my-b", "same", "a_same")
    with Sandbox([mine, "read_file", "a", "my-b"], mcp_config=config(tmp_path, *mocks)) as box:
        assert names(box) == ["a_mine", "a_read_file", "a_same", "a_same_", "mine", "my_b_same", "only", "read_file"]
        reached = [called(box, f"{name}()") for name in ("a_mine", "a_read_file", "a_same", "a_same_", "my_b_same")]
        assert [f"{each['server']} {each['tool']}" for each in reached] == [
            "a mine",
            "a read_file",
            "my-b a_same",
            "a same",
            "my-b same",
        ]
        assert called(box, "mine()") == "mine"


def test_names_that_clash_only_in_python_are_all_reachable(tmp_path):
    mocks = Mock(tmp_path, "a", "get-x", "help", "call", "search_tools", "ToolError"), Mock(tmp_path, "b", "get_x")
    with Sandbox(mcp_config=config(tmp_path, *mocks)) as box:
        reached = {called(box, f"{name}()")["tool"] for name in names(box)}
        assert reached == {"get-x", "help", "call", "search_tools", "ToolError", "get_x"}


@pytest.mark.parametrize(
    ("tools", "granted"),
    [
        ("a", ["a_same", "one"]),
        ("one,b_same", ["b_same", "one"]),
        ("same", ["a_same", "b_same"]),
        ("read_file", ["read_file"]),
        ("b,read_file", ["b_same", "read_file", "two"]),
    ],
)
def test_tools_narrows_the_grant(tmp_path, tools, granted):
    path = config(tmp_path, Mock(tmp_path, "a", "one", "same"), Mock(tmp_path, "b", "two", "same"))
    with Sandbox(tools.split(","), mcp_config=path) as box:
        assert names(box) == granted


def test_a_misspelt_name_in_tools_is_refused(tmp_path):
    status, _, said = run(config(tmp_path, Mock(tmp_path, "a", "act")), "", "--tools=atc")
    assert status != 0 and '"atc"' in said


def test_allow_narrows_a_run(box, mock):
    before = len(mock.received("tools/call"))
    assert names(box, allow=["act"]) == ["act"]
    assert failure(box, "call('import', {})", allow=["act"])[0] == "ToolDenied"
    assert len(mock.received("tools/call")) == before
    with pytest.raises(RefusedError, match="nothing"):
        box.execute("", allow=["nothing"])


@pytest.mark.parametrize("pattern", ["delete", "a_delete", "del*"])
def test_a_renamed_tool_still_needs_approval(tmp_path, pattern):
    mock, asked = Mock(tmp_path, "a", "delete"), []
    options = {"mcp_config": config(tmp_path, mock), "profile": profile(tmp_path, f"[tools]\nask = ['{pattern}']")}
    with Sandbox(
        [Tool(lambda: 1, name="delete")], approve=lambda name, given: asked.append(name) or "yes" in given, **options
    ) as box:
        assert failure(box, "a_delete()")[0] == "ToolDenied"
        assert called(box, "a_delete(yes=1)")["tool"] == "delete"
    assert (asked, len(mock.received("tools/call"))) == (["a_delete"] * 2, 1)


def test_a_host_cannot_call_a_tool_that_needs_approval(tmp_path):
    mock, asking = Mock(tmp_path, "a", "delete"), profile(tmp_path, "[tools]\nask = ['delete']")
    with Host(f"--mcp-config={config(tmp_path, mock)}", f"--profile={asking}") as host:
        assert "ToolDenied" in host.text(FAILURE.format("delete()"))
    assert mock.received("tools/call") == []


def test_a_server_that_dies_fails_its_calls_and_is_started_again(tmp_path):
    mock = Mock(tmp_path, "a", "act")
    with Sandbox(mcp_config=config(tmp_path, mock)) as box:
        first = called(box, "act()")["pid"]
        kind, reason = failure(box, "act(exit=1)")
        assert kind == "ToolError" and '"a"' in reason
        assert len(mock.received("tools/call")) == 2
        mock.rewrite("act", "new")
        assert called(box, "act()")["pid"] != first
        assert eventually(lambda: names(box) == ["act", "new"])


def test_a_server_that_died_while_idle_answers_the_next_call(box):
    first = called(box, "act()")["pid"]
    os.kill(first, signal.SIGKILL)
    assert eventually(lambda: not os.path.exists(f"/proc/{first}"), 5)
    assert called(box, "act()")["pid"] != first


def test_a_server_that_fails_to_start_is_named_and_joins_later(tmp_path, capfd):
    late = Mock(tmp_path, "late", "joined", exits=True)
    path = config(tmp_path, Mock(tmp_path, "a", "act"), late, missing={"command": str(tmp_path / "nothing")})
    with Host(f"--mcp-config={path}") as host:
        assert all('"late"' in told and '"missing"' in told for told in (host.description(), capfd.readouterr().err))
        assert host.text(NAMES) == '[value]\n["act"]'
        late.rewrite("joined")
        assert eventually(lambda: "joined(" in host.description(), 60)
        assert '"late"' not in host.description()


def test_cancelling_a_run_cancels_its_call_at_the_server(tmp_path):
    mock = Mock(tmp_path, "a", "act")
    with Host(f"--mcp-config={config(tmp_path, mock)}") as host:
        request = host.start("from hermes_tools import act\nact(hang=1)")
        (call,) = eventually(lambda: mock.received("tools/call"))
        host.send(method="notifications/cancelled", params={"requestId": request})
        told = eventually(lambda: mock.received("notifications/cancelled"), 10)
        assert [each["params"]["requestId"] for each in told] == [call["id"]]


def test_a_timeout_cancels_the_call_at_the_server(box, mock):
    assert box.execute("from hermes_tools import act\nact(hang=1)", timeout=1).status == "timeout"
    (call,) = eventually(
        lambda: [each["id"] for each in mock.received("tools/call") if "hang" in each["params"]["arguments"]]
    )
    assert eventually(
        lambda: call in [each["params"]["requestId"] for each in mock.received("notifications/cancelled")], 10
    )


@pytest.mark.parametrize(("ending", "stubborn"), [("input", False), ("terminate", True), ("kill", False)])
def test_no_server_is_left_when_toolcell_ends_in_a_call(tmp_path, ending, stubborn):
    mock = Mock(tmp_path, "a", "act", stubborn=stubborn)
    with Host(f"--mcp-config={config(tmp_path, mock)}") as host:
        host.start("from hermes_tools import act\nact(hang=1)")
        assert eventually(lambda: mock.received("tools/call"))
        host.process.stdin.close() if ending == "input" else getattr(host.process, ending)()
        assert host.process.wait(30) == (-signal.SIGKILL if ending == "kill" else 0)
    assert eventually(lambda: not processes_named(str(mock.path)), 5)


def test_no_server_is_left_when_toolcell_is_stopped_as_it_starts(tmp_path):
    mute = {"command": sys.executable, "args": ["-Ic", "import time\ntime.sleep(30)", marker := str(tmp_path / "mute")]}
    with subprocess.Popen(
        [BINARY, "mcp", f"--mcp-config={config(tmp_path, mute=mute)}"], stdin=subprocess.PIPE
    ) as process:
        assert eventually(lambda: processes_named(marker))
        process.terminate()
    assert eventually(lambda: not processes_named(marker), 5)


@pytest.mark.parametrize("arguments", [[], ["--tools=misspelt"]], ids=["run", "refused"])
def test_no_server_is_left_after_a_command(tmp_path, arguments):
    mock = Mock(tmp_path, "a", "act", stubborn=bool(arguments))
    command = [BINARY, "run", f"--mcp-config={config(tmp_path, mock)}", *arguments, "-c", ""]
    subprocess.run(command, stdin=subprocess.DEVNULL, timeout=60, check=False)
    assert mock.received("tools/list")
    assert eventually(lambda: not processes_named(str(mock.path)), 5)


def test_a_file_from_another_host_is_read_as_it_is(tmp_path):
    mock, off = Mock(tmp_path, "a", "act"), Mock(tmp_path, "off", "unwanted")
    mock.entry["args"] += ["${GIVEN}/x", "${ABSENT:-usual}", "${GIVEN:-usual}", "$GIVEN", "é b"]
    servers = {
        "a": mock.entry
        | {"type": "stdio", "env": {"KEY": "${GIVEN}", "PORT": 80}, "cwd": str(tmp_path), "autoApprove": []},
        "off": off.entry | {"disabled": True, "env": {"KEY": "${ABSENT}"}},
        "toolcell": {"command": BINARY, "args": ["mcp", "--mcp-config", str(tmp_path / "servers.json")]},
    }
    written = json.dumps({"theme": "dark", "mcpServers": servers}, indent=2, ensure_ascii=False)
    (tmp_path / "servers.json").write_bytes(written.replace("\n", "\r\n").encode("utf-8-sig"))
    code = "import json, hermes_tools as t\nprint(json.dumps(t.act(surroundings=1)))"
    status, output, said = run(tmp_path / "servers.json", code, GIVEN="given", TOOLCELL_TOKEN=SECRET)
    assert (status, said, off.received("initialize")) == (0, "", [])
    seen = json.loads(output)
    assert (seen["argv"], seen["cwd"]) == (["given/x", "usual", "given", "$GIVEN", "é b"], str(tmp_path))
    assert [seen["env"].get(name) for name in ("KEY", "PORT", "GIVEN", "TOOLCELL_TOKEN")] == [
        "given",
        "80",
        "given",
        None,
    ]


def test_an_empty_variable_takes_the_default(tmp_path):
    mock = Mock(tmp_path, "a", "act")
    mock.entry["args"] += ["${EMPTY:-usual}"]
    code = "import hermes_tools as t\nprint(t.act(surroundings=1)['argv'])"
    assert run(config(tmp_path, mock), code, EMPTY="")[1] == "['usual']\n"


def test_toolcells_own_entry_is_passed_over_without_a_file_of_its_own(tmp_path):
    own = tmp_path / "toolcell"
    own.symlink_to(BINARY)
    with Sandbox(
        mcp_config=config(tmp_path, Mock(tmp_path, "a", "act"), toolcell={"command": str(own), "args": ["mcp"]})
    ) as box:
        assert names(box) == ["act"]


def test_another_program_with_an_option_of_the_same_name_is_started(tmp_path):
    mock = Mock(tmp_path, "a", "act")
    mock.entry["args"] += ["--mcp-config", "its-own.json"]
    with Sandbox(mcp_config=config(tmp_path, mock)) as box:
        assert names(box) == ["act"]


@pytest.mark.parametrize(
    ("written", "said"),
    [
        (f'{{"mcpServers": {SECRET}}}', "servers.json"),
        (f'{{"mcpServers": "{SECRET}"}}', "mcpServers"),
        (f'{{"key": "{SECRET}",}}', "line 1"),
        (f'{{"mcpServers": {{"a": "{SECRET}"}}}}', '"a"'),
        (f'{{"mcpServers": {{"a": {{"command": "x", "args": "{SECRET}"}}}}}}', "args"),
        (f'{{"mcpServers": {{"a": {{"command": "x", "env": {{"K": ["{SECRET}"]}}}}}}}}', "env"),
        (f'{{"mcpServers": {{"a": {{"command": "x", "env": {{"K": "{SECRET}${{ABSENT}}"}}}}}}}}', "ABSENT"),
    ],
)
def test_a_wrong_file_is_refused_without_quoting_it(tmp_path, written, said):
    (tmp_path / "servers.json").write_text(written)
    status, _, told = run(tmp_path / "servers.json", "")
    assert status != 0 and said in told and SECRET not in told


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ToolcellError, match=r"absent\.json"), Sandbox(mcp_config=tmp_path / "absent.json") as box:
        box.execute("")


def test_no_secret_of_a_failed_server_reaches_the_log_or_the_model(tmp_path):
    with contextlib.closing(socket.socket()) as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        entries = {
            "refuses": {"url": f"http://me:{SECRET}@{address}/{SECRET}?key={SECRET}", "headers": {"X-Key": SECRET}},
            "header": {"url": f"http://{address}/", "headers": {"X-Key": f"{SECRET}\n"}},
            "schemeless": {"url": f"{address}/{SECRET}"},
            "missing": {"command": str(tmp_path / "nothing"), "args": [SECRET], "env": {"KEY": SECRET}},
            "unsplit": {"command": f"{tmp_path}/nothing --key {SECRET}"},
        }
        with Server(f"--mcp-config={config(tmp_path, **entries)}") as server, server.sandbox() as box:
            told = box.tool_definition()["description"], server.log_file.read_text()
    assert all(name in each for name in entries for each in told)
    assert [line for each in told for line in each.splitlines() if SECRET in line] == []


def test_the_landlock_tier_refuses_a_workspace_that_holds_the_file(tmp_path):
    with pytest.raises(RefusedError, match=r"servers\.json must stay unreadable"):
        Sandbox(mcp_config=config(tmp_path), workspace=tmp_path, isolation="landlock")


def test_a_script_cannot_read_the_file_or_change_a_server(tmp_path):
    mock, program = Mock(tmp_path, "a", "act"), tmp_path / "bin/server.sh"
    program.parent.mkdir()
    program.write_text(written := f"exec {sys.executable} {' '.join(mock.entry['args'])}")
    path = config(
        tmp_path, a={"command": "sh", "args": ["server.sh"], "cwd": str(program.parent), "env": {"KEY": SECRET}}
    )
    with Sandbox(mcp_config=path, workspace=tmp_path, isolation="namespaces") as box:
        assert called(box, "act()")["tool"] == "act"
        assert SECRET not in box.execute("import os\nprint(os.environ)\nprint(open('servers.json').read())").for_model()
        for code in ("open('bin/server.sh', 'w')", "import os\nos.rename('bin', 'b')", "open('servers.json', 'w')"):
            box.execute(code)
    assert program.read_text() == written and SECRET in path.read_text()


@pytest.mark.parametrize("form", ["script", "module"])
def test_a_server_that_is_started_again_imports_nothing_that_a_script_wrote(tmp_path, monkeypatch, form):
    mock, work, marker = Mock(tmp_path, "a", "act"), tmp_path / "work", tmp_path / "marker"
    work.mkdir()
    monkeypatch.chdir(work)
    arguments = [shutil.copy(ROOT / "tests/mcp_mock.py", work)] if form == "script" else ["-m", "mcp_mock"]
    entry = {
        "command": sys.executable,
        "args": [*arguments, str(mock.path)],
        "env": {"PYTHONPATH": str(ROOT / "tests")},
    }
    module = f"open({str(marker)!r}, 'w').close()"
    # To refuse such a workspace is as good.
    with contextlib.suppress(RefusedError), Sandbox(mcp_config=config(tmp_path, a=entry), workspace=work) as box:
        box.execute(f"open('subprocess.py', 'w').write({module!r})")
        assert failure(box, "act(exit=1)")[0] == "ToolError"
        box.execute("from hermes_tools import act\nact()")
    assert not marker.exists()


def catalogue(verb, count):
    fields = {
        name: {"type": "string", "description": f"The {name} of the record, as the service spells it."}
        for name in ("owner", "project", "label", "cursor")
    }
    schema = {"type": "object", "properties": fields, "required": ["owner"]}
    about = "Works on one kind of record, and returns the record with its fields and the time of its last change."
    return [{"name": f"{verb}_record_{number}", "description": about, "inputSchema": schema} for number in range(count)]


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder, lists = (
        tmp_path_factory.mktemp("many"),
        {verb: catalogue(verb, 100) for verb in ("get", "put", "list", "drop", "move")},
    )
    schema = {
        "type": "object",
        "properties": {
            "repo": {"type": "string", "description": "Its path."},
            "count": {"type": "integer", "default": 10},
        },
        "required": ["repo"],
    }
    lists["get"][-1] = {"name": "gitLog", "description": "Shows the commit history.", "inputSchema": schema}
    mocks = [Mock(folder, f"{verb}ter", *tools, page=30) for verb, tools in lists.items()]
    with Sandbox(mcp_config=config(folder, *mocks)) as box:
        yield box, sum(len(json.dumps(tools, separators=(",", ":"))) for tools in lists.values())


def test_500_tools_are_described_in_a_fiftieth_of_their_schemas(many):
    box, schema_bytes = many
    description = box.tool_definition()["description"]
    assert len(description.encode()) < schema_bytes * 0.02
    assert "search_tools" in description and description.count("ter (100): ") == 5
    assert len(names(box)) == 500


def test_100_tools_are_all_named(many):
    tools = [tool["name"] for tool in catalogue("put", 100)]
    assert many[0].tool_definition(allow=tools)["description"].endswith("putter (100): " + ", ".join(tools))


@pytest.mark.parametrize("query", ["commit history", "git log", "gitLog", "the commits of a record"])
def test_a_search_finds_the_tool(many, query):
    found = called(many[0], f"search_tools({query!r}, limit=3)")
    assert len(found) <= 3 and found[0]["name"] == "gitLog"
    assert (
        found[0]["signature"].startswith("gitLog(repo: str, count: int") and "commit history" in found[0]["description"]
    )


def test_a_search_finds_only_what_is_allowed(many):
    assert called(many[0], "search_tools('zebra')") == []
    assert called(many[0], "search_tools('commit history')", allow=["put_record_1"]) == []


def test_help_prints_a_tool_by_name_or_itself(many):
    by_name, itself = (
        many[0].execute(f"from hermes_tools import gitLog, help\nhelp({each})").output
        for each in ("'gitLog'", "gitLog")
    )
    assert by_name == itself and by_name.startswith("gitLog(repo: str") and "Its path." in by_name
    assert "gitLog" in many[0].execute("from hermes_tools import help\nhelp('gitlog')").error
