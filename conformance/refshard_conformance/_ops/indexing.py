"""Ops whose indices arrive at run time: dynamic slices, gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from random import Random
from typing import Any

import numpy as np

from refshard._internals import Array, Windows, given_starts
from refshard_conformance._ops import bounds, draw
from refshard_conformance._ops.description import (
    INDEX,
    DType,
    OpDescription,
    Role,
    Shape,
    Use,
    Wanted,
    named,
)

Ints = Sequence[int]
Starts = Sequence[int | None]  # None stands for the next scalar operand


def _box_edges(x: Shape, sizes: Shape, start_indices: Starts, scalars: Sequence[Array]) -> set[str]:
    starts = list(zip(x, sizes, given_starts(start_indices, scalars), strict=True))
    return named(
        out_of_range=any(s < -n or (s + n if s < 0 else s) > n - size for n, size, s in starts),
        negative_index=any(start < 0 for _, _, start in starts),
        run_time_index=scalars,
    )


def _draw_box(rng: Random, shape: Shape) -> tuple[Shape, Starts, tuple[Wanted, ...]]:
    cut = draw.subset(rng, range(len(shape)), 1)
    sizes = tuple(draw.part(rng, n) if dim in cut else n for dim, n in enumerate(shape))
    starts: list[int | None] = []
    scalars = []
    for dim, (n, size) in enumerate(zip(shape, sizes, strict=True)):
        start = draw.index(rng, n - size, 0.35 if dim in cut else 0.05)
        at_run_time = rng.random() < (0.7 if dim in cut else 0.15)
        starts.append(None if at_run_time else start)
        if at_run_time:
            scalars.append(Wanted((), INDEX, (start,)))
    return sizes, tuple(starts), tuple(scalars)


def _generate_dynamic_slice(rng: Random, shape: Shape, dtype: DType) -> Use:
    sizes, starts, scalars = _draw_box(rng, shape)
    return Use({"start_indices": starts, "slice_sizes": sizes}, scalars)


def _generate_update(rng: Random, shape: Shape, dtype: DType) -> Use:
    sizes, starts, scalars = _draw_box(rng, shape)
    return Use({"start_indices": starts}, (Wanted(sizes, dtype), *scalars))


def _repeats(places: Array) -> bool:
    return np.unique(places).size < places.size


def _windows_edges(windows: Windows, x: Shape, indices: Array, sizes: Shape, mode: str) -> set[str]:
    places, fits = windows.locate(x, indices, sizes)
    return {f"mode-{mode}"} | named(
        out_of_range=not fits.all(),
        repeated_indices=_repeats(places if mode == "clip" else places[fits]),
        batched=windows.batching,
        one_window=math.prod(indices.shape[:-1]) == 1,
        index_vectors=len(windows.start_map) > 1,
        indexed_window=any(sizes[dim] > 1 for dim in windows.start_map),
        partial_window=any(sizes[dim] < x[dim] for dim in windows.spanned(len(x))),
    )


def _draw_windows(rng: Random, shape: Shape) -> tuple[Windows, Shape, Shape]:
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
    windows = Windows(window_dims, collapsed, indexed, batching, index_batching)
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


def _index_operand(shape: Shape, vectors: list[tuple[int, ...]]) -> Wanted:
    return Wanted(shape, INDEX, tuple(start for vector in vectors for start in vector))


def _generate_gather(rng: Random, shape: Shape, dtype: DType) -> Use | None:
    if 0 in shape:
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
    return _windows_edges(Windows(*dimension_numbers), x.shape, indices, slice_sizes, mode)


def _generate_take(rng: Random, shape: Shape, dtype: DType) -> Use | None:
    if not any(shape):
        return None
    axis = rng.choice([dim for dim, n in enumerate(shape) if n])
    indices = tuple(draw.extent(rng) for _ in range(draw.seldom(rng, 1, 0, 2)))
    vectors = _draw_vectors(rng, math.prod(indices), [shape[axis] - 1])
    return Use({"axis": axis}, (_index_operand(indices, vectors),))


def _take_edges(x: Array, indices: Array, *, axis: int) -> set[str]:
    clamped = np.clip(indices, 0, x.shape[axis] - 1)
    return named(out_of_range=(clamped != indices).any(), repeated_indices=_repeats(clamped))


def _scatter_edges(
    x: Array, indices: Array, updates: Array, *, dimension_numbers: Sequence[Ints], mode: str
) -> set[str]:
    windows = Windows(*dimension_numbers)
    return _windows_edges(windows, x.shape, indices, windows.sizes(x.ndim, updates.shape), mode)


def _generate_scatter(
    rng: Random, shape: Shape, dtype: DType, overwrites: bool = False
) -> Use | None:
    if 0 in shape:
        return None
    windows, indices, sizes = _draw_windows(rng, shape)
    lasts = [shape[dim] - sizes[dim] for dim in windows.start_map]
    vectors = _draw_vectors(rng, math.prod(indices[:-1]), lasts)
    mode = draw.seldom(rng, "drop", "clip")
    if overwrites and len(vectors) > 1:
        vectors = _apart(vectors, lasts, [sizes[dim] for dim in windows.start_map])
        mode = "drop"
    updates = Wanted(windows.shape(shape, indices, sizes), dtype)
    params = {"dimension_numbers": tuple(windows), "mode": mode}
    return Use(params, (_index_operand(indices, vectors), updates))


def _writes_once(*arrays: Array, **params: Any) -> bool:
    return "repeated-indices" not in _scatter_edges(*arrays, **params)


_BOX_EDGES = ("out-of-range", "negative-index", "run-time-index")
_WINDOWS_EDGES = ("out-of-range", "batched", "indexed-window", "mode-clip")

_mover = partial(OpDescription, bound=bounds.moved, moves=True)
_combining = partial(OpDescription, generate=_generate_scatter, edges=_scatter_edges, kin="scatter")

DESCRIPTIONS = (
    _mover(
        "dynamic_slice",
        _generate_dynamic_slice,
        edges=lambda x, *scalars, start_indices, slice_sizes: _box_edges(
            x.shape, slice_sizes, start_indices, scalars
        ),
        weight=8,
        covers=_BOX_EDGES,
        explicit="EXPL-4",
        roles={"start_indices": Role.STARTS, "slice_sizes": Role.EXTENTS},
    ),
    _mover(
        "dynamic_update_slice",
        _generate_update,
        edges=lambda x, update, *scalars, start_indices: _box_edges(
            x.shape, update.shape, start_indices, scalars
        ),
        weight=16,
        covers=_BOX_EDGES,
        explicit="EXPL-3",
        roles={"start_indices": Role.STARTS},
    ),
    _mover(
        "take",
        _generate_take,
        edges=_take_edges,
        weight=3,
        kin="gather",
        explicit="EXPL-8",
        takes_out_sharding=True,
        roles={"axis": Role.DIMENSIONS},
    ),
    _mover(
        "gather",
        _generate_gather,
        edges=_gather_edges,
        weight=8,
        covers=(*_WINDOWS_EDGES, "repeated-indices", "mode-fill"),
        explicit="EXPL-8",
        roles={"slice_sizes": Role.EXTENTS},
    ),
    _mover(
        "scatter",
        partial(_generate_scatter, overwrites=True),
        edges=_scatter_edges,
        settled=_writes_once,
        weight=5,
        covers=(*_WINDOWS_EDGES, "mode-drop"),
    ),
    _combining(
        "scatter_add",
        bound=bounds.polynomial,
        linear=True,
        weight=5,
        covers=(*_WINDOWS_EDGES, "repeated-indices", "mode-drop"),
    ),
    _combining("scatter_mul", bound=bounds.polynomial),
    _combining("scatter_max", bound=bounds.extremum),
    _combining("scatter_min", bound=bounds.extremum),
)
