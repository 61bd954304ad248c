"""Background processes: the `process` tool, events, privacy, and their end."""

import concurrent.futures
import contextlib
import json
import os
import pathlib
import shutil
import signal
import time

import pytest
from harness import (
    ROOT,
    TIERS,
    USERS,
    Setup,
    children_of,
    eventually,
    is_running,
    output_of,
    server_of,
    unique_sleep,
    value_of,
)
from toolcell import RefusedError, SessionEndedError, ToolError

pytestmark = pytest.mark.parametrize("setup", [Setup(tier, user) for tier in TIERS for user in USERS], ids=str)

TOOLS = ["terminal", "process"]


def start(shell, command, **options):
    return shell.terminal(command, background=True, **options)["session_id"]


def printed(shell, id, text):
    return eventually(lambda: text in shell.process("poll", id)["output_preview"])


def some(reply, *keys):
    return [reply[key] for key in keys]


def next_events(shell, count):
    events = []
    while len(events) < count and (more := shell.events(wait=30)):
        events += more
    return events


def test_poll_wait_and_list_follow_a_process(shell, machine):
    shell.terminal("export A=1; mkdir a; cd a")
    id = start(shell, "echo $A $PWD; export A=2; read; exit 3")
    assert printed(shell, id, f"1 {machine.workspace}/a\n")
    assert shell.process("poll", id)["status"] == "running"
    assert some(shell.process("wait", id, timeout=0.05), "status", "output") == [
        "timeout",
        f"1 {machine.workspace}/a\n",
    ]
    shell.process("submit", id)
    assert some(shell.process("wait", id), "status", "exit_code", "completion_reason") == ["exited", 3, "exited"]
    (listed,) = shell.process("list")["processes"]
    assert some(listed, "session_id", "status", "cwd") == [id, "exited", f"{machine.workspace}/a"]
    assert some(shell.process("kill", id), "status", "exit_code") == ["already_exited", 3]
    assert output_of(shell.terminal("echo $A")) == "1\n"
    with pytest.raises(ToolError, match="has ended"):
        shell.process("write", id, data="late")


def test_the_log_is_paged_and_bounded(shell):
    id = start(shell, "seq 0 2999999")
    shell.process("wait", id)
    last = shell.process("log", id)
    assert some(last, "output", "total_lines") == ["".join(f"{n}\n" for n in range(2999800, 3000000)), 3000000]
    assert shell.process("log", id, offset=2990000, limit=2)["output"] == "2990000\n2990001\n"
    kept = shell.process("log", id, offset=0, limit=10**7)
    assert kept["output"].startswith(f"{kept['dropped_lines']}\n") and 2**20 <= len(kept["output"]) <= 2**21


@pytest.mark.parametrize("pty", [False, True])
def test_input_is_written_and_closed(shell, pty):
    id = start(shell, "wc -c", pty=pty)
    assert shell.process("submit", id, data="é") == {"status": "ok", "bytes_written": 3}
    shell.process("write", id, data="ab")
    shell.process("close", id)
    assert shell.process("wait", id)["output"] == ("é\nab5\n" if pty else "5\n")


def test_a_command_that_reads_to_the_end_gets_a_pipe(shell):
    shell.terminal("gh() { [ -t 0 ] && echo terminal || cat; }")
    reply = shell.terminal("gh auth login --with-token", pty=True, background=True)
    assert "a pipe in place of a terminal" in reply["note"]
    shell.process("write", reply["session_id"], data="token")
    shell.process("close", reply["session_id"])
    assert shell.process("wait", reply["session_id"])["output"] == "token"
    assert output_of(shell.terminal("gh auth login", pty=True)) == "terminal\n"


def test_kill_and_timeout_end_the_whole_tree(shell):
    sleep = unique_sleep()
    id = start(shell, f"(setsid {sleep} &); trap '' TERM; echo up; {sleep}")
    assert printed(shell, id, "up")
    assert some(shell.process("kill", id), "status", "termination_source") == ["killed", "process.kill"]
    assert not is_running(sleep)
    assert shell.process("wait", start(shell, sleep, timeout=0.1))["completion_reason"] == "timeout"
    assert not is_running(sleep)


def test_a_command_that_ends_in_an_ampersand_is_its_job(shell):
    id = start(shell, "(echo up; exit 4) &\n")
    assert some(shell.process("wait", id), "output", "exit_code") == ["up\n", 4]


