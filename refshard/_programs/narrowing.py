"""JAX's dtypes, for results that NumPy widened though nothing asked for that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from refshard._core.dtypes import kind_of
from refshard._core.machine import keeps_64_bits
from refshard._per_device.weak import is_weak

_NARROWER = {
    np.dtype(np.float64): np.float32,
    np.dtype(np.int64): np.int32,
    np.dtype(np.uint64): np.uint32,
    np.dtype(np.complex128): np.complex64,
}


def _has_64_bits(given: Any) -> bool:
    """Whether an argument is an array or a dtype of 64 bits. A scalar has no width."""
    if isinstance(given, np.generic) or is_weak(given):
        return False
    if isinstance(given, list | tuple):
        return any(map(_has_64_bits, given))
    if isinstance(given, type):
        return any(given is wide.type for wide in _NARROWER)
    if isinstance(given, str):
        return any(given in (wide.name, wide.str, wide.str[1:]) for wide in _NARROWER)
    dtype = getattr(given, "dtype", given)
    return isinstance(dtype, np.dtype) and dtype in _NARROWER


def is_narrow_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the results of a call with these arguments are to be `narrowed`."""
    return not (keeps_64_bits() or _has_64_bits([*args, *kwargs.values()]))


def narrowed(result: Any) -> Any:
    narrow = _NARROWER.get(result.dtype)
    return result if narrow is None else result.astype(narrow)


def _is_weak(given: Any) -> bool:
    return is_weak(given) or getattr(given, "_weak_type", False)


def is_weak_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether only Python numbers went in, so that the result widens no other array either."""
    return not kwargs and all(map(_is_weak, args))


def _is_dtype(given: Any) -> bool:
    if isinstance(given, str):
        with suppress(TypeError, ValueError, SyntaxError):
            return kind_of(np.dtype(given)) in "fc"
    return isinstance(given, type | np.dtype)


def _inexact_dtypes(given: Iterable[Any]) -> Iterator[np.dtype[Any] | None]:
    """Those of the arguments that are not weak; None for an argument that is itself a dtype."""
    for each in given:
        if isinstance(dtype := getattr(each, "dtype", None), np.dtype):
            if kind_of(dtype) in "fc" and not _is_weak(each):
                yield dtype
        elif isinstance(each, list | tuple):
            yield from _inexact_dtypes(each)
        elif _is_dtype(each):
            yield None


def in_jax_dtype(result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """NumPy's result as JAX promotes: to 32 bits, and no integer or weak number widens a float."""
    if result.dtype in _NARROWER and is_narrow_call(args, kwargs):
        result = narrowed(result)
    if kind_of(result.dtype) != "f":
        return result
    given = set(_inexact_dtypes([*args, *kwargs.values()]))
    only = given.pop() if len(given) == 1 else None
    if only is None or only.itemsize >= result.itemsize:
        return result
    return result.astype(only)
