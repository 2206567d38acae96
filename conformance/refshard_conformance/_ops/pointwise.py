"""Vectors that are too long to hold: each is a function from places to elements (SPECIAL-12).

An op that moves elements is read backwards, from a place in its result to one in an operand.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from refshard._internals import Array, ArrayType, kind_of
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.values import exact_limit
from refshard_conformance._ops import DESCRIPTIONS
from refshard_conformance._ops.bounds import Bounded, Params

Reader = Callable[[int], Array]  # the element at a place, as a scalar


class Lazy(NamedTuple):
    """A vector or a scalar whose elements are worked out one at a time."""

    type: ArrayType
    at: Reader

    @classmethod
    def of(cls, array: Array) -> Lazy:
        return cls(ArrayType(array.shape, array.dtype), lambda place: array.ravel()[place, ...])

    @property
    def length(self) -> int:
        return self.type.shape[0] if self.type.shape else 1


def _iota(*, dtype: str, **_: Any) -> Reader:
    def at(place: int) -> Array:
        if kind_of(np.dtype(dtype)) not in "iu" or place > exact_limit(np.dtype(dtype)):
            raise InvalidCase(f"a long iota is of integers that hold its places, unlike {dtype}")
        return np.array(place, dtype)

    return at


def _slice(x: Lazy, *, start_indices: Any, limit_indices: Any, strides: Any) -> Reader:
    return lambda place: x.at(start_indices[0] + place * strides[0])


def _rev(x: Lazy, *, dimensions: Any) -> Reader:
    return lambda place: x.at(x.length - 1 - place if dimensions else place)


def _roll(x: Lazy, *, shift: int, axis: int) -> Reader:
    return lambda place: x.at((place - shift) % x.length)


def _pad(x: Lazy, *, padding_value: Any, padding_config: Any) -> Reader:
    ((low, _, interior),) = padding_config

    def at(place: int) -> Array:
        source, gap = divmod(place - low, interior + 1)
        inside = not gap and 0 <= source < x.length
        return x.at(source) if inside else np.asarray(padding_value).astype(x.type.dtype)

    return at


def _concatenate(first: Lazy, *others: Lazy, dimension: int) -> Reader:
    rest = _concatenate(*others, dimension=dimension) if others else first.at
    return lambda place: first.at(place) if place < first.length else rest(place - first.length)


def _start(x: Lazy, size: int, start_indices: Any, scalars: Sequence[Lazy]) -> int:
    start = int(scalars[0].at(0)) if scalars else start_indices[0]
    return min(max(start + x.length if start < 0 else start, 0), x.length - size)


def _dynamic_slice(x: Lazy, *scalars: Lazy, start_indices: Any, slice_sizes: Any) -> Reader:
    return lambda place: x.at(_start(x, slice_sizes[0], start_indices, scalars) + place)


def _dynamic_update_slice(x: Lazy, update: Lazy, *scalars: Lazy, start_indices: Any) -> Reader:
    def at(place: int) -> Array:
        within = place - _start(x, update.length, start_indices, scalars)
        return update.at(within) if 0 <= within < update.length else x.at(place)

    return at


def _take(x: Lazy, indices: Lazy, *, axis: int) -> Reader:
    return lambda place: x.at(min(max(int(indices.at(place)), 0), x.length - 1))


_MOVES: dict[str, Callable[..., Reader]] = {
    "iota": _iota,
    "slice": _slice,
    "rev": _rev,
    "roll": _roll,
    "pad": _pad,
    "concatenate": _concatenate,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "take": _take,
}
_ELEMENTWISE = (
    "add",
    "sub",
    "mul",
    "max",
    "min",
    "lt",
    "eq",
    "neg",
    "select",
    "convert_element_type",
)


def lazily(name: str, operands: Sequence[Lazy], params: Params) -> Lazy:
    """The result of an op. Nothing is read until one of its elements is."""
    if name not in (*_MOVES, *_ELEMENTWISE):
        raise InvalidCase(f"the model cannot work out {name} one element at a time")
    description = DESCRIPTIONS[name]
    (result,) = description.op.result_types([x.type for x in operands], params)
    if len(result.shape) > 1:
        raise InvalidCase("only vectors and scalars are worked out one element at a time")
    if name in _MOVES:
        return Lazy(result, _MOVES[name](*operands, **params))

    def at(place: int) -> Array:
        elements = [Bounded(x.at(min(place, x.length - 1))) for x in operands]
        (element,) = description.evaluate(elements, params)
        if element.error is not None:
            raise InvalidCase(f"{name} of a long vector must be exact")
        return element.value

    return Lazy(result, at)
