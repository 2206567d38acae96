"""The Layout: which box of an array each device holds. Every notation resolves to one."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Literal, get_args

import numpy as np

from refshard._core.device import Ints
from refshard._core.errors import IndivisibleError, ShardingError, listing, wrong_type
from refshard._core.frozen import Frozen, read_only, repeated
from refshard._core.limits import Shape
from refshard._core.reduction import Reduction

Uneven = Literal["reject", "pad", "nested"]
Index = tuple[slice, ...]

_INT64 = np.dtype(np.int64)
_POLICIES = get_args(Uneven)
_FEW_DEVICES = 256  # up to here, the overhead of NumPy calls outweighs their work


def _locked(values: Ints) -> Ints:
    """As int64, copied unless locked already, so that the caller's array stays the caller's."""
    if isinstance(values, np.ndarray) and not values.flags.writeable and values.dtype == _INT64:
        return values.view()
    return read_only(np.array(values, np.int64))


class Layout(Frozen):
    """For one global shape, a row for each device, in mesh order.

    The device of row ``r`` is ``device_ids[r]``. It holds the box from ``starts[r]`` up to
    ``stops[r]`` of term ``term_ids[r]``. The array is the ``reduction`` of its terms; when
    nothing is pending, ``reduction`` is None and every term id is 0. ``tiles`` says how many
    ways each dimension is cut.

    Two layouts are equal when they give the same devices the same boxes and terms, in
    whichever order the rows stand. A sharding's ``layout`` makes one; the constructor is internal.
    """

    shape: Shape
    tiles: tuple[int, ...]
    device_ids: Ints
    starts: Ints
    stops: Ints
    reduction: Reduction | None
    _grid: tuple[Sequence[int], Sequence[Sequence[int]]] | None = None  # see `equal_blocks`

    def __init__(
        self,
        shape: Shape,
        tiles: tuple[int, ...],
        device_ids: Ints,
        starts: Ints,
        stops: Ints,
        term_ids: Ints | None = None,
        reduction: Reduction | None = None,
    ) -> None:
        self.__dict__.update(
            shape=tuple(shape),
            tiles=tuple(tiles),
            device_ids=_locked(device_ids),
            starts=_locked(starts),
            stops=_locked(stops),
            reduction=reduction,
        )
        if term_ids is not None:
            self.__dict__["term_ids"] = _locked(term_ids)

    @property
    def num_devices(self) -> int:
        return len(self.device_ids)

    @cached_property
    def term_ids(self) -> Ints:
        return repeated(0, self.device_ids.shape)

    @property
    def num_terms(self) -> int:
        return 1 if self.reduction is None else int(self.term_ids.max()) + 1

    @cached_property
    def shard_shape(self) -> Shape:
        """The shape of the largest shard, which under ``pad`` is that of every buffer."""
        return tuple((self.stops - self.starts).max(axis=0).tolist())

    @cached_property
    def _replicas(self) -> tuple[Ints, Ints]:
        keys = np.vstack([self.starts.T, self.stops.T, self.term_ids])
        order = np.lexsort(keys)  # stable, so replicas stay in mesh order
        rank = np.arange(len(order))
        ordered = keys[:, order]
        opens_group = np.r_[True, (ordered[:, 1:] != ordered[:, :-1]).any(axis=0)]
        group_start = np.maximum.accumulate(np.where(opens_group, rank, 0))
        replica_ids, first_rows = np.empty_like(rank), np.empty_like(rank)
        replica_ids[order] = rank - group_start
        first_rows[order] = order[group_start]
        return read_only(replica_ids), read_only(first_rows)

    @property
    def replica_ids(self) -> Ints:
        """For each row, how many earlier rows hold the same box of the same term."""
        return self._replicas[0]

    @property
    def first_replicas(self) -> Ints:
        """For each row, the first row that holds the same box of the same term."""
        return self._replicas[1]

    @cached_property
    def indices(self) -> tuple[Index, ...]:
        """Each row's box as slices; ``slice(None)`` for a dimension that is not cut."""
        if not self.shape:
            return ((),) * self.num_devices
        columns = [
            [slice(None)] * self.num_devices if ways == 1 else map(slice, starts, stops)
            for ways, starts, stops in zip(
                self.tiles, self.starts.T.tolist(), self.stops.T.tolist(), strict=True
            )
        ]
        return tuple(zip(*columns, strict=True))

    def _key(self) -> tuple[object, ...]:
        order = np.argsort(self.device_ids)
        columns = (self.device_ids, self.starts, self.stops, self.term_ids)
        return self.shape, self.reduction, *(column[order].tobytes() for column in columns)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[object, ...]:
        rows = self.device_ids, self.starts, self.stops, self.term_ids
        return Layout, (self.shape, self.tiles, *rows, self.reduction)

    def _repr_svg_(self) -> str | None:
        from refshard._oracle.picture import layout_svg

        return layout_svg(self, repr(self))

    def __repr__(self) -> str:
        pending = f", {self.reduction} of {self.num_terms} terms" if self.reduction else ""
        return (
            f"Layout(shape={self.shape}, tiles={self.tiles}, {self.num_devices} devices{pending})"
        )


