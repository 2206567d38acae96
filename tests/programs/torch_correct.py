"""Correct torch programs, on whatever ranks there are. `check` must raise no alarm on any."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint


def program(build):
    def seeded(seed=0):
        torch.manual_seed(seed)
        return build()

    return seeded


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def split(x, dim=0):
    return distribute_tensor(x, line(), [Replicate() if dim is None else Shard(dim)])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(16, 16), nn.LayerNorm(16)
        self.q, self.k, self.v, self.o = (nn.Linear(16, 16) for _ in range(4))
        self.up, self.down, self.head = nn.Linear(16, 32), nn.Linear(32, 16), nn.Linear(16, 16)

    def forward(self, tokens):
        x = self.embed(tokens)
        heads = (f(x).unflatten(-1, (-1, 4)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return self.head(x + self.down(F.gelu(self.up(self.norm(x)))))


def tensor_parallel(model, mesh, **more):
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    plan |= {"o": RowwiseParallel(), "down": RowwiseParallel()}
    plan |= {"embed": RowwiseParallel(input_layouts=Replicate())}
    return parallelize_module(model, mesh, plan | more)


def tokens(rank=0):
    return torch.randint(16, (rank + 1, 3, 5))[rank]


def training(model, optimiser, batch):
    def step(batch):
        optimiser.zero_grad()
        loss = F.cross_entropy(model(batch).float().flatten(0, 1), batch.roll(1).flatten())
        loss.backward()
        optimiser.step()
        return loss

    return step, (batch,)


def tp_step(dtype):
    model = tensor_parallel(Transformer().to(dtype), line())
    return training(model, torch.optim.AdamW(model.parameters(), foreach=False), tokens())


@program
def tp_adam():
    return tp_step(torch.float32)


@program
def tp_bfloat16():
    return tp_step(torch.bfloat16)


@program
def tp_module():
    """Its output is each rank's own shard."""
    return tensor_parallel(Transformer(), line(), head=ColwiseParallel()), (tokens(),)


@program
def tp_loss_parallel():
    model = tensor_parallel(Transformer(), line(), head=ColwiseParallel(use_local_output=False))

    def loss(model, batch):
        with loss_parallel():
            return F.cross_entropy(model(batch).flatten(0, 1), batch.flatten())

    return loss, (model, tokens())


def fsdp_step(**options):
    model = Transformer()
    for module in (model.up, model.down, model):
        fully_shard(module, mesh=line(), **options)
    return training(model, torch.optim.Adam(model.parameters()), tokens(dist.get_rank()))


@program
def fsdp_adam():
    return fsdp_step()


@program
def fsdp_bfloat16():
    return fsdp_step(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


@program
def fsdp_and_tp():
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    model = fully_shard(tensor_parallel(Transformer(), mesh["tp"]), mesh=mesh["dp"])
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return training(model, optimiser, tokens(mesh["dp"].get_local_rank()))


@program
def tp_sequence_parallel():
    """With clipping, a schedule and autocast, as a real step has."""
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(),
    }
    layers = nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)
    model = parallelize_module(nn.Sequential(*layers), line(), plan)
    optimiser = torch.optim.SGD(model.parameters(), 0.1, foreach=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 1)

    def step(x):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimiser.step()
        schedule.step()
        return {"loss": loss.item(), "norm": norm}

    return step, (split(torch.randn(2, 4, 8), 1),)


@program
def fsdp_checkpointed():
    """Each rank takes its part of one batch, and the loss is averaged by hand."""
    model = fully_shard(Transformer(), mesh=line())

    def step(model, batch):
        logits = checkpoint(model, batch.to_local(), use_reentrant=False)
        loss = logits.square().mean()
        loss.backward()
        total = loss.detach().clone()
        dist.all_reduce(total)
        return total

    return step, (model, split(torch.randint(16, (4, 5))))


@program
def batches_from_each_rank():
    """One batch is joined from the ranks' own, and one is rank 0's. It has a group of its own."""
    mesh, group = line(), dist.new_group()

    def step(w, own):
        joined = DTensor.from_local(own, mesh, [Shard(0)])
        loss = torch.tanh((joined * distribute_tensor(own[0] + 1, mesh, [Replicate()])) @ w).sum()
        total = own.sum()
        dist.all_reduce(total, group=group)
        return loss, total

    w = split(torch.randn(5, 4), 1).requires_grad_()
    return step, (w, tokens(dist.get_rank()) / 16)


@program
def compiled():
    def loss(w, x):
        return torch.tanh(x @ w).sum()

    w = split(torch.randn(4, 4), 1).requires_grad_()
    return torch.compile(loss, backend="aot_eager"), (w, split(torch.randn(4, 4), None))


@program
def tp_with_reference():
    whole = Transformer()
    model = tensor_parallel(copy.deepcopy(whole), line())
    return model, (tokens(),), whole


@program
def fsdp_summed_and_accumulated():
    """Its gradients are summed over the ranks, once for two parts of the batch."""
    model = fully_shard(Transformer(), mesh=line())
    model.set_gradient_divide_factor(1.0)
    model.set_force_sum_reduction_for_comms(True)
    optimiser = torch.optim.AdamW(model.parameters())

    def step(batch):
        for last, part in enumerate(batch.chunk(2)):
            model.set_requires_gradient_sync(bool(last))
            model(part).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimiser.step()
        return norm

    return step, (tokens(dist.get_rank()),)


@program
def fsdp_tied_with_dropout():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(nn.Embedding(16, 8), layer, nn.Linear(8, 16, bias=False))
    model[2].weight = model[0].weight
    for module in (layer, model):
        fully_shard(module, mesh=line())
    return training(model, torch.optim.Adam(model.parameters()), tokens(dist.get_rank()))
