"""A call of JAX's library, and its id: ``library:jax/MESH/OPERANDS/EXPRESSION[/WAYS]``.

    library:jax/x=2,y=2/f32[4]:(3,1,1,0)@P(x);f32[3]@P(y)/jnp.convolve(v0,v1)/grad=0;out=P(x+y)

An operand without values holds 1, 2, 3, ... A spec that does not divide its array is applied as a
constraint inside the function, since `jit` takes and returns even shards only.
"""

from __future__ import annotations

import ast
import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refshard_backends._jax.library.vocabulary import functions_in
from refshard_backends._protocol.library import PREFIX
from refshard_backends._protocol.subject import CannotCheck

Spec = tuple[tuple[str, ...], ...]  # the mesh axes of each dimension

DTYPES = {
    "f32": "float32",
    "c64": "complex64",
    "s32": "int32",
    "s8": "int8",
    "u32": "uint32",
    "u8": "uint8",
    "bool": "bool",
}
_MOST_ELEMENTS = 2**16
_OPERAND = re.compile(r"(\w+)\[([\d,]*)\](?::\((.*)\))?@(P\(.*\))")


def fitted(spec: Spec, rank: int) -> Spec:
    return (spec + ((),) * rank)[:rank]


def _spec_text(spec: Spec) -> str:
    return f"P({','.join('+'.join(axes) or '_' for axes in spec)})"


def _parse_spec(text: str, mesh: dict[str, int]) -> Spec:
    entries = filter(None, text.removeprefix("P(").removesuffix(")").split(","))
    spec = tuple(() if entry == "_" else tuple(entry.split("+")) for entry in entries)
    named = [axis for axes in spec for axis in axes]
    if _spec_text(spec) != text or len(mesh.keys() & named) != len(named):
        raise ValueError(f"{text!r:.40} is not a spec such as P(x,_), with each mesh axis once")
    return spec


def _number(value: Any) -> str:
    return repr(int(value) if isinstance(value, bool) else value).strip("()").removesuffix(".0")


