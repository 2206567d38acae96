"""Reductions, windows and sorts that take several operands of one shape, and give a result each."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refshard._core.dtypes import Array, kind_of, widened
from refshard._core.limits import Shape
from refshard._ops.op import DType, Ints, Op, require, require_axes
from refshard._ops.windows import Padding, Slide, identity_of, window_slides, windows_of


class Monoid(NamedTuple):
    """A way to combine tuples that is associative and commutative, as a user might write one."""

    identity: Callable[[DType], float]  # its entry for an operand of this dtype
    reduce: Callable[..., tuple[Array, ...]]  # of the operands, along their last dimension


def _greatest_tuple(*rows: Array) -> tuple[Array, ...]:
    last = np.lexsort(rows[::-1])[..., -1:]
    return tuple(np.take_along_axis(each, last, -1)[..., 0] for each in rows)


MONOIDS = {
    "add": Monoid(lambda dtype: 0, lambda *rows: tuple(x.sum(-1) for x in rows)),
    # a + b + 1, which no backend has built in
    "add_plus_one": Monoid(
        lambda dtype: -1, lambda *rows: tuple((x + 1).sum(-1) - 1 for x in rows)
    ),
    "lexical_max": Monoid(lambda dtype: identity_of("max", dtype), _greatest_tuple),
}


def _common_shape(operands: Sequence[Shape]) -> Shape:
    require(len(set(operands)) == 1, f"it needs operands of one shape, but got {operands}")
    return operands[0]


def _require_monoid(monoid: str) -> None:
    require(monoid in MONOIDS, f"monoid must be one of {', '.join(MONOIDS)}, but is {monoid!r}")


def _own_dtypes(*dtypes: DType, **_: Any) -> Sequence[DType]:
    signed = all(kind_of(each) in "if" for each in dtypes)
    require(signed, f"it takes signed integers and floats, not {', '.join(map(str, dtypes))}")
    return dtypes


def _rows(x: Array, axes: Ints, identity: float) -> Array:
    """The dimensions ``axes`` as one last dimension, which begins with the identity."""
    kept = [dim for dim in range(x.ndim) if dim not in axes]
    shape = [x.shape[dim] for dim in kept]
    rows = x.transpose(*kept, *axes).reshape(*shape, math.prod(x.shape[at] for at in axes))
    return np.concatenate([np.full((*shape, 1), identity, x.dtype), rows], -1)


def _reduce(*operands: Array, monoid: str, axes: Ints) -> tuple[Array, ...]:
    identity, reduce = MONOIDS[monoid]
    return reduce(*(_rows(widened(x), axes, identity(x.dtype)) for x in operands))


def _reduce_shape(*operands: Shape, monoid: str, axes: Ints) -> Shape:
    x = _common_shape(operands)
    _require_monoid(monoid)
    require_axes(axes, len(x), "axes")
    return tuple(n for dim, n in enumerate(x) if dim not in axes)


def _reduce_window(*operands: Array, monoid: str, **window: Any) -> tuple[Array, ...]:
    identity, reduce = MONOIDS[monoid]
    slides = window_slides(operands[0].shape, **window)
    places = range(1, 2 * len(slides), 2)
    return reduce(
        *(
            _rows(windows_of(widened(x), slides, identity(x.dtype)), places, identity(x.dtype))
            for x in operands
        )
    )


def _reduce_window_shape(
    *operands: Shape,
    monoid: str,
    window_dimensions: Ints,
    window_strides: Ints,
    padding: Padding,
    base_dilation: Ints,
    window_dilation: Ints,
) -> Shape:
    x = _common_shape(operands)
    _require_monoid(monoid)
    slides = window_slides(
        x,
        window_dimensions=window_dimensions,
        window_strides=window_strides,
        padding=padding,
        base_dilation=base_dilation,
        window_dilation=window_dilation,
    )
    return tuple(map(Slide.count, slides, x))


def _sort(*operands: Array, dimension: int, num_keys: int) -> tuple[Array, ...]:
    order = np.lexsort([widened(key) for key in reversed(operands[:num_keys])], dimension)
    return tuple(np.take_along_axis(x, order, dimension) for x in operands)


def _sort_shape(*operands: Shape, dimension: int, num_keys: int) -> Shape:
    x = _common_shape(operands)
    require_axes([dimension], len(x), "dimension")
    require(1 <= num_keys <= len(operands), f"num_keys must be from 1 to {len(operands)}")
    return x


def _variadic(name: str, define: Callable[..., Any], shape: Callable[..., Shape]) -> Op:
    return Op(name, define, shape, None, "SPECIAL-3", dtypes=_own_dtypes, kinds="if")


OPS = (
    _variadic("reduce", _reduce, _reduce_shape),
    _variadic("variadic_reduce_window", _reduce_window, _reduce_window_shape),
    _variadic("variadic_sort", _sort, _sort_shape),
)
