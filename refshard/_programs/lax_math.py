"""``jax.lax``'s arithmetic, reductions, sorts and products, as calls of the table's ops.

``precision`` and ``accuracy`` change nothing: each result is rounded once.
"""

from __future__ import annotations

import enum
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refshard._core.dtypes import as_dtype, shape_of
from refshard._core.host_view import plain
from refshard._ops.op import require
from refshard._programs.door import call, dimension_of, dtype_of, lying_as
from refshard._programs.numpy_functions import as_in_jax

Ints = Sequence[int]
Door = Callable[..., Any]


def named(name: str, door: Door, ufunc: np.ufunc | None = None) -> Door:
    door.__name__ = door.__qualname__ = name
    source = f"NumPy's ``{ufunc.__name__}``" if ufunc else f"The op ``{name}``"
    door.__doc__ = f"{source}, under JAX's signature."
    return door


def _elementwise(name: str, ufunc: np.ufunc | None) -> Door:
    """The table's op, or the ``ufunc`` for a name that the table lacks."""
    return as_in_jax(ufunc) if ufunc else functools.partial(call, name)


def unary(name: str, ufunc: np.ufunc | None = None) -> Door:
    compute = _elementwise(name, ufunc)
    return named(name, lambda x: compute(x), ufunc)


def rounding(name: str, ufunc: np.ufunc | None = None) -> Door:
    compute = _elementwise(name, ufunc)
    return named(name, lambda x, *, accuracy=None: compute(x), ufunc)


def binary(name: str, ufunc: np.ufunc | None = None) -> Door:
    compute = _elementwise(name, ufunc)
    return named(name, lambda x, y: compute(x, y), ufunc)


def _reduction(name: str) -> Door:
    def door(operand: Any, axes: Ints, *, out_sharding: Any = None) -> Any:
        return call(name, operand, axes=axes, out_sharding=out_sharding)

    return named(name, door)


def _arg_reduction(name: str) -> Door:
    def door(operand: Any, axis: int, index_dtype: DTypeLike) -> Any:
        return convert_element_type(call(name, operand, axis=axis), index_dtype)

    return named(name, door)


def _cumulative(name: str) -> Door:
    def door(operand: Any, axis: int = 0, reverse: bool = False) -> Any:
        return call(name, operand, axis=axis, reverse=reverse)

    return named(name, door)


neg, abs = map(unary, ("neg", "abs"))
exp, log, rsqrt = map(rounding, ("exp", "log", "rsqrt"))
add, sub = map(binary, ("add", "sub"))
max, min, lt, eq = map(binary, ("max", "min", "lt", "eq"))
reduce_sum, reduce_prod = map(_reduction, ("reduce_sum", "reduce_prod"))
reduce_max, reduce_min = map(_reduction, ("reduce_max", "reduce_min"))
reduce_and, reduce_or = map(_reduction, ("reduce_and", "reduce_or"))
argmax, argmin = map(_arg_reduction, ("argmax", "argmin"))
cumsum, cumprod, cummax, cummin = map(_cumulative, ("cumsum", "cumprod", "cummax", "cummin"))


def mul(x: Any, y: Any, *, out_dtype: DTypeLike | None = None) -> Any:
    """The elementwise product, of the operands in ``out_dtype`` if that is given."""
    return call("mul", *in_dtype(out_dtype, x, y))


def div(x: Any, y: Any) -> Any:
    """The elementwise quotient. That of integers is rounded towards zero."""
    if dtype_of(x).kind in "iu" and dtype_of(y).kind in "iu":
        return sub(x, np.fmod(x, y)) // y
    return call("div", x, y)


def select(pred: Any, on_true: Any, on_false: Any) -> Any:
    """``on_true`` where ``pred`` holds, and elsewhere ``on_false``."""
    return call("select", pred, on_true, on_false)


def convert_element_type(operand: Any, new_dtype: DTypeLike) -> Any:
    """The same numbers in another dtype."""
    return call("convert_element_type", operand, new_dtype=as_dtype(new_dtype))


def bitcast_convert_type(operand: Any, new_dtype: DTypeLike) -> Any:
    """The same bits in another dtype."""
    dtypes = {"old_dtype": dtype_of(operand), "new_dtype": as_dtype(new_dtype)}
    return call("bitcast_convert_type", operand, **dtypes)


_COMPUTATIONS = {
    "add": (add, np.add, operator.add),
    "mul": (mul, np.multiply, operator.mul),
    "max": (max, np.maximum),
    "min": (min, np.minimum),
}


def computation_name(computation: Any) -> str:
    """The op that a function is. The model cannot look into any other function."""
    plain_function = inspect.unwrap(computation)  # as `refshard.numpy` wraps NumPy's
    names = [name for name, functions in _COMPUTATIONS.items() if plain_function in functions]
    require(names, f"the computation must be lax.add, mul, max or min, but is {computation!r}")
    return names[0]


