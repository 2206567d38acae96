"""JAX's 32 bits, for results that NumPy widened though nothing asked for 64."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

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
