"""Forking the processes of a group from one worker, which spares each its framework's import."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import IO, BinaryIO, NoReturn


class Turns:
    """Lets forked processes write whole lines to one pipe. One that dies gives up its turn."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def share(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (open for the life of the process)

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        if self._file is not None:
            fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            if self._file is not None:
                fcntl.lockf(self._file, fcntl.LOCK_UN)


def _end_like_first_child(ranks: dict[int, int]) -> NoReturn:
    """The runner sees one worker, so that worker must end as the first of its ranks does."""
    signal.signal(signal.SIGTERM, lambda *_: os.kill(min(ranks), signal.SIGKILL))
    child, status = os.wait()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    code = os.waitstatus_to_exitcode(status)
    os.write(2, f"process {ranks.get(child)} ended\n".encode())
    for other in ranks.keys() - {child}:
        os.kill(other, signal.SIGKILL)
        os.waitpid(other, 0)
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(abs(code))


def fork_ranks(ranks: Sequence[int], requests: BinaryIO) -> tuple[int, BinaryIO]:
    """Returns in a child for each rank, with that rank and its own copy of the requests.

    The parent never returns: it repeats each request to every child.
    """
    children: dict[int, int] = {}
    pipes: list[BinaryIO] = []
    for rank in ranks:
        reading, writing = os.pipe()
        pipes.append(os.fdopen(writing, "wb"))
        child = os.fork()
        if child == 0:
            for pipe in (*pipes, requests):
                pipe.close()
            return rank, os.fdopen(reading, "rb")
        os.close(reading)
        children[child] = rank

    def repeat() -> None:
        with contextlib.suppress(BrokenPipeError):
            for line in requests:
                for pipe in pipes:
                    pipe.write(line)
                    pipe.flush()
            for pipe in pipes:
                pipe.close()

    threading.Thread(target=repeat, daemon=True).start()
    _end_like_first_child(children)
