"""The other ways to run a module: unsharded, in float64, and with further results.

Each function changes the module that it is given, under the current MLIR context.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager

from refshard_backends._jax.shardy_partitioner import main_of

# Marks on the ops that `peel` copies: their turn in each loop, and that one tests for a next turn.
TURNS, TEST = "refshard.turns", "refshard.test"

_CALLERS = "refshard.callers"
_PEELED_TURNS = 4
_SHARDINGS = ("sdy.sharding", "mhlo.sharding")
_DONATIONS = ("tf.aliasing_output", "jax.buffer_donor")
_HINTS = ("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier", "@Sharding")
_ENTERS_MANUAL, _LEAVES_MANUAL = "@SPMDFullToShardShape", "@SPMDShardToFullShape"
# These mean what they do only in the dtypes that they were written with.
_FIXED_DTYPES = re.compile(
    r".*\.constant|stablehlo\.(bitcast_convert|rng.*)|chlo\.next_after|@(lapack_.*|ApproxTopK)"
)


def name_of(op: Any) -> str:
    """An op's name; for a custom call, ``@`` and its target."""
    name = str(op.operation.name)
    return f"@{op.attributes['call_target_name'].value}" if name.endswith("custom_call") else name


def attribute(op: Any, name: str, default: Any = "") -> Any:
    if name not in op.attributes:  # older bindings have no `get`
        return default
    return op.attributes[name]


def blocks_in(op: Any) -> Iterator[Any]:
    for region in op.regions:
        for block in region.blocks:
            yield block
            for inner in list(block.operations):
                yield from blocks_in(inner)


def ops_in(op: Any) -> list[Any]:
    return [inner for block in blocks_in(op) for inner in block.operations]


def steps_of(code: Any) -> list[Any]:
    """The ops of ``main``, and last its return."""
    return list(main_of(code).entry_block.operations)


def _drop(function: Any, side: str, names: Sequence[str]) -> None:
    if side in function.attributes:
        tables = function.attributes[side]
        kept = ({x.name: x.attr for x in table if x.name not in names} for table in tables)
        function.attributes[side] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, kept)))


def _bypass(op: Any) -> None:
    op.results[0].replace_all_uses_with(op.operands[0])
    op.operation.erase()


def _replace_after(op: Any, value: Any, build: Any) -> None:
    """Puts ``build(value)`` just after ``op``, and gives it every use of ``value``."""
    uses = [(use.owner, use.operand_number) for use in value.uses]
    with ir.InsertionPoint(op):
        new = build(value)
    new.owner.move_after(op)
    for owner, number in uses:
        owner.operands[number] = new


def _replicated(value: Any, mesh: str | None) -> Any:
    """The value under a constraint: Shardy's if there is a ``mesh``, and else GSPMD's."""
    name, attributes = "stablehlo.custom_call", {"call_target_name": '"Sharding"'}
    attributes["mhlo.sharding"] = '"{replicated}"'
    if mesh is not None:
        dims = ", ".join(["{}"] * value.type.rank)
        name, attributes = _HINTS[0], {"sharding": f"#sdy.sharding<{mesh}, [{dims}]>"}
    parsed = {key: ir.Attribute.parse(text) for key, text in attributes.items()}
    return ir.Operation.create(name, [value.type], [value], parsed).result


def _isolate(op: Any, mesh: str | None, operands: bool, results: bool) -> None:
    """Keeps a manual region's shardings from spreading to the ops around it."""
    for number, value in enumerate(list(op.operands) if operands else []):
        with ir.InsertionPoint(op):
            op.operands[number] = _replicated(value, mesh)
    for value in op.results if results else ():
        _replace_after(op, value, lambda each: _replicated(each, mesh))


def replicate_around(code: Any, name: str, place: str) -> None:
    """Constrains all that goes into and comes out of each op of that name and `place_of`."""
    ops = ops_in(code.operation)
    meshes = (f"@{op.attributes['sym_name'].value}" for op in ops if name_of(op) == "sdy.mesh")
    mesh = next(meshes, None)
    for op in ops:
        if name_of(op) == name and place_of(op) == place:
            _isolate(op, mesh, True, True)


def _is_nested(op: Any) -> bool:
    parent = op.operation.parent
    return parent is not None and (parent.name == "sdy.manual_computation" or _is_nested(parent))


def has_manual_code(code: Any) -> bool:
    names = set(map(name_of, ops_in(code.operation)))
    return not names.isdisjoint(("sdy.manual_computation", _ENTERS_MANUAL, _LEAVES_MANUAL))


def unshard(code: Any) -> None:
    """Leaves nothing split but the manual regions, which need their devices to mean anything."""
    manual = has_manual_code(code)
    for op in ops_in(code.operation):
        name = name_of(op)
        marked = str(attribute(op, "mhlo.sharding"))
        users = [name_of(use.owner) for value in op.results for use in value.uses]
        if name == "sdy.manual_computation":
            if not _is_nested(op):
                listed = str(op.attributes["out_shardings"]) + str(op.attributes["in_shardings"])
                _isolate(op, re.findall(r"<(@[^,]+|mesh<.*?>),", listed)[0], True, True)
        elif name == _LEAVES_MANUAL or _ENTERS_MANUAL in users:
            if "manual" not in marked:
                _isolate(op, None, name != _LEAVES_MANUAL, name == _LEAVES_MANUAL)
        elif "manual" in marked:
            continue
        elif name in _HINTS:
            _bypass(op)
        elif name == "sdy.sharding_group" or (name == "sdy.mesh" and not manual):
            op.operation.erase()
        else:
            for key in (key for key in _SHARDINGS if key in op.attributes):
                del op.attributes[key]
            if name == "func.func" and "manual" not in str(attribute(op, "arg_attrs")):
                _drop(op, "arg_attrs", (*_SHARDINGS, *_DONATIONS))
                _drop(op, "res_attrs", _SHARDINGS)
    if not manual:
        one = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 1)
        code.operation.attributes["mhlo.num_partitions"] = one


