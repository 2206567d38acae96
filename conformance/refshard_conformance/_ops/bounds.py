"""Error bounds: how far a right backend's value may lie from the model's (OP-3).

A backend may add in any order, keep more bits than the dtype has, and flush tiny results to zero.
Each rule here takes one use of an op and the model's result. It returns a bound for each element,
or None if every right backend gives exactly that result, or raises `InvalidCase` if there is no
one answer at all.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from refshard._internals import Array, Op, kind_of, widened
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.values import exact_limit

Params = Mapping[str, Any]

_MOST_FRACTION_BITS = 8  # of numbers whose sums are proved exact
_WIDEST_BOUND = 1 / 8  # as a share of the terms' size; a wider one would pass wrong values too
APPROXIMATION_ULPS = 16  # of a quotient, an exponential, a logarithm or a root
_LAST_EXPONENT = 750  # past it, exp overflows or vanishes in every dtype


class Bounded(NamedTuple):
    """An array, and a float64 bound on the error of each element: None while it is exact."""

    value: Array
    error: Array | None = None

    @property
    def margin(self) -> Array:
        """The bound, as zeros if the value is exact."""
        return np.zeros(self.value.shape) if self.error is None else self.error

    def moved(self, move: Callable[[Array], Array]) -> Bounded:
        """The array after a function that only moves its elements."""
        return Bounded(move(self.value), None if self.error is None else move(self.error))

    def part(self, box: Sequence[Any]) -> Bounded:
        """The elements at an index or a slice of each leading dimension."""
        return self.moved(lambda each: each[(*box, ...)])


BoundRule = Callable[[Op, Sequence[Bounded], Params, Array], Array | None]


def is_exact(operands: Sequence[Bounded]) -> bool:
    return all(each.error is None for each in operands)


def is_floating(dtype: np.dtype[Any]) -> bool:
    return kind_of(dtype) in "fc"


def as_float(array: Array) -> Array:
    return widened(array).astype(np.complex128 if kind_of(array.dtype) == "c" else np.float64)


def magnitude(array: Array) -> Array:
    """An upper bound on each finite element's size, in float64; 0 for NaN and infinities."""
    wide = as_float(array)
    return np.where(np.isfinite(wide), abs(wide.real) + abs(wide.imag), 0.0)


def are_finite(*arrays: Array, **_: Any) -> bool:
    return all(np.isfinite(widened(each)).all() for each in arrays)


def has_subnormals(array: Array) -> bool:
    if not is_floating(array.dtype):
        return False
    sizes = abs(widened(array))
    return bool(((sizes > 0) & (sizes < float(ml_dtypes.finfo(array.dtype).tiny))).any())


def ulps(value: Array, count: float) -> Array:
    """So many units in the last place of each element. Zero has none."""
    size = np.where(np.isfinite(as_float(value)), abs(as_float(value)), 0.0)
    leading_bit = np.ldexp(np.sign(size), np.frexp(size)[1] - 1)
    return np.asarray(count * float(ml_dtypes.finfo(value.dtype).eps) * leading_bit)


def _tidied(error: Array, result: Array) -> Array | None:
    """A bound as the rules return it. NaN and infinities must be met exactly."""
    error = np.where(np.isfinite(as_float(result)) & np.isfinite(error), abs(error), 0.0)
    return error if error.any() else None


def _whole_scale(arrays: Sequence[Array]) -> float:
    """The least power of two that makes every finite element whole; infinity if it is large."""
    parts = [part for each in map(as_float, arrays) for part in (each.real, each.imag)]
    numbers = np.concatenate([part[np.isfinite(part)] for part in parts])
    with np.errstate(over="ignore", invalid="ignore"):
        scales = (2.0**bits for bits in range(_MOST_FRACTION_BITS))
        return next((scale for scale in scales if not (numbers * scale % 1).any()), math.inf)


def rounding(dtype: np.dtype[Any], roundings: Any, size: Array, peak: Array) -> Array:
    """The error of so many roundings in turn, on terms whose sizes add up to ``size``.

    No partial result may exceed ``peak``, which also magnifies one that is flushed to zero.
    """
    info = ml_dtypes.finfo(dtype)
    growth = (1 + float(info.eps)) ** roundings - 1
    if np.any(growth > _WIDEST_BOUND):
        raise InvalidCase(f"so much is rounded in {dtype} that no comparison could fail")
    if not np.all(peak * (1 + growth) <= float(info.max)):
        raise InvalidCase(f"a partial result may overflow {dtype}")
    return np.asarray(growth * size + roundings * float(info.tiny) * np.maximum(peak, 1))