def counting(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    return np.arange(1, math.prod(shape) + 1).astype(dtype).reshape(shape)


@dataclass(frozen=True)
class Operand:
    """``values`` is as the id writes them, and empty for 1, 2, 3, ..."""

    dtype: str
    shape: tuple[int, ...]
    values: str = ""
    spec: Spec = ()

    @classmethod
    def of(cls, array: NDArray[Any], spec: Spec = ()) -> Operand:
        dtype = next(short for short, name in DTYPES.items() if name == array.dtype.name)
        counts = np.array_equal(array, counting(array.shape, array.dtype))
        values = "" if counts else ",".join(map(_number, array.ravel().tolist()))
        return cls(dtype, array.shape, values, fitted(spec, array.ndim))

    @classmethod
    def parse(cls, text: str, mesh: dict[str, int]) -> Operand:
        match = _OPERAND.fullmatch(text)
        if match is None or match[1] not in DTYPES:
            raise ValueError(f"{text!r:.60} is not an operand such as f32[4]@P(x)")
        shape, spec = (
            tuple(map(int, filter(None, match[2].split(",")))),
            _parse_spec(match[4], mesh),
        )
        if math.prod(shape) > _MOST_ELEMENTS:
            raise ValueError(f"an operand has over {_MOST_ELEMENTS} elements")
        if len(spec) > len(shape):
            raise ValueError(f"{match[4]} has more entries than its operand has dimensions")
        if match[3] and (count := match[3].count(",") + 1) != math.prod(shape):
            raise ValueError(f"an operand of shape {list(shape)} has {count} values")
        return cls.of(cls(match[1], shape, match[3] or "").array(), spec)

    def __str__(self) -> str:
        values = f":({self.values})" if self.values else ""
        return f"{self.dtype}[{','.join(map(str, self.shape))}]{values}@{_spec_text(self.spec)}"

    def array(self) -> NDArray[Any]:
        dtype = np.dtype(DTYPES[self.dtype])
        if not self.values:
            return counting(self.shape, dtype)
        read: Any = {"c": complex, "f": float}.get(dtype.kind, int)
        return np.array(list(map(read, self.values.split(","))), dtype).reshape(self.shape)


@dataclass(frozen=True)
class Call:
    """With ``vmap``, the expression is mapped over the first dimension of every operand.

    With ``wrt``, the results are the gradients of those operands, for a cotangent of 1, 2, 3, ...
    under the spec ``cotangent``. ``out`` is fitted to the rank of each result; None leaves the
    results' shardings to the compiler.
    """

    backend: str
    mesh: tuple[tuple[str, int], ...]
    operands: tuple[Operand, ...]
    expression: str
    vmap: bool = False
    wrt: tuple[int, ...] = ()
    cotangent: Spec = ()
    out: Spec | None = None

    @property
    def id(self) -> str:
        ways = ["vmap"] if self.vmap else []
        if self.wrt:
            ways.append(f"grad={'+'.join(map(str, self.wrt))}")
            if any(self.cotangent):
                ways.append(f"cotangent={_spec_text(self.cotangent)}")
        if self.out is not None:
            ways.append(f"out={_spec_text(self.out)}")
        mesh = ",".join(f"{name}={size}" for name, size in self.mesh)
        parts = [self.backend, mesh, ";".join(map(str, self.operands)), self.expression]
        return PREFIX + "/".join([*parts, ";".join(ways)] if ways else parts)

    @property
    def names(self) -> list[str]:
        return [f"v{at}" for at in range(len(self.operands))]

    def tree(self) -> ast.Expression:
        return ast.parse(self.expression, mode="eval")

    def functions(self) -> list[str]:
        return list(dict.fromkeys(functions_in(self.tree(), self.names)))

    def divides(self, spec: Spec, shape: tuple[int, ...]) -> bool:
        ways = (math.prod(dict(self.mesh)[axis] for axis in axes) for axes in spec)
        return all(extent % count == 0 for extent, count in zip(shape, ways, strict=False))


def _with_way(call: Call, way: str) -> Call:
    name, _, value = way.partition("=")
    if way == "vmap":
        return replace(call, vmap=True)
    if name == "cotangent":
        return replace(call, cotangent=_parse_spec(value, dict(call.mesh)))
    if name == "out":
        return replace(call, out=_parse_spec(value, dict(call.mesh)))
    if name == "grad" and all(f"v{at}" in call.names for at in value.split("+")):
        return replace(call, wrt=tuple(sorted(set(map(int, value.split("+"))))))
    raise ValueError(
        f"{way!r:.40} is none of vmap, grad=0+1 (for v0 and v1), cotangent=P(x) and out=P(x)"
    )


def parse_call(text: str) -> Call:
    """Raises `CannotCheck`, which says what is wrong with the id."""
    try:
        parts = text.strip().split("/")
        if parts[0] not in (f"{PREFIX}jax", f"{PREFIX}shardy") or len(parts) not in (4, 5):
            raise ValueError(f"write {PREFIX}jax/MESH/OPERANDS/EXPRESSION")
        axes = [re.fullmatch(r"([a-z]+)=([1-9]\d{0,2})", each) for each in parts[1].split(",")]
        mesh = {axis[1]: int(axis[2]) for axis in axes if axis}
        if len(mesh) != len(axes):
            raise ValueError(f"{parts[1]!r:.40} is not a mesh such as x=2 or x=2,y=2")
        operands = tuple(Operand.parse(each, mesh) for each in parts[2].split(";") if each)
        call = Call(parts[0].removeprefix(PREFIX), tuple(mesh.items()), operands, parts[3])
        for way in parts[4].split(";") if parts[4:] else ():
            call = _with_way(call, way)
        call.functions()
    except (ValueError, SyntaxError, OverflowError, RecursionError) as error:
        raise CannotCheck(f"{text!r:.80} is not a call of JAX's library: {error}") from None
    return call
