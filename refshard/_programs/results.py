"""What NumPy's operators and functions return for sharded arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from refshard._core.computed import JaxResult, ShardedResult
from refshard._core.host_view import HostView, acts_as_jax
from refshard._core.limits import Shape
from refshard._core.mesh import Mesh
from refshard._core.placement import device_put
from refshard._core.sharding import NamedSharding
from refshard._ops import OPS
from refshard._per_device.free_axes import free_axes, lying
from refshard._per_device.lockstep import current_seat
from refshard._programs.narrowing import in_jax_dtype, is_weak_call
from refshard._programs.numpy_rules import RULES
from refshard._programs.propagation import common_mesh, result_sharding

inside_jit: ContextVar[bool] = ContextVar("refshard_inside_jit", default=False)


def sharded_among(value: Any) -> Iterator[HostView]:
    if isinstance(value, HostView):
        yield value
    elif type(value) in (list, tuple):
        for each in value:
            yield from sharded_among(each)


def _sharding(
    mesh: Mesh, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], shape: Shape
) -> NamedSharding:
    try:
        use = RULES[name](shape, *args, **kwargs) if name in RULES else None
    except (TypeError, ValueError):  # NumPy took the call, in a spelling that the rule does not
        use = None
    operands, rule = use or (list(sharded_among([*args, *kwargs.values()])), None)
    op = dataclasses.replace(OPS["add"], name=name, shape=lambda *_: shape, explicit=rule)
    strict = inside_jit.get() and not current_seat.get()
    return result_sharding(mesh, op, operands, {}, shape, strict)


def sharded_result(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, out_sharding: Any
) -> Any:
    """What the NumPy function ``name`` computed from ``args``, with its sharding (JIT-3)."""
    if type(result) in (list, tuple) and name != "index":
        return type(result)(sharded_result(name, args, kwargs, x, out_sharding) for x in result)
    if not (type(result) is np.ndarray or isinstance(result, np.number | np.bool_ | np.void)):
        return result
    operands = list(sharded_among([*args, *kwargs.values()]))
    as_jax, strict = any(map(acts_as_jax, operands)), inside_jit.get()
    if as_jax:
        result = in_jax_dtype(result, args, kwargs)
    elif isinstance(result, np.void):
        return result
    array = np.asarray(result).view(JaxResult if as_jax else ShardedResult)
    if as_jax and name == "elementwise" and is_weak_call(args, kwargs):
        array._weak_type = array.dtype.kind != "b"
    if seat := current_seat.get():
        if not (as_jax and free_axes(seat)):  # then a block has no sharding
            return array if as_jax else result
        if out_sharding is None:
            out_sharding = _sharding(seat.run.mesh, name, args, kwargs, result.shape)
        return lying(seat, array, out_sharding)
    if out_sharding is not None:
        return device_put(array, out_sharding)
    mesh = common_mesh(operands, strict)
    if mesh is None or not (strict or as_jax or isinstance(result, np.ndarray)):
        return result
    array._sharding = _sharding(mesh, name, args, kwargs, result.shape)
    return device_put(array) if strict else array