def test_kill_reaches_what_an_ended_process_has_left(shell):
    sleep = unique_sleep()
    id = start(shell, f"setsid {sleep} & sleep 0.1")
    assert (shell.process("wait", id)["status"], eventually(lambda: is_running(sleep))) == ("exited", True)
    shell.process("kill", id)
    assert eventually(lambda: not is_running(sleep))


def test_a_daemon_belongs_to_the_session_that_started_it(shell):
    sleep = unique_sleep()
    with shell.fork() as branch:
        branch.terminal(f"setsid {sleep} >/dev/null 2>&1 & sleep 0.1")
        shell.close()
        branch.reset()
        assert eventually(lambda: is_running(sleep))
        with branch.fork():
            branch.close()
            assert not is_running(sleep)


def test_a_terminal_gets_enter_and_no_line_that_it_would_cut(shell):
    id = start(shell, "stty raw -echo; echo ready; head -c 2 | od -An -c", pty=True)
    assert printed(shell, id, "ready")
    with pytest.raises(ToolError, match="4095 bytes"):
        shell.process("submit", id, data="a" * 5000)
    shell.process("submit", id, data="a")
    assert shell.process("wait", id)["output"].split() == ["ready", "a", "\\r"]


def test_a_wait_can_be_interrupted_and_the_process_goes_on(shell):
    id, deadline = start(shell, "sleep 100"), time.monotonic() + 0.3
    code = f"from hermes_tools import process\nprocess('wait', {id!r})"
    assert shell.execute(code, should_stop=lambda: time.monotonic() > deadline).status == "interrupted"
    assert shell.process("poll", id)["status"] == "running"


def test_there_is_one_completion_event_when_exit_and_kill_race(shell):
    def race(n):
        id = start(shell, f"sleep 0.0{n % 20:02}", notify_on_complete=True)
        time.sleep(0.01)
        return id, shell.process("kill", id)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        kills = dict(pool.map(race, range(60)))
    shell.process("wait", start(shell, "true"))
    events = shell.events() + shell.events(wait=0.2)
    assert sorted(event["session_id"] for event in events) == sorted(kills)
    for event in events:
        kill = kills[event["session_id"]]
        assert (kill["status"], event["completion_reason"]) in [("killed", "killed"), ("already_exited", "exited")]
        assert event["exit_code"] == kill["exit_code"]


def test_a_pattern_matches_across_writes(shell):
    id = start(shell, "echo no; printf 'it is rea'; sleep 0.2; printf 'dy.*'; sleep 100", watch_patterns=["ready.*"])
    assert [some(event, "type", "session_id", "output") for event in shell.events(wait=30)] == [
        ["watch_matched", id, "it is ready.*"]
    ]


def test_later_matches_wait_for_their_window(machine):
    profile = machine.profile("[terminal]\nwatch_seconds = 1")
    with machine.sandbox(tools=TOOLS, profile=profile) as box, box.session() as shell:
        started = time.monotonic()
        id = start(shell, r"echo hit 1; read; printf 'hit 2\nhit 3\n'; read", watch_patterns="hit")
        assert [event["output"] for event in shell.events(wait=30)] == ["hit 1"]
        shell.process("submit", id)
        assert [event["output"] for event in shell.events(wait=30)] == ["hit 2\nhit 3"]
        assert time.monotonic() - started >= 1


def test_a_flood_switches_the_patterns_off(shell):
    start(shell, "yes hit | head -100000", watch_patterns="hit")
    events = eventually(lambda: shell.process("list")["processes"][0]["status"] == "exited") and shell.events()
    assert [event["type"] for event in events][-2:] == ["watch_disabled", "process_exited"]
    assert len(events) <= 4 and "switched off" in events[-2]["note"]


def test_a_streamed_run_hears_of_its_processes(machine):
    code = "from hermes_tools import *\nprocess('wait', terminal('exit 7', background=True, notify_on_complete=True)['session_id'])"
    events = []
    with machine.sandbox(tools=TOOLS) as box:
        value_of(box.execute(code, on_event=events.append))
    assert [event["exit_code"] for event in events if event["type"] == "process_exited"] == [7]


