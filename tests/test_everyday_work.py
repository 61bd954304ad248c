"""Real programs in a confined terminal."""

import io
import os
import shutil
import subprocess
import zipfile

import pytest
import trustme
from harness import TIERS, Setup, Site, output_of, value_of

pytestmark = [pytest.mark.rig, pytest.mark.parametrize("setup", [Setup(tier) for tier in TIERS], ids=str)]


def wheel():
    files = {
        "greeting.py": "TEXT = 'installed'",
        "greeting-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n",
        "greeting-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "greeting-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue()


def git(folder, *arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@a.invalid", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("made_by", ["the host", "a command"])
def test_git(machine, made_by):
    if made_by == "the host":
        git(machine.workspace, "init")
    with machine.sandbox(tools=["terminal"], workspace=machine.workspace) as box, box.session() as shell:
        if made_by == "a command":
            output_of(shell.terminal("git init"))
        for command, said in [
            ("echo 1 > é.txt; git status --short", "??"),
            ("git add . && git commit -m first", "1 file changed"),
            ("echo 2 > é.txt; git diff", "+2"),
            ("git switch -c next && git commit -am second && git log --oneline", "first"),
            ("echo 3 > é.txt; git stash && git stash pop", "modified"),
        ]:
            assert said in output_of(shell.terminal(command))
        assert "second" in output_of(shell.terminal("git log", pty=True))
    assert git(machine.workspace, "log", "--format=%s") == "second\nfirst\n"


def test_a_clone_is_the_sessions_to_change(shell):
    output_of(shell.terminal("git init -q first && git -C first commit -q --allow-empty -m a"))
    clone = shell.terminal("git clone -u 'sleep 0.3; git-upload-pack' file://$PWD/first second", background=True)
    while shell.process("poll", clone["session_id"])["status"] == "running":
        shell.terminal("true")
    for command in (
        "cd second; git branch -m other",
        "git remote add a b",
        "git worktree add ../third",
        "git worktree remove ../third",
    ):
        output_of(shell.terminal(command))


def test_make_and_gcc(shell, machine):
    (machine.workspace / "a.c").write_text('#include <stdio.h>\nint main(void) { puts("built"); }')
    (machine.workspace / "Makefile").write_text("run: a\n\t./a\na: a.o\n")
    assert output_of(shell.terminal("make -s -j2 CC=gcc")) == "built\n"


def test_pytest(shell, machine):
    (machine.workspace / "test_a.py").write_text("def test(tmp_path, capfd):\n    (tmp_path / 'a').write_text('a')")
    assert "1 passed" in output_of(shell.terminal("pytest -q"))


def test_node(machine):
    node = os.path.realpath(shutil.which("node"))
    (machine.workspace / "a.js").write_text(
        "require('child_process').exec('echo a', (_, said) => console.log(said.length))"
    )
    with machine.sandbox(tools=["terminal"], workspace=machine.workspace, read=node) as box:
        assert output_of(box.terminal(f"{node} a.js")) == "2\n"


def test_a_new_virtual_environment_installs_from_an_allowed_index(machine):
    name = "greeting-1-py3-none-any.whl"
    pages = {"/greeting/": f"<a href='/{name}'>{name}</a>", f"/{name}": (200, {}, wheel())}
    with (
        Site(pages) as index,
        Site(pages) as other,
        machine.sandbox(tools=["terminal"], allow_host=index.host) as box,
        box.session() as shell,
    ):
        output_of(shell.terminal("python -m venv .venv && . .venv/bin/activate"))
        refused = shell.terminal(f"pip install --index-url {other.url} greeting")
        assert refused["exit_code"] and f"--allow-host {other.host}" in refused["note"]
        output_of(shell.terminal(f"pip install --index-url {index.url} greeting"))
        assert (
            output_of(shell.terminal("python -c 'import greeting; print(greeting.TEXT)'; deactivate")) == "installed\n"
        )
        assert shell.terminal("python -c 'import greeting'")["exit_code"] == 1


def test_curl_git_and_requests_use_the_proxy_unconfigured(machine):
    git(machine.outside, "init")
    git(machine.outside, "commit", "--allow-empty", "-m", "remote")
    git(machine.outside, "update-server-info")
    stored = machine.outside / ".git"
    pages = {
        f"/{path.relative_to(stored)}": (200, {}, path.read_bytes()) for path in stored.rglob("*") if path.is_file()
    }
    authority = trustme.CA()
    authority.cert_pem.write_to_path(machine.workspace / "ca.pem")
    trust = dict.fromkeys(("CURL_CA_BUNDLE", "GIT_SSL_CAINFO"), machine.workspace / "ca.pem")
    with Site(pages) as plain, Site(pages, authority.issue_cert("127.0.0.1")) as secure:
        options = {"allow_host": [plain.host, secure.host], "setenv": trust, "workspace": machine.workspace}
        with machine.sandbox(tools=["terminal"], **options) as box, box.session() as shell:
            for site in (plain, secure):
                assert output_of(shell.terminal(f"curl -sS {site.url}/HEAD")).startswith("ref: ")
                assert (
                    output_of(
                        shell.terminal(f"git clone -q {site.url} {site.port} && git -C {site.port} log --format=%s")
                    )
                    == "remote\n"
                )
                assert value_of(box.execute(f"import requests\nrequests.get('{site.url}/HEAD').text")).startswith(
                    "ref: "
                )
                assert shell.terminal(f"curl -sS --noproxy '*' {site.url}/HEAD")["exit_code"] == 7
