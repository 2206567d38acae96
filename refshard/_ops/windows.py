"""Ops over sliding windows: reduce_window, the gradient of a pooling, and convolution."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refshard._core.dtypes import Array, kind_of, widened
from refshard._core.limits import Shape
from refshard._ops import explicit
from refshard._ops.op import Ints, Op, require, require_axes, require_each
from refshard._ops.shaping import dilated, pad

Padding = Sequence[tuple[int, int]]

_COMPUTATIONS: dict[str, np.ufunc] = {"add": np.add, "max": np.maximum, "min": np.minimum}


class Slide(NamedTuple):
    """How a window slides along one dimension."""

    size: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    base_dilation: int = 1
    window_dilation: int = 1

    @property
    def span(self) -> int:
        return dilated(self.size, self.window_dilation)

    def count(self, extent: int) -> int:
        padded = dilated(extent, self.base_dilation) + sum(self.padding)
        return max(0, (padded - self.span) // self.stride + 1)


def _slides(extents: Shape, **fields: Sequence[Any]) -> list[Slide]:
    """One slide a dimension, from a sequence for each field of `Slide`, in its order."""
    require_each(len(extents), **fields)
    slides = [Slide(*entries) for entries in zip(*fields.values(), strict=True)]
    for n, (size, stride, (low, high), base, window) in zip(extents, slides, strict=True):
        require(
            min(size, stride, base, window) > 0 and dilated(n, base) + low + high >= 0,
            f"sizes, strides and dilations must be positive, and padding must leave an extent "
            f"of 0 or more, but got {fields}",
        )
    return slides


def windows_of(x: Array, slides: Sequence[Slide], filler: Any) -> Array:
    """The windows over the last dimensions. Each becomes two: which window, and where in it."""
    first = x.ndim - len(slides)
    config = [(0, 0, 0)] * first + [(*s.padding, s.base_dilation - 1) for s in slides]
    result = pad(x, padding_value=filler, padding_config=config)
    for dim, slide in reversed(list(enumerate(slides, first))):
        starts = np.arange(slide.count(x.shape[dim])) * slide.stride
        places = starts[:, None] + np.arange(slide.size) * slide.window_dilation
        result = result.take(places, dim)
    return result


# reduce_window


def window_slides(x: Shape, **params: Any) -> list[Slide]:
    names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    return _slides(x, **{name: params[name] for name in names})


def identity_of(computation: str, dtype: np.dtype[Any]) -> float:
    if computation == "add":
        return 0
    lowest, highest = -np.inf, np.inf
    if kind_of(dtype) != "f":
        limits = sys.modules[dtype.type.__module__].iinfo(dtype)  # NumPy's, or ml_dtypes'
        lowest, highest = limits.min, limits.max
    return lowest if computation == "max" else highest


def _reduce_window(x: Array, **params: Any) -> Any:
    computation = params["computation"]
    windows = windows_of(
        widened(x), window_slides(x.shape, **params), identity_of(computation, x.dtype)
    )
    return _COMPUTATIONS[computation].reduce(windows, tuple(range(1, windows.ndim, 2)))


def _reduce_window_shape(
    x: Shape,
    *,
    computation: str,
    window_dimensions: Ints,
    window_strides: Ints,
    padding: Padding,
    base_dilation: Ints,
    window_dilation: Ints,
) -> Shape:
    require(computation in _COMPUTATIONS, f"{computation!r} is not 'add', 'max' or 'min'")
    slides = window_slides(
        x,
        window_dimensions=window_dimensions,
        window_strides=window_strides,
        padding=padding,
        base_dilation=base_dilation,
        window_dilation=window_dilation,
    )
    return tuple(map(Slide.count, slides, x))


# The gradient of a pooling


def pool_slides(x: Shape, **params: Any) -> list[Slide]:
    return _slides(
        x, **{name: params[name] for name in ("window_dimensions", "window_strides", "padding")}
    )


def pool_extremes(x: Array, *, select: str, **window: Any) -> tuple[Array, Array]:
    """A row for each window: its elements' flat places (-1 in padding), and which are extreme."""
    slides = pool_slides(x.shape, **window)
    places = windows_of(np.arange(x.size).reshape(x.shape), slides, -1)
    places = places.transpose(*range(0, places.ndim, 2), *range(1, places.ndim, 2))
    places = places.reshape(-1, math.prod(slide.size for slide in slides))
    values = np.append(widened(x) if select == "max" else -widened(x), -np.inf)[places]
    return places, (values == values.max(-1, keepdims=True)) & (places >= 0)


