"""Elementwise ops, select, convert and bitcast."""

from __future__ import annotations

from functools import partial
from random import Random
from typing import Any

import ml_dtypes
import numpy as np

from refshard._internals import OPS, Array, kind_of, widened
from refshard_conformance._case.values import exact_limit
from refshard_conformance._ops import bounds, draw
from refshard_conformance._ops.description import DType, OpDescription, Shape, Use, Wanted, named

_TARGETS = ("bool", "int8", "int32", "uint32", "float16", "bfloat16", "float32", "complex64")
_BITCAST_TARGETS = {
    name: np.dtype(name).itemsize
    for name in (
        "int8",
        "uint8",
        "int16",
        "bfloat16",
        "float16",
        "int32",
        "uint32",
        "float32",
        "int64",
        "float64",
    )
}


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


def _convert_edges(x: Array, *, new_dtype: str) -> set[str]:
    new = np.dtype(new_dtype)
    integers = kind_of(x.dtype) in "iu" and kind_of(new) in "iu"
    return named(
        wraps=integers and x.astype(new).tolist() != x.tolist(),
        from_bool=kind_of(x.dtype) == "b",
        to_bool=kind_of(new) == "b",
    )


def _generate_unary(rng: Random, shape: Shape, dtype: DType) -> Use:
    return Use({})


def _generate_bitcast(rng: Random, shape: Shape, dtype: DType) -> Use | None:
    if dtype.name not in _BITCAST_TARGETS:
        return None
    fitting = [
        name
        for name, size in _BITCAST_TARGETS.items()
        if name != dtype.name
        and (size <= dtype.itemsize or shape[-1:] == (size // dtype.itemsize,))
    ]
    widest = max(fitting, key=_BITCAST_TARGETS.__getitem__)
    new_dtype = draw.seldom(rng, rng.choice(fitting), widest)
    return Use({"old_dtype": dtype.name, "new_dtype": new_dtype})


def _bitcast_edges(x: Array, *, old_dtype: str, new_dtype: str) -> set[str]:
    new = np.dtype(new_dtype).itemsize
    return named(narrowing=new < x.itemsize, widening=new > x.itemsize)


def _has_fixed_bits(x: Array, **params: Any) -> bool:
    """Floats are compared as numbers, so nothing fixes the bits of a zero or a NaN."""
    (result,) = OPS["bitcast_convert_type"].apply([x], params)
    if np.isnan(widened(result)).any() or bounds.has_subnormals(result):
        return False
    return kind_of(x.dtype) != "f" or bool((abs(widened(x)) > 0).all())


def _ends_in_nonzero(*operands: Array) -> bool:
    """At a pole the sign of a zero decides the result, and nothing fixes that sign."""
    return bool(widened(operands[-1]).all())


def _has_reciprocal(x: Array, y: Array) -> bool:
    """A backend may multiply by the reciprocal, which must then be no subnormal number."""
    largest = 1 / float(ml_dtypes.finfo(y.dtype).tiny)
    return _ends_in_nonzero(y) and bool((bounds.magnitude(y) <= largest).all())


def _has_opposite(x: Array) -> bool:
    """The most negative integer of a dtype has none."""
    return kind_of(x.dtype) != "i" or bool((widened(x) >= -exact_limit(x.dtype)).all())


_any_rank = partial(OpDescription, least_rank=0)
_binary = partial(
    _any_rank, generate=_generate_binary, edges=lambda x, y: named(broadcasting=x.shape != y.shape)
)
_unary = partial(_any_rank, generate=_generate_unary, bound=bounds.moved, settled=_has_opposite)
_approximated = partial(_any_rank, generate=_generate_unary, bound=bounds.approximated, rounds=True)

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
    _any_rank(
        "convert_element_type",
        _generate_convert,
        bounds.converted,
        edges=_convert_edges,
        explicit="EXPL-1",
    ),
    _binary("div", bound=bounds.approximated, settled=_has_reciprocal, rounds=True),
    _approximated("exp", fills=("small",)),
    _approximated("log"),
    _approximated("rsqrt", settled=_ends_in_nonzero),
    _any_rank(
        "bitcast_convert_type",
        _generate_bitcast,
        bounds.discontinuous,
        edges=_bitcast_edges,
        settled=_has_fixed_bits,
        weight=2,
        fills=("position", "shuffled"),
    ),
)
