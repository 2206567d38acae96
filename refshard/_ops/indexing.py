"""Ops whose indices arrive at run time: dynamic slices, gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np

from refshard._core.dtypes import Array, widened
from refshard._core.limits import MAX_EXTENT, Shape
from refshard._ops import draw, explicit
from refshard._ops.op import (
    INDEX,
    Op,
    Operand,
    Params,
    Use,
    named,
    require,
    require_axes,
    require_each,
    sums_exactly,
)

Ints = Sequence[int]
Starts = Sequence[int | None]  # None stands for the next scalar operand


# Dynamic slices


def _given_starts(start_indices: Starts, scalars: Sequence[Array]) -> list[int]:
    run_time = iter(scalars)
    return [int(next(run_time)) if start is None else start for start in start_indices]


def _box(x: Shape, sizes: Shape, start_indices: Starts, scalars: Sequence[Array]) -> Any:
    box = []
    for n, size, start in zip(x, sizes, _given_starts(start_indices, scalars), strict=True):
        clamped = min(max(start + n if start < 0 else start, 0), n - size)
        box.append(slice(clamped, clamped + size))
    return (*box, ...)


def _box_edges(x: Shape, sizes: Shape, start_indices: Starts, scalars: Sequence[Array]) -> set[str]:
    starts = list(zip(x, sizes, _given_starts(start_indices, scalars), strict=True))
    return named(
        out_of_range=any(s < -n or (s + n if s < 0 else s) > n - size for n, size, s in starts),
        negative_index=any(start < 0 for _, _, start in starts),
        run_time_index=scalars,
    )


def _require_box(x: Shape, sizes: Shape, start_indices: Starts, scalars: Sequence[Shape]) -> None:
    require_each(len(x), start_indices=start_indices, sizes=sizes)
    fits = all(0 <= size <= n for size, n in zip(sizes, x, strict=True))
    require(fits, f"a box of {sizes} does not fit in {x}")
    require(
        list(scalars) == [()] * start_indices.count(None),
        f"each None in {start_indices} needs a scalar operand, but got shapes {scalars}",
    )


def _draw_box(rng: Random, shape: Shape) -> tuple[Shape, Starts, tuple[Operand, ...]]:
    cut = draw.subset(rng, range(len(shape)), 1)
    sizes = tuple(draw.part(rng, n) if dim in cut else n for dim, n in enumerate(shape))
    starts: list[int | None] = []
    scalars = []
    for dim, (n, size) in enumerate(zip(shape, sizes, strict=True)):
        start = draw.index(rng, n - size, 0.35 if dim in cut else 0.05)
        at_run_time = rng.random() < (0.7 if dim in cut else 0.15)
        starts.append(None if at_run_time else start)
        if at_run_time:
            scalars.append(Operand((), INDEX, (start,)))
    return sizes, tuple(starts), tuple(scalars)


def _dynamic_slice(x: Array, *scalars: Array, start_indices: Starts, slice_sizes: Shape) -> Any:
    return x[_box(x.shape, slice_sizes, start_indices, scalars)]


def _dynamic_slice_shape(
    x: Shape, *scalars: Shape, start_indices: Starts, slice_sizes: Shape
) -> Shape:
    _require_box(x, slice_sizes, start_indices, scalars)
    return slice_sizes


def _generate_dynamic_slice(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    if not shape:
        return None
    sizes, starts, scalars = _draw_box(rng, shape)
    return Use({"start_indices": starts, "slice_sizes": sizes}, scalars)


def _update(x: Array, update: Array, *scalars: Array, start_indices: Starts) -> Array:
    result = x.copy()
    result[_box(x.shape, update.shape, start_indices, scalars)] = update
    return result


def _update_shape(x: Shape, update: Shape, *scalars: Shape, start_indices: Starts) -> Shape:
    _require_box(x, update, start_indices, scalars)
    return x


def _generate_update(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    if not shape:
        return None
    sizes, starts, scalars = _draw_box(rng, shape)
    return Use({"start_indices": starts}, (Operand(sizes, dtype), *scalars))


# Gathers and scatters


def _signed(indices: Array) -> Array:
    """As int64. An index too large for that stays too large, and does not turn negative."""
    wide = widened(indices)
    return (np.minimum(wide, MAX_EXTENT) if wide.dtype.kind == "u" else wide).astype(np.int64)


class _Windows(NamedTuple):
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

    def edges(self, x: Shape, indices: Array, sizes: Shape, mode: str) -> set[str]:
        places, fits = self.locate(x, indices, sizes)
        return {f"mode-{mode}"} | named(
            out_of_range=not fits.all(),
            repeated_indices=_repeats(places if mode == "clip" else places[fits]),
            batched=self.batching,
            one_window=math.prod(indices.shape[:-1]) == 1,
            index_vectors=len(self.start_map) > 1,
            indexed_window=any(sizes[dim] > 1 for dim in self.start_map),
            partial_window=any(sizes[dim] < x[dim] for dim in self.spanned(len(x))),
        )


def _repeats(places: Array) -> bool:
    return np.unique(places).size < places.size


def _draw_windows(rng: Random, shape: Shape) -> tuple[_Windows, Shape, Shape]:
    """Dimension numbers, the shape of the indices and that of a window."""
    dims = draw.shuffled(rng, range(len(shape)))
    count = draw.seldom(rng, 1, min(2, len(dims)))
    indexed, rest = dims[:count], dims[count:]
    batching = rest[:1] if rng.random() < 0.35 else ()
    collapsed = tuple(sorted(dim for dim in indexed if rng.random() < 0.7))
    sizes = [n if rng.random() < 0.85 else draw.between(rng, 1, n) for n in shape]
    for dim in (*indexed, *batching):
        sizes[dim] = 1 if dim in (*collapsed, *batching) else draw.between(rng, 1, shape[dim])
    batch = [draw.extent(rng) for _ in range(draw.seldom(rng, 1, 0, 2))]
    index_batching = tuple(rng.randint(0, len(batch)) for _ in batching)
    for dim, index_dim in zip(batching, index_batching, strict=True):
        batch.insert(index_dim, shape[dim])
    spanned = len(shape) - len(collapsed) - len(batching)
    window_dims = tuple(sorted(rng.sample(range(len(batch) + spanned), spanned)))
    windows = _Windows(window_dims, collapsed, indexed, batching, index_batching)
    return windows, (*batch, count), tuple(sizes)


def _draw_vectors(rng: Random, count: int, lasts: Ints) -> list[tuple[int, ...]]:
    stray = rng.choice((0, 0.15, 0.4))
    return [tuple(draw.index(rng, last, stray) for last in lasts) for _ in range(count)]


def _apart(vectors: list[tuple[int, ...]], lasts: Ints, sizes: Ints) -> list[tuple[int, ...]]:
    """The vectors, with any whose window meets an earlier one moved out of range."""
    kept: list[tuple[int, ...]] = []
    result = []
    for vector in vectors:
        if any(all(np.abs(np.subtract(vector, other)) < sizes) for other in kept):
            vector = tuple(last + 1 for last in lasts)
        elif all(0 <= start <= last for start, last in zip(vector, lasts, strict=True)):
            kept.append(vector)
        result.append(vector)
    return result


def _index_operand(shape: Shape, vectors: list[tuple[int, ...]]) -> Operand:
    return Operand(shape, INDEX, tuple(start for vector in vectors for start in vector))


def _require_mode(mode: str, other: str) -> None:
    require(mode in ("clip", other), f"mode must be 'clip' or {other!r}, but is {mode!r}")


def _gather(
    x: Array, indices: Array, *, dimension_numbers: Sequence[Ints], slice_sizes: Shape, mode: str
) -> Array:
    places, fits = _Windows(*dimension_numbers).locate(x.shape, indices, slice_sizes)
    return np.where(fits | (mode == "clip"), x.ravel()[places], np.zeros((), x.dtype))


def _gather_shape(
    x: Shape, indices: Shape, *, dimension_numbers: Sequence[Ints], slice_sizes: Shape, mode: str
) -> Shape:
    _require_mode(mode, "fill")
    return _Windows(*dimension_numbers).shape(x, indices, slice_sizes)


def _generate_gather(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    if not shape or 0 in shape:
        return None
    windows, indices, sizes = _draw_windows(rng, shape)
    lasts = [shape[dim] - sizes[dim] for dim in windows.start_map]
    vectors = _draw_vectors(rng, math.prod(indices[:-1]), lasts)
    mode = rng.choice(("clip", "fill"))
    params = {"dimension_numbers": tuple(windows), "slice_sizes": sizes, "mode": mode}
    return Use(params, (_index_operand(indices, vectors),))


def _gather_edges(
    x: Array, indices: Array, *, dimension_numbers: Sequence[Ints], slice_sizes: Shape, mode: str
) -> set[str]:
    return _Windows(*dimension_numbers).edges(x.shape, indices, slice_sizes, mode)


def _take_shape(x: Shape, indices: Shape, *, axis: int) -> Shape:
    require_axes([axis], len(x), "axis")
    require(x[axis], f"dimension {axis} of {x} is empty, so there is nothing to take")
    return (*x[:axis], *indices, *x[axis + 1 :])


def _generate_take(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    if not any(shape):
        return None
    axis = rng.choice([dim for dim, n in enumerate(shape) if n])
    indices = tuple(draw.extent(rng) for _ in range(draw.seldom(rng, 1, 0, 2)))
    vectors = _draw_vectors(rng, math.prod(indices), [shape[axis] - 1])
    return Use({"axis": axis}, (_index_operand(indices, vectors),))


def _take_edges(x: Array, indices: Array, *, axis: int) -> set[str]:
    clamped = np.clip(indices, 0, x.shape[axis] - 1)
    return named(out_of_range=(clamped != indices).any(), repeated_indices=_repeats(clamped))


def _scatter_shape(
    x: Shape, indices: Shape, updates: Shape, *, dimension_numbers: Sequence[Ints], mode: str
) -> Shape:
    _require_mode(mode, "drop")
    windows = _Windows(*dimension_numbers)
    require_axes(windows.window_dims, len(updates), "window dimensions")
    wanted = windows.shape(x, indices, windows.sizes(len(x), updates))
    require(updates == wanted, f"the updates must have shape {wanted}, but have {updates}")
    return x


def _scatter_edges(
    x: Array, indices: Array, updates: Array, *, dimension_numbers: Sequence[Ints], mode: str
) -> set[str]:
    windows = _Windows(*dimension_numbers)
    return windows.edges(x.shape, indices, windows.sizes(x.ndim, updates.shape), mode)


def _sets_once(op: Op, arrays: Sequence[Array], params: Params) -> bool:
    return "repeated-indices" not in _scatter_edges(*arrays, **params)


def _scatter(name: str, ufunc: np.ufunc | None, **fields: Any) -> Op:
    """A scatter that combines with ``ufunc``, or if that is None overwrites."""

    def define(
        x: Array, indices: Array, updates: Array, *, dimension_numbers: Sequence[Ints], mode: str
    ) -> Array:
        windows = _Windows(*dimension_numbers)
        places, fits = windows.locate(x.shape, indices, windows.sizes(x.ndim, updates.shape))
        kept, result = fits | (mode == "clip"), widened(x).flatten()
        if ufunc is None:
            result[places[kept]] = widened(updates)[kept]
        else:
            ufunc.at(result, places[kept], widened(updates)[kept])
        return result.reshape(x.shape)

    def generate(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
        if not shape or 0 in shape:
            return None
        windows, indices, sizes = _draw_windows(rng, shape)
        lasts = [shape[dim] - sizes[dim] for dim in windows.start_map]
        vectors = _draw_vectors(rng, math.prod(indices[:-1]), lasts)
        mode = draw.seldom(rng, "drop", "clip")
        if ufunc is None and len(vectors) > 1:
            vectors = _apart(vectors, lasts, [sizes[dim] for dim in windows.start_map])
            mode = "drop"
        updates = Operand(windows.shape(shape, indices, sizes), dtype)
        params = {"dimension_numbers": tuple(windows), "mode": mode}
        return Use(params, (_index_operand(indices, vectors), updates))

    return Op(
        name,
        define,
        _scatter_shape,
        generate,
        explicit.scatter,
        "OP-9",
        _scatter_edges,
        data=(0, 2),
        **fields,
    )


OPS = (
    Op(
        "dynamic_slice",
        _dynamic_slice,
        _dynamic_slice_shape,
        _generate_dynamic_slice,
        explicit.kept,
        "OP-7",
        lambda x, *scalars, start_indices, slice_sizes: _box_edges(
            x.shape, slice_sizes, start_indices, scalars
        ),
        data=(0,),
        moves=True,
    ),
    Op(
        "dynamic_update_slice",
        _update,
        _update_shape,
        _generate_update,
        explicit.dynamic_update_slice,
        "OP-7",
        lambda x, update, *scalars, start_indices: _box_edges(
            x.shape, update.shape, start_indices, scalars
        ),
        data=(0, 1),
        moves=True,
    ),
    Op(
        "take",
        lambda x, indices, *, axis: np.take(x, _signed(indices), axis, mode="clip"),
        _take_shape,
        _generate_take,
        explicit.take,
        "OP-8",
        _take_edges,
        data=(0,),
        moves=True,
    ),
    Op(
        "gather",
        _gather,
        _gather_shape,
        _generate_gather,
        explicit.gather,
        "OP-8",
        _gather_edges,
        data=(0,),
        moves=True,
    ),
    _scatter("scatter", None, exact=_sets_once, moves=True),
    _scatter("scatter_add", np.add, exact=sums_exactly, kinds="iufc", linear=True),
    _scatter("scatter_mul", np.multiply, exact=sums_exactly, kinds="iuf"),
    _scatter("scatter_max", np.maximum, kinds="iuf"),
    _scatter("scatter_min", np.minimum, kinds="iuf"),
)
