"""What a run gave, as the judge takes it; and which of DTensor's exceptions are refusals."""

from __future__ import annotations

import re
import traceback
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

from refshard_backends._protocol.backend import Shard
from refshard_backends._protocol.question import Mesh, Sharding
from refshard_backends._protocol.subject import Held
from refshard_backends._torch.check.portable import settled
from refshard_backends._torch.plain import as_shard, local_shards

_REFUSAL = re.compile(
    r"sharding strategy|Sharding propagation failed|mixed torch\.Tensor and DTensor|unsupported"
    r"|not (yet |currently )?(support|implement)|only support|n't support|Invalid scalar type"
    r"|No working C\+\+ compiler",
    re.IGNORECASE,
)


def is_refusal(error: BaseException) -> bool:
    """Whether DTensor declined on purpose, and did not go on to break something."""
    if isinstance(error, NotImplementedError) or _REFUSAL.search(str(error)):
        return True
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_deliberate = (last.line or "").startswith("raise") and not isinstance(error, AssertionError)
    is_own_state = "MaskBuffer" in str(error)  # it complains of nothing that the user did
    return is_deliberate and "/torch/distributed/" in last.filename and not is_own_state


def as_tensor(value: Any) -> Any:
    """A number from the host, at full precision; or a tensor that is ready to read."""
    if isinstance(value, AsyncCollectiveTensor):
        return value.wait()
    if isinstance(value, torch.Tensor):
        return value
    wide = {float: torch.float64, complex: torch.complex128}
    return torch.tensor(value, dtype=wide.get(type(value)))


def whole(value: Any) -> Any:
    """A detached, plain copy. `full_tensor` joins shards in the order of ranks, not of the mesh."""
    if not isinstance(value, DTensor):
        return as_tensor(value).detach().clone()
    x, mesh = value.detach().redistribute(placements=settled(value)), value.device_mesh
    joined = as_tensor(x.to_local()).detach().clone()
    for axis, placement in reversed(list(enumerate(x.placements))):
        if placement.is_shard():
            parts: list[Any] = [None] * mesh.size(axis)
            own = mesh.get_coordinate()[axis], joined.cpu()
            dist.all_gather_object(parts, own, mesh.get_group(axis))
            ordered = [part for _, part in sorted(parts, key=lambda each: each[0])]
            filled = [part for part in ordered if part.numel()] or ordered
            joined = torch.cat(filled, placement.dim).to(joined.device)
    return joined


def _shard(device: int, box: tuple[slice, ...], x: Any) -> Shard:
    """Floats of 16 bits travel as float32, since a mixed-precision policy gives either."""
    is_narrow = x.dtype in (torch.bfloat16, torch.float16)
    return as_shard(device, box, x.float() if is_narrow else x)


def _dtype(x: Any) -> str:
    return str(x.dtype).removeprefix("torch.")


def _whole_box(x: Any) -> tuple[slice, ...]:
    return tuple(slice(0, extent) for extent in x.shape)


def on_one_device(path: str, value: Any, unchecked: str = "") -> Held:
    x = as_tensor(value)
    shards = [_shard(0, _whole_box(x), x)]
    return Held(path, tuple(x.shape), _dtype(x), shards, unchecked=unchecked)


def _sharding(x: Any) -> tuple[Mesh, Sharding]:
    grid = x.device_mesh.mesh
    names = tuple(x.device_mesh.mesh_dim_names or "xyzw"[: grid.ndim])
    mesh = Mesh(names, tuple(grid.shape), tuple(grid.flatten().tolist()), ("explicit",) * grid.ndim)
    splits = [
        (name, p.dim % x.ndim) for name, p in zip(names, x.placements, strict=True) if p.is_shard()
    ]
    spec = tuple(tuple(name for name, split in splits if split == dim) for dim in range(x.ndim))
    return mesh, Sharding(spec, uneven="nested")


def pieces(value: Any, simulated: list[int] | None) -> tuple[Any, list[Any]]:
    """A value with nothing pending, and the device, box and tensor of each rank that is here."""
    if isinstance(value, DTensor):
        x = value.detach().redistribute(placements=settled(value))
        return x, local_shards(x, simulated)
    x = as_tensor(value)
    locals_ = getattr(x, "_local_tensors", {})
    tensors = {rank: locals_.get(rank, x) for rank in simulated or [dist.get_rank()]}
    return x, [(rank, _whole_box(each), each) for rank, each in tensors.items()]


def held(path: str, x: Any, parts: list[Any]) -> Held:
    shards = [_shard(*part) for part in parts]
    dtype = _dtype(x)
    if not isinstance(x, DTensor):
        return Held(path, shards[0].data.shape, dtype, shards)
    return Held(path, tuple(map(int, x.shape)), dtype, shards, *_sharding(x))


def on_real_ranks(outputs: Mapping[str, Any], devices: int) -> list[Held]:
    """This rank's shards, if it is among the first ``devices``, under rank 0's description.

    A rank that thinks otherwise of an output's shape then holds a wrong block.
    """
    own = [held(path, *pieces(value, None)) for path, value in outputs.items()]
    for at, each in enumerate(own):  # one of several such meshes, as in two-dimensional parallelism
        if each.mesh and len(each.mesh.devices) < devices:
            own[at] = replace(each, mesh=None, sharding=None)
    described = [[replace(each, shards=()) for each in own]]
    dist.broadcast_object_list(described)
    if dist.get_rank() >= devices:
        return described[0]
    shards = {each.path: each.shards for each in own}
    return [replace(each, shards=shards.get(each.path, ())) for each in described[0]]
