"""The model's limits, checked before anything is allocated."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import SupportsIndex, TypeVar

from refshard._core.errors import ShardingError, wrong_type

MAX_DEVICES = 2**24
MAX_AXES = 64  # NumPy's limit on the rank of `Mesh.devices`
MAX_RANK = 2**16  # far past any array, and small enough to list the dimensions
MAX_EXTENT = 2**63 - 1

Shape = tuple[int, ...]
_T = TypeVar("_T")


def as_sequence(values: Iterable[_T], what: str, of: str) -> tuple[_T, ...]:
    try:
        each = iter(values)
    except TypeError:
        raise wrong_type(what, f"a sequence of {of}", values) from None
    return tuple(each)


def as_integers(values: Iterable[SupportsIndex], what: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise wrong_type(what, "a sequence of integers", values) from None


def as_shape(shape: Iterable[SupportsIndex]) -> Shape:
    extents = as_integers(shape, "a shape")
    for extent in extents:
        if not 0 <= extent <= MAX_EXTENT:
            raise ShardingError(
                "LIMIT-2", f"shape {extents} has extent {extent}; extents run from 0 to 2**63 - 1"
            )
    return extents


def as_rank(ndim: SupportsIndex) -> int:
    try:
        rank = operator.index(ndim)
    except TypeError:
        raise wrong_type("ndim", "an integer, the number of dimensions", ndim) from None
    if not 0 <= rank <= MAX_RANK:
        raise ShardingError("LIMIT-2", f"ranks run from 0 to {MAX_RANK:,}, but got {rank}")
    return rank


def check_device_count(count: int) -> None:
    if count > MAX_DEVICES:
        raise ShardingError(
            "LIMIT-1", f"a mesh of {count:,} devices is past the limit of {MAX_DEVICES:,}"
        )
