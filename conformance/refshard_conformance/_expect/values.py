"""The values that a program computes with, and how they become the model's arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import refshard as rs
from refshard._internals import Array, combine, filler, value_of
from refshard_conformance._expect.types import FACTS, ValueType
from refshard_conformance._ops.bounds import Bounded, is_exact, reduction_error

# An ndarray is on the host, or wherever the backend chooses. A dict holds a query's facts.
ModelValue = rs.ShardedArray | Array | dict[str, Any]


@dataclass(frozen=True)
class Value:
    """A block for each point of the manual axes. With none manual, that is the whole array.

    Where a reduction is pending, the block is its outcome, and ``terms`` are there only if the
    program fixes them. A query's value has ``facts`` and no block.
    """

    blocks: Sequence[Bounded] = ()
    terms: Sequence[Array] | None = None
    facts: Mapping[str, Any] | None = None

    @classmethod
    def exactly(cls, *arrays: Array) -> Value:
        return cls([Bounded(np.asarray(array)) for array in arrays])

    @classmethod
    def of_terms(cls, terms: Sequence[Bounded], reduction: Any) -> Value:
        """The outcome of a pending reduction. Terms that were rounded are not fixed."""
        arrays = [term.value for term in terms]
        outcome = combine(np.stack(arrays), reduction) if len(arrays) > 1 else arrays[0]
        block = Bounded(outcome, reduction_error(terms, reduction, outcome))
        return cls([block], arrays if is_exact(terms) else None)

    @property
    def whole(self) -> Bounded:
        """The one block of a value outside per-device code."""
        (block,) = self.blocks
        return block

    @property
    def arrays(self) -> list[Array]:
        return [block.value for block in self.blocks]


def in_model(kind: ValueType, value: Value) -> ModelValue:
    """A value outside per-device code, as the model's array if its type says where it lies."""
    if kind is FACTS:
        return dict(value.facts or {})
    array, layout = value.whole.value, kind.layout
    if kind.sharding is None or layout is None:
        return array
    terms = [array]
    if layout.reduction is not None:
        terms += [filler(array, layout.reduction)] * (layout.num_terms - 1)
    return rs.ShardedArray(kind.sharding, layout, terms=value.terms or terms)


def whole(value: rs.ShardedArray | Array) -> Array:
    """The global value of a model array, with any pending reduction carried out."""
    return value_of(value) if isinstance(value, rs.ShardedArray) else np.asarray(value)
