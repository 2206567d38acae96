"""The suite's judge, for an array in a user's own test."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

import refshard as rs
from refshard._internals import Array, kind_of
from refshard_backends._serve.arrays import Reading, read_array
from refshard_conformance._expect.expectation import ExpectedOutput
from refshard_conformance._expect.values import whole
from refshard_conformance._judge.judge import compare_buffers, judge_shards, right_blocks
from refshard_conformance._judge.verdict import Outcome
from refshard_conformance._ops.bounds import Bounded, as_float


def _check_tolerance(bits: bool, rtol: float, atol: float) -> None:
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise ValueError(f"rtol and atol must be finite and not negative, but are {rtol}, {atol}")
    if bits and (rtol or atol):
        raise ValueError("bits=True allows no difference; leave out it, or rtol and atol")


def _judge(reading: Reading, expected: rs.ShardedArray | Array, output: ExpectedOutput) -> Outcome:
    shards = reading.shards
    if len(shards) == len(reading.devices):
        return judge_shards(output, shards)
    # The other processes check the rest.
    if isinstance(expected, rs.ShardedArray):
        blocks = right_blocks(expected, output)
    else:
        value = Bounded(expected, output.error)
        blocks = {s.device: value.part([slice(*each) for each in s.index or ()]) for s in shards}
    actual = {shard.device: shard.data.numpy() for shard in shards}
    return compare_buffers({at: blocks[at] for at in actual}, actual, output.as_numbers)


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
    _check_tolerance(bits, rtol, atol)
    reading = read_array(actual)
    if not isinstance(expected, rs.ShardedArray):
        expected = np.asarray(expected)
        if kind_of(expected.dtype) not in "biufc":
            raise TypeError(f"expected must hold numbers, but its dtype is {expected.dtype}")
    if mismatch := _mismatch(reading, expected):
        raise AssertionError(mismatch)
    error = None
    if rtol or atol:
        error = np.asarray(atol + rtol * np.nan_to_num(abs(as_float(whole(expected))), posinf=0))
    outcome = _judge(reading, expected, ExpectedOutput(expected, not bits, error))
    if outcome.verdict.is_failure:
        lines = {"device": outcome.device, "expected": outcome.expected, "actual": outcome.actual}
        shown = (f"\n  {label + ':':9} {text}" for label, text in lines.items() if text is not None)
        tolerance = "" if error is None else f", from rtol={rtol:g}, atol={atol:g}"
        raise AssertionError(outcome.diagnosis + tolerance + "".join(shown))
