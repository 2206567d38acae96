"""Vectors past 2^31 elements, of which the compiler need work out only the few that are read."""

from __future__ import annotations

from typing import Any

from refshard_backends._jax.program import Program, step
from refshard_backends._jax.timing import compiled
from refshard_backends._protocol.question import Body, Sharding
from refshard_backends._record.params import Ints
from refshard_backends._record.steps import within

_MOST_SCRATCH_BYTES = 2**24  # on each device


@step("peek")
def peek(p: Program, *operands: Any, body: Body, to: Sharding, offsets: Ints) -> Any:
    def pick(block: Any) -> Any:
        return p.lax.concatenate([p.lax.index_in_dim(block, at) for at in offsets], 0)

    (vector,) = p.evaluate(body, operands)
    specs = {"in_specs": p.spec(to), "out_specs": p.spec(to)}
    return p.jax.shard_map(p.stage.function("pick", 1, pick), mesh=p.meshes[0], **specs)(vector)


def decline_if_held(p: Program) -> None:
    """Compiles a question that peeks, and declines it if running it would build a long vector."""
    if any(each.op == "peek" for each in p.question.all_steps()):
        within("long-vector", p.question.jit)
        memory = compiled(p).memory_analysis()
        within("long-vector", memory and memory.temp_size_in_bytes <= _MOST_SCRATCH_BYTES)
