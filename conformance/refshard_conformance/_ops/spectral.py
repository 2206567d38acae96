"""Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from random import Random

import numpy as np

from refshard._internals import Array, Op
from refshard_conformance._ops import bounds, draw
from refshard_conformance._ops.bounds import Bounded, Params
from refshard_conformance._ops.description import DType, OpDescription, Role, Shape, Use, named


def _generate(rng: Random, shape: Shape, dtype: DType) -> Use | None:
    fft_rank = min(draw.seldom(rng, 1, 2, 2, 3), len(shape))
    return None if dtype.itemsize < 4 or 0 in shape else Use({"fft_rank": fft_rank})


def _generate_irfft(rng: Random, shape: Shape, dtype: DType) -> Use | None:
    use = _generate(rng, shape, dtype)
    return use and Use({**use.params, "odd": shape[-1] == 1 or rng.random() < 0.4})


def _bound(op: Op, operands: Sequence[Bounded], params: Params, result: Array) -> Array | None:
    """Each result sums every element of a signal, times a root of unity that is itself rounded."""
    (x,) = operands
    axes = tuple(range(-params["fft_rank"], 0))
    signal = result if op.name == "irfft" else x.value
    lengths = [signal.shape[axis] for axis in axes]
    scale = {"ifft": 1, "irfft": 2}.get(op.name, math.prod(lengths)) / math.prod(lengths)
    inherited = x.margin.sum(axes, keepdims=True)
    peak = bounds.magnitude(x.value).sum(axes, keepdims=True) + inherited
    # An angle of up to 2 pi n is rounded, and then n terms are added.
    roundings = 8 * sum(n + 2 for n in lengths)
    error = scale * inherited + bounds.rounding(result.dtype, roundings, scale * peak, 2 * peak)
    return bounds.narrow_enough(op, np.broadcast_to(error, result.shape), scale * peak, result)


_transform = partial(
    OpDescription,
    generate=_generate,
    bound=_bound,
    edges=lambda x, *, fft_rank, **_: named(several_axes=fft_rank > 1),
    settled=bounds.are_finite,
    rounds=True,
    weight=2,
    ranks=(1, 2, 3, 3, 3),
    fills=("small", "shuffled"),  # a ramp has nearly all of its spectrum in one element
    roles={"fft_rank": Role.AMOUNTS},
)

DESCRIPTIONS = (
    _transform("fft"),
    _transform("ifft", kin="fft"),
    _transform("rfft", kin="fft"),
    _transform("irfft", generate=_generate_irfft, kin="fft"),
)
