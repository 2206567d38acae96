"""Collectives, as pure functions.

A kernel takes the blocks of one group, stacked in group order along a new leading dimension, and
returns the members' results stacked likewise. `apply` runs it once for each group.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refshard._device import Ints
from refshard._dtypes import Array, kind_of, widened
from refshard._errors import ShardingError, listing
from refshard._mesh import AxisName
from refshard._reduction import Reduction, combine

Grid = tuple[tuple[AxisName, int], ...]
"""The axes along which code runs per device, with their sizes. Its points count row-major."""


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
    """Each point's result, given each point's block of every operand. Results may share memory."""
    kernel = KERNELS[collective.name]
    results: dict[int, Array] = {}
    for group in groups_of(grid, collective):
        stacks = (np.array([blocks[point] for point in group]) for blocks in operands)
        stacked = kernel(*stacks, **collective.options)
        results.update((point, stacked[member, ...]) for member, point in enumerate(group))
    return [results[point] for point in range(len(results))]


# Kernels


def _to_all(result: Array, blocks: Array) -> Array:
    return np.broadcast_to(result, (len(blocks), *result.shape))


def _reduced(blocks: Array, reduction: Reduction, name: str, kinds: str) -> Array:
    if kind_of(blocks.dtype) not in kinds:
        raise ShardingError(
            "COLL-20", f"{name} is not defined for {blocks.dtype}; cast to an integer or float type"
        )
    if reduction == "sum" and blocks.dtype == np.bool_:
        blocks = blocks.astype(np.int32)
    return combine(blocks, reduction)


def psum(blocks: Array) -> Array:
    return _to_all(_reduced(blocks, "sum", "psum", "biufc"), blocks)


def pmean(blocks: Array) -> Array:
    total = _reduced(blocks, "sum", "pmean", "biufc")
    if kind_of(total.dtype) in "iu":
        total = total.astype(np.float64 if total.dtype.itemsize == 8 else np.float32)
    with np.errstate(all="ignore"):
        return _to_all(np.asarray(widened(total) / len(blocks)).astype(total.dtype), blocks)


def pmax(blocks: Array) -> Array:
    return _to_all(_reduced(blocks, "max", "pmax", "biuf"), blocks)


def pmin(blocks: Array) -> Array:
    return _to_all(_reduced(blocks, "min", "pmin", "biuf"), blocks)


def _dimension(dim: int, rank: int, what: str) -> int:
    if not -rank <= dim < rank:
        valid = f"use {-rank} to {rank - 1}" if rank else "a scalar has no dimension"
        raise ShardingError("COLL-18", f"{what}={dim} is out of range; {valid}")
    return dim % rank


def _joined(parts: Array, at: int, dim: int, tiled: bool) -> Array:
    """Stacks or concatenates, at dimension ``dim``, the parts numbered by dimension ``at``."""
    stacked = np.moveaxis(parts, at, dim)
    if not tiled:
        return stacked
    shape = stacked.shape
    return stacked.reshape(*shape[:dim], shape[dim] * shape[dim + 1], *shape[dim + 2 :])


def _parts(array: Array, dim: int, count: int, tiled: bool, what: str) -> Array:
    """Cuts dimension ``dim`` into ``count`` parts, numbered by a new leading dimension."""
    shape, extent = array.shape, array.shape[dim]
    if tiled and extent % count == 0:
        array = array.reshape(*shape[:dim], count, extent // count, *shape[dim + 1 :])
    elif tiled or extent != count:
        wanted = "a multiple of that" if tiled else "that size, or a multiple with tiled=True"
        raise ShardingError(
            "COLL-18",
            f"{what} has extent {extent}, but the group has {count} devices; use {wanted}",
        )
    return np.moveaxis(array, dim, 0)


def all_gather(blocks: Array, axis: int = 0, tiled: bool = False) -> Array:
    dim = _dimension(axis, blocks.ndim - tiled, "axis")
    return _to_all(_joined(blocks, 0, dim, tiled), blocks)


def psum_scatter(blocks: Array, scatter_dimension: int = 0, tiled: bool = False) -> Array:
    dim = _dimension(scatter_dimension, blocks.ndim - 1, "scatter_dimension")
    total = _reduced(blocks, "sum", "psum_scatter", "iufc")
    return _parts(total, dim, len(blocks), tiled, f"scatter_dimension {dim}")


def all_to_all(blocks: Array, split_axis: int, concat_axis: int, tiled: bool = False) -> Array:
    split = _dimension(split_axis, blocks.ndim - 1, "split_axis")
    concat = _dimension(concat_axis, blocks.ndim - 1, "concat_axis")
    by_receiver = _parts(blocks, split + 1, len(blocks), tiled, f"split_axis {split}")
    return _joined(by_receiver, 1, concat + 1, tiled)


def pswapaxes(blocks: Array, axis: int) -> Array:
    return all_to_all(blocks, axis, axis)


def _check_members(indices: Sequence[int], count: int, what: str) -> None:
    if outside := [index for index in indices if not 0 <= index < count]:
        raise ShardingError(
            "COLL-21", f"{what} names {listing(outside)}, but the indices run from 0 to {count - 1}"
        )


def ppermute(blocks: Array, perm: Sequence[Sequence[int]]) -> Array:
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
    results = np.zeros_like(blocks)
    results[destinations] = blocks[sources]
    return results


def pshuffle(blocks: Array, perm: Sequence[int]) -> Array:
    if sorted(perm) != list(range(len(perm))):
        raise ShardingError(
            "COLL-15", f"perm [{listing(perm)}] must be a permutation of 0 to {len(perm) - 1}"
        )
    return ppermute(blocks, [(source, destination) for destination, source in enumerate(perm)])


def pbroadcast(blocks: Array, source: int) -> Array:
    _check_members([source], len(blocks), "source")
    return _to_all(blocks[source, ...], blocks)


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


def ragged_all_to_all(operand: Array, output: Array, *tables: Array) -> Array:
    """``tables`` are input_offsets, send_sizes, output_offsets and recv_sizes."""
    _check_ragged_types(operand, output, tables)
    reads, sizes, writes, expected = (table.tolist() for table in tables)
    per_peer = len(sizes[0]) // len(operand)
    results, written = output.copy(), np.zeros(output.shape[:2], bool)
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
        results[receiver, write : write + size] = operand[sender, read : read + size]
        written[receiver, write : write + size] = True
    return results


REDUCTIONS = ("psum", "pmean", "pmax", "pmin")

KERNELS: dict[str, Callable[..., Array]] = {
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
