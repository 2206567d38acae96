"""Functions of ``jax.lax`` that are no op of the table, and that NumPy has by another name."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refshard._core.dtypes import shape_of
from refshard._ops.op import require
from refshard._programs.control import own_copy
from refshard._programs.door import dimension_of, dtype_of
from refshard._programs.lax_indexing import broadcast_in_dim
from refshard._programs.lax_math import Ints, binary, rounding, unary
from refshard._programs.numpy_functions import as_in_jax
from refshard._programs.results import sharded_result


class Precision(enum.Enum):
    """How exactly JAX's compiler is to multiply. It changes nothing here."""

    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2


sin, cos, tanh = rounding("sin", np.sin), rounding("cos", np.cos), rounding("tanh", np.tanh)
log1p, expm1 = rounding("log1p", np.log1p), rounding("expm1", np.expm1)
sqrt, square = rounding("sqrt", np.sqrt), unary("square", np.square)
floor, ceil = unary("floor", np.floor), unary("ceil", np.ceil)
is_finite, bitwise_not = unary("is_finite", np.isfinite), unary("bitwise_not", np.invert)
gt, ge = binary("gt", np.greater), binary("ge", np.greater_equal)
le, ne = binary("le", np.less_equal), binary("ne", np.not_equal)
pow, rem = binary("pow", np.power), binary("rem", np.fmod)
bitwise_and = binary("bitwise_and", np.bitwise_and)
bitwise_or = binary("bitwise_or", np.bitwise_or)
sign, tan = unary("sign", np.sign), rounding("tan", np.tan)
shift_left = binary("shift_left", np.left_shift)
bitwise_xor = binary("bitwise_xor", np.bitwise_xor)

_full, _split, _power = map(as_in_jax, (np.full, np.split, np.power))


def _in_doubles(function: Callable[[Any], Any], x: Any) -> Any:
    """An elementwise function that NumPy lacks, rounded once."""

    def compute(x: Any) -> Any:
        with np.errstate(over="ignore"):
            value = np.asarray(function(np.asarray(x, np.float64)))
        return sharded_result("elementwise", [x], {}, value, None)

    return as_in_jax(compute)(x)


def erf(x: Any) -> Any:
    """The error function."""
    return _in_doubles(np.vectorize(math.erf, otypes=[float]), x)


def logistic(x: Any, *, accuracy: Any = None) -> Any:
    """``1 / (1 + exp(-x))``."""
    return _in_doubles(lambda x: 1 / (1 + np.exp(-x)), x)


def integer_pow(x: Any, y: int) -> Any:
    """``x`` to a fixed power."""
    return _power(x, y)


def split(operand: Any, sizes: Ints, axis: int = 0) -> Any:
    """Consecutive parts of these sizes, which add up to the dimension's extent."""
    extent = shape_of(operand)[dimension_of(axis, len(shape_of(operand)))]
    require(sum(sizes) == extent and min(sizes) >= 0, f"the sizes must add up to {extent}")
    return _split(operand, np.cumsum(sizes)[:-1].tolist(), axis)


def clamp(min: Any, x: Any, max: Any) -> Any:
    """``x``, raised to ``min`` and then lowered to ``max``."""
    return np.minimum(np.maximum(x, min), max)


def full(
    shape: Ints, fill_value: Any, dtype: DTypeLike | None = None, *, sharding: Any = None
) -> Any:
    """An array that is ``fill_value`` everywhere."""
    return _full(shape, fill_value, dtype, out_sharding=sharding)


def full_like(
    x: Any,
    fill_value: Any,
    dtype: DTypeLike | None = None,
    shape: Ints | None = None,
    sharding: Any = None,
) -> Any:
    """`full`, by default with the dtype, the shape and the sharding of ``x``."""
    if shape is None and sharding is None:
        return np.full_like(x, fill_value, dtype)
    extents = shape_of(x) if shape is None else shape
    return full(extents, fill_value, dtype_of(x) if dtype is None else dtype, sharding=sharding)


def broadcast(operand: Any, sizes: Ints, *, out_sharding: Any = None) -> Any:
    """The operand repeated along new leading dimensions of these sizes."""
    shape = (*sizes, *shape_of(operand))
    own = range(len(sizes), len(shape))
    return broadcast_in_dim(operand, shape, tuple(own), out_sharding=out_sharding)


def expand_dims(array: Any, dimensions: Ints) -> Any:
    """The array with a dimension of extent 1 at each of these places of the result."""
    return np.expand_dims(array, tuple(dimensions))


def squeeze(array: Any, dimensions: Ints) -> Any:
    """The array without these dimensions, each of extent 1."""
    return np.squeeze(array, tuple(dimensions))


def stop_gradient(x: Any) -> Any:
    """The same values, since the model takes no gradients."""
    return own_copy(x)


def optimization_barrier(operand: Any, /) -> Any:
    """The same values, since the model compiles nothing."""
    return own_copy(operand)
