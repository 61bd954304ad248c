"""The ways in which the tests start toolcell: by tier, user, kernel features and door."""

import http.server
import json
import os
import pathlib
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass
from unittest import mock

import httpx
from toolcell import Result, Sandbox

ROOT = pathlib.Path(__file__).parent.parent
BINARY = os.environ.setdefault("TOOLCELL_BIN", str(ROOT / "target/debug/toolcell"))
IS_ROOT = os.geteuid() == 0
NOBODY = 65534
#: `scripts/test` builds the WebAssembly guest there.
WASM_STATE = str((ROOT / "target").resolve() / "wasm-state")
TIERS = ["namespaces", "landlock"]


@dataclass(frozen=True)
class Setup:
    tier: str
    #: Only root can be two users. Anyone else runs the suite as themselves alone.
    as_nobody: bool = False
    abi: int = 0
    cgroups: bool = True
    door: str = "sdk"

    def __str__(self):
        notes = ["nobody"] * self.as_nobody + [f"abi{self.abi}"] * bool(self.abi) + ["nocgroups"] * (not self.cgroups)
        return "-".join([self.tier, *notes, self.door])


USERS = [False, True] if IS_ROOT else [False]
EVERY_SETUP = [
    *(Setup(tier, user, abi) for tier in TIERS for user in USERS for abi in (0, 4)),
    *(Setup(tier, user, door="cli") for tier in TIERS for user in USERS),
    Setup("landlock", abi=2),
]


class Machine:
    """A folder that belongs to a setup's user, and toolcell as that user starts it."""

    def __init__(self, setup, folder, shared):
        self.setup, self.folder = setup, folder
        self.python = shared.python_for_nobody() if setup.as_nobody else sys.executable
        self.home, self.workspace, self.outside, self.temporary = (
            self._made(name) for name in ("home", "work", "outside", "tmp")
        )
        self.environment = {
            "PATH": os.defpath,
            "HOME": str(self.home),
            "TMPDIR": str(self.temporary),
            "HOST_SECRET": "hunter2",
        }
        self.environment |= {"TOOLCELL_LANDLOCK_ABI": str(setup.abi)} if setup.abi else {}
        self.environment |= {} if setup.cgroups else {"TOOLCELL_CGROUPS": "off"}
        self.environment |= {"XDG_STATE_HOME": WASM_STATE} if setup.tier == "wasm" else {}
        self.place = {"runtime": "wasm"} if setup.tier == "wasm" else {"isolation": setup.tier}
        self.user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if setup.as_nobody else {}
        self.binary = shared.binary if setup.as_nobody else BINARY

    def _made(self, name):
        (self.folder / name).mkdir()
        return self.folder / name

    def hand_over(self):
        """Gives the setup's user the files that the test has made."""
        for folder, inner, files in os.walk(self.folder) if self.setup.as_nobody else []:
            for name in [".", *inner, *files]:
                os.lchown(f"{folder}/{name}", NOBODY, NOBODY)
            # What is in there is toolcell's, and comes and goes.
            inner[:] = set(inner) - {"tmp"}

    def start(self, command, **options):
        self.hand_over()
        return subprocess.Popen(command, env=self.environment, **self.user, **options)

    def run(self, command, stdin="", **options):
        self.hand_over()
        options = {"input": stdin, "capture_output": True, "text": True, "timeout": 120, **self.user, **options}
        return subprocess.run(command, env=self.environment, check=False, **options)

    def command(self, *arguments, **options):
        options = {"python": self.python, **self.place, **options}
        several = {name: value if isinstance(value, list) else [value] for name, value in options.items()}
        flags = [f"--{name.replace('_', '-')}={value}" for name, values in several.items() for value in values]
        return [self.binary, "run", *flags, *arguments]

    def sandbox(self, **options):
        self.hand_over()
        popen = subprocess.Popen

        def as_user(command, **given):
            return popen([self.binary, *command[1:]], env=self.environment, **self.user, **given)

        with mock.patch("subprocess.Popen", as_user):
            return Sandbox(**{"python": self.python, **self.place, **options})

    def execute(self, code, stdin="", **options):
        """Runs a script through the setup's door."""
        if self.setup.door == "sdk":
            with self.sandbox(**options) as box:
                return box.execute(code, stdin=stdin)
        done = self.run(self.command("--json", "-c", code, **options), stdin)
        assert done.stdout, done.stderr
        return Result(**json.loads(done.stdout))

    def profile(self, text):
        (self.folder / "profile.toml").write_text(text)
        return self.folder / "profile.toml"


