"""What may trigger a defect in a library call, and the simpler calls to try in its place."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from refshard_backends._torch.check.call import DTYPES, Call, Operand


def compact(tree: ast.AST) -> str:
    return ast.unparse(tree).replace(", ", ",")


def _operand_features(operand: Operand, mesh: tuple[int, ...]) -> Iterator[str]:
    ways = [1] * len(operand.shape)
    for placement, size in zip(operand.placements, mesh, strict=True):
        if placement[0] == "P":
            yield from ("operand:partial", f"operand:partial-{placement[1:]}")
        elif placement[0] == "S":
            ways[int(placement[1])] *= size
            yield "operand:split"
    for extent, count in zip(operand.shape, ways, strict=True):
        if extent % count:
            yield "operand:uneven"
        if count > 1 and math.ceil(extent / count) * (count - 1) >= extent:
            yield "operand:empty-shard"
    dtype = DTYPES[operand.dtype]
    if set(operand.placements) != {"R"} and not dtype.is_floating_point:
        yield "operand:complex" if dtype.is_complex else "operand:integer"


def features_of(call: Call) -> list[str]:
    functions = call.functions()
    found = {f"library:{name}" for name in functions}
    found |= {each for x in call.operands for each in _operand_features(x, call.mesh)}
    found |= {f"way:{way.partition('=')[0]}" for way in call.ways}
    found |= {f"argument:{name}" for name in re.findall(r"(\w+)=", call.expression)}
    if any(re.search(r"[^_]_$", name) for name in functions):
        found.add("way:in-place")
    if len(call.mesh) > 1:
        found.add("mesh:several-axes")
    return sorted(found)


def _with_operand(call: Call, at: int, operand: Operand) -> Call:
    return replace(call, operands=(*call.operands[:at], operand, *call.operands[at + 1 :]))


def _without_unused(call: Call) -> Call:
    used = sorted({int(at) for at in re.findall(r"\bv(\d+)\b", call.expression)})
    expression = re.sub(r"\bv(\d+)\b", lambda m: f"v{used.index(int(m[1]))}", call.expression)
    wrt = "+".join(str(used.index(at)) for at in call.wrt if at in used)
    ways = [f"grad={wrt}" if way.startswith("grad=") else way for way in call.ways]
    operands = tuple(call.operands[at] for at in used)
    return Call(call.mesh, operands, expression, tuple(way for way in ways if way != "grad="))


def _simpler_expressions(call: Call) -> Iterator[Call]:
    tree = ast.parse(call.expression, mode="eval").body
    parts: list[ast.expr] = []
    if isinstance(tree, ast.Tuple):
        parts = tree.elts
    elif isinstance(tree, ast.Call):
        if isinstance(tree.func, ast.Attribute) and isinstance(tree.func.value, ast.Call):
            parts.append(tree.func.value)
        for dropped in tree.keywords:
            kept = [each for each in tree.keywords if each is not dropped]
            parts.append(ast.Call(tree.func, tree.args, kept))
        if len(tree.args) > 1:
            parts.append(ast.Call(tree.func, tree.args[:-1], tree.keywords))
    for part in parts:
        yield _without_unused(replace(call, expression=compact(part)))


def _simpler_placements(call: Call) -> Iterator[Call]:
    for axis in range(len(call.mesh) if len(call.mesh) > 1 else 0):
        kept = (replace(x, placements=x.placements[axis : axis + 1]) for x in call.operands)
        yield replace(call, mesh=call.mesh[axis : axis + 1], operands=tuple(kept))
    if max(call.mesh) > 2:
        yield replace(call, mesh=(2,) * len(call.mesh))
    for at, x in enumerate(call.operands):
        for axis in (axis for axis, each in enumerate(x.placements) if each != "R"):
            placements = (*x.placements[:axis], "R", *x.placements[axis + 1 :])
            yield _with_operand(call, at, replace(x, placements=placements))


def _cropped(x: Operand, shape: list[int]) -> Operand:
    if x.values is None:
        return replace(x, shape=tuple(shape))
    return Operand.of(x.tensor()[tuple(map(slice, shape))], x.placements)


def _smaller_operands(call: Call) -> Iterator[Call]:
    """Dimensions of one extent shrink together, since they are likely to have to match."""
    for old in sorted({n for x in call.operands for n in x.shape}, reverse=True):
        for new in (each for each in (2, 4, 3) if each < old):
            shapes = ([new if n == old else n for n in x.shape] for x in call.operands)
            yield replace(call, operands=tuple(map(_cropped, call.operands, shapes)))
    for dim in range(max(len(x.shape) for x in call.operands)):
        for new in (1, 2):
            shapes = (
                [min(n, new) if at == dim else n for at, n in enumerate(x.shape)]
                for x in call.operands
            )
            yield replace(call, operands=tuple(map(_cropped, call.operands, shapes)))
    for at, x in enumerate(call.operands):
        if DTYPES[x.dtype].is_floating_point:  # other operands may be indices
            yield _with_operand(call, at, replace(x, values=None))


def simpler_calls(call: Call) -> list[Call]:
    """The boldest first. None gains a feature, so shrinking does not slip into another defect."""
    fewer_ways = [
        replace(call, ways=tuple(each for each in call.ways if each != way)) for way in call.ways
    ]
    found = [*fewer_ways, *_simpler_placements(call), *_simpler_expressions(call)]
    own = set(features_of(call))
    return [
        each
        for each in (*found, *(_smaller_operands(call) if call.operands else ()))
        if each != call and each.operands and own.issuperset(features_of(each))
    ]
