"""Random choices that the generators share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from random import Random
from typing import TypeVar

T = TypeVar("T")

# Most divide among several mesh sizes; the rest leave shards of one element, short or empty.
_EXTENTS = (0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 4, 4, 5, 6, 6, 6, 7, 8, 8, 8, 8, 12)


def extent(rng: Random, least: int = 0) -> int:
    return max(least, rng.choice(_EXTENTS))


def between(rng: Random, low: int, high: int) -> int:
    """A number from ``low`` to ``high``, often at or next to an end."""
    if rng.random() < 0.5:
        return min(max(rng.choice((low, low + 1, high - 1, high)), low), high)
    return rng.randint(low, high)


def part(rng: Random, whole: int) -> int:
    """The extent of a window inside ``whole``; seldom 0."""
    return between(rng, int(whole > 0 and rng.random() > 0.04), whole)


def index(rng: Random, last: int, stray: float = 0.3) -> int:
    """An index from 0 to ``last``, or with probability ``stray`` one outside."""
    if rng.random() < stray:
        return rng.choice((-1, -2, -last - 1, -last - 40, last + 1, last + 2, last + 40))
    return between(rng, 0, last)


def shuffled(rng: Random, items: Iterable[T]) -> tuple[T, ...]:
    every = list(items)
    rng.shuffle(every)
    return tuple(every)


def subset(rng: Random, items: Sequence[int], least: int = 0) -> tuple[int, ...]:
    """Some of the items, ascending: at least ``least``, if there are so many."""
    count = rng.randint(min(least, len(items)), len(items))
    return tuple(sorted(rng.sample(items, count)))


def seldom(rng: Random, usual: T, *others: T) -> T:
    return usual if rng.random() < 0.65 else rng.choice(others)
