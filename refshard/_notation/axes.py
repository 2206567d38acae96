"""Sub-axes and orders of devices: the arithmetic that ties tile assignments to meshes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from refshard._core.device import Ints
from refshard._core.errors import DuplicateSpecError, ShardingError, listing
from refshard._core.mesh import AnyMesh


class Ref(NamedTuple):
    """An axis as a text names it: whole, or the sub-axis ``(before)size``."""

    name: str
    sub: tuple[int, int] | None = None


class Part(NamedTuple):
    """A mesh axis, or a sub-axis of it. ``axis`` is its number in the mesh.

    The axis is seen as ``before`` x ``size`` x the rest, and the part is the middle factor. Of an
    axis of 8, ``before=2, size=4`` is the minor 4, and ``before=1, size=8`` is all of it.
    """

    axis: int
    before: int
    size: int


Parts = tuple[Part, ...]


def ways(parts: Iterable[Part]) -> int:
    return math.prod(part.size for part in parts)


def whole(mesh: AnyMesh, axes: Iterable[int]) -> Parts:
    return tuple(Part(axis, 1, mesh.axis_sizes[axis]) for axis in axes)


def is_whole(mesh: AnyMesh, part: Part) -> bool:
    return part.size == mesh.axis_sizes[part.axis]


def ref_of(mesh: AnyMesh, part: Part) -> Ref:
    return Ref(str(mesh.axis_names[part.axis]), None if is_whole(mesh, part) else part[1:])


def ref_text(ref: Ref) -> str:
    return ref.name if ref.sub is None else "{}:({}){}".format(ref.name, *ref.sub)


def mesh_text(mesh: AnyMesh) -> str:
    return ",".join(f"{name}={size}" for name, size in mesh.shape_tuple) or "of one device"


def resolved(mesh: AnyMesh, refs: Iterable[Ref]) -> Parts:
    names = [str(name) for name in mesh.axis_names]
    parts = []
    for ref in refs:
        if ref.name not in names:
            raise ShardingError(
                "SPEC-3",
                f"the sharding names axis {ref.name[:60]!r}, but the mesh's axes are "
                f"{listing(names, 16) or 'none'}",
            )
        axis = names.index(ref.name)
        size = mesh.axis_sizes[axis]
        if ref.sub and size % math.prod(ref.sub):
            raise ShardingError(
                "PARSE-6",
                f"sub-axis {ref_text(ref)} needs an axis whose size is a multiple of "
                f"{math.prod(ref.sub)}, but {ref.name} has size {size}",
            )
        parts.append(Part(axis, *(ref.sub or (1, size))))
    return tuple(parts)


def factors(mesh: AnyMesh, used: Iterable[Part]) -> list[Part]:
    """The parts in mesh order, with the gaps between them filled. Refuses parts that overlap."""
    by_axis: list[list[Part]] = [[] for _ in mesh.axis_sizes]
    for part in sorted(used):
        by_axis[part.axis].append(part)
    every = []
    for axis, (size, parts) in enumerate(zip(mesh.axis_sizes, by_axis, strict=True)):
        for first, second in pairwise(parts):
            if first == second or second.before % (first.before * first.size):
                names = dict.fromkeys(ref_text(ref_of(mesh, part)) for part in (first, second))
                fault = "more than once" if first == second else "together, but they overlap"
                raise DuplicateSpecError(
                    "SPEC-2", f"the sharding uses {' and '.join(names)} {fault}; use each axis once"
                )
        reached = 1
        for part in parts:
            if part.before > reached:
                every.append(Part(axis, reached, part.before // reached))
            every.append(part)
            reached = part.before * part.size
        if reached < size or not parts:
            every.append(Part(axis, reached, size // reached))
    return every


def merged(parts: Iterable[Part]) -> Parts:
    """The same split, with sub-axes that follow one another joined, as Shardy demands."""
    joined: list[Part] = []
    for part in parts:
        last = joined[-1] if joined else None
        if last and (last.axis, last.before * last.size) == part[:2]:
            joined[-1] = last._replace(size=last.size * part.size)
        else:
            joined.append(part)
    return tuple(joined)


class Digit(NamedTuple):
    """A digit of a device's position: it takes ``size`` values, ``stride`` apart."""

    size: int
    stride: int


class Iota(NamedTuple):
    """Positions as a mixed-radix count, major digit first. It takes no memory until listed."""

    digits: tuple[Digit, ...]

    @classmethod
    def transposed(cls, sizes: Sequence[int], order: Sequence[int]) -> Iota:
        """``arange(n).reshape(sizes).transpose(order)``."""
        digits: list[Digit] = []
        for axis in (axis for axis in order if sizes[axis] > 1):
            size, stride = sizes[axis], math.prod(sizes[axis + 1 :])
            if digits and digits[-1].stride == size * stride:
                size *= digits.pop().size
            digits.append(Digit(size, stride))
        return cls(tuple(digits))

    @classmethod
    def matching(cls, positions: Ints) -> Iota | None:
        """The iota that lists this permutation, if there is one."""
        digits: list[Digit] = []
        while len(positions) > 1:
            steady = np.arange(len(positions)) * positions[1]
            size = int(np.argmax(np.append(positions != steady, True)))
            if size < 2 or len(positions) % size:
                return None
            runs = positions.reshape(-1, size)
            if not np.array_equal(runs, runs[:, :1] + steady[:size]):
                return None
            digits.insert(0, Digit(size, int(positions[1])))
            positions = runs[:, 0]
        return cls(tuple(digits))

    def listed(self) -> Ints:
        positions = np.zeros(1, np.int64)
        for size, stride in self.digits:
            positions = (positions[:, None] + np.arange(size) * stride).ravel()
        return positions

    def split(self, tiles: Sequence[int]) -> list[list[Digit]] | None:
        """The digits of each tile dimension, unless a dimension ends across a digit."""
        remaining = list(reversed(self.digits))
        found: list[list[Digit]] = []
        for count in tiles:
            found.append([])
            while count > 1:
                size, stride = remaining.pop()
                if count % size and size % count:
                    return None
                if size > count:
                    remaining.append(Digit(size // count, stride))
                    size, stride = count, stride * (size // count)
                found[-1].append(Digit(size, stride))
                count //= size
        return found


# The position of the device at each mesh coordinate, in row-major order.
Order = Iota | Ints


def listed(order: Order) -> Ints:
    return order.listed() if isinstance(order, Iota) else order


def _cuts(digits: Iterable[Digit]) -> set[int]:
    return {cut for size, stride in digits for cut in (stride, stride * size)}


def sizes_for(digits: Iterable[Digit], count: int) -> list[int]:
    """The coarsest mesh of ``count`` devices in which each digit is an axis."""
    return [high // low for high, low in pairwise(sorted({1, count, *_cuts(digits)}, reverse=True))]


def parts_for(sizes: Sequence[int], groups: Sequence[Sequence[Digit]]) -> list[Parts] | None:
    """Each group of digits as parts of a mesh of these sizes, unless a digit straddles unevenly."""
    axes = [Digit(size, math.prod(sizes[axis + 1 :])) for axis, size in enumerate(sizes)]
    cuts = sorted(_cuts([*axes, *(digit for group in groups for digit in group)]))
    if any(high % low for low, high in pairwise(cuts)):
        return None

    def overlaps(digit: Digit) -> Iterable[Part]:
        for axis, (size, stride) in enumerate(axes):
            low, high = max(stride, digit.stride), min(stride * size, digit.stride * digit.size)
            if low < high:
                yield Part(axis, stride * size // high, high // low)

    return [merged(part for digit in group for part in overlaps(digit)) for group in groups]
