"""Shardy's notation. XLA's mesh form shares its syntax of axes and dimensions."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

from refshard._core.errors import ShardingError
from refshard._core.mesh import AnyMesh
from refshard._core.reduction import Reduction
from refshard._core.sdy import dim_text
from refshard._notation.axes import Part, Parts, Ref, merged, ref_of, resolved
from refshard._notation.meshes import (
    Binder,
    NamedDim,
    Setting,
    TextMesh,
    check_permutation,
    named_roles,
    on_mesh,
    one_device,
    text_mesh,
)
from refshard._notation.parsed import Dim, ParsedSharding, changed, required_mesh
from refshard._notation.scanner import Scanner, shortened

_SYMBOL = re.compile(r"[\w$.-]++")
_PREFIX = re.compile(r"#?(?:sdy\.)?sharding(?:_per_value)?")
_MESH_PREFIX = re.compile(r"#?(?:sdy\.)?mesh")
_PADDED_PRIORITY = re.compile(r"\}\s*+p0[0-9]")
_PRIORITY = re.compile(r"p(?=[0-9])")


def read_ref(scanner: Scanner) -> Ref:
    name = scanner.name()
    if not scanner.take(":"):
        return Ref(name)
    scanner.expect("(")
    before = scanner.integer(1)
    scanner.expect(")")
    return Ref(name, (before, scanner.integer(2)))


def read_refs(scanner: Scanner) -> list[Ref]:
    return scanner.few("{", lambda: read_ref(scanner))


def _read_dim(scanner: Scanner) -> NamedDim:
    entries = scanner.few("{", lambda: None if scanner.take("?") else read_ref(scanner))
    if None in entries[:-1]:
        raise scanner.error("'?' must come last in its dimension")
    priority = scanner.integer() if scanner.match(_PRIORITY) else None
    return NamedDim([ref for ref in entries if ref], None in entries, priority)


def read_dims(scanner: Scanner) -> list[NamedDim]:
    return scanner.few("[", lambda: _read_dim(scanner))


def read_axis_sizes(scanner: Scanner) -> TextMesh:
    """``["x"=2, "y"=4]``."""

    def axis() -> tuple[str, int]:
        name = scanner.name()
        scanner.expect("=")
        return name, scanner.integer(1)

    axes = scanner.few("[", axis)
    return text_mesh([size for _, size in axes], [name for name, _ in axes])


class AxisSets:
    """The ``role={axes}`` that follow the dimensions."""

    def __init__(self) -> None:
        self.sets: dict[str, list[Ref]] = {}
        self.reduction: Reduction = "sum"

    def read(self, scanner: Scanner, *roles: str) -> None:
        role = scanner.one_of(*(role for role in roles if role not in self.sets))
        scanner.expect("=")
        if role == "unreduced" and scanner.peek() != "{":
            self.reduction = cast(Reduction, scanner.one_of("sum", "max", "min"))
        self.sets[role] = read_refs(scanner)


def _with_device_ids(scanner: Scanner, mesh: TextMesh) -> TextMesh:
    if not scanner.take(","):
        return mesh
    scanner.expect("device_ids", "=", "[")
    ids = scanner.device_list()
    scanner.expect("]")
    if mesh.mesh.empty and len(ids) == 1:
        return one_device(int(ids[0]))
    check_permutation(ids, max(mesh.mesh.size, 1), "PARSE-6")
    return mesh._replace(order=ids)


def read_mesh(scanner: Scanner) -> TextMesh:
    """``<["x"=2, "y"=2], device_ids=[3, 2, 1, 0]>``, with or without ``#sdy.mesh``."""
    scanner.match(_MESH_PREFIX)
    scanner.expect("<")
    mesh = _with_device_ids(scanner, read_axis_sizes(scanner))
    scanner.expect(">")
    return mesh


def _read_symbol(scanner: Scanner) -> str:
    scanner.expect("@")
    return "@" + (scanner.string() or scanner.need(_SYMBOL, "the name of a mesh")[0])


def read_mesh_definition(scanner: Scanner) -> tuple[str, TextMesh]:
    """``sdy.mesh @name = <...>``; or, as in Shardy's guide, ``@name = {<...>, device_ids=...}``."""
    scanner.take("sdy.mesh")
    symbol = _read_symbol(scanner)
    scanner.expect("=")
    if not scanner.take("{"):
        return symbol, read_mesh(scanner)
    mesh = _with_device_ids(scanner, read_mesh(scanner))
    scanner.expect("}")
    return symbol, mesh


