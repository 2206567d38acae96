"""Reshards in which no dimension has two axes: all that a TensorFlow layout can say."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from random import Random

from refshard_backends import Mesh, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.features import CORNERS, OUT_OF_ORDER
from refshard_conformance._generate.families.placement import every_sharding
from refshard_conformance._generate.family import Family, Target
from refshard_conformance._generate.sampling import mesh_of, random_dtype, random_mesh, shape_for

# Meshes and ranks at which every pair is tried, beyond those of the family `reshard`.
_EXHAUSTIVE: dict[str, list[tuple[tuple[int, ...], int]]] = {
    "smoke": [((2, 3), 1)],
    "quick": [((2,), 3), ((2,), 4), ((2, 3), 1), ((2, 3), 2), ((2, 2), 3)],
    "full": [
        ((2, 3), 1),
        ((2, 3), 2),
        ((2, 3), 3),
        ((4, 2), 3),
        ((2, 1, 2), 2),
        ((2, 2, 2), 3),
        ((3,), 4),
        ((2,), 5),
    ],
}


def _layouts(mesh: Mesh, rank: int) -> list[Sharding]:
    return [s for s in every_sharding(mesh, rank) if all(len(axes or ()) < 2 for axes in s.spec)]


def _move(mesh: Mesh, operand: Operand, to: Sharding) -> Case:
    return Case((mesh,), (operand,), (Step("reshard", (0,), {"to": to}),))


def _listed(target: Target) -> Iterator[Case]:
    for sizes, rank in _EXHAUSTIVE[target.profile]:
        mesh, shape = mesh_of(sizes), (math.lcm(*sizes),) * rank
        for source, to in itertools.permutations(_layouts(mesh, rank), 2):
            yield _move(mesh, Operand("float32", shape, source), to)
    # Between meshes, TensorFlow moves replicated arrays only.
    for devices in (range(4), (7, 5, 6, 4)):
        meshes = mesh_of((2, 2)), mesh_of((4,), devices=devices, names="a")
        step = Step("reshard", (0,), {"to": Sharding(mesh=1)})
        yield Case(meshes, (Operand("float32", (4,), Sharding()),), (step,))


def _relayout(rng: Random, target: Target) -> Case:
    mesh, rank = random_mesh(rng, target.devices), rng.randint(1, 3)
    source, to = rng.sample(_layouts(mesh, rank), 2)
    shape = shape_for(rng, rank, [mesh], [source, to])
    operand = Operand(random_dtype(rng), shape, source, rng.choice(("position", "edge")))
    if rng.random() < 0.25:
        return Case((mesh,), (operand,), out=to, jit=True)
    return _move(mesh, operand, to)


FAMILIES = [
    Family(
        "relayout",
        _relayout,
        40,
        listed=_listed,
        covers=CORNERS - {OUT_OF_ORDER} | {"jit"},
        pooled=True,
    )
]
