"""Input values. They are functions of a case's id, and the same in every release."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from refshard._internals import Array, kind_of
from refshard_backends._protocol.timing import scrambled

Fill = str | tuple[Any, ...]  # a name in `FILLS`, or the values in row-major order

MOST_ELEMENTS = 2**28  # in an input or a result

# Short names, as in HLO. Ids use them.
DTYPES = {
    "bool": "bool",
    **{f"s{bits}": f"int{bits}" for bits in (4, 8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (4, 8, 16, 32, 64)},
    "f8e4m3fn": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"c{bits}": f"complex{bits}" for bits in (64, 128)},
}


def exact_limit(dtype: np.dtype[Any]) -> int:
    """The dtype holds every integer from 0 up to this one."""
    kind = kind_of(dtype)
    if kind == "b":
        return 1
    if kind in "iu":
        return int(ml_dtypes.iinfo(dtype).max)
    return 1 << (int(ml_dtypes.finfo(dtype).nmant) + 1)


def _cast(numbers: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "c":
        return (numbers - 1j * numbers[::-1]).astype(dtype)
    return numbers.astype(dtype)


def _position(count: int, dtype: np.dtype[Any], number: int) -> Array:
    """1, 2, 3, ..., from 101 for the second input, and so on; scrambled if they do not fit."""
    first, limit = 100 * number + 1, exact_limit(dtype)
    if first + count - 1 <= limit:
        return _cast(np.arange(first, first + count), dtype)
    return _cast(scrambled(count, number) % (limit + 1), dtype)


def _small(count: int, dtype: np.dtype[Any], number: int) -> Array:
    """From -3 to 4 (0 to 4 unsigned), with repeats: sums and products of them stay exact."""
    low, high = {"b": (0, 1), "u": (0, 4)}.get(kind_of(dtype), (-3, 4))
    return _cast(scrambled(count, number) % (high - low + 1) + low, dtype)


def _shuffled(count: int, dtype: np.dtype[Any], number: int) -> Array:
    """The `position` values in no order, for sorts and maxima."""
    return _position(count, dtype, number)[np.argsort(scrambled(count, number), kind="stable")]


def _edge(count: int, dtype: np.dtype[Any], number: int) -> Array:
    """The `position` values, with every other one a value that a careless move would change."""
    values, kind = _position(count, dtype, number), kind_of(dtype)
    if kind == "b":
        return values
    if kind in "iu":
        bounds = ml_dtypes.iinfo(dtype)
        special: list[float] = [bounds.max, bounds.min, bounds.max - 1]
    else:
        info = ml_dtypes.finfo(dtype)
        subnormal, above_one = float(info.smallest_subnormal), 1 + float(info.eps)
        special = [-0.0, subnormal, math.inf, math.nan, above_one, -math.inf, float(info.max)]
    values[::2] = np.resize(np.array(special, dtype), len(values[::2]))
    return values


def _one_in(share: int, count: int, salt: int) -> Array:
    """The places of one element in ``share``, and of at least one, in no pattern."""
    return np.argsort(scrambled(count, salt), kind="stable")[: max(1, count // share)]


def _positive(count: int, dtype: np.dtype[Any], number: int) -> Array:
    """From 1 to 3, so that a stray zero shows in a minimum or a product."""
    return _cast(scrambled(count, number + 16) % 3 + 1, dtype)


def _negative(count: int, dtype: np.dtype[Any], number: int) -> Array:
    """From -7 to -1, so that a stray zero shows in a maximum. Unsigned integers wrap."""
    return _cast(-1 - scrambled(count, number + 24) % 7, dtype)


def _ties(count: int, dtype: np.dtype[Any], number: int) -> Array:
    """Only 1 and 2; or, of booleans, both."""
    return _cast(scrambled(count, number + 32) % 2 + int(kind_of(dtype) != "b"), dtype)


def _fraction(count: int, dtype: np.dtype[Any], number: int) -> Array:
    """Between -4 and 4, with every bit of the significand in use. Other dtypes get `small`."""
    if kind_of(dtype) not in "fc":
        return _small(count, dtype, number)
    return _cast((scrambled(count, number + 40) % 2000 - 999.5) / 251, dtype)


def _strewn(special: tuple[float, ...], count: int, dtype: np.dtype[Any], number: int) -> Array:
    """The `small` values less their zeros, with one in six special if the dtype is real."""
    values = _small(count, dtype, number + 48)
    values[values == 0] = 1
    if kind_of(dtype) == "f":
        places = _one_in(6, count, number + 56)
        values[places] = np.resize(np.array(special, dtype), len(places))
    return values


def _extreme(end: int, count: int, dtype: np.dtype[Any], number: int) -> Array:
    """The dtype's least (``end`` 0) or greatest value, but for one in eight, which is ordinary."""
    kind = kind_of(dtype)
    ends = (0, 1) if kind == "b" else (-math.inf, math.inf)
    if kind in "iu":
        ends = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
    values, places = np.array([ends[end]], dtype).repeat(count), _one_in(8, count, number + 64)
    values[places] = not end if kind == "b" else _positive(count, dtype, number)[places]
    return values


def _wide(count: int, dtype: np.dtype[Any], number: int) -> Array:
    """Integers with every bit in use. Half differ only in their last bits."""
    if kind_of(dtype) not in "iu":
        return _position(count, dtype, number)
    high, middle, low = (scrambled(count, number + salt).astype(np.uint64) for salt in (72, 80, 88))
    bits = high << np.uint64(33) | middle << np.uint64(2) | low & np.uint64(3)
    bits = np.where(low & np.uint64(4), bits, np.uint64(0x7567_7567_7567_7570) + (low >> 3 & 7))
    return np.asarray(bits.astype(dtype))


def _spike(count: int, dtype: np.dtype[Any], number: int) -> Array:
    """Ones, and an integer that needs its top and bottom bits but leaves sums room to grow."""
    values = np.ones(count, dtype)
    values[_one_in(count + 1, count, number + 96)] = exact_limit(dtype) // 16 + 2
    return values


FILLS: dict[str, Callable[[int, np.dtype[Any], int], Array]] = {
    "position": _position,
    "small": _small,
    "shuffled": _shuffled,
    "edge": _edge,
    "positive": _positive,
    "negative": _negative,
    "ties": _ties,
    "fraction": _fraction,
    "nans": partial(_strewn, (math.nan,)),
    "infinities": partial(_strewn, (math.inf, -math.inf)),
    "lowest": partial(_extreme, 0),
    "highest": partial(_extreme, 1),
    "wide": _wide,
    "spike": _spike,
}


def make_values(dtype: str, shape: tuple[int, ...], fill: Fill, number: int) -> Array:
    """Input ``number`` of a case: a named fill, or literal values in row-major order."""
    if isinstance(fill, tuple):
        return np.array(fill, dtype).reshape(shape)
    return FILLS[fill](math.prod(shape), np.dtype(dtype), number).reshape(shape)
