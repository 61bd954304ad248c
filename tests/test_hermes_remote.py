"""The plugin on Hermes's other back ends: a real sshd, Docker and Apptainer, and stand-ins for the clouds."""

import contextlib
import json
import os
import pathlib
import tempfile

import pytest
from harness import ROOT, eventually
from hermes_rig import Hermes, plugins
from remote_rig import IMAGE, INSTALLED, Sshd

pytestmark = pytest.mark.rig

CLOUDS = ["modal", "managed", "daytona"]
BACKENDS = ["ssh", "docker", "singularity", *CLOUDS]


class Remote(Hermes):
    def __init__(self, folder, backend, get_rig):
        self.backend, self.terminal_config, variables = backend, {"backend": backend}, {}
        if backend == "ssh":
            self.rig = rig = get_rig("sshd")
            self.terminal_config |= {"ssh_host": "127.0.0.1", "ssh_user": rig.user, "ssh_port": rig.port}
            variables = {"PATH": f"{rig.wrappers}:{os.defpath}"}
        elif backend == "docker":
            self.rig = get_rig("docker")
            self.terminal_config |= {"docker_image": IMAGE, "docker_network": False, "container_disk": 0}
            variables = self.rig.variables
        elif backend == "singularity":
            rig, image = get_rig("apptainer"), str(folder / "image")
            # An instance needs the scripts that a build adds.
            rig.run("apptainer", "build", "--sandbox", image, INSTALLED / "rootfs")
            self.terminal_config |= {"singularity_image": image, "container_persistent": False}
            self.terminal_config |= {"container_cpu": 0, "container_memory": 0, "cwd": "/tmp"}
            variables = rig.variables | {"APPTAINER_USERNS": "1", "APPTAINER_SILENT": "true"}
        else:
            self.far = folder / "far"
            self.far.mkdir()
            self.terminal_config = {"backend": backend.replace("managed", "modal"), "cwd": str(self.far)}
        super().__init__(folder)
        self.environment |= variables

    def configure(self, terminal=(), **config):
        super().configure(terminal=self.terminal_config | dict(terminal), **config)

    @contextlib.contextmanager
    def driven(self):
        with super().driven():
            if self.backend in CLOUDS:
                self.inside(f"""
                    import runpy
                    service = runpy.run_path({str(ROOT / "tests/rigs/hermes_clouds.py")!r})["Service"]
                    sys.service = service({self.backend!r}, {str(self.far)!r})
                """)
            try:
                yield self
            finally:
                self.release()
                self.process.stdin.close()
                self.process.wait(30)

    def terminal(self, command):
        call = f"model_tools.handle_function_call('terminal', {{'command': {command!r}}}, task_id='one')"
        reply = json.loads(self.inside(f"result = {call}"))
        assert reply["exit_code"] == 0, reply
        return reply["output"]

    def release(self):
        """As Hermes's reaper does when the environment is idle."""
        self.inside("from tools import terminal_tool\nterminal_tool._cleanup_inactive_envs(-1)")

    def holds_environment(self):
        return self.inside("from tools import terminal_tool\nresult = bool(terminal_tool._active_environments)")

    def children(self):
        tasks = pathlib.Path(f"/proc/{self.process.pid}/task")
        with contextlib.suppress(OSError):
            return "".join(file.read_text() for file in tasks.glob("*/children")).split()
        return self.children()

    def description(self):
        request = {"tools": [{"name": name, "parameters": {}} for name in ("execute_code", "read_file")]}
        source = f"from hermes_cli.middleware import *\nresult = apply_llm_request_middleware({request!r}).payload"
        return self.inside(source)["tools"][0]["description"]


@pytest.fixture(scope="module", params=BACKENDS)
def running(request):
    # Not in pytest's folder, whose name is too long for ssh's socket.
    with (
        tempfile.TemporaryDirectory(prefix="tc-") as folder,
        Remote(pathlib.Path(folder), request.param, request.getfixturevalue).driven() as hermes,
    ):
        yield hermes


@pytest.fixture
def hermes(running):
    running.configure()
    yield running
    running.inside("""
        import os
        from hermes_cli.plugins import invoke_hook
        from tools import interrupt, terminal_tool
        os.environ.pop('HERMES_EXEC_ASK', None)
        interrupt.set_interrupt(False)
        invoke_hook('on_session_finalize', session_id='one')
        terminal_tool._session_cwd.clear()
    """)


def only(*backends):
    return pytest.mark.parametrize("running", backends, indirect=True)


