"""What JAX prints, from 0.6 to the newest, and the code that builds the same objects."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, cast, get_args

import numpy as np

from refshard._core.device import Ints
from refshard._core.dtype_names import known_dtype
from refshard._core.errors import ShardingError
from refshard._core.layout import Uneven
from refshard._core.limits import MAX_AXES, Shape
from refshard._core.mesh import AxisType
from refshard._core.reduction import Reduction
from refshard._core.sharding import NamedSharding
from refshard._core.spec import UNCONSTRAINED, PartitionSpec, entry_axes
from refshard._notation import hlo, sdy
from refshard._notation.axes import Ref, whole
from refshard._notation.meshes import (
    COMPUTED_MESH,
    Binder,
    NamedDim,
    Setting,
    TextMesh,
    check_permutation,
    named_roles,
    on_mesh,
    one_device,
    read_nested,
    text_mesh,
)
from refshard._notation.parsed import Dim, ParsedSharding, Roles, changed
from refshard._notation.scanner import Scanner
from refshard._notation.transport import cleaned

MESHES = ("Mesh", "AbstractMesh", "make_mesh", "OrderedDict")
_CALLEE = re.compile(r"(?:[a-z_]\w*+\.)*+(?:PartitionSpec|PS|P)(?=\s*\()")
_ID_ENTRY = re.compile(r"\?|_(?!\w)")  # a case id's open and whole dimensions
_SPECS = ("P", "PartitionSpec")
_HIDDEN = "The text does not show the devices, so they are numbered 0, 1, ... in mesh order."

_AXIS_SIZE = re.compile(r"""\\*+["'][^"'\n]*+["']\s*+:|\w++\s*+:""")
_ALL_DEVICES = r"\s*+(?:jax\.)?devices\(\)\s*+"
_RESHAPED = re.compile(rf"(?:\w++\.)?(?:as)?array\({_ALL_DEVICES}\)\s*+\.reshape(?=\()")
_CREATED = re.compile(r"(?:\w++\.)*+create_device_mesh\(")
_LISTED = re.compile(
    rf"(?:\w++\.)?(?:take\({_ALL_DEVICES},|array\((?=\s*+(?:[\[0-9]|[A-Za-z]++\(id=)))"
)
_DEVICE = re.compile(r"[A-Za-z]++\((?:id=)?|[A-Za-z]++:")
_PLATFORM = re.compile(r"[A-Z][A-Za-z]*+")
_TYPE = re.compile(r"([a-z]\w*+)(?:<(\w++)>)?\s*+(?=\[)")
_TYPE_AXIS = re.compile(r"<[^<>\n]{1,80}+>|[\w.-]++")
_TYPE_SET = re.compile(r"(V|R|U)(?:_(sum|max|min))?\s*:")
_TYPE_SETS = re.compile(r"\{(?!\s*+[0-9])|\s++\{[VRU](?:_[a-z]{3})?:")


def _read_names(scanner: Scanner) -> list[str]:
    if scanner.peek() in ("(", "[", "{"):
        return scanner.few("([{", scanner.name)
    return [scanner.name()]


def _read_device(scanner: Scanner) -> Ints:
    """A number, ``CpuDevice(id=3)``, ``cuda(id=3)`` or ``cuda:3``."""
    call = scanner.match(_DEVICE)
    device = scanner.integer()
    if call and "(" in call[0]:
        scanner.close_call()
    return np.array([device])


def read_devices(scanner: Scanner) -> tuple[Shape, Ints | None]:
    """An array of devices as the text lists it, or the shape in which code arranges them all."""
    if scanner.peek() == "[":
        return read_nested(scanner, lambda: _read_device(scanner))
    if scanner.match(_RESHAPED):
        return scanner.reshape_sizes(), None
    if scanner.match(_CREATED):
        shape = scanner.sizes()
        scanner.expect(")")
        return shape, None
    if not scanner.match(_LISTED):
        raise scanner.error(COMPUTED_MESH, "PARSE-3")
    found = read_devices(scanner) if scanner.peek() == "[" else ((), _read_device(scanner))
    scanner.close_call()
    return found


def _read_types(scanner: Scanner) -> list[AxisType]:
    def one() -> AxisType:
        return AxisType[scanner.one_of(*AxisType.__members__)]

    types = scanner.few("([", one) if scanner.peek() in ("(", "[") else [one()]
    if scanner.take("*"):  # one too many is enough for the mesh to refuse
        types *= min(scanner.integer(), MAX_AXES + 1)
    return types


def _read_axis_size(scanner: Scanner) -> tuple[str, int]:
    """``'x': 4`` or ``('x', 4)``."""
    paired = scanner.take("(")
    name = scanner.name()
    scanner.expect("," if paired else ":")
    size = scanner.integer(1)
    if paired:
        scanner.expect(")")
    return name, size


def _read_mesh_shape(scanner: Scanner) -> TextMesh:
    """A mesh's ``shape``: a dict or pairs, perhaps in the brackets of an ``OrderedDict``."""
    called = scanner.take("(")
    axes = scanner.few("{[(", lambda: _read_axis_size(scanner))
    if called:
        scanner.expect(")")
    return text_mesh([size for _, size in axes], [name for name, _ in axes], doubt=_HIDDEN)


