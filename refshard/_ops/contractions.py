"""Sums of products: dot_general and einsum."""

from __future__ import annotations

from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np

from refshard._core.dtypes import Array, widened
from refshard._core.limits import Shape
from refshard._ops import draw, explicit
from refshard._ops.op import Op, Operand, Use, named, require, require_axes, sums_exactly

Ints = Sequence[int]
DotDimensions = tuple[tuple[Ints, Ints], tuple[Ints, Ints]]  # contracting, then batch


def _einsum(*arrays: Array, inputs: Sequence[Ints], output: Ints) -> Any:
    pairs = zip(map(widened, arrays), map(list, inputs), strict=True)
    arguments: list[Any] = [item for pair in pairs for item in pair]
    return np.einsum(*arguments, list(output))


def _einsum_shape(*shapes: Shape, inputs: Sequence[Ints], output: Ints) -> Shape:
    require(
        shapes and list(map(len, shapes)) == list(map(len, inputs)),
        f"inputs {inputs} must label each dimension of {shapes}",
    )
    extents: dict[int, int] = {}
    for shape, labels in zip(shapes, inputs, strict=True):
        for n, label in zip(shape, labels, strict=True):
            require(0 <= label < 26, f"labels run from 0 to 25, but one is {label}")
            first = extents.setdefault(label, n)
            require(first == n, f"label {label} has two extents, {first} and {n}")
    require(
        len(set(output)) == len(output) and extents.keys() >= set(output),
        f"output {output} must be distinct labels of the inputs",
    )
    return tuple(extents[label] for label in output)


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


def _generate_einsum(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use:
    other, labels, contracted, _ = _draw_other(rng, shape)
    first = list(range(len(shape)))
    twins = [(a, b) for b in first for a in range(b) if shape[a] == shape[b] and b not in labels]
    if twins and rng.random() < 0.2:
        label, dim = rng.choice(twins)
        first[dim] = label
    free = sorted({*first, *labels}.difference(contracted))
    output = draw.shuffled(rng, (label for label in free if rng.random() < 0.9))
    return Use({"inputs": (tuple(first), labels), "output": output}, (Operand(other, dtype),))


def _einsum_edges(*arrays: Array, inputs: Sequence[Ints], output: Ints) -> set[str]:
    shared = set(inputs[0]).intersection(*inputs)
    return named(
        batched=shared.intersection(output),
        outer_product=not shared.difference(output),
        several_contractions=len(shared.difference(output)) > 1,
        diagonal=any(len(set(labels)) < len(labels) for labels in inputs),
    )


def _as_einsum(ranks: tuple[int, int], dimension_numbers: DotDimensions) -> dict[str, Any]:
    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = dimension_numbers
    lhs_paired, rhs_paired = (*lhs_batch, *lhs_contracting), (*rhs_batch, *rhs_contracting)
    require_axes(lhs_paired, ranks[0], "the batch and contracting dimensions of lhs")
    require_axes(rhs_paired, ranks[1], "the batch and contracting dimensions of rhs")
    require(
        (len(lhs_batch), len(lhs_paired)) == (len(rhs_batch), len(rhs_paired)),
        f"{dimension_numbers} must name as many dimensions of lhs as of rhs",
    )
    partner = dict(zip(rhs_paired, lhs_paired, strict=True))
    lhs, rhs = range(ranks[0]), [partner.get(dim, ranks[0] + dim) for dim in range(ranks[1])]
    free = [label for label in (*lhs, *rhs) if label not in lhs_paired]
    return {"inputs": (lhs, rhs), "output": (*lhs_batch, *free)}


def _dot(lhs: Array, rhs: Array, *, dimension_numbers: DotDimensions) -> Any:
    return _einsum(lhs, rhs, **_as_einsum((lhs.ndim, rhs.ndim), dimension_numbers))


def _dot_shape(lhs: Shape, rhs: Shape, *, dimension_numbers: DotDimensions) -> Shape:
    return _einsum_shape(lhs, rhs, **_as_einsum((len(lhs), len(rhs)), dimension_numbers))


def _generate_dot(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use:
    other, labels, contracted, batch = _draw_other(rng, shape)
    position = rng.randrange(2)
    pairs = ((tuple(dims), tuple(map(labels.index, dims))) for dims in (contracted, batch))
    numbers = tuple(pair[::-1] if position else pair for pair in pairs)
    return Use({"dimension_numbers": numbers}, (Operand(other, dtype),), position)


def _dot_edges(lhs: Array, rhs: Array, *, dimension_numbers: DotDimensions) -> set[str]:
    return _einsum_edges(**_as_einsum((lhs.ndim, rhs.ndim), dimension_numbers))


def _dot_ruling(
    lhs: explicit.Type, rhs: explicit.Type, *, dimension_numbers: DotDimensions
) -> explicit.Ruling:
    ranks = len(lhs.shape), len(rhs.shape)
    return explicit.einsum(lhs, rhs, **_as_einsum(ranks, dimension_numbers))


_SUMS: dict[str, Any] = {"exact": sums_exactly, "kinds": "iufc", "linear": True}

OPS = (
    Op("dot_general", _dot, _dot_shape, _generate_dot, _dot_ruling, "OP-13", _dot_edges, **_SUMS),
    Op(
        "einsum",
        _einsum,
        _einsum_shape,
        _generate_einsum,
        explicit.einsum,
        "OP-13",
        _einsum_edges,
        **_SUMS,
    ),
)
