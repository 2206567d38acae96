"""The commonest names of ``jax.nn``, as formulas over `refshard.numpy`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refshard._programs.lax_numpy import erf, logistic
from refshard._programs.numpy_functions import as_in_jax

__all__ = [
    "gelu",
    "leaky_relu",
    "log_softmax",
    "logsumexp",
    "one_hot",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]

_array, _exp, _log, _tanh = map(as_in_jax, (np.asarray, np.exp, np.log, np.tanh))
_maximum, _logaddexp, _where = map(as_in_jax, (np.maximum, np.logaddexp, np.where))


def relu(x: Any) -> Any:
    """``max(x, 0)``."""
    return _maximum(x, 0)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    """``x``, times the slope where it is negative."""
    return _where(x >= 0, x, negative_slope * _array(x))


def sigmoid(x: Any) -> Any:
    """``1 / (1 + exp(-x))``."""
    return logistic(x)


def tanh(x: Any, /) -> Any:
    """The hyperbolic tangent."""
    return _tanh(x)


def silu(x: Any) -> Any:
    """``x * sigmoid(x)``."""
    return x * sigmoid(x)


def softplus(x: Any) -> Any:
    """``log(1 + exp(x))``."""
    return _logaddexp(x, 0)


def gelu(x: Any, approximate: bool = True) -> Any:
    """``x`` times the normal distribution function at x, by default approximated with `tanh`."""
    x = _array(x)
    if approximate:
        return x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + erf(x / math.sqrt(2))) / 2


def logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """``log(sum(exp(a)))``, without overflow."""
    top = _array(a).max(axis, keepdims=True)
    top = _where(np.isfinite(top), top, 0)
    with np.errstate(divide="ignore"):
        total = _log(_exp(a - top).sum(axis, keepdims=True)) + top
    return total if keepdims else total.squeeze(axis)


def log_softmax(x: Any, axis: Any = -1) -> Any:
    """The logarithm of `softmax`."""
    shifted = x - _array(x).max(axis, keepdims=True)
    return shifted - logsumexp(shifted, axis, keepdims=True)


def softmax(x: Any, axis: Any = -1) -> Any:
    """``exp(x)``, scaled to sum to 1 along the axis."""
    weights = _exp(x - _array(x).max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def one_hot(x: Any, num_classes: int, *, dtype: DTypeLike | None = None, axis: int = -1) -> Any:
    """1 at place x of a new dimension, and 0 elsewhere; all 0 for an x out of range."""
    matches = np.moveaxis(_array(x)[..., None] == np.arange(num_classes), -1, axis)
    return _array(matches, float if dtype is None else dtype)
