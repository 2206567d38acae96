"""The placements and meshes of PyTorch's DTensor, in their long and short spellings."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from refshard._core.device import Ints
from refshard._core.dtype_names import known_dtype
from refshard._core.errors import ShardingError
from refshard._core.limits import MAX_AXES, MAX_EXTENT, Shape
from refshard._core.reduction import Reduction
from refshard._notation.axes import Digit, Iota, Part, mesh_text, whole
from refshard._notation.meshes import (
    COMPUTED_MESH,
    Binder,
    Setting,
    TextMesh,
    device_count,
    on_mesh,
    read_nested,
    text_mesh,
)
from refshard._notation.parsed import NEEDS_SHAPE, Dim, ParsedSharding, Roles, changed
from refshard._notation.scanner import Scanner
from refshard._notation.values import WrittenType

REDUCTIONS: dict[str, Reduction] = {
    "sum": "sum",
    "avg": "mean",
    "max": "max",
    "min": "min",
    "product": "product",
}

_HIDDEN = "The text shows only the mesh's strides, so ranks are taken to ascend from 0."
_KIND = re.compile(
    r"(?:[a-z_]\w*+\.)*+"
    r"(_?StridedShard|Shard|Replicate|_?(?:Mask|Norm)?Partial|_?MaskP|_?NormP|_S|S|P|R)"
    r"(?![a-z]|_(?!S\())"
)
_ORDER = re.compile(r"\[(?=[0-9])")
_REDUCTION = re.compile(r"""(?:\w++\.)*+["']?(\w++)["']?""")
_UNKNOWN = re.compile(r"unknown dtype\s*unknown shape")
_DTYPE = re.compile(r"[a-z][\w.]*+")
_ARANGE = re.compile(r"torch\.arange\(([0-9]{1,18}+)\)(\.(?:reshape|view)(?=\())?")
_ON = re.compile(r"on\b")


class Placement(NamedTuple):
    """Splits ``dim``, or holds terms of ``reduction``, or else replicates."""

    dim: int | None = None
    split_factor: int = 1
    order: int | None = None  # among the mesh axes that split the same dimension
    reduction: Reduction | None = None


def _read_partial(scanner: Scanner, kind: str) -> Placement:
    if "Norm" in kind:
        raise scanner.error("a partial norm is no sum, mean, max, min or product", "PARSE-10")
    reduction: Reduction = "sum"
    if scanner.peek() != "(":
        return Placement(reduction=reduction)
    for count in scanner.items("("):
        if (scanner.keyword() or ("reduce_op" if count == 0 else "")) != "reduce_op":
            scanner.skip_value()  # the mask's shape and dimension
        elif (name := scanner.need(_REDUCTION, "a reduction")[1].lower()) in REDUCTIONS:
            reduction = REDUCTIONS[name]
        else:
            raise scanner.error(f"the reduction must be one of {', '.join(REDUCTIONS)}", "PARSE-10")
    return Placement(reduction=reduction)


def _read_placement(scanner: Scanner) -> Placement:
    kind = scanner.need(_KIND, "a placement such as Shard(0), Replicate() or Partial()")[1]
    if kind in ("R", "Replicate"):
        if kind == "Replicate":
            scanner.expect("(", ")")
        return Placement()
    if "P" in kind:
        return _read_partial(scanner, kind)
    is_strided = kind in ("StridedShard", "_StridedShard", "_S")
    dim = None
    factor = None if is_strided else 1
    for argument in scanner.arguments("dim", "sf"):
        if argument == "dim":
            dim = scanner.integer(-MAX_AXES)
        elif argument in ("sf", "split_factor") and factor is None:
            factor = scanner.integer(1)
        else:
            raise scanner.error(f"{kind} takes no such argument")
    if dim is None or factor is None or dim >= MAX_AXES:
        wanted = "a split factor" if factor is None else f"a dimension below {MAX_AXES}"
        raise scanner.error(f"{kind} needs {wanted}")
    order = scanner.sizes("[", 0)[0] if _ORDER.match(scanner.text, scanner.position) else None
    return Placement(dim, factor, order)


def _read_placements(scanner: Scanner) -> list[Placement]:
    """In brackets, or side by side as in ``S(0)R``, or between commas."""
    placements = []
    if scanner.peek() in ("(", "["):
        for _ in scanner.items("([", commas=False):
            placements.append(_read_placement(scanner))
        return placements
    while True:
        placements.append(_read_placement(scanner))
        end = scanner.position
        if not _KIND.match(scanner.text, end) and not (scanner.take(",") and scanner.sees(_KIND)):
            scanner.position = end
            return placements


def _read_axis(scanner: Scanner) -> tuple[str, int]:
    return scanner.keyword(), scanner.integer(1)


def _read_ranks(scanner: Scanner) -> tuple[Shape, Ints | None]:
    if scanner.peek() == "[":
        return read_nested(scanner, scanner.device_list)
    if counted := scanner.match(_ARANGE):
        sizes = scanner.reshape_sizes() if counted[2] else (int(counted[1]),)
        if device_count(sizes) != int(counted[1]):
            raise scanner.error(f"{counted[1]} ranks do not fill shape {sizes}", "PARSE-10")
        return sizes, None
    if scanner.next_word() != "tensor":
        raise scanner.error(COMPUTED_MESH, "PARSE-3")
    scanner.one_of("tensor")
    scanner.expect("(")
    ranks = read_nested(scanner, scanner.device_list)
    scanner.close_call()
    return ranks


def _read_stride(scanner: Scanner) -> int | None:
    """An axis of size 1 may have ``()``. One that was flattened has several strides."""
    strides = scanner.sizes(least=0) if scanner.peek() == "(" else (scanner.integer(),)
    return sum(strides) if len(strides) < 2 else None


def _strided_ranks(scanner: Scanner, sizes: Shape, given: Sequence[int | None]) -> Ints | None:
    """The ranks that ``stride=(4, 1)`` gives; None if they simply count up."""
    strides = [stride for stride in given if stride is not None]
    if None in given:
        raise scanner.error("a flattened axis hides the ranks; give the mesh's list", "PARSE-10")
    if len(strides) != len(sizes) or sum(map(int.__mul__, sizes, strides)) > MAX_EXTENT:
        raise scanner.error(f"the strides do not fit a mesh of shape {sizes}", "PARSE-10")
    count = device_count(sizes)
    digits = tuple(digit for digit in map(Digit, sizes, strides) if digit.size > 1)
    row_major = (Digit(size, math.prod(sizes[axis + 1 :])) for axis, size in enumerate(sizes))
    if digits == tuple(digit for digit in row_major if digit.size > 1):
        return None
    scanner.imply(count)
    return Iota(digits).listed()


def read_mesh(scanner: Scanner) -> TextMesh:
    """Any ``repr`` that a ``DeviceMesh`` has had, or a call that builds one."""
    kind = scanner.one_of("DeviceMesh", "init_device_mesh")
    shape_openers = ("(",) if kind == "DeviceMesh" else ("(", "[")
    scanner.take(":")
    sizes: Shape | None = None
    names: Sequence[str] | None = None
    ranks = strides = None
    for _ in scanner.items("("):
        argument = scanner.keyword()
        if argument == "mesh_shape" or (not argument and scanner.peek() in shape_openers):
            axes = scanner.few("([", lambda: _read_axis(scanner))
            sizes = tuple(size for _, size in axes)
            names = [name for name, _ in axes] if all(name for name, _ in axes) else names
        elif argument in ("mesh", "Mesh") or (not argument and scanner.peek() in ("[", "t")):
            sizes, ranks = _read_ranks(scanner)
        elif argument == "stride":
            strides = scanner.few("(", lambda: _read_stride(scanner))
        elif argument == "mesh_dim_names" and scanner.peek() != "N":
            names = scanner.few("([", scanner.name)
        else:
            scanner.skip_value()
    if not sizes:
        raise scanner.error("the DeviceMesh shows neither its shape nor its ranks", "PARSE-10")
    if ranks is None and strides is not None:
        return text_mesh(sizes, names, _strided_ranks(scanner, sizes, strides), doubt=_HIDDEN)
    return text_mesh(sizes, names, ranks)


def _in_order(splits: Sequence[tuple[Part, Placement]]) -> tuple[Part, ...]:
    """The parts that split one dimension, major first.

    A placement with split factor k cuts within k pieces, which later mesh axes must then tell
    apart; otherwise a device keeps several separate pieces.
    """
    orders = [placement.order for _, placement in splits]
    if any(order is not None for order in orders):
        if set(orders) != set(range(len(orders))):
            raise ShardingError("PARSE-10", f"the orders {orders} must count from 0, once each")
        if all(placement.split_factor == 1 for _, placement in splits):
            return tuple(splits[orders.index(order)][0] for order in range(len(orders)))
    parts: list[Part] = []
    for part, placement in reversed(splits):
        at, pieces = 0, placement.split_factor if part.size > 1 else 1
        while pieces > 1:
            size = parts[at].size if at < len(parts) else None
            if size is None or (pieces % size and size % pieces):
                raise ShardingError(
                    "PARSE-10",
                    f"with split factor {placement.split_factor} a shard is several separate "
                    "pieces, not one box; later mesh axes must split the same dimension that many "
                    "ways",
                )
            if size > pieces:
                axis, before, _ = parts[at]
                minor = Part(axis, before * pieces, size // pieces)
                parts[at : at + 1] = Part(axis, before, pieces), minor
            pieces //= parts[at].size
            at += 1
        parts.insert(at, part)
    return tuple(parts)


def _dims(pairs: Sequence[tuple[Part, Placement]], shape: Shape | None) -> tuple[Dim, ...]:
    splits: dict[int, list[tuple[Part, Placement]]] = {}
    for part, placement in pairs:
        if (dim := placement.dim) is None:
            continue
        if dim < 0 and (shape is None or dim < -len(shape)):
            raise ShardingError(
                "PARSE-4",
                f"Shard({dim}) counts from the end of a rank of {-dim} or more; {NEEDS_SHAPE}",
            )
        splits.setdefault(dim + len(shape or ()) if dim < 0 else dim, []).append((part, placement))
    return tuple(Dim(_in_order(splits.get(d, ()))) for d in range(max(splits, default=-1) + 1))


def _binder(placements: Sequence[Placement], mesh: TextMesh | None, array: WrittenType) -> Binder:
    def bind(setting: Setting) -> ParsedSharding:
        on = setting.mesh_for(mesh, "placements do not give the sizes of the mesh's axes")
        if len(placements) != len(on.mesh.axis_sizes):
            raise ShardingError(
                "PARSE-10",
                f"the number of placements is {len(placements)}, but that of the axes of mesh "
                f"{mesh_text(on.mesh)} is {len(on.mesh.axis_sizes)}; give one for each",
            )
        reductions = sorted({each.reduction for each in placements if each.reduction})
        if len(reductions) > 1:
            raise ShardingError("PARSE-10", f"{' and '.join(reductions)} cannot both be pending")
        pairs = list(zip(whole(on.mesh, range(len(placements))), placements, strict=True))
        from_end = any((each.dim or 0) < 0 for each in placements)
        roles = Roles(
            () if from_end else _dims(pairs, None),
            unreduced=tuple(part for part, each in pairs if each.reduction),
            reduction=reductions[0] if reductions else "sum",
        )
        # How torch cuts an uneven dimension under a split factor is not one rule (PARSE-10).
        strided = any(each.split_factor > 1 and part.size > 1 for part, each in pairs)
        return changed(
            on_mesh("torch", on, roles, uneven="reject" if strided else "nested"),
            shape=array.shape,
            dtype=array.dtype,
            _dims_for=partial(_dims, pairs) if from_end else None,
        )

    return bind


def read(scanner: Scanner) -> Binder:
    return _binder(_read_placements(scanner), None, WrittenType())


def _read_size(scanner: Scanner) -> Shape:
    called = scanner.take("torch.Size(")
    shape = scanner.sizes(least=0)
    if called:
        scanner.expect(")")
    return shape


def read_spec(scanner: Scanner) -> Binder:
    """``Spec(f32[16, 2](S(0)R))``, or the older ``Spec(S(0)R on (16, 2))``."""
    scanner.expect("Spec", "(")
    array = WrittenType()
    if not scanner.match(_UNKNOWN) and (dtype := scanner.match(_DTYPE)):
        array = WrittenType(_read_size(scanner), known_dtype(dtype[0]))
    placements = _read_placements(scanner)
    if scanner.match(_ON) and not scanner.take("unknown shape"):
        array = WrittenType(_read_size(scanner))
    scanner.expect(")")
    return _binder(placements, None, array)


def _read_meta(scanner: Scanner) -> WrittenType:
    shape = dtype = None
    if scanner.one_of("TensorMeta", "None") == "TensorMeta":
        for argument in scanner.arguments("shape", "stride", "dtype"):
            if argument == "shape":
                shape = _read_size(scanner)
            elif argument == "dtype":
                dtype = known_dtype(scanner.need(_DTYPE, "a dtype")[0])
            else:
                scanner.skip_value()
    return WrittenType(shape, dtype)


def _read_shard_order(scanner: Scanner) -> dict[int, int]:
    """For each mesh axis, its place among those that split the same dimension."""
    orders: dict[int, int] = {}
    if scanner.take("None"):
        return orders
    for _ in scanner.items("("):
        scanner.expect("ShardOrderEntry", "(", "tensor_dim", "=")
        scanner.integer()
        scanner.expect(",", "mesh_dims", "=")
        orders |= {axis: order for order, axis in enumerate(scanner.sizes(least=0))}
        scanner.expect(")")
    return orders


def read_tensor(scanner: Scanner) -> Binder:
    """A ``DTensor``, whose local values are passed over, or a ``DTensorSpec``."""
    scanner.one_of("DTensor", "DTensorSpec")
    mesh, placements, array, orders = None, None, WrittenType(), {}
    for _ in scanner.items("("):
        argument = scanner.keyword()
        if argument in ("mesh", "device_mesh") and scanner.next_word() == "DeviceMesh":
            mesh = read_mesh(scanner)
        elif argument == "placements":
            placements = _read_placements(scanner)
        elif argument == "tensor_meta":
            array = _read_meta(scanner)
        elif argument == "shard_order":
            orders = _read_shard_order(scanner)
        else:
            scanner.skip_value()
    if placements is None:
        raise scanner.error("the DTensor shows no placements", "PARSE-10")
    ordered = [each._replace(order=orders.get(axis)) for axis, each in enumerate(placements)]
    return _binder(ordered, mesh, array)