def read_mesh(scanner: Scanner) -> TextMesh:
    """A mesh's ``str`` or ``repr``, its ``shape``, or a call that builds it."""
    kind = "OrderedDict" if scanner.peek() == "{" else scanner.one_of(*MESHES)
    if kind == "OrderedDict":
        return _read_mesh_shape(scanner)
    axes: list[tuple[str, int]] = []
    sizes: Sequence[int] | None = None
    names = types = ids = None
    positional = ["devices" if kind == "Mesh" else "axis_sizes", "axis_names", "axis_types"]
    for _ in scanner.items("("):
        if scanner.peek() == ",":  # 0.6 prints the empty mesh so
            positional.clear()
            continue
        if scanner.sees(_AXIS_SIZE):
            axes.append(_read_axis_size(scanner))
            continue
        argument = scanner.keyword() or (positional.pop(0) if positional and not axes else "")
        if argument in ("axis_sizes", "axis_shapes"):
            sizes = scanner.sizes()
        elif argument in ("devices", "device_ids"):
            shape, ids = read_devices(scanner)
            sizes = shape if kind == "Mesh" else sizes
        elif argument == "axis_names":
            names = _read_names(scanner)
        elif argument == "axis_types" and scanner.peek() != "{":
            types = _read_types(scanner)
        elif argument:
            scanner.skip_value()
        else:
            raise scanner.expected("an axis, such as 'x': 4,")
    if sizes is None:
        names, sizes = [name for name, _ in axes], [size for _, size in axes]
    if names is None and sizes:
        raise scanner.error("the mesh has no axis names")
    hidden = ids is None and kind != "AbstractMesh"
    return text_mesh(sizes, names or (), ids, types, _HIDDEN if hidden else "")


def _sharding(
    on: TextMesh, dims: Sequence[NamedDim], exact: bool, tail: sdy.AxisSets
) -> ParsedSharding:
    roles = named_roles(on.mesh, dims, exact, tail.sets)
    named = {part.axis for part in (*roles.placing, *roles.replicated)}
    kinds = enumerate(on.mesh.axis_types)
    free = whole(on.mesh, (n for n, kind in kinds if kind is AxisType.Manual and n not in named))
    reduced = tuple(part for part in roles.reduced if part not in free)
    manual = tuple(sorted(roles.manual + free))
    roles = roles._replace(manual=manual, reduced=reduced, reduction=tail.reduction)
    return on_mesh("jax", on, roles)


def _binder(dims: Sequence[NamedDim], exact: bool, tail: sdy.AxisSets) -> Binder:
    def bind(setting: Setting) -> ParsedSharding:
        refs = [ref for each in (*(d.refs for d in dims), *tail.sets.values()) for ref in each]
        if not refs and setting.ambient() is None:
            open_dims = tuple(Dim(is_open=dim.is_open) for dim in dims)
            return ParsedSharding("jax", None, Roles(open_dims, len(dims) if exact else None))
        needs = f"the text does not give the size of axis {refs[0].name[:60]!r}" if refs else ""
        return _sharding(setting.mesh_for(None, needs), dims, exact, tail)

    return bind


