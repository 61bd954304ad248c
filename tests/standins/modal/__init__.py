"""The part of Modal's SDK that toolcell uses, with its defaults and limits. Commands run on this machine."""

import os

from _standin import Machine, fails, record

from modal import exception

_MAX_BUFFER = 16 << 20


class App:
    @staticmethod
    def lookup(*args, **kwargs):
        record("modal.App.lookup", *args, **kwargs)
        if fails("credentials"):
            raise exception.AuthError("Token missing. Could not authenticate client.")
        return App()


class Image:
    @staticmethod
    def from_registry(*args, **kwargs):
        record("modal.Image.from_registry", *args, **kwargs)
        return Image()

    def entrypoint(self, *args, **kwargs):
        record("modal.Image.entrypoint", self, *args, **kwargs)
        return self


class Sandbox:
    def __init__(self):
        self.object_id, self._machine = "sb-standin", Machine()

    @staticmethod
    def create(*args, **kwargs):
        record("modal.Sandbox.create", *args, **kwargs)
        return Sandbox()

    def exec(self, *args, **kwargs):
        record("modal.Sandbox.exec", self, *args, **kwargs)
        if fails("start"):
            raise exception.Error("The image was not found.\nSee the build's log.")
        return _Process(self._machine.start(args), kwargs.get("text", True))

    def terminate(self, *args, **kwargs):
        record("modal.Sandbox.terminate", self, *args, **kwargs)
        self._machine.destroy()
        if fails("delete"):
            raise exception.Error("The service is unavailable.")


class _Process:
    def __init__(self, process, text):
        self._process, self.stdin = process, _Writer(process.stdin)
        self.stdout, self.stderr = _chunks(process.stdout, text), _chunks(process.stderr, text)

    def wait(self):
        record("modal.container_process.ContainerProcess.wait", self)
        code = self._process.wait()
        return code if code >= 0 else 128 - code


def _chunks(pipe, text):
    while chunk := os.read(pipe.fileno(), 1 << 16):
        yield chunk.decode() if text else chunk


class _Writer:
    """Sends nothing until it is drained."""

    def __init__(self, pipe):
        self._pipe, self._buffer, self._is_closed = pipe, b"", False

    def write(self, data):
        record("modal.io_streams.StreamWriter.write", self, data)
        if len(self._buffer) + len(data) > _MAX_BUFFER:
            raise BufferError("Buffer size exceed limit. Call drain to flush the buffer.")
        self._buffer += data

    def write_eof(self):
        record("modal.io_streams.StreamWriter.write_eof", self)
        self._is_closed = True

    def drain(self):
        record("modal.io_streams.StreamWriter.drain", self)
        if fails("write"):
            raise exception.Error("The connection was reset.")
        self._pipe.write(self._buffer)
        self._pipe.flush()
        self._buffer = b""
        if self._is_closed:
            self._pipe.close()
