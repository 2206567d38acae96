"""Random meshes, shardings and shapes, weighted towards the corners where faults are."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import zip_longest
from random import Random

from refshard_backends import Mesh, Sharding
from refshard_conformance._case.values import DTYPES

AXIS_NAMES = ("x", "y", "z", "w")
ALL_DTYPES = tuple(DTYPES.values())


def mesh_of(
    sizes: Sequence[int],
    kind: str = "auto",
    devices: Sequence[int] | None = None,
    names: Sequence[str] = AXIS_NAMES,
) -> Mesh:
    order = range(math.prod(sizes)) if devices is None else devices
    return Mesh(tuple(names[: len(sizes)]), tuple(sizes), tuple(order), (kind,) * len(sizes))


def sharding_of(*entries: str | tuple[str, ...]) -> Sharding:
    """From one-letter axis names: ``sharding_of("yx", "")`` is ``P((y,x),_)``."""
    return Sharding(tuple(map(tuple, entries)))


def divides(mesh: Mesh, sharding: Sharding, shape: Sequence[int]) -> bool:
    return not any(n % mesh.ways(axes) for n, axes in zip(shape, sharding.spec, strict=False))


def block_shape(mesh: Mesh, sharding: Sharding, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of each device's block of an array that the sharding divides."""
    return tuple(n // mesh.ways(axes) for n, axes in zip_longest(shape, sharding.spec))


def whole_shape(mesh: Mesh, sharding: Sharding, block: Sequence[int]) -> tuple[int, ...]:
    """The shape of an array whose blocks have this one."""
    return tuple(n * mesh.ways(axes) for n, axes in zip_longest(block, sharding.spec))


def without_axes(sharding: Sharding, axes: Container[str]) -> Sharding:
    def rest(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in names if name not in axes)

    spec = tuple(entry and rest(entry) for entry in sharding.spec)
    return replace(
        sharding, spec=spec, unreduced=rest(sharding.unreduced), reduced=rest(sharding.reduced)
    )


def random_factors(rng: Random, count: int, rank: int) -> list[int]:
    """``rank`` sizes whose product is ``count``."""
    sizes = [1] * rank
    while count > 1:
        prime = next(factor for factor in range(2, count + 1) if count % factor == 0)
        ones = [axis for axis, size in enumerate(sizes) if size == 1]
        sizes[rng.choice(ones if ones and rng.random() < 0.8 else range(rank))] *= prime
        count //= prime
    return sizes


def random_mesh(rng: Random, devices: int, kind: str = "auto") -> Mesh:
    """Up to four axes over at most ``devices`` devices: any count, subset and order."""
    favoured = [count for count in (2, 4, 4, 6, 6, 8, devices) if count <= devices]
    count = rng.choice(favoured) if rng.random() < 0.7 else rng.randint(1, devices)
    sizes = random_factors(rng, count, rng.choice((1, 2, 2, 2, 3, 3, 4)))
    order = rng.sample(range(devices), count) if rng.random() < 0.4 else None
    return mesh_of(sizes, kind, order)


def random_split_mesh(rng: Random, devices: int, kind: str = "auto") -> Mesh:
    """A mesh of several devices, unless there is only one."""
    meshes = [random_mesh(rng, devices, kind) for _ in range(3)]
    return next((mesh for mesh in meshes if len(mesh.devices) > 1), meshes[0])


def random_sharding(rng: Random, mesh: Mesh, rank: int, skip: Sequence[str] = ()) -> Sharding:
    """Each axis, but for those to ``skip``, splits some dimension or none."""
    entries: list[list[str]] = [[] for _ in range(rank)]
    axes = [name for name in mesh.shape if name not in skip]
    for axis in rng.sample(axes, len(axes)):
        if rank and rng.random() < 0.75:
            rng.choice(entries).append(axis)
    return Sharding(tuple(map(tuple, entries)))


def sharding_for(
    rng: Random, mesh: Mesh, shape: Sequence[int], skip: Sequence[str] = ()
) -> Sharding:
    """A random sharding that divides ``shape`` evenly."""
    entries: list[list[str]] = [[] for _ in shape]
    axes = [name for name in mesh.shape if name not in skip]
    for axis in rng.sample(axes, len(axes)):
        fitting = [e for e, n in zip(entries, shape, strict=True) if n % mesh.ways([*e, axis]) == 0]
        if fitting and rng.random() < 0.8:
            rng.choice(fitting).append(axis)
    return Sharding(tuple(map(tuple, entries)))


def shape_for(
    rng: Random,
    rank: int,
    meshes: Sequence[Mesh],
    shardings: Sequence[Sharding],
    empty: float = 0.06,
) -> tuple[int, ...]:
    """A small shape that all the shardings divide evenly; of size 0 with chance ``empty``."""
    shape = [
        math.lcm(*(meshes[s.mesh].ways(s.spec[dim]) for s in shardings if dim < len(s.spec)))
        * rng.choice((1, 1, 2, 3))
        for dim in range(rank)
    ]
    if rank and rng.random() < empty:
        shape[rng.randrange(rank)] = 0
    return tuple(shape)


def random_rank(rng: Random) -> int:
    return rng.choice((0, 1, 1, 1, 2, 2, 2, 2, 3, 3))


def random_dtype(rng: Random) -> str:
    """Any dtype, but half the time one that every framework has."""
    return rng.choice(
        ALL_DTYPES if rng.random() < 0.5 else ("float32", "int32", "int64", "float64")
    )
