"""The steps in the body of a shard_map or pmap: collectives, and a little work on one device.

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
from refshard._internals import REDUCTIONS, Array, CollectiveCall, Grid, kind_of, widened
from refshard._internals import collectives as model
from refshard_backends import Body
from refshard_conformance._case import features
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.values import exact_limit
from refshard_conformance._expect.comparison import NUMBERS, within_ulps
from refshard_conformance._expect.evaluation import Evaluation, step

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
FOUR_BIT = ("int4", "uint4")

_DIMENSIONS = ("axis", "scatter_dimension", "split_axis", "concat_axis")

Axes = tuple[str, ...]
Groups = tuple[tuple[int, ...], ...] | None


@dataclass(frozen=True)
class Blocks:
    """A body's value: a block for each point of the grid, and the axes that its type varies on."""

    blocks: Sequence[Array]
    varying: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Scope:
    grid: Grid
    checked: bool
    partial: bool


_scope: ContextVar[Scope | None] = ContextVar("refshard_body", default=None)


def _inside(op: str) -> Scope:
    if (scope := _scope.get()) is None:
        raise InvalidCase(f"{op} belongs in the body of a shard_map or pmap")
    return scope


def run_body(run: Evaluation, scope: Scope, body: Body, args: Sequence[Blocks]) -> Blocks:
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


def check_exact_sum(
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


def _note_sensitivity(
    run: Evaluation, call: CollectiveCall, operands: Sequence[Sequence[Array]], results: list[Array]
) -> None:
    """Tags, as ``op:shows-...``, the kinds of fault that would change these results."""
    op, grid, blocks = call.name, _inside(call.name).grid, operands[0]

    def changed_by(**changes: Any) -> bool:
        try:
            others = model.apply(grid, replace(call, **changes), *operands)
        except rs.ShardingError:  # ragged slices that no longer meet
            return True
        return any(a.tobytes() != b.tobytes() for a, b in zip(results, others, strict=True))

    shown = set()
    groups = model.groups_of(grid, call)
    for group in groups if blocks[0].size and len(set(map(len, groups))) == 1 else ():
        if len({blocks[point].tobytes() for point in group}) > 1:
            shown |= {blocks[0].dtype.name, f"size-{len(group)}"}
        if op in SUMS and kind_of(blocks[0].dtype) in "iu":
            total, bounds = (
                sum(blocks[p].astype(object) for p in group),
                ml_dtypes.iinfo(blocks[0].dtype),
            )
            if np.min(total) < bounds.min or np.max(total) > bounds.max:
                shown.add("overflow")
    in_mesh_order = tuple(name for name, _ in grid if name in call.axes)
    if in_mesh_order != call.axes and changed_by(axes=in_mesh_order):
        shown.add("axis-order")
    if call.groups is not None:
        in_turn = iter(range(sum(map(len, call.groups))))
        if changed_by(groups=[[next(in_turn) for _ in group] for group in call.groups]):
            shown.add("grouping")
        if op not in REDUCTIONS and changed_by(groups=list(map(sorted, call.groups))):
            shown.add("group-order")
    run.tag(*(f"{op}:shows-{each}" for each in shown))


def _collective(op: str) -> Callable[..., Blocks]:
    def meaning(
        run: Evaluation, x: Blocks, *more: Blocks, axes: Axes, groups: Groups = None, **options: Any
    ) -> Blocks:
        grid, call = _inside(op).grid, CollectiveCall(op, axes, groups, options)
        _note_collective(run, call, x, groups)
        if op == "pmean" and x.blocks[0].dtype.name in FOUR_BIT:
            raise InvalidCase("nothing says what dtype the mean of 4-bit integers has")
        operands = [operand.blocks for operand in (x, *more)]
        results = model.apply(grid, call, *operands)
        _note_sensitivity(run, call, operands, results)
        members = model.groups_of(grid, call)
        run.tag(*(f"{op}:size-{len(group)}" for group in members))
        run.test(RULES[op])
        if op in SUMS:
            check_exact_sum(run, x.blocks, members)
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
        check_exact_sum(run, terms, [(0, 1)])
        sums.append(model.psum(terms)[0])
    run.compare(NUMBERS)
    return Blocks(sums, x.varying | y.varying)
