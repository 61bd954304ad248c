"""Who may call `toolcell serve`, with how much and how slowly; its TLS, its configuration file and its secrets."""

import contextlib
import json
import os
import pathlib
import select
import socket
import ssl
import subprocess
import sys

import h2.connection
import httpx
import pytest
import trustme
from harness import BINARY, TIERS, Server, cli, eventually, value_of
from test_server import figures, open_session, refusal, run
from toolcell import RefusedError, Sandbox
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

PAGE = "https://app.test"
GRADER = {"Authorization": "Bearer graders-token"}
ONE = {"code": "1"}
FLOOD = {"code": "while True: print('x' * 10_000)", "stream": True}


@contextlib.contextmanager
def serving(*arguments, ready_file=None, **options):
    """For a test that chooses the ready file or the standard streams, which `Server` does not allow."""
    command = [BINARY, "serve", "--port=0", f"--python={sys.executable}", *map(str, arguments)]
    with subprocess.Popen(command + [f"--ready-file={ready_file}"] * bool(ready_file), **options) as process:
        try:
            eventually(lambda: not ready_file or ready_file.exists() or process.poll() is not None, seconds=120)
            yield process
        finally:
            eventually(lambda: process.terminate() or process.poll() is not None)
            process.kill()


def client_of(ready_file, scheme="http", **options):
    ready = json.loads(ready_file.read_text())
    url, headers = f"{scheme}://127.0.0.1:{ready['port']}", {"Authorization": f"Bearer {ready['token']}"}
    return httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120, **options)


@contextlib.contextmanager
def dial(server, sent=b""):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(sent)
        yield connection


def head(server, length, route="/v1/execute", more=""):
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {server.token}\r\nContent-Length: {length}\r\n{more}\r\n".encode()


def post(server, body, route="/v1/execute"):
    """A request whose answer nobody reads."""
    return dial(server, head(server, len(json.dumps(body)), route) + json.dumps(body).encode())


@contextlib.contextmanager
def post_by_http2(server, body, route="/v1/execute"):
    """The same, so the server may send only the first 64 KiB. Also gives a way to cancel the request alone."""
    client = h2.connection.H2Connection()
    client.initiate_connection()
    headers = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": route, **server.headers}
    client.send_headers(1, [*headers.items()])
    client.send_data(1, json.dumps(body).encode(), end_stream=True)
    with dial(server, client.data_to_send()) as connection:
        yield lambda: (client.reset_stream(1), connection.sendall(client.data_to_send()))


