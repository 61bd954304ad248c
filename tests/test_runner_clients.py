"""Other runners' own clients, unmodified. `tests/rigs/install` gives each a place of its own."""

import json
import os
import platform
import subprocess

import pytest
from harness import ROOT, Server

pytestmark = pytest.mark.rig

RIGS = ROOT / "target/rigs"
SLEEP = "import time\ntime.sleep(100)"


@pytest.fixture(scope="module")
def server():
    with Server("--max-runs=2", "--max-queue=1") as server:
        yield server


def drive(command, arguments, **options):
    # With no proxy, endpoint or key from the environment.
    options |= {"input": json.dumps(arguments), "env": {"PATH": os.environ["PATH"]}, "timeout": 240}
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def python(venv, client, **arguments):
    return drive([RIGS / venv / "bin/python", "-I", ROOT / "tests/rigs/drive.py", client], arguments)


def fusion(server, code, **fields):
    return python("clients", "fusion", **{"url": f"{server.url}/t/{server.token}", "code": code, **fields})


def verl(server, code, cases, timeout=60, **options):
    url = f"{server.url}/t/{server.token}"
    return python("verl", "verl", url=url, code=code, cases=cases, timeout=timeout, **options)


def graphon(server, code, **options):
    return python(
        "graphon", "graphon", **{"url": server.url, "token": server.token, "code": code, "inputs": {}, **options}
    )


def pyston(server, files=None, **options):
    given = {"url": server.url, "token": server.token, "files": files, "run_timeout": 60_000}
    return python("clients", "pyston", **given | options)


def librechat(server, code, tools=("echo",), **options):
    tools = [{"name": tool} if isinstance(tool, str) else tool for tool in tools]
    given = {"url": server.url, "token": server.token, "code": code, "tools": tools, "timeout": 60_000}
    command = ["node", "--input-type=module", "--eval", (ROOT / "tests/rigs/drive.mjs").read_text()]
    return drive(command, given | options, cwd=RIGS / "librechat")


def returned(outcome):
    assert "returned" in outcome, outcome
    return outcome["returned"]


def printed(text):
    return {"returned": f"stdout:\n{text}"}


@pytest.mark.parametrize("is_async", [False, True])
def test_fusion_runs_code_with_input_and_files(server, is_async):
    code = "import shutil\nshutil.copy('a', 'b')\nprint(input())"
    reply = returned(fusion(server, code, stdin="é", files={"a": "AP8="}, fetch_files=["b", "c"], is_async=is_async))
    assert (reply["status"], reply["run_result"]["stdout"], reply["files"]) == ("Success", "é\n", {"b": "AP8="})


@pytest.mark.parametrize(
    ("code", "seconds", "expected"), [("exit(3)", 60, ("Finished", 3)), (SLEEP, 0.2, ("TimeLimitExceeded", None))]
)
def test_fusion_reads_each_failure(server, code, seconds, expected):
    reply = returned(fusion(server, code, run_timeout=seconds))
    assert (reply["status"], reply["run_result"]["status"], reply["run_result"]["return_code"]) == ("Failed", *expected)


def test_fusion_raises_for_another_language_or_no_token(server):
    assert "code 422" in fusion(server, "1", language="cpp")["raised"]
    assert "code 401" in fusion(server, "1", url=server.url)["raised"]


def test_verl_tells_right_from_wrong_from_broken(server):
    cases = {"inputs": ["2", "3", "0", None], "outputs": ["3", "3", "3", "3"]}
    assert verl(server, "print(6 // int(input()))", cases) == {"returned": [True, False, -2, -2]}


@pytest.mark.parametrize(
    "code",
    [
        "def both(a, b): return [a + b, gcd(a, b)]",
        "class Solution:\n  def both(self, a: int, b) -> List[int]: return [a + b, 2]",
    ],
)
def test_verl_calls_a_function_by_name(server, code):
    cases = {"fn_name": "both", "inputs": ["2\n4", "4\n6"], "outputs": ["[6, 2]", "[0, 0]"]}
    assert verl(server, code, cases) == {"returned": [True, False]}


@pytest.mark.parametrize(
    "code",
    [
        "print(sum(map(int, open(0).read().split())))",
        "import io, os\nprint(sum(map(int, io.BytesIO(os.read(0, os.fstat(0).st_size)).read().split())))",
        "import sys, threading\nsys.setrecursionlimit(10**6)\nthreading.stack_size(1 << 27)\nthreading.Thread(target=lambda: print(sum(map(int, sys.stdin.buffer)))).start()",
        "import atexit, io, sys\nsys.stdout = out = io.StringIO()\natexit.register(lambda: sys.__stdout__.write(out.getvalue()))\nprint(sum(map(int, sys.stdin)))",
    ],
)
def test_verl_passes_the_idioms_of_contests(server, code):
    assert verl(server, code, {"inputs": ["1\n" * 100_000], "outputs": ["100000"]}) == {"returned": [True]}


@pytest.mark.parametrize("code", [SLEEP, "while True: pass"])
def test_verl_sees_a_timeout(server, code):
    assert verl(server, code, {"inputs": [""], "outputs": [""]}, timeout=1) == {"returned": [-3]}


def test_verl_sees_a_script_run_out_of_memory(server):
    code = "import time\nx = b'x' * (400 << 20)\ntime.sleep(5)"
    assert verl(server, code, {"inputs": [""], "outputs": [""]}, memory_limit_mb=100) == {"returned": [-2]}


def test_verl_loses_no_case_to_a_full_queue(server):
    cases = {"inputs": [str(n) for n in range(200)], "outputs": [str(n * n) for n in range(200)]}
    assert verl(server, "import time\ntime.sleep(0.02)\nprint(int(input()) ** 2)", cases) == {"returned": [True] * 200}


