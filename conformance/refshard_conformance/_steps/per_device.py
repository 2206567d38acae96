"""shard_map and pmap, and the steps of their bodies.

A body is data, so it needs no threads: each of its values is every device's block at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

import refshard as rs
from refshard import _collectives as model
from refshard._array import buffers_of, check_replicas
from refshard._collectives import REDUCTIONS, CollectiveCall, Grid
from refshard._dtypes import Array, kind_of, widened
from refshard._shard_map import Region
from refshard_backends import Body, Sharding
from refshard_conformance import _features as features
from refshard_conformance._comparison import NUMBERS, within_ulps
from refshard_conformance._errors import InvalidCase
from refshard_conformance._evaluation import Evaluation, is_pending, step, whole
from refshard_conformance._values import exact_limit

RULES = {
    "psum": "COLL-8",
    "pmean": "COLL-9",
    "pmax": "COLL-10",
    "pmin": "COLL-10",
    "all_gather": "COLL-11",
    "psum_scatter": "COLL-12",
    "all_to_all": "COLL-13",
    "pswapaxes": "COLL-13",
    "ppermute": "COLL-14",
    "pshuffle": "COLL-15",
    "pbroadcast": "COLL-16",
    "ragged_all_to_all": "COLL-17",
}
BODY_OPS = {*RULES, "axis_index", "axis_size", "pvary", "pcast", "block_add", "block_reshape"}
SUMS = ("psum", "pmean", "psum_scatter")

_DIMENSIONS = ("axis", "scatter_dimension", "split_axis", "concat_axis")

Axes = tuple[str, ...]
Groups = tuple[tuple[int, ...], ...] | None


@dataclass(frozen=True)
class Blocks:
    """A body's value: a block for each point of the grid, and the axes that its type varies on."""

    blocks: Sequence[Array]
    varying: frozenset[str] = frozenset()


@dataclass(frozen=True)
class _Scope:
    grid: Grid
    checked: bool
    partial: bool


_scope: ContextVar[_Scope | None] = ContextVar("refshard_body", default=None)


def _inside(op: str) -> _Scope:
    if (scope := _scope.get()) is None:
        raise InvalidCase(f"{op} belongs in the body of a shard_map or pmap")
    return scope


def _run_body(run: Evaluation, scope: _Scope, body: Body, args: Sequence[Blocks]) -> Blocks:
    if foreign := [each.op for each in body.steps if each.op not in BODY_OPS]:
        raise InvalidCase(f"{foreign[0]} cannot stand in the body of a shard_map or pmap")
    if sum(each.op in RULES for each in body.steps) > 1:
        run.tag("collective:chain")
    token = _scope.set(scope)
    try:
        result: Blocks = run.run(body.steps, args)
    finally:
        _scope.reset(token)
    return result


def _check_defined(array: rs.ShardedArray) -> None:
    try:
        check_replicas(array.layout, buffers_of(array), "SMAP-5", "nothing is promised of them")
    except rs.ShardingError as error:
        raise InvalidCase(str(error)) from None


# The maps


def _lies_as_asked(run: Evaluation, value: Any, spec: Sharding, manual: set[Any]) -> bool:
    mesh = run.meshes[spec.mesh]
    placed = isinstance(value, rs.ShardedArray)
    if placed and value.sharding.mesh != mesh:
        return False
    typed = manual.intersection(mesh.explicit_axes)

    def entries(given: Iterable[Any]) -> dict[int, list[Any]]:
        named = ((e if isinstance(e, tuple) else (e,)) for e in given)
        kept = ([axis for axis in entry if axis in typed] for entry in named)
        return {dim: axes for dim, axes in enumerate(kept) if axes}

    return entries(value.sharding.spec if placed else ()) == entries(spec.spec)


def _entering(run: Evaluation, region: Region, value: Any, spec: Sharding) -> Blocks:
    if is_pending(value) or spec.unreduced:
        raise InvalidCase("a shard_map step takes no unreduced argument")
    if not _lies_as_asked(run, value, spec, {name for name, _ in region.grid}):
        run.allow_refusal("SMAP-10")
    blocks = region.split(value, run.spec(spec))
    run.note_blocks(run.sharding(spec).layout(value.shape))
    return Blocks(blocks, frozenset(spec.axes))