def all_of(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while part := connection.recv(1 << 16):
            received += part
    return received


def write_certificate(folder):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return context


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    (folder / "small.toml").write_text("[limits]\nmessage_mb = 1")
    (folder / "server.toml").write_text("profile = 'small.toml'\n[users]\ngrader = 'graders-token'")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server("--config", folder / "server.toml", "--server-name=sandbox.test", f"--allow-origin={PAGE}/") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def stranger(server):
    with server.client(headers={}) as client:
        yield client


@pytest.fixture(scope="module")
def impatient():
    with (
        Server("--client-timeout=0.5") as server,
        server.client(headers={**server.headers, "Connection": "close"}) as client,
    ):
        yield server, client


def test_it_listens_on_loopback_alone(server):
    rows = [
        line.split() for name in ("tcp", "tcp6") for line in pathlib.Path("/proc/net", name).read_text().splitlines()
    ]
    assert {row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{server.port:04X}")} == {
        f"0100007F:{server.port:04X}"
    }


def test_every_route_but_health_needs_the_token(client, stranger):
    paths = client.get("/openapi.json").json()["paths"]
    statuses = {path: stranger.request(method, path).status_code for path in paths for method in paths[path]}
    assert {path: status for path, status in statuses.items() if status != 401} == {"/health": 200}


@pytest.mark.parametrize(
    ("route", "header", "value"),
    [
        ("/v1/execute", "Authorization", "Bearer"),
        ("/v1/execute", "Authorization", "Bearer {token}0"),
        ("/v1/execute", "Authorization", "Bearer {token:.63}"),
        ("/v1/execute", "Authorization", "Basic {token}"),
        ("/v1/execute", "Authorization", "{token}"),
        ("/v1/execute", "X-Api-Key", "{token}"),
        ("/v1/execute?token={token}", "Cookie", "token={token}"),
        ("/t/{token}/v1/execute", "Accept", "*/*"),
        ("/health/%2e%2e/v1/execute", "Accept", "*/*"),
    ],
)
def test_nothing_else_passes_for_the_token(server, stranger, route, header, value):
    response = stranger.post(
        route.format(token=server.token), json=ONE, headers={header: value.format(token=server.token)}
    )
    assert (*refusal(response), response.headers["www-authenticate"]) == (401, "unauthorized", "Bearer")


def test_the_scheme_has_any_case(server, stranger):
    assert (
        stranger.post("/v1/execute", json=ONE, headers={"Authorization": f"bEARER  {server.token}"}).status_code == 200
    )


def test_another_user_can_run_scripts_but_not_read_metrics(stranger):
    assert stranger.post("/v1/execute", json=ONE, headers=GRADER).json()["value"] == 1
    assert refusal(stranger.get("/metrics", headers=GRADER)) == (403, "forbidden")


@pytest.mark.parametrize("tier", TIERS)
def test_a_token_from_the_environment_serves_and_stays_out_of_scripts(tier):
    code = "import os, pathlib\nprint(os.environ, flush=True)\nfor pid in ('self', os.getppid(), input()):\n    try: print(pathlib.Path(f'/proc/{pid}/environ').read_bytes())\n    except OSError: pass"
    with (
        Server(f"--isolation={tier}", environment={"TOOLCELL_TOKEN": "my-own-token\r\n"}) as server,
        server.client() as client,
    ):
        result = run(client, code, stdin=str(server.pid))
        assert (server.token, result["status"], "my-own-token" in result["output"]) == (
            "my-own-token",
            "success",
            False,
        )


@pytest.mark.parametrize("token", ["", " ", "two words", "é"])
def test_a_token_that_no_client_could_send_stops_the_start(token):
    done = cli("serve", "--port=0", env={**os.environ, "TOOLCELL_TOKEN": token})
    assert (done.returncode, b"TOOLCELL_TOKEN must be" in done.stderr) == (125, True)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ["localhost", "LOCALHOST:1", "127.0.0.1:1", "[::1]:1", "Sandbox.test:443"]),
        *(
            (host, 403)
            for host in ["other.test", "localhost.other.test", "a.sandbox.test", "a@localhost", "192.0.2.1", ""]
        ),
    ],
)
def test_the_host_header_must_be_one_of_its_names(client, host, status):
    response = client.post("/v1/execute", json=ONE, headers={"Host": host})
    assert (response.status_code, "--server-name" in response.text) == (status, status == 403)


def test_the_host_is_checked_over_http2_too(server):
    with server.client(http1=False, http2=True) as client:
        assert refusal(client.post("/v1/execute", json=ONE, headers={"Host": "other.test"})) == (403, "forbidden")


def test_a_star_admits_any_host():
    with Server("--server-name=*") as server, server.client() as client:
        assert client.get("/health", headers={"Host": "other.test"}).json() == "ok"


@pytest.mark.parametrize(
    "origin", ["https://other.test", "null", "http://app.test", f"{PAGE}.other.test", "http://127.0.0.1:1"]
)
def test_other_pages_are_refused_even_with_the_token(server, client, origin):
    for method in ("POST", "OPTIONS"):
        response = client.request(method, "/v1/execute", json=ONE, headers={"Origin": origin})
        assert (*refusal(response), "access-control-allow-origin" in response.headers) == (403, "forbidden", False)
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws://127.0.0.1:{server.port}/v1/ws", additional_headers=server.headers, origin=origin, proxy=None)


