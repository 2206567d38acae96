"""Reading the shards of an array that a user made. No framework is imported that is not in use."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from refshard_backends._jax.shards import is_unreduced
from refshard_backends._protocol.backend import Shard
from refshard_backends._protocol.question import Buffer


@dataclass(frozen=True)
class Reading:
    """The shards that this process can see. Their devices are the framework's own ids or ranks."""

    shape: tuple[int, ...]
    devices: tuple[int, ...]  # all that hold the array, those of other processes too
    shards: Sequence[Shard]
    pending: bool = False  # whether the buffers are terms of a reduction


def _shards(found: Any, shape: Sequence[int]) -> list[Shard]:
    def box(index: Any) -> Any:
        return index and tuple(part.indices(n)[:2] for part, n in zip(index, shape, strict=True))

    return [Shard(device, Buffer.of(data), box(index)) for device, index, data in found]


def without_keys(array: Any) -> Any:
    """An array of JAX's PRNG keys as the words that hold them; anything else as it is."""
    is_key = str(getattr(array, "dtype", "")).startswith("key<")
    return sys.modules["jax"].random.key_data(array) if is_key else array


def _read_jax(array: Any) -> Reading:
    if isinstance(array, sys.modules["jax"].core.Tracer):
        raise TypeError("a traced value has no shards yet; check the result of the function")
    array = without_keys(array)
    pending = is_unreduced(array)
    found = [(s.device.id, None if pending else s.index, s.data) for s in array.addressable_shards]
    devices = tuple(device.id for device in array.sharding.device_set)
    return Reading(array.shape, devices, _shards(found, array.shape), pending)


def _read_tensorflow(tensor: Any) -> Reading:
    from tensorflow.experimental import dtensor

    from refshard_backends._tensorflow.shards import shards_of

    if not dtensor.is_dtensor(tensor):
        raise TypeError("this tf.Tensor is not a DTensor; place it with dtensor.relayout")
    mesh, shape, found = dtensor.fetch_layout(tensor).mesh, tuple(tensor.shape), shards_of(tensor)
    if len(found) == mesh.size:
        return Reading(shape, tuple(device for device, _, _ in found), _shards(found, shape))
    # Every client numbers its devices from 0, so only the mesh's ids tell them apart.
    found = [(at, *each[1:]) for at, each in zip(mesh.local_device_ids(), found, strict=True)]
    return Reading(shape, tuple(mesh.global_device_ids().ravel().tolist()), _shards(found, shape))


def _read_torch(tensor: Any) -> Reading:
    import torch.distributed as dist

    from refshard_backends._torch.plain import as_shard, local_shards

    mesh, placements, shape = tensor.device_mesh, tensor.placements, tuple(tensor.shape)
    for at, each in enumerate(placements):
        later = zip(placements[at + 1 :], mesh.shape[at + 1 :], strict=True)
        ways = math.prod(n for p, n in later if getattr(p, "dim", -1) == getattr(each, "dim", -2))
        if getattr(each, "split_factor", 1) > ways:
            raise ValueError(f"under {placements} a shard is not one box; redistribute it first")
    ranks, found = tuple(mesh.mesh.flatten().tolist()), []
    if mesh.get_coordinate() is not None:
        faked = list(range(dist.get_world_size())) if dist.get_backend() == "fake" else None
        simulated = hasattr(tensor.to_local(), "_local_tensors")
        here = ranks if simulated else [dist.get_rank()]
        found = [each for each in local_shards(tensor, faked) if each[0] in here]
    pending = any(each.is_partial() for each in placements)
    return Reading(shape, ranks, [as_shard(*each) for each in found], pending)


_READERS = (
    ("jax", "Array", _read_jax),
    ("tensorflow", "Tensor", _read_tensorflow),
    ("torch.distributed.tensor", "DTensor", _read_torch),
)


def has_shards(array: object) -> bool:
    """Whether it is of a class that `read_array` reads."""
    return any(isinstance(array, getattr(sys.modules.get(m), name, ())) for m, name, _ in _READERS)


def read_array(array: object) -> Reading:
    for module, name, read in _READERS:
        if isinstance(array, getattr(sys.modules.get(module), name, ())):
            return read(array)
    raise TypeError(
        f"cannot read shards from a {type(array).__name__}; "
        "give a jax.Array, a TensorFlow DTensor or a torch DTensor"
    )
