"""Ops whose indices arrive at run time: dynamic slices, gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refshard._core.dtypes import Array, widened
from refshard._core.limits import MAX_EXTENT, Shape
from refshard._ops import explicit
from refshard._ops.op import Ints, Op, require, require_axes, require_each

Starts = Sequence[int | None]  # None stands for the next scalar operand


# Dynamic slices


def given_starts(start_indices: Starts, scalars: Sequence[Array]) -> list[int]:
    run_time = iter(scalars)
    return [int(next(run_time)) if start is None else start for start in start_indices]


def _box(x: Shape, sizes: Shape, start_indices: Starts, scalars: Sequence[Array]) -> Any:
    box = []
    for n, size, start in zip(x, sizes, given_starts(start_indices, scalars), strict=True):
        clamped = min(max(start + n if start < 0 else start, 0), n - size)
        box.append(slice(clamped, clamped + size))
    return (*box, ...)


def _require_box(x: Shape, sizes: Shape, start_indices: Starts, scalars: Sequence[Shape]) -> None:
    require_each(len(x), start_indices=start_indices, sizes=sizes)
    fits = all(0 <= size <= n for size, n in zip(sizes, x, strict=True))
    require(fits, f"a box of {sizes} does not fit in {x}")
    require(
        list(scalars) == [()] * start_indices.count(None),
        f"each None in {start_indices} needs a scalar operand, but got shapes {scalars}",
    )


def _dynamic_slice(x: Array, *scalars: Array, start_indices: Starts, slice_sizes: Shape) -> Any:
    return x[_box(x.shape, slice_sizes, start_indices, scalars)]


def _dynamic_slice_shape(
    x: Shape, *scalars: Shape, start_indices: Starts, slice_sizes: Shape
) -> Shape:
    _require_box(x, slice_sizes, start_indices, scalars)
    return slice_sizes


def _update(x: Array, update: Array, *scalars: Array, start_indices: Starts) -> Array:
    result = x.copy()
    result[_box(x.shape, update.shape, start_indices, scalars)] = update
    return result


def _update_shape(x: Shape, update: Shape, *scalars: Shape, start_indices: Starts) -> Shape:
    _require_box(x, update, start_indices, scalars)
    return x


# Gathers and scatters


def _signed(indices: Array) -> Array:
    """As int64. An index too large for that stays too large, and does not turn negative."""
    wide = widened(indices)
    return (np.minimum(wide, MAX_EXTENT) if wide.dtype.kind == "u" else wide).astype(np.int64)


class Windows(NamedTuple):
    """Windows into an operand, one for each index vector: a gather's result, a scatter's updates.

    The fields are a gather's dimension numbers. Index vectors lie along the last dimension.
    """

    window_dims: Ints  # of the windows' array; the others are those of the indices
    collapsed: Ints  # of the operand, where a window has extent 1 and no dimension
    start_map: Ints  # of the operand, one for each entry of an index vector
    batching: Ints  # of the operand, which run in step with ...
    index_batching: Ints  # ... these of the indices

    def spanned(self, rank: int) -> list[int]:
        return [dim for dim in range(rank) if dim not in (*self.collapsed, *self.batching)]

    def sizes(self, rank: int, windows: Shape) -> Shape:
        """A window's extent in each dimension of the operand."""
        extents = (windows[dim] for dim in self.window_dims)
        spans = dict(zip(self.spanned(rank), extents, strict=True))
        return tuple(spans.get(dim, 1) for dim in range(rank))

    def shape(self, x: Shape, indices: Shape, sizes: Shape) -> Shape:
        require_each(len(x), slice_sizes=sizes)
        require(
            indices[-1:] == (len(self.start_map),),
            f"indices of shape {indices} must end in vectors of {len(self.start_map)}",
        )
        require_axes([*self.collapsed, *self.batching], len(x), "collapsed and batching dimensions")
        require_axes([*self.start_map, *self.batching], len(x), "indexed and batching dimensions")
        require_axes(self.index_batching, len(indices) - 1, "the indices' batching dimensions")
        spanned = self.spanned(len(x))
        rank = len(indices) - 1 + len(spanned)
        require_each(len(spanned), window_dimensions=self.window_dims)
        require_axes(self.window_dims, rank, "window dimensions")
        require(list(self.window_dims) == sorted(self.window_dims), "window dimensions must ascend")
        require(
            [x[dim] for dim in self.batching] == [indices[dim] for dim in self.index_batching],
            f"the batching dimensions of {x} and {indices} must have equal extents",
        )
        require(
            all(0 <= n <= x[dim] and (n == 1 or dim in spanned) for dim, n in enumerate(sizes)),
            f"a window of {sizes} must fit in {x}, and be 1 in collapsed and batching dimensions",
        )
        batch, window = iter(indices), (sizes[dim] for dim in spanned)
        return tuple(next(window if dim in self.window_dims else batch) for dim in range(rank))

    def locate(self, x: Shape, indices: Array, sizes: Shape) -> tuple[Array, Array]:
        """Each element's flat place in the operand, once clamped, and whether its window fits."""
        shape = self.shape(x, indices.shape, sizes)
        grid = np.indices(shape, sparse=True)
        batch = [grid[dim] for dim in range(len(shape)) if dim not in self.window_dims]
        strides = [math.prod(x[dim + 1 :]) for dim in range(len(x))]
        places, fits = np.zeros(shape, np.int64), np.ones(shape, np.bool_)
        for entry, dim in enumerate(self.start_map):
            start = _signed(indices)[(*batch, entry)]
            clamped = np.clip(start, 0, x[dim] - sizes[dim])
            places += clamped * strides[dim]
            fits &= clamped == start
        for dim, index_dim in zip(self.batching, self.index_batching, strict=True):
            places += batch[index_dim] * strides[dim]
        for dim, window_dim in zip(self.spanned(len(x)), self.window_dims, strict=True):
            places += grid[window_dim] * strides[dim]
        return places, fits


