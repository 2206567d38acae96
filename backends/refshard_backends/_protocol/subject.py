"""What a worker implements so that `refshard check` can examine a program of its framework.

A *subject* is a function with its inputs, which the worker can run in several *ways*: sharded or on
one device, as written or in float64, and with its inputs nudged. The worker only runs it. The suite
asks for the ways that it needs, and its judge compares them (`_judge/subjects.py`).

`Subject.outline` and `Subject.run` give a verdict. The other methods explain a failure, and each
may be left out. They name further subjects, such as one step alone, by a *key*: any JSON data that
`Subject.variant` understands, also in a fresh worker after an abort.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from refshard_backends._protocol.backend import Shard
from refshard_backends._protocol.question import Buffer, Mesh, Question, Sharding

Key = Any
Side = Literal["sharded", "plain", "reference"]


class CannotCheck(Exception):
    """Nothing can be decided, through no fault of the backend. The message is for the user."""


@dataclass(frozen=True)
class Way:
    """How to run a subject. The sides "plain" and "reference" run on one device.

    ``wide`` asks for float64 throughout. With a ``nudge``, every input goes through `nudged`. That
    of a wide run is ``coarse`` if each input and constant moves by roundings of its own dtype.
    """

    side: Side
    wide: bool = False
    nudge: int = 0
    coarse: bool = False


@dataclass(frozen=True)
class Outline:
    """What is known of a subject before it runs. Every process of a group must say the same."""

    epsilon: float = 2.0**-23  # of the coarsest floating dtype that it computes in
    is_split: bool = True  # whether the sharded side divides anything among devices
    has_reference: bool = False
    notes: tuple[str, ...] = ()  # what the user should know that a verdict does not cover
    smaller: tuple[Key, ...] = ()  # simpler subjects to try in its place, the simplest first


@dataclass(frozen=True)
class Held:
    """One output of a run, and the shards of it that this process holds.

    With a ``mesh`` and a ``sharding``, the model says which block each device must hold. Without,
    each shard is held to the ``index`` that it claims. ``unchecked`` says why the value cannot be
    compared, if it cannot, as with random numbers that depend on the sharding.
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    shards: Sequence[Shard]
    mesh: Mesh | None = None
    sharding: Sharding | None = None
    unchecked: str = ""

    @classmethod
    def whole(cls, path: str, array: NDArray[Any]) -> Held:
        """An output that lies on one device."""
        shard = Shard(0, Buffer.of(array), tuple((0, extent) for extent in array.shape))
        return cls(path, array.shape, array.dtype.name, [shard])


@dataclass(frozen=True)
class Suspect:
    """A step that may be the first to go wrong, and where the user wrote it.

    ``operands`` and ``results`` give types and shardings, for a person to read. ``alone`` is the
    step as a subject of its own, and ``with_neighbours`` is tried if that does not fail. Unless
    the step can be a case, it is matched with known failures by its ``features``. ``remedies`` are
    the whole subject with one change each, by the advice that describes the change. ``excuse`` says
    why nothing promises the step's result, and ``slip`` what the program itself does wrong there.
    """

    op: str
    file: str | None = None
    line: int | None = None
    within: str = ""  # such as "the gradient, in iteration 2 of a scan"
    operands: tuple[str, ...] = ()
    results: tuple[str, ...] = ()
    alone: Key = None
    with_neighbours: Key = None
    features: tuple[str, ...] = ()
    remedies: Mapping[str, Key] = field(default_factory=dict)
    excuse: str = ""
    slip: str = ""


class Subject(abc.ABC):
    """A function and its inputs, in a worker. In a group, every process gets every call.

    Any method may raise `CannotCheck`. `run` raises `Rejected` if the framework refuses on purpose.
    Another exception, or an abort, is a finding if only the sharded side has it.
    """

    @abc.abstractmethod
    def outline(self) -> Outline:
        """Raises `CannotCheck`, before it allocates, if the subject is too large."""

    @abc.abstractmethod
    def run(self, way: Way) -> Sequence[Held]:
        """Every output, in the same order whatever the way. The inputs must survive the run."""

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """It is entered around every call of a method, of the subject's variants too."""
        return contextlib.nullcontext()

    def suspects(self, wide: bool) -> Sequence[Suspect]:
        """The steps whose operands are the same on both sides and whose results are not."""
        return ()

    def count_steps(self) -> int:
        return 0

    def step(self, number: int) -> Suspect:
        """A step, in the order of execution.

        Where `suspects` finds nothing, as after an abort, the suite looks for the first number
        whose variant ``["until", number]`` fails: the subject cut off after that step.
        """
        raise NotImplementedError

    def variant(self, key: Key) -> Subject:
        raise NotImplementedError

    def question(self) -> Question | None:
        """The subject in the model's ops, if the model has them."""
        return None

    def script(self) -> str | None:
        """A standalone script that runs both sides, and fails if they differ."""
        return None


@dataclass(frozen=True)
class Refused(Subject):
    """In the place of a subject that could not be made, so that the report can say ``why``."""

    why: str

    def outline(self) -> Outline:
        raise CannotCheck(self.why)

    def run(self, way: Way) -> Sequence[Held]:
        raise CannotCheck(self.why)


def nudge_size(way: Way, epsilon: float) -> float:
    """The largest share of a value by which a nudge moves it."""
    return 2.0**-44 if way.wide and not way.coarse else min(4 * epsilon, 2.0**-4)


def nudged(array: NDArray[Any], way: Way, epsilon: float) -> NDArray[Any]:
    """An input moved by a few roundings, to learn which outputs rounding decides.

    The factor depends on the value alone, so equal elements stay equal and zeros stay zero.
    """
    if not way.nudge or not any(word in array.dtype.name for word in ("float", "complex")):
        return array
    size = nudge_size(way, epsilon)
    with np.errstate(all="ignore"):
        exact = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
        mantissa = np.frexp(np.abs(exact))[0]
        moved = exact * (1 + size * np.sin((mantissa + 1) * 1e6 * way.nudge))
        moved = moved.astype(array.dtype)
        return np.asarray(np.where(np.isfinite(moved), moved, array))
