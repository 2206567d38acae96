"""Ops that rearrange, cut and pad an array as their parameters say; iota."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from random import Random

import numpy as np

from refshard._internals import Array, dilated, kind_of
from refshard_conformance._case.values import exact_limit
from refshard_conformance._ops import bounds, draw
from refshard_conformance._ops.description import (
    DType,
    OpDescription,
    Role,
    Shape,
    Use,
    Wanted,
    named,
)

Ints = Sequence[int]


def _generate_transpose(rng: Random, shape: Shape, dtype: DType) -> Use:
    order = draw.shuffled(rng, range(len(shape)))
    return Use({"permutation": order[::-1] if order == tuple(sorted(order)) else order})


def _generate_reshape(rng: Random, shape: Shape, dtype: DType) -> Use:
    """Merges a run of dimensions and splits it anew; either may be trivial."""
    start = rng.randrange(len(shape) or 1)
    stop = rng.randint(start + 1, len(shape) or 1)
    left, factors = math.prod(shape[start:stop]), []
    for _ in range(rng.choice((0, 1, 1, 2) if stop - start > 1 else (1, 1, 2))):
        proper = [n for n in range(2, left) if left % n == 0]
        factors.append(rng.choice(proper) if proper and rng.random() < 0.85 else 1)
        left //= factors[-1]
    middle = draw.shuffled(rng, [*factors, left])
    return Use({"new_sizes": (*shape[:start], *middle, *shape[stop:])})


def _reshape_edges(x: Array, *, new_sizes: Shape) -> set[str]:
    before, after = (set(np.cumprod((1, *sizes)).tolist()) for sizes in (x.shape, new_sizes))
    return named(splitting=after - before, merging=before - after)


def _generate_broadcast(rng: Random, shape: Shape, dtype: DType) -> Use:
    rank = len(shape) + rng.choice((0, 1) if 1 in shape else (1, 1, 1, 2))
    dims = tuple(sorted(rng.sample(range(rank), len(shape))))
    old = {dim: n for dim, n in zip(dims, shape, strict=True) if n != 1}
    new = tuple(old.get(dim, draw.extent(rng)) for dim in range(rank))
    return Use({"shape": new, "broadcast_dimensions": dims})


def _generate_rev(rng: Random, shape: Shape, dtype: DType) -> Use:
    return Use({"dimensions": draw.subset(rng, range(len(shape)), 1)})


def _generate_roll(rng: Random, shape: Shape, dtype: DType) -> Use:
    axis = rng.randrange(len(shape))
    shift = rng.choice((-1, 1)) * draw.between(rng, 1, shape[axis] + 1)
    return Use({"shift": shift, "axis": axis})


def _generate_concatenate(rng: Random, shape: Shape, dtype: DType) -> Use:
    dim = rng.randrange(len(shape))
    extents = [rng.choice((shape[dim], draw.extent(rng))) for _ in range(rng.choice((1, 1, 2)))]
    further = tuple(Wanted((*shape[:dim], n, *shape[dim + 1 :]), dtype) for n in extents)
    return Use({"dimension": dim}, further, rng.randint(0, len(further)))


def _generate_slice(rng: Random, shape: Shape, dtype: DType) -> Use:
    cuts = [(0, n, 1) for n in shape]
    for dim in draw.subset(rng, range(len(shape)), 1):
        size = draw.part(rng, shape[dim])
        start = draw.between(rng, 0, shape[dim] - size)
        cuts[dim] = start, start + size, draw.seldom(rng, 1, 2, 2, 3, 5)
    names = "start_indices", "limit_indices", "strides"
    return Use(dict(zip(names, zip(*cuts, strict=True), strict=True)))


def _slice_edges(x: Array, *, start_indices: Ints, limit_indices: Ints, strides: Ints) -> set[str]:
    cuts = list(map(range, start_indices, limit_indices, strides))
    return named(
        strided=any(cut.step > 1 for cut in cuts),
        strided_single=any(cut.step > 1 and len(cut) == 1 for cut in cuts),
    )


def _generate_pad(rng: Random, shape: Shape, dtype: DType) -> Use:
    config = [(0, 0, 0)] * len(shape)
    for dim in draw.subset(rng, range(len(shape)), 1):
        interior = draw.seldom(rng, 0, 1, 1, 2)
        n = dilated(shape[dim], interior + 1)
        low = rng.choice((0, 1, -min(n, 1), rng.randint(-n, n)))
        high = rng.choice((0, -low, 2, rng.randint(-n, n), draw.extent(rng) - low - n))
        config[dim] = low, max(high, -n, int(n > 0) - low - n), interior
    value = rng.choice((0, 1) if kind_of(dtype) in "bu" else (0, -1))
    return Use({"padding_value": value, "padding_config": tuple(config)})


def _pad_edges(x: Array, *, padding_value: float, padding_config: Sequence[Ints]) -> set[str]:
    return named(
        negative_padding=any(min(low, high) < 0 for low, high, _ in padding_config),
        interior_padding=any(interior for _, _, interior in padding_config),
        interior_and_low=any(interior and low > 0 for low, _, interior in padding_config),
        shift=any(low == -high != 0 for low, high, _ in padding_config),
        interior_single=any(c[2] and n == 1 for c, n in zip(padding_config, x.shape, strict=True)),
    )


def _generate_iota(rng: Random, shape: Shape, dtype: DType) -> Use:
    """An array like the given one, so that a later op can combine the two."""
    params = {"dtype": dtype.name, "shape": shape, "dimension": rng.randrange(len(shape))}
    return Use(params, position=None)


def _counts_exactly(*, dtype: str, shape: Shape, dimension: int) -> bool:
    return shape[dimension] - 1 <= exact_limit(np.dtype(dtype))


_mover = partial(OpDescription, bound=bounds.moved, moves=True, weight=3)

DESCRIPTIONS = (
    _mover(
        "transpose",
        _generate_transpose,
        least_rank=2,
        explicit="EXPL-2",
        roles={"permutation": Role.DIMENSIONS},
    ),
    _mover(
        "reshape",
        _generate_reshape,
        least_rank=0,
        edges=_reshape_edges,
        weight=8,
        covers=("splitting", "merging"),
        explicit="EXPL-6",
        roles={"new_sizes": Role.EXTENTS},
    ),
    _mover(
        "broadcast_in_dim",
        _generate_broadcast,
        least_rank=0,
        explicit="EXPL-2",
        roles={"shape": Role.EXTENTS},
    ),
    _mover("rev", _generate_rev, explicit="EXPL-4", roles={"dimensions": Role.DIMENSIONS}),
    _mover(
        "roll",
        _generate_roll,
        edges=lambda x, *, shift, axis: named(full_turn=abs(shift) >= x.shape[axis]),
        explicit="EXPL-4",
        roles={"shift": Role.AMOUNTS, "axis": Role.DIMENSIONS},
    ),
    _mover(
        "concatenate",
        _generate_concatenate,
        edges=lambda *arrays, dimension: named(unequal_parts=len({x.shape for x in arrays}) > 1),
        weight=8,
        covers=("unequal-parts", "empty-operand"),
        explicit="EXPL-3",
        roles={"dimension": Role.DIMENSIONS},
    ),
    _mover(
        "slice",
        _generate_slice,
        edges=_slice_edges,
        weight=8,
        covers=("strided", "empty-result"),
        explicit="EXPL-4",
        roles={
            "start_indices": Role.AMOUNTS,
            "limit_indices": Role.EXTENTS,
            "strides": Role.AMOUNTS,
        },
    ),
    _mover(
        "pad",
        _generate_pad,
        edges=_pad_edges,
        weight=8,
        covers=("negative-padding", "interior-padding"),
        explicit="EXPL-4",
        roles={"padding_value": Role.AMOUNTS, "padding_config": Role.PADDING},
    ),
    OpDescription(
        "iota",
        _generate_iota,
        bounds.moved,
        settled=_counts_exactly,
        roles={"shape": Role.EXTENTS, "dimension": Role.DIMENSIONS},
    ),
)
