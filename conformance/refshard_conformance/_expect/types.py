"""What is known of a value before anything is evaluated, and of the place where a step stands."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import refshard as rs
from refshard._internals import Array, Grid, as_sharding, kind_of
from refshard_backends import Mesh, Question, Sharding
from refshard_conformance._case.errors import InvalidCase

UNEVEN_RULES = {"reject": "LAYOUT-5", "pad": "LAYOUT-6", "nested": "LAYOUT-7"}

# A spec alone can only leave a sum pending. These need a dtype of one of the kinds given.
_OTHER_REDUCTIONS = {"product": "iufc", "mean": "fc", "max": "iuf", "min": "iuf"}


@dataclass(frozen=True)
class ValueType:
    """An array's shape and dtype; in per-device code, those of each device's block.

    With no ``sharding`` and ``layout``, the array is on the host or wherever the backend chooses.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sharding: rs.NamedSharding | None = None
    layout: rs.Layout | None = None
    memory: str | None = None  # the memory kind, if one was asked for
    varying: frozenset[str] = frozenset()  # the manual axes along which the blocks may differ
    holds_terms: bool = False  # whether `pcast` has made the blocks terms of a sum

    @property
    def pending(self) -> str | None:
        """The reduction that the devices' buffers still await."""
        return None if self.layout is None else self.layout.reduction

    @property
    def unreduced_axes(self) -> frozenset[Any]:
        return frozenset() if self.sharding is None else self.sharding.spec.unreduced

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def unplaced(self) -> ValueType:
        return ValueType(self.shape, self.dtype, varying=self.varying)

    def stand_in(self) -> Array:
        """An array of this shape and dtype that takes no memory, for code that reads no more."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)


# What a query gives in place of an array.
FACTS = ValueType((), np.dtype(object))


@dataclass(frozen=True)
class Scope:
    """Where a step stands: in which question, and inside which per-device code, if any.

    Model devices have the positions of the backend's as their ids.
    """

    question: Question
    meshes: tuple[rs.Mesh, ...]
    processes: Sequence[int] = ()  # the owner of each position; empty for a single process
    per_device: bool = False
    grid: Grid = ()  # the manual axes, those of the outermost map first
    mesh: int = 0  # the one that the manual axes belong to
    checked: bool = False  # whether `check_vma` is on
    probing: bool = False  # whether the run only serves to find a derivative, and needs no bounds

    @property
    def points(self) -> int:
        """How many blocks a value has here."""
        return math.prod(size for _, size in self.grid)

    @property
    def free_axes(self) -> list[Any]:
        """The axes of the mesh that are not manual here."""
        return [name for name in self.meshes[self.mesh].axis_names if name not in dict(self.grid)]

    @property
    def axes_in_mesh_order(self) -> list[Any]:
        """The manual axes as the mesh orders them, however maps nest. Others keep their places."""
        manual, names = dict(self.grid), self.meshes[self.mesh].axis_names
        of_mesh = (name for name in names if name in manual)
        return [next(of_mesh) if name in names else name for name in manual]

    @property
    def is_explicit(self) -> bool:
        """Whether the types of ops' results hold shardings here."""
        return any(axis in self.free_axes for axis in self.meshes[self.mesh].explicit_axes)

    @property
    def is_all_explicit(self) -> bool:
        """Whether Explicit mode's rules settle those shardings: on one mesh, with no other axes."""
        return len(self.meshes) == 1 and not self.meshes[0].auto_axes and not self.per_device

    def sharding(self, sharding: Sharding) -> rs.NamedSharding:
        return rs.NamedSharding(
            self.meshes[sharding.mesh],
            model_spec(sharding),
            memory_kind=sharding.memory,
            logical_device_ids=sharding.logical_ids,
        )

    def placed(self, value: ValueType, sharding: Sharding) -> ValueType:
        """The type that a value has once it lies under this sharding."""
        named = self.sharding(sharding)
        if sharding.uneven not in UNEVEN_RULES:
            raise InvalidCase(f"there is no uneven policy {sharding.uneven!r}")
        uneven: Any = sharding.uneven
        layout = as_sharding(named).layout(value.shape, uneven)
        if sharding.unreduced and sharding.reduction != "sum":
            layout = _reducing(layout, sharding.reduction, value.dtype)
        return ValueType(value.shape, value.dtype, named, layout, sharding.memory)


def _reducing(layout: rs.Layout, reduction: Any, dtype: np.dtype[Any]) -> rs.Layout:
    if kind_of(dtype) not in _OTHER_REDUCTIONS.get(reduction, ""):
        raise InvalidCase(f"there is no pending {reduction} of {dtype}")
    rows = layout.device_ids, layout.starts, layout.stops, layout.term_ids
    return rs.Layout(layout.shape, layout.tiles, *rows, layout.reduction and reduction)


def model_spec(sharding: Sharding) -> rs.PartitionSpec:
    entries = (rs.UNCONSTRAINED if axes is None else axes for axes in sharding.spec)
    return rs.P(*entries, unreduced=set(sharding.unreduced), reduced=set(sharding.reduced))


def model_mesh(mesh: Mesh, processes: Sequence[int] = ()) -> rs.Mesh:
    return _model_mesh(mesh, tuple(processes))


@functools.lru_cache(maxsize=256)
def _model_mesh(mesh: Mesh, processes: tuple[int, ...]) -> rs.Mesh:
    devices: Sequence[Any] = mesh.devices
    if processes:
        devices = [rs.Device(at, processes[at]) for at in mesh.devices]
    types = tuple(rs.AxisType[kind.title()] for kind in mesh.types)
    return rs.Mesh(np.array(devices).reshape(mesh.sizes), mesh.names, types)
