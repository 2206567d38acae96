"""A call of torch's library, and its id: ``library:torch/MESH/OPERANDS/EXPRESSION[/WAYS]``.

    library:torch/2x2/f64[3]@S0,R;f64[3]:(0.5,0,2)@R,Psum/torch.dot(v0,v1)/grad=0,compile

An operand without values holds 1, 2, 3, ... The expression is Python, but ids come from other
people's reports, so it may name only operands, literals, and functions that compute on tensors.
"""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate, Shard

from refshard_backends._protocol.subject import CannotCheck
from refshard_backends._torch.check.portable import IDIOMS

PREFIX = "library:torch/"
DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "s64": torch.int64,
    "s32": torch.int32,
    "s8": torch.int8,
    "u8": torch.uint8,
    "c128": torch.complex128,
    "c64": torch.complex64,
    "bool": torch.bool,
}
MOST_ELEMENTS = 2**20

_OPERAND = re.compile(r"(\w+)\[([\d,]*)\](?::\((.*)\))?@([\w,]+)")
_PLACEMENT = re.compile(r"R|S\d|P(sum|avg|max|min)")
_WAY = re.compile(r"grad=\d+(\+\d+)*|compile|loss_parallel")
_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)
_SYNTAX = (
    *(ast.Expression, ast.Call, ast.keyword, ast.Constant, ast.Tuple, ast.List, ast.Load),
    *(ast.Subscript, ast.Slice, ast.UnaryOp, ast.USub, ast.BinOp, ast.Add, ast.Sub),
)
_WORDS = {"inf": math.inf, "nan": math.nan, "slice": slice}
# These take a tensor, but reach files, memory or code.
_BARRED = re.compile("file|storage|share_memory|register_|apply_|map2?_|^type$|_print|^set_$")


def _number(value: Any) -> str:
    if isinstance(value, complex):
        return repr(value).strip("()")
    return repr(int(value) if isinstance(value, bool) else value).removesuffix(".0")


@dataclass(frozen=True)
class Operand:
    """``placements`` has one for each mesh axis: R, S and a dimension, or P and a reduction."""

    dtype: str
    shape: tuple[int, ...]
    values: tuple[Any, ...] | None
    placements: tuple[str, ...]

    @classmethod
    def of(cls, x: Any, placements: tuple[str, ...]) -> Operand:
        name = next(name for name, dtype in DTYPES.items() if dtype == x.dtype)
        values = tuple(x.detach().resolve_conj().flatten().tolist())
        counts = values == tuple(range(1, len(values) + 1))
        return cls(name, tuple(x.shape), None if counts else values, placements)

    @classmethod
    def parse(cls, text: str, axes: int) -> Operand:
        match = _OPERAND.fullmatch(text)
        if match is None or match[1] not in DTYPES:
            raise ValueError(f"{text!r:.60} is not an operand such as f64[3]@S0")
        shape, placements = tuple(map(int, filter(None, match[2].split(",")))), match[4].split(",")
        if math.prod(shape) > MOST_ELEMENTS:
            raise ValueError(f"an operand has over {MOST_ELEMENTS} elements")
        if len(placements) != axes or not all(map(_PLACEMENT.fullmatch, placements)):
            raise ValueError(f"{match[4]} must be {axes} placement(s) such as R, S0 or Psum")
        if any(each[0] == "S" and int(each[1]) >= len(shape) for each in placements):
            raise ValueError(f"{match[4]} splits a dimension that the operand lacks")
        dtype = DTYPES[match[1]]
        read: Any = complex if dtype.is_complex else float if dtype.is_floating_point else int
        values = tuple(map(read, match[3].split(","))) if match[3] else None
        if values is not None and len(values) != math.prod(shape):
            raise ValueError(f"an operand of shape {list(shape)} has {len(values)} values")
        return cls(match[1], shape, values, tuple(placements))

    def __str__(self) -> str:
        values = f":({','.join(map(_number, self.values))})" if self.values else ""
        return f"{self.dtype}[{','.join(map(str, self.shape))}]{values}@{','.join(self.placements)}"

    def tensor(self) -> Any:
        if self.values is None:
            flat = torch.arange(1, math.prod(self.shape) + 1).to(DTYPES[self.dtype])
        else:
            flat = torch.tensor(self.values, dtype=DTYPES[self.dtype])
        return flat.reshape(self.shape)

    def torch_placements(self) -> list[Any]:
        return [
            Replicate()
            if each == "R"
            else Shard(int(each[1]))
            if each[0] == "S"
            else Partial(each[1:])
            for each in self.placements
        ]