@step("shard_map")
def shard_map(
    run: Evaluation,
    *args: rs.ShardedArray | Array,
    body: Body,
    in_specs: tuple[Sharding, ...],
    out_spec: Sharding,
    axis_names: Axes = (),
    check_vma: bool = True,
) -> rs.ShardedArray | Array:
    """Runs on the mesh of ``out_spec``. Along axes that are not manual, the output lies freely."""
    if any(spec.mesh != out_spec.mesh for spec in in_specs):
        raise InvalidCase("the specs of a shard_map are on one mesh")
    region = Region(run.meshes[out_spec.mesh], axis_names)
    partial = len(region.grid) < len(region.mesh.axis_names)
    run.cite("SMAP-1")
    run.test("SMAP-7" if partial else "SMAP-2")
    run.tag("shard_map:checked" if check_vma else "shard_map:unchecked")
    if partial:
        run.needs.add("shard_map:partial")
        if not run.question.jit:
            run.allow_refusal("SMAP-10")
    inputs = [_entering(run, region, *pair) for pair in zip(args, in_specs, strict=True)]
    result = _run_body(run, _Scope(region.grid, check_vma, partial), body, inputs)

    output = region.join(result.blocks, run.spec(out_spec), check_vma)
    run.cite("SMAP-2")
    run.note_blocks(output.layout)
    if output.size == 0:
        run.tag("shard_map:empty-output")
    if not check_vma:
        _check_defined(output)
    elif not result.varying <= {*out_spec.axes, *out_spec.unreduced}:
        run.allow_refusal("SMAP-6")
    if out_spec.unreduced:
        if partial or body.steps[-1].op != "pcast":
            raise InvalidCase("an unreduced output comes from a pcast, with every axis manual")
        _check_exact_sum(run, result.blocks, [range(len(result.blocks))])
        run.test("SMAP-11")
        run.compare(NUMBERS)
        run.terms_given = True
    return whole(output) if partial else output


@step("pmap")
def pmap(
    run: Evaluation,
    *args: Array,
    body: Body,
    in_axes: tuple[int | None, ...],
    out_axis: int | None = 0,
    axis_size: int | None = None,
) -> rs.ShardedArray | Array:
    """Maps host arrays over the devices of the first mesh, under the name of its one axis."""
    mesh = run.meshes[0]
    if (
        len(mesh.shape) != 1
        or run.question.jit
        or any(isinstance(a, rs.ShardedArray) for a in args)
    ):
        raise InvalidCase("pmap takes host arrays and a mesh of one axis, outside jit")
    if any((axis or 0) < 0 for axis in (*in_axes, out_axis)):
        raise InvalidCase("the axes of a pmap step count from 0")
    (name,) = mesh.axis_names
    run.test("PMAP-1")
    if None in (*in_axes, out_axis):
        run.cite("PMAP-2")
    run.tag(
        *(f"pmap:in-axis-{axis}".lower() for axis in in_axes), f"pmap:out-axis-{out_axis}".lower()
    )
    if any(
        a.shape[axis : axis + 1] == (0,)
        for a, axis in zip(args, in_axes, strict=True)
        if axis is not None
    ):
        run.tag("pmap:length-0")
    lowered = rs.pmap(
        print,
        name,
        in_axes=in_axes,
        out_axes=out_axis,
        devices=[*mesh.devices],
        axis_size=axis_size,
    ).lower(*args)
    if lowered.mesh.size < mesh.size:
        run.allow_refusal("PMAP-5")
    region, inputs = Region(lowered.mesh), []
    for value, spec, axis in zip(args, lowered.in_specs, in_axes, strict=True):
        blocks = region.split(value, spec)
        inputs.append(Blocks(blocks if axis is None else [b.squeeze(axis) for b in blocks]))
    result = _run_body(run, _Scope(region.grid, False, False), body, inputs)

    restored = [b if out_axis is None else np.expand_dims(b, out_axis) for b in result.blocks]
    output = region.join(restored, lowered.out_specs, False)
    run.note_blocks(output.layout)
    _check_defined(output)
    return whole(output) if out_axis is None else output


# Collectives


def varying_after(op: str, varying: frozenset[str], axes: Axes, groups: Groups) -> frozenset[str]:
    """The typing rule of SMAP-6."""
    return varying - set(axes) if op in REDUCTIONS and groups is None else varying | set(axes)


