"""The Layout: which box of an array each device holds. Every notation resolves to one.

`grid_layout` is the definition, by the rules of `docs/spec/layouts.md`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, Literal, get_args

import numpy as np

from refshard._core import hooks
from refshard._core.device import Ints
from refshard._core.errors import IndivisibleError, ShardingError, listing, wrong_type
from refshard._core.frozen import Frozen, read_only, repeated
from refshard._core.limits import Shape
from refshard._core.reduction import Reduction

Uneven = Literal["reject", "pad", "nested"]
Index = tuple[slice, ...]

OR_UNEVEN = ", or uneven='pad' or 'nested'"
_POLICIES = get_args(Uneven)


def _locked(values: Ints) -> Ints:
    """As int64, copied unless locked already, so that the caller's array stays the caller's."""
    if isinstance(values, np.ndarray) and not values.flags.writeable and values.dtype == np.int64:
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
        """Zeros, unless the constructor was given others."""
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
        return hooks.picture_in_notebook(self)

    def __repr__(self) -> str:
        pending = f", {self.reduction} of {self.num_terms} terms" if self.reduction else ""
        return (
            f"Layout(shape={self.shape}, tiles={self.tiles}, {self.num_devices} devices{pending})"
        )


def mixed_radix(digits: Sequence[Any], radices: Sequence[int]) -> Any:
    """The number that has these digits, the first most significant. Digits may be arrays."""
    number = digits[0] if digits else 0
    for digit, radix in zip(digits[1:], radices[1:], strict=True):
        number = number * radix + digit
    return number


def check_uneven(uneven: Uneven) -> None:
    if uneven not in _POLICIES:
        raise ShardingError("USE-1", f"uneven is one of {listing(_POLICIES)}, not {uneven!r}")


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

    ``dim_axes[d]`` cut dimension ``d``, and the ``pending`` axes number the terms of a reduction.
    The other axes replicate (LAYOUT-3). The caller has checked that no axis is used twice.
    """
    check_uneven(uneven)
    if 1 in grid:  # size-1 axes change nothing, and without them the grid fits NumPy's rank
        kept = [axis for axis, size in enumerate(grid) if size > 1]
        dim_axes = [[kept.index(axis) for axis in axes if grid[axis] > 1] for axes in dim_axes]
        pending = [kept.index(axis) for axis in pending if grid[axis] > 1]
        grid = [grid[axis] for axis in kept]

    coordinates = _coordinates(tuple(grid))
    starts = np.empty((len(shape), *grid), np.int64)
    stops = np.empty_like(starts)
    tiles = []
    for dim, axes in enumerate(dim_axes):
        sizes = [grid[axis] for axis in axes]
        # LAYOUT-2: a device's tile is its coordinates on these axes, read as a mixed-radix number.
        tile = mixed_radix([coordinates[axis] for axis in axes], sizes)
        edges = _edges(shape, dim, sizes, uneven)
        starts[dim], stops[dim] = edges[tile], edges[1:][tile]
        tiles.append(len(edges) - 1)
    starts = read_only(starts).reshape(len(shape), len(device_ids)).T  # a row for each device
    stops = read_only(stops).reshape(len(shape), len(device_ids)).T
    if not pending:
        return Layout(shape, tuple(tiles), device_ids, starts, stops)
    term = mixed_radix([coordinates[axis] for axis in pending], [grid[axis] for axis in pending])
    term_ids = np.broadcast_to(term, grid).ravel()
    return Layout(shape, tuple(tiles), device_ids, starts, stops, term_ids, reduction)


@lru_cache(maxsize=1)  # a model's arrays lie on one mesh
def _coordinates(grid: Shape) -> Sequence[Ints]:
    """Every device's coordinate on each axis, as arrays that broadcast over the grid."""
    return [read_only(each) for each in np.indices(grid, sparse=True)]


def _edges(shape: Shape, dim: int, sizes: Sequence[int], uneven: Uneven) -> Ints:
    """Tile ``t`` of a dimension runs from ``edges[t]`` up to ``edges[t + 1]``."""
    extent, ways = shape[dim], math.prod(sizes)
    if extent % ways == 0:
        return np.arange(ways + 1) * (extent // ways)
    if uneven == "reject":
        check_divisible(shape, dim, ways)
    edges = np.array([0, extent])
    if uneven == "pad":  # LAYOUT-6: one cut
        return _cut(edges, ways)
    for size in sizes:  # LAYOUT-7: the axes cut one after another
        edges = _cut(edges, size)
    return edges


def _cut(edges: Ints, ways: int) -> Ints:
    """Cuts each interval into ``ways`` chunks of ceil(length / ways); late ones fall short."""
    lengths = np.diff(edges)[:, None]
    chunks = -(-lengths // ways)
    steps = np.arange(ways)
    whole = lengths // np.maximum(chunks, 1)
    # Clipping the step first keeps the product within int64 at the largest extents.
    offsets = np.where(steps > whole, lengths, np.minimum(steps, whole) * chunks)
    return np.append(edges[:-1, None] + offsets, edges[-1])


def check_divisible(shape: Shape, dim: int, ways: int) -> None:
    if shape[dim] % ways:
        raise IndivisibleError(
            "LAYOUT-5",
            f"dimension {dim} of shape {shape} is cut {ways} ways, which does not divide "
            f"{shape[dim]}; use a multiple of {ways}{OR_UNEVEN}",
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


def is_even(layout: Layout) -> bool:
    """Whether the tiles divide every extent, so that all blocks have one shape."""
    return not any(extent % ways for extent, ways in zip(layout.shape, layout.tiles, strict=True))


def row_of(layout: Layout, device: int) -> int | None:
    """The row of a device id, if it has one."""
    if isinstance(device, bool) or not isinstance(device, int | np.integer):
        raise wrong_type("device", "a device id", device)
    rows = np.flatnonzero(layout.device_ids == device)
    return int(rows[0]) if len(rows) else None
