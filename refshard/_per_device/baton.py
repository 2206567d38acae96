"""Runs functions in lock step, on threads that pass a baton so that exactly one runs at a time.

In a *round*, each worker in turn runs until it pauses or returns. The baton then comes back to
the caller, who knows the state of every worker without waiting on a clock.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from refshard._core.errors import ShardingError


class _Cancelled(BaseException):
    """Unwinds a worker whose run has failed elsewhere."""


@dataclass(frozen=True)
class Returned:
    value: Any


class Relay:
    """Runs ``work(k)`` for each worker k below ``count``. Use it in a ``with``.

    On exit no thread is left, except after Ctrl-C: Python cannot stop the thread that was running,
    so that one goes on until it pauses or returns.
    """

    def __init__(self, count: int, work: Callable[[int], Any], name: Callable[[int], str]) -> None:
        self._work, self._name = work, name
        self._context = contextvars.copy_context()
        self._states: list[Any] = [None] * count
        self._threads: list[threading.Thread] = []
        # A worker waits at its gate for the baton, and the caller at the finish.
        self._gates: list[SimpleQueue[None]] = [SimpleQueue() for _ in range(count)]
        self._finish: SimpleQueue[BaseException | None] = SimpleQueue()
        self._holder: int | None = None  # the worker that has the baton
        self._cancelled = False

    def round(self) -> list[Any]:
        """What each worker paused with, or its `Returned`. Raises what a worker raised.

        Call it again only if every worker paused.
        """
        self._pass_to(0)
        error = self._wait()
        self._holder = None
        if error is not None:
            raise error
        return self._states

    def _wait(self) -> BaseException | None:
        # Waking decides nothing. It lets Python act on a Ctrl-C that came just before the wait.
        while True:
            with suppress(Empty):
                return self._finish.get(timeout=0.2)

    def pause(self, worker: int, state: Any) -> None:
        """Ends this worker's turn, and returns when its next one begins."""
        if not self._cancelled:
            self._states[worker] = state
            self._pass_to(worker + 1)
            self._gates[worker].get()
        if self._cancelled:
            raise _Cancelled

    def _pass_to(self, worker: int) -> None:
        self._holder = worker
        if worker == len(self._states):
            self._finish.put(None)
        elif worker < len(self._threads):
            self._gates[worker].put(None)
        else:
            self._start(worker)

    def _start(self, worker: int) -> None:
        thread = threading.Thread(target=self._serve, args=(worker,), daemon=True)
        self._threads.append(thread)
        try:
            thread.start()
        except RuntimeError as error:
            raise ShardingError(
                "LIMIT-3",
                f"the system refused a thread for {self._name(worker)}; "
                "raise its limit on threads, or use fewer devices",
            ) from error

    def _serve(self, worker: int) -> None:
        try:
            if not self._cancelled:
                self._states[worker] = Returned(self._context.copy().run(self._work, worker))
            if not self._cancelled:
                self._pass_to(worker + 1)
        except BaseException as error:
            if not self._cancelled:
                error.add_note(f"raised on {self._name(worker)}")
                self._finish.put(error)

    def __enter__(self) -> Relay:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cancelled = True
        # One at a time, so that the workers' `finally` blocks run in order.
        for worker, thread in enumerate(self._threads):
            self._gates[worker].put(None)
            if worker != self._holder and thread.is_alive():
                thread.join()
        # These lead back to the caller, and a cycle would keep its blocks until Python collects it.
        del self._work, self._name
