"""Placing and building arrays: buffers, indices, replica ids, uneven shards and memory kinds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from random import Random

import numpy as np

from refshard._internals import MEMORY_KINDS
from refshard_backends import Mesh, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.features import CORNERS
from refshard_conformance._expect.run import model_outputs
from refshard_conformance._generate.family import Family, Target
from refshard_conformance._generate.sampling import (
    ALL_DTYPES,
    divides,
    mesh_of,
    random_dtype,
    random_mesh,
    random_rank,
    random_sharding,
    shape_for,
    sharding_of,
)

EVERY_DTYPE = frozenset(f"dtype:{name}" for name in ALL_DTYPES)

_SMALL_MESHES = {
    "smoke": [(1,), (3, 2), (1, 2)],
    "quick": [(1,), (2,), (3,), (1, 2), (2, 2), (3, 2), (2, 2, 2)],
    "full": [sizes for rank in (1, 2, 3) for sizes in itertools.product((1, 2, 3, 4), repeat=rank)],
}


def every_sharding(mesh: Mesh, rank: int) -> Iterator[Sharding]:
    """Every way to give some of the mesh's axes, in any order, to ``rank`` dimensions."""
    for used in range(len(mesh.names) + 1 if rank else 1):
        for axes in itertools.permutations(mesh.shape, used):
            for cuts in itertools.combinations_with_replacement(range(used + 1), max(rank - 1, 0)):
                bounds = itertools.pairwise((0, *cuts, used)[: rank + 1])
                yield Sharding(tuple(axes[start:stop] for start, stop in bounds))


def _exhaustive(target: Target) -> Iterator[Case]:
    for sizes in _SMALL_MESHES[target.profile]:
        count = math.prod(sizes)
        # A rotation is not its own inverse, so it also catches an order applied backwards.
        orders = [range(count), [*range(1, count), 0]][: 1 if len(sizes) > 2 else 2]
        for order, rank in itertools.product(orders, (0, 1, 2)):
            mesh = mesh_of(sizes, devices=order)
            for sharding in every_sharding(mesh, rank):
                shape = tuple((2 - dim) * mesh.ways(axes) for dim, axes in enumerate(sharding.spec))
                yield Case((mesh,), (Operand("float32", shape, sharding),))
    mesh = mesh_of([min(target.devices, 2)])
    yield Case((mesh,), (Operand("float32", (0, 2), sharding_of("x")),))
    yield Case((mesh_of([]),), (Operand("float32", (2,), Sharding()),))
    for dtype in ALL_DTYPES:
        yield Case((mesh,), (Operand(dtype, (2, 7), sharding_of("x"), "edge"),))


def random_placement(rng: Random, target: Target, kind: str = "auto") -> tuple[Mesh, Operand]:
    mesh, rank = random_mesh(rng, target.devices, kind), random_rank(rng)
    sharding = random_sharding(rng, mesh, rank)
    shape = shape_for(rng, rank, [mesh], [sharding])
    if rank and not sharding.spec[-1] and rng.random() < 0.5:
        sharding = replace(sharding, spec=sharding.spec[:-1])
    return mesh, Operand(random_dtype(rng), shape, sharding, rng.choice(("position", "edge")))


def _placement(rng: Random, target: Target) -> Case:
    mesh, operand = random_placement(rng, target, rng.choice(("auto", "auto", "auto", "explicit")))
    if rng.random() < 0.05:
        count = len(mesh.devices)
        ids = tuple(rng.sample(range(count), count))
        operand = replace(
            operand, sharding=replace(operand.sharding or Sharding(), logical_ids=ids)
        )
    return Case((mesh,), (operand,))


def _building(rng: Random, target: Target) -> Case:
    mesh, operand = random_placement(rng, target)
    sharding = operand.sharding or Sharding()
    if rng.random() < 0.5:
        step = Step("from_callback", (0,), {"to": sharding})
        return Case((mesh,), (replace(operand, sharding=None),), (step,))
    # Replicas must be equal, so the rows are literal: each device's block of a small array.
    source = Case((mesh,), (Operand("int32", operand.shape, sharding),))
    blocks = np.stack([shard.data for shard in model_outputs(source.question)[0].global_shards])  # type: ignore[union-attr]
    stacked = Operand("int32", blocks.shape, fill=tuple(blocks.ravel().tolist()))
    step = Step("from_buffers", (0,), {"shape": operand.shape, "to": sharding})
    return Case((mesh,), (stacked,), (step,)) if blocks.size <= 32 else _building(rng, target)


def _uneven(rng: Random, target: Target) -> Case | None:
    mesh, rank = random_mesh(rng, target.devices), rng.choice((1, 1, 2))
    policy = rng.choice(("pad", "nested", "nested"))
    source, moved = (replace(random_sharding(rng, mesh, rank), uneven=policy) for _ in range(2))
    shape = tuple(rng.randint(1, 11) for _ in range(rank))
    if divides(mesh, source, shape):
        return None
    steps = (Step("reshard", (0,), {"to": moved}),) if rng.random() < 0.6 else ()
    return Case((mesh,), (Operand(rng.choice(("float32", "int64")), shape, source),), steps)


def _memory(rng: Random, target: Target) -> Case:
    mesh, rank = random_mesh(rng, target.devices), random_rank(rng)
    source, moved = (
        replace(random_sharding(rng, mesh, rank), memory=rng.choice(MEMORY_KINDS)) for _ in range(2)
    )
    if rng.random() < 0.5:
        moved = replace(source, memory=moved.memory)
    operand = Operand(
        random_dtype(rng), shape_for(rng, rank, [mesh], [source, moved]), source, "edge"
    )
    steps = (Step("reshard", (0,), {"to": moved}),) if rng.random() < 0.5 else ()
    return Case((mesh,), (operand,), steps)


FAMILIES = [
    Family(
        "placement",
        _placement,
        200,
        listed=_exhaustive,
        covers=CORNERS | EVERY_DTYPE | {"spec:logical-ids"},
    ),
    Family("building", _building, 60, covers=CORNERS | {"op:from_buffers", "op:from_callback"}),
    Family("uneven", _uneven, 90, covers=CORNERS | {"uneven:pad", "uneven:nested"}),
    Family(
        "memory",
        _memory,
        40,
        covers=CORNERS | {f"memory:{kind}" for kind in MEMORY_KINDS},
        pooled=True,
    ),
]
