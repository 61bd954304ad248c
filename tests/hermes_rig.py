"""Real Hermes in a scratch home, and a mock model for it on loopback."""

import contextlib
import http.server
import json
import os
import subprocess
import textwrap
import threading

from harness import BINARY, ROOT

VENV = ROOT / "target/rigs/hermes"
OFFLINE = {"security": {"tirith_enabled": False, "allow_lazy_installs": False}}


def plugins(**entry):
    return {"enabled": ["toolcell"], "entries": {"toolcell": {"allow_tool_override": True, **entry}}}


class Hermes:
    """A user's folders. The checkout's package stands in for an installed one."""

    def __init__(self, folder, **config):
        self.folder, self.python, self.process = folder, VENV / "bin/python", None
        self.user, self.site, self.temporary = folder / "user", folder / "site", folder / "tmp"
        self.home, self.work = self.user / ".hermes", self.user / "work"
        self.config, record = self.home / "config.yaml", self.site / "toolcell-0.dist-info"
        for made in (self.home, self.work, self.temporary, record):
            made.mkdir(parents=True)
        (record / "METADATA").write_text("Name: toolcell\nVersion: 0\n")
        (record / "entry_points.txt").write_text("[hermes_agent.plugins]\ntoolcell = toolcell.hermes\n")
        (self.site / "toolcell").symlink_to(ROOT / "python/toolcell")
        (self.home / ".env").write_text("PROVIDER_API_KEY=hunter2\n")
        self.environment = {
            "PATH": os.defpath,
            "HOME": str(self.user),
            "HERMES_HOME": str(self.home),
            "TMPDIR": str(self.temporary),
            "PYTHONPATH": str(self.site),
            "TOOLCELL_BIN": BINARY,
        }
        self.configure(**config)

    def configure(self, **config):
        self.config.write_text(json.dumps({**OFFLINE, "plugins": plugins(), **config}))

    def run(self, *command):
        options = {"capture_output": True, "text": True, "timeout": 120, "stdin": subprocess.DEVNULL}
        return subprocess.run(command, cwd=self.work, env=self.environment, check=False, **options)

    def toolcell(self, action):
        return self.run(BINARY, "hermes", "--python", self.python, action)

    @contextlib.contextmanager
    def started(self, *command, **options):
        with subprocess.Popen(command, cwd=self.work, env=self.environment, text=True, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextlib.contextmanager
    def driven(self):
        command = [self.python, "-P", ROOT / "tests/rigs/hermes_drive.py"]
        with self.started(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as self.process:
            yield self

    def inside(self, source):
        print(json.dumps(textwrap.dedent(source)), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        assert "result" in answer, answer["raised"]
        return answer["result"]

    def execute(self, code, **options):
        return self.inside(f"result = execute({textwrap.dedent(code)!r}, **{options!r})")

    def output(self, code, **options):
        reply = self.execute(code, **options)
        assert reply.get("status") == "success", reply
        return reply["output"].strip()


class Model(http.server.ThreadingHTTPServer):
    """Asks for each script in turn, and then says "All done"."""

    def __init__(self, *scripts):
        super().__init__(("127.0.0.1", 0), _Completions)
        self.scripts, self.tools, self.results = scripts, {}, []
        url = f"http://127.0.0.1:{self.server_port}/v1"
        self.config = {
            "provider": "custom",
            "default": "mock",
            "base_url": url,
            "api_key": "unused",
            "context_length": 256_000,
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def answer(self, request):
        if request.get("tools"):
            self.tools = {tool["function"]["name"]: tool["function"] for tool in request["tools"]}
            self.results = [
                json.JSONDecoder().raw_decode(sent["content"])[0]
                for sent in request["messages"]
                if sent["role"] == "tool"
            ]
            if (done := len(self.results)) < len(self.scripts):
                function = {"name": "execute_code", "arguments": json.dumps({"code": self.scripts[done]})}
                return {"tool_calls": [{"index": 0, "id": f"call_{done}", "type": "function", "function": function}]}
        return {"content": "All done"}


class _Completions(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith("/chat/completions"):
            return self.send_error(404)
        message, streams = {"role": "assistant", **self.server.answer(request)}, request.get("stream")
        choice = {
            "index": 0,
            "delta" if streams else "message": message,
            "finish_reason": "tool_calls" if "tool_calls" in message else "stop",
        }
        body = json.dumps({"id": "mock", "created": 0, "model": "mock", "choices": [choice]})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        self.end_headers()
        self.wfile.write((f"data: {body}\n\ndata: [DONE]\n\n" if streams else body).encode())

    def log_message(self, *arguments):
        pass
