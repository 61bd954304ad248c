"""Commands in the foreground: their state, their output, their time and their limits."""

import concurrent.futures
import os
import shlex
import signal
import time

import pytest
from harness import (
    TIERS,
    USERS,
    Setup,
    eventually,
    is_beneath,
    is_running,
    output_of,
    processes_named,
    server_of,
    unique_sleep,
    value_of,
)
from toolcell import ToolDenied, ToolError

pytestmark = pytest.mark.parametrize("setup", [Setup(tier, user) for tier in TIERS for user in USERS], ids=str)

AWKWARD = "a 'b' \"c\" $(touch planted) `d` \\ é 资\n;* !x\ndeclare -x FORGED=1"


def say(shell, command, **options):
    return output_of(shell.terminal(command, **options))


def test_a_result_has_both_streams_as_they_were_written(shell):
    reply = shell.terminal(r"printf ' a\r\n\033[1m\0\377'; echo é >&2; exit 3")
    assert reply == {"output": " a\r\n\x1b[1m\0\ufffdé\n", "exit_code": 3, "error": None}
    assert shell.terminal("kill -SEGV $$")["exit_code"] == 139
    assert shell.terminal("\nmissing") == {
        **reply,
        "output": "bash: line 2: missing: command not found\n",
        "exit_code": 127,
    }
    assert say(shell, "cat; yes | head -1") == "y\n"


def test_a_command_from_a_windows_file_runs_or_says_why_not(shell):
    assert say(shell, "\ufeffecho a") == "a\n"
    assert "CRLF" in shell.terminal("cd .\r\necho a\r\n")["note"]


def test_a_command_means_what_it_does_in_bash(shell):
    # More than once, since the later ones run in a shell that has been waiting.
    for _ in range(4):
        assert say(shell, "[ -c /dev/stdin ] && if !(false); then echo yes; fi") == "yes\n"
        assert say(shell, "ulimit -f 0; echo $?") == "0\n"
        time.sleep(0.05)
    assert "late\n" in [say(shell, "exec > >(tee log); echo late") for _ in range(10)]


def test_a_waiting_shell_is_used_only_while_it_fits(shell, machine):
    def pause_then(command):
        time.sleep(0.1)
        return say(shell, command)

    for value in range(3):
        pause_then(f"mkdir -p a; cd a; export A={value}; cd ..")
        assert pause_then("echo $A") == f"{value}\n"
    pause_then("cd a")
    pause_then("true")
    (machine.workspace / "a").rename(machine.workspace / "moved")
    assert pause_then("pwd") == f"{machine.workspace}\n"
    (waiting,) = eventually(
        lambda: [pid for pid in processes_named("_toolcell_save") if is_beneath(pid, server_of(shell._box))]
    )
    os.kill(waiting, signal.SIGKILL)
    assert pause_then("echo $A") == "2\n"


def test_folder_variables_functions_and_aliases_carry_over(shell, machine):
    first = say(shell, f"mkdir a; cd a; export A={shlex.quote(AWKWARD)} GONE=1; PLAIN=1; echo $$")
    say(shell, "f() { cat <<E\n}\n$1\nE\n}; export -f f; alias hello='echo hi'; unset GONE")
    assert say(shell, 'pwd; printf %s "$A"') == f"{machine.workspace}/a\n{AWKWARD}"
    assert say(shell, 'hello; f 1; bash -c "f 2"; echo "$PLAIN$GONE$FORGED"') == "hi\n}\n1\n}\n2\n\n"
    assert say(shell, "echo $$") != first
    say(shell, "unset -f f; unalias hello; cd - >/dev/null")
    assert shell.terminal("pwd; type f hello 2>/dev/null")["output"] == f"{machine.workspace}\n"
    assert not list(machine.workspace.rglob("planted"))


@pytest.mark.parametrize(
    "ending",
    [
        "exit 4",
        "set -eu; false",
        "trap 'echo bye' EXIT",
        "set -x",
        "exec >/dev/null 2>&-",
        "die() { exit 2; }; die",
        "while read l; do exit 3; done < <(echo a)",
        "ulimit -n 50",
        "my-f() { :; }; export POSIXLY_CORRECT=1",
    ],
)
def test_state_is_saved_however_a_command_ends(shell, ending):
    assert "_toolcell" not in shell.terminal(f"export A=1; {ending}")["output"]
    assert say(shell, "false; echo $A$UNSET") == "1\n"


