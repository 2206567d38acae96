"""The code that runs a library call. Scripts get a copy of the functions that they use.

So these may use only each other and the names in `IMPORTS`. Each idiom takes DTensors or plain
tensors, and means the same for both.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed._local_tensor import rank_map
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import local_map
from torch.distributed.tensor.parallel import loss_parallel
from torch.utils._pytree import tree_leaves

IMPORTS = {
    **{name: f"import {name}" for name in ("contextlib", "os", "shutil", "socket", "tempfile")},
    "mock": "from unittest import mock",
    "torch": "import torch",
    "np": "import numpy as np",
    "dist": "import torch.distributed as dist",
    "checkpoint": "from torch.distributed import checkpoint",
    "rank_map": "from torch.distributed._local_tensor import rank_map",
    **{
        name: f"from torch.distributed.tensor import {name}"
        for name in ("DTensor", "Partial", "Replicate", "Shard")
    },
    "local_map": "from torch.distributed.tensor.experimental import local_map",
    "loss_parallel": "from torch.distributed.tensor.parallel import loss_parallel",
    "tree_leaves": "from torch.utils._pytree import tree_leaves",
}


def term(x: Any, reduction: str, at: int, count: int) -> Any:
    """Term ``at`` of ``count`` unequal ones whose reduction is ``x``."""
    position = torch.arange(x.numel(), device=x.device).reshape(x.shape)
    if reduction in ("max", "min"):
        other = x - 1 if reduction == "max" else x + 1
        return torch.where(position % count == at, x, other)
    offset = (7 - 3 * (position % 4)).to(x.dtype) * (1 if at else 1 - count)
    return x + offset if reduction == "avg" or at == 0 else offset


def block(x: Any, shape: Any, placements: Any, rank: int) -> Any:
    """What a rank of a mesh of this shape holds of ``x``."""
    coordinates = map(int, np.unravel_index(rank % np.prod(shape), shape))
    for placement, count, at in zip(placements, shape, coordinates, strict=True):
        if placement.is_shard():
            chunks = x.chunk(count, placement.dim)
            x = chunks[at] if at < len(chunks) else x.narrow(placement.dim, 0, 0)
        elif placement.is_partial():
            x = term(x, placement.reduce_op, at, count)
    return x.clone(memory_format=torch.contiguous_format)


def placed(x: Any, mesh: Any, placements: Any) -> Any:
    """``x`` as a DTensor, with no communication; or a copy of it if there is no mesh."""
    if mesh is None:
        return x.clone()
    local = rank_map(lambda rank: block(x, mesh.shape, placements, rank))
    return DTensor.from_local(local, mesh, placements, shape=x.shape, stride=x.stride())


def settled(x: Any) -> Any:
    """The placements of ``x``, with its pending reductions and strided splits resolved."""
    return [each if type(each) is Shard else Replicate() for each in x.placements]


def results(value: Any) -> dict[str, Any]:
    """The tensors and numbers in what a function returned, by name."""
    kinds = (torch.Tensor, bool, int, float, complex, torch.SymInt)
    leaves = [each for each in tree_leaves(value) if isinstance(each, kinds)]
    names = ["the result"] if len(leaves) == 1 else [f"result {at}" for at in range(len(leaves))]
    return dict(zip(names, leaves, strict=True))


def forward(function: Any, operands: Any) -> dict[str, Any]:
    """The results, and the operands as the function left them."""
    found = results(function(*operands))
    return found | {f"v{at} afterwards": x for at, x in enumerate(operands)}


def gradients(function: Any, operands: Any, wrt: Any) -> dict[str, Any]:
    """The gradients of the operands that ``wrt`` numbers, for cotangents 1, 2, 3, 4, 5, 1, ..."""
    leaves = {f"the gradient of v{at}": operands[at].requires_grad_() for at in wrt}
    found = results(function(*[x.clone() for x in operands])).values()
    outputs = [y for y in found if getattr(y, "requires_grad", False)]
    cotangents = []
    for y in outputs:
        whole = torch.from_numpy(np.arange(int(y.numel())) % 5 + 1).to(y.device, y.dtype)
        where = (y.device_mesh, settled(y)) if isinstance(y, DTensor) else (None, None)
        cotangents.append(placed(whole.reshape(y.shape), *where))
    grads = torch.autograd.grad(outputs, [*leaves.values()], cotangents, materialize_grads=True)
    return dict(zip(leaves, grads, strict=True))


def compiled(function: Any) -> Any:
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


def in_loss_parallel(mesh: Any) -> Any:
    return contextlib.nullcontext() if mesh is None else loss_parallel()


# Idioms


def moved(x: Any, like: Any) -> Any:
    """``x`` redistributed to the placements of ``like``."""
    return x.redistribute(placements=like.placements) if isinstance(x, DTensor) else x.clone()


def gathered(x: Any) -> Any:
    return x.full_tensor() if isinstance(x, DTensor) else x.clone()


def doubled_by_local_map(x: Any) -> Any:
    return local_map(lambda local: 2 * local, list(getattr(x, "placements", ())))(x)


@contextlib.contextmanager
def shared_folder() -> Iterator[str]:
    """One temporary folder for all ranks."""
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
    dist.broadcast_object_list(folder)
    try:
        yield folder[0]
    finally:
        dist.barrier()
        shutil.rmtree(folder[0], ignore_errors=True)


def split_by_compiled_code(x: Any) -> Any:
    """Splits a replicated ``x``. The ranks compile that in turn, and share Inductor's cache."""
    if not isinstance(x, DTensor):
        return x.clone()
    torch.compiler.reset()
    split = torch.compile(lambda whole: whole.redistribute(placements=[Shard(0)]))
    with shared_folder() as folder, mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder):
        for rank in range(dist.get_world_size()):
            if rank == dist.get_rank():
                result = split(x)
            dist.barrier()
    return result


