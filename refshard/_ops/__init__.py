"""The table of operations. To add one, add an `Op` to the file of its topic."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from refshard._ops import (
    contractions,
    elementwise,
    indexing,
    linalg,
    reductions,
    shaping,
    spectral,
    variadic,
    windows,
)
from refshard._ops.op import Op

__all__ = ["OPS", "Op"]

_TOPICS = (
    elementwise,
    shaping,
    indexing,
    reductions,
    contractions,
    windows,
    variadic,
    spectral,
    linalg,
)

OPS: Mapping[str, Op] = MappingProxyType({op.name: op for topic in _TOPICS for op in topic.OPS})