def test_scripts_and_the_terminal_share_files_and_variables_last(hermes):
    first = hermes.execute("""
        from hermes_tools import terminal
        kept = 41
        open('from-script', 'w').write('one')
        print(terminal('cat from-script; echo two >from-terminal')['output'], open('from-terminal').read())
    """)
    assert (first["output"], first["tool_calls_made"]) == ("one two\n\n", 1), first
    second = hermes.execute("print(kept + 1)")
    assert second["output"] == "42\n" and second["kernel"]["reused"]
    assert not list(hermes.work.iterdir())
    assert "NameError" in hermes.execute("kept", reset=True)["error"]


def test_a_temporary_file_reaches_the_tools(hermes):
    code = """
        import tempfile
        from hermes_tools import terminal
        with tempfile.NamedTemporaryFile('w', buffering=1) as file:
            print('shared', file=file)
            print(terminal(f'cat {file.name}')['output'])
    """
    assert hermes.output(code) == "shared"


def test_no_tools_means_none(hermes):
    assert "ImportError" in hermes.execute("from hermes_tools import terminal", tools=[])["error"]


@only("ssh", "docker", "singularity", "modal", "daytona")
def test_a_script_follows_the_terminals_folder_and_leaves_its_shell_alone(hermes):
    folder = hermes.terminal("mkdir -p 'a b' && cd 'a b' && export MARK=terminal && pwd -P")
    state = "from tools import terminal_tool\nresult = terminal_tool.get_active_env('one').cwd"
    code = "import os\nprint(os.getcwd(), os.environ.get('MARK'))\nos.chdir('/')\nos.environ['MARK'] = 'script'"
    assert hermes.output(code) == f"{folder} {None if hermes.backend == 'ssh' else 'terminal'}"
    assert hermes.inside(state) == folder and hermes.terminal("echo $MARK; pwd -P") == f"terminal\n{folder}"
    hermes.terminal("unset MARK")


def test_a_timeout_and_an_interrupt_leave_the_environment_running(hermes):
    hermes.configure(code_execution={"timeout": 3})
    hermes.output("kept = 1")
    stops = hermes.inside("result = sys.service.stops") if hermes.backend in CLOUDS else None
    code = "import time\nprint('so far', flush=True)\ntime.sleep(100)"
    late = hermes.execute(code)
    assert late["status"] == "timeout" and late["output"].startswith("so far")
    hermes.inside("import time\nstart = time.time()\ninterrupt_when(lambda: time.time() > start + 1)")
    assert hermes.execute(code)["status"] == "interrupted"
    hermes.inside("from tools import interrupt\ninterrupt.set_interrupt(False)")
    assert hermes.output("print(kept)") == "1"
    assert stops is None or hermes.inside("result = sys.service.stops") == stops


def test_approval_is_asked_where_hermes_asks_it(hermes):
    hermes.configure(approvals={"mode": "manual"})
    hermes.inside("import os\nos.environ['HERMES_EXEC_ASK'] = '1'")
    assert hermes.execute("print(1)")["status"] == ("error" if hermes.backend == "ssh" else "success")


@only("docker")
def test_approval_is_asked_for_a_container_that_has_the_hosts_folders(hermes):
    hermes.configure(approvals={"mode": "manual"})
    reply = hermes.inside(f"""
        import os
        from unittest import mock
        with mock.patch.dict(os.environ, HERMES_EXEC_ASK='1', TERMINAL_DOCKER_VOLUMES='["{hermes.work}:/w"]'):
            result = execute('print(1)')
    """)
    assert reply["status"] == "error" and "approv" in reply["error"].lower()


def test_a_running_script_holds_the_environment(hermes):
    hermes.output("pass")
    hermes.inside("""
        from tools import terminal_tool
        threading.Timer(2.5, terminal_tool._cleanup_inactive_envs, [1]).start()
    """)
    assert hermes.output("import time\ntime.sleep(3.5)\nprint('done')") == "done" and hermes.holds_environment()


def test_an_idle_session_goes_with_the_environment_and_the_next_script_starts_anew(hermes):
    hermes.output("kept = 1")
    hermes.inside(
        "import time\nfrom tools import terminal_tool\ntime.sleep(2)\nterminal_tool._cleanup_inactive_envs(1)"
    )
    assert not hermes.holds_environment() and eventually(lambda: not hermes.children())
    assert eventually(lambda: not list(hermes.temporary.glob("toolcell-bridge-*")))
    reply = hermes.execute("print('kept' in globals())")
    assert reply["output"] == "False\n" and reply["kernel"]["state_reset"], reply
    assert hermes.terminal("echo still") == "still"


