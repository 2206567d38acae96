"""Pending reductions: combining terms into a value, and splitting a value into terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from refshard._dtypes import Array, chunks, kind_of, widened
from refshard._errors import ShardingError
from refshard._frozen import read_only, repeated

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


def reduced(terms: Sequence[Array], reduction: Reduction) -> Array:
    """`combine` for read-only terms that are separate arrays, without stacking them whole."""
    if len(terms) == 1:
        return terms[0]
    result = np.empty(terms[0].shape, terms[0].dtype)
    for at in chunks(result.shape):
        stacked = np.stack([term[at].ravel() for term in terms])
        result[at] = combine(stacked, reduction).reshape(result[at].shape)
    return read_only(result)


def filler(value: Array, reduction: Reduction) -> Array:
    """What every term but the first holds, so that the terms reduce to ``value``."""
    _check_numeric(value, reduction)
    neutral = NEUTRAL.get(reduction)
    if neutral is None:
        return value
    if repeated(neutral, (), value.dtype).item() != neutral:
        raise ShardingError(
            "UNRED-3",
            f"{value.dtype} has no {neutral} for the other terms; cast to a dtype that has",
        )
    return repeated(neutral, value.shape, value.dtype)
