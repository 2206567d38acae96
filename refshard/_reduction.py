"""Pending reductions: combining terms into a value, and splitting a value into terms."""

from __future__ import annotations

from typing import Literal

import numpy as np

from refshard._dtypes import Array, kind_of, widened
from refshard._errors import ShardingError

Reduction = Literal["sum", "mean", "max", "min", "product"]

NEUTRAL = {"sum": 0, "product": 1}

_UFUNCS: dict[Reduction, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "product": np.multiply,
}


def _check_numeric(array: Array, reduction: Reduction) -> None:
    if kind_of(array.dtype) not in "biufc":
        raise ShardingError(
            "UNRED-1", f"a pending {reduction} needs numbers, but the dtype is {array.dtype}"
        )


def combine(terms: Array, reduction: Reduction, axis: int | tuple[int, ...] = 0) -> Array:
    """Reduces along ``axis`` in the terms' dtype: integers wrap, floats are rounded once."""
    _check_numeric(terms, reduction)
    with np.errstate(all="ignore"):
        result = np.asarray(_UFUNCS[reduction].reduce(widened(terms), axis=axis))
        if reduction == "mean" and result.size:
            result = np.asarray(result / (terms.size // result.size))
        return result.astype(terms.dtype)


def filler(value: Array, reduction: Reduction) -> Array:
    """What every term but the first holds, so that the terms reduce to ``value``."""
    _check_numeric(value, reduction)
    neutral = NEUTRAL.get(reduction)
    if neutral is None:
        return value
    return np.broadcast_to(np.array(neutral).astype(value.dtype), value.shape)
