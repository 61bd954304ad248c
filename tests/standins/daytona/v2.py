import base64
import os
import selectors
import signal
from types import SimpleNamespace

from _standin import Machine, fails, record


class DaytonaConnectionError(Exception):
    pass


class Resources:
    def __init__(self, *args, **kwargs):
        record("daytona.v2.Resources", *args, **kwargs)


class ImageBuilder:
    @staticmethod
    def from_registry(*args, **kwargs):
        record("daytona.v2.ImageBuilder.from_registry", *args, **kwargs)
        return ImageBuilder()


class Client:
    def create(self, *args, **kwargs):
        record("daytona.v2._sync.daytona.Daytona.create", self, *args, **kwargs)
        return Sandbox()

    def create_from_build(self, *args, **kwargs):
        record("daytona.v2._sync.daytona.Daytona.create_from_build", self, *args, **kwargs)
        return Sandbox()


class Sandbox:
    def __init__(self):
        self.id, self._machine = "sb-standin", Machine()
        self.process = ProcessService(self._machine)

    def wait(self, *args, **kwargs):
        record("daytona.v2.Sandbox.wait", self, *args, **kwargs)
        if fails("start"):
            raise RuntimeError("The image was not found.\nSee the build's log.")
        return self

    def reset_idle_timer(self):
        record("daytona.v2.Sandbox.reset_idle_timer", self)

    def delete(self, *args, **kwargs):
        record("daytona.v2.Sandbox.delete", self, *args, **kwargs)
        self._machine.destroy()
        if fails("delete"):
            raise DaytonaConnectionError("The service is unavailable.")


class ProcessService:
    def __init__(self, machine):
        self._machine = machine

    def start(self, *args, **kwargs):
        record("daytona.v2.ProcessService.start", self, *args, **kwargs)
        return ProcessHandle(self._machine.start(kwargs["argv"], has_input=kwargs.get("stdin") == "open"))


class ProcessHandle:
    def __init__(self, process):
        self._process, self._pipes = process, selectors.DefaultSelector()
        self._pipes.register(process.stdout, selectors.EVENT_READ, "stdout")
        self._pipes.register(process.stderr, selectors.EVENT_READ, "stderr")
        self._frames = []

    def write_stdin(self, data, /):
        record("daytona.v2.ProcessHandle.write_stdin", self, data)
        if fails("write"):
            raise DaytonaConnectionError("The connection was reset.")
        self._process.stdin.write(data)
        self._process.stdin.flush()

    def close_stdin(self):
        record("daytona.v2.ProcessHandle.close_stdin", self)
        self._process.stdin.close()

    def stream_logs(self, **kwargs):
        """Replays the log from after `cursor`, and then follows it."""
        record("daytona.v2.ProcessHandle.stream_logs", self, **kwargs)
        at = int(kwargs.get("cursor") or 0)
        if fails("evict"):
            yield SimpleNamespace(type="warning", message="evicted", cursor="1", first_available_cursor="1")
        while at < len(self._frames) or self._read_more():
            (channel, data), at = self._frames[at], at + 1
            is_exact = kwargs.get("encoding") == "base64"
            text = base64.b64encode(data).decode() if is_exact else data.decode(errors="replace")
            yield SimpleNamespace(type="log", cursor=str(at), frame=SimpleNamespace(channel=channel, data=text))
            if fails("cut"):
                raise DaytonaConnectionError("The stream was cut short.")
        yield SimpleNamespace(type="state", cursor=str(at), result=self._result())
        yield SimpleNamespace(type="eof", cursor=str(at))

    def wait(self, **kwargs):
        record("daytona.v2.ProcessHandle.wait", self, **kwargs)
        return self._result()

    def _result(self):
        code = self._process.wait()
        if code < 0:
            return SimpleNamespace(exit_code=None, signal=signal.Signals(-code).name.removeprefix("SIG"))
        return SimpleNamespace(exit_code=code, signal=None)

    def _read_more(self):
        while self._pipes.get_map():
            key, _ = self._pipes.select()[0]
            if data := os.read(key.fd, 1 << 16):
                self._frames.append((key.data, data))
                return True
            self._pipes.unregister(key.fileobj)
        return False
