"""An order in which to try every pair of steps, with every kind of sharding between them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

# How the first step's result lies: as the compiler likes, or under a constraint of this kind.
BETWEEN = ("free", "whole", "even", "uneven")


class Stop(NamedTuple):
    first: str
    between: str
    second: str


class Tour:
    """No pair comes again until all have come, and then it comes with another sharding."""

    def __init__(self, steps: Sequence[str], rng: Random) -> None:
        self._pairs = list(itertools.product(steps, repeat=2))
        rng.shuffle(self._pairs)

    def __getitem__(self, number: int) -> Stop:
        lap, place = divmod(number, len(self._pairs))
        first, second = self._pairs[place]
        return Stop(first, BETWEEN[(lap + place) % len(BETWEEN)], second)
