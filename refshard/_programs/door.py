"""The one way from a function of ``lax`` to the table of ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refshard._core.array import ShardedArray
from refshard._core.aval import typeof
from refshard._core.computed import as_jax_array
from refshard._core.dtypes import Array, as_array, kind_of
from refshard._core.host_view import plain
from refshard._core.limits import as_integers
from refshard._core.placement import device_put
from refshard._ops import OPS, Op
from refshard._ops.apply import plain_params
from refshard._ops.op import require
from refshard._per_device.free_axes import free_axes, lying
from refshard._per_device.lockstep import current_seat
from refshard._per_device.weak import is_weak
from refshard._programs.narrowing import is_narrow_call, narrowed
from refshard._programs.propagation import common_mesh, result_sharding


def _arrays(op: Op, operands: Sequence[Any]) -> list[Array]:
    """As in JAX, a Python number takes the dtype of the other data, if that is of its kind."""
    arrays = list(map(as_array, operands))
    positions = op.data_positions(len(operands))
    typed = [arrays[k].dtype for k in positions if not is_weak(operands[k])]
    for k in positions:
        if typed and is_weak(operands[k]):
            arrays[k] = number_beside(arrays[k], typed[0])
    return arrays


def number_beside(number: Array, dtype: np.dtype[Any]) -> Array:
    """A weak number in ``dtype``, if that holds numbers of its kind."""
    holds = kind_of(dtype) in {"i": "iufc", "f": "fc", "c": "c"}.get(number.dtype.kind, "")
    return number.astype(dtype) if holds else number


def call(name: str, /, *operands: Any, out_sharding: Any = None, **params: Any) -> Any:
    """An op's result, or a tuple of several: sharded if an operand is, or ``out_sharding`` says."""
    op = OPS[name]
    given = plain_params({key: plain(value) for key, value in params.items()})
    results: Any = op.apply(_arrays(op, operands), given)
    if all(map(is_weak, operands)) and is_narrow_call((), given):
        results = map(narrowed, results)
    results = tuple(map(as_jax_array, results))
    if not (seat := current_seat.get()):
        mesh = common_mesh(operands)
        if out_sharding is None and mesh is not None:
            out_sharding = result_sharding(mesh, op, operands, given, results[0].shape, True)
        if out_sharding is not None:
            results = device_put(results, out_sharding)
    elif free_axes(seat):
        target = result_sharding(seat.run.mesh, op, operands, given, results[0].shape, False)
        target = target if out_sharding is None else out_sharding
        results = tuple(lying(seat, each, target) for each in results)
    return results[0] if len(results) == 1 else results


def lying_as(result: Any, value: Any) -> Any:
    """``value`` in the place of an op's result."""
    value = as_jax_array(value)
    return device_put(value, result.sharding) if isinstance(result, ShardedArray) else value


def dtype_of(operand: Any) -> np.dtype[Any]:
    return typeof(operand).dtype


def dimension_of(axis: int, rank: int) -> int:
    """An axis that may count from the end, as the table takes it."""
    (number,) = as_integers([axis], "axis")
    require(-rank <= number < rank, f"an array of rank {rank} has no axis {number}")
    return number % rank
