"""Leads Schemathesis past what it cannot guess: a session's id, a language's or a tool's name, a continuation token."""

import json
import os
import random

import requests
import schemathesis

LANGUAGES = {"/run_code": "python", "/v1/sandbox/run": "python3", "/api/v2/execute": "python"}
SCRIPTS = [
    "print('é')\n{'a': [1.5, None]}",
    "1 / 0",
    "exit(3)",
    "print('x' * 5000)",
    "open('made', 'w').close()",
    "import os\nos.kill(os.getpid(), 9)",
]
COMMANDS = ["echo é; touch made", "exit 3", "true || rm -r made"]
CALL = {"code": "from hermes_tools import echo\necho(a=1)", "tools": [{"name": "echo"}]}

http = requests.Session()
http.headers["Authorization"] = f"Bearer {os.environ['TOOLCELL_TOKEN']}"
sessions = []
dice = random.Random(1)


def call(method, path, body=None):
    return http.request(method, os.environ["TOOLCELL_URL"] + path, json=body, timeout=120).json()


@schemathesis.hook
def before_call(context, case, kwargs):
    path, body = case.operation.path, case.body
    if dice.random() < 0.2:
        return
    if "{id}" in path:
        sessions.append(call("POST", "/v1/sessions")["id"])
        case.path_parameters = {"id": sessions[-1]}
    if path.endswith("/events"):
        # So that no wait is a long one.
        arguments = {"command": "exit 1", "background": True, "notify_on_complete": True}
        call("POST", f"/v1/sessions/{sessions[-1]}/call", {"name": "terminal", "arguments": arguments})
        case.query = {**(case.query or {}), "after": 0}
    if not isinstance(body, dict):
        return
    case.body = body = dict(body)
    if path.endswith("/call") and "name" in body:
        body |= {"name": "terminal", "arguments": {"command": dice.choice(COMMANDS)}}
    if path in LANGUAGES and isinstance(body.get("language"), str):
        body |= {"language": LANGUAGES[path], "version": "*"}
    if path == "/v1/batch" and dice.random() < 0.7:
        # The schema cannot say which fields go together.
        if body.get("requests"):
            case.body = body = {"requests": body["requests"]}
        else:
            body |= {"requests": None, "code": "", "inputs": body.get("inputs") or ["a"]}
    if isinstance(body.get("code"), str) and dice.random() < 0.7:
        body["code"] = dice.choice(SCRIPTS)
    if path in ("/v1/execute", "/v1/sessions/{id}/execute", "/exec/programmatic"):
        if isinstance(body.get("code"), str) and dice.random() < 0.2:
            body |= CALL
        elif isinstance(results := body.get("tool_results"), list) and results and isinstance(results[0], dict):
            pause = call("POST", path.format(**case.path_parameters or {}), CALL)
            body["continuation_token"] = pause["continuation_token"]
            body["tool_results"] = [{**results[0], "call_id": pause["tool_calls"][0]["id"]}]


@schemathesis.hook
def after_call(context, case, response):
    if case.operation.path in ("/v1/sessions", "/v1/sessions/{id}/fork") and response.status_code == 200:
        sessions.append(response.json()["id"])
    while sessions:
        call("DELETE", f"/v1/sessions/{sessions.pop()}")


@schemathesis.deserializer("application/x-ndjson")
def one_line(context, response):
    """The schema is that of a line."""
    return dice.choice([json.loads(line) for line in response.content.splitlines()] or [{"index": 0}])


@schemathesis.check
def no_fault_behind_200(context, response, case):
    """Other runners' APIs report a fault of the server's with status 200."""
    if case.operation.path in LANGUAGES and response.status_code == 200:
        reply = response.json()
        assert reply.get("status") != "SandboxError" and reply.get("code") != -500, reply
        assert reply.get("run", {}).get("status") != "XX", reply
