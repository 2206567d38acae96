"""The ways in which values are compared; docs/spec/README.md says why none is stricter."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from refshard._internals import Array, kind_of, same_bits, widened


@dataclass(frozen=True, order=True)
class Comparison:
    """Ordered from strict to weak: a program takes the greatest of its steps'."""

    as_numbers: bool = False
    ulps: int = 0

    def agree(self, expected: Array, actual: Array) -> NDArray[np.bool_]:
        """Where two arrays of one shape and dtype agree."""
        if not self.as_numbers:
            return same_bits(expected, actual)
        want, got = widened(expected), widened(actual)
        with np.errstate(all="ignore"):
            equal = (want == got) | ((want != want) & (got != got))
            if self.ulps and kind_of(expected.dtype) in "fc":
                leading_bit = np.ldexp(1.0, np.frexp(np.abs(want))[1] - 1)
                ulp = float(ml_dtypes.finfo(expected.dtype).eps) * leading_bit
                equal = equal | ((np.abs(want - got) <= self.ulps * ulp) & (want != 0))
        return np.asarray(equal)

    def __str__(self) -> str:
        return f"{self.ulps} ulps" if self.ulps else "numbers" if self.as_numbers else "bits"


BITS = Comparison()
NUMBERS = Comparison(as_numbers=True)


def within_ulps(count: int) -> Comparison:
    return Comparison(as_numbers=True, ulps=count)
