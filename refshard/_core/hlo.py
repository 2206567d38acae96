"""XLA's tiled form of a sharding, printed as XLA prints it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np

Subgroup = Literal["manual", "unreduced", "replicated"]

# XLA's order of the tile dimensions that follow the array's own.
SUBGROUPS: tuple[Subgroup, ...] = ("manual", "unreduced", "replicated")


def _joined(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def iota_text(grid: Sequence[int], order: Sequence[int]) -> str:
    """``arange(n).reshape(grid).transpose(order)`` in XLA's shortest spelling.

    Size-1 axes are dropped, and axes that stay next to each other are merged.
    """
    kept = [axis for axis, size in enumerate(grid) if size > 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in order if grid[axis] > 1):
        if runs and kept.index(axis) == kept.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    in_grid_order = sorted(runs)
    sizes = [math.prod(grid[axis] for axis in run) for run in in_grid_order]
    transpose = f"T({_joined(map(in_grid_order.index, runs))})" if len(runs) > 1 else ""
    return f"<=[{_joined(sizes or [1])}]{transpose}"


def hlo_text(
    grid: Sequence[int],
    dim_axes: Sequence[Sequence[int]],
    subgroup_axes: Mapping[Subgroup, Sequence[int]],
    positions: Sequence[int] | None = None,
) -> str:
    """The sharding in which every axis of the grid either cuts a dimension or is in a subgroup.

    ``positions`` renumbers the grid's devices, which are otherwise 0, 1, ... in row-major order.
    """

    def size(axes: Sequence[int]) -> int:
        return math.prod(grid[axis] for axis in axes)

    kinds = [kind for kind in SUBGROUPS if size(subgroup_axes.get(kind, ())) > 1]
    if len(kinds) <= 1 and all(size(axes) == 1 for axes in dim_axes):
        return f"{{{kinds[0] if kinds else 'replicated'}}}"

    tile_axes = [*dim_axes, *(subgroup_axes[kind] for kind in kinds)]
    order = [axis for axes in tile_axes for axis in axes]
    if positions is None:
        devices = iota_text(grid, order)
    else:
        order += [axis for axis in range(len(grid)) if axis not in order]
        tiled = np.reshape(positions, grid).transpose(order)
        if "replicated" in kinds:  # XLA sorts the members of each replica group
            tiled = np.sort(tiled.reshape(-1, size(tile_axes[-1])))
        devices = _joined(tiled.ravel().tolist())

    if kinds == ["replicated"]:
        suffix = " last_tile_dim_replicate"
    else:
        suffix = f" last_tile_dims={{{', '.join(kinds)}}}" if kinds else ""
    return f"{{devices=[{_joined(map(size, tile_axes))}]{devices}{suffix}}}"
