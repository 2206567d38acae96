"""Writing a sharding in each notation, with the same Layout or not at all."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refshard._core.errors import ShardingError, listing
from refshard._core.hlo import hlo_text, iota_text
from refshard._core.mesh import AbstractMesh, Mesh, ids_of
from refshard._core.sdy import quoted
from refshard._core.spec import UNCONSTRAINED, PartitionSpec
from refshard._notation import tensorflow, torch
from refshard._notation.axes import Iota, Part, Parts, factors, is_whole, mesh_text, ways, whole
from refshard._notation.find import find, shardings_of
from refshard._notation.meshes import counts_up, numbered_names
from refshard._notation.parsed import (
    Dim,
    ParsedSharding,
    Roles,
    changed,
    dims_at,
    placed_ids,
    ranked,
    required_mesh,
)
from refshard._notation.sdy import AxisWriter


def _lost(what: str) -> ShardingError:
    return ShardingError("CONVERT-1", what)


def _check_roles(roles: Roles, reductions: Sequence[str], manual: bool) -> None:
    if ways(roles.unreduced) > 1 and roles.reduction not in reductions:
        only = f" (it has {', '.join(reductions)})" if reductions else ""
        raise _lost(f"the pending {roles.reduction} would be lost{only}, and terms read as copies")
    if ways(roles.manual) > 1 and not manual:
        raise _lost("the manual axes would be lost, and separate arrays read as copies")


def _regrouped(
    sharding: ParsedSharding, groups: Sequence[Parts], names: Sequence[str]
) -> ParsedSharding:
    """The same placement on a mesh with an axis for each group of parts."""
    roles = sharding._roles
    grid = [part for part in factors(required_mesh(sharding), roles.used) if part.size > 1]
    order = [grid.index(part) for group in groups for part in group if part.size > 1]
    ids = placed_ids(sharding).reshape([part.size for part in grid]).transpose(order)
    distinct = names if len(set(names)) == len(names) else numbered_names(len(names))
    mesh = Mesh(ids.reshape([ways(group) for group in groups]), distinct)
    leaders = {group[0]: axis for axis, group in enumerate(groups) if group}

    def moved(parts: Parts) -> Parts:
        return whole(mesh, (leaders[part] for part in parts if part in leaders))

    sets: dict[str, Any] = {
        role: moved(getattr(roles, role))
        for role in ("unreduced", "manual", "replicated", "reduced")
    }
    dims = tuple(dim._replace(parts=moved(dim.parts)) for dim in roles.dims)
    return changed(sharding, mesh=mesh, _order=None, _roles=roles._replace(dims=dims, **sets))


def _on_whole_axes(sharding: ParsedSharding) -> ParsedSharding:
    """Makes each sub-axis an axis: ``y`` becomes ``y_0``, ``y_1``, ..."""
    mesh = required_mesh(sharding)
    grid = factors(mesh, sharding._roles.used)
    if grid and all(is_whole(mesh, part) for part in grid):
        return sharding

    def name(part: Part) -> str:
        siblings = [each for each in grid if each.axis == part.axis]
        axis = str(mesh.axis_names[part.axis])
        return f"{axis}_{siblings.index(part)}" if len(siblings) > 1 else axis

    return _regrouped(sharding, [(part,) for part in grid] or [()], [*map(name, grid)] or ["x"])


def _on_own_mesh(sharding: ParsedSharding) -> ParsedSharding:
    """Gives each split dimension, and each other role, one axis."""
    mesh, roles = required_mesh(sharding), sharding._roles._replace(replicated=(), reduced=())
    sharding = changed(sharding, _roles=roles)
    rest = tuple(part for part in factors(mesh, roles.used) if part not in roles.used)
    every = (*(dim.parts for dim in roles.dims), roles.unreduced, roles.manual, rest)
    groups = [group for group in every if ways(group) > 1] or [()]
    names = ["_".join(str(mesh.axis_names[part.axis]) for part in group) for group in groups]
    plain = sharding._named and all(map(_is_plain_name, names))
    return _regrouped(sharding, groups, names if plain else numbered_names(len(names)))


def _is_plain_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)) and name not in tensorflow.RESERVED


def _annotated(text: str, sharding: ParsedSharding) -> str:
    return f"{text[:-1]} {sharding._annotations}}}" if sharding._annotations else text


def _write_hlo(sharding: ParsedSharding) -> str:
    roles = sharding._roles
    if sharding.mesh is None:
        return _annotated(f"{{{sharding._everywhere}}}", sharding)
    if ways(roles.unreduced) > 1 and roles.reduction != "sum":
        return _write_hlo_mesh(sharding)
    ids = placed_ids(sharding)
    if len(ids) == 1:
        return _annotated(f"{{maximal device={ids[0]}}}", sharding)
    grid = [part for part in factors(sharding.mesh, roles.placing) if part.size > 1]

    def numbered(parts: Sequence[Part]) -> list[int]:
        return [grid.index(part) for part in parts if part.size > 1]

    text = hlo_text(
        [part.size for part in grid],
        [numbered(dim.parts) for dim in roles.dims],
        {
            "manual": numbered(roles.manual),
            "unreduced": numbered(roles.unreduced),
            "replicated": numbered([part for part in grid if part not in roles.placing]),
        },
        None if counts_up(ids) else ids.tolist(),
    )
    if text == "{unreduced}" and not counts_up(ids):  # that would number the terms by position
        return _write_hlo_mesh(sharding)
    if "devices" not in text and ids.max() >= len(ids):
        raise _lost(f"{text} covers all devices, so the choice of {listing(ids.tolist())} is lost")
    return _annotated(text, sharding)


def _positions(sharding: ParsedSharding) -> list[int] | None:
    """The mesh's device ids, which must be all from 0 up; None if they are in order."""
    ids = placed_ids(sharding)
    if ids.max() >= len(ids):
        raise _lost(f"a mesh has devices 0 to {len(ids) - 1}, not {listing(ids.tolist())}")
    return None if counts_up(ids) else ids.tolist()


