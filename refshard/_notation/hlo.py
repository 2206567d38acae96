"""XLA's notation: tile assignments, the mesh form, tuples, and the groups of collectives."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from refshard._core.device import Ints
from refshard._core.errors import ShardingError, listing
from refshard._core.limits import MAX_EXTENT
from refshard._core.mesh import Mesh, ids_of
from refshard._notation import sdy
from refshard._notation.axes import (
    Iota,
    Order,
    Parts,
    factors,
    listed,
    mesh_text,
    parts_for,
    resolved,
    sizes_for,
    ways,
    whole,
)
from refshard._notation.meshes import (
    Binder,
    Setting,
    TextMesh,
    check_permutation,
    counts_up,
    device_count,
    flattened,
    named_roles,
    on_mesh,
    one_device,
    text_mesh,
)
from refshard._notation.parsed import Dim, ParsedSharding, Roles, changed
from refshard._notation.scanner import Scanner
from refshard._notation.transport import cleaned

_EVERYWHERE = ("replicated", "manual", "unreduced")
_ANNOTATIONS = ("metadata", "shard_as", "shard_like")
_GROUPS_KEY = re.compile(r"replica_groups\s*=")
_BARE_ROLE = re.compile(r"(replicated|manual|unreduced)\b(?:\s*+=\s*+(sum|max|min)\b|(?!\s*=))")
# A tile assignment has no place for the kind of a pending reduction, so metadata carries it.
_REDUCTION_METADATA = re.compile(r"\{(?=[^{}]*?sdy::reduction_op)[^{}]*?op_name\W{1,8}+(MAX|MIN)\b")


def _read_iota(scanner: Scanner, count: int) -> Iota:
    """``[4,2]T(1,0)``, which must list ``count`` devices."""
    sizes = scanner.sizes("[")
    if device_count(sizes) != count:
        raise scanner.error(
            f"{count} devices are needed, but {list(sizes)} lists {math.prod(sizes)}", "PARSE-5"
        )
    order = scanner.sizes("(", 0) if scanner.take("T") else range(len(sizes))
    if sorted(order) != list(range(len(sizes))):
        raise scanner.error(
            f"T{order} must list each of the {len(sizes)} axes of {list(sizes)} once", "PARSE-5"
        )
    return Iota.transposed(sizes, order)


def _read_assignment(scanner: Scanner) -> tuple[tuple[int, ...], Order]:
    tiles = scanner.sizes("[")
    count = device_count(tiles)
    if scanner.take("<="):
        return tiles, _read_iota(scanner, count)
    devices = scanner.device_list()
    if scanner.take(","):
        raise scanner.expected("a device number")
    if len(devices) != count:
        raise scanner.error(
            f"tiles {list(tiles)} need {count} devices, but {len(devices)} are listed", "PARSE-5"
        )
    ordered = np.sort(devices)
    if repeated := ordered[1:][ordered[1:] == ordered[:-1]][:9].tolist():
        raise scanner.error(f"device {listing(repeated)} is listed more than once", "PARSE-5")
    return tiles, devices


def _read_annotations(scanner: Scanner) -> str:
    """Metadata and shard groups, which place nothing, and the closing brace."""
    start = scanner.position
    while not scanner.take("}"):
        scanner.take(",")
        if scanner.next_word() not in _ANNOTATIONS:
            raise scanner.expected("'}'")
        if scanner.one_of(*_ANNOTATIONS) == "metadata":
            scanner.expect("=")
            scanner.skip_brackets()
        else:
            scanner.integer()
    return scanner.text[start : scanner.position - 1].strip(" ,\n")


def _mesh_of_positions(setting: Setting, count: int) -> tuple[TextMesh | None, str]:
    """The mesh whose positions the sharding's numbers are, and what was assumed."""
    mesh = setting.ambient()
    if mesh is None or mesh.mesh.size == count:
        # A mesh in the text shares the sharding's numbering, so it can only lend its names.
        return (mesh if setting.given or (mesh and mesh.order is None) else None), ""
    return None, setting.conflict(f"{count} devices") if setting.given else ""


def _roles(groups: Sequence[Parts], kinds: Sequence[str]) -> Roles:
    rank = len(groups) - len(kinds)

    def of_kind(wanted: str) -> Parts:
        pairs = zip(kinds, groups[rank:], strict=True)
        return tuple(part for kind, parts in pairs if kind == wanted for part in parts)

    dims = tuple(map(Dim, groups[:rank]))
    return Roles(dims, rank, unreduced=of_kind("unreduced"), manual=of_kind("manual"))


