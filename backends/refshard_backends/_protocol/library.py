"""What a worker implements so that `refshard hunt --library` can search its framework's functions.

A *call* is one function of the library with its operands and their shardings. Its id is the whole
call written out, so that it can be replayed with no seed. The id begins ``library:BACKEND/``, and
the rest is the backend's own to write and read. As a `Subject`, a call is judged as `check` judges
a program.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass

from refshard_backends._protocol.subject import Subject

PREFIX = "library:"


@dataclass(frozen=True)
class Catalogue:
    """The functions that a hunt draws from. ``note`` says how much of the library they are."""

    functions: tuple[str, ...]
    note: str = ""


@dataclass(frozen=True)
class LibraryCall:
    """What the suite needs to know of a call without running it.

    ``ops`` has its functions by their own names, and then its transforms. ``features`` are what
    known failures match: ``library:NAME`` for each function, and whatever may trigger a defect. A
    simpler call should have fewer. A call that is not ``screenable`` is never run in the cheap way.
    """

    id: str
    ops: tuple[str, ...]
    features: tuple[str, ...]
    screenable: bool = True


class Library(abc.ABC):
    """Any method may raise `CannotCheck`, as for a bad id. Every process must answer the same."""

    @abc.abstractmethod
    def catalogue(self) -> Catalogue: ...

    @abc.abstractmethod
    def draw(self, seed: int, number: int) -> tuple[str, str] | None:
        """A function of the catalogue and the id of a call of it, or None to skip this number.

        The first numbers should reach every function once.
        """

    @abc.abstractmethod
    def describe(self, call_id: str) -> LibraryCall: ...

    @abc.abstractmethod
    def smaller(self, call_id: str) -> list[str]:
        """The ids of simpler calls to try in its place, the boldest first."""

    @abc.abstractmethod
    def subject(self, call_id: str, screening: bool) -> Subject:
        """While ``screening`` it may cut corners, since each failure is run again without."""