def take_rows(layout: Layout, rows: Ints, device_ids: Ints) -> Layout:
    """The layout in which ``device_ids[k]`` holds what row ``rows[k]`` held."""
    return Layout(
        layout.shape,
        layout.tiles,
        device_ids,
        layout.starts[rows],
        layout.stops[rows],
        layout.term_ids[rows],
        layout.reduction,
    )


OR_UNEVEN = ", or uneven='pad' or 'nested'"


def check_divisible(shape: Shape, dim: int, ways: int) -> None:
    if shape[dim] % ways:
        raise IndivisibleError(
            "LAYOUT-5",
            f"dimension {dim} of shape {shape} is cut {ways} ways, which does not divide "
            f"{shape[dim]}; use a multiple of {ways}{OR_UNEVEN}",
        )


def _cut(edges: Ints, ways: int) -> Ints:
    """Cuts each interval into ``ways`` chunks of ceil(length / ways); late ones fall short."""
    lengths = np.diff(edges)[:, None]
    chunks = -(-lengths // ways)
    steps = np.arange(ways)
    whole = lengths // np.maximum(chunks, 1)
    # Clipping the step first keeps the product within int64 at the largest extents.
    offsets = np.where(steps > whole, lengths, np.minimum(steps, whole) * chunks)
    return np.append(edges[:-1, None] + offsets, edges[-1])


def _edges(shape: Shape, dim: int, factors: Sequence[int], uneven: Uneven) -> Ints:
    """Where the tiles of a dimension begin, and then where the last one ends."""
    extent, ways = shape[dim], math.prod(factors)
    if extent % ways == 0:
        return np.arange(ways + 1) * (extent // ways)
    if uneven == "reject":
        check_divisible(shape, dim, ways)
    edges = np.array([0, extent])
    for factor in factors if uneven == "nested" else [ways]:
        edges = _cut(edges, factor)
    return edges


def _over_grid(values: Ints, axes: Sequence[int], grid: Sequence[int]) -> Ints:
    """Views values numbered along ``axes``, major first, so that they broadcast over the grid."""
    others = [axis for axis in range(len(grid)) if axis not in axes]
    order = [*axes, *others]
    spread = values.reshape([grid[axis] for axis in axes] + [1] * len(others))
    return spread.transpose([order.index(axis) for axis in range(len(grid))])


def _bounds(
    shape: Shape, grid: Sequence[int], dim_axes: Sequence[Sequence[int]], uneven: Uneven
) -> Ints:
    """Starts and stops, as ``[2, dimension, row]``: each fill is then one contiguous write."""
    bounds = np.empty((2, len(shape), *grid), np.int64)
    for dim, axes in enumerate(dim_axes):
        if axes:
            edges = _edges(shape, dim, [grid[axis] for axis in axes], uneven)
            bounds[0, dim] = _over_grid(edges[:-1], axes, grid)
            bounds[1, dim] = _over_grid(edges[1:], axes, grid)
        else:
            bounds[0, dim] = 0
            bounds[1, dim] = shape[dim]
    return read_only(bounds).reshape(2, len(shape), math.prod(grid))


@lru_cache(maxsize=1024)
def _unit_bounds(grid: Shape, dim_axes: tuple[Shape, ...]) -> tuple[Shape, Ints]:
    """The tiles, and the bounds at one element a tile, of which any even shape's are a multiple."""
    tiles = _tiles(grid, dim_axes)
    return tiles, _bounds(tiles, grid, dim_axes, "reject")


def _tiles(grid: Sequence[int], dim_axes: Sequence[Sequence[int]]) -> Shape:
    return tuple([math.prod([grid[axis] for axis in axes]) for axes in dim_axes])


def _tiles_and_bounds(
    shape: Shape, grid: Sequence[int], dim_axes: Sequence[Sequence[int]], uneven: Uneven
) -> tuple[Shape, Ints]:
    if math.prod(grid) <= _FEW_DEVICES:
        tiles, unit = _unit_bounds(tuple(grid), tuple(map(tuple, dim_axes)))
        if not any(map(operator.mod, shape, tiles)):
            steps = np.array(list(map(operator.floordiv, shape, tiles)), np.int64)
            return tiles, read_only(unit * steps[:, None])
    return _tiles(grid, dim_axes), _bounds(shape, grid, dim_axes, uneven)


def grid_layout(
    shape: Shape,
    grid: Sequence[int],
    dim_axes: Sequence[Sequence[int]],
    device_ids: Ints,
    *,
    uneven: Uneven = "reject",
    pending: Sequence[int] = (),
    reduction: Reduction = "sum",
) -> Layout:
    """The layout over a row-major grid of devices, whose axes are given by number.

    ``dim_axes[d]`` cut dimension ``d``, major first; ``pending`` axes number the terms of a
    reduction; the rest replicate. The caller has checked that no axis is used twice.
    """
    if uneven not in _POLICIES:
        raise ShardingError("USE-1", f"uneven is one of {listing(_POLICIES)}, not {uneven!r}")
    if 1 in grid:  # size-1 axes change nothing, and without them the grid fits NumPy's rank
        kept = [axis for axis, size in enumerate(grid) if size > 1]
        dim_axes = [[kept.index(axis) for axis in axes if grid[axis] > 1] for axes in dim_axes]
        pending = [kept.index(axis) for axis in pending if grid[axis] > 1]
        grid = [grid[axis] for axis in kept]

    tiles, bounds = _tiles_and_bounds(shape, grid, dim_axes, uneven)
    rows = device_ids, bounds[0].T, bounds[1].T
    if pending:
        terms = _over_grid(np.arange(math.prod(grid[axis] for axis in pending)), pending, grid)
        term_ids = read_only(np.broadcast_to(terms, grid).flatten())
        layout = Layout(shape, tiles, *rows, term_ids, reduction)
    else:
        layout = Layout(shape, tiles, *rows)
    layout.__dict__["_grid"] = grid, [pending, *dim_axes]
    return layout


def equal_blocks(layout: Layout) -> bool:
    """Whether `grid_layout` cut it evenly. Then its grid tells what would take a search."""
    return layout._grid is not None and not any(map(operator.mod, layout.shape, layout.tiles))


def grid_holders(layout: Layout) -> Ints:
    """Of a layout with `equal_blocks`, the rows that hold each tile of each term, ascending."""
    grid, groups = layout._grid or ((), ())
    used = [axis for axes in groups for axis in axes]
    order = used + [axis for axis in range(len(grid)) if axis not in used]
    rows = np.arange(layout.num_devices).reshape(grid).transpose(order)
    return rows.reshape(math.prod(grid[axis] for axis in used), -1)


def row_of(layout: Layout, device: int) -> int | None:
    """The row of a device id, if it has one."""
    if isinstance(device, bool) or not isinstance(device, int | np.integer):
        raise wrong_type("device", "a device id", device)
    rows = np.flatnonzero(layout.device_ids == device)
    return int(rows[0]) if len(rows) else None
