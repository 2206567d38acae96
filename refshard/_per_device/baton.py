"""Runs functions in lock step, on threads that pass a baton so that exactly one runs at a time.

In a *round*, each worker in turn runs until it pauses or returns. The baton then comes back to
the caller, who knows the state of every worker without waiting on a clock.
"""

from __future__ import annotations

import _thread
import contextvars
import ctypes
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from refshard._core.errors import ShardingError


class _Cancelled(BaseException):
    """Unwinds a worker whose run has failed elsewhere."""


@dataclass(frozen=True)
class Returned:
    value: Any


class _Thread(NamedTuple):
    gate: SimpleQueue[None]  # the baton comes back through it
    ended: SimpleQueue[None]


class Relay:
    """``work(k)`` for each k below ``count``. On exit from its ``with``, no thread is left."""

    def __init__(self, count: int, work: Callable[[int], Any], name: Callable[[int], str]) -> None:
        self._work, self._name = work, name
        self._context = contextvars.copy_context()
        self._states: list[Any] = [None] * count
        self._gates: dict[int, SimpleQueue[None]] = {}
        self._threads: list[_Thread] = []
        self._finish: SimpleQueue[tuple[int, BaseException] | None] = SimpleQueue()
        self._running: int | None = None  # the thread that is in `work`, if any
        self._cancelled = False

    def round(self) -> list[Any]:
        """What each worker paused with, or its `Returned`. Raises what a worker raised.

        Call it again only if every worker paused.
        """
        self._pass_to(0)
        if failure := self._wait():
            worker, error = failure
            error.add_note(f"raised on {self._name(worker)}")
            raise error
        return self._states

    def _wait(self) -> tuple[int, BaseException] | None:
        # Waking decides nothing. It lets Python act on a Ctrl-C that came just before the wait.
        while True:
            with suppress(Empty):
                return self._finish.get(timeout=0.2)

    def pause(self, worker: int, state: Any) -> None:
        """Ends this worker's turn, and returns when its next one begins."""
        if not self._cancelled:
            self._running = None
            self._states[worker] = state
            gate = self._gates[worker]
            self._pass_to(worker + 1)
            gate.get()
        if self._cancelled:
            raise _Cancelled
        self._running = threading.get_ident()

    def _pass_to(self, worker: int) -> None:
        if worker == len(self._states):
            self._finish.put(None)
        elif worker in self._gates:
            self._gates[worker].put(None)
        else:
            self._start(worker)

    def _start(self, worker: int) -> None:
        # `threading.Thread` waits for each thread to report in, which slows a small call by 25%.
        thread = _Thread(SimpleQueue(), SimpleQueue())
        try:
            self._threads.append(thread)
            _thread.start_new_thread(self._serve, (worker, thread))
        except BaseException as error:
            thread.ended.put(None)
            if not isinstance(error, RuntimeError):
                raise
            raise ShardingError(
                "LIMIT-3",
                f"the system refused a thread for {self._name(worker)}; "
                "raise its limit on threads, or use fewer devices",
            ) from error

    def _serve(self, worker: int, thread: _Thread) -> None:
        try:
            sys.settrace(threading.gettrace())  # as `threading` does, for debuggers and coverage
            sys.setprofile(threading.getprofile())
            # A thread that is free again serves the next worker, if that one has not begun.
            while not self._cancelled:
                self._gates[worker] = thread.gate
                self._running = threading.get_ident()
                try:
                    value = self._context.copy().run(self._work, worker)
                finally:
                    self._running = None
                self._states[worker] = Returned(value)
                if worker + 1 in self._gates or worker + 1 == len(self._states):
                    self._pass_to(worker + 1)
                    return
                worker += 1
        except BaseException as error:
            self._finish.put((worker, error))
        finally:
            if sys.version_info < (3, 13):  # `current_thread`, as in logging, leaves a stand-in
                vars(threading)["_active"].pop(threading.get_ident(), None)
            thread.ended.put(None)

    def __enter__(self) -> Relay:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cancelled = True
        if (running := self._running) is not None:  # the caller was interrupted, as by Ctrl-C
            with suppress(AttributeError):  # only CPython can do this
                interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
                interrupt(ctypes.c_ulong(running), ctypes.py_object(_Cancelled))
        for thread in self._threads:  # one at a time, so that `finally` blocks keep their order
            thread.gate.put(None)
            thread.ended.get()
