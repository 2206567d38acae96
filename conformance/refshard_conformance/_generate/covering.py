"""Choosing a few candidates that between them have every trait, and most pairs of traits."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

_Group = tuple[str, ...]


def by_coverage(
    candidates: Sequence[tuple[Collection[str], T]], kinds: Collection[str]
) -> Iterator[T]:
    """The candidates, each given with its traits, in the order in which they add the most.

    A new trait counts most, then a new pair with one of the ``kinds``, then any other pair: faults
    often need two conditions at once. Traits that begin with "once:" are not paired.
    """

    def groups(traits: Collection[str]) -> set[_Group]:
        paired = sorted(each for each in traits if not each.startswith("once:"))
        return {*((each,) for each in traits), *itertools.combinations(paired, 2)}

    def worth(group: _Group) -> int:
        among_kinds = sum(each in kinds for each in group)
        return 40 + 80 * among_kinds if len(group) == 1 else 1 + 5 * among_kinds

    unseen = [groups(traits) for traits, _ in candidates]
    worths = {group: worth(group) for group in set().union(*unseen)}
    left = list(range(len(candidates)))
    while left:
        best = max(left, key=lambda at: sum(map(worths.__getitem__, unseen[at])))
        left.remove(best)
        for at in left:
            unseen[at] -= unseen[best]
        yield candidates[best][1]
