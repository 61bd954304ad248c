"""What only `ssh://` has: the user's configuration, one connection, the copied binary, and a network that fails."""

import concurrent.futures
import contextlib
import os
import socket

import pytest
from backends import Backend, assert_survives_a_loss
from harness import BINARY, children_of, eventually, unique_sleep, value_of
from remote_rig import Relay, Sshd
from toolcell import Sandbox

pytestmark = pytest.mark.rig


@pytest.fixture
def bare(request):
    with Backend.named("ssh-bare", request) as backend:
        yield backend


@pytest.fixture
def own():
    """An sshd whose far side no other test has used."""
    with Sshd() as sshd:
        yield sshd


def through(rig):
    return {"env": rig.env, "env_options": rig.env_options}


def copies_in(sshd):
    files = (path for path in (sshd.home / ".local/state/toolcell").rglob("*") if path.is_file())
    return {path: path.stat().st_ino for path in files if path.stat().st_size == os.path.getsize(BINARY)}


def test_a_host_can_come_from_the_users_configuration(bare, sshd):
    config = bare.outside / "config"
    config.write_text(f"Include {sshd.config}\nHost build\nHostName 127.0.0.1\nPort {sshd.port}\nUser {sshd.user}\n")
    # Should the file be passed over, the name must still not be looked up.
    options = ["-F", str(config), "-o", "HostName=127.0.0.1"]
    assert value_of(bare.execute("1", env="ssh://build", env_options=options)) == 1


def test_a_configuration_for_interactive_use_does_no_harm(bare, own):
    (own.home / ".bashrc").write_text("echo Welcome\necho 'You have mail.' >&2\n")
    config = bare.outside / "config"
    config.write_text(f"Include {own.config}\nRequestTTY force\nRemoteCommand false\n")
    result = bare.execute("print('a\\n~.')", env=own.env, env_options=["-F", str(config)])
    assert (result.status, result.output, result.stderr) == ("success", "a\n~.\n", "")


def test_runs_and_sessions_share_one_connection(bare, relay):
    with bare.sandbox(["terminal"], **through(relay)) as box, contextlib.ExitStack() as stack:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert [value_of(result) for result in pool.map(box.execute, "1234")] == [1, 2, 3, 4]
        sessions = [stack.enter_context(box.session()) for _ in range(4)]
        assert [session.terminal("true")["exit_code"] for session in sessions] == [0] * 4
    assert relay.connections == 1


def test_confined_runs_need_no_new_login(bare):
    """Each run leaves the sandbox as it found it, so the next is a fork of the same process."""
    with bare.sandbox(isolation="auto") as box:
        seeds = [value_of(box.execute("hash('differs in each new interpreter')")) for _ in range(8)]
    assert len(set(seeds)) <= 4


def test_sessions_past_the_servers_limit_get_another_connection(bare):
    with (
        Sshd("MaxSessions 2") as sshd,
        Relay(sshd) as relay,
        bare.sandbox(**through(relay)) as box,
        contextlib.ExitStack() as stack,
    ):
        sessions = [stack.enter_context(box.session()) for _ in range(4)]
        assert [value_of(session.execute("1")) for session in sessions] == [1] * 4
        assert relay.connections > 1


def test_the_binary_is_copied_once(bare, own):
    assert bare.execute("", isolation="auto", **through(own)).isolation == "namespaces"
    copies = copies_in(own)
    assert len(copies) == 1
    assert bare.execute("", isolation="landlock", **through(own)).isolation == "landlock"
    assert copies_in(own) == copies


def test_a_binary_on_the_far_path_is_used(bare, own):
    (own.home / "bin/toolcell").symlink_to(os.path.abspath(BINARY))
    assert bare.execute("", isolation="auto", **through(own)).isolation == "namespaces"
    assert not copies_in(own)