def _on_data(
    op: Op, operands: Sequence[Bounded], params: Params, data: Callable[[Bounded], Array]
) -> Array:
    """The op's definition with each data operand replaced. Indices and masks stay."""
    positions = op.data_positions(len(operands))
    arrays = [data(each) if at in positions else each.value for at, each in enumerate(operands)]
    with np.errstate(all="ignore"):
        return np.asarray(op.define(*arrays, **params))


def moved(op: Op, operands: Sequence[Bounded], params: Params, result: Array) -> Array | None:
    """Each element is one of the data, or a constant, so its error moves with it."""
    if is_exact(operands):
        return None
    constants = _on_data(op, operands, params, lambda each: np.zeros(each.value.shape))
    with np.errstate(invalid="ignore"):
        errors = _on_data(op, operands, params, lambda each: each.margin) - constants
    return _tidied(errors, result)


def extremum(op: Op, operands: Sequence[Bounded], params: Params, result: Array) -> Array | None:
    """A maximum or minimum rises with its operands, so it lies between those of their limits."""
    if is_exact(operands):
        return None
    low = _on_data(op, operands, params, lambda each: as_float(each.value) - each.margin)
    high = _on_data(op, operands, params, lambda each: as_float(each.value) + each.margin)
    with np.errstate(invalid="ignore"):
        return _tidied(np.maximum(as_float(result) - low, high - as_float(result)), result)


def discontinuous(op: Op, operands: Sequence[Bounded], params: Params, result: Array) -> None:
    """The least error in an operand can change the result outright."""
    if not is_exact(operands):
        raise InvalidCase(f"{op.name} has no one answer for an operand that was rounded")


def converted(op: Op, operands: Sequence[Bounded], params: Params, result: Array) -> Array | None:
    (x,) = operands
    before, after = as_float(x.value), as_float(result)
    if not is_floating(result.dtype):
        discontinuous(op, operands, params, result)
        if not is_floating(x.value.dtype):  # between integers it wraps
            return None
        fits = kind_of(x.value.dtype) != "c" and np.array_equal(np.trunc(before), after)
        if kind_of(result.dtype) != "b" and not (fits or np.array_equal(before, after)):
            raise InvalidCase(f"{result.dtype} cannot hold every element that is converted to it")
        return None
    if (before.imag.any() and kind_of(result.dtype) != "c") or not np.array_equal(
        np.isfinite(before), np.isfinite(after)
    ):
        raise InvalidCase(f"{result.dtype} cannot hold every element that is converted to it")
    past_float64 = kind_of(x.value.dtype) in "iu" and (abs(before) > 2**53).any()
    if x.error is None and not past_float64 and np.array_equal(before, after, equal_nan=True):
        return None
    size = magnitude(x.value) + x.margin
    return _tidied(x.margin + rounding(result.dtype, 1, size, size), result)


def approximated(
    op: Op, operands: Sequence[Bounded], params: Params, result: Array
) -> Array | None:
    """A function that backends approximate, and that is monotonic in each operand (SPECIAL-1).

    So the operands' errors move it no further than to its values at their limits.
    """
    wide = _on_data(op, operands, params, lambda each: as_float(each.value))
    finite, inherited = np.isfinite(wide), np.zeros(result.shape)
    for signs in itertools.product((-1, 1), repeat=len(operands)):
        limits = [
            as_float(x.value) + sign * x.margin for x, sign in zip(operands, signs, strict=True)
        ]
        with np.errstate(all="ignore"):
            limit = op.define(*limits, **params)
            inherited = np.maximum(inherited, np.where(finite, abs(limit - wide), 0))
    last = operands[-1]
    near_pole = op.name != "exp" and (last.margin > _WIDEST_BOUND * magnitude(last.value)).any()
    if near_pole or not np.isfinite(inherited).all():
        raise InvalidCase(f"{op.name} has no one answer for an operand that may be zero")
    size = magnitude(wide) + inherited
    # In fewer than 32 bits, backends compute in float32 and round that.
    roundings = APPROXIMATION_ULPS if result.dtype.itemsize >= 4 else 2
    if op.name == "exp":  # scaling the exponent to base 2 rounds it, which exp magnifies
        roundings = roundings + np.where(size > 0, magnitude(last.value), 0).clip(
            max=_LAST_EXPONENT
        )
    if op.name == "log":  # near 1 its error is absolute
        size = np.maximum(size, 1)
    error = inherited + rounding(result.dtype, roundings, size, size)
    return narrow_enough(op, error, size, result)