@only("docker")
@pytest.mark.parametrize("terminal_is_first", [False, True])
def test_a_container_that_was_removed_is_replaced(hermes, terminal_is_first):
    hermes.output("kept = 1")
    container = hermes.inside(
        "from tools import terminal_tool\nresult = terminal_tool.get_active_env('one')._container_id"
    )
    hermes.rig("rm", "--force", container)
    if terminal_is_first:
        hermes.terminal("true")
    reply = hermes.execute("print('kept' in globals())\nopen('/tmp/new', 'w').write('new')")
    assert reply.get("output") == "False\n" and reply["kernel"]["state_reset"], reply
    assert hermes.terminal("cat /tmp/new") == "new"


def test_the_description_is_true_and_creates_no_environment(hermes):
    hermes.release()
    (hermes.home / "wide.toml").write_text("[files]\nread = ['~/only-there']")
    hermes.configure(code_execution={"timeout": 42}, plugins=plugins(profile="wide.toml"))
    text = hermes.description()
    assert "42 s" in text and "read_file(path" in text and not hermes.holds_environment()
    walls = [words in text for words in ("in a sandbox", "no network", "read ~/only-there", "outside the sandbox")]
    assert walls == [hermes.backend == "ssh"] * 4, text


@only("ssh")
def test_on_an_ssh_host_a_script_is_confined_unless_the_user_says_none(hermes):
    (hermes.rig.folder / "elsewhere").write_text("open")
    hermes.terminal("echo secret >~/.hermes/bait")
    reads = [
        f"print(open({str(path)!r}).read())"
        for path in (hermes.rig.folder / "elsewhere", hermes.rig.home / ".hermes/bait")
    ]
    outside, keys = (hermes.execute(code)["error"] for code in reads)
    assert "outside the working folder" in outside and "holds its keys" in keys
    (hermes.home / "wide.toml").write_text(f"[files]\nread = ['{hermes.rig.folder}/elsewhere']")
    hermes.configure(plugins=plugins(profile="wide.toml"))
    assert hermes.output(reads[0]) == "open"
    hermes.configure(plugins=plugins(isolation="none"))
    assert [hermes.output(code) for code in reads] == ["open", "secret"]
    assert "same files and network as the terminal" in hermes.description()


def test_an_ssh_host_that_cannot_confine_is_refused_with_the_key_to_set():
    with Sshd() as sshd, Remote(sshd.folder / "near", "ssh", lambda _: sshd).driven() as hermes:
        # No copy of toolcell can be kept beneath a file.
        (sshd.home / ".local").touch()
        reply = hermes.execute("open('ran', 'w')")
        assert "; `plugins.entries.toolcell.isolation: none` in Hermes's config runs them" in reply["error"]
        assert not (sshd.home / "ran").exists()


@only("ssh")
def test_scripts_use_hermess_own_ssh_connection(hermes):
    hermes.terminal("export CHANGED=1")
    logins = hermes.rig.log.read_text().count("Accepted publickey")
    assert hermes.output("print(1)") == "1" and hermes.rig.log.read_text().count("Accepted publickey") == logins


@only("ssh")
def test_status_tries_a_script_on_an_ssh_host(hermes):
    done = hermes.toolcell("status")
    assert done.returncode == 0 and "could not read ~/.hermes on the SSH host" in done.stdout, done.stderr
    hermes.release()


@only("ssh", "docker", "daytona")
def test_strict_mode_gives_an_empty_folder(hermes):
    hermes.configure(code_execution={"mode": "strict"})
    assert hermes.output("import os\nprint(os.listdir())") == "[]"


@only("daytona")
def test_an_environment_with_no_python_is_refused(hermes):
    hermes.terminal(f"mkdir bare; ln -s /bin/mv bare; export SAVED=$PATH PATH={hermes.far}/bare")
    try:
        assert "has no python3" in hermes.execute("print(1)")["error"]
    finally:
        hermes.terminal("export PATH=$SAVED")


@only("daytona")
def test_an_environment_of_another_kind_is_refused(hermes):
    hermes.terminal("true")
    reply = hermes.inside("""
        import os
        from unittest import mock
        with mock.patch.dict(os.environ, TERMINAL_ENV='modal'):
            result = execute('print(1)')
    """)
    assert "still holds a DaytonaEnvironment" in reply["error"]