def _check_term_order(sharding: ParsedSharding) -> None:
    terms = [part for part in sharding._roles.unreduced if part.size > 1]
    if terms != sorted(terms):
        raise _lost("the terms would be numbered in another order")


def _write_hlo_mesh(sharding: ParsedSharding) -> str:
    if sharding.mesh is None:
        return f"{{mesh[], {sharding._everywhere}}}"
    if not sharding.mesh.axis_sizes:
        return f"{{single_device[device_id={ids_of(sharding.mesh)[0]}]}}"
    _check_term_order(sharding)
    writer, order = AxisWriter(sharding, repr), ""
    if positions := _positions(sharding):
        listed = ",".join(map(str, positions))
        if iota := Iota.matching(np.array(positions)):
            by_stride = sorted(iota.digits, key=lambda digit: -digit.stride)
            sizes = [digit.size for digit in by_stride]
            listed = iota_text(sizes, [*map(by_stride.index, iota.digits)]).removeprefix("<=")
        order = f", device_ids=({listed})"
    return f"{{mesh{writer.axis_sizes(',')}{order}, {writer.body(priorities=False)}}}"


def _write_sdy(sharding: ParsedSharding) -> str:
    _check_roles(sharding._roles, ("sum", "max", "min"), manual=False)
    _check_term_order(sharding)
    mesh = required_mesh(sharding)
    sharding = changed(sharding, _roles=sharding._roles._replace(manual=()))
    if mesh.size == 1 and (not mesh.axis_sizes or ids_of(mesh)[0]):
        declared, body = f"[], device_ids=[{ids_of(mesh)[0]}]", "[]"
    else:
        writer, positions = AxisWriter(sharding, quoted), _positions(sharding)
        declared = writer.axis_sizes(", ") + (f", device_ids={positions}" if positions else "")
        body = writer.body(priorities=True)
    return f"sdy.mesh @mesh = <{declared}>\n#sdy.sharding<@mesh, {body}>"


def _write_jax(sharding: ParsedSharding) -> str:
    _check_roles(sharding._roles, ("sum", "max", "min"), manual=True)
    _check_term_order(sharding)
    sharding = _on_whole_axes(sharding)
    mesh, roles, ids = required_mesh(sharding), sharding._roles, placed_ids(sharding)
    names = tuple(map(str, mesh.axis_names))

    def named(parts: Parts) -> list[str]:
        return [names[part.axis] for part in parts]

    types = dict.fromkeys(names, "Auto")
    types |= dict.fromkeys(named(roles.unreduced + roles.reduced), "Explicit")
    types |= dict.fromkeys(named(roles.manual), "Manual")
    may_open = "Auto" in types.values()
    entries = [
        named(d.parts) or (UNCONSTRAINED if d.is_open and may_open else None) for d in roles.dims
    ]
    sets = {"unreduced": set(named(roles.unreduced)), "reduced": set(named(roles.reduced))}
    spec = repr(PartitionSpec(*entries, **sets))
    spec = re.sub(r"(?<=[( ])UNCONSTRAINED(?=[,)])", "P.UNCONSTRAINED", spec)
    if ways(roles.unreduced) > 1 and roles.reduction != "sum":
        spec = f"{spec[:-1]}, unreduced_kind=UnreducedKind.{roles.reduction})"
    typed = ", ".join(f"AxisType.{kind}" for kind in types.values())
    if len(types) == 1:
        typed += ","
    plain = set(types.values()) == {"Auto"} and UNCONSTRAINED not in entries
    arguments = f"{names}" if plain else f"{names}, axis_types=({typed})"
    if counts_up(ids):
        built = f"jax.make_mesh({mesh.axis_sizes}, {arguments})"
    else:
        built = (
            f"Mesh(np.take(jax.devices(), {ids.reshape(mesh.axis_sizes).tolist()}), {arguments})"
        )
    kind = sharding.memory_kind
    memory = "" if kind in (None, "device") else f", memory_kind={kind!r}"
    return f"NamedSharding({built}, {spec}{memory})"


