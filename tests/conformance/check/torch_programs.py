"""Programs for `refshard check`, on whatever ranks there are. `# culprit` marks a wrong line."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import local_map
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint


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


def tokens(seed=0):
    return torch.randint(16, (3, 5), generator=torch.Generator().manual_seed(seed))


def training(model, optimiser, batch):
    def step(batch):
        optimiser.zero_grad()
        loss = F.cross_entropy(model(batch).float().flatten(0, 1), batch.roll(1).flatten())
        loss.backward()
        optimiser.step()
        return loss

    return step, (batch,)


def tp_adam(dtype=torch.float32):
    model = tensor_parallel(Transformer().to(dtype), line())
    return training(model, torch.optim.AdamW(model.parameters(), foreach=False), tokens())


def tp_bfloat16():
    return tp_adam(torch.bfloat16)


def tp_module():
    """Its output is each rank's own shard."""
    return tensor_parallel(Transformer(), line(), head=ColwiseParallel()), (tokens(),)


def tp_loss_parallel():
    model = tensor_parallel(Transformer(), line(), head=ColwiseParallel(use_local_output=False))

    def loss(model, batch):
        with loss_parallel():
            return F.cross_entropy(model(batch).flatten(0, 1), batch.flatten())

    return loss, (model, tokens())


def fsdp_adam(**options):
    model = Transformer()
    for module in (model.up, model.down, model):
        fully_shard(module, mesh=line(), **options)
    return training(model, torch.optim.Adam(model.parameters()), tokens(dist.get_rank()))


def fsdp_bfloat16():
    return fsdp_adam(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def fsdp_and_tp():
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    model = fully_shard(tensor_parallel(Transformer(), mesh["tp"]), mesh=mesh["dp"])
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return training(model, optimiser, tokens(mesh["dp"].get_local_rank()))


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


def compiled():
    def loss(w, x):
        return torch.tanh(x @ w).sum()

    w = split(torch.randn(4, 4), 1).requires_grad_()
    return torch.compile(loss, backend="aot_eager"), (w, split(torch.randn(4, 4), None))


def wrong_gradient():
    def step(w, x, y):
        loss = F.huber_loss(x * w, y)  # culprit
        loss.backward()
        return loss

    w = split(torch.randn(4), None).requires_grad_()
    return step, (w, split(torch.randn(8, 4)), split(torch.randn(8, 4)))


def host_read():
    def scaled(x):
        total = x.sum().item()  # culprit
        return x / total

    return scaled, (split(torch.arange(1.0, 9)),)


def tp_with_reference():
    whole = Transformer()
    model = tensor_parallel(copy.deepcopy(whole), line())
    return model, (tokens(),), whole


def uneven_last_batch():
    def loss(w, x, y):
        predicted = torch.tanh(x @ w)
        error = F.mse_loss(predicted, y)  # culprit
        return error + 0.01 * w.square().sum()

    w = split(torch.randn(4, 2), None).requires_grad_()
    return loss, (w, split(torch.randn(5, 4)), split(torch.randn(5, 2)))


def lost_write():
    def masked(x):
        y = x * 2
        y[:1].zero_()  # culprit
        return y + 1

    return masked, (split(torch.arange(1.0, 9)),)


def uneven_local_map():
    def doubled(x):
        return local_map(lambda local: 2 * local, [Shard(0)])(x)  # culprit

    return doubled, (split(torch.arange(1.0, 6)),)


def failing_op():
    def largest(x):
        return (x + 1).max()  # culprit

    return largest, (split(torch.ones(1)),)


def mean_for_sum():
    return lambda x: x.mean(), (split(torch.arange(8.0)),), lambda x: x.sum()


def on_own_shards():
    return lambda x: x.to_local().cumsum(0), (split(torch.arange(8.0)),)


def dropout():
    return lambda x: F.dropout(x), (split(torch.arange(64.0)),)


def not_sharded():
    return torch.tanh, (torch.ones(4),)
