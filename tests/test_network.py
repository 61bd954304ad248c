"""The proxy, against servers on the host's loopback. The rule for addresses is tested in Rust."""

import json
import socket
import threading

import pytest
import trustme
from harness import TIERS, USERS, Setup, Site, cli, output_of, value_of

SETUPS = [
    *(Setup(tier, user) for tier in TIERS for user in USERS),
    *(Setup(tier, door="cli") for tier in TIERS),
    Setup("landlock", abi=2),
]
everywhere = pytest.mark.parametrize("setup", SETUPS, ids=str)

FETCH = """
import urllib.error, urllib.request
def fetch(url, data=None, **headers):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as response:
            return response.read().decode()
    except urllib.error.URLError as error:
        return str(error)
"""
ASK_PROXY = """
import os, socket
def ask(request):
    with socket.create_connection(os.environ["HTTP_PROXY"].removeprefix("http://").split(":")) as proxy:
        proxy.sendall(request.encode())
        return proxy.recv(65536).decode()
"""


@pytest.fixture
def site():
    with Site({"/": "hello", "/echo": lambda visit: visit.body}) as site:
        yield site


@pytest.fixture
def other():
    with Site({"/": "private"}) as other:
        yield other


@everywhere
def test_only_the_named_host_is_reached_and_each_decision_is_logged(machine, site, other):
    site.pages["/away"] = (302, {"Location": other.url}, "")
    code = (
        FETCH
        + f"fetch('{site.url}'), len(fetch('{site.url}/echo', bytes(5_000_000))), fetch('{other.url}'), fetch('{site.url}/away')"
    )
    said, size, refused, redirected = value_of(
        machine.execute(code, allow_host=site.host, audit_log=machine.outside / "audit")
    )
    assert (said, size, other.visits) == ("hello", 5_000_000, [])
    assert f"refused {other.host}: open it with --allow-host {other.host}" in refused and refused == redirected
    records = map(json.loads, (machine.outside / "audit").read_text().splitlines())
    decisions = [(record["port"] == site.port, record["outcome"]) for record in records]
    assert decisions == [(True, "ok"), (True, "ok"), (False, "denied"), (True, "ok"), (False, "denied")]
    assert machine.run([machine.python, "-c", FETCH + f"print(fetch('{other.url}'))"]).stdout == "private\n"


@everywhere
def test_https_is_tunnelled(machine):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(machine.workspace / "ca.pem")
    with Site({"/": "secure"}, authority.issue_cert("localhost", "127.0.0.1")) as site:
        code = FETCH + f"fetch('{site.url}'), fetch('https://localhost:{site.port}'), fetch('https://closed.invalid')"
        options = {
            "allow_host": [site.host, "localhost"],
            "workspace": machine.workspace,
            "setenv": "SSL_CERT_FILE=ca.pem",
        }
        by_address, by_name, refused = value_of(machine.execute(code, **options))
    assert (by_address, by_name) == ("secure", "secure")
    assert "refused closed.invalid:443: open it with --allow-host closed.invalid:443" in refused


@everywhere
def test_a_name_that_leads_to_a_private_address_is_closed(machine, site):
    code = (
        ASK_PROXY
        + f"[ask(f'CONNECT {{host}}:{site.port} HTTP/1.1\\r\\n\\r\\n') for host in ('localhost', '127.0.0.1', '0x7f.1', '[::ffff:127.0.0.1]')]"
    )
    by_name, *by_address = value_of(machine.execute(code, allow_host=["localhost", "*"]))
    assert by_name.startswith("HTTP/1.1 403") and "it leads to a private address" in by_name
    assert all(reply.startswith("HTTP/1.1 403") for reply in by_address)
    assert all(
        reply.startswith("HTTP/1.1 200")
        for reply in value_of(machine.execute(code, allow_host=["localhost", site.host]))
    )


