"""Fourier transforms over the last dimensions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from refshard._core.dtypes import Array, widened
from refshard._core.limits import Shape
from refshard._ops.op import DType, Op, require

_COMPLEX_OF = {"float32": "complex64", "float64": "complex128"}
_REAL_OF = {whole: part for part, whole in _COMPLEX_OF.items()}
_SAME = {name: name for name in _REAL_OF}


def _fft_shape(x: Shape, *, fft_rank: int) -> Shape:
    require(1 <= fft_rank <= min(len(x), 3), f"fft_rank must be 1 to 3 dimensions of {x}")
    require(all(x[-fft_rank:]), f"{x} is empty along a dimension that is transformed")
    return x


def _rfft_shape(x: Shape, *, fft_rank: int) -> Shape:
    return (*_fft_shape(x, fft_rank=fft_rank)[:-1], x[-1] // 2 + 1)


def _irfft_shape(x: Shape, *, fft_rank: int, odd: bool) -> Shape:
    *others, last = _fft_shape(x, fft_rank=fft_rank)
    require(odd or last > 1, "a spectrum of one element is that of an odd length")
    return (*others, 2 * (last - 1) + bool(odd))


def _transform(
    name: str,
    function: Callable[..., Array],
    shape: Callable[..., Shape],
    result_dtypes: dict[str, str],
) -> Op:
    def define(x: Array, **params: Any) -> Array:
        axes = range(-params["fft_rank"], 0)
        signal = shape(x.shape, **params) if name == "irfft" else x.shape
        return function(widened(x), [signal[axis] for axis in axes], axes)

    def dtypes(x: DType, **_: Any) -> list[DType]:
        require(x.name in result_dtypes, f"{name} takes {' or '.join(result_dtypes)}, not {x}")
        return [np.dtype(result_dtypes[x.name])]

    kinds = "f" if name == "rfft" else "c"
    return Op(name, define, shape, None, "SPECIAL-2", dtypes=dtypes, kinds=kinds)


OPS = (
    _transform("fft", np.fft.fftn, _fft_shape, _SAME),
    _transform("ifft", np.fft.ifftn, _fft_shape, _SAME),
    _transform("rfft", np.fft.rfftn, _rfft_shape, _COMPLEX_OF),
    _transform("irfft", np.fft.irfftn, _irfft_shape, _REAL_OF),
)
