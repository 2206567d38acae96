"""The cases of a run, handed to workers while later ones are still being planned."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue

from refshard_backends._protocol.library import LibraryCall
from refshard_conformance._expect.expectation import Expectation

Planned = Expectation | LibraryCall


class Backlog:
    """One thread fills it, and any number iterate over it. Each case goes to one of them."""

    def __init__(self) -> None:
        self.planned = 0
        self._waiting: SimpleQueue[tuple[int, Planned] | None] = SimpleQueue()

    def fill(self, cases: Iterable[Planned], stopped: Callable[[], bool]) -> None:
        """However this ends, no thread is left waiting for a case."""
        try:
            for number, case in enumerate(cases):
                if stopped():
                    return
                self.planned += 1
                self._waiting.put((number, case))
        finally:
            self._waiting.put(None)

    def __iter__(self) -> Iterator[tuple[int, Planned]]:
        """Cases with their places in the plan."""
        yield from iter(self._waiting.get, None)
        self._waiting.put(None)  # for the next thread