def test_a_server_is_for_its_own_session_alone(machine):
    serve = "import socket\ns = socket.create_server(('127.0.0.1', 0))\nprint('port', s.getsockname()[1])\nwhile 1: s.accept()"
    (machine.workspace / "serve.py").write_text(serve)
    with machine.sandbox(tools=TOOLS, workspace=machine.workspace) as box, box.session() as own, box.session() as other:
        id = start(own, "python3 serve.py", watch_patterns="port", notify_on_complete=True)
        event = own.events(wait=30)[0]
        if machine.setup.tier == "landlock":
            assert "no private loopback" in own.process("wait", id)["note"]
            return
        port = int(event["output"].split()[1])
        script, command = (
            f"import socket\nsocket.create_connection(('127.0.0.1', {port})).close()",
            f": </dev/tcp/127.0.0.1/{port}",
        )
        assert [where.execute(script).status for where in (own, other, box)] == ["success", "error", "error"]
        assert [where.terminal(command)["exit_code"] for where in (own, other, box)] == [0, 1, 1]
        with pytest.raises(ToolError, match="has no process"):
            other.process("kill", id)


def test_a_unix_socket_and_a_signal_reach_only_the_own_session(machine):
    serve = "import os, socket\ns = socket.socket(1)\ns.bind(os.environ['TMPDIR'] + '/s')\ns.listen()\nprint(s.getsockname())\nwhile 1: s.accept()"
    (machine.workspace / "serve.py").write_text(serve)
    with machine.sandbox(tools=TOOLS, workspace=machine.workspace) as box, box.session() as own, box.session() as other:
        reply = own.terminal("exec python3 serve.py", background=True, watch_patterns="/s")
        script = f"import socket\nwith socket.socket(1) as s: s.connect({own.events(wait=30)[0]['output']!r})"
        assert [where.execute(script).status for where in (own, other)] == ["success", "error"]
        other.terminal(f"[ $$ = {reply['pid']} ] || kill {reply['pid']}")
        assert own.process("wait", reply["session_id"], timeout=0.1)["status"] == "timeout"
        output_of(own.terminal(f"kill {reply['pid']}"))
        assert own.process("wait", reply["session_id"])["exit_code"] == 143


def test_processes_outlast_a_restore_and_a_reset(shell):
    sleep = unique_sleep()
    id = start(shell, f"(setsid {sleep} &); sleep 100")
    assert shell.execute("import os\nos._exit(1)").variables == "restored"
    assert shell.execute("while True: pass", timeout=0.2).status == "timeout"
    shell.reset()
    assert (shell.process("poll", id)["status"], is_running(sleep)) == ("running", True)


def zombies_beneath(pid):
    try:
        is_zombie = "State:\tZ" in pathlib.Path(f"/proc/{pid}/status").read_text()
        return [pid] * is_zombie + [zombie for child in children_of(pid) for zombie in zombies_beneath(child)]
    except OSError:
        return []


def test_closing_ends_everything_and_leaves_no_zombie(machine):
    first, second = unique_sleep(), unique_sleep()
    with machine.sandbox(tools=TOOLS) as box, concurrent.futures.ThreadPoolExecutor() as pool:
        session = box.session()
        branch = session.fork()
        for shell, sleep in [(session, first), (branch, second)]:
            start(shell, f"(setsid {sleep} &); (true &); trap '' TERM; {sleep}", pty=True)
            shell.terminal(f"nohup {sleep} >/dev/null &")
        waiting = [pool.submit(branch.terminal, f"touch begun; {second}"), pool.submit(branch.events, 100)]
        assert eventually(lambda: session.terminal("ls")["output"] == "begun\n")
        assert eventually(lambda: not zombies_beneath(server_of(box)))
        branch.close()
        assert (is_running(first), is_running(second)) == (True, False)
        assert (waiting[0].result()["exit_code"], waiting[1].result()) == (130, [])
        assert (session.close(), session.close(), is_running(first)) == (["begun"], [], False)
        assert eventually(lambda: not zombies_beneath(server_of(box)))
        with pytest.raises(SessionEndedError):
            session.process("list")
    assert not list(machine.home.rglob("proc_*"))


def test_a_fresh_run_takes_its_processes_with_it(machine):
    sleep = unique_sleep()
    with machine.sandbox(tools=TOOLS) as box:
        value_of(box.execute(f"from hermes_tools import terminal\nterminal({sleep!r}, background=True)"))
        assert not is_running(sleep)
        with pytest.raises(ToolError, match="needs a session"):
            box.terminal(sleep, background=True)


