"""Elementwise ops, with NumPy's broadcasting; select; convert and bitcast."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from refshard._core.dtypes import Array, kind_of, widened
from refshard._core.limits import Shape
from refshard._ops import explicit
from refshard._ops.op import DType, Op, dtype_named, require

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
    if kind == "b":
        return np.asarray(wide != 0)
    return wide if kind == "c" else wide.real


def _converted_shape(x: Shape, *, new_dtype: str) -> Shape:
    return x


def _bitcast(x: Array, *, old_dtype: str, new_dtype: str) -> Array:
    shape = _bitcast_shape(x.shape, old_dtype=old_dtype, new_dtype=new_dtype)
    return np.frombuffer(x.tobytes(), new_dtype).reshape(shape)


def _bitcast_shape(x: Shape, *, old_dtype: str, new_dtype: str) -> Shape:
    """The pieces of a wide element lie along a last dimension of the narrow array."""
    old, new = dtype_named(old_dtype).itemsize, dtype_named(new_dtype).itemsize
    if old >= new:
        return x if old == new else (*x, old // new)
    require(x[-1:] == (new // old,), f"{x} must end in the {new // old} pieces of a {new_dtype}")
    return x[:-1]


def _bitcast_dtypes(x: DType, *, old_dtype: str, new_dtype: str) -> list[DType]:
    require(x == dtype_named(old_dtype), f"old_dtype is {old_dtype}, but the operand is {x}")
    new = dtype_named(new_dtype)
    for each in (x, new):
        whole_bytes = each.kind in "iuf" or each.name == "bfloat16"
        require(whole_bytes, f"a bitcast is between integers and floats of whole bytes, not {each}")
    return [new]


def _binary(name: str, ufunc: np.ufunc, rule: str = "OP-4", **fields: Any) -> Op:
    def define(x: Array, y: Array) -> Any:
        return ufunc(widened(x), widened(y))

    return Op(name, define, _broadcast_shape, explicit.elementwise, rule, **fields)


def _unary(name: str, function: Callable[[Array], Any], kinds: str, rule: str = "OP-4") -> Op:
    return Op(
        name, lambda x: function(widened(x)), lambda x: x, explicit.elementwise, rule, kinds=kinds
    )


OPS = (
    _binary("add", np.add, kinds="iufc"),
    _binary("sub", np.subtract, kinds="iufc"),
    _binary("mul", np.multiply, kinds="iufc"),
    _binary("max", np.maximum, kinds="biuf"),
    _binary("min", np.minimum, kinds="biuf"),
    _binary("lt", np.less, kinds="biuf", dtype=lambda: _BOOL),
    _binary("eq", np.equal, dtype=lambda: _BOOL),
    _unary("neg", np.negative, "iufc"),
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
    _binary("div", np.divide, "SPECIAL-1", kinds="f"),
    _unary("exp", np.exp, "f", "SPECIAL-1"),
    _unary("log", np.log, "f", "SPECIAL-1"),
    _unary("rsqrt", lambda x: 1 / np.sqrt(x), "f", "SPECIAL-1"),
    Op(
        "bitcast_convert_type",
        _bitcast,
        _bitcast_shape,
        None,
        "SPECIAL-7",
        dtypes=_bitcast_dtypes,
        kinds="iuf",
    ),
)
