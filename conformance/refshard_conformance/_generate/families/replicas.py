"""A distribution strategy's reduce, across replicas and along an axis."""

from __future__ import annotations

import math
from random import Random

import numpy as np

from refshard_backends import Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.features import EMPTY, ODD_MESH, ONE_ELEMENT, PERMUTED, SIZE_1_AXIS
from refshard_conformance._expect.steps.replicas import BATCH
from refshard_conformance._generate.family import Family, Target
from refshard_conformance._generate.sampling import mesh_of


def _with_whole_mean(
    rng: Random, count: int, block: list[int], axis: int | None
) -> tuple[int, ...]:
    """Integers whose mean is whole, though a single replica's need not be."""
    values = np.array(rng.choices(range(10), k=count * math.prod(block))).reshape(count, *block)
    terms = values[:, None] if axis is None else np.moveaxis(values, 1 + axis % len(block), 1)
    terms[0, 0] += -terms.sum((0, 1)) % math.prod(terms.shape[:2])
    return tuple(values.ravel().tolist())


def _reduce(rng: Random, target: Target) -> Case | None:
    count = min(rng.choice((1, 2, 2, 2, 3, 4, 6, 8)), target.devices)
    order = rng.sample(range(target.devices), count) if rng.random() < 0.3 else None
    block = [rng.choice((1, 2, 2, 3)) for _ in range(rng.choice((1, 2, 2, 3)))]
    op, axis = (
        rng.choice(("SUM", "MEAN")),
        rng.choice((None, rng.randrange(-len(block), len(block)), rng.randrange(len(block)))),
    )
    dtype = rng.choice(("float32", "float32", "float64", "int32", "int64"))
    fill: str | tuple[int, ...] = "position"
    if op == "SUM":
        fill = rng.choice(("position", "shuffled", "small"))
        if rng.random() < 0.06:
            block[0] = 0
    elif dtype.startswith("int"):
        if count * math.prod(block) > 32:
            return None
        fill = _with_whole_mean(rng, count, block, axis)
    operand = Operand(dtype, (count * block[0], *block[1:]), Sharding(((BATCH,),)), fill)
    step = Step("replica_reduce", (0,), {"op": op, "axis": axis})
    return Case((mesh_of([count], devices=order, names=[BATCH]),), (operand,), (step,))


_COVERS = {
    *(EMPTY, ODD_MESH, ONE_ELEMENT, PERMUTED, SIZE_1_AXIS),
    *("reduce:SUM", "reduce:MEAN", "reduce:fractional-replica-mean"),
    *(f"reduce:{kind}-axis" for kind in ("no", "an", "negative")),
}

FAMILIES = [Family("replica", _reduce, 40, covers=frozenset(_COVERS), pooled=True)]
