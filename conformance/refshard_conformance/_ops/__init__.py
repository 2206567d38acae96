"""What the suite knows of each op in the model's table. To add one, see the file of its topic."""

from __future__ import annotations

from collections.abc import Mapping

from refshard_conformance._ops import (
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
from refshard_conformance._ops.description import OpDescription

__all__ = ["DESCRIPTIONS", "OpDescription"]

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

DESCRIPTIONS: Mapping[str, OpDescription] = {
    each.name: each for topic in _TOPICS for each in topic.DESCRIPTIONS
}