def tiled(
    notation: str, tiles: Sequence[int], kinds: Sequence[str], order: Order, setting: Setting
) -> ParsedSharding:
    """A tile assignment, in terms of the axes of the mesh if it follows them.

    The last tile dimensions are subgroups of the ``kinds``. Without a mesh, or if the tiles do not
    follow its axes, the sharding gets a mesh of its own over the same devices.
    """
    count = math.prod(tiles)
    mesh, doubt = _mesh_of_positions(setting, count)
    lists_devices = mesh and (mesh.order is not None or isinstance(mesh.mesh, Mesh))
    devices = ids_of(flattened(mesh)) if mesh and lists_devices else None
    iota = order if isinstance(order, Iota) else None
    if not isinstance(order, Iota):
        if order.max() >= count:  # not positions, so the numbers are the devices themselves
            if devices is not None and not counts_up(devices):
                check_permutation(order, count, "PARSE-5")
            mesh, devices = None, np.sort(order)
            order = np.searchsorted(devices, order).astype(np.int64)
        if kinds and kinds[-1] == "replicated":  # replicas stand in any order
            order = np.sort(order.reshape(-1, tiles[-1])).ravel()
        iota = Iota.matching(order)

    digits = iota.split(tiles) if iota else None
    if digits is not None:
        for group, kind in zip(digits[len(tiles) - len(kinds) :], kinds, strict=True):
            if kind == "replicated":  # needs no axes of its own: what is left replicates
                group.clear()
        if mesh and (groups := parts_for(mesh.mesh.axis_sizes, digits)) is not None:
            on = mesh._replace(mesh=flattened(mesh), order=None)
            return on_mesh(notation, on, _roles(groups, kinds), uneven="pad")
        sizes = sizes_for([digit for group in digits for digit in group], count) or [1]
        groups, on = parts_for(sizes, digits) or [], text_mesh(sizes, ids=devices)
    else:
        on = text_mesh([size for size in tiles if size > 1], ids=devices)._replace(order=order)
        parts = iter(whole(on.mesh, range(len(on.mesh.axis_sizes))))
        groups = [(next(parts),) if size > 1 else () for size in tiles]
    if mesh and setting.given:
        doubt = f"The tiles do not follow the axes of mesh {mesh_text(mesh.mesh)}."
    return on_mesh(notation, on._replace(doubt=doubt), _roles(groups, kinds), uneven="pad")


def _read_tiled(scanner: Scanner) -> Binder:
    scanner.expect("=")
    tiles, order = _read_assignment(scanner)
    kinds = []
    if scanner.take("last_tile_dim_replicate"):
        kinds = ["replicated"]
    elif scanner.take("last_tile_dims"):
        scanner.expect("=")
        kinds = scanner.few("{", lambda: scanner.one_of(*_EVERYWHERE))
    if len(kinds) > len(tiles):
        raise scanner.error(f"{len(kinds)} subgroups need as many tile dimensions", "PARSE-5")
    return lambda setting: tiled("hlo", tiles, kinds, order, setting)


def everywhere(notation: str, role: str, own: TextMesh | None = None) -> Binder:
    """All devices have one role, whatever the rank."""

    def bind(setting: Setting) -> ParsedSharding:
        if own is None and setting.ambient() is None:
            if setting.partitions is None:
                return ParsedSharding(notation, None, Roles(), "pad", _everywhere=role)
            on = text_mesh([setting.partitions])
        else:
            on = setting.mesh_for(own, "")
        every = whole(on.mesh, range(len(on.mesh.axis_sizes)))
        roles = _roles([every], [role])._replace(rank=None)
        return on_mesh(notation, on, roles, uneven="pad", _everywhere=role)

    return bind


def _maximal(position: int) -> Binder:
    def bind(setting: Setting) -> ParsedSharding:
        if position < 0:
            doubt = f"Device {position} is a number that XLA reserves, and no device of any mesh."
            role = f"maximal device={position}"
            return ParsedSharding(
                "hlo", None, Roles(), "pad", _everywhere=role, assumptions=(doubt,)
            )
        device, doubt = position, ""
        if setting.given and position >= setting.given.mesh.size:
            doubt = setting.conflict(f"device {position}")
        elif setting.given:
            device = int(ids_of(flattened(setting.given))[position])
        return on_mesh("hlo", one_device(device)._replace(doubt=doubt), Roles(), uneven="pad")

    return bind


def read_mesh(scanner: Scanner) -> TextMesh:
    """``['x'=2,'y'=4], device_ids=([4,2]T(1,0))``, after the word ``mesh``."""
    mesh = sdy.read_axis_sizes(scanner)
    end = scanner.position
    if not (scanner.take(",") and scanner.take("device_ids")):
        scanner.position = end
        return mesh
    scanner.expect("=", "(")
    order: Order
    if scanner.peek() == "[":
        order = _read_iota(scanner, mesh.mesh.size)
    else:
        order = scanner.device_list()
        check_permutation(order, mesh.mesh.size, "PARSE-5")
    scanner.expect(")")
    return mesh._replace(order=order)


