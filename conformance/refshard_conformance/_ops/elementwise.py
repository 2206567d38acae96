"""Elementwise ops, select and convert."""

from __future__ import annotations

from functools import partial
from random import Random

import numpy as np

from refshard._internals import Array, kind_of, widened
from refshard_conformance._case.values import exact_limit
from refshard_conformance._ops import bounds, draw
from refshard_conformance._ops.description import DType, OpDescription, Shape, Use, Wanted, named

_TARGETS = ("bool", "int8", "int32", "uint32", "float16", "bfloat16", "float32", "complex64")


def _generate_binary(rng: Random, shape: Shape, dtype: DType) -> Use:
    other = shape
    if rng.random() < 0.4:
        other = tuple(draw.extent(rng) if n == 1 else draw.seldom(rng, n, 1) for n in shape)
        other = draw.seldom(rng, other, other[1:], (draw.extent(rng), *other))
    return Use({}, (Wanted(other, dtype),), rng.randrange(2))


def _generate_select(rng: Random, shape: Shape, dtype: DType) -> Use:
    mask = shape if rng.random() < 0.85 else ()
    pred = Wanted(mask, np.dtype(bool), tuple(rng.choices((0, 1), k=int(np.prod(mask)))))
    return Use({}, (pred, Wanted(shape, dtype)), rng.choice((1, 2)))


def _generate_convert(rng: Random, shape: Shape, dtype: DType) -> Use:
    targets = ("complex64", "complex128") if kind_of(dtype) == "c" else _TARGETS
    return Use({"new_dtype": rng.choice([name for name in targets if name != dtype.name])})


def _generate_unary(rng: Random, shape: Shape, dtype: DType) -> Use:
    return Use({})


def _has_opposite(x: Array) -> bool:
    """The most negative integer of a dtype has none."""
    return kind_of(x.dtype) != "i" or bool((widened(x) >= -exact_limit(x.dtype)).all())


_any_rank = partial(OpDescription, least_rank=0)
_binary = partial(
    _any_rank, generate=_generate_binary, edges=lambda x, y: named(broadcasting=x.shape != y.shape)
)
_unary = partial(_any_rank, generate=_generate_unary, bound=bounds.moved, settled=_has_opposite)

DESCRIPTIONS = (
    _binary("add", bound=bounds.polynomial, linear=True, explicit="EXPL-1"),
    _binary("sub", bound=bounds.polynomial, linear=True),
    _binary("mul", bound=bounds.polynomial, linear=True),
    _binary("max", bound=bounds.extremum, explicit="EXPL-1"),
    _binary("min", bound=bounds.extremum),
    _binary("lt", bound=bounds.discontinuous, explicit="EXPL-1"),
    _binary("eq", bound=bounds.discontinuous),
    _unary("neg", linear=True, explicit="EXPL-1"),
    _unary("abs"),
    _any_rank(
        "select",
        _generate_select,
        bounds.moved,
        edges=lambda pred, on_true, on_false: named(broadcasting=pred.shape != on_true.shape),
        moves=True,
        explicit="EXPL-3",
    ),
    _any_rank("convert_element_type", _generate_convert, bounds.converted, explicit="EXPL-1"),
)
