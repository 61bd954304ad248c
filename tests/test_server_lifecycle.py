"""How `toolcell serve` starts, stops, and bears load."""

import concurrent.futures
import contextlib
import json
import os
import pathlib
import re
import signal
import subprocess
import sys
import time

import httpx
import pytest
from harness import BINARY, Server, children_of, cli, eventually, processes_named, value_of
from test_server import ASK, answer, events_of, figures, load, logged, open_session, refusal, run
from test_server_access import GRADER, ONE, client_of, dial, post, post_by_http2, serving
from toolcell import BusyError, RefusedError

SLEEP = "import time\nprint('asleep')\ntime.sleep(100)"
UNTIL_TOLD = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n'done'"


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("workspace")


@pytest.fixture(scope="module")
def narrow(tmp_path_factory, workspace):
    """A server with room for one run, and for four requests of each user to wait."""
    config = tmp_path_factory.mktemp("config") / "server.toml"
    config.write_text("max_runs = 1\nmax_queue = 4\nmax_sessions = 2\n[users]\ngrader = 'graders-token'")
    with Server("--config", config, "--workspace", workspace) as server:
        yield server


@pytest.fixture
def client(narrow):
    with narrow.client() as client:
        assert eventually(lambda: load(client) == (0, 0))
        yield client


@contextlib.contextmanager
def occupied(client):
    pause = run(client, **ASK)
    try:
        yield
    finally:
        client.post("/v1/execute", json=answer(pause))


def is_alive(pid):
    try:
        return pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def descendants_of(pid):
    try:
        return [found for child in children_of(pid) for found in (child, *descendants_of(child))]
    except OSError:
        return []


def start_draining(server, client, how=signal.SIGTERM):
    server.process.send_signal(how)
    assert eventually(lambda: client.get("/health").status_code == 503)


def test_the_ready_file_is_private_and_means_that_both_protocols_answer(narrow):
    with Server() as server, server.sandbox() as box, server.client() as client:
        assert (value_of(box.execute("1")), client.get("/health").json()) == (1, "ok")
        assert json.loads(server.ready_file.read_text()) == {
            "port": server.port,
            "token": server.token,
            "pid": server.process.pid,
        }
        assert server.ready_file.stat().st_mode & 0o777 == 0o600
        assert sorted(os.listdir(server.ready_file.parent)) == ["log", "ready.json"]
        assert (server.port != narrow.port, server.token != narrow.token, len(server.token) >= 32) == (True,) * 3


