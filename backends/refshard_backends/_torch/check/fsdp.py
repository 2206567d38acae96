"""What `fully_shard` was asked to do with a module, so that a copy of it can do the same."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from refshard_backends._protocol.subject import CannotCheck

Copies = Sequence[tuple[Any, Any]]  # each fully sharded module and its copy, inner ones first

_SETTINGS = (
    *("gradient_divide_factor", "force_sum_reduction_for_comms", "reduce_scatter_unused_params"),
    *("reduce_grads", "all_reduce_grads"),
)


def policy_of(module: Any) -> Any:
    return module._get_fsdp_state()._mp_policy


def _groups(original: Any) -> list[Any]:
    return list(original._get_fsdp_state()._fsdp_param_groups)


def _slots(original: Any, made: Any, group: Any) -> Iterator[tuple[Any, str]]:
    """The module and the name under which the copy has each of a group's parameters."""
    own = {id(each.sharded_param) for each in group.fsdp_params}
    for old, new in zip(original.modules(), made.modules(), strict=True):
        yield from ((new, name) for name, x in old._parameters.items() if id(x) in own)


def follow_policy(original: Any, made: Any) -> None:
    """Has a copy on one device compute in the dtypes of the policy, so that it rounds alike."""
    policy, kept = policy_of(original), list[Any]()
    slots = [slot for group in _groups(original) for slot in _slots(original, made, group)]

    def cast(value: Any, dtype: Any) -> Any:
        return tree_map_only(
            torch.Tensor, lambda x: x.to(dtype) if dtype and x.is_floating_point() else x, value
        )

    def before(module: Any, args: Any, kwargs: Any) -> Any:
        kept[:] = [owner._parameters[name] for owner, name in slots]
        for (owner, name), parameter in zip(slots, kept, strict=True):
            owner._parameters[name] = cast(parameter, policy.param_dtype)
        return cast((args, kwargs), policy.param_dtype if policy.cast_forward_inputs else None)

    def after(module: Any, args: Any, output: Any) -> Any:
        for (owner, name), parameter in zip(slots, kept, strict=True):
            owner._parameters[name] = parameter
        return cast(output, policy.output_dtype)

    if policy.param_dtype or policy.output_dtype:
        made.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
        made.register_forward_hook(after)


def average_gradients(copies: Copies) -> None:
    """Has copies on one device average their gradients over the ranks, as `fully_shard` does."""
    divisors: dict[Any, float] = {}
    for original, made in copies:
        for group in _groups(original):
            replicas = dist.get_world_size() // group.mesh_info.mesh.size()
            divisor = (group.gradient_divide_factor or group.mesh_info.mesh.size()) * replicas
            slots = _slots(original, made, group)
            divisors |= {owner._parameters[name]: divisor for owner, name in slots}

    def averaged(gradient: Any, divisor: float) -> Any:
        total = gradient.double().contiguous().clone()
        dist.all_reduce(total)
        return (total / divisor).to(gradient.dtype)

    for parameter, divisor in divisors.items():
        if parameter.requires_grad:
            parameter.register_hook(lambda x, divisor=divisor: averaged(x, divisor))


def _unsharded(x: Any, mesh: Any) -> Any:
    """An empty parameter like ``x`` before `fully_shard`, which puts its axes before any others."""
    if x.device_mesh.ndim > mesh.ndim:
        rest = x.device_mesh[x.device_mesh.mesh_dim_names[mesh.ndim :]]
        where = {"device_mesh": rest, "placements": x.placements[mesh.ndim :]}
        empty = torch.distributed.tensor.empty(x.shape, dtype=x.dtype, **where)
    else:
        empty = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    return torch.nn.Parameter(empty, x.requires_grad)


def _shard_like(original: Any, made: Any, group: Any) -> None:
    mesh, slots = group.mesh_info.mesh, list(_slots(original, made, group))
    kept = [owner._parameters[name] for owner, name in slots]
    blanks = {x: _unsharded(x, mesh) for x in kept}
    placements = dict(
        zip(blanks.values(), (each.fsdp_placement for each in group.fsdp_params), strict=True)
    )
    for (owner, name), x in zip(slots, kept, strict=True):
        owner._parameters[name] = blanks[x]
    fully_shard(
        made,
        mesh=mesh,
        shard_placement_fn=placements.get,
        ignored_params={x for x in made.parameters() if x not in placements},
    )
    # The optimiser's copy has these, and FSDP adopts them as it does those of a checkpoint.
    for (owner, name), x in zip(slots, kept, strict=True):
        new = owner._parameters[name]
        if not isinstance(new, DTensor) or new.placements != x.placements:
            raise CannotCheck("fully_shard would place a copy of the module differently")
        owner._parameters[name] = x
    (copied,) = _groups(made)
    vars(copied).update({name: x for name, x in vars(group).items() if name in _SETTINGS})


def shard_again(copies: Copies) -> None:
    """Applies `fully_shard` to copies whose parameters are DTensors, with no policy of dtypes."""
    for original, made in copies:
        groups = _groups(original)
        if len(groups) > 1:
            raise CannotCheck("a module that is fully sharded on several meshes cannot be copied")
        if groups:
            _shard_like(original, made, groups[0])
        else:
            meshes = (group.mesh_info.mesh for each, _ in copies for group in _groups(each))
            fully_shard(made, mesh=next(meshes), ignored_params=set(made.parameters()))