def reduce(
    operands: Any, init_values: Any, computation: Door, dimensions: Ints, out_sharding: Any = None
) -> Any:
    """One array reduced by `add`, `mul`, `max` or `min`, and combined with ``init_values``."""
    name = computation_name(computation)
    op = {"add": "reduce_sum", "mul": "reduce_prod"}.get(name, f"reduce_{name}")
    reduced = call(op, operands, axes=dimensions)
    return call(name, reduced, init_values, out_sharding=out_sharding)


# Sorts


def sort(operand: Any, dimension: int = -1, is_stable: bool = True, num_keys: int = 1) -> Any:
    """An array in order; or several, in the order of the first ``num_keys``. It is stable."""
    if not isinstance(operand, tuple | list):
        dimension = dimension_of(dimension, len(shape_of(operand)))
        return call("sort", operand, dimension=dimension, output="values")
    require(operand, "sort needs an operand")
    if (len(operand), num_keys) == (1, 1):
        return (sort(operand[0], dimension),)
    dimension = dimension_of(dimension, len(shape_of(operand[0])))
    if (len(operand), num_keys) == (2, 1):
        return call("sort_key_val", *operand, dimension=dimension)
    return call("variadic_sort", *operand, dimension=dimension, num_keys=num_keys)


def sort_key_val(keys: Any, values: Any, dimension: int = -1, is_stable: bool = True) -> Any:
    """The keys in order, and the values in the same order."""
    return sort((keys, values), dimension)


def top_k(operand: Any, k: int, *, axis: int = -1) -> tuple[Any, Any]:
    """The ``k`` greatest values along ``axis``, and their indices."""
    order = list(range(len(shape_of(operand))))
    axis = dimension_of(axis, len(order))
    order[axis], order[-1] = order[-1], order[axis]
    last = call("transpose", operand, permutation=order)
    found = (call("top_k", last, k=k, output=each) for each in ("values", "indices"))
    values, indices = (call("transpose", each, permutation=order) for each in found)
    return values, indices


# Products


def in_dtype(dtype: DTypeLike | None, *operands: Any) -> list[Any]:
    """The operands of a product, in the dtype that is asked of its result, if any."""
    return [x if dtype is None else convert_element_type(x, dtype) for x in operands]


def dot_general(
    lhs: Any,
    rhs: Any,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Any:
    """A product over ((contracting of ``lhs``, of ``rhs``), (batch of ``lhs``, of ``rhs``))."""
    pair = in_dtype(preferred_element_type, lhs, rhs)
    return call(
        "dot_general", *pair, dimension_numbers=dimension_numbers, out_sharding=out_sharding
    )


def dot(
    lhs: Any,
    rhs: Any,
    *,
    dimension_numbers: Any = None,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Any:
    """`dot_general`, by default of the last dimension of ``lhs`` and the first of ``rhs``."""
    numbers = dimension_numbers or (((len(shape_of(lhs)) - 1,), (0,)), ((), ()))
    return dot_general(lhs, rhs, numbers, None, preferred_element_type, out_sharding=out_sharding)


def ragged_dot(
    lhs: Any,
    rhs: Any,
    group_sizes: Any,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Any = None,
    out_sharding: Any = None,
) -> Any:
    """Each group of rows of ``lhs``, times its own matrix of ``rhs``."""
    require(group_offset is None, "ragged_dot takes no group_offset; slice rhs instead")
    pair = in_dtype(preferred_element_type, lhs, rhs)
    return call("ragged_dot", *pair, group_sizes, out_sharding=out_sharding)


# Transforms and factors


class FftType(enum.IntEnum):
    """Which transform `fft` computes."""

    FFT = 0
    IFFT = 1
    RFFT = 2
    IRFFT = 3


def fft(x: Any, fft_type: FftType | str, fft_lengths: Ints) -> Any:
    """A Fourier transform of the last dimensions, whose signal has the extents ``fft_lengths``."""
    name = (fft_type.name if isinstance(fft_type, FftType) else str(fft_type)).upper()
    require(name in FftType.__members__ and fft_lengths, "fft needs an FftType, and some lengths")
    odd = {"odd": fft_lengths[-1] % 2} if name == "IRFFT" else {}
    result = call(name.lower(), x, fft_rank=len(fft_lengths), **odd)
    signal = shape_of(result if odd else x)[-len(fft_lengths) :]
    require(signal == tuple(fft_lengths), f"fft_lengths must be {signal}, not {fft_lengths}")
    return result


def cholesky(x: Any, *, symmetrize_input: bool = True) -> Any:
    """The lower factor of each matrix. Unless it is symmetrized, its lower triangle is read."""
    if not symmetrize_input:
        x = lying_as(x, np.tril(plain(x)) + np.tril(plain(x), -1).mT.conj())
    return call("cholesky", x)


def triangular_solve(
    a: Any,
    b: Any,
    *,
    left_side: bool = False,
    lower: bool = False,
    transpose_a: bool = False,
    conjugate_a: bool = False,
    unit_diagonal: bool = False,
) -> Any:
    """The x of ``a @ x = b`` if ``left_side``, and else of ``x @ a = b``."""
    return call(
        "triangular_solve",
        np.conj(a) if conjugate_a else a,
        b,
        left_side=left_side,
        lower=lower,
        transpose_a=transpose_a,
        unit_diagonal=unit_diagonal,
    )
