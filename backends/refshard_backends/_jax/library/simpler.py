"""Simpler calls to try in the place of one that fails, the boldest first."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from refshard_backends._jax.library.call import Call, Operand, Spec


def _with_expression(call: Call, tree: ast.AST) -> Call:
    """Operands that are no longer used go, and the rest are numbered again."""
    text = ast.unparse(tree).replace(", ", ",")
    kept = sorted(set(map(int, re.findall(r"\bv(\d+)\b", text))))
    return replace(
        call,
        operands=tuple(call.operands[at] for at in kept),
        expression=re.sub(r"\bv(\d+)\b", lambda name: f"v{kept.index(int(name[1]))}", text),
        wrt=tuple(kept.index(at) for at in call.wrt if at in kept),
    )


def _with_operand(call: Call, at: int, operand: Operand) -> Call:
    return replace(call, operands=(*call.operands[:at], operand, *call.operands[at + 1 :]))


def _with_specs(call: Call, change: Callable[[Spec], Spec]) -> Call:
    operands = tuple(replace(x, spec=change(x.spec)) for x in call.operands)
    out = None if call.out is None else change(call.out)
    return replace(call, operands=operands, cotangent=change(call.cotangent), out=out)


def _on_axis(call: Call, axis: str) -> Call:
    """The axis alone, under the name x."""

    def change(spec: Spec) -> Spec:
        return tuple(("x",) if axis in axes else () for axes in spec)

    return replace(_with_specs(call, change), mesh=(("x", dict(call.mesh)[axis]),))


def _without_dimension(call: Call, dim: int, kept: int) -> Call:
    """Takes it from the operands of the highest rank, or under `vmap` the batch from all."""
    rank = 1 if call.vmap and dim == 0 else max(len(x.shape) for x in call.operands)
    operands = tuple(
        Operand.of(np.asarray(x.array().take(kept, dim)), x.spec[:dim] + x.spec[dim + 1 :])
        if len(x.shape) >= rank
        else x
        for x in call.operands
    )
    out = call.out and call.out[:dim] + call.out[dim + 1 :]
    cotangent = call.cotangent[:dim] + call.cotangent[dim + 1 :]
    vmap = call.vmap and dim > 0
    return replace(call, operands=operands, out=out, cotangent=cotangent, vmap=vmap)


def _shortened(call: Call, old: int, new: int) -> Call:
    """Equal extents change together, since the function may need them to be equal."""

    def cut(x: Operand) -> Operand:
        if not x.values:
            return replace(x, shape=tuple(new if extent == old else extent for extent in x.shape))
        box = tuple(slice(new if extent == old else extent) for extent in x.shape)
        return Operand.of(np.asarray(x.array()[box]), x.spec)

    return replace(call, operands=tuple(map(cut, call.operands)))


def _simpler_expressions(call: Call) -> Iterator[Call]:
    """Without one keyword, or with an operand in the place of an inner call on it."""
    for inner in re.finditer(r"(?<=[(,\[])jnp\.\w+\((v\d+)[^()v]*\)", call.expression):
        text = call.expression[: inner.start()] + inner[1] + call.expression[inner.end() :]
        yield replace(call, expression=text)
    for at in range(sum(isinstance(node, ast.keyword) for node in ast.walk(call.tree()))):
        tree = call.tree()
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        node, keyword = [(node, keyword) for node in calls for keyword in node.keywords][at]
        node.keywords.remove(keyword)
        yield _with_expression(call, tree)


def _candidates(call: Call) -> Iterator[Call]:
    yield replace(call, wrt=())
    if len(call.wrt) > 1:
        yield from (replace(call, wrt=(at,)) for at in call.wrt)
    if len(call.mesh) > 1:
        yield from (_on_axis(call, axis) for axis, _ in call.mesh)
    yield replace(call, mesh=tuple((axis, min(size, 2)) for axis, size in call.mesh))
    yield from _simpler_expressions(call)
    is_empty = any(0 in x.shape for x in call.operands)
    for dim in range(0 if is_empty else max((len(x.shape) for x in call.operands), default=0)):
        yield _without_dimension(call, dim, 0)
        if any("nan" in x.values for x in call.operands):  # which the first row may lack
            yield _without_dimension(call, dim, -1)
    for at, x in enumerate(call.operands):
        yield _with_operand(call, at, replace(x, spec=((),) * len(x.shape)))
    yield replace(call, cotangent=())
    yield replace(call, out=None)
    for old in sorted({extent for x in call.operands for extent in x.shape}, reverse=True):
        yield from (_shortened(call, old, new) for new in (2, 3, 4, old - 1) if 1 < new < old)
    for at, x in enumerate(call.operands):
        yield _with_operand(call, at, replace(x, values=""))
        if x.dtype not in ("f32", "s32"):
            plain = x.array().real.astype("float32" if x.dtype == "c64" else "int32")
            yield _with_operand(call, at, Operand.of(plain, x.spec))


def simpler_ids(call: Call) -> list[str]:
    return list(dict.fromkeys(each.id for each in _candidates(call) if each.id != call.id))
