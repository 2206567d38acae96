"""Plain torch code for what must branch on a tensor or a rank. Scripts get a copy of its source.

So a function that they call may use only the others, the names in `IMPORTS`, and `within` as a
statement, which the copy leaves out.
"""

from __future__ import annotations

import os
import socket
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed._local_tensor import rank_map
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from refshard_backends._protocol.backend import Shard
from refshard_backends._protocol.question import Buffer
from refshard_backends._record.steps import within

IMPORTS = {
    "os": "import os",
    "socket": "import socket",
    "torch": "import torch",
    "dist": "import torch.distributed as dist",
    "funcol": "import torch.distributed._functional_collectives as funcol",
    "rank_map": "from torch.distributed._local_tensor import rank_map",
    "DTensor": "from torch.distributed.tensor import DTensor",
    "Replicate": "from torch.distributed.tensor import Replicate",
    "compute_local_shape_and_global_offset": (
        "from torch.distributed.tensor._utils import compute_local_shape_and_global_offset"
    ),
}


def join_ranks(backend: str, rank: int, ranks: int, host: str, port: int) -> None:
    torch.set_num_threads(1)
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    if address[0] == "::1" or str(address[0]).startswith("127."):
        for library in ("GLOO", "NCCL"):
            os.environ[f"{library}_SOCKET_IFNAME"] = socket.if_indextoname(1)
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server(address, family=family).detach() if rank == 0 else None
    store = dist.TCPStore(host, port, ranks, rank == 0, master_listen_fd=listener)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)


def simulate_ranks(ranks: int) -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=ranks)


def ordered_group(groups: list[list[int]]) -> Any:
    """Every rank creates every group, and keeps its own."""
    created = [dist.new_group(ranks, sort_ranks=False) for ranks in groups]
    return next((g for g, r in zip(created, groups, strict=True) if dist.get_rank() in r), None)


def on_each_rank(tensor: Any) -> Any:
    return rank_map(lambda rank: tensor.clone())


def own_row(rows: Any, row_of_rank: dict[int, int]) -> Any:
    return rank_map(lambda rank: rows[row_of_rank[rank]].clone())


def with_shape(local: Any, mesh: Any, placements: Any, shape: Any) -> Any:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def from_own_box(whole: Any, mesh: Any, placements: Any) -> Any:
    sizes, starts = compute_local_shape_and_global_offset(whole.shape, mesh, placements)
    local = whole
    for dim, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        local = local.narrow(dim, start, size)
    return with_shape(local.contiguous(), mesh, placements, whole.shape)


def in_boxes(x: Any) -> Any:
    """Keeps the placements under which a rank holds one box of the value."""
    kept = [each if type(each).__name__ == "Shard" else Replicate() for each in x.placements]
    return x.redistribute(placements=kept)