def test_its_own_page_and_a_named_one_can_call_it_and_read_its_errors(server, client, stranger):
    for origin in (server.url, PAGE):
        asked = stranger.options(
            "/v1/sessions/0", headers={"Origin": origin, "Access-Control-Request-Method": "DELETE"}
        )
        answers = [
            asked,
            *(caller.post("/v1/execute", json=ONE, headers={"Origin": origin}) for caller in (client, stranger)),
        ]
        assert [(one.status_code, one.headers["access-control-allow-origin"]) for one in answers] == [
            (status, origin) for status in (204, 200, 401)
        ]
        assert "DELETE" in asked.headers["access-control-allow-methods"]
        assert "authorization" in asked.headers["access-control-allow-headers"]


# Over HTTP/2, httpx cannot read an answer that comes before it has sent its body.
@pytest.mark.parametrize(("http2", "in_chunks"), [(False, False), (False, True), (True, True)])
def test_a_body_may_have_message_mb_and_no_more(server, http2, in_chunks):
    def send(size):
        body = json.dumps({"code": "len(input())", "stdin": "x" * size}).encode()
        return client.post("/v1/execute", content=iter([body]) if in_chunks else body)

    with server.client(http1=not http2, http2=http2) as client:
        assert send(1 << 20).json()["value"] == 1 << 20
        assert refusal(send((1 << 20) + 5000)) == (413, "too_large")


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(server):
    with dial(server, head(server, 1 << 40, more="Expect: 100-continue\r\n")) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(("size", "status"), [(60_000, b"200"), (200_000, b"431")])
def test_the_headers_may_have_64_kib(server, size, status):
    with dial(server) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nX: %b\r\n\r\n" % (b"x" * size))
        assert connection.recv(12)[9:] == status


def test_small_requests_of_unstated_length_do_not_keep_another_user_out(server):
    slow = json.dumps({"code": "import time\ntime.sleep(50)", "stream": True}).encode()
    with server.client(timeout=10) as client, contextlib.ExitStack() as running:
        for _ in range(16):
            running.enter_context(client.stream("POST", "/v1/execute", content=iter([slow])))
        assert client.post("/v1/execute", content=iter([b'{"code": "1"}']), headers=GRADER).json()["value"] == 1


