"""torch programs that go wrong, or cannot be decided, on two ranks.

A docstring may name the known failure, and `# culprit` marks the guilty line.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import local_map
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch_correct import line, split


def wrong_gradient():
    """torch-mean-loss-gradient"""

    def step(w, x, y):
        loss = F.huber_loss(x * w, y)  # culprit
        loss.backward()
        return loss

    w = split(torch.randn(4), None).requires_grad_()
    return step, (w, split(torch.randn(8, 4)), split(torch.randn(8, 4)))


def host_read():
    """torch-item-of-pending"""

    def scaled(x):
        total = x.sum().item()  # culprit
        return x / total

    return scaled, (split(torch.arange(1.0, 9)),)


def uneven_last_batch():
    """torch-mean-loss-uneven"""

    def loss(w, x, y):
        predicted = torch.tanh(x @ w)
        error = F.mse_loss(predicted, y)  # culprit
        return error + 0.01 * w.square().sum()

    w = split(torch.randn(4, 2), None).requires_grad_()
    return loss, (w, split(torch.randn(5, 4)), split(torch.randn(5, 2)))


def lost_write():
    """torch-write-through-view-lost"""

    def masked(x):
        y = x * 2
        y[:1].zero_()  # culprit
        return y + 1

    return masked, (split(torch.arange(1.0, 9)),)


def uneven_local_map():
    """torch-local-map-uneven"""

    def doubled(x):
        return local_map(lambda local: 2 * local, [Shard(0)])(x)  # culprit

    return doubled, (split(torch.arange(1.0, 6)),)


def with_other_work(fn, x):
    """A step that also trains a matrix."""

    def step(w, x):
        return torch.tanh(w @ w).sum(), fn(x.clone())

    return step, (split(torch.randn(4, 4)).requires_grad_(), x)


def any_as_a_number():
    """torch-any-then-cast"""

    def flagged(x):
        return (x > 0).any().float()  # culprit

    return with_other_work(flagged, split(torch.ones(4)))


def narrowed_maximum():
    """torch-extreme-then-narrowing-cast"""

    def largest(x):
        return x.amax().to(torch.int8)  # culprit

    return with_other_work(largest, split(torch.tensor([1, 200], dtype=torch.int32)))


def sum_of_large_integers():
    """torch-integer-sum-then-cast"""

    def total(x):
        return x.sum().float()  # culprit

    return with_other_work(total, split(torch.tensor([2**24 + 1, -(2**24)], dtype=torch.int32)))


def maximum_of_nan():
    """torch-sharded-extreme-loses-nan"""

    def largest(x):
        return x.log().amax().full_tensor()  # culprit

    return with_other_work(largest, split(torch.tensor([1.0, -1.0])))


def transform_of_a_maximum():
    """torch-fft-of-pending-extreme"""

    def spectrum(x):
        return torch.fft.rfft(x.amax(0)).real  # culprit

    return with_other_work(spectrum, split(torch.tensor([[1.0, 4.0], [3.0, 2.0]])))


def all_reduce_of_nan():
    """torch-extreme-loses-nan"""

    def least(x):
        own = x.log().to_local().clone()
        dist.all_reduce(own, dist.ReduceOp.MIN)  # culprit
        return own

    return least, (split(torch.tensor([[1.0, 2.0], [-1.0, 3.0]])),), lambda x: x.log().amin(0, True)


def gather_on_a_reversed_mesh():
    """torch-mesh-rank-order"""

    def gathered(x):
        return (x + 1).full_tensor()  # culprit

    x = distribute_tensor(
        torch.arange(4.0), DeviceMesh("cpu", [1, 0]), [Shard(0)], src_data_rank=None
    )
    return with_other_work(gathered, x)


def scatter_on_a_reversed_mesh():
    """torch-mesh-rank-order-scatter"""
    mesh = DeviceMesh("cpu", [1, 0])

    def scattered(x):
        return distribute_tensor(x + 1, mesh, [Shard(0)])  # culprit

    return with_other_work(scattered, torch.arange(4.0))


def integers_as_terms():
    """torch-partial-integers-divided"""
    mesh = line()

    def pending(x):
        return distribute_tensor(x + 1, mesh, [Partial()])  # culprit

    return with_other_work(pending, torch.tensor([2**24]))


def small_error_beside_bfloat16():
    """The loss is off by a few percent, which is less than bfloat16's rounding allows."""
    policy = MixedPrecisionPolicy(torch.bfloat16)
    model = fully_shard(torch.nn.Linear(4, 4), mesh=line(), mp_policy=policy)

    def loss(x, errors):
        scale = F.mse_loss(errors, 0 * errors)  # culprit
        return model(x).float().sum() * scale.full_tensor()

    return loss, (torch.randn(4, 4), split(torch.arange(31.0)))


def logged_on_one_rank():
    def loss(x, y):
        error = F.mse_loss(x, y)  # culprit
        if dist.get_rank() == 0:
            print(x.abs().shape)
        return error.sqrt()

    return loss, (split(torch.randn(5)), split(torch.randn(5)))


def missing_all_reduce():
    mesh = line()

    def product(a, b):
        return DTensor.from_local(a.to_local() @ b.to_local(), mesh, [Replicate()])  # culprit

    return product, (split(torch.randn(3, 4), 1), split(torch.randn(4, 2)))


def other_inputs_on_each_rank():
    layer = parallelize_module(torch.nn.Linear(4, 4), line(), ColwiseParallel()).bfloat16()

    def step(x):
        return layer(x)  # culprit

    return step, (torch.full((2, 4), dist.get_rank() + 1.0).bfloat16(),)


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
