"""Fault patterns: ways in which a sharded step goes wrong, whichever step it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from refshard._internals import Array, kind_of

Arrays = Sequence[Array]
_LARGE_SHARD = 200 * 1024  # bytes
_LONG_SHARD = 64  # elements along one dimension


@dataclass(frozen=True)
class Use:
    """One evaluation of a sharded step, as a pattern sees it.

    The ``data`` of an op are its operands less indices and masks; those of a collective are the
    devices' blocks. ``compute`` gives the right results for any data like them.
    """

    data: Arrays
    compute: Callable[[Arrays], Arrays]
    ways: Mapping[int, int]  # for each split dimension of an op's first split operand, its shards
    split: int  # which of the data that is
    traits: frozenset[str]  # of its parameters, such as ``reverse=True``
    consumers: frozenset[str] = frozenset()  # the steps that take its result
    earlier: Arrays | None = None  # its data in the call before

    @property
    def x(self) -> Array:
        return self.data[self.split]

    def shards(self) -> Iterator[tuple[int, int, int]]:
        """For each split dimension: its number, the length of a shard, and how many there are."""
        for dim, ways in self.ways.items():
            yield dim, -(-self.x.shape[dim] // ways), ways

    def with_x(self, x: Array) -> Arrays:
        return self.compute([*self.data[: self.split], x, *self.data[self.split + 1 :]])


# A pattern gives the wrong results, or None if this use does not set it off.
Pattern = Callable[[Use], Arrays | None]


def _along(dim: int, part: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * dim, part)


def _misread(kinds: str, change: Callable[[Array], Any], itemsize: int = 1) -> Pattern:
    """Data of these kinds of dtype, and at least this wide, are changed on their way in."""

    def pattern(use: Use) -> Arrays | None:
        if kind_of(use.x.dtype) not in kinds or use.x.itemsize < itemsize:
            return None
        with np.errstate(all="ignore"):
            same = (each.dtype == use.x.dtype for each in use.data)
            pairs = zip(use.data, same, strict=True)
            return use.compute([np.asarray(change(x), x.dtype) if on else x for x, on in pairs])

    return pattern


def _clamped(x: Array) -> Array:
    return np.where(np.isinf(x), np.sign(x) * ml_dtypes.finfo(x.dtype).max, x)


def _when(condition: Callable[[Use], object]) -> Pattern:
    """Under the condition, the last element of the last result is wrong."""

    def pattern(use: Use) -> Arrays | None:
        if not condition(use):
            return None
        *others, last = (np.array(each) for each in use.compute(use.data))
        if last.size:
            last.flat[-1] = int(last.flat[-1] == 0)
        return [*others, last]

    return pattern


def _all_negative(use: Use) -> bool:
    return kind_of(use.x.dtype) in "if" and bool((use.x < 0).all())


def _zero_joins_negatives(use: Use) -> Arrays | None:
    """As when an accumulator or a mask starts from zero."""
    if not _all_negative(use):
        return None
    return [np.maximum(each, np.zeros_like(each)) for each in use.compute(use.data)]


def _is_uneven(use: Use) -> bool:
    return any(length * ways > use.x.shape[dim] for dim, length, ways in use.shards())


def _padding_leaks(value: int) -> Pattern:
    """The padding of an uneven dimension takes the place of its last element."""

    def pattern(use: Use) -> Arrays | None:
        for dim, length, ways in use.shards():
            if length * ways > use.x.shape[dim]:
                leaked = use.x.copy()
                leaked[_along(dim, slice(-1, None))] = value
                return use.with_x(leaked)
        return None

    return pattern


def _far_shard_is_lost(direction: int) -> Pattern:
    """Halos come from the neighbours only, so the shards past the second never see the first."""

    def pattern(use: Use) -> Arrays | None:
        results = [np.array(each) for each in use.compute(use.data)]
        for dim, length, ways in use.shards():
            if ways < 3 or results[0].ndim != use.x.ndim:
                continue
            own, blind = -(-results[0].shape[dim] // ways), use.x.copy()
            source, far = slice(length), slice(2 * own, None)
            if direction < 0:
                source, far = slice((ways - 1) * length, None), slice((ways - 2) * own)
            blind[_along(dim, source)] = 0
            for result, wrong in zip(results, use.with_x(blind), strict=True):
                result[_along(dim, far)] = wrong[_along(dim, far)]
        return results

    return pattern


def _ties_across_shards(use: Use) -> bool:
    """Whether the greatest element along a split dimension is in two shards, or on two devices."""
    if kind_of(use.x.dtype) not in "iuf" or not use.x.size:
        return False
    if not use.ways:
        return len(use.data) > 1 and bool((use.data[0] == use.data[-1]).any())
    for dim, length, _ in use.shards():
        best = use.x == use.x.max(dim, keepdims=True)
        first, rest = (best[_along(dim, s)].any(dim) for s in (slice(length), slice(length, None)))
        if (first & rest).any():
            return True
    return False


def _has_nan(use: Use) -> bool:
    return any((each != each).any() for each in use.data)


def _is_wide(use: Use) -> bool:
    return kind_of(use.x.dtype) in "iu" and bool((abs(use.x.astype(float)) > 2**24).any())


def _stale(use: Use) -> Arrays | None:
    return None if use.earlier is None else use.compute(use.earlier)


PATTERNS: dict[str, Pattern] = {
    "nan-read-as-zero": _misread("f", lambda x: np.where(x != x, 0, x)),
    "infinity-clamped": _misread("f", _clamped),
    "fractions-truncated": _misread("f", np.trunc),
    "floats-through-bfloat16": _misread("f", lambda x: x.astype(ml_dtypes.bfloat16), 4),
    "integers-through-float32": _misread("iu", lambda x: x.astype(np.float32), 4),
    "integers-through-int16": _misread("iu", lambda x: x.astype(np.int16), 4),
    "zero-joins-negatives": _zero_joins_negatives,
    "zero-padding-leaks": _padding_leaks(0),
    "stale-padding-leaks": _padding_leaks(100),
    "halo-only-from-the-left-neighbour": _far_shard_is_lost(1),
    "halo-only-from-the-right-neighbour": _far_shard_is_lost(-1),
    "wrong-on-ties-across-shards": _when(_ties_across_shards),
    "wrong-at-rank-4": _when(lambda use: use.x.ndim > 3),
    "wrong-before-a-cast": _when(lambda use: "convert_element_type" in use.consumers),
    "wrong-before-another-op": _when(lambda use: use.consumers - {"convert_element_type"}),
    "wrong-on-long-shards": _when(lambda use: any(n > _LONG_SHARD for _, n, _ in use.shards())),
    "wrong-on-large-shards": _when(lambda use: not use.ways and use.x.nbytes > _LARGE_SHARD),
    "second-call-repeats-the-first": _stale,
}

# Each of these is crossed with each trait of a step's parameters.
CONDITIONS: dict[str, Callable[[Use], bool]] = {
    "uneven": _is_uneven,
    "rank-4": lambda use: use.x.ndim > 3,
    "nan": _has_nan,
    "all-negative": _all_negative,
    "wide-integers": _is_wide,
}


def crossed(trait: str, condition: str) -> Pattern:
    return _when(lambda use: trait in use.traits and CONDITIONS[condition](use))
