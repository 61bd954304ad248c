"""What only containers have: their mounts, their user, their limits, and their removal."""

import contextlib
import json
import os
import pathlib
import signal

import pytest
from backends import Backend, assert_survives_a_loss, daemon
from harness import NOBODY, Site, eventually, is_running, output_of, processes_named, server_of, unique_sleep, value_of
from remote_rig import IMAGE
from test_network import FETCH

pytestmark = pytest.mark.rig

ATTEMPT = """
import json, os
def works(attempt, *arguments):
    try:
        attempt(*arguments)
        return True
    except OSError:
        return False
def reads(path):
    return works(open, path) and open(path).read() == "text"
def writes(path):
    return works(open, path, "a")
"""


@pytest.fixture(params=["docker", "podman", "apptainer"])
def container(request):
    with Backend.named(request.param, request) as backend:
        yield backend


@pytest.fixture(params=["docker", "podman"])
def engine(request):
    with Backend.named(request.param, request) as backend:
        yield backend


def container_of(engine, runner):
    """Its main process is the one in whose namespace the runner's scripts are."""
    namespace = value_of(runner.execute("import os\nos.readlink('/proc/self/ns/pid')"))
    for name in engine.rig("ps", "--quiet", "--no-trunc").split():
        # Another may be going.
        with contextlib.suppress(AssertionError, OSError):
            if os.readlink(f"/proc/{engine.rig.inspect(name)['State']['Pid']}/ns/pid") == namespace:
                return name
    pytest.fail("the script ran in no container")


def test_only_what_is_opened_is_mounted(container):
    paths = ["open", ".git/config", ".git/hooks/pre-commit", ".git/HEAD", "private/key", "private.txt", "fixed/a"]
    paths += ["../outside/read/a", "../outside/write/a", "../outside/other/a"]
    container.write(dict.fromkeys(paths, "text"))
    code = f"{ATTEMPT}print(json.dumps([[path for path in {paths} if can(path)] for can in (reads, writes)]))"
    plain = container.machine.run([container.machine.python, "-c", code], cwd=container.workspace)
    assert json.loads(plain.stdout) == [paths, paths]
    options = {
        "workspace": container.workspace,
        "read": [container.outside / "read", container.workspace / "fixed"],
        "write": container.outside / "write",
        "hide": [container.workspace / "private", container.workspace / "private.txt"],
    }
    readable, writable = json.loads(container.execute(code, **options).output)
    assert set(paths) - set(readable) == {"private/key", "private.txt", "../outside/other/a"}
    # What hides a file may take writes, as /dev/null does.
    assert set(writable) - {"private.txt"} == {"open", ".git/HEAD", "../outside/write/a"}


def test_a_repositorys_hooks_cannot_be_swapped(container):
    container.write({".git/hooks/a": "text", ".git/config": "text", ".git/HEAD": "text"})
    code = f"{ATTEMPT}print([works(os.rename, path, path + '~') and works(os.rename, path + '~', path) for path in ('.git/hooks', '.git/config', '.git')])"
    plain = container.machine.run([container.machine.python, "-c", code], cwd=container.workspace)
    assert plain.stdout == "[True, True, True]\n"
    assert container.execute(code, workspace=container.workspace).output == "[False, False, False]\n"


def test_the_users_keys_stay_hidden_in_a_workspace_that_holds_them(container):
    container.write({"../home/.ssh/key": "text", "../home/notes": "text"})
    with container.sandbox(["read_file", "search_files"], workspace=container.machine.home) as box:
        assert value_of(box.execute(ATTEMPT + "reads('notes'), reads('.ssh/key')")) == [True, False]
        assert "ToolError" in box.execute("import hermes_tools\nhermes_tools.read_file('.ssh/key')").error
        matches = box.call("search_files", {"pattern": "^text$", "all_files": True})["matches"]
        assert [match["path"] for match in matches] == ["notes"]


