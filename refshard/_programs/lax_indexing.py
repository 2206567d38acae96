"""``jax.lax``'s ops that rearrange, cut and index an array, as calls of the table's ops.

``indices_are_sorted`` and ``unique_indices`` are promises to JAX's compiler, and change nothing.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from refshard._core.dtypes import as_dtype, kind_of, shape_of
from refshard._core.limits import as_integers
from refshard._ops.op import require
from refshard._per_device.weak import is_weak
from refshard._programs.door import call, dimension_of, dtype_of, lying_as, number_beside
from refshard._programs.lax_math import Door, Ints, named


def transpose(operand: Any, permutation: Ints) -> Any:
    """The dimensions in another order."""
    return call("transpose", operand, permutation=permutation)


def reshape(
    operand: Any, new_sizes: Ints, dimensions: Ints | None = None, *, out_sharding: Any = None
) -> Any:
    """The elements in another shape, after a `transpose` by ``dimensions`` if they are given."""
    ordered = operand if dimensions is None else transpose(operand, dimensions)
    return call("reshape", ordered, new_sizes=new_sizes, out_sharding=out_sharding)


def broadcast_in_dim(
    operand: Any, shape: Ints, broadcast_dimensions: Ints, *, out_sharding: Any = None
) -> Any:
    """The operand repeated to fill ``shape``, in which its own are ``broadcast_dimensions``."""
    dims = as_integers(broadcast_dimensions, "broadcast_dimensions")
    if list(dims) != sorted(dims):  # the op takes them in ascending order
        operand = transpose(operand, np.argsort(dims).tolist())
    params = {"shape": shape, "broadcast_dimensions": sorted(dims)}
    return call("broadcast_in_dim", operand, **params, out_sharding=out_sharding)


def rev(operand: Any, dimensions: Ints) -> Any:
    """The operand reversed along these dimensions."""
    return call("rev", operand, dimensions=dimensions)


def concatenate(operands: Sequence[Any], dimension: int) -> Any:
    """The operands joined along a dimension."""
    return call("concatenate", *operands, dimension=dimension)


def pad(operand: Any, padding_value: Any, padding_config: Sequence[Ints]) -> Any:
    """The operand with (low, high, interior) elements added in each dimension."""
    return call("pad", operand, padding_value=padding_value, padding_config=padding_config)


def broadcasted_iota(
    dtype: DTypeLike, shape: Ints, dimension: int, *, out_sharding: Any = None
) -> Any:
    """An array in which each element is its index along ``dimension``."""
    params = {"dtype": as_dtype(dtype), "shape": shape, "dimension": dimension}
    return call("iota", **params, out_sharding=out_sharding)


def iota(dtype: DTypeLike, size: int) -> Any:
    """The vector 0, 1, ..., ``size - 1``."""
    return broadcasted_iota(dtype, (size,), 0)


# Slices


def _replaced(entries: Sequence[Any], axis: int, entry: Any) -> list[Any]:
    axis = dimension_of(axis, len(entries))
    return [*entries[:axis], entry, *entries[axis + 1 :]]


def _squeezed(operand: Any, axis: int) -> Any:
    axis = dimension_of(axis, operand.ndim)
    return reshape(operand, operand.shape[:axis] + operand.shape[axis + 1 :])


def slice(
    operand: Any, start_indices: Ints, limit_indices: Ints, strides: Ints | None = None
) -> Any:
    """The box from ``start_indices`` up to ``limit_indices``."""
    strides = [1] * len(shape_of(operand)) if strides is None else strides
    bounds = {"start_indices": start_indices, "limit_indices": limit_indices}
    return call("slice", operand, **bounds, strides=strides)


def slice_in_dim(
    operand: Any, start_index: int | None, limit_index: int | None, stride: int = 1, axis: int = 0
) -> Any:
    """`slice` along one dimension. A negative index counts from the end."""
    shape = shape_of(operand)
    extent = shape[dimension_of(axis, len(shape))]
    given = start_index or 0, extent if limit_index is None else limit_index
    start, limit = (n + extent if n < 0 else n for n in as_integers(given, "a slice's bounds"))
    starts, strides = [0] * len(shape), [1] * len(shape)
    return slice(
        operand,
        _replaced(starts, axis, start),
        _replaced(shape, axis, limit),
        _replaced(strides, axis, stride),
    )


def index_in_dim(operand: Any, index: int, axis: int = 0, keepdims: bool = True) -> Any:
    """One index of a dimension."""
    result = slice_in_dim(operand, index, index + 1 or None, 1, axis)
    return result if keepdims else _squeezed(result, axis)


def _starts(start_indices: Any, allow_negative_indices: bool) -> list[int]:
    starts = as_integers(list(start_indices), "start indices")
    allowed = np.broadcast_to(allow_negative_indices, len(starts))  # one flag, or one a dimension
    return [n if negative else max(n, 0) for n, negative in zip(starts, allowed, strict=True)]


def dynamic_slice(
    operand: Any, start_indices: Any, slice_sizes: Ints, *, allow_negative_indices: bool = True
) -> Any:
    """A box of ``slice_sizes``. Its start is clamped, so that it fits."""
    starts = _starts(start_indices, allow_negative_indices)
    return call("dynamic_slice", operand, start_indices=starts, slice_sizes=slice_sizes)


def dynamic_slice_in_dim(
    operand: Any,
    start_index: Any,
    slice_size: int,
    axis: int = 0,
    *,
    allow_negative_indices: bool = True,
) -> Any:
    """`dynamic_slice` along one dimension."""
    shape = shape_of(operand)
    starts, sizes = (
        _replaced([0] * len(shape), axis, start_index),
        _replaced(shape, axis, slice_size),
    )
    return dynamic_slice(operand, starts, sizes, allow_negative_indices=allow_negative_indices)


def dynamic_index_in_dim(
    operand: Any,
    index: Any,
    axis: int = 0,
    keepdims: bool = True,
    *,
    allow_negative_indices: bool = True,
) -> Any:
    """One index of a dimension, clamped."""
    result = dynamic_slice_in_dim(
        operand, index, 1, axis, allow_negative_indices=allow_negative_indices
    )
    return result if keepdims else _squeezed(result, axis)


def dynamic_update_slice(
    operand: Any, update: Any, start_indices: Any, *, allow_negative_indices: bool = True
) -> Any:
    """The operand with a box replaced by ``update``. Its start is clamped, so that it fits."""
    starts = _starts(start_indices, allow_negative_indices)
    return call("dynamic_update_slice", operand, update, start_indices=starts)


def dynamic_update_slice_in_dim(
    operand: Any, update: Any, start_index: Any, axis: int, *, allow_negative_indices: bool = True
) -> Any:
    """`dynamic_update_slice` along one dimension."""
    starts = _replaced([0] * len(shape_of(operand)), axis, start_index)
    return dynamic_update_slice(
        operand, update, starts, allow_negative_indices=allow_negative_indices
    )


def dynamic_update_index_in_dim(
    operand: Any, update: Any, index: Any, axis: int, *, allow_negative_indices: bool = True
) -> Any:
    """The operand with one index of a dimension replaced. ``update`` may lack that dimension."""
    shape, rank = shape_of(update), len(shape_of(operand))
    if is_weak(update):
        update = number_beside(np.asarray(update), dtype_of(operand))
    if len(shape) < rank:
        axis = dimension_of(axis, rank)
        update = reshape(update, (*shape[:axis], 1, *shape[axis:]))
    return dynamic_update_slice_in_dim(
        operand, update, index, axis, allow_negative_indices=allow_negative_indices
    )


# Gathers and scatters


class GatherDimensionNumbers(NamedTuple):
    """Which dimensions of a `gather` do what."""

    offset_dims: Ints
    collapsed_slice_dims: Ints
    start_index_map: Ints
    operand_batching_dims: Ints = ()
    start_indices_batching_dims: Ints = ()


class ScatterDimensionNumbers(NamedTuple):
    """Which dimensions of a `scatter` do what."""

    update_window_dims: Ints
    inserted_window_dims: Ints
    scatter_dims_to_operand_dims: Ints
    operand_batching_dims: Ints = ()
    scatter_indices_batching_dims: Ints = ()


class GatherScatterMode(enum.Enum):
    """What becomes of a window that does not fit."""

    CLIP = enum.auto()
    FILL_OR_DROP = enum.auto()
    PROMISE_IN_BOUNDS = enum.auto()


_Mode = GatherScatterMode | str | None
_MODES = {
    "clip": GatherScatterMode.CLIP,
    "fill": GatherScatterMode.FILL_OR_DROP,
    "drop": GatherScatterMode.FILL_OR_DROP,
    "promise_in_bounds": GatherScatterMode.PROMISE_IN_BOUNDS,
}


def _mode(mode: _Mode) -> GatherScatterMode | None:
    if isinstance(mode, GatherScatterMode | None):
        return mode
    require(mode in _MODES, f"mode must be one of {', '.join(_MODES)}, but is {mode!r}")
    return _MODES[mode]


def _default_fill(dtype: np.dtype[Any]) -> Any:
    kind = kind_of(dtype)
    if kind in "iu":
        return np.iinfo(dtype).min if kind == "i" else np.iinfo(dtype).max
    return True if kind == "b" else np.nan


def gather(
    operand: Any,
    start_indices: Any,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Ints,
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: _Mode = None,
    fill_value: Any = None,
) -> Any:
    """A window of the operand for each index vector. One out of range is clamped or filled."""
    params = {"dimension_numbers": dimension_numbers, "slice_sizes": slice_sizes}
    result = call("gather", operand, start_indices, **params, mode="clip")
    if _mode(mode) is not GatherScatterMode.FILL_OR_DROP:
        return result
    # The op fills with zeros, so a gather of True tells which windows fit.
    everywhere = np.ones(shape_of(operand), bool)
    fits = call("gather", everywhere, np.asarray(start_indices), **params, mode="fill")
    fill = np.asarray(_default_fill(result.dtype) if fill_value is None else fill_value)
    return lying_as(result, np.where(fits, np.asarray(result), fill.astype(result.dtype)))


def _scatter(name: str) -> Door:
    def door(
        operand: Any,
        scatter_indices: Any,
        updates: Any,
        dimension_numbers: ScatterDimensionNumbers,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: _Mode = None,
    ) -> Any:
        mode = "clip" if _mode(mode) is GatherScatterMode.CLIP else "drop"
        operands = operand, scatter_indices, updates
        return call(name, *operands, dimension_numbers=dimension_numbers, mode=mode)

    return named(name, door)


scatter, scatter_add, scatter_mul = map(_scatter, ("scatter", "scatter_add", "scatter_mul"))
scatter_max, scatter_min = map(_scatter, ("scatter_max", "scatter_min"))
