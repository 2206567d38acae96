"""Partition specs: which mesh axes split each dimension."""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, ClassVar, overload

from refshard._core.errors import ShardingError, listing, wrong_type
from refshard._core.frozen import Frozen
from refshard._core.limits import as_integers, as_rank
from refshard._core.mesh import AbstractMesh, AxisName, Mesh
from refshard._core.sdy import SdyArray, SdyDim


class Marker(enum.Enum):
    """Stand-ins for a choice that is left to the compiler."""

    UNCONSTRAINED = enum.auto()  # for one dimension
    UNSPECIFIED = enum.auto()  # for a whole sharding

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


UNCONSTRAINED = Marker.UNCONSTRAINED
UNSPECIFIED = Marker.UNSPECIFIED


@dataclass(frozen=True)
class AUTO:
    """Stands for a sharding that the compiler is to choose over ``mesh``."""

    mesh: Mesh | AbstractMesh

    def to_sdy_array(self, ndim: int) -> SdyArray:
        """Shardy's form: every dimension is open, and no axis splits it yet."""
        dims = (SdyDim((), is_open=True),) * as_rank(ndim)
        return SdyArray(mesh_shape=self.mesh.shape_tuple, dim_shardings=dims)

    def to_sdy(self, ndim: int) -> str:
        """The Shardy attribute of a value of rank ``ndim``."""
        return str(self.to_sdy_array(ndim))


def _normalised(entry: Any) -> Hashable:
    names = tuple(entry) if isinstance(entry, tuple | list) else (entry,)
    if len(names) == 1 and (names[0] is None or names[0] is UNCONSTRAINED):
        return names[0]
    for name in names:
        nested = isinstance(name, tuple | frozenset | Marker | PartitionSpec)
        if name is None or nested or not isinstance(name, Hashable):
            raise ShardingError(
                "SPEC-1",
                f"a spec entry is None, UNCONSTRAINED, an axis name or a flat tuple of names, "
                f"but got {entry!r}",
            )
    return names if len(names) > 1 else names[0] if names else None


def _axis_set(axes: object, what: str) -> frozenset[AxisName]:
    if not isinstance(axes, Set):
        raise wrong_type(what, "a set of axis names, such as {'x'}", axes)
    if None in axes:
        raise ShardingError("SPEC-1", f"{what} holds None; give axis names only")
    return frozenset(axes)


def entry_axes(entry: Hashable) -> tuple[AxisName, ...]:
    """The axes of one normalised entry, major first."""
    if entry is None or entry is UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


