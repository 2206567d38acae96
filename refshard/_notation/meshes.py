"""Meshes: as people type them, as the frameworks print them, and which one a sharding is on."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from refshard._core.device import Ints
from refshard._core.errors import ShardingError, listing, wrong_type
from refshard._core.foreign import class_in, from_jax
from refshard._core.limits import MAX_AXES, Shape, check_device_count
from refshard._core.mesh import AbstractMesh, AnyMesh, AxisType, Mesh, ids_of
from refshard._notation.axes import Iota, Order, Ref, factors, listed, mesh_text, resolved
from refshard._notation.parsed import NEEDS_MESH, Dim, ParsedSharding, Roles
from refshard._notation.scanner import Scanner

COMPUTED_MESH = (
    f"code computes this mesh's devices, and no code is run; leave it out and {NEEDS_MESH}"
)

_TYPED_NAME = re.compile(r"[^\W\d][\w.-]*+")
_TYPED_SEPARATOR = re.compile(r"[,;*]|[xX](?=\s*+[0-9]++(?!\s*+[=:]))")
_AXIS_TYPES = re.compile("[aem]++")
_BINDS = re.compile("[=:]")


class TextMesh(NamedTuple):
    """A mesh and what came with it: another order of positions, or a doubt about its devices."""

    mesh: AnyMesh
    order: Order | None = None
    named: bool = True
    doubt: str = ""


def numbered_names(count: int) -> list[str]:
    return [f"axis_{number}" for number in range(count)]


def text_mesh(
    sizes: Sequence[int],
    names: Sequence[str] | None = None,
    ids: Ints | None = None,
    types: Sequence[AxisType] | None = None,
    doubt: str = "",
) -> TextMesh:
    """Abstract unless ids are given, so that reading it allocates nothing."""
    axes = numbered_names(len(sizes)) if names is None else names
    mesh: AnyMesh = AbstractMesh(sizes, axes, types)
    if ids is not None:
        if ids.size != math.prod(sizes):
            raise ShardingError(
                "MESH-1",
                f"mesh {mesh_text(mesh)} has {math.prod(sizes)} devices, but {ids.size} are listed",
            )
        mesh = Mesh(ids.reshape(sizes), axes, types)
    return TextMesh(mesh, None, names is not None, doubt)


def one_device(device: int) -> TextMesh:
    return text_mesh((), (), np.array(device))


def check_permutation(positions: Ints, count: int, rule: str) -> None:
    if len(positions) != count or not np.array_equal(np.sort(positions), np.arange(count)):
        raise ShardingError(
            rule,
            f"the device ids must list 0 to {count - 1} once each, but are "
            f"{listing(positions[:4096].tolist())}",
        )


def counts_up(ids: Ints) -> bool:
    return np.array_equal(ids.ravel(), np.arange(ids.size))


def read_nested(scanner: Scanner, leaf: Callable[[], Ints]) -> tuple[Shape, Ints]:
    """The shape and numbers of nested lists. A run of numbers from ``leaf`` is a row."""
    if scanner.peek() != "[":
        row = leaf()
        return (len(row),), row
    nested = False
    shapes, rows = [], []
    for _ in scanner.items("[", commas=False):
        nested = scanner.peek() == "["
        shape, row = read_nested(scanner, leaf)
        shapes.append(shape if nested else ())
        rows.append(row)
    if len(set(shapes)) != 1:
        raise scanner.error("the devices must form a rectangular array, and not an empty one")
    numbers = np.concatenate(rows)
    return (len(rows), *shapes[0]) if nested else (len(numbers),), numbers


def read_typed_mesh(scanner: Scanner) -> TextMesh:
    """``x=2,y=4``, ``x:2 y:4``, ``{'x': 2, 'y': 4}``, pairs or, with no names, ``2x4``.

    As in a case id, the axes' types and the devices may follow: ``x=2,y=2:ae@3,1,0,2``.
    """
    closer = next((pair[1] for pair in ("{}", "()", "[]") if scanner.take(pair[0])), "")
    named = not scanner.peek().isdigit()
    names: list[str] = []
    sizes: list[int] = []
    while not sizes or (scanner.peek() not in (closer, ":", "@") and len(sizes) <= MAX_AXES):
        paired = named and scanner.take("(")
        if named:
            names.append(scanner.string() or scanner.need(_TYPED_NAME, "an axis name")[0])
            if not (paired and scanner.take(",")):
                scanner.need(_BINDS, "'=' or ':'")
        sizes.append(scanner.integer(1))
        if paired:
            scanner.expect(")")
        scanner.match(_TYPED_SEPARATOR)
    scanner.expect(closer)
    letters = scanner.need(_AXIS_TYPES, "axis types, as in :ae")[0] if scanner.take(":") else None
    types = letters and [next(t for t in AxisType if t.name[0].lower() == c) for c in letters]
    ids = scanner.device_list() if scanner.take("@") else None
    return text_mesh(sizes, names if named else None, ids, types or None)


def mesh_from_object(mesh: Any) -> TextMesh:
    """A mesh of ours, of JAX or of torch, a mapping of names to sizes, or sizes alone."""
    mesh = from_jax(mesh)
    if class_in("torch", mesh) == "DeviceMesh":
        ranks = np.array(mesh.mesh.tolist())
        return text_mesh(ranks.shape, mesh.mesh_dim_names, ranks)
    if isinstance(mesh, Mesh | AbstractMesh):
        return TextMesh(mesh)
    if isinstance(mesh, Mapping):
        return text_mesh(list(mesh.values()), list(mesh))
    if isinstance(mesh, tuple) and mesh and all(isinstance(size, int) for size in mesh):
        return text_mesh(mesh)
    if not hasattr(mesh, "axis_sizes"):
        raise wrong_type(
            "mesh", "a Mesh, a mapping of names to sizes, or text like 'x=2,y=4'", mesh
        )
    concrete = type(mesh).__name__ != "AbstractMesh"
    return text_mesh(mesh.axis_sizes, mesh.axis_names, mesh.device_ids if concrete else None)


def device_count(sizes: Sequence[int]) -> int:
    count = math.prod(sizes)
    check_device_count(count)
    return count


def flattened(mesh: TextMesh) -> AnyMesh:
    """The mesh with its order carried out."""
    if mesh.order is None:
        return mesh.mesh
    ids = ids_of(mesh.mesh)[listed(mesh.order)]
    return Mesh(ids.reshape(mesh.mesh.axis_sizes), mesh.mesh.axis_names, mesh.mesh.axis_types)


def placement_key(mesh: TextMesh) -> Hashable:
    """Equal for meshes that differ at most in the types of their axes."""
    ids = ids_of(mesh.mesh).tobytes() if isinstance(mesh.mesh, Mesh) else None
    order = mesh.order.tobytes() if isinstance(mesh.order, np.ndarray) else mesh.order
    return mesh.mesh.shape_tuple, ids, order


def distinct(meshes: Iterable[TextMesh]) -> list[TextMesh]:
    """Each mesh once, as it is outside any `shard_map`. One with no axes yields to others."""
    kept: dict[Hashable, TextMesh] = {}
    for mesh in sorted(meshes, key=lambda each: AxisType.Manual in each.mesh.axis_types):
        kept.setdefault(placement_key(mesh), mesh)
    return [mesh for mesh in kept.values() if mesh.mesh.axis_sizes] or list(kept.values())


@dataclass
class Setting:
    """What a binder may draw on: the caller's mesh and shape, and the meshes elsewhere in the text.

    If ``strict``, a mesh of the caller that contradicts the sharding is refused, and otherwise set
    aside. ``meshes`` holds the text's by symbol, and ``apart`` the `distinct` ones among them.
    ``manual`` names the axes that an enclosing region has made manual.
    """

    given: TextMesh | None = None
    shape: Shape | None = None
    strict: bool = True
    meshes: dict[str, TextMesh] = field(default_factory=dict)
    redefined: set[str] = field(default_factory=set)
    apart: Sequence[TextMesh] = ()
    manual: tuple[Ref, ...] = ()
    partitions: int | None = None

    def _shown(self) -> TextMesh | None:
        """The text's one mesh that stands apart from any sharding."""
        return self.apart[0] if len(self.apart) == 1 else None

    def ambient(self) -> TextMesh | None:
        """The mesh of a sharding that names none."""
        return self.given or self._shown()

    def conflict(self, described: str) -> str:
        """Refuses the caller's mesh, or gives the assumption that sets it aside."""
        given = mesh_text(self.given.mesh) if self.given else ""
        if self.strict:
            raise ShardingError(
                "PARSE-3",
                f"the text is for {described}, but the mesh given is {given}; leave the mesh out, "
                "or make them agree",
            )
        return f"The mesh given, {given}, is not used: the text is for {described}."

    def mesh_for(self, own: TextMesh | None, needs: str) -> TextMesh:
        """The sharding's own mesh, completed by the caller's, or else the ambient one."""
        shown = self._shown()
        if own is None and shown and shown.mesh.axis_sizes:
            own = shown
        if own is None:
            if ambient := self.ambient():
                return ambient
            several = (
                f", and the text shows {len(self.apart)} meshes" if len(self.apart) > 1 else ""
            )
            raise ShardingError("PARSE-3", f"{needs}{several}; {NEEDS_MESH}")
        lists_devices = shown and isinstance(shown.mesh, Mesh) and not shown.doubt
        same_axes = shown and shown.mesh.shape_tuple == own.mesh.shape_tuple
        if self.given is None and own.doubt and lists_devices and same_axes:
            return replace(self, given=shown).mesh_for(own, needs)
        if self.given is None or not own.mesh.axis_sizes:
            return own
        given = flattened(self.given)
        other_names = list(map(str, given.axis_names)) != list(own.mesh.axis_names)
        if given.axis_sizes != own.mesh.axis_sizes or (
            other_names and own.named and self.given.named
        ):
            return own._replace(doubt=self.conflict(f"mesh {mesh_text(own.mesh)}"))
        names = own.mesh.axis_names if own.named else given.axis_names
        named = own.named or self.given.named
        settled = isinstance(own.mesh, Mesh) and not own.doubt
        if isinstance(given, Mesh) and not settled:
            return TextMesh(Mesh(given.devices, names, own.mesh.axis_types), own.order, named)
        ids = ids_of(given) if settled else np.arange(0)
        if not counts_up(ids) and not np.array_equal(ids, ids_of(own.mesh)):
            return own._replace(doubt=self.conflict("other devices, or another order of them"))
        return own._replace(mesh=own.mesh.update(axis_names=names), named=named)


