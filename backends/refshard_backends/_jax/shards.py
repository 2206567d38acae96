"""Reading a ``jax.Array``. JAX is not imported here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refshard_backends._protocol.backend import Shard
from refshard_backends._protocol.question import Buffer


def is_unreduced(array: Any) -> bool:
    """Whether the buffers of an array are terms of a sum."""
    return bool(getattr(getattr(array.sharding, "spec", None), "unreduced", ()))


def local_shards(array: Any, number_of: Callable[[Any], int]) -> list[Shard]:
    """This process's shards, with what JAX claims of them. ``number_of`` numbers a device."""

    def read(shard: Any) -> Shard:
        device, data = number_of(shard.device), Buffer.of(shard.data)
        memory = shard.data.sharding.memory_kind
        if is_unreduced(array):  # JAX makes no claim about where a term lies
            return Shard(device, data, memory=memory)
        bounds = zip(shard.index, array.shape, strict=True)
        index = tuple(part.indices(extent)[:2] for part, extent in bounds)
        return Shard(device, data, index, shard.replica_id, memory)

    return [read(shard) for shard in array.addressable_shards]
