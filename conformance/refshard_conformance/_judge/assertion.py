"""The suite's judge, for an array in a user's own test."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import refshard as rs
from refshard._internals import Array, children_of, is_array, kind_of, unboxed
from refshard_backends import Buffer, Shard
from refshard_backends._serve.arrays import Reading, has_shards, read_array, without_keys
from refshard_conformance._expect.expectation import ExpectedOutput
from refshard_conformance._expect.values import whole
from refshard_conformance._judge.judge import compare_buffers, judge_shards, right_blocks
from refshard_conformance._judge.verdict import Outcome
from refshard_conformance._ops.bounds import Bounded, as_float, is_floating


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


def _on_host(array: Any) -> Reading:
    """A leaf of a tree that is on no device, such as a count of steps, as one shard."""
    value = np.asarray(array)
    box = tuple((0, extent) for extent in value.shape)
    return Reading(value.shape, (0,), [Shard(0, Buffer.of(value), box)])


def _widened_to(reading: Reading, dtype: np.dtype[Any]) -> Reading:
    """The shards in the reference's dtype, if that is a float that holds all their values."""

    def widened(shard: Shard) -> Shard:
        data = shard.data.numpy()
        floats = kind_of(data.dtype) == kind_of(dtype) == "f"
        narrower = floats and data.dtype.itemsize < dtype.itemsize
        return replace(shard, data=Buffer.of(data.astype(dtype))) if narrower else shard

    return replace(reading, shards=list(map(widened, reading.shards)))


def _difference(
    reading: Reading, expected: Any, bits: bool, rtol: float, atol: float
) -> str | None:
    """How one array differs from what is expected, if it does."""
    if not isinstance(expected, rs.ShardedArray):
        expected = np.asarray(without_keys(expected))
        if kind_of(expected.dtype) not in "biufc":
            raise TypeError(f"expected must hold numbers, but its dtype is {expected.dtype}")
    if mismatch := _mismatch(reading, expected):
        return mismatch
    error = None
    if rtol or atol:
        error = np.asarray(atol + rtol * np.nan_to_num(abs(as_float(whole(expected))), posinf=0))
        reading = _widened_to(reading, expected.dtype)
    outcome = _judge(reading, expected, ExpectedOutput(expected, not bits, error))
    if not outcome.verdict.is_failure:
        return None
    lines = {"device": outcome.device, "expected": outcome.expected, "actual": outcome.actual}
    shown = (f"\n  {label + ':':9} {text}" for label, text in lines.items() if text is not None)
    tolerance = "" if error is None else f", from rtol={rtol:g}, atol={atol:g}"
    return outcome.diagnosis + tolerance + "".join(shown)


def _paired_leaves(actual: Any, expected: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each leaf of ``actual`` with its path and its counterpart. Raises if the trees differ."""
    actual, expected = unboxed(actual)[0], unboxed(expected)[0]
    ours = None if is_array(actual) else children_of(actual)
    if ours is None:
        yield path, actual, expected
        return
    children = None if is_array(expected) else children_of(expected)
    theirs = {str(key): child for key, child in children or ()}
    keys = [str(key) for key, _ in ours]
    if children is None or theirs.keys() != set(keys):
        wanted = "one array" if children is None else f"the entries {list(theirs)}"
        raise AssertionError(f"{path or 'the tree'} has the entries {keys}, not {wanted}")
    for key, (_, child) in zip(keys, ours, strict=True):
        yield from _paired_leaves(child, theirs[key], f"{path}.{key}" if path else key)


def assert_sharded_equal(
    actual: object,
    expected: ArrayLike | rs.ShardedArray | object,
    *,
    bits: bool = False,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> None:
    """Checks each shard that this process holds of a ``jax.Array``, a DTensor, or a tree of them.

    With a plain ``expected``, a shard must be the box that it claims. With a `ShardedArray`, it
    must be that device's block. Shapes and dtypes must match, but under a tolerance the reference
    may be a wider float. Values are equal as numbers, NaN to NaN, unless ``bits`` or a tolerance
    is given. Raises `AssertionError` with the path that differs and a diagnosis.
    """
    __tracebackhide__ = True
    _check_tolerance(bits, rtol, atol)
    if not any(has_shards(leaf) for _, leaf, _ in _paired_leaves(actual, actual)):
        read_array(actual)  # refuses it, and says what it takes
    differences = {}
    for path, leaf, right in _paired_leaves(actual, expected):
        reading = read_array(leaf) if has_shards(leaf) else _on_host(leaf)
        # A tolerance is for the floats of a tree, and not for its counters and keys.
        exact = bool(path) and not any(
            is_floating(s.data.numpy().dtype) for s in reading.shards[:1]
        )
        if found := _difference(reading, right, bits, *((0.0, 0.0) if exact else (rtol, atol))):
            differences[path] = found
    if differences:
        path, *others = differences
        more = f"\n  also:     {', '.join(others[:8])}" if others else ""
        more += f" and {len(others) - 8} more" if len(others) > 8 else ""
        raise AssertionError(f"{path}: {differences[path]}{more}" if path else differences[path])