def test_without_a_ready_file_it_prints_its_address_and_token_and_an_unread_log_holds_nothing_up():
    with serving(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        url, token = re.fullmatch(r"toolcell is at (\S+), with the token (\S+)\n", process.stdout.readline()).groups()
        headers = {"Authorization": f"Bearer {token}", "X-Trace-ID": "x" * 128}
        with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as client:
            assert {client.get("/nothing").status_code for _ in range(300)} == {404}
            assert run(client, "1")["value"] == 1
        process.terminate()
        assert process.wait(20) == 0


def test_a_second_server_on_its_port_fails_and_leaves_its_ready_file(narrow):
    done = cli("serve", f"--port={narrow.port}", f"--ready-file={narrow.ready_file}")
    assert (done.returncode, f"127.0.0.1:{narrow.port}" in done.stderr.decode()) == (125, True)
    assert json.loads(narrow.ready_file.read_text())["pid"] == narrow.pid


@pytest.mark.parametrize("option", ["--python=./missing", "--preload=missing", "--workspace=missing"])
def test_a_server_that_cannot_start_says_why_and_leaves_no_ready_file(tmp_path, option):
    (tmp_path / "ready").write_text("an earlier server's")
    done = cli("serve", "--port=0", "--ready-file=ready", f"--python={sys.executable}", option, cwd=tmp_path)
    assert (done.returncode, b"missing" in done.stderr, os.listdir(tmp_path)) == (125, True, [])


def test_a_ready_file_that_cannot_be_written_stops_the_start(tmp_path):
    done = cli("serve", "--port=0", "--ready-file=missing/ready", f"--python={sys.executable}", cwd=tmp_path)
    assert (done.returncode, b"--ready-file missing/ready" in done.stderr) == (125, True)


def test_it_can_start_again_on_the_same_port_and_the_sdk_finds_it():
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(Server())
        box = stack.enter_context(first.sandbox())
        first.process.terminate()
        assert first.process.wait(60) == 0
        stack.enter_context(Server(f"--port={first.port}", environment={"TOOLCELL_TOKEN": first.token}))
        assert value_of(box.execute("1")) == 1


def test_it_exits_with_its_parent_and_not_with_the_thread_that_started_it(tmp_path, pool):
    start = "import subprocess, sys, threading\nthreading.Thread(target=subprocess.Popen, args=[sys.argv[1:]]).start()\ninput()"
    command = [BINARY, "serve", "--port=0", "--ready-file=ready", f"--python={sys.executable}", "--exit-with-parent"]
    with subprocess.Popen([sys.executable, "-c", start, *command], cwd=tmp_path, stdin=subprocess.PIPE) as parent:
        assert eventually((tmp_path / "ready").exists, seconds=120)
        with client_of(tmp_path / "ready") as client:
            result = pool.submit(run, client, SLEEP)
            assert eventually(lambda: load(client) == (0, 1))
            family = descendants_of(parent.pid)
            parent.kill()
            assert result.result()["status"] == "interrupted"
    assert eventually(lambda: not any(map(is_alive, family)))
    assert os.listdir(tmp_path) == []


def test_a_server_that_is_killed_takes_its_scripts_with_it():
    with Server() as server, server.client() as client:
        run(client, "import subprocess\nchild = subprocess.Popen(['sleep', '100'])", open_session(client) + "/execute")
        run(client, **ASK)
        family = descendants_of(server.pid)
        server.process.kill()
        assert family
        assert eventually(lambda: not any(map(is_alive, family)))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_drain_refuses_new_work_and_finishes_what_it_has_accepted(tmp_path, pool, how):
    with Server("--workspace", tmp_path, "--max-runs=2") as server, server.client() as client, server.sandbox() as box:
        session = open_session(client)
        run(client, "log = open('unflushed', 'w')\nlog.write('flushed')", f"{session}/execute")
        pause = run(client, **ASK)
        by_socket = pool.submit(box.execute, UNTIL_TOLD)
        assert eventually(lambda: load(client) == (0, 2))
        queued = pool.submit(run, client, UNTIL_TOLD)
        assert eventually(lambda: load(client) == (1, 2))
        with client.stream("POST", "/v1/batch", json={"code": "1", "inputs": [""] * 70}) as batch:
            start_draining(server, client, how)
            assert not server.ready_file.exists()
            for route, body in [
                ("/v1/execute", ONE),
                (f"{session}/execute", ONE),
                ("/v1/sessions", {}),
                ("/v1/batch", {"requests": [ONE]}),
            ]:
                assert refusal(client.post(route, json=body)) == (503, "unavailable")
            with pytest.raises(RefusedError, match="stopping"):
                box.execute("1")
            assert client.post("/v1/execute", json=answer(pause, "late")).json()["value"] == "late"
            (tmp_path / "go").touch()
            assert [json.loads(line)["result"]["value"] for line in batch.iter_lines()] == [1] * 70
        assert (queued.result()["value"], by_socket.result().value, server.process.wait(60)) == ("done", "done", 0)
        assert (tmp_path / "unflushed").read_text() == "flushed"


@pytest.mark.parametrize("options", [[], ["--drain-timeout=0.3"]], ids=["second signal", "timeout"])
def test_a_drain_can_be_cut_short_and_every_caller_still_hears(pool, options):
    with Server("--max-runs=2", *options) as server, server.client() as client, server.sandbox() as box:
        by_socket, by_http = pool.submit(box.execute, SLEEP), [pool.submit(run, client, SLEEP) for _ in range(2)]
        assert eventually(lambda: load(client) == (1, 2))
        if not options:
            start_draining(server, client)
        server.process.terminate()
        assert [by_socket.result().status, *(one.result()["status"] for one in by_http)] == ["interrupted"] * 3
        assert server.process.wait(20) == 0


def test_idle_clients_do_not_hold_up_a_stop():
    with Server("--client-timeout=200") as server, server.client() as client, server.sandbox() as box, dial(server):
        assert (box.session().execute("1").value, run(client, "1")["value"]) == (1, 1)
        server.process.terminate()
        assert server.process.wait(20) == 0


@pytest.mark.parametrize("door", [post, post_by_http2])
def test_a_batch_that_nobody_reads_does_not_outlast_the_drain_timeout(door):
    batch = {"code": "print('x' * 500_000)", "inputs": [""] * 1000}
    with (
        Server("--drain-timeout=0.1", "--client-timeout=200") as server,
        server.client() as client,
        door(server, batch, "/v1/batch"),
    ):
        assert eventually(lambda: load(client) == (1, 0) and figures(client)["run_duration_seconds_count"] >= 64)
        server.process.terminate()
        assert eventually(lambda: server.process.poll() == 0, seconds=12)


def test_a_full_queue_answers_429_to_that_user_alone(narrow, client, pool):
    with narrow.sandbox() as box:
        with occupied(client):
            waiting = [pool.submit(run, client, str(n)) for n in range(4)]
            assert eventually(lambda: load(client) == (4, 1))
            for route, body in [
                ("/v1/execute", ONE | {"stream": True}),
                ("/v1/sessions", {}),
                ("/v1/batch", {"requests": [ONE]}),
            ]:
                response = client.post(route, json=body)
                assert (*refusal(response), int(response.headers["retry-after"]) > 0) == (429, "busy", True)
            with pytest.raises(BusyError, match="--max-queue"):
                box.execute("1")
            other = pool.submit(client.post, "/v1/execute", json=ONE, headers=GRADER)
            assert eventually(lambda: load(client) == (5, 1))
        assert ([one.result()["value"] for one in waiting], other.result().json()["value"]) == ([0, 1, 2, 3], 1)
        assert value_of(box.execute("1")) == 1


def test_a_full_table_of_sessions_answers_429_until_one_closes_or_expires(client):
    kept, brief = open_session(client), open_session(client)
    for route in ("/v1/sessions", f"{kept}/fork"):
        response = client.post(route)
        assert (*refusal(response), "retry-after" in response.headers) == (429, "busy", True)
    client.delete(brief)
    brief = open_session(client, idle_timeout=0.05)
    assert eventually(lambda: figures(client)["sessions"] == 1)
    response = client.post(f"{brief}/execute", json=ONE)
    assert (*refusal(response), "expired" in response.text) == (410, "gone", True)
    assert [client.delete(session).status_code for session in (kept, open_session(client))] == [200, 200]


@pytest.mark.parametrize("headers", [GRADER, {}], ids=["another user", "another connection"])
def test_a_long_batch_does_not_keep_others_waiting(narrow, client, workspace, pool, headers):
    note = "open('order', 'a').write({!r})".format
    (workspace / "order").write_text("")
    with occupied(client):
        batch = pool.submit(client.post, "/v1/batch", json={"code": note("b"), "inputs": [""] * (20 if headers else 2)})
        # The batch itself counts as one.
        assert eventually(lambda: load(client)[0] == (21 if headers else 3))
        other = pool.submit(client.post, "/v1/execute", json={"code": note("o")}, headers=headers)
        assert eventually(lambda: load(client)[0] == (22 if headers else 4))
    assert (batch.result().status_code, other.result().status_code) == (200, 200)
    assert (workspace / "order").read_text().index("o") == 1


def test_time_in_the_queue_is_not_the_scripts(client, pool):
    session = open_session(client)
    with occupied(client):
        waiting = [pool.submit(run, client, "1", route, timeout=1) for route in ("/v1/execute", f"{session}/execute")]
        assert eventually(lambda: load(client) == (2, 1))
        time.sleep(1.1)
    assert [(one.result()["status"], one.result()["duration_seconds"] < 1) for one in waiting] == [
        ("success", True)
    ] * 2
    client.delete(session)


@pytest.fixture(scope="module")
def one_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        server = Server()
    finally:
        os.sched_setaffinity(0, cores)
    with server, server.client() as client:
        yield client


@pytest.mark.parametrize(
    "work",
    [
        "work()",
        "import threading\nthreading.Thread(target=work).start()",
        "import os\nos.wait() if os.fork() else work()",
        "import os\nfor _ in range(4): os.wait() if os.fork() else os._exit(work(0.03) or 0)",
    ],
    ids=["itself", "a thread", "a child", "children in turn"],
)
def test_a_crowded_processor_turns_no_right_answer_into_a_timeout(one_core, work):
    code = (
        "import time\ndef work(seconds=0.12):\n    end = time.thread_time() + seconds\n    while time.thread_time() < end: sum(range(1000))\n"
        + work
    )
    requests = [{"code": code, "timeout": 0.7}] * 12 + [{"code": "import time\ntime.sleep(100)", "timeout": 0.1}]
    lines = map(json.loads, one_core.post("/v1/batch", json={"requests": requests}).iter_lines())
    assert [line["result"]["status"] for line in sorted(lines, key=lambda line: line["index"])] == ["success"] * 12 + [
        "timeout"
    ]


def test_endless_loops_that_crowd_each_other_still_time_out(one_core):
    response = one_core.post("/v1/batch", json={"code": "while True: pass", "inputs": [""] * 4, "timeout": 0.1})
    assert [json.loads(line)["result"]["status"] for line in response.iter_lines()] == ["timeout"] * 4


@pytest.mark.parametrize("door", [post, post_by_http2])
@pytest.mark.parametrize(
    ("route", "fields"),
    [("/v1/execute", {}), ("/v1/execute", {"stream": True}), ("/v1/batch", {"inputs": [""] * 100})],
    ids=["plain", "events", "batch"],
)
def test_a_client_that_hangs_up_cancels_its_run(narrow, client, door, route, fields):
    marker = f"100.{time.time_ns()}"
    with door(narrow, {"code": f"import subprocess\nsubprocess.run(['sleep', '{marker}'])", **fields}, route):
        assert eventually(lambda: processes_named(marker))
    assert eventually(lambda: load(client) == (0, 0) and not processes_named(marker))


def test_resetting_an_http2_stream_cancels_its_run(narrow, client):
    with post_by_http2(narrow, {"code": SLEEP}) as reset:
        assert eventually(lambda: load(client) == (0, 1))
        reset()
        assert eventually(lambda: load(client) == (0, 0))


def test_a_client_that_hangs_up_leaves_the_queue_and_its_script_never_runs(narrow, client, workspace):
    with occupied(client):
        with post(narrow, {"code": "open('ran', 'w')"}):
            assert eventually(lambda: load(client) == (1, 1))
        assert eventually(lambda: load(client) == (0, 1))
    assert run(client, "import os\nos.path.exists('ran')")["value"] is False


def test_a_request_whose_client_hung_up_is_in_the_log(narrow, client):
    with occupied(client), pytest.raises(httpx.ReadTimeout):
        client.post("/v1/execute", json=ONE, headers={"X-Trace-ID": "hung-up"}, timeout=httpx.Timeout(60, read=0.3))
    assert eventually(lambda: "http" in logged(narrow, "hung-up"), seconds=5)


def test_a_session_outlives_a_client_that_hangs_up(client):
    session = open_session(client)
    with client.stream("POST", f"{session}/execute", json={"code": "x = 1\n" + SLEEP, "stream": True}) as response:
        assert next(events_of(response))[0] == "output"
    assert run(client, "1", f"{session}/execute")["value"] == 1
    client.delete(session)


def test_a_burst_gets_its_own_answers_and_leaves_nothing_behind(tmp_path, pool):
    def visit(n):
        if n % 20 == 0:
            with post(server, {"code": SLEEP}), post(server, {}, "/v1/sessions/0/fork"), server.sandbox() as box:
                return box.session().fork().execute(f"print({n})").output
        if n % 20 == 1:
            session = open_session(client)
            output = run(client, f"print({n})", f"{session}/execute")["output"]
            client.delete(session)
            return output
        return run(client, f"print({n})\n" + ["", "1 / 0", "import os\nos._exit(1)"][n % 3], files={"a": ""})["output"]

    def holdings():
        return len(os.listdir(f"/proc/{server.pid}/fd")), len(descendants_of(server.pid)), len([*tmp_path.glob("*/*")])

    with (
        Server(environment={"TMPDIR": str(tmp_path)}) as server,
        server.client(limits=httpx.Limits(max_keepalive_connections=0)) as client,
    ):
        assert [*pool.map(visit, range(40))] == [f"{n}\n" for n in range(40)]
        assert eventually(lambda: load(client) == (0, 0))
        before = holdings()
        assert [*pool.map(visit, range(200))] == [f"{n}\n" for n in range(200)]
        assert eventually(lambda: load(client) == (0, 0) and figures(client)["sessions"] == 0)
        # The number of spare cells varies a little.
        assert eventually(
            lambda: all(now <= then + slack for now, then, slack in zip(holdings(), before, (16, 4, 2)))
        ), (before, holdings())
        family = descendants_of(server.pid)
    assert eventually(lambda: not any(map(is_alive, family)) and not os.listdir(tmp_path))
