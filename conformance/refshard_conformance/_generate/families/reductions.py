"""Pending reductions other than sums: held, carried out, carried out in part, and begun."""

from __future__ import annotations

import math
from dataclasses import replace
from random import Random

from refshard_backends import Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.features import CORNERS
from refshard_conformance._generate.family import Family, Target
from refshard_conformance._generate.sampling import random_mesh, random_sharding, shape_for

_KINDS = ("mean", "max", "min", "product")


def _terms(rng: Random, reduction: str, count: int, size: int) -> tuple[int, ...]:
    """Numbers whose reduction is exact in any order, and differs from the other reductions."""
    if reduction == "product":
        return tuple(rng.choices((-2, -1, 1, 2, 3) if count <= 8 else (-1, 1), k=count * size))
    if reduction == "mean":
        return tuple(count * rng.randint(1, 9) for _ in range(count * size))
    # With some elements negative on every device, zero is no stand-in for a missing term.
    return tuple(rng.randint(-9, 9) - 20 * (at % 2) for _ in range(count) for at in range(size))


def _sample(rng: Random, target: Target) -> Case | None:
    mesh, rank = random_mesh(rng, target.devices, "explicit"), rng.choice((0, 1, 1, 2))
    reduction = rng.choice(_KINDS)
    chosen = rng.sample(list(mesh.shape), rng.randint(1, min(2, len(mesh.shape))))
    axes = tuple(name for name in mesh.shape if name in chosen)
    pending, partly = (
        replace(random_sharding(rng, mesh, rank, skip=each), unreduced=each, reduction=reduction)
        for each in (axes, tuple(chosen[:1]))
    )
    plain = random_sharding(rng, mesh, rank)
    shape, count = shape_for(rng, rank, [mesh], [pending, plain, partly]), mesh.ways(axes)
    if rank and rng.random() < 0.25:
        shape = (rng.randint(1, 7), *shape[1:])
        pending, partly, plain = (replace(s, uneven="nested") for s in (pending, partly, plain))
    if count * math.prod(shape) > 48:
        return None
    integers = () if reduction == "mean" else ("int32", "int64")
    dtype = rng.choice(("float32", "float64", *integers))

    kind = rng.choice(("hold", "reduce", "reduce", "reduce", "partly", "put"))
    if kind == "put":
        return Case((mesh,), (Operand(dtype, shape, pending),))
    stacked = Sharding((axes, *pending.spec), uneven=pending.uneven)
    terms = Operand(
        dtype, (count, *shape), stacked, _terms(rng, reduction, count, math.prod(shape))
    )
    steps = [Step("from_terms", (0,), {"to": pending})]
    if kind != "hold":
        steps.append(Step("reshard", (1,), {"to": plain if kind == "reduce" else partly}))
    return Case((mesh,), (terms,), tuple(steps), jit=True)


FAMILIES = [
    Family(
        "reductions",
        _sample,
        48,
        covers=CORNERS | {f"reduction:{kind}" for kind in _KINDS} | {"uneven:nested"},
        pooled=True,
    )
]