@everywhere
def test_a_direct_socket_does_not_reach_an_allowed_host(machine, site):
    code = f"import socket\nsocket.create_connection(('127.0.0.1', {site.port})).close()"
    assert machine.execute(code, allow_host=site.host).status == "error"
    assert machine.run([machine.python, "-c", code]).returncode == 0


def test_the_host_header_is_the_checked_one_and_the_proxys_own_headers_stay_behind(machine, site):
    request = f"GET {site.url}/ HTTP/1.1\r\nHost: neighbour.invalid\r\nProxy-Authorization: a\r\nX-Kept: b\r\n\r\n"
    replies = value_of(
        machine.execute(
            ASK_PROXY + f"ask({request!r}), ask('GET / HTTP/1.1\\r\\n\\r\\n'), ask('\\0')", allow_host=site.host
        )
    )
    assert [reply.split()[1] for reply in replies] == ["200", "403", "400"]
    assert dict(site.visits[0].headers) == {"Host": site.host, "X-Kept": "b"}


def test_requests_that_are_given_up_do_not_fill_the_proxy(machine, site):
    with socket.create_server(("127.0.0.1", 0), backlog=1000) as silent:
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        give_up = f"for _ in range(300):\n    try: urllib.request.urlopen('http://{host}', timeout=0.005)\n    except OSError: pass\n"
        assert (
            value_of(
                machine.execute(FETCH + give_up + f"fetch('{site.url}')", allow_host=[site.host, host], timeout=25)
            )
            == "hello"
        )


def test_an_early_answer_to_an_upload_arrives(machine):
    def refuse():
        for _ in range(10):
            with listener.accept()[0] as client:
                client.recv(100)
                client.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\nX : folded\r\n more\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse, daemon=True).start()
        host = f"127.0.0.1:{listener.getsockname()[1]}"
        code = f"import requests\n[requests.post('http://{host}', bytes(5_000_000)).status_code for _ in range(10)]"
        assert value_of(machine.execute(code, allow_host=host)) == [413] * 10


def test_with_no_host_there_is_no_network_and_the_error_names_the_option(machine):
    result = machine.execute("import urllib.request\nurllib.request.urlopen('http://closed.invalid')")
    assert "--allow-host" in result.error.splitlines()[0]


def test_a_profile_opens_hosts_and_the_description_names_them(machine, site):
    with (
        machine.sandbox(profile=machine.profile(f"[network]\nallow = ['{site.host}']")) as box,
        box.session() as session,
    ):
        assert f"reaches only {site.host}" in box.tool_definition()["description"]
        assert [value_of(where.execute(FETCH + f"fetch('{site.url}')")) for where in (session, session.fork())] == [
            "hello"
        ] * 2


def test_a_script_still_reaches_its_own_server(machine):
    serve = "import http.server as h, threading\ns = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler)\nthreading.Thread(target=s.handle_request).start()"
    assert "Directory" in value_of(
        machine.execute(f"{FETCH}{serve}\nfetch(f'http://localhost:{{s.server_port}}')", allow_host="open.invalid")
    )


@pytest.mark.parametrize("setup", [Setup(tier) for tier in TIERS], ids=str)
def test_a_command_is_told_of_a_refusal_that_its_program_keeps_quiet(machine, site, other):
    (machine.workspace / "fetch.py").write_text(FETCH + "import sys\nprint(fetch(sys.argv[1])[:5])")
    with machine.sandbox(tools=["terminal"], allow_host=site.host, workspace=machine.workspace) as box:
        assert output_of(box.terminal(f"python3 fetch.py {site.url}")) == "hello\n"
        assert f"--allow-host {other.host}" in box.terminal(f"python3 fetch.py {other.url}")["note"]


def test_a_mistaken_host_is_refused():
    done = cli("run", "--allow-host", "https://example.invalid/a", "-c", "pass")
    assert (done.returncode, b"--allow-host: the host" in done.stderr) == (125, True)
