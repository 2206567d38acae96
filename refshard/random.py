"""The commonest names of ``jax.random``. A key gives the numbers that it gives in JAX.

``out_sharding`` places a result, and changes no number.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refshard._core.dtypes import Array, as_array, as_dtype, kind_of
from refshard._core.errors import ShardingError, wrong_type
from refshard._core.limits import Shape, as_integers, as_shape
from refshard._core.machine import check_random_bits, keeps_64_bits
from refshard._programs.numpy_functions import as_in_jax
from refshard._programs.threefry import enciphered, word_pairs

__all__ = [
    "PRNGKey",
    "bernoulli",
    "bits",
    "fold_in",
    "key",
    "key_data",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
    "wrap_key_data",
]

_KEY = np.dtype([("high", np.uint32), ("low", np.uint32)])
_Shape = int | Sequence[int]


def _made(value: Any, key: Any, out_sharding: Any = None) -> Any:
    """``value`` as a result of ``key``, which says on which mesh it lies."""
    return as_in_jax(lambda *_: value)(key, value.dtype, out_sharding=out_sharding)


def _words(keys: Any) -> Array:
    """Keys of either form, as uint32 with a last dimension of 2."""
    data = as_array(keys)
    if data.dtype == _KEY:
        return np.stack([data["high"], data["low"]], -1)
    if data.dtype != np.uint32 or data.shape[-1:] != (2,):
        raise wrong_type("key", "a key, as from random.key", keys)
    return data


def _one(key: Any) -> Array:
    check_random_bits()
    if (words := _words(key)).ndim > 1:
        raise ShardingError(
            "USE-1", f"one key is needed, but got {list(words.shape[:-1])}; index or map over them"
        )
    return words


def _typed(words: Array) -> Array:
    return np.array(words, order="C").view(_KEY)[..., 0]


def _keys_like(key: Any, words: Array) -> Any:
    return _made(_typed(words) if as_array(key).dtype == _KEY else words, key)


def _shape(shape: _Shape) -> Shape:
    return as_shape(shape if np.ndim(shape) else [shape])  # type: ignore[arg-type, list-item]


def _dtype(dtype: DTypeLike | None, kinds: str) -> np.dtype[Any]:
    """By default, the first of ``kinds`` in 32 bits."""
    if dtype is None or dtype is int or dtype is float:
        default = np.dtype(dtype or f"{kinds[0]}8").kind
        dtype = np.dtype(f"{default}{8 if keeps_64_bits() else 4}")
    if kind_of(checked := as_dtype(dtype)) not in kinds:
        names = {"f": "a float", "u": "an unsigned integer", "iu": "an integer"}
        raise wrong_type("dtype", f"{names[kinds]} type", dtype)
    return checked


def PRNGKey(seed: Any) -> Any:
    """A key in the older form, two uint32."""
    (number,) = as_integers([seed], "the seed")
    high = number >> 32 if keeps_64_bits() else 0
    return _made(np.array([high % 2**32, number % 2**32], np.uint32), seed)


def key(seed: Any) -> Any:
    """A key: an array of rank 0, whose dtype is a record of two uint32."""
    return wrap_key_data(PRNGKey(seed))


def key_data(keys: Any) -> Any:
    """Keys in the older form."""
    return as_in_jax(np.stack)([keys["high"], keys["low"]], -1) if keys.dtype == _KEY else keys


def wrap_key_data(key_bits_array: Any) -> Any:
    """The inverse of `key_data`."""
    return _made(_typed(_words(key_bits_array)), key_bits_array)


def split(key: Any, num: _Shape = 2) -> Any:
    """New keys, in an array of shape ``num``."""
    return _keys_like(key, word_pairs(_one(key), _shape(num)))


def fold_in(key: Any, data: Any) -> Any:
    """A new key for each integer."""
    high, low = np.array([[0], [as_integers([data], "data")[0] % 2**32]], np.uint32)
    return _keys_like(key, np.concatenate(enciphered(_one(key), high, low)))


def _bits(words: Array, shape: Shape, size: int) -> Array:
    """Unsigned integers of ``size`` bytes, flat so that NumPy takes none for a scalar."""
    high, low = word_pairs(words, shape).reshape(-1, 2).T
    drawn: Array = high.astype(np.uint64) << 32 | low if size == 8 else high ^ low
    return drawn.astype(f"u{size}", copy=False)


def bits(
    key: Any, shape: _Shape = (), dtype: DTypeLike | None = None, *, out_sharding: Any = None
) -> Any:
    """Unsigned integers, with every bit random."""
    drawn = _bits(_one(key), _shape(shape), _dtype(dtype, "u").itemsize)
    return _made(drawn.reshape(_shape(shape)), key, out_sharding)


def _uniform(key: Any, shape: Shape, dtype: np.dtype[Any], low: Any, high: Any) -> Array:
    """Random bits as the fraction of a number from 1 to 2, which is then moved into the range."""
    one, two = np.array([1, 2], dtype).view(f"u{dtype.itemsize}")
    fraction = int(two - one).bit_length() - 1
    size = 1 if fraction < 8 else dtype.itemsize
    drawn = _bits(_one(key), shape, size).astype(one.dtype, copy=False)
    unit = (drawn >> 8 * size - fraction | one).view(dtype).reshape(shape) - dtype.type(1)
    low, high = as_array(low).astype(dtype), as_array(high).astype(dtype)
    return np.asarray(np.maximum(low, unit * (high - low) + low))


def uniform(
    key: Any,
    shape: _Shape = (),
    dtype: DTypeLike | None = None,
    minval: Any = 0.0,
    maxval: Any = 1.0,
    *,
    out_sharding: Any = None,
) -> Any:
    """Floats from ``minval`` up to ``maxval``."""
    return _made(
        _uniform(key, _shape(shape), _dtype(dtype, "f"), minval, maxval), key, out_sharding
    )


@functools.cache
def _quantiles() -> tuple[Array, Array]:
    """Points z, and sqrt(-log(1 - erf(z / sqrt 2) ** 2)) at each: nearly a straight line."""
    points = np.linspace(0, 8.5, 2**13)
    tails = np.array([math.erfc(z / math.sqrt(2)) for z in points])
    return np.sqrt(np.abs(np.log(tails * (2 - tails)))), points


def normal(
    key: Any, shape: _Shape = (), dtype: DTypeLike | None = None, *, out_sharding: Any = None
) -> Any:
    """Standard normal floats. Both JAX and the model approximate, so the last digits differ."""
    kind = _dtype(dtype, "f")
    above_minus_one = (np.array([-1], kind).view(f"u{kind.itemsize}") - 1).view(kind)[0]
    signed = _uniform(key, _shape(shape), kind, above_minus_one, 1).astype(np.float64)
    sizes = np.interp(np.sqrt(-np.log1p(-signed * signed)), *_quantiles())
    return _made(np.copysign(sizes, signed).astype(kind), key, out_sharding)


def bernoulli(
    key: Any, p: Any = 0.5, shape: _Shape | None = None, *, out_sharding: Any = None
) -> Any:
    """True with probability ``p``."""
    kind = _dtype(p.dtype if np.ndim(p) and p.itemsize < 8 else None, "f")
    drawn = _uniform(key, np.shape(p) if shape is None else _shape(shape), kind, 0, 1)
    return _made(drawn < as_array(p).astype(kind), key, out_sharding)


def randint(
    key: Any,
    shape: _Shape,
    minval: Any,
    maxval: Any,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Any:
    """Integers from ``minval`` up to ``maxval``: twice as many bits, modulo the span."""
    kind, extents = _dtype(dtype, "iu"), _shape(shape)
    size, limits = max(kind.itemsize, 4), np.iinfo(kind)
    low, high = (np.broadcast_to(as_array(x), extents).ravel() for x in (minval, maxval))
    if (low < limits.min).any() or (high - 1 > limits.max).any():
        raise ShardingError("USE-1", f"minval and maxval - 1 must fit {kind}")
    upper, lower = (_bits(words, extents, size) for words in word_pairs(_one(key), [2]))
    span = np.where(high > low, high.astype(upper.dtype) - low.astype(upper.dtype), 1)
    with np.errstate(divide="ignore"):  # a span of the whole type wraps to 0
        weight = (2 ** (4 * size) % span) ** 2 % span
        offset = np.where(span, (upper % span * weight + lower % span) % span, lower)
    return _made(
        (low.astype(upper.dtype) + offset).astype(kind).reshape(extents), key, out_sharding
    )


def permutation(key: Any, x: Any, axis: int = 0, *, out_sharding: Any = None) -> Any:
    """``x`` shuffled along an axis; or, for an integer, ``arange(x)`` shuffled."""
    data = as_array(x) if np.ndim(x) else np.arange(x, dtype=_dtype(None, "iu"))
    words, order = _one(key), np.arange(data.shape[axis])
    # Sorting by random words often enough that two elements hardly ever tie in every round.
    for _ in range(math.ceil(3 * math.log(max(len(order), 1), 2**32 - 1))):
        words, own = word_pairs(words, [2])
        order = order[np.argsort(_bits(own, order.shape, 4), kind="stable")]
    return _made(data.take(order, axis), key, out_sharding)
