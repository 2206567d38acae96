"""Collectives, and the other steps that only per-device code has.

A body is data, so it needs no threads: each of its values is every device's block at once.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

import refshard as rs
from refshard._internals import KERNELS, REDUCTIONS, Array, CollectiveCall, collective_type, kind_of
from refshard._internals import collectives as model
from refshard_backends import Step
from refshard_conformance._case import features
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.program import Definition, Site
from refshard_conformance._expect.types import ValueType
from refshard_conformance._expect.values import Value
from refshard_conformance._ops.bounds import Bounded, has_subnormals, is_exact, reduction_error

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
SUMS = ("psum", "pmean", "psum_scatter")
FOUR_BIT = ("int4", "uint4")

_REDUCED_BY = {"psum": "sum", "psum_scatter": "sum", "pmean": "mean", "pmax": "max", "pmin": "min"}
_DIMENSIONS = ("axis", "scatter_dimension", "split_axis", "concat_axis")
_RAGGED = ("x", "output", "input_offsets", "send_sizes", "output_offsets", "recv_sizes")
_INDEX = np.dtype(np.int32)

Axes = tuple[str, ...]
Groups = tuple[tuple[int, ...], ...] | None
Shape = tuple[int, ...]


def varying_after(op: str, varying: frozenset[str], axes: Axes, groups: Groups) -> frozenset[str]:
    """The typing rule of SMAP-6."""
    return varying - set(axes) if op in REDUCTIONS and groups is None else varying | set(axes)


def is_checkable(op: str, varying: frozenset[str], axes: Axes, groups: Groups) -> bool:
    """False where, by COLL-6, a backend may refuse the collective under `check_vma`."""
    mixed = 0 < len(varying.intersection(axes)) < len(axes)
    if op in REDUCTIONS:
        return groups is None and not mixed
    return op != "psum_scatter" or not mixed


class _AlongAxes(Definition):
    stands = "inside"
    axes: Axes

    def check_axes(self, site: Site) -> None:
        if not self.axes:
            raise InvalidCase(f"a {site.step.op} step names at least one axis")
        model.axis_numbers(site.scope.grid, self.axes)

    def note(self, site: Site, notes: Notes) -> None:
        axes, sizes = self.axes, dict(site.scope.grid)
        known = [axis for axis in axes if axis in sizes]
        real = [axis for axis in known if sizes[axis] > 1]
        order = site.scope.axes_in_mesh_order
        out_of_order = real != [axis for axis in order if axis in real]
        notes.cite("COLL-1")
        notes.tag_traits(
            {
                "tuple": len(axes) > 1,
                "repeated-axis": len(set(axes)) < len(axes),
                "unknown-axis": len(known) < len(axes),
                "reordered": known != [axis for axis in order if axis in known],
                "out-of-order": out_of_order,
                "size-1": not real,
                "partial-manual": site.scope.free_axes,
            }
        )
        if out_of_order:
            notes.tag(features.OUT_OF_ORDER)


class Collective(_AlongAxes, ops=tuple(RULES)):
    """A collective over the manual ``axes``, within each of the ``groups`` of their indices."""

    groups: Groups = None
    options: Mapping[str, Any]

    @classmethod
    def of(cls, step: Step) -> Collective:
        cls.signature(step.op).bind(*step.args, **step.params)
        options = dict(step.params)
        return cls(axes=options.pop("axes"), groups=options.pop("groups", None), options=options)

    @classmethod
    @functools.cache
    def signature(cls, op: str) -> inspect.Signature:
        """The options are the keywords of the model's kernel."""
        names = _RAGGED if op == "ragged_all_to_all" else ["x"]
        operands = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
        axes, groups, _ = cls.parameters().values()
        options = list(inspect.signature(KERNELS[op], eval_str=True).parameters.values())[1:]
        keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in options]
        return inspect.Signature([*operands, axes, groups, *keywords])

    def call(self, site: Site) -> CollectiveCall:
        return CollectiveCall(site.step.op, self.axes, self.groups, dict(self.options))

    def types(self, site: Site, *operands: ValueType) -> list[ValueType]:
        self.check_axes(site)
        op, x = site.step.op, operands[0]
        if op == "pmean" and x.dtype.name in FOUR_BIT:
            raise InvalidCase("nothing says what dtype the mean of 4-bit integers has")
        members = len(model.groups_of(site.scope.grid, self.call(site))[0])
        given = operands[1] if op == "ragged_all_to_all" else x
        shape, dtype = collective_type(self.call(site), given.shape, given.dtype, members)
        varying = frozenset().union(*(each.varying for each in operands))
        return [ValueType(shape, dtype, varying=varying_after(op, varying, self.axes, self.groups))]

    def values(self, site: Site, *operands: Value) -> list[Value]:
        op, x = site.step.op, operands[0]
        if op in ("pmax", "pmin") and any(map(has_subnormals, x.arrays)):
            raise InvalidCase("a backend may flush subnormals when it compares them")
        results = model.apply(site.scope.grid, self.call(site), *(v.arrays for v in operands))
        errors = self._errors(site, operands, results)
        return [Value(list(map(Bounded, results, errors)))]

    def _errors(
        self, site: Site, operands: Sequence[Value], results: Sequence[Array]
    ) -> Sequence[Array | None]:
        op, grid, call = site.step.op, site.scope.grid, self.call(site)
        errors: list[Array | None] = [None] * len(results)
        if op not in _REDUCED_BY:  # errors move with the data, and the other operands are indices
            if all(is_exact(each.blocks) for each in operands):
                return errors
            data = ([block.margin for block in each.blocks] for each in operands[:2])
            return model.apply(grid, call, *data, *(each.arrays for each in operands[2:]))
        for group in model.groups_of(grid, call):
            terms = [operands[0].blocks[point] for point in group]
            scatters = op == "psum_scatter"
            total = model.psum([t.value for t in terms])[0] if scatters else results[group[0]]
            if (error := reduction_error(terms, _REDUCED_BY[op], total)) is None:
                continue
            shares: Sequence[Array] = [error] * len(group)
            if scatters:
                shares = model.psum_scatter([error / len(group)] * len(group), **self.options)
            for point, share in zip(group, shares, strict=True):
                errors[point] = share
        return errors

    def note(self, site: Site, notes: Notes) -> None:
        super().note(site, notes)
        op, x, checked = site.step.op, site.operands[0], site.scope.checked
        groups = [list(group) for group in self.groups or ()]
        blocks = [block for operands in site.evaluations for block in operands[0].arrays]
        traits = {
            "groups": self.groups is not None,
            "unsorted-groups": any(group != sorted(group) for group in groups),
            "strided-groups": any(max(each) - min(each) >= len(each) for each in groups if each),
            "unequal-groups": len(set(map(len, groups))) > 1,
            "tiled": self.options.get("tiled"),
            "untiled": not self.options.get("tiled", True),
            "negative-dimension": any(self.options.get(name, 0) < 0 for name in _DIMENSIONS),
            "scalar": not x.shape,
            "empty": not x.size,
            "nan": any((block != block).any() for block in blocks),
            "replicas": checked and not x.varying.issuperset(self.axes),
            x.dtype.name: True,
        }
        notes.tag_traits(traits)
        if self.groups is not None:
            notes.needs.add("collective:groups")
            notes.cite("COLL-4")
        reordered = op in ("ppermute", "pshuffle") and f"{op}:reordered" in notes.features
        if reordered or (checked and not is_checkable(op, x.varying, self.axes, self.groups)):
            notes.allow_refusal("COLL-6")
        if traits["unequal-groups"]:
            notes.allow_refusal("COLL-7")
        if traits["negative-dimension"]:
            notes.allow_refusal("COLL-22")
        if not site.results:
            return
        notes.define_by(RULES[op])
        notes.as_numbers = op in _REDUCED_BY
        members = model.groups_of(site.scope.grid, self.call(site))
        notes.tag(*(f"{op}:size-{len(group)}" for group in members))
        for operands in site.evaluations[:1]:
            notes.tag(*(f"{op}:shows-{fault}" for fault in self._faults_shown(site, operands)))

    def _faults_shown(self, site: Site, operands: Sequence[Value]) -> Iterator[str]:
        """The kinds of fault that would change the results for these operands."""
        grid, call, blocks = site.scope.grid, self.call(site), operands[0].arrays

        def outcome(**changes: Any) -> list[bytes] | None:
            try:
                results = model.apply(grid, replace(call, **changes), *(v.arrays for v in operands))
            except rs.ShardingError:  # ragged slices that no longer meet
                return None
            return [each.tobytes() for each in results]

        if (right := outcome()) is None:
            return
        groups, dtype = model.groups_of(grid, call), blocks[0].dtype
        for group in groups if blocks[0].size and len(set(map(len, groups))) == 1 else ():
            if len({blocks[point].tobytes() for point in group}) > 1:
                yield from (dtype.name, f"size-{len(group)}")
            if call.name in SUMS and kind_of(dtype) in "iu":
                total, limits = sum(blocks[p].astype(object) for p in group), ml_dtypes.iinfo(dtype)
                if np.min(total) < limits.min or np.max(total) > limits.max:
                    yield "overflow"
        in_mesh_order = tuple(name for name, _ in grid if name in call.axes)
        if in_mesh_order != call.axes and outcome(axes=in_mesh_order) != right:
            yield "axis-order"
        if call.groups is not None:
            in_turn = iter(range(sum(map(len, call.groups))))
            if outcome(groups=[[next(in_turn) for _ in group] for group in call.groups]) != right:
                yield "grouping"
            if outcome(groups=list(map(sorted, call.groups))) != right:
                yield "group-order"


