"""Ending a worker whose runner is gone.

A runner that is killed, or on another machine, cannot end a worker that hangs. Nor can a thread of
that worker, while a native call holds the interpreter's lock. So a process of its own keeps watch.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import warnings
from typing import BinaryIO

_POLL_MILLISECONDS = 1000


def _exists(process: int) -> bool:
    try:
        with contextlib.suppress(PermissionError):
            os.kill(process, 0)
    except ProcessLookupError:
        return False
    return True


def _is_abandoned(parent: int, replies: int, lifeline: int) -> bool:
    """Waits until the worker loses its parent or its reader (True), or ends by itself (False)."""
    hangups = select.poll()
    hangups.register(replies, 0)
    hangups.register(lifeline, 0)
    while not (closed := dict(hangups.poll(_POLL_MILLISECONDS))) and _exists(parent):
        pass
    return lifeline not in closed


def end_with_runner(replies: BinaryIO) -> None:
    """Has this process killed, with the process group that it leads, once it is abandoned."""
    worker, parent = os.getpid(), os.getppid()
    kill = os.killpg if os.getpgrp() == worker else os.kill
    lifeline, held = os.pipe()  # the worker never closes `held`, so the pipe hangs up as it ends
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the child takes no thread's lock
        is_watchdog = os.fork() == 0
    if not is_watchdog:
        os.close(lifeline)
        return
    try:
        os.close(held)
        os.setsid()
        if _is_abandoned(parent, replies.fileno(), lifeline):
            kill(worker, signal.SIGKILL)
    finally:
        os._exit(0)