class PartitionSpec(Frozen):
    """One entry a dimension: None, an axis, a tuple of axes (major first) or UNCONSTRAINED.

    Along an ``unreduced`` axis, devices hold the terms of a pending sum. Along a ``reduced``
    axis they hold replicas, as along an axis that is not named.
    """

    UNCONSTRAINED: ClassVar[Marker] = UNCONSTRAINED

    partitions: tuple[Any, ...]
    unreduced: frozenset[AxisName]
    reduced: frozenset[AxisName]

    def __init__(
        self,
        *partitions: Any,
        unreduced: Set[AxisName] = frozenset(),
        reduced: Set[AxisName] = frozenset(),
    ) -> None:
        self.__dict__.update(
            partitions=tuple(map(_normalised, partitions)),
            unreduced=_axis_set(unreduced, "unreduced"),
            reduced=_axis_set(reduced, "reduced"),
        )
        if unreduced or reduced:
            split = {axis for entry in self.partitions for axis in entry_axes(entry)}
            overlap = (self.unreduced & self.reduced) | ((self.unreduced | self.reduced) & split)
            if overlap:
                raise ShardingError(
                    "SPEC-6",
                    f"{self} gives {listing(sorted(overlap, key=str))} two roles; "
                    "an axis either splits a dimension, is unreduced or is reduced",
                )

    def update(
        self,
        partitions: Iterable[Any] | None = None,
        unreduced: Set[AxisName] | None = None,
        reduced: Set[AxisName] | None = None,
    ) -> PartitionSpec:
        if isinstance(partitions, str) or not isinstance(partitions, Iterable | None):
            raise wrong_type("partitions", "a sequence of entries", partitions)
        return PartitionSpec(
            *(self.partitions if partitions is None else partitions),
            unreduced=self.unreduced if unreduced is None else unreduced,
            reduced=self.reduced if reduced is None else reduced,
        )

    def to_ct_spec(self) -> PartitionSpec:
        """The spec of a gradient with respect to the array: unreduced and reduced change places."""
        return self.update(unreduced=self.reduced, reduced=self.unreduced)

    def count(self, entry: Any) -> int:
        return self.partitions.count(_normalised(entry))

    def index(self, entry: Any) -> int:
        return self.partitions.index(_normalised(entry))

    def __len__(self) -> int:
        return len(self.partitions)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.partitions)

    def __getitem__(self, index: int | slice) -> Any:
        return self.partitions[index]

    def __add__(self, other: PartitionSpec | tuple[Any, ...]) -> PartitionSpec:
        if isinstance(other, tuple):
            other = PartitionSpec(*other)
        if not isinstance(other, PartitionSpec):
            return NotImplemented
        return PartitionSpec(
            *self,
            *other,
            unreduced=self.unreduced | other.unreduced,
            reduced=self.reduced | other.reduced,
        )

    def __radd__(self, other: tuple[Any, ...]) -> PartitionSpec:
        return PartitionSpec(*other) + self if isinstance(other, tuple) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PartitionSpec) and self.__dict__ == other.__dict__

    def __hash__(self) -> int:
        return hash((self.partitions, self.unreduced, self.reduced))

    def __repr__(self) -> str:
        parts = [repr(entry) for entry in self.partitions]
        for role, axes in (("unreduced", self.unreduced), ("reduced", self.reduced)):
            if axes:
                parts.append(f"{role}={{{', '.join(sorted(map(repr, axes)))}}}")
        comma = "," if len(parts) == len(self) == 1 else ""
        return f"P({', '.join(parts)}{comma})"


P = PartitionSpec


def flatten_spec(spec: Iterable[Any]) -> list[Any]:
    """A spec's entries in order, with each tuple of axes spread out. None stays."""
    return [each for entry in spec for each in (entry if isinstance(entry, tuple) else (entry,))]


@overload
def get_array_mapping(spec: PartitionSpec) -> OrderedDict[AxisName, int]: ...
@overload
def get_array_mapping(spec: AUTO | Marker) -> AUTO | Marker: ...
def get_array_mapping(
    spec: PartitionSpec | AUTO | Marker,
) -> OrderedDict[AxisName, int] | AUTO | Marker:
    """The dimension that each axis splits, major axes first. Markers pass through."""
    if isinstance(spec, AUTO | Marker):
        return spec
    if not isinstance(spec, PartitionSpec):
        raise wrong_type("spec", "a PartitionSpec, AUTO or UNSPECIFIED", spec)
    return OrderedDict((axis, dim) for dim, entry in enumerate(spec) for axis in entry_axes(entry))


def array_mapping_to_axis_resources(array_mapping: Mapping[AxisName, int]) -> PartitionSpec:
    """The shortest spec with this mapping: the inverse of `get_array_mapping`."""
    if not isinstance(array_mapping, Mapping):
        raise wrong_type("array_mapping", "a mapping from axis names to dimensions", array_mapping)
    dims = as_integers(array_mapping.values(), "the dimensions of a mapping")
    if any(dim < 0 for dim in dims):
        raise ShardingError("SPEC-8", f"dimensions count from 0, but got {dict(array_mapping)}")
    entries: list[list[AxisName]] = [[] for _ in range(as_rank(max(dims, default=-1) + 1))]
    for axis, dim in array_mapping.items():
        entries[dim].append(axis)
    return PartitionSpec(*entries)
