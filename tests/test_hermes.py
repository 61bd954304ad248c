"""The plugin's contract, through the dispatcher of a real Hermes."""

import json
import socket

import pytest
from harness import TIERS, Site, eventually, processes_named
from hermes_rig import Hermes, plugins

pytestmark = pytest.mark.rig

SLEEP = "import time\nprint('so far', end='')\nopen('started', 'w')\ntime.sleep(100)"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    hermes = Hermes(tmp_path_factory.mktemp("hermes"))
    hermes.environment |= {
        "SERVICE_TOKEN": "secret",
        "LISTED_TOKEN": "listed",
        "TERMINAL_DOCKER_ENV": '{"A": "b"}',
        "HERMES_TIMEZONE": "Asia/Tokyo",
    }
    hermes.configure(terminal={"env_passthrough": ["LISTED_TOKEN"]})
    with hermes.driven():
        hermes.inside("""
            import os
            from tools.env_passthrough import is_env_passthrough
            is_env_passthrough('LISTED_TOKEN')
            sys.saved = dict(os.environ), {name: model_tools.registry.get_entry(name).handler for name in [*SEVEN, 'execute_code']}
        """)
        yield hermes


@pytest.fixture
def hermes(running):
    running.configure()
    yield running
    (running.work / "started").unlink(missing_ok=True)
    running.inside("""
        import os
        from hermes_cli.plugins import invoke_hook
        from tools import interrupt, terminal_tool
        os.environ.clear()
        os.environ.update(sys.saved[0])
        for name, handler in sys.saved[1].items():
            model_tools.registry.get_entry(name).handler = handler
        interrupt.set_interrupt(False)
        terminal_tool.set_approval_callback(None)
        invoke_hook('on_session_finalize', session_id='one')
    """)


def test_results_are_those_of_the_stock_tool(hermes):
    scripts = [
        "print('hi')",
        "import sys\nprint('é')\nprint('dropped', file=sys.stderr)",
        "import sys\nprint('a')\nsys.exit(3)",
        "import sys\nsys.exit('why')",
        "import os\nprint(os.getcwd(), __name__, os.path.expanduser('~'))\nimport sys\nprint(sys.executable)",
        "print('\\x1b[31mred\\x1b[0m', 'ghp_' + 'a' * 36)",
        "import hermes_tools as t\nprint(t.terminal('echo a; exit 3'), t.read_file('absent')['error'], t.patch())",
        "import hermes_tools as t\nprint(t.json_parse('\"\\t\"'), t.shell_quote('a b'), t.retry(lambda: 1))",
        " ",
    ]
    for code in scripts:
        stock = hermes.inside(
            f"from tools.code_execution_tool import execute_code\nresult = json.loads(execute_code({code!r}, 'one', SEVEN))"
        )
        ours = hermes.execute(code)
        ours.pop("kernel", None)
        assert ours | {"duration_seconds": 0} == stock | {"duration_seconds": 0}


def test_hermes_gets_the_arguments_that_its_own_stub_sends(hermes):
    code = """import hermes_tools as t, inspect
print(t.web_search('q'), t.web_extract(['u']), t.read_file('p'), t.write_file('p', 'c'), t.search_files('x'), t.patch('p'), t.terminal('c', 1.5))
for name in ['web_search', 'web_extract', 'read_file', 'write_file', 'search_files', 'patch', 'terminal']:
    print([(p.name, p.default) for p in inspect.signature(getattr(t, name)).parameters.values()])"""
    hermes.inside("for name in SEVEN: replace_tool(name, json.dumps)")
    stock = hermes.inside(
        f"from tools.code_execution_tool import execute_code\nresult = json.loads(execute_code({code!r}, 'one', SEVEN))"
    )
    assert hermes.output(code) == stock["output"].strip()
    assert "background" not in hermes.output(
        "from hermes_tools import call\nprint(call('terminal', {'command': 'c', 'background': True}))"
    )


def test_a_reply_with_a_hint_after_its_json_is_read(hermes):
    hermes.inside(
        """replace_tool('search_files', lambda _: print('noise') or '{\\n"truncated": true}\\n\\n[Hint: more]')"""
    )
    for _ in range(2):
        assert (
            hermes.output("from hermes_tools import search_files\nprint(search_files('x'))")
            == "{'hint': '[Hint: more]', 'truncated': True}"
        )


