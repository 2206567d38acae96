"""Collectives, as pure functions.

A kernel takes the blocks of one group, in group order, and returns the members' results likewise.
`apply` runs it once for each group. A kernel changes no block, but may pass one on. Results that
share elements are read-only, so a writable one can be handed to its device without a copy.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refshard._core.copy import copy_blocks
from refshard._core.device import Ints
from refshard._core.dtypes import Array, kind_of, widened
from refshard._core.errors import ShardingError, listing
from refshard._core.mesh import AxisName
from refshard._core.reduction import Reduction, combine, combine_apart

Grid = tuple[tuple[AxisName, int], ...]
"""The axes along which code runs per device, with their sizes. Its points count row-major."""

Group = Sequence[Array]
"""A block for each member, all of one shape and dtype."""


@dataclass(frozen=True)
class CollectiveCall:
    """One collective and its arguments. ``options`` are its kernel's keywords."""

    name: str
    axes: tuple[AxisName, ...]
    groups: Sequence[Sequence[int]] | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        shown = {"axis_index_groups": self.groups, **self.options}
        options = [
            f"{key}=[{listing(value)}]" if isinstance(value, Sequence) else f"{key}={value}"
            for key, value in shown.items()
            if value is not None
        ]
        axes = self.axes[0] if len(self.axes) == 1 else self.axes
        return f"{self.name}({', '.join([repr(axes), *options])})"


# Groups


def axis_numbers(grid: Grid, axes: Sequence[AxisName]) -> list[int]:
    """Where the named axes stand in the grid. Of two with one name, the inner one is meant."""
    numbers = {name: number for number, (name, _) in enumerate(grid)}
    if unknown := [axis for axis in axes if axis not in numbers]:
        raise ShardingError(
            "COLL-2",
            f"{listing(unknown)} is not a manual axis here; use one of [{listing(numbers)}]",
        )
    if len(set(axes)) < len(axes):
        raise ShardingError("COLL-3", f"{tuple(axes)} repeats an axis; name each once")
    return [numbers[axis] for axis in axes]


def lines_of(grid: Grid, axes: Sequence[AxisName]) -> Ints:
    """The points that differ only along ``axes``: a row for each set, in order of axis index."""
    sizes = [size for _, size in grid]
    along = [number for number in axis_numbers(grid, axes) if sizes[number] > 1]
    kept = [number for number, size in enumerate(sizes) if size > 1]
    order = [number for number in kept if number not in along] + along
    points = np.arange(math.prod(sizes)).reshape([sizes[number] for number in kept])
    ordered = points.transpose([kept.index(number) for number in order])
    return ordered.reshape(-1, math.prod(sizes[number] for number in along))


def axis_indices(grid: Grid, axes: Sequence[AxisName]) -> Array:
    """Each point's index along ``axes``."""
    lines = lines_of(grid, axes)
    indices = np.empty(lines.size, np.int32)
    indices[lines] = np.arange(lines.shape[1])
    return indices


def groups_of(grid: Grid, collective: CollectiveCall) -> list[list[int]]:
    """The points that take part together, each group in its own order."""
    lines: list[list[int]] = lines_of(grid, collective.axes).tolist()
    groups, size = collective.groups, len(lines[0])
    if groups is None:
        return lines
    if not all(groups) or sorted(index for group in groups for index in group) != [*range(size)]:
        raise ShardingError(
            "COLL-5",
            f"axis_index_groups [{listing(groups)}] must list each of 0 to {size - 1} exactly "
            "once, with no empty group",
        )
    if collective.name not in REDUCTIONS and len(set(map(len, groups))) > 1:
        raise ShardingError(
            "COLL-7",
            f"{collective.name} needs groups of one size, but got [{listing(groups)}]",
        )
    return [[line[index] for index in group] for line in lines for group in groups]


def apply(grid: Grid, collective: CollectiveCall, *operands: Sequence[Array]) -> list[Array]:
    """Each point's result, given each point's block of every operand."""
    kernel = KERNELS[collective.name]
    results: dict[int, Array] = {}
    for group in groups_of(grid, collective):
        given = ([blocks[point] for point in group] for blocks in operands)
        results.update(zip(group, kernel(*given, **collective.options), strict=True))
    return [results[point] for point in range(len(results))]


# Kernels

_REDUCED_BY: dict[str, tuple[Reduction, str]] = {  # and the kinds of dtype that it takes
    "psum": ("sum", "biufc"),
    "pmean": ("sum", "biufc"),
    "psum_scatter": ("sum", "iufc"),
    "pmax": ("max", "biuf"),
    "pmin": ("min", "biuf"),
}


def _to_all(result: Array, blocks: Group) -> Group:
    shared = result.view()
    shared.setflags(write=False)
    return [shared] * len(blocks)