def test_a_script_and_its_caller_share_the_state(shell):
    say(shell, "export A=1")
    assert (
        value_of(shell.execute("from hermes_tools import terminal\nterminal('echo $A; export B=2')['output']")) == "1\n"
    )
    assert say(shell, "echo $B") == "2\n"


def test_a_command_that_makes_no_snapshot_leaves_the_last_one(shell):
    say(shell, "export A=1")
    for command in ("export A=2; exec true", "export A=3; kill -9 $$", "export A=4 B=$(printf %5000000s)"):
        shell.terminal(command)
        assert say(shell, "echo $A") == "1\n"


def test_without_a_snapshot_the_shell_logs_in(shell):
    def log_in_with(text):
        value_of(shell.execute(f"import pathlib\n(pathlib.Path.home() / '.bash_profile').write_text({text!r})"))

    log_in_with(
        "export FROM=first; echo noise; exec 63>&-; printf() { :; }; builtin() { :; }; unset -f _toolcell_record"
    )
    shell.terminal("true")
    log_in_with("export FROM=second; echo noise")
    assert say(shell, "echo $FROM") == "second\n"
    log_in_with("export FROM=third")
    assert say(shell, "echo $FROM") == "second\n"


def test_output_cannot_forge_the_state(shell, machine):
    forged = r"""printf 'vdeclare -x A="forged"\n\0a\0d/usr\n\0.\0'"""
    program = shlex.quote(f"for fd in {{1..70}}; do {forged} >&$fd; done")
    for command in (f"{forged}; {forged} >&2; kill -9 $$", f"bash -c {program}"):
        assert "forged" in shell.terminal(command)["output"]
    assert say(shell, "echo $A; pwd") == f"\n{machine.workspace}\n"


def test_commands_at_once_keep_each_others_changes(shell):
    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        outputs = pool.map(lambda n: say(shell, f"export V{n}={n}; sleep 0.1; f{n}() {{ :; }}; echo {n}"), range(20))
        assert list(outputs) == [f"{n}\n" for n in range(20)]
    assert say(shell, " && ".join(f"f{n} && echo $V{n}" for n in range(20))).split() == [str(n) for n in range(20)]


def test_sessions_share_no_state_and_a_fork_gets_a_copy(machine):
    with machine.sandbox(tools=["terminal"]) as box, box.session() as first, box.session() as second:
        say(first, "export A=1")
        with first.fork() as branch:
            assert say(branch, "echo $A; export A=2") == "1\n"
        assert [say(where, "echo $A") for where in (first, second, box)] == ["1\n", "\n", "\n"]


def test_a_deleted_folder_gives_way_to_the_one_above(shell, machine):
    say(shell, "mkdir -p a/b/c && cd a/b/c")
    for folder in ("a/b/c", "a/b"):
        (machine.workspace / folder).rmdir()
    reply = shell.terminal("pwd")
    assert (reply["output"], "was gone" in reply["note"]) == (f"{machine.workspace}/a\n", True)
    assert "note" not in shell.terminal("pwd")


@pytest.mark.parametrize("name", [AWKWARD, "-", "~", "ends in a line\n"], ids=repr)
def test_workdir_is_any_name_and_lasts_for_one_command(shell, machine, name):
    (machine.workspace / name).mkdir()
    machine.hand_over()
    for workdir in (name, machine.workspace / name):
        assert say(shell, "pwd", workdir=workdir) == f"{machine.workspace / name}\n"
    assert say(shell, f"pwd; cd ./{shlex.quote(name)}") == f"{machine.workspace}\n"
    assert say(shell, "pwd") == f"{machine.workspace / name}\n"
    assert not list(machine.workspace.rglob("planted"))


def test_mistakes_are_named_and_run_nothing(shell, machine):
    for options, problem in [
        ({"workdir": "missing"}, '"missing" is not a folder'),
        ({"workdir": "missing", "background": True}, '"missing" is not a folder'),
        ({"workdir": "a\0"}, "NUL"),
        ({"timeout": 601}, "terminal.max_timeout_seconds"),
        ({"timeout": 0}, "timeout"),
        ({"notify_on_complete": True}, "need background"),
        ({"background": True, "watch_patterns": [""]}, "watch pattern"),
    ]:
        with pytest.raises(ToolError, match=problem):
            shell.terminal("touch ran", **options)
    assert not (machine.workspace / "ran").exists()


