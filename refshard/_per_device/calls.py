"""Collectives for code that runs under `shard_map` or `pmap`, with JAX's names and arguments.

``axis_name`` is an axis or a tuple of axes, the first one major. ``x`` is an array or a pytree of
arrays. ``axis_index_groups`` splits the devices along the axes into groups that work apart, each
in the order in which it is listed. Every result is the calling device's own, to change freely.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refshard._core.dtypes import Array, as_array
from refshard._core.errors import ShardingError, listing, wrong_type
from refshard._core.host_view import acts_as_jax
from refshard._core.layout import mixed_radix
from refshard._core.limits import as_integers
from refshard._core.mesh import AxisName
from refshard._core.tree import Path, map_with_path, tree_map
from refshard._per_device.collectives import (
    KERNELS,
    CollectiveCall,
    axis_numbers,
    reduce_dimensions,
)
from refshard._per_device.free_axes import lying
from refshard._per_device.loans import handed_over, shared_by
from refshard._per_device.lockstep import (
    Blocks,
    Request,
    Seat,
    caller_line,
    current_seat,
    own_block,
    own_blocks,
)
from refshard._per_device.weak import is_python_number, is_weak, weak

_Axes = AxisName | Sequence[AxisName]
_Groups = Iterable[Iterable[int]] | None


def _seat(name: str) -> Seat:
    if (seat := current_seat.get()) is None:
        raise ShardingError(
            "COLL-2", f"{name} was called outside per-device code; call it under shard_map or pmap"
        )
    return seat


def _axes(axis_name: _Axes) -> tuple[AxisName, ...]:
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    try:
        hash(axes)
    except TypeError:
        raise wrong_type("axis_name", "an axis name or a tuple of them", axis_name) from None
    return axes


def _integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise wrong_type(what, "an integer", value) from None


def _table(rows: Any) -> list[list[int]]:
    try:
        return [[operator.index(index) for index in row] for row in rows]
    except TypeError:
        raise wrong_type("perm or axis_index_groups", "lists of integers", rows) from None


def _exchange(name: str, x: Any, axis_name: _Axes, groups: _Groups, **options: Any) -> Blocks:
    seat = _seat(name)
    listed = None if groups is None else seat.run.once(_table, groups)
    collective = CollectiveCall(name, _axes(axis_name), listed, options)
    axis_numbers(seat.run.grid, collective.axes)
    return seat.exchange(Request(collective, own_blocks(x), caller_line()))


def _own(result: Array, operand: Any) -> Any:
    """The result as the device's own, of the same kind as the operand."""
    if is_weak(operand) and not result.ndim:
        return weak(result)
    own = handed_over(result, acts_as_jax(operand))
    if acts_as_jax(operand) and "_sharding" in vars(operand) and own.ndim == operand.ndim:
        return lying(_seat("a collective"), own, operand.sharding)
    return own


def _copy(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray):
        return leaf
    if (shared := shared_by(leaf)) is not None:
        return leaf if acts_as_jax(leaf) else handed_over(shared, False)
    return weak(leaf) if is_weak(leaf) else leaf.copy()


def _each_leaf(name: str, x: Any, axis_name: _Axes, groups: _Groups = None, **options: Any) -> Any:
    if name in ("all_gather", "psum_scatter") and not _axes(axis_name):
        return tree_map(_copy, x)  # as in JAX, not even a dimension is added or dropped
    results = _exchange(name, x, axis_name, groups, **options)
    return map_with_path(lambda path, leaf: _own(results[path][0], leaf), x)


def _reduce(name: str, x: Any, axis_name: _Axes, groups: _Groups) -> Any:
    axes, seat = _axes(axis_name), current_seat.get()
    manual = dict(seat.run.grid) if seat else {}
    if dims := [axis for axis in axes if type(axis) is int and axis not in manual]:
        if name == "pmean" or groups is not None:
            raise ShardingError(
                "COLL-25",
                f"{listing(dims)} is a dimension, not an axis, which neither pmean nor "
                "axis_index_groups can take; reduce over it with NumPy",
            )
        x = tree_map(lambda leaf: reduce_dimensions(name, own_block(leaf), dims), x)
        axes = tuple(axis for axis in axes if axis not in dims)
    if axes:
        results = _exchange(name, x, axes, groups)
    elif name == "pmean":  # of one block, which makes integers floats
        results = {path: list(KERNELS[name](block)) for path, block in own_blocks(x).items()}
    else:
        return tree_map(_copy, x)

    def own(path: Path, leaf: Any) -> Any:
        # A Python number stays one, so that `x / psum(1, "i")` keeps the dtype of x, as in JAX.
        result = results[path][0]
        return result.item() if is_python_number(leaf) else _own(result, leaf)

    return map_with_path(own, x)


def psum(x: Any, axis_name: _Axes, *, axis_index_groups: _Groups = None) -> Any:
    """The sum over the group. Integers wrap, and bool is counted in int32.

    Here and in `pmax` and `pmin`, an integer among the axes is a dimension of ``x`` to reduce.
    """
    return _reduce("psum", x, axis_name, axis_index_groups)


def pmean(x: Any, axis_name: _Axes, *, axis_index_groups: _Groups = None) -> Any:
    """`psum` divided by the size of the group. Integers give floats."""
    return _reduce("pmean", x, axis_name, axis_index_groups)


def pmax(x: Any, axis_name: _Axes, *, axis_index_groups: _Groups = None) -> Any:
    """The maximum over the group; NaN if any member has NaN."""
    return _reduce("pmax", x, axis_name, axis_index_groups)


