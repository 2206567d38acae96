"""`ParsedSharding`: the one form that every notation is read into, and written from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np

from refshard._core import hooks
from refshard._core.device import Ints
from refshard._core.errors import ShardingError
from refshard._core.layout import Layout, Uneven, grid_layout, take_rows
from refshard._core.limits import Shape, as_shape
from refshard._core.mesh import AnyMesh, ids_of
from refshard._core.reduction import Reduction
from refshard._notation.axes import Order, Part, Parts, factors, listed, ways
from refshard._notation.scanner import shortened

NEEDS_MESH = "give a mesh, as in --mesh x=2,y=4 or mesh='x=2,y=4'"
NEEDS_SHAPE = "give a shape, as in --shape 8x16 or shape=(8, 16)"


class Dim(NamedTuple):
    """How one dimension is split. ``unstacked`` is pmap's: one index for each device."""

    parts: Parts = ()
    is_open: bool = False
    priority: int | None = None
    unstacked: bool = False


class Roles(NamedTuple):
    """What each part of the mesh does. A part that is named nowhere replicates.

    ``rank`` is None if an array may have more dimensions than ``dims``. ``unreduced`` numbers the
    terms, major first. ``replicated`` (Shardy) and ``reduced`` (JAX) are marks on replicas.
    """

    dims: tuple[Dim, ...] = ()
    rank: int | None = None
    unreduced: Parts = ()
    reduction: Reduction = "sum"
    manual: Parts = ()
    replicated: Parts = ()
    reduced: Parts = ()

    @property
    def placing(self) -> list[Part]:
        """The parts along which devices hold different data."""
        return [*(part for dim in self.dims for part in dim.parts), *self.unreduced, *self.manual]

    @property
    def used(self) -> list[Part]:
        return [*self.placing, *self.replicated, *self.reduced]


@dataclass(frozen=True, eq=False, repr=False)
class ParsedSharding:
    """A sharding read from text, with whatever the text says of its value.

    ``mesh`` is None if nothing says how many devices there are, as in ``{replicated}``. ``shape``
    is always the global one. ``uneven`` is the notation's policy. ``assumptions`` says, in
    sentences, what the reading took for granted. Fields with a leading underscore are private.
    """

    notation: str
    mesh: AnyMesh | None
    _roles: Roles
    uneven: Uneven = "reject"
    _order: Order | None = None
    _named: bool = True  # whether anybody gave the mesh's axes their names
    _everywhere: str = "replicated"  # the role of all devices, if there is no mesh
    _annotations: str = ""  # HLO's metadata and shard groups, as written
    # Stands in for the dimensions of `_roles` where they depend on the rank, as with Shard(-1).
    _dims_for: Callable[[Shape | None], tuple[Dim, ...]] | None = None
    memory_kind: str | None = None
    text: str = ""
    name: str | None = None
    line: int | None = None
    shape: Shape | None = None
    dtype: str | None = None
    assumptions: tuple[str, ...] = ()

    def layout(self, shape: Sequence[int] | None = None, uneven: Uneven | None = None) -> Layout:
        """The box that each device holds, for ``shape`` or else the shape in the text.

        Open dimensions stay as they are. Along manual axes, boxes repeat as those of replicas do,
        though each device has its own data.
        """
        if shape is None and self.shape is None:
            raise ShardingError("PARSE-4", f"{self} shows no shape; {NEEDS_SHAPE}")
        extents = as_shape(shape if shape is not None else self.shape or ())
        dims, mesh = dims_at(self, extents), required_mesh(self)
        grid = factors(mesh, self._roles._replace(dims=dims).used)
        layout = grid_layout(
            extents,
            [part.size for part in grid],
            [[grid.index(part) for part in dim.parts] for dim in dims],
            ids_of(mesh),
            uneven=uneven or self.uneven,
            pending=[grid.index(part) for part in self._roles.unreduced],
            reduction=self._roles.reduction,
        )
        if self._order is None:
            return layout
        return take_rows(layout, np.argsort(listed(self._order)), layout.device_ids)

    def _repr_svg_(self) -> str | None:
        return hooks.picture_in_notebook(self)

    def __str__(self) -> str:
        return shortened(self.text, 120)

    def __repr__(self) -> str:
        shape = "" if self.shape is None else f", shape={self.shape}"
        return f"ParsedSharding({self.notation}: {self}{shape})"


