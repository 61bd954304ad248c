"""The agent examples, with the real SDKs from `tests/rigs/agents.txt` and a mock model on loopback."""

import http.server
import json
import os
import subprocess
import threading

import pytest
from harness import BINARY, ROOT
from toolcell import Sandbox

pytestmark = pytest.mark.rig

PYTHON = ROOT / "target/rigs/agents/bin/python"
# The second needs the variables of the first, which fails.
SCRIPTS = [
    "from hermes_tools import *\norders = get_order.map(list_orders('2025-03-10'))\nget_order('A-99')",
    "print(*[order['id'] for order in orders if order['delivered'] > order['due']])",
]


def chat_completions(request, turn):
    results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
    call, text = turn(results)
    calls = call and [{"id": call.pop("id"), "type": "function", "function": call}]
    message = {"role": "assistant", "content": text, "tool_calls": calls}
    return {"choices": [{"index": 0, "finish_reason": "tool_calls" if call else "stop", "message": message}]}


def responses(request, turn):
    call, text = turn([item["output"] for item in request["input"] if item.get("type") == "function_call_output"])
    content = [{"type": "output_text", "text": text, "annotations": []}]
    said = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": content}
    return {"created_at": 1, "output": [{"type": "function_call", "call_id": call["id"], **call} if call else said]}


def messages(request, turn):
    call, text = turn([message["content"][0]["content"] for message in request["messages"][2::2]])
    use = call and {"type": "tool_use", "input": json.loads(call.pop("arguments")), **call}
    content = [use or {"type": "text", "text": text}]
    return {
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": "tool_use" if use else "end_turn",
    }


class Model(http.server.BaseHTTPRequestHandler):
    """Sends each script in turn, and then repeats the last result."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.tools = request["tools"]
        api = {"/v1/chat/completions": chat_completions, "/v1/responses": responses, "/v1/messages": messages}
        body = json.dumps({"id": "r", "model": request["model"], **api[self.path](request, self.turn)}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def turn(self, results):
        self.server.results = results
        if len(results) == len(SCRIPTS):
            return None, f"Late: {results[-1]}"
        arguments = json.dumps({"code": SCRIPTS[len(results)]})
        return {"id": f"call_{len(results)}", "name": "execute_code", "arguments": arguments}, None


@pytest.fixture
def model():
    with http.server.HTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def python(*arguments, **variables):
    # With no proxy, endpoint or key from the environment.
    env = {name: os.environ[name] for name in ("PATH", "XDG_STATE_HOME")}
    env |= {"TOOLCELL_BIN": BINARY, "PYTHONPATH": str(ROOT / "python"), **variables}
    done = subprocess.run([PYTHON, "-B", *arguments], env=env, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("sdk", ["openai", "anthropic", "pydantic_ai"])
def test_an_agent_recovers_from_an_error_and_answers(model, sdk, tmp_path):
    url = f"http://127.0.0.1:{model.server_port}"
    variables = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url, "HOME": str(tmp_path)}
    variables |= {"OPENAI_API_KEY": "none", "ANTHROPIC_API_KEY": "none"}
    assert python(ROOT / f"examples/agent_{sdk}.py", **variables).endswith("Late: A-13 A-20 A-27\n")
    assert "KeyError: 'A-99'" in model.results[0]
    assert "Order = {'id': str, 'due': date, 'delivered': date}" in json.dumps(model.tools)


@pytest.mark.parametrize(
    ("format", "module", "name"),
    [
        ("anthropic", "anthropic.types", "ToolParam"),
        ("openai", "openai.types.chat", "ChatCompletionFunctionToolParam"),
        ("openai-responses", "openai.types.responses", "FunctionToolParam"),
    ],
)
def test_a_definition_is_of_the_official_sdks_own_type(format, module, name):
    with Sandbox(["read_file"]) as box:
        definition = box.tool_definition(format=format)
    # A key that the type lacks is dropped, and one that it requires is an error.
    program = f"import json, pydantic, {module}\n"
    program += f"print(json.dumps(pydantic.TypeAdapter({module}.{name}).validate_python({definition}, strict=True)))"
    assert json.loads(python("-c", program)) == definition
