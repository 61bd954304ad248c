"""The main job, on whatever system runs this. It needs no other file here: `pytest --noconftest` runs it anywhere."""

import asyncio
import json
import os
import pathlib
import subprocess
import sys
import threading
import time
import urllib.request

import pytest
from toolcell import AsyncSandbox, Sandbox

TARGET = (pathlib.Path(__file__).parent.parent / "target").resolve()
BINARY = os.environ.setdefault("TOOLCELL_BIN", str(TARGET / "debug" / ("toolcell" + ".exe" * (os.name == "nt"))))
PLACES = {"wasm": {"runtime": "wasm"}, "native": {"runtime": "native", "isolation": "none"}}


@pytest.fixture(params=PLACES)
def place(request, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("XDG_STATE_HOME", str(TARGET / "wasm-state"))
        # So the native runtime is the one that macOS and Windows have.
        monkeypatch.setenv("TOOLCELL_SEATBELT", "false")
    return PLACES[request.param]


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "my work é").mkdir()
    return tmp_path / "my work é"


def command(name, place, *arguments):
    flags = [f"--{option}={value}" for option, value in {**place, "python": sys.executable}.items()]
    return [BINARY, name, *flags, *map(str, arguments)]


def value_of(result):
    assert result.status == "success", f"{result.error}\n{result.stderr}"
    return result.value


def test_a_script_as_notepad_saves_it(place, workspace):
    (workspace / "notes é.txt").write_bytes("un\r\ndeux 漢\r\n".encode())
    code = """import sys
from hermes_tools import read_file, search_files, write_file
write_file("sub/out.txt", sys.stdin.read())
print(read_file("notes é.txt")["total_lines"], open("notes é.txt").read().split()[-1], open("sub/out.txt").read())
print(len(search_files("deux", file_glob="*.txt")["matches"]))
sys.exit(3)
"""
    (workspace / "my script.py").write_bytes(code.replace("\n", "\r\n").encode("utf-8-sig"))
    arguments = ["--workspace", workspace, "--tools=read_file,write_file,search_files", workspace / "my script.py"]
    done = subprocess.run(command("run", place, *arguments), input="tapé".encode(), capture_output=True, check=False)
    assert (done.stdout.decode(), done.stderr, done.returncode) == ("2 漢 tapé\n1\n", b"", 3)


def test_calls_overlap(place):
    everyone = threading.Barrier(4, timeout=30)

    def meet(number: int) -> int:
        """Returns only once four callers are here."""
        everyone.wait()
        return number * 2

    code = """
import asyncio
from hermes_tools import meet
async def gathered():
    return await asyncio.gather(*map(meet.aio, range(4)))
meet.map(range(4)), asyncio.run(gathered())
"""
    with Sandbox(tools=[meet], **place) as box:
        assert value_of(box.execute(code)) == [[0, 2, 4, 6]] * 2


def test_the_async_client(place):
    async def main():
        async with AsyncSandbox(**place) as box:
            return await asyncio.gather(*(box.execute(f"'é' * {count}") for count in (1, 100_000)))

    assert [value_of(result) for result in asyncio.run(main())] == ["é", "é" * 100_000]


def test_a_session_keeps_its_variables_and_files_to_itself(place):
    with Sandbox(**place) as box, box.session() as session:
        value_of(session.execute("kept = 41\nopen('file', 'w').close()"))
        assert session.execute("1 / 0").error_kind == "exception"
        assert value_of(session.execute("import os\nkept + 1, os.listdir(), input()", stdin="a")) == [42, ["file"], "a"]
        assert value_of(session.execute("import sys\nsys.stdin.read()", stdin="b")) == "b"
        assert value_of(session.execute("sys.stdin.read()", stdin="c")) == "c"
        assert value_of(box.execute("import os\n'kept' in globals(), os.listdir()")) == [False, []]
        session.reset()
        assert "NameError" in session.execute("kept").error


@pytest.mark.parametrize("wait", ["while True: pass", "import time\ntime.sleep(60)"])
def test_the_time_limit(place, wait):
    with Sandbox(**place) as box:
        result = box.execute(f"print('begun', flush=True)\n{wait}", timeout=1)
        assert (result.status, result.output, result.duration_seconds < 20) == ("timeout", "begun\n", True)
        assert value_of(box.execute("1")) == 1


def test_the_server(place, tmp_path):
    ready_file = tmp_path / "ready.json"
    with subprocess.Popen(command("serve", place, "--port=0", "--ready-file", ready_file)) as server:
        try:
            while not ready_file.exists() and server.poll() is None:
                time.sleep(0.05)
            ready = json.loads(ready_file.read_text())
            url = f"http://127.0.0.1:{ready['port']}"
            with Sandbox(url=url, token=ready["token"]) as box:
                assert value_of(box.execute("6 * 7")) == 42
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health") as reply:
                assert reply.status == 200
        finally:
            server.terminate()


@pytest.mark.parametrize("place", ["wasm"], indirect=True)
def test_the_default_is_confined(place, tmp_path):
    (tmp_path / "secret").write_text("private")
    code = f"print(open({str(tmp_path / 'secret')!r}).read())"
    done = subprocess.run(command("run", {}, "--json", "-c", code), input=b"", capture_output=True, check=False)
    result = json.loads(done.stdout)
    assert (result["error_kind"], result["isolation"] in ("wasm", "seatbelt")) == ("exception", True)
    assert subprocess.check_output([sys.executable, "-c", code], stdin=subprocess.DEVNULL).strip() == b"private"
