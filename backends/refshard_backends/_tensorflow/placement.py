"""Steps that build and move DTensors, and the strategy's reduce."""

from __future__ import annotations

from typing import Any

import tensorflow as installed_tf

from refshard_backends._protocol.question import Sharding
from refshard_backends._record.steps import within
from refshard_backends._tensorflow.program import Program, Typed, step


@step("reshard")
def reshard(p: Program, x: Typed, to: Sharding) -> Any:
    return p.relayout(x, to)


@step("with_sharding_constraint")
def with_sharding_constraint(p: Program, x: Typed, to: Sharding) -> Any:
    ways = map(p.question.meshes[to.mesh].ways, to.spec)
    within("uneven-hint", not any(n % count for n, count in zip(x.shape, ways, strict=False)))
    return p.relayout(x, to)


@step("from_buffers")
def from_buffers(p: Program, stacked: Typed, shape: tuple[int, ...], to: Sharding) -> Any:
    mesh = p.question.meshes[to.mesh]
    ways = [*map(mesh.ways, to.spec), *[1] * len(shape)]
    implied = tuple(n * count for n, count in zip(stacked.shape[1:], ways, strict=False))
    within("pack", implied == shape and not p.question.jit)
    return p.dtensor.pack(p.tf.unstack(stacked.tensor), p.layout(to, len(shape)))


@step("replica_reduce")
def replica_reduce(p: Program, x: Typed, op: str, axis: int | None) -> Any:
    home = "tensorflow.python.distribute.experimental.mirrored_strategy"
    strategy = p.stage.let("strategy", p.stage.member(home, "MirroredStrategy")(mesh=p.meshes[0]))
    result = strategy.reduce(op, x.tensor, axis=axis)
    if op == "MEAN" and installed_tf.as_dtype(x.dtype).is_integer:
        return p.tf.cast(result, p.tf.float64)
    return result
