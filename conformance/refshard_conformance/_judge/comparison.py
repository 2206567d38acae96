"""The one comparison of values. It needs only NumPy: scripts carry a copy of its source."""

from typing import Any

import numpy as np


def agree(want: Any, got: Any, bits: bool = False, error: Any = 0) -> Any:
    """Where two arrays of one shape and dtype agree, within ``error``. NaN agrees with NaN."""
    if not np.any(error) and ("int" in want.dtype.name or want.dtype == bool):
        return np.asarray(want == got)
    with np.errstate(all="ignore"):
        a, b = want.astype(complex), got.astype(complex)
        if not bits:
            return (a == b) | np.isnan(a) & np.isnan(b) | np.isfinite(a) & (abs(a - b) <= error)
        a, b = np.stack([a.real, a.imag]), np.stack([b.real, b.imag])
        return ((a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b)).all(0)