def _rows(array: Array) -> Group:
    return [array[row, ...] for row in range(len(array))]  # arrays, even those of rank 0


def _operand(name: str, block: Array) -> Array:
    """The block as the reduction ``name`` takes it."""
    reduction, kinds = _REDUCED_BY[name]
    if kind_of(block.dtype) not in kinds:
        raise ShardingError(
            "COLL-20", f"{name} is not defined for {block.dtype}; cast to an integer or float type"
        )
    return block.astype(np.int32) if reduction == "sum" and block.dtype == np.bool_ else block


def _reduced(name: str, blocks: Group) -> Array:
    return combine_apart([_operand(name, block) for block in blocks], _REDUCED_BY[name][0])


def reduce_dimensions(name: str, block: Array, dims: Sequence[int]) -> Array:
    """`psum`, `pmax` or `pmin` over dimensions of one block, which JAX calls positional axes."""
    axes = tuple(_dimension(dim, block.ndim, "the positional axis") for dim in dims)
    if len(set(axes)) < len(axes):
        raise ShardingError("COLL-3", f"{tuple(dims)} repeats a dimension; name each once")
    if name != "psum" and not all(block.shape[axis] for axis in axes):
        raise ShardingError(
            "COLL-25", f"{name} needs elements, but {block.shape} is empty along {tuple(dims)}"
        )
    return combine(_operand(name, block), _REDUCED_BY[name][0], axes)


def psum(blocks: Group) -> Group:
    return _to_all(_reduced("psum", blocks), blocks)


def pmean(blocks: Group) -> Group:
    total = _reduced("pmean", blocks)
    if kind_of(total.dtype) in "iu":
        total = total.astype(np.float64 if total.dtype.itemsize == 8 else np.float32)
    # Dividing by a count that float32 holds exactly gives what a wider division would round to.
    dividend = total if total.dtype == np.float32 else widened(total)
    with np.errstate(all="ignore"):
        dividend /= len(blocks)
        return _to_all(dividend.astype(total.dtype, copy=False), blocks)


def pmax(blocks: Group) -> Group:
    return _to_all(_reduced("pmax", blocks), blocks)


def pmin(blocks: Group) -> Group:
    return _to_all(_reduced("pmin", blocks), blocks)


def _dimension(dim: int, rank: int, what: str) -> int:
    if not -rank <= dim < rank:
        valid = f"use {-rank} to {rank - 1}" if rank else "a scalar has no dimension"
        raise ShardingError("COLL-18", f"{what}={dim} is out of range; {valid}")
    return dim % rank


def _joined(parts: Group, dim: int, tiled: bool) -> Array:
    """The parts, concatenated along dimension ``dim`` or stacked there, in row-major order."""
    shape = list(parts[0].shape)
    if tiled:
        shape[dim] *= len(parts)
    else:
        shape.insert(dim, len(parts))
    joined = np.empty(shape, parts[0].dtype)
    places = _parts(joined, dim, len(parts), tiled, "dimension")
    copy_blocks(list(zip(_rows(places), parts, strict=True)))
    return joined