@pytest.mark.parametrize("size", [120_000, 3_000_000])
def test_long_output_keeps_its_head_and_tail(hermes, size):
    reply = hermes.execute(f"print('a' + ' ' * {size - 2} + 'z')")
    assert (reply["stdout_bytes_total"], reply["stdout_bytes_captured"], reply["stdout_truncated"]) == (
        size + 1,
        50_000,
        True,
    )
    assert (reply["output"][0], reply["output"][-2]) == ("a", "z") and "OUTPUT TRUNCATED" in reply["output"]


def test_the_traceback_is_shown_once_after_much_stderr(hermes):
    reply = hermes.execute("import sys\nsys.stderr.write('noise\\n' * 9000)\n1 / 0")
    assert reply["error"].count("ZeroDivisionError") == 1 and len(reply["error"]) < 10_100


def test_variables_last_until_a_reset_and_belong_to_one_conversation(hermes):
    assert not hermes.execute("x = 1\n1 / 0")["kernel"]["reused"]
    reply = hermes.execute("print(x)")
    assert (reply["output"], reply["kernel"]["execution_count"]) == ("1\n", 2)
    assert "NameError" in hermes.execute("x", session="other")["error"]
    reply = hermes.execute("x", reset=True)
    assert "NameError" in reply["error"] and reply["kernel"]["state_reset"]


def test_the_least_recently_used_variables_go_first(hermes):
    hermes.configure(code_execution={"max_session_kernels": 2})
    for session in "abac":
        hermes.execute("x = 1", session=session)
    assert [hermes.execute("x", session=session)["status"] for session in "acb"] == ["success", "success", "error"]


def test_expired_variables_are_reported_and_the_script_still_runs(hermes):
    hermes.configure(code_execution={"kernel_idle_timeout": 1})
    hermes.execute("x = 1")
    hermes.inside("import time; time.sleep(3)")
    reply = hermes.execute("print('x' in dir())")
    assert (reply["output"], reply["kernel"]["state_reset"]) == ("False\n", True)


def test_a_crash_is_named_and_the_variables_survive_it(hermes):
    hermes.execute("x = 1")
    assert "SIGKILL" in hermes.execute("import os\nos.kill(os.getpid(), 9)")["error"]
    assert hermes.output("print(x)") == "1"


def test_a_memory_error_names_the_key_that_raises_the_limit(hermes):
    assert "limits.memory_mb" in hermes.execute("raise MemoryError")["error"]


def test_a_server_that_dies_is_replaced(hermes):
    hermes.execute("x = 1")
    hermes.inside("import psutil\nfor child in psutil.Process().children(): child.kill()\nimport time; time.sleep(0.5)")
    reply = hermes.execute("print('x' in dir())")
    assert (reply["output"], reply["kernel"]["state_reset"]) == ("False\n", True)


def test_only_the_enabled_tools_can_be_called(hermes):
    code = "from hermes_tools import call\ncall('terminal', {'command': 'touch ran'})"
    for tools in (["read_file", "memory"], []):
        assert "ToolDenied" in hermes.execute(code, tools=tools)["error"]
    assert not (hermes.work / "ran").exists()


@pytest.mark.parametrize("budget", [0, 2])
def test_a_spent_budget_stops_the_script_and_the_next_has_its_own(hermes, budget):
    hermes.configure(code_execution={"max_tool_calls": budget})
    for _ in range(2):
        reply = hermes.execute("from hermes_tools import patch\nfor _ in range(9): patch()")
        assert (reply["status"], reply["tool_calls_made"]) == ("error", budget) and "ToolDenied" in reply["error"]
        assert "code_execution.max_tool_calls" in reply["error"]


def test_calls_overlap_and_workers_get_their_own_replies(hermes):
    hermes.inside(
        "barrier = threading.Barrier(8, timeout=30)\nreplace_tool('web_search', lambda given: [barrier.wait(), json.dumps(given)][1])"
    )
    code = """
        import multiprocessing, concurrent.futures
        from hermes_tools import web_search
        def ask(query): return web_search(query)['query']
        print(*concurrent.futures.ThreadPoolExecutor(8).map(ask, 'abcdefgh'), sep='')
        with multiprocessing.get_context('fork').Pool(8) as pool: print(*pool.map(ask, 'abcdefgh', 1), sep='')
    """
    assert hermes.output(code).split() == ["abcdefgh"] * 2


