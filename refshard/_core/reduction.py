"""Pending reductions: combining terms into a value, and splitting a value into terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from refshard._core.copy import in_shares
from refshard._core.dtypes import Array, chunks, kind_of, widest
from refshard._core.errors import ShardingError
from refshard._core.frozen import read_only, repeated

Reduction = Literal["sum", "mean", "max", "min", "product"]

NEUTRAL = {"sum": 0, "product": 1}

_SMALL = 1024  # elements in a term, below which stacking is quicker than a call for each term
_PIECE = 2**19  # bytes of running total: few enough for the cache, enough for threads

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


def _working_dtype(dtype: np.dtype[Any], reduction: Reduction) -> np.dtype[Any]:
    """The widest type, unless NumPy gets the same answer in the type itself."""
    wraps = dtype.kind in "iu" and reduction != "mean"
    selects = dtype == np.float32 and reduction in ("max", "min")
    return dtype if wraps or selects else widest(dtype)


def combine(terms: Array, reduction: Reduction, axis: int | tuple[int, ...] = 0) -> Array:
    """Reduces along ``axis`` in the terms' dtype: integers wrap, floats are rounded once."""
    _check_numeric(terms, reduction)
    with np.errstate(all="ignore"):
        working = terms.astype(_working_dtype(terms.dtype, reduction), copy=False)
        total = working.dtype.type if working.dtype.kind in "iu" else None  # or NumPy widens it
        result = np.asarray(_UFUNCS[reduction].reduce(working, axis, total))
        if reduction == "mean" and result.size:
            result = np.asarray(result / (terms.size // result.size))
        return result.astype(terms.dtype, copy=False)


def combine_apart(terms: Sequence[Array], reduction: Reduction) -> Array:
    """`combine` for terms that are separate arrays. Large ones are never stacked."""
    first, ufunc = terms[0], _UFUNCS[reduction]
    if first.size < _SMALL:
        return combine(np.array([term.ravel() for term in terms]), reduction).reshape(first.shape)
    _check_numeric(first, reduction)
    result, working = np.empty(first.shape, first.dtype), _working_dtype(first.dtype, reduction)
    pieces = list(chunks(result.shape, _PIECE // working.itemsize))
    in_place = working == result.dtype

    def combine_share(share: int, shares: int) -> None:
        scratch = np.empty(0 if in_place else first[pieces[0]].shape, working)
        with np.errstate(all="ignore"):
            for at in pieces[len(pieces) * share // shares : len(pieces) * (share + 1) // shares]:
                total = result[at] if in_place else scratch[: len(result[at])]
                so_far = first[at] if ufunc.identity is None else ufunc.identity
                for term in terms:
                    so_far = ufunc(
                        so_far, term[at], out=total, dtype=working.type, casting="unsafe"
                    )
                if reduction == "mean":
                    result[at] = total / len(terms)
                elif not in_place:
                    result[at] = total

    in_shares(combine_share, first.nbytes * len(terms))
    return result


def reduced(terms: Sequence[Array], reduction: Reduction) -> Array:
    """The read-only value of read-only terms."""
    return terms[0] if len(terms) == 1 else read_only(combine_apart(terms, reduction))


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
