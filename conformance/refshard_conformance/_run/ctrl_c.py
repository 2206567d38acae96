"""Holding Ctrl-C back while workers run, so that however often it comes it skips no clean-up."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]


@contextmanager
def noting_ctrl_c() -> Iterator[list[int]]:
    """Inside, a signal whose handler raises `KeyboardInterrupt` is only added to the list."""
    noted: list[int] = []

    def note(handler: _Handler, number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except KeyboardInterrupt:
            noted.append(number)

    with ExitStack() as restoring:
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            for number in signal.valid_signals():
                if callable(handler := signal.getsignal(number)):
                    restoring.callback(signal.signal, number, handler)
                    signal.signal(number, partial(note, handler))
        yield noted