class AxisQuery(_AlongAxes, ops=("axis_index", "axis_size")):
    """The device's index along the manual ``axes``, or the number of indices, as an int32."""

    def types(self, site: Site) -> list[ValueType]:
        self.check_axes(site)
        varying = self.axes if site.step.op == "axis_index" else ()
        return [ValueType((), _INDEX, varying=frozenset(varying))]

    def values(self, site: Site) -> list[Value]:
        indices = model.axis_indices(site.scope.grid, self.axes)
        if site.step.op == "axis_size":
            indices = np.full_like(indices, indices.max() + 1)
        return [Value.exactly(*indices)]

    def note(self, site: Site, notes: Notes) -> None:
        super().note(site, notes)
        if site.results:
            notes.define_by("COLL-19")


class _Cast(Definition):
    stands = "inside"
    axes: Axes

    def values(self, site: Site, x: Value) -> list[Value]:
        return [x]

    def note(self, site: Site, notes: Notes) -> None:
        notes.cite("COLL-23")


class Pvary(_Cast, ops="pvary"):
    """Marks ``x`` as varying along the manual ``axes``. No value changes."""

    def types(self, site: Site, x: ValueType) -> list[ValueType]:
        model.axis_numbers(site.scope.grid, self.axes)
        if x.varying.intersection(self.axes) or not site.scope.checked:
            raise InvalidCase("pvary takes axes along which x does not vary, under check_vma")
        return [replace(x, varying=x.varying.union(self.axes))]


