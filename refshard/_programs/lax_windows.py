"""``jax.lax``'s sliding windows, as calls of the table's ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from refshard._core.dtypes import shape_of
from refshard._ops.op import require, require_each
from refshard._ops.shaping import dilated
from refshard._programs.door import call
from refshard._programs.lax_math import Door, Ints, computation_name, in_dtype

_Padding = str | Sequence[tuple[int, int]]


class ConvDimensionNumbers(NamedTuple):
    """For each array of a convolution: its batch or output features, its features, its space."""

    lhs_spec: Ints
    rhs_spec: Ints
    out_spec: Ints


def _pads(padding: _Padding, extents: Ints, sizes: Ints, dilation: Ints, strides: Ints) -> Any:
    """A low and a high for each dimension. SAME pads until every stride starts a window."""
    if not isinstance(padding, str):
        return padding
    kind = padding.upper()
    require(kind in ("VALID", "SAME", "SAME_LOWER"), f"there is no padding {padding!r}")
    require_each(len(extents), window=sizes, dilation=dilation, strides=strides)
    require(all(stride > 0 for stride in strides), f"strides must be positive, not {strides}")
    pads = []
    for extent, span, stride in zip(extents, map(dilated, sizes, dilation), strides, strict=True):
        last_start = (extent - 1) // stride * stride
        total = 0 if kind == "VALID" else max(last_start + span - extent, 0)
        low = total - total // 2 if kind == "SAME_LOWER" else total // 2
        pads.append((low, total - low))
    return pads


def _or_ones(given: Ints | None, rank: int) -> Ints:
    return (1,) * rank if given is None else given


def reduce_window(
    operand: Any,
    init_value: Any,
    computation: Door,
    window_dimensions: Ints,
    window_strides: Ints | None = None,
    padding: _Padding = "VALID",
    base_dilation: Ints | None = None,
    window_dilation: Ints | None = None,
) -> Any:
    """Each window reduced by `add`, `max` or `min`, and combined with ``init_value``."""
    name, shape = computation_name(computation), shape_of(operand)
    strides, dilation = (_or_ones(each, len(shape)) for each in (window_strides, window_dilation))
    reduced = call(
        "reduce_window",
        operand,
        computation=name,
        window_dimensions=window_dimensions,
        window_strides=strides,
        padding=_pads(padding, shape, window_dimensions, dilation, strides),
        base_dilation=_or_ones(base_dilation, len(shape)),
        window_dilation=dilation,
    )
    return call(name, reduced, init_value)


def _conv_numbers(given: Any, rank: int) -> Sequence[Ints]:
    """From None, numbers, or letters such as ``("NHWC", "HWIO", "NHWC")``."""
    if given is None:
        return [range(rank)] * 3
    if not isinstance(given[0], str):
        return tuple(given)
    space = [letter for letter in given[1] if letter not in "OI"]
    orders = [[*first, *space] for first in ("NC", "OI", "NC")]
    require(
        list(map(sorted, given)) == list(map(sorted, orders)),
        f"{given} must have N and C, O and I, and N and C, each with the same other letters",
    )
    return [list(map(text.index, order)) for text, order in zip(given, orders, strict=True)]


def conv_general_dilated(
    lhs: Any,
    rhs: Any,
    window_strides: Ints,
    padding: _Padding,
    lhs_dilation: Ints | None = None,
    rhs_dilation: Ints | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Any:
    """The convolution of ``lhs`` with the kernel ``rhs``."""
    image, kernel = shape_of(lhs), shape_of(rhs)
    numbers = _conv_numbers(dimension_numbers, len(image))
    require_each(len(image), rhs=kernel, lhs_spec=numbers[0], rhs_spec=numbers[1])
    extents, sizes = [image[d] for d in numbers[0][2:]], [kernel[d] for d in numbers[1][2:]]
    spread, dilation = (_or_ones(each, len(extents)) for each in (lhs_dilation, rhs_dilation))
    require(
        not isinstance(padding, str) or set(spread) <= {1},
        "with lhs_dilation, give the padding as numbers",
    )
    return call(
        "conv_general_dilated",
        *in_dtype(preferred_element_type, lhs, rhs),
        window_strides=window_strides,
        padding=_pads(padding, extents, sizes, dilation, window_strides),
        lhs_dilation=spread,
        rhs_dilation=dilation,
        dimension_numbers=numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        out_sharding=out_sharding,
    )
