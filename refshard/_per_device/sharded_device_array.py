"""`ShardedDeviceArray`: an array as pmap saw it, a `ShardingSpec` and a list of buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refshard._core.array import ShardedArray, buffers_of
from refshard._core.device import as_devices
from refshard._core.dtypes import Array, as_array
from refshard._core.errors import ShardingError, listing, wrong_type
from refshard._core.limits import as_sequence
from refshard._core.placement import make_array_from_single_device_arrays
from refshard._core.tree import leaves_by_path, map_with_path, tree_map
from refshard._per_device.sharding_spec import (
    Chunked,
    LegacyIndex,
    NoSharding,
    ShardedAxis,
    ShardingSpec,
    Unstacked,
    spec_to_indices,
)


def _unstacked_dims(spec: ShardingSpec) -> tuple[int, ...]:
    return tuple(dim for dim, entry in enumerate(spec.sharding) if isinstance(entry, Unstacked))


class ShardedDeviceArrayBase:
    """The base class that jaxlib gave `ShardedDeviceArray`, for ``isinstance``."""


class ShardedDeviceArray(ShardedArray, ShardedDeviceArrayBase):
    """A `ShardedArray` that also has pmap's view of itself.

    ``aval`` is the shape, or anything with a ``shape``. There is one buffer for each device, in
    the spec's order, without the Unstacked dimensions. Replicas must be equal. ``indices``
    follow from the spec, so any that are given must be those.
    """

    def __init__(
        self,
        aval: Any,
        sharding_spec: ShardingSpec,
        device_buffers: Sequence[ArrayLike],
        indices: Sequence[LegacyIndex] | None = None,
        weak_type: bool = False,
        *,
        devices: Sequence[Any] | None = None,
    ) -> None:
        if not isinstance(sharding_spec, ShardingSpec):
            raise wrong_type("sharding_spec", "a ShardingSpec", sharding_spec)
        layout = sharding_spec.layout(getattr(aval, "shape", aval))
        unstacked = _unstacked_dims(sharding_spec)
        wanted = tuple(n for dim, n in enumerate(layout.shard_shape) if dim not in unstacked)
        buffers = list(map(as_array, as_sequence(device_buffers, "device_buffers", "arrays")))
        for position, buffer in enumerate(buffers):
            if buffer.shape != wanted:
                raise ShardingError(
                    "ARRAY-2",
                    f"buffer {position} has shape {buffer.shape}, but the blocks of shape "
                    f"{layout.shape} under {sharding_spec} have {wanted}",
                )
        blocks = [buffer.reshape(layout.shard_shape) for buffer in buffers]
        sharding = sharding_spec.to_named_sharding(devices)
        array = make_array_from_single_device_arrays(layout.shape, sharding, blocks)
        self._adopt(array, sharding_spec)
        self._weak_type = bool(weak_type)
        if (
            indices is not None
            and tuple(as_sequence(indices, "indices", "indices")) != self.indices
        ):
            raise ShardingError(
                "ARRAY-2",
                f"{sharding_spec} gives the buffers the indices {listing(self.indices)}, not "
                f"{listing(indices)}; pass spec_to_indices(shape, sharding_spec), or None",
            )

    @staticmethod
    def make(
        aval: Any,
        sharding_spec: ShardingSpec,
        device_buffers: Sequence[ArrayLike],
        indices: Sequence[LegacyIndex] | None = None,
        weak_type: bool = False,
    ) -> ShardedDeviceArray:
        """jaxlib's other spelling of the constructor."""
        return ShardedDeviceArray(aval, sharding_spec, device_buffers, indices, weak_type)

    def _adopt(self, array: ShardedArray, spec: ShardingSpec) -> None:
        super().__init__(array.sharding, array.layout, buffers=buffers_of(array))
        self._sharding_spec = spec

    @property
    def sharding_spec(self) -> ShardingSpec:
        return self._sharding_spec

    @property
    def indices(self) -> tuple[LegacyIndex, ...]:
        """For each buffer, the index that selects it from the whole array."""
        return spec_to_indices(self.shape, self.sharding_spec)

    @property
    def device_buffers(self) -> list[Array]:
        unstacked = _unstacked_dims(self.sharding_spec)
        return [buffer.squeeze(unstacked) for buffer in buffers_of(self)]

    @property
    def one_replica_buffer_indices(self) -> list[int]:
        """The positions of the buffers that make up the array once: the first of each group."""
        return [int(row) for row in np.flatnonzero(self.layout.replica_ids == 0)]


def with_pmap_view(array: ShardedArray) -> ShardedDeviceArray:
    """The same buffers under the same sharding, replicas unchecked."""
    result = object.__new__(ShardedDeviceArray)
    result._adopt(array, ShardingSpec.from_named_sharding(array.sharding, array.ndim))
    return result


def device_put_sharded(shards: Sequence[Any], devices: Sequence[Any]) -> Any:
    """Stacks the shards, arrays or pytrees of them, with ``shards[k]`` on ``devices[k]``."""
    if not isinstance(shards, Sequence):
        raise wrong_type("shards", "a sequence with one entry for each device", shards)
    devices = as_devices(devices)
    if not shards or len(shards) != len(devices):
        raise ShardingError(
            "PMAP-9",
            f"got {len(shards)} shards for {len(devices)} devices; give one for each, at least one",
        )
    leaves = [leaves_by_path(tree_map(as_array, shard)) for shard in shards]
    types = [{path: f"{a.dtype}{list(a.shape)}" for path, a in each.items()} for each in leaves]
    for position, found in enumerate(types):
        if found != types[0]:
            raise ShardingError(
                "PMAP-9",
                f"shard 0 holds {list(types[0].values())} but shard {position} holds "
                f"{list(found.values())}; give all the same structure, shapes and dtypes",
            )

    def stack(path: tuple[Any, ...], _: Any) -> ShardedDeviceArray:
        blocks = [each[path][None] for each in leaves]
        shape = (len(blocks), *blocks[0].shape[1:])
        spec = ShardingSpec(
            [Chunked(shape[:1]), *[NoSharding()] * len(shape[1:])], [ShardedAxis(0)]
        )
        return ShardedDeviceArray(shape, spec, blocks, devices=devices)

    return map_with_path(stack, shards[0])


def device_put_replicated(x: Any, devices: Sequence[Any]) -> Any:
    """Stacks one copy of ``x`` for each device, along a new leading dimension."""
    devices = as_devices(devices)
    return device_put_sharded([x] * len(devices), devices)
