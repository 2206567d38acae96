"""Steps that build, move and describe arrays."""

from __future__ import annotations

import contextlib
from typing import Any

from refshard_backends._jax.processes import own_buffers
from refshard_backends._jax.program import VERSION, Program, query, step
from refshard_backends._protocol.question import Sharding
from refshard_backends._record.steps import within


@step("reshard")
def reshard(p: Program, x: Any, to: Sharding) -> Any:
    if not (p.question.jit or p.in_shard_map) or to.memory is not None:
        return p.jax.device_put(x, p.sharding(to))
    if not p.is_explicit(to.mesh):
        return p.lax.with_sharding_constraint(x, p.sharding(to))
    home = "jax.sharding" if VERSION >= (0, 7) else "jax.experimental.shard"
    return p.stage.member(home, "reshard")(x, p.sharding(to))


@step("from_callback")
def from_callback(p: Program, x: Any, to: Sharding) -> Any:
    return p.jax.make_array_from_callback(x.shape, p.sharding(to), lambda index: x[index])


@step("from_buffers")
def from_buffers(p: Program, stacked: Any, shape: tuple[int, ...], to: Sharding) -> Any:
    devices = p.question.meshes[to.mesh].devices
    if p.owners:
        buffers = own_buffers(p, stacked, devices)
    else:
        buffers = [p.jax.device_put(stacked[row], p.devices[at]) for row, at in enumerate(devices)]
    return p.jax.make_array_from_single_device_arrays(shape, p.sharding(to), buffers)


@step("from_terms")
def from_terms(p: Program, stacked: Any, to: Sharding) -> Any:
    # Each device sums its one row, and the sum across devices stays pending.
    def pending(terms: Any) -> Any:
        return p.lax.reduce_sum(terms, (0,), out_sharding=p.spec(to))

    with contextlib.nullcontext() if p.question.jit else p.under_mesh(to.mesh):
        return p.stage.let(
            "terms", pending(stacked) if p.question.jit else p.jax.jit(pending)(stacked)
        )


def _lowered(p: Program, sharding: Sharding, rank: int) -> Any:
    mesh = p.question.meshes[sharding.mesh]
    shape = [mesh.ways(axes) for axes in sharding.spec] + [1] * (rank - len(sharding.spec))
    value = p.jax.ShapeDtypeStruct(tuple(shape), "float32", sharding=p.sharding(sharding))
    # A new function each time: JAX would reuse the text of an equivalent sharding.
    return p.jax.jit(lambda x: -x).lower(value)


def _is_plain(p: Program, sharding: Sharding, rank: int) -> bool:
    """Whether a jitted function's argument can have it, so that the public text shows it."""
    manual = "manual" in p.question.meshes[sharding.mesh].types
    unmarked = rank == 0 and VERSION < (0, 8)  # those releases write no sharding on a scalar
    return not (manual or unmarked or sharding.unreduced or None in sharding.spec)


def _first_match(p: Program, pattern: str, text: Any) -> Any:
    return p.stage.module("re").search(pattern, text)[1]


@query("to_hlo")
def to_hlo(p: Program, sharding: Sharding, rank: int) -> Any:
    # XLA leaves the sharding out of a program for one device.
    if _is_plain(p, sharding, rank) and len(p.question.meshes[sharding.mesh].devices) > 1:
        text = _lowered(p, sharding, rank).as_text("hlo")
        return {"hlo": _first_match(p, r"parameter\(0\), sharding=(\{.*?\})(?:, \w+=|\n)", text)}
    return {
        "hlo": p.stage.member("builtins", "str")(p.sharding(sharding)._to_xla_hlo_sharding(rank))
    }


@query("to_sdy")
def to_sdy(p: Program, sharding: Sharding, rank: int) -> Any:
    if _is_plain(p, sharding, rank):
        text = _lowered(p, sharding, rank).as_text()
        return {"sdy": _first_match(p, r"%arg0[^%]*?#sdy.sharding<@\w+, ([^>]*)>", text)}
    within("unreduced-text", not sharding.unreduced or VERSION < (0, 12))
    structure = p.stage.let("structure", p.sharding(sharding)._to_sdy_sharding(rank))
    with p.stage.member("jax._src.interpreters", "mlir").make_ir_context():
        attribute = structure.build({}) if VERSION >= (0, 10, 1) else structure.build()
        text = p.stage.let("text", p.stage.member("builtins", "str")(attribute))
    return {"sdy": _first_match(p, r"#sdy.sharding<mesh<.*?>, (.*)>", text)}
