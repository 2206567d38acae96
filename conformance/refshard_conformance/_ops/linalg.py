"""Triangular solves and Cholesky factors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from random import Random

import numpy as np

from refshard._internals import Array, Op, hermitian_part, kind_of
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._ops import bounds
from refshard_conformance._ops.bounds import Bounded, Params
from refshard_conformance._ops.description import (
    DType,
    OpDescription,
    Role,
    Shape,
    Use,
    Wanted,
    named,
)

_SOLVE_FLAGS = ("left_side", "lower", "transpose_a", "unit_diagonal")
_MOST_ELEMENTS = 144  # of drawn matrices, which an id writes out


def _draw_matrices(rng: Random, batch: Shape, n: int, dtype: DType) -> Array | None:
    """Matrices of small whole numbers, whose triangles are well conditioned."""
    shape = (*batch, n, n)
    if dtype.itemsize < 4 or not 0 < math.prod(shape) <= _MOST_ELEMENTS:
        return None
    matrices = np.reshape(rng.choices((-1, 0, 1), k=math.prod(shape)), shape)
    matrices[..., range(n), range(n)] = np.reshape(
        rng.choices((2, 3, 4), k=math.prod(shape[:-1])), shape[:-1]
    )
    return matrices


def _wanted(matrices: Array, dtype: DType) -> Wanted:
    return Wanted(matrices.shape, dtype, tuple(matrices.ravel().tolist()))


def _generate_cholesky(rng: Random, shape: Shape, dtype: DType) -> Use | None:
    """Few operands are positive definite, so the given one only lends its extents."""
    drawn = _draw_matrices(rng, shape[:-2], shape[-1], dtype)
    if drawn is None:
        return None
    return Use({}, (_wanted(np.tril(drawn) @ np.tril(drawn).mT, dtype),), None)


def _generate_solve(rng: Random, shape: Shape, dtype: DType) -> Use | None:
    flags = {name: rng.random() < 0.5 for name in _SOLVE_FLAGS}
    drawn = _draw_matrices(rng, shape[:-2], shape[-2 if flags["left_side"] else -1], dtype)
    return None if drawn is None else Use(flags, (_wanted(drawn, dtype),), 1)


def _roundings(n: int, result: Array) -> int:
    """Enough for substitution in any order, and for inverting blocks of the diagonal first."""
    return (n + 2) ** 2 * (4 if kind_of(result.dtype) == "c" else 1)


def _cholesky_bound(
    op: Op, operands: Sequence[Bounded], params: Params, result: Array
) -> Array | None:
    """The factor is that of a nearby matrix, and the condition number magnifies the distance."""
    bounds.discontinuous(op, operands, params, result)
    if not result.size:
        return None
    eigenvalues = np.linalg.eigvalsh(hermitian_part(operands[0].value))[..., None, :]
    least, greatest = eigenvalues[..., :1], eigenvalues[..., -1:]
    if not (least > 0).all():
        raise InvalidCase("cholesky has an answer only for positive definite matrices")
    size = np.sqrt(greatest) * greatest / least
    error = bounds.rounding(result.dtype, _roundings(result.shape[-1], result), size, greatest)
    error = np.tril(np.broadcast_to(error, result.shape))
    return bounds.narrow_enough(op, error, bounds.magnitude(result), result)


def _solve_bound(
    op: Op, operands: Sequence[Bounded], params: Params, result: Array
) -> Array | None:
    """The same solve with no cancellation bounds every partial result, and every error's growth."""
    a, b = operands
    bounds.discontinuous(op, [a], params, result)
    n = a.value.shape[-1]
    uncancelled = abs(bounds.as_float(a.value)) * (2 * np.eye(n) - 1)
    with np.errstate(all="ignore"):
        inherited = op.define(uncancelled, b.margin, **params)
        size = op.define(uncancelled, bounds.magnitude(b.value), **params) + inherited
    if not np.isfinite(size).all():
        raise InvalidCase("triangular_solve has no answer for a singular matrix")
    peak = size * max(1, bounds.magnitude(a.value).max(initial=0))
    error = inherited + bounds.rounding(result.dtype, _roundings(n, result), size, peak)
    return bounds.narrow_enough(op, error, bounds.magnitude(result), result)


_on_matrices = partial(
    OpDescription,
    edges=lambda a, *_, **flags: named(batched=a.ndim > 2),
    settled=bounds.are_finite,
    rounds=True,
    least_rank=2,
    ranks=(2, 3, 3),
)

DESCRIPTIONS = (
    _on_matrices("cholesky", _generate_cholesky, _cholesky_bound),
    _on_matrices(
        "triangular_solve",
        _generate_solve,
        _solve_bound,
        weight=2,
        roles=dict.fromkeys(_SOLVE_FLAGS, Role.AMOUNTS),
    ),
)