class Pcast(_Cast, ops="pcast"):
    """Casts ``x`` to "unreduced": its blocks along the manual ``axes`` become terms of a sum."""

    def types(self, site: Site, x: ValueType) -> list[ValueType]:
        if not x.varying.issuperset(self.axes) or not site.scope.checked:
            raise InvalidCase("pcast takes axes along which x varies, under check_vma")
        return [replace(x, holds_terms=True)]


class BlockReshape(Definition, ops="block_reshape"):
    """``reshape`` of each block, for a backend that has no ops in per-device code."""

    stands = "inside"
    shape: Shape

    def types(self, site: Site, x: ValueType) -> list[ValueType]:
        return [ValueType(x.stand_in().reshape(self.shape).shape, x.dtype, varying=x.varying)]

    def values(self, site: Site, x: Value) -> list[Value]:
        return [Value([block.moved(lambda each: each.reshape(self.shape)) for block in x.blocks])]


class BlockAdd(Definition, ops="block_add"):
    """Adds ``y`` to each block of ``x``, for a backend that has no ops in per-device code.

    ``y`` is a scalar or has the shape of ``x``, and is first converted to the dtype of ``x``.
    """

    stands = "inside"

    def types(self, site: Site, x: ValueType, y: ValueType) -> list[ValueType]:
        convertible = y.dtype in (x.dtype, _INDEX) and kind_of(x.dtype) != "b"
        if not convertible or y.shape not in ((), x.shape):
            raise InvalidCase("block_add takes numbers, and int32 or the same dtype to add to them")
        return [ValueType(x.shape, x.dtype, varying=x.varying | y.varying)]

    def values(self, site: Site, x: Value, y: Value) -> list[Value]:
        shape, dtype = site.results[0].shape, site.results[0].dtype
        sums = []
        for first, (value, error) in zip(x.blocks, y.blocks, strict=True):
            second = Bounded(value.astype(dtype), error).moved(lambda b: np.broadcast_to(b, shape))
            sums.append(Value.of_terms([first, second], "sum").whole)
        return [Value(sums)]

    def note(self, site: Site, notes: Notes) -> None:
        notes.as_numbers = True
