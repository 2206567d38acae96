"""`vmap`: a loop over a dimension, with the results stacked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import numpy as np

from refshard._core.dtypes import all_same_bits, as_array, shape_of
from refshard._core.errors import ShardingError, listing, wrong_type
from refshard._core.limits import as_integers
from refshard._core.mesh import Mesh
from refshard._core.placement import device_put
from refshard._core.sharding import NamedSharding
from refshard._core.spec import PartitionSpec, entry_axes, flatten_spec
from refshard._core.tree import Path, leaves_by_path, path_text, tree_map, with_settings
from refshard._core.tree_structure import tree_map as map_together
from refshard._per_device.free_axes import lying
from refshard._per_device.lockstep import current_seat
from refshard._per_device.pmap import pmap
from refshard._programs.control import own_copy
from refshard._programs.door import dimension_of
from refshard._programs.numpy_functions import as_in_jax
from refshard._programs.propagation import common_mesh

_stack, _moveaxis = as_in_jax(np.stack), as_in_jax(np.moveaxis)


class _Rows:
    """A mapped leaf, with its mapped dimension first."""

    def __init__(self, leaf: Any, axis: int) -> None:
        self.array = _moveaxis(leaf, dimension_of(axis, len(shape_of(leaf))), 0)


def _size(rows: list[_Rows], axis_size: int | None) -> int:
    sizes = {len(each.array) for each in rows}
    sizes.update(() if axis_size is None else as_integers([axis_size], "axis_size"))
    if len(sizes) != 1 or min(sizes) < 1:
        raise ShardingError(
            "JIT-5",
            "vmap needs one size above 0, from the mapped dimensions or from axis_size, "
            f"but got [{listing(sorted(sizes))}]",
        )
    return sizes.pop()


def _cut_first(stacked: Any, entry: Any, mesh: Mesh | None) -> Any:
    """With its first dimension along the axes of ``entry``, unless they cut another."""
    spec = stacked.sharding.spec
    if not set(entry_axes(entry)) & set(flatten_spec(spec)):
        spec = PartitionSpec(entry, *spec[1:])
    if seat := current_seat.get():
        return lying(seat, stacked, spec)
    mesh = stacked.sharding.mesh if stacked.sharding.mesh.axis_names else mesh
    if mesh is None or not mesh.axis_names:
        return stacked
    return device_put(stacked, NamedSharding(mesh, spec))


def _turns(turn: Callable[[int], Any], size: int, axis_name: Hashable | None) -> list[Any]:
    """Each turn's result. Turns that call collectives over ``axis_name`` run as a `pmap`."""
    if axis_name is None or not current_seat.get():
        try:  # first as a plain loop, in which results keep their shardings
            return list(map(turn, range(size)))
        except ShardingError as error:
            if axis_name is None or error.rule != "COLL-2":
                raise
    results: list[Any] = [None] * size
    pmap(lambda k: results.__setitem__(k, turn(int(k))), axis_name)(np.arange(size))
    return results


def vmap(
    fun: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Any = None,
) -> Callable[..., Any]:
    """Calls ``fun`` for each index of a dimension, and stacks the results.

    ``in_axes`` and ``out_axes`` are as in `pmap`. Collectives can name ``axis_name``. The results'
    new dimension lies along ``spmd_axis_name``, or else as the first split mapped dimension does.
    """
    if not callable(fun):
        raise wrong_type("vmap's first argument", "a function", fun)

    def marked(_: Path, leaf: Any, axis: int | None) -> Any:
        return leaf if axis is None else _Rows(leaf, axis)

    @functools.wraps(fun, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        inputs = (
            with_settings(marked, args, in_axes, "in_axes"),
            with_settings(marked, kwargs, 0, "in_axes"),
        )
        rows = [leaf for leaf in leaves_by_path(inputs).values() if isinstance(leaf, _Rows)]
        size = _size(rows, axis_size)
        mesh = common_mesh([each.array for each in rows], strict=False)
        firsts = (entry for each in rows for entry in each.array.sharding.spec[:1] if entry)
        (entry,) = PartitionSpec(next(firsts, None) if spmd_axis_name is None else spmd_axis_name)

        def turn(k: int) -> Any:
            given, named = tree_map(lambda x: x.array[k] if isinstance(x, _Rows) else x, inputs)
            return own_copy(fun(*given, **named))

        def joined(path: Path, first: Any, axis: int | None) -> Any:
            if axis is not None:
                stacked = _cut_first(_stack(columns[path].turns), entry, mesh)
                return _moveaxis(stacked, 0, dimension_of(axis, stacked.ndim))
            if not all(all_same_bits(as_array(first), as_array(x)) for x in columns[path].turns):
                raise ShardingError(
                    "JIT-5", f"output{path_text(path)} varies, so out_axes must give it an axis"
                )
            return first

        turns = _turns(turn, size, axis_name)
        columns = leaves_by_path(map_together(lambda *each: SimpleNamespace(turns=each), *turns))
        return with_settings(joined, turns[0], out_axes, "out_axes")

    return mapped