@dataclass(frozen=True)
class Call:
    """``ways`` may have ``grad=`` and operands' numbers, ``compile`` and ``loss_parallel``."""

    mesh: tuple[int, ...]
    operands: tuple[Operand, ...]
    expression: str
    ways: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        mesh, operands = "x".join(map(str, self.mesh)), ";".join(map(str, self.operands))
        ways = f"/{','.join(self.ways)}" if self.ways else ""
        return f"{PREFIX}{mesh}/{operands}/{self.expression}{ways}"

    @property
    def wrt(self) -> list[int]:
        """The operands whose gradients are the outputs, if any."""
        asked = [way.removeprefix("grad=") for way in self.ways if way.startswith("grad=")]
        return [int(at) for way in asked for at in way.split("+")]

    @property
    def arguments(self) -> list[str]:
        return [f"v{at}" for at in range(len(self.operands))]

    def functions(self) -> list[str]:
        """Its functions by their own names, each once. Raises `ValueError` if one is barred."""
        tree = ast.parse(self.expression, mode="eval")
        return list(dict.fromkeys(_functions(tree, self.arguments)))


def literal(value: Any, tensors: list[Any]) -> str:
    """An argument as text. Its tensors are added to ``tensors``. Raises `ValueError`."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.dtype not in DTYPES.values():
            raise ValueError(value.dtype)
        tensors.append(value.detach())
        return f"v{len(tensors) - 1}"
    if isinstance(value, list | tuple):
        items = ",".join(literal(each, tensors) for each in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    plain = (bool, int, float, complex, str, slice, torch.dtype, torch.memory_format, torch.layout)
    if value is None or value is ... or type(value) in plain:
        return "..." if value is ... else repr(value).replace(", ", ",")
    raise ValueError(type(value))


@functools.cache
def _tensor_functions() -> set[Any]:
    return set(torch.overrides.get_testing_overrides())


def _member_of_torch(path: str) -> Iterator[str]:
    """Yields the name of a function, or nothing for a constant such as a dtype."""
    words = path.split(".")[1:]
    try:
        found = functools.reduce(getattr, words, torch)
    except AttributeError:
        raise ValueError(f"torch {torch.__version__} has no {path}") from None
    is_aten = words[:2] == ["ops", "aten"] and len(words) <= 4
    is_native = type(found).__name__ == "builtin_function_or_method" and "torch" in found.__module__
    computes = is_aten or (is_native and hasattr(torch.ops.aten, found.__name__))
    if isinstance(found, _CONSTANTS):
        return
    if _BARRED.search(path) or "__" in path or not (computes or found in _tensor_functions()):
        raise ValueError(f"{path} is not a function that computes on tensors")
    yield ".".join(["torch", *words[:3]]) if is_aten else path


def _functions(node: ast.AST, arguments: list[str]) -> Iterator[str]:
    if isinstance(node, ast.Name):
        if node.id in IDIOMS:
            yield IDIOMS[node.id]
        elif node.id not in (*arguments, *_WORDS):
            raise ValueError(f"{node.id} is not an operand")
    elif isinstance(node, ast.Attribute):
        if re.fullmatch(r"torch(\.\w+)+", path := ast.unparse(node)):
            yield from _member_of_torch(path)
            return
        method = getattr(torch.Tensor, node.attr, None)
        is_hidden = node.attr.startswith("_") and method not in _tensor_functions()
        if method is None or is_hidden or _BARRED.search(node.attr):
            raise ValueError(f"{node.attr} is not a method that computes on tensors")
        yield from _functions(node.value, arguments)
        yield f"torch.Tensor.{node.attr}"
    elif isinstance(node, _SYNTAX):
        for child in ast.iter_child_nodes(node):
            yield from _functions(child, arguments)
        if isinstance(node, ast.Subscript):
            yield "torch.Tensor.__getitem__"
    else:
        raise ValueError(f"it may not hold a Python {type(node).__name__}")


def namespace() -> dict[str, Any]:
    """The names that an expression may use, less the idioms."""
    return {"torch": torch, **_WORDS}


def parse_call(text: str) -> Call:
    """Raises `CannotCheck`, which says what is wrong with the id."""
    try:
        parts = text.strip().removeprefix(PREFIX).split("/")
        if not text.strip().startswith(PREFIX) or len(parts) not in (3, 4):
            raise ValueError(f"write {PREFIX}MESH/OPERANDS/EXPRESSION")
        if not re.fullmatch(r"[1-9]\d?(x[1-9]\d?){0,3}", parts[0]):
            raise ValueError(f"{parts[0]!r:.40} is not a mesh such as 2 or 2x2")
        mesh = tuple(map(int, parts[0].split("x")))
        operands = tuple(Operand.parse(each, len(mesh)) for each in parts[1].split(";"))
        call = Call(mesh, operands, parts[2], tuple(parts[3].split(",")) if parts[3:] else ())
        if not all(map(_WAY.fullmatch, call.ways)) or max(call.wrt, default=0) >= len(operands):
            raise ValueError("its ways may be grad=0+1 (for v0 and v1), compile and loss_parallel")
        call.functions()
    except (ValueError, SyntaxError, TypeError, RecursionError) as error:
        raise CannotCheck(f"{text!r:.80} is not a call of torch's library: {error}") from None
    return call