def _require_mode(mode: str, other: str) -> None:
    require(mode in ("clip", other), f"mode must be 'clip' or {other!r}, but is {mode!r}")


def _gather(
    x: Array, indices: Array, *, dimension_numbers: Sequence[Ints], slice_sizes: Shape, mode: str
) -> Array:
    places, fits = Windows(*dimension_numbers).locate(x.shape, indices, slice_sizes)
    return np.where(fits | (mode == "clip"), x.ravel()[places], np.zeros((), x.dtype))


def _gather_shape(
    x: Shape, indices: Shape, *, dimension_numbers: Sequence[Ints], slice_sizes: Shape, mode: str
) -> Shape:
    _require_mode(mode, "fill")
    return Windows(*dimension_numbers).shape(x, indices, slice_sizes)


def _take(x: Array, indices: Array, *, axis: int) -> Any:
    return np.take(x, _signed(indices), axis, mode="clip")


def _take_shape(x: Shape, indices: Shape, *, axis: int) -> Shape:
    require_axes([axis], len(x), "axis")
    require(x[axis], f"dimension {axis} of {x} is empty, so there is nothing to take")
    return (*x[:axis], *indices, *x[axis + 1 :])


def _scatter_shape(
    x: Shape, indices: Shape, updates: Shape, *, dimension_numbers: Sequence[Ints], mode: str
) -> Shape:
    _require_mode(mode, "drop")
    windows = Windows(*dimension_numbers)
    require_axes(windows.window_dims, len(updates), "window dimensions")
    wanted = windows.shape(x, indices, windows.sizes(len(x), updates))
    require(updates == wanted, f"the updates must have shape {wanted}, but have {updates}")
    return x


def _scatter(name: str, ufunc: np.ufunc | None, kinds: str) -> Op:
    """A scatter that combines with ``ufunc``, or if that is None overwrites."""

    def define(
        x: Array, indices: Array, updates: Array, *, dimension_numbers: Sequence[Ints], mode: str
    ) -> Array:
        windows = Windows(*dimension_numbers)
        places, fits = windows.locate(x.shape, indices, windows.sizes(x.ndim, updates.shape))
        kept, result = fits | (mode == "clip"), widened(x).flatten()
        if ufunc is None:
            result[places[kept]] = widened(updates)[kept]
        else:
            ufunc.at(result, places[kept], widened(updates)[kept])
        return result.reshape(x.shape)

    return Op(name, define, _scatter_shape, explicit.scatter, "OP-9", kinds=kinds, data=(0, 2))


OPS = (
    Op("dynamic_slice", _dynamic_slice, _dynamic_slice_shape, explicit.kept, "OP-7", data=(0,)),
    Op(
        "dynamic_update_slice",
        _update,
        _update_shape,
        explicit.dynamic_update_slice,
        "OP-7",
        data=(0, 1),
    ),
    Op("take", _take, _take_shape, explicit.take, "OP-8", data=(0,)),
    Op("gather", _gather, _gather_shape, explicit.gather, "OP-8", data=(0,)),
    _scatter("scatter", None, "biufc"),
    _scatter("scatter_add", np.add, "iufc"),
    _scatter("scatter_mul", np.multiply, "iuf"),
    _scatter("scatter_max", np.maximum, "iuf"),
    _scatter("scatter_min", np.minimum, "iuf"),
)
