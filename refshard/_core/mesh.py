"""Meshes: named axes over an array of devices."""

from __future__ import annotations

import enum
import math
import weakref
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import ContextDecorator
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from refshard._core import machine
from refshard._core.device import Device, Ints, device_arrays, process_index
from refshard._core.errors import ShardingError, listing, wrong_type
from refshard._core.frozen import Frozen, read_only, repeated
from refshard._core.limits import MAX_AXES, as_integers, check_device_count

AxisName = Hashable


class AxisType(enum.Enum):
    """Who decides how an axis is used: the compiler, the types, or per-device code."""

    Auto = enum.auto()
    Explicit = enum.auto()
    Manual = enum.auto()

    def __repr__(self) -> str:
        return self.name


AxisTypes = AxisType | Sequence[AxisType] | None


def _checked_names(names: str | Iterable[AxisName], rank: int) -> tuple[AxisName, ...]:
    if not isinstance(names, Iterable) or isinstance(names, set | frozenset | bytes):
        raise wrong_type("axis_names", "a name or a sequence of names", names)
    given = (names,) if isinstance(names, str) else tuple(names)
    if any(name is None or isinstance(name, tuple) or name.__hash__ is None for name in given):
        raise ShardingError(
            "MESH-2", f"None and sequences cannot name an axis, but got {given}; use strings"
        )
    if len(given) != rank:
        raise ShardingError(
            "MESH-1", f"a mesh of rank {rank} needs {rank} axis names, but got {given}"
        )
    if len(set(given)) != rank:
        twice = [name for name, count in Counter(given).items() if count > 1]
        raise ShardingError(
            "MESH-3", f"axis names {given} repeat {listing(twice)}; give each axis its own"
        )
    return given


def _checked_types(types: AxisTypes, rank: int) -> tuple[AxisType, ...]:
    if types is None:
        return (AxisType.Auto,) * rank
    given = tuple(types) if isinstance(types, tuple | list) else (types,)
    for one in given:
        if not isinstance(one, AxisType):
            raise wrong_type("an axis type", "an AxisType, such as AxisType.Auto", one)
    if len(given) != rank:
        raise ShardingError(
            "MESH-6", f"a mesh of {rank} axes needs one type for each, but got {given}"
        )
    return given


def _checked_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    given = as_integers(sizes, "axis sizes")
    if len(given) > MAX_AXES:
        raise ShardingError("LIMIT-1", f"{len(given)} axes are past the limit of {MAX_AXES}")
    if any(size < 1 for size in given):
        raise ShardingError("MESH-5", f"axis sizes must be at least 1, but got {given}")
    check_device_count(math.prod(given))
    return given


class BaseMesh(Frozen):
    """What a mesh is without its devices: each axis's name, size and type."""

    axis_names: tuple[AxisName, ...]
    axis_sizes: tuple[int, ...]
    axis_types: tuple[AxisType, ...]
    size: int

    def _set_axes(
        self, sizes: Iterable[int], names: str | Iterable[AxisName], types: AxisTypes
    ) -> None:
        checked = _checked_sizes(sizes)
        self.__dict__.update(
            axis_sizes=checked,
            axis_names=_checked_names(names, len(checked)),
            axis_types=_checked_types(types, len(checked)),
            size=math.prod(checked),
        )

    @property
    def _axes(self) -> tuple[tuple[int, ...], tuple[AxisName, ...], tuple[AxisType, ...]]:
        return self.axis_sizes, self.axis_names, self.axis_types

    @property
    def shape(self) -> Mapping[AxisName, int]:
        """Each axis's size. It is a copy, so changing it changes no mesh."""
        return OrderedDict(self.shape_tuple)

    @property
    def shape_tuple(self) -> tuple[tuple[AxisName, int], ...]:
        return tuple(zip(self.axis_names, self.axis_sizes, strict=True))

    @property
    def empty(self) -> bool:
        return self.size == 0

    def _axes_of(self, wanted: AxisType) -> tuple[AxisName, ...]:
        pairs = zip(self.axis_names, self.axis_types, strict=True)
        return tuple(name for name, kind in pairs if kind is wanted)

    @property
    def auto_axes(self) -> tuple[AxisName, ...]:
        return self._axes_of(AxisType.Auto)

    @property
    def explicit_axes(self) -> tuple[AxisName, ...]:
        return self._axes_of(AxisType.Explicit)

    @property
    def manual_axes(self) -> tuple[AxisName, ...]:
        return self._axes_of(AxisType.Manual)

    @property
    def are_all_axes_auto(self) -> bool:
        return set(self.axis_types) == {AxisType.Auto}

    @property
    def are_all_axes_explicit(self) -> bool:
        return set(self.axis_types) == {AxisType.Explicit}

    @property
    def are_all_axes_manual(self) -> bool:
        return set(self.axis_types) == {AxisType.Manual}

    def update(self, **changes: Any) -> Self:
        raise NotImplementedError

    def update_axis_types(self, name_to_type: Mapping[AxisName, AxisType]) -> Self:
        """This mesh with the types of the named axes replaced."""
        if not isinstance(name_to_type, Mapping):
            raise wrong_type("name_to_type", "a mapping from axis names to types", name_to_type)
        if unknown := [name for name in name_to_type if name not in self.axis_names]:
            raise ShardingError(
                "MESH-6", f"cannot set the type of {listing(unknown)}: {self} has no such axis"
            )
        pairs = zip(self.axis_names, self.axis_types, strict=True)
        return self.update(axis_types=tuple(name_to_type.get(name, old) for name, old in pairs))

    def __repr__(self) -> str:
        axes = [f"{name!r}: {size}" for name, size in self.shape_tuple]
        types = [f"axis_types={self.axis_types}"] if axes else []
        return f"{type(self).__name__}({', '.join(axes + types)})"