def _objections(
    mesh: AnyMesh, dims: Sequence[NamedDim], tail: AxisSets, text: str
) -> Iterator[str]:
    """Why Shardy would refuse a sharding whose meaning is clear all the same."""
    lists = [*(dim.refs for dim in dims), *tail.sets.values()]
    if any(dim.priority is not None and not (dim.refs or dim.is_open) for dim in dims):
        yield "an empty, closed dimension has a priority"
    if _PADDED_PRIORITY.search(text):
        yield "a priority has a leading zero"
    if any(ref.sub == (1, mesh.shape.get(ref.name)) for refs in lists for ref in refs):
        yield "a sub-axis is the whole axis"
    if any(len(merged(resolved(mesh, refs))) < len(refs) for refs in lists):
        yield "two sub-axes that follow one another must be written as one"
    for role, refs in tail.sets.items():
        if list(parts := resolved(mesh, refs)) != sorted(parts):
            yield f"the {role} axes are not in the mesh's order"


def _read_sharding(scanner: Scanner) -> Binder:
    scanner.expect("<")
    start = scanner.position - 1
    reference = _read_symbol(scanner) if scanner.peek() == "@" else read_mesh(scanner)
    scanner.expect(",")
    dims, tail = read_dims(scanner), AxisSets()
    while scanner.take(","):
        tail.read(scanner, "replicated", "unreduced")
    scanner.expect(">")
    text = scanner.text[start : scanner.position]

    def bind(setting: Setting) -> ParsedSharding:
        own = setting.meshes.get(reference) if isinstance(reference, str) else reference
        if isinstance(reference, str) and reference in setting.redefined:
            raise ShardingError(
                "PARSE-3",
                f"the text defines {shortened(reference)} in several ways; give one module",
            )
        if own is None and setting.given is None:
            # Another mesh of the text is no stand-in for the one that is named.
            setting = Setting()
        needs = f"the sharding is on {shortened(str(reference))}, which the text does not define"
        on = setting.mesh_for(own, needs if own is None else "")
        taken = [ref for refs in (*(dim.refs for dim in dims), *tail.sets.values()) for ref in refs]
        manual = {"manual": [ref for ref in setting.manual if ref not in taken]}
        exact = bool(on.mesh.axis_sizes or dims)
        roles = named_roles(on.mesh, dims, exact, tail.sets | manual)
        read = on_mesh("sdy", on, roles._replace(reduction=tail.reduction), uneven="pad", text=text)
        objections = _objections(on.mesh, dims, tail, text)
        return changed(read, *(f"Shardy refuses this: {each}." for each in objections))

    return bind


def read(scanner: Scanner) -> list[Binder]:
    """One sharding, or a per-value list."""
    prefix = scanner.match(_PREFIX)
    wrapped = bool(prefix and prefix[0].endswith("per_value"))
    if wrapped:
        scanner.expect("<")
    elif scanner.peek() != "[":
        return [_read_sharding(scanner)]
    binders = [_read_sharding(scanner) for _ in scanner.items("[")]
    if wrapped:
        scanner.expect(">")
    return binders


class AxisWriter(NamedTuple):
    """Writes a sharding's axes with one notation's quotes."""

    sharding: ParsedSharding
    quote: Callable[[str], str]

    def ref(self, part: Part) -> str:
        name, sub = ref_of(required_mesh(self.sharding), part)
        return self.quote(name) + (":({}){}".format(*sub) if sub else "")

    def refs(self, parts: Parts, is_open: bool = False) -> str:
        return dim_text(map(self.ref, merged(parts)), is_open)

    def dim(self, dim: Dim, priorities: bool) -> str:
        priority = f"p{dim.priority}" if priorities and dim.priority is not None else ""
        return self.refs(dim.parts, dim.is_open) + priority

    def body(self, priorities: bool) -> str:
        """The dimensions, and then each set that is not empty."""
        roles = self.sharding._roles
        if roles.unreduced and roles.reduction not in ("sum", "max", "min"):
            raise ShardingError(
                "CONVERT-1", f"it has no pending {roles.reduction}, only a sum, max or min"
            )
        kind = "" if roles.reduction == "sum" else roles.reduction
        sets = {
            "replicated=": roles.replicated,
            f"unreduced={kind}": roles.unreduced,
            "manual=": roles.manual,
        }
        dims = ", ".join(self.dim(dim, priorities) for dim in roles.dims)
        return ", ".join([f"[{dims}]", *(key + self.refs(of) for key, of in sets.items() if of)])

    def axis_sizes(self, separator: str) -> str:
        axes = required_mesh(self.sharding).shape_tuple
        return f"[{separator.join(f'{self.quote(str(name))}={size}' for name, size in axes)}]"
