"""Ops over sliding windows: reduce_window, the gradient of a pooling, and convolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

from refshard._internals import (
    Array,
    Op,
    Slide,
    conv_slides,
    dilated,
    pool_extremes,
    pool_slides,
    window_slides,
)
from refshard_conformance._ops import bounds, draw
from refshard_conformance._ops.bounds import Params
from refshard_conformance._ops.description import (
    DType,
    OpDescription,
    Role,
    Shape,
    Use,
    Wanted,
    named,
)

# The parameters that hold the fields of `Slide`, in its order. A kernel has its own size.
_WINDOW_PARAMS = (
    "window_dimensions",
    "window_strides",
    "padding",
    "base_dilation",
    "window_dilation",
)
WINDOW_ROLES = dict.fromkeys(_WINDOW_PARAMS, Role.AMOUNTS)
_CONV_SLIDE_PARAMS = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")


def _draw_slide(rng: Random, extent: int) -> Slide:
    """Windows are up to as wide as the dimension, so halos often cross several shards."""
    size = rng.choice((2, 3, 3, draw.between(rng, 1, max(1, min(extent, 9)))))
    base, window = (1 if rng.random() < 0.8 else rng.choice((2, 2, 3)) for _ in range(2))
    n, span = dilated(extent, base), dilated(size, window)
    low = rng.choice((0, (span - 1) // 2, span - 1, rng.randint(-min(n, 2), span + 1)))
    high = rng.choice((0, span - 1 - low, span - 1 - low, rng.randint(-2, span + 1)))
    high = max(high, -n, draw.seldom(rng, span, span, span, span - 1) - n - low)
    return Slide(size, draw.seldom(rng, 1, 2, 2, 3), (low, high), base, window)


def slide_edges(extents: Shape, slides: Sequence[Slide]) -> set[str]:
    return named(
        strided=any(slide.stride > 1 for slide in slides),
        padding=any(max(slide.padding) > 0 for slide in slides),
        negative_padding=any(min(slide.padding) < 0 for slide in slides),
        base_dilation=any(slide.base_dilation > 1 for slide in slides),
        window_dilation=any(slide.window_dilation > 1 for slide in slides),
        # Such a halo is wider than a shard, however the dimension is split.
        wide_halo=any(2 * (s.span - 1) > n for s, n in zip(slides, extents, strict=True) if n),
    )


def _draw_slides(rng: Random, shape: Shape) -> list[Slide]:
    dims = rng.sample(range(len(shape)), draw.seldom(rng, 1, min(2, len(shape))))
    return [_draw_slide(rng, n) if dim in dims else Slide() for dim, n in enumerate(shape)]


def draw_window(rng: Random, shape: Shape) -> dict[str, Any]:
    """The parameters of a window that slides along one or two dimensions."""
    return dict(zip(_WINDOW_PARAMS, zip(*_draw_slides(rng, shape), strict=True), strict=True))


def _generate_reduce_window(rng: Random, shape: Shape, dtype: DType) -> Use:
    window = draw_window(rng, shape)
    return Use({"computation": rng.choice(("add", "add", "max", "min")), **window})


def _reduce_window_edges(x: Array, **params: Any) -> set[str]:
    slides = window_slides(x.shape, **params)
    return {f"window-{params['computation']}"} | slide_edges(x.shape, slides)


def _adds(computation: str, **_: Any) -> bool:
    return computation == "add"


def _generate_conv(rng: Random, shape: Shape, dtype: DType) -> Use | None:
    if 0 in shape:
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
    return Use(params, (Wanted(tuple(kernel[specs[1].index(dim)] for dim in usual), dtype),))


def _conv_edges(lhs: Array, rhs: Array, **params: Any) -> set[str]:
    return slide_edges(*conv_slides(lhs.shape, rhs.shape, **params)) | named(
        feature_groups=params["feature_group_count"] > 1,
        batch_groups=params["batch_group_count"] > 1,
    )


def _reduce_window_bound(
    op: Op, operands: Sequence[bounds.Bounded], params: Params, result: Array
) -> Array | None:
    rule = bounds.polynomial if _adds(**params) else bounds.extremum
    return rule(op, operands, params, result)


def _generate_pool_gradient(rng: Random, shape: Shape, dtype: DType) -> Use:
    slides = [
        Slide(size, stride, (max(low, 0), max(high, 0)))
        for size, stride, (low, high), _, _ in _draw_slides(rng, shape)
    ]
    fields = zip(_WINDOW_PARAMS[:3], zip(*slides, strict=True), strict=False)
    source = Wanted(tuple(map(Slide.count, slides, shape)), dtype)
    return Use({"select": rng.choice(("max", "max", "min")), **dict(fields)}, (source,), 1)


def _pool_gradient_edges(source: Array, x: Array, **params: Any) -> set[str]:
    slides = pool_slides(x.shape, **params)
    overlapping = any(slide.size > slide.stride for slide in slides)
    dense = any(slide.size > slide.stride == 1 for slide in slides)
    # Strided windows so wide that each element away from the ends lies in two or more.
    doubled = any(slide.stride > 1 and slide.size >= 2 * slide.stride for slide in slides)
    edges = named(overlapping=overlapping, dense=dense, strided_double_cover=doubled)
    return slide_edges(x.shape, slides) | edges


def _has_no_tie(source: Array, x: Array, **params: Any) -> bool:
    """Which of two equal extremes gets the gradient is the backend's choice."""
    return bounds.are_finite(x) and bool((pool_extremes(x, **params)[1].sum(-1) <= 1).all())


def _pool_gradient_bound(
    op: Op, operands: Sequence[bounds.Bounded], params: Params, result: Array
) -> Array | None:
    """It sums the source. The pooled operand only chooses where, as an index would."""
    bounds.discontinuous(op, operands[1:], params, result)
    return bounds.polynomial(replace(op, data=(0,)), operands, params, result)


_SLIDE_EDGES = ("wide-halo", "strided", "negative-padding", "base-dilation", "window-dilation")

DESCRIPTIONS = (
    OpDescription(
        "reduce_window",
        _generate_reduce_window,
        _reduce_window_bound,
        edges=_reduce_window_edges,
        linear=_adds,
        weight=8,
        covers=(*_SLIDE_EDGES, "window-add", "window-max"),
        explicit="EXPL-4",
        roles=WINDOW_ROLES,
    ),
    OpDescription(
        "conv_general_dilated",
        _generate_conv,
        bounds.polynomial,
        edges=_conv_edges,
        # A backend may skip padding and holes, or multiply their zeros by an infinity.
        settled=bounds.are_finite,
        linear=True,
        weight=8,
        covers=(*_SLIDE_EDGES, "feature-groups", "batch-groups"),
        least_rank=3,
        ranks=(3, 3, 4),
        roles=dict.fromkeys(
            (*_CONV_SLIDE_PARAMS, "feature_group_count", "batch_group_count"), Role.AMOUNTS
        ),
    ),
    OpDescription(
        "select_and_scatter_add",
        _generate_pool_gradient,
        _pool_gradient_bound,
        edges=_pool_gradient_edges,
        settled=_has_no_tie,
        pulls_back=True,
        weight=6,
        covers=("wide-halo", "strided", "padding", "overlapping"),
        fills=("shuffled",),
        roles=dict.fromkeys(_WINDOW_PARAMS[:3], Role.AMOUNTS),
    ),
)
