"""The suite's judge, for an array in a user's own test."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import refshard as rs
from refshard._internals import Array, buffers_of, kind_of, widened
from refshard_backends._serve.arrays import Reading, read_array
from refshard_conformance._expect.comparison import BITS, NUMBERS, Comparison
from refshard_conformance._judge.judge import compare_buffers, judge_placed, judge_unplaced
from refshard_conformance._judge.verdict import Outcome


@dataclass(frozen=True)
class _Tolerance(Comparison):
    rtol: float = 0.0
    atol: float = 0.0

    def agree(self, expected: Array, actual: Array) -> NDArray[np.bool_]:
        return np.asarray(
            np.isclose(widened(actual), widened(expected), self.rtol, self.atol, True)
        )

    def __str__(self) -> str:
        return f"numbers within rtol={self.rtol:g}, atol={self.atol:g}"


def _comparison(bits: bool, rtol: float, atol: float) -> Comparison:
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise ValueError(f"rtol and atol must be finite and not negative, but are {rtol}, {atol}")
    if bits and (rtol or atol):
        raise ValueError("bits=True allows no difference; leave out it, or rtol and atol")
    return _Tolerance(True, rtol=rtol, atol=atol) if rtol or atol else BITS if bits else NUMBERS


def _judge(reading: Reading, expected: rs.ShardedArray | Array, comparison: Comparison) -> Outcome:
    shards = reading.shards
    if len(shards) == len(reading.devices):
        if isinstance(expected, rs.ShardedArray):
            return judge_placed(expected, shards, comparison)
        return judge_unplaced(expected, shards, comparison)
    # The other processes check the rest.
    if isinstance(expected, rs.ShardedArray):
        blocks = dict(zip(expected.layout.device_ids.tolist(), buffers_of(expected), strict=True))
    else:
        boxes: Any = {s.device: (*(slice(*each) for each in s.index or ()), ...) for s in shards}
        blocks = {device: expected[box] for device, box in boxes.items()}
    actual = {shard.device: shard.data.numpy() for shard in shards}
    return compare_buffers({device: blocks[device] for device in actual}, actual, comparison)


def _mismatch(reading: Reading, expected: rs.ShardedArray | Array) -> str | None:
    """What is wrong with the array as a whole, before any value is compared."""
    if reading.shape != expected.shape:
        return f"the array has shape {reading.shape}, not {expected.shape}"
    if not isinstance(expected, rs.ShardedArray):
        if reading.pending:
            raise ValueError(
                "the array's buffers are terms of a pending reduction; reshard it first, "
                "or expect an unreduced ShardedArray"
            )
        return None
    found, wanted = sorted(reading.devices), sorted(expected.layout.device_ids.tolist())
    if found != wanted:
        return f"the array lies on devices {found}, not {wanted}"
    if reading.pending != (expected.layout.reduction is not None):
        return f"the array has {'a' if reading.pending else 'no'} reduction pending"
    if reading.pending and len(reading.shards) < len(found):
        raise ValueError("other processes hold terms of the pending reduction; reshard it first")
    return None


def assert_sharded_equal(
    actual: object,
    expected: ArrayLike | rs.ShardedArray,
    *,
    bits: bool = False,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> None:
    """Checks each shard that this process holds of a ``jax.Array`` or a DTensor, replicas too.

    With a plain ``expected``, a shard must be the box that it claims. With a `ShardedArray`, it
    must be that device's block. Shapes and dtypes must match. Values are equal as numbers, NaN
    to NaN, unless ``bits`` or a tolerance is given. Raises `AssertionError` with a diagnosis.
    """
    __tracebackhide__ = True
    comparison, reading = _comparison(bits, rtol, atol), read_array(actual)
    if not isinstance(expected, rs.ShardedArray):
        expected = np.asarray(expected)
        if kind_of(expected.dtype) not in "biufc":
            raise TypeError(f"expected must hold numbers, but its dtype is {expected.dtype}")
    if mismatch := _mismatch(reading, expected):
        raise AssertionError(mismatch)
    outcome = _judge(reading, expected, comparison)
    if outcome.verdict.is_failure:
        lines = {"device": outcome.device, "expected": outcome.expected, "actual": outcome.actual}
        shown = (f"\n  {label + ':':9} {text}" for label, text in lines.items() if text is not None)
        raise AssertionError(outcome.diagnosis + "".join(shown))
