"""`NamedSharding`: a spec over a mesh."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from refshard._core import hooks
from refshard._core.device import Device, as_device, process_index
from refshard._core.errors import DuplicateSpecError, ShardingError, listing, wrong_type
from refshard._core.frozen import Frozen
from refshard._core.hlo import hlo_text
from refshard._core.layout import Index, Layout, Uneven, check_divisible, grid_layout, take_rows
from refshard._core.limits import Shape, as_integers, as_rank, as_shape
from refshard._core.mesh import AbstractMesh, AxisName, AxisType, Mesh, ids_of, no_devices
from refshard._core.sdy import SdyArray, SdyDim
from refshard._core.spec import UNCONSTRAINED, PartitionSpec, entry_axes

MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")


def _check_spec(mesh: Mesh | AbstractMesh, spec: PartitionSpec) -> None:
    """The rules that tie a spec to a mesh, in the order in which they are checked."""
    used = [axis for entry in spec for axis in entry_axes(entry)]
    if len(set(used)) < len(used):
        repeated = [axis for axis, count in Counter(used).items() if count > 1]
        raise DuplicateSpecError(
            "SPEC-2", f"{spec} uses {listing(repeated)} more than once; use each axis at most once"
        )
    if unknown := [axis for axis in used if axis not in mesh.axis_names]:
        raise ShardingError(
            "SPEC-3", f"{spec} names {listing(unknown)}, but the mesh's axes are {mesh.axis_names}"
        )
    manual = mesh.manual_axes
    for entry in spec:
        if len({axis in manual for axis in entry_axes(entry)}) > 1:
            raise ShardingError(
                "SPEC-4", f"{entry} in {spec} mixes Manual axes {manual} with others; use one sort"
            )
    if UNCONSTRAINED in spec.partitions and not mesh.auto_axes:
        raise ShardingError(
            "SPEC-5", f"{spec} leaves a dimension open, which needs an Auto axis; {mesh} has none"
        )
    for axis in sorted(spec.unreduced | spec.reduced, key=str):
        if axis not in mesh.axis_names:
            raise ShardingError(
                "SPEC-3", f"{spec} names {axis!r}, but the mesh's axes are {mesh.axis_names}"
            )
        if axis in mesh.auto_axes:
            raise ShardingError(
                "SPEC-7",
                f"{spec} marks the Auto axis {axis!r} unreduced or reduced; make it Explicit",
            )


def _checked_order(ids: Iterable[int] | None, count: int) -> tuple[int, ...] | None:
    if ids is None:
        return None
    order = as_integers(ids, "logical device ids")
    if sorted(order) != list(range(count)):
        raise ShardingError(
            "SPEC-9", f"logical device ids must permute 0 to {count - 1}, but are {listing(order)}"
        )
    return order


class NamedSharding(Frozen):
    """How an array of any shape lies on ``mesh``, as ``spec`` says.

    With ``logical_device_ids`` (JAX spells it with a leading underscore, which works too), the
    block of the k-th mesh coordinate goes to the device at position ``logical_device_ids[k]``.
    """

    mesh: Mesh | AbstractMesh
    spec: PartitionSpec
    memory_kind: str | None
    logical_device_ids: tuple[int, ...] | None

    def __init__(
        self,
        mesh: Mesh | AbstractMesh,
        spec: PartitionSpec,
        *,
        memory_kind: str | None = None,
        logical_device_ids: Sequence[int] | None = None,
        _logical_device_ids: Sequence[int] | None = None,
    ) -> None:
        if not (isinstance(mesh, Mesh | AbstractMesh) and isinstance(spec, PartitionSpec)):
            mesh, spec = hooks.from_jax(mesh), hooks.from_jax(spec)
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise wrong_type("mesh", "a refshard Mesh or AbstractMesh", mesh)
        if not isinstance(spec, PartitionSpec):
            raise wrong_type("spec", "a refshard PartitionSpec, such as P('x')", spec)
        _check_spec(mesh, spec)
        if memory_kind is None:
            memory_kind = "device" if isinstance(mesh, Mesh) else None
        elif memory_kind not in MEMORY_KINDS:
            raise ShardingError(
                "MEM-2", f"memory kind {memory_kind!r} is not one of {listing(MEMORY_KINDS)}"
            )
        order = logical_device_ids if _logical_device_ids is None else _logical_device_ids
        self.__dict__.update(
            mesh=mesh,
            spec=spec,
            memory_kind=memory_kind,
            logical_device_ids=_checked_order(order, mesh.size),
        )

    def update(self, **changes: Any) -> NamedSharding:
        """A copy with any of the constructor's arguments replaced."""
        if "_logical_device_ids" in changes:
            changes["logical_device_ids"] = changes.pop("_logical_device_ids")
        if isinstance(changes.get("spec"), tuple | list):
            changes["spec"] = PartitionSpec(*changes["spec"])
        return NamedSharding(**{**self._arguments, **changes})

    def with_memory_kind(self, kind: str) -> NamedSharding:
        return self.update(memory_kind=kind)

    # Which axes do what

    def _numbered(self, axes: Iterable[AxisName]) -> list[int]:
        return [self.mesh.axis_names.index(axis) for axis in axes]

    @cached_property
    def _entry_axes(self) -> list[list[int]]:
        return [self._numbered(entry_axes(entry)) for entry in self.spec]

    @cached_property
    def _unreduced_axes(self) -> list[int]:
        return sorted(self._numbered(self.spec.unreduced))

    def _dim_axes(self, ndim: int) -> list[list[int]]:
        """The axes that cut each of ``ndim`` dimensions. Surplus None entries are let pass."""
        missing = as_rank(ndim) - len(self._entry_axes)
        if missing < 0 and any(entry is not None for entry in self.spec.partitions[ndim:]):
            raise self._too_long(ndim)
        return self._entry_axes[:ndim] + [[]] * missing

    def _tiles(self, ndim: int) -> list[int]:
        sizes = self.mesh.axis_sizes
        return [math.prod(sizes[axis] for axis in axes) for axes in self._dim_axes(ndim)]

    def _too_long(self, ndim: int) -> ShardingError:
        return ShardingError(
            "SPEC-8",
            f"{self.spec} has {len(self.spec)} entries, but the array has rank {ndim}; "
            "give at most one entry a dimension (P() for a scalar)",
        )

    def check_compatible_aval(self, aval_shape: Sequence[int]) -> None:
        """Refuses a shape with fewer dimensions than the spec has entries."""
        if len(self.spec) > (rank := len(as_shape(aval_shape))):
            raise self._too_long(rank)

    @property
    def replicated_axes(self) -> frozenset[AxisName]:
        """The axes that the spec does not name at all."""
        split = {axis for entry in self.spec for axis in entry_axes(entry)}
        return frozenset(self.mesh.axis_names) - split - self.spec.unreduced - self.spec.reduced

    @property
    def is_fully_replicated(self) -> bool:
        if self.spec.unreduced:
            return self.mesh.size == 1
        return math.prod(self._tiles(len(self.spec))) == 1

    # Placement

    def layout(self, shape: Sequence[int], uneven: Uneven = "reject") -> Layout:
        """The box that each device holds of an array of this shape. Open dimensions stay whole."""
        extents = as_shape(shape)
        if len(self.spec) > len(extents):
            raise self._too_long(len(extents))
        return self._layout(extents, uneven, self._unreduced_axes)

    def _layout(self, shape: Shape, uneven: Uneven, pending: Sequence[int]) -> Layout:
        mesh = self.mesh
        if mesh.empty:
            raise ShardingError("MESH-5", f"{mesh} is empty, so nothing can be laid out on it")
        ids = ids_of(mesh)
        dim_axes = self._dim_axes(len(shape))
        layout = grid_layout(shape, mesh.axis_sizes, dim_axes, ids, uneven=uneven, pending=pending)
        if self.logical_device_ids is None:
            return layout
        return take_rows(layout, np.argsort(self.logical_device_ids), ids)

    def shard_shape(self, global_shape: Sequence[int]) -> Shape:
        shape = as_shape(global_shape)
        tiles = self._tiles(len(shape))
        for dim, ways in enumerate(tiles):
            check_divisible(shape, dim, ways)
        return tuple(extent // ways for extent, ways in zip(shape, tiles, strict=True))

    def devices_indices_map(self, global_shape: Sequence[int]) -> dict[Device, Index]:
        """Each device's slices, in mesh order."""
        devices = concrete_mesh(self).devices.ravel()
        layout = self._layout(as_shape(global_shape), "reject", ())
        return dict(zip(devices, layout.indices, strict=True))

    def is_equivalent_to(self, other: NamedSharding, ndim: int) -> bool:
        """Whether both give the same blocks to the same devices, listed in the same order.

        The order counts because JAX compiles for one. Compare layouts to ignore it.
        """
        if not isinstance(other, NamedSharding):
            raise wrong_type("other", "a NamedSharding", other)
        if isinstance(self.mesh, Mesh) != isinstance(other.mesh, Mesh):
            concrete_mesh(self), concrete_mesh(other)
        tiles = tuple(self._tiles(ndim))
        if tiles != tuple(other._tiles(ndim)) or self.memory_kind != other.memory_kind:
            return False
        mine, theirs = self._probes(tiles), other._probes(tiles)
        return mine == theirs and np.array_equal(mine[0].device_ids, theirs[0].device_ids)

    def _probes(self, tiles: Shape) -> list[Layout]:
        """Layouts of one element a tile, which tell apart both pending and Manual groups."""
        groups = self._unreduced_axes, self._free_manual_axes
        sizes = (math.prod(self.mesh.axis_sizes[axis] for axis in axes) for axes in groups)
        # One group of all the devices is {manual} or {unreduced} to XLA, which has no order.
        probed = self.update(logical_device_ids=None) if self.mesh.size in sizes else self
        return [probed._layout(tiles, "reject", axes) for axes in groups]

    # Devices and processes

    @property
    def num_devices(self) -> int:
        return self.mesh.size

    @property
    def device_set(self) -> set[Device]:
        return set(concrete_mesh(self).devices.ravel())

    @property
    def addressable_devices(self) -> set[Device]:
        return set(concrete_mesh(self).local_devices)

    @property
    def has_addressable_devices(self) -> bool:
        return process_index() in concrete_mesh(self).processes

    @property
    def is_fully_addressable(self) -> bool:
        return concrete_mesh(self).processes == (process_index(),)

    def addressable_devices_indices_map(self, global_shape: Sequence[int]) -> dict[Device, Index]:
        pairs = self.devices_indices_map(global_shape).items()
        return {device: index for device, index in pairs if device.process_index == process_index()}

    # Compiler forms

    @property
    def _free_manual_axes(self) -> list[int]:
        unnamed = self.replicated_axes | self.spec.reduced
        return self._numbered(axis for axis in self.mesh.manual_axes if axis in unnamed)

    def to_hlo(self, ndim: int) -> str:
        """The HLO sharding of a value of rank ``ndim``. Its numbers are positions, not ids."""
        dim_axes, manual = self._dim_axes(ndim), self._free_manual_axes
        taken = {*manual, *self._unreduced_axes, *(axis for axes in dim_axes for axis in axes)}
        grid = self.mesh.axis_sizes
        replicated = [axis for axis in range(len(grid)) if axis not in taken]
        return hlo_text(
            grid,
            dim_axes,
            {"manual": manual, "unreduced": self._unreduced_axes, "replicated": replicated},
            self.logical_device_ids,
        )

    def to_sdy_array(self, ndim: int, modify_wrt_axis_types: bool = False) -> SdyArray:
        """Shardy's form, as a structure.

        With ``modify_wrt_axis_types``, on a mesh with an Auto axis, every dimension is open, and
        unused Explicit axes are marked replicated so that the compiler cannot split over them.
        """
        names = self.mesh.axis_names
        opened = modify_wrt_axis_types and AxisType.Auto in self.mesh.axis_types
        entries = [*self.spec, *[None] * as_rank(ndim)]
        dims = tuple(
            SdyDim(tuple(names[axis] for axis in axes), opened or entries[dim] is UNCONSTRAINED)
            for dim, axes in enumerate(self._dim_axes(ndim))
        )
        held_back = self.mesh.explicit_axes if opened else ()
        return SdyArray(
            mesh_shape=self.mesh.shape_tuple,
            dim_shardings=dims,
            logical_device_ids=self.logical_device_ids,
            replicated_axes=self.replicated_axes.intersection(held_back),
            unreduced_axes=self.spec.unreduced,
        )

    def to_sdy(self, ndim: int, modify_wrt_axis_types: bool = False) -> str:
        """The Shardy attribute of a value of rank ``ndim``; see `to_sdy_array`."""
        return str(self.to_sdy_array(ndim, modify_wrt_axis_types))

    # Identity

    @property
    def _arguments(self) -> dict[str, Any]:
        names = ("mesh", "spec", "memory_kind", "logical_device_ids")
        return {name: self.__dict__[name] for name in names}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NamedSharding) and self._arguments == other._arguments

    def __hash__(self) -> int:
        return hash(tuple(self._arguments.values()))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(NamedSharding, **self._arguments), ()

    def _repr_svg_(self) -> str | None:
        return hooks.picture_in_notebook(self)

    def __repr__(self) -> str:
        given = (f"{name}={value}" for name, value in self._arguments.items() if value is not None)
        return f"NamedSharding({', '.join(given)})"


class SingleDeviceSharding(NamedSharding):
    """The whole array on one device: a `NamedSharding` on a mesh that has no axes."""

    def __init__(self, device: Device, *, memory_kind: str | None = None) -> None:
        super().__init__(Mesh(as_device(device), ()), PartitionSpec(), memory_kind=memory_kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(SingleDeviceSharding, memory_kind=self.memory_kind), tuple(self.device_set)


def whole_on(mesh: Mesh) -> NamedSharding:
    """A copy on every device."""
    if not mesh.axis_names:
        return SingleDeviceSharding(mesh.devices.item())
    return NamedSharding(mesh, PartitionSpec())


def concrete_mesh(sharding: NamedSharding) -> Mesh:
    """The sharding's mesh, which must have devices."""
    if isinstance(sharding.mesh, AbstractMesh):
        raise no_devices(sharding.mesh)
    return sharding.mesh