def _parts(array: Array, dim: int, count: int, tiled: bool, what: str) -> Array:
    """Cuts dimension ``dim`` into ``count`` parts, numbered by a new leading dimension."""
    shape, extent = array.shape, array.shape[dim]
    if tiled and extent % count == 0:
        array = array.reshape(*shape[:dim], count, extent // count, *shape[dim + 1 :])
    elif tiled or extent != count:
        wanted = "a multiple of that" if tiled else "that size, or a multiple with tiled=True"
        raise ShardingError(
            "COLL-18",
            f"{what} {dim} has extent {extent}, but the group has {count} devices; use {wanted}",
        )
    return array.transpose(dim, *range(dim), *range(dim + 1, array.ndim))


def all_gather(blocks: Group, axis: int = 0, tiled: bool = False) -> Group:
    dim = _dimension(axis, blocks[0].ndim if tiled else blocks[0].ndim + 1, "axis")
    return _to_all(_joined(blocks, dim, tiled), blocks)


def psum_scatter(blocks: Group, scatter_dimension: int = 0, tiled: bool = False) -> Group:
    dim = _dimension(scatter_dimension, blocks[0].ndim, "scatter_dimension")
    total = _reduced("psum_scatter", blocks)
    return _rows(_parts(total, dim, len(blocks), tiled, "scatter_dimension"))


def all_to_all(blocks: Group, split_axis: int, concat_axis: int, tiled: bool = False) -> Group:
    split = _dimension(split_axis, blocks[0].ndim, "split_axis")
    concat = _dimension(concat_axis, blocks[0].ndim, "concat_axis")
    by_receiver = [_parts(block, split, len(blocks), tiled, "split_axis") for block in blocks]
    return _rows(_joined(by_receiver, concat + 1, tiled))


def pswapaxes(blocks: Group, axis: int) -> Group:
    return all_to_all(blocks, axis, axis)


def _check_members(indices: Sequence[int], count: int, what: str) -> None:
    if outside := [index for index in indices if not 0 <= index < count]:
        raise ShardingError(
            "COLL-21", f"{what} names {listing(outside)}, but the indices run from 0 to {count - 1}"
        )


def ppermute(blocks: Group, perm: Sequence[Sequence[int]]) -> Group:
    if any(len(pair) != 2 for pair in perm):
        raise ShardingError(
            "COLL-14", f"perm [{listing(perm)}] must hold (source, destination) pairs"
        )
    sources, destinations = [pair[0] for pair in perm], [pair[1] for pair in perm]
    _check_members(sources + destinations, len(blocks), "perm")
    for role, indices in (("source", sources), ("destination", destinations)):
        if repeated := [index for index, count in Counter(indices).items() if count > 1]:
            raise ShardingError(
                "COLL-14", f"perm uses {listing(repeated)} twice as a {role}; use each at most once"
            )
    sent = {destination: blocks[source] for source, destination in perm}
    return [sent[k] if k in sent else np.zeros_like(own) for k, own in enumerate(blocks)]


def pshuffle(blocks: Group, perm: Sequence[int]) -> Group:
    if sorted(perm) != list(range(len(perm))):
        raise ShardingError(
            "COLL-15", f"perm [{listing(perm)}] must be a permutation of 0 to {len(perm) - 1}"
        )
    return ppermute(blocks, [(source, destination) for destination, source in enumerate(perm)])


def pbroadcast(blocks: Group, source: int) -> Group:
    _check_members([source], len(blocks), "source")
    return _to_all(blocks[source], blocks)


def _ragged_fault(message: str) -> ShardingError:
    return ShardingError("COLL-24", f"ragged_all_to_all: {message}")


def _check_ragged_types(operand: Array, output: Array, tables: Sequence[Array]) -> None:
    rows_match = operand.shape[2:] == output.shape[2:] and operand.dtype == output.dtype
    if min(operand.ndim, output.ndim) < 2 or not rows_match:
        raise _ragged_fault(
            f"operand {operand.dtype}{list(operand.shape[1:])} and output "
            f"{output.dtype}{list(output.shape[1:])} must have rows of one shape and dtype"
        )
    shape = tables[0].shape
    alike = all(table.shape == shape and kind_of(table.dtype) in "iu" for table in tables)
    if not alike or len(shape) != 2 or not shape[1] or shape[1] % shape[0]:
        given = ", ".join(f"{table.dtype}{list(table.shape[1:])}" for table in tables)
        raise _ragged_fault(
            f"the offsets and sizes are {given}; give four integer vectors of one length, "
            f"a positive multiple of the group size {shape[0]}"
        )


def ragged_all_to_all(*operands: Group) -> Group:
    """Of the operand, the output, input_offsets, send_sizes, output_offsets and recv_sizes."""
    operand, output, *tables = map(np.array, operands)  # a row for each member
    _check_ragged_types(operand, output, tables)
    reads, sizes, writes, expected = (table.tolist() for table in tables)
    per_peer = len(sizes[0]) // len(operand)
    written = np.zeros(output.shape[:2], bool)
    for sender, entry in np.ndindex(len(sizes), len(sizes[0])):
        receiver, turn = divmod(entry, per_peer)
        read, size, write = (table[sender][entry] for table in (reads, sizes, writes))
        which = f"slice {entry} of member {sender}, {size} rows from {read} to row {write}"
        if size != (awaited := expected[receiver][sender * per_peer + turn]):
            raise _ragged_fault(f"{which}, meets a recv_sizes of {awaited} on member {receiver}")
        fits = read + size <= operand.shape[1] and write + size <= output.shape[1]
        if size and (min(read, size, write) < 0 or not fits):
            raise _ragged_fault(f"{which}, runs outside the operand or the output")
        if written[receiver, write : write + size].any():
            raise _ragged_fault(f"{which}, overlaps another slice on member {receiver}")
        output[receiver, write : write + size] = operand[sender, read : read + size]
        written[receiver, write : write + size] = True
    return list(output)


REDUCTIONS = ("psum", "pmean", "pmax", "pmin")

KERNELS: dict[str, Callable[..., Group]] = {
    "psum": psum,
    "pmean": pmean,
    "pmax": pmax,
    "pmin": pmin,
    "all_gather": all_gather,
    "psum_scatter": psum_scatter,
    "all_to_all": all_to_all,
    "pswapaxes": pswapaxes,
    "ragged_all_to_all": ragged_all_to_all,
    "ppermute": ppermute,
    "pshuffle": pshuffle,
    "pbroadcast": pbroadcast,
}
