"""NumPy arrays that are computed from sharded ones, and so have a sharding too."""

from __future__ import annotations

import copy
from typing import Any, Self

import numpy as np

from refshard._core.array import ShardedArray
from refshard._core.context import get_abstract_mesh, get_mesh
from refshard._core.device import Device
from refshard._core.host_view import HostView, as_jax_prints
from refshard._core.placement import device_put
from refshard._core.sharding import NamedSharding, SingleDeviceSharding, concrete_mesh, whole_on

# What a result has in common with the `ShardedArray` that it would be.
_OF_PLACED = frozenset(
    {
        *("addressable_data", "addressable_shards", "aval", "devices", "global_shards"),
        *("is_deleted", "is_fully_addressable", "is_fully_replicated", "layout"),
        *("committed", "copy_to_host_async", "is_ready", "on_device_size_in_bytes", "weak_type"),
    }
)


class ShardedResult(HostView, np.ndarray[Any, Any]):
    """A result outside `jit`: a NumPy array in every way, which also has a sharding.

    Its shards are cut from its value whenever they are asked for.
    """

    __hash__ = None  # type: ignore[assignment, misc]
    sort = np.ndarray.sort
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
    """A result outside `jit`, or a block, that `acts_as_jax`."""

    _acts_as_jax = True
    sort = HostView.sort

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _makes_anew
    __ipow__ = __imatmul__ = __iand__ = __ior__ = __ixor__ = _makes_anew
    __ilshift__ = __irshift__ = _makes_anew

    @property
    def device(self) -> Any:
        return device_put(self).device

    def to_device(self, device: Any, /, *, stream: Any = None) -> Any:
        return device_put(self, device)

    def __repr__(self) -> str:
        return as_jax_prints(self)


def as_jax_array(value: Any) -> Any:
    """The same data under the same sharding, as an array that `acts_as_jax`.

    An array that has no sharding lies whole on the current mesh, unless it is a block.
    """
    if isinstance(value, ShardedArray):
        value = copy.copy(value)
        value._acts_as_jax = True
        return value
    made = np.asarray(value).view(JaxResult)
    if isinstance(value, ShardedResult):
        made._sharding, made._weak_type = value.sharding, value._weak_type
    elif not (get_mesh().empty or get_abstract_mesh().manual_axes):
        made._sharding = whole_on(get_mesh())
    return made