def _write_tensorflow(sharding: ParsedSharding) -> str:
    _check_roles(sharding._roles, (), manual=False)
    sharding = _on_whole_axes(sharding)
    mesh, ids = required_mesh(sharding), placed_ids(sharding).tolist()
    names = list(map(str, mesh.axis_names))
    if any(len(dim.parts) > 1 for dim in sharding._roles.dims):
        raise _lost("a dimension is split over one axis at most")
    if not all(map(_is_plain_name, names)):
        raise _lost("an axis is named by a plain word")
    specs = "".join(
        f"{names[dim.parts[0].axis] if dim.parts else 'unsharded'}," for dim in sharding._roles.dims
    )
    numbers = ",".join(map(str, range(len(ids))))
    devices = ",".join(f"/job:localhost/replica:0/task:0/device:CPU:{device}" for device in ids)
    return f"sharding_specs:{specs} mesh:|{mesh_text(mesh)}|{numbers}|{numbers}|{devices}"


def _write_torch(sharding: ParsedSharding) -> str:
    _check_roles(sharding._roles, list(torch.REDUCTIONS.values()), manual=False)
    _check_term_order(sharding)
    sharding = _on_whole_axes(sharding)
    mesh, roles, ids = required_mesh(sharding), sharding._roles, placed_ids(sharding)
    placements = ["Replicate()"] * len(mesh.axis_sizes)
    reduction = next(name for name, ours in torch.REDUCTIONS.items() if ours == roles.reduction)
    for part in roles.unreduced:
        placements[part.axis] = f"Partial({reduction!r})"
    for number, dim in enumerate(roles.dims):
        for place, part in enumerate(dim.parts):
            factor = ways(major for major in dim.parts[:place] if major.axis > part.axis)
            strided = f"_StridedShard({number}, split_factor={factor})"
            placements[part.axis] = strided if factor > 1 and part.size > 1 else f"Shard({number})"
    built = f"init_device_mesh('cpu', {mesh.axis_sizes}"
    if not counts_up(ids):
        built = f"DeviceMesh('cpu', {ids.reshape(mesh.axis_sizes).tolist()}"
    names = f", mesh_dim_names={tuple(map(str, mesh.axis_names))}" if sharding._named else ""
    return f"mesh = {built}{names})\nplacements = [{', '.join(placements)}]"


def _write_pmap(sharding: ParsedSharding) -> str:
    _check_roles(sharding._roles, (), manual=False)
    dims, ids = sharding._roles.dims, placed_ids(sharding)
    split = [part for dim in dims for part in dim.parts]

    def dimension(dim: Dim) -> str:
        if dim.unstacked:
            return f"Unstacked({ways(dim.parts)})"
        return f"Chunked({[part.size for part in dim.parts]})" if dim.parts else "NoSharding()"

    mapping = [
        f"ShardedAxis({split.index(part)})" if part in split else f"Replicated({part.size})"
        for part in factors(required_mesh(sharding), split)
    ]
    spec = f"ShardingSpec([{', '.join(map(dimension, dims))}], [{', '.join(mapping)}])"
    return (
        spec if counts_up(ids) else f"PmapSharding(np.take(jax.devices(), {ids.tolist()}), {spec})"
    )


_WRITERS: dict[str, Callable[[ParsedSharding], str]] = {
    "jax": _write_jax,
    "hlo": _write_hlo,
    "hlo-mesh": _write_hlo_mesh,
    "sdy": _write_sdy,
    "tensorflow": _write_tensorflow,
    "torch": _write_torch,
    "pmap": _write_pmap,
}
_ALIASES = {"xla": "hlo", "shardy": "sdy", "tf": "tensorflow", "pytorch": "torch"}


