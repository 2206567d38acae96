"""The ops, each as the call that a JAX user would write."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from refshard_backends._jax.program import STEPS, Program, step
from refshard_backends._protocol.question import Body, Sharding
from refshard_backends._record.params import Ints, Pullback, equation, result_count
from refshard_backends._record.program import packed

# Ops whose parameters are the keywords of the function of the same name.
_LAX = (
    *("neg", "abs", "select", "transpose", "reshape", "broadcast_in_dim", "rev", "slice"),
    *("exp", "log", "rsqrt", "ragged_dot"),
    *(f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or")),
    *(f"cum{name}" for name in ("sum", "prod", "max", "min")),
)
# Those of `jax.numpy` broadcast operands of different ranks.
_JNP = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "max": "maximum",
    "min": "minimum",
    "lt": "less",
    "eq": "equal",
    "roll": "roll",
}
_SCATTERS = ("scatter", "scatter_add", "scatter_mul", "scatter_max", "scatter_min")


def _call(module: str, name: str, p: Program, *operands: Any, **params: Any) -> Any:
    return getattr(getattr(p, module), name)(*operands, **params)


def _scatter(name: str, p: Program, *operands: Any, dimension_numbers: Any, mode: str) -> Any:
    numbers = p.lax.ScatterDimensionNumbers(*dimension_numbers)
    return getattr(p.lax, name)(*operands, numbers, mode=mode)


def _arg_reduction(name: str, p: Program, x: Any, axis: int) -> Any:
    return getattr(p.lax, name)(x, axis, p.np.int32)


for _op in _LAX:
    STEPS.add(_op, functools.partial(_call, "lax", _op))
for _op, _name in _JNP.items():
    STEPS.add(_op, functools.partial(_call, "jnp", _name))
for _op in _SCATTERS:
    STEPS.add(_op, functools.partial(_scatter, _op))
for _op in ("argmax", "argmin"):
    STEPS.add(_op, functools.partial(_arg_reduction, _op))


def _asked(p: Program, out_sharding: Sharding | None) -> dict[str, Any]:
    return {} if out_sharding is None else {"out_sharding": p.sharding(out_sharding)}


@step("convert_element_type")
def convert_element_type(p: Program, x: Any, new_dtype: str) -> Any:
    return p.lax.convert_element_type(x, p.stage.dtype(new_dtype))


@step("concatenate")
def concatenate(p: Program, *parts: Any, dimension: int) -> Any:
    return p.lax.concatenate(list(parts), dimension)


@step("pad")
def pad(p: Program, x: Any, padding_value: float, padding_config: Sequence[Ints]) -> Any:
    return p.lax.pad(x, p.np.array(padding_value).astype(x.dtype), padding_config)


@step("iota")
def iota(p: Program, dtype: str, shape: Ints, dimension: int) -> Any:
    return p.lax.broadcasted_iota(p.stage.dtype(dtype), shape, dimension)


def _starts(p: Program, start_indices: Sequence[int | None], scalars: Sequence[Any]) -> list[Any]:
    run_time = iter(scalars)
    index = p.np.int32 if all(abs(start or 0) < 2**31 for start in start_indices) else p.np.int64
    return [next(run_time) if start is None else index(start) for start in start_indices]


@step("dynamic_slice")
def dynamic_slice(p: Program, x: Any, *scalars: Any, start_indices: Any, slice_sizes: Ints) -> Any:
    return p.lax.dynamic_slice(x, _starts(p, start_indices, scalars), slice_sizes)


@step("dynamic_update_slice")
def dynamic_update_slice(p: Program, x: Any, update: Any, *scalars: Any, start_indices: Any) -> Any:
    return p.lax.dynamic_update_slice(x, update, _starts(p, start_indices, scalars))


@step("take")
def take(p: Program, x: Any, indices: Any, axis: int, out_sharding: Sharding | None = None) -> Any:
    if out_sharding is None:
        return p.jnp.take(x, indices, axis, mode="clip")
    # Indexing would count a negative index from the end.
    index = (*[slice(None)] * axis, p.jnp.maximum(indices, 0))
    return x.at[index].get(mode="clip", **_asked(p, out_sharding))


@step("gather")
def gather(
    p: Program, x: Any, indices: Any, dimension_numbers: Any, slice_sizes: Ints, mode: str
) -> Any:
    numbers = p.lax.GatherDimensionNumbers(*dimension_numbers)
    fill = {"fill_value": 0} if mode == "fill" else {}
    return p.lax.gather(x, indices, numbers, slice_sizes, mode=mode, **fill)


@step("sort")
def sort(p: Program, x: Any, dimension: int, output: str) -> Any:
    if output == "values":
        return p.lax.sort(x, dimension)
    return p.jnp.argsort(x, dimension, stable=True).astype(p.np.int32)


@step("sort_key_val")
def sort_key_val(p: Program, keys: Any, values: Any, dimension: int) -> Any:
    return p.lax.sort_key_val(keys, values, dimension, is_stable=True)


@step("top_k")
def top_k(p: Program, x: Any, k: int, output: str) -> Any:
    return p.lax.top_k(x, k)[("values", "indices").index(output)]


@step("dot_general")
def dot_general(
    p: Program, lhs: Any, rhs: Any, dimension_numbers: Any, out_sharding: Sharding | None = None
) -> Any:
    return p.lax.dot_general(lhs, rhs, dimension_numbers, **_asked(p, out_sharding))


@step("einsum")
def einsum(
    p: Program,
    *operands: Any,
    inputs: Sequence[Ints],
    output: Ints,
    out_sharding: Sharding | None = None,
) -> Any:
    return p.jnp.einsum(equation(inputs, output), *operands, **_asked(p, out_sharding))


def identity_of(p: Program, computation: str, x: Any) -> Any:
    """That of a sum, a maximum or a minimum, in the dtype of ``x``."""
    identity: Any = 0
    if computation != "add":
        # The dtype is the framework's to know, so the choice is made where the code runs.
        real = p.stage.let("real", p.jnp.issubdtype(x.dtype, p.jnp.floating))
        limits = p.stage.let("limits", [p.jnp.iinfo, p.jnp.finfo])[real](x.dtype)
        ends = [limits.min, -math.inf] if computation == "max" else [limits.max, math.inf]
        identity = p.stage.let("ends", ends)[real]
    return p.np.array(identity, x.dtype)


@step("reduce_window")
def reduce_window(p: Program, x: Any, computation: str, **window: Any) -> Any:
    initial = identity_of(p, computation, x)
    return p.lax.reduce_window(x, initial, getattr(p.lax, computation), **window)


@step("conv_general_dilated")
def conv_general_dilated(
    p: Program, lhs: Any, rhs: Any, dimension_numbers: Any, **rest: Any
) -> Any:
    numbers = p.lax.ConvDimensionNumbers(*dimension_numbers)
    return p.lax.conv_general_dilated(lhs, rhs, dimension_numbers=numbers, **rest)


@step("with_sharding_constraint")
def with_sharding_constraint(p: Program, x: Any, to: Sharding) -> Any:
    return p.lax.with_sharding_constraint(x, p.sharding(to))


@step("fori_loop")
def fori_loop(p: Program, *operands: Any, count: int, body: Body) -> Any:
    carried = result_count(body)

    def turn(number: Any, carry: Any) -> Any:
        carries = p.stage.unpack(["carry"] * carried, carry)
        return packed(p.evaluate(body, [p.jnp.int32(number), *carries, *operands[carried:]]))

    return p.lax.fori_loop(0, count, p.stage.function("turn", 2, turn), packed(operands[:carried]))


@step("vjp")
def vjp(p: Program, *operands: Any, body: Body, wrt: int | Ints) -> Any:
    pullback = Pullback(operands, body, wrt)

    def forward(*primals: Any) -> Any:
        return packed(p.evaluate(body, pullback.arguments(primals)))

    function = p.stage.function("forward", len(pullback.primals), forward)
    backward = p.jax.vjp(function, *pullback.primals)[1]
    return pullback.results(backward(packed(pullback.cotangents)))


@step("random_bits_xor")
def random_bits_xor(p: Program, seed: int, shape: Ints, dtype: str, to: Sharding) -> Any:
    random, bits = p.jax.random, p.stage.dtype(dtype)
    draw = p.stage.function("draw", 0, lambda: random.bits(random.key(seed), shape, bits))
    # Compiled ahead of time, it runs apart from the program that is being traced.
    alone = p.stage.let("alone", p.np.asarray(p.jax.jit(draw).lower().compile()()))
    # Without the barrier, the compiler would work the bits out before it partitions.
    key = random.key(p.lax.optimization_barrier(p.np.int32(seed)))
    return with_sharding_constraint(p, random.bits(key, shape, bits), to) ^ alone