def _select_and_scatter_add(source: Array, x: Array, **params: Any) -> Array:
    places, extreme = pool_extremes(x, **params)
    first = places[np.arange(len(places)), extreme.argmax(-1)]
    found = extreme.any(-1)
    return np.bincount(first[found], widened(source).ravel()[found], x.size).reshape(x.shape)


def _select_and_scatter_shape(
    source: Shape,
    x: Shape,
    *,
    select: str,
    window_dimensions: Ints,
    window_strides: Ints,
    padding: Padding,
) -> Shape:
    require(select in ("max", "min"), f"select must be 'max' or 'min', but is {select!r}")
    require(all(min(pair) >= 0 for pair in padding), f"padding {padding} may not be negative")
    slides = pool_slides(
        x, window_dimensions=window_dimensions, window_strides=window_strides, padding=padding
    )
    counts = tuple(map(Slide.count, slides, x))
    require(
        source == counts, f"the source must have an element a window, {counts}, but is {source}"
    )
    return x


# Convolution


def conv_slides(lhs: Shape, rhs: Shape, **params: Any) -> tuple[Shape, list[Slide]]:
    """The spatial extents of ``lhs``, and the slide along each."""
    lhs_spec, rhs_spec, _ = params["dimension_numbers"]
    extents = tuple(lhs[dim] for dim in lhs_spec[2:])
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    fields = {name: params[name] for name in names}
    return extents, _slides(extents, kernel=[rhs[dim] for dim in rhs_spec[2:]], **fields)


def _conv(lhs: Array, rhs: Array, **params: Any) -> Array:
    _, slides = conv_slides(lhs.shape, rhs.shape, **params)
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    windows = windows_of(widened(lhs).transpose(lhs_spec), slides, 0)  # batch, feature, windows
    kernel = widened(rhs).transpose(rhs_spec)  # output feature, input feature, places
    by_batch = params["batch_group_count"] > 1
    groups = params["batch_group_count"] * params["feature_group_count"]
    inputs, kernels = np.split(windows, groups, 0 if by_batch else 1), np.split(kernel, groups)
    summed = [1, *range(3, windows.ndim, 2)], list(range(1, kernel.ndim))
    parts = [np.tensordot(*pair, summed) for pair in zip(inputs, kernels, strict=True)]
    return np.moveaxis(np.concatenate(parts, -1), -1, 1).transpose(np.argsort(out_spec))


def _conv_shape(
    lhs: Shape,
    rhs: Shape,
    *,
    window_strides: Ints,
    padding: Padding,
    lhs_dilation: Ints,
    rhs_dilation: Ints,
    dimension_numbers: Sequence[Ints],
    feature_group_count: int,
    batch_group_count: int,
) -> Shape:
    require(len(lhs) == len(rhs) >= 2, f"{lhs} and {rhs} must have one rank, of 2 or more")
    lhs_spec, rhs_spec, out_spec = dimension_numbers
    for spec in dimension_numbers:
        require_each(len(lhs), dimension_numbers=spec)
        require_axes(spec, len(lhs), "dimension_numbers")
    batch, features = lhs[lhs_spec[0]], lhs[lhs_spec[1]]
    outputs, inputs = rhs[rhs_spec[0]], rhs[rhs_spec[1]]
    by_feature, by_batch = feature_group_count, batch_group_count
    require(
        min(by_feature, by_batch) == 1
        and features == inputs * by_feature
        and batch % by_batch == outputs % (by_feature * by_batch) == 0,
        f"{by_feature} feature groups and {by_batch} batch groups (one count must be 1) do not "
        f"fit a batch of {batch}, {features} features, and a kernel from {inputs} to {outputs}",
    )
    extents, slides = conv_slides(
        lhs,
        rhs,
        dimension_numbers=dimension_numbers,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
    )
    result = (batch // by_batch, outputs, *map(Slide.count, slides, extents))
    return tuple(result[out_spec.index(dim)] for dim in range(len(lhs)))


OPS = (
    Op("reduce_window", _reduce_window, _reduce_window_shape, explicit.kept, "OP-14", kinds="iuf"),
    Op("conv_general_dilated", _conv, _conv_shape, explicit.convolution, "OP-14", kinds="if"),
    Op(
        "select_and_scatter_add",
        _select_and_scatter_add,
        _select_and_scatter_shape,
        None,
        "SPECIAL-4",
        kinds="f",
    ),
)