@dataclass(frozen=True)
class ShardingList(Sequence[ParsedSharding]):
    """The shardings of a tuple, a per-value list, a warning or a dump, in the text's order."""

    shardings: tuple[ParsedSharding, ...]

    @overload
    def __getitem__(self, index: int) -> ParsedSharding: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[ParsedSharding]: ...
    def __getitem__(self, index: int | slice) -> ParsedSharding | Sequence[ParsedSharding]:
        return self.shardings[index]

    def __iter__(self) -> Iterator[ParsedSharding]:
        return iter(self.shardings)

    def __len__(self) -> int:
        return len(self.shardings)

    def layout(self, shape: Sequence[int] | None = None, uneven: Uneven | None = None) -> Layout:
        """Refuses: only a member has a layout."""
        raise ShardingError(
            "PARSE-11", f"the text holds {len(self)} shardings; pick one, as in parse(text)[0]"
        )


def changed(sharding: ParsedSharding, *assumed: str, **fields: Any) -> ParsedSharding:
    """A copy with more assumptions and other fields."""
    copy = object.__new__(ParsedSharding)  # several times quicker than `dataclasses.replace`
    assumptions = (*sharding.assumptions, *filter(None, assumed))
    copy.__dict__.update(sharding.__dict__, assumptions=assumptions, **fields)
    return copy


def required_mesh(sharding: ParsedSharding) -> AnyMesh:
    if sharding.mesh is None:
        raise ShardingError(
            "PARSE-3", f"{sharding} does not say how many devices there are; {NEEDS_MESH}"
        )
    return sharding.mesh


def placed_ids(sharding: ParsedSharding) -> Ints:
    """The device at each mesh coordinate, in row-major order."""
    ids = ids_of(required_mesh(sharding))
    return ids if sharding._order is None else ids[listed(sharding._order)]


def dims_at(sharding: ParsedSharding, shape: Shape) -> tuple[Dim, ...]:
    """A `Dim` for each dimension of an array that the sharding fits."""
    dims = sharding._dims_for(shape) if sharding._dims_for else sharding._roles.dims
    rank = sharding._roles.rank
    if len(shape) < len(dims) or rank not in (None, len(shape)):
        wanted = f"{len(dims)} or more" if rank is None else len(dims)
        raise ShardingError(
            "PARSE-4",
            f"{sharding} is for an array of rank {wanted}, but shape {shape} has rank {len(shape)}",
        )
    for number, dim in enumerate(dims):
        if dim.unstacked and shape[number] != ways(dim.parts):
            raise ShardingError(
                "PARSE-8",
                f"dimension {number} is unstacked over {ways(dim.parts)} devices and must have "
                f"that extent, but the shape is {shape}",
            )
    return dims + (Dim(),) * (len(shape) - len(dims))


def ranked(sharding: ParsedSharding) -> ParsedSharding:
    """Resolves dimensions that depend on the rank, as Shard(-1) does, by the text's own shape."""
    if sharding._dims_for is None:
        return sharding
    return changed(
        sharding, _roles=sharding._roles._replace(dims=sharding._dims_for(sharding.shape))
    )


def reshaped(sharding: ParsedSharding, shape: Shape) -> ParsedSharding:
    """The sharding for the caller's shape, which replaces any that the text shows."""
    dims_at(sharding, shape)
    if sharding.shape in (None, shape):
        return changed(sharding, shape=shape)
    doubt = f"The shape given, {shape}, replaces the text's, {sharding.shape}."
    return changed(sharding, doubt, shape=shape)
