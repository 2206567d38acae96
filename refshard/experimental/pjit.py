"""``jax.experimental.pjit``: `refshard.jit` under its older name and signature."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refshard._core.spec import UNSPECIFIED
from refshard._programs.jit import jit

__all__ = ["pjit"]


def pjit(
    fun: Callable[..., Any],
    in_shardings: Any = UNSPECIFIED,
    out_shardings: Any = UNSPECIFIED,
    **options: Any,
) -> Callable[..., Any]:
    """`jit`, whose shardings may be given by position. Specs refer to the mesh of a ``with``."""
    return jit(fun, in_shardings=in_shardings, out_shardings=out_shardings, **options)
