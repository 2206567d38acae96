"""What NumPy's operators and functions return for sharded arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self

import numpy as np

from refshard._core.device import Device
from refshard._core.host_view import HostView
from refshard._core.limits import Shape
from refshard._core.mesh import Mesh
from refshard._core.placement import device_put
from refshard._core.sharding import NamedSharding, SingleDeviceSharding, concrete_mesh
from refshard._ops import OPS
from refshard._per_device.lockstep import current_seat
from refshard._programs.narrowing import is_narrow_call, narrowed
from refshard._programs.numpy_rules import RULES
from refshard._programs.propagation import common_mesh, result_sharding, whole_on

inside_jit: ContextVar[bool] = ContextVar("refshard_inside_jit", default=False)

# What a result has in common with the `ShardedArray` that it would be.
_OF_PLACED = frozenset(
    {
        *("addressable_data", "addressable_shards", "aval", "devices", "global_shards"),
        *("is_deleted", "is_fully_addressable", "is_fully_replicated", "layout"),
        *("copy_to_host_async", "weak_type"),
    }
)


class ShardedResult(HostView, np.ndarray[Any, Any]):
    """A result outside `jit`: a NumPy array in every way, which also has a sharding.

    Its shards are cut from its value whenever they are asked for.
    """

    __hash__ = None  # type: ignore[assignment, misc]
    _sharding: NamedSharding

    def __array_finalize__(self, source: Any) -> None:
        # What NumPy derives from a result without asking, as by `view`, lies whole on its mesh.
        if isinstance(source, ShardedResult):
            self._sharding = whole_on(concrete_mesh(source.sharding))

    @property
    def sharding(self) -> NamedSharding:
        return self.__dict__.get("_sharding") or SingleDeviceSharding(Device(0))

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_PLACED:
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        return getattr(device_put(self, self.sharding), name)

    def block_until_ready(self) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __str__(self) -> str:
        return str(np.asarray(self))


def _makes_anew(self: Any, other: Any) -> Any:
    return NotImplemented  # so Python takes `x += y` for `x = x + y`


class JaxResult(ShardedResult):
    """What `refshard.numpy` returns, and whatever is computed from that.

    As in JAX, ``x += y`` changes no array, arithmetic stays within 32 bits, and outside per-device
    code a scalar is an array too.
    """

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _makes_anew
    __ipow__ = __imatmul__ = __iand__ = __ior__ = __ixor__ = _makes_anew
    __ilshift__ = __irshift__ = _makes_anew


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
    return result_sharding(mesh, op, operands, {}, shape, strict=inside_jit.get())


def sharded_result(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, out_sharding: Any
) -> Any:
    """What the NumPy function ``name`` computed from ``args``, with its sharding (JIT-3)."""
    if type(result) in (list, tuple) and name != "index":
        return type(result)(sharded_result(name, args, kwargs, x, out_sharding) for x in result)
    is_array = type(result) is np.ndarray or isinstance(result, np.number | np.bool_)
    if not is_array:
        return result
    operands = list(sharded_among([*args, *kwargs.values()]))
    as_in_jax = any(isinstance(each, JaxResult) for each in operands)
    if as_in_jax and is_narrow_call(args, kwargs):
        result = narrowed(result)
    if current_seat.get():  # a block has no sharding
        return result.view(JaxResult) if as_in_jax and type(result) is np.ndarray else result
    if out_sharding is not None:
        return device_put(result, out_sharding)
    strict = inside_jit.get()
    mesh = common_mesh(operands, strict)
    if mesh is None or not (strict or as_in_jax or isinstance(result, np.ndarray)):
        return result
    sharding = _sharding(mesh, name, args, kwargs, result.shape)
    if strict:
        return device_put(result, sharding)
    result = np.asarray(result).view(JaxResult if as_in_jax else ShardedResult)
    result._sharding = sharding
    return result