def test_graphon_gets_a_result_despite_other_output(server):
    code = "import sys\ndef main(x):\n  print('noise')\n  print('warning', file=sys.stderr)\n  return {'y': x}"
    assert graphon(server, code, inputs={"x": ["é", 1, None]}) == {"returned": {"y": ["é", 1, None]}}


def test_graphon_sends_and_gets_megabytes(server):
    text = returned(graphon(server, "def main(x): return {'y': x * 4}", inputs={"x": "ab" * 1_000_000}))["y"]
    assert (len(text), text.count("ab")) == (8_000_000, 4_000_000)


def test_graphon_renders_a_template_if_the_interpreter_has_jinja2():
    # graphon renders template nodes itself. Dify sends them as code like this.
    code = "import jinja2\ndef main(**inputs): return {'result': jinja2.Template('{{ names | join(\"+\") }}').render(**inputs)}"
    with Server(python=RIGS / "graphon/bin/python") as server:
        assert graphon(server, code, inputs={"names": ["a", "é"]}) == {"returned": {"result": "a+é"}}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "ZeroDivisionError"),
        ({"language": "javascript"}, "status code 400"),
        ({"token": "wrong"}, "status code 401"),
    ],
)
def test_graphon_raises_its_own_error(server, options, words):
    raised = graphon(server, "def main(): 1 / 0", **options)["raised"]
    assert raised.startswith("SandboxCodeExecutionError") and words in raised


def test_pyston_finds_the_runtime(server):
    assert pyston(server, language="py") == {"returned": [f"python-{platform.python_version()}"]}


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ({"": "print('é')"}, {}, ["é\n", 0, None]),
        ({"": "import sys\nprint(input(), sys.argv[1])"}, {"stdin": "a", "args": ["b"]}, ["a b\n", 0, None]),
        ({"main.py": "import other", "other.py": "print(2)"}, {"language": "py3", "version": "3.x"}, ["2\n", 0, None]),
        ({"": "exit('no')"}, {}, ["no\n", 1, None]),
    ],
)
def test_pyston_reads_each_outcome(server, files, options, expected):
    assert pyston(server, files, **options) == {"returned": expected}


def test_pyston_sees_a_timeout(server):
    assert returned(pyston(server, {"": SLEEP}, run_timeout=200))[1:] == [None, "SIGKILL"]


def test_pyston_raises_its_own_errors(server):
    assert pyston(server, {"": "1"}, language="rust") == {"raised": "ExecutionError: rust-* runtime is unknown"}
    assert pyston(server, {"": "1"}, token="wrong")["raised"].startswith("UnexpectedError")


def test_librechat_passes_one_result_to_the_next_call(server):
    parameters = {
        "type": "object",
        "properties": {"n": {"type": "integer"}, "note": {"type": "string"}},
        "required": ["n"],
    }
    tools = [{"name": "echo", "description": 'Says """it""" again.\\', "parameters": parameters}]
    code = "first = await echo(n=1)\nprint(json.dumps(await echo(n=first['n'] + 1)))"
    assert librechat(server, code, tools) == printed('{"name": "echo", "n": 2}')


def test_librechat_gathers_more_calls_than_it_allows_pauses(server):
    code = (
        "results = await asyncio.gather(*(echo(n=n) for n in range(100)))\nprint([result['n'] for result in results])"
    )
    assert librechat(server, code) == printed(list(range(100)))


def test_librechat_raises_a_tools_error_in_the_script(server):
    code = "bad, good = await asyncio.gather(echo(fail='no luck'), echo(), return_exceptions=True)\nprint(isinstance(bad, Exception), 'no luck' in str(bad), good)"
    assert librechat(server, code) == printed("True True {'name': 'echo'}")
    assert "no luck" in librechat(server, "await echo(fail='no luck')")["raised"]


@pytest.mark.parametrize(
    "names",
    [
        {"get-weather": "get_weather", "class": "class_tool", "None": "None_tool", "match": "match", "list": "list"},
        {"2fa": "_2fa", "web search": "web_search", "search_mcp_docs.site": "search_mcp_docssite"},
        {"read_file": "read_file", "web_search": "web_search", "terminal": "terminal", "execute_code": "execute_code"},
    ],
    ids=["hyphens and keywords", "other signs", "names that toolcell knows"],
)
def test_librechat_finds_each_tool_under_its_python_name(server, names):
    code = "".join(f"print((await {function}())['name'])\n" for function in names.values())
    assert librechat(server, code, list(names)) == printed("\n".join(names))


def test_librechat_can_use_a_tool_with_a_schema_of_an_older_draft(server):
    parameters = {"type": "object", "properties": {"n": {"type": "number", "minimum": 0, "exclusiveMinimum": True}}}
    assert librechat(server, "print((await echo(n=1))['n'])", [{"name": "echo", "parameters": parameters}]) == printed(
        1
    )


def test_librechat_gives_a_slow_tool_time_of_its_own(server):
    # It tells its model: "timeout caps one sandbox run/replay iteration, not the total multi-round-trip workflow".
    assert librechat(server, "await echo(delay=4000)\nprint('done')", timeout=3000) == printed("done")


@pytest.mark.parametrize(
    ("code", "options", "words"),
    [
        ("await echo()\n1 / 0", {}, "ZeroDivisionError"),
        (SLEEP, {"timeout": 1000}, "time"),
        ("print(1)", {"token": None}, "401"),
    ],
)
def test_librechat_raises_its_own_error(server, code, options, words):
    raised = librechat(server, code, **options)["raised"]
    assert raised.startswith("Programmatic execution failed") and words in raised


def test_librechat_takes_the_token_in_its_url(server):
    assert librechat(server, "print(1)", url=f"{server.url}/t/{server.token}", token=None) == printed(1)
