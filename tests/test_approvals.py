"""Commands that ask first, commands that never run, and `sudo`. The rules' own examples are tested in Rust."""

import json
import time

import pytest
from harness import Setup, output_of
from toolcell import RefusedError, ToolDenied

DELETE = "mkdir -p tree && rm -r tree && echo ran"
#: It keeps its arguments, and remembers a right password as the real one does.
SUDO = r"""#!/bin/bash
echo "$@" >> arguments
cat /proc/$PPID/cmdline /proc/$$/environ >> arguments
if [ "$*" = "-S -p  -v" ]; then read -r given; [ "$given" = "pa\$\$ w'rd" ] && touch ticket; exit; fi
[ "$1" = -n ] && [ -e ticket ] && shift && echo as root && exec "$@"
"""


def test_with_nobody_to_ask_the_answer_is_no(shell, machine):
    with pytest.raises(ToolDenied, match="recursive-delete: It deletes a whole tree"):
        shell.terminal(f"touch began; {DELETE}")
    result = shell.execute(f"from hermes_tools import terminal\nterminal({DELETE!r}, background=True)")
    assert ("ToolDenied" in result.error, result.tool_calls_made, list(machine.workspace.iterdir())) == (True, 0, [])
    assert output_of(shell.terminal("echo 'rm -r tree' | grep -c \"rm -r\"")) == "1\n"


@pytest.mark.parametrize(
    ("answer", "runs", "questions"), [(True, 2, 2), ("once", 2, 2), ("session", 2, 1), (False, 0, 2), ("yes", 0, 2)]
)
def test_an_approval_is_for_once_for_the_session_or_refused(machine, answer, runs, questions):
    asked = []

    def approve(name, arguments, reasons):
        asked.append((name, arguments["command"], [reason["rule"] for reason in reasons]))
        return answer

    def times_run(shell, command=DELETE):
        return shell.execute(f"from hermes_tools import terminal\nterminal({command!r})").tool_calls_made

    with machine.sandbox(tools=["terminal"], approve=approve) as box, box.session() as shell, box.session() as other:
        assert times_run(shell, "echo harmless") == 1
        assert times_run(shell) + times_run(shell) == runs
        assert asked == [("terminal", DELETE, ["recursive-delete"])] * questions
        times_run(other)
        times_run(shell, "touch a; chmod 777 a")
        assert [rules for *_, rules in asked[questions:]] == [["recursive-delete"], ["loose-permissions"]]


def test_the_wait_for_an_approval_is_not_the_commands_time(machine):
    with machine.sandbox(tools=["terminal"], timeout=1, approve=lambda name, arguments: time.sleep(3.5) or True) as box:
        assert output_of(box.terminal(DELETE)) == "ran\n"


def test_some_commands_are_refused_whatever_the_caller_says(machine, tmp_path):
    with machine.sandbox(tools=["terminal"], approve=lambda name, arguments: True, audit_log=tmp_path / "audit") as box:
        assert output_of(box.terminal(DELETE)) == "ran\n"
        for command, why in [("true || shutdown now", "never runs"), ("true || sudo id", "sudo cannot work in a cell")]:
            with pytest.raises(ToolDenied, match=why):
                box.terminal(command)
        assert output_of(box.terminal("echo sudo id")) == "sudo id\n"
    records = list(map(json.loads, (tmp_path / "audit").read_text().splitlines()))
    assert [record["reason"] for record in records] == [None, "blocked", "blocked", None]


def test_a_profile_can_approve_a_rule(machine):
    with machine.sandbox(
        tools=["terminal"], profile=machine.profile("[terminal]\napproved = ['recursive-delete']")
    ) as box:
        assert output_of(box.terminal(DELETE)) == "ran\n"
    with pytest.raises(RefusedError, match='"wipe" is no rule that asks; there are recursive-delete'):
        machine.sandbox(profile=machine.profile("[terminal]\napproved = ['wipe']"))


def test_a_command_that_is_too_much_for_the_parser_asks(shell):
    with pytest.raises(ToolDenied, match="unreadable"):
        shell.terminal("echo " + "$(" * 50_000 + ")" * 50_000)
    assert output_of(shell.terminal("echo next")) == "next\n"


@pytest.mark.parametrize("setup", [Setup("none")], ids=str)
def test_sudo_reads_the_password_from_its_input_and_nothing_shows_it(machine, tmp_path):
    (machine.workspace / "sudo").write_text(SUDO)
    (machine.workspace / "sudo").chmod(0o755)
    (machine.workspace / "known").write_text("it is pa$$ w'rd\n")
    machine.environment |= {"SUDO_PASSWORD": "pa$$ w'rd", "TOOLCELL_LOG": "trace"}
    options = {"tools": ["terminal", "process"], "workspace": machine.workspace, "audit_log": tmp_path / "audit"}
    with machine.sandbox(**options) as box, box.session() as shell:
        shell.terminal("export PATH=$PWD:$PATH")
        assert output_of(shell.terminal("echo sudo id; grep -c 'sudo id' <<< 'sudo id'")) == "sudo id\n1\n"
        assert not (machine.workspace / "arguments").exists()
        assert output_of(shell.terminal("echo input | sudo cat; sudo cat")) == "as root\ninput\nas root\n"
        assert "pa$$" not in shell.terminal("set -x; sudo env; set")["output"]
        id = shell.terminal("sudo cat known", background=True)["session_id"]
        assert shell.process("wait", id)["output"] == "as root\nit is [password]\n"
        assert output_of(shell.terminal("type -t sudo")) == "file\n"
        for file in (machine.workspace / "arguments", tmp_path / "audit", *machine.home.rglob("proc_*")):
            assert b"pa$$" not in file.read_bytes()