def reloaded(x: Any, into: Any) -> Any:
    """Saves a checkpoint of ``x``, and loads it into another tensor."""
    if not isinstance(x, DTensor):
        return into.copy_(x)
    with shared_folder() as folder:
        try:
            checkpoint.save({"x": x}, checkpoint_id=folder)
            checkpoint.load({"x": into}, checkpoint_id=folder)
        except checkpoint.CheckpointException as error:  # which is no Exception
            raise next(iter(error.failures.values()))[0] from None
    return into


IDIOMS = {
    "moved": "torch.distributed.tensor.DTensor.redistribute",
    "gathered": "torch.distributed.tensor.DTensor.full_tensor",
    "doubled_by_local_map": "torch.distributed.tensor.experimental.local_map",
    "split_by_compiled_code": "torch.compile",
    "reloaded": "torch.distributed.checkpoint.load",
}


# Only scripts use the rest.


def compare(run: Any, shape: Any, rank: int, store: str, tolerance: float) -> None:
    """Runs ``run(mesh)`` as one rank, and ends with status 1 if it holds a wrong value."""
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=int(np.prod(shape)))
    right, failed = run(None), False
    for name, got in run(dist.device_mesh.init_device_mesh("cpu", shape)).items():
        want = torch.as_tensor(right[name]).detach()
        scale = max([1, *(abs(x) for x in want.flatten().tolist() if np.isfinite(x))])
        if isinstance(got, DTensor) and got.shape == want.shape:
            want = block(want, shape, settled(got), rank)
            got = got.redistribute(placements=settled(got)).to_local()
        elif isinstance(got, DTensor):
            got, want = got.shape, want.shape
        got, want = torch.as_tensor(got).detach(), torch.as_tensor(want)
        same = (got.shape, got.dtype) == (want.shape, want.dtype)
        if not (same and np.allclose(got.tolist(), want.tolist(), 0, tolerance * scale, True)):
            print(f"rank {rank}, {name}: WRONG\n  expected {want}\n  actual   {got}", flush=True)
            failed = True
    dist.barrier()
    os._exit(failed)
