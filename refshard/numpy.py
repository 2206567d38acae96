"""Stands for ``jax.numpy``. Its names are NumPy's, and so is what they compute.

As in JAX, a function takes ``out_sharding``, makes numbers of 32 bits unless it was given wider
ones, and returns an array that has ``at`` and a ``sharding``.
"""

from typing import Any

import numpy as np

from refshard._core.host_view import HostView as ndarray
from refshard._programs.numpy_functions import as_in_jax

__all__ = ["ndarray"]


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name.startswith(("bfloat", "float8_")):  # NumPy knows them by name, once they are imported
        if name not in np.sctypeDict:
            raise AttributeError(f"NumPy has no {name}; import ml_dtypes first")
        return np.dtype(name).type
    found = getattr(np, name)
    globals()[name] = as_in_jax(found) if callable(found) and not isinstance(found, type) else found
    return globals()[name]
