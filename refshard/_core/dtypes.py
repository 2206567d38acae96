"""What the model needs to know of a dtype, ml_dtypes' included, without importing ml_dtypes."""

from __future__ import annotations

import datetime
import itertools
import numbers
from array import array as PackedNumbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from refshard._core.errors import ArgumentTypeError, ShardingError, wrong_type

Array = NDArray[Any]

_CHUNK = 2**14  # elements: temporaries of this size stay in the cache
_WIDEST = {"i": np.int64, "u": np.uint64, "f": np.float64, "c": np.complex128}
_SCALARS = numbers.Number, str, bytes, datetime.date, datetime.timedelta, type(None)
_PLAIN_DATA = (np.ndarray, list, tuple, range, bytearray, memoryview, PackedNumbers, *_SCALARS)


def as_dtype(given: DTypeLike) -> np.dtype[Any]:
    """A dtype with a size. Codes that NumPy reads as bytes and compilers as bits are refused."""
    if isinstance(given, str) and given in ("f8", "f16", "i8", "u8"):
        raise wrong_type("dtype", "unambiguous (NumPy's 'f16' has 16 bytes; say 'float16')", given)
    try:
        dtype = np.dtype(given)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or given is None or not dtype.itemsize:
        raise wrong_type("dtype", "one such as np.float32 or ml_dtypes.bfloat16", given)
    return dtype


def _check_is_data(value: object) -> None:
    """NumPy would make an array of anything: of a mapping's keys, or of one opaque object."""
    kind = type(value)
    if isinstance(value, _PLAIN_DATA) or hasattr(kind, "__array__"):
        return
    if not hasattr(kind, "__array_interface__"):
        raise ArgumentTypeError(
            "USE-1",
            f"a {kind.__name__} is not an array; if it holds arrays, register its class with "
            "refshard.tree_util.register_pytree_node or register_dataclass, or pass a dict",
        )


def as_array(value: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """``np.asarray``, which may share memory with ``value``."""
    wanted = None if dtype is None else as_dtype(dtype)
    if type(value).__name__ == "MaskedArray":  # by name, as `np.ma` is slow to import
        raise wrong_type("data", "an array without a mask (call its `filled`)", value)
    _check_is_data(value)
    try:
        return np.asarray(value, wanted)
    except ShardingError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise wrong_type("data", f"an array ({error})", value) from None


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape of an array, or of what `as_array` makes one of. No sharded array is gathered."""
    return tuple(value.shape if hasattr(value, "shape") else as_array(value).shape)


def chunks(shape: Sequence[int], size: int = _CHUNK) -> Iterator[tuple[Any, ...]]:
    """Indices that cover an array in small pieces, which bounds the memory of work on it."""
    inner = 1
    for dim in reversed(range(len(shape))):
        if inner * shape[dim] > size:
            step = size // inner
            for *outer, at in itertools.product(
                *map(range, shape[:dim]), range(0, shape[dim], step)
            ):
                yield (*outer, slice(at, at + step))
            return
        inner *= shape[dim]
    yield (...,)


def kind_of(dtype: np.dtype[Any]) -> str:
    """NumPy's kind letter (b, i, u, f, c, ...), also for ml_dtypes' types, which say V."""
    if dtype.type.__module__ != "ml_dtypes":
        return dtype.kind
    name = dtype.type.__name__
    return name[0] if name.startswith(("int", "uint")) else "c" if "complex" in name else "f"


def widest(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The widest NumPy type of this kind of number; other kinds as they are."""
    wide = np.dtype(_WIDEST.get(kind_of(dtype), dtype))
    return wide if wide.itemsize > dtype.itemsize else dtype


def widened(array: Array) -> Array:
    """The same numbers in their `widest` type."""
    if (wide := widest(array.dtype)) is array.dtype:
        return array
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return array.astype(wide)


def _same_object(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return a is b or np.array_equal(a, b)
    return a is b or bool(a == b) or bool(a != a and b != b)


def _same_bytes(a: Array, b: Array) -> bool:
    if a.size < _CHUNK or a.itemsize not in (1, 2, 4, 8):
        return a.tobytes() == b.tobytes()
    word = f"u{a.itemsize}"  # slower to start, but it copies nothing
    return bool((a.view(word) == b.view(word)).all())


def all_same_bits(a: Array, b: Array) -> bool:
    """``same_bits(a, b).all()``, quickly and in little memory."""
    plain = not a.dtype.hasobject  # else the bytes are references
    return a is b or all(
        (plain and _same_bytes(a[at], b[at])) or same_bits(a[at], b[at]).all()
        for at in chunks(a.shape, 8 * _CHUNK)
    )


def same_bits(a: Array, b: Array) -> NDArray[np.bool_]:
    """Where two arrays of one shape and dtype hold the same datum. Any NaN equals any NaN."""
    kind = kind_of(a.dtype)
    if a.dtype.names:
        fields = [same_bits(a[name], b[name]) for name in a.dtype.names]
        within = [each.all(axis=tuple(range(a.ndim, each.ndim))) for each in fields]
        return np.asarray(np.all(within, axis=0))
    if kind == "O":
        return np.asarray(np.frompyfunc(_same_object, 2, 1)(a, b), bool)
    a, b = widened(a), widened(b)
    if kind == "c":
        return np.asarray(same_bits(a.real, b.real) & same_bits(a.imag, b.imag))
    equal = np.equal(a, b) if kind != "V" else a == b
    if kind == "f":
        equal = equal & (np.signbit(a) == np.signbit(b))
    return np.asarray(equal | ((a != a) & (b != b)))
