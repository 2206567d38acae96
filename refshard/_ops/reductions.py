"""Ops along dimensions: reductions, cumulative ops, sort and top_k."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import numpy as np

from refshard._core.dtypes import Array, widened
from refshard._core.limits import Shape
from refshard._ops import draw, explicit
from refshard._ops.op import INDEX, Op, Params, Use, named, require, require_axes, sums_exactly

_OUTPUTS = ("values", "indices")


def _reduced_shape(x: Shape, axes: Sequence[int], has_identity: bool) -> Shape:
    require_axes(axes, len(x), "axes")
    require(has_identity or all(x[axis] for axis in axes), f"{x} is empty along {tuple(axes)}")
    return tuple(n for dim, n in enumerate(x) if dim not in axes)


def _reduction(name: str, ufunc: np.ufunc, **fields: Any) -> Op:
    has_identity = ufunc.identity is not None

    def generate(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
        dims = [dim for dim, n in enumerate(shape) if n or has_identity]
        if not dims:
            return None
        return Use({"axes": draw.seldom(rng, (rng.choice(dims),), draw.subset(rng, dims, 1))})

    return Op(
        name,
        lambda x, *, axes: ufunc.reduce(widened(x), tuple(axes)),
        lambda x, *, axes: _reduced_shape(x, axes, has_identity),
        generate,
        explicit.reduction,
        "OP-10",
        lambda x, *, axes: named(several_axes=len(axes) > 1),
        **fields,
    )


def _has_ties(x: Array, axis: int) -> bool:
    ordered = np.sort(widened(x).swapaxes(0, axis), 0)
    return bool((ordered[1:] == ordered[:-1]).any())


def _no_nan(op: Op, arrays: Sequence[Array], params: Params) -> bool:
    return not np.isnan(widened(arrays[0])).any()


def _generate_arg(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    dims = [dim for dim, n in enumerate(shape) if n]
    return Use({"axis": rng.choice(dims)}) if dims else None


def _arg_reduction(name: str, find: Callable[..., Any]) -> Op:
    return Op(
        name,
        lambda x, *, axis: find(widened(x), axis),
        lambda x, *, axis: _reduced_shape(x, [axis], False),
        _generate_arg,
        explicit.arg_reduction,
        "OP-10",
        lambda x, *, axis: named(ties=_has_ties(x, axis)),
        exact=_no_nan,
        dtype=lambda axis: INDEX,
        kinds="biuf",
    )


def _cumulative_shape(x: Shape, *, axis: int, reverse: bool) -> Shape:
    require_axes([axis], len(x), "axis")
    return x


def _generate_cumulative(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    if not shape:
        return None
    return Use({"axis": rng.randrange(len(shape)), "reverse": rng.random() < 0.5})


def _cumulative(name: str, ufunc: np.ufunc, **fields: Any) -> Op:
    def define(x: Array, *, axis: int, reverse: bool) -> Array:
        flipped = (axis,) if reverse else ()
        return np.flip(ufunc.accumulate(np.flip(widened(x), flipped), axis), flipped)

    return Op(
        name,
        define,
        _cumulative_shape,
        _generate_cumulative,
        explicit.along,
        "OP-11",
        lambda x, *, axis, reverse: named(reversed=reverse),
        **fields,
    )


def _require_output(output: str) -> None:
    require(output in _OUTPUTS, f"output must be 'values' or 'indices', but is {output!r}")


def _output_dtype(output: str, **_: Any) -> np.dtype[Any] | None:
    return INDEX if output == "indices" else None


def _sort(x: Array, *, dimension: int, output: str) -> Array:
    order = np.argsort(widened(x), dimension, stable=True)
    return order if output == "indices" else np.take_along_axis(x, order, dimension)


def _sort_shape(x: Shape, *, dimension: int, output: str) -> Shape:
    require_axes([dimension], len(x), "dimension")
    _require_output(output)
    return x


def _generate_sort(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    if not shape:
        return None
    return Use({"dimension": rng.randrange(len(shape)), "output": rng.choice(_OUTPUTS)})


def _top_k(x: Array, *, k: int, output: str) -> Array:
    # A stable ascending sort of the reversed row, read backwards, puts the first of equals first.
    order = (x.shape[-1] - 1 - np.argsort(widened(x)[..., ::-1], stable=True))[..., ::-1][..., :k]
    return order if output == "indices" else np.take_along_axis(x, order, -1)


def _top_k_shape(x: Shape, *, k: int, output: str) -> Shape:
    require(x and 0 <= k <= x[-1], f"k must be from 0 to the last extent of {x}, but is {k}")
    _require_output(output)
    return (*x[:-1], k)


def _generate_top_k(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    return Use({"k": draw.part(rng, shape[-1]), "output": rng.choice(_OUTPUTS)}) if shape else None


def _orders_once(op: Op, arrays: Sequence[Array], params: Params) -> bool:
    """Whether the order is settled. Backends differ on whether -0.0 sorts before +0.0."""
    x = widened(arrays[0])
    ambiguous = x.dtype.kind == "f" and (x == 0).sum() > 1
    return _no_nan(op, arrays, params) and not (ambiguous and params["output"] == "indices")


OPS = (
    _reduction("reduce_sum", np.add, exact=sums_exactly, kinds="iufc", linear=True),
    _reduction("reduce_prod", np.multiply, exact=sums_exactly, kinds="iuf"),
    _reduction("reduce_max", np.maximum, kinds="iuf"),
    _reduction("reduce_min", np.minimum, kinds="iuf"),
    _reduction("reduce_and", np.bitwise_and, kinds="biu"),
    _reduction("reduce_or", np.bitwise_or, kinds="biu"),
    _arg_reduction("argmax", np.argmax),
    _arg_reduction("argmin", np.argmin),
    _cumulative("cumsum", np.add, exact=sums_exactly, kinds="iufc", linear=True),
    _cumulative("cumprod", np.multiply, exact=sums_exactly, kinds="iuf"),
    _cumulative("cummax", np.maximum, kinds="iuf"),
    _cumulative("cummin", np.minimum, kinds="iuf"),
    Op(
        "sort",
        _sort,
        _sort_shape,
        _generate_sort,
        explicit.along,
        "OP-12",
        lambda x, *, dimension, output: {f"output-{output}"} | named(ties=_has_ties(x, dimension)),
        exact=_orders_once,
        dtype=_output_dtype,
        kinds="biuf",
    ),
    Op(
        "top_k",
        _top_k,
        _top_k_shape,
        _generate_top_k,
        explicit.along,
        "OP-12",
        lambda x, *, k, output: {f"output-{output}"} | named(ties=_has_ties(x, -1)),
        exact=_orders_once,
        dtype=_output_dtype,
        kinds="iuf",
    ),
)
