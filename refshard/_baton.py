"""Runs functions in lock step, on threads that pass a baton so that exactly one runs at a time.

In a *round*, each worker in turn runs until it pauses or returns. The baton then comes back to
the caller, who knows the state of every worker without waiting on a clock.
"""

from __future__ import annotations

import contextvars
import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from refshard._errors import ShardingError


class _Cancelled(BaseException):
    """Unwinds a worker whose run has failed elsewhere."""


@dataclass(frozen=True)
class Returned:
    value: Any


class Relay:
    """``work(k)`` for each k below ``count``. On exit from its ``with``, no thread is left."""

    def __init__(self, count: int, work: Callable[[int], Any], name: Callable[[int], str]) -> None:
        self._work, self._name = work, name
        self._context = contextvars.copy_context()
        self._states: list[Any] = [None] * count
        self._paused: dict[int, SimpleQueue[None]] = {}
        self._threads: list[tuple[threading.Thread, SimpleQueue[None]]] = []
        self._finish: SimpleQueue[tuple[int, BaseException] | None] = SimpleQueue()
        self._running: int | None = None  # the thread that is in `work`, if any
        self._cancelled = False

    def round(self) -> list[Any]:
        """What each worker paused with, or its `Returned`. Raises what a worker raised.

        Call it again only if every worker paused.
        """
        self._pass_to(0)
        if failure := self._finish.get():
            worker, error = failure
            error.add_note(f"raised on {self._name(worker)}")
            raise error
        return self._states

    def pause(self, worker: int, state: Any) -> None:
        """Ends this worker's turn, and returns when its next one begins."""
        if not self._cancelled:
            self._running = None
            self._states[worker] = state
            gate = self._paused[worker]
            self._pass_to(worker + 1)
            gate.get()
        if self._cancelled:
            raise _Cancelled
        self._running = threading.get_ident()

    def _pass_to(self, worker: int) -> None:
        if worker == len(self._states):
            self._finish.put(None)
        elif worker in self._paused:
            self._paused[worker].put(None)
        else:
            gate: SimpleQueue[None] = SimpleQueue()
            thread = threading.Thread(None, self._serve, "refshard", (worker, gate), daemon=True)
            self._threads.append((thread, gate))
            try:
                thread.start()
            except RuntimeError as error:
                raise ShardingError(
                    "LIMIT-3",
                    f"the system refused a thread for {self._name(worker)}; "
                    "raise its limit on threads, or use fewer devices",
                ) from error

    def _serve(self, worker: int, gate: SimpleQueue[None]) -> None:
        try:
            # A thread that is free again serves the next worker, if that one has not begun.
            while not self._cancelled:
                self._paused[worker] = gate
                self._running = threading.get_ident()
                try:
                    value = self._context.copy().run(self._work, worker)
                finally:
                    self._running = None
                self._states[worker] = Returned(value)
                if worker + 1 in self._paused or worker + 1 == len(self._states):
                    self._pass_to(worker + 1)
                    return
                worker += 1
        except BaseException as error:
            self._finish.put((worker, error))

    def __enter__(self) -> Relay:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cancelled = True
        if (running := self._running) is not None:  # the caller was interrupted, as by Ctrl-C
            with suppress(AttributeError):  # only CPython can do this
                interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
                interrupt(ctypes.c_ulong(running), ctypes.py_object(_Cancelled))
        for thread, gate in self._threads:  # one at a time, so that `finally` blocks keep order
            gate.put(None)
            if thread.ident is not None:
                thread.join()