def test_the_number_of_processes_is_bounded(shell):
    ids = [start(shell, "read") for _ in range(64)]
    with pytest.raises(ToolError, match="64 background processes"):
        start(shell, "read")
    shell.process("kill", ids[0])
    start(shell, "read")
    assert len(shell.process("list")["processes"]) == 64


def test_a_repository_is_guarded_unless_a_command_has_made_it(shell, machine):
    plant = "echo planted > {}/.git/config"
    shell.terminal("mkdir -p own/.git; touch own/.git/config")
    id = start(shell, f"mkdir -p busy/.git; touch busy/.git/config; echo made; read; {plant.format('busy')}")
    assert printed(shell, id, "made")
    output_of(shell.terminal(plant.format("own") + "; mv own moved"))
    shell.process("submit", id)
    assert shell.process("wait", id)["exit_code"] == 0
    time.sleep(0.05)
    (machine.workspace / "hosts/.git").mkdir(parents=True)
    (machine.workspace / "hosts/.git/config").write_text("the host's")
    machine.hand_over()
    time.sleep(0.05)
    with contextlib.suppress(RefusedError):
        shell.terminal(plant.format("hosts"))
    assert [(machine.workspace / name / ".git/config").read_text() for name in ("moved", "hosts")] == [
        "planted\n",
        "the host's",
    ]


def test_a_wait_keeps_a_session_from_expiring(machine):
    with machine.sandbox(tools=TOOLS) as box, box.session(idle_timeout=1) as shell:
        assert shell.events(wait=1.5) == []
        assert output_of(shell.terminal("sleep 1.5; echo here")) == "here\n"


def test_after_a_crash_each_process_is_reported_with_its_log(machine):
    sleep = unique_sleep()
    with machine.sandbox(tools=TOOLS, workspace=machine.workspace) as box:
        shell = box.session()
        ended, running = start(shell, "echo done; exit 5"), start(shell, f"seq 1000000; {sleep}")
        shell.process("wait", ended)
        assert printed(shell, running, "1000000\n")
        with machine.sandbox(tools=TOOLS, workspace=machine.workspace) as neighbour:
            assert neighbour.process("list")["processes"] == []
        os.kill(server_of(box), signal.SIGKILL)
        assert eventually(lambda: not is_running(sleep))
    with machine.sandbox(tools=TOOLS, workspace=machine.workspace) as box:
        listed = {
            one["session_id"]: some(one, "status", "exit_code", "completion_reason")
            for one in box.process("list")["processes"]
        }
        assert listed == {ended: ["exited", 5, "exited"], running: ["exited", None, "lost"]}
        assert some(box.process("log", running, limit=1), "output", "total_lines") == ["1000000\n", 1000000]
        assert value_of(box.execute("from hermes_tools import process\nprocess('list')")) == {"processes": []}


def test_a_record_of_format_1_opens_and_its_process_id_is_never_signalled(machine):
    folder = shutil.copytree(
        ROOT / "tests/stored/processes-1", machine.home / ".local/state/toolcell/processes", copy_function=shutil.copy
    )
    id, record = "proc_0123456789abcdef", folder / "proc_0123456789abcdef.json"
    with machine.start(["sleep", "100"]) as stranger:
        record.write_text(record.read_text().replace("4242", str(stranger.pid)) + '{"format":1,"user')
        (folder / "proc_newer.json").write_text(json.dumps({"format": 2}))
        with machine.sandbox(tools=TOOLS) as box:
            assert some(box.process("kill", id), "status", "command", "completion_reason") == [
                "already_exited",
                "make é",
                "lost",
            ]
            assert some(box.process("log", id), "output", "total_lines") == ["cc a.c\ncc b", 9]
            with pytest.raises(ToolError, match="only a newer toolcell"):
                box.process("poll", "proc_newer")
        assert stranger.poll() is None
        stranger.kill()


def test_no_cell_reads_the_logs(machine):
    state = machine.workspace / "state"
    options = {"workspace": machine.workspace, "state_dir": state}
    with machine.sandbox(tools=TOOLS, state_dir=state) as box, box.session() as shell:
        shell.process("wait", start(shell, "echo private"))
        (log,) = state.rglob("*.log")
        assert "private" in log.read_text()
        done = machine.run(machine.command("-c", f"print(open({str(log)!r}).read())", **options))
        assert done.returncode and "private" not in done.stdout
