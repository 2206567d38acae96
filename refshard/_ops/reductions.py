"""Ops along dimensions: reductions, cumulative ops, and sorts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refshard._core.dtypes import Array, kind_of, widened
from refshard._core.limits import Shape
from refshard._ops import explicit
from refshard._ops.op import Op, require, require_axes

_INDEX = np.dtype(np.int32)
_OUTPUTS = ("values", "indices")


def _reduced_shape(x: Shape, axes: Sequence[int], has_identity: bool) -> Shape:
    require_axes(axes, len(x), "axes")
    require(has_identity or all(x[axis] for axis in axes), f"{x} is empty along {tuple(axes)}")
    return tuple(n for dim, n in enumerate(x) if dim not in axes)


def _cumulative_shape(x: Shape, *, axis: int, reverse: bool) -> Shape:
    require_axes([axis], len(x), "axis")
    return x


def _require_output(output: str) -> None:
    require(output in _OUTPUTS, f"output must be 'values' or 'indices', but is {output!r}")


def _output_dtype(output: str, **_: Any) -> np.dtype[Any] | None:
    return _INDEX if output == "indices" else None


def _sort(x: Array, *, dimension: int, output: str) -> Array:
    order = np.argsort(widened(x), dimension, stable=True)
    return order if output == "indices" else np.take_along_axis(x, order, dimension)


def _sort_shape(x: Shape, *, dimension: int, output: str) -> Shape:
    require_axes([dimension], len(x), "dimension")
    _require_output(output)
    return x


def _total_order(x: Array) -> Array:
    """Keys that order floats as IEEE 754 does: -NaN, -inf, ..., -0.0, 0.0, ..., inf, NaN."""
    if kind_of(x.dtype) != "f":
        return widened(x)
    bits = x.astype(np.float64).view(np.int64)
    return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)


def _top_k(x: Array, *, k: int, output: str) -> Array:
    # A stable ascending sort of the reversed row, read backwards, puts the first of equals first.
    ascending = np.argsort(_total_order(x)[..., ::-1], stable=True)
    order = (x.shape[-1] - 1 - ascending)[..., ::-1][..., :k]
    return order if output == "indices" else np.take_along_axis(x, order, -1)


def _top_k_shape(x: Shape, *, k: int, output: str) -> Shape:
    require(x and 0 <= k <= x[-1], f"k must be from 0 to the last extent of {x}, but is {k}")
    _require_output(output)
    return (*x[:-1], k)


def _sort_key_val(keys: Array, values: Array, *, dimension: int) -> tuple[Array, Array]:
    order = _sort(keys, dimension=dimension, output="indices")
    return np.take_along_axis(keys, order, dimension), np.take_along_axis(values, order, dimension)


def _sort_key_val_shape(keys: Shape, values: Shape, *, dimension: int) -> Shape:
    require_axes([dimension], len(keys), "dimension")
    require(keys == values, f"the keys and values must have one shape, but are {keys} and {values}")
    return keys


def _reduction(name: str, ufunc: np.ufunc, kinds: str) -> Op:
    def define(x: Array, *, axes: Sequence[int]) -> Any:
        return ufunc.reduce(widened(x), tuple(axes))

    def shape(x: Shape, *, axes: Sequence[int]) -> Shape:
        return _reduced_shape(x, axes, has_identity=ufunc.identity is not None)

    return Op(name, define, shape, explicit.reduction, "OP-10", kinds=kinds)


def _arg_reduction(name: str, find: Callable[..., Any]) -> Op:
    def define(x: Array, *, axis: int) -> Any:
        return find(widened(x), axis)

    def shape(x: Shape, *, axis: int) -> Shape:
        return _reduced_shape(x, [axis], has_identity=False)

    return Op(name, define, shape, explicit.arg_reduction, "OP-10", lambda axis: _INDEX, "biuf")


def _cumulative(name: str, ufunc: np.ufunc, kinds: str) -> Op:
    def define(x: Array, *, axis: int, reverse: bool) -> Array:
        flipped = (axis,) if reverse else ()
        return np.flip(ufunc.accumulate(np.flip(widened(x), flipped), axis), flipped)

    return Op(name, define, _cumulative_shape, explicit.along, "OP-11", kinds=kinds)


OPS = (
    _reduction("reduce_sum", np.add, "iufc"),
    _reduction("reduce_prod", np.multiply, "iuf"),
    _reduction("reduce_max", np.maximum, "biuf"),
    _reduction("reduce_min", np.minimum, "biuf"),
    _reduction("reduce_and", np.bitwise_and, "biu"),
    _reduction("reduce_or", np.bitwise_or, "biu"),
    _arg_reduction("argmax", np.argmax),
    _arg_reduction("argmin", np.argmin),
    _cumulative("cumsum", np.add, "iufc"),
    _cumulative("cumprod", np.multiply, "iuf"),
    _cumulative("cummax", np.maximum, "iuf"),
    _cumulative("cummin", np.minimum, "iuf"),
    Op("sort", _sort, _sort_shape, explicit.along, "OP-12", dtype=_output_dtype, kinds="biuf"),
    Op("top_k", _top_k, _top_k_shape, explicit.along, "OP-12", dtype=_output_dtype, kinds="iuf"),
    Op(
        "sort_key_val",
        _sort_key_val,
        _sort_key_val_shape,
        explicit.sort_key_val,
        "OP-12",
        kinds="biuf",
        dtypes=lambda keys, values, dimension: (keys, values),
    ),
)
