"""Moving arrays between shardings and meshes, compiled or not, and pending sums."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from random import Random

from refshard_backends import Mesh, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.features import CORNERS
from refshard_conformance._generate.directed_collectives import directed_reshards
from refshard_conformance._generate.families.placement import EVERY_DTYPE, every_sharding
from refshard_conformance._generate.family import Family, Target
from refshard_conformance._generate.sampling import (
    mesh_of,
    random_dtype,
    random_factors,
    random_mesh,
    random_rank,
    random_sharding,
    shape_for,
)

# Meshes, and ranks, at which every pair of shardings is tried.
_EXHAUSTIVE: dict[str, list[tuple[tuple[int, ...], int]]] = {
    "smoke": [((2,), 2)],
    "quick": [((2,), 2), ((3,), 2), ((2, 2), 2), ((3, 2), 1)],
    "full": [((2,), 3), ((3,), 3), ((2, 2), 3), ((3, 2), 2), ((1, 4), 2), ((2, 2, 2), 1)],
}


def _reshard(value: int, to: Sharding) -> Step:
    return Step("reshard", (value,), {"to": to})


def _listed(target: Target) -> Iterator[Case]:
    """Every pair of shardings on a few meshes, and the directed moves."""
    for sizes, rank in _EXHAUSTIVE[target.profile]:
        count = len(mesh_of(sizes).devices)
        mesh = mesh_of(sizes, devices=[*range(1, count), 0] if 3 in sizes else None)
        for source, moved in itertools.permutations(every_sharding(mesh, rank), 2):
            operand = Operand("float32", (count,) * rank, source)
            yield Case((mesh,), (operand,), (_reshard(0, moved),))
    yield from directed_reshards(False, target)


def _other_mesh(rng: Random, mesh: Mesh, target: Target, same_devices: bool) -> Mesh:
    if not same_devices:
        return random_mesh(rng, target.devices)
    sizes = random_factors(rng, len(mesh.devices), rng.randint(1, 3))
    return mesh_of(sizes, devices=mesh.devices, names=rng.choice(("abc", "zyx")))


def _moves(rng: Random, meshes: tuple[Mesh, ...], jit: bool) -> Case:
    rank = random_rank(rng)
    stops = [0] * rng.choice((1, 1, 1, 2)) + [len(meshes) - 1]
    source, *moves = (replace(random_sharding(rng, meshes[at], rank), mesh=at) for at in stops)
    shape = shape_for(rng, rank, meshes, [source, *moves])
    operand = Operand(random_dtype(rng), shape, source, rng.choice(("position", "edge")))
    steps = tuple(itertools.starmap(_reshard, enumerate(moves)))
    if jit:  # only `out` binds a compiler to the result's sharding
        return Case(meshes, (operand,), steps[:-1], out=moves[-1], jit=True)
    return Case(meshes, (operand,), steps)


def _within(rng: Random, target: Target) -> Case:
    return _moves(rng, (random_mesh(rng, target.devices),), jit=False)


def _compiled(rng: Random, target: Target) -> Case:
    kind = rng.choice(("auto", "auto", "explicit"))
    return _moves(rng, (random_mesh(rng, target.devices, kind),), jit=True)


def _across(rng: Random, target: Target) -> Case | None:
    mesh, jit = random_mesh(rng, target.devices), rng.random() < 0.3
    other = _other_mesh(rng, mesh, target, same_devices=rng.random() < (0.8 if jit else 0.3))
    return None if other == mesh else _moves(rng, (mesh, other), jit)


def _unreduced(rng: Random, target: Target) -> Case:
    mesh, rank = random_mesh(rng, target.devices, "explicit"), rng.choice((0, 1, 1, 2, 2))
    chosen = rng.sample(list(mesh.shape), rng.randint(1, min(2, len(mesh.shape))))
    axes = tuple(name for name in mesh.shape if name in chosen)
    pending = replace(random_sharding(rng, mesh, rank, skip=axes), unreduced=axes)
    plain = random_sharding(rng, mesh, rank)
    partly = replace(random_sharding(rng, mesh, rank, skip=axes[:1]), unreduced=axes[:1])
    shape = shape_for(rng, rank, [mesh], [pending, plain, partly])
    dtype = rng.choice(("float32", "float32", "int32", "float64", "int64", "complex64", "int8"))

    kind = rng.choice(("hold", "sum", "sum", "sum", "partly", "split", "put", "reduced"))
    if kind == "put":
        return Case((mesh,), (Operand(dtype, shape, pending),))
    if kind == "reduced":
        marked = Operand(dtype, shape, replace(pending, unreduced=(), reduced=axes))
        return Case((mesh,), (marked,), (_reshard(0, plain),), out=plain, jit=True)
    if kind == "split":
        return Case((mesh,), (Operand(dtype, shape, plain),), (_reshard(0, pending),), jit=True)
    terms = Operand(dtype, (mesh.ways(axes), *shape), Sharding((axes, *pending.spec)))
    steps = [Step("from_terms", (0,), {"to": pending})]
    if kind != "hold":
        steps.append(_reshard(1, plain if kind == "sum" else partly))
    return Case((mesh,), (terms,), tuple(steps), jit=rng.random() < 0.85)


FAMILIES = [
    Family("reshard", _within, 110, listed=_listed, covers=CORNERS | EVERY_DTYPE, pooled=True),
    Family(
        "reshard-jit",
        _compiled,
        30,
        partial(directed_reshards, True),
        covers=CORNERS | EVERY_DTYPE,
        pooled=True,
    ),
    Family("reshard-across", _across, 70, covers=CORNERS | {"jit"}, pooled=True),
    Family(
        "unreduced",
        _unreduced,
        40,
        covers=CORNERS | {"spec:reduced", "chain", "eager"},
        pooled=True,
    ),
]
