"""Whole turns of a real Hermes against a mock model."""

import itertools
import json
import subprocess

import pytest
from harness import ROOT, eventually, processes_named
from hermes_rig import VENV, Hermes, Model
from websockets.sync.client import connect

pytestmark = pytest.mark.rig

SCRIPTS = [
    "from hermes_tools import terminal\nword = terminal('echo hello')['output']",
    "import os\nprint(word)\nopen(os.path.expanduser('~/.hermes/.env'))",
]


def check(model):
    first, second = model.results[:2]
    assert (first["status"], first["tool_calls_made"]) == ("success", 1)
    assert second["output"].startswith("hello\n") and "closed to scripts" in second["error"]
    assert "no network" in model.tools["execute_code"]["description"]


def test_a_turn_from_the_command_line_after_installing_the_wheel(tmp_path):
    with Model(*SCRIPTS) as model:
        hermes = Hermes(tmp_path, model=model.config, plugins={})
        del hermes.environment["PYTHONPATH"], hermes.environment["TOOLCELL_BIN"]
        # Where Hermes's installer puts its environment. This one borrows the rig's packages.
        venv = hermes.home / "hermes-agent/venv"
        subprocess.run([hermes.python, "-m", "venv", "--without-pip", venv], check=True)
        (packages,), (borrowed,) = (folder.glob("lib/*/site-packages") for folder in (venv, VENV))
        (packages / "rig.pth").write_text(str(borrowed))
        (wheel,) = (ROOT / "target/rigs/wheel").glob("*.whl")
        installed = hermes.run(venv / "bin/python", "-m", "pip", "install", "--no-index", wheel)
        assert installed.returncode == 0, installed.stderr
        enabled = hermes.run(venv / "bin/toolcell", "hermes", "enable")
        assert enabled.returncode == 0, enabled.stderr
        done = hermes.run(venv / "bin/python", VENV / "bin/hermes", "-z", "Go")
    assert "All done" in done.stdout, done.stderr
    check(model)


def test_a_turn_from_the_command_line_leaves_no_server_behind(tmp_path):
    with Model(*SCRIPTS) as model:
        hermes = Hermes(tmp_path, model=model.config)
        done = hermes.run(VENV / "bin/hermes", "-z", "Go")
    assert "All done" in done.stdout, done.stderr
    check(model)
    assert eventually(lambda: not processes_named(str(hermes.home)))


def test_a_turn_as_the_desktop_app_makes_it_asks_for_approvals(tmp_path):
    flagged = "from hermes_tools import terminal\nprint([reply['status'] for reply in terminal.map(['rm -rf ./a', 'rm -rf ./b'])])"
    with Model(*SCRIPTS, flagged) as model:
        hermes = Hermes(tmp_path, model=model.config, approvals={"mode": "manual"})
        ready, numbers, asked = tmp_path / "ready.json", itertools.count(1), []
        hermes.environment |= {
            "HERMES_DESKTOP": "1",
            "HERMES_DESKTOP_READY_FILE": str(ready),
            "HERMES_DASHBOARD_SESSION_TOKEN": "token",
        }
        with hermes.started(VENV / "bin/hermes", "serve", "--port", "0"):
            assert eventually(ready.exists, seconds=120)
            with connect(
                f"ws://127.0.0.1:{json.loads(ready.read_text())['port']}/api/ws?token=token", proxy=None
            ) as socket:

                def send(method, **params):
                    socket.send(json.dumps({"jsonrpc": "2.0", "id": next(numbers), "method": method, "params": params}))

                messages = (json.loads(socket.recv(120)) for _ in itertools.count())
                send("session.create", source="desktop")
                session = next(message for message in messages if message.get("id") == 1)["result"]["session_id"]
                send("prompt.submit", session_id=session, text="Go")
                for event in (message["params"] for message in messages if "params" in message):
                    if event["type"] == "approval.request":
                        asked.append(command := event["payload"]["command"])
                        send(
                            "approval.respond",
                            session_id=session,
                            choice="deny" if command.startswith("rm") else "once",
                        )
                    elif event["type"] == "message.complete":
                        break
    assert event["payload"]["text"] == "All done"
    check(model)
    assert (
        sorted(asked[-2:]) == ["rm -rf ./a", "rm -rf ./b"] and model.results[2]["output"] == "['blocked', 'blocked']\n"
    )