def notation_named(to: str) -> str:
    name = _ALIASES.get(str(to).lower(), str(to).lower())
    if name not in _WRITERS:
        raise ShardingError("USE-1", f"the notation is one of {', '.join(_WRITERS)}, not {to!r}")
    return name


def _read_back(text: str, sharding: ParsedSharding) -> ParsedSharding:
    """What was written, once it is seen to give the same Layout."""
    written = shardings_of(find(text))[0]
    if written.mesh is None and sharding.mesh is not None:
        written = shardings_of(find(text, AbstractMesh([sharding.mesh.size], ["all"])))[0]
    if sharding.mesh is None:
        return written
    tiles = tuple(ways(dim.parts) for dim in sharding._roles.dims)
    shape = tiles if sharding.shape is None else sharding.shape
    layout = sharding.layout(shape)
    uneven = [dim for dim, extent in enumerate(shape) if extent % layout.tiles[dim]]
    if (uneven and written.uneven == "reject") or written.layout(shape) != layout:
        if not uneven:
            raise _lost("the terms would be numbered in another order")
        dim = uneven[0]
        sizes = np.diff(np.unique([*layout.starts[:, dim], shape[dim]])).tolist()
        fate = "is refused" if written.uneven == "reject" else "is cut otherwise"
        raise _lost(
            f"the uneven cut of dimension {dim}, {shape[dim]} into {listing(sizes)} over "
            f"{layout.tiles[dim]} tiles, would be lost: there it {fate}"
        )
    return written


def _marks(roles: Roles) -> dict[str, int]:
    return {
        "open dimensions": sum(dim.is_open for dim in roles.dims),
        "priorities": sum(dim.priority is not None for dim in roles.dims),
        "unstacked dimensions": sum(dim.unstacked for dim in roles.dims),
        "axes kept replicated": ways(roles.replicated),
        "reduced axes": ways(roles.reduced),
    }


def _notes(before: ParsedSharding, after: ParsedSharding, to: str, text: str) -> list[str]:
    """What differs, though the Layout does not."""
    old, new, notes = before._roles, after._roles, []
    if before.mesh and after.mesh and to not in ("hlo", "pmap"):
        if before.mesh.axis_sizes and after.mesh.axis_sizes != before.mesh.axis_sizes:
            notes.append(f"The same devices are regrouped as mesh {mesh_text(after.mesh)}.")
        elif not before._named and after._named:
            notes.append("The text names no axes, so names are made up.")
    if before.mesh and to == "hlo" and not re.search("devices|maximal|mesh", text):
        notes.append(f"The text does not say that there are {before.mesh.size:,} devices.")
    permuted = before.mesh and before.mesh.size > 1 and not counts_up(ids_of(before.mesh))
    if permuted and to in ("hlo", "hlo-mesh", "sdy"):
        notes.append("The numbers are device ids; JAX would print positions in the mesh.")
    for (what, had), has in zip(_marks(old).items(), _marks(new).values(), strict=True):
        if has < had:
            notes.append(f"The marks on {what} are dropped; they move no data.")
    if before.memory_kind not in (None, "device") and after.memory_kind != before.memory_kind:
        notes.append(f"The memory kind, {before.memory_kind}, is dropped.")
    if before.shape is None and before.uneven not in ("reject", after.uneven) and old.placing:
        notes.append(
            f"This holds for shapes that divide evenly. Others go from policy {before.uneven!r} "
            f"to {after.uneven!r}; give a shape to check it."
        )
    return notes


def write(sharding: ParsedSharding, to: str) -> tuple[str, list[str]]:
    """The text, and notes. The mesh is kept if it can be, and else its devices are regrouped."""
    sharding = ranked(sharding)
    roles, notes = sharding._roles, []
    if sharding.shape is not None and to not in ("jax", "torch"):
        roles = roles._replace(dims=dims_at(sharding, sharding.shape))
    elif roles.rank is None and to not in ("jax", "torch") and (roles.dims or "hlo" not in to):
        notes.append(f"The rank is taken to be {len(roles.dims)}; give a shape for another.")
    sharding = changed(sharding, _roles=roles)
    for regroup in (False, True):
        try:
            text = _WRITERS[to](_on_own_mesh(sharding) if regroup else sharding)
            return text, notes + _notes(sharding, _read_back(text, sharding), to, text)
        except ShardingError as error:
            if error.rule != "CONVERT-1":
                raise
            loss = error.message
    raise _lost(f"{sharding} cannot be written for {to}: {loss}")
