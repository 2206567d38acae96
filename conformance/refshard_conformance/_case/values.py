"""Input values. They are functions of a case's id, and the same in every release."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from refshard._internals import Array, kind_of
from refshard_backends._protocol.timing import scrambled

MOST_ELEMENTS = 2**28  # in an input or a result

# Short names, as in HLO. Ids use them.
DTYPES = {
    "bool": "bool",
    **{f"s{bits}": f"int{bits}" for bits in (4, 8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (4, 8, 16, 32, 64)},
    "f8e4m3fn": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"c{bits}": f"complex{bits}" for bits in (64, 128)},
}


def exact_limit(dtype: np.dtype[Any]) -> int:
    """The dtype holds every integer from 0 up to this one."""
    kind = kind_of(dtype)
    if kind == "b":
        return 1
    if kind in "iu":
        return int(ml_dtypes.iinfo(dtype).max)
    return 1 << (int(ml_dtypes.finfo(dtype).nmant) + 1)


def _cast(numbers: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "c":
        return (numbers - 1j * numbers[::-1]).astype(dtype)
    return numbers.astype(dtype)


def _position(count: int, dtype: np.dtype[Any], number: int) -> Array:
    """1, 2, 3, ..., from 101 for the second input, and so on; scrambled if they do not fit."""
    first, limit = 100 * number + 1, exact_limit(dtype)
    if first + count - 1 <= limit:
        return _cast(np.arange(first, first + count), dtype)
    return _cast(scrambled(count, number) % (limit + 1), dtype)


def _small(count: int, dtype: np.dtype[Any], number: int) -> Array:
    """From -3 to 4 (0 to 4 unsigned), with repeats: sums and products of them stay exact."""
    low, high = {"b": (0, 1), "u": (0, 4)}.get(kind_of(dtype), (-3, 4))
    return _cast(scrambled(count, number) % (high - low + 1) + low, dtype)


def _shuffled(count: int, dtype: np.dtype[Any], number: int) -> Array:
    """The `position` values in no order, for sorts and maxima."""
    return _position(count, dtype, number)[np.argsort(scrambled(count, number), kind="stable")]


def _edge(count: int, dtype: np.dtype[Any], number: int) -> Array:
    """The `position` values, with every other one a value that a careless move would change."""
    values, kind = _position(count, dtype, number), kind_of(dtype)
    if kind == "b":
        return values
    if kind in "iu":
        bounds = ml_dtypes.iinfo(dtype)
        special: list[float] = [bounds.max, bounds.min, bounds.max - 1]
    else:
        info = ml_dtypes.finfo(dtype)
        subnormal, above_one = float(info.smallest_subnormal), 1 + float(info.eps)
        special = [-0.0, subnormal, math.inf, math.nan, above_one, -math.inf, float(info.max)]
    values[::2] = np.resize(np.array(special, dtype), len(values[::2]))
    return values


FILLS = {"position": _position, "small": _small, "shuffled": _shuffled, "edge": _edge}


def make_values(
    dtype: str, shape: tuple[int, ...], fill: str | tuple[Any, ...], number: int
) -> Array:
    """Input ``number`` of a case: a named fill, or literal values in row-major order."""
    if isinstance(fill, tuple):
        return np.array(fill, dtype).reshape(shape)
    return FILLS[fill](math.prod(shape), np.dtype(dtype), number).reshape(shape)
