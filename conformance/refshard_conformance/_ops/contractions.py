"""Sums of products: dot_general, einsum and ragged_dot."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from random import Random
from typing import Any

import numpy as np

from refshard._internals import Array, dot_as_einsum
from refshard_conformance._ops import bounds, draw
from refshard_conformance._ops.description import (
    INDEX,
    DType,
    OpDescription,
    Shape,
    Use,
    Wanted,
    named,
)

Ints = Sequence[int]


def _draw_other(rng: Random, shape: Shape) -> tuple[Shape, tuple[int, ...], list[int], list[int]]:
    """A second operand and its labels, then the contracted and the batch labels.

    The labels of the first are the numbers of its dimensions.
    """
    dims = list(draw.shuffled(rng, range(len(shape))))
    count = draw.seldom(rng, 1, 0, 2, 2)
    contracted, batch = dims[:count], [dim for dim in dims[count:] if rng.random() < 0.35]
    extents = [*shape, *(draw.extent(rng) for _ in range(draw.seldom(rng, 1, 0, 2)))]
    labels = draw.shuffled(rng, [*contracted, *batch, *range(len(shape), len(extents))])
    return tuple(extents[label] for label in labels), labels, contracted, batch


def _generate_einsum(rng: Random, shape: Shape, dtype: DType) -> Use:
    other, labels, contracted, _ = _draw_other(rng, shape)
    first = list(range(len(shape)))
    twins = [(a, b) for b in first for a in range(b) if shape[a] == shape[b] and b not in labels]
    if twins and rng.random() < 0.2:
        label, dim = rng.choice(twins)
        first[dim] = label
    free = sorted({*first, *labels}.difference(contracted))
    output = draw.shuffled(rng, (label for label in free if rng.random() < 0.9))
    return Use({"inputs": (tuple(first), labels), "output": output}, (Wanted(other, dtype),))


def _einsum_edges(*arrays: Array, inputs: Sequence[Ints], output: Ints) -> set[str]:
    shared = set(inputs[0]).intersection(*inputs)
    return named(
        batched=shared.intersection(output),
        outer_product=not shared.difference(output),
        several_contractions=len(shared.difference(output)) > 1,
        diagonal=any(len(set(labels)) < len(labels) for labels in inputs),
    )


def _has_one_grouping(*arrays: Array, inputs: Sequence[Ints], output: Ints) -> bool:
    """A label of one operand alone may be summed before the product: (2 - 1) * inf is no NaN."""
    summed = {label for labels in inputs for label in labels}.difference(output)
    alone = any(sum(label in labels for labels in inputs) == 1 for label in summed)
    return not alone or not any(np.isinf(bounds.as_float(each)).any() for each in arrays)


def _generate_dot(rng: Random, shape: Shape, dtype: DType) -> Use:
    other, labels, contracted, batch = _draw_other(rng, shape)
    position = rng.randrange(2)
    pairs = ((tuple(dims), tuple(map(labels.index, dims))) for dims in (contracted, batch))
    numbers = tuple(pair[::-1] if position else pair for pair in pairs)
    return Use({"dimension_numbers": numbers}, (Wanted(other, dtype),), position)


def _dot_edges(lhs: Array, rhs: Array, *, dimension_numbers: Any) -> set[str]:
    return _einsum_edges(**dot_as_einsum((lhs.ndim, rhs.ndim), dimension_numbers))


def _generate_ragged_dot(rng: Random, shape: Shape, dtype: DType) -> Use | None:
    if len(shape) != 2 or 0 in shape:
        return None
    (rows, contracted), groups = shape, rng.choice((1, 2, 2, 3, 4, 4, 6))
    cuts = sorted(draw.between(rng, 0, rows) for _ in range(groups - 1))
    sizes = tuple(stop - start for start, stop in itertools.pairwise((0, *cuts, rows)))
    matrices = Wanted((groups, contracted, draw.extent(rng, 1)), dtype)
    return Use({}, (matrices, Wanted((groups,), INDEX, sizes)))


def _groups_every_row(lhs: Array, rhs: Array, group_sizes: Array) -> bool:
    """Rows in no group are the backend's to fill. It may also mask by multiplying with zero."""
    return sum(group_sizes.tolist()) == len(lhs) and bounds.are_finite(lhs, rhs)


_product = partial(
    OpDescription,
    least_rank=0,
    bound=bounds.polynomial,
    linear=True,
    weight=5,
    covers=("batched", "several-contractions", "outer-product"),
    explicit="EXPL-7",
    takes_out_sharding=True,
)

DESCRIPTIONS = (
    _product("dot_general", _generate_dot, edges=_dot_edges),
    _product(
        "einsum",
        _generate_einsum,
        edges=_einsum_edges,
        settled=_has_one_grouping,
        kin="dot_general",
    ),
    OpDescription(
        "ragged_dot",
        _generate_ragged_dot,
        bounds.polynomial,
        edges=lambda lhs, rhs, group_sizes: named(empty_group=not group_sizes.all()),
        settled=_groups_every_row,
        linear=True,
        weight=2,
        least_rank=2,
        ranks=(2,),
    ),
)