def test_without_a_sandbox_there_it_runs_only_when_told_to(bare, own):
    # No copy can be kept beneath a file.
    (own.home / ".local").touch()
    bare.assert_refused("--isolation none", isolation="auto", **through(own))
    result = bare.execute("1", **through(own))
    assert (value_of(result), result.isolation) == (1, "none")


def test_a_host_cannot_be_vouched_for(bare):
    bare.assert_refused("remote", isolation="remote")


def test_nothing_is_left_there(bare, own):
    with bare.sandbox(**through(own)) as box, box.session() as session:
        folder = value_of(session.execute("import os\nopen('a', 'w').close()\nos.getcwd()"))
        assert os.listdir(folder) == ["a"]
    assert eventually(lambda: not children_of(own.process.pid))
    assert eventually(lambda: not os.path.exists(folder) and not os.listdir(own.temporary))
    assert not copies_in(own)


def test_an_idle_host_is_released(bare, own):
    with bare.sandbox(env_idle=1, **through(own)) as box:
        value_of(box.execute(""))
        assert children_of(own.process.pid)
        assert eventually(lambda: not children_of(own.process.pid))
        assert value_of(box.execute("1")) == 1


def test_a_workspace_may_have_any_name(bare):
    workspace = bare.workspace / "é 'a' \"b\" $(touch c) ;*"
    workspace.mkdir()
    assert value_of(bare.execute("import os\nos.getcwd()", workspace=workspace)) == str(workspace)


def test_another_hosts_key_is_refused(bare, own):
    bare.assert_refused("Host key verification failed", env=own.env)


def test_a_refused_login_gives_the_reason(bare):
    with Sshd("DenyUsers *") as sshd:
        bare.assert_refused("Permission denied", **through(sshd))


def test_a_closed_port_is_refused(bare):
    # Bound and not listening, so that it stays nobody else's.
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        bare.assert_refused("Connection refused", env=f"ssh://127.0.0.1:{held.getsockname()[1]}")


@pytest.mark.parametrize("isolation", ["none", "auto"])
def test_a_missing_interpreter_is_refused(bare, isolation):
    bare.assert_refused("no-such-python", python="no-such-python", isolation=isolation)


@pytest.mark.parametrize("in_session", [False, True], ids=["run", "session"])
@pytest.mark.parametrize("isolation", ["none", "auto"])
def test_a_cut_connection(bare, relay, isolation, in_session):
    options = {"in_session": in_session, "seconds": 5, "isolation": isolation, **through(relay)}
    assert_survives_a_loss(bare, lambda _: relay.cut(), unique_sleep(), **options)
    assert relay.connections == 2


def test_a_silent_connection(bare, relay):
    assert_survives_a_loss(bare, lambda _: relay.go_silent(), unique_sleep(), in_session=True, **through(relay))


def test_a_quiet_script_on_a_slow_link_is_not_taken_for_lost(bare, relay):
    relay.delay = 0.1
    assert value_of(bare.execute("import time\ntime.sleep(11)\n1", **through(relay))) == 1


def test_a_session_on_a_slow_link_outlives_a_timeout(bare, relay):
    with bare.sandbox(**through(relay)) as box, box.session() as session:
        value_of(session.execute("kept = 1"))
        relay.delay = 0.2
        assert session.execute("import time\ntime.sleep(60)", timeout=1).variables == "kept"


def test_a_profiles_paths_are_the_far_sides(own, tmp_path):
    (own.home / "data/keys").mkdir(parents=True)
    (own.home / "data/keys/id").write_text("secret")
    (own.home / "data/rows").write_text("1")
    (tmp_path / "profile.toml").write_text('[files]\nread = ["data"]\nhide = ["~/data/keys"]\n')
    code = f"import os\n[os.path.exists(f'{own.home}/data/{{name}}') for name in ('rows', 'keys/id')]"
    with Sandbox(profile=tmp_path / "profile.toml", **through(own)) as box:
        assert value_of(box.execute(code)) == [True, False]