def is_checkable(op: str, varying: frozenset[str], axes: Axes, groups: Groups) -> bool:
    """False where, by COLL-6, a backend may refuse the collective under `check_vma`."""
    mixed = 0 < len(varying.intersection(axes)) < len(axes)
    if op in REDUCTIONS:
        return groups is None and not mixed
    return op != "psum_scatter" or not mixed


def _parts(blocks: Sequence[Array]) -> Array:
    """The blocks' finite real and imaginary parts in float64, a row for each block."""
    rows = widened(np.stack(blocks)).reshape(len(blocks), -1)
    parts = np.concatenate([rows.real, rows.imag], axis=1)
    return np.where(np.isfinite(parts), parts, 0)


def _check_exact_sum(
    run: Evaluation, blocks: Sequence[Array], groups: Iterable[Sequence[int]]
) -> None:
    """Every partial sum must be exact, in whichever order a backend adds."""
    dtype = blocks[0].dtype
    if kind_of(dtype) not in "fc":
        return
    sizes = np.abs(_parts(blocks))
    with np.errstate(all="ignore"):
        scale = next((2**bits for bits in range(8) if not (sizes * 2**bits % 1).any()), math.inf)
        largest = max(sizes[list(group)].sum(axis=0).max(initial=0) for group in groups)
        exact = scale < math.inf and largest * scale <= exact_limit(dtype)
    if run.comparison.ulps or not exact:
        raise InvalidCase(f"a sum across devices would be rounded in {dtype}")


def _check_no_subnormals(blocks: Sequence[Array]) -> None:
    if kind_of(blocks[0].dtype) == "f":
        sizes = np.abs(_parts(blocks))
        if ((sizes > 0) & (sizes < float(ml_dtypes.finfo(blocks[0].dtype).tiny))).any():
            raise InvalidCase("a backend may flush subnormals when it compares them")


def _group_traits(groups: Groups) -> dict[str, bool]:
    listed = [list(group) for group in groups or ()]
    return {
        "groups": groups is not None,
        "unsorted-groups": any(group != sorted(group) for group in listed),
        "strided-groups": any(max(group) - min(group) >= len(group) for group in listed if group),
        "unequal-groups": len(set(map(len, listed))) > 1,
    }


def _note_axes(run: Evaluation, op: str, axes: Axes) -> set[str]:
    """Tags, as ``op:trait``, what is special about these axes, and returns the traits."""
    scope = _inside(op)
    if not axes:
        raise InvalidCase(f"a {op} step names at least one axis")
    sizes = dict(scope.grid)
    known = [axis for axis in axes if axis in sizes]
    real = [axis for axis in known if sizes[axis] > 1]
    traits = {
        "tuple": len(axes) > 1,
        "repeated-axis": len(set(axes)) < len(axes),
        "unknown-axis": len(known) < len(axes),
        "reordered": known != [axis for axis in sizes if axis in known],
        "out-of-order": real != [axis for axis in sizes if axis in real],
        "size-1": not real,
        "partial-manual": scope.partial,
    }
    found = {trait for trait, holds in traits.items() if holds}
    run.tag(*(f"{op}:{trait}" for trait in found))
    if "out-of-order" in found:
        run.tag(features.OUT_OF_ORDER)
    run.cite("COLL-1")
    return found


def _note_collective(run: Evaluation, call: CollectiveCall, x: Blocks, groups: Groups) -> None:
    """Tags the call, and notes where a backend may refuse it."""
    op, block, options = call.name, x.blocks[0], call.options
    axes = tuple(map(str, call.axes))
    found, scope = _note_axes(run, op, axes), _inside(op)
    traits = {
        **_group_traits(groups),
        "tiled": bool(options.get("tiled")),
        "untiled": not options.get("tiled", True),
        "negative-dimension": any(options.get(name, 0) < 0 for name in _DIMENSIONS),
        "scalar": block.ndim == 0,
        "empty": block.size == 0,
        "nan": any((each != each).any() for each in x.blocks),
        "replicas": not x.varying.issuperset(axes) and scope.checked,
        block.dtype.name: True,
    }
    run.tag(*(f"{op}:{trait}" for trait, holds in traits.items() if holds))
    if groups is not None:
        run.needs.add("collective:groups")
        run.cite("COLL-4")
    permutes_reordered = op in ("ppermute", "pshuffle") and "reordered" in found
    if permutes_reordered or (scope.checked and not is_checkable(op, x.varying, axes, groups)):
        run.allow_refusal("COLL-6")
    if traits["unequal-groups"]:
        run.allow_refusal("COLL-7")
    if traits["negative-dimension"]:
        run.allow_refusal("COLL-22")