def test_a_timeout_keeps_the_output_and_ends_the_whole_tree(shell):
    sleep = unique_sleep()
    tree = f"(setsid {sleep} &); (trap '' TERM; {sleep}) & {sleep} | cat & python3 -c 'print(1); import time; time.sleep(99)'"
    reply = shell.terminal(f"export LATE=1; echo so far; {tree}", timeout=2)
    assert (reply["output"], reply["exit_code"]) == ("so far\n1\n\n[Command timed out after 2s]", 124)
    assert not is_running(sleep)
    assert say(shell, "echo $LATE") == "\n"


def test_a_command_ends_with_the_script_that_waits_for_it(shell):
    sleep = unique_sleep()
    result = shell.execute(f"kept = 1\nfrom hermes_tools import terminal\nterminal({sleep!r})", timeout=0.5)
    assert result.status == "timeout"
    assert eventually(lambda: not is_running(sleep))
    assert value_of(shell.execute("kept")) == 1


def test_what_a_command_leaves_running_holds_nothing_up(shell):
    sleep, started = unique_sleep(), time.monotonic()
    assert say(shell, f"{sleep} & echo left") == "left\n"
    assert time.monotonic() - started < 20
    assert eventually(lambda: is_running(sleep))
    shell.close()
    assert not is_running(sleep)


def test_a_terminal_is_given_if_it_is_asked_for(shell):
    probe = "[ -t 0 ] && [ -t 1 ] && echo terminal >/dev/tty || echo none"
    assert (say(shell, probe, pty=True), say(shell, probe)) == ("terminal\n", "none\n")


@pytest.mark.parametrize("pty", [False, True])
def test_the_streams_can_be_opened_by_name(shell, pty):
    assert (
        say(shell, "echo a >/dev/stderr; cat <(echo b) >/dev/stdout; echo c | cat /dev/stdin", pty=pty) == "a\nb\nc\n"
    )


def test_a_command_cannot_kill_the_sessions_interpreter_by_mistake(shell):
    interpreter = value_of(shell.execute("import os\nkept = os.getpid()\nkept"))
    assert "not permitted" in shell.terminal(f"kill -9 {interpreter}")["output"]
    result = shell.execute("kept")
    assert (result.value, result.stderr) == (interpreter, "")


def test_a_long_command_and_long_output_arrive_whole(shell):
    assert say(shell, "wc -c <<'E'\n" + "a line\n" * 100_000 + "E") == "700000\n"
    assert say(shell, "seq 1000000") == "".join(f"{n}\n" for n in range(1, 1000001))


def test_output_past_a_message_keeps_its_head_and_tail(machine):
    with machine.sandbox(tools=["terminal"], profile=machine.profile("[limits]\nmessage_mb = 1")) as box:
        for middle in ("seq 1000000", "head -c 3000000 /dev/zero"):
            reply = box.terminal(f"echo head; {middle}; echo tail")
            assert reply["output"].startswith("head\n") and reply["output"].endswith("tail\n")
            assert reply["truncated"] > 2_000_000 and "message_mb" in reply["output"]


def test_only_the_variables_that_the_profile_names_arrive(machine):
    probe = "env; cat /proc/*/environ 2>/dev/null; true"
    assert "hunter2" in machine.run(["bash", "-c", probe], errors="replace").stdout
    with machine.sandbox(tools=["terminal"]) as box:
        assert "hunter2" not in say(box, probe)
    with machine.sandbox(tools=["terminal"], setenv=["HOST_SECRET"]) as box:
        assert say(box, "echo $HOST_SECRET") == "hunter2\n"


def test_a_profile_that_forbids_programs_forbids_commands(machine):
    profile = machine.profile("[process]\nprograms = false")
    with machine.sandbox(tools=["terminal"], profile=profile) as box, pytest.raises(ToolError, match="programs"):
        box.terminal("echo")


def test_it_is_not_there_unless_it_is_granted(machine):
    with machine.sandbox(tools=["terminal"]) as box, box.session() as session:
        with pytest.raises(ToolDenied, match="Allowed: terminal"):
            session.process("list")
        session.narrow([])
        with pytest.raises(ToolDenied, match="not a tool"):
            session.terminal("true")
