"""The names of ``jax.typing``, for annotations."""

from numpy.typing import ArrayLike, DTypeLike

__all__ = ["ArrayLike", "DTypeLike"]