def pmin(x: Any, axis_name: _Axes, *, axis_index_groups: _Groups = None) -> Any:
    """The minimum over the group; NaN if any member has NaN."""
    return _reduce("pmin", x, axis_name, axis_index_groups)


def _check_choice(to: str, choices: Sequence[str]) -> None:
    if to not in choices:
        raise ShardingError("USE-1", f"to is one of {listing(choices)}, not {to!r}")


def all_gather(
    x: Any,
    axis_name: _Axes,
    *,
    axis_index_groups: _Groups = None,
    axis: int = 0,
    tiled: bool = False,
    to: str = "varying",
) -> Any:
    """The group's blocks, stacked at ``axis``, or concatenated along it if ``tiled``.

    ``to`` is the result's type in JAX, and changes no value.
    """
    _check_choice(to, ("varying", "invarying", "reduced"))
    options = {"axis": _integer(axis, "axis"), "tiled": bool(tiled)}
    return _each_leaf("all_gather", x, axis_name, axis_index_groups, **options)


def psum_scatter(
    x: Any,
    axis_name: _Axes,
    *,
    scatter_dimension: int = 0,
    axis_index_groups: _Groups = None,
    tiled: bool = False,
) -> Any:
    """Member k's part of the sum: index k of ``scatter_dimension``, or tile k if ``tiled``."""
    dimension = _integer(scatter_dimension, "scatter_dimension")
    options = {"scatter_dimension": dimension, "tiled": bool(tiled)}
    return _each_leaf("psum_scatter", x, axis_name, axis_index_groups, **options)


def all_to_all(
    x: Any,
    axis_name: _Axes,
    split_axis: int,
    concat_axis: int,
    *,
    axis_index_groups: _Groups = None,
    tiled: bool = False,
) -> Any:
    """Sends part k of ``split_axis`` to member k, and joins what arrives at ``concat_axis``."""
    options = {
        "split_axis": _integer(split_axis, "split_axis"),
        "concat_axis": _integer(concat_axis, "concat_axis"),
        "tiled": bool(tiled),
    }
    return _each_leaf("all_to_all", x, axis_name, axis_index_groups, **options)


def pswapaxes(x: Any, axis_name: _Axes, axis: int, *, axis_index_groups: _Groups = None) -> Any:
    """Swaps dimension ``axis`` with the device axis: `all_to_all` from it and to it."""
    return _each_leaf("pswapaxes", x, axis_name, axis_index_groups, axis=_integer(axis, "axis"))


def ragged_all_to_all(
    operand: ArrayLike,
    output: ArrayLike,
    input_offsets: ArrayLike,
    send_sizes: ArrayLike,
    output_offsets: ArrayLike,
    recv_sizes: ArrayLike,
    *,
    axis_name: _Axes,
    axis_index_groups: _Groups = None,
) -> Array:
    """``output`` with slices of the members' operands written into it.

    The four vectors hold equally many entries for each member, in member order. Entry i sends
    ``send_sizes[i]`` rows from ``input_offsets[i]``, to row ``output_offsets[i]`` of its receiver.
    """
    given = operand, output, input_offsets, send_sizes, output_offsets, recv_sizes
    operands = tuple(map(as_array, given))
    results = _exchange("ragged_all_to_all", operands, axis_name, axis_index_groups)
    return handed_over(results[()][0], acts_as_jax(output))


def ppermute(x: Any, axis_name: _Axes, perm: Iterable[Iterable[int]]) -> Any:
    """Sends blocks along (source, destination) pairs. A device that is sent nothing gets zeros."""
    return _each_leaf("ppermute", x, axis_name, perm=_seat("ppermute").run.once(_table, perm))


def pshuffle(x: Any, axis_name: _Axes, perm: Iterable[int]) -> Any:
    """Gives member k the block of member ``perm[k]``."""
    sources = _seat("pshuffle").run.once(lambda given: as_integers(given, "perm"), perm)
    return _each_leaf("pshuffle", x, axis_name, perm=sources)


def pbroadcast(x: Any, axis_name: _Axes, source: int) -> Any:
    """Gives every member the block of member ``source``."""
    return _each_leaf("pbroadcast", x, axis_name, source=_integer(source, "source"))


def pcast(x: Any, axis_name: _Axes, *, to: str) -> Any:
    """A copy of ``x``. In JAX it changes how the type varies, and the model has no types."""
    _check_choice(to, ("varying", "unreduced", "reduced"))
    axis_numbers(_seat("pcast").run.grid, _axes(axis_name))
    return tree_map(_copy, x)


def pvary(x: Any, axis_name: _Axes) -> Any:
    """The older spelling of ``pcast(x, axis_name, to="varying")``."""
    axis_numbers(_seat("pvary").run.grid, _axes(axis_name))
    return tree_map(_copy, x)


def axis_index(axis_name: _Axes) -> np.int32:
    """This device's index along the axes."""
    seat = _seat("axis_index")
    grid, coordinates = seat.run.grid, seat.coordinates
    along = axis_numbers(grid, _axes(axis_name))
    return np.int32(mixed_radix([coordinates[n] for n in along], [grid[n][1] for n in along]))


def axis_size(axis_name: _Axes) -> int:
    """How many devices lie along the axes."""
    grid = _seat("axis_size").run.grid
    return math.prod(grid[number][1] for number in axis_numbers(grid, _axes(axis_name)))