def value_of(result):
    assert result.status == "success", f"{result.error}\n{result.stderr}"
    return result.value


def cli(*arguments, **options):
    options = {"input": b"", "capture_output": True, "timeout": 120, **options}
    return subprocess.run([BINARY, *map(str, arguments)], check=False, **options)


def processes_named(marker):
    found = []
    for path in pathlib.Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [int(path.parent.name)] if marker.encode() in path.read_bytes() else []
        except OSError:
            continue
    return found


def children_of(pid):
    try:
        lists = [path.read_text() for path in pathlib.Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:
        return []
    return [int(child) for children in lists for child in children.split()]


def is_beneath(pid, top):
    return any(child == pid or is_beneath(pid, child) for child in children_of(top))


def server_of(box):
    return box._link.connection.server.pid


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return outcome


class Server:
    """`toolcell serve` on a free loopback port, from its ready file to its exit. Its log is a file."""

    def __init__(self, *arguments, environment=None, python=sys.executable):
        self._folder = tempfile.TemporaryDirectory(prefix="tc-server-")
        self.ready_file, self.log_file = (pathlib.Path(self._folder.name, name) for name in ("ready.json", "log"))
        command = [BINARY, "serve", "--port=0", f"--ready-file={self.ready_file}", f"--python={python}"]
        with self.log_file.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)], stderr=log, env={**os.environ, **(environment or {})}
            )
        eventually(lambda: self.ready_file.exists() or self.process.poll() is not None, seconds=120)
        assert self.ready_file.exists(), self.log_file.read_text()
        ready = json.loads(self.ready_file.read_text())
        self.port, self.token, self.pid = ready["port"], ready["token"], ready["pid"]
        self.url = f"http://127.0.0.1:{self.port}"
        self.headers = {"Authorization": f"Bearer {self.token}"}

    def client(self, **options):
        return httpx.Client(
            **{"base_url": self.url, "headers": self.headers, "timeout": 120, "trust_env": False, **options}
        )

    def sandbox(self, **options):
        return Sandbox(url=self.url, token=self.token, **options)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        # The second signal cancels the runs that a test has left.
        for _ in range(600):
            self.process.terminate()
            if eventually(lambda: self.process.poll() is not None, seconds=0.1):
                break
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()


class Site(http.server.ThreadingHTTPServer):
    """A web server on the loopback. `pages` has a body, a status with headers and a body, or a function for each path."""

    def __init__(self, pages, certificate=None):
        super().__init__(("127.0.0.1", 0), _Visit)
        self.pages, self.visits, self.port = pages, [], self.server_address[1]
        self.host = f"127.0.0.1:{self.port}"
        self.url = f"{'https' if certificate else 'http'}://{self.host}"
        if certificate:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            certificate.configure_cert(context)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Visit(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.visits.append(self)
        page = self.server.pages.get(self.path.partition("?")[0], (404, {}, b""))
        page = page(self) if callable(page) else page
        status, headers, body = page if isinstance(page, tuple) else (200, {"Content-Type": "text/html"}, page)
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


def output_of(reply):
    assert reply["exit_code"] == 0, reply
    return reply["output"]


def unique_sleep():
    """A command that `is_running` can find."""
    return f"sleep 100.{uuid.uuid4().int % 10**12}"


def is_running(sleep):
    return bool(processes_named(sleep.replace(" ", "\0")))
