"""Explaining a wrong buffer. Inputs encode their position, so wrong values often say why."""

from __future__ import annotations

import re
from collections.abc import Mapping
from fractions import Fraction

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from refshard._internals import Array, kind_of, widened
from refshard_conformance._judge.comparison import agree

_MOST_TERMS = 4096
# XLA lists the Python frames that made an op, one a line, and MLIR nests them in one line.
# A diagnostic of MLIR begins with its place, quotes that line over a caret, and notes its callers.
_OWN_FRAMES = re.compile(
    r"\s*Suspected Python Code Location:(\n +\S.*)*"
    r"|\(callsite\(.*refshard_backends.*"
    r"|\n[ \t]*(File \")?\S*/refshard_backends/\S*\.py.*"
    r"|\S*/refshard_backends/\S*\.py:\d+:\d+: "
    r"|\n.*\n +\^(?=\n|\Z)"
)


def without_own_frames(message: str) -> str:
    """A backend's message, less the places in refshard from which it was called."""
    return _OWN_FRAMES.sub("", message).rstrip() if "refshard_backends" in message else message


def _same(a: Array, b: Array) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and bool(agree(a, b).all())


def _factor(expected: Array, actual: Array) -> float | None:
    """The ratio of small counts by which every expected value was multiplied, if there is one."""
    if kind_of(expected.dtype) not in "iuf" or np.count_nonzero(expected) < 2:
        return None
    with np.errstate(all="ignore"):
        ratios = (actual / expected)[expected != 0]
    if not np.isfinite(ratios).all():
        return None
    # Neighbouring blocks of large values are nearly in proportion too, so a count must fit.
    factor = Fraction(float(ratios[0])).limit_denominator(_MOST_TERMS)
    less, more = sorted(factor.as_integer_ratio())
    counted = 0 < less < more and (less == 1 or more <= 8)
    return float(factor) if counted and np.allclose(ratios / float(factor), 1, 1e-3) else None


def diagnose(
    device: int,
    expected: Mapping[int, Array],
    actual: Mapping[int, Array],
    wrong: NDArray[np.bool_],
) -> tuple[str, str]:
    """A signature and an explanation for a device whose buffer has the right shape and dtype."""
    want, got = expected[device], actual[device]
    at = tuple(np.argwhere(wrong)[0].tolist())
    where = f"{wrong.sum()} of {wrong.size} elements differ"
    first = f"first at {list(at)}: expected {want[at]}, got {got[at]}"
    if _same(want, got):
        return "bits", f"the numbers are equal, but the sign of a zero was lost ({first})"
    wide_want, wide_got = widened(want)[wrong], widened(got)[wrong]
    if kind_of(want.dtype) in "fc" and not wide_got.any():
        sizes = np.abs(wide_want)
        if (sizes < float(ml_dtypes.finfo(want.dtype).tiny)).all():
            signs = "" if sizes.all() else ", and the sign of a zero was lost"
            return "bits", f"subnormal values were flushed to zero{signs} ({first})"

    replicas = [other for other in expected if other != device and _same(expected[other], want)]
    right = [other for other in replicas if _same(actual[other], want)]
    alone = f"; its replica on device {right[0]} is right" if right else ""
    if (wide_want != wide_want).all():
        return "values", f"a NaN was lost: {where}, {first}{alone}"
    owner = next((other for other, block in expected.items() if _same(block, got)), None)
    if owner is not None:
        return "values", f"device {device} holds device {owner}'s block{alone}"
    if not wide_got.any():
        return "values", f"device {device} holds zeros in place of data: {where}, {first}{alone}"
    if factor := _factor(widened(want), widened(got)):
        return "values", (
            f"every value is {factor:.4g} times the right one, as when terms are counted "
            f"too often or too seldom{alone}"
        )
    if np.array_equal(np.sort(wide_want), np.sort(wide_got)):
        return "values", f"the right elements stand in the wrong order: {where}, {first}{alone}"
    if kind_of(want.dtype) in "ifc" and np.array_equal(widened(got), -widened(want)):
        return "values", f"every value has the wrong sign ({first}){alone}"
    holders = [other for other, block in expected.items() if (block == got[at]).any()]
    source = f", which belongs on device {holders[0]}" if holders and device not in holders else ""
    return "values", f"{where}, {first}{source}{alone}"
