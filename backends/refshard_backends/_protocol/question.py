"""What a backend is asked. Nothing here is resolved: no boxes, and no expected values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The dtype of this name. Only bfloat16, int4 and their like need ml_dtypes."""
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name, name))


@dataclass(frozen=True)
class Buffer:
    """An array as row-major, little-endian bytes. Types narrower than a byte take a byte each."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: ArrayLike) -> Buffer:
        given = np.asarray(array)
        if given.dtype.byteorder == ">":
            given = given.astype(given.dtype.newbyteorder("<"))
        return cls(given.dtype.name, given.shape, given.tobytes())

    def numpy(self) -> NDArray[Any]:
        return np.frombuffer(self.data, numpy_dtype(self.dtype)).reshape(self.shape).copy()


@dataclass(frozen=True)
class Mesh:
    """``devices`` are positions in the backend's own list, in row-major order over ``sizes``.

    ``types`` has "auto", "explicit" or "manual" for each axis. A case that tests a refusal may
    break any of this.
    """

    names: tuple[str | None, ...]
    sizes: tuple[int, ...]
    devices: tuple[int, ...]
    types: tuple[str, ...]

    @property
    def shape(self) -> dict[str, int]:
        pairs = zip(self.names, self.sizes, strict=False)
        return {name: size for name, size in pairs if name is not None}

    def ways(self, axes: Sequence[str] | None) -> int:
        """Into how many tiles these axes cut a dimension."""
        shape = self.shape
        return math.prod(shape.get(axis, 1) for axis in axes or ())


@dataclass(frozen=True)
class Sharding:
    """A spec on ``question.meshes[mesh]``: each dimension's axes, major first, or None if open."""

    spec: tuple[tuple[str, ...] | None, ...] = ()
    unreduced: tuple[str, ...] = ()
    reduced: tuple[str, ...] = ()
    mesh: int = 0
    memory: str | None = None
    uneven: str = "reject"
    reduction: str = "sum"
    logical_ids: tuple[int, ...] | None = None

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes that split some dimension."""
        return tuple(axis for entry in self.spec for axis in entry or ())


@dataclass(frozen=True)
class Step:
    """One op. ``args`` number earlier values: the inputs first, then each step's ``results``.

    A parameter is None, a bool, number or string, a `Sharding`, a `Body`, or a tuple of these.
    """

    op: str
    args: tuple[int, ...] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    results: int = 1


@dataclass(frozen=True)
class Body:
    """A function. Its ``arguments`` are values 0, 1, ..., and ``results`` number what it returns.

    A body declares both or neither. One that does not takes whatever its step gives it, and
    returns its last value.
    """

    steps: tuple[Step, ...] = ()
    arguments: int | None = None
    results: tuple[int, ...] | None = None

    def returned(self, arguments: int) -> tuple[int, ...]:
        """The numbers of its results, when it is called with so many arguments."""
        last = arguments + sum(step.results for step in self.steps) - 1
        return (last,) if self.results is None else self.results


@dataclass(frozen=True)
class Input:
    """A value to place before the steps run. Without a sharding it stays on the host.

    ``later`` has its value in each further call; with none, every call gets the same array. A
    compiled function may reuse the memory of a ``donated`` input, which is placed anew for each
    call. One that is ``kept`` is reported with the outputs, to show that it is intact.
    """

    value: Buffer
    sharding: Sharding | None = None
    later: tuple[Buffer, ...] = ()
    donated: bool = False
    kept: bool = False

    def in_call(self, call: int) -> Input:
        """The input of call number so-and-so alone."""
        value = self.later[call - 1] if call and self.later else self.value
        return replace(self, value=value, later=())


@dataclass(frozen=True)
class Output:
    """A value that is wanted from every device, under ``sharding`` if that is given."""

    value: int
    sharding: Sharding | None = None


@dataclass(frozen=True)
class Question:
    """A program, and its ``outputs``. If it lists none, its last value is wanted, under ``out``.

    With ``jit``, a backend that has a compiler runs the steps and the outputs' moves as one
    compiled function. ``config`` has values for settings that the backend has declared.
    """

    meshes: tuple[Mesh, ...]
    inputs: tuple[Input, ...] = ()
    steps: tuple[Step, ...] = ()
    out: Sharding | None = None
    jit: bool = False
    config: Mapping[str, str] = field(default_factory=dict)
    outputs: tuple[Output, ...] = ()

    @property
    def wanted(self) -> tuple[Output, ...]:
        """The outputs, whichever way they were given."""
        (last,) = Body(self.steps).returned(len(self.inputs))
        return self.outputs or (Output(last, self.out),)

    @property
    def calls(self) -> int:
        """How many times the program is called."""
        return 1 + max((len(each.later) for each in self.inputs), default=0)

    @property
    def kept(self) -> tuple[int, ...]:
        """The numbers of the inputs that each call reports after its outputs."""
        return tuple(number for number, each in enumerate(self.inputs) if each.kept)

    @property
    def lists_outputs(self) -> bool:
        """Whether scripts and vectors hold a list of what is reported, and not one bare output."""
        return bool(self.outputs or self.kept or self.calls > 1)

    @property
    def body(self) -> Body:
        """The program as a function from its inputs to its outputs."""
        return Body(self.steps, len(self.inputs), tuple(each.value for each in self.wanted))

    def all_steps(self) -> list[Step]:
        """The steps, and those of their bodies."""
        return [part for part in _parts(self.steps) if isinstance(part, Step)]

    def all_bodies(self) -> list[Body]:
        """The bodies of the steps, nested ones too."""
        return [part for part in _parts(self.steps) if isinstance(part, Body)]

    def all_shardings(self) -> list[Sharding]:
        """Every sharding of an input, a parameter or an output."""
        inputs = tuple(each.sharding for each in self.inputs)
        everything = (inputs, self.steps, tuple(each.sharding for each in self.wanted))
        return [part for part in _parts(everything) if isinstance(part, Sharding)]


def _parts(value: object) -> Iterator[object]:
    yield value
    if isinstance(value, Step):
        value = tuple(value.params.values())
    elif isinstance(value, Body):
        value = value.steps
    if isinstance(value, tuple):
        for each in value:
            yield from _parts(each)
