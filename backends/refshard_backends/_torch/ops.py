"""The ops, each as the call that a torch user would write. DTensor chooses the placements."""

from __future__ import annotations

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

from refshard_backends._protocol.question import Body, Sharding
from refshard_backends._record.stage import within
from refshard_backends._torch.program import STEPS, Program

Ints = Sequence[int]


def op(name: str) -> Callable[[Callable[..., Any]], None]:
    def register(entry: Callable[..., Any]) -> None:
        def untyped(
            p: Program, *args: Any, out_sharding: Sharding | None = None, **params: Any
        ) -> Any:
            within("explicit-types", out_sharding or "explicit" not in p.grid.types)
            result = entry(p, *args, **params)
            if out_sharding is None:
                return result
            return p.plain("as_asked")(result, p.placements(out_sharding))

        STEPS[name] = untyped

    return register


def _in_torch(name: str, p: Program, *operands: Any) -> Any:
    return getattr(p.torch, name)(*operands)


def _in_plain(name: str, *fixed: Any) -> Callable[..., Any]:
    return lambda p, *operands, **params: p.plain(name)(*operands, *fixed, **params)


_RENAMED = {"max": "maximum", "min": "minimum", "select": "where"}
for _name in ("add", "sub", "mul", "lt", "eq", "neg", "abs", *_RENAMED):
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


@op("einsum")
def einsum(p: Program, *operands: Any, inputs: Sequence[Ints], output: Ints) -> Any:
    *given, wanted = ("".join(string.ascii_lowercase[n] for n in at) for at in (*inputs, output))
    return p.plain("einsum")(f"{','.join(given)}->{wanted}", *operands)


@op("with_sharding_constraint")
def with_sharding_constraint(p: Program, x: Any, to: Sharding) -> Any:
    return p.move(x, to)


@op("vjp")
def vjp(p: Program, cotangent: Any, *operands: Any, body: Body, wrt: int) -> Any:
    leaf = p.stage.let("leaf", operands[wrt].detach().requires_grad_())
    result = p.evaluate(body.steps, [*operands[:wrt], leaf, *operands[wrt + 1 :]])
    return p.torch.autograd.grad(result, leaf, cotangent, materialize_grads=True)[0]