def _reducing(sharding: ParsedSharding, reduction: Any) -> ParsedSharding:
    return changed(sharding, _roles=sharding._roles._replace(reduction=reduction))


def _read_on_mesh(scanner: Scanner) -> Binder:
    mesh = read_mesh(scanner)
    scanner.take(",")
    if role := scanner.match(_BARE_ROLE):
        if role[2] and scanner.peek() == "{":  # XLA lets the axes be listed, and takes them all
            sdy.read_refs(scanner)
        bind_all = everywhere("hlo", role[1], None if mesh.mesh.empty else mesh)
        return lambda setting: _reducing(bind_all(setting), role[2] or "sum")
    dims, tail = sdy.read_dims(scanner), sdy.AxisSets()
    while scanner.take(",") and scanner.next_word() not in _ANNOTATIONS:
        tail.read(scanner, *_EVERYWHERE)

    def bind(setting: Setting) -> ParsedSharding:
        on = setting.mesh_for(mesh, "")
        roles = named_roles(on.mesh, dims, bool(dims), tail.sets)
        return on_mesh("hlo", on, roles._replace(reduction=tail.reduction), uneven="pad")

    return bind


def _unknown(setting: Setting) -> ParsedSharding:
    raise ShardingError(
        "PARSE-5", "{unknown} leaves the sharding to the compiler: it has no layout"
    )


def read(scanner: Scanner) -> list[Binder]:
    """One sharding, or the leaves of a tuple."""
    scanner.expect("{")
    start = scanner.position - 1
    if scanner.peek() in ("{", "}"):
        scanner.position = start
        return [leaf for _ in scanner.items("{") for leaf in read(scanner)]
    kind = scanner.one_of(
        "devices", *_EVERYWHERE, "maximal", "mesh", "single_device", "maximal_mesh", "unknown"
    )
    bind: Binder
    if kind == "devices":
        bind = _read_tiled(scanner)
    elif kind == "mesh":
        bind = _read_on_mesh(scanner)
    elif kind in _EVERYWHERE:
        bind = everywhere("hlo", kind)
    elif kind == "unknown":
        bind = _unknown
    elif kind == "maximal":
        scanner.expect("device", "=")
        bind = _maximal(scanner.integer(-MAX_EXTENT))
    else:
        scanner.expect("[", "device_id", "=")
        bind = _maximal(scanner.integer())
        scanner.expect("]")
    annotations = _read_annotations(scanner)
    text = scanner.text[start : scanner.position]
    marked = _REDUCTION_METADATA.search(annotations)

    def annotated(setting: Setting) -> ParsedSharding:
        sharding = changed(bind(setting), _annotations=annotations, text=text)
        return _reducing(sharding, marked[1].lower()) if marked else sharding

    return [annotated]


def _groups_on_mesh(scanner: Scanner) -> Ints:
    on = read_mesh(scanner)
    within = resolved(on.mesh, sdy.read_refs(scanner))
    grid = [part for part in factors(on.mesh, within) if part.size > 1]
    order = [part for part in grid if part not in within] + [p for p in within if p.size > 1]
    positions = listed(Iota.transposed([part.size for part in grid], list(map(grid.index, order))))
    return ids_of(flattened(on))[positions].reshape(-1, ways(within))


def read_replica_groups(scanner: Scanner) -> list[list[int]]:
    scanner.match(_GROUPS_KEY)
    groups: list[list[int]] = []
    if scanner.take("mesh"):
        groups = _groups_on_mesh(scanner).tolist()
    elif scanner.peek() == "[":
        tiles, order = _read_assignment(scanner)
        if len(tiles) != 2:
            raise scanner.error("replica groups have the shape [groups,members]", "PARSE-5")
        groups = listed(order).reshape(tiles).tolist()
    else:
        opener, closer = "[]" if scanner.take("dense<") else "{}"
        for _ in scanner.items(opener):
            scanner.expect(opener)
            groups.append(scanner.device_list().tolist())
            scanner.expect(closer)
    return groups


def parse_replica_groups(text: str) -> list[list[int]]:
    """The groups of a collective, spelled as lists, as an iota, or as axes of a mesh.

    ``text`` is the attribute's value, or anything that holds ``replica_groups=``, such as a whole
    instruction. ``{}``, XLA's spelling of one group of all devices, gives no groups.
    """
    text = cleaned(text)
    key = _GROUPS_KEY.search(text)
    return read_replica_groups(Scanner(text, key.start() if key else 0))
