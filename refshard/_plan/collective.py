"""Recognising a reshard as one collective."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from refshard._core.device import Ints
from refshard._core.errors import counted, plural
from refshard._core.frozen import read_only
from refshard._core.layout import mixed_radix
from refshard._plan.tiling import Tiling, rows_by_key

Kind = Literal["all_gather", "all_to_all", "all_reduce", "reduce_scatter", "collective_permute"]


@dataclass(frozen=True, eq=False)
class Collective:
    """One collective that is the whole of a reshard.

    Each row of ``groups`` lists a group's device ids in the collective's order; for
    ``collective_permute`` it is a sender and its receiver. Blocks are cut along ``split_dims``
    and joined along ``concat_dims``, with the pieces in row-major order.
    """

    kind: Kind
    groups: Ints
    split_dims: tuple[int, ...] = ()
    concat_dims: tuple[int, ...] = ()

    def __str__(self) -> str:
        count, size = self.groups.shape
        if self.kind == "collective_permute":
            moved = np.count_nonzero(self.groups[:, 0] != self.groups[:, 1])
            return f"collective_permute of {moved:,} of {count:,} blocks"
        parts = [f"{self.kind} in {counted(count, 'group')} of {size:,}"]
        for verb, dims in (("splitting", self.split_dims), ("joining", self.concat_dims)):
            if dims:
                parts.append(f"{verb} {plural(len(dims), 'dimension')} {', '.join(map(str, dims))}")
        return ", ".join(parts)


def _stayers(mine: Ints, theirs: Ints) -> NDArray[np.bool_]:
    """Which devices of each row of ``mine`` are also in that row of ``theirs``."""
    order = np.argsort(theirs, axis=None)
    found = order[np.searchsorted(theirs.ravel(), mine, sorter=order) % theirs.size]
    same_row = found // theirs.shape[1] == np.arange(len(mine))[:, None]
    return np.asarray(same_row & (theirs.ravel()[found] == mine))


def find_permute(holders: Ints, wanters: Ints) -> Collective | None:
    """Pairs the devices that hold each block with those that want it, one block a row.

    A device that wants its own block is paired with itself.
    """
    if holders.shape != wanters.shape:
        return None
    receivers = holders.copy()
    receivers[~_stayers(holders, wanters)] = wanters[~_stayers(wanters, holders)]
    pairs = np.column_stack([holders.ravel(), receivers.ravel()])
    return Collective("collective_permute", read_only(pairs[np.argsort(pairs[:, 0])]))


def _within(tiling: Tiling, cells: list[Ints]) -> tuple[list[int], list[Ints], Ints] | None:
    """How many ways each cell is cut, each row's cell, and the number of its tile in that cell."""
    ways = [size // (len(edges) - 1) for size, edges in zip(tiling.grid, cells, strict=True)]
    coarse = [edges[::step] for edges, step in zip(tiling.edges, ways, strict=True)]
    if not all(map(np.array_equal, coarse, cells)):
        return None
    parts = list(map(np.divmod, tiling.coordinates, ways))
    within = mixed_radix([rest for _, rest in parts], ways)
    zeros = np.zeros(tiling.holders.size, np.int64)
    return ways, [cell for cell, _ in parts], zeros + within


def find_grouped(
    source: Tiling, target: Tiling, ids: Ints, source_rows: Ints, terms: Ints, pools: Ints
) -> Collective | None:
    """The collective within groups, for two tilings over the same devices.

    The arrays have an entry for each row of the target: its device, its row and term in the
    source, and its pool of terms, in which all the terms that it needs lie.
    """
    # A cell is a tile of the coarser tiling in each dimension. No data leaves its cell.
    cells = [min(pair, key=len) for pair in zip(source.edges, target.edges, strict=True)]
    before, after = _within(source, cells), _within(target, cells)
    if before is None or after is None:
        return None
    (joins, cell_before, held), (splits, cell, wanted) = before, after
    if any((old[source_rows] != new).any() for old, new in zip(cell_before, cell, strict=True)):
        return None

    num_pools = int(pools.max()) + 1
    joined, split, reduced = math.prod(joins), math.prod(splits), len(source.holders) // num_pools
    size = joined * reduced
    if min(joined, reduced) > 1 or split not in (1, size):
        return None
    if joined > 1:
        kind: Kind = "all_gather" if split == 1 else "all_to_all"
        member = held[source_rows]
        if split > 1 and (member != wanted).any():
            return None
    elif split > 1:
        kind, member = "reduce_scatter", wanted
    else:
        term_pools = np.zeros(len(source.holders), np.int64)
        term_pools[terms] = pools
        kind, member = "all_reduce", np.argsort(np.argsort(term_pools, kind="stable"))[terms] % size

    sizes = [num_pools, *(len(edges) - 1 for edges in cells), size]
    table = rows_by_key(mixed_radix([pools, *cell, member], sizes), math.prod(sizes))
    if table is None:
        return None
    groups = table.reshape(-1, size, table.shape[1]).swapaxes(1, 2).reshape(-1, size)
    if reduced > 1 and not np.diff(np.sort(terms[groups])).all():
        return None
    return Collective(
        kind,
        read_only(ids[groups[np.argsort(groups.min(axis=1))]]),
        tuple(dim for dim, ways in enumerate(splits) if ways > 1),
        tuple(dim for dim, ways in enumerate(joins) if ways > 1),
    )