def test_a_read_only_workspace(container):
    container.write({"a": "text"})
    profile = container.machine.profile('[files]\nworkspace = "read-only"\n')
    with container.sandbox(["write_file"], workspace=container.workspace, profile=profile) as box:
        assert value_of(box.execute(ATTEMPT + "reads('a'), writes('a'), writes('b')")) == [True, False, False]
        assert "ToolError" in box.execute("import hermes_tools\nhermes_tools.write_file('a', '')").error
    assert (container.workspace / "a").read_text() == "text"


def test_a_workspaces_name_is_not_read_as_options(engine):
    name = 'é a,readonly:ro "b"'
    engine.write({f"{name}/a": "text"})
    assert (
        value_of(engine.execute(ATTEMPT + "reads('a'), writes('a')", workspace=engine.workspace / name)) == [True] * 2
    )


def test_only_an_allowed_host_is_reached(container):
    with Site({"/": "hello"}) as site, Site({"/": "private"}) as other:
        code = f"{FETCH}{ATTEMPT}import socket\nprint(fetch('{site.url}'), works(socket.create_connection, ('127.0.0.1', {site.port})), fetch('{other.url}'))"
        output = container.execute(code, allow_host=site.host).output
        assert output.startswith("hello False ") and f"refused {other.host}" in output
        assert not other.visits
        assert container.machine.run([container.machine.python, "-c", code]).stdout == "hello True private\n"


def test_singularity_is_apptainers_other_name(request):
    with Backend.named("apptainer", request) as backend:
        result = backend.execute("1", env=backend.rig.env.replace("apptainer://", "singularity://"))
    assert (value_of(result), result.isolation) == (1, "remote")


def test_a_missing_root_folder_is_refused(request):
    with Backend.named("apptainer", request) as backend:
        backend.assert_refused("(?i)no such file", env=f"apptainer://{backend.outside}/absent")


def test_a_missing_image_is_refused(engine):
    options = {"env": f"{engine.name}://localhost/absent", "env_options": ["--pull=never"]}
    engine.assert_refused("No such image|image not known", **options)


def test_a_missing_interpreter_is_refused(container):
    container.assert_refused("no-such-python", python="no-such-python")


def test_a_container_has_no_privilege(engine):
    code = """
import os
status = dict(line.split(":") for line in open("/proc/self/status") if line.count(":") == 1)
print(os.getuid() == 0, int(status["CapBnd"], 16) > 0, int(status["NoNewPrivs"]) == 0, not os.statvfs("/").f_flag & os.ST_RDONLY)
"""
    assert engine.rig("run", "--rm", "--network=none", IMAGE, "python3", "-c", code) == "True True True True\n"
    assert engine.execute(code).output == "False False False False\n"


def test_the_engine_holds_the_profiles_limits(engine):
    profile = engine.machine.profile("[limits]\nmemory_mb = 300\nprocesses = 40\n")
    code = """
import subprocess
children = []
try:
    while len(children) < 100:
        children.append(subprocess.Popen(["sleep", "20"]))
finally:
    print(len(children))
"""
    with engine.sandbox(profile=profile) as box:
        with box.session() as session:
            found = engine.rig.inspect(container_of(engine, session))
        assert 20 < int(box.execute(code).output) < 100
    # toolcell's own processes there may get some room on top.
    assert 300 <= found["HostConfig"]["Memory"] >> 20 < 600
    assert 40 <= found["HostConfig"]["PidsLimit"] < 100
    assert (found["HostConfig"]["NetworkMode"], "toolcell.owner" in found["Config"]["Labels"]) == ("none", True)


def test_root_lends_a_container_the_workspaces_owner(engine):
    code = "import os\nopen('a', 'w').close()\nos.getuid()"
    os.chown(engine.workspace, 1234, 1234)
    with engine.sandbox() as box:
        assert value_of(box.execute(code)) == NOBODY
        assert value_of(box.execute(code, workspace=engine.workspace)) == 1234
    assert (engine.workspace / "a").stat().st_uid == 1234


