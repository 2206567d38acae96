"""The meshes of a given number of devices on which a model fits."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from refshard._core.dtype_names import itemsize
from refshard._core.errors import ShardingError, listing
from refshard._core.limits import check_device_count
from refshard._core.spec import entry_axes
from refshard._oracle.whole.placing import Placed, spec_of

_MOST_MESHES = 100_000


class Candidate(NamedTuple):
    """The size of each axis of a mesh, and the bytes that its fullest device would hold."""

    shape: dict[Any, int]
    bytes_per_device: int


class Search(NamedTuple):
    """``fitting`` has the emptiest first. ``least`` is the best of all that divide every tensor."""

    devices: int
    fitting: list[Candidate]
    least: Candidate | None
    too_full: int
    indivisible: int


def _factorings(count: int, factors: int, divisors: Sequence[int]) -> Iterator[tuple[int, ...]]:
    if factors == 1:
        yield (count,)
        return
    for first in (each for each in divisors if count % each == 0):
        for rest in _factorings(count // first, factors - 1, divisors):
            yield (first, *rest)


def search(tensors: Sequence[Placed], axes: Sequence[Any], devices: int, memory: int) -> Search:
    """Tries every way to give these axes sizes, with each tensor's spec kept."""
    if devices < 1:
        raise ShardingError("USE-1", f"the number of devices must be positive, not {devices}")
    check_device_count(devices)
    small = [n for n in range(1, math.isqrt(devices) + 1) if devices % n == 0]
    divisors = sorted({*small, *(devices // n for n in small)})
    sizes = np.array(list(islice(_factorings(devices, len(axes), divisors), _MOST_MESHES + 1)))
    if len(sizes) > _MOST_MESHES:
        raise ShardingError(
            "MODEL-4",
            f"there are over {_MOST_MESHES:,} meshes with the axes {listing(axes)}; "
            "give a mesh with only the axes to try",
        )
    held, divides = np.zeros(len(sizes), np.int64), np.ones(len(sizes), bool)
    examples = {each.kind: each for each in tensors}
    for kind, count in Counter(each.kind for each in tensors).items():
        tensor = examples[kind].tensor
        tiles = np.ones((len(tensor.shape), len(sizes)), np.int64)
        for dim, entry in enumerate(spec_of(examples[kind].sharding) or ()):
            tiles[dim] = sizes[:, [axes.index(axis) for axis in entry_axes(entry)]].prod(axis=1)
        extents = np.array(tensor.shape, np.int64).reshape(-1, 1)
        divides &= (extents % tiles == 0).all(axis=0)
        held += count * itemsize(tensor.dtype) * (extents // tiles).prod(axis=0)
    valid = [
        Candidate(dict(zip(axes, sizes[row].tolist(), strict=True)), int(held[row]))
        for row in np.argsort(held, kind="stable")
        if divides[row]
    ]
    fitting = [each for each in valid if each.bytes_per_device <= memory]
    least = valid[0] if valid else None
    return Search(devices, fitting, least, len(valid) - len(fitting), len(sizes) - len(valid))