def narrow_enough(op: Op, error: Array, size: Array, result: Array) -> Array | None:
    """The bound, unless it is so wide beside the largest ``size`` that wrong values would pass."""
    flushed = _LAST_EXPONENT * float(ml_dtypes.finfo(result.dtype).tiny)
    if not (error <= _WIDEST_BOUND * size.max(initial=0) + flushed).all():
        raise InvalidCase(f"{op.name} magnifies errors so much that no comparison could fail")
    return _tidied(error, result)


def _may_hide_rounding(dtype: np.dtype[Any], wide: Array, scale: float) -> bool:
    """Whether a result may equal the model's only because float64 rounded that one too."""
    if not is_floating(dtype):
        return False
    return scale == math.inf or bool((magnitude(wide) * scale**2 > 2**52).any())


def polynomial(op: Op, operands: Sequence[Bounded], params: Params, result: Array) -> Array | None:
    """Sums and products. The same op on the operands' magnitudes bounds every partial result."""
    data = [operands[at] for at in op.data_positions(len(operands))]

    def on_sizes(size: Callable[[Bounded], Array]) -> Array:
        if op.name == "sub":  # the one op whose terms have a sign of their own
            return np.asarray(size(operands[0]) + size(operands[1]))
        return abs(_on_data(op, operands, params, size))

    finite = all(np.isfinite(as_float(each.value)).all() for each in data)
    if not finite and kind_of(result.dtype) == "c":
        raise InvalidCase("arithmetic on complex NaN and infinities is unspecified")
    wide = _on_data(op, operands, params, lambda each: as_float(each.value))
    representable = is_exact(data) and np.array_equal(wide, as_float(result), equal_nan=True)
    scale = _whole_scale([each.value for each in data])
    if representable and scale < math.inf:
        peak = on_sizes(lambda each: np.maximum(magnitude(each.value) * scale, 1))
        if (peak <= float(exact_limit(result.dtype))).all():
            return None

    # On ones the op counts its terms, and its growth from there counts their factors.
    terms = on_sizes(lambda each: np.ones(each.value.shape))
    grown = on_sizes(lambda each: np.full(each.value.shape, 1 + 2.0**-30))
    factors = np.rint((grown - terms) / np.maximum(terms, 1) * 2.0**30)
    per_product = 4 if kind_of(result.dtype) == "c" else 1
    roundings = np.maximum(terms - 1, 0) + per_product * np.maximum(factors - 1, 0)
    one_operation = (roundings <= 1).all()
    if one_operation and representable and not _may_hide_rounding(result.dtype, wide, scale):
        return None
    if not is_floating(result.dtype):
        raise InvalidCase(f"{op.name} may overflow {result.dtype}")
    if not finite and not is_exact(data):
        raise InvalidCase(f"{op.name} has no one answer for infinities beside rounded numbers")
    size = on_sizes(lambda each: magnitude(each.value) + each.margin)
    peak = on_sizes(lambda each: np.maximum(magnitude(each.value) + each.margin, 1))
    with np.errstate(invalid="ignore"):  # an infinite result has no error
        inherited = size - on_sizes(lambda each: magnitude(each.value))
    # The model rounds once too.
    return _tidied(inherited + rounding(result.dtype, roundings + 1, size, peak), result)


def reduction_error(terms: Sequence[Bounded], reduction: str, result: Array) -> Array | None:
    """The bound on a reduction across devices. Unlike an op's, its integers wrap (COLL-8)."""
    dtype, count = terms[0].value.dtype, len(terms)
    error = np.zeros(result.shape)
    if reduction in ("max", "min"):
        error = np.max([each.margin for each in terms], axis=0)
    elif is_floating(dtype):
        sizes = np.stack([magnitude(each.value) for each in terms])
        margins = np.stack([each.margin for each in terms])
        scale = _whole_scale([each.value for each in terms])
        combine = np.prod if reduction == "product" else np.sum
        floor = 1 if reduction == "product" else 0
        with np.errstate(all="ignore"):
            whole = combine(np.maximum(sizes * scale, floor), axis=0)
            if count == 1:  # even so, a subnormal may be flushed
                flushed = np.where(sizes[0] < float(ml_dtypes.finfo(dtype).tiny), sizes[0], 0)
                error = margins[0] + flushed
            elif not (is_exact(terms) and (whole <= exact_limit(dtype)).all()):
                size = combine(sizes + margins, axis=0)
                peak = combine(np.maximum(sizes + margins, floor), axis=0)
                error = size - combine(sizes, axis=0) + rounding(dtype, count, size, peak)
    if reduction == "mean":
        error = error / count
        if count.bit_count() > 1:  # dividing may become multiplying by the reciprocal
            error = error + ulps(result, 2)
    return _tidied(error, result)
