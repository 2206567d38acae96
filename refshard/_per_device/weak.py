"""Python numbers as per-device code receives them: arrays of rank 0 that widen no other array."""

from __future__ import annotations

from typing import Any

import numpy as np


def is_python_number(value: object) -> bool:
    return type(value) in (int, float, complex)


class WeakScalar(np.ndarray[Any, Any]):
    """Counts as its Python number in arithmetic, so ``0.1 * x`` keeps the dtype of x, as in JAX."""

    is_weak = False  # so an array that is derived from one, as by `astype`, is an ordinary one

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        operands = [_operand(each) for each in inputs]
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        result = getattr(ufunc, method)(*operands, **options)
        if options.get("dtype") or isinstance(result, tuple) or np.ndim(result):
            return result
        return weak(result) if all(map(is_python_number, operands)) else result  # as `1 - rate`


def weak(number: Any) -> WeakScalar:
    scalar = np.array(number).view(WeakScalar)
    scalar.is_weak = True
    return scalar


def is_weak(value: object) -> bool:
    return value.is_weak if isinstance(value, WeakScalar) else is_python_number(value)


def _plain(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, WeakScalar) else value


def _operand(value: Any) -> Any:
    return value.item() if isinstance(value, WeakScalar) and value.is_weak else _plain(value)
