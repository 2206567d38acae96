"""Explicit mode: the sharding of a result, from the shardings of the operands."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from refshard._core.limits import Shape
from refshard._core.mesh import AxisName

Axes = tuple[AxisName, ...]
Dims = tuple[Axes, ...]

UNSETTLED = "EXPL-9"  # the one implementation-defined rule


class Type(NamedTuple):
    """An operand's shape, and the Explicit axes that split each dimension."""

    shape: Shape
    dims: Dims
    axis_sizes: Mapping[AxisName, int]

    def splits(self, dims: Iterable[int]) -> bool:
        return any(self.dims[dim] for dim in dims)

    def without(self, dims: Sequence[int]) -> Dims:
        return tuple(axes for dim, axes in enumerate(self.dims) if dim not in dims)

    def ways(self, axes: Axes) -> int:
        return math.prod(self.axis_sizes[axis] for axis in axes)


class Ruling(NamedTuple):
    """The axes of each dimension of the result, or None and the reason for a refusal."""

    rule: str
    dims: Dims | None
    why: str = ""

    def unsettled_if(self, condition: object) -> Ruling:
        return self._replace(rule=UNSETTLED) if condition else self


def _merged(rule: str, columns: Iterable[Iterable[Axes]]) -> Ruling:
    """In each column, a dimension that is whole yields to one that is split."""
    dims = []
    for column in columns:
        split = list(dict.fromkeys(axes for axes in column if axes))
        if len(split) > 1:
            return Ruling(rule, None, f"it pairs dimensions split over {split[0]} and {split[1]}")
        dims.append(split[0] if split else ())
    return Ruling(rule, tuple(dims))


def elementwise(*types: Type, **_: Any) -> Ruling:
    rank = max(len(each.dims) for each in types)
    aligned = [((),) * (rank - len(each.dims)) + each.dims for each in types]
    return _merged("EXPL-1", zip(*aligned, strict=True))


def alike(*types: Type, **_: Any) -> Ruling:
    if len({each.dims for each in types}) > 1:
        return Ruling("EXPL-3", None, "its operands are not sharded alike")
    return Ruling("EXPL-3", types[0].dims)


def kept(x: Type, *others: Type, **_: Any) -> Ruling:
    return Ruling("EXPL-4", x.dims)


def transpose(x: Type, *, permutation: Sequence[int]) -> Ruling:
    return Ruling("EXPL-2", tuple(x.dims[dim] for dim in permutation))


def broadcast_in_dim(x: Type, *, shape: Shape, broadcast_dimensions: Sequence[int]) -> Ruling:
    source = dict(zip(broadcast_dimensions, x.dims, strict=True))
    return Ruling("EXPL-2", tuple(source.get(dim, ()) for dim in range(len(shape))))


def iota(*, shape: Shape, **_: Any) -> Ruling:
    return Ruling("EXPL-2", ((),) * len(shape))


def reduction(x: Type, *, axes: Sequence[int]) -> Ruling:
    return Ruling("EXPL-5", x.without(axes))


def arg_reduction(x: Type, *, axis: int) -> Ruling:
    return reduction(x, axes=(axis,))


def along(
    x: Type, *, axis: int = -1, dimension: int | None = None, output: str = "", **_: Any
) -> Ruling:
    if x.splits([axis if dimension is None else dimension]):
        return Ruling(UNSETTLED, None, "it works along a dimension that is split")
    return Ruling("EXPL-5", x.dims).unsettled_if(output == "indices" and any(x.dims))


def sort_key_val(keys: Type, values: Type, *, dimension: int) -> Ruling:
    return along(keys, dimension=dimension).unsettled_if(keys.dims != values.dims)


def select(pred: Type, on_true: Type, on_false: Type) -> Ruling:
    return alike(on_true, on_false, *([pred] if pred.shape else []))


def dynamic_update_slice(x: Type, update: Type, *scalars: Type, **_: Any) -> Ruling:
    return alike(x, update)


def roll(x: Type, *, shift: int, axis: int) -> Ruling:
    return kept(x).unsettled_if(x.splits([axis]))


