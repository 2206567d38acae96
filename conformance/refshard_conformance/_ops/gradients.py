"""Gradients of linear ops. They are read off the op's definition, so no op needs a second one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from refshard._internals import Array, Op, widened
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.values import exact_limit
from refshard_conformance._ops.bounds import Bounded, Params


def _magnitudes(operand: Bounded) -> Array:
    """The sizes of exact whole numbers, none less than 1."""
    value = widened(operand.value)
    if operand.error is not None or not (np.isfinite(value) & (value == value.round())).all():
        raise InvalidCase("a gradient is taken of exact whole numbers only")
    return np.asarray(np.maximum(abs(value), 1))


def exact_transpose(
    op: Op, moves: bool, cotangent: Bounded, operands: Sequence[Bounded], wrt: int, params: Params
) -> Bounded:
    """The transpose of the op's linear part in operand ``wrt``, applied to ``cotangent``.

    An op that only ``moves`` elements is probed once, with their numbers. Any other is probed
    once for each element.
    """
    data = op.data_positions(len(operands))
    shape, size, dtype = (
        operands[wrt].value.shape,
        operands[wrt].value.size,
        operands[wrt].value.dtype,
    )
    result_shape = op.result_shape(*(each.value.shape for each in operands), **params)
    if (cotangent.value.shape, cotangent.value.dtype) != (result_shape, dtype):
        raise InvalidCase(
            f"the cotangent must be {dtype} of shape {result_shape}, as the result is"
        )

    def transposed(weights: Array, arrays: Sequence[Array]) -> Array:
        fixed = [np.zeros(a.shape) if moves and at in data else a for at, a in enumerate(arrays)]

        def probe(flat: Array) -> Array:
            return np.ravel(
                op.define(*fixed[:wrt], flat.reshape(shape), *fixed[wrt + 1 :], **params)
            )

        offset, weights = probe(np.zeros(size)), weights.ravel()
        if moves:
            sources = (probe(np.arange(1.0, size + 1)) - offset).astype(np.int64)
            return np.bincount(sources, weights, size + 1)[1:]
        return np.array([(probe(np.eye(1, size, at)) - offset) @ weights for at in range(size)])

    # The same sums of the magnitudes bound every partial sum, however a backend orders them.
    sizes = [_magnitudes(each) if at in data else each.value for at, each in enumerate(operands)]
    if (abs(transposed(_magnitudes(cotangent), sizes)) > exact_limit(dtype)).any():
        raise InvalidCase(f"the gradient of {op.name} would round")
    gradient = transposed(widened(cotangent.value), [widened(each.value) for each in operands])
    return Bounded(gradient.reshape(shape).astype(dtype))
