"""Triangular solves and Cholesky factors, of the matrices in the last two dimensions."""

from __future__ import annotations

import numpy as np

from refshard._core.dtypes import Array, widened
from refshard._core.limits import Shape
from refshard._ops.op import Op, require


def _square_shape(a: Shape) -> Shape:
    require(len(a) >= 2 and a[-1] == a[-2], f"{a} must end in square matrices")
    return a


def hermitian_part(a: Array) -> Array:
    return np.asarray((widened(a) + widened(a).mT.conj()) / 2)


def _cholesky(a: Array) -> Array:
    """Column by column. A matrix that is not positive definite gives NaN."""
    rest, factor = hermitian_part(a), np.zeros_like(widened(a))
    for j in range(a.shape[-1]):
        column = rest[..., j:, j : j + 1] / np.sqrt(rest[..., j : j + 1, j : j + 1].real)
        factor[..., j:, j : j + 1] = column
        rest[..., j:, j:] -= column * column.mT.conj()
    return factor


def _triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool
) -> Array:
    """By substitution. A solve on the right is one on the left, with everything transposed."""
    a, x = widened(a), widened(b).copy()
    if bool(transpose_a) == bool(left_side):
        a, lower = a.mT, not lower
    rows = x if left_side else x.mT  # a view, so solving for it fills in x
    n = a.shape[-1]
    for i in range(n) if lower else reversed(range(n)):
        row = slice(i, i + 1)
        solved = slice(0, i) if lower else slice(i + 1, n)
        rows[..., row, :] -= a[..., row, solved] @ rows[..., solved, :]
        if not unit_diagonal:
            rows[..., row, :] /= a[..., row, row]
    return x


def _solve_shape(
    a: Shape, b: Shape, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool
) -> Shape:
    _square_shape(a)
    require(
        len(a) == len(b) and a[:-2] == b[:-2] and a[-1] == b[-2 if left_side else -1],
        f"{a} and {b} must have one batch, and matrices that can be multiplied",
    )
    return b


OPS = (
    Op("cholesky", _cholesky, _square_shape, None, "SPECIAL-6", kinds="fc"),
    Op("triangular_solve", _triangular_solve, _solve_shape, None, "SPECIAL-6", kinds="fc"),
)
