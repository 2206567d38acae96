"""Ops that rearrange, cut and pad an array as their parameters say; iota."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refshard._core.dtypes import Array
from refshard._core.limits import Shape
from refshard._ops import explicit
from refshard._ops.op import Ints, Op, dtype_named, require, require_axes, require_each

PaddingConfig = Sequence[tuple[int, int, int]]  # low, high and interior, for each dimension


def _transpose_shape(x: Shape, *, permutation: Ints) -> Shape:
    require_each(len(x), permutation=permutation)
    require_axes(permutation, len(x), "permutation")
    return tuple(x[dim] for dim in permutation)


def _reshape_shape(x: Shape, *, new_sizes: Shape) -> Shape:
    require(
        math.prod(x) == math.prod(new_sizes) and min(new_sizes, default=0) >= 0,
        f"new_sizes {new_sizes} must hold the {math.prod(x)} elements of {x}",
    )
    return new_sizes


def _broadcast(x: Array, *, shape: Shape, broadcast_dimensions: Ints) -> Array:
    new = [dim for dim in range(len(shape)) if dim not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _broadcast_shape(x: Shape, *, shape: Shape, broadcast_dimensions: Ints) -> Shape:
    dims = list(broadcast_dimensions)
    require_each(len(x), broadcast_dimensions=dims)
    require_axes(dims, len(shape), "broadcast_dimensions")
    require(
        dims == sorted(dims)
        and min(shape, default=0) >= 0
        and all(n in (1, shape[dim]) for n, dim in zip(x, dims, strict=True)),
        f"dimensions {dims} of {shape} must ascend, and match {x} wherever that is not 1",
    )
    return shape


def _rev_shape(x: Shape, *, dimensions: Ints) -> Shape:
    require_axes(dimensions, len(x), "dimensions")
    return x


def _roll_shape(x: Shape, *, shift: int, axis: int) -> Shape:
    require_axes([axis], len(x), "axis")
    require(isinstance(shift, int), f"shift must be an integer, but is {shift!r}")
    return x


def _concatenate_shape(*operands: Shape, dimension: int) -> Shape:
    require(operands, "it needs an operand")
    for shape in operands:
        require_axes([dimension], len(shape), "dimension")
    rest = {(shape[:dimension], shape[dimension + 1 :]) for shape in operands}
    require(len(rest) == 1, f"shapes {operands} may differ in dimension {dimension} only")
    before, after = rest.pop()
    return (*before, sum(shape[dimension] for shape in operands), *after)


def _slice(x: Array, *, start_indices: Ints, limit_indices: Ints, strides: Ints) -> Array:
    return x[tuple(map(slice, start_indices, limit_indices, strides))]


def _slice_shape(x: Shape, *, start_indices: Ints, limit_indices: Ints, strides: Ints) -> Shape:
    require_each(len(x), start_indices=start_indices, limit_indices=limit_indices, strides=strides)
    cuts = list(zip(start_indices, limit_indices, strides, strict=True))
    for n, (start, limit, stride) in zip(x, cuts, strict=True):
        require(
            0 <= start <= limit <= n and stride > 0,
            f"{start}:{limit}:{stride} must run forwards within an extent of {n}",
        )
    return tuple(len(range(*cut)) for cut in cuts)


def dilated(extent: int, factor: int) -> int:
    """The extent once ``factor - 1`` holes lie between each pair of neighbours."""
    return max(0, (extent - 1) * factor + 1)


def pad(x: Array, *, padding_value: Any, padding_config: PaddingConfig) -> Array:
    for dim, (low, high, interior) in enumerate(padding_config):
        size = low + dilated(x.shape[dim], interior + 1) + high
        places = low + np.arange(x.shape[dim]) * (interior + 1)
        inside = (places >= 0) & (places < size)
        shape = (*x.shape[:dim], max(size, 0), *x.shape[dim + 1 :])
        padded = np.full(shape, np.asarray(padding_value).astype(x.dtype))
        padded.swapaxes(0, dim)[places[inside]] = x.swapaxes(0, dim)[inside]
        x = padded
    return x


def _pad_shape(x: Shape, *, padding_value: float, padding_config: PaddingConfig) -> Shape:
    require_each(len(x), padding_config=padding_config)
    pairs = zip(x, padding_config, strict=True)
    shape = tuple(low + dilated(n, interior + 1) + high for n, (low, high, interior) in pairs)
    require(
        all(n >= 0 for n in shape) and all(interior >= 0 for _, _, interior in padding_config),
        f"{padding_config} makes {x} into {shape}; no extent or interior padding may be negative",
    )
    return shape


def _iota_shape(*, dtype: str, shape: Shape, dimension: int) -> Shape:
    require_axes([dimension], len(shape), "dimension")
    require(min(shape) >= 0, f"shape {shape} has a negative extent")
    return shape


def _iota(*, dtype: str, shape: Shape, dimension: int) -> Array:
    return _broadcast(np.arange(shape[dimension]), shape=shape, broadcast_dimensions=[dimension])


OPS = (
    Op(
        "transpose",
        lambda x, *, permutation: x.transpose(permutation),
        _transpose_shape,
        explicit.transpose,
        "OP-5",
    ),
    Op(
        "reshape",
        lambda x, *, new_sizes: x.reshape(new_sizes),
        _reshape_shape,
        explicit.reshape,
        "OP-5",
    ),
    Op("broadcast_in_dim", _broadcast, _broadcast_shape, explicit.broadcast_in_dim, "OP-5"),
    Op("rev", lambda x, *, dimensions: np.flip(x, dimensions), _rev_shape, explicit.kept, "OP-5"),
    Op("roll", np.roll, _roll_shape, explicit.roll, "OP-5"),
    Op(
        "concatenate",
        lambda *arrays, dimension: np.concatenate(arrays, dimension),
        _concatenate_shape,
        explicit.alike,
        "OP-5",
    ),
    Op("slice", _slice, _slice_shape, explicit.kept, "OP-6"),
    Op("pad", pad, _pad_shape, explicit.kept, "OP-6"),
    Op(
        "iota",
        _iota,
        _iota_shape,
        explicit.iota,
        "OP-5",
        dtype=lambda dtype, **_: dtype_named(dtype),
        kinds="iuf",
    ),
)
