"""Running a module on several partitions as the StableHLO specification says.

Each ordinary op goes to StableHLO's reference interpreter. Control flow, collectives and manual
computations are done here, since that interpreter needs a core for each partition.
"""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo
from numpy.typing import NDArray

from refshard_backends._jax.modules import compile_module
from refshard_backends._protocol.question import numpy_dtype

# One value of the program: what each partition holds.
Held = list[Any]

_DTYPES = {"i1": "bool", "bf16": "bfloat16", "f8E4M3FN": "float8_e4m3fn", "f8E5M2": "float8_e5m2"}
_DTYPES |= {"complex<f32>": "complex64", "complex<f64>": "complex128"}
_KINDS = {"i": "int", "ui": "uint", "f": "float"}
_REDUCERS = {
    "add": np.add,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
# Ops and custom calls that say where a value lies, and leave it as it is.
_MARKS = re.compile(
    r"sdy\.(?!manual_computation|constant|named_computation).*|mhlo\.copy|"
    r"stablehlo\.optimization_barrier|@(Sharding|xla\.sdy\.FuncResultSharding|"
    r"annotate_device_placement)"
)
# The reference interpreter lacks these. XLA runs each alone, on one device.
_FOR_XLA = re.compile(
    r"chlo\..*|stablehlo\.(rng_bit_generator|fft|cholesky|triangular_solve|dot)|"
    r"@(lapack_.*|mhlo\..*|TopK)"
)
_SHARDINGS = ("sdy.sharding", "sdy.sharding_rule", "mhlo.sharding")
_AXIS = re.compile(r'"([^"]*)"(?:(?::|, sub_axis_info = )\((\d+)\)(\d+))?')
_MOST_ITERATIONS = 10_000
_MOST_ELEMENTS = 2**18


def dtype_of(tensor: Any) -> np.dtype[Any]:
    name = str(tensor.element_type)
    return numpy_dtype(_DTYPES.get(name) or re.sub(r"^\D+", lambda m: _KINDS[m[0]], name))


def _array(attribute: Any) -> NDArray[Any]:
    """The elements of an attribute, which must be integers or floats of 32 bits or more."""
    tensor = ir.RankedTensorType(attribute.type)
    if 0 in tensor.shape:
        return np.zeros(tensor.shape, dtype_of(tensor))
    return np.array(ir.DenseElementsAttr(attribute)).astype(dtype_of(tensor)).reshape(tensor.shape)


def _readable(value: Any) -> list[Any]:
    """Adds the ops that make a value fit for `_array`: a complex one comes in two parts."""
    dtype = dtype_of(value.type)
    if dtype.kind == "c":
        return [stablehlo.real(value), stablehlo.imag(value)]
    if dtype.kind in "iuf" and dtype.itemsize >= 4:
        return [value]
    return [stablehlo.convert(ir.RankedTensorType.get(value.type.shape, ir.F64Type.get()), value)]


def _joined(parts: Iterator[NDArray[Any]], tensor: Any) -> NDArray[Any]:
    """The inverse of `_readable`, which takes what it needs of ``parts``."""
    array = next(parts).astype(dtype_of(tensor))
    if array.dtype.kind == "c":
        array.imag = next(parts)
    return array


def _attribute(value: Any) -> Any:
    array = np.array(value, order="C")
    if array.dtype != bool or array.size == 0:
        return mlir.ir_attribute(array)
    tensor = "x".join([*map(str, array.shape), "i1"])  # older releases pack bits wrongly
    return ir.Attribute.parse(f"dense<{json.dumps(array.tolist())}> : tensor<{tensor}>")


def _title(op: Any) -> str:
    """An op's name; for a custom call, ``@`` and its target."""
    is_custom = op.name == "stablehlo.custom_call"
    return f"@{op.attributes['call_target_name'].value}" if is_custom else str(op.name)


def _is_reshape(bitcast: Any) -> bool:
    """Whether it keeps the dtype, and both of its sides are row-major."""
    sides = [name for name in ("source_layout", "result_layout") if name in bitcast.attributes]
    orders = [np.array(bitcast.attributes[name]).tolist() for name in sides]
    same = bitcast.operands[0].type.element_type == bitcast.result.type.element_type
    return same and all(order == sorted(order, reverse=True) for order in orders)


def _evaluator(module: Any, title: str) -> Callable[[list[Any]], list[NDArray[Any]]]:
    """A function that runs the module, which holds one op of this title, on NumPy arrays."""
    if _FOR_XLA.fullmatch(title):
        device = jax.local_devices()[0]
        executable = compile_module(module, [device], {})

        def on_one_device(given: list[Any]) -> list[NDArray[Any]]:
            results = executable.execute_sharded(jax.device_put(given, device))
            return [np.asarray(x) for (x,) in results.disassemble_into_single_device_arrays()]

        return on_one_device
    if not title.startswith("stablehlo.") or "stablehlo.custom_call" in str(module):
        raise NotImplementedError(f"the interpreter lacks {title}")  # it would end the process
    return lambda given: list(map(_array, stablehlo.eval_module(module, [*map(_attribute, given)])))


class _Grid:
    """A mesh, read from its text in Shardy's form or StableHLO's."""

    def __init__(self, text: str) -> None:
        self.sizes = {
            n: int(size) for n, size in re.findall(r'"([^"]*)"(?:=|, size = )(\d+)', text)
        }
        listed = re.search(r"device_ids ?= ?(?:dense<)?\[(.*?)\]", text)
        count = math.prod(self.sizes.values())
        self.partitions = list(map(int, listed[1].split(",") if listed else range(count)))

    def groups(self, axes: Sequence[tuple[str, str, str]]) -> list[list[int]]:
        """The partitions that differ only along these axes or sub-axes, the first axis major."""
        found: dict[int, dict[int, int]] = {}
        for position, partition in enumerate(self.partitions):
            rest, rank = position, 0
            for name, before, part in axes:
                size, later = int(part or self.sizes[name]), list(self.sizes).index(name)
                stride = math.prod(list(self.sizes.values())[later:]) // (int(before or 1) * size)
                coordinate = position // stride % size
                rest, rank = rest - coordinate * stride, rank * size + coordinate
            found.setdefault(rest, {})[rank] = partition
        return [[group[rank] for rank in sorted(group)] for group in found.values()]


class Interpreter:
    """Raises `NotImplementedError` for an op whose meaning it does not know."""

    def __init__(self, module: Any, partitions: int) -> None:
        self.symbols = ir.SymbolTable(module.operation)
        self.partitions = range(partitions)
        self.values: dict[Any, Held] = {}

    def call(self, name: str, arguments: Sequence[Held]) -> list[Held]:
        return self.region(self.symbols[name].regions[0], arguments)

    def region(self, region: Any, arguments: Sequence[Held]) -> list[Held]:
        block = region.blocks[0]
        self.values.update(zip(block.arguments, arguments, strict=True))
        *ops, last = (each.operation for each in block.operations)
        for op in ops:
            results = self.apply(op, [self.values[each] for each in op.operands])
            self.values.update(zip(op.results, results, strict=False))
        return [self.values[each] for each in last.operands]

    def apply(self, op: Any, operands: list[Held]) -> list[Held]:
        name, attributes = op.name, op.attributes
        if _MARKS.fullmatch(_title(op)):
            return operands
        short = name.partition(".")[2]
        if short in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
            return [self.collective(op, short, each) for each in operands]
        match short:
            case "call":
                return self.call(attributes["callee"].value, operands)
            case "composite":
                return self.call(attributes["decomposition"].value, operands)
            case "fusion" | "named_computation":
                return self.region(op.regions[0], operands)
            case "constant" if name != "stablehlo.constant":
                text = re.sub(r".*?dense<", "%c = stablehlo.constant dense<", str(op), count=1)
                own = ir.Module.parse(text)
                return self.ordinary(own.body.operations[0].operation, [])
            case "partition_id":
                return [[np.array(each, np.uint32) for each in self.partitions]]
            case "replica_id":
                return [[np.array(0, np.uint32)] * len(self.partitions)]
            case "bitcast" if _is_reshape(op):
                return [[each.reshape(op.result.type.shape) for each in operands[0]]]
            case "tuple":
                return [[tuple(x[each] for x in operands) for each in self.partitions]]
            case "get_tuple_element":
                return [[each[attributes["index"].value] for each in operands[0]]]
            case "while":
                return self.loop(op, operands)
            case "case" | "if":
                return self.branch(op, operands[0])
            case "collective_permute":
                pairs = _array(attributes["source_target_pairs"]).tolist()
                received = {to: operands[0][source] for source, to in pairs}
                return [[received.get(at, np.zeros_like(x)) for at, x in enumerate(operands[0])]]
            case "manual_computation":
                return self.manual(op, operands)
        return self.ordinary(op, operands)

    def ordinary(self, op: Any, operands: list[Held]) -> list[Held]:
        types = [[each.type for each in side] for side in (op.operands, op.results)]
        if any(math.prod(each.shape) > _MOST_ELEMENTS for each in types[1]):
            raise NotImplementedError("a value is too large to interpret")
        module = ir.Module.create()
        main: Any = func.FuncOp("main", tuple(types), ip=ir.InsertionPoint(module.body))
        with ir.InsertionPoint(main.add_entry_block()):
            copy = op.clone().operation
            for number, argument in enumerate(main.arguments):
                copy.operands[number] = argument
            returned = [part for each in copy.results for part in _readable(each)]
            func.ReturnOp(returned)
        signature = ir.FunctionType.get(types[0], [each.type for each in returned])
        main.attributes["function_type"] = ir.TypeAttr.get(signature)
        for name in _SHARDINGS:  # they name a mesh that this module lacks
            if name in copy.attributes:
                del copy.attributes[name]
        module.operation.verify()  # which also refuses a region that uses outer values
        if all(0 in each.shape for each in types[1]):
            return [[np.zeros(t.shape, dtype_of(t))] * len(self.partitions) for t in types[1]]
        evaluate = _evaluator(module, _title(op))

        known: dict[tuple[bytes, ...], list[NDArray[Any]]] = {}  # partitions often hold the same
        rows = []
        for at in self.partitions:
            given = [np.array(x[at], order="C") for x in operands]
            key = tuple(each.tobytes() for each in given)
            if key not in known:
                parts = iter(evaluate(given))
                known[key] = [_joined(parts, each) for each in types[1]]
            rows.append(known[key])
        return list(map(list, zip(*rows, strict=True)))

    def loop(self, op: Any, state: list[Held]) -> list[Held]:
        for _ in range(_MOST_ITERATIONS):
            going = set(map(bool, self.region(op.regions[0], state)[0]))
            if going == {False}:
                return state
            if going != {True}:
                raise NotImplementedError("the partitions leave a loop at different times")
            state = self.region(op.regions[1], state)
        raise NotImplementedError("a loop does not end")

    def branch(self, op: Any, selector: Held) -> list[Held]:
        count = len(op.regions)
        if op.name.endswith("if"):
            chosen = [int(not each) for each in selector]
        else:
            chosen = [int(each) if 0 <= each < count else count - 1 for each in selector]
        taken = {number: self.region(op.regions[number], ()) for number in set(chosen)}
        return [
            [taken[number][result][at] for at, number in enumerate(chosen)]
            for result in range(len(op.results))
        ]

    def grid(self, text: str) -> _Grid:
        named = re.search(r"@(\w+)", text)
        return _Grid(str(self.symbols[named[1]].attributes["mesh"]) if named else text)

    def groups(self, op: Any) -> list[list[int]]:
        given = op.attributes["replica_groups"]
        if "replica_group_mesh_axes" in str(given):
            mesh, _, axes = str(given).rpartition(", axes = ")
            return self.grid(mesh).groups(_AXIS.findall(axes))
        groups = [[each for each in group if each >= 0] for group in _array(given).tolist()]
        # Otherwise they number the one replica, whose partitions all take part.
        return groups if sum(map(len, groups)) > 1 else [list(self.partitions)]

    def collective(self, op: Any, kind: str, x: Held) -> Held:
        def dimension(name: str) -> int:
            return int(op.attributes[name].value)

        result = list(x)
        for group in self.groups(op):
            blocks, count = [x[each] for each in group], len(group)
            if kind == "all_gather":
                given = [np.concatenate(blocks, dimension("all_gather_dim"))] * count
            elif kind == "all_to_all":
                parts = [np.split(each, count, dimension("split_dimension")) for each in blocks]
                joined = dimension("concat_dimension")
                given = [np.concatenate(each, joined) for each in zip(*parts, strict=True)]
            else:
                reducer, *others = (each.name for each in op.regions[0].blocks[0].operations)
                if len(others) > 1 or reducer.partition(".")[2] not in _REDUCERS:
                    raise NotImplementedError("the interpreter lacks this reduction")
                total = functools.reduce(_REDUCERS[reducer.partition(".")[2]], blocks)
                given = [total] * count
                if kind == "reduce_scatter":
                    given = np.split(total, count, dimension("scatter_dimension"))
            for partition, block in zip(group, given, strict=True):
                result[partition] = block
        return result

    def manual(self, op: Any, operands: list[Held]) -> list[Held]:
        manual = {name for name, _, _ in _AXIS.findall(str(op.attributes["manual_axes"]))}

        def moved(values: list[Held], side: str) -> list[Held]:
            shardings = re.findall(r"<(@\w+|mesh<.*?>), (.*?)>", str(op.attributes[side]))
            values = list(map(list, values))
            for x, (mesh, spec) in zip(values, shardings, strict=True):
                if "unreduced" in spec:
                    raise NotImplementedError("the interpreter lacks pending reductions")
                for dimension, entry in enumerate(re.findall(r"\{.*?\}", spec[: spec.find("]")])):
                    axes = [each for each in _AXIS.findall(entry) if each[0] in manual]
                    for group in self.grid(mesh).groups(axes):
                        blocks = [x[each] for each in group]
                        for rank, at in enumerate(group):
                            if side == "in_shardings":
                                x[at] = np.split(blocks[rank], len(group), dimension)[rank]
                            else:
                                x[at] = np.concatenate(blocks, dimension)
            return values

        return moved(self.region(op.regions[0], moved(operands, "in_shardings")), "out_shardings")