def test_prints_survive_a_timeout(hermes):
    hermes.configure(code_execution={"timeout": 1})
    reply = hermes.execute(SLEEP)
    assert (reply["status"], reply["exit_code"], reply["error"]) == (
        "timeout",
        -15,
        "Script timed out after 1s and was killed.",
    )
    assert reply["output"] == f"so far\n\n⏰ {reply['error']}"


def test_an_interrupt_ends_the_script_and_keeps_its_prints(hermes):
    hermes.inside("import os\ninterrupt_when(lambda: os.path.exists('started'))")
    reply = hermes.execute(SLEEP)
    assert (reply["status"], reply["exit_code"]) == ("interrupted", -1) and "error" not in reply
    assert reply["output"].startswith("so far\n[execution interrupted")


def test_an_interrupt_reaches_a_command_on_a_worker_and_no_later_one(hermes):
    hermes.inside("import os\ninterrupt_when(lambda: os.path.exists('started'))")
    assert (
        hermes.execute("from hermes_tools import terminal\nterminal('touch started; sleep 61.2345')")["status"]
        == "interrupted"
    )
    assert eventually(lambda: not processes_named("61.2345"))
    hermes.inside("from tools.interrupt import set_interrupt\nset_interrupt(False)")
    assert hermes.output("print({reply['exit_code'] for reply in terminal.map(['sleep 0.1'] * 4)})") == "{0}"


def test_each_parallel_command_that_needs_approval_is_asked_about(hermes):
    for name in "abc":
        (hermes.work / name).mkdir()
    hermes.configure(approvals={"mode": "manual"})
    asked, reply = hermes.inside("""
        import os
        from tools.terminal_tool import set_approval_callback
        os.environ['HERMES_INTERACTIVE'], asked = '1', []
        set_approval_callback(lambda command, *_, **__: asked.append(command) or ('once' if command.endswith('a') else 'deny'))
        result = asked, execute("from hermes_tools import terminal\\nprint([r.get('status') for r in terminal.map([f'rm -rf ./{n}' for n in 'abc'])])")
    """)
    assert len(asked) == 3 and reply["output"] == "[None, 'blocked', 'blocked']\n"
    assert [(hermes.work / name).exists() for name in "abc"] == [False, True, True]


def test_a_script_that_hermes_does_not_approve_is_not_run(hermes):
    hermes.inside("import os\nos.environ['HERMES_CRON_SESSION'] = '1'")
    reply = hermes.execute("open('started', 'w')")
    assert (
        set(reply) == {"status", "error", "tool_calls_made", "duration_seconds"}
        and not (hermes.work / "started").exists()
    )


def test_another_plugins_hook_can_block_a_scripts_call(hermes):
    hermes.inside("""
        from hermes_cli.plugins import get_plugin_manager
        get_plugin_manager()._hooks['pre_tool_call'].append(lambda args, **_: {'action': 'block', 'message': 'no'} if args.get('path') == 'vetoed' else None)
    """)
    assert hermes.output("from hermes_tools import read_file\nprint(read_file('vetoed'))") == "{'error': 'no'}"


@pytest.mark.parametrize("tier", TIERS)
def test_the_temporary_folder_is_shared_with_the_terminal(hermes, tier):
    hermes.configure(plugins=plugins(isolation=tier))
    code = """
        import tempfile
        from hermes_tools import terminal
        folder = tempfile.mkdtemp()
        with open(f'{folder}/in', 'w') as file: file.write('abc')
        terminal(f'tr a-z A-Z < {folder}/in > {folder}/out')
        print(open(f'{folder}/out').read())
    """
    assert hermes.output(code) == "ABC"


def test_a_script_that_counts_on_a_shared_tmp_is_told_what_is_shared(hermes):
    path = f"/tmp/only-in-the-cell-{hermes.process.pid}"
    code = f"from hermes_tools import terminal\nopen({path!r}, 'w').close()\nprint(terminal('cat {path}'))"
    assert "tempfile" in hermes.execute(code)["hint"]


@pytest.mark.parametrize("tier", TIERS)
def test_a_profile_can_open_a_part_of_hermess_home(hermes, tier):
    (hermes.home / "skills").mkdir(exist_ok=True)
    (hermes.home / "skills/note").write_text("open")
    (hermes.home / "skills.toml").write_text("[files]\nread = ['~/.hermes/skills']")
    hermes.configure(plugins=plugins(isolation=tier, profile="skills.toml"))
    reply = hermes.execute("print(open('../.hermes/skills/note').read())\nopen('../.hermes/.env')")
    assert reply["output"].startswith("open\n") and "holds its keys" in reply["error"]


