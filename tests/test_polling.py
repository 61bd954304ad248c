"""The polling bridge, over a `run` that is a local shell."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
from harness import eventually
from toolcell.hermes._bridge import Bridge
from toolcell.remote._polling import PolledProcess
from toolcell.remote._streams import CHUNK_BYTES, BridgeError


class Place:
    def __init__(self, folder):
        self.folder, self.commands = folder, []
        (folder / "bin").mkdir()
        (folder / "bin/python3").symlink_to(sys.executable)
        (folder / "tmp").mkdir()
        self.variables = {"PATH": f"{folder}/bin:{os.defpath}", "TMPDIR": f"{folder}/tmp"}

    def run(self, command):
        assert len(command) < 100_000
        self.commands.append(command)
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(["/bin/sh", "-c", command], cwd=self.folder, env=self.variables, text=True, **streams)
        return done.stdout, done.returncode

    def leftovers(self):
        return list((self.folder / "tmp").iterdir())


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


def flaky(place, seed):
    chance = random.Random(seed)

    def run(command):
        fault = chance.choice(["refuse", "drop", "cut", "garble", "replay", None, None, None, None])
        if fault == "refuse":
            raise OSError("refused")
        output, code = place.run(command)
        if fault == "drop":
            raise OSError("reset")
        if fault == "replay":
            place.run(chance.choice(place.commands))
        middle = len(output) // 2
        return {"cut": output[:middle], "garble": output[:middle] + output[middle + 4 :]}.get(
            fault, f"Welcome!\r\n{output}logout"
        ), code

    return run


def exchange(process, data):
    def send():
        for start in range(0, len(data), CHUNK_BYTES):
            process.write(data[start : start + CHUNK_BYTES])
        process.close_input()

    sender, received = threading.Thread(target=send), {"stdout": b"", "stderr": b""}
    sender.start()
    for channel, chunk in process.output():
        received[channel] += chunk
    sender.join()
    return received["stdout"], received["stderr"], process.wait()


def is_running(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as status:
        return status.read().rpartition(") ")[2][0] != "Z"
    return False


def start_sleeper(place, **options):
    """It ignores the end of its input. Returns the ids of it and of the relay too."""
    process = PolledProcess(place.run, ["sh", "-c", "echo $$ $PPID; exec sleep 100"], **options)
    return process, [int(pid) for pid in next(process.output())[1].split()]


@pytest.mark.parametrize("seed", range(3))
def test_each_byte_arrives_once_though_calls_fail_and_repeat(place, seed):
    data, command = random.Random(seed).randbytes(500_000), "echo >>starts; cat; echo over >&2; exit 3"
    with contextlib.closing(PolledProcess(flaky(place, seed), ["sh", "-c", command])) as process:
        assert exchange(process, data) == (data, b"over\n", 3)
    assert (place.folder / "starts").read_text() == "\n"
    assert eventually(lambda: not place.leftovers())


def test_a_byte_is_not_held_back_and_silence_takes_few_calls(place):
    with contextlib.closing(PolledProcess(place.run, ["cat"])) as process:
        writer = threading.Timer(1, process.write, [b"\0"])
        writer.start()
        assert next(process.output()) == ("stdout", b"\0") and len(place.commands) <= 4
        writer.join()


def test_output_that_nobody_reads_stops_the_command(place):
    with contextlib.closing(PolledProcess(place.run, ["sh", "-c", "head -c 3000000 /dev/zero; touch done"])) as process:
        time.sleep(0.5)
        assert not (place.folder / "done").exists()
        assert exchange(process, b"") == (bytes(3_000_000), b"", 0)


def test_input_that_the_command_does_not_read_stops_the_writer(place):
    command = ["sh", "-c", "until test -e go; do sleep 0.05; done; wc -c"]
    with contextlib.closing(PolledProcess(place.run, command)) as process:
        results = []
        worker = threading.Thread(target=lambda: results.append(exchange(process, bytes(2_000_000))))
        worker.start()
        assert eventually(lambda: len(sent := [text for text in place.commands if '"send"' in text]) > len(set(sent)))
        assert len({text for text in place.commands if '"send"' in text}) < 22
        (place.folder / "go").touch()
        worker.join()
    assert results == [(b"2000000\n", b"", 0)]


def test_closing_ends_the_command_and_removes_its_private_folder(place):
    process, pids = start_sleeper(place)
    assert [folder.stat().st_mode & 0o777 for folder in place.leftovers()] == [0o700]
    process.close()
    assert not place.leftovers()
    assert eventually(lambda: not any(map(is_running, pids)))


def test_a_relay_that_nobody_polls_ends_by_itself(place):
    process, pids = start_sleeper(place, patience=1)
    assert eventually(lambda: not place.leftovers() and not any(map(is_running, pids)))
    with pytest.raises(BridgeError, match="stopped or replaced"):
        process.write(b"late")


def test_a_relay_that_was_killed_is_reported_at_once(place):
    process, pids = start_sleeper(place)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(BridgeError, match="stopped or replaced"):
        process.write(b"late")
    assert not place.leftovers()


def test_a_failure_to_start_names_its_cause(place):
    with pytest.raises(BridgeError, match="absent is not installed"):
        PolledProcess(place.run, ["absent"])
    with pytest.raises(BridgeError, match=r"not answered for 0\.2 s: over quota"):
        PolledProcess(lambda _: ("over\nquota", 1), ["sh"], retry_seconds=0.2)
    place.variables["PATH"] = str(place.folder)
    with pytest.raises(BridgeError, match="has no python3"):
        PolledProcess(place.run, ["sh"])
    assert not place.leftovers()


def test_a_bridge_gives_another_process_the_streams(place):
    data = random.Random(0).randbytes(200_000)
    with contextlib.closing(Bridge(place.run)) as bridge:
        assert os.stat(bridge.command[-1]).st_mode & 0o777 == 0o700
        command = [*bridge.command, "sh", "-c", "cat; echo over >&2; exit 3"]
        done = subprocess.run(command, input=data, capture_output=True)
        assert (done.stdout, done.stderr, done.returncode) == (data, b"over\n", 3) and not place.leftovers()
        failed = subprocess.run([*bridge.command, "absent"], input=b"", capture_output=True)
        assert failed.returncode == 1 and failed.stderr.endswith(b"absent is not installed there\n")
    late = subprocess.run(command, input=b"", capture_output=True)
    assert (late.returncode, late.stderr) == (1, b"Hermes has released the environment\n")