def local_shards(x: Any, devices: list[int] | None) -> list[tuple[int, tuple[slice, ...], Any]]:
    """Device, claimed box and tensor of this rank, or of the simulated ones on ``devices``."""

    def on(rank: int, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return (
                getattr(value.node, "_local_ints", {}).get(rank) or value.node.maybe_as_int() or 0
            )
        return getattr(value, "_local_tensors", {}).get(rank, value)

    local = x.to_local()
    local = local.wait() if isinstance(local, funcol.AsyncCollectiveTensor) else local
    sizes, starts = compute_local_shape_and_global_offset(x.shape, x.device_mesh, x.placements)
    shards = []
    for rank, device in enumerate(devices) if devices else [(dist.get_rank(), dist.get_rank())]:
        bounds = [(on(rank, a), on(rank, n)) for a, n in zip(starts, sizes, strict=True)]
        shards.append((device, tuple(slice(a, a + n) for a, n in bounds), on(rank, local)))
    return shards


def as_shard(device: int, box: tuple[slice, ...], tensor: Any) -> Shard:
    """For the worker, which may lack ml_dtypes. Scripts use `as_numpy`."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    raw = bytes(flat.view(torch.uint8).numpy()) if len(flat) else b""
    data = Buffer(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), raw)
    return Shard(device, data, tuple((part.start, part.stop) for part in box))


def as_numpy(tensor: Any) -> Any:
    return np.array(tensor.tolist(), str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)


# Per-device code. `group` is a process group, or a mesh and one of its dimensions.


def even_block(x: Any, placements: Any, rank: int) -> Any:
    ways = [1] * max(rank, x.ndim)
    for size, each in zip(x.device_mesh.shape, placements, strict=True):
        if hasattr(each, "dim"):
            ways[each.dim] *= size
    within("spelling", rank <= x.ndim and not np.remainder(x.shape, ways).any())
    return x.redistribute(placements=placements).to_local()


def from_blocks(local: Any, mesh: Any, placements: Any, rank: int) -> Any:
    within("spelling", rank <= local.ndim)
    return DTensor.from_local(local, mesh, placements)


def all_reduce(x: Any, reduction: str, group: Any) -> Any:
    within("dtype", reduction != "avg" or x.is_floating_point() or x.is_complex())
    within("dtype", reduction != "sum" or x.dtype != torch.bool)
    return funcol.all_reduce(x.contiguous(), reduction, group)


def all_gather(x: Any, group: Any, axis: int, tiled: bool) -> Any:
    within("spelling", -x.ndim <= axis < x.ndim if tiled else -x.ndim - 1 <= axis <= x.ndim)
    x = x if tiled else x.unsqueeze(axis)
    return funcol.all_gather_single(x.contiguous(), axis % x.ndim, group)


def reduce_scatter(x: Any, group: Any, size: int, dim: int, tiled: bool) -> Any:
    within("spelling", -x.ndim <= dim < x.ndim and (tiled or x.shape[dim] == size))
    part = funcol.reduce_scatter_single(x.contiguous(), "sum", dim % x.ndim, group)
    return part if tiled else part.squeeze(dim)


def all_to_all(x: Any, group: Any, size: int, split: int, concat: int, tiled: bool) -> Any:
    within("spelling", all(-x.ndim <= dim < x.ndim for dim in (split, concat)))
    within("spelling", x.shape[split] % size == 0 if tiled else x.shape[split] == size)
    sent = torch.stack(x.tensor_split(size, split) if tiled else x.unbind(split)).contiguous()
    parts = funcol.all_to_all_single(sent, None, None, group).unbind(0)
    return torch.cat(parts, concat) if tiled else torch.stack(parts, concat)


def permute(x: Any, group: Any, targets: list[int]) -> Any:
    """`permute_tensor` counts elements where it should count rows, so it gets one dimension."""
    return funcol.permute_tensor(x.flatten().contiguous(), targets, group).reshape(x.shape)


# Ops


def as_asked(x: Any, placements: Any) -> Any:
    pairs = zip(x.placements, placements, strict=True)
    within("strategy", all(now == asked or not asked.is_partial() for now, asked in pairs))
    return x.redistribute(placements=placements)


def reshape(x: Any, new_sizes: Any) -> Any:
    within("empty-view", x.numel())
    return x.reshape(new_sizes)


def merges_dimensions(equation: str) -> bool:
    """Whether two labels play one role, so that torch reshapes them into one for its matmul."""
    terms = equation.replace("->", ",").split(",")
    roles = [tuple(label in term for term in terms) for label in set("".join(terms))]
    return len(set(roles)) < len(roles)


def mesh_rank(x: Any) -> int:
    return x.device_mesh.ndim if isinstance(x, DTensor) else 0


def einsum(equation: str, *operands: Any) -> Any:
    within("empty-view", all(each.numel() for each in operands))
    within("planning", mesh_rank(operands[0]) <= 1 or not merges_dimensions(equation))
    return torch.einsum(equation, *operands).to(operands[0].dtype)


def broadcast_in_dim(x: Any, shape: Any, broadcast_dimensions: Any) -> Any:
    x = x.permute(np.argsort(broadcast_dimensions).tolist())
    for dim in range(len(shape)):
        x = x if dim in broadcast_dimensions else x.unsqueeze(dim)
    return x.expand(shape)


def pad(x: Any, padding_value: Any, padding_config: Any) -> Any:
    for extent, (low, high, interior) in zip(x.shape, padding_config, strict=True):
        within("padding", not interior and extent + min(low, 0) + min(high, 0) >= 0)
    widths = [width for low, high, _ in reversed(padding_config) for width in (low, high)]
    return torch.constant_pad_nd(x, widths, padding_value)


def window_of(x: Any, scalars: Any, start_indices: Any, sizes: Any) -> Any:
    """Each dimension with its clamped start and its size. torch takes starts from the host."""
    run_time = (int(scalar.full_tensor()) for scalar in scalars)
    for dim, (extent, size) in enumerate(zip(x.shape, sizes, strict=True)):
        start = next(run_time) if start_indices[dim] is None else start_indices[dim]
        yield dim, min(max(start + extent if start < 0 else start, 0), extent - size), size


def dynamic_slice(x: Any, *scalars: Any, start_indices: Any, slice_sizes: Any) -> Any:
    for dim, start, size in list(window_of(x, scalars, start_indices, slice_sizes)):
        x = x.narrow(dim, start, size)
    return x


def dynamic_update_slice(x: Any, update: Any, *scalars: Any, start_indices: Any) -> Any:
    window, parts = list(window_of(x, scalars, start_indices, update.shape)), [x]
    for dim, start, size in window[:-1]:
        parts.append(parts[-1].narrow(dim, start, size))
    for dim, start, size in reversed(window):
        update = parts[dim].slice_scatter(update, dim, start, start + size)
    return update


def take(x: Any, indices: Any, axis: int) -> Any:
    indices = indices.long().clamp(0, x.shape[axis] - 1)
    return (
        x.index_select(axis, indices)
        if indices.ndim == 1
        else x[(slice(None),) * axis + (indices,)]
    )


def as_indexing(x: Any, indices: Any, numbers: Any, window: Any, mode: str) -> Any:
    """For whole slices at a list of indices: the operand's order, the index, the result's order."""
    window_dims, collapsed, indexed, batching, _ = numbers
    spanned = [dim for dim in range(x.ndim) if dim not in indexed]
    within("windows", list(window) == [x.shape[dim] for dim in spanned] and mode == "clip")
    within("windows", indexed and not batching and set(collapsed) == set(indexed))
    index = [indices[..., at].long().clamp(0, x.shape[dim] - 1) for at, dim in enumerate(indexed)]
    batch = [dim for dim in range(indices.ndim - 1 + len(spanned)) if dim not in window_dims]
    return [*indexed, *spanned], tuple(index), [*batch, *window_dims]


def gather(x: Any, indices: Any, dimension_numbers: Any, slice_sizes: Any, mode: str) -> Any:
    window = [size for dim, size in enumerate(slice_sizes) if dim not in dimension_numbers[1]]
    order, index, windows = as_indexing(x, indices, dimension_numbers, window, mode)
    return x.permute(order)[index].permute(np.argsort(windows).tolist())


def index_put(
    x: Any, indices: Any, updates: Any, add: bool, dimension_numbers: Any, mode: str
) -> Any:
    window = [updates.shape[dim] for dim in dimension_numbers[0]]
    order, index, windows = as_indexing(x, indices, dimension_numbers, window, mode)
    result = x.permute(order).index_put(index, updates.permute(windows), add)
    return result.permute(np.argsort(order).tolist())


def reduce(x: Any, method: str, axes: Any) -> Any:
    within("bitwise-reduction", method in ("amax", "amin") or x.dtype == torch.bool)
    return getattr(x, method)(axes) if axes else x


def reduce_prod(x: Any, axes: Any) -> Any:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, dtype=x.dtype)
    return x


def cumulative(x: Any, method: str, axis: int, reverse: bool) -> Any:
    result = getattr(x.flip(axis) if reverse else x, method)(axis)
    result = result.values if method in ("cummax", "cummin") else result.to(x.dtype)
    return result.flip(axis) if reverse else result


def top_k(x: Any, k: int, output: str) -> Any:
    within("ties", output == "values" or (x.full_tensor().sort().values.diff() != 0).all())
    return x.topk(k).values if output == "values" else x.topk(k).indices.int()


def dot_general(lhs: Any, rhs: Any, dimension_numbers: Any) -> Any:
    (left, right), (left_batch, right_batch) = dimension_numbers
    partner = dict(zip((*right_batch, *right), (*left_batch, *left), strict=True))
    labels = [*range(lhs.ndim)], [partner.get(dim, lhs.ndim + dim) for dim in range(rhs.ndim)]
    free = [label for each in labels for label in each if label not in partner.values()]
    terms = ("".join(chr(ord("a") + at) for at in term) for term in (*labels, [*left_batch, *free]))
    return einsum("{},{}->{}".format(*terms), lhs, rhs)


def gradients(results: Any, leaves: Any, cotangents: Any) -> Any:
    """`torch.autograd.grad`, which by itself refuses a result that depends on no leaf."""
    live = [at for at, result in enumerate(results) if result.requires_grad]
    if not live:
        return [torch.zeros_like(leaf) for leaf in leaves]
    results, cotangents = [results[at] for at in live], [cotangents[at] for at in live]
    return torch.autograd.grad(results, leaves, cotangents, materialize_grads=True)
