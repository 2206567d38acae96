"""A Layout turned round: for each tile of the array, the rows that hold it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from refshard._core.device import Ints
from refshard._core.errors import ShardingError
from refshard._core.layout import Layout, mixed_radix
from refshard._core.limits import Shape


def rows_by_key(keys: Ints, count: int) -> Ints | None:
    """``result[k]`` lists, ascending, where ``keys`` is k. None unless all k are equally common."""
    counts = np.bincount(keys, minlength=count)
    if len(counts) > count or counts.min() != counts.max():
        return None
    # NumPy sorts integers of up to 16 bits in linear time.
    return np.argsort(keys.astype(np.min_scalar_type(count - 1)), kind="stable").reshape(count, -1)


def _cuts(starts: Ints, extent: int, ways: int) -> tuple[Ints, Ints]:
    """The edges of one dimension's non-empty tiles, and each row's tile."""
    if extent % ways == 0:
        return np.arange(ways + 1) * (extent // ways), starts // (extent // ways)
    edges, tile = np.unique(starts, return_inverse=True)
    return np.append(edges, extent), tile


class Tiling:
    """The non-empty tiles of a non-empty array.

    Along dimension ``d``, tile ``t`` runs from ``edges[d][t]`` to ``edges[d][t + 1]``. Tiles are
    numbered in row-major order, and ``holders[term, tile]`` are the rows that hold one.
    ``coordinates[d]`` gives the tile of each row whose block is not empty.
    """

    def __init__(self, layout: Layout) -> None:
        starts, stops, terms = layout.starts.T, layout.stops.T, layout.term_ids
        filled = (starts < stops).all(axis=0)
        self.has_empty_blocks = not filled.all()
        if self.has_empty_blocks:
            starts, terms = starts[:, filled], terms[filled]
        cuts = list(map(_cuts, starts, layout.shape, layout.tiles))
        self.edges = [edges for edges, _ in cuts]
        self.coordinates = [tile for _, tile in cuts]
        self.grid = tuple(len(edges) - 1 for edges in self.edges)
        count = layout.num_terms * math.prod(self.grid)
        keys = mixed_radix([terms, *self.coordinates], [layout.num_terms, *self.grid])
        holders = rows_by_key(keys, count)
        if holders is None:
            raise ShardingError(
                "PLAN-1",
                f"the blocks of {layout} are not a grid of tiles with equally many replicas each; "
                "take the layout from a sharding",
            )
        if self.has_empty_blocks:
            holders = np.flatnonzero(filled)[holders]
        self._num_rows = layout.num_devices
        self.replicas: int = holders.shape[1]
        self.holders: Ints = holders.reshape(layout.num_terms, -1, self.replicas)

    @cached_property
    def places(self) -> Ints:
        """Each row's place in the order of tile, term and replica; -1 if its block is empty."""
        places = np.full(self._num_rows, -1)
        places[self.holders.swapaxes(0, 1).ravel()] = np.arange(self.holders.size)
        return places

    def overlaps(self, start: Shape, stop: Shape) -> Iterator[tuple[int, Shape, Shape]]:
        """Each tile that meets a box, with the start and stop of what they share."""
        spans, stride = [], math.prod(self.grid)
        for edges, low, high in zip(self.edges, start, stop, strict=True):
            stride //= len(edges) - 1
            first, last = edges.searchsorted(low, "right") - 1, edges.searchsorted(high)
            pairs = itertools.pairwise(edges[first : last + 1].clip(low, high).tolist())
            spans.append([(t * stride, *pair) for t, pair in enumerate(pairs, int(first))])
        for span in itertools.product(*spans):
            yield sum(s[0] for s in span), tuple(s[1] for s in span), tuple(s[2] for s in span)
