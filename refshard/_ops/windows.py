"""Ops over sliding windows: reduce_window and convolution."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np

from refshard._core.dtypes import Array, kind_of, widened
from refshard._core.limits import Shape
from refshard._ops import draw, explicit
from refshard._ops.op import (
    Op,
    Operand,
    Params,
    Use,
    named,
    require,
    require_axes,
    require_each,
    sums_exactly,
)
from refshard._ops.shaping import dilated, pad

Ints = Sequence[int]
Padding = Sequence[tuple[int, int]]

_COMPUTATIONS: dict[str, np.ufunc] = {"add": np.add, "max": np.maximum, "min": np.minimum}


class _Slide(NamedTuple):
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


def _slides(extents: Shape, **fields: Sequence[Any]) -> list[_Slide]:
    """One slide a dimension, from a sequence for each field of `_Slide`, in its order."""
    require_each(len(extents), **fields)
    slides = [_Slide(*entries) for entries in zip(*fields.values(), strict=True)]
    for n, (size, stride, (low, high), base, window) in zip(extents, slides, strict=True):
        require(
            min(size, stride, base, window) > 0 and dilated(n, base) + low + high >= 0,
            f"sizes, strides and dilations must be positive, and padding must leave an extent "
            f"of 0 or more, but got {fields}",
        )
    return slides


def _windows(x: Array, slides: Sequence[_Slide], filler: Any) -> Array:
    """The windows over the last dimensions. Each becomes two: which window, and where in it."""
    first = x.ndim - len(slides)
    config = [(0, 0, 0)] * first + [(*s.padding, s.base_dilation - 1) for s in slides]
    result = pad(x, padding_value=filler, padding_config=config)
    for dim, slide in reversed(list(enumerate(slides, first))):
        starts = np.arange(slide.count(x.shape[dim])) * slide.stride
        places = starts[:, None] + np.arange(slide.size) * slide.window_dilation
        result = result.take(places, dim)
    return result


def _draw_slide(rng: Random, extent: int) -> _Slide:
    """Windows are up to as wide as the dimension, so halos often cross several shards."""
    size = rng.choice((2, 3, 3, draw.between(rng, 1, max(1, min(extent, 9)))))
    base, window = (1 if rng.random() < 0.8 else rng.choice((2, 2, 3)) for _ in range(2))
    n, span = dilated(extent, base), dilated(size, window)
    low = rng.choice((0, (span - 1) // 2, span - 1, rng.randint(-min(n, 2), span + 1)))
    high = rng.choice((0, span - 1 - low, span - 1 - low, rng.randint(-2, span + 1)))
    high = max(high, -n, draw.seldom(rng, span, span, span, span - 1) - n - low)
    return _Slide(size, draw.seldom(rng, 1, 2, 2, 3), (low, high), base, window)


def _slide_edges(extents: Shape, slides: Sequence[_Slide]) -> set[str]:
    return named(
        strided=any(slide.stride > 1 for slide in slides),
        padding=any(max(slide.padding) > 0 for slide in slides),
        negative_padding=any(min(slide.padding) < 0 for slide in slides),
        base_dilation=any(slide.base_dilation > 1 for slide in slides),
        window_dilation=any(slide.window_dilation > 1 for slide in slides),
        # Such a halo is wider than a shard, however the dimension is split.
        wide_halo=any(2 * (s.span - 1) > n for s, n in zip(slides, extents, strict=True) if n),
    )


# reduce_window

_WINDOW_PARAMS = (
    "window_dimensions",
    "window_strides",
    "padding",
    "base_dilation",
    "window_dilation",
)


def _window_slides(x: Shape, params: Params) -> list[_Slide]:
    names = {"computation", *_WINDOW_PARAMS}
    require(params.keys() == names, f"it takes {sorted(names)}, but got {sorted(params)}")
    computation = params["computation"]
    require(computation in _COMPUTATIONS, f"{computation!r} is not 'add', 'max' or 'min'")
    return _slides(x, **{name: params[name] for name in _WINDOW_PARAMS})


def _identity(computation: str, dtype: np.dtype[Any]) -> float:
    if computation == "add":
        return 0
    lowest, highest = -np.inf, np.inf
    if kind_of(dtype) != "f":
        limits = sys.modules[dtype.type.__module__].iinfo(dtype)  # NumPy's, or ml_dtypes'
        lowest, highest = limits.min, limits.max
    return lowest if computation == "max" else highest


def _reduce_window(x: Array, **params: Any) -> Any:
    computation = params["computation"]
    windows = _windows(widened(x), _window_slides(x.shape, params), _identity(computation, x.dtype))
    return _COMPUTATIONS[computation].reduce(windows, tuple(range(1, windows.ndim, 2)))


def _reduce_window_shape(x: Shape, **params: Any) -> Shape:
    return tuple(map(_Slide.count, _window_slides(x, params), x))


def _generate_reduce_window(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    if not shape:
        return None
    dims = rng.sample(range(len(shape)), draw.seldom(rng, 1, min(2, len(shape))))
    slides = [_draw_slide(rng, n) if dim in dims else _Slide() for dim, n in enumerate(shape)]
    fields = zip(_WINDOW_PARAMS, zip(*slides, strict=True), strict=True)
    return Use({"computation": rng.choice(("add", "add", "max", "min")), **dict(fields)})


def _reduce_window_edges(x: Array, **params: Any) -> set[str]:
    slides = _window_slides(x.shape, params)
    return {f"window-{params['computation']}"} | _slide_edges(x.shape, slides)


def _adds(computation: str, **_: Any) -> bool:
    return computation == "add"


# Convolution

_CONV_SLIDE_PARAMS = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
_CONV_PARAMS = {
    *_CONV_SLIDE_PARAMS,
    "dimension_numbers",
    "feature_group_count",
    "batch_group_count",
}


def _conv_slides(lhs: Shape, rhs: Shape, params: Params) -> tuple[Shape, list[_Slide]]:
    """The spatial extents of ``lhs``, and the slide along each."""
    lhs_spec, rhs_spec, _ = params["dimension_numbers"]
    extents = tuple(lhs[dim] for dim in lhs_spec[2:])
    fields = {name: params[name] for name in _CONV_SLIDE_PARAMS}
    return extents, _slides(extents, kernel=[rhs[dim] for dim in rhs_spec[2:]], **fields)


def _conv(lhs: Array, rhs: Array, **params: Any) -> Array:
    _, slides = _conv_slides(lhs.shape, rhs.shape, params)
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    windows = _windows(widened(lhs).transpose(lhs_spec), slides, 0)  # batch, feature, windows
    kernel = widened(rhs).transpose(rhs_spec)  # output feature, input feature, places
    by_batch = params["batch_group_count"] > 1
    groups = params["batch_group_count"] * params["feature_group_count"]
    inputs, kernels = np.split(windows, groups, 0 if by_batch else 1), np.split(kernel, groups)
    summed = [1, *range(3, windows.ndim, 2)], list(range(1, kernel.ndim))
    parts = [np.tensordot(*pair, summed) for pair in zip(inputs, kernels, strict=True)]
    return np.moveaxis(np.concatenate(parts, -1), -1, 1).transpose(np.argsort(out_spec))


def _conv_shape(lhs: Shape, rhs: Shape, **params: Any) -> Shape:
    require(
        params.keys() == _CONV_PARAMS, f"it takes {sorted(_CONV_PARAMS)}, but got {sorted(params)}"
    )
    require(len(lhs) == len(rhs) >= 2, f"{lhs} and {rhs} must have one rank, of 2 or more")
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    for spec in (lhs_spec, rhs_spec, out_spec):
        require_each(len(lhs), dimension_numbers=spec)
        require_axes(spec, len(lhs), "dimension_numbers")
    (batch, features), (outputs, inputs) = (
        (x[spec[0]], x[spec[1]]) for x, spec in ((lhs, lhs_spec), (rhs, rhs_spec))
    )
    by_feature, by_batch = params["feature_group_count"], params["batch_group_count"]
    require(
        min(by_feature, by_batch) == 1
        and features == inputs * by_feature
        and batch % by_batch == outputs % (by_feature * by_batch) == 0,
        f"{by_feature} feature groups and {by_batch} batch groups (one count must be 1) do not "
        f"fit a batch of {batch}, {features} features, and a kernel from {inputs} to {outputs}",
    )
    extents, slides = _conv_slides(lhs, rhs, params)
    result = (batch // by_batch, outputs, *map(_Slide.count, slides, extents))
    return tuple(result[out_spec.index(dim)] for dim in range(len(lhs)))


def _generate_conv(rng: Random, shape: Shape, dtype: np.dtype[Any]) -> Use | None:
    if len(shape) < 3 or 0 in shape:
        return None
    usual = tuple(range(len(shape)))
    specs = tuple(draw.seldom(rng, usual, draw.shuffled(rng, usual)) for _ in range(3))
    batch, features, *extents = (shape[dim] for dim in specs[0])
    counts = [1, 1]  # of batch groups and of feature groups
    if rng.random() < 0.4:
        which = rng.randrange(2)
        n = (batch, features)[which]
        counts[which] = rng.choice([count for count in range(2, n + 1) if n % count == 0] or [1])
    slides = [_draw_slide(rng, n) for n in extents]
    sizes, *fields = zip(*slides, strict=True)
    kernel = (max(counts) * rng.choice((1, 1, 2, 3, 4)), features // counts[1], *sizes)
    params: dict[str, Any] = dict(zip(_CONV_SLIDE_PARAMS, fields, strict=True))
    params.update(
        dimension_numbers=specs, feature_group_count=counts[1], batch_group_count=counts[0]
    )
    return Use(params, (Operand(tuple(kernel[specs[1].index(dim)] for dim in usual), dtype),))


def _conv_edges(lhs: Array, rhs: Array, **params: Any) -> set[str]:
    return _slide_edges(*_conv_slides(lhs.shape, rhs.shape, params)) | named(
        feature_groups=params["feature_group_count"] > 1,
        batch_groups=params["batch_group_count"] > 1,
    )


OPS = (
    Op(
        "reduce_window",
        _reduce_window,
        _reduce_window_shape,
        _generate_reduce_window,
        explicit.kept,
        "OP-14",
        _reduce_window_edges,
        exact=lambda op, arrays, params: not _adds(**params) or sums_exactly(op, arrays, params),
        kinds="iuf",
        linear=_adds,
    ),
    Op(
        "conv_general_dilated",
        _conv,
        _conv_shape,
        _generate_conv,
        explicit.convolution,
        "OP-14",
        _conv_edges,
        exact=sums_exactly,
        kinds="if",
        linear=True,
    ),
)