def _read_entry(scanner: Scanner) -> NamedDim:
    if (word := scanner.next_word()) in ("None", "UNCONSTRAINED"):
        return NamedDim(is_open=scanner.one_of(word) == "UNCONSTRAINED")
    if mark := scanner.match(_ID_ENTRY):
        return NamedDim(is_open=mark[0] == "?")
    if scanner.peek() == "{":
        raise scanner.expected("an axis name, a tuple of names or None")
    return NamedDim(list(map(Ref, _read_names(scanner))))


def read_spec(scanner: Scanner) -> Binder:
    """``P(('x', 'y'), None, unreduced={'z'})``, or a sharding as a case id spells it."""
    scanner.one_of(*_SPECS)
    tail = sdy.AxisSets()
    fields: dict[str, Any] = {}

    def argument() -> NamedDim | None:
        keyword = scanner.keyword()
        if keyword in ("unreduced", "reduced") and keyword not in tail.sets:
            tail.sets[keyword] = list(map(Ref, _read_names(scanner)))
        elif keyword == "unreduced_kind":
            tail.reduction = cast(Reduction, scanner.one_of("sum", "max", "min"))
        elif keyword == "reduction":
            tail.reduction = cast(Reduction, scanner.one_of(*get_args(Reduction)))
        elif keyword == "uneven":
            fields["uneven"] = scanner.one_of(*get_args(Uneven))
        elif keyword == "memory":
            fields["memory_kind"] = scanner.name()
        elif keyword:
            raise scanner.error("a spec takes unreduced, reduced and unreduced_kind, once each")
        return None if keyword else _read_entry(scanner)

    bind = _binder([dim for dim in scanner.few("(", argument) if dim], False, tail)
    return lambda setting: changed(bind(setting), **fields)


def spec_from_text(text: str) -> PartitionSpec:
    """``P('x', None)``, under any name or none, as a spec that belongs to no mesh yet."""
    scanner = Scanner(cleaned(text))
    scanner.match(_CALLEE)
    dims = scanner.few("([", lambda: _read_entry(scanner))
    scanner.finish()
    return PartitionSpec(*([ref.name for ref in dim.refs] for dim in dims))


def _read_memory_kind(scanner: Scanner) -> str | None:
    kind = scanner.name()
    return None if kind == "None" else kind


def read_named(scanner: Scanner) -> Binder:
    scanner.one_of("NamedSharding")
    mesh = spec = kind = order = None
    for argument in scanner.arguments("mesh", "spec"):
        if argument == "mesh" and (scanner.peek() == "{" or scanner.next_word() in MESHES):
            mesh = read_mesh(scanner)
        elif argument == "mesh":  # a variable
            scanner.one_of(scanner.next_word() or "Mesh")
        elif argument == "spec":
            spec = read_spec(scanner)
        elif argument == "memory_kind":
            kind = _read_memory_kind(scanner)
        elif argument.lstrip("_") == "logical_device_ids":
            order = np.array([scanner.integer() for _ in scanner.items("([")], np.int64)
        else:
            raise scanner.error(f"NamedSharding has no argument {argument[:40]!r}")
    if spec is None:
        raise scanner.error("the NamedSharding has no spec")

    def bind(setting: Setting) -> ParsedSharding:
        on = setting.mesh_for(mesh, "the NamedSharding does not show its mesh")
        if order is not None:
            check_permutation(order, on.mesh.size, "SPEC-9")
            on = on._replace(order=order)
        return changed(spec(Setting(on)), memory_kind=kind)

    return bind


def _read_type_axes(scanner: Scanner) -> list[Ref]:
    def one() -> Ref:
        return Ref(scanner.string() or scanner.need(_TYPE_AXIS, "an axis name")[0])

    return scanner.few("(", one) if scanner.peek() == "(" else [one()]


def _read_type_sets(scanner: Scanner) -> sdy.AxisSets:
    """The ``{V:x, U_max:y}`` that may follow a type's shape."""
    tail = sdy.AxisSets()
    if not _TYPE_SETS.match(scanner.text, scanner.position):
        return tail
    for _ in scanner.items("{"):
        label = scanner.match(_TYPE_SET)
        role = {"V": "manual", "R": "reduced", "U": "unreduced"}[label[1] if label else "V"]
        tail.sets.setdefault(role, []).extend(_read_type_axes(scanner))
        if label and label[2]:
            tail.reduction = cast(Reduction, label[2])
    return tail


