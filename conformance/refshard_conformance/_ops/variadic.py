"""Reductions, windows and sorts of several operands."""

from __future__ import annotations

from functools import partial
from random import Random
from typing import Any

import numpy as np

from refshard._internals import MONOIDS, OPS, Array, kind_of, widened, window_slides
from refshard_conformance._case.values import exact_limit
from refshard_conformance._ops import bounds, draw
from refshard_conformance._ops.description import (
    INDEX,
    DType,
    OpDescription,
    Role,
    Shape,
    Use,
    Wanted,
    named,
)
from refshard_conformance._ops.windows import WINDOW_ROLES, draw_window, slide_edges


def _companions(rng: Random, shape: Shape, dtype: DType, *counts: int) -> tuple[Wanted, ...]:
    return tuple(Wanted(shape, rng.choice((INDEX, dtype))) for _ in range(rng.choice(counts)))


def _generate_reduce(rng: Random, shape: Shape, dtype: DType) -> Use:
    dims = range(len(shape))
    axes = draw.seldom(rng, (rng.choice(dims),), draw.subset(rng, dims, 1))
    params = {"monoid": rng.choice(list(MONOIDS)), "axes": axes}
    return Use(params, _companions(rng, shape, dtype, 0, 1, 1, 2))


def _generate_reduce_window(rng: Random, shape: Shape, dtype: DType) -> Use:
    params = {"monoid": rng.choice(list(MONOIDS)), **draw_window(rng, shape)}
    return Use(params, _companions(rng, shape, dtype, 0, 1, 1, 1))


def _generate_sort(rng: Random, shape: Shape, dtype: DType) -> Use:
    others = _companions(rng, shape, dtype, 1, 2, 2)
    keys = draw.seldom(rng, 2, 1, 1 + len(others))
    return Use({"dimension": rng.randrange(len(shape)), "num_keys": keys}, others)


def _monoid_edges(*operands: Array, monoid: str, **_: Any) -> set[str]:
    return {monoid.replace("_", "-")} | named(
        one_operand=len(operands) == 1, several_operands=len(operands) > 1
    )


def _window_edges(x: Array, *others: Array, **params: Any) -> set[str]:
    slides = window_slides(x.shape, **params)
    return _monoid_edges(x, *others, **params) | slide_edges(x.shape, slides)


def _is_exact(name: str, *operands: Array, monoid: str, **params: Any) -> bool:
    """Whether every order of combining gives one result."""
    if monoid == "lexical_max":
        return not any(np.isnan(widened(x)).any() for x in operands)
    if not bounds.are_finite(*operands) or any((widened(x) % 1).any() for x in operands):
        return False
    sums = OPS[name].define(*(bounds.magnitude(x) + 1 for x in operands), monoid="add", **params)
    return all((each < exact_limit(x.dtype)).all() for each, x in zip(sums, operands, strict=True))


def _has_one_order(*operands: Array, dimension: int, num_keys: int) -> bool:
    """Backends differ on where NaN sorts, and on whether -0.0 sorts before +0.0."""
    floats = [widened(key) for key in operands[:num_keys] if kind_of(key.dtype) == "f"]
    return not any(np.isnan(key).any() or (key == 0).sum() > 1 for key in floats)


_variadic = partial(
    OpDescription, bound=bounds.discontinuous, fills=("small", "small", "shuffled"), weight=3
)

DESCRIPTIONS = (
    _variadic(
        "reduce",
        _generate_reduce,
        edges=_monoid_edges,
        settled=partial(_is_exact, "reduce"),
        covers=("several-operands", "add-plus-one", "lexical-max"),
        roles={"axes": Role.DIMENSIONS},
    ),
    _variadic(
        "variadic_reduce_window",
        _generate_reduce_window,
        edges=_window_edges,
        settled=partial(_is_exact, "variadic_reduce_window"),
        roles=WINDOW_ROLES,
    ),
    _variadic(
        "variadic_sort",
        _generate_sort,
        edges=lambda *operands, dimension, num_keys: named(several_keys=num_keys > 1),
        settled=_has_one_order,
        roles={"dimension": Role.DIMENSIONS, "num_keys": Role.AMOUNTS},
    ),
)