class AbstractMesh(BaseMesh):
    """A mesh with no devices. In a `Layout`, its devices are the positions 0 to size - 1."""

    def __init__(
        self,
        axis_sizes: Sequence[int],
        axis_names: str | Sequence[AxisName],
        axis_types: AxisTypes = None,
    ) -> None:
        self._set_axes(axis_sizes, axis_names, axis_types)
        if not self.axis_sizes:
            self.__dict__["size"] = 0

    @property
    def abstract_mesh(self) -> AbstractMesh:
        return self

    def update(  # type: ignore[override]
        self,
        axis_sizes: Sequence[int] | None = None,
        axis_names: Sequence[AxisName] | None = None,
        axis_types: AxisTypes = None,
    ) -> AbstractMesh:
        return AbstractMesh(
            self.axis_sizes if axis_sizes is None else axis_sizes,
            self.axis_names if axis_names is None else axis_names,
            self.axis_types if axis_types is None else axis_types,
        )

    def _refuse(self) -> NoReturn:
        raise no_devices(self)

    devices = device_ids = local_devices = local_mesh = is_multi_process = property(_refuse)

    def __enter__(self) -> NoReturn:
        raise ShardingError("MESH-8", f"{self} cannot be entered; call use_abstract_mesh(mesh)")

    def __exit__(self, *exception: object) -> None:
        """Never reached, but `with` looks for it before it calls `__enter__`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AbstractMesh) and self._axes == other._axes

    def __hash__(self) -> int:
        return hash(self._axes)

    def __reduce__(self) -> tuple[Any, ...]:
        return AbstractMesh, self._axes


def no_devices(mesh: AbstractMesh) -> ShardingError:
    return ShardingError("MESH-8", f"{mesh} has no devices; use a Mesh, from make_mesh for one")


entered_meshes: ContextVar[tuple[Mesh, ...]] = ContextVar("refshard_entered", default=())
_interned: weakref.WeakValueDictionary[int, Mesh] = weakref.WeakValueDictionary()


class Mesh(BaseMesh, ContextDecorator):
    """An array of distinct devices, given as ids or `Device`s, with a name for each axis."""

    device_ids: Ints
    process_indices: Ints

    def __new__(
        cls, devices: Any, axis_names: str | Sequence[AxisName], axis_types: AxisTypes = None
    ) -> Mesh:
        if isinstance(devices, np.ndarray) and not devices.ndim and devices.item() is None:
            return EMPTY_MESH  # as JAX spells it
        ids, processes = device_arrays(devices)
        _check_distinct(ids)
        return _build(ids, processes, axis_names, axis_types)

    @cached_property
    def devices(self) -> NDArray[Any]:
        pairs = self.device_ids.ravel().tolist(), self.process_indices.ravel().tolist()
        devices = np.empty(self.device_ids.shape, object)
        devices.reshape(-1)[:] = list(map(Device, *pairs))
        return read_only(devices)

    @cached_property
    def abstract_mesh(self) -> AbstractMesh:
        return AbstractMesh(*self._axes)

    @cached_property
    def processes(self) -> tuple[int, ...]:
        """The indices of the processes that own a device here, ascending."""
        return tuple(np.unique(self.process_indices).tolist())

    @property
    def is_scalar(self) -> bool:
        return self.size == 1 and not self.axis_names

    @property
    def is_multi_process(self) -> bool:
        return len(self.processes) > 1

    @property
    def local_devices(self) -> list[Device]:
        return list(self.devices.ravel()[self.process_indices.ravel() == process_index()])

    @property
    def local_mesh(self) -> Mesh:
        """The box of devices that the current process owns."""
        if self.empty:
            return self
        process = process_index()
        owned = np.argwhere(self.process_indices == process)
        if not len(owned):
            raise ShardingError(
                "PROC-1",
                f"process {process} owns no device of {self}; "
                f"use as_process with one of {listing(self.processes)}",
            )
        low, high = owned.min(axis=0), owned.max(axis=0) + 1
        if math.prod(high - low) != len(owned):
            raise ShardingError(
                "PROC-1",
                f"process {process} owns devices {listing(d.id for d in self.local_devices)}, "
                f"which do not fill a contiguous box of {self}; put them next to each other",
            )
        box: tuple[Any, ...] = (*map(slice, low, high), ...)
        ids, processes = self.device_ids[box].copy(), self.process_indices[box].copy()
        return _build(ids, processes, self.axis_names, self.axis_types)

    def update(  # type: ignore[override]
        self,
        devices: Any = None,
        axis_names: Sequence[AxisName] | None = None,
        axis_types: AxisTypes = None,
    ) -> Mesh:
        names = self.axis_names if axis_names is None else axis_names
        types = self.axis_types if axis_types is None else axis_types
        if devices is not None:
            return Mesh(devices, names, types)
        return self if self.empty else _build(self.device_ids, self.process_indices, names, types)

    def __enter__(self) -> Self:
        entered_meshes.set((*entered_meshes.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        entered_meshes.set(entered_meshes.get()[:-1])

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Mesh)
            and self._axes == other._axes
            and np.array_equal(self.device_ids, other.device_ids)
            and np.array_equal(self.process_indices, other.process_indices)
        )

    def __hash__(self) -> int:
        # A sample of the devices keeps this cheap on a large mesh.
        sample = slice(None, None, self.size // 64 + 1)
        ids, processes = (
            each.reshape(-1)[sample] for each in (self.device_ids, self.process_indices)
        )
        return hash((self._axes, ids.tobytes(), processes.tobytes()))

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self.empty:
            return "EMPTY_MESH"
        return _build, (self.device_ids, self.process_indices, self.axis_names, self.axis_types)


AnyMesh = Mesh | AbstractMesh


def ids_of(mesh: AnyMesh) -> Ints:
    """The device ids in mesh order. Those of an abstract mesh count from 0."""
    return mesh.device_ids.reshape(-1) if isinstance(mesh, Mesh) else np.arange(mesh.size)


def _check_distinct(ids: Ints) -> None:
    flat = ids.ravel()
    if (flat[1:] > flat[:-1]).all():
        return
    ordered = np.sort(flat)
    twice = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    if twice.size:
        raise ShardingError(
            "MESH-4", f"device {listing(twice.tolist())} is repeated; list each device once"
        )


def _build(ids: Ints, processes: Ints, names: str | Sequence[AxisName], types: AxisTypes) -> Mesh:
    """The one mesh over these distinct devices. It takes over the arrays."""
    mesh = object.__new__(Mesh)
    mesh._set_axes(ids.shape, names, types)
    mesh.__dict__.update(device_ids=read_only(ids), process_indices=read_only(processes))
    known = _interned.setdefault(hash(mesh), mesh)
    return known if known == mesh else mesh


def _empty_mesh() -> Mesh:
    mesh = object.__new__(Mesh)
    mesh._set_axes((), (), ())
    nothing = read_only(np.empty(0, np.int64))
    mesh.__dict__.update(size=0, device_ids=nothing, process_indices=nothing)
    return mesh


EMPTY_MESH = _empty_mesh()


def make_mesh(
    axis_shapes: Sequence[int],
    axis_names: str | Sequence[AxisName],
    axis_types: AxisTypes = None,
    *,
    devices: Sequence[Any] | None = None,
) -> Mesh:
    """A mesh over the first of ``devices`` (ids 0, 1, ... by default), in row-major order.

    Axes are Explicit unless ``axis_types`` says otherwise, as in JAX 0.10.
    """
    sizes = _checked_sizes(axis_shapes)
    count = math.prod(sizes)
    types = (AxisType.Explicit,) * len(sizes) if axis_types is None else axis_types
    if devices is None and machine.process_count() > 1:
        devices = machine.devices()
    if devices is None:
        ids = read_only(np.arange(count, dtype=np.int64)).reshape(sizes)
        return _build(ids, repeated(0, sizes), axis_names, types)
    ids, processes = device_arrays(devices)
    if ids.size < count:
        raise ShardingError(
            "MESH-1", f"a mesh of shape {sizes} needs {count} devices, but got {ids.size}"
        )
    ids, processes = (read_only(each).ravel()[:count].reshape(sizes) for each in (ids, processes))
    _check_distinct(ids)
    return _build(ids, processes, axis_names, types)
