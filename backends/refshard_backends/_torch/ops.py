"""The ops, each as the call that a torch user would write. DTensor chooses the placements."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from refshard_backends._protocol.question import Body, Sharding
from refshard_backends._record.params import Ints, Pullback, equation
from refshard_backends._record.steps import Entry, within
from refshard_backends._torch.program import STEPS, Program


def _all_follow_terms(p: Program) -> bool:
    """Whether each step has an operand made from pending terms, where no Explicit rule binds."""
    derived = [False for _ in p.question.inputs]
    for each in p.question.steps:
        if each.op != "from_terms" and not any(derived[number] for number in each.args):
            return False
        pending = each.op != "reshard" and "out_sharding" not in each.params
        derived += [pending for _ in range(each.results)]
    return True


def op(name: str) -> Callable[[Entry], None]:
    """Registers an entry, and takes care of Explicit axes and ``out_sharding`` for it."""

    def register(entry: Entry) -> None:
        def untyped(
            p: Program, *args: Any, out_sharding: Sharding | None = None, **params: Any
        ) -> Any:
            typed = "explicit" in p.grid.types and not p.in_shard_map
            within("explicit-types", out_sharding or not typed or _all_follow_terms(p))
            result = entry(p, *args, **params)
            if out_sharding is None:
                return result
            return p.plain("as_asked")(result, p.placements(out_sharding))

        STEPS.add(name, untyped)

    return register


def _in_torch(name: str, p: Program, *operands: Any) -> Any:
    return getattr(p.torch, name)(*operands)


def _in_plain(name: str, *fixed: Any) -> Entry:
    return lambda p, *operands, **params: p.plain(name)(*operands, *fixed, **params)


_RENAMED = {"max": "maximum", "min": "minimum", "select": "where"}
for _name in (
    "add",
    "sub",
    "mul",
    "lt",
    "eq",
    "neg",
    "abs",
    "div",
    "exp",
    "log",
    "rsqrt",
    *_RENAMED,
):
    op(_name)(functools.partial(_in_torch, _RENAMED.get(_name, _name)))
for _name in ("broadcast_in_dim", "pad", "dynamic_slice", "dynamic_update_slice", "take"):
    op(_name)(_in_plain(_name))
for _name in ("dot_general", "reduce_prod", "gather", "top_k", "reshape"):
    op(_name)(_in_plain(_name))
for _name, _method in {"max": "amax", "min": "amin", "and": "all", "or": "any"}.items():
    op(f"reduce_{_name}")(_in_plain("reduce", _method))
for _name in ("cumsum", "cumprod", "cummax", "cummin"):
    op(_name)(_in_plain("cumulative", _name))
op("scatter")(_in_plain("index_put", False))
op("scatter_add")(_in_plain("index_put", True))


@op("reduce_sum")
def reduce_sum(p: Program, x: Any, axes: Ints) -> Any:
    return x.sum(axes, dtype=x.dtype) if axes else x  # to torch, no axes mean all


@op("convert_element_type")
def convert_element_type(p: Program, x: Any, new_dtype: str) -> Any:
    return x.to(p.dtype(new_dtype))


@op("transpose")
def transpose(p: Program, x: Any, permutation: Ints) -> Any:
    return x.permute(permutation)


@op("rev")
def rev(p: Program, x: Any, dimensions: Ints) -> Any:
    return x.flip(dimensions)


@op("roll")
def roll(p: Program, x: Any, shift: int, axis: int) -> Any:
    return x.roll(shift, axis)


@op("concatenate")
def concatenate(p: Program, *parts: Any, dimension: int) -> Any:
    return p.torch.cat(list(parts), dimension)


@op("slice")
def slice_(p: Program, x: Any, start_indices: Ints, limit_indices: Ints, strides: Ints) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides))]


@op("argmax")
def argmax(p: Program, x: Any, axis: int) -> Any:
    return x.argmax(axis).int()


@op("argmin")
def argmin(p: Program, x: Any, axis: int) -> Any:
    return x.argmin(axis).int()


@op("sort")
def sort(p: Program, x: Any, dimension: int, output: str) -> Any:
    ordered = x.sort(dim=dimension, stable=True)
    return ordered.values if output == "values" else ordered.indices.int()


@op("sort_key_val")
def sort_key_val(p: Program, keys: Any, values: Any, dimension: int) -> Any:
    ordered = p.stage.let("ordered", keys.sort(dim=dimension, stable=True))
    return ordered.values, values.gather(dimension, ordered.indices)


@op("einsum")
def einsum(p: Program, *operands: Any, inputs: Sequence[Ints], output: Ints) -> Any:
    return p.plain("einsum")(equation(inputs, output), *operands)


@op("with_sharding_constraint")
def with_sharding_constraint(p: Program, x: Any, to: Sharding) -> Any:
    return p.move(x, to)


_WITHOUT_GRADIENT = ("cumprod", "cummax", "cummin")


@op("vjp")
def vjp(p: Program, *operands: Any, body: Body, wrt: int | Ints) -> Any:
    within("cumulative-gradient", {s.op for s in body.steps}.isdisjoint(_WITHOUT_GRADIENT))
    pullback = Pullback(operands, body, wrt)
    leaves = [p.stage.let("leaf", x.detach().requires_grad_()) for x in pullback.primals]
    results = p.evaluate(body, pullback.arguments(leaves))
    return pullback.results(p.plain("gradients")(results, leaves, list(pullback.cotangents)))
