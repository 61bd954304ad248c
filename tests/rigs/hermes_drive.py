"""Runs in Hermes's environment. Evaluates each line's Python there, and answers with the value of `result`."""

import json
import sys
import threading
import traceback

answers, sys.stdout = sys.stdout, sys.stderr

import model_tools  # noqa: E402

SEVEN = ["web_search", "web_extract", "read_file", "write_file", "search_files", "patch", "terminal"]


def execute(code, session="one", tools=SEVEN, **arguments):
    options = {"task_id": session, "session_id": session, "enabled_tools": ["execute_code", *tools]}
    return json.loads(model_tools.handle_function_call("execute_code", {"code": code, **arguments}, **options))


def replace_tool(name, handler):
    model_tools.registry.get_entry(name).handler = lambda arguments, **_: handler(arguments)


def interrupt_when(condition):
    from tools.interrupt import set_interrupt

    def watch(thread):
        while not condition():
            threading.Event().wait(0.01)
        set_interrupt(True, thread)

    threading.Thread(target=watch, args=(threading.get_ident(),), daemon=True).start()


for line in sys.stdin:
    scope = {**globals(), "result": None}
    try:
        exec(json.loads(line), scope)
        answer = {"result": scope["result"]}
    except Exception:
        answer = {"raised": traceback.format_exc()}
    print(json.dumps(answer), file=answers, flush=True)
