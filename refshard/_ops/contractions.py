"""Sums of products: dot_general, einsum and ragged_dot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refshard._core.dtypes import Array, widened
from refshard._core.limits import Shape
from refshard._ops import explicit
from refshard._ops.op import Ints, Op, require, require_axes

DotDimensions = tuple[tuple[Ints, Ints], tuple[Ints, Ints]]  # contracting, then batch


def _einsum(*arrays: Array, inputs: Sequence[Ints], output: Ints) -> Any:
    pairs = zip(map(widened, arrays), map(list, inputs), strict=True)
    arguments: list[Any] = [item for pair in pairs for item in pair]
    return np.einsum(*arguments, list(output))


def _einsum_shape(*operands: Shape, inputs: Sequence[Ints], output: Ints) -> Shape:
    require(
        operands and list(map(len, operands)) == list(map(len, inputs)),
        f"inputs {inputs} must label each dimension of {operands}",
    )
    extents: dict[int, int] = {}
    for shape, labels in zip(operands, inputs, strict=True):
        for n, label in zip(shape, labels, strict=True):
            require(0 <= label < 26, f"labels run from 0 to 25, but one is {label}")
            first = extents.setdefault(label, n)
            require(first == n, f"label {label} has two extents, {first} and {n}")
    require(
        len(set(output)) == len(output) and extents.keys() >= set(output),
        f"output {output} must be distinct labels of the inputs",
    )
    return tuple(extents[label] for label in output)


def dot_as_einsum(ranks: tuple[int, int], dimension_numbers: DotDimensions) -> dict[str, Any]:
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
    return _einsum(lhs, rhs, **dot_as_einsum((lhs.ndim, rhs.ndim), dimension_numbers))


def _dot_shape(lhs: Shape, rhs: Shape, *, dimension_numbers: DotDimensions) -> Shape:
    return _einsum_shape(lhs, rhs, **dot_as_einsum((len(lhs), len(rhs)), dimension_numbers))


def _dot_ruling(
    lhs: explicit.Type, rhs: explicit.Type, *, dimension_numbers: DotDimensions
) -> explicit.Ruling:
    ranks = len(lhs.shape), len(rhs.shape)
    return explicit.einsum(lhs, rhs, **dot_as_einsum(ranks, dimension_numbers))


def _ragged_dot(lhs: Array, rhs: Array, group_sizes: Array) -> Array:
    result = np.zeros((len(lhs), rhs.shape[2]), widened(lhs).dtype)
    start = 0
    for matrix, size in zip(widened(rhs), group_sizes.tolist(), strict=True):
        require(size >= 0, f"ragged_dot: a group cannot have {size} rows")
        result[start : start + size] = widened(lhs[start : start + size]) @ matrix
        start += size
    return result


def _ragged_dot_shape(lhs: Shape, rhs: Shape, group_sizes: Shape) -> Shape:
    require(
        (len(lhs), len(rhs)) == (2, 3) and rhs[:2] == (*group_sizes, lhs[1]),
        f"it needs shapes (m, k), (g, k, n) and (g,), but got {lhs}, {rhs} and {group_sizes}",
    )
    return lhs[0], rhs[2]


OPS = (
    Op("dot_general", _dot, _dot_shape, _dot_ruling, "OP-13", kinds="iufc"),
    Op("einsum", _einsum, _einsum_shape, explicit.einsum, "OP-13", kinds="iufc"),
    Op("ragged_dot", _ragged_dot, _ragged_dot_shape, None, "SPECIAL-5", kinds="if", data=(0, 1)),
)