def test_the_strict_profile_makes_the_working_folder_read_only(hermes):
    hermes.configure(plugins=plugins(profile="strict"))
    assert "Error" in hermes.execute("open('started', 'w')")["error"] and not (hermes.work / "started").exists()


def test_a_temporary_folder_that_others_can_reach_is_refused(hermes):
    hermes.execute("1")
    (folder,) = hermes.temporary.glob("toolcell-hermes-*-????????")
    folder.chmod(0o755)
    reply = hermes.execute("1", reset=True)
    folder.rename(hermes.folder / "cleared out")
    assert "not a private folder" in reply["error"]
    assert hermes.output("import tempfile\nprint(tempfile.mkdtemp())").startswith(str(folder))


def test_the_environment_is_scrubbed(hermes):
    seen = json.loads(
        hermes.output("import json, os\nprint(json.dumps({name: len(value) for name, value in os.environ.items()}))")
    )
    assert seen["LISTED_TOKEN"] == len("listed") and seen["TZ"] == len("Asia/Tokyo")
    assert not {"SERVICE_TOKEN", "PROVIDER_API_KEY", "TERMINAL_DOCKER_ENV"} & set(seen)


def test_a_script_follows_the_terminal_unless_the_mode_is_strict(hermes):
    (hermes.work / "inner").mkdir()
    hermes.output("from hermes_tools import terminal\nterminal('cd inner')", session="moved")
    assert hermes.output("import os\nprint(os.getcwd())", session="moved") == str(hermes.work / "inner")
    hermes.configure(code_execution={"mode": "strict"})
    assert hermes.output("import os\nprint(os.listdir(), 'work' in os.getcwd())", session="moved") == "[] False"


@pytest.mark.parametrize("tier", TIERS)
def test_an_interpreter_in_hermess_home_works_and_the_keys_beside_it_stay_closed(hermes, tier):
    hermes.configure(plugins=plugins(isolation=tier))
    venv = hermes.home / "hermes-agent/venv"
    hermes.run(hermes.python, "-m", "venv", "--without-pip", venv)
    # Only this tier can open a folder that holds the keys.
    folder = hermes.user if tier == "namespaces" else hermes.work
    hermes.inside(f"import os\nos.environ.update(VIRTUAL_ENV={str(venv)!r}, TERMINAL_CWD={str(folder)!r})")
    reply = hermes.execute(
        "import os, sys\nprint(sys.prefix, os.getcwd())\nprint(open(os.environ['HERMES_HOME'] + '/.env').read())",
        session=tier,
    )
    assert reply["output"].startswith(f"{venv} {folder}\n") and "holds its keys" in reply["error"]
    assert "hunter2" not in json.dumps(reply)


def test_the_landlock_tier_refuses_a_folder_that_holds_the_keys_and_names_the_fix(hermes):
    hermes.configure(plugins=plugins(isolation="landlock"))
    hermes.inside(f"import os\nos.environ['TERMINAL_CWD'] = {str(hermes.user)!r}")
    reply = hermes.execute("print(1)", session="in the home")
    assert reply["status"] == "error" and ".hermes" in reply["error"] and "terminal.cwd" in reply["error"]


@pytest.mark.parametrize("tier", TIERS)
def test_a_closed_path_names_the_key_that_opens_it(hermes, tier):
    (hermes.user / "data.txt").write_text("figures")
    code = "import os\nprint(open(os.path.expanduser('~/data.txt')).read())"
    hermes.configure(plugins=plugins(isolation=tier))
    assert "plugins.entries.toolcell.profile" in hermes.execute(code)["error"]
    assert "files.read" in hermes.execute("try: open('../data.txt')\nexcept OSError as error: print(error)")["hint"]
    assert "files.read" not in hermes.execute("open('absent')")["error"]
    (hermes.home / "cell.toml").write_text("")
    hermes.configure(plugins=plugins(isolation=tier, profile="cell.toml"))
    assert "cell.toml" in hermes.execute(code)["error"]
    (hermes.home / "cell.toml").write_text("[files]\nread = ['~/data.txt']")
    assert hermes.output(code) == "figures"