@pytest.mark.parametrize(
    "sent",
    [b"", b"POST /v1/exec", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"],
)
def test_an_idle_client_is_dropped(impatient, sent):
    with dial(impatient[0], sent) as connection:
        assert (b"200 OK" in all_of(connection)) == sent.startswith(b"GET")


@pytest.mark.parametrize("part", ["headers", "body"])
def test_a_client_that_trickles_is_dropped(impatient, part):
    with dial(
        impatient[0], head(impatient[0], 1000) if part == "body" else b"GET /health HTTP/1.1\r\nX: "
    ) as connection:
        for _ in range(400):
            if select.select([connection], [], [], 0.05)[0]:
                break
            connection.sendall(b" ")
        else:
            pytest.fail("it is still connected")
        assert (b'"too_slow"' in all_of(connection)) == (part == "body")


@pytest.mark.parametrize("door", [post, post_by_http2])
def test_a_client_that_stops_reading_is_dropped_and_its_run_cancelled(impatient, door):
    server, client = impatient
    cancelled = 'runs_total{status="interrupted"}'
    before = figures(client).get(cancelled, 0)
    with door(server, FLOOD):
        assert eventually(lambda: figures(client).get(cancelled, 0) > before, seconds=10)


def test_a_client_that_waits_for_its_run_and_a_quiet_websocket_are_not_dropped(impatient):
    server, client = impatient
    with server.sandbox() as box, box.session() as session:
        assert run(client, "import time\ntime.sleep(1.2)\n1")["value"] == 1
        assert value_of(session.execute("1")) == 1


def test_tls_serves_http1_http2_and_websockets_to_those_who_trust_it(tmp_path):
    context = write_certificate(tmp_path)
    with (
        Server("--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem", "--client-timeout=1") as server,
        dial(server) as silent,
    ):
        url = f"https://127.0.0.1:{server.port}"
        with Sandbox(url=url, token=server.token, ssl_context=context) as box:
            assert value_of(box.execute("'x' * 500_000")) == "x" * 500_000
        with pytest.raises(RefusedError, match="certificate"):
            Sandbox(url=url, token=server.token)
        with server.client() as plain, pytest.raises(httpx.TransportError):
            plain.get("/health")
        for version in ("HTTP/1.1", "HTTP/2"):
            with server.client(base_url=url, verify=context, http2=version == "HTTP/2") as client:
                response = client.post("/v1/execute", json={"code": "'x' * 500_000"})
                assert (response.http_version, len(response.json()["value"])) == (version, 500_000)
        assert all_of(silent) == b""


@pytest.mark.parametrize(
    ("certificate", "key", "hint"),
    [
        ("cert.pem", None, "--tls-key"),
        ("missing", "key.pem", "missing"),
        ("key.pem", "key.pem", "--tls-cert"),
        ("cert.pem", "cert.pem", "--tls-key"),
        ("cert.pem", "other/key.pem", "key"),
    ],
)
def test_a_bad_certificate_or_key_stops_the_start(tmp_path, certificate, key, hint):
    (tmp_path / "other").mkdir()
    write_certificate(tmp_path)
    write_certificate(tmp_path / "other")
    done = cli("serve", "--port=0", "--tls-cert", certificate, *(["--tls-key", key] if key else []), cwd=tmp_path)
    assert (done.returncode, hint in done.stderr.decode().lower()) == (125, True), done.stderr


def test_a_configuration_file_from_windows_in_a_folder_with_accents_and_spaces(tmp_path):
    folder = tmp_path / "Mes données"
    (folder / "l'été 2024").mkdir(parents=True)
    lines = [
        "# réglages",
        'workspace = "l\'été 2024"',
        "timeout = 90.5",
        "memory-mb = 256",
        "setenv = ['A=é, b', 'B=file']",
    ]
    lines += ["tools = ['read_file']", "exit_with_parent = true", "[users]", "'Zoë M' = 'zoes-token'"]
    (folder / "my server.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    overrides = ["--timeout=50", "--tools=patch", "--setenv=B=flag"]
    with (
        Server(*overrides, "--config", folder / "my server.toml") as server,
        server.client(headers={"Authorization": "Bearer zoes-token"}) as client,
    ):
        code = "import os\nfrom hermes_tools import read_file, patch\nos.getcwd(), os.environ['A'], os.environ['B']"
        assert run(client, code)["value"] == [str(folder / "l'été 2024"), "é, b", "flag"]
        limits = [{"timeout": 50}, {"timeout": 51}, {"memory_mb": 257}]
        assert [client.post("/v1/execute", json=ONE | limit).status_code for limit in limits] == [200, 400, 400]


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        (None, "server.toml"),
        ("prot = 1", "prot"),
        ("max_runs = 0", "max-runs"),
        ("timeout = true", "timeout"),
        ("workspace = 'missing'", "missing"),
        ("config = 'server.toml'", "config"),
        ("port = 0".encode("utf-16"), "UTF-8"),
        ("[users]\na = 31415926secret", "line 2"),
        ("[users]\na = 31415926", "in quotes"),
        ("users = 'a:31415926'", "a table"),
        ("[users]\na = '31415926 secret'", '"a"'),
        ("[users]\na = ''", '"a"'),
        ("[users]\na = '31415926'\nb = '31415926'", '"b"'),
        ("[users]\nadmin = '31415926'", "admin"),
    ],
)
def test_a_bad_configuration_file_stops_the_start_and_shows_no_token(tmp_path, text, hint):
    if text:
        (tmp_path / "server.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    done = cli("serve", "--port=0", "--config=server.toml", cwd=tmp_path)
    assert (done.returncode, hint in done.stderr.decode(), b"31415926" in done.stderr) == (125, True, False), (
        done.stderr
    )


SECRETS = ["ready.json", "etc/server.toml", "etc/key.pem"]


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(
    ("secret", "opened_by"),
    [*((name, "--workspace=.") for name in SECRETS), ("ready.json", "--read=."), ("etc/server.toml", "--read=.")],
)
def test_a_secret_in_an_opened_folder_is_hidden_or_else_stops_the_start(tmp_path, tier, secret, opened_by):
    opened, ready_file = tmp_path / "opened", tmp_path / ("opened/ready.json" if secret == "ready.json" else "ready")
    (opened / "etc").mkdir(parents=True)
    (opened / "etc/server.toml").write_text("[users]\ngrader = 'graders-token'")
    context, is_tls = write_certificate(opened / "etc"), secret.endswith(".pem")
    options = {"etc/server.toml": ["--config", secret], "etc/key.pem": ["--tls-key", secret, "--tls-cert=etc/cert.pem"]}
    options = [f"--isolation={tier}", opened_by, *options.get(secret, [])]
    with serving(*options, ready_file=ready_file, cwd=opened, stderr=subprocess.PIPE, text=True) as process:
        if process.poll() is not None:
            assert (tier, f"{secret} must stay unreadable" in process.stderr.read()) == ("landlock", True)
            return
        with client_of(ready_file, "https" if is_tls else "http", verify=context) as client:
            assert run(client, f"print(open('{opened / secret}').read())")["output"].strip() == ""


def test_the_ready_file_is_hidden_in_a_read_only_workspace(tmp_path):
    (tmp_path / "profile.toml").write_text("[files]\nworkspace = 'read-only'")
    with (
        serving("--workspace=.", "--profile=profile.toml", ready_file=tmp_path / "ready", cwd=tmp_path),
        client_of(tmp_path / "ready") as client,
    ):
        assert run(client, "print(open('ready').read())")["output"].strip() == ""


@pytest.fixture(scope="module")
def keeper_of_secrets(tmp_path_factory):
    """A server whose own files are in its workspace."""
    workspace = tmp_path_factory.mktemp("secrets")
    (workspace / "etc").mkdir()
    (workspace / "plain").write_text("plain")
    context = write_certificate(workspace / "etc")
    settings = "workspace = '..'\ntls_cert = 'cert.pem'\ntls_key = 'key.pem'\ntools = ['read_file', 'write_file', 'search_files']"
    (workspace / "etc/server.toml").write_text(settings + "\n[users]\ngrader = 'graders-token'")
    ready_file = workspace / "ready.json"
    with (
        serving("--config", workspace / "etc/server.toml", ready_file=ready_file),
        client_of(ready_file, "https", verify=context) as client,
    ):
        yield workspace, client


@pytest.mark.parametrize("in_session", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        "open(name).read()",
        "read_file(name)['content']",
        "str(search_files('.', path=name)['matches'] or '')",
        "os.link(name, 'copy') or open('copy').read()",
    ],
)
def test_a_script_cannot_read_the_servers_secrets_in_its_workspace(keeper_of_secrets, read, in_session):
    workspace, client = keeper_of_secrets
    route = open_session(client) + "/execute" if in_session else "/v1/execute"
    for name in ["plain", *SECRETS]:
        result = run(client, f"import os\nfrom hermes_tools import *\nname = {name!r}\n{read}", route)
        (workspace / "copy").unlink(missing_ok=True)
        assert bool(result["value"]) == (name == "plain"), (name, result)


@pytest.mark.parametrize("name", [*SECRETS, "etc/cert.pem"])
def test_a_caller_cannot_change_the_servers_files_in_its_workspace(keeper_of_secrets, name):
    workspace, client = keeper_of_secrets
    before = (workspace / name).read_bytes()
    assert refusal(client.post("/v1/execute", json=ONE | {"files": {name: "changed"}})) == (400, "invalid")
    for change in [
        "open(name, 'w').write('changed')",
        "write_file(name, 'changed')",
        "os.remove(name)",
        "os.rename(name.split('/')[0], 'moved')",
    ]:
        run(client, f"import os\nfrom hermes_tools import *\nname = {name!r}\n{change}")
        assert (workspace / name).read_bytes() == before, change