def read_type(scanner: Scanner) -> Binder:
    """``f32[8@(x,y),8]{U:z}``. Varying axes are manual: the shape is that of one device's value."""
    head = scanner.need(_TYPE, "a type such as f32[8@x,8]")
    entries = scanner.few(
        "[", lambda: (scanner.integer(), _read_type_axes(scanner) if scanner.take("@") else [])
    )
    bind = _binder([NamedDim(refs) for _, refs in entries], True, _read_type_sets(scanner))
    return lambda setting: changed(
        bind(setting),
        "A type shows only Explicit axes; the compiler may also split over Auto ones.",
        shape=tuple(extent for extent, _ in entries),
        dtype=known_dtype(head[1]),
        memory_kind="pinned_host" if head[2] == "host" else None,
    )


def read_sdy_array(scanner: Scanner) -> Binder:
    """``SdyArray([{'x'}, {?}])``, which shows no mesh."""
    scanner.expect("SdyArray", "(")
    dims, tail = sdy.read_dims(scanner), sdy.AxisSets()
    while scanner.take(","):
        role = scanner.one_of("replicated_axes", "unreduced_axes").removesuffix("_axes")
        scanner.expect("=")
        wrapped = scanner.take("frozenset(")
        tail.sets[role] = list(map(Ref, _read_names(scanner)))
        if wrapped:
            scanner.expect(")")
    scanner.expect(")")
    return _binder(dims, True, tail)


def _read_positional(scanner: Scanner) -> Binder:
    """Nested lists of ``{CPU 0, 1}``: a tile assignment whose entries are sets of replicas."""
    counts = set()

    def replicas() -> Ints:
        scanner.expect("{")
        scanner.match(_PLATFORM)
        devices = scanner.device_list()
        scanner.expect("}")
        counts.add(len(devices))
        return devices

    shape, ids = read_nested(scanner, replicas)
    if len(counts) > 1:
        raise scanner.error("every tile must have the same number of replicas", "PARSE-7")
    count = counts.pop()
    on = text_mesh((*shape[:-1], shape[-1] // count, count), ids=ids)
    dims = tuple(Dim((part,)) for part in whole(on.mesh, range(len(shape))))
    return lambda setting: on_mesh("jax", on, Roles(dims, len(dims)))


def _read_gspmd(scanner: Scanner) -> Binder:
    binders = hlo.read(scanner)
    if len(binders) != 1:
        raise scanner.error("a GSPMDSharding holds one sharding")
    return lambda setting: changed(binders[0](setting), "" if setting.given else _HIDDEN)


def _read_single(scanner: Scanner) -> Binder:
    on = one_device(int(_read_device(scanner)[0]))
    return lambda setting: on_mesh("jax", on, Roles())


def read_other(scanner: Scanner) -> Binder:
    """The shardings that have no mesh."""
    readers = {
        "GSPMDSharding": _read_gspmd,
        "PositionalSharding": _read_positional,
        "SingleDeviceSharding": _read_single,
    }
    reader = readers[scanner.one_of(*readers)]
    bind = kind = None
    for argument in scanner.arguments("device"):
        if argument == "device":
            bind = reader(scanner)
        elif argument == "memory_kind":
            kind = _read_memory_kind(scanner)
        else:
            scanner.skip_value()
    if bind is None:
        raise scanner.error("the sharding shows no devices")
    return lambda setting: changed(
        bind(setting), memory_kind=kind, notation="jax", uneven="reject", text=""
    )


def from_named(sharding: NamedSharding) -> ParsedSharding:
    """The model's own sharding in the common form, with its devices."""
    mesh, spec, ids = sharding.mesh, sharding.spec, sharding.logical_device_ids
    if len(set(map(str, mesh.axis_names))) < len(mesh.axis_names):
        raise ShardingError("MESH-3", f"axis names {mesh.axis_names} are the same once written")
    tail = sdy.AxisSets()
    tail.sets = {
        "unreduced": [Ref(str(name)) for name in spec.unreduced],
        "reduced": [Ref(str(name)) for name in spec.reduced],
    }
    dims = [NamedDim([Ref(str(n)) for n in entry_axes(e)], e is UNCONSTRAINED) for e in spec]
    on = TextMesh(mesh, None if ids is None else np.array(ids))
    parsed = _sharding(on, dims, False, tail)
    return changed(parsed, memory_kind=sharding.memory_kind, text=repr(sharding))
