"""Elementwise ops, with NumPy's broadcasting; select; convert."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from refshard._core.dtypes import Array, kind_of, widened
from refshard._core.limits import Shape
from refshard._ops import explicit
from refshard._ops.op import Op, dtype_named, require

_BOOL = np.dtype(np.bool_)


def _broadcast_shape(x: Shape, y: Shape) -> Shape:
    pairs = list(itertools.zip_longest(x[::-1], y[::-1], fillvalue=1))
    require(all(a == b or 1 in (a, b) for a, b in pairs), f"{x} and {y} do not broadcast")
    return tuple(b if a == 1 else a for a, b in reversed(pairs))


def _select_shape(pred: Shape, on_true: Shape, on_false: Shape) -> Shape:
    require(
        on_true == on_false and pred in ((), on_true),
        f"it needs three equal shapes, or a scalar first, but got {pred}, {on_true}, {on_false}",
    )
    return on_true


def _convert(x: Array, *, new_dtype: str) -> Array:
    kind, wide = kind_of(dtype_named(new_dtype)), widened(x)
    return np.asarray(wide != 0 if kind == "b" else wide if kind == "c" else wide.real)


def _converted_shape(x: Shape, *, new_dtype: str) -> Shape:
    return x


def _binary(name: str, ufunc: np.ufunc, **fields: Any) -> Op:
    def define(x: Array, y: Array) -> Any:
        return ufunc(widened(x), widened(y))

    return Op(name, define, _broadcast_shape, explicit.elementwise, "OP-4", **fields)


def _unary(name: str, ufunc: np.ufunc, kinds: str) -> Op:
    return Op(
        name, lambda x: ufunc(widened(x)), lambda x: x, explicit.elementwise, "OP-4", kinds=kinds
    )


OPS = (
    _binary("add", np.add, kinds="iufc"),
    _binary("sub", np.subtract, kinds="iufc"),
    _binary("mul", np.multiply, kinds="iufc"),
    _binary("max", np.maximum, kinds="biuf"),
    _binary("min", np.minimum, kinds="biuf"),
    _binary("lt", np.less, kinds="iuf", dtype=lambda: _BOOL),
    _binary("eq", np.equal, dtype=lambda: _BOOL),
    _unary("neg", np.negative, "ifc"),
    _unary("abs", np.absolute, "if"),
    Op("select", np.where, _select_shape, explicit.select, "OP-4", data=(1, 2)),
    Op(
        "convert_element_type",
        _convert,
        _converted_shape,
        explicit.elementwise,
        "OP-4",
        dtype=lambda new_dtype: dtype_named(new_dtype),
    ),
)