def _collective(op: str) -> Callable[..., Blocks]:
    def meaning(
        run: Evaluation, x: Blocks, *more: Blocks, axes: Axes, groups: Groups = None, **options: Any
    ) -> Blocks:
        grid, call = _inside(op).grid, CollectiveCall(op, axes, groups, options)
        _note_collective(run, call, x, groups)
        results = model.apply(grid, call, *(operand.blocks for operand in (x, *more)))
        members = model.groups_of(grid, call)
        run.tag(*(f"{op}:size-{len(group)}" for group in members))
        run.test(RULES[op])
        if op in SUMS:
            _check_exact_sum(run, x.blocks, members)
        elif op in REDUCTIONS:
            _check_no_subnormals(x.blocks)
        if op in SUMS or op in REDUCTIONS:
            inexact = op == "pmean" and any(len(group).bit_count() > 1 for group in members)
            run.compare(within_ulps(2) if inexact else NUMBERS)
        varying = x.varying.union(*(operand.varying for operand in more))
        return Blocks(results, varying_after(op, varying, axes, groups))

    return meaning


for _op in RULES:
    step(_op)(_collective(_op))


@step("axis_index")
def axis_index(run: Evaluation, axes: Axes) -> Blocks:
    _note_axes(run, "axis_index", axes)
    indices = model.axis_indices(_inside("axis_index").grid, axes)
    run.test("COLL-19")
    return Blocks([np.asarray(index) for index in indices], frozenset(axes))


@step("axis_size")
def axis_size(run: Evaluation, axes: Axes) -> Blocks:
    """As an int32 scalar."""
    _note_axes(run, "axis_size", axes)
    lines = model.lines_of(_inside("axis_size").grid, axes)
    run.test("COLL-19")
    return Blocks([np.array(lines.shape[1], np.int32)] * lines.size)


@step("pvary")
def pvary(run: Evaluation, x: Blocks, axes: Axes) -> Blocks:
    scope = _inside("pvary")
    model.axis_numbers(scope.grid, axes)
    if x.varying.intersection(axes) or not scope.checked:
        raise InvalidCase("pvary takes axes along which its operand does not vary, under check_vma")
    run.cite("COLL-23")
    return replace(x, varying=x.varying.union(axes))


@step("pcast")
def pcast(run: Evaluation, x: Blocks, axes: Axes) -> Blocks:
    """To "unreduced": the blocks along these axes become terms."""
    scope = _inside("pcast")
    if not x.varying.issuperset(axes) or not scope.checked:
        raise InvalidCase("pcast takes axes along which its operand varies, under check_vma")
    run.cite("COLL-23")
    return x


# Work on one device


@step("block_reshape")
def block_reshape(run: Evaluation, x: Blocks, shape: tuple[int, ...]) -> Blocks:
    _inside("block_reshape")
    return replace(x, blocks=[block.reshape(shape) for block in x.blocks])


@step("block_add")
def block_add(run: Evaluation, x: Blocks, y: Blocks) -> Blocks:
    """``y`` is converted to the dtype of ``x``, and is a scalar or has the shape of ``x``."""
    _inside("block_add")
    first, other = x.blocks[0], y.blocks[0]
    convertible = other.dtype in (first.dtype, np.int32) and kind_of(first.dtype) != "b"
    if not convertible or other.shape not in ((), first.shape):
        raise InvalidCase("block_add takes numbers, and int32 or the same dtype to add to them")
    sums = []
    for a, b in zip(x.blocks, y.blocks, strict=True):
        terms = [a, np.broadcast_to(b.astype(a.dtype), a.shape)]
        _check_exact_sum(run, terms, [(0, 1)])
        sums.append(model.psum(np.stack(terms))[0, ...])
    run.compare(NUMBERS)
    return Blocks(sums, x.varying | y.varying)
