"""What the model needs to know of a dtype, ml_dtypes' included, without importing ml_dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from refshard._errors import wrong_type

Array = NDArray[Any]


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


def kind_of(dtype: np.dtype[Any]) -> str:
    """NumPy's kind letter (b, i, u, f, c, ...), also for ml_dtypes' types, which say V."""
    if dtype.type.__module__ != "ml_dtypes":
        return dtype.kind
    name = dtype.name
    return name[0] if name.startswith(("int", "uint")) else "c" if "complex" in name else "f"


def widened(array: Array) -> Array:
    """The same numbers in the widest NumPy type of their kind; other kinds as they are."""
    wide = {"i": np.int64, "u": np.uint64, "f": np.float64, "c": np.complex128}
    kind = kind_of(array.dtype)
    if kind not in wide or array.dtype.itemsize >= np.dtype(wide[kind]).itemsize:
        return array
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return array.astype(wide[kind])


def same_bits(a: Array, b: Array) -> NDArray[np.bool_]:
    """Where two arrays of one shape and dtype hold the same datum. Any NaN equals any NaN."""
    kind = kind_of(a.dtype)
    if a.dtype.names:
        fields = [same_bits(a[name], b[name]) for name in a.dtype.names]
        within = [each.all(axis=tuple(range(a.ndim, each.ndim))) for each in fields]
        return np.asarray(np.all(within, axis=0))
    a, b = widened(a), widened(b)
    if kind == "c":
        return np.asarray(same_bits(a.real, b.real) & same_bits(a.imag, b.imag))
    equal = np.equal(a, b) if kind != "V" else a == b
    if kind == "f":
        equal = equal & (np.signbit(a) == np.signbit(b))
    return np.asarray(equal | ((a != a) & (b != b)))
