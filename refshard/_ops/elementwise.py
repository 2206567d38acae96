"""Elementwise ops, with NumPy's broadcasting; select; convert."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np

from refshard._core.dtypes import Array, kind_of, widened
from refshard._core.limits import Shape
from refshard._ops import draw, explicit
from refshard._ops.op import (
    Op,
    Operand,
    Params,
    Use,
    as_float,
    dtype_named,
    exact_limit,
    named,
    require,
    sums_exactly,
)

_BOOL = np.dtype(np.bool_)
_TARGETS = ("bool", "int8", "int32", "uint32", "float16", "bfloat16", "float32", "complex64")


def _broadcast_shape(x: Shape, y: Shape) -> Shape:
    pairs = list(itertools.zip_longest(x[::-1], y[::-1], fillvalue=1))
    require(all(a == b or 1 in (a, b) for a, b in pairs), f"{x} and {y} do not broadcast")
    return tuple(b if a == 1 else a for a, b in reversed(pairs))


def _generate_binary(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use:
    other = shape
    if rng.random() < 0.4:
        other = tuple(draw.extent(rng) if n == 1 else draw.seldom(rng, n, 1) for n in shape)
        other = draw.seldom(rng, other, other[1:], (draw.extent(rng), *other))
    return Use({}, (Operand(other, dtype),), rng.randrange(2))


def _binary(name: str, ufunc: np.ufunc, **fields: Any) -> Op:
    return Op(
        name,
        lambda x, y: ufunc(widened(x), widened(y)),
        _broadcast_shape,
        _generate_binary,
        explicit.elementwise,
        "OP-4",
        lambda x, y: named(broadcasting=x.shape != y.shape),
        **fields,
    )


def _unary(name: str, ufunc: np.ufunc, **fields: Any) -> Op:
    return Op(
        name,
        lambda x: ufunc(widened(x)),
        lambda x: x,
        lambda rng, shape, dtype: Use({}),
        explicit.elementwise,
        "OP-4",
        exact=sums_exactly,
        **fields,
    )


def _select_shape(pred: Shape, on_true: Shape, on_false: Shape) -> Shape:
    require(
        on_true == on_false and pred in ((), on_true),
        f"it needs three equal shapes, or a scalar first, but got {pred}, {on_true}, {on_false}",
    )
    return on_true


def _generate_select(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use:
    mask = shape if rng.random() < 0.85 else ()
    pred = Operand(mask, _BOOL, tuple(rng.choices((0, 1), k=int(np.prod(mask)))))
    return Use({}, (pred, Operand(shape, dtype)), rng.choice((1, 2)))


def _convert(x: Array, *, new_dtype: str) -> Array:
    kind, wide = kind_of(dtype_named(new_dtype)), widened(x)
    return np.asarray(wide != 0 if kind == "b" else wide if kind == "c" else wide.real)


def _generate_convert(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use:
    targets = ("complex64", "complex128") if kind_of(dtype) == "c" else _TARGETS
    return Use({"new_dtype": rng.choice([name for name in targets if name != dtype.name])})


def _converts_exactly(op: Op, arrays: Sequence[Array], params: Params) -> bool:
    before, after = as_float(arrays[0]), op(*arrays, **params)
    if after.dtype == _BOOL:
        return True
    if kind_of(arrays[0].dtype) in "iu" and (abs(before) > exact_limit(before.dtype)).any():
        return False
    return bool(np.array_equal(before, as_float(after), equal_nan=True))


OPS = (
    _binary("add", np.add, exact=sums_exactly, kinds="iufc", linear=True),
    _binary("sub", np.subtract, exact=sums_exactly, kinds="iufc", linear=True),
    _binary("mul", np.multiply, exact=sums_exactly, kinds="iufc", linear=True),
    _binary("max", np.maximum, kinds="biuf"),
    _binary("min", np.minimum, kinds="biuf"),
    _binary("lt", np.less, kinds="iuf", dtype=lambda: _BOOL),
    _binary("eq", np.equal, dtype=lambda: _BOOL),
    _unary("neg", np.negative, kinds="ifc", linear=True),
    _unary("abs", np.absolute, kinds="if"),
    Op(
        "select",
        np.where,
        _select_shape,
        _generate_select,
        explicit.select,
        "OP-4",
        lambda pred, on_true, on_false: named(broadcasting=pred.shape != on_true.shape),
        data=(1, 2),
        moves=True,
    ),
    Op(
        "convert_element_type",
        _convert,
        lambda x, *, new_dtype: x,
        _generate_convert,
        explicit.elementwise,
        "OP-4",
        exact=_converts_exactly,
        dtype=lambda new_dtype: dtype_named(new_dtype),
    ),
)