def _wide(kind: Any) -> Any:
    if not isinstance(kind, ir.RankedTensorType):
        return kind
    element = str(kind.element_type)
    wider = "complex<f64>" if element.startswith("complex") else "f64"
    is_float = element.startswith(("f", "bf", "complex"))
    return ir.RankedTensorType.get(kind.shape, ir.Type.parse(wider)) if is_float else kind


def widen(code: Any) -> None:
    """Gives every float 64 bits. An op that cannot take them gets conversions round it."""
    ops = ops_in(code.operation)
    fixed = [
        (op, [x.type for x in op.operands]) for op in ops if _FIXED_DTYPES.fullmatch(name_of(op))
    ]
    for block in blocks_in(code.operation):
        for value in block.arguments:
            value.set_type(_wide(value.type))
    for op in ops:
        name = name_of(op)
        if name == "func.func":
            sides = ([_wide(each) for each in side] for side in (op.type.inputs, op.type.results))
            op.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*sides))
        elif name == "stablehlo.reduce_precision":
            _bypass(op)
        elif not _FIXED_DTYPES.fullmatch(name):
            for value in op.results:
                value.set_type(_wide(value.type))
            if "algorithm" in op.attributes:  # it names the dtypes of a product
                del op.attributes["algorithm"]
    for op, _ in fixed:
        for value in (each for each in op.results if _wide(each.type) != each.type):
            _replace_after(op, value, lambda each: stablehlo.convert(_wide(each.type), each))
    for op, kinds in fixed:
        for number, kind in enumerate(kinds):
            if op.operands[number].type != kind:
                with ir.InsertionPoint(op):
                    op.operands[number] = stablehlo.convert(kind, op.operands[number])


def add_results(code: Any, values: Sequence[Any], keep: bool) -> None:
    """Makes ``main`` return these values: after its own results if it is to ``keep`` those."""
    main, old = main_of(code), steps_of(code)[-1]
    own = list(old.operands)
    tables = list(main.attributes["res_attrs"]) if "res_attrs" in main.attributes else []
    tables = tables or [ir.DictAttr.get()] * len(own)
    asked = dict(zip(own, tables, strict=True))
    results = [*own, *values] if keep else list(values)
    marks = [*(tables if keep else []), *(asked.get(each, ir.DictAttr.get()) for each in values)]
    with ir.InsertionPoint(old):
        ir.Operation.create("func.return", operands=results)
    old.operation.erase()
    signature = ir.FunctionType.get(list(main.type.inputs), [each.type for each in results])
    main.attributes["function_type"] = ir.TypeAttr.get(signature)
    main.attributes["res_attrs"] = ir.ArrayAttr.get(marks)
    _drop(main, "arg_attrs", _DONATIONS)


def _copy_before(place: Any, op: Any, region: int, arguments: Sequence[Any]) -> Any:
    """Copies the ops of a region, given these arguments. It returns those, and their results."""
    copy = op.operation.clone(ir.InsertionPoint(place))
    block = copy.regions[region].blocks[0]
    for old, new in zip(block.arguments, arguments, strict=True):
        old.replace_all_uses_with(new)
    *ops, end = block.operations
    for each in ops:
        each.move_before(copy)
    results = list(end.operands)
    copy.erase()
    return ops, results


def place_of(op: Any) -> str:
    """The location of an op, and then those of the calls that it was inlined from."""
    return f"{op.location}{attribute(op, _CALLERS, ir.StringAttr.get('')).value}"


def inline(code: Any) -> None:
    """Leaves no call in ``main``. MLIR's own pass skips a function that has a constraint."""
    functions = ir.SymbolTable(code.operation)
    while calls := [op for op in ops_in(main_of(code)) if name_of(op) == "func.call"]:
        for call in calls:
            callee, callers = functions[call.attributes["callee"].value], place_of(call)
            ops, results = _copy_before(call, callee, 0, list(call.operands))
            for op in (inner for each in ops for inner in (each, *ops_in(each))):
                op.attributes[_CALLERS] = ir.StringAttr.get(callers)
            for old, new in zip(call.results, results, strict=True):
                old.replace_all_uses_with(new)
            call.operation.erase()
    PassManager.parse("builtin.module(symbol-dce)").run(code.operation)


def peel(code: Any, number: int) -> None:
    """Puts a copy of the first turns of a loop before it, where their values can be watched."""
    loop = steps_of(code)[number]
    carried, outer = list(loop.operands), list(attribute(loop, TURNS, ()))
    for turn in range(_PEELED_TURNS):
        tests, (goes_on,) = _copy_before(loop, loop, 0, carried)
        body, carried = _copy_before(loop, loop, 1, carried)
        if tests:
            goes_on.owner.attributes[TEST] = ir.UnitAttr.get()
        for op in (*tests, *body):
            op.attributes[TURNS] = ir.DenseI64ArrayAttr.get([turn, *outer])


def cut_after(code: Any, last: int) -> None:
    """Ends ``main`` after step ``last``, with the values that later steps would have read."""
    steps = steps_of(code)
    later = steps[last + 1 :]
    read = {x for op in later for each in (op, *ops_in(op)) for x in each.operands}
    live = [x for op in steps[: last + 1] for x in op.results if x in read]
    add_results(code, live, keep=False)
    for op in reversed(later[:-1]):
        op.operation.erase()