def _runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and new dimensions with equal products. Extents of 1 are in none."""
    olds, news = ([dim for dim, n in enumerate(shape) if n != 1] for shape in (old, new))
    while olds:
        before, after = [olds.pop(0)], [news.pop(0)]
        while gap := math.prod(old[dim] for dim in before) - math.prod(new[dim] for dim in after):
            if gap < 0:
                before.append(olds.pop(0))
            else:
                after.append(news.pop(0))
        yield before, after


def _dealt(x: Type, before: Sequence[int], extents: Sequence[int]) -> Dims | None:
    """The axes of a run of dimensions, dealt out to new extents so that no element moves."""
    for major, minor in itertools.pairwise(before):
        if x.splits(before[before.index(minor) :]) and x.ways(x.dims[major]) != x.shape[major]:
            return None
    axes = [axis for dim in before for axis in x.dims[dim]]
    dims: list[Axes] = []
    for extent in extents:
        taken: Axes = ()
        while axes and (x.ways(taken) < extent or len(dims) == len(extents) - 1):
            taken += (axes.pop(0),)
        if extent % x.ways(taken):
            return None
        dims.append(taken)
    return tuple(dims)


def reshape(x: Type, *, new_sizes: Shape) -> Ruling:
    dims: list[Axes] = [()] * len(new_sizes)
    if not any(x.dims):
        return Ruling("EXPL-6", tuple(dims))
    if x.shape == new_sizes:
        return Ruling("EXPL-6", x.dims)
    if 0 in x.shape:
        return Ruling(UNSETTLED, None, "it regroups an empty array that is split")
    rests = x.shape[1:], new_sizes[1:]
    if (
        x.shape[:1] == new_sizes[:1] == (1,)
        and x.dims[0]
        and all(min(rest, default=0) > 1 for rest in rests)
    ):
        # A batch of 1 keeps its axes, which have size 1.
        ruling = reshape(Type(rests[0], x.dims[1:], x.axis_sizes), new_sizes=rests[1])
        return ruling._replace(dims=ruling.dims and (x.dims[0], *ruling.dims))
    runs = list(_runs(x.shape, new_sizes))
    changed = [(before, after) for before, after in runs if len(before) + len(after) > 2]
    unit_axes = any(x.axis_sizes[axis] == 1 for axes in x.dims for axis in axes)
    if len(changed) > 1 or any(min(map(len, run)) > 1 for run in changed):
        why = "it does more than one split or one merge"
        return Ruling("EXPL-6", None, why).unsettled_if(unit_axes)
    plain = not unit_axes and not (changed and 1 in (*x.shape, *new_sizes))
    for before, after in runs:
        dealt = _dealt(x, before, [new_sizes[dim] for dim in after])
        if dealt is None:
            why = "elements would have to move between devices"
            return Ruling("EXPL-6", None, why).unsettled_if(len(before) > 1 or not plain)
        plain = plain and not x.splits(before[1:]) and not any(dealt[1:])
        for dim, axes in zip(after, dealt, strict=True):
            dims[dim] = axes
    return Ruling("EXPL-6", tuple(dims)).unsettled_if(not plain)


def einsum(*types: Type, inputs: Sequence[Sequence[int]], output: Sequence[int]) -> Ruling:
    columns: dict[int, list[Axes]] = {}
    for each, labels in zip(types, inputs, strict=True):
        for axes, label in zip(each.dims, labels, strict=True):
            columns.setdefault(label, []).append(axes)
    if any(len(set(labels)) < len(labels) for labels in inputs):
        return Ruling(UNSETTLED, None, "it takes a diagonal")
    if any(sum(map(bool, columns[label])) > 1 for label in columns.keys() - set(output)):
        return Ruling("EXPL-7", None, "a contracted dimension is split on both sides")
    ruling = _merged("EXPL-7", (columns[label] for label in output))
    return ruling.unsettled_if(ruling.dims and any(len(set(columns[at])) > 1 for at in output))


def gather(
    x: Type, indices: Type, *, dimension_numbers: Sequence[Shape], slice_sizes: Shape, **_: Any
) -> Ruling:
    offset_dims, collapsed, start_map, batching, _index_batching = dimension_numbers
    cut = [dim for dim, size in enumerate(slice_sizes) if size != x.shape[dim]]
    if x.splits(set(cut).intersection(start_map)):
        why = "it indexes a dimension that is split"
        return Ruling("EXPL-8", None, why).unsettled_if(0 in (*x.shape, *indices.shape))
    if any(indices.dims) or x.splits([*cut, *batching]):
        return Ruling(UNSETTLED, None, "its indices, or a dimension that it cuts, are split")
    spans = dict(zip(offset_dims, x.without([*collapsed, *batching]), strict=True))
    rank = len(offset_dims) + len(indices.shape) - 1
    dims = tuple(spans.get(dim, ()) for dim in range(rank))
    return Ruling("EXPL-8", dims).unsettled_if(any(x.dims))


def take(x: Type, indices: Type, *, axis: int) -> Ruling:
    added = len(indices.shape)
    offset_dims = (*range(axis), *range(axis + added, len(x.shape) + added - 1))
    return gather(
        x,
        indices._replace(shape=(*indices.shape, 1), dims=(*indices.dims, ())),
        dimension_numbers=(offset_dims, (axis,), (axis,), (), ()),
        slice_sizes=(*x.shape[:axis], 1, *x.shape[axis + 1 :]),
    )


def scatter(x: Type, *others: Type, **_: Any) -> Ruling:
    if any(any(each.dims) for each in (x, *others)):
        return Ruling(UNSETTLED, None, "it scatters with operands that are split")
    return Ruling(UNSETTLED, x.dims)


def convolution(lhs: Type, rhs: Type, *, dimension_numbers: Sequence[Shape], **_: Any) -> Ruling:
    lhs_spec, _rhs_spec, out_spec = dimension_numbers
    if any(rhs.dims) or lhs.splits(lhs_spec[1:2]):
        return Ruling(UNSETTLED, None, "its kernel or its features are split")
    dims = tuple(lhs.dims[lhs_spec[out_spec.index(dim)]] for dim in range(len(out_spec)))
    return Ruling("EXPL-4", dims).unsettled_if(dims != lhs.dims)
