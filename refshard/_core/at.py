"""What ``x.at[index]`` computes, on NumPy arrays.

An index out of range is an ``IndexError``, unless a ``mode`` says what to do with it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from refshard._core.dtypes import Array, kind_of
from refshard._core.errors import wrong_type

_SPARING = "fill", "drop", "fill_or_drop"


def _in_range(x: Array, index: Any, mode: Any, wraps: bool) -> tuple[Any, list[int]]:
    """The index under a mode, and for each dimension whether it now needs a spare last place.

    Integers out of range are clipped, or else sent to that place.
    """
    name = getattr(mode, "name", mode or "promise_in_bounds").lower()
    if name not in ("clip", "promise_in_bounds", *_SPARING):
        raise wrong_type("mode", "'clip', 'fill', 'drop' or 'promise_in_bounds'", mode)
    spare = [0] * x.ndim
    if name == "promise_in_bounds" and wraps:
        return index, spare
    entries = list(index) if isinstance(index, tuple) else [index]
    arrays = list(map(np.asarray, entries))
    ranks = [
        array.ndim if array.dtype == bool else int(entry is not None and entry is not ...)
        for entry, array in zip(entries, arrays, strict=True)
    ]
    dim = 0
    for k, array in enumerate(arrays):
        if array.dtype.kind in "iu":
            extent, given = x.shape[dim], array.astype(np.int64)
            given = np.where(wraps & (given < 0), given + extent, given)
            if name == "clip":
                entries[k] = given.clip(0, extent - 1)
            else:
                entries[k] = np.where((given < 0) | (given >= extent), extent, given)
                spare[dim] = int(name in _SPARING)
        dim += x.ndim - sum(ranks) if entries[k] is ... else ranks[k]
    return tuple(entries), spare


def _corner(x: Array) -> Any:
    """Where ``x`` lies in an array that has spare places."""
    return (*map(slice, x.shape), ...)


def _grown(x: Array, spare: list[int], fill_value: Any) -> Array:
    grown = np.full(np.add(x.shape, spare), fill_value, x.dtype)
    grown[_corner(x)] = x
    return grown


def _default_fill(dtype: np.dtype[Any]) -> Any:
    kind = kind_of(dtype)
    if kind in "iu":
        return np.iinfo(dtype).min if kind == "i" else np.iinfo(dtype).max
    return True if kind == "b" else np.nan


def taken(x: Array, index: Any, mode: Any, wraps: bool, fill_value: Any) -> Any:
    index, spare = _in_range(x, index, mode, wraps)
    if any(spare):
        x = _grown(x, spare, _default_fill(x.dtype) if fill_value is None else fill_value)
    return x[index]


def updated(
    combine: np.ufunc | None, x: Array, index: Any, values: Any, mode: Any, wraps: bool
) -> Array:
    """A copy of ``x`` with ``values`` set at the index, or combined with what is there."""
    index, spare = _in_range(x, index, mode, wraps)
    result = _grown(x, spare, 0) if any(spare) else x.copy()
    if combine is None:
        result[index] = values
    else:
        combine.at(result, index, values)
    return np.asarray(result[_corner(x)])
