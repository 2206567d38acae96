"""What is known of an array without its data: JAX's abstract values."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from refshard._core.context import empty_abstract_mesh, get_abstract_mesh, require_mesh
from refshard._core.dtypes import as_array, as_dtype
from refshard._core.errors import wrong_type
from refshard._core.foreign import from_jax
from refshard._core.frozen import Frozen
from refshard._core.limits import Shape, as_shape
from refshard._core.mesh import AxisName
from refshard._core.sharding import NamedSharding
from refshard._core.spec import PartitionSpec, entry_axes
from refshard._core.tree_structure import tree_flatten


class ShapeDtypeStruct(Frozen):
    """An array's shape, dtype and sharding, to stand for it where no data is needed."""

    shape: Shape
    dtype: np.dtype[Any]
    sharding: NamedSharding | None
    weak_type: bool

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        *,
        sharding: Any = None,
        weak_type: bool = False,
    ) -> None:
        sharding = from_jax(sharding)
        if isinstance(sharding, PartitionSpec):
            sharding = NamedSharding(require_mesh(f"the bare spec {sharding}"), sharding)
        if not isinstance(sharding, NamedSharding | None):
            raise wrong_type("sharding", "a NamedSharding, a PartitionSpec or None", sharding)
        self.__dict__.update(
            shape=as_shape(shape), dtype=as_dtype(dtype), sharding=sharding, weak_type=weak_type
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def update(self, **changes: Any) -> Self:
        """A copy with any of the constructor's arguments replaced."""
        return type(self)(**{**self.__dict__, **changes})

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.__dict__ == other.__dict__

    def __hash__(self) -> int:
        return hash(tuple(self.__dict__.values()))

    def __repr__(self) -> str:
        sharding = f", sharding={self.sharding}" if self.sharding else ""
        return f"ShapeDtypeStruct(shape={self.shape}, dtype={self.dtype}{sharding})"


def _axes_text(axes: Sequence[AxisName]) -> str:
    return str(axes[0]) if len(axes) == 1 else f"({','.join(map(str, axes))})"


class ShapedArray(ShapeDtypeStruct):
    """What `typeof` returns. It prints as JAX's types do: ``float32[8@x,4]``."""

    sharding: NamedSharding

    def __str__(self) -> str:
        spec = self.sharding.spec
        dims = (
            f"{extent}@{_axes_text(entry_axes(entry))}" if entry is not None else str(extent)
            for extent, entry in zip(self.shape, spec, strict=True)
        )
        marks = ", ".join(
            f"{letter}:{_axes_text([a for a in self.sharding.mesh.axis_names if a in axes])}"
            for letter, axes in (("U", spec.unreduced), ("R", spec.reduced))
            if axes
        )
        text = f"{self.dtype}[{','.join(dims)}]" + (f"{{{marks}}}" if marks else "")
        return f"~{text}" if self.weak_type else text

    def __repr__(self) -> str:
        weak = ", weak_type=True" if self.weak_type else ""
        return f"ShapedArray({str(self).removeprefix('~')}{weak})"


def spec_along(spec: PartitionSpec, axes: Collection[AxisName], rank: int) -> PartitionSpec:
    """The part of a spec that names these axes, with an entry for each of ``rank`` dimensions."""
    entries = [[axis for axis in entry_axes(entry) if axis in axes] for entry in spec]
    return PartitionSpec(
        *entries,
        *[None] * (rank - len(entries)),
        unreduced=spec.unreduced.intersection(axes),
        reduced=spec.reduced.intersection(axes),
    )


def typeof(x: Any) -> ShapedArray:
    """An array's type. Its sharding is on an abstract mesh, and names Explicit axes alone."""
    weak_type = type(x) in (int, float, complex) or getattr(x, "weak_type", False)
    if not (hasattr(x, "shape") and hasattr(x, "dtype")):
        x = as_array(x)
    given, inside = from_jax(getattr(x, "sharding", None)), get_abstract_mesh()
    if not isinstance(given, NamedSharding) or (inside.manual_axes and not given.mesh.axis_names):
        given = NamedSharding(
            inside if inside.manual_axes else empty_abstract_mesh, PartitionSpec()
        )
    mesh = given.mesh.abstract_mesh
    sharding = NamedSharding(mesh, spec_along(given.spec, mesh.explicit_axes, len(x.shape)))
    return ShapedArray(x.shape, x.dtype, sharding=sharding, weak_type=weak_type)


def call_signature(arguments: Mapping[Any, Any], static: Collection[int | str]) -> Hashable:
    """What JAX compiles a function anew for: static values, and the others' structures and types.

    ``arguments`` are by position or name. What cannot be hashed counts by its class alone.
    """

    def hashable(value: Any) -> object:
        try:
            hash(value)
        except TypeError:
            return type(value)
        return type(value), value

    def described(key: int | str, argument: Any) -> object:
        if key in static:
            return hashable(argument)
        leaves, structure = tree_flatten(argument)
        types = ((x.shape, x.dtype) if hasattr(x, "dtype") else type(x) for x in leaves)
        return structure, tuple(types)

    return frozenset((key, described(key, argument)) for key, argument in arguments.items())