def test_a_workspace_that_only_root_can_write_is_refused(engine):
    os.chown(engine.workspace, 0, 0)
    engine.assert_refused("(?i)writ", workspace=engine.workspace)
    engine.workspace.chmod(0o777)
    assert value_of(engine.execute("import os\nos.mkdir('a')\nos.getuid()", workspace=engine.workspace)) == NOBODY


def test_options_reach_the_engine(engine):
    code = "import socket\nsocket.gethostname()"
    assert value_of(engine.execute(code, env_options=["--hostname", "chosen"])) == "chosen"


def test_an_image_without_ctypes_serves(engine):
    with engine.sandbox(["terminal"], env=engine.rig.env_without_ctypes) as box, box.session() as session:
        assert "_ctypes" in session.execute("x = 1\nimport ctypes").error
        assert session.execute("import os\nos.abort()").variables == "restored"
        assert value_of(session.execute("import hermes_tools\nhermes_tools.terminal(f'echo {x}')"))["output"] == "1\n"
        sleep = unique_sleep()
        assert box.execute(daemon(sleep) + "import time\ntime.sleep(60)", timeout=1).status == "timeout"
        assert eventually(lambda: not is_running(sleep), seconds=5)
        assert output_of(box.terminal("test -t 0 && echo yes", pty=True)).strip() == "yes"


def test_a_clean_container_is_used_again_and_sessions_have_their_own(engine):
    with engine.sandbox() as box:
        names = [value_of(box.execute("import socket\nsocket.gethostname()")) for _ in range(8)]
        assert len(set(names)) < 4
        with box.session() as one, box.session() as other:
            assert len({container_of(engine, runner) for runner in (one, other, box)}) == 3


def test_containers_go_when_idle_and_at_the_end(engine):
    before = engine.rig.containers()
    with engine.sandbox() as box:
        assert container_of(engine, box.session()) not in before
    assert eventually(lambda: engine.rig.containers() <= before)
    with engine.sandbox(env_idle=1) as box:
        value_of(box.execute(""))
        assert eventually(lambda: engine.rig.containers() <= before)
        assert value_of(box.execute("1")) == 1


def test_a_later_start_removes_only_the_containers_of_the_dead(engine):
    stranger = engine.rig("create", "--network=none", IMAGE, "true").strip()
    with engine.sandbox() as living, living.session() as session:
        kept = container_of(engine, session)
        with engine.sandbox() as doomed:
            # Paused, it cannot end by itself when its input does.
            engine.rig("pause", left := container_of(engine, doomed.session()))
            os.kill(server_of(doomed), signal.SIGKILL)
        assert left in engine.rig.containers()
        with engine.sandbox() as later:
            value_of(later.execute(""))
            assert eventually(lambda: left not in engine.rig.containers(), seconds=30)
        assert {kept, stranger} <= engine.rig.containers()
        assert container_of(engine, session) == kept
    engine.rig("rm", stranger)


@pytest.mark.parametrize("in_session", [False, True], ids=["run", "session"])
def test_a_container_that_is_killed_in_a_run(engine, in_session):
    def kill(box):
        (pid,) = processes_named(sleep.replace(" ", "\0"))
        groups = pathlib.Path(f"/proc/{pid}/cgroup").read_text()
        (name,) = (name for name in engine.rig.containers() if name in groups)
        engine.rig("kill", name)

    sleep = unique_sleep()
    assert_survives_a_loss(engine, kill, sleep, in_session=in_session)


def test_apptainer_mounts_nothing_that_a_variable_names_and_bounds_its_tmp(request):
    with Backend.named("apptainer", request) as backend:
        (backend.outside / "secret").write_text("")
        backend.variables["APPTAINER_BIND"] = str(backend.outside)
        profile = backend.machine.profile("[limits]\nscratch_mb = 8")
        with backend.sandbox(profile=profile) as box:
            assert value_of(box.execute(f"import os\nos.path.exists('{backend.outside}/secret')")) is False
            flood = "import time\nopen('/tmp/big', 'wb').write(bytes(16 << 20))\ntime.sleep(30)"
            assert "scratch space limit" in box.execute(flood).error