def test_a_profile_can_take_tools_away(hermes):
    (hermes.home / "few.toml").write_text("[tools]\nallow = ['patch']")
    hermes.configure(plugins=plugins(profile="few.toml"))
    assert "Allowed: patch" in hermes.execute("from hermes_tools import terminal")["error"]


@pytest.mark.parametrize("tier", TIERS)
def test_a_script_that_wants_the_network_is_told_why_it_has_none(hermes, tier):
    hermes.configure(plugins=plugins(isolation=tier))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reply = hermes.execute(f"import socket\nsocket.create_connection({listener.getsockname()})")
    assert "add it to network.allow in a toolcell profile" in reply["error"]


def test_a_profile_opens_a_host(hermes):
    with Site({"/": "hello"}) as site, Site({}) as other:
        (hermes.home / "open.toml").write_text(f"[network]\nallow = ['{site.host}']")
        hermes.configure(plugins=plugins(profile="open.toml"))
        code = "from urllib.request import urlopen\nprint(urlopen('{}').read().decode())"
        assert hermes.output(code.format(site.url)) == "hello"
        assert "add it to network.allow in" in hermes.execute(code.format(other.url))["error"]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"plugins": plugins(isolation="none")}, "plugins.entries.toolcell.isolation"),
        ({"plugins": plugins(profile="absent.toml")}, "plugins.entries.toolcell.profile"),
        ({"code_execution": {"timeout": "soon"}}, "code_execution.timeout"),
    ],
)
def test_a_bad_setting_is_named_and_nothing_runs(hermes, config, named):
    hermes.configure(**config)
    assert named in hermes.execute("open('started', 'w')")["error"] and not (hermes.work / "started").exists()


def test_without_its_binary_nothing_runs(hermes):
    hermes.configure(code_execution={"timeout": 77})
    hermes.inside("import os\nos.environ['TOOLCELL_BIN'] = 'absent/toolcell'")
    assert (
        "could not start" in hermes.execute("open('started', 'w')")["error"] and not (hermes.work / "started").exists()
    )


def test_a_tool_that_takes_the_plugins_place_is_not_run(hermes):
    hermes.inside("replace_tool('execute_code', lambda _: '{}')")
    assert "another plugin" in hermes.execute("1")["error"]


def test_without_the_grant_the_stock_tool_is_blocked(tmp_path):
    with Hermes(tmp_path, plugins={"enabled": ["toolcell"]}).driven() as hermes:
        assert (
            "allow_tool_override" in hermes.execute("open('ran', 'w')")["error"] and not (hermes.work / "ran").exists()
        )


def test_the_plugin_does_not_turn_on_a_toolset_that_the_user_turned_off(hermes):
    source = "from hermes_cli.tools_config import _get_platform_tools\nresult = list(_get_platform_tools({'platform_toolsets': {'cli': ['file']}}, 'cli'))"
    assert "code_execution" not in hermes.inside(source)


@pytest.mark.parametrize(
    "layout",
    [
        lambda names: {"tools": [{"type": "function", "function": {"name": name, "parameters": {}}} for name in names]},
        lambda names: {"tools": [{"type": "web_search"}, *({"name": name, "parameters": {}} for name in names)]},
        lambda names: {"tools": [{"name": f"mcp__{name}", "input_schema": {}} for name in names]},
        lambda names: {"toolConfig": {"tools": [{"toolSpec": {"name": name, "inputSchema": {}}} for name in names]}},
    ],
    ids=["chat", "responses", "anthropic", "bedrock"],
)
def test_the_description_tells_the_truth_in_each_layout(hermes, layout):
    (hermes.home / "wide.toml").write_text(f"[files]\nread = ['{hermes.site}']")
    hermes.configure(code_execution={"timeout": 42, "max_tool_calls": 7}, plugins=plugins(profile="wide.toml"))
    request = layout(["execute_code", "read_file"])
    sent = json.dumps(
        hermes.inside(
            f"from hermes_cli.middleware import *\nresult = apply_llm_request_middleware({request!r}).payload"
        )
    )
    assert all(
        text in sent for text in ["no network", "42 s", "7 times", f"read {hermes.site}", "read_file(path", '"reset"']
    )
    assert not any(
        text in sent for text in ["terminal(", "ToolError", "TOOLCELL_OUT", "discarded", str(hermes.temporary)]
    )
