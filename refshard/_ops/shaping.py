"""Ops that rearrange, cut and pad an array as their parameters say; iota."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from random import Random
from typing import Any

import numpy as np

from refshard._core.dtypes import Array, kind_of
from refshard._core.limits import Shape
from refshard._ops import draw, explicit
from refshard._ops.op import (
    Op,
    Operand,
    Params,
    Use,
    dtype_named,
    exact_limit,
    named,
    require,
    require_axes,
    require_each,
)

Ints = Sequence[int]
PaddingConfig = Sequence[tuple[int, int, int]]  # low, high and interior, for each dimension


def _transpose_shape(x: Shape, *, permutation: Ints) -> Shape:
    require_each(len(x), permutation=permutation)
    require_axes(permutation, len(x), "permutation")
    return tuple(x[dim] for dim in permutation)


def _generate_transpose(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    if len(shape) < 2:
        return None
    order = draw.shuffled(rng, range(len(shape)))
    return Use({"permutation": order[::-1] if order == tuple(sorted(order)) else order})


def _reshape_shape(x: Shape, *, new_sizes: Shape) -> Shape:
    require(
        math.prod(x) == math.prod(new_sizes) and min(new_sizes, default=0) >= 0,
        f"new_sizes {new_sizes} must hold the {math.prod(x)} elements of {x}",
    )
    return new_sizes


def _generate_reshape(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use:
    """Merges a run of dimensions and splits it anew; either may be trivial."""
    start = rng.randrange(len(shape) or 1)
    stop = rng.randint(start + 1, len(shape) or 1)
    left, factors = math.prod(shape[start:stop]), []
    for _ in range(rng.choice((0, 1, 1, 2) if stop - start > 1 else (1, 1, 2))):
        proper = [n for n in range(2, left) if left % n == 0]
        factors.append(rng.choice(proper) if proper and rng.random() < 0.85 else 1)
        left //= factors[-1]
    middle = draw.shuffled(rng, [*factors, left])
    return Use({"new_sizes": (*shape[:start], *middle, *shape[stop:])})


def _reshape_edges(x: Array, *, new_sizes: Shape) -> set[str]:
    before, after = (set(np.cumprod((1, *sizes)).tolist()) for sizes in (x.shape, new_sizes))
    return named(splitting=after - before, merging=before - after)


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


def _generate_broadcast(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use:
    rank = len(shape) + rng.choice((0, 1) if 1 in shape else (1, 1, 1, 2))
    dims = tuple(sorted(rng.sample(range(rank), len(shape))))
    old = {dim: n for dim, n in zip(dims, shape, strict=True) if n != 1}
    new = tuple(old.get(dim, draw.extent(rng)) for dim in range(rank))
    return Use({"shape": new, "broadcast_dimensions": dims})


def _rev_shape(x: Shape, *, dimensions: Ints) -> Shape:
    require_axes(dimensions, len(x), "dimensions")
    return x


def _generate_rev(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    return Use({"dimensions": draw.subset(rng, range(len(shape)), 1)}) if shape else None


def _roll_shape(x: Shape, *, shift: int, axis: int) -> Shape:
    require_axes([axis], len(x), "axis")
    require(isinstance(shift, int), f"shift must be an integer, but is {shift!r}")
    return x


def _generate_roll(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    if not shape:
        return None
    axis = rng.randrange(len(shape))
    shift = rng.choice((-1, 1)) * draw.between(rng, 1, shape[axis] + 1)
    return Use({"shift": shift, "axis": axis})


def _concatenate_shape(*shapes: Shape, dimension: int) -> Shape:
    require(shapes, "it needs an operand")
    for shape in shapes:
        require_axes([dimension], len(shape), "dimension")
    rest = {(shape[:dimension], shape[dimension + 1 :]) for shape in shapes}
    require(len(rest) == 1, f"shapes {shapes} may differ in dimension {dimension} only")
    before, after = rest.pop()
    return (*before, sum(shape[dimension] for shape in shapes), *after)


def _generate_concatenate(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    if not shape:
        return None
    dim = rng.randrange(len(shape))
    extents = [rng.choice((shape[dim], draw.extent(rng))) for _ in range(rng.choice((1, 1, 2)))]
    further = tuple(Operand((*shape[:dim], n, *shape[dim + 1 :]), dtype) for n in extents)
    return Use({"dimension": dim}, further, rng.randint(0, len(further)))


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


def _generate_slice(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    if not shape:
        return None
    cuts = [(0, n, 1) for n in shape]
    for dim in draw.subset(rng, range(len(shape)), 1):
        size = draw.part(rng, shape[dim])
        start = draw.between(rng, 0, shape[dim] - size)
        cuts[dim] = start, start + size, draw.seldom(rng, 1, 2, 2, 3, 5)
    names = "start_indices", "limit_indices", "strides"
    return Use(dict(zip(names, zip(*cuts, strict=True), strict=True)))


def _slice_edges(x: Array, *, start_indices: Ints, limit_indices: Ints, strides: Ints) -> set[str]:
    cuts = list(map(range, start_indices, limit_indices, strides))
    return named(
        strided=any(cut.step > 1 for cut in cuts),
        strided_single=any(cut.step > 1 and len(cut) == 1 for cut in cuts),
    )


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


def _generate_pad(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    if not shape:
        return None
    config = [(0, 0, 0)] * len(shape)
    for dim in draw.subset(rng, range(len(shape)), 1):
        interior = draw.seldom(rng, 0, 1, 1, 2)
        n = dilated(shape[dim], interior + 1)
        low = rng.choice((0, 1, -min(n, 1), rng.randint(-n, n)))
        high = rng.choice((0, -low, 2, rng.randint(-n, n), draw.extent(rng) - low - n))
        config[dim] = low, max(high, -n, int(n > 0) - low - n), interior
    value = rng.choice((0, 1) if kind_of(dtype) in "bu" else (0, -1))
    return Use({"padding_value": value, "padding_config": tuple(config)})


def _pad_edges(x: Array, *, padding_value: float, padding_config: PaddingConfig) -> set[str]:
    return named(
        negative_padding=any(min(low, high) < 0 for low, high, _ in padding_config),
        interior_padding=any(interior for _, _, interior in padding_config),
        interior_and_low=any(interior and low > 0 for low, _, interior in padding_config),
        shift=any(low == -high != 0 for low, high, _ in padding_config),
        interior_single=any(c[2] and n == 1 for c, n in zip(padding_config, x.shape, strict=True)),
    )


def _iota_shape(*, dtype: str, shape: Shape, dimension: int) -> Shape:
    require_axes([dimension], len(shape), "dimension")
    require(min(shape) >= 0, f"shape {shape} has a negative extent")
    return shape


def _iota(*, dtype: str, shape: Shape, dimension: int) -> Array:
    return _broadcast(np.arange(shape[dimension]), shape=shape, broadcast_dimensions=[dimension])


def _generate_iota(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    """An array like the given one, so that a later op can combine the two."""
    if not shape:
        return None
    params = {"dtype": dtype.name, "shape": shape, "dimension": rng.randrange(len(shape))}
    return Use(params, position=None)


def _counts_exactly(op: Op, arrays: Sequence[Array], params: Params) -> bool:
    last = params["shape"][params["dimension"]] - 1
    return bool(last <= exact_limit(dtype_named(params["dtype"])))


_mover = partial(Op, moves=True)

OPS = (
    _mover(
        "transpose",
        lambda x, *, permutation: x.transpose(permutation),
        _transpose_shape,
        _generate_transpose,
        explicit.transpose,
        "OP-5",
    ),
    _mover(
        "reshape",
        lambda x, *, new_sizes: x.reshape(new_sizes),
        _reshape_shape,
        _generate_reshape,
        explicit.reshape,
        "OP-5",
        _reshape_edges,
    ),
    _mover(
        "broadcast_in_dim",
        _broadcast,
        _broadcast_shape,
        _generate_broadcast,
        explicit.broadcast_in_dim,
        "OP-5",
    ),
    _mover(
        "rev",
        lambda x, *, dimensions: np.flip(x, dimensions),
        _rev_shape,
        _generate_rev,
        explicit.kept,
        "OP-5",
    ),
    _mover(
        "roll",
        np.roll,
        _roll_shape,
        _generate_roll,
        explicit.roll,
        "OP-5",
        lambda x, *, shift, axis: named(full_turn=abs(shift) >= x.shape[axis]),
    ),
    _mover(
        "concatenate",
        lambda *arrays, dimension: np.concatenate(arrays, dimension),
        _concatenate_shape,
        _generate_concatenate,
        explicit.alike,
        "OP-5",
        lambda *arrays, dimension: named(unequal_parts=len({x.shape for x in arrays}) > 1),
    ),
    _mover(
        "slice",
        _slice,
        _slice_shape,
        _generate_slice,
        explicit.kept,
        "OP-6",
        _slice_edges,
    ),
    _mover("pad", pad, _pad_shape, _generate_pad, explicit.kept, "OP-6", _pad_edges),
    Op(
        "iota",
        _iota,
        _iota_shape,
        _generate_iota,
        explicit.iota,
        "OP-5",
        exact=_counts_exactly,
        dtype=lambda dtype, **_: dtype_named(dtype),
        kinds="iuf",
    ),
)
