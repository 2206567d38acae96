"""Arithmetic on boxes: parts of an array that run from a ``start`` up to a ``stop`` each way."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from refshard._core.device import Ints
from refshard._core.layout import Layout, is_even
from refshard._core.limits import Shape


def volume(start: Sequence[int], stop: Sequence[int]) -> int:
    return math.prod(high - low for low, high in zip(start, stop, strict=True))


def run_as_boxes(start: Shape, stop: Shape, begin: int, end: int) -> Iterator[tuple[Shape, Shape]]:
    """Elements ``begin`` up to ``end`` of a box, in row-major order, as a few boxes."""
    if end - begin == volume(start, stop):
        yield start, stop
        return
    slab = volume(start[1:], stop[1:])
    while begin < end:
        first, offset = divmod(begin, slab)
        count = 1 if offset else max((end - begin) // slab, 1)
        length = min(slab - offset, end - begin)
        for low, high in run_as_boxes(start[1:], stop[1:], offset, offset + length):
            yield (start[0] + first, *low), (start[0] + first + count, *high)
        begin += count * length


def volume_before(start: Shape, stop: Shape, low: Shape, high: Shape) -> int:
    """Cut a box by a grid of which ``low:high`` is a cell: the volume of the cells before it."""
    return sum(
        volume(low[:dim], high[:dim])
        * (low[dim] - start[dim])
        * volume(start[dim + 1 :], stop[dim + 1 :])
        for dim in range(len(start))
    )


def box_of(layout: Layout, row: int) -> tuple[Shape, Shape]:
    return tuple(layout.starts[row].tolist()), tuple(layout.stops[row].tolist())


def boxes_of(layout: Layout, rows: Ints | slice) -> tuple[Ints, Ints]:
    """The starts and stops of some rows, as ``[dimension, row]``."""
    starts, stops = layout.starts.T, layout.stops.T
    if not isinstance(rows, np.ndarray):
        return starts[:, rows], stops[:, rows]
    taken = starts.take(rows, axis=1)
    if is_even(layout):  # an addition is quicker than a second gather
        return taken, taken + (stops[:, :1] - starts[:, :1])
    return taken, stops.take(rows, axis=1)


class Block(NamedTuple):
    """One row of a Layout, as Python values."""

    device: int
    start: list[int]
    stop: list[int]
    term: int

    @property
    def shape(self) -> Shape:
        return tuple(map(operator.sub, self.stop, self.start))

    def local(self, start: Shape, stop: Shape) -> tuple[Any, ...]:
        """A box in global coordinates, as an index into this block's buffer."""
        low, high = (map(operator.sub, corner, self.start) for corner in (start, stop))
        return (*map(slice, low, high), ...)


def blocks_of(layout: Layout) -> Iterator[Block]:
    columns = layout.device_ids, layout.starts, layout.stops, layout.term_ids
    return map(Block, *(column.tolist() for column in columns))
