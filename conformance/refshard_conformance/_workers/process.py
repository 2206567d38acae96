"""One worker process: lines in and out without blocking, and an end that leaves nothing behind."""

from __future__ import annotations

import contextlib
import os
import re
import selectors
import signal
import subprocess
from collections.abc import Collection, Sequence

from refshard_backends._protocol.wire import MAX_MESSAGE
from refshard_conformance._case.errors import SetupError
from refshard_conformance._judge.incidents import Died, Incident, TooLarge

LOG_SHOWN = 4000  # characters of its output that go with a failure
_ABORT_SHOWN = 12000  # the same from a fatal line on, which leaves room for a native stack
_LOG_KEPT = 2**16
_FATAL = re.compile(
    r"(Check failed|Assertion|terminate called|LLVM ERROR|"
    r"Invalid binary instruction|Fatal Python error).*"
)
_DIED = re.compile(rb'\{"died": (-\d+)\}')
_TOO_LARGE = TooLarge(f"a message is past the protocol's limit of {MAX_MESSAGE >> 20} MiB")


class WorkerLost(Exception):
    """The worker gave no usable reply, and cannot be asked again."""

    def __init__(self, incident: Incident) -> None:
        super().__init__(incident.account)
        self.incident = incident


class WorkerReplaced(WorkerLost):
    """The worker died, but was forked from a process that will fork another."""


class WorkerProcess:
    """A child in a process group of its own, so that Ctrl-C reaches the runner alone."""

    def __init__(self, command: Sequence[str]) -> None:
        pipe = subprocess.PIPE
        try:
            self._child = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, start_new_session=True
            )
        except OSError as error:
            raise SetupError(f"cannot run {command[0]}: {error.strerror}") from None
        self._pipes = [
            each for each in (self._child.stdin, self._child.stdout, self._child.stderr) if each
        ]
        self._input, self._output, self._errors = (each.fileno() for each in self._pipes)
        for each in self._pipes:
            os.set_blocking(each.fileno(), False)
        self._log = b""
        self._unsent = memoryview(b"")
        self._unread = bytearray()
        self._closed = False

    @property
    def log(self) -> str:
        """The end of what the worker has printed since the last request."""
        return self._log.decode(errors="replace")

    def send(self, line: bytes, selector: selectors.BaseSelector) -> None:
        """Begins a request. What does not fit the pipe now goes out during `receive`."""
        if len(line) > MAX_MESSAGE:
            raise WorkerLost(_TOO_LARGE)
        self._log, self._unsent = b"", memoryview(line)
        self._write()
        selector.register(self._output, selectors.EVENT_READ)
        selector.register(self._errors, selectors.EVENT_READ)
        if self._unsent:
            selector.register(self._input, selectors.EVENT_WRITE)

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._input, self._unsent) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._unsent = memoryview(b"")

    def _read_log(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            chunk = os.read(self._errors, _LOG_KEPT)
            self._log = (self._log + chunk)[-_LOG_KEPT:]
            return bool(chunk)
        return False

    def receive(self, ready: Collection[int], selector: selectors.BaseSelector) -> list[bytes]:
        """Serves the pipes that are ``ready``, and returns any lines that are now complete.

        Standard error is drained too, so that a flood cannot block the worker.
        """
        if self._errors in ready and not self._read_log():
            selector.unregister(self._errors)
        if self._input in ready:
            self._write()
            if not self._unsent:
                selector.unregister(self._input)
        if self._output not in ready:
            if not ready and self._child.poll() is not None:
                raise self._crash()  # its own children may still hold the pipe open
            return []
        chunk = os.read(self._output, 2**20)
        if not chunk:
            raise self._crash()
        self._unread += chunk
        if len(self._unread) > MAX_MESSAGE:
            raise WorkerLost(_TOO_LARGE)
        if b"\n" not in chunk:
            return []
        *lines, self._unread = self._unread.split(b"\n")
        if died := _DIED.fullmatch(lines[-1]):
            raise WorkerReplaced(self._death(int(died[1])))
        return list(map(bytes, lines))

    def _crash(self) -> WorkerLost:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(2)
        self.kill()
        return WorkerLost(self._death(self._child.wait()))

    def _death(self, status: int) -> Died:
        for _ in range(4):
            self._read_log()
        how = f"exit status {status}"
        with contextlib.suppress(ValueError):
            how = signal.Signals(-status).name
        found = _FATAL.search(self.log)
        line = found[0] if found else ""
        account = f"the worker died ({how})" + (f": {line[:300]}" if line else "")
        log = self.log[-LOG_SHOWN:]
        if found:  # its line begins with the source file that aborted
            start = min(self.log.rfind("\n", 0, found.start()) + 1, len(self.log) - len(log))
            log = self.log[start:][:_ABORT_SHOWN]
        return Died(account, log, how=how, fatal_line=line)

    def kill(self) -> None:
        """Ends the whole process group. Any thread may call this."""
        if not self._closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def terminate(self) -> None:
        """Gives a worker a moment to end its own children, which only it can wait for."""
        self._child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(2)

    def close(self) -> None:
        self.kill()
        self._closed = True
        self._child.wait()
        for each in self._pipes:
            each.close()
