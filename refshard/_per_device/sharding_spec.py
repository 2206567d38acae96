"""`ShardingSpec`: how pmap described a sharding, until JAX 0.10 removed it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refshard._core import hooks
from refshard._core.device import as_devices
from refshard._core.errors import ShardingError, wrong_type
from refshard._core.layout import Layout, is_even
from refshard._core.limits import Shape, as_integers, as_shape, check_device_count
from refshard._core.mesh import AxisName, AxisType, make_mesh
from refshard._core.sharding import NamedSharding
from refshard._core.spec import PartitionSpec

LegacyIndex = tuple[int | slice, ...]


def _sizes(given: Iterable[int], owner: str) -> tuple[int, ...]:
    sizes = as_integers(given, f"the sizes of {owner}")
    if any(size < 1 for size in sizes):
        raise ShardingError("PMAP-7", f"the sizes of {owner} must be at least 1, but got {sizes}")
    return sizes


@dataclass(frozen=True)
class NoSharding:
    """A dimension that every device holds whole."""


@dataclass(frozen=True)
class Chunked:
    """A dimension cut into ``prod(chunks)`` equal tiles, by one factor for each, major first."""

    chunks: Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "chunks", list(_sizes(self.chunks, "Chunked")))

    def __hash__(self) -> int:
        return hash(tuple(self.chunks))

    def __repr__(self) -> str:
        return f"Chunked({','.join(map(str, self.chunks))})"


@dataclass(frozen=True)
class Unstacked:
    """A dimension of extent ``size``, of which each device holds one index. Buffers lack it."""

    size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", _sizes([self.size], "Unstacked")[0])

    def __repr__(self) -> str:
        return f"Unstacked({self.size})"


@dataclass(frozen=True)
class ShardedAxis:
    """A mesh axis that runs over factor number ``axis``, counted across all dimensions."""

    axis: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "axis", as_integers([self.axis], "the axis of ShardedAxis")[0])


@dataclass(frozen=True)
class Replicated:
    """A mesh axis of ``replicas`` devices that hold the same data."""

    replicas: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "replicas", _sizes([self.replicas], "Replicated")[0])


def _factors(dimension: NoSharding | Chunked | Unstacked) -> Sequence[int]:
    if isinstance(dimension, Chunked):
        return dimension.chunks
    return [dimension.size] if isinstance(dimension, Unstacked) else []


def _tuple_of(given: Any, kinds: tuple[type, ...], what: str) -> tuple[Any, ...]:
    entries = tuple(given) if isinstance(given, Iterable) else None
    if entries is None or not all(isinstance(entry, kinds) for entry in entries):
        names = ", ".join(kind.__name__ for kind in kinds)
        raise wrong_type(what, f"a sequence of {names}", given)
    return entries


@dataclass(frozen=True)
class ShardingSpec:
    """An entry of ``sharding`` for each dimension, and one of ``mesh_mapping`` for each mesh axis.

    It names no devices: they follow the mesh in row-major order.
    """

    sharding: Sequence[NoSharding | Chunked | Unstacked]
    mesh_mapping: Sequence[ShardedAxis | Replicated]

    def __post_init__(self) -> None:
        self.__dict__.update(
            sharding=_tuple_of(self.sharding, (NoSharding, Chunked, Unstacked), "sharding"),
            mesh_mapping=_tuple_of(self.mesh_mapping, (ShardedAxis, Replicated), "mesh_mapping"),
        )
        count = sum(len(_factors(dimension)) for dimension in self.sharding)
        named = [entry.axis for entry in self.mesh_mapping if isinstance(entry, ShardedAxis)]
        if sorted(named) != list(range(count)):
            raise ShardingError(
                "PMAP-7",
                f"{self.sharding} has {count} factors, but mesh_mapping names {named}; "
                "give one ShardedAxis for each factor, numbered from 0",
            )
        check_device_count(self.num_devices)

    def __repr__(self) -> str:
        return f"ShardingSpec({self.sharding}, {self.mesh_mapping})"

    @property
    def mesh_shape(self) -> Shape:
        factors = [factor for dimension in self.sharding for factor in _factors(dimension)]
        return tuple(
            factors[entry.axis] if isinstance(entry, ShardedAxis) else entry.replicas
            for entry in self.mesh_mapping
        )

    @property
    def num_devices(self) -> int:
        return math.prod(self.mesh_shape)

    def to_named_sharding(
        self, devices: Sequence[Any] | None = None, axis_names: Sequence[AxisName] | None = None
    ) -> NamedSharding:
        """The same placement on a mesh of `mesh_shape`, whose axes are "a0", "a1", ... by default.

        An Unstacked dimension keeps its place there, with extent 1 in each shard.
        """
        rank = len(self.mesh_mapping)
        devices = None if devices is None else as_devices(devices)
        if devices is not None and len(devices) != self.num_devices:
            raise ShardingError(
                "PMAP-7", f"{self} needs {self.num_devices} devices, but got {len(devices)}"
            )
        names = [f"a{axis}" for axis in range(rank)] if axis_names is None else axis_names
        mesh = make_mesh(self.mesh_shape, names, (AxisType.Auto,) * rank, devices=devices)
        by_factor = {
            entry.axis: name
            for entry, name in zip(self.mesh_mapping, mesh.axis_names, strict=True)
            if isinstance(entry, ShardedAxis)
        }
        in_order = (by_factor[factor] for factor in sorted(by_factor))
        entries = [[next(in_order) for _ in _factors(dimension)] for dimension in self.sharding]
        return NamedSharding(mesh, PartitionSpec(*entries))

    def to_hlo(self) -> str:
        return self.to_named_sharding().to_hlo(len(self.sharding))

    def layout(self, shape: Sequence[int], devices: Sequence[Any] | None = None) -> Layout:
        """The box that each device holds; ``devices`` are ids 0, 1, ... by default."""
        extents = as_shape(shape)
        if len(extents) != len(self.sharding):
            raise ShardingError(
                "PMAP-7", f"{self} describes rank {len(self.sharding)}, not shape {extents}"
            )
        for dim, (extent, dimension) in enumerate(zip(extents, self.sharding, strict=True)):
            if isinstance(dimension, Unstacked) and dimension.size != extent:
                raise ShardingError(
                    "PMAP-7",
                    f"dimension {dim} of shape {extents} is {dimension}, so its extent must be "
                    f"{dimension.size}; use Chunked to give a device several indices",
                )
        return self.to_named_sharding(devices).layout(extents)

    def indices(self, shape: Sequence[int]) -> NDArray[Any]:
        """Each device's index into the array, as an object array of `mesh_shape`."""
        layout = self.layout(shape)
        indices = np.empty(layout.num_devices, object)
        for row, box in enumerate(zip(layout.starts.tolist(), layout.stops.tolist(), strict=True)):
            indices[row] = tuple(map(_index, self.sharding, *box))
        return indices.reshape(self.mesh_shape)

    @staticmethod
    def from_named_sharding(sharding: NamedSharding, ndim: int) -> ShardingSpec:
        """The spec with one mesh axis for each of the sharding's, over its devices in order."""
        if not isinstance(sharding, NamedSharding):
            raise wrong_type("sharding", "a NamedSharding", sharding)
        if sharding.spec.unreduced or sharding.logical_device_ids is not None:
            return ShardingSpec.from_layout(sharding.layout(sharding._tiles(ndim)))
        return _from_axes(sharding.mesh.axis_sizes, sharding._dim_axes(ndim))

    @staticmethod
    def from_hlo(
        text: str, ndim: int | None = None, num_devices: int | None = None
    ) -> ShardingSpec:
        """The spec of an HLO sharding. ``{replicated}`` shows neither number, so give both."""
        spec: ShardingSpec = hooks.sharding_spec_from_hlo(text, ndim, num_devices)
        return spec

    @staticmethod
    def from_layout(layout: Layout) -> ShardingSpec:
        """The spec with the fewest mesh axes that gives each row of ``layout`` its box."""
        if not isinstance(layout, Layout):
            raise wrong_type("layout", "a Layout", layout)
        if layout.reduction is not None:
            raise ShardingError(
                "PMAP-8",
                f"a ShardingSpec cannot hold a pending {layout.reduction}; carry it out first",
            )
        if 0 in layout.shape or not is_even(layout):
            raise ShardingError(
                "PMAP-8", f"a ShardingSpec needs equal tiles that are not empty, unlike {layout}"
            )
        spec = _from_tiles(layout.starts // np.array(layout.shard_shape, np.int64))
        if spec is None or not _same_boxes(spec.layout(layout.shape), layout):
            raise ShardingError(
                "PMAP-8",
                f"no ShardingSpec gives the devices of {layout} their tiles in this order; "
                "list the devices so that the tiles run through a grid, row-major",
            )
        return spec


def _index(dimension: NoSharding | Chunked | Unstacked, start: int, stop: int) -> int | slice:
    if isinstance(dimension, NoSharding):
        return slice(None)
    return start if isinstance(dimension, Unstacked) else slice(start, stop)


def _same_boxes(a: Layout, b: Layout) -> bool:
    return np.array_equal(a.starts, b.starts) and np.array_equal(a.stops, b.stops)


def _from_axes(grid: Sequence[int], dim_axes: Sequence[Sequence[int]]) -> ShardingSpec:
    order = [axis for axes in dim_axes for axis in axes]
    return ShardingSpec(
        [Chunked([grid[axis] for axis in axes]) if axes else NoSharding() for axes in dim_axes],
        [
            ShardedAxis(order.index(axis)) if axis in order else Replicated(size)
            for axis, size in enumerate(grid)
        ],
    )


def _from_tiles(tiles: NDArray[np.int64]) -> ShardingSpec | None:
    """Reads a grid off each row's tile coordinates, minor axis first. The caller verifies it."""
    grid: list[int] = []
    steps: list[list[int]] = []
    remaining = tiles
    while len(remaining) > 1:
        step = remaining[1]
        on_line = (remaining == np.arange(len(remaining))[:, None] * step).all(axis=1)
        size = int(np.argmin(np.append(on_line, False)))
        if size < 2 or len(remaining) % size or np.count_nonzero(step) > 1:
            return None
        grid.insert(0, size)
        steps.insert(0, step.tolist())
        remaining = remaining[::size]
    dim_axes = [
        sorted((a for a, step in enumerate(steps) if step[dim]), key=lambda a: -steps[a][dim])
        for dim in range(tiles.shape[1])
    ]
    counts = [math.prod(grid[axis] for axis in axes) for axes in dim_axes]
    return _from_axes(grid, dim_axes) if counts == (tiles.max(axis=0) + 1).tolist() else None


def spec_to_indices(shape: Sequence[int], spec: ShardingSpec) -> tuple[LegacyIndex, ...]:
    """Each device's index into an array of this shape, in the order of its buffers."""
    if not isinstance(spec, ShardingSpec):
        raise wrong_type("spec", "a ShardingSpec", spec)
    return tuple(spec.indices(shape).flat)