# What a reader returns: a function that puts the sharding on its mesh, once all the text is read.
Binder = Callable[[Setting], ParsedSharding]


class NamedDim(NamedTuple):
    refs: Sequence[Ref] = ()
    is_open: bool = False
    priority: int | None = None


def named_roles(
    mesh: AnyMesh, dims: Sequence[NamedDim], exact: bool, sets: Mapping[str, Sequence[Ref]]
) -> Roles:
    """Roles from names. ``sets`` is keyed by the fields of `Roles`, and is put in mesh order."""
    ordered: dict[str, Any] = {
        role: tuple(sorted(resolved(mesh, refs))) for role, refs in sets.items()
    }
    return Roles(
        tuple(Dim(resolved(mesh, dim.refs), dim.is_open, dim.priority) for dim in dims),
        len(dims) if exact else None,
        **ordered,
    )


def on_mesh(notation: str, on: TextMesh, roles: Roles, **fields: Any) -> ParsedSharding:
    """The sharding, once no part of the mesh is found to have two roles."""
    if on.mesh.empty:
        return ParsedSharding(notation, None, roles, **fields)
    factors(on.mesh, roles.used)
    order = None if isinstance(on.order, Iota) and len(on.order.digits) < 2 else on.order
    doubts = (on.doubt,) if on.doubt else ()
    return ParsedSharding(
        notation, on.mesh, roles, _order=order, _named=on.named, assumptions=doubts, **fields
    )
