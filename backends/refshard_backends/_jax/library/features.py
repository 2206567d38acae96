"""What known failures match in a call: its functions, its traits, and the steps that it traces to.

Steps and their triggers have the names that they have in cases (docs/reference/features.md), so a
listed defect of `pad` also excuses a function that pads in that way.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from refshard_backends._jax.check.rewriting import all_eqns, body_of, is_elementwise
from refshard_backends._jax.library.call import DTYPES, Call


def _triggers(op: str, eqn: Any) -> dict[str, bool]:
    params = eqn.params
    if op == "pad":
        dims = list(zip(eqn.invars[0].aval.shape, params["padding_config"], strict=True))
        return {
            "negative-padding": any(min(low, high) < 0 for _, (low, high, _) in dims),
            "interior-padding": any(inner for _, (_, _, inner) in dims),
            "interior-and-low": any(inner and low > 0 for _, (low, _, inner) in dims),
            "interior-single": any(inner and extent == 1 for extent, (_, _, inner) in dims),
            "shift": any(low == -high != 0 and not inner for _, (low, high, inner) in dims),
        }
    if op == "slice":
        strides = zip(params["strides"] or (), eqn.outvars[0].aval.shape, strict=False)
        taken = [extent for stride, extent in strides if stride > 1]
        return {"strided": bool(taken), "strided-single": 1 in taken}
    if op == "gather" or op.startswith("scatter"):
        return {
            "batched": bool(params["dimension_numbers"].operand_batching_dims),
            "index-vectors": eqn.invars[1].aval.shape[-1] > 1,
        }
    if op == "select_and_scatter_add":
        windows = zip(params["window_dimensions"], params["window_strides"], strict=True)
        return {"dense": any(window > 1 and stride == 1 for window, stride in windows)}
    if op == "conv_general_dilated":
        return {
            "feature-groups": params["feature_group_count"] > 1,
            "batch-groups": params["batch_group_count"] > 1,
            "base-dilation": max(params["lhs_dilation"], default=1) > 1,
            "padding": any(map(any, params["padding"])),
        }
    return {}


def _of_steps(jaxpr: Any) -> Iterator[str]:
    for eqn in all_eqns(jaxpr):
        op = eqn.primitive.name.replace("-", "_")
        if op == "sharding_constraint":  # a call has one only where a spec does not divide
            yield "with_sharding_constraint:uneven"
        elif not is_elementwise(eqn) and body_of(eqn) is None:
            yield f"op:{op}"
            yield from (f"{op}:{name}" for name, has in _triggers(op, eqn).items() if has)


def features_of(call: Call, jaxpr: Any) -> list[str]:
    specs = [*(x.spec for x in call.operands), call.cotangent, call.out or ()]
    traits = {
        "op:vjp": bool(call.wrt),
        "op:vmap": call.vmap,
        "library:two-axes": len(call.mesh) > 1,
        "spec:tuple": any(len(axes) > 1 for spec in specs for axes in spec),
        "corner:odd-mesh": any(size.bit_count() > 1 for _, size in call.mesh),
        "library:nan": any("nan" in each.values for each in call.operands),
    }
    found = {
        "jit",
        *(f"library:{name}" for name in call.functions()),
        *(f"dtype:{DTYPES[x.dtype]}" for x in call.operands if x.dtype not in ("f32", "s32")),
        *(name for name, has in traits.items() if has),
        *_of_steps(jaxpr),
    }
    return sorted(found)
